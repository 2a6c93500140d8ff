//! Repeating a call while the agent is away.

use std::time::{Duration, Instant};

use super::Error;
use crate::wire::Code;

/// Repeats a call while the agent is recovering. Every request is safe to repeat.
pub(crate) fn when_ready<T>(call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    retry(call, Duration::from_secs(60), |error| error.code() == Some(Code::NotReady))
}

/// Repeats a call through a restart of the agent, for those who have a place in line to lose. Inside a job it never
/// gives up, since that would cost the job.
pub(crate) fn through_restarts<T>(call: impl Fn() -> Result<T, Error>) -> Result<T, Error> {
    retry(call, if is_in_job() { Duration::MAX } else { Duration::from_secs(600) }, Error::is_restart)
}

pub(crate) fn is_in_job() -> bool {
    std::env::var_os("GPUFENCE_ALLOCATION").is_some()
}

fn retry<T>(call: impl Fn() -> Result<T, Error>, patience: Duration, passes: fn(&Error) -> bool) -> Result<T, Error> {
    let mut failing_since = None;
    loop {
        match call() {
            Err(error) if passes(&error) && failing_since.get_or_insert_with(Instant::now).elapsed() < patience => {
                std::thread::sleep(Duration::from_millis(200));
            }
            outcome => return outcome,
        }
    }
}

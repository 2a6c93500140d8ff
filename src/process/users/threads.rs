//! The threads that call the name service, and the limit on how many it can leave hanging.

use std::sync::mpsc::{self, Receiver};
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

const MAX_THREADS: u32 = 32;
/// A service that has answered nothing for this long counts as down.
const SILENCE: Duration = Duration::from_millis(500);
/// While it is down, the pause before the next try is this long for each lookup that still hangs.
const PAUSE_PER_THREAD: Duration = Duration::from_secs(1);

pub(super) struct LookupThreads(Mutex<State>);

struct State {
    running: u32,
    /// When the latest try began, if no lookup has returned since.
    unanswered_since: Option<Instant>,
}

impl State {
    /// Counts one more lookup, unless there are too many or the service is down.
    fn try_begin(&mut self, now: Instant) -> bool {
        if self.running >= MAX_THREADS {
            return false;
        }
        match self.unanswered_since.map(|since| now - since) {
            Some(silence) if silence < SILENCE => {}
            Some(silence) if silence < SILENCE + PAUSE_PER_THREAD * self.running => return false,
            _ => self.unanswered_since = Some(now),
        }
        self.running += 1;
        true
    }

    fn end(&mut self) {
        self.running -= 1;
        self.unanswered_since = None;
    }
}

impl LookupThreads {
    pub(super) const fn new() -> Self {
        Self(Mutex::new(State { running: 0, unanswered_since: None }))
    }

    /// Starts a lookup, and returns where its answer will come. `None` if no lookup may start now.
    pub(super) fn start<T: Send + 'static>(
        &'static self,
        lookup: impl FnOnce() -> T + Send + 'static,
    ) -> Option<Receiver<T>> {
        if !self.state().try_begin(Instant::now()) {
            return None;
        }
        let (sender, receiver) = mpsc::channel();
        let thread = std::thread::Builder::new().name("name-lookup".into()).spawn(move || {
            let answer = lookup();
            self.state().end();
            let _ = sender.send(answer);
        });
        thread.inspect_err(|_| self.state().end()).ok().map(|_| receiver)
    }

    /// The answer of a lookup, if it comes in time. A late one still runs to its end.
    pub(super) fn run_until<T: Send + 'static>(
        &'static self,
        deadline: Instant,
        lookup: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let wait = deadline.checked_duration_since(Instant::now())?;
        self.start(lookup)?.recv_timeout(wait).ok()
    }

    /// Whether a lookup has returned since the last one started.
    pub(super) fn has_answered(&self) -> bool {
        self.state().unanswered_since.is_none()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("no panic is survived")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_service_that_hangs_is_tried_ever_less_often_until_it_answers() {
        let (mut state, start) = (State { running: 0, unanswered_since: None }, Instant::now());
        let at = |second: u64| start + Duration::from_secs(second);
        let tries: Vec<u64> = (0..3600).filter(|second| state.try_begin(at(*second))).collect();
        assert_eq!((&tries[..4], tries.len()), (&[0, 2, 5, 9][..], MAX_THREADS as usize));
        state.end();
        assert!(state.try_begin(at(3600)));
    }
}

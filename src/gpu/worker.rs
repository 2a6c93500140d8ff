//! One thread for calls that may never return.
//!
//! A thread that is blocked in a driver cannot be cancelled. So there is only ever one, and while it
//! is overdue it is given no more work.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

type Job<S> = Box<dyn FnOnce(&mut S) + Send>;

/// The thread owns an `S`, which need not be `Send`, and ends when the worker is dropped.
pub(super) struct Worker<S> {
    jobs: mpsc::Sender<Job<S>>,
    /// When the job in hand should be done.
    due: Arc<Mutex<Option<Instant>>>,
}

impl<S: 'static> Worker<S> {
    pub(super) fn spawn(name: &str, state: impl FnOnce() -> S + Send + 'static) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Job<S>>();
        std::thread::Builder::new().name(name.into()).spawn(move || {
            let mut state = state();
            queue.into_iter().for_each(|job| job(&mut state));
        })?;
        Ok(Self { jobs, due: Arc::default() })
    }

    pub(super) fn is_stuck(&self) -> bool {
        lock(&self.due).is_some_and(|due| due <= Instant::now())
    }

    /// The job's result, if it comes within `limit`. A job that was accepted runs even so.
    pub(super) fn run<T: Send + 'static>(
        &self,
        limit: Duration,
        job: impl FnOnce(&mut S) -> T + Send + 'static,
    ) -> Option<T> {
        if self.is_stuck() {
            return None;
        }
        let (done, result) = mpsc::channel();
        let (due, deadline) = (self.due.clone(), Instant::now() + limit);
        let timed = move |state: &mut S| {
            *lock(&due) = Some(deadline.max(Instant::now() + limit / 2));
            let outcome = job(state);
            *lock(&due) = None;
            done.send(outcome).ok();
        };
        self.jobs.send(Box::new(timed)).ok()?;
        result.recv_timeout(limit).ok()
    }
}

/// Nothing here is left half-changed by a panic.
pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Work that would hold up the one thread that speaks HTTP.

use tokio::sync::Semaphore;

use crate::agent::blocking;

/// Runs one kind of work on other threads, first come, first served, and only so much of it at a time.
pub(super) struct Background(Semaphore);

impl Background {
    pub(super) const fn new(threads: usize) -> Self {
        Self(Semaphore::const_new(threads))
    }

    pub(super) async fn run<T: Send + 'static>(&'static self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let turn = self.0.acquire().await.expect("the semaphore is never closed");
        blocking(move || {
            // The work goes on when its caller hangs up, and so the turn has to go with it.
            let _turn = turn;
            work()
        })
        .await
    }
}

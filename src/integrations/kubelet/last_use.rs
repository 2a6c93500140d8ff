//! How long a GPU stays with Kubernetes. No I/O and no clock.

use std::time::{Duration, Instant};

#[derive(Clone, Copy)]
pub(crate) struct Waits {
    /// From a pod's end to the release of its GPU, in which the next pod can take it over.
    pub handover: Duration,
    /// The longest that the runtime may take to start a container.
    pub start: Duration,
}

#[derive(Clone, Copy)]
pub(super) struct LastUse {
    needed_at: Instant,
    /// A container has been allowed to start, and nothing shows it yet.
    starting: bool,
}

impl LastUse {
    /// A pod has the GPU now.
    pub(super) fn in_use(now: Instant) -> Self {
        Self { needed_at: now, starting: false }
    }

    pub(super) fn starting(now: Instant) -> Self {
        Self { needed_at: now, starting: true }
    }

    pub(super) fn is_over(self, now: Instant, waits: Waits) -> bool {
        now.duration_since(self.needed_at) > if self.starting { waits.start } else { waits.handover }
    }
}

//! Ending the jobs when the host shuts down.

use super::core::Core;
use super::{Agent, now};
use crate::model::{AllocationId, Phase, ReleaseReason};
use crate::process::systemd;

impl Agent {
    /// Gives each job SIGTERM, its grace and SIGKILL, and grants nothing more. The queue is kept.
    pub(crate) fn shut_down(&self) {
        self.tell(|core| {
            core.shutting_down = true;
            let ids: Vec<AllocationId> =
                core.ledger.records().filter(|record| record.holds()).map(|record| record.id.clone()).collect();
            for id in ids {
                core.when_idle(&id.clone(), Box::new(move |core| core.end_for_shutdown(&id)));
            }
        });
    }
}

impl Core {
    /// systemd stops a pinned service in its own order, and with its own timeout.
    fn end_for_shutdown(&mut self, id: &AllocationId) {
        let Some(record) = self.ledger.record(id) else { return };
        let mut attached = record.cgroup.iter().flat_map(|cgroup| &cgroup.attached);
        let is_service = attached.any(|cgroup| systemd::is_service(&cgroup.name));
        if matches!(record.phase, Phase::Active | Phase::Releasing) && !is_service {
            tracing::info!(allocation = %id, "ending it, since the host is shutting down");
            self.ledger.release(id, ReleaseReason::Reboot, Some(self.ledger.terms().grace), now());
        }
    }
}

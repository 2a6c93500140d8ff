//! The queue: first come, first served.

use super::gpus::Among;
use super::{Ledger, NodeState};
use crate::model::Record;

impl NodeState {
    /// The entry that nothing may overtake: the first that waits only for others to finish.
    pub(super) fn head_of_queue(&self) -> Option<&Record> {
        let mut entries = self.queue().map(|id| &*self.records.by_id[id]);
        entries.find(|record| self.check_quota(record).is_ok() && self.fits(record, Among::InService))
    }
}

impl Ledger {
    /// Starts the grants whose turn has come.
    pub(super) fn start_queued(&mut self) {
        let is_paused = !self.recovery.is_done
            || self.recovery.listing_failure.is_some()
            || !self.storage.is_working
            || self.is_shutting_down;
        while self.queue_may_move && !is_paused {
            let head = self.node.head_of_queue();
            // Its work, such as storing it, ends in a moment.
            if head.is_some_and(|head| self.work.contains_key(&head.id)) {
                return;
            }
            match head.and_then(|head| Some((head.clone(), self.node.place(head)?))) {
                Some((record, gpus)) => self.prepare(record, gpus, true),
                None => self.queue_may_move = false,
            }
        }
    }
}

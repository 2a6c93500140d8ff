//! Taking what has changed to the store, and the store's answers to those who wait for them.

use super::allocation::Input;
use super::storage::KEPT_RELEASED;
use super::{Failure, HostEffect, Ledger, StoreEffect, Subject, Waiter, unavailable};
use crate::model::{AllocationId, Batch, Checkpoint};

impl Ledger {
    /// The labels and the save of all that the event has changed. They go before its other effects.
    pub(super) fn write_changes(&mut self) -> Vec<StoreEffect> {
        self.allocations().observe_due();
        let changed = self.storage.take_changed();
        for id in &changed {
            self.allocations().update_watch(id);
            if self.node.record(id).is_none_or(|record| !record.holds()) {
                self.node.warnings.clear_those_of(id);
            }
        }
        self.storage.save_jobs(self.node.jobs.take_unsaved());
        let checkpoint = Checkpoint {
            last_number: self.node.records.last_number(),
            boot_id: self.node.settings.boot_id.clone(),
            at: self.now(),
            trusted: self.clock.trusted(),
        };
        self.storage.writes(changed, &self.node, &self.work, checkpoint, &mut self.out)
    }

    pub(super) fn on_saved(&mut self, batch: Batch, result: Result<(), Failure>) {
        let saved_jobs = batch.jobs.iter().filter_map(|(_, job)| job.as_ref());
        let ended: Vec<AllocationId> =
            saved_jobs.filter(|job| job.closed_at().is_some()).map(|job| job.id().clone()).collect();
        let waiters = self.storage.on_saved(batch, result.is_ok());
        self.report(Subject::Node("store"), "store_unavailable", result.clone());
        self.tell_waiters(waiters.written, &result);
        if result.is_err() {
            return self.tell_waiters(waiters.synced, &result);
        }
        if waiters.must_sync || !waiters.synced.is_empty() {
            self.out.on_store(StoreEffect::Sync(waiters.synced));
        }
        for id in ended.iter().filter(|id| self.storage.has_saved_job(id)) {
            if self.node.jobs.get(id).is_some_and(|job| job.closed_at().is_some()) {
                self.node.jobs.forget(id);
            }
        }
        self.forget_released(KEPT_RELEASED);
        if self.storage.is_pruning_due() {
            self.out.on_store(StoreEffect::Prune(self.clock.trusted()));
        }
    }

    pub(super) fn on_synced(&mut self, waiters: Vec<Waiter>, result: Result<(), Failure>) {
        if result.is_err() {
            self.storage.note_failure();
            self.report(Subject::Node("store"), "store_unavailable", result.clone());
        }
        self.tell_waiters(waiters, &result);
    }

    fn tell_waiters(&mut self, waiters: Vec<Waiter>, result: &Result<(), Failure>) {
        for waiter in waiters {
            match waiter {
                Waiter::Work(id) => {
                    let orders = self.node.jobs.on_stored(&id, result.is_ok());
                    self.carry_out(orders);
                    self.allocations().step(&id, Input::Stored(result.clone().map_err(|cause| unavailable(&cause))));
                }
                Waiter::Reply(reply) => self.allocations().send_reply(reply, result),
            }
        }
    }

    pub(super) fn forget_released(&mut self, keep: usize) {
        for id in self.storage.take_released(keep) {
            self.allocations().forget(&id);
        }
    }

    /// Once each interval: gets a failing store going again, and drops what is past its retention.
    pub(super) fn maintain_store(&mut self) {
        self.storage.try_again();
        if self.storage.is_working() {
            self.forget_released(0);
            self.out.on_store(StoreEffect::Prune(self.clock.trusted()));
        }
    }

    pub(super) fn on_pruned(&mut self, pruned: Result<Vec<AllocationId>, Failure>) {
        if let Some(ids) = self.report(Subject::Node("store"), "prune_failed", pruned).filter(|ids| !ids.is_empty()) {
            self.out.on_host(HostEffect::RemoveLaunchFolders(ids));
        }
    }
}

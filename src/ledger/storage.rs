//! Keeping the labels and the store in step with the records, also while the store is failing.
//!
//! Whatever an event has changed is labelled and saved before any other effect of that event. So the reason
//! for a release is stored before the cgroup goes. Only grants and launches depend on the save succeeding.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use super::calls::Step;
use super::{Batch, Effect, Failure, HostEffect, Ledger, Notice, StoreEffect, Subject};
use crate::model::{AllocationId, Attached, Code, Hold, Inventory, Launch, OwnerKey, Phase, Refusal};

/// So many released records stay in the ledger for a moment, for callers who wait for them.
const KEPT_RELEASED: usize = 64;

/// The store is pruned each interval, and after so many releases.
const PRUNE_EVERY: usize = 100;

#[derive(Default)]
pub(super) struct Storage {
    /// The last write succeeded. Otherwise only a grant, a launch or the next interval tries again.
    pub is_working: bool,
    must_try: bool,
    pub unsaved: BTreeSet<AllocationId>,
    /// Each goes with its record.
    pub unsaved_launches: BTreeMap<AllocationId, Arc<Launch>>,
    pub unsaved_retries: Vec<(AllocationId, AllocationId)>,
    pub unsaved_holds: Vec<Hold>,
    pub unsaved_use: BTreeSet<OwnerKey>,
    saved_inventory: Option<Arc<Inventory>>,
    /// Released and saved, the oldest first.
    released: VecDeque<AllocationId>,
    releases_since_pruning: usize,
}

/// How a piece of work goes on once its record is labelled and saved.
pub(super) enum AfterStoring {
    AnswerQueued,
    MakeCgroup,
    AnswerGranted,
    /// The label is enough for this one.
    FenceAttached {
        cgroup: Attached,
        before: Vec<Attached>,
    },
    StartCommand,
}

impl Ledger {
    pub(super) fn store_then(&mut self, id: &AllocationId, next: AfterStoring) {
        let edition = self.node.record(id).map_or(0, |record| record.edition);
        self.work_on(id).step = Step::Storing(edition, next);
        self.node.records.touch(id);
        self.storage.must_try = true;
    }

    /// Puts the labels and the save of all that has changed before the other effects.
    pub(super) fn write_changes(&mut self) {
        let mut writes = Vec::new();
        for id in self.node.records.take_changed() {
            self.update_watch(&id);
            if self.work.get(&id).is_some_and(|work| matches!(work.step, Step::Checking)) {
                continue;
            }
            let record = self.node.record(&id).cloned();
            writes.extend(record.clone().filter(|record| record.is_fenced()).map(StoreEffect::Label));
            if record.as_ref().is_none_or(|record| record.phase() == Phase::Released) {
                self.clear_problems_of(&id);
            }
            self.storage.unsaved.insert(id.clone());
            self.effects.push(Effect::Publish(Notice::Changed(id, record)));
        }
        if self.storage.is_working | std::mem::take(&mut self.storage.must_try) {
            writes.extend(self.next_batch().map(StoreEffect::Save));
        }
        self.effects.splice(..0, writes.into_iter().map(Effect::Store));
    }

    fn next_batch(&mut self) -> Option<Batch> {
        let (storage, node) = (&mut self.storage, &self.node);
        let is_saved = storage.saved_inventory.as_ref() == Some(&node.inventory);
        storage.saved_inventory = Some(node.inventory.clone());
        let is_checking = |id: &AllocationId| self.work.get(id).is_some_and(|work| matches!(work.step, Step::Checking));
        let ids = storage.unsaved.extract_if(.., |id| !is_checking(id));
        let records: Vec<_> = ids.map(|id| (id.clone(), node.record(&id).cloned())).collect();
        let launches = records
            .iter()
            .filter_map(|(id, record)| storage.unsaved_launches.remove_entry(id).filter(|_| record.is_some()));
        let launches = launches.collect();
        let past_use =
            std::mem::take(&mut storage.unsaved_use).into_iter().map(|owner| (owner.clone(), node.past_use[&owner]));
        let (past_use, inventory) = (past_use.collect(), (!is_saved).then(|| node.inventory.clone()));
        let (retries, holds) =
            (std::mem::take(&mut storage.unsaved_retries), std::mem::take(&mut storage.unsaved_holds));
        let is_needed = !records.is_empty() || !retries.is_empty() || !is_saved;
        is_needed.then_some(Batch { records, launches, retries, holds, past_use, inventory })
    }

    pub(super) fn take_label_outcome(&mut self, id: &AllocationId, outcome: Result<(), Failure>) {
        if let Some(work) = self.work.get_mut(id).filter(|work| matches!(work.step, Step::Storing(..))) {
            work.failure = outcome.clone().err().map(|cause| Code::EnforcementFailed.because(cause));
        }
        if self.node.record(id).is_some_and(|record| record.is_fenced()) {
            self.report(Subject::allocation(id), "label_failed", outcome);
        }
    }

    pub(super) fn take_save_outcome(&mut self, batch: Batch, outcome: Result<(), Failure>) {
        self.queue_may_move |= outcome.is_ok() && !self.storage.is_working;
        self.storage.is_working = outcome.is_ok();
        let saved = outcome.clone().map_err(|cause| unavailable(&cause));
        self.report(Subject::Node("store"), "store_unavailable", outcome);
        if saved.is_err() {
            self.storage.unsaved.extend(batch.records.iter().map(|(id, _)| id.clone()));
            self.storage.unsaved_launches.extend(batch.launches);
            self.storage.unsaved_retries.extend(batch.retries);
            self.storage.unsaved_holds.extend(batch.holds);
            self.storage.unsaved_use.extend(batch.past_use.into_iter().map(|(owner, _)| owner));
            // So the next try has something to write, and its success means that the store works.
            self.storage.saved_inventory = None;
        }
        for (id, record) in batch.records.into_iter().filter_map(|(id, record)| Some((id, record?))) {
            self.go_on_after_storing(&id, record.edition, saved.clone());
            if saved.is_ok() && record.phase() == Phase::Released {
                self.storage.released.push_back(id);
                self.storage.releases_since_pruning += 1;
            }
        }
        self.forget_released(KEPT_RELEASED);
        if self.storage.releases_since_pruning >= PRUNE_EVERY {
            self.prune();
        }
    }

    fn go_on_after_storing(&mut self, id: &AllocationId, edition: u64, saved: Result<(), Refusal>) {
        let Some(work) = self.work.get_mut(id) else { return };
        let next = match std::mem::take(&mut work.step) {
            Step::Storing(awaited, next) if awaited <= edition => next,
            other => return work.step = other,
        };
        let labelled = work.failure.take().map_or(Ok(()), Err);
        match next {
            AfterStoring::AnswerQueued => self.answer_queued(id, saved),
            AfterStoring::MakeCgroup => self.make_cgroup(id, saved),
            AfterStoring::AnswerGranted => self.answer_granted(id, labelled.and(saved)),
            AfterStoring::FenceAttached { cgroup, before } => self.fence_attached(id, cgroup, before, labelled),
            AfterStoring::StartCommand => self.start_command(id, labelled.and(saved)),
        }
    }

    pub(super) fn forget_released(&mut self, keep: usize) {
        let excess = self.storage.released.len().saturating_sub(keep);
        for id in self.storage.released.drain(..excess) {
            let record = self.node.record(&id).filter(|record| record.phase() == Phase::Released).cloned();
            if record.is_some() && !self.storage.unsaved.contains(&id) {
                self.work.entry(id.clone()).and_modify(|work| work.archived = record);
                self.node.records.forget(&id);
            }
        }
    }

    /// A store that has just been opened may have none of what the ledger has.
    pub(super) fn save_everything(&mut self) {
        self.storage.unsaved.extend(self.node.records().map(|record| record.id.clone()));
        self.storage.unsaved_use.extend(self.node.past_use.keys().cloned());
        self.storage.saved_inventory = None;
    }

    /// Gets a failing store going again, and drops what is past its retention.
    pub(super) fn maintain_store(&mut self) {
        self.storage.must_try = true;
        if self.storage.is_working {
            self.forget_released(0);
            // An empty node leaves its disk alone.
            self.effects
                .extend((!self.node.records.holding.is_empty()).then_some(Effect::Store(StoreEffect::NoteUptime)));
            self.prune();
        }
    }

    fn prune(&mut self) {
        self.storage.releases_since_pruning = 0;
        self.effects.push(Effect::Store(StoreEffect::Prune));
    }

    pub(super) fn take_pruned(&mut self, pruned: Result<Vec<AllocationId>, Failure>) {
        if let Some(ids) = self.report(Subject::Node("store"), "prune_failed", pruned).filter(|ids| !ids.is_empty()) {
            self.effects.push(Effect::Host(HostEffect::RemoveLaunchFolders(ids)));
        }
    }
}

pub(crate) fn unavailable(cause: &str) -> Refusal {
    Code::StoreUnavailable.because(format!("the store is unavailable: {cause}"))
}

//! Keeping the labels and the store in step with the records and jobs, also while the store is failing.
//!
//! Whatever an event has changed is labelled and saved before any other effect of that event. So the reason
//! for a release is stored before the cgroup goes. Only new requests, grants, launches and some ends of jobs depend on
//! the save succeeding.
//!
//! A save is *written* at once, and so outlives the agent. It outlives a power cut only once it is *synced*, which
//! happens beside the ledger. A submit, a cancel and any other change to a job wait for that before they are answered,
//! and an attempt before it starts.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::allocation::{Change, WorkList};
use super::jobs::Unsaved;
use super::outbox::Outbox;
use super::{LaunchOrder, NodeState, Notice, PendingReply, StoreEffect, Waiter};
use crate::model::{
    AllocationId, Batch, Checkpoint, Code, Interval, Inventory, Launch, OwnerKey, Phase, Record, Refusal, State,
};

/// So many released records stay in the ledger for a moment, for callers who wait for them.
pub(super) const KEPT_RELEASED: usize = 64;
/// The store is pruned each interval, and after so many releases.
const PRUNE_EVERY: usize = 100;
/// How often the store notes that the host is up. A power cut costs a job this much of its usage at most.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Durability {
    Written,
    Synced,
}

/// Who waits for one save.
#[derive(Default)]
pub(super) struct Waiters {
    pub written: Vec<Waiter>,
    pub synced: Vec<Waiter>,
    /// It has news of a job, which is synced even if nobody waits for that.
    pub must_sync: bool,
}

#[derive(Default)]
pub(super) struct Storage {
    /// The last write succeeded. Otherwise only a request, a grant, a launch or the next interval tries again.
    is_working: bool,
    must_try: bool,
    /// A job keeps its cgroup until the next save has worked.
    is_ending_due: bool,
    /// The records that the event in hand has changed, in order.
    changed: Vec<AllocationId>,
    records: BTreeSet<AllocationId>,
    jobs: BTreeSet<AllocationId>,
    members: BTreeSet<(AllocationId, u32)>,
    /// Each with the uid that it runs as.
    launches: BTreeMap<AllocationId, (Arc<Launch>, u32)>,
    intervals: Vec<Interval>,
    past_use: BTreeSet<OwnerKey>,
    run_times: BTreeSet<OwnerKey>,
    saved_inventory: Option<Arc<Inventory>>,
    saved_checkpoint: Option<Checkpoint>,
    next_waiters: Waiters,
    /// They wait for the next save that leaves no change out.
    replies: Vec<PendingReply>,
    /// Those of the saves whose results are still to come.
    waiters: VecDeque<Waiters>,
    /// Released and saved, the oldest first.
    released: VecDeque<AllocationId>,
    releases_since_pruning: usize,
}

impl Storage {
    pub(super) fn is_working(&self) -> bool {
        self.is_working
    }

    pub(super) fn note_failure(&mut self) {
        // So the next try has something to write, and its success means that the store works.
        (self.is_working, self.saved_checkpoint) = (false, None);
    }

    /// Gets a failing store going again.
    pub(super) fn try_again(&mut self) {
        self.must_try = true;
    }

    pub(super) fn on_change(&mut self, change: &Change) {
        self.changed.push(change.id.clone());
        let [held, holds] = [&change.old, &change.new].map(|record| record.as_ref().is_some_and(|it| it.holds()));
        let is_attempt = change.new.as_ref().is_some_and(|record| record.attempt.is_some());
        // Otherwise a power cut would make it look interrupted.
        self.next_waiters.must_sync |= is_attempt && held && !holds;
    }

    pub(super) fn save_record(&mut self, id: &AllocationId) {
        self.records.insert(id.clone());
    }

    pub(super) fn save_jobs(&mut self, unsaved: Vec<Unsaved>) {
        for one in unsaved {
            match one {
                Unsaved::Job(id) => self.next_waiters.must_sync |= self.jobs.insert(id),
                Unsaved::Member(id, index) => drop(self.members.insert((id, index))),
            }
        }
    }

    /// It goes with the job or the record that has this id.
    pub(super) fn save_launch(&mut self, id: &AllocationId, order: &LaunchOrder) {
        self.launches.insert(id.clone(), (order.launch.clone(), order.uid));
    }

    pub(super) fn save_interval(&mut self, interval: Interval) {
        self.intervals.push(interval);
    }

    pub(super) fn save_past_use(&mut self, owner: OwnerKey) {
        self.past_use.insert(owner);
    }

    pub(super) fn save_run_times(&mut self, owner: OwnerKey) {
        self.run_times.insert(owner);
    }

    /// A store that has just been opened may have none of what the ledger has.
    pub(super) fn save_everything(&mut self, node: &NodeState) {
        self.records.extend(node.records.all().map(|record| record.id.clone()));
        for job in node.jobs.numbered(0..=u64::MAX) {
            self.jobs.insert(job.id().clone());
            self.members.extend(job.members.keys().map(|index| (job.id().clone(), *index)));
        }
        self.past_use.extend(node.accounts.history().owners().cloned());
        self.run_times.extend(node.accounts.history().owners().cloned());
        (self.saved_inventory, self.saved_checkpoint) = (None, None);
    }

    /// The work on this allocation goes on once the next save has got so far, or has failed.
    pub(super) fn await_save(&mut self, id: &AllocationId, durability: Durability) {
        match durability {
            Durability::Written => self.next_waiters.written.push(Waiter::Work(id.clone())),
            Durability::Synced => self.next_waiters.synced.push(Waiter::Work(id.clone())),
        }
        self.must_try = true;
    }

    pub(super) fn await_save_of_ending(&mut self, id: &AllocationId) {
        self.save_record(id);
        self.await_save(id, Durability::Written);
        self.is_ending_due = true;
    }

    pub(super) fn reply_once_synced(&mut self, reply: PendingReply) {
        self.replies.push(reply);
    }

    /// The ids of the records that have changed since the last call, each once.
    pub(super) fn take_changed(&mut self) -> Vec<AllocationId> {
        let mut seen = BTreeSet::new();
        std::mem::take(&mut self.changed).into_iter().filter(|id| seen.insert(id.clone())).collect()
    }

    /// The labels and the save that these changes call for. It also has them announced.
    pub(super) fn writes(
        &mut self,
        changed: Vec<AllocationId>,
        node: &NodeState,
        work: &WorkList,
        checkpoint: Checkpoint,
        out: &mut Outbox,
    ) -> Vec<StoreEffect> {
        let mut writes = Vec::new();
        for id in changed.into_iter().filter(|id| !work.is_checking(id)) {
            let record = node.records.get(&id).cloned();
            if let Some(record) = record.clone().filter(|record| record.is_fenced()) {
                writes.push(StoreEffect::Label(record));
            }
            self.records.insert(id.clone());
            out.publish(Notice::Changed(id, record));
        }
        if std::mem::take(&mut self.must_try) || self.is_working || !self.replies.is_empty() {
            writes.extend(self.next_batch(node, work, checkpoint).map(Box::new).map(StoreEffect::Save));
        }
        writes
    }

    fn next_batch(&mut self, node: &NodeState, work: &WorkList, checkpoint: Checkpoint) -> Option<Batch> {
        let is_ready = |id: &AllocationId| !work.is_checking(id);
        let (job, record) = (|id: &_| node.jobs.get(id).cloned(), |id: &_| node.records.get(id).cloned());
        let inventory = node.inventory.stored();
        let mut batch = Batch {
            jobs: self.jobs.extract_if(.., is_ready).map(|id| (id.clone(), job(&id))).collect(),
            members: (self.members.extract_if(.., |(id, _)| is_ready(id)))
                .filter_map(|(id, index)| Some((job(&id)?, index)))
                .collect(),
            records: self.records.extract_if(.., is_ready).map(|id| (id.clone(), record(&id))).collect(),
            launches: (self.launches.extract_if(.., |id, _| is_ready(id)))
                .filter(|(id, _)| job(id).is_some() || record(id).is_some())
                .map(|(id, (launch, uid))| (id, launch, uid))
                .collect(),
            intervals: std::mem::take(&mut self.intervals),
            past_use: (std::mem::take(&mut self.past_use).into_iter())
                .filter_map(|owner| Some((owner.clone(), node.accounts.past_use(&owner)?)))
                .collect(),
            run_times: (std::mem::take(&mut self.run_times).into_iter())
                .filter_map(|owner| Some((owner.clone(), node.accounts.history().run_times(&owner)?.clone())))
                .collect(),
            inventory: (self.saved_inventory.replace(inventory.clone()).as_ref() != Some(inventory))
                .then(|| inventory.clone()),
            checkpoint: None,
            may_use_reserve: std::mem::take(&mut self.is_ending_due) || !self.replies.is_empty(),
        };
        // A member is never stored without its attempt. One whose grant cannot be stored yet goes as it was queued.
        for (job, index) in &batch.members {
            let attempt = job.members.get(index).and_then(|member| node.records.get(member.last_attempt()));
            if let Some(attempt) = attempt.filter(|attempt| work.is_checking(&attempt.id)) {
                let queued = Record { state: State::queued(None), ..Record::clone(attempt) };
                batch.records.push((attempt.id.clone(), Some(Arc::new(queued))));
            }
        }
        if !self.replies.is_empty() && !work.is_checking_any() {
            self.next_waiters.synced.extend(self.replies.drain(..).map(Waiter::Reply));
        }
        let has_waiters = !(self.next_waiters.written.is_empty() && self.next_waiters.synced.is_empty());
        let has_news = has_waiters || !(batch.jobs.is_empty() && batch.members.is_empty() && batch.records.is_empty());
        let has_news = has_news
            || batch.inventory.is_some()
            || !batch.intervals.is_empty()
            || !batch.past_use.is_empty()
            || !batch.run_times.is_empty();
        // An empty node leaves its disk alone.
        let is_due = self.saved_checkpoint.as_ref().is_none_or(|saved| {
            let is_old = checkpoint.at.uptime >= saved.at.uptime + CHECKPOINT_INTERVAL;
            (has_news && saved.last_number != checkpoint.last_number)
                || (is_old && (has_news || node.records.holding_count() > 0))
        });
        if is_due {
            self.saved_checkpoint = Some(checkpoint.clone());
            batch.checkpoint = Some(checkpoint);
        }
        if !has_news && !is_due {
            return None;
        }
        self.waiters.push_back(std::mem::take(&mut self.next_waiters));
        Some(batch)
    }

    /// Gives those who have waited for it.
    pub(super) fn on_saved(&mut self, batch: Batch, is_saved: bool) -> Waiters {
        let waiters = self.waiters.pop_front().unwrap_or_default();
        if is_saved {
            self.is_working = true;
            for (id, _) in
                batch.records.into_iter().filter(|(_, it)| it.as_ref().is_some_and(|it| it.phase() == Phase::Released))
            {
                self.released.push_back(id);
                self.releases_since_pruning += 1;
            }
            return waiters;
        }
        self.note_failure();
        self.next_waiters.must_sync |= waiters.must_sync;
        self.jobs.extend(batch.jobs.into_iter().map(|(id, _)| id));
        self.members.extend(batch.members.into_iter().map(|(job, index)| (job.id().clone(), index)));
        self.records.extend(batch.records.into_iter().map(|(id, _)| id));
        for (id, launch, uid) in batch.launches {
            self.launches.entry(id).or_insert((launch, uid));
        }
        self.intervals.extend(batch.intervals);
        self.run_times.extend(batch.run_times.into_iter().map(|(owner, _)| owner));
        self.past_use.extend(batch.past_use.into_iter().map(|(owner, _)| owner));
        self.saved_inventory.take_if(|_| batch.inventory.is_some());
        waiters
    }

    /// Whether the store has all that the ledger knows of this job.
    pub(super) fn has_saved_job(&self, id: &AllocationId) -> bool {
        let unsaved_member = self.members.range((id.clone(), 0)..=(id.clone(), u32::MAX)).next();
        !self.jobs.contains(id) && unsaved_member.is_none()
    }

    /// The released records that the ledger can leave to the store, if it keeps the last few.
    pub(super) fn take_released(&mut self, keep: usize) -> Vec<AllocationId> {
        let excess = self.released.len().saturating_sub(keep);
        self.released.drain(..excess).filter(|id| !self.records.contains(id)).collect()
    }

    /// True after every so many releases.
    pub(super) fn is_pruning_due(&mut self) -> bool {
        let is_due = self.releases_since_pruning >= PRUNE_EVERY;
        if is_due {
            self.releases_since_pruning = 0;
        }
        is_due
    }
}

pub(crate) fn unavailable(cause: &str) -> Refusal {
    Code::StoreUnavailable.because(format!("the store is unavailable: {cause}"))
}

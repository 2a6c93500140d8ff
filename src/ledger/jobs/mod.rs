//! What users have submitted: jobs and arrays, what each waits for, their attempts, and how they have ended.
//!
//! This part follows the changes of the records, and answers with [`Order`]s for them. An array has a record only for
//! the members that have had their turn, and for the one that is next. So its size costs nothing until it runs.
//!
//! | File | Has the rules of |
//! |---|---|
//! | `members` | Opening an array's members, their attempts and ends, and stopping a whole job |
//! | `attempts` | The records of further attempts |
//! | `blockers` | Holds and times to begin, and bringing a queued record into line with its job |
//! | `dependencies`, `each` | Running after other jobs, and after another array's members |
//! | `changes` | Changing a whole job: all of its members or none |
//! | `requeue` | Queuing a job again |
//! | `notices` | Telling an owner of a job's end |
//! | `faults` | Waiting out a fault of the host |
//! | `backlog` | Work on many jobs at once, done in slices so that no other request waits for it |
//!
//! `model/outcome.rs` has the rules of outcomes.

mod attempts;
mod backlog;
mod blockers;
mod changes;
mod dependencies;
mod each;
mod faults;
mod members;
mod notices;
mod requeue;

use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};
use jiff::Timestamp;

use super::allocation::Change;
use crate::model::{
    AllocationId, Blocker, Ending, GpuId, Job, JobChange, Now, Owner, OwnerKey, Record, split_member_id,
};
pub(super) use dependencies::Progress;

/// What is to be done to the records, or for one of them.
#[derive(Debug)]
pub(super) enum Order {
    Open(Box<Record>),
    /// Queue the second as the attempt that follows the first.
    Retry(AllocationId, Box<Record>),
    /// End it, and have another attempt follow.
    Requeue(AllocationId, Ending),
    /// Apply these of its job's changes.
    CatchUp(AllocationId, Vec<(u32, JobChange)>),
    /// For good. Without a `grace` it gets its own.
    End {
        id: AllocationId,
        ending: Ending,
        grace: Option<Duration>,
    },
    ReplaceBlocker {
        id: AllocationId,
        old: Option<Blocker>,
        new: Option<Blocker>,
    },
    /// Find out whether this fault still keeps its command from starting.
    CheckLaunch(AllocationId, Arc<str>),
}

/// What has changed, for the store.
#[derive(Clone, Debug)]
pub(super) enum Unsaved {
    Job(AllocationId),
    Member(AllocationId, u32),
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Jobs {
    /// Those that have not ended, and those whose end is not stored yet.
    by_id: OrdMap<AllocationId, Arc<Job>>,
    by_number: OrdMap<u64, AllocationId>,
    /// By number, the arrays with unopened members that wait.
    waiting_arrays: OrdMap<u64, Arc<Job>>,
    /// How many such members each owner has.
    unopened: OrdMap<Option<OwnerKey>, usize>,
    /// Arrays that are still being stored, and so may yet be refused.
    unconfirmed: OrdSet<AllocationId>,
    cursors: OrdMap<AllocationId, members::Cursor>,
    /// For each job, member or plain allocation, the jobs that wait for its end.
    dependents: OrdMap<AllocationId, OrdSet<AllocationId>>,
    /// For each array, the arrays whose members wait for its members.
    member_dependents: OrdMap<AllocationId, OrdSet<AllocationId>>,
    /// The queued records that wait for a time.
    begins: OrdSet<(Timestamp, AllocationId)>,
    notices: notices::Notices,
    faults: faults::Faults,
    backlog: backlog::Backlog,
    unsaved: Vec<Unsaved>,
}

impl Jobs {
    pub(crate) fn get(&self, id: &AllocationId) -> Option<&Arc<Job>> {
        self.by_id.get(id)
    }

    /// The job that a record is an attempt of. After the loss of the store, there is none.
    pub(crate) fn of(&self, record: &Record) -> Option<&Arc<Job>> {
        let job = self.get(&record.attempt.as_ref()?.job)?;
        (job.number()..=job.last_number()).contains(&record.number()).then_some(job)
    }

    /// The array, and the index, of the member with this id.
    pub(crate) fn member(&self, id: &AllocationId) -> Option<(&Arc<Job>, u32)> {
        let (array, index) = split_member_id(id)?;
        self.get(&array).filter(|job| job.is_array() && job.has_index(index)).map(|job| (job, index))
    }

    /// What a member that has no record yet would get.
    pub(crate) fn unopened_record(&self, id: &AllocationId) -> Option<Record> {
        let (job, index) =
            self.member(id).filter(|(job, index)| job.end.is_none() && !job.members.contains_key(index))?;
        Some(job.first_record(index))
    }

    /// Those with these numbers, the lowest first.
    pub(crate) fn numbered(
        &self,
        numbers: std::ops::RangeInclusive<u64>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Job>> {
        self.by_number.range(numbers).filter_map(|(_, id)| self.get(id))
    }

    /// The id of the job or the member that has this number.
    pub(crate) fn id_with_number(&self, number: u64) -> Option<AllocationId> {
        self.get(self.by_number.get_prev(&number)?.1)?.id_with_number(number)
    }

    /// The arrays whose unopened members wait in the queue, in order of arrival.
    pub(crate) fn waiting_arrays(&self) -> impl Iterator<Item = &Arc<Job>> {
        self.waiting_arrays.values()
    }

    /// How many such members an owner has, or with `None` all owners.
    pub(crate) fn unopened_count(&self, owner: Option<&Owner>) -> usize {
        match owner {
            Some(owner) => self.unopened.get(&Some(owner.key())).copied().unwrap_or(0),
            None => self.unopened.values().sum(),
        }
    }

    /// Those whose ids are `first` or come after it.
    pub(super) fn ids_from(&self, first: &AllocationId) -> impl Iterator<Item = &AllocationId> + use<'_> {
        self.by_id.range(first.clone()..).map(|(id, _)| id)
    }

    /// The uptime at which it has something to do.
    pub(super) fn next_tick(&self, now: Now) -> Option<Duration> {
        let chores = (!self.backlog.is_empty()).then_some(Duration::ZERO);
        [chores, self.faults.next_check(), self.next_begin(now)].into_iter().flatten().min()
    }

    pub(super) fn take_unsaved(&mut self) -> Vec<Unsaved> {
        std::mem::take(&mut self.unsaved)
    }

    /// Enters a new job. One that is no array comes with its record; an array waits for [`Self::on_stored`].
    pub(super) fn submit(&mut self, job: Job) {
        let (id, is_array) = (job.id().clone(), job.is_array());
        self.enter(Arc::new(job));
        self.unsaved.push(Unsaved::Job(id.clone()));
        if is_array {
            self.unconfirmed.insert(id);
        } else {
            self.add_attempt(&id, 0, id.clone());
        }
    }

    /// Enters a job from the store. [`Self::resume`] has to follow.
    pub(super) fn restore(&mut self, mut job: Job) {
        job.settle_reruns();
        self.enter(Arc::new(job));
    }

    fn enter(&mut self, job: Arc<Job>) {
        self.index_dependencies(&job, true);
        self.by_number.insert(job.number(), job.id().clone());
        self.index(&job, true);
        self.by_id.insert(job.id().clone(), job);
    }

    pub(super) fn on_stored(&mut self, id: &AllocationId, is_stored: bool) -> Vec<Order> {
        match self.unconfirmed.remove(id) {
            Some(_) if is_stored => {
                self.check_members_later(id);
                self.open_next(id)
            }
            Some(_) => self.delete(id),
            None => Vec::new(),
        }
    }

    pub(super) fn on_change(&mut self, change: &Change, now: Now) -> Vec<Order> {
        self.faults.on_change(change, now);
        self.index_begin(change);
        let Some(record) = &change.new else { return self.delete(&change.id) };
        if change.released().is_some() {
            if let Some(news) = record.news() {
                self.on_notice_ended(&news.job, &record.id, Some(record));
            }
            return self.on_released(record, now);
        }
        match self.review(record, now) {
            Some(order) => vec![order],
            None => self.keep_a_member_queued(record),
        }
    }

    /// Leaves a job that has ended to the store.
    pub(super) fn forget(&mut self, id: &AllocationId) {
        let Some(job) = self.by_id.remove(id) else { return };
        self.index_dependencies(&job, false);
        self.index(&job, false);
        self.by_number.remove(&job.number());
        self.cursors.remove(id);
    }

    /// The members that are still to come follow a GPU to its new id.
    pub(super) fn rename_wanted(&mut self, old: &GpuId, new: &GpuId) {
        for job in
            self.waiting_arrays.clone().values().filter(|job| job.template.wanted.iter().flatten().any(|id| id == old))
        {
            self.update(job.id(), |job| {
                let wanted = Arc::make_mut(&mut job.template).wanted.iter_mut().flatten();
                wanted.filter(|id| *id == old).for_each(|id| *id = new.clone());
            });
        }
    }

    /// For a request that was refused after all.
    fn delete(&mut self, id: &AllocationId) -> Vec<Order> {
        if let Some(job) = self.get(id).cloned() {
            for index in job.indexes.iter().flat_map(|indexes| indexes.as_slice()) {
                self.tell_dependents(&job.member_id(*index), Progress::Unknown);
            }
            self.forget(id);
            self.unsaved.push(Unsaved::Job(id.clone()));
        }
        self.tell_dependents(id, Progress::Unknown);
        Vec::new()
    }

    /// Changes what is stored with the job itself.
    fn update(&mut self, id: &AllocationId, change: impl FnOnce(&mut Job)) {
        self.update_unstored(id, change);
        self.unsaved.push(Unsaved::Job(id.clone()));
    }

    fn update_unstored(&mut self, id: &AllocationId, change: impl FnOnce(&mut Job)) {
        let Some(mut job) = self.by_id.remove(id) else { return };
        self.index(&job, false);
        change(Arc::make_mut(&mut job));
        self.index(&job, true);
        self.by_id.insert(id.clone(), job);
    }

    fn index(&mut self, job: &Arc<Job>, enter: bool) {
        self.notices.index(job, enter);
        let (count, owner) = (job.unopened_waiting(), job.template.owner.as_ref().map(Owner::key));
        if count == 0 || !job.is_array() {
            return;
        }
        let before = self.unopened.remove(&owner).unwrap_or(0);
        let after = if enter { before + count } else { before - count };
        if after > 0 {
            self.unopened.insert(owner, after);
        }
        let _ = if enter {
            self.waiting_arrays.insert(job.number(), job.clone())
        } else {
            self.waiting_arrays.remove(&job.number())
        };
    }
}

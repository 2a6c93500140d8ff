//! What passes between the ledger and the store.

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    AllocationId, Indexes, Interval, Inventory, Job, JobEnd, Launch, Now, OwnerKey, PastUse, Record, RunTimes,
};

/// What one save writes: all of it or none.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// An id without a job is deleted. A job's members are not written with it.
    pub jobs: Vec<(AllocationId, Option<Arc<Job>>)>,
    /// Each with the index of the member to write.
    pub members: Vec<(Arc<Job>, u32)>,
    /// An id without a record is deleted.
    pub records: Vec<(AllocationId, Option<Arc<Record>>)>,
    /// Each with the uid that it runs as.
    pub launches: Vec<(AllocationId, Arc<Launch>, u32)>,
    pub intervals: Vec<Interval>,
    pub past_use: Vec<(OwnerKey, PastUse)>,
    pub run_times: Vec<(OwnerKey, RunTimes)>,
    pub inventory: Option<Arc<Inventory>>,
    pub checkpoint: Option<Checkpoint>,
    /// It has a caller's change to a job, or the reason why a job has ended. On a full disk, room is kept for those.
    pub may_use_reserve: bool,
}

/// What an earlier run left in the store.
#[derive(Debug, Default)]
pub(crate) struct StoreContents {
    /// Those not released.
    pub records: Vec<Record>,
    /// Those that have not ended, with their members.
    pub jobs: Vec<Job>,
    /// All that those jobs wait for, each with what the store has under its id.
    pub dependencies: Vec<(AllocationId, Archived)>,
    pub checkpoint: Option<Checkpoint>,
    pub inventory: Option<Inventory>,
    pub past_use: Vec<(OwnerKey, PastUse)>,
    pub run_times: Vec<(OwnerKey, RunTimes)>,
    /// Where a damaged store went, and what was wrong with it.
    pub set_aside: Option<String>,
    /// Which rows were left out of a store that is otherwise whole, and why.
    pub damaged_rows: Option<String>,
}

/// How far the agent's count and its clocks have come.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Checkpoint {
    /// The highest that a job or an allocation has had.
    pub last_number: u64,
    pub boot_id: String,
    /// The host was up at this moment.
    pub at: Now,
    /// The wall clock at that moment, less any jump forward that was not believed yet.
    pub trusted: Timestamp,
}

/// What a call has to know of all that has ended.
#[derive(Debug)]
pub(crate) struct Lookup {
    pub id: AllocationId,
    /// What the request is to run after.
    pub after: Vec<AllocationId>,
    /// Those of an array that is to have this id.
    pub indexes: Option<Indexes>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct LookupResult {
    pub own: Archived,
    /// In the order of `after`.
    pub after: Vec<Archived>,
    /// An id that a member of the array would get, and that is in use.
    pub taken_member_id: Option<AllocationId>,
}

/// What the store has under one id.
#[derive(Clone, Debug, Default)]
pub(crate) struct Archived {
    /// If it is released.
    pub record: Option<Arc<Record>>,
    /// If it has ended. It comes without its members.
    pub job: Option<Arc<Job>>,
    /// The end of the member that has this id, or that `record` is an attempt of.
    pub member_end: Option<JobEnd>,
}

impl Archived {
    pub(crate) fn is_empty(&self) -> bool {
        self.record.is_none() && self.job.is_none() && self.member_end.is_none()
    }
}

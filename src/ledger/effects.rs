//! All that the ledger can ask for. Effects are carried out in order.
//!
//! The result of a quick one is applied before any event from outside, and before readers see anything.
//! Those marked *slow* run beside the ledger, and their results come whenever they are done.

use std::path::PathBuf;
use std::sync::Arc;

use jiff::Timestamp;

use super::{Failure, Ticket};
use crate::model::{
    AllocationId, Attached, Batch, Cgroup, Drained, Fault, Gpu, GpuId, KnownGpu, Launch, Lookup, ProcessId, Recipients,
    Record, Refusal, Reservation, SignalName, Warning,
};

#[derive(Debug)]
pub(crate) enum Effect {
    /// Each allocation has one at a time, whose result is an `Event::Done`.
    Task(Arc<Record>, Task),
    Host(HostEffect),
    Store(StoreEffect),
    Publish(Notice),
}

#[derive(Debug)]
pub(crate) enum Task {
    /// See that its cgroup's name is free, and where its members are.
    Check,
    /// Make its cgroup, with fence and limits, read the fence back, and label it if processes are to join.
    Make,
    /// *Slow.* Set the hard limits of its share, and read them back.
    LimitGpuMemory,
    /// *Slow* if there are any.
    JoinMembers,
    /// Put its members back, and remove its cgroup.
    Undo,

    /// *Slow.*
    Join(ProcessId),
    /// See whether a cgroup is there, and has no process that is out of bounds.
    ExamineCgroup {
        name: String,
        path: PathBuf,
    },
    /// Fence it. If that fails on one that `is_new`, lift what was done.
    Attach {
        cgroup: Attached,
        is_new: bool,
    },
    MakeLaunchFolder,
    /// *Slow.* Start the command unless that has been done. Without `may_start`, only say which. Without
    /// a `launch`, it is the one in the store.
    Launch {
        launch: Option<Arc<Launch>>,
        may_start: bool,
    },

    /// *Slow.*
    Signal(SignalName, Recipients),

    /// Fails if a process inside is out of bounds.
    ListUids,
    Observe,
    /// *Slow.*
    FindEscaped,
    /// *Slow.* Write this on its terminal or into its log.
    Tell(String),
    /// *Slow.* SIGTERM to all of its processes, escaped ones too, in an order that lets them save their work.
    Terminate,
    /// *Slow.* The same with SIGKILL.
    Kill,
    /// Lift the fences of its attached cgroups, and remove its own, unless a process has come into any.
    Remove,
    /// *Slow* if a driver can be asked. Read what its command did, and who is still on these GPUs.
    AskDriver(Vec<Gpu>),
}

#[derive(Debug)]
pub(crate) enum HostEffect {
    /// Make the hierarchy if it has gone, and list the cgroups in it that no record names.
    ListCgroups(Listing),
    /// Make the hierarchy if it has gone, and let it pass every device.
    PrepareHierarchy,
    RemoveCgroup(Cgroup),
    /// Compare an allocation's cgroups with its record, and restore their device rules.
    Repair(Arc<Record>),
    /// *Slow.* The same for the hard limits of its share.
    RepairGpuMemory(Arc<Record>),
    RepairGuard(PathBuf),
    /// Bring the CPU limits into line with the settings.
    LimitCpus,
    /// Send `Event::ProcessEnded` for this pid, or with `None` for none, in place of any earlier one.
    WatchProcess(AllocationId, Option<u32>),
    /// *Slow.* As [`Task::Tell`], with no result.
    Tell(Arc<Record>, String),
    /// *Slow.* Send the signal that warns of its time limit.
    SignalEarly(Arc<Record>),
    /// *Slow.* Make a round now, for this uncordon.
    PollGpus {
        uncordon: Ticket,
        drained: Drained,
    },
    /// *Slow.* A dry run of a queued job's launch, which has met this fault.
    CheckLaunch(Arc<Record>, Arc<str>),
    /// *Slow.* Those of records that the store has dropped.
    RemoveLaunchFolders(Vec<AllocationId>),
}

/// Why the hierarchy is listed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Listing {
    AtStart,
    Routine,
    /// An allocation's cgroup has gone, and may only have been renamed.
    AfterLoss,
}

#[derive(Debug)]
pub(crate) enum StoreEffect {
    /// Unless it is open, and its file is still in place.
    Open,
    LookUp(Lookup),
    /// Put a record on its cgroup.
    Label(Arc<Record>),
    Save(Box<Batch>),
    /// *Slow.* Have all that has been saved outlive a power cut. These wait for that.
    Sync(Vec<Waiter>),
    /// Drop the jobs and records that are past their retention at this time.
    Prune(Timestamp),
}

/// What goes on once the store has got far enough, or has failed.
#[derive(Debug)]
pub(crate) enum Waiter {
    /// The work on this allocation.
    Work(AllocationId),
    Reply(PendingReply),
}

/// The answer to a call that has changed a job. The change takes effect meanwhile, and stands if the store fails.
#[derive(Debug)]
pub(crate) struct PendingReply {
    pub(super) ticket: Ticket,
    pub(super) id: AllocationId,
    pub(super) answer: Answer,
    /// Whether the caller is told of a failure of the store.
    pub(super) needs_store: bool,
}

/// Nobody hears of any of these before a snapshot shows what it says.
#[derive(Debug)]
pub(crate) enum Notice {
    Reply(Ticket, Result<Answer, Refusal>),
    /// Without a record, it was undone.
    Changed(AllocationId, Option<Arc<Record>>),
    Repaired(Repair),
    Warning(Warning),
    Unhealthy(GpuId, Fault),
    /// For the log only.
    Info(Option<AllocationId>, String),
    /// Try again whatever could not be published.
    Retry,
    /// Recovery has ended.
    Ready,
    /// The agent must not start.
    Abort(Failure),
}

#[derive(Debug)]
pub(crate) enum Answer {
    Done,
    /// `is_new` is false for a repeat.
    Allocation {
        record: Arc<Record>,
        is_new: bool,
    },
    /// For an array, or a job whose record is no longer at hand.
    Job {
        is_new: bool,
    },
    Reservation {
        reservation: Box<Reservation>,
        is_new: bool,
    },
    /// With its index. One that the call has made go is as it last was.
    Gpu(usize, Box<KnownGpu>),
}

/// A difference between the records and the kernel that has been put right.
#[derive(Clone, Debug)]
pub(crate) struct Repair {
    pub kind: &'static str,
    pub allocation: Option<AllocationId>,
    pub cgroup: PathBuf,
}

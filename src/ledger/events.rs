//! All that can happen to the ledger. Where something could not be read, the event says so.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{Caller, Listing, Subject, Waiter};
use crate::model::{
    AllocationId, Attached, Batch, Cgroup, CommandReport, Cordon, CpuTime, DeviceNumber, Discovery, Indexes, Job,
    JobChange, Launch, LaunchFault, LookupResult, Member, MemoryReport, Policy, ProcessId, Readings, Recipients,
    Record, Refusal, Request, Reservation, SignalName, StoreContents,
};

/// A failure, in words that name its cause.
pub(crate) type Failure = String;

/// Tells which caller a reply is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket(pub u64);

#[derive(Debug)]
pub(crate) enum Event {
    // From callers.
    Call(Call),
    Cordon(CordonRequest),
    Reservation(Box<ReservationCall>),
    /// Answered at once, which shows that every earlier event has been applied.
    Ping(Ticket),
    PolicyChanged(Policy),
    /// The host is going down.
    ShuttingDown,

    // From observers and the timer.
    /// Before the start: an earlier run may have used the numbers up to this, whatever the store says.
    NumbersUsed(u64),
    /// The first event, with the first look at the GPUs.
    Started(Box<GpuRound>),
    GpusPolled(Box<GpuRound>),
    /// Once each interval.
    Inspected(Differences),
    ProcessEnded(AllocationId, u32),
    Tick,

    // The results of effects.
    Done(AllocationId, TaskResult),
    LookedUp(AllocationId, Result<LookupResult, Failure>),
    Labelled(AllocationId, Result<(), Failure>),
    Saved(Box<Batch>, Result<(), Failure>),
    /// With those who have waited for it.
    Synced(Vec<Waiter>, Result<(), Failure>),
    /// The fault of the host that a dry run has met, if any, where the allocation had met the first.
    LaunchChecked(AllocationId, Arc<str>, Option<Failure>),
    /// With its contents, unless it was open already.
    StoreOpened(Result<Option<Box<EarlierRun>>, Unreadable>),
    Pruned(Result<Vec<AllocationId>, Failure>),
    CgroupsListed(Listing, Result<Vec<UnknownCgroup>, Failure>),
    Repaired(AllocationId, Findings),
    /// True if a hard limit differed, and has been put right.
    GpuMemoryChecked(AllocationId, Result<bool, Failure>),
    GuardChecked(PathBuf, Result<GuardState, Failure>),
    /// How something went that needs no more than a warning while it fails.
    Reported {
        subject: Subject,
        code: &'static str,
        result: Result<(), Failure>,
    },
}

/// A caller's request about one allocation or job.
#[derive(Clone, Debug)]
pub(crate) struct Call {
    pub ticket: Ticket,
    pub caller: Caller,
    pub id: AllocationId,
    pub command: Command,
}

#[derive(Clone, Debug)]
pub(crate) enum Command {
    Allocate(Arc<NewRequest>),
    /// The same for a job, which is repeatable also after its end, and may be an array.
    Submit(Arc<NewRequest>),
    /// Ends a job, a member or a whole array for good.
    Cancel {
        grace: Duration,
        reason: Option<String>,
    },
    /// With a `grace`, its processes are ended. `reason` is the caller's own text.
    Release {
        grace: Option<Duration>,
        reason: Option<String>,
    },
    Change {
        time_limit: Option<Duration>,
        priority: Option<i32>,
    },
    /// For the job or the array, or for its member with this index.
    Update(Option<u32>, JobChange),
    Requeue(RequeueCall),
    Signal(SignalName, Recipients),
    Renew,
    Join(Result<Candidate, Refusal>),
    /// `name` is the caller's for `path`.
    Attach {
        name: String,
        path: PathBuf,
    },
    Launch(LaunchOrder),
}

#[derive(Clone, Debug)]
pub(crate) struct RequeueCall {
    /// As it was read a moment ago, with its members. The ledger takes this for one that it has left to the store.
    pub job: Arc<Job>,
    /// `None` is the whole job.
    pub index: Option<u32>,
    pub scope: RequeueScope,
    pub hold: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RequeueScope {
    /// What runs, and what has ended.
    All,
    /// What has ended, and has not succeeded.
    Failed,
    /// What never started because of a job that has been requeued since.
    LetDown,
}

#[derive(Clone, Debug)]
pub(crate) struct LaunchOrder {
    pub launch: Arc<Launch>,
    /// Tells one launch from another.
    pub digest: String,
    /// The uid that it runs as.
    pub uid: u32,
}

#[derive(Debug)]
pub(crate) struct ReservationCall {
    pub ticket: Ticket,
    pub caller: Caller,
    pub id: AllocationId,
    /// Still without its GPUs and its start, and with the names of the GPUs that it asks for. `None` removes it.
    pub wanted: Option<(Reservation, Option<Vec<String>>)>,
}

/// A request, and what the host says of the things that it names. A repeat needs none of that.
#[derive(Debug)]
pub(crate) struct NewRequest {
    pub request: Request,
    /// Those of an array.
    pub indexes: Option<Indexes>,
    pub command: Option<Vec<String>>,
    pub launch: Option<LaunchOrder>,
    /// `request.gpu_ids`, with `/dev` paths turned into numbers.
    pub gpu_names: Option<Vec<String>>,
    pub processes: Result<NamedProcesses, Refusal>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct NamedProcesses {
    /// The cgroups that a local user calls from.
    pub caller_cgroups: Vec<PathBuf>,
    pub members: Vec<Candidate>,
    pub tie: Option<Candidate>,
}

/// A live process that a caller has named.
#[derive(Clone, Debug)]
pub(crate) struct Candidate {
    pub process: ProcessId,
    /// Real, effective and saved.
    pub uids: [u32; 3],
    pub cgroups: Vec<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) struct CordonRequest {
    pub ticket: Ticket,
    pub caller: Caller,
    /// `None` is the whole node.
    pub gpu: Option<String>,
    /// `None` uncordons.
    pub cordon: Option<Cordon>,
}

/// One look at all of the hardware.
#[derive(Clone, Debug, Default)]
pub(crate) struct GpuRound {
    /// The uptime before anything was read.
    pub began: Duration,
    pub discovery: Discovery,
    pub report: DriverReport,
    /// The uncordon that it was made for.
    pub uncordon: Option<Ticket>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct DriverReport {
    pub readings: Readings,
    /// By pid, of those in the readings. One that is not here, or has no cgroups, is in no allocation.
    pub processes: BTreeMap<u32, ProcessDetails>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct ProcessDetails {
    pub user: Option<String>,
    pub program: Option<String>,
    pub cgroups: Vec<PathBuf>,
}

/// What seemed to differ between a snapshot and the kernel, or could not be compared.
#[derive(Debug, Default)]
pub(crate) struct Differences {
    pub allocations: Vec<AllocationId>,
    pub guards: Vec<PathBuf>,
    /// The hierarchy may have a cgroup that no record names.
    pub hierarchy: bool,
}

/// How a [`super::Task`] went.
#[derive(Debug)]
pub(crate) enum TaskResult {
    /// The members that still live, and where each is now.
    Checked(Result<Vec<Member>, Refusal>),
    Made(Result<(), Refusal>),
    GpuMemoryLimited(Result<(), Refusal>),
    MembersJoined(Result<(), Refusal>),
    /// False if a process has stayed behind in the cgroup.
    Undone(Result<bool, Failure>),

    Joined(ProcessId, Result<(), Refusal>),
    CgroupExamined(Result<ExaminedCgroup, Refusal>),
    Attached(Result<(), Refusal>),
    LaunchFolderMade(Result<PathBuf, Refusal>),
    Launched(LaunchOutcome),
    SignalSent(Result<(), Failure>),

    /// The uids of the processes in its cgroups.
    UidsListed(Result<Vec<u32>, Refusal>),
    Observed(Result<Observation, Failure>),
    EscapedFound(Result<Vec<EscapedProcess>, Failure>),
    Told,
    Signalled(Result<(), Failure>),
    /// False if the kernel still counts a process.
    Removed(Result<bool, Failure>),
    /// The report is of those GPUs about which a driver could say something.
    DriverAsked {
        command: CommandReport,
        report: DriverReport,
    },
}

#[derive(Debug)]
pub(crate) struct ExaminedCgroup {
    pub cgroup: Attached,
    /// The allocation's attached cgroups that are still there.
    pub remaining: Vec<Attached>,
}

#[derive(Debug)]
pub(crate) enum LaunchOutcome {
    Started,
    StartedBefore,
    /// With whether the command may have run even so.
    Failed {
        fault: LaunchFault,
        has_started: bool,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Observation {
    pub occupancy: Occupancy,
    /// Of a queued allocation, a process that waits for it. Of any other, its tie while that lives.
    pub waiter: Option<u32>,
    /// Somebody else has removed or renamed its cgroup.
    pub is_gone: bool,
    /// Its launched command has been started.
    pub has_launched: bool,
    /// That command has ended, with all its descendants, and its supervisor has gone.
    pub is_command_over: bool,
    /// It has had a process that could have opened a GPU, and left the cgroup.
    pub may_have_escapes: bool,
    /// This and the CPU time are read once it is empty.
    pub memory: MemoryReport,
    pub cpu_time: Option<CpuTime>,
}

/// What is in an allocation's own and attached cgroups.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Occupancy {
    #[default]
    Empty,
    /// With one of the processes, if any can be named.
    Occupied(Option<u32>),
    /// The kernel counts a process, which may be one of the agent's probes.
    Unsure,
}

/// A process that has left an allocation's cgroup with one of its GPUs open.
#[derive(Clone, Debug)]
pub(crate) struct EscapedProcess {
    pub pid: u32,
    pub file: PathBuf,
    /// False for another user's, which may only have been sent the descriptor.
    pub may_end: bool,
}

/// Why the store or a label cannot be read.
#[derive(Clone, Debug)]
pub(crate) struct Unreadable {
    pub cause: Failure,
    pub is_from_newer_release: bool,
}

/// What an earlier run has left: the store, and for each of its records, in their order, what the host has.
#[derive(Debug)]
pub(crate) struct EarlierRun {
    pub store: StoreContents,
    pub traces: Vec<Traces>,
}

/// What the host has of a stored record.
#[derive(Debug)]
pub(crate) struct Traces {
    /// The record on its cgroup.
    pub label: Option<Record>,
    /// What its launch folder says.
    pub command: CommandReport,
}

/// A cgroup in the hierarchy that no record names.
#[derive(Debug)]
pub(crate) struct UnknownCgroup {
    pub cgroup: Cgroup,
    pub label: Result<Option<Record>, Unreadable>,
    /// Also if that cannot be told.
    pub is_occupied: bool,
    /// The GPU nodes that the kernel lets it open: all of them, if it will not say.
    pub opens: BTreeSet<DeviceNumber>,
    /// The store has a released record whose id is this cgroup's name.
    pub is_name_used: bool,
}

/// What a repair found. Each `true` is a difference that has been put right.
#[derive(Debug)]
pub(crate) struct Findings {
    /// `None` if its own cgroup is gone.
    pub own: Option<OwnFindings>,
    pub attached: Vec<AttachedFindings>,
}

#[derive(Debug)]
pub(crate) struct OwnFindings {
    pub fence: Result<bool, Failure>,
    /// Of an adopted cgroup, whose rules are left alone.
    pub opens: BTreeSet<DeviceNumber>,
    pub lacks_label: bool,
}

#[derive(Debug)]
pub(crate) struct AttachedFindings {
    pub cgroup: Attached,
    pub fence: Result<bool, Failure>,
    /// The inode of a new cgroup of the same name, as systemd makes when it restarts a unit.
    pub replaced_by: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GuardState {
    Intact,
    Repaired,
    /// There is no such cgroup.
    Missing,
}

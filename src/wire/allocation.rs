//! Allocations, and the requests about them.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    AllocationId, CgroupVersion, DeviceNumber, GpuId, Origin, Outcome, ReleaseReason, Request, Stats, Waiting,
};

/// How far an allocation has come. It only ever moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It waits for its GPUs.
    Queued,
    /// Its fence is in the kernel, and its GPUs are its own.
    Active,
    /// It keeps its GPUs until its last process has ended.
    Releasing,
    /// It has ended, and holds nothing.
    Released,
}

/// One lengthening of a time limit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Extension {
    /// When it was made.
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// Who asked for it: `client:NAME` or `user:NAME`.
    pub by: String,
    /// The time limit before it.
    pub from_seconds: u64,
    /// The time limit after it.
    pub to_seconds: u64,
}

/// A named grant of zero or more GPUs, with a cgroup of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Allocation {
    /// As its owner chose it.
    pub id: AllocationId,
    /// That of the job or the member that it is an attempt of, or else its own.
    pub number: u64,
    /// How far it has come.
    pub state: State,
    /// `client:NAME` or `user:NAME`; null when adopted.
    pub owner: Option<String>,
    /// Whether the agent made its cgroup.
    pub origin: Origin,
    /// What was asked for.
    pub request: Request,
    /// Counts from 1.
    pub queue_position: Option<usize>,
    /// Why it is still queued.
    pub waiting: Option<Waiting>,
    /// Worked out from the time limits, for the first hundred in the queue. Null where those do not tell.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub estimated_start: Option<Timestamp>,
    /// The same if every job runs as long as its owner's jobs have. Null where nothing tells.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub likely_start: Option<Timestamp>,
    /// The request's, unless it has been changed since.
    pub priority: i32,
    /// How many it counts as: the request's, or a default. Null if none.
    pub cpus: Option<f64>,
    /// Its limit on main memory: the request's, or a default.
    pub memory_mib: Option<u64>,
    /// The last 16 times that its time limit was lengthened, the oldest first.
    pub extensions: Vec<Extension>,
    /// The one that applies: the request's, the default for its user, or a later change.
    pub time_limit_seconds: Option<u64>,
    /// The first KiB of what it runs, for its owner and admins only.
    pub command: Option<Vec<String>>,
    /// Empty until it is granted.
    pub gpus: Vec<GrantedGpu>,
    /// Every known GPU node that is not among those of `gpus`.
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub denied_devices: Vec<DeviceNumber>,
    /// What a process inside should have in its environment.
    pub env: BTreeMap<String, String>,
    /// What to give a container engine's `--device`; it works while the allocation is active.
    /// Null until it is granted, when adopted, and on mock mounts.
    #[schema(example = "gpufence.local/allocation=job-1")]
    pub cdi_device: Option<String>,
    /// Null until it is granted.
    pub cgroup: Option<Cgroup>,
    /// Which of its fence and limits the kernel has.
    pub enforced: Enforced,
    /// When it was asked for, or adopted.
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// Null until it is granted.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub granted_at: Option<Timestamp>,
    /// The earlier of the lease's end and the time limit.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// When a drain of one of its GPUs is to end it. Left out without one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>, format = DateTime)]
    pub drain_at: Option<Timestamp>,
    /// While it is being ended: when its processes get SIGKILL.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub kill_at: Option<Timestamp>,
    /// Null until it is released.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub released_at: Option<Timestamp>,
    /// Why it has ended, or is ending.
    pub release_reason: Option<ReleaseReason>,
    /// Who ended it and why, as a sentence. Null for one that ended by itself.
    pub release_detail: Option<String>,
    /// Null until it is released, and for a plain allocation that was given back.
    pub outcome: Option<Outcome>,
    /// Of its command; 128 + the signal if it was killed.
    pub exit_code: Option<i32>,
    /// The signal that killed its command, as in `SIGSEGV`.
    pub signal: Option<String>,
    /// What it has done with its GPUs.
    pub stats: Stats,
    /// For how long all of its GPUs have been idle, once that is `idle.after_seconds` or more.
    pub idle_seconds: Option<u64>,
    /// The preempted allocation whose command it runs again.
    pub retry_of: Option<AllocationId>,
    /// The allocation that runs its command again. Null until this one is released.
    pub retried_as: Option<AllocationId>,
}

/// One GPU of an allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GrantedGpu {
    /// Stable across boots.
    pub id: GpuId,
    /// Among the node's GPUs. Inside the fence, runtimes count from 0 again.
    pub index: u32,
    /// The nodes that the fence lets through for it.
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub devices: Vec<DeviceNumber>,
}

/// An allocation's own cgroup.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cgroup {
    /// The interface that fences it.
    pub version: CgroupVersion,
    /// The folder that carries the fence.
    #[schema(value_type = String)]
    pub path: PathBuf,
    /// To join, write a pid into each of these.
    #[schema(value_type = Vec<String>)]
    pub procs_files: Vec<PathBuf>,
    /// Other managers' cgroups that carry the same fence.
    pub attached: Vec<String>,
}

/// What the kernel enforces for an allocation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Enforced {
    /// The fence. False on mock mounts.
    pub devices: bool,
    /// A CPU weight or ceiling.
    pub cpu: bool,
    /// A memory limit.
    pub memory: bool,
    /// The driver or the kernel holds it to `share_mib`. Otherwise the agent ends it if it takes more.
    pub gpu_memory: bool,
}

/// A list of allocations.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Allocations {
    /// In order of arrival.
    pub allocations: Vec<Allocation>,
    /// Events can go on from here.
    pub revision: u64,
    /// The `after` of the next page, or null.
    pub next: Option<String>,
}

/// Narrows a list of allocations.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct AllocationFilter {
    /// Without it, those not yet released. `released` gives the newest 1,000, or with `limit` all from the oldest on.
    pub state: Option<State>,
    /// `client:NAME` or `user:NAME`.
    pub owner: Option<String>,
    /// `key=value`. It may repeat, and then all must fit.
    #[serde(default)]
    #[param(required = false)]
    pub label: Vec<String>,
    /// Only the caller's own.
    #[serde(default)]
    #[param(required = false)]
    pub mine: bool,
    /// Only those whose request has this name.
    pub name: Option<String>,
    /// Only those whose id starts with this.
    pub id_prefix: Option<String>,
    /// Leaves out those that were released before this time.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// The size of a page.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    /// The `next` of the page before.
    #[param(pattern = "^[0-9]{1,18}\\.[A-Za-z0-9][A-Za-z0-9_-]{0,127}$")]
    pub after: Option<String>,
}

/// How to release an allocation.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct Release {
    /// End its processes first.
    #[serde(default)]
    pub kill: bool,
    /// With `kill`: the time between SIGTERM and SIGKILL. With 0 there is no SIGTERM.
    #[serde(default)]
    pub grace_seconds: u32,
    /// It goes into `release_detail`. At most 512 bytes.
    pub reason: Option<String>,
}

/// Changes to a queued or active allocation.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Change {
    /// It counts from the grant, as the request's does.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub time_limit_seconds: Option<u64>,
    /// A local user can only lower it.
    #[schema(minimum = -1000, maximum = 1000)]
    pub priority: Option<i32>,
}

/// A signal for all of an allocation's processes.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Signal {
    /// Its name, with or without `SIG`.
    #[schema(example = "USR1")]
    pub signal: String,
}

/// Joins a process to an allocation.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Join {
    pub pid: u32,
}

/// Attaches an existing cgroup to an allocation.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub(crate) struct Attach {
    /// From the mount, as `/proc/PID/cgroup` shows it.
    #[schema(example = "/system.slice/x.scope")]
    pub path: String,
}

/// What a probe found inside an allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Verification {
    /// Each device is as expected.
    pub ok: bool,
    /// Each GPU node and shared device.
    pub devices: Vec<DeviceCheck>,
}

/// One device, probed from inside an allocation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct DeviceCheck {
    /// Its `major:minor`.
    #[schema(value_type = String, example = "195:0")]
    pub device: DeviceNumber,
    /// What the grant says.
    pub expected: Access,
    /// What the kernel said.
    pub actual: Access,
}

/// Whether a device can be opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Access {
    /// The kernel's device check passes.
    Allow,
    /// Opening it gives `EPERM`.
    Deny,
}

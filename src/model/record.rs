//! All that is known of one allocation. The ledger has the rules by which its state changes.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    AllocationId, Cgroup, DeviceClasses, DeviceNumber, DevicePolicy, GpuId, HardLimit, Measured, Now, Owner, Request,
    Vendor, words,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    pub id: AllocationId,
    /// Counts its changes, so that the newer of store and label can be told.
    pub edition: u64,
    /// Its place in the order of arrival.
    pub serial: u64,
    pub boot_id: String,
    pub created_at: Timestamp,
    pub origin: Origin,
    pub owner: Option<Owner>,
    /// The limits of `[users]` apply.
    pub limited: bool,
    /// Without its `launch` and `command`.
    pub request: Request,
    /// `request.gpu_ids`, by the ids that those GPUs have now.
    pub wanted: Option<Vec<GpuId>>,
    /// `request.pids`, and those that have joined since.
    pub members: Vec<Member>,
    /// `request.tied_to_pid`.
    pub tie: Option<ProcessId>,
    /// The request's, or the one that `[users]` imposes.
    pub time_limit: Option<Duration>,
    pub lease_ends: Option<Now>,
    /// The request's, unless it has been changed since.
    pub priority: i32,
    /// Those in `request.after` that have not ended.
    pub waits_for: Vec<AllocationId>,
    /// The start of what it runs.
    pub command: Option<Vec<String>>,
    pub submitted: Option<Submitted>,
    /// It has been told that its time is nearly up.
    pub is_warned: bool,
    /// While it is queued: the GPUs that are being freed for it, and that nobody else gets.
    pub promised: Vec<GpuId>,
    /// The preempted allocation whose command it runs again.
    pub retry_of: Option<AllocationId>,
    /// The allocation that runs its command again, once it has been preempted and is released.
    pub retry: Option<AllocationId>,
    /// A change to this alone is saved, but is neither labelled nor announced.
    pub measured: Measured,
    pub state: State,
}

/// A launch that came with the request. The launch itself is in the store only.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Submitted {
    pub digest: String,
    pub uid: u32,
}

/// A command as a record keeps it: its first KiB.
pub(crate) fn shortened(command: &[String]) -> Vec<String> {
    let (mut room, mut words) = (1024, Vec::new());
    for word in command {
        if word.len() >= room {
            words.push(format!("{}…", &word[..word.floor_char_boundary(room)]));
            break;
        }
        room -= word.len() + 1;
        words.push(word.clone());
    }
    words
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum State {
    Queued,
    /// Its GPUs are taken, and its cgroup is being made.
    Preparing {
        resources: Resources,
        /// A caller has been told that it is queued. Otherwise nobody knows of it yet.
        was_queued: bool,
    },
    Active {
        resources: Resources,
        granted_at: Now,
    },
    /// It keeps its GPUs until its processes and its cgroup are gone.
    Releasing {
        resources: Resources,
        /// `None` if its grant failed, and left a process inside.
        granted_at: Option<Now>,
        reason: ReleaseReason,
        detail: Option<String>,
        /// The uptime at which its processes get SIGKILL. Until then they have had SIGTERM.
        kill_at: Option<Duration>,
    },
    Released {
        /// What it had, unless it ended in the queue.
        resources: Option<Resources>,
        granted_at: Option<Now>,
        reason: ReleaseReason,
        detail: Option<String>,
        released_at: Timestamp,
        exit_code: Option<i32>,
    },
}

/// A [`State`] without its contents, in the order of an allocation's life.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    Queued,
    Preparing,
    Active,
    Releasing,
    Released,
}

impl fmt::Display for Phase {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Queued => "queued",
            Self::Preparing => "preparing",
            Self::Active => "active",
            Self::Releasing => "releasing",
            Self::Released => "released",
        })
    }
}

/// What an allocation has been given, and what has run on it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resources {
    pub gpus: Vec<Grant>,
    pub cgroup: Cgroup,
    pub had_processes: bool,
    pub launch: Option<Launched>,
}

/// One GPU of an allocation. `index` and `devices` follow the GPU, and hold for one boot.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Grant {
    pub id: GpuId,
    /// The GPU's, where `id` is not it.
    pub uuid: Option<GpuId>,
    pub index: u32,
    pub vendor: Vendor,
    pub devices: Vec<DeviceNumber>,
    /// How much of the GPU, for usage: 1, or a share's part of its memory.
    pub fraction: f64,
    /// What holds a share to its size on this GPU. Without one, it is only policed.
    pub hard_limit: Option<HardLimit>,
}

/// One process, told from a later one with the same pid by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ProcessId {
    pub pid: u32,
    pub started: u64,
}

/// A process that joins, and the cgroups to put it back into if the grant fails.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Member {
    pub process: ProcessId,
    pub homes: Vec<PathBuf>,
}

/// A command that has been launched. The launch itself is in the store only.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Launched {
    /// Tells a repeat from a different launch.
    pub digest: String,
    /// Where its logs and its exit code were put.
    pub folder: PathBuf,
}

/// How an allocation came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Origin {
    /// A caller asked for it.
    Request,
    /// A cgroup that the agent did not make.
    Adopted,
    /// An origin from a later release.
    #[serde(other)]
    Other,
}

/// Why an allocation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ReleaseReason {
    /// A caller released it.
    Requested,
    /// Its processes ended.
    Exited,
    /// It was not renewed in time.
    LeaseExpired,
    /// Its time was up.
    TimeLimit,
    /// It kept using more of a GPU's memory than its share.
    OverShare,
    /// Somebody else removed its cgroup.
    CgroupGone,
    /// The host was booted again.
    Reboot,
    /// Its turn came, but its fence could not be made or its processes could not join.
    EnforcementFailed,
    /// An allocation in its `after` did not end with exit code 0.
    DependencyFailed,
    /// The command that came with its request could not be started.
    LaunchFailed,
    /// An administrator drained its GPU or the node.
    Drained,
    /// It left its GPUs idle while another job waited for them.
    Idle,
    /// It was preemptible, and an ordinary job needed its GPUs.
    Preempted,
    /// A reason from a later release.
    #[serde(other)]
    Other,
}

impl Record {
    /// A queued one, with no owner and no limits.
    pub(crate) fn new(id: AllocationId, request: Request, boot_id: &str, now: Now) -> Self {
        Self {
            id,
            edition: 0,
            serial: 0,
            boot_id: boot_id.to_owned(),
            created_at: now.wall,
            origin: Origin::Request,
            owner: None,
            limited: false,
            request,
            wanted: None,
            members: Vec::new(),
            tie: None,
            time_limit: None,
            lease_ends: None,
            priority: 0,
            waits_for: Vec::new(),
            command: None,
            submitted: None,
            is_warned: false,
            promised: Vec::new(),
            retry_of: None,
            retry: None,
            measured: Measured::default(),
            state: State::Queued,
        }
    }

    pub(crate) fn phase(&self) -> Phase {
        match self.state {
            State::Queued => Phase::Queued,
            State::Preparing { .. } => Phase::Preparing,
            State::Active { .. } => Phase::Active,
            State::Releasing { .. } => Phase::Releasing,
            State::Released { .. } => Phase::Released,
        }
    }

    /// What it has, or had.
    pub(crate) fn resources(&self) -> Option<&Resources> {
        match &self.state {
            State::Queued => None,
            State::Preparing { resources, .. } | State::Active { resources, .. } => Some(resources),
            State::Releasing { resources, .. } => Some(resources),
            State::Released { resources, .. } => resources.as_ref(),
        }
    }

    /// What it has now.
    pub(crate) fn resources_mut(&mut self) -> Option<&mut Resources> {
        match &mut self.state {
            State::Queued | State::Released { .. } => None,
            State::Preparing { resources, .. } | State::Active { resources, .. } => Some(resources),
            State::Releasing { resources, .. } => Some(resources),
        }
    }

    pub(crate) fn gpus(&self) -> &[Grant] {
        self.resources().map_or(&[], |resources| &resources.gpus)
    }

    pub(crate) fn cgroup(&self) -> Option<&Cgroup> {
        self.resources().map(|resources| &resources.cgroup)
    }

    pub(crate) fn launch(&self) -> Option<&Launched> {
        self.resources()?.launch.as_ref()
    }

    /// A command has been launched in it, or is to be.
    pub(crate) fn has_launch(&self) -> bool {
        self.launch().is_some() || self.submitted.is_some()
    }

    pub(crate) fn granted_at(&self) -> Option<Now> {
        match self.state {
            State::Queued | State::Preparing { .. } => None,
            State::Active { granted_at, .. } => Some(granted_at),
            State::Releasing { granted_at, .. } | State::Released { granted_at, .. } => granted_at,
        }
    }

    /// Of one that holds its GPUs.
    pub(crate) fn granted_at_mut(&mut self) -> Option<&mut Now> {
        match &mut self.state {
            State::Active { granted_at, .. } => Some(granted_at),
            State::Releasing { granted_at, .. } => granted_at.as_mut(),
            _ => None,
        }
    }

    pub(crate) fn release_reason(&self) -> Option<ReleaseReason> {
        match self.state {
            State::Releasing { reason, .. } | State::Released { reason, .. } => Some(reason),
            _ => None,
        }
    }

    /// Who has ended it and why, as a sentence. `None` if it has not ended, or has ended by itself.
    pub(crate) fn release_detail(&self) -> Option<String> {
        let (State::Releasing { reason, detail, .. } | State::Released { reason, detail, .. }) = &self.state else {
            return None;
        };
        let span = |seconds: Option<u64>| words::duration(Duration::from_secs(seconds.unwrap_or(0)));
        detail.clone().or_else(|| {
            Some(match reason {
                ReleaseReason::LeaseExpired => {
                    format!("Its lease of {} was not renewed in time.", span(self.request.lease_seconds))
                }
                ReleaseReason::TimeLimit => {
                    format!("It reached its time limit of {}.", words::duration(self.time_limit?))
                }
                ReleaseReason::OverShare => {
                    format!(
                        "It kept using more than its share of {} of GPU memory.",
                        words::size(self.request.share_mib?)
                    )
                }
                ReleaseReason::CgroupGone => "Another program removed its cgroup.".into(),
                ReleaseReason::Reboot => "The host was shut down or restarted.".into(),
                ReleaseReason::EnforcementFailed => {
                    "Its cgroup could not be set up, or its processes could not be moved into it.".into()
                }
                _ => return None,
            })
        })
    }

    /// The uptime at which it is to be told that its time is nearly up.
    pub(crate) fn warning_at(&self) -> Option<Duration> {
        const NOTICE: Duration = Duration::from_secs(600);
        let limit = self.time_limit.filter(|limit| *limit > NOTICE && !self.is_warned && self.kill_at().is_none())?;
        Some(
            self.granted_at()
                .filter(|_| self.is_fenced() && self.gets_notices())?
                .uptime
                .saturating_add(limit - NOTICE),
        )
    }

    /// It has a terminal or a log that a person reads. Those of another manager's processes are left alone.
    pub(crate) fn gets_notices(&self) -> bool {
        self.command.is_some() || self.has_launch() || self.limited
    }

    pub(crate) fn kill_at(&self) -> Option<Duration> {
        if let State::Releasing { kill_at, .. } = self.state { kill_at } else { None }
    }

    pub(crate) fn released_at(&self) -> Option<Timestamp> {
        if let State::Released { released_at, .. } = self.state { Some(released_at) } else { None }
    }

    pub(crate) fn exit_code(&self) -> Option<i32> {
        if let State::Released { exit_code, .. } = self.state { exit_code } else { None }
    }

    /// The allocation that runs its command again, or will.
    pub(crate) fn retried_as(&self) -> Option<&AllocationId> {
        self.retry.as_ref().filter(|_| self.release_reason() == Some(ReleaseReason::Preempted))
    }

    pub(crate) fn has_hard_limits(&self) -> bool {
        self.gpus().iter().any(|grant| grant.hard_limit.is_some())
    }

    /// Its GPUs are taken.
    pub(crate) fn holds(&self) -> bool {
        matches!(self.phase(), Phase::Preparing | Phase::Active | Phase::Releasing)
    }

    /// Its cgroup has been made, and has to stay fenced and labelled.
    pub(crate) fn is_fenced(&self) -> bool {
        matches!(self.phase(), Phase::Active | Phase::Releasing)
    }

    /// Callers have been told of it.
    pub(crate) fn is_public(&self) -> bool {
        !matches!(self.state, State::Preparing { was_queued: false, .. })
    }

    /// The processes for whose sake it is in the queue. Once all in its `pids` have ended it cannot start, so then
    /// a tie does not keep it there.
    pub(crate) fn waiters(&self) -> impl Iterator<Item = ProcessId> {
        self.members.iter().map(|member| member.process).chain(self.tie.filter(|_| self.members.is_empty()))
    }

    /// It ends when its processes do.
    pub(crate) fn ends_with_processes(&self) -> bool {
        match self.phase() {
            Phase::Queued => self.waiters().next().is_some(),
            Phase::Active => self.request.release_when_empty || self.has_launch() || self.tie.is_some(),
            Phase::Releasing => true,
            Phase::Preparing | Phase::Released => false,
        }
    }

    pub(crate) fn devices(&self) -> impl Iterator<Item = DeviceNumber> {
        self.gpus().iter().flat_map(|grant| &grant.devices).copied()
    }

    pub(crate) fn policy<'a>(&self, classes: &'a DeviceClasses) -> DevicePolicy<'a> {
        DevicePolicy { classes, granted: self.devices().collect() }
    }

    /// When, and why, it will be ended if nothing changes.
    pub(crate) fn expiry(&self) -> Option<(Now, ReleaseReason)> {
        let limit = self.granted_at().zip(self.time_limit);
        let limit = limit.map(|(at, limit)| (at.plus(limit), ReleaseReason::TimeLimit));
        let lease = self.lease_ends.map(|at| (at, ReleaseReason::LeaseExpired));
        let is_pending = self.phase() != Phase::Released && self.kill_at().is_none();
        limit.into_iter().chain(lease).filter(|_| is_pending).min_by_key(|(at, _)| at.uptime)
    }
}

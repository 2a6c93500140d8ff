//! All that is known of one allocation.
//!
//! ```text
//!   Queued ──► Preparing ──► Active ──► Releasing ──► Released
//!     │            └──► (undone)                         ▲
//!     └──────────────────────────────────────────────────┘
//! ```
//!
//! The store and the cgroup's label both hold a [`Record`], so these types are a stored format: a
//! new field needs a default, and any other change needs a migration.

use std::path::PathBuf;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AllocationId, Cgroup, DeviceClasses, DeviceNumber, GpuId, Owner, Policy, Request, Vendor};

/// One moment on two clocks. Deadlines use `uptime`, which nobody can set.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Now {
    pub wall: Timestamp,
    pub uptime: Duration,
}

impl Now {
    pub(crate) fn plus(self, span: Duration) -> Self {
        Self { wall: self.wall.checked_add(span).unwrap_or(Timestamp::MAX), uptime: self.uptime.saturating_add(span) }
    }

    /// By how much the wall clock has been set forward since `earlier`, if by more than a minute either way.
    pub(crate) fn jump_since(self, earlier: Self) -> Option<SignedDuration> {
        let jump = self.wall.duration_since(earlier.plus(self.uptime.saturating_sub(earlier.uptime)).wall);
        (jump.abs() > SignedDuration::from_mins(1)).then_some(jump)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Queued,
    /// Its GPUs are taken, and its cgroup is being made. No caller has been told.
    Preparing,
    Active,
    Releasing,
    Released,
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
    /// A reason from a later release.
    #[serde(other)]
    Other,
}

/// One GPU of an allocation. `index` and `devices` follow the card, and hold for one boot.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Grant {
    pub id: GpuId,
    /// The card's, where `id` is not it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uuid: Option<GpuId>,
    pub index: u32,
    pub vendor: Vendor,
    pub devices: Vec<DeviceNumber>,
    /// How much of the GPU, for usage: 1, or a share's part of its memory.
    pub fraction: f64,
}

/// One process, told from a later one with the same pid by its start time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Pinned {
    pub pid: u32,
    pub started: u64,
}

/// A process that is to join, and the cgroups to put it back into if the grant fails.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Member {
    pub process: Pinned,
    pub homes: Vec<PathBuf>,
}

/// An order to end an allocation's processes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Kill {
    /// The uptime of SIGKILL. Until then they have had SIGTERM.
    pub at: Duration,
}

/// A command that has been launched. Neither it nor its environment is stored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Launched {
    /// Tells a repeat from a different launch.
    pub digest: String,
    /// Has its logs and its exit code.
    pub folder: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub id: AllocationId,
    /// Counts its changes, so that the newer of store and label can be told.
    pub edition: u64,
    /// Its place in the order of arrival.
    pub serial: u64,
    pub boot_id: String,
    pub phase: Phase,
    pub origin: Origin,
    pub owner: Option<Owner>,
    /// The limits of `[users]` apply.
    pub limited: bool,
    pub request: Request,
    /// `request.gpu_ids`, as they resolved on arrival.
    pub wanted: Option<Vec<GpuId>>,
    /// `request.pids`, and those that have joined since.
    pub members: Vec<Member>,
    /// `request.tied_to_pid`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tie: Option<Pinned>,
    /// A caller has been told that it is queued.
    pub waited: bool,
    pub gpus: Vec<Grant>,
    pub cgroup: Option<Cgroup>,
    pub had_processes: bool,
    /// The request's, or the one that `[users]` imposes.
    pub time_limit: Option<Duration>,
    pub lease_ends: Option<Now>,
    pub kill: Option<Kill>,
    pub launch: Option<Launched>,
    pub exit_code: Option<i32>,
    pub created_at: Timestamp,
    pub granted_at: Option<Now>,
    pub released_at: Option<Timestamp>,
    pub release_reason: Option<ReleaseReason>,
}

impl Record {
    pub(crate) fn new(id: AllocationId, request: Request, boot_id: &str, now: Now) -> Self {
        Self {
            id,
            edition: 0,
            serial: 0,
            boot_id: boot_id.to_owned(),
            phase: Phase::Queued,
            origin: Origin::Request,
            owner: None,
            limited: false,
            request,
            wanted: None,
            members: Vec::new(),
            tie: None,
            waited: false,
            gpus: Vec::new(),
            cgroup: None,
            had_processes: false,
            time_limit: None,
            lease_ends: None,
            kill: None,
            launch: None,
            exit_code: None,
            created_at: now.wall,
            granted_at: None,
            released_at: None,
            release_reason: None,
        }
    }

    /// Its GPUs are taken.
    pub(crate) fn holds(&self) -> bool {
        matches!(self.phase, Phase::Preparing | Phase::Active | Phase::Releasing)
    }

    /// No agent writes other amounts. They would overflow the ledger's sums, or not come back from the store.
    pub(crate) fn has_sound_amounts(&self) -> bool {
        /// All that 64 bits can address.
        const MAX_MIB: u64 = 1 << 44;
        let request = &self.request;
        // A share of no GPU may have any size.
        let share_mib = request.share_mib.filter(|_| !self.gpus.is_empty());
        self.edition.max(self.serial) < 1 << 63
            && request.memory_mib.max(share_mib).is_none_or(|mib| mib <= MAX_MIB)
            && request.cpus.is_none_or(|cpus| (0.0..=u32::MAX.into()).contains(&cpus))
            && self.gpus.iter().all(|grant| (0.0..=1.0).contains(&grant.fraction))
    }

    /// Callers have been told of it.
    pub(crate) fn is_public(&self) -> bool {
        self.phase != Phase::Preparing || self.waited
    }

    /// The processes for whose sake it is in the queue.
    pub(crate) fn waiters(&self) -> impl Iterator<Item = Pinned> {
        self.members.iter().map(|member| member.process).chain(self.tie)
    }

    /// It ends when its processes do.
    pub(crate) fn ends_with_processes(&self) -> bool {
        match self.phase {
            Phase::Queued => self.waiters().next().is_some(),
            Phase::Active => self.request.release_when_empty || self.launch.is_some() || self.tie.is_some(),
            Phase::Releasing => true,
            Phase::Preparing | Phase::Released => false,
        }
    }

    pub(crate) fn policy<'a>(&self, classes: &'a DeviceClasses) -> Policy<'a> {
        Policy { classes, granted: self.gpus.iter().flat_map(|grant| &grant.devices).copied().collect() }
    }

    /// When, and why, it will be ended if nothing changes.
    pub(crate) fn expiry(&self) -> Option<(Now, ReleaseReason)> {
        let limit = self.granted_at.zip(self.time_limit).map(|(at, limit)| (at.plus(limit), ReleaseReason::TimeLimit));
        let lease = self.lease_ends.map(|at| (at, ReleaseReason::LeaseExpired));
        let pending = self.phase != Phase::Released && self.kill.is_none();
        limit.into_iter().chain(lease).filter(|_| pending).min_by_key(|(at, _)| at.uptime)
    }
}

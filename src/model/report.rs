//! What the host can tell of a command that has run. `outcome` has what follows from that.

use serde::{Deserialize, Serialize};

use super::Now;

/// How a command's own process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitStatus {
    Code(i32),
    Signal(i32),
}

impl ExitStatus {
    /// As a shell gives it.
    pub(crate) fn exit_code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + signal,
        }
    }
}

/// What is known of an allocation's command. `None` is what nobody has noted, or what cannot be read.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct CommandReport {
    pub status: Option<ExitStatus>,
    pub exited_at: Option<Now>,
    /// When the last of the command's descendants ended.
    pub emptied_at: Option<Now>,
    /// Its supervisor had got SIGTERM before the command exited, as all processes do when the host shuts down.
    pub was_terminated: bool,
}

/// What the memory controller has counted for an allocation's cgroup.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MemoryReport {
    /// How many of its processes the kernel has killed for lack of memory.
    pub oom_kills: u64,
    pub peak_mib: Option<u64>,
    /// Only after a kill. It is that of its request, or that of its owner's login if that is lower.
    pub limit_mib: Option<u64>,
}

/// What all processes of an allocation have taken together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct CpuTime {
    pub user_ms: u64,
    pub system_ms: u64,
}

/// Why a command could not be started.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum LaunchFault {
    /// The host is at fault, so a later try may work: the name service, a full disk, a folder that is not mounted.
    Host(String),
    /// The command, as it was sent, cannot run.
    Command(String),
}

//! What an allocation holds: its GPUs, its cgroup, its processes and its command.

use std::path::PathBuf;

use super::{Cgroup, CpuTime, DeviceNumber, GpuId, HardLimit, MemoryReport, Vendor};

/// What an allocation has been given, and what has run on it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Resources {
    pub gpus: Vec<Grant>,
    pub cgroup: Cgroup,
    pub had_processes: bool,
    pub launch: Option<Launched>,
    /// This and the CPU time are read before its cgroup is removed.
    pub memory: MemoryReport,
    pub cpu_time: Option<CpuTime>,
}

impl Resources {
    pub(crate) fn new(gpus: Vec<Grant>, cgroup: Cgroup) -> Self {
        Self { gpus, cgroup, had_processes: false, launch: None, memory: MemoryReport::default(), cpu_time: None }
    }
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
    /// The ledger has heard that it has started. If not, only the folder can tell.
    pub has_started: bool,
}

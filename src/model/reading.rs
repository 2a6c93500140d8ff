//! How the GPUs are doing, and who uses them.

use std::collections::BTreeMap;

use super::{ErrorCount, Fault, GpuId, Health};

pub(crate) type Readings = BTreeMap<GpuId, Reading>;

/// One look at one GPU. What the driver cannot say is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub utilization_percent: Option<u32>,
    pub memory_used_mib: Option<u64>,
    /// A counter, which starts again when the driver is loaded.
    pub energy_millijoules: Option<u64>,
    pub temperature_celsius: Option<u32>,
    pub slowdown_celsius: Option<u32>,
    pub shutdown_celsius: Option<u32>,
    /// Those that use it, less monitors, the programs in `gpus.ignore_holders` and the agent.
    pub processes: Vec<GpuProcess>,
    /// Monitors and the programs in `gpus.ignore_holders`. The ledger counts those that are inside an allocation.
    pub monitors: Vec<GpuProcess>,
    /// The part of `memory_used_mib` that belongs to no process, not even an ignored one.
    pub unowned_memory_mib: Option<u64>,
    /// A desktop draws on it. The agent adds those that are in `processes` and in no allocation.
    pub drives_display: bool,
    /// Something that has happened to the GPU. It need be reported only once: the ledger keeps it.
    pub fault: Option<Fault>,
    /// They are reported in every round. The ledger knows which counts are new.
    pub error_counts: Vec<ErrorCount>,
    pub health: Health,
    /// Why no job could run on it yet.
    pub unready: Option<&'static str>,
    /// How often its card has raised each XID since the agent started.
    pub xids: BTreeMap<u64, u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
    /// It computes nothing there.
    pub only_draws: bool,
}

impl GpuProcess {
    /// It draws, and with more than the few MiB that a desktop takes on each card that it merely knows of.
    pub(crate) fn shows_something(&self) -> bool {
        self.only_draws && self.memory_mib.is_none_or(|mib| mib > 8)
    }
}

//! How the GPUs are doing, and who uses them.

use std::collections::BTreeMap;

use super::GpuId;

pub(crate) type Readings = BTreeMap<GpuId, Reading>;

/// One look at one GPU. What the driver cannot say is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Reading {
    pub utilization_percent: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub temperature_celsius: Option<u32>,
    pub slowdown_celsius: Option<u32>,
    pub shutdown_celsius: Option<u32>,
    /// Those that use it, less the programs in `gpus.ignore_holders` and the agent.
    pub processes: Vec<GpuProcess>,
    /// A fault of the GPU itself. It need be reported only once: the ledger keeps it.
    pub fault: Option<String>,
    /// Since when every reading has found it doing nothing. The agent fills it in.
    pub idle_since: Option<jiff::Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuProcess {
    pub pid: u32,
    pub memory_mib: Option<u64>,
}

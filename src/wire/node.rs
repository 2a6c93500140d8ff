//! The node and its GPUs.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AllocationId, CgroupVersion, DeviceNumber, GpuId, Vendor, Warning, Withheld};

/// The node report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    /// Where a scheduler reaches this agent.
    pub url: Option<String>,
    pub version: String,
    pub boot_id: String,
    /// Grows with every change, also across restarts.
    pub revision: u64,
    pub cgroup_version: CgroupVersion,
    /// False on mock mounts.
    pub enforcing: bool,
    pub cordoned: bool,
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub shared_devices: Vec<DeviceNumber>,
    pub capacity: Resources,
    pub available: Resources,
    /// The largest request that could ever be granted here.
    pub max_allocation: MaxAllocation,
    /// How many times the agent has mended something since it started.
    pub repairs: u64,
    pub warnings: Vec<Warning>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Resources {
    pub gpus: usize,
    pub cpus: f64,
    pub memory_mib: u64,
    /// Of the GPUs whose size is known.
    pub gpu_memory_mib: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MaxAllocation {
    pub gpus: usize,
    pub cpus: f64,
    pub memory_mib: u64,
    pub memory_per_gpu_mib: Option<u64>,
}

/// A whole GPU, a MIG slice or an AMD partition. Any unknown value is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Gpu {
    pub id: GpuId,
    /// PCI order; for declared GPUs, the order given.
    pub index: u32,
    pub vendor: Vendor,
    pub model: Option<String>,
    /// The package that a slice belongs to.
    pub parent: Option<GpuId>,
    pub pci_address: Option<String>,
    pub numa_node: Option<u32>,
    pub memory_mib: Option<u64>,
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub devices: Vec<DeviceNumber>,
    pub utilization_percent: Option<u32>,
    pub memory_used_mib: Option<u64>,
    pub temperature_celsius: Option<u32>,
    /// Since when it has been held and every reading has found it doing nothing.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub idle_since: Option<Timestamp>,
    pub processes: Vec<GpuProcess>,
    pub allocations: Vec<AllocationId>,
    pub withheld: Vec<Withheld>,
    /// No allocation has it and nothing withholds it.
    pub available: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GpuProcess {
    pub pid: u32,
    pub user: Option<String>,
    /// Null for a process outside every allocation.
    pub allocation: Option<AllocationId>,
    pub memory_mib: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Gpus {
    pub gpus: Vec<Gpu>,
    pub revision: u64,
}

/// How well two GPUs are linked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Link {
    /// The one with the lower index.
    pub a: GpuId,
    pub b: GpuId,
    /// Higher is better: 10 to 60 over PCIe, 100 for each NVLink or an XGMI link, 10000 within one package.
    pub score: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Links {
    /// Each pair once. A pair whose link is unknown is left out.
    pub links: Vec<Link>,
    pub revision: u64,
}

/// Withholds a GPU or the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cordon {
    /// At most 512 bytes.
    pub reason: Option<String>,
}

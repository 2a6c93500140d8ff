//! The node and its GPUs.

use std::collections::BTreeMap;
use std::ops::Not;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{AllocationId, CgroupVersion, DeviceNumber, GpuId, Vendor, Warning, Withheld};

/// The node report.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Node {
    /// `node.name`, or the host name.
    pub name: String,
    /// From `node.labels`.
    pub labels: BTreeMap<String, String>,
    /// Where a scheduler reaches this agent.
    pub url: Option<String>,
    /// Of the agent.
    pub version: String,
    /// The kernel's, which changes at each boot.
    pub boot_id: String,
    /// Random, and new at each start of the agent. Two addresses that give the same one lead to one agent.
    pub instance: String,
    /// Grows with every change, also across restarts.
    pub revision: u64,
    /// The interface that fences new allocations.
    pub cgroup_version: CgroupVersion,
    /// False on mock mounts.
    pub enforcing: bool,
    /// All GPUs are withheld from new allocations.
    pub cordoned: bool,
    /// The nodes that every GPU user needs, and every allocation can open.
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub shared_devices: Vec<DeviceNumber>,
    /// What the node offers: all but its excluded GPUs.
    pub capacity: Resources,
    /// The part of it that is neither taken, withheld nor reserved at this time.
    pub available: Resources,
    /// The largest request that could ever be granted here.
    pub max_allocation: MaxAllocation,
    /// So many GPUs are kept for short jobs. They are no particular ones, and count as available.
    #[serde(default)]
    pub short_gpus: usize,
    /// The longest time limit that counts as short.
    #[serde(default)]
    pub short_seconds: u64,
    /// From SIGTERM to SIGKILL, when the agent ends a job.
    pub grace_seconds: u32,
    /// How many times the agent has repaired something since it started.
    pub repairs: u64,
    /// What an operator should look at.
    pub warnings: Vec<Warning>,
}

/// An amount of what a node has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Resources {
    /// A slice or partition counts as one.
    pub gpus: usize,
    /// It may have a fraction.
    pub cpus: f64,
    /// Of the host.
    pub memory_mib: u64,
    /// Of the GPUs whose size is known.
    pub gpu_memory_mib: u64,
}

/// The most that one request can have. Each value stands by itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct MaxAllocation {
    /// Of one vendor, since a grant never mixes them. MIG slices count as one, unless a request names them.
    pub gpus: usize,
    /// All that the node offers.
    pub cpus: f64,
    /// All of the host's that the node offers.
    pub memory_mib: u64,
    /// Of the largest GPU; null if no size is known.
    pub memory_per_gpu_mib: Option<u64>,
}

/// A whole GPU, a MIG slice or an AMD partition. Any unknown value is null.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Gpu {
    /// Stable across boots.
    pub id: GpuId,
    /// PCI order; for declared GPUs, the order given.
    pub index: u32,
    /// Who made it.
    pub vendor: Vendor,
    /// As the driver names it.
    pub model: Option<String>,
    /// The package that a slice belongs to.
    pub parent: Option<GpuId>,
    /// As in `0000:07:00.0`.
    pub pci_address: Option<String>,
    /// The one that it is nearest to.
    pub numa_node: Option<u32>,
    /// Its own memory.
    pub memory_mib: Option<u64>,
    /// Its nodes, the main one first.
    #[schema(value_type = Vec<String>, example = json!(["195:0"]))]
    pub devices: Vec<DeviceNumber>,
    /// At the last reading.
    pub utilization_percent: Option<u32>,
    /// At the last reading.
    pub memory_used_mib: Option<u64>,
    /// At the last reading.
    pub temperature_celsius: Option<u32>,
    /// Since when it has been held and every reading has found it below `idle.below_percent`.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub idle_since: Option<Timestamp>,
    /// A desktop draws on it, so it is granted after the others.
    pub drives_display: bool,
    /// The driver or the kernel can hold a share of it to its size.
    pub hard_memory_limits: bool,
    /// Otherwise, what that would take.
    pub hard_memory_limits_need: Option<String>,
    /// Those that use it, less monitors and the programs in `gpus.ignore_holders`.
    pub processes: Vec<GpuProcess>,
    /// Those that hold it: several only if all of them are shares.
    pub allocations: Vec<AllocationId>,
    /// Each reason why it is not on offer.
    pub withheld: Vec<Withheld>,
    /// The reservation that has it at this time.
    pub reservation: Option<AllocationId>,
    /// No allocation or reservation has it, and nothing withholds it.
    pub available: bool,
}

impl Gpu {
    /// The processes that compute on it without holding it.
    pub(crate) fn strays(&self) -> impl Iterator<Item = &GpuProcess> {
        let holds = |process: &GpuProcess| process.allocation.as_ref().is_some_and(|id| self.allocations.contains(id));
        self.processes.iter().filter(move |process| !process.only_draws && !holds(process))
    }
}

/// A process that uses a GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GpuProcess {
    /// In the agent's pid namespace.
    pub pid: u32,
    /// Whose it is.
    pub user: Option<String>,
    /// The kernel's name for its program, of at most 15 bytes.
    pub program: Option<String>,
    /// Null for a process outside every allocation.
    pub allocation: Option<AllocationId>,
    /// How much of this GPU's memory it uses.
    pub memory_mib: Option<u64>,
    /// It computes nothing, and so never makes the GPU busy. Left out when false.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub only_draws: bool,
}

/// The inventory.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Gpus {
    /// By index.
    pub gpus: Vec<Gpu>,
    /// Events can go on from here.
    pub revision: u64,
}

/// How well two GPUs are linked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Link {
    /// The one with the lower index.
    pub a: GpuId,
    /// The other one.
    pub b: GpuId,
    /// Higher is better: 10 to 60 over PCIe, 100 for each NVLink or an XGMI link, 10000 within one package.
    pub score: u32,
}

/// The links between a node's GPUs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Links {
    /// Each pair once. A pair whose link is unknown is left out.
    pub links: Vec<Link>,
    /// The node's, at the time of this list.
    pub revision: u64,
}

/// Withholds a GPU or the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Cordon {
    /// At most 512 bytes.
    pub reason: Option<String>,
    /// End the allocations that are still there after this long, unless the cordon has been lifted or replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kill_after_seconds: Option<u32>,
    /// With that: the time between SIGTERM and SIGKILL. The default is the node's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub grace_seconds: Option<u32>,
}

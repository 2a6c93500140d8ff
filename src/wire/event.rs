//! What the agent sends unasked: events, and heartbeats.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Allocation, AllocationId, Gpu, Node};

/// One server-sent event: its `event` field, and its `data`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// An allocation has changed.
    Allocation(Box<Allocation>),
    /// A GPU's holders have changed, its reservation, or what withholds it. Readings are not events.
    Gpu(Box<Gpu>),
    /// The node's cordon, warnings or number of GPUs have changed.
    Node(Box<Node>),
    /// The agent has repaired something.
    Drift(Drift),
    /// Events were missed: list everything again.
    Reset(Reset),
}

/// A difference between ledger and kernel, which the agent has repaired.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Drift {
    /// `fence`, `attached`, `guard`, `label`, `cgroup_gone`, `restored`, `adopted` or `removed`.
    pub kind: String,
    /// Null where the cgroup is no allocation's.
    pub allocation: Option<AllocationId>,
    /// The folder of the cgroup.
    pub cgroup: String,
}

/// Takes the place of the events that were missed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Reset {
    /// Events go on from here.
    pub revision: u64,
}

/// What the agent posts to `scheduler.url`. Each one is complete, and replaces the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Heartbeat {
    /// As `GET /v1/node` gives it.
    pub node: Node,
    /// By index.
    pub gpus: Vec<Gpu>,
    /// Those not yet released. Of the jobs that local users have submitted, and that wait, it has the first hundred.
    pub allocations: Vec<Allocation>,
    /// How many allocations wait in all.
    pub waiting: usize,
}

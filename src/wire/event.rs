//! What the agent sends unasked: events, and heartbeats.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Allocation, AllocationId, Gpu, Node};

/// One server-sent event: its `event` field, and its `data`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(tag = "event", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    Allocation(Box<Allocation>),
    Gpu(Box<Gpu>),
    Node(Box<Node>),
    Drift(Drift),
    /// Events were missed: list everything again.
    Reset(Reset),
}

/// A difference between ledger and kernel, which the agent has mended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Drift {
    /// `fence`, `attached`, `guard`, `label`, `cgroup_gone`, `restored`, `adopted` or `removed`.
    pub kind: String,
    pub allocation: Option<AllocationId>,
    pub cgroup: String,
}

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
    pub node: Node,
    pub gpus: Vec<Gpu>,
    /// Those not yet released.
    pub allocations: Vec<Allocation>,
}

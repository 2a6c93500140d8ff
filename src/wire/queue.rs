//! The queue as a whole, and reservations.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Allocation, AllocationId, ArraySummary, GpuId};

/// The queue in sum. It costs the same however many wait.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Queue {
    /// How many allocations wait.
    pub waiting: usize,
    /// How many more the caller may put into it.
    pub room: usize,
    /// The first 20, or those that `offset` and `limit` ask for, in their order.
    pub first: Vec<Allocation>,
    /// With `fold`: the arrays for which entries of `first` stand.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub arrays: Vec<QueuedArray>,
    /// Those who have the most waiting come first.
    pub owners: Vec<QueuedOwner>,
}

/// An array with members in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct QueuedArray {
    /// The array's.
    pub id: AllocationId,
    /// The entry of the queue that stands for it.
    pub next: AllocationId,
    /// How far its members have come.
    pub members: ArraySummary,
}

/// What one owner has in the queue.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct QueuedOwner {
    /// `client:NAME` or `user:NAME`.
    pub owner: Option<String>,
    /// How many of its allocations wait.
    pub waiting: usize,
    /// How many GPUs those ask for together.
    pub gpus: usize,
}

/// GPUs that are kept for some users, or for maintenance.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Reservation {
    /// As its administrator chose it.
    pub id: AllocationId,
    /// How many GPUs it has.
    pub gpu_count: usize,
    /// Which they are.
    pub gpu_ids: Vec<GpuId>,
    /// When it begins.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    /// When it ends, and is forgotten.
    #[schema(value_type = String, format = DateTime)]
    pub until: Timestamp,
    /// Who may use it.
    pub users: Vec<String>,
    /// Whose members may use it.
    pub groups: Vec<String>,
    /// Shown to those who wait.
    pub reason: Option<String>,
    /// The allocations of others that have one of its GPUs, and could still run when it begins.
    pub in_the_way: Vec<AllocationId>,
}

/// The reservations that have not ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Reservations {
    /// The earliest first.
    pub reservations: Vec<Reservation>,
}

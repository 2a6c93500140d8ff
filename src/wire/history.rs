//! Who has had which GPU lately.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::GpuId;

/// Who had which GPU in a period that ends now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct History {
    /// The start of the step in which the period begins.
    #[schema(value_type = String, format = DateTime)]
    pub since: Timestamp,
    /// Now, on the agent's clock.
    #[schema(value_type = String, format = DateTime)]
    pub until: Timestamp,
    /// Usage is summed by steps of this length: 15 for a period of an hour at most, and otherwise 300.
    pub step_seconds: u32,
    /// Those that somebody had in the period.
    pub gpus: Vec<GpuHistory>,
}

/// Who had one GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GpuHistory {
    /// Null for the usage that release 0.1.0 stored without its GPUs.
    pub id: Option<GpuId>,
    /// The earliest first.
    pub stretches: Vec<Stretch>,
}

/// Steps in a row, in each of which the same owners had a GPU for some time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Stretch {
    /// The start of its first step.
    #[schema(value_type = String, format = DateTime)]
    pub from: Timestamp,
    /// The end of its last step, or now.
    #[schema(value_type = String, format = DateTime)]
    pub until: Timestamp,
    /// By name.
    pub owners: Vec<OwnerTime>,
}

/// How much of a GPU one owner had.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct OwnerTime {
    /// `client:NAME` or `user:NAME`; null when adopted.
    pub owner: Option<String>,
    /// From grant to release. A share counts by its fraction.
    pub gpu_seconds: f64,
}

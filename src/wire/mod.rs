//! The JSON of the HTTP API. Answers may gain fields and enum values in later releases.

mod allocation;
mod event;
mod history;
mod job;
mod limits;
mod node;
mod queue;
mod request;
mod usage;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use crate::model::{
    AllocationId, CgroupVersion, Code, DeviceNumber, EarlySignal, GpuId, Indexes, InvalidIndexes, InvalidName,
    InvalidSignal, Launch, Notice, Origin, Outcome, Recipients, ReleaseReason, Remedy, ReservationRequest, Script,
    SignalName, StagedFile, Stream, Vendor, WaitReason, Waiting, Warning, Withheld, WithheldReason,
};
pub use allocation::{
    Access, Allocation, AllocationFilter, Allocations, Cgroup, Change, DeviceCheck, Enforced, Extension, GrantedGpu,
    Release, State, Verification,
};
pub(crate) use allocation::{Attach, Join, Signal};
pub use event::{Drift, Event, Heartbeat, Reset};
pub use history::{GpuHistory, History, OwnerTime, Stretch};
pub use jiff::Timestamp;
pub(crate) use job::NEXT_PAGE;
pub use job::{
    ArrayRequest, ArraySummary, Cancel, Job, JobChange, JobFilter, JobRequest, JobSignal, JobTerms, Jobs, Membership,
    NoticeReport, NoticeState, Requeue,
};
pub use limits::{Estimate, GroupTotal, Limits};
pub use node::{Cordon, Gpu, GpuProcess, Gpus, Link, Links, MaxAllocation, Node, Resources};
pub use queue::{Queue, QueuedArray, QueuedOwner, Reservation, Reservations};
pub use request::{Array, Request};
pub use usage::{OwnerUsage, Stats, Usage, UsageQuery};

/// The body of every failure (RFC 9457).
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema, thiserror::Error)]
#[error("{detail}")]
#[non_exhaustive]
pub struct Problem {
    /// Always `about:blank`: `code` tells problems apart.
    pub r#type: String,
    /// The status's reason phrase.
    pub title: String,
    /// The HTTP status.
    pub status: u16,
    /// Names the cause.
    pub detail: String,
    /// What to tell failures apart by.
    pub code: Code,
}

/// The word that stands for an enum value in JSON.
pub(crate) fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

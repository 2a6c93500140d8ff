//! The agent's state as the public JSON types.

mod allocation;
mod brief;
mod job;
mod node;

pub(crate) use allocation::granted_allocation;
pub(super) use allocation::{allocation, allocation_for, state};
pub(super) use brief::BriefJobs;
pub(super) use job::{array_summary, brief_job_for, job_for};
pub(super) use node::{gpu, gpus, links, node};

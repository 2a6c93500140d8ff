//! Slurm: its jobs go into the ledger, and the ledger's faults drain its node.
//!
//! ```text
//! Prolog       root   allocates the GPUs that Slurm chose, makes the job's cgroup, and attaches it
//! TaskProlog   user   stops a task that is outside the fence, and gives the others their environment
//! Epilog       root   releases
//! health check root   releases what a missed Epilog left, and drains or undrains the node
//! ```
//!
//! The fence is up before Slurm starts anything, so it does not rest on the TaskProlog, which runs in
//! an environment that the job's user chooses.

mod cluster;
pub(crate) mod gres;
mod health;
mod job;
mod note;
pub(crate) mod task;

use anyhow::Result;

use crate::client::Client;
use crate::wire::{Allocation, AllocationFilter, Gpu};
pub(crate) use cluster::set_drain;
pub(crate) use job::Job;

const NODE_LABEL: &str = "slurm_node";
const JOB_LABEL: &str = "slurm_job";

/// A node of a Slurm cluster, and its agent.
pub(crate) struct Node {
    pub name: String,
    pub client: Client,
    /// Those that are Slurm's, in the order of `gres.conf`.
    pub gpus: Vec<Gpu>,
}

impl Node {
    /// The allocations that are not released, of this node's jobs.
    fn jobs(&self) -> Result<Vec<(u32, Allocation)>> {
        let allocations = self.client.allocations(&AllocationFilter::default())?.allocations;
        Ok(allocations.into_iter().filter_map(|one| Some((self.job_of(&one)?, one))).collect())
    }

    fn job_of(&self, allocation: &Allocation) -> Option<u32> {
        let labels = &allocation.request.labels;
        // Anybody can set labels, so they count only on root's allocations.
        let is_ours = allocation.owner.as_deref() == Some("user:root") && labels.get(NODE_LABEL) == Some(&self.name);
        labels.get(JOB_LABEL).filter(|_| is_ours)?.parse().ok()
    }
}

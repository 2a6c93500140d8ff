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
mod gres;
mod health;
mod job;
mod node;
mod note;
mod task;

use std::path::Path;

use anyhow::Result;

use crate::client::{self, Client};
use crate::wire::Code;
use job::Job;
use node::Node;
pub(super) use node::USER_LABEL;

/// The hooks of one node. Each takes its job from the environment that Slurm gives it.
pub(crate) struct Hooks<'a> {
    pub node: &'a str,
    /// The names of Slurm's GPUs; none for all on offer.
    pub gpus: &'a [String],
    pub connect: &'a dyn Fn() -> Result<Client>,
}

impl Hooks<'_> {
    /// `base` is the cgroup that Slurm keeps its jobs in, if that is not the usual one.
    pub(crate) fn prolog(&self, base: Option<&Path>) -> Result<()> {
        let job = Job::from_env()?;
        // Slurm keeps the first reason of a drain. One of ours is lifted by the health check; its own
        // "Prolog error" would wait for an administrator.
        let drain = |error: &anyhow::Error| drop(cluster::set_drain(self.node, Some(&format!("{error:#}"))));
        self.fetch_node().inspect_err(drain)?.start(&job, base).inspect_err(|error| {
            if may_pass(error) {
                drain(error);
            }
        })
    }

    /// The lines that Slurm is to read from the TaskProlog.
    pub(crate) fn task_prolog(&self) -> Result<Vec<String>> {
        let unset = crate::model::GPU_MASKS.map(|name| format!("unset {name}"));
        let export = task::environment(self.node)?.into_iter().map(|(name, value)| format!("export {name}={value}"));
        Ok(unset.into_iter().chain(export).collect())
    }

    pub(crate) fn epilog(&self) -> Result<()> {
        let job = job::id()?;
        self.fault_after(|node| node.end(job)).map_or(Ok(()), |fault| cluster::set_drain(self.node, Some(&fault)))
    }

    /// What keeps the node drained, if anything.
    pub(crate) fn health_check(&self) -> Result<Option<String>> {
        let fault = self.fault_after(Node::release_ended_jobs);
        cluster::set_drain(self.node, fault.as_deref())?;
        Ok(fault)
    }

    pub(crate) fn gres_conf(&self) -> Result<Vec<String>> {
        gres::lines(&self.fetch_node()?)
    }

    fn fetch_node(&self) -> Result<Node> {
        let client = (self.connect)()?;
        Ok(Node { name: self.node.to_owned(), gpus: gres::select(&client, self.gpus)?, client })
    }

    /// A failure to tidy up, or to find out, is a fault too.
    fn fault_after(&self, tidy: impl Fn(&Node) -> Result<()>) -> Option<String> {
        let fault = self.fetch_node().and_then(|node| tidy(&node)).and_then(|()| self.fetch_node()?.fault());
        fault.unwrap_or_else(|error| Some(format!("{error:#}")))
    }
}

/// Whether a later job could succeed with nothing repaired by hand.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<client::Error>().is_some_and(|error| {
        error.code().is_none_or(|code| matches!(code, Code::InsufficientGpus | Code::NotReady | Code::StoreUnavailable))
    })
}

//! The Prolog and the Epilog.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::note::{self, Note};
use super::{JOB_LABEL, NODE_LABEL, Node};
use crate::integrations::host;
use crate::wire::{Allocation, AllocationId, CgroupVersion, Code, Release, Request, State};

/// How long the Epilog waits for a job's last processes to go.
const LINGERING: Duration = Duration::from_secs(10);

/// A job, as the Prolog's environment describes it.
pub(crate) struct Job {
    pub id: u32,
    pub uid: u32,
    pub user: Option<String>,
    /// Places in the node's `gres.conf`.
    pub gpus: Vec<usize>,
}

impl Node {
    /// Grants a job its GPUs, and fences the cgroup that Slurm is going to put it in, below `base`.
    pub(crate) fn start(&self, mut job: Job, base: Option<&Path>) -> Result<()> {
        job.gpus.sort_unstable();
        let allocation = self.allocate(&job)?;
        let fenced = self.fence(&job, &allocation, base);
        let noted = fenced.and_then(|allocation| Note { allocation, numbers: job.gpus }.write(&self.name, job.id));
        if noted.is_err() {
            let _ = self.end(job.id);
        }
        noted
    }

    /// Releases a job's allocation. It kills nothing: what Slurm could not end keeps its GPUs.
    pub(crate) fn end(&self, job: u32) -> Result<()> {
        note::remove(&self.name, job);
        for (_, allocation) in self.jobs()?.iter().filter(|(theirs, _)| *theirs == job) {
            if !self.release(allocation)? {
                self.client.wait(&allocation.id, State::Released, LINGERING)?;
            }
        }
        Ok(())
    }

    /// True if its GPUs are free.
    pub(super) fn release(&self, allocation: &Allocation) -> Result<bool> {
        let folders = allocation
            .cgroup
            .iter()
            .flat_map(|own| own.attached.iter().filter_map(move |name| host::folder_of(name.as_ref(), own).ok()));
        let folders: Vec<PathBuf> = folders.collect();
        let is_released = self.client.release(&allocation.id, Release::default())?.state == State::Released;
        // Slurm removes a job's cgroup only if a step ran in it. The kernel refuses while it is in use.
        folders.iter().filter(|_| is_released).for_each(|folder| drop(fs::remove_dir(folder)));
        Ok(is_released)
    }

    fn allocate(&self, job: &Job) -> Result<Allocation> {
        let gpu_id = |number: &usize| {
            let gpu = self.gpus.get(*number).with_context(|| {
                format!("Slurm chose its GPU {number}, and has only {} here: renew gres.conf", self.gpus.len())
            })?;
            anyhow::Ok(gpu.id.to_string())
        };
        let labels = [(JOB_LABEL, Some(job.id.to_string())), (NODE_LABEL, Some(self.name.clone()))];
        let labels = labels.into_iter().chain([("slurm_user", job.user.clone())]);
        let gpu_ids = job.gpus.iter().map(gpu_id).collect::<Result<Vec<_>>>()?;
        let request = Request {
            labels: labels.filter_map(|(key, value)| Some((key.to_owned(), value?))).collect(),
            ..if gpu_ids.is_empty() {
                Request::gpus(0)
            } else {
                Request { gpu_ids: Some(gpu_ids), ..Request::default() }
            }
        };
        // A requeued job keeps its number, and its last run may have missed the Epilog.
        let is_repeat = |one: &Allocation| one.state == State::Active && one.request == request;
        if let Some((_, same)) = self.jobs()?.into_iter().find(|(_, one)| is_repeat(one)) {
            return Ok(same);
        }
        self.end(job.id)?;
        let id: AllocationId = format!("slurm-{}-{:08x}", job.id, getrandom::u32()?).parse()?;
        match self.client.allocate(&id, &request) {
            Err(error) if error.code() == Some(Code::InsufficientGpus) => {
                self.sweep()?;
                Ok(self.client.allocate(&id, &request)?)
            }
            outcome => Ok(outcome?),
        }
    }

    fn fence(&self, job: &Job, allocation: &Allocation, base: Option<&Path>) -> Result<Allocation> {
        let own = allocation.cgroup.as_ref().filter(|_| allocation.enforced.devices);
        let own = own.context("the agent is on mock mounts, and cannot fence a job")?;
        let (usual, below) = match own.version {
            CgroupVersion::V1 => ("/slurm", format!("uid_{}/job_{}", job.uid, job.id)),
            CgroupVersion::V2 => ("/system.slice/slurmstepd.scope", format!("job_{}", job.id)),
        };
        let base = base.unwrap_or(usual.as_ref());
        // On v2, slurmd has had systemd make it. On v1 it comes with the node's first step.
        ensure!(
            own.version == CgroupVersion::V1 || host::folder_of(base, own)?.is_dir(),
            "there is no cgroup {}: name the one that Slurm keeps its jobs in with --cgroup",
            base.display()
        );
        let name = base.join(below);
        let folder = host::folder_of(&name, own)?;
        fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
        let attached = self.client.attach(&allocation.id, &name.to_string_lossy());
        Ok(attached.inspect_err(|_| drop(fs::remove_dir(&folder)))?)
    }
}

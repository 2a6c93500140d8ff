//! What ended jobs have left, and what keeps new ones off a node.

use std::time::Duration;

use anyhow::Result;

use super::{Node, cluster, note};
use crate::wire::{self, State};

/// A job that is just ending is no fault.
const ENDING: Duration = Duration::from_secs(1);

impl Node {
    /// Releases the allocations of jobs that Slurm no longer has here.
    pub(super) fn release_ended_jobs(&self) -> Result<()> {
        // In this order, a job that starts meanwhile is not taken for one that has ended.
        let (allocations, notes) = (self.jobs()?, note::jobs(&self.name));
        if allocations.is_empty() && notes.is_empty() {
            return Ok(());
        }
        let running = cluster::jobs_on(&self.name)?;
        for (_, allocation) in allocations.iter().filter(|(job, _)| !running.contains(job)) {
            self.release(allocation, ENDING)?;
        }
        notes.into_iter().filter(|job| !running.contains(job)).for_each(|job| note::remove(&self.name, job));
        Ok(())
    }

    /// Why Slurm must not start jobs here: it would choose GPUs that cannot be granted.
    pub(super) fn fault(&self) -> Result<Option<String>> {
        let mut in_the_way = Vec::new();
        for one in self.client.allocations(&Default::default())?.allocations {
            let is_on_ours = one.gpus.iter().any(|held| self.gpus.iter().any(|gpu| gpu.id == held.id));
            let stays = || match one.state {
                State::Active => anyhow::Ok(self.job_of(&one).is_none()),
                _ => Ok(self.client.wait(&one.id, State::Released, ENDING)?.state != State::Released),
            };
            if is_on_ours && stays()? {
                in_the_way.push(one);
            }
        }
        let mut faults = Vec::new();
        for gpu in &self.gpus {
            for why in &gpu.withheld {
                let detail = why.detail.as_ref().map(|detail| format!(" ({detail})")).unwrap_or_default();
                faults.push(format!("GPU {} is {}{detail}", gpu.index, wire::word(why.reason)));
            }
            let holders = in_the_way.iter().filter(|one| one.gpus.iter().any(|held| held.id == gpu.id));
            faults.extend(holders.map(|one| format!("GPU {} is held by {}", gpu.index, one.id)));
        }
        Ok((!faults.is_empty()).then(|| faults.join("; ")))
    }
}

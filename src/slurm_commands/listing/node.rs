//! The host, as Slurm would describe a node.

use std::collections::BTreeMap;

use anyhow::Result;
use procfs::{Current, LoadAverage, Meminfo};

use crate::client::{Client, when_ready};
use crate::wire::{self, Gpu};

#[derive(Clone)]
pub(in crate::slurm_commands) struct Node {
    report: wire::Node,
    gpus: Vec<Gpu>,
    /// The caller's longest time limit.
    pub max_seconds: Option<u64>,
}

impl Node {
    pub(in crate::slurm_commands) fn read(client: &Client) -> Result<Self> {
        Ok(Self {
            report: when_ready(|| client.node())?,
            gpus: when_ready(|| client.gpus())?.gpus,
            max_seconds: when_ready(|| client.limits(None))?.max_seconds,
        })
    }

    pub(in crate::slurm_commands) fn cpus(&self) -> u64 {
        self.report.capacity.cpus as u64
    }

    pub(in crate::slurm_commands) fn cpus_in_use(&self) -> u64 {
        (self.report.capacity.cpus - self.report.available.cpus).ceil().min(self.cpus() as f64) as u64
    }

    pub(in crate::slurm_commands) fn memory_mib(&self) -> u64 {
        self.report.capacity.memory_mib
    }

    pub(in crate::slurm_commands) fn memory_mib_in_use(&self) -> u64 {
        self.memory_mib().saturating_sub(self.report.available.memory_mib)
    }

    pub(in crate::slurm_commands) fn gpus(&self) -> usize {
        self.report.capacity.gpus
    }

    pub(in crate::slurm_commands) fn gpus_in_use(&self) -> usize {
        self.gpus.iter().filter(|gpu| !gpu.allocations.is_empty()).count()
    }

    pub(in crate::slurm_commands) fn grace_seconds(&self) -> u32 {
        self.report.grace_seconds
    }

    pub(in crate::slurm_commands) fn is_busy(&self) -> bool {
        self.cpus_in_use() > 0 || self.gpus_in_use() > 0
    }

    pub(in crate::slurm_commands) fn is_drained(&self) -> bool {
        self.report.cordoned
    }

    /// Whether all GPUs that are in service are.
    fn is_reserved(&self) -> bool {
        self.report.available.gpus == 0 && self.gpus.iter().any(|gpu| gpu.reservation.is_some())
    }

    /// Its name, and the short one.
    pub(in crate::slurm_commands) fn state(&self) -> [&'static str; 2] {
        match (self.is_drained(), self.is_busy()) {
            (true, true) => ["draining", "drng"],
            (true, false) => ["drained", "drain"],
            _ if self.cpus_in_use() == self.cpus() => ["allocated", "alloc"],
            (false, true) => ["mixed", "mix"],
            (false, false) if self.is_reserved() => ["reserved", "resv"],
            (false, false) => ["idle", "idle"],
        }
    }

    /// With its flags, as in `IDLE+DRAIN`.
    pub(in crate::slurm_commands) fn whole_state(&self) -> String {
        match (self.is_drained(), self.is_busy()) {
            (true, true) => "MIXED+DRAIN".into(),
            (true, false) => "IDLE+DRAIN".into(),
            (false, _) => self.state()[0].to_uppercase(),
        }
    }

    /// Over five minutes. Slurm's commands run on the agent's own host, so they can ask its kernel.
    pub(in crate::slurm_commands) fn load(&self) -> String {
        LoadAverage::current().map_or("N/A".into(), |load| format!("{:.2}", load.five))
    }

    /// What no process uses, whatever jobs have asked for.
    pub(in crate::slurm_commands) fn free_memory_mib(&self) -> String {
        Meminfo::current().map_or("N/A".into(), |memory| (memory.mem_free >> 20).to_string())
    }

    /// As in `gpu:nvidia_a100:4`. The models are written as `--gres` takes them.
    pub(in crate::slurm_commands) fn gres(&self, only_in_use: bool) -> String {
        let mut counts = BTreeMap::<String, usize>::new();
        let is_excluded = |gpu: &&Gpu| gpu.withheld.iter().any(|it| it.reason == wire::WithheldReason::Excluded);
        for gpu in self.gpus.iter().filter(|gpu| !is_excluded(gpu)) {
            let model = gpu.model.as_ref().map(|model| format!("{}:", model.to_lowercase().replace(' ', "_")));
            *counts.entry(model.unwrap_or_default()).or_default() +=
                usize::from(!only_in_use || !gpu.allocations.is_empty());
        }
        or_null(counts.iter().map(|(model, count)| format!("gpu:{model}{count}")))
    }

    pub(in crate::slurm_commands) fn features(&self) -> String {
        or_null(self.report.labels.values().cloned())
    }
}

fn or_null(items: impl Iterator<Item = String>) -> String {
    Some(Vec::from_iter(items).join(",")).filter(|list| !list.is_empty()).unwrap_or("(null)".into())
}

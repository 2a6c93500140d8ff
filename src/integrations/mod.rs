//! Clients of the public API that put other schedulers' jobs into the ledger.

pub(crate) mod cdi;
pub(crate) mod dra;
pub(crate) mod host;
pub(crate) mod kubelet;
mod kubernetes;
pub(crate) mod slurm;

use crate::model::DEVICE_PLUGIN_LABEL;
use crate::wire::{Allocation, Gpu, WithheldReason};

/// Whom root holds an allocation for, if an engine has made it.
pub(crate) fn held_for(allocation: &Allocation) -> Option<String> {
    let label = |key: &str| trusted_label(allocation, key);
    (label(slurm::USER_LABEL).map(|user| format!("{user} (Slurm)")))
        .or_else(|| label(dra::POD_LABEL).map(|pod| format!("pod {pod}")))
        .or_else(|| label(DEVICE_PLUGIN_LABEL).map(|_| "Kubernetes".into()))
}

/// Anybody can set a label, so one counts only on root's allocations.
fn trusted_label<'a>(allocation: &'a Allocation, key: &str) -> Option<&'a str> {
    let is_roots = allocation.owner.as_deref() == Some("user:root");
    allocation.request.labels.get(key).filter(|_| is_roots).map(String::as_str)
}

fn is_withheld(gpu: &Gpu, reason: WithheldReason) -> bool {
    gpu.withheld.iter().any(|why| why.reason == reason)
}

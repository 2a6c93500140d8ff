//! The hard limits of a share, on each of its GPUs that has them.

use anyhow::{Context, Result};

use super::Agent;
use crate::fence::Action;
use crate::ledger::NodeState;
use crate::model::{HardLimit, Record, words};

/// Compares them with the share, and unless `action` is only to check, sets them and reads them back. True if one
/// differed. It may wait for NVML.
pub(super) fn limit(agent: &Agent, node: &NodeState, record: &Record, action: Action) -> Result<bool> {
    let Some((cgroup, mib)) = record.cgroup().zip(record.request.share_mib) else { return Ok(false) };
    let (bytes, may_set, mut differed) = (mib << 20, action != Action::Check, false);
    for (grant, kind) in record.gpus().iter().filter_map(|grant| Some((grant, grant.hard_limit?))) {
        let limit_one = || {
            let gpu = &node.gpu_of(grant).context("the node no longer has that GPU")?.gpu;
            if may_set {
                agent.fence.enable_gpu_memory_controllers(cgroup)?;
            }
            match kind {
                HardLimit::Nvml => agent.hardware.limit_memory(gpu, &cgroup.path, bytes, may_set),
                HardLimit::Dmem => {
                    agent.fence.limit_dmem(cgroup, gpu.pci_address.context("it has no PCI address")?, bytes, action)
                }
            }
        };
        differed |= limit_one()
            .with_context(|| format!("cannot limit {} to {} on GPU {}", record.id, words::size(mib), grant.index))?;
    }
    Ok(differed)
}

//! The allocation behind a pod's claims. A cgroup takes one fence, so all of them share one.

use anyhow::{Context, Result};
use clap::Args;

use crate::client::Client;
use crate::integrations::kubernetes::{PodCgroup, is_restart, with_retries};
use crate::integrations::trusted_label;
use crate::wire::{Allocation, AllocationFilter, Request};

pub(crate) const POD_LABEL: &str = "kubernetes_pod";
/// One label for each claim has this and the claim's UID as its key.
const CLAIM_LABEL: &str = "kubernetes_claim_";
const MAX_NAME_BYTES: usize = 128;
/// How much of a pod's name goes into its allocation's id.
const SHOWN_CHARS: usize = 40;

/// All that it takes to make the allocation. It is also the command line of the hook, which containers keep for as
/// long as they last, so later releases must take it.
#[derive(Args)]
pub(crate) struct Grant {
    /// As NAMESPACE/NAME
    #[arg(long)]
    pub(super) pod: String,
    #[arg(long = "claim", value_name = "UID", required = true)]
    pub(super) claims: Vec<String>,
    #[arg(long = "gpu", value_name = "ID", required = true)]
    pub(super) gpus: Vec<String>,
}

impl Grant {
    /// The hook: it runs before each container that has a claim, and that starts only if this succeeds.
    ///
    /// The kubelet prepares a claim once. By now the allocation may have ended, or a second pod may share the claim.
    pub(crate) fn fence_pod_of(&self, agent: &Client, pid: u32) -> Result<()> {
        with_retries(is_restart, || {
            let allocation = self.take(agent)?;
            PodCgroup::around(pid, &allocation)?.attach(agent, &allocation)
        })
    }

    /// The allocation that has its claims, or else a new one.
    pub(super) fn take(&self, agent: &Client) -> Result<Allocation> {
        let has_all = |one: &Allocation| self.claims.iter().all(|uid| claims_of(one).any(|theirs| theirs == uid));
        if let Some(allocation) = allocations(agent)?.into_iter().find(has_all) {
            return Ok(allocation);
        }
        let plain = self.pod.chars().map(|sign| if sign.is_ascii_alphanumeric() { sign } else { '-' });
        let id =
            format!("pod-{}-{:06x}", String::from_iter(plain.take(SHOWN_CHARS)), getrandom::u32()? >> 8).parse()?;
        let labels = self.claims.iter().map(|uid| (format!("{CLAIM_LABEL}{uid}"), "true".into()));
        let request = Request {
            gpu_ids: Some(self.gpus.clone()),
            name: Some(self.pod[..self.pod.floor_char_boundary(MAX_NAME_BYTES)].into()),
            labels: labels.chain([(POD_LABEL.into(), self.pod.clone())]).collect(),
            ..Request::default()
        };
        agent.allocate(&id, &request).with_context(|| format!("cannot take the GPUs of the pod {}", self.pod))
    }

    pub(super) fn arguments(&self) -> impl Iterator<Item = String> {
        let claims = self.claims.iter().map(|uid| format!("--claim={uid}"));
        [format!("--pod={}", self.pod)]
            .into_iter()
            .chain(claims)
            .chain(self.gpus.iter().map(|id| format!("--gpu={id}")))
    }
}

/// The driver's allocations that are not released.
pub(super) fn allocations(agent: &Client) -> Result<Vec<Allocation>> {
    let filter = AllocationFilter { id_prefix: Some("pod-".into()), ..AllocationFilter::default() };
    let mut allocations = agent.allocations(&filter)?.allocations;
    allocations.retain(|one| trusted_label(one, POD_LABEL).is_some());
    Ok(allocations)
}

/// Their UIDs.
pub(super) fn claims_of(allocation: &Allocation) -> impl Iterator<Item = &str> {
    allocation.request.labels.keys().filter_map(|key| key.strip_prefix(CLAIM_LABEL))
}

//! Keeping the pods' GPUs in the ledger.
//!
//! Each GPU has an allocation of its own, which stays while the GPU passes from pod to pod, so nobody
//! can get in between. It has no lease: while the plugin is away, the GPU stays taken.
//!
//! ```text
//! free ──Allocate or PreStartContainer──► held ──no pod lists it, no container has it──► free
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};

use super::calls::Kubelet;
use super::containers::Containers;
use super::last_use::{LastUse, Waits};
use super::protocol::{Assigned, Equipment, Offer};
use super::view::{View, gpu_of};
use crate::client::Client;
use crate::integrations::host::Nodes;
use crate::integrations::is_withheld;
use crate::model::DEVICE_PLUGIN_LABEL;
use crate::wire::{Allocation, AllocationFilter, AllocationId, Gpu, GpuId, Release, Request, State, WithheldReason};

pub(super) struct PodGpus {
    agent: Client,
    kubelet: Kubelet,
    resource: String,
    waits: Waits,
    containers: Containers,
    last_uses: BTreeMap<AllocationId, LastUse>,
    /// The kubelet's last answer.
    assigned: Vec<Assigned>,
}

impl PodGpus {
    pub(super) fn new(agent: Client, kubelet: Kubelet, resource: String, waits: Waits) -> Self {
        let (containers, last_uses, assigned) = Default::default();
        Self { agent, kubelet, resource, waits, containers, last_uses, assigned }
    }

    fn view(&self) -> Result<View> {
        let gpus = self.agent.gpus()?.gpus;
        let allocations = self.agent.allocations(&AllocationFilter::default())?.allocations;
        let (shared, mut nodes) = (self.agent.node()?.shared_devices, Nodes::default());
        let devices = gpus.iter().flat_map(|gpu| &gpu.devices).chain(&shared);
        let files = devices.filter_map(|device| Some((*device, nodes.path(*device)?.to_str()?.to_owned()))).collect();
        Ok(View { gpus, allocations, shared, files })
    }

    pub(super) fn offer(&self) -> Result<Offer> {
        Ok(self.view()?.offer(&self.resource, &self.assigned))
    }

    /// Takes a new container's GPUs. If one fails, [`Self::settle`] frees the others.
    pub(super) fn allocate(&mut self, names: &[String]) -> Result<Equipment> {
        let (view, mut holds) = (self.view()?, Vec::new());
        for name in names {
            let gpu = view.find(name)?;
            view.check_in_service(gpu)?;
            let hold = self.take(&view, gpu)?;
            self.last_uses.insert(hold.id.clone(), LastUse::in_use(Instant::now()));
            holds.push(hold);
        }
        Ok(view.equipment(&holds))
    }

    /// Lets a container start once the ledger has its GPUs and their last users are gone. The kubelet
    /// asks before every start, whereas it remembers the answer to `Allocate` even across a reboot.
    pub(super) fn allow_start(&mut self, names: &[String]) -> Result<()> {
        let view = self.view()?;
        let gpus = names.iter().map(|name| view.find(name)).collect::<Result<Vec<&Gpu>>>()?;
        let occupied = self.containers.in_use_among(&gpus.iter().map(|gpu| gpu.id.clone()).collect::<Vec<_>>())?;
        let is_busy = |gpu: &Gpu| is_withheld(gpu, WithheldReason::Busy);
        if let Some(gpu) = gpus.iter().find(|gpu| occupied.contains(&gpu.id) || is_busy(gpu)) {
            bail!("GPU {} is still in use by an earlier container or another process", gpu.index);
        }
        let holds = gpus.iter().map(|gpu| self.take(&view, gpu)).collect::<Result<Vec<_>>>()?;
        // Asked now, because a short pod can be off the list again before the next round.
        self.assigned = self.kubelet.assigned()?;
        let (listed, now) = (self.listed(), Instant::now());
        for (gpu, hold) in gpus.iter().zip(holds) {
            let last_use = if listed.contains(&gpu.id) { LastUse::in_use(now) } else { LastUse::starting(now) };
            self.last_uses.insert(hold.id, last_use);
        }
        Ok(())
    }

    /// Frees the GPUs of finished pods, and takes back those that the ledger has lost.
    pub(super) fn reconcile(&mut self) -> Result<()> {
        let view = self.view()?;
        self.assigned = self.kubelet.assigned()?;
        let (listed, now) = (self.listed(), Instant::now());
        let unlisted: Vec<GpuId> =
            view.holds().map(|(gpu, _)| gpu.clone()).filter(|gpu| !listed.contains(gpu)).collect();
        let running = self.containers.in_use_among(&unlisted)?;
        self.last_uses.retain(|id, _| view.holds().any(|(_, hold)| hold.id == *id));
        for (gpu, hold) in view.holds() {
            // An earlier run of the plugin may have allowed a start just before it ended.
            let last_use = self.last_uses.entry(hold.id.clone()).or_insert(LastUse::starting(now));
            if listed.contains(gpu) || running.contains(gpu) {
                *last_use = LastUse::in_use(now);
            } else if last_use.is_over(now, self.waits) {
                self.agent.release(&hold.id, Release::default())?;
                tracing::info!(%gpu, allocation = %hold.id, "released");
            }
        }
        let lost = view.gpus.iter().filter(|gpu| listed.contains(&gpu.id) && view.hold(gpu).is_none());
        let outcomes: Vec<Result<Allocation>> = lost.map(|gpu| self.take(&view, gpu)).collect();
        outcomes.into_iter().try_for_each(|outcome| outcome.map(drop)).context("a pod has a GPU that is not its own")
    }

    fn listed(&self) -> BTreeSet<GpuId> {
        let ours = self.assigned.iter().filter(|set| set.resource == self.resource);
        ours.flat_map(|set| &set.devices).map(|name| gpu_of(name)).collect()
    }

    fn take(&self, view: &View, gpu: &Gpu) -> Result<Allocation> {
        if let Some(hold) = view.hold(gpu) {
            return Ok(hold.clone());
        }
        let id = format!("kubelet-{:010x}", getrandom::u64()? >> 24).parse()?;
        let request = Request {
            gpu_ids: Some(vec![gpu.id.to_string()]),
            labels: [(DEVICE_PLUGIN_LABEL.into(), self.resource.clone())].into(),
            ..Request::default()
        };
        let hold = self.agent.allocate(&id, &request).with_context(|| format!("cannot take GPU {}", gpu.index))?;
        ensure!(hold.state == State::Active, "the allocation {id} ended as soon as it was made");
        tracing::info!(gpu = %gpu.id, allocation = %id, "taken");
        Ok(hold)
    }
}

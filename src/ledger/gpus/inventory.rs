//! The node's GPUs as they come, go, change their names and are withheld.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::ledger::NodeState;
use crate::model::{
    AllocationId, Code, Discovery, Fault, Gpu, GpuId, Inventory, KnownGpu, Refusal, Withheld, WithheldReason,
    gpus_named, words,
};

impl NodeState {
    /// Takes up what an earlier run knew. Discovery has to follow.
    pub(super) fn merge_inventory(&mut self, mut stored: Inventory) {
        if stored.boot_id != self.settings.boot_id {
            stored.gpus.iter_mut().for_each(|known| known.gpu.devices.clear());
            stored.boot_id = self.settings.boot_id.clone();
        }
        // The store may open late, after an administrator has cordoned something.
        for known in self.inventory.gpus.iter().filter(|known| known.cordon.is_some() || known.is_unhealthy()) {
            stored.gpus.retain(|other| other.gpu.id != known.gpu.id);
            stored.gpus.push(known.clone());
        }
        stored.cordon = self.inventory.cordon.clone().or(stored.cordon);
        self.inventory = Arc::new(stored);
    }

    /// A driver can forget a UUID. Such a GPU keeps the id that the inventory has for its slot.
    pub(super) fn recall_ids(&self, found: &[Gpu]) -> BTreeMap<GpuId, GpuId> {
        let is_lost = |old: &Gpu| old.parent.is_none() && found.iter().all(|gpu| gpu.id != old.id);
        let recall = |gpu: &Gpu| {
            let mut known = self.inventory.gpus.iter().map(|known| &known.gpu);
            let old = known.find(|old| gpu.provisional && old.pci_address == gpu.pci_address && is_lost(old))?;
            Some((gpu.id.clone(), old.id.clone()))
        };
        found.iter().filter_map(recall).collect()
    }

    /// Takes up what discovery found. Cordons, faults, holders and those who wait follow the GPU.
    pub(super) fn discover(&mut self, mut discovery: Discovery) {
        let (before, found) = (self.inventory.clone(), &discovery.gpus);
        let lost: Vec<&KnownGpu> =
            before.gpus.iter().filter(|old| found.iter().all(|gpu| gpu.id != old.gpu.id)).collect();
        let mut gpus: Vec<KnownGpu> = found.iter().map(|gpu| carry_over(gpu, &before.gpus, &lost)).collect();
        for old in lost {
            let successors: Vec<&Gpu> = found.iter().filter(|gpu| succeeds(gpu, &old.gpu)).collect();
            match successors[..] {
                [new] if new.parent.is_none() && old.gpu.parent.is_none() => self.rename_wanted(&old.gpu.id, &new.id),
                // Without a PCI address it was declared or simulated, and the settings have dropped it.
                [] if old.gpu.pci_address.is_some() => {
                    let mut missing = KnownGpu { missing: true, ..old.clone() };
                    missing.gpu.devices.retain(|device| !found.iter().any(|gpu| gpu.devices.contains(device)));
                    let place = gpus.iter().position(|other| other.gpu.pci_address > missing.gpu.pci_address);
                    gpus.insert(place.unwrap_or(gpus.len()), missing);
                }
                _ => {}
            }
        }
        self.set_gpus(gpus);
        // A missing GPU's nodes stay known, and denied.
        discovery.classes.gpu_nodes.extend(self.inventory.gpus.iter().flat_map(|known| &known.gpu.devices));
        discovery.classes.desktop_nodes = self.desktop_adapters().flat_map(|known| known.gpu.devices.clone()).collect();
        self.discovery = Arc::new(discovery);
    }

    fn rename_wanted(&mut self, old: &GpuId, new: &GpuId) {
        let reserved = Arc::make_mut(&mut self.inventory).reservations.values_mut().flat_map(|it| &mut it.gpus);
        reserved.filter(|id| *id == old).for_each(|id| *id = new.clone());
        let wanting = self.records().filter(|record| !record.is_fenced() && record.released_at().is_none());
        let wanting = wanting.filter(|record| record.wanted.iter().flatten().any(|id| id == old));
        for id in wanting.map(|record| record.id.clone()).collect::<Vec<_>>() {
            self.records.update(&id, |record| {
                record.wanted.iter_mut().flatten().filter(|id| *id == old).for_each(|id| *id = new.clone());
            });
        }
    }

    /// Installs `gpus`, and derives all that depends on their order and their nodes.
    pub(super) fn set_gpus(&mut self, mut gpus: Vec<KnownGpu>) {
        self.settings.gpus.mark_excluded(&mut gpus);
        Arc::make_mut(&mut self.inventory).gpus = gpus;
        self.follow_gpus();
    }

    /// Gives each grant its GPU's present index and nodes. A grant whose id is no longer known keeps its
    /// nodes, and holds whichever GPUs have them now.
    pub(in crate::ledger) fn follow_gpus(&mut self) {
        let mut gpus = self.inventory.gpus.clone();
        gpus.iter_mut().for_each(|known| known.aliases.clear());
        let holders: BTreeSet<AllocationId> =
            self.records.holders.values().flat_map(|all| all.keys()).cloned().collect();
        for id in holders {
            self.records.update_resources(&id, |resources| {
                for grant in &mut resources.gpus {
                    if let Some((index, KnownGpu { gpu, .. })) = (0..).zip(&gpus).find(|(_, it)| it.gpu.id == grant.id)
                    {
                        (grant.index, grant.devices, grant.uuid) = (index, gpu.devices.clone(), gpu.uuid.clone());
                        continue;
                    }
                    for KnownGpu { gpu, aliases, .. } in &mut gpus {
                        if gpu.devices == grant.devices && !gpu.provisional {
                            grant.uuid = gpu.uuid.clone().or_else(|| Some(gpu.id.clone()));
                        }
                        if gpu.devices.iter().any(|device| grant.devices.contains(device))
                            && !aliases.contains(&grant.id)
                        {
                            aliases.push(grant.id.clone());
                        }
                    }
                }
            });
        }
        if gpus != self.inventory.gpus {
            Arc::make_mut(&mut self.inventory).gpus = gpus;
        }
    }

    /// Each holder, and its share in MiB.
    pub(crate) fn holders<'a>(&'a self, known: &'a KnownGpu) -> impl Iterator<Item = (&'a AllocationId, Option<u64>)> {
        let ids = std::iter::once(&known.gpu.id).chain(&known.aliases);
        ids.filter_map(|id| self.records.holders.get(id)).flatten().map(|(id, share)| (id, *share))
    }

    pub(crate) fn is_held(&self, known: &KnownGpu) -> bool {
        self.holders(known).next().is_some()
    }

    /// The GPUs of an allocation, also those that it holds under an id that they no longer have.
    pub(in crate::ledger) fn held_by<'a>(&'a self, id: &'a AllocationId) -> impl Iterator<Item = &'a KnownGpu> {
        let has = move |gpu: &GpuId| self.records.holders.get(gpu).is_some_and(|holders| holders.contains_key(id));
        self.inventory.gpus.iter().filter(move |known| has(&known.gpu.id) || known.aliases.iter().any(has))
    }

    pub(crate) fn withheld(&self, known: &KnownGpu) -> Vec<Withheld> {
        let cordon = known.cordon.as_ref().or(self.inventory.cordon.as_ref());
        let because = |reason: WithheldReason, detail: String| Withheld::new(reason, Some(detail));
        let reasons = [
            known.excluded.map(|exclusion| because(WithheldReason::Excluded, exclusion.to_string())),
            cordon.map(|cordon| Withheld::new(WithheldReason::Cordoned, cordon.reason.clone())),
            self.unhealthy(known),
            self.stray(known).map(|stray| {
                because(WithheldReason::Busy, format!("process {} is using it outside any job", stray.pid))
            }),
            known.missing.then(|| because(WithheldReason::Missing, "the driver no longer lists it".to_owned())),
        ];
        reasons.into_iter().flatten().collect()
    }

    /// Cordoned and empty: the driver may go.
    pub(crate) fn is_drained(&self) -> bool {
        self.inventory.cordon.is_some() && self.records.holders.is_empty()
    }

    /// The index of the one GPU that `name` fits.
    pub(crate) fn resolve(&self, name: &str) -> Result<usize, Refusal> {
        match gpus_named(&self.inventory.gpus, name)[..] {
            [index] => Ok(index),
            [] => Err(Code::NotFound.because(format!(
                "this host has no GPU {name:?}; `gpufence status` lists its {}",
                words::gpus(self.inventory.gpus.len())
            ))),
            _ => Err(Code::InvalidRequest.because(format!("{name:?} fits several GPUs: give a whole id, or an index"))),
        }
    }

    pub(in crate::ledger) fn resolve_all(&self, names: &[String]) -> Result<Vec<GpuId>, Refusal> {
        let mut ids = Vec::new();
        for name in names {
            let index = self.resolve(name).map_err(|refusal| match refusal.code {
                Code::NotFound => Code::Unsatisfiable.because(refusal.detail),
                _ => refusal,
            })?;
            let id = &self.inventory.gpus[index].gpu.id;
            if ids.contains(id) {
                return Err(Code::InvalidRequest.because(format!("the request names GPU {index} twice")));
            }
            ids.push(id.clone());
        }
        Ok(ids)
    }
}

/// A GPU that was found, with what withheld it before, under this id or under those that it succeeds.
fn carry_over(gpu: &Gpu, before: &[KnownGpu], lost: &[&KnownGpu]) -> KnownGpu {
    let same = before.iter().find(|old| old.gpu.id == gpu.id);
    // A slice that was there all along takes nothing over from a sibling that has gone.
    let former = lost.iter().copied().filter(|old| same.is_none() && succeeds(gpu, &old.gpu));
    let mut known = KnownGpu::new(gpu.clone());
    for old in same.into_iter().chain(former) {
        known.cordon = known.cordon.or_else(|| old.cordon.clone());
        known.fault = Fault::worst(known.fault.into_iter().chain(old.fault.clone()));
        known.condition = known.condition.or_else(|| old.condition.clone());
    }
    // A driver forgets a UUID while nobody has the card open.
    let in_same_slot = same.filter(|old| gpu.pci_address.is_some() && old.gpu.pci_address == gpu.pci_address);
    known.gpu.uuid = known.gpu.uuid.or_else(|| in_same_slot?.gpu.uuid.clone());
    known
}

/// Whether `new` is the hardware that was `old`: renamed, replaced in its slot, or divided anew.
fn succeeds(new: &Gpu, old: &Gpu) -> bool {
    let package = |gpu: &Gpu| gpu.parent.clone().unwrap_or_else(|| gpu.id.clone());
    (new.pci_address.is_some() && new.pci_address == old.pci_address) || package(new) == package(old)
}

//! The thread that looks at the hardware each interval, and what the owner does with its findings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::core::Core;
use super::{Agent, now, start};
use crate::model::{Gpu, GpuId, GpuProcess, GpuUser, Inventory, Links, Readings, Stock};
use crate::process;

type Users = BTreeMap<GpuId, Vec<GpuUser>>;

pub(super) fn run(agent: &Agent, mut known: Inventory) {
    loop {
        std::thread::sleep(agent.settings.cgroups.reconcile_interval());
        agent.hardware.hold_driver(!agent.snapshot().ledger.is_drained());
        // Discovery takes NVML's readings too.
        let began = Instant::now();
        let found = agent.hardware.discover();
        let (readings, mut users) = read(agent, &found);
        let changed = (found != known).then(|| found.clone());
        known = found;
        // One job, so that the queue gets no new GPU before its strays are known.
        agent.tell(move |core| {
            if let Some(inventory) = changed {
                core.take_inventory(inventory);
                core.reconcile_all();
            }
            // What the driver has said since, at a release, is newer.
            core.asked.retain(|_, at| *at > began);
            users.retain(|id, _| !core.asked.contains_key(id));
            core.take_readings(readings, users);
        });
    }
}

pub(super) fn read(agent: &Agent, inventory: &Inventory) -> (Readings, Users) {
    let mut readings = agent.hardware.read(&as_known(&inventory.gpus, agent.snapshot().ledger.stock()));
    let users = attribute(agent, &readings);
    for (id, reading) in &mut readings {
        let is_outsider = |pid: u32| users[id].iter().any(|user| user.pid == pid && user.allocation.is_none());
        reading.drives_display |= reading.processes.iter().any(|seen| seen.shows_something() && is_outsider(seen.pid));
    }
    (readings, users)
}

/// Finds the user and the allocation of each process on a GPU.
pub(super) fn attribute(agent: &Agent, readings: &Readings) -> Users {
    let whose = |seen: &GpuProcess| {
        let folders = agent.fence.locate(seen.pid).folders();
        let allocation = agent.snapshot().ledger.allocation_at(&folders).cloned();
        let &GpuProcess { pid, memory_mib, only_draws } = seen;
        GpuUser { pid, user: process::user_of(pid), allocation, memory_mib, only_draws }
    };
    let mut users: Users =
        readings.iter().map(|(id, reading)| (id.clone(), reading.processes.iter().map(whose).collect())).collect();

    // One that has ended since the reading is in no cgroup, and looks like a stray. That its pid is
    // gone proves nothing: a driver can keep a dead process, or list one of another pid namespace.
    let is_stray = |user: &GpuUser| user.allocation.is_none() && !user.only_draws;
    let has_stray = |gpu: &&Gpu| users.get(&gpu.id).into_iter().flatten().any(is_stray);
    let doubted: Vec<Gpu> =
        agent.snapshot().ledger.stock().cards.iter().map(|card| &card.gpu).filter(has_stray).cloned().collect();
    let has_left = agent.hardware.departures(&doubted);
    for (id, users) in &mut users {
        users.retain(|user| !is_stray(user) || !has_left(id, user.pid));
    }
    users
}

/// A driver can forget a UUID. Such a GPU keeps the id that the stock has for its slot.
fn as_known(found: &[Gpu], stock: &Stock) -> Vec<Gpu> {
    let is_lost = |old: &&Gpu| old.parent.is_none() && found.iter().all(|gpu| gpu.id != old.id);
    let recall = |gpu: &Gpu| {
        let mut known = stock.cards.iter().map(|card| &card.gpu);
        let old = known.find(|old| gpu.provisional && old.pci_address == gpu.pci_address && is_lost(old));
        Gpu { id: old.unwrap_or(gpu).id.clone(), ..gpu.clone() }
    };
    found.iter().map(recall).collect()
}

/// Gives the GPUs, and their links, the ids that the stock knows them by.
fn rename(inventory: &mut Inventory, stock: &Stock) {
    let gpus = as_known(&inventory.gpus, stock);
    let mut links = Links::default();
    for (a, first) in inventory.gpus.iter().enumerate() {
        for (b, second) in inventory.gpus[..a].iter().enumerate() {
            links.set(&gpus[a].id, &gpus[b].id, inventory.links.score(&first.id, &second.id));
        }
    }
    (inventory.gpus, inventory.links) = (gpus, links);
}

impl Core {
    pub(super) fn take_inventory(&mut self, inventory: Inventory) {
        for warning in inventory.warnings.iter().filter(|warning| !self.inventory.warnings.contains(warning)) {
            tracing::warn!(code = warning.code, detail = ?warning.detail);
        }
        let old = std::mem::replace(&mut self.inventory, Arc::new(inventory));
        self.take_stock();
        if self.inventory.gpus != old.gpus {
            tracing::info!(count = self.inventory.gpus.len(), "found GPUs");
        }
    }

    /// Tells the ledger what is there.
    pub(super) fn take_stock(&mut self) {
        let inventory = Arc::make_mut(&mut self.inventory);
        rename(inventory, self.ledger.stock());
        self.ledger.discover(&inventory.gpus, &inventory.links, start::offer(&self.agent.settings.gpus));
        // A missing GPU's nodes stay known, and denied.
        inventory.classes.gpu_nodes.extend(self.ledger.stock().cards.iter().flat_map(|card| &card.gpu.devices));
        inventory.classes.desktop_nodes =
            self.ledger.desktop_adapters().flat_map(|card| card.gpu.devices.iter().copied()).collect();
    }

    pub(super) fn take_readings(&mut self, mut readings: Readings, users: Users) {
        for (id, reading) in &mut readings {
            // Where the driver gives no utilisation, as for a MIG slice, having a process counts as work.
            if reading.utilization_percent.map_or(reading.processes.is_empty(), |percent| percent == 0) {
                reading.idle_since = self.readings.get(id).and_then(|last| last.idle_since).or(Some(now().wall));
            }
        }
        for (id, fault) in self.ledger.observe_readings(&readings) {
            tracing::error!(gpu = %id, fault = ?fault.detail, "withheld as unhealthy");
        }
        self.ledger.observe_users(users);
        self.ledger.police_shares(now());
        self.readings = Arc::new(readings);
    }
}

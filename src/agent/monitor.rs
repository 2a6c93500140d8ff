//! The thread that looks at the hardware each interval, and what the owner does with its findings.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use super::core::Core;
use super::{Agent, now, start};
use crate::model::{GpuId, GpuProcess, GpuUser, Inventory, Readings};
use crate::process;

type Users = BTreeMap<GpuId, Vec<GpuUser>>;

pub(super) fn run(agent: &Agent, mut known: Inventory) {
    loop {
        std::thread::sleep(agent.settings.cgroups.reconcile_interval());
        agent.hardware.hold_driver(!agent.snapshot().ledger.is_drained());
        let found = agent.hardware.discover();
        if found != known {
            known = found.clone();
            agent.tell(move |core| {
                core.take_inventory(found);
                core.reconcile_all();
            });
        }
        let began = Instant::now();
        let (readings, mut users) = read(agent, &known);
        agent.tell(move |core| {
            // What the driver has said since, at a release, is newer.
            core.asked.retain(|_, at| *at > began);
            users.retain(|id, _| !core.asked.contains_key(id));
            core.take_readings(readings, users);
        });
    }
}

pub(super) fn read(agent: &Agent, inventory: &Inventory) -> (Readings, Users) {
    let readings = agent.hardware.read(&inventory.gpus);
    let mut users: Users = inventory.gpus.iter().map(|gpu| (gpu.id.clone(), Vec::new())).collect();
    users.extend(attribute(agent, &readings));
    (readings, users)
}

/// Finds the user and the allocation of each process on a GPU.
pub(super) fn attribute(agent: &Agent, readings: &Readings) -> Users {
    let whose = |seen: &GpuProcess| {
        let folders = agent.fence.whereabouts(seen.pid);
        let allocation = agent.snapshot().ledger.allocation_at(&folders).cloned();
        GpuUser { pid: seen.pid, user: process::user_of(seen.pid), allocation, memory_mib: seen.memory_mib }
    };
    readings.iter().map(|(id, reading)| (id.clone(), reading.processes.iter().map(whose).collect())).collect()
}

impl Core {
    pub(super) fn take_inventory(&mut self, inventory: Inventory) {
        for warning in inventory.warnings.iter().filter(|warning| !self.inventory.warnings.contains(warning)) {
            tracing::warn!(code = warning.code, detail = ?warning.detail);
        }
        if inventory.gpus != self.inventory.gpus {
            tracing::info!(count = inventory.gpus.len(), "found GPUs");
        }
        self.inventory = Arc::new(inventory);
        self.take_stock();
    }

    /// Tells the ledger what is there.
    pub(super) fn take_stock(&mut self) {
        self.ledger.discover(&self.inventory.gpus, &self.inventory.links, start::offer(&self.agent.settings.gpus));
        // A missing GPU's nodes stay known, and denied.
        let nodes = self.ledger.stock().cards.iter().flat_map(|card| &card.gpu.devices);
        Arc::make_mut(&mut self.inventory).classes.gpu_nodes.extend(nodes);
    }

    pub(super) fn take_readings(&mut self, readings: Readings, users: Users) {
        // The ledger may know a GPU by the UUID that the driver has forgotten.
        let ledger_id = |id: GpuId| {
            let found = self.inventory.gpus.iter().find(|gpu| gpu.id == id && gpu.provisional);
            let card =
                found.and_then(|gpu| self.ledger.stock().cards.iter().find(|card| card.gpu.devices == gpu.devices));
            card.map_or(id, |card| card.gpu.id.clone())
        };
        let mut readings: Readings = readings.into_iter().map(|(id, reading)| (ledger_id(id), reading)).collect();
        let users: Users = users.into_iter().map(|(id, users)| (ledger_id(id), users)).collect();
        for (id, reading) in &mut readings {
            // Where the driver gives no utilisation, as for a MIG slice, having a process counts as work.
            if reading.utilization_percent.map_or(reading.processes.is_empty(), |percent| percent == 0) {
                reading.idle_since = self.readings.get(id).and_then(|last| last.idle_since).or(Some(now().wall));
            }
        }
        for (id, fault) in readings.iter().filter_map(|(id, reading)| Some((id, reading.fault.as_ref()?))) {
            if self.ledger.observe_fault(id, fault) {
                tracing::error!(gpu = %id, ?fault, "withheld as unhealthy");
            }
        }
        self.ledger.observe_users(users);
        self.ledger.police_shares(now());
        self.readings = Arc::new(readings);
    }
}

//! The agent's state as the public JSON types.

use std::cell::LazyCell;
use std::collections::{BTreeMap, HashMap};

use crate::agent::{Agent, Snapshot};
use crate::model::{AllocationId, Card, Phase, Record, Vendor};
use crate::wire::{self, State};

pub(super) fn state(record: &Record) -> State {
    match record.phase {
        Phase::Queued | Phase::Preparing => State::Queued,
        Phase::Active => State::Active,
        Phase::Releasing => State::Releasing,
        Phase::Released => State::Released,
    }
}

pub(super) fn allocation(snapshot: &Snapshot, record: &Record) -> wire::Allocation {
    let position = (record.phase == Phase::Queued).then(|| snapshot.ledger.queue().position(|id| *id == record.id));
    describe(snapshot, record, position.flatten())
}

/// In order of arrival.
pub(super) fn allocations<'a>(snapshot: &Snapshot, records: impl Iterator<Item = &'a Record>) -> Vec<wire::Allocation> {
    let positions: LazyCell<HashMap<&AllocationId, usize>, _> =
        LazyCell::new(|| snapshot.ledger.queue().zip(0..).collect());
    let mut records: Vec<&Record> = records.collect();
    records.sort_by_key(|record| record.serial);
    records.into_iter().map(|record| describe(snapshot, record, positions.get(&record.id).copied())).collect()
}

/// The records that callers know of, and that are not released.
pub(super) fn live(snapshot: &Snapshot) -> impl Iterator<Item = &Record> {
    snapshot
        .ledger
        .records()
        .map(AsRef::as_ref)
        .filter(|record: &&Record| record.is_public() && record.phase != Phase::Released)
}

fn describe(snapshot: &Snapshot, record: &Record, ahead: Option<usize>) -> wire::Allocation {
    let state = state(record);
    let cgroup = record.cgroup.as_ref().filter(|_| state != State::Queued);
    let gpus = if cgroup.is_some() { record.gpus.as_slice() } else { &[] };
    let is_granted = |device: &_| gpus.iter().any(|grant| grant.devices.contains(device));
    wire::Allocation {
        id: record.id.clone(),
        state,
        owner: record.owner.as_ref().map(ToString::to_string),
        origin: record.origin,
        request: record.request.clone(),
        queue_position: (state == State::Queued).then(|| ahead.unwrap_or(0) + 1),
        gpus: gpus
            .iter()
            .map(|grant| wire::GrantedGpu { id: grant.id.clone(), index: grant.index, devices: grant.devices.clone() })
            .collect(),
        denied_devices: snapshot
            .inventory
            .classes
            .gpu_nodes
            .iter()
            .filter(|device| !is_granted(device))
            .copied()
            .collect(),
        env: if cgroup.is_some() { record.env() } else { BTreeMap::new() },
        cgroup: cgroup.map(|cgroup| wire::Cgroup {
            version: cgroup.version,
            // Somebody else may have given an adopted cgroup a name that is not UTF-8.
            path: cgroup.path.to_string_lossy().into_owned().into(),
            procs_files: cgroup.procs_files().iter().map(|file| file.to_string_lossy().into_owned().into()).collect(),
            attached: cgroup.attached.iter().map(|attached| attached.name.clone()).collect(),
        }),
        enforced: cgroup.filter(|cgroup| !cgroup.mock).map_or_else(wire::Enforced::default, |cgroup| wire::Enforced {
            devices: true,
            cpu: cgroup.cpu.is_some(),
            memory: cgroup.memory.is_some(),
        }),
        created_at: record.created_at,
        granted_at: record.granted_at.map(|at| at.wall),
        expires_at: record.expiry().map(|(at, _)| at.wall),
        released_at: record.released_at,
        release_reason: record.release_reason,
        exit_code: record.exit_code,
    }
}

pub(super) fn gpus(snapshot: &Snapshot) -> Vec<wire::Gpu> {
    snapshot.ledger.stock().cards.iter().enumerate().map(|(index, card)| gpu(snapshot, index, card)).collect()
}

pub(super) fn gpu(snapshot: &Snapshot, index: usize, card: &Card) -> wire::Gpu {
    let (ledger, gpu, reading) = (&snapshot.ledger, &card.gpu, snapshot.readings.get(&card.gpu.id));
    let (withheld, users) = (ledger.withheld(card), ledger.users(card).iter().cloned());
    wire::Gpu {
        id: gpu.id.clone(),
        index: index as u32,
        vendor: gpu.vendor,
        model: gpu.model.clone(),
        parent: gpu.parent.clone(),
        pci_address: gpu.pci_address.map(|address| address.to_string()),
        numa_node: gpu.numa_node,
        memory_mib: gpu.memory_mib,
        devices: gpu.devices.clone(),
        utilization_percent: reading.and_then(|reading| reading.utilization_percent),
        memory_used_mib: reading.and_then(|reading| reading.memory_used_mib),
        temperature_celsius: reading.and_then(|reading| reading.temperature_celsius),
        processes: users
            .map(|user| wire::GpuProcess {
                pid: user.pid,
                user: user.user,
                allocation: user.allocation,
                memory_mib: user.memory_mib,
            })
            .collect(),
        allocations: ledger.holders(card).map(|(id, _)| id.clone()).collect(),
        available: withheld.is_empty() && !ledger.is_held(card),
        withheld,
    }
}

pub(super) fn node(agent: &Agent, snapshot: &Snapshot) -> wire::Node {
    let (ledger, settings) = (&snapshot.ledger, &agent.settings);
    let (terms, (cpus_taken, memory_taken)) = (ledger.terms(), ledger.taken());
    let offered = || ledger.stock().cards.iter().filter(|card| card.excluded.is_none());
    let in_service = || offered().filter(|card| ledger.withheld(card).is_empty());
    // A grant never mixes vendors.
    let of_vendor = |vendor: Vendor| offered().filter(|card| card.gpu.vendor == vendor).count();
    wire::Node {
        name: agent.node_name.clone(),
        labels: settings.node.labels.clone(),
        url: settings.node.advertise_url.as_ref().map(|url| url.0.clone()).or_else(|| listening_url(agent)),
        version: env!("CARGO_PKG_VERSION").into(),
        boot_id: terms.boot_id.clone(),
        revision: snapshot.revision,
        cgroup_version: agent.fence.version(),
        enforcing: agent.fence.is_enforcing(),
        cordoned: ledger.stock().cordon.is_some(),
        shared_devices: snapshot.inventory.shared_devices.iter().copied().collect(),
        capacity: wire::Resources {
            gpus: offered().count(),
            cpus: terms.cpus,
            memory_mib: terms.memory_mib,
            gpu_memory_mib: offered().filter_map(|card| card.gpu.memory_mib).sum(),
        },
        available: wire::Resources {
            gpus: in_service().filter(|card| !ledger.is_held(card)).count(),
            cpus: ((terms.cpus - cpus_taken).max(0.0) * 1000.0).round() / 1000.0,
            memory_mib: terms.memory_mib.saturating_sub(memory_taken),
            gpu_memory_mib: in_service().map(|card| ledger.unshared_mib(card)).sum(),
        },
        max_allocation: wire::MaxAllocation {
            gpus: offered().map(|card| of_vendor(card.gpu.vendor)).max().unwrap_or(0),
            cpus: terms.cpus,
            memory_mib: terms.memory_mib,
            memory_per_gpu_mib: offered().filter_map(|card| card.gpu.memory_mib).max(),
        },
        repairs: snapshot.repairs,
        warnings: snapshot.warnings.clone(),
    }
}

fn listening_url(agent: &Agent) -> Option<String> {
    let (address, scheme) =
        (agent.settings.api.listen?, if agent.settings.api.tls.is_some() { "https" } else { "http" });
    Some(if address.ip().is_unspecified() {
        format!("{scheme}://{}:{}", agent.node_name, address.port())
    } else {
        format!("{scheme}://{address}")
    })
}

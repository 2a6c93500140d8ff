//! The node and its GPUs.

use crate::agent::{Agent, Snapshot};
use crate::model::Card;
use crate::wire;

pub(in crate::api) fn gpus(snapshot: &Snapshot) -> Vec<wire::Gpu> {
    snapshot.ledger.stock().cards.iter().enumerate().map(|(index, card)| gpu(snapshot, index, card)).collect()
}

pub(in crate::api) fn gpu(snapshot: &Snapshot, index: usize, card: &Card) -> wire::Gpu {
    let (ledger, gpu, reading) = (&snapshot.ledger, &card.gpu, snapshot.readings.get(&card.gpu.id));
    let (withheld, users) = (ledger.withheld(card), ledger.users(card).iter().cloned());
    let last_grant = ledger.holders(card).filter_map(|(id, _)| Some(ledger.record(id)?.granted_at?.wall)).max();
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
        idle_since: reading.and_then(|reading| Some(reading.idle_since?.max(last_grant?))),
        drives_display: reading.is_some_and(|reading| reading.drives_display),
        processes: users
            .map(|user| wire::GpuProcess {
                pid: user.pid,
                user: user.user,
                allocation: user.allocation,
                memory_mib: user.memory_mib,
                only_draws: user.only_draws,
            })
            .collect(),
        allocations: ledger.holders(card).map(|(id, _)| id.clone()).collect(),
        available: withheld.is_empty() && !ledger.is_held(card),
        withheld,
    }
}

pub(in crate::api) fn links(snapshot: &Snapshot) -> Vec<wire::Link> {
    let ids: Vec<_> = snapshot.ledger.stock().cards.iter().map(|card| &card.gpu.id).collect();
    let pairs = ids.iter().enumerate().flat_map(|(n, a)| ids[n + 1..].iter().map(move |b| (*a, *b)));
    pairs
        .map(|(a, b)| wire::Link { a: a.clone(), b: b.clone(), score: snapshot.inventory.links.score(a, b) })
        .filter(|link| link.score > 0)
        .collect()
}

pub(in crate::api) fn node(agent: &Agent, snapshot: &Snapshot) -> wire::Node {
    let (ledger, settings) = (&snapshot.ledger, &agent.settings);
    let (terms, (cpus_taken, memory_taken)) = (ledger.terms(), ledger.taken());
    let offered = || ledger.offered().into_iter();
    let in_service = || offered().filter(|card| ledger.withheld(card).is_empty());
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
            gpus: ledger.largest_request(),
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

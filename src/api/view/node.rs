//! The node and its GPUs.

use jiff::Timestamp;

use crate::agent::{Agent, Snapshot};
use crate::model::KnownGpu;
use crate::wire;

pub(in crate::api) fn gpus(snapshot: &Snapshot) -> Vec<wire::Gpu> {
    snapshot.node.inventory().gpus.iter().enumerate().map(|(index, known)| gpu(snapshot, index, known)).collect()
}

pub(in crate::api) fn gpu(snapshot: &Snapshot, index: usize, known: &KnownGpu) -> wire::Gpu {
    let (node, gpu, reading) = (&snapshot.node, &known.gpu, snapshot.node.readings().get(&known.gpu.id));
    let (withheld, users) = (node.withheld(known), node.users(known).iter().cloned());
    let reservation = node.reservation_of(known, Timestamp::now()).cloned();
    let hard_limit = node.discovery().hard_limits.get(&gpu.id);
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
        idle_since: node.idle_since(known),
        drives_display: reading.is_some_and(|reading| reading.drives_display),
        hard_memory_limits: hard_limit.is_some_and(Result::is_ok),
        hard_memory_limits_need: hard_limit.and_then(|support| support.err()).map(String::from),
        processes: users
            .map(|user| wire::GpuProcess {
                pid: user.pid,
                user: user.user,
                program: user.program,
                allocation: user.allocation,
                memory_mib: user.memory_mib,
                only_draws: user.only_draws,
            })
            .collect(),
        allocations: node.holders(known).map(|(id, _)| id.clone()).collect(),
        available: withheld.is_empty() && reservation.is_none() && !node.is_held(known),
        withheld,
        reservation,
    }
}

pub(in crate::api) fn links(snapshot: &Snapshot) -> Vec<wire::Link> {
    let ids: Vec<_> = snapshot.node.inventory().gpus.iter().map(|known| &known.gpu.id).collect();
    let pairs = ids.iter().enumerate().flat_map(|(n, a)| ids[n + 1..].iter().map(move |b| (*a, *b)));
    pairs
        .map(|(a, b)| wire::Link { a: a.clone(), b: b.clone(), score: snapshot.node.discovery().links.score(a, b) })
        .filter(|link| link.score > 0)
        .collect()
}

pub(in crate::api) fn node(agent: &Agent, snapshot: &Snapshot) -> wire::Node {
    let (node, settings) = (&snapshot.node, &agent.settings);
    let (size, (cpus_taken, memory_taken)) = (node.settings(), node.taken());
    let offered = || node.offered().into_iter();
    let now = Timestamp::now();
    let for_anybody =
        || offered().filter(|known| node.withheld(known).is_empty() && node.reservation_of(known, now).is_none());
    wire::Node {
        name: agent.node_name.clone(),
        labels: settings.node.labels.clone(),
        url: settings.node.advertise_url.as_ref().map(|url| url.0.clone()).or_else(|| listening_url(agent)),
        version: env!("CARGO_PKG_VERSION").into(),
        boot_id: size.boot_id.clone(),
        instance: agent.instance.clone(),
        revision: snapshot.revision,
        cgroup_version: agent.fence.version(),
        enforcing: agent.fence.is_enforcing(),
        cordoned: node.inventory().cordon.is_some(),
        shared_devices: snapshot.node.discovery().shared_devices.iter().copied().collect(),
        capacity: wire::Resources {
            gpus: offered().count(),
            cpus: size.cpus,
            memory_mib: size.memory_mib,
            gpu_memory_mib: offered().filter_map(|known| known.gpu.memory_mib).sum(),
        },
        available: wire::Resources {
            gpus: for_anybody().filter(|known| !node.is_held(known)).count(),
            cpus: ((size.cpus - cpus_taken).max(0.0) * 1000.0).round() / 1000.0,
            memory_mib: size.memory_mib.saturating_sub(memory_taken),
            gpu_memory_mib: for_anybody().map(|known| node.unshared_mib(known)).sum(),
        },
        max_allocation: wire::MaxAllocation {
            gpus: node.largest_request(),
            cpus: size.cpus,
            memory_mib: size.memory_mib,
            memory_per_gpu_mib: offered().filter_map(|known| known.gpu.memory_mib).max(),
        },
        short_gpus: node.policy().short_gpus,
        short_seconds: node.policy().short_time.as_secs(),
        grace_seconds: settings.grace_seconds,
        repairs: snapshot.node.repairs(),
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

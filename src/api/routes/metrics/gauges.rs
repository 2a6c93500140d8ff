//! The metrics that are read off one snapshot.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use jiff::Timestamp;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::Labels;
use crate::agent::{Agent, Snapshot};
use crate::api::view;
use crate::model::{Grant, Record};
use crate::wire::{Gpu, State, word};

/// Those who hold least are summed up as `other`.
const MAX_OWNERS: usize = 32;
const MIB: f64 = (1 << 20) as f64;

pub(super) fn register(registry: &mut Registry, agent: &Agent, snapshot: &Snapshot) {
    let (node, now) = (view::node(agent, snapshot), Timestamp::now());
    let build = vec![("version", node.version), ("cgroup_version", word(node.cgroup_version))];
    family(registry, "build_info", "Always 1", [(build, 1.0)]);
    registry.register("enforcing", "1 if the kernel enforces the fences", ConstGauge::new(u32::from(node.enforcing)));
    registry.register("cordoned", "1 if the whole node is cordoned", ConstGauge::new(u32::from(node.cordoned)));
    let (cpus, memory_mib) = snapshot.node.taken();
    for (name, help, amount) in [
        ("cpus", "The CPUs that jobs queue for", node.capacity.cpus),
        ("cpus_taken", "The CPUs that allocations count as", cpus),
        ("memory_bytes", "The main memory that jobs queue for", node.capacity.memory_mib as f64 * MIB),
        ("memory_taken_bytes", "The sum of the allocations' limits on main memory", memory_mib as f64 * MIB),
    ] {
        registry.register(name, help, ConstGauge::new(amount));
    }
    let warnings = node.warnings.into_iter().map(|warning| (vec![("code", warning.code)], 1.0));
    family(registry, "warnings", "The node's warnings, by code", warnings);

    let holding = || snapshot.node.holding().filter(|record| record.is_public()).map(view::state);
    let starting = holding().filter(|state| *state == State::Queued).count();
    let known = [State::Queued, State::Active, State::Releasing].map(word);
    let waiting = (vec![("state", word(State::Queued))], snapshot.node.queue_length() as f64);
    family(registry, "allocations", "Allocations, by state", by_state(known, holding().map(word)).chain([waiting]));
    let oldest = snapshot.node.oldest_arrival().map_or(0.0, |at| now.duration_since(at).as_secs_f64().max(0.0));
    registry.register(
        "queue_length",
        "Allocations that wait",
        ConstGauge::new(snapshot.node.queue_length() + starting),
    );
    registry.register("queue_oldest_seconds", "The longest wait so far in the queue", ConstGauge::new(oldest));

    let idle = snapshot.node.holding().filter(|record| snapshot.node.idle_time(record).is_some()).count();
    registry.register("idle_jobs", "Allocations that have been idle for idle.after_seconds", ConstGauge::new(idle));

    register_gpus(registry, &view::gpus(snapshot), now);
    family(registry, "gpu_held_ratio", "How much of a GPU an owner holds", holdings(snapshot));
}

fn register_gpus(registry: &mut Registry, gpus: &[Gpu], now: Timestamp) {
    let state = |gpu: &Gpu| match (gpu.allocations.is_empty(), gpu.withheld.first()) {
        (false, _) => "held".to_owned(),
        (true, Some(withheld)) => word(withheld.reason),
        (true, None) if gpu.reservation.is_some() => "reserved".to_owned(),
        (true, None) => "free".to_owned(),
    };
    let known = ["free", "held", "reserved", "excluded", "cordoned", "unhealthy", "busy", "missing", "unready"]
        .map(String::from);
    family(registry, "gpus", "GPUs, by state; each has one", by_state(known, gpus.iter().map(state)));

    let labels = |gpu: &Gpu| vec![("gpu", gpu.id.to_string()), ("index", gpu.index.to_string())];
    let one = |gpu: &Gpu, name: &'static str, value: String| ([labels(gpu), vec![(name, value)]].concat(), 1.0);
    let models = gpus.iter().map(|gpu| one(gpu, "model", gpu.model.clone().unwrap_or_default()));
    family(registry, "gpu_info", "Always 1", models);
    let reasons = gpus.iter().flat_map(|gpu| gpu.withheld.iter().map(|why| one(gpu, "reason", word(why.reason))));
    family(registry, "gpu_withheld", "1 for each reason why a GPU is not on offer", reasons);

    let mut each = |name: &str, help: &str, value: &dyn Fn(&Gpu) -> Option<f64>| {
        family(registry, name, help, gpus.iter().filter_map(|gpu| Some((labels(gpu), value(gpu)?))));
    };
    each("gpu_utilization_ratio", "From 0 to 1", &|gpu| Some(f64::from(gpu.utilization_percent?) / 100.0));
    each("gpu_memory_bytes", "A GPU's memory", &|gpu| Some(gpu.memory_mib? as f64 * MIB));
    each("gpu_memory_used_bytes", "The part that is in use", &|gpu| Some(gpu.memory_used_mib? as f64 * MIB));
    each("gpu_temperature_celsius", "A GPU's temperature", &|gpu| gpu.temperature_celsius.map(f64::from));
    each("gpu_idle_seconds", "For how long a GPU has been held but idle", &|gpu| {
        Some(gpu.idle_since.map_or(0.0, |since| now.duration_since(since).as_secs_f64().max(0.0)))
    });
}

fn holdings(snapshot: &Snapshot) -> Vec<(Labels, f64)> {
    let owner = |record: &Record| record.owner.as_ref().map_or_else(|| "adopted".to_owned(), ToString::to_string);
    let holders: Vec<(String, &[Grant])> = snapshot
        .node
        .holding()
        .filter(|record| record.is_public())
        .map(|record| (owner(record), record.gpus()))
        .collect();
    let grants: Vec<(&str, &Grant)> =
        holders.iter().flat_map(|(owner, grants)| grants.iter().map(|grant| (owner.as_str(), grant))).collect();
    let mut totals: BTreeMap<&str, f64> = BTreeMap::new();
    grants.iter().for_each(|(owner, grant)| *totals.entry(owner).or_default() += grant.fraction);
    let mut named: Vec<&str> = totals.keys().copied().collect();
    named.sort_by(|a, b| totals[b].total_cmp(&totals[a]));
    named.truncate(MAX_OWNERS);
    let sample = |(owner, grant): (&str, &Grant)| {
        let owner = if named.contains(&owner) { owner } else { "other" };
        (
            vec![("gpu", grant.id.to_string()), ("index", grant.index.to_string()), ("owner", owner.into())],
            grant.fraction,
        )
    };
    grants.into_iter().map(sample).collect()
}

/// A count of `states`, which is there for each `known` one even if it is 0.
fn by_state(
    known: impl IntoIterator<Item = String>,
    states: impl Iterator<Item = String>,
) -> impl Iterator<Item = (Labels, f64)> {
    let counts = known.into_iter().map(|state| (state, 0.0)).chain(states.map(|state| (state, 1.0)));
    counts.map(|(state, count)| (vec![("state", state)], count))
}

/// Samples with the same labels add up.
fn family(registry: &mut Registry, name: &str, help: &str, samples: impl IntoIterator<Item = (Labels, f64)>) {
    let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
    for (labels, value) in samples {
        family.get_or_create(&labels).inc_by(value);
    }
    registry.register(name, help, family);
}

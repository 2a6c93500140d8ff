//! The sums of `/v1/usage` over all time. They come from the store, so a restart does not reset them.

use std::sync::atomic::AtomicU64;
use std::sync::{Mutex, MutexGuard};
use std::time::Instant;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::Registry;

use super::Labels;
use crate::agent::Agent;
use crate::model::{UsageBy, UsageSplit, UsageSum};

/// Of each kind of key, those that have used the most.
const MAX_KEYS: usize = 256;
/// Sums are used again for this many times as long as they took, so that a long history costs little.
const REUSE: u32 = 50;

#[derive(Default)]
pub(in crate::api) struct Usage(Mutex<Option<Sums>>);

struct Sums {
    all: Vec<(Labels, UsageSum)>,
    good_until: Instant,
}

impl Usage {
    pub(super) fn register(&self, registry: &mut Registry, agent: &Agent) {
        let sums = self.current(agent);
        let mut counter = |name: &str, help: &str, value: fn(&UsageSum) -> Option<f64>| {
            let family = Family::<Labels, Counter<f64, AtomicU64>>::default();
            for (labels, sum) in sums.iter().flat_map(|sums| &sums.all) {
                value(sum).into_iter().for_each(|value| _ = family.get_or_create(labels).inc_by(value));
            }
            registry.register(name, help, family);
        };
        counter("usage_gpu_seconds", "The time for which GPUs were held", |sum| Some(sum.gpu_seconds));
        counter("usage_idle_gpu_seconds", "The part of it in which they were idle", |sum| sum.amounts.idle_gpu_seconds);
        counter("usage_energy_joules", "The energy of held GPUs", |sum| sum.amounts.energy_joules);
        counter("usage_jobs", "Allocations that have held a GPU", |sum| Some(sum.jobs as f64));
    }

    /// None while the store cannot be read, which the node has a warning for.
    fn current(&self, agent: &Agent) -> MutexGuard<'_, Option<Sums>> {
        let mut sums = self.0.lock().expect("no panic is survived");
        if sums.as_ref().is_none_or(|sums| sums.good_until < Instant::now()) {
            *sums = read(agent);
        }
        sums
    }
}

fn read(agent: &Agent) -> Option<Sums> {
    let labels = agent.settings.api.metrics_labels.iter().map(|key| format!("label:{key}"));
    let names = ["owner", "group", "gpu"].map(String::from).into_iter().chain(labels);
    let names = std::collections::BTreeSet::from_iter(names).into_iter();
    let (names, splits): (Vec<String>, Vec<UsageSplit>) =
        names.filter_map(|name| Some((name.clone(), name.parse::<UsageBy>().ok()?.into()))).unzip();
    let (began, mut all) = (Instant::now(), Vec::new());
    for (name, sums) in names.into_iter().zip(agent.usage(&splits, None, None).ok()?) {
        let mut sums = Vec::from_iter(sums);
        sums.sort_by(|a, b| b.1.gpu_seconds.total_cmp(&a.1.gpu_seconds));
        let labels = |key: Option<String>| vec![("by", name.clone()), ("key", key.unwrap_or_else(|| "(none)".into()))];
        all.extend(sums.into_iter().take(MAX_KEYS).map(|(key, sum)| (labels(key.key), sum)));
    }
    Some(Sums { all, good_until: Instant::now() + began.elapsed() * REUSE })
}

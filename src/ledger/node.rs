//! The part of the ledger that readers see. A clone shares its structure, so a snapshot costs little.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;

use super::Subject;
use super::gpus::{Drawback, GpuSettings};
use super::records::Records;
use crate::model::{
    AllocationId, CgroupLayout, Discovery, GpuId, GpuUser, Inventory, OwnerKey, PastUse, Policy, Readings, Record,
    Warning,
};

/// What stays the same for as long as the agent runs.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub boot_id: String,
    pub cpus: f64,
    pub memory_mib: u64,
    /// Between SIGTERM and SIGKILL, when the agent ends a job of its own accord.
    pub grace: Duration,
    /// Between two rounds of readings.
    pub poll_interval: Duration,
    pub may_launch: bool,
    pub gpus: GpuSettings,
    pub cgroups: CgroupLayout,
}

#[derive(Clone, Debug)]
pub(crate) struct NodeState {
    pub(super) settings: Arc<Settings>,
    pub(super) policy: Arc<Policy>,
    /// For fair share.
    pub(super) past_use: OrdMap<OwnerKey, PastUse>,
    pub(super) records: Records,
    pub(super) inventory: Arc<Inventory>,
    /// With the ids that the inventory knows the GPUs by.
    pub(super) discovery: Arc<Discovery>,
    pub(super) readings: Arc<Readings>,
    pub(super) users: Arc<BTreeMap<GpuId, Vec<GpuUser>>>,
    /// The GPUs that are granted last.
    pub(super) drawbacks: Arc<BTreeMap<GpuId, Drawback>>,
    /// What is wrong now, by what it is wrong with and by its code.
    pub(super) problems: Arc<BTreeMap<(Subject, &'static str), Warning>>,
    pub(super) repairs: u64,
}

impl NodeState {
    pub(super) fn new(settings: Settings, policy: Policy) -> Self {
        Self {
            inventory: Arc::new(Inventory { boot_id: settings.boot_id.clone(), ..Inventory::default() }),
            settings: Arc::new(settings),
            policy: Arc::new(policy),
            past_use: OrdMap::new(),
            records: Records::default(),
            discovery: Arc::default(),
            readings: Arc::default(),
            users: Arc::default(),
            drawbacks: Arc::default(),
            problems: Arc::default(),
            repairs: 0,
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    pub(crate) fn discovery(&self) -> &Discovery {
        &self.discovery
    }

    pub(crate) fn readings(&self) -> &Readings {
        &self.readings
    }

    /// How many there have been since the start.
    pub(crate) fn repairs(&self) -> u64 {
        self.repairs
    }

    pub(crate) fn record(&self, id: &AllocationId) -> Option<&Arc<Record>> {
        self.records.by_id.get(id)
    }

    /// The live records, and the last few released ones.
    pub(crate) fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.by_id.values()
    }

    /// The queue, in order of arrival.
    pub(crate) fn queue(&self) -> impl Iterator<Item = &AllocationId> {
        self.records.queue.values()
    }

    /// The live records in order of arrival, from behind the one with this serial and id.
    pub(crate) fn arrivals(
        &self,
        after: Option<&(u64, AllocationId)>,
        only_holding: bool,
    ) -> impl Iterator<Item = &Arc<Record>> + use<'_> {
        let index = if only_holding { &self.records.holding } else { &self.records.arrivals };
        let later = index.range((after.cloned().map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded));
        later.filter_map(|(_, id)| self.record(id))
    }

    /// Those that have their GPUs.
    pub(crate) fn holding(&self) -> impl Iterator<Item = &Record> {
        self.arrivals(None, true).map(AsRef::as_ref)
    }

    /// Those in the queue to whom GPUs have been promised.
    pub(super) fn promised(&self) -> impl Iterator<Item = &Record> {
        self.records.promised.iter().filter_map(|id| self.record(id)).map(AsRef::as_ref)
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    /// For each owner with allocations in the queue: one of them, how many there are, and the GPUs that they ask for.
    pub(crate) fn queue_by_owner(&self) -> impl Iterator<Item = (&Record, usize, usize)> {
        let mut owners: BTreeMap<Option<OwnerKey>, (&Record, usize, usize)> = BTreeMap::new();
        for (first, count) in self.records.lines.lengths() {
            let sums = owners.entry(first.owner.as_ref().map(|owner| owner.key())).or_insert((first, 0, 0));
            (sums.1, sums.2) = (sums.1 + count, sums.2 + count * first.request.count());
        }
        owners.into_values()
    }

    /// The cpus and MiB of memory that allocations have asked for.
    pub(crate) fn taken(&self) -> (f64, u64) {
        (self.records.millicpus as f64 / 1000.0, self.records.memory_mib)
    }

    /// The allocation whose own or attached cgroup is one of these folders, or above one.
    pub(crate) fn allocation_at(&self, folders: &[PathBuf]) -> Option<&AllocationId> {
        folders.iter().flat_map(|folder| folder.ancestors()).find_map(|folder| self.records.folders.get(folder))
    }

    /// An allocation with a cgroup at, above or below this folder.
    pub(crate) fn allocation_overlapping(&self, folder: &Path) -> Option<&AllocationId> {
        let next = self.records.folders.range::<_, Path>((Bound::Included(folder), Bound::Unbounded)).next();
        let below = next.filter(|(path, _)| path.starts_with(folder)).map(|(_, id)| id);
        below.or_else(|| self.allocation_at(&[folder.to_owned()]))
    }
}

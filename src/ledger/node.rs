//! The part of the ledger that readers see. A clone shares its structure, so a snapshot costs little.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::Subject;
use super::gpus::{Drawback, GpuSettings};
use super::records::Records;
use crate::model::{AllocationId, CgroupLayout, Discovery, GpuId, GpuUser, Inventory, Readings, Record, Warning};

/// What stays the same for as long as the agent runs.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub boot_id: String,
    pub cpus: f64,
    pub memory_mib: u64,
    /// Between SIGTERM and SIGKILL, when the agent ends a job of its own accord.
    pub grace: Duration,
    pub may_launch: bool,
    pub gpus: GpuSettings,
    pub cgroups: CgroupLayout,
}

/// The limits of `[users]`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct UserLimits {
    pub max_gpus: Option<usize>,
    pub max_time: Option<Duration>,
    pub min_uid: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct NodeState {
    pub(super) settings: Arc<Settings>,
    pub(super) limits: UserLimits,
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
    pub(super) fn new(settings: Settings, limits: UserLimits) -> Self {
        Self {
            inventory: Arc::new(Inventory { boot_id: settings.boot_id.clone(), ..Inventory::default() }),
            settings: Arc::new(settings),
            limits,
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

    /// The queue, from its head.
    pub(crate) fn queue(&self) -> impl Iterator<Item = &AllocationId> {
        self.records.queue.values()
    }

    /// The live records that arrived after the one with this serial, in order. Serials start at 1.
    pub(crate) fn records_in_order_after(&self, serial: u64) -> impl Iterator<Item = &Arc<Record>> {
        let later = self.records.arrivals.range((Bound::Excluded(serial), Bound::Unbounded));
        later.flat_map(|(_, ids)| ids).filter_map(|id| self.record(id))
    }

    /// How many wait ahead of a record, if it is in the queue.
    pub(crate) fn queue_position(&self, record: &Record) -> Option<usize> {
        self.records.queue.get(&record.serial).filter(|id| **id == record.id)?;
        let serials = self.records.queue_serials.get_or_init(|| self.records.queue.keys().copied().collect());
        serials.binary_search(&record.serial).ok()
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

//! The parts of the ledger that readers see. A clone shares its structure, so a snapshot costs little.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::accounts::{self, Accounts};
use super::allocation::{GPU_MEMORY_LIMIT_FAILED, Records};
use super::inventory::{GpuInventory, GpuSettings};
use super::jobs::Jobs;
use super::schedule::Schedule;
use super::warnings::{Subject, Warnings};
use crate::model::{
    AllocationId, CgroupLayout, DeviceNumber, Discovery, Drained, GpuUser, Grant, Inventory, KnownGpu, Policy,
    Readings, Record, Refusal, Reservation, Warning, Withheld,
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
    /// Unset, local users may submit jobs as themselves, and nothing else is launched.
    pub launch_enabled: Option<bool>,
    pub gpus: GpuSettings,
    pub cgroups: CgroupLayout,
}

impl Settings {
    /// A reading speaks for no more time than this. Nothing is known of a longer gap, such as a restart.
    pub(super) fn reading_lasts(&self) -> Duration {
        self.poll_interval * 2 + Duration::from_secs(1)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NodeState {
    pub(super) settings: Arc<Settings>,
    pub(super) policy: Arc<Policy>,
    pub(super) jobs: Jobs,
    pub(super) schedule: Schedule,
    pub(super) records: Records,
    pub(super) inventory: GpuInventory,
    pub(super) accounts: Accounts,
    pub(super) warnings: Warnings,
}

impl NodeState {
    pub(super) fn new(settings: Settings, policy: Policy) -> Self {
        let (settings, policy) = (Arc::new(settings), Arc::new(policy));
        let (jobs, schedule, records, accounts, warnings) = Default::default();
        Self {
            inventory: GpuInventory::new(settings.clone()),
            settings,
            policy,
            jobs,
            schedule,
            records,
            accounts,
            warnings,
        }
    }

    pub(crate) fn settings(&self) -> &Settings {
        &self.settings
    }

    pub(crate) fn policy(&self) -> &Policy {
        &self.policy
    }

    pub(crate) fn jobs(&self) -> &Jobs {
        &self.jobs
    }

    pub(crate) fn warnings(&self) -> Vec<Warning> {
        let problems = self.warnings.all().map(|(_, warning)| warning);
        let standing = self.discovery().warnings.iter().chain(problems).cloned();
        standing.chain(self.inventory.unmatched_names()).chain(self.inventory.memory_warnings()).collect()
    }

    /// How many there have been since the start.
    pub(crate) fn repairs(&self) -> u64 {
        self.warnings.repairs()
    }
}

/// The records.
impl NodeState {
    pub(crate) fn record(&self, id: &AllocationId) -> Option<&Arc<Record>> {
        self.records.get(id)
    }

    /// The same as callers see it. For them, a member of an array has one before its turn too.
    pub(crate) fn public_record(&self, id: &AllocationId) -> Option<Arc<Record>> {
        match self.record(id) {
            Some(record) => record.is_public().then(|| record.clone()),
            None => self.jobs.unopened_record(id).map(Arc::new),
        }
    }

    /// The live records, and the last few released ones.
    pub(crate) fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.records.all()
    }

    /// Those that have their GPUs, in order of arrival.
    pub(crate) fn holding(&self) -> impl Iterator<Item = &Record> {
        self.records.holding(None).map(AsRef::as_ref)
    }

    /// The live ones with these serials, less the queued attempts of local users' jobs.
    pub(crate) fn beside_batch_queue(
        &self,
        serials: RangeInclusive<u64>,
    ) -> impl DoubleEndedIterator<Item = &Arc<Record>> {
        self.records.beside_batch_queue(serials)
    }

    /// The live records in order of arrival, from behind the one with this serial and id. Unless it is `only_holding`,
    /// they include those that arrays' members will get.
    pub(crate) fn arrivals(
        &self,
        after: Option<&(u64, AllocationId)>,
        only_holding: bool,
    ) -> Box<dyn Iterator<Item = Arc<Record>> + '_> {
        if only_holding {
            return Box::new(self.records.holding(after).cloned());
        }
        let last = after.map_or(0, |(serial, _)| *serial);
        let unopened = self.jobs.waiting_arrays().filter(move |job| job.last_number() > last).flat_map(move |job| {
            let later = job.all_indexes().iter().skip(last.saturating_sub(job.number()) as usize);
            later.filter(|index| !job.members.contains_key(*index)).map(|index| Arc::new(job.first_record(*index)))
        });
        let (mut real, mut unopened) = (self.records.live(after).cloned().peekable(), unopened.peekable());
        Box::new(std::iter::from_fn(move || {
            let next_real = real.peek().map_or(u64::MAX, |record| record.serial);
            unopened.next_if(|record| record.serial < next_real).or_else(|| real.next())
        }))
    }

    /// The cpus and MiB of memory that allocations have asked for.
    pub(crate) fn taken(&self) -> (f64, u64) {
        self.records.taken()
    }

    /// The allocation whose own or attached cgroup is one of these folders, or above one.
    pub(crate) fn allocation_at(&self, folders: &[PathBuf]) -> Option<&AllocationId> {
        self.records.at(folders)
    }

    /// An allocation with a cgroup at, above or below this folder.
    pub(crate) fn allocation_overlapping(&self, folder: &Path) -> Option<&AllocationId> {
        self.records.overlapping(folder)
    }

    /// Whether a process in these cgroups is in the allocation already. One in another allocation is refused.
    pub(crate) fn is_inside(&self, pid: u32, cgroups: &[PathBuf], id: &AllocationId) -> Result<bool, Refusal> {
        self.records.is_inside(pid, cgroups, id)
    }

    /// For how long it has been idle, once that is long enough to call it so.
    pub(crate) fn idle_time(&self, record: &Record) -> Option<Duration> {
        accounts::idle_time(record, &self.policy)
    }

    /// Whether all of its processes are known to be held to its share. Those in an attached cgroup are not.
    pub(crate) fn enforces_gpu_memory(&self, record: &Record) -> bool {
        record.has_hard_limits()
            && record.gpus().iter().all(|grant| grant.hard_limit.is_some())
            && record.cgroup().is_some_and(|cgroup| cgroup.attached.is_empty())
            && !self.warnings.has(Subject::allocation(&record.id), GPU_MEMORY_LIMIT_FAILED)
    }
}

/// The GPUs.
impl NodeState {
    pub(crate) fn inventory(&self) -> &Inventory {
        self.inventory.stored()
    }

    pub(crate) fn discovery(&self) -> &Discovery {
        self.inventory.discovery()
    }

    pub(crate) fn readings(&self) -> &Readings {
        self.inventory.readings()
    }

    /// The GPUs that are not excluded.
    pub(crate) fn offered(&self) -> Vec<&KnownGpu> {
        self.inventory.offered()
    }

    /// The processes on a GPU.
    pub(crate) fn users(&self, known: &KnownGpu) -> &[GpuUser] {
        self.inventory.users(known)
    }

    /// Each holder, and its share in MiB.
    pub(crate) fn holders<'a>(&'a self, known: &'a KnownGpu) -> impl Iterator<Item = (&'a AllocationId, Option<u64>)> {
        self.records.holders_of(known)
    }

    pub(crate) fn is_held(&self, known: &KnownGpu) -> bool {
        self.holders(known).next().is_some()
    }

    pub(crate) fn withheld(&self, known: &KnownGpu) -> Vec<Withheld> {
        self.inventory.withheld(&self.records, known)
    }

    pub(crate) fn drained(&self) -> Drained {
        self.inventory.drained(&self.records, None)
    }

    /// The index of the one GPU that `name` fits.
    pub(crate) fn resolve(&self, name: &str) -> Result<usize, Refusal> {
        self.inventory.resolve(name)
    }

    pub(crate) fn gpu_of(&self, grant: &Grant) -> Option<&KnownGpu> {
        self.inventory.gpu_of(grant)
    }

    /// The indexes of the GPUs that an adopted cgroup can open and does not hold yet.
    pub(crate) fn unheld(&self, record: &Record, opens: &BTreeSet<DeviceNumber>) -> Vec<usize> {
        self.inventory.unheld(record, opens)
    }

    /// The reservation that has a GPU at this time.
    pub(crate) fn reservation_of(&self, known: &KnownGpu, now: Timestamp) -> Option<&AllocationId> {
        let has_it = |it: &Reservation| (it.from..it.request.until).contains(&now) && it.gpus.contains(&known.gpu.id);
        self.inventory().reservations.iter().find_map(|(id, reservation)| has_it(reservation).then_some(id))
    }

    /// When the first drain of one of its GPUs is to end it.
    pub(crate) fn drain_of(&self, record: &Record) -> Option<Timestamp> {
        let is_held = |known: &KnownGpu| self.holders(known).any(|(id, _)| *id == record.id);
        let drains = self.inventory.drains().filter(|(known, ..)| is_held(known));
        drains.map(|(_, _, drain)| drain.at).min()
    }

    /// The allocations of others that have one of its GPUs, and could still run when it begins.
    pub(crate) fn in_the_way_of(&self, reservation: &Reservation) -> Vec<AllocationId> {
        GpuInventory::in_the_way_of(reservation, &self.records)
    }
}

//! The records, and indexes that keep each decision's cost independent of their number.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use imbl::{OrdMap, OrdSet};

use crate::model::{AllocationId, GpuId, Owner, OwnerKey, Phase, Record, Resources};

/// What one owner has that is not released.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    pub allocations: usize,
    pub gpus: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Records {
    pub by_id: OrdMap<AllocationId, Arc<Record>>,
    /// By serial.
    pub queue: OrdMap<u64, AllocationId>,
    /// The keys of `queue`, collected when a reader first asks for a position in it.
    pub queue_serials: Arc<OnceLock<Vec<u64>>>,
    /// The live records by serial. Those that were restored from cgroups can share one.
    pub arrivals: OrdMap<u64, BTreeSet<AllocationId>>,
    /// Each holder's share in MiB; `None` is the whole GPU.
    pub holders: OrdMap<GpuId, OrdMap<AllocationId, Option<u64>>>,
    /// Own and attached cgroups.
    pub folders: OrdMap<Arc<Path>, AllocationId>,
    pub deadlines: OrdSet<(Duration, AllocationId)>,
    pub owners: OrdMap<OwnerKey, Totals>,
    pub live: usize,
    pub leases: usize,
    pub millicpus: u64,
    pub memory_mib: u64,
    pub last_serial: u64,
    /// The only note of what has changed. Labels, store, events and watches all follow from it.
    changed: Vec<AllocationId>,
}

impl Records {
    /// Adds or replaces a record.
    pub(super) fn put(&mut self, mut record: Record) {
        record.edition += 1;
        self.last_serial = self.last_serial.max(record.serial);
        self.changed.push(record.id.clone());
        let record = Arc::new(record);
        let old = self.by_id.insert(record.id.clone(), record.clone());
        self.reindex(old.as_deref(), Some(&record));
    }

    pub(super) fn update(&mut self, id: &AllocationId, change: impl FnOnce(&mut Record)) {
        let Some(old) = self.by_id.get(id) else { return };
        let mut record = Record::clone(old);
        change(&mut record);
        if record != **old {
            self.put(record);
        }
    }

    /// The same for what it holds, if it holds anything.
    pub(super) fn update_resources(&mut self, id: &AllocationId, change: impl FnOnce(&mut Resources)) {
        self.update(id, |record| record.resources_mut().map_or((), change));
    }

    /// Has a record labelled and stored again, although it is the same.
    pub(super) fn touch(&mut self, id: &AllocationId) {
        self.changed.push(id.clone());
    }

    /// Takes a record out of the store too. Its id stays unused.
    pub(super) fn delete(&mut self, id: &AllocationId) {
        self.forget(id);
        self.touch(id);
    }

    /// Leaves a record to the store.
    pub(super) fn forget(&mut self, id: &AllocationId) {
        let old = self.by_id.remove(id);
        self.reindex(old.as_deref(), None);
    }

    /// The ids that have changed since the last call, each once.
    pub(super) fn take_changed(&mut self) -> Vec<AllocationId> {
        let mut seen = BTreeSet::new();
        std::mem::take(&mut self.changed).into_iter().filter(|id| seen.insert(id.clone())).collect()
    }

    pub(super) fn totals(&self, owner: Option<&Owner>) -> Totals {
        owner.and_then(|owner| self.owners.get(&owner.key())).copied().unwrap_or_default()
    }

    fn reindex(&mut self, old: Option<&Record>, new: Option<&Record>) {
        old.inspect(|record| self.index(record, false));
        new.inspect(|record| self.index(record, true));
        // Paths are slow to compare, and seldom change.
        let [were, are] = [old, new].map(folders);
        if were != are {
            were.into_iter().for_each(|(folder, _)| drop(self.folders.remove(folder)));
            self.folders.extend(are.into_iter().map(|(folder, id)| (Arc::from(folder), id.clone())));
        }
    }

    /// Enters a record into the indexes, or takes it out.
    fn index(&mut self, record: &Record, enter: bool) {
        fn list<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: &K, value: V, enter: bool) {
            let _ = if enter { map.insert(key.clone(), value) } else { map.remove(key) };
        }
        if record.phase() == Phase::Released {
            return;
        }
        let id = &record.id;
        let mut ids = self.arrivals.remove(&record.serial).unwrap_or_default();
        let _ = if enter { ids.insert(id.clone()) } else { ids.remove(id) };
        if !ids.is_empty() {
            self.arrivals.insert(record.serial, ids);
        }
        let sign: isize = if enter { 1 } else { -1 };
        self.live = self.live.saturating_add_signed(sign);
        self.leases = self.leases.saturating_add_signed(sign * isize::from(record.lease_ends.is_some()));
        if let Some(owner) = &record.owner {
            let old = self.totals(Some(owner));
            let totals = Totals {
                allocations: old.allocations.saturating_add_signed(sign),
                gpus: old.gpus.saturating_add_signed(sign * record.gpus().len() as isize),
            };
            list(&mut self.owners, &owner.key(), totals, totals.allocations > 0);
        }
        if let Some((at, _)) = record.expiry().filter(|_| record.phase() != Phase::Preparing) {
            let entry = (at.uptime, id.clone());
            let _ = if enter { self.deadlines.insert(entry) } else { self.deadlines.remove(&entry) };
        }
        if record.phase() == Phase::Queued {
            list(&mut self.queue, &record.serial, id.clone(), enter);
            self.queue_serials = Arc::default();
            return;
        }
        let millicpus = (record.request.cpus.unwrap_or(0.0) * 1000.0).round() as i64;
        self.millicpus = self.millicpus.saturating_add_signed(sign as i64 * millicpus);
        self.memory_mib =
            self.memory_mib.saturating_add_signed(sign as i64 * record.request.memory_mib.unwrap_or(0) as i64);
        for grant in record.gpus() {
            let mut holders = self.holders.remove(&grant.id).unwrap_or_default();
            list(&mut holders, id, record.request.share_mib, enter);
            if !holders.is_empty() {
                self.holders.insert(grant.id.clone(), holders);
            }
        }
    }
}

fn folders(record: Option<&Record>) -> Vec<(&Path, &AllocationId)> {
    let Some((record, cgroup)) = record.filter(|record| record.holds()).and_then(|it| Some((it, it.cgroup()?))) else {
        return Vec::new();
    };
    let paths = cgroup.attached.iter().map(|attached| &attached.path).chain([&cgroup.path]);
    paths.map(|path| (&**path, &record.id)).collect()
}

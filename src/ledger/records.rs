//! The records, and indexes that keep each decision's cost independent of their number.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use imbl::{OrdMap, OrdSet};

use super::queue::Lines;
use crate::model::{AllocationId, GpuId, Measured, Owner, OwnerKey, Phase, Record, Resources};

/// What one owner has that is not released.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) struct Totals {
    pub waiting: usize,
    pub holding: usize,
    /// Without those of preemptible jobs.
    pub gpus: usize,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Records {
    pub by_id: OrdMap<AllocationId, Arc<Record>>,
    /// By serial.
    pub queue: OrdMap<u64, AllocationId>,
    pub lines: Lines,
    /// Those in the queue to whom GPUs have been promised.
    pub promised: OrdSet<AllocationId>,
    /// For each allocation, those that wait for its end.
    pub dependents: OrdMap<AllocationId, OrdSet<AllocationId>>,
    /// The live records by serial. Those that were restored from cgroups can share one.
    pub arrivals: OrdSet<(u64, AllocationId)>,
    /// The same for those that have their GPUs.
    pub holding: OrdSet<(u64, AllocationId)>,
    /// Each holder's share in MiB; `None` is the whole GPU.
    pub holders: OrdMap<GpuId, OrdMap<AllocationId, Option<u64>>>,
    /// Own and attached cgroups.
    pub folders: OrdMap<Arc<Path>, AllocationId>,
    pub deadlines: OrdSet<(Duration, AllocationId)>,
    /// When to tell each that its time is nearly up.
    pub warnings: OrdSet<(Duration, AllocationId)>,
    pub owners: OrdMap<OwnerKey, Totals>,
    pub leases: usize,
    pub millicpus: u64,
    pub memory_mib: u64,
    pub last_serial: u64,
    /// The only note of what has changed. Labels, store, events and watches all follow from it.
    changed: Vec<AllocationId>,
    /// Those of them that have just been released, or undone.
    pub ended: Vec<AllocationId>,
}

impl Records {
    /// Adds or replaces a record.
    pub(super) fn put(&mut self, mut record: Record) {
        record.edition += 1;
        self.last_serial = self.last_serial.max(record.serial);
        self.changed.push(record.id.clone());
        let record = Arc::new(record);
        let old = self.by_id.insert(record.id.clone(), record.clone());
        self.ended.extend((record.phase() == Phase::Released).then(|| record.id.clone()));
        self.reindex(old.as_ref(), Some(&record));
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

    /// No index depends on it, and it is no news. True if it differs, and so has to be saved.
    pub(super) fn set_measured(&mut self, id: &AllocationId, measured: Measured) -> bool {
        let Some(old) = self.by_id.get(id).filter(|old| old.measured != measured) else { return false };
        let record = Arc::new(Record { measured, ..Record::clone(old) });
        self.by_id.insert(id.clone(), record);
        true
    }

    /// Has a record labelled and stored again, although it is the same.
    pub(super) fn touch(&mut self, id: &AllocationId) {
        self.changed.push(id.clone());
    }

    /// Takes a record out of the store too. Its id stays unused.
    pub(super) fn delete(&mut self, id: &AllocationId) {
        self.forget(id);
        self.ended.push(id.clone());
        self.touch(id);
    }

    /// Leaves a record to the store.
    pub(super) fn forget(&mut self, id: &AllocationId) {
        let old = self.by_id.remove(id);
        self.reindex(old.as_ref(), None);
    }

    /// The ids that have changed since the last call, each once.
    pub(super) fn take_changed(&mut self) -> Vec<AllocationId> {
        let mut seen = BTreeSet::new();
        std::mem::take(&mut self.changed).into_iter().filter(|id| seen.insert(id.clone())).collect()
    }

    pub(super) fn totals(&self, owner: Option<&Owner>) -> Totals {
        owner.and_then(|owner| self.owners.get(&owner.key())).copied().unwrap_or_default()
    }

    fn reindex(&mut self, old: Option<&Arc<Record>>, new: Option<&Arc<Record>>) {
        let [waited, waits] = [old, new]
            .map(|record| record.filter(|it| it.phase() == Phase::Queued).map_or(&[][..], |it| &it.waits_for));
        if let Some(id) = old.or(new).map(|record| &record.id).filter(|_| waited != waits) {
            let [waited, waits] = [waited, waits].map(BTreeSet::from_iter);
            for other in waited.symmetric_difference(&waits) {
                let mut ids = self.dependents.remove(*other).unwrap_or_default();
                mark(&mut ids, id.clone(), waits.contains(other));
                self.dependents.extend((!ids.is_empty()).then(|| ((*other).clone(), ids)));
            }
        }
        old.inspect(|record| self.index(record, false));
        new.inspect(|record| self.index(record, true));
        // Paths are slow to compare, and seldom change.
        let [were, are] = [old, new].map(|record| folders(record.map(AsRef::as_ref)));
        if were != are {
            were.into_iter().for_each(|(folder, _)| drop(self.folders.remove(folder)));
            self.folders.extend(are.into_iter().map(|(folder, id)| (Arc::from(folder), id.clone())));
        }
    }

    /// Enters a record into the indexes, or takes it out.
    fn index(&mut self, record: &Arc<Record>, enter: bool) {
        fn list<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: &K, value: V, enter: bool) {
            let _ = if enter { map.insert(key.clone(), value) } else { map.remove(key) };
        }
        if record.phase() == Phase::Released {
            return;
        }
        let id = &record.id;
        let is_queued = record.phase() == Phase::Queued;
        mark(&mut self.arrivals, (record.serial, id.clone()), enter);
        let sign: isize = if enter { 1 } else { -1 };
        self.leases = self.leases.saturating_add_signed(sign * isize::from(record.lease_ends.is_some()));
        if let Some(owner) = &record.owner {
            let old = self.totals(Some(owner));
            let counted_gpus = if record.request.preemptible { 0 } else { record.gpus().len() };
            let totals = Totals {
                waiting: old.waiting.saturating_add_signed(sign * isize::from(is_queued)),
                holding: old.holding.saturating_add_signed(sign * isize::from(!is_queued)),
                gpus: old.gpus.saturating_add_signed(sign * counted_gpus as isize),
            };
            list(&mut self.owners, &owner.key(), totals, totals != Totals::default());
        }
        if let Some((at, _)) = record.expiry().filter(|_| record.phase() != Phase::Preparing) {
            mark(&mut self.deadlines, (at.uptime, id.clone()), enter);
        }
        if is_queued {
            list(&mut self.queue, &record.serial, id.clone(), enter);
            mark(&mut self.promised, id.clone(), enter && !record.promised.is_empty());
            return if enter { self.lines.enter(record) } else { self.lines.leave(record) };
        }
        mark(&mut self.holding, (record.serial, id.clone()), enter);
        record.warning_at().into_iter().for_each(|at| mark(&mut self.warnings, (at, id.clone()), enter));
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

fn mark<T: Ord + Clone>(set: &mut OrdSet<T>, item: T, enter: bool) {
    let _ = if enter { set.insert(item) } else { set.remove(&item) };
}

fn folders(record: Option<&Record>) -> Vec<(&Path, &AllocationId)> {
    let Some((record, cgroup)) = record.filter(|record| record.holds()).and_then(|it| Some((it, it.cgroup()?))) else {
        return Vec::new();
    };
    let paths = cgroup.attached.iter().map(|attached| &attached.path).chain([&cgroup.path]);
    paths.map(|path| (&**path, &record.id)).collect()
}

//! Every decision: permit, place, queue, expire, recover. No I/O and no clock.
//!
//! The agent calls one method for each event, then carries out the effects: it saves and publishes
//! what [`Ledger::take_changes`] names, and makes a cgroup for each record that is now preparing.
//! A clone shares its structure with the original, so a snapshot or a rollback costs little.

mod admit;
mod book;
mod fit;
mod health;
mod lifecycle;
mod offer;
mod permit;
mod place;
mod recover;
mod stock;
#[cfg(test)]
mod tests;
mod users;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use crate::model::{AllocationId, GpuId, GpuUser, Links, Now, Record, Stock};
use book::Book;
use health::Drawback;
pub(crate) use offer::Offer;
pub(crate) use permit::Caller;
pub(crate) use recover::{Stranger, Verdict};

/// What the settings say of the node as a whole.
#[derive(Clone, Debug)]
pub(crate) struct Terms {
    pub boot_id: String,
    pub cpus: f64,
    pub memory_mib: u64,
    /// Between SIGTERM and SIGKILL, when the agent ends a job of its own accord.
    pub grace: Duration,
}

/// The limits of `[users]`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Quota {
    pub max_gpus: Option<usize>,
    pub max_time: Option<Duration>,
    pub min_uid: u32,
}

#[derive(Clone, Debug)]
pub(crate) struct Ledger {
    terms: Arc<Terms>,
    offer: Arc<Offer>,
    quota: Quota,
    stock: Arc<Stock>,
    links: Arc<Links>,
    users: Arc<BTreeMap<GpuId, Vec<GpuUser>>>,
    /// The GPUs that are granted last.
    drawbacks: Arc<BTreeMap<GpuId, Drawback>>,
    /// For how many readings in a row each allocation has been over its share.
    over_share: Arc<BTreeMap<AllocationId, u32>>,
    /// The last moment that [`Self::follow_clock`] was told of.
    clock: Option<Now>,
    book: Book,
}

impl Ledger {
    pub(crate) fn new(terms: Terms, offer: Offer, quota: Quota) -> Self {
        Self {
            stock: Arc::new(Stock { boot_id: terms.boot_id.clone(), ..Stock::default() }),
            terms: Arc::new(terms),
            offer: Arc::new(offer),
            quota,
            links: Arc::default(),
            users: Arc::default(),
            drawbacks: Arc::default(),
            over_share: Arc::default(),
            clock: None,
            book: Book::default(),
        }
    }

    pub(crate) fn terms(&self) -> &Terms {
        &self.terms
    }

    /// Applies to grants from now on.
    pub(crate) fn set_quota(&mut self, quota: Quota) {
        self.quota = quota;
    }

    pub(crate) fn stock(&self) -> &Arc<Stock> {
        &self.stock
    }

    pub(crate) fn record(&self, id: &AllocationId) -> Option<&Arc<Record>> {
        self.book.records.get(id)
    }

    /// The live records, and the released ones that have not been forgotten yet.
    pub(crate) fn records(&self) -> impl Iterator<Item = &Arc<Record>> {
        self.book.records.values()
    }

    /// The records that arrived after the one with this serial, in order. Serials start at 1.
    pub(crate) fn records_in_order_after(&self, serial: u64) -> impl Iterator<Item = &Arc<Record>> {
        let later = self.book.arrivals.range((Bound::Excluded(serial), Bound::Unbounded));
        later.flat_map(|(_, ids)| ids).filter_map(|id| self.record(id))
    }

    /// How many wait ahead of a record, if it is in the queue.
    pub(crate) fn queue_position(&self, record: &Record) -> Option<usize> {
        self.book.queue.get(&record.serial).filter(|id| **id == record.id)?;
        let serials = self.book.queue_serials.get_or_init(|| self.book.queue.keys().copied().collect());
        serials.binary_search(&record.serial).ok()
    }

    /// Drops a released record, once the store has it.
    pub(crate) fn forget(&mut self, id: &AllocationId) {
        self.book.remove(id);
    }

    /// The records that changed or went since the last call, in order.
    pub(crate) fn take_changes(&mut self) -> Vec<AllocationId> {
        self.book.take_changes()
    }

    /// The queue, from its head.
    pub(crate) fn queue(&self) -> impl Iterator<Item = &AllocationId> {
        self.book.queue.values()
    }

    /// The cpus and MiB of memory that allocations have asked for.
    pub(crate) fn taken(&self) -> (f64, u64) {
        (self.book.millicpus as f64 / 1000.0, self.book.memory_mib)
    }

    /// The allocation whose own or attached cgroup is one of these folders, or above one.
    pub(crate) fn allocation_at(&self, folders: &[PathBuf]) -> Option<&AllocationId> {
        folders.iter().flat_map(|folder| folder.ancestors()).find_map(|folder| self.book.folders.get(folder))
    }

    /// An allocation with a cgroup at, above or below this folder.
    pub(crate) fn allocation_overlapping(&self, folder: &Path) -> Option<&AllocationId> {
        let next = self.book.folders.range::<_, Path>((Bound::Included(folder), Bound::Unbounded)).next();
        let below = next.filter(|(path, _)| path.starts_with(folder)).map(|(_, id)| id);
        below.or_else(|| self.allocation_at(&[folder.to_owned()]))
    }
}

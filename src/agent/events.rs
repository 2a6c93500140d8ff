//! The last changes, in order, for readers to follow at their own pace.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use super::{Agent, Snapshot};
use crate::ledger::Repair;
use crate::model::{GpuId, KnownGpu, Record};

/// All readers share these, so a slow one costs no memory: it falls off the end, and starts afresh.
const KEPT: usize = 2048;

#[derive(Clone, Debug)]
pub(crate) enum Change {
    Allocation(Arc<Record>),
    Gpu(GpuId),
    Node,
    Repair(Repair),
}

#[derive(Clone, Debug)]
pub(crate) struct Event {
    pub revision: u64,
    pub change: Change,
}

#[derive(Default)]
pub(super) struct Log(Mutex<VecDeque<Event>>);

impl Log {
    /// Adds `changes`, and those of GPUs and the node between two snapshots. Returns the last revision.
    pub(super) fn append(&self, old: &Snapshot, new: &Snapshot, mut changes: Vec<Change>) -> u64 {
        let (before, after) = (old.node.inventory(), new.node.inventory());
        let mut touched = BTreeSet::new();
        for change in &changes {
            if let Change::Allocation(record) = change
                && old
                    .node
                    .record(&record.id)
                    .is_none_or(|was| (was.public_phase(), was.gpus()) != (record.phase(), record.gpus()))
            {
                touched.extend(record.gpus().iter().map(|grant| grant.id.clone()));
            }
        }
        let differs = |(index, known): &(usize, &KnownGpu)| {
            touched.contains(&known.gpu.id)
                || before.gpus.get(*index) != Some(known)
                || old.node.withheld(known) != new.node.withheld(known)
                || old.node.reservation_of(known, old.taken_at) != new.node.reservation_of(known, new.taken_at)
        };
        changes
            .extend(after.gpus.iter().enumerate().filter(differs).map(|(_, known)| Change::Gpu(known.gpu.id.clone())));
        if (&before.cordon, before.gpus.len(), &old.warnings) != (&after.cordon, after.gpus.len(), &new.warnings) {
            changes.push(Change::Node);
        }
        let mut log = self.0.lock().expect("no panic is survived");
        let mut revision = old.revision;
        for change in changes {
            revision += 1;
            if log.len() == KEPT {
                log.pop_front();
            }
            log.push_back(Event { revision, change });
        }
        revision
    }
}

impl Agent {
    /// The next events after `seen`, as far as `snapshot` shows them. `None` if some are lost.
    pub(crate) fn events_after(&self, seen: u64, snapshot: &Snapshot, most: usize) -> Option<Vec<Event>> {
        let count = snapshot.revision.checked_sub(seen)? as usize;
        if count == 0 {
            return Some(Vec::new());
        }
        let log = self.events.0.lock().expect("no panic is survived");
        let skipped = (seen + 1).checked_sub(log.front()?.revision)? as usize;
        Some(log.iter().skip(skipped).take(count.min(most)).cloned().collect())
    }
}

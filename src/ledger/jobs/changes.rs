//! Changing a whole job: all of its members or none.
//!
//! Thousands of them may have records, which get the change a slice at a time. So it is numbered and stored with the
//! job, and each record has the number of the last one that it has had.

use std::sync::Arc;

use super::members::unfinished;
use super::{Jobs, Order};
use crate::ledger::allocation::Records;
use crate::model::{AllocationId, JobChange, Phase, Record};

impl Jobs {
    pub(in crate::ledger) fn change(&mut self, id: &AllocationId, change: JobChange, records: &Records) -> Vec<Order> {
        let Some(job) = self.get(id).cloned() else { return Vec::new() };
        let had = || unfinished(&job).filter_map(|(_, id)| records.get(id)).map(|record| record.last_change());
        // A label may have a change that a failing store has lost.
        let last = had().fold(job.template.last_change(), u32::max);
        let had_by_all = had().min().unwrap_or(last);
        self.update(id, |job| {
            job.has_new_max_running |= change.max_running.is_some();
            job.changes.retain(|(number, _)| *number > had_by_all);
            job.changes.push((last + 1, change));
            Arc::make_mut(&mut job.template).apply_job_change(last + 1, change);
        });
        self.first_unfinished(&job, records).iter().filter_map(|record| self.missed_changes(record)).collect()
    }

    /// `None` if the record has had all of its job's changes.
    pub(in crate::ledger) fn missed_changes(&self, record: &Record) -> Option<Order> {
        let changes = &self.of(record).filter(|_| record.phase() != Phase::Released)?.changes;
        let missed = Vec::from_iter(changes.iter().copied().filter(|(number, _)| *number > record.last_change()));
        (!missed.is_empty()).then(|| Order::CatchUp(record.id.clone(), missed))
    }
}

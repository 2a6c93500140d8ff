//! `requeue`: the command of a preempted job is queued again, as a new allocation, once that job is released.

use sha2::{Digest, Sha256};

use crate::ledger::Ledger;
use crate::ledger::deadlines::restart_lease;
use crate::model::{AllocationId, Phase, Record};

/// `-r` and eight hex digits.
const SUFFIX_BYTES: usize = 10;
const MAX_ID_BYTES: usize = 128;

impl Ledger {
    /// Names the retry of a job that is about to be preempted. The name has to be one that the store has never had.
    pub(super) fn plan_retry(&mut self, id: &AllocationId) {
        let unique = Sha256::digest(format!("{id} {}", self.now.wall));
        self.node.records.update(id, |record| {
            let length = id.as_str().len().saturating_sub(if record.retry_of.is_some() { SUFFIX_BYTES } else { 0 });
            let name =
                format!("{}-r{}", &id.as_str()[..length.min(MAX_ID_BYTES - SUFFIX_BYTES)], hex::encode(&unique[..4]));
            record.retry = name.parse().ok().filter(|_| record.request.requeue && record.phase() == Phase::Active);
        });
    }

    /// It is saved together with the release, so no crash can lose it or make it twice.
    pub(in crate::ledger) fn queue_retry(&mut self, ended: &Record) {
        let Some(id) = ended.retried_as().filter(|id| self.node.record(id).is_none()) else { return };
        let mut retry = Record {
            serial: self.node.records.last_serial + 1,
            owner: ended.owner.clone(),
            limited: ended.limited,
            wanted: ended.wanted.clone(),
            time_limit: ended.time_limit,
            priority: ended.priority,
            command: ended.command.clone(),
            submitted: ended.submitted.clone(),
            retry_of: Some(ended.id.clone()),
            ..Record::new(id.clone(), ended.request.clone(), &self.node.settings.boot_id, self.now)
        };
        restart_lease(&mut retry, self.now);
        self.node.records.put(retry);
        self.storage.unsaved_retries.push((ended.id.clone(), id.clone()));
        self.queue_may_move = true;
    }
}

//! `after`: an allocation waits until others have ended with exit code 0. One that is preempted and queued again
//! is followed to its retry.

use crate::ledger::{Dependencies, Effect, Failure, Ledger, StoreEffect, unavailable};
use crate::model::{AllocationId, Code, Phase, Record, Refusal, ReleaseReason, Request};

impl Ledger {
    /// Has the store asked for those in `after` that the ledger does not have. True if the call goes on later.
    pub(in crate::ledger) fn look_up_dependencies(&mut self, id: &AllocationId, request: &Request) -> bool {
        let asked = |other: &AllocationId| self.work.get(id).is_some_and(|work| work.dependencies.contains_key(other));
        let unknown = request.after.iter().map(|other| self.last_try(id, other));
        let unknown = unknown.filter(|other| self.node.record(other).is_none() && !asked(other));
        let unknown: Vec<AllocationId> = unknown.cloned().collect();
        let must_ask = !unknown.is_empty();
        self.effects.extend(must_ask.then(|| Effect::Store(StoreEffect::LookUpDependencies(id.clone(), unknown))));
        must_ask
    }

    /// The record of `other`, as far as the call about `id` has had it looked up.
    fn dependency(&self, id: &AllocationId, other: &AllocationId) -> Option<&Record> {
        let stored = || self.work.get(id)?.dependencies.get(other)?.as_ref();
        self.node.record(other).filter(|record| record.is_public()).or_else(stored).map(AsRef::as_ref)
    }

    fn last_try<'a>(&'a self, id: &AllocationId, mut other: &'a AllocationId) -> &'a AllocationId {
        let is_released = |record: &&Record| record.phase() == Phase::Released;
        while let Some(retry) = self.dependency(id, other).filter(is_released).and_then(Record::retried_as) {
            other = retry;
        }
        other
    }

    pub(in crate::ledger) fn take_dependencies(&mut self, id: &AllocationId, found: Result<Dependencies, Failure>) {
        match found {
            Ok(found) => {
                self.work_on(id).dependencies.extend(found);
                self.run_call(id);
            }
            Err(cause) => self.refuse(id, unavailable(&cause)),
        }
    }

    /// Those in `after` that have not ended, and what is wrong with the first that has ended badly.
    pub(in crate::ledger) fn sort_dependencies(
        &self,
        id: &AllocationId,
        request: &Request,
    ) -> Result<(Vec<AllocationId>, Option<String>), Refusal> {
        let (mut pending, mut failure) = (Vec::new(), None);
        for other in request.after.iter().map(|other| self.last_try(id, other)) {
            let unknown =
                || Code::InvalidRequest.because(format!("it cannot run after {other}: there is no such allocation"));
            let record = self.dependency(id, other).ok_or_else(unknown)?;
            match record.phase() {
                Phase::Released => failure = failure.or_else(|| failure_of(other, Some(record))),
                _ => pending.push(other.clone()),
            }
        }
        Ok((pending, failure))
    }

    /// Lets those who waited for an allocation go on, or ends them. Without a record, it has been lost.
    pub(in crate::ledger) fn tell_dependents(&mut self, ended: &AllocationId, record: Option<&Record>) {
        for id in self.node.records.dependents.get(ended).cloned().unwrap_or_default() {
            let retry = record.and_then(Record::retried_as);
            match failure_of(ended, record).filter(|_| retry.is_none()) {
                Some(detail) => self.begin_release_because(&id, ReleaseReason::DependencyFailed, None, Some(detail)),
                None => self.node.records.update(&id, |record| {
                    record.waits_for.retain(|other| other != ended);
                    record.waits_for.extend(retry.cloned());
                }),
            }
            self.queue_may_move = true;
        }
    }

    /// After recovery, only damage leaves one waiting for an allocation that the ledger does not have.
    pub(in crate::ledger) fn end_orphaned_dependents(&mut self) {
        let lost = self.node.records.dependents.keys().filter(|id| self.node.record(id).is_none());
        lost.cloned().collect::<Vec<_>>().iter().for_each(|id| self.tell_dependents(id, None));
    }
}

fn failure_of(id: &AllocationId, record: Option<&Record>) -> Option<String> {
    let what = match record.map(|record| (record.exit_code(), record.granted_at())) {
        // A command that saves its work on SIGTERM may well exit with 0.
        _ if record.and_then(Record::release_reason) == Some(ReleaseReason::Preempted) => "was preempted".into(),
        Some((Some(0), _)) => return None,
        Some((Some(code), _)) => format!("ended with exit code {code}"),
        Some((None, Some(_))) => "ended without an exit code".into(),
        Some((None, None)) => "never started".into(),
        None => "is no longer known".into(),
    };
    Some(format!("It was to run after {id}, which {what}."))
}

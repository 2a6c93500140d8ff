//! `after`: an allocation waits until others have ended with exit code 0.

use crate::ledger::{Dependencies, Effect, Failure, Ledger, StoreEffect, unavailable};
use crate::model::{AllocationId, Code, Phase, Record, Refusal, ReleaseReason, Request};

impl Ledger {
    /// Has the store asked for those in `after` that the ledger does not have. True if the call goes on later.
    pub(in crate::ledger) fn look_up_dependencies(&mut self, id: &AllocationId, request: &Request) -> bool {
        let asked = |other: &AllocationId| self.work.get(id).is_some_and(|work| work.dependencies.contains_key(other));
        let unknown = request.after.iter().filter(|other| self.node.record(other).is_none() && !asked(other));
        let unknown: Vec<AllocationId> = unknown.cloned().collect();
        let must_ask = !unknown.is_empty();
        self.effects.extend(must_ask.then(|| Effect::Store(StoreEffect::LookUpDependencies(id.clone(), unknown))));
        must_ask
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
        for other in &request.after {
            let stored = || self.work.get(id)?.dependencies.get(other)?.as_ref();
            let record = self.node.record(other).filter(|record| record.is_public()).or_else(stored);
            let record =
                record.ok_or_else(|| Code::InvalidRequest.because(format!("after: there is no allocation {other}")))?;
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
            match failure_of(ended, record) {
                Some(detail) => self.begin_release_because(&id, ReleaseReason::DependencyFailed, None, Some(detail)),
                None => self.node.records.update(&id, |record| record.waits_for.retain(|other| other != ended)),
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
        Some((Some(0), _)) => return None,
        Some((Some(code), _)) => format!("ended with exit code {code}"),
        Some((None, Some(_))) => "ended without an exit code".into(),
        Some((None, None)) => "never started".into(),
        None => "is no longer known".into(),
    };
    Some(format!("It was to run after {id}, which {what}."))
}

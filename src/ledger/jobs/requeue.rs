//! Queuing a job again that runs or has ended.
//!
//! A member that has ended and is to run again counts as unopened once more, so a requeue of thousands opens one.

use std::sync::Arc;

use super::each::Fate;
use super::{Jobs, Order, Progress, Unsaved};
use crate::ledger::allocation::Records;
use crate::ledger::{RequeueCall, RequeueScope};
use crate::model::{AllocationId, Attempt, Code, Ending, Job, Now, Outcome, Phase, Record, Refusal, outcome};

/// A requeue that has been found possible.
pub(in crate::ledger) struct RequeuePlan {
    /// As it will be.
    job: Job,
    /// How many more members will wait.
    pub added: usize,
    running: Vec<AllocationId>,
}

impl Jobs {
    /// `dependencies` says how far each of those in its request has come.
    pub(in crate::ledger) fn plan_requeue(
        &self,
        old: &Job,
        call: &RequeueCall,
        dependencies: &[Progress],
        records: &Records,
        now: Now,
    ) -> Result<RequeuePlan, Refusal> {
        let id = call.index.map_or_else(|| old.id().clone(), |index| old.member_id(index));
        let refuse = |why: String| Err(Code::WrongState.because(format!("{id} cannot be requeued: {why}")));
        let indexes = call.index.as_ref().map_or(old.all_indexes(), std::slice::from_ref);
        let is_cancelled = |index: &u32| match old.member_end(*index) {
            Some(end) => end.outcome == Some(Outcome::Cancelled),
            None => old.open_attempt(*index).and_then(|id| records.get(id)).is_some_and(|it| it.is_last_attempt()),
        };
        if old.is_cancelled() || indexes.iter().all(is_cancelled) {
            return refuse("it was cancelled, which is final; submit it anew".into());
        }

        let mut job = old.clone();
        let failure = job.link(dependencies, now);
        if let Some(failure) = failure.filter(|_| old.stopped.is_some()) {
            let is_final =
                |it: &Progress| matches!(it, Progress::Ended(end, _) if end.outcome == Some(Outcome::Cancelled));
            let advice = if dependencies.iter().any(is_final) { "Submit it anew." } else { "Requeue that first." };
            return refuse(format!("{} {advice}", failure.detail.unwrap_or_default()));
        }
        let may_be_let_down = old.stopped.is_some() || !old.template.request.terms.after_each.is_empty();
        let runs_again = |index: &u32| {
            old.member_end(*index).is_some_and(|end| match call.scope {
                _ if end.outcome == Some(Outcome::Cancelled) => false,
                RequeueScope::All => true,
                RequeueScope::Failed => outcome::is_failure(end.outcome),
                RequeueScope::LetDown => may_be_let_down && end.outcome == Some(Outcome::NotStarted),
            })
        };
        let ended = Vec::from_iter(indexes.iter().copied().filter(runs_again));
        let picked =
            Vec::from_iter(ended.iter().copied().filter(|index| !matches!(self.fate(&job, *index), Fate::Fails(_))));
        if picked.is_empty() && !ended.is_empty() && call.scope != RequeueScope::LetDown {
            return refuse("what it was to run after has not succeeded; requeue that first".into());
        }
        job.run_again(&picked, now.wall);

        let is_meant = |record: &&Arc<Record>| {
            let is_own = |it: &Attempt| it.job == *old.id() && call.index.is_none_or(|index| it.index == Some(index));
            call.scope == RequeueScope::All
                && record.attempt.as_ref().is_some_and(is_own)
                && record.public_phase() != Phase::Queued
                && !record.is_last_attempt()
        };
        let running = records.holding(None).filter(is_meant).map(|record| record.id.clone()).collect();
        Ok(RequeuePlan { added: job.unopened_waiting().saturating_sub(old.unopened_waiting()), job, running })
    }

    /// `ending` is what the members that run are told.
    pub(in crate::ledger) fn requeue(
        &mut self,
        plan: RequeuePlan,
        ending: &Ending,
        records: &Records,
        now: Now,
    ) -> Vec<Order> {
        let RequeuePlan { job, running, .. } = plan;
        let mut orders = Vec::from_iter(running.into_iter().map(|id| Order::Requeue(id, ending.clone())));
        if job.end.is_some() {
            return orders;
        }
        let (job, id) = (Arc::new(job.clone()), job.id().clone());
        let cursor = self.cursors.get(&id).map(|cursor| cursor.rewound());
        self.forget(&id);
        self.enter(job.clone());
        self.cursors.extend(cursor.map(|cursor| (id.clone(), cursor)));
        self.unsaved.push(Unsaved::Job(id.clone()));
        let waiting = self.first_unfinished(&job, records);
        orders.extend(waiting.iter().filter_map(|record| self.review(record, now)));
        if job.is_array() {
            orders.extend(self.open_unless_one_waits(&id));
            self.check_members_later(&id);
        } else if job.is_unopened(0) {
            orders.push(self.open(job, 0));
        }
        orders
    }
}

//! Callers' changes to a job, a member or a whole array: `update`, `hold` and `requeue`.
//!
//! Each call has the id of the job or the array, and for a member its index.

use std::sync::Arc;

use super::allocation::wrong_state;
use super::{Caller, Ledger, RequeueCall};
use crate::model::{AllocationId, Cause, Code, Ending, Job, JobChange, Phase, Record, Refusal, Role, words};

impl Ledger {
    pub(super) fn update_job(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        index: Option<u32>,
        change: JobChange,
    ) -> Result<(), Refusal> {
        let has_ended =
            |id: &AllocationId| Code::WrongState.because(format!("{id} has ended, so it cannot be changed"));
        let job = self.node.jobs.get(id).filter(|job| job.end.is_none() && job.stopped.is_none()).cloned();
        let job = job.ok_or_else(|| has_ended(id))?;
        caller.may_manage(&job.template)?;
        if change.max_running.is_some() && (index.is_some() || !job.is_array()) {
            return Err(Code::InvalidRequest.because("only a whole array has a limit on how many run at once"));
        }
        let only = if job.is_array() { index } else { Some(0) };
        let affected = match only {
            Some(index) => vec![self.attempt_of(&job, index)?.ok_or_else(|| has_ended(&job.member_id(index)))?],
            None => {
                let is_own = |record: &&Arc<Record>| record.attempt.as_ref().is_some_and(|it| it.job == *id);
                let next = self.node.jobs.next_in_line(id).and_then(|next| self.node.records.get(next));
                let own = self.node.records.holding(None).filter(is_own).chain(next).chain([&job.template]);
                own.cloned().collect()
            }
        };
        for record in &affected {
            self.check_job_change(record, caller, change, only.is_some())?;
        }
        for record in &affected {
            self.allocations().note_extension(&record.id, caller, change.time_limit);
        }
        if index.is_some() {
            self.allocations().apply_change(&affected[0].id, change);
        } else {
            let change = JobChange { may_raise_priority: caller.role != Role::User, ..change };
            let orders = self.node.jobs.change(id, change, &self.node.records);
            self.carry_out(orders);
        }
        self.allocations().answer_change(id);
        Ok(())
    }

    fn check_job_change(
        &self,
        record: &Record,
        caller: &Caller,
        change: JobChange,
        is_alone: bool,
    ) -> Result<(), Refusal> {
        if is_alone && record.holds() && (change.is_held == Some(true) || change.not_before.is_some()) {
            let detail = format!("{} has started, and only a job that waits can be held back", record.first_id());
            return Err(Code::WrongState.because(detail));
        }
        if is_alone && record.public_phase() > Phase::Active && change.is_held.is_none() {
            return Err(wrong_state(record, "changed"));
        }
        if change.time_limit.is_some() {
            record.request.terms.check_time_limit(change.time_limit)?;
        }
        // A member that has been lowered by itself stays so, and is no reason to refuse the rest.
        let priority = change.priority.filter(|_| is_alone || !record.holds());
        self.node.check_change(record, caller, change.time_limit, priority, self.now())
    }

    /// The record of a member that has not ended. It is opened if it has none.
    fn attempt_of(&mut self, job: &Job, index: u32) -> Result<Option<Arc<Record>>, Refusal> {
        let orders = self.node.jobs.open_for_call(&job.member_id(index))?;
        self.carry_out(orders);
        let attempt = self.node.jobs.get(job.id()).and_then(|job| job.open_attempt(index));
        let Some(attempt) = attempt.cloned() else { return Ok(None) };
        self.catch_up(&attempt);
        Ok(self.node.records.get(&attempt).cloned())
    }

    pub(super) fn requeue(&mut self, id: &AllocationId, caller: &Caller, call: &RequeueCall) -> Result<(), Refusal> {
        let (found, now) = (self.work.found(id), self.now());
        let is_unchanged = |stored: &Arc<Job>| (stored.end, stored.requeued_at) == (call.job.end, call.job.requeued_at);
        let job = match self.node.jobs.get(id) {
            Some(job) => job.clone(),
            None if found.own.job.as_ref().is_some_and(is_unchanged) => call.job.clone(),
            None => return Err(Code::NotReady.because(format!("{id} has changed meanwhile; try again"))),
        };
        // A job that has waited for another goes with that one, whoever owns it.
        if call.scope != super::RequeueScope::LetDown {
            caller.may_manage(&job.template)?;
        }
        let dependencies = self.node.jobs.progress_of_all(&job.template.request, &self.node.records, &found.after);
        let plan = self.node.jobs.plan_requeue(&job, call, &dependencies, &self.node.records, now)?;
        if plan.added > 0 {
            self.node.check_limits(&job.template, now)?;
            self.node.check_room_to_wait(&job.template, plan.added)?;
        }
        let ending = Ending::new(Cause::Requeued, now).with_detail(format!("Requeued by {}.", caller.owner.in_words()));
        let orders = self.node.jobs.requeue(plan, &ending, &self.node.records, now);
        self.carry_out(orders);
        // It stands in the queue for more members now.
        if let Some(next) = self.node.jobs.next_in_line(id).cloned() {
            self.allocations().announce(&next);
        }
        if call.hold {
            let hold = JobChange { is_held: Some(true), ..JobChange::default() };
            match call.index {
                Some(index) => {
                    if let Some(record) = self.attempt_of(&job, index)? {
                        self.allocations().apply_change(&record.id, hold);
                    }
                }
                None => {
                    let orders = self.node.jobs.change(id, hold, &self.node.records);
                    self.carry_out(orders);
                }
            }
        }
        self.allocations().answer_change(id);
        Ok(())
    }

    /// Refuses the terms of a new job that this host does not allow, or that contradict its time limit.
    pub(super) fn check_terms(&self, record: &Record) -> Result<(), Refusal> {
        let (grace, most) =
            (record.grace(Default::default()), self.node.policy.max_grace.max(self.node.settings.grace));
        if grace > most {
            let [grace, most] = [grace, most].map(words::duration);
            let detail = format!("its grace would be {grace}, and users.max_grace_seconds allows at most {most}");
            return Err(Code::LimitReached.because(detail));
        }
        record.request.terms.check_time_limit(record.time_limit)
    }
}

//! One thing at a time for each allocation. While an effect is under way on it, calls about it wait in line.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::watches::Watches;
use super::{Allocations, Stage};
use crate::ledger::storage::Durability;
use crate::ledger::{Answer, Call, Command, Effect, Failure, PendingReply, StoreEffect, Task, Waiter};
use crate::model::{AllocationId, Code, LookupResult, Phase, Record, Refusal};

/// What is being done to one allocation, from its first effect to the result of its last.
#[derive(Default)]
struct Work {
    /// The call that it is done for, if any.
    call: Option<Call>,
    stage: Stage,
    /// The call has let allocations that were ending finish once already.
    has_waited: bool,
    /// Why its label could not be written, since the stage began.
    label_failure: Option<Refusal>,
    /// What the store has said, for the call.
    found: LookupResult,
    backlog: VecDeque<Call>,
}

pub(in crate::ledger) struct WorkList {
    by_id: BTreeMap<AllocationId, Work>,
    /// The work on their allocation has just ended.
    next_calls: VecDeque<Call>,
    /// Those at [`Stage::AwaitingEndings`].
    awaiting_endings: Vec<AllocationId>,
    /// The same, when there is nothing left to wait for.
    retries: VecDeque<AllocationId>,
    pub(super) watches: Watches,
    /// The uptime at which the agent started.
    pub(super) started_at: Duration,
    pub(super) is_shutting_down: bool,
}

impl WorkList {
    pub(in crate::ledger) fn new(started_at: Duration) -> Self {
        let (by_id, next_calls, awaiting_endings, retries, watches) = Default::default();
        Self { by_id, next_calls, awaiting_endings, retries, watches, started_at, is_shutting_down: false }
    }

    pub(in crate::ledger) fn is_busy(&self, id: &AllocationId) -> bool {
        self.by_id.contains_key(id)
    }

    /// Nothing about it may be stored or announced yet.
    pub(in crate::ledger) fn is_checking(&self, id: &AllocationId) -> bool {
        self.by_id.get(id).is_some_and(|work| matches!(work.stage, Stage::Checking))
    }

    /// That lasts only until the next quick effect has been done.
    pub(in crate::ledger) fn is_checking_any(&self) -> bool {
        self.by_id.values().any(|work| matches!(work.stage, Stage::Checking))
    }

    pub(in crate::ledger) fn is_shutting_down(&self) -> bool {
        self.is_shutting_down
    }

    /// True if it is the call's turn. Otherwise [`Self::next_call`] gives it back later.
    pub(in crate::ledger) fn begin(&mut self, call: Call) -> bool {
        match self.by_id.get_mut(&call.id) {
            Some(work) => work.backlog.push_back(call),
            None => return self.by_id.insert(call.id.clone(), Work { call: Some(call), ..Work::default() }).is_none(),
        }
        false
    }

    pub(in crate::ledger) fn next_call(&mut self) -> Option<Call> {
        self.next_calls.pop_front()
    }

    /// An allocation whose call is to be carried out again from its start.
    pub(in crate::ledger) fn next_retry(&mut self) -> Option<AllocationId> {
        self.retries.pop_front()
    }

    pub(in crate::ledger) fn call(&self, id: &AllocationId) -> Option<&Call> {
        self.by_id.get(id)?.call.as_ref()
    }

    pub(in crate::ledger) fn found(&self, id: &AllocationId) -> LookupResult {
        self.by_id.get(id).map(|work| work.found.clone()).unwrap_or_default()
    }

    pub(in crate::ledger) fn set_found(&mut self, id: &AllocationId, found: LookupResult) {
        self.of(id).found = found;
    }

    pub(in crate::ledger) fn next_observation(&self) -> Option<Duration> {
        self.watches.next_due()
    }

    pub(super) fn take_stage(&mut self, id: &AllocationId) -> (Stage, Result<(), Refusal>) {
        let work = self.of(id);
        (std::mem::take(&mut work.stage), work.label_failure.take().map_or(Ok(()), Err))
    }

    fn of(&mut self, id: &AllocationId) -> &mut Work {
        self.by_id.entry(id.clone()).or_default()
    }
}

impl Allocations<'_> {
    /// Its record, live or released.
    pub(in crate::ledger) fn current(&self, id: &AllocationId) -> Option<Arc<Record>> {
        self.records.get(id).or_else(|| self.work.by_id.get(id)?.found.own.record.as_ref()).cloned()
    }

    /// Leaves a released record to the store.
    pub(in crate::ledger) fn forget(&mut self, id: &AllocationId) {
        let Some(record) = self.records.get(id).filter(|record| record.phase() == Phase::Released).cloned() else {
            return;
        };
        if let Some(work) = self.work.by_id.get_mut(id) {
            work.found.own.record = Some(record);
        }
        self.records.forget(id);
    }

    /// Asks for the next task on an allocation, with its record as it is now.
    pub(super) fn start_task(&mut self, id: &AllocationId, stage: Stage, task: Task) {
        self.work.of(id).stage = stage;
        match self.current(id) {
            Some(record) => self.out.push(Effect::Task(record, task)),
            None => self.finish(id),
        }
    }

    /// Has its record labelled and saved. What has to do with a job is synced too, since a job outlives a power cut.
    pub(super) fn store(&mut self, id: &AllocationId, stage: Stage) {
        let is_job = self.records.get(id).is_none_or(|record| record.attempt.is_some());
        let must_sync = is_job && matches!(stage, Stage::StoringRequest | Stage::StoringGrant | Stage::StoringLaunch);
        self.work.of(id).stage = stage;
        self.records.touch(id);
        self.storage.await_save(id, if must_sync { Durability::Synced } else { Durability::Written });
    }

    /// Has its record saved, on a full disk in the room that is kept.
    pub(super) fn store_ending(&mut self, id: &AllocationId) {
        self.work.of(id).stage = Stage::StoringEnding;
        self.storage.await_save_of_ending(id);
    }

    /// Waits for a sync with no new save, so it works on a full disk too.
    pub(super) fn await_sync_of_saved(&mut self, id: &AllocationId, stage: Stage) {
        self.work.of(id).stage = stage;
        self.out.on_store(StoreEffect::Sync(vec![Waiter::Work(id.clone())]));
    }

    pub(in crate::ledger) fn on_labelled(&mut self, id: &AllocationId, result: Result<(), Failure>) {
        if let Some(work) = self.work.by_id.get_mut(id) {
            work.label_failure = result.clone().err().map(|cause| Code::EnforcementFailed.because(cause));
        }
        if self.records.get(id).is_some_and(|record| record.is_fenced()) {
            self.report(id, "label_failed", result);
        }
    }

    /// Has those of `others` that end with their processes looked at, since they may have ended a moment
    /// ago. True if the call will be tried again afterwards, which it is only once.
    pub(in crate::ledger) fn wait_for_endings(&mut self, id: &AllocationId, mut others: Vec<AllocationId>) -> bool {
        if std::mem::replace(&mut self.work.of(id).has_waited, true) {
            return false;
        }
        others.retain(|other| self.records.get(other).is_some_and(|record| record.ends_with_processes()));
        for other in &others {
            self.observe(other);
        }
        others.retain(|other| {
            self.work.by_id.get(other).is_some_and(|work| work.call.is_none() && is_ending(&work.stage))
        });
        let waits = !others.is_empty();
        if waits {
            self.work.of(id).stage = Stage::AwaitingEndings(others);
            self.work.awaiting_endings.push(id.clone());
        }
        waits
    }

    /// Ends the work, and gives its caller the record. An array has none.
    pub(in crate::ledger) fn answer(&mut self, id: &AllocationId, is_new: bool) {
        self.conclude(id, Ok(self.answer_about(id, is_new)));
    }

    fn answer_about(&self, id: &AllocationId, is_new: bool) -> Answer {
        self.current(id).map_or(Answer::Job { is_new }, |record| Answer::Allocation { record, is_new })
    }

    /// Ends the work on a change. If that is to a job, its caller is answered only once no power cut can undo it.
    pub(in crate::ledger) fn answer_change(&mut self, id: &AllocationId) {
        let is_job = self.current(id).is_none_or(|record| record.attempt.is_some());
        let Some(call) = self.work.call(id).filter(|_| is_job) else { return self.answer(id, false) };
        // Its label keeps the extension of an attempt that runs. A cancel has to outlast the cgroup.
        let is_running = self.records.get(id).is_some_and(|record| record.is_fenced());
        let needs_store = !(is_running && matches!(call.command, Command::Change { .. }));
        let answer = self.answer_about(id, false);
        self.storage.reply_once_synced(PendingReply { ticket: call.ticket, id: id.clone(), answer, needs_store });
        self.finish(id);
    }

    pub(in crate::ledger) fn send_reply(&mut self, reply: PendingReply, stored: &Result<(), Failure>) {
        let PendingReply { ticket, id, answer, needs_store } = reply;
        let result = match stored {
            Err(cause) if needs_store => Err(Code::StoreUnavailable.because(format!(
                "{cause}. The request for {id} has taken effect, but may be undone if the agent or the host stops \
                 before the store works again. In that case, repeat it"
            ))),
            _ => Ok(answer),
        };
        self.out.reply(ticket, result);
    }

    pub(in crate::ledger) fn refuse(&mut self, id: &AllocationId, refusal: Refusal) {
        self.conclude(id, Err(refusal));
    }

    /// Ends the work, and makes its call one about another allocation.
    pub(in crate::ledger) fn redirect(&mut self, id: &AllocationId, other: AllocationId) {
        if let Some(call) = self.work.of(id).call.take() {
            self.work.next_calls.push_back(Call { id: other, ..call });
        }
        self.finish(id);
    }

    fn conclude(&mut self, id: &AllocationId, result: Result<Answer, Refusal>) {
        if let Some(call) = self.work.call(id) {
            self.out.reply(call.ticket, result);
        }
        self.finish(id);
    }

    /// Ends the work on an allocation, and begins what has waited for that.
    pub(super) fn finish(&mut self, id: &AllocationId) {
        let Some(Work { backlog, .. }) = self.work.by_id.remove(id) else { return };
        self.work.watches.resume(id, self.now);
        self.work.next_calls.extend(backlog);
        for waiter in std::mem::take(&mut self.work.awaiting_endings) {
            let Stage::AwaitingEndings(others) = &mut self.work.of(&waiter).stage else { continue };
            others.retain(|other| other != id);
            if others.is_empty() {
                self.work.retries.push_back(waiter);
            } else {
                self.work.awaiting_endings.push(waiter);
            }
        }
    }
}

/// A launch can take seconds, and frees no GPU.
fn is_ending(stage: &Stage) -> bool {
    !matches!(stage, Stage::StoringGrant | Stage::StoringLaunch | Stage::Launching)
}

pub(crate) fn no_such_allocation(id: &AllocationId) -> Refusal {
    Code::NotFound.because(format!("there is no allocation {id}"))
}

pub(crate) fn wrong_state(record: &Record, what: &str) -> Refusal {
    let (id, phase) = (&record.id, record.public_phase());
    Code::WrongState.because(format!("the allocation {id} is {phase}, so it cannot be {what}"))
}

pub(in crate::ledger) fn check_active(record: &Record, what: &str) -> Result<(), Refusal> {
    if record.public_phase() == Phase::Active { Ok(()) } else { Err(wrong_state(record, what)) }
}

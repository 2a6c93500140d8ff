//! One thing at a time for each allocation. While an effect is under way on it, calls about it wait in line.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::storage::{AfterStoring, unavailable};
use super::{Answer, Call, Command, Effect, Failure, Ledger, Notice, StoreEffect, Task, Ticket};
use crate::model::{AllocationId, Attached, Code, Phase, Record, Refusal};

/// What is being done to one allocation, from its first effect to the outcome of its last.
#[derive(Default)]
pub(super) struct Work {
    /// The call that it is done for, if any.
    pub call: Option<Call>,
    pub step: Step,
    /// The call has let allocations that were ending finish once already.
    pub has_waited: bool,
    /// The first thing that has gone wrong.
    pub failure: Option<Refusal>,
    /// Its record, if that is released and the ledger no longer has it.
    pub archived: Option<Arc<Record>>,
    /// The store's released record, if any, of each in the request's `after` that has been looked up.
    pub dependencies: BTreeMap<AllocationId, Option<Arc<Record>>>,
    backlog: VecDeque<Call>,
}

/// What [`Work`] waits for, where the next outcome alone does not say how to go on.
#[derive(Default)]
pub(super) enum Step {
    #[default]
    Task,
    /// Nothing of the grant is stored yet, since its cgroup's name may be somebody else's.
    Checking,
    /// For this edition of the record to be labelled and saved.
    Storing(u64, AfterStoring),
    /// With the attached cgroups to go back to.
    Attaching(Vec<Attached>),
    /// For the work on these others to end. Then the call is tried again.
    Waiting(Vec<AllocationId>),
}

/// The calls that wait for something other than an effect of their own.
#[derive(Default)]
pub(super) struct PendingCalls {
    /// The work on their allocation has just ended.
    next: VecDeque<Call>,
    /// By their allocations, those at [`Step::Waiting`].
    waiting: Vec<AllocationId>,
    /// The same, when there is nothing left to wait for.
    retries: VecDeque<AllocationId>,
}

impl Ledger {
    pub(super) fn take_call(&mut self, call: Call) {
        self.learn_uid(&call.caller);
        if let Err(refusal) = call.caller.may_allocate() {
            return self.reply(call.ticket, Err(refusal));
        }
        match self.work.get_mut(&call.id) {
            Some(work) => work.backlog.push_back(call),
            None => self.begin_call(call),
        }
    }

    fn begin_call(&mut self, call: Call) {
        let id = call.id.clone();
        self.work_on(&id).call = Some(call);
        match self.node.record(&id) {
            Some(_) => self.run_call(&id),
            None => self.effects.push(Effect::Store(StoreEffect::LookUp(id))),
        }
    }

    pub(super) fn take_lookup(&mut self, id: &AllocationId, found: Result<Option<Arc<Record>>, Failure>) {
        match found {
            Ok(archived) => {
                self.work_on(id).archived = archived;
                self.run_call(id);
            }
            Err(cause) => self.refuse(id, unavailable(&cause)),
        }
    }

    /// Carries out the call in hand, from its start.
    pub(super) fn run_call(&mut self, id: &AllocationId) {
        let Some(Call { caller, command, .. }) = self.work_on(id).call.clone() else { return };
        let outcome = match (&command, self.current(id)) {
            (Command::Allocate(application), None) => self.admit(id, &caller, application),
            (Command::Allocate(application), Some(record)) => self.repeat(&record, &caller, application),
            (_, None) => Err(no_such_allocation(id)),
            (_, Some(record)) => caller.may_manage(&record).and_then(|()| match command {
                Command::Release { grace, .. } => self.release_by_call(record, grace),
                Command::Change { time_limit, priority } => self.change(&record, &caller, time_limit, priority),
                Command::Signal(signal) => self.signal(record, &caller, signal),
                Command::Renew => self.renew(&record),
                Command::Join(process) => self.join(record, &caller, process),
                Command::Attach { name, path } => self.attach(record, &caller, name, path),
                Command::Launch(order) => self.launch(record, &caller, &order),
                Command::Allocate(_) => unreachable!("it is matched above"),
            }),
        };
        if let Err(refusal) = outcome {
            self.refuse(id, refusal);
        }
    }

    /// Has those of `others` that end with their processes looked at, since they may have ended a moment
    /// ago. True if the call will be tried again afterwards, which it is only once.
    pub(super) fn wait_for_endings(&mut self, id: &AllocationId, mut others: Vec<AllocationId>) -> bool {
        if std::mem::replace(&mut self.work_on(id).has_waited, true) {
            return false;
        }
        others.retain(|other| self.node.record(other).is_some_and(|record| record.ends_with_processes()));
        others.iter().for_each(|other| self.observe(other));
        others.retain(|other| self.work.get(other).is_some_and(|work| work.call.is_none()));
        let waits = !others.is_empty();
        if waits {
            self.work_on(id).step = Step::Waiting(others);
            self.calls.waiting.push(id.clone());
        }
        waits
    }

    /// Its record, live or released.
    pub(super) fn current(&self, id: &AllocationId) -> Option<Arc<Record>> {
        self.node.record(id).or_else(|| self.work.get(id)?.archived.as_ref()).cloned()
    }

    pub(super) fn work_on(&mut self, id: &AllocationId) -> &mut Work {
        self.work.entry(id.clone()).or_default()
    }

    pub(super) fn call_on(&self, id: &AllocationId) -> Option<&Call> {
        self.work.get(id)?.call.as_ref()
    }

    /// Whether any call waits for the work on it.
    pub(super) fn has_callers(&self, id: &AllocationId) -> bool {
        self.work.get(id).is_some_and(|work| work.call.is_some() || !work.backlog.is_empty())
    }

    /// Asks for the next task on an allocation, with its record as it is now.
    pub(super) fn start_task(&mut self, id: &AllocationId, task: Task) {
        self.work_on(id);
        match self.current(id) {
            Some(record) => self.effects.push(Effect::Task(record, task)),
            None => self.finish(id),
        }
    }

    /// Ends the work, and gives its caller the record.
    pub(super) fn answer(&mut self, id: &AllocationId, is_new: bool) {
        let answer = self.current(id).map(|record| Answer::Allocation { record, is_new });
        self.conclude(id, answer.ok_or_else(|| no_such_allocation(id)));
    }

    pub(super) fn refuse(&mut self, id: &AllocationId, refusal: Refusal) {
        self.conclude(id, Err(refusal));
    }

    fn conclude(&mut self, id: &AllocationId, outcome: Result<Answer, Refusal>) {
        if let Some(ticket) = self.call_on(id).map(|call| call.ticket) {
            self.reply(ticket, outcome);
        }
        self.finish(id);
    }

    pub(super) fn reply(&mut self, ticket: Ticket, outcome: Result<Answer, Refusal>) {
        self.effects.push(Effect::Publish(Notice::Reply(ticket, outcome)));
    }

    /// Ends the work on an allocation, and begins what has waited for that.
    pub(super) fn finish(&mut self, id: &AllocationId) {
        let Some(Work { backlog, .. }) = self.work.remove(id) else { return };
        self.watches.resume(id, self.now);
        self.calls.next.extend(backlog);
        for waiter in std::mem::take(&mut self.calls.waiting) {
            let Step::Waiting(others) = &mut self.work_on(&waiter).step else { continue };
            others.retain(|other| other != id);
            if others.is_empty() { self.calls.retries.push_back(waiter) } else { self.calls.waiting.push(waiter) }
        }
    }

    /// Takes up the calls whose turn has come. The queue goes before those that are tried again.
    pub(super) fn resume_calls(&mut self) {
        loop {
            if let Some(call) = self.calls.next.pop_front() {
                self.take_call(call);
                continue;
            }
            self.start_queued();
            let Some(id) = self.calls.retries.pop_front() else { return };
            self.work_on(&id).step = Step::Task;
            self.run_call(&id);
        }
    }
}

pub(crate) fn no_such_allocation(id: &AllocationId) -> Refusal {
    Code::NotFound.because(format!("there is no allocation {id}"))
}

pub(crate) fn wrong_state(record: &Record, what: &str) -> Refusal {
    Code::WrongState.because(format!("the allocation {} is {}, so it cannot be {what}", record.id, record.phase()))
}

pub(super) fn check_active(record: &Record, what: &str) -> Result<(), Refusal> {
    if record.phase() == Phase::Active { Ok(()) } else { Err(wrong_state(record, what)) }
}

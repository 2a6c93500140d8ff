//! Every decision about jobs, allocations and GPUs, as one state machine with no I/O, clock or thread.
//!
//! [`Ledger::apply`] is the only way that anything changes. It takes an [`Event`] and returns the [`Effect`]s to carry
//! out, in order. The result of each comes back as another event. The ledger only routes. Five parts decide, and each
//! alone can change its own state:
//!
//! ```text
//!  Event ─► Ledger ─┬─► jobs         what was submitted: arrays, dependencies, attempts, faults of the host
//!                   ├─► schedule     who starts next, who is ended for that, and why the others wait
//!                   ├─► allocation   the records, and the steps from grant to release
//!                   ├─► inventory    GPUs, health, cordons, reservations
//!                   └─► accounts     usage, fair share, and what the readings show of each job
//! ```
//!
//! After each event, every change to a record is passed to the other parts, and what they order is passed back to
//! `allocation`, until nothing more follows.
//!
//! | File | Routes |
//! |---|---|
//! | `calls`, `admit`, `control` | Callers' requests, new ones in particular, and changes to jobs |
//! | `gpus` | Rounds of readings, cordons and reservations |
//! | `recovery` | The start, and the repairs of each interval |
//! | `saving` | What goes to the store, and comes back from it |
//!
//! `capacity`, `permit`, `storage`, `warnings` and `clock` serve all the parts.

mod accounts;
mod admit;
mod allocation;
mod calls;
mod capacity;
mod clock;
mod control;
mod effects;
mod events;
mod gpus;
mod inventory;
mod jobs;
mod node;
mod outbox;
mod permit;
mod recovery;
mod saving;
mod schedule;
mod storage;
#[cfg(test)]
mod tests;
mod warnings;

use std::sync::Arc;
use std::time::Duration;

use allocation::{Allocations, Input, WorkList};
pub(crate) use allocation::{no_such_allocation, wrong_state};
pub(crate) use effects::*;
pub(crate) use events::*;
pub(crate) use inventory::GpuSettings;
use jobs::Order;
pub(crate) use node::{NodeState, Settings};
pub(crate) use permit::Caller;
use schedule::Decision;
pub(crate) use schedule::Forecast;
pub(crate) use storage::unavailable;
pub(crate) use warnings::Subject;

use crate::model::{AllocationId, Now, Policy, Record};

pub(crate) struct Ledger {
    node: NodeState,
    work: WorkList,
    storage: storage::Storage,
    recovery: recovery::Recovery,
    clock: clock::Clock,
    out: outbox::Outbox,
}

impl Ledger {
    /// It grants nothing until it has had [`Event::Started`], and the effects of that.
    pub(crate) fn new(settings: Settings, policy: Policy, now: Now) -> Self {
        let (storage, recovery, out) = Default::default();
        let (node, work) = (NodeState::new(settings, policy), WorkList::new(now.uptime));
        Self { node, work, storage, recovery, clock: clock::Clock::new(now), out }
    }

    /// What readers may see, once the results of all quick effects have been applied.
    pub(crate) fn node(&self) -> &NodeState {
        &self.node
    }

    /// The uptime at which it wants an [`Event::Tick`]. Other events do not stand in for one that is due.
    pub(crate) fn next_tick(&self) -> Option<Duration> {
        let (node, now) = (&self.node, self.now());
        let deadlines = [node.records.next_deadline(now), node.inventory.next_deadline(now), node.jobs.next_tick(now)];
        deadlines.into_iter().flatten().filter(|_| self.recovery.is_done()).chain(self.work.next_observation()).min()
    }

    pub(crate) fn apply(&mut self, event: Event, now: Now) -> Vec<Effect> {
        self.advance_clock(now);
        self.node.jobs.begin_slice(matches!(event, Event::Tick));
        self.pass_on_changes();
        match event {
            Event::Call(call) => self.on_call(call),
            Event::Cordon(request) => self.on_cordon_request(&request),
            Event::Ping(ticket) => self.out.reply(ticket, Ok(Answer::Done)),
            Event::Reservation(call) => self.on_reservation_call(*call),
            Event::PolicyChanged(policy) => self.set_policy(policy),
            Event::ShuttingDown => self.allocations().shut_down(),

            Event::NumbersUsed(last) => self.node.records.use_numbers_up_to(last),
            Event::Started(round) => self.on_start(*round),
            Event::GpusPolled(round) => self.on_gpu_poll(*round),
            Event::Inspected(differences) => self.on_inspected(differences),
            Event::ProcessEnded(id, pid) => self.allocations().on_process_ended(&id, pid),
            Event::Tick => {}

            Event::Done(id, result) => self.on_task_done(&id, result),
            Event::LookedUp(id, found) => self.on_looked_up(&id, found),
            Event::Labelled(id, result) => self.allocations().on_labelled(&id, result),
            Event::Saved(batch, result) => self.on_saved(*batch, result),
            Event::Synced(waiters, result) => self.on_synced(waiters, result),
            Event::LaunchChecked(id, fault, found) => {
                let orders = self.node.jobs.on_launch_checked(id, fault, found, now);
                self.carry_out(orders);
            }
            Event::StoreOpened(result) => self.on_store_opened(result),
            Event::Pruned(ids) => self.on_pruned(ids),
            Event::CgroupsListed(purpose, found) => self.on_cgroups_listed(purpose, found),
            Event::Repaired(id, findings) => self.allocations().on_repaired(&id, findings),
            Event::GpuMemoryChecked(id, result) => self.allocations().on_gpu_memory_checked(&id, result),
            Event::GuardChecked(guard, result) => self.on_guard_checked(guard, result),
            Event::Reported { subject, code, result } => drop(self.report(subject, code, result)),
        }
        if self.recovery.is_done() {
            self.expire();
        }
        self.settle();
        let writes = self.write_changes();
        self.out.take_after(writes)
    }

    fn now(&self) -> Now {
        self.clock.now()
    }

    fn allocations(&mut self) -> Allocations<'_> {
        let NodeState { settings, policy, records, inventory, warnings, .. } = &mut self.node;
        let (work, storage, out, now) = (&mut self.work, &mut self.storage, &mut self.out, self.clock.now());
        Allocations { records, work, inventory, settings, policy, storage, warnings, out, now }
    }

    /// Puts a warning up if this has failed, and takes it down if not.
    fn report<T>(&mut self, subject: Subject, code: &'static str, result: Result<T, Failure>) -> Option<T> {
        self.node.warnings.report(&mut self.out, subject, code, result)
    }

    fn advance_clock(&mut self, now: Now) {
        let (gap, jump) = self.clock.advance(now);
        self.allocations().on_time_passed(gap);
        if let Some(jump) = jump {
            self.allocations().on_clock_set();
            self.node.inventory.on_clock_set(jump);
            if jump.is_negative() {
                self.node.jobs.on_clock_set_back();
            }
        }
    }

    fn expire(&mut self) {
        if let Some(policy) = self.node.policy.as_of(self.now().wall) {
            self.set_policy(policy);
        }
        self.allocations().expire();
        for (id, ending, grace) in
            self.node.inventory.jobs_to_drain(&self.node.records, self.node.settings.grace, self.now())
        {
            self.allocations().begin_ending(&id, ending, Some(grace));
        }
        self.node.inventory.drop_reservations_ended_by(self.clock.trusted());
    }

    fn on_task_done(&mut self, id: &AllocationId, result: TaskResult) {
        if let TaskResult::DriverAsked { report, .. } = &result {
            self.node.inventory.on_readings_at_release(id, report, &self.node.records, self.clock.now(), &mut self.out);
        }
        self.allocations().step(id, Input::Done(result));
    }

    /// It applies to grants from now on.
    fn set_policy(&mut self, policy: Policy) {
        self.report(Subject::Node("settings"), "limits_unmatched", policy.check_names());
        self.node.accounts.on_policy_changed(&self.node.policy, &policy);
        if std::mem::replace(&mut self.node.policy, Arc::new(policy)).is_fair != self.node.policy.is_fair {
            self.node.reorder_schedule(self.clock.now());
        }
    }

    /// Goes on until nothing more follows from what has changed. The queue goes before calls that are tried again.
    fn settle(&mut self) {
        loop {
            self.pass_on_changes();
            if let Some(call) = self.work.next_call() {
                self.on_call(call);
            } else if self.recovery.is_done()
                && let Some(orders) =
                    self.node.jobs.work(&self.node.records, self.storage.is_working(), self.clock.now())
            {
                self.carry_out(orders);
            } else if self.move_queue() {
                continue;
            } else if let Some(id) = self.work.next_retry() {
                self.run_call(&id);
            } else {
                return;
            }
        }
    }

    fn pass_on_changes(&mut self) {
        while let Some(change) = self.node.records.next_change() {
            self.storage.on_change(&change);
            self.node.follow_in_schedule(&change, self.clock.now());
            self.node.accounts.on_change(&change, self.clock.trusted(), self.node.policy.half_life, &mut self.storage);
            let orders = self.node.jobs.on_change(&change, self.clock.now());
            self.carry_out(orders);
        }
    }

    fn carry_out(&mut self, orders: Vec<Order>) {
        for order in orders {
            match order {
                Order::Open(record) => self.allocations().open(*record),
                Order::Retry(previous, next) => self.allocations().queue_attempt(&previous, *next),
                Order::Requeue(id, ending) => self.allocations().end_to_requeue(&id, ending),
                Order::CatchUp(id, changes) => self.allocations().apply_job_changes(&id, changes),
                Order::End { id, ending, grace } => {
                    let grace = grace.unwrap_or(self.allocations().own_grace(&id));
                    self.allocations().end_for_good(&id, ending, Some(grace));
                }
                Order::ReplaceBlocker { id, old, new } => self.allocations().replace_blocker(&id, old.as_ref(), new),
                Order::CheckLaunch(id, fault) => {
                    let record = self.node.records.get(&id).expect("only a queued record waits out a fault").clone();
                    self.out.on_host(HostEffect::CheckLaunch(record, fault));
                }
            }
        }
    }

    /// Gives a record the changes to its job that the backlog has not brought it yet. False if there are none.
    fn catch_up(&mut self, id: &AllocationId) -> bool {
        let Some(order) = self.node.record(id).and_then(|record| self.node.jobs.missed_changes(record)) else {
            return false;
        };
        self.carry_out(vec![order]);
        self.pass_on_changes();
        true
    }

    /// Carries out the schedule's next decision. False if there is none.
    fn move_queue(&mut self) -> bool {
        let is_paused = !self.recovery.may_grant() || !self.storage.is_working() || self.work.is_shutting_down();
        if !is_paused
            && let Some(notice) = self.node.jobs.start_notice(&self.node.records, &self.work, self.clock.now())
        {
            let notice = Record { boot_id: self.node.settings.boot_id.clone(), ..notice };
            self.allocations().open(notice.clone());
            self.allocations().grant(Record { edition: notice.edition + 1, ..notice }, Vec::new());
            return true;
        }
        if is_paused || !self.node.schedule.may_move(&self.node.inventory, &self.node.policy) {
            return false;
        }
        match schedule::decide(&self.node, &self.work, self.now()) {
            // It may be held by now, and so may thousands behind it. The backlog brings the next tick.
            Some(Decision::Start(record, _)) if self.catch_up(&record.id) => return false,
            Some(Decision::Earmark { waiter, .. }) if self.catch_up(&waiter) => return false,
            Some(Decision::Start(record, gpus)) => self.allocations().grant(*record, gpus),
            Some(Decision::Earmark { waiter, gpus, to_end }) => {
                self.allocations().earmark(&waiter, gpus);
                for (id, ending) in to_end {
                    let grace = self.allocations().own_grace(&id);
                    self.allocations().begin_ending(&id, ending, Some(grace));
                }
            }
            Some(Decision::Pin(id)) => self.node.schedule.pin(&id),
            Some(Decision::Later) => return false,
            None => {
                self.node.schedule.note_settled(&self.node.inventory, &self.node.policy);
                return false;
            }
        }
        true
    }
}

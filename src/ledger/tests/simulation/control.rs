//! A cancel, a hold and a time to begin stand once they have been answered, also through a power cut.

use std::collections::{BTreeMap, BTreeSet};

use super::checks::promise;
use super::{Loss, Simulation, job_of, member_of};
use crate::ledger::tests::world::Granting;
use crate::ledger::*;
use crate::model::*;

/// Each key is the id of a job, an array or a member.
#[derive(Default)]
pub(super) struct Control {
    cancelled: BTreeSet<AllocationId>,
    /// With the call that has ordered it.
    held: BTreeMap<AllocationId, Ticket>,
    /// The calls that have been sent for each job, answered or not.
    requeues: BTreeMap<AllocationId, Vec<Ticket>>,
    last_unhold: BTreeMap<AllocationId, Ticket>,
    pub has_clock_been_set: bool,
}

impl Control {
    pub(super) fn note_call(&mut self, Call { id, command, ticket, .. }: &Call) {
        match command {
            Command::Update(_, change) if change.is_held == Some(false) => {
                self.last_unhold.insert(id.clone(), *ticket);
            }
            // A cancel that came after the end has done nothing. `reruns` checks that any other is final.
            Command::Requeue(_) => {
                self.requeues.entry(id.clone()).or_default().push(*ticket);
                self.cancelled.retain(|cancelled| job_of(cancelled) != *id);
            }
            _ => {}
        }
    }

    /// How often the job of this member or attempt may have been queued again by a caller.
    pub(super) fn requeues(&self, id: &AllocationId) -> usize {
        self.requeues.get(&job_of(id)).map_or(0, Vec::len)
    }

    pub(super) fn is_requeued_after(&self, id: &AllocationId, ticket: Ticket) -> bool {
        self.requeues.get(&job_of(id)).is_some_and(|sent| sent.last() > Some(&ticket))
    }

    /// A member that has ended and is queued again has only its array's hold.
    fn is_held(&self, id: &AllocationId) -> bool {
        self.held.get(id).is_some_and(|ticket| {
            self.last_unhold.get(&job_of(id)) < Some(ticket)
                && (job_of(id) == *id || !self.is_requeued_after(id, *ticket))
        })
    }
}

impl Simulation {
    /// For a call that has been answered with yes.
    pub(super) fn check_order_is_synced(&self, Call { id, command, .. }: &Call) -> Result<(), String> {
        let synced = self.world.store.synced();
        let is_final = self.control.requeues(id) == 0;
        if matches!(command, Command::Cancel { .. }) && is_final && self.jobs.acknowledged.contains_key(id) {
            let job = synced.job(id).unwrap();
            let is_last = |attempt: &AllocationId| synced.records.get(attempt).is_some_and(|it| it.is_last_attempt());
            let is_synced = job.end.is_some() || job.stopped.is_some() || job.open_attempt(0).is_some_and(is_last);
            promise!(self, CancelIsSynced, is_synced, "a power cut would undo the cancel of {id}");
        }
        Ok(())
    }

    pub(super) fn note_answered_order(&mut self, Call { id, command, ticket, .. }: &Call) {
        let control = &mut self.control;
        match command {
            Command::Cancel { .. } if !control.is_requeued_after(id, *ticket) => {
                control.cancelled.insert(member_of(id));
            }
            Command::Submit(new) if new.request.terms.hold => {
                control.held.entry(id.clone()).or_insert(Ticket(0));
            }
            Command::Update(index, JobChange { is_held: Some(true), .. })
            | Command::Requeue(RequeueCall { index: index @ Some(_), hold: true, .. }) => {
                let held = index.map_or_else(|| id.clone(), |index| member_id(id, index).unwrap());
                control.held.insert(held, *ticket);
            }
            _ => {}
        }
    }

    pub(super) fn forget_lost_orders(&mut self, loss: Loss) {
        self.control.cancelled.retain(|_| loss != Loss::Store);
        self.control.held.retain(|_, _| loss != Loss::Store);
    }

    /// For a command that has just been started.
    pub(super) fn check_not_cancelled(&self, record: &Record) -> Result<(), String> {
        let (id, cancelled) = (&record.id, &self.control.cancelled);
        if !cancelled.is_empty() {
            // The cancel of an array does not wait for the starts that are under way. It kills them.
            let is_cancelled = cancelled.contains(&member_of(id))
                || (cancelled.contains(&job_of(id)) && !self.jobs.doomed.contains(id));
            promise!(self, CancelledNeverStarts, !is_cancelled, "{id} has started after its cancel");
        }
        Ok(())
    }

    pub(super) fn check_not_delayed(&self, Granting { record, at, .. }: &Granting) -> Result<(), String> {
        let (id, control) = (&record.id, &self.control);
        if !control.held.is_empty() {
            let is_held = control.is_held(&job_of(id)) || control.is_held(&member_of(id));
            promise!(self, HeldNeverStarts, !is_held, "{id} is held, and starts");
        }
        if let Some(begin) = record.request.terms.begin.filter(|_| !control.has_clock_been_set) {
            promise!(self, NothingStartsEarly, begin <= at.wall, "{id} starts before {begin}");
        }
        Ok(())
    }
}

//! Taking a caller's request about an allocation or a job to the part that it is for.

use std::time::Duration;

use super::allocation::wrong_state;
use super::{Call, Caller, Command, Failure, Ledger, StoreEffect, no_such_allocation, unavailable};
use crate::model::{AllocationId, Cause, Ending, Lookup, LookupResult, Phase, Record, Refusal, Request};

impl Ledger {
    pub(super) fn on_call(&mut self, call: Call) {
        if let Err(refusal) = call.caller.may_allocate() {
            return self.out.reply(call.ticket, Err(refusal));
        }
        let id = call.id.clone();
        let dependencies = |request: &Request| request.dependencies().map(|(id, _)| id.clone()).collect();
        let lookup = match &call.command {
            Command::Allocate(new) | Command::Submit(new) => {
                Some(Lookup { id: id.clone(), after: dependencies(&new.request), indexes: new.indexes.clone() })
            }
            Command::Requeue(requeue) => {
                let lookup = Lookup { id, after: dependencies(&requeue.job.template.request), indexes: None };
                if self.work.begin(call) {
                    self.out.on_store(StoreEffect::LookUp(lookup));
                }
                return;
            }
            _ if self.node.record(&id).is_some() => None,
            _ => Some(Lookup { id: id.clone(), after: Vec::new(), indexes: None }),
        };
        if !self.work.begin(call) {
            return;
        }
        // A repeat is answered from the ledger alone, so that it works while the store does not.
        match lookup.filter(|_| self.node.record(&id).is_none_or(|record| record.phase() == Phase::Released)) {
            Some(lookup) if self.node.jobs.get(&id).is_none() && self.node.jobs.unopened_record(&id).is_none() => {
                self.out.on_store(StoreEffect::LookUp(lookup))
            }
            _ => self.run_call(&id),
        }
    }

    pub(super) fn on_looked_up(&mut self, id: &AllocationId, found: Result<LookupResult, Failure>) {
        match found {
            Ok(found) => {
                self.work.set_found(id, found);
                self.run_call(id);
            }
            Err(cause) => self.allocations().refuse(id, unavailable(&cause)),
        }
    }

    /// Carries out the call in hand, from its start.
    pub(super) fn run_call(&mut self, id: &AllocationId) {
        let Some(Call { caller, command, .. }) = self.work.call(id).cloned() else { return };
        if let Err(refusal) = self.route(id, &caller, command) {
            self.allocations().refuse(id, refusal);
        }
    }

    fn route(&mut self, id: &AllocationId, caller: &Caller, command: Command) -> Result<(), Refusal> {
        let orders = self.node.jobs.open_for_call(id)?;
        self.carry_out(orders);
        self.catch_up(id);
        match command {
            Command::Allocate(new) => self.on_new_request(id, caller, &new, false)?,
            Command::Submit(new) => self.on_new_request(id, caller, &new, true)?,
            Command::Cancel { grace, reason } => self.cancel(id, caller, grace, reason.as_deref())?,
            Command::Release { grace, .. } => {
                let record = self.managed_by(caller, id)?;
                self.allocations().release(&record, grace);
            }
            Command::Change { time_limit, priority } => {
                let record = self.managed_by(caller, id)?;
                if record.public_phase() > Phase::Active {
                    return Err(wrong_state(&record, "changed"));
                }
                self.node.check_change(&record, caller, time_limit, priority, self.now())?;
                self.allocations().change(id, caller, time_limit, priority);
            }
            Command::Update(index, change) => self.update_job(id, caller, index, change)?,
            Command::Requeue(requeue) => self.requeue(id, caller, &requeue)?,
            Command::Signal(signal, to) => {
                let record = self.managed_by(caller, id)?;
                self.allocations().signal(&record, caller, signal, to)?;
            }
            Command::Renew => {
                let record = self.managed_by(caller, id)?;
                self.allocations().renew(&record)?;
            }
            Command::Join(process) => {
                let record = self.managed_by(caller, id)?;
                self.allocations().join(&record, caller, process)?;
            }
            Command::Attach { name, path } => {
                let record = self.managed_by(caller, id)?;
                self.allocations().attach(&record, caller, name, path)?;
            }
            Command::Launch(order) => {
                let record = self.managed_by(caller, id)?;
                self.allocations().launch(&record, caller, &order)?;
            }
        }
        Ok(())
    }

    /// The record with this id, live or released, if the caller may manage it.
    fn managed_by(&mut self, caller: &Caller, id: &AllocationId) -> Result<std::sync::Arc<Record>, Refusal> {
        let record = self.allocations().current(id).ok_or_else(|| no_such_allocation(id))?;
        caller.may_manage(&record).map(|()| record)
    }

    /// `id` is that of an array, a job, a member, any of their attempts, or a plain allocation.
    fn cancel(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        grace: Duration,
        reason: Option<&str>,
    ) -> Result<(), Refusal> {
        let job = self.node.jobs.get(id).cloned().or(self.work.found(id).own.job);
        if let Some(job) = job.filter(|job| job.is_array() || job.end.is_some()) {
            caller.may_manage(&job.template)?;
            let [queued, running] = [true, false]
                .map(|is_queued| Ending::by_caller(&caller.owner, Cause::Cancelled, reason, is_queued, self.now()));
            let orders = self.node.jobs.cancel(id, queued, &running, grace, &self.node.records);
            self.carry_out(orders);
            self.allocations().answer_change(id);
            return Ok(());
        }
        let first_id = self.allocations().current(id).map_or_else(|| id.clone(), |record| record.first_id());
        match self.node.jobs.current_attempt(&first_id).filter(|current| *current != id).cloned() {
            Some(current) => self.allocations().redirect(id, current),
            None => {
                let record = self.managed_by(caller, id)?;
                self.allocations().release(&record, Some(grace));
            }
        }
        Ok(())
    }
}

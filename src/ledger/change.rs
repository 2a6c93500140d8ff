//! Changing an allocation's time limit or priority, and signalling its processes.

use std::sync::Arc;
use std::time::Duration;

use super::{Caller, Failure, Ledger, Task, wrong_state};
use crate::model::{AllocationId, Code, Origin, Phase, Record, Refusal, Role};

impl Ledger {
    /// The request stays as it was made, so that it can still be repeated.
    pub(super) fn change(
        &mut self,
        record: &Record,
        caller: &Caller,
        time_limit: Option<Duration>,
        priority: Option<i32>,
    ) -> Result<(), Refusal> {
        if record.phase() > Phase::Active {
            return Err(wrong_state(record, "changed"));
        }
        if caller.role == Role::User && priority.is_some_and(|priority| priority > record.priority) {
            return Err(only_lower(record.priority));
        }
        if let Some(limit) = time_limit.filter(|limit| record.time_limit.is_some_and(|old| *limit > old)) {
            self.node.check_time_limit((caller.role == Role::User).then_some(&caller.owner), Some(limit))?;
            let started = record.granted_at().filter(|_| caller.role != Role::Admin);
            let left = started.map(|at| at.plus(limit).uptime.saturating_sub(self.now.uptime));
            let against = |gpu| self.node.reservation_against(record, gpu, self.now.wall, Some(left?));
            if let Some((id, _)) = record.gpus().iter().find_map(|grant| against(&grant.id)) {
                let detail = format!("with that time limit it could run into {}", self.node.describe_reservation(id));
                return Err(Code::LimitReached.because(detail));
            }
        } else if record.time_limit.is_none() {
            self.node.check_time_limit((caller.role == Role::User).then_some(&caller.owner), time_limit)?;
        }
        self.node.records.update(&record.id, |record| {
            record.is_warned &= time_limit.is_none() || time_limit == record.time_limit;
            record.time_limit = time_limit.or(record.time_limit);
            record.priority = priority.unwrap_or(record.priority);
        });
        self.queue_may_move = true;
        self.answer(&record.id, false);
        Ok(())
    }

    pub(super) fn signal(&mut self, record: Arc<Record>, caller: &Caller, signal: i32) -> Result<(), Refusal> {
        if record.origin == Origin::Adopted {
            caller.may_administer("signal the processes of an adopted cgroup")?;
        }
        if !record.is_fenced() {
            return Err(wrong_state(&record, "signalled"));
        }
        self.start_task(&record.id, Task::Signal(signal));
        Ok(())
    }

    pub(super) fn answer_signal(&mut self, id: &AllocationId, sent: Result<(), Failure>) {
        match sent {
            Ok(()) => self.answer(id, false),
            Err(cause) => self.refuse(id, Code::EnforcementFailed.because(cause)),
        }
    }
}

pub(super) fn only_lower(present: i32) -> Refusal {
    Code::Forbidden.because(format!("only an administrator can raise a priority; ask for {present} or less"))
}

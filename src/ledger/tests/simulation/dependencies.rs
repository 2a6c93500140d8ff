//! A job starts only once those before it have ended as it asks, and is given up only if one has not.
//!
//! A requeue can take an end back. Then any of that member's ends will do.

use std::sync::Arc;

use super::checks::promise;
use super::{Simulation, member_of};
use crate::ledger::tests::commands::Run;
use crate::model::*;

impl Simulation {
    /// For a record that has just been given its GPUs.
    pub(super) fn check_dependencies(&self, record: &Record) -> Result<(), String> {
        let id = &record.id;
        for (other, condition) in record.request.dependencies() {
            let members = self.awaited_members(record, other, condition);
            let have_succeeded = || members.iter().all(|member| self.has_really_succeeded(member));
            let have_ended = || members.iter().all(|member| self.may_have_ended_as(member, record, |_| true));
            match condition {
                Condition::Succeeded => {
                    promise!(self, DependenciesHaveSucceeded, have_succeeded(), "{id} runs before {other}")
                }
                Condition::EachSucceeded => {
                    promise!(self, SameMemberHasSucceeded, have_succeeded(), "{id} runs before {members:?}")
                }
                Condition::Ended => promise!(self, DependenciesHaveEnded, have_ended(), "{id} runs before {other}"),
                Condition::Failed => {
                    let has_failed = have_ended() && self.may_have_failed(&members, record);
                    promise!(self, DependenciesHaveFailed, has_failed, "{id} runs, and {other} has not failed")
                }
            }
        }
        Ok(())
    }

    /// By what callers are told of those that it is to run after. That is checked in its turn.
    pub(super) fn has_failed_dependency(&self, record: &Record) -> bool {
        let lets_down = |(other, condition): (&AllocationId, Condition)| {
            let members = self.awaited_members(record, other, condition);
            let has_succeeded = |it: &_| self.may_have_ended_as(it, record, |end| end == Some(Outcome::Succeeded));
            match condition {
                Condition::Ended => false,
                _ if self.told.refused.contains(other) => true,
                Condition::Failed => members.iter().all(has_succeeded),
                Condition::Succeeded | Condition::EachSucceeded => self.may_have_failed(&members, record),
            }
        };
        self.jobs.orphans.contains(&record.id) || record.request.dependencies().any(lets_down)
    }

    /// `other` is the id of an array, a job, a member, an attempt or a plain allocation.
    fn awaited_members(&self, record: &Record, other: &AllocationId, condition: Condition) -> Vec<AllocationId> {
        let own = record.attempt.as_ref().and_then(|it| it.index).filter(|_| condition == Condition::EachSucceeded);
        match (own, self.job(other).and_then(|job| job.indexes)) {
            (Some(index), _) => vec![member_id(other, index).unwrap()],
            (None, Some(indexes)) => indexes.as_slice().iter().map(|it| member_id(other, *it).unwrap()).collect(),
            (None, None) => vec![member_of(other)],
        }
    }

    fn has_really_succeeded(&self, member: &AllocationId) -> bool {
        let has_succeeded = |run: &Run| {
            let has_gone = !self.world.kernel.processes.contains_key(&run.supervisor);
            let is_untouched = !run.was_signalled && !self.is_known_out_of_memory(run);
            run.exit.is_some_and(|(status, _)| status == ExitStatus::Code(0)) && is_untouched && has_gone
        };
        let runs = self.world.runs.iter().rev().filter(|run| member_of(&run.record.id) == *member);
        runs.take(self.attempts_that_count(member)).any(has_succeeded)
    }

    fn attempts_that_count(&self, member: &AllocationId) -> usize {
        if self.control.requeues(member) > 0 { usize::MAX } else { 1 }
    }

    fn may_have_failed(&self, members: &[AllocationId], waiter: &Record) -> bool {
        members.iter().any(|member| self.may_have_ended_as(member, waiter, |end| end != Some(Outcome::Succeeded)))
    }

    fn may_have_ended_as(&self, member: &AllocationId, waiter: &Record, is_meant: fn(Option<Outcome>) -> bool) -> bool {
        let released = self.world.store.saved.records.values().filter(|it| it.phase() == Phase::Released);
        let all = self.world.ledger.node().records().chain(released);
        let mut attempts: Vec<&Arc<Record>> =
            all.filter(|it| member_of(&it.id) == *member).filter_map(|it| self.record(&it.id)).collect();
        attempts.sort_by_key(|it| it.attempt.as_ref().map(|attempt| attempt.earlier));
        // One that was refused after all, or was lost, may have been asked for again since.
        let is_unknown = attempts.last().is_none_or(|last| last.number() > waiter.number());
        let mut latest = attempts.iter().rev().take(self.attempts_that_count(member));
        is_unknown || latest.any(|it| it.phase() == Phase::Released && is_meant(it.outcome()))
    }
}

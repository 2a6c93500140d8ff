//! Promise 9: an outcome is what has really happened to the command, and all that report it agree.
//!
//! Nothing here asks `model::outcome`. It goes by the runs in the model of the host, and by what callers have asked for.

use std::collections::{BTreeMap, BTreeSet};

use super::Simulation;
use super::checks::promise;
use crate::ledger::tests::commands::{Run, SIGKILL};
use crate::model::*;

#[derive(Default)]
pub(super) struct Outcomes {
    /// How each job has been seen to end.
    job_ends: BTreeMap<AllocationId, JobEnd>,
    /// The allocations whose ending a failing store has lost.
    pub lost_endings: BTreeSet<AllocationId>,
}

impl Simulation {
    pub(super) fn forget_lost_job_ends(&mut self) {
        let saved = &self.world.store.saved;
        self.outcomes.job_ends.retain(|id, _| saved.jobs.get(id).is_some_and(|job| job.end.is_some()));
    }

    /// The kernel's count of such kills goes with the cgroup.
    pub(super) fn is_known_out_of_memory(&self, run: &Run) -> bool {
        let has_count =
            run.record.boot_id == self.world.settings.boot_id && !self.told.removed.contains(&run.record.id);
        run.was_out_of_memory && has_count
    }

    /// Why the agent has ended a submitted command is known to nobody else, so the store has to have it by then.
    pub(super) fn check_removals(&mut self) -> Result<(), String> {
        use ReleaseReason::*;
        for (record, stored) in std::mem::take(&mut self.world.removals) {
            let (id, reason) = (&record.id, record.release_reason());
            let is_by_agent = matches!(reason, Some(LeaseExpired | TimeLimit | OverShare | Drained | Idle | Preempted));
            let was_signalled = record.submitted().is_some() && self.run_of(&record).is_some_and(|it| it.was_signalled);
            if is_by_agent && was_signalled && self.told.was_asked_to_end(&record).is_none() {
                let stored = stored.and_then(|stored| stored.release_reason());
                promise!(self, EndingOutlivesLabel, stored == reason, "{id} has lost {reason:?} with its cgroup");
            }
        }
        Ok(())
    }

    /// For a record that has just been released.
    pub(super) fn check_outcome(&self, record: &Record) -> Result<(), String> {
        match self.run_of(record) {
            Some(run) => self.check_outcome_of_run(record, run),
            None if record.submitted().is_some() => self.check_unstarted(record),
            None => Ok(()),
        }
    }

    fn check_outcome_of_run(&self, record: &Record, run: &Run) -> Result<(), String> {
        use Outcome::*;
        let (id, outcome, status) = (&record.id, record.outcome().unwrap_or(Unknown), run.exit.map(|(it, _)| it));
        let by_exit = if status == Some(ExitStatus::Code(0)) { Succeeded } else { Failed };
        let is_after_signal = record.signalled_at.zip(run.exit).is_some_and(|(sent, (_, at))| at.uptime >= sent);
        let is_to_be_continued = is_after_signal && record.request.terms.continuations > 0;
        let is_own = match outcome {
            OutOfMemory => run.was_out_of_memory,
            _ if self.is_known_out_of_memory(run) => false,
            _ if run.is_noted && is_to_be_continued && !run.was_signalled => outcome == TimedOut,
            _ => outcome == if run.is_noted { by_exit } else { Unknown },
        };
        if run.is_noted {
            let told = record.exit_status();
            promise!(self, ExitCodeIsTrue, told == status, "{id} has ended with {status:?}, and not {told:?}");
        } else {
            let is_honest = matches!(record.exit_status(), None | Some(ExitStatus::Signal(SIGKILL)));
            promise!(self, ExitCodeIsTrue, is_honest, "{id} has an exit code that nobody has noted");
        }
        let was_ended = run.was_signalled || self.jobs.doomed.contains(id);
        if run.is_noted && !was_ended && !run.was_announced_as_ending {
            promise!(self, OwnExitDecides, is_own, "{id} has ended by itself with {status:?}, and is {outcome:?}");
            return Ok(());
        }
        if was_ended {
            promise!(self, EndedIsNoSuccess, outcome != Succeeded, "{id} was ended, and has succeeded");
        }
        let imposed = match record.release_reason() {
            Some(ReleaseReason::Requested) => Some(Cancelled),
            Some(ReleaseReason::LeaseExpired | ReleaseReason::TimeLimit) => Some(TimedOut),
            Some(ReleaseReason::OverShare) => Some(OutOfMemory),
            Some(ReleaseReason::Idle | ReleaseReason::Preempted) => Some(Preempted),
            Some(
                ReleaseReason::Drained | ReleaseReason::Reboot | ReleaseReason::CgroupGone | ReleaseReason::Requeued,
            ) => Some(Interrupted),
            _ => None,
        };
        // A supervisor knows that it has had SIGTERM, also where the agent does not know from whom.
        let is_unexplained = self.outcomes.lost_endings.contains(id) || self.told.rebooted.contains(id);
        let is_true = Some(outcome) == imposed
            || (is_own && (!was_ended || is_unexplained))
            || (outcome == Interrupted && is_unexplained);
        promise!(self, OutcomeNamesTheEnding, is_true, "{id} has ended as {:?}, and is {outcome:?}", record.cause());
        Ok(())
    }

    /// Promise 8: a fault of the host only delays a job.
    fn check_unstarted(&self, record: &Record) -> Result<(), String> {
        let (id, outcome, reason) = (&record.id, record.outcome(), record.release_reason());
        let is_missing = || self.world.store.saved.launch_of(record).is_some_and(|it| it.command == ["missing"]);
        let is_true = match (outcome, reason) {
            (Some(Outcome::Succeeded | Outcome::Failed) | None, _) => false,
            _ if self.jobs.maybe_started.contains(id) || self.jobs.orphans.contains(id) => true,
            (Some(Outcome::Cancelled), Some(ReleaseReason::Requested)) => true,
            (Some(Outcome::NotStarted), Some(ReleaseReason::DependencyFailed | ReleaseReason::LeaseExpired)) => true,
            (Some(Outcome::NotStarted), Some(ReleaseReason::LaunchFailed)) => is_missing(),
            _ => false,
        };
        promise!(self, UnstartedHasAReason, is_true, "{id} has never run, and is {outcome:?}: {:?}", record.ending());
        Ok(())
    }

    /// Those in the ledger, and those that have just left it.
    pub(super) fn check_job_ends(&mut self) -> Result<(), String> {
        let (node, saved) = (self.world.ledger.node(), &self.world.store.saved);
        let mut ends = Vec::new();
        for id in self.jobs.acknowledged.keys() {
            let live = node.jobs().get(id);
            let end = live.or(saved.jobs.get(id)).and_then(|job| job.end);
            match (self.outcomes.job_ends.get(id).filter(|_| self.control.requeues(id) == 0), live) {
                (Some(told), _) => {
                    promise!(self, JobEndStands, end == Some(*told), "{id} was {told:?}, and is {end:?}")
                }
                (None, Some(job)) => self.check_job(job)?,
                (None, None) => self.check_job(&saved.job(id).unwrap())?,
            }
            ends.extend(end.filter(|_| !self.outcomes.job_ends.contains_key(id)).map(|end| (id.clone(), end)));
        }
        self.outcomes.job_ends.extend(ends);
        Ok(())
    }

    fn check_job(&self, job: &Job) -> Result<(), String> {
        let mut counts: BTreeMap<Outcome, u32> = BTreeMap::new();
        for (_, member) in job.members.iter().filter(|(index, _)| !job.to_rerun.contains(*index)) {
            self.check_attempts(job, member)?;
            let last = member.attempts.last().unwrap();
            let record = self.record(last).filter(|record| record.phase() == Phase::Released);
            let [own, told] =
                [record.map(|it| (it.outcome(), it.exit_code())), member.end.map(|it| (it.outcome, it.exit_code))];
            promise!(self, MemberAgreesWithAttempt, own == told, "{last} has ended as {own:?}, its member as {told:?}");
            if let Some((outcome, _)) = own {
                *counts.entry(outcome.unwrap_or(Outcome::Unknown)).or_default() += 1;
            }
        }
        let size = job.indexes.as_ref().map_or(1, |indexes| indexes.as_slice().len() as u32);
        let agrees = match job.end.map(|end| end.outcome.unwrap_or(Outcome::Unknown)) {
            None => counts.values().sum::<u32>() < size,
            Some(_) if counts.values().sum::<u32>() != size => false,
            Some(Outcome::Succeeded) => counts.get(&Outcome::Succeeded) == Some(&size),
            Some(outcome) => match Vec::from_iter(counts.keys().filter(|it| **it != Outcome::Succeeded))[..] {
                [] => false,
                [only] => outcome == *only,
                _ => matches!(outcome, Outcome::Failed | Outcome::Cancelled),
            },
        };
        let (id, end, told) = (job.id(), job.end, &job.outcomes);
        promise!(self, JobAgreesWithMembers, agrees && counts == *told, "{id} is {end:?}, {told:?}, with {counts:?}");
        Ok(())
    }
}

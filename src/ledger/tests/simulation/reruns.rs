//! A member runs again as often as it has asked to, and no more. Its job's end is told of, once.

use std::collections::BTreeMap;

use super::checks::promise;
use super::{Simulation, member_of};
use crate::ledger::tests::commands::Run;
use crate::ledger::tests::world::Granting;
use crate::model::*;

impl Simulation {
    fn outcome_of(&self, id: &AllocationId) -> Option<Outcome> {
        self.record(id)?.outcome()
    }

    /// For a command that has just been started.
    pub(super) fn check_rerun(&self, record: &Record, earlier: &[Run]) -> Result<(), String> {
        let (id, request) = (&record.id, &record.request);
        let subject = |it: &Record| (it.news().is_some(), it.news().map_or(member_of(&it.id), |news| news.job.clone()));
        let own = Vec::from_iter(earlier.iter().filter(|run| subject(&run.record) == subject(record)));
        if own.is_empty() {
            return Ok(());
        }
        let mut counts: BTreeMap<Option<Outcome>, usize> = BTreeMap::new();
        own.iter().for_each(|run| *counts.entry(self.outcome_of(&run.record.id)).or_default() += 1);
        let requeues = self.control.requeues(&subject(record).1);
        let without_caller = |outcome: Option<Outcome>| match outcome {
            Some(Outcome::Failed) => request.terms.retries as usize * (1 + requeues),
            Some(Outcome::TimedOut) => request.terms.continuations as usize * (1 + requeues),
            Some(Outcome::Preempted | Outcome::Interrupted) if request.requeue || record.news().is_some() => usize::MAX,
            _ => 0,
        };
        let by_caller: usize = counts.iter().map(|(end, count)| count.saturating_sub(without_caller(*end))).sum();
        let have_gone = own.iter().all(|run| !self.world.kernel.processes.contains_key(&run.supervisor));
        let may_run = by_caller <= requeues && (have_gone || record.news().is_some());
        promise!(self, RunsOnlyAsOftenAsAllowed, may_run, "{id} runs after {counts:?} and {requeues} requeues");
        Ok(())
    }

    pub(super) fn check_attempts(&self, job: &Job, member: &JobMember) -> Result<(), String> {
        let (id, request) = (member.last_attempt(), &job.template.request);
        let count = |outcome| member.attempts.iter().filter(|it| self.outcome_of(it) == Some(outcome)).count() as u32;
        if member.attempts.len() > 1 {
            let is_final = count(Outcome::Cancelled) <= u32::from(self.outcome_of(id) == Some(Outcome::Cancelled));
            promise!(self, CancelIsFinal, is_final, "{id} follows a cancel");
        }
        let is_left_alone = self.record(id).is_some_and(|last| self.told.was_asked_to_end(last).is_none());
        let (retries, continuations) = (request.terms.retries, request.terms.continuations);
        match member.end.and_then(|end| end.outcome).filter(|_| is_left_alone && job.stopped.is_none()) {
            Some(Outcome::Failed) if retries > 0 => {
                promise!(self, RetriesAreUsed, count(Outcome::Failed) > retries, "{id} is not retried")
            }
            Some(Outcome::TimedOut) if continuations > 0 => {
                promise!(self, ContinuationsAreUsed, count(Outcome::TimedOut) > continuations, "{id} is not continued")
            }
            Some(outcome) if request.requeue => {
                let was_cut_short = matches!(outcome, Outcome::Preempted | Outcome::Interrupted);
                promise!(self, CutShortRunsAgain, !was_cut_short, "{id} is {outcome:?}, and not requeued")
            }
            _ => {}
        }
        Ok(())
    }

    pub(super) fn check_notice_start(&self, Granting { record, node, .. }: &Granting) -> Result<(), String> {
        if let Some(news) = record.news().filter(|news| self.control.requeues(&news.job) == 0) {
            let outcome = node.jobs().get(&news.job).and_then(|job| job.end?.outcome);
            let is_right = record.gpus().is_empty() && outcome == Some(news.outcome);
            let is_orphan = self.jobs.orphans.contains(&record.id);
            promise!(self, NoticeFollowsTheEnd, is_right || is_orphan, "{news:?} is sent, for {outcome:?}");
        }
        Ok(())
    }

    /// Once nothing is left to do.
    pub(super) fn check_notice_is_sent(&self, job: &Job) -> Result<(), String> {
        let Some((when, end)) = job.template.request.terms.notice.zip(job.end) else { return Ok(()) };
        let has_run = |id: &AllocationId| {
            let mut runs = self.world.runs.iter().filter(|run| run.record.id == *id);
            runs.any(|run| run.record.news().is_some_and(|news| Some(news.outcome) == end.outcome))
        };
        let is_wanted = when == NoticeWhen::Always || end.outcome != Some(Outcome::Succeeded);
        let is_right = match &job.notice {
            None => !is_wanted,
            Some(NoticeProgress::Sent(id)) => is_wanted && has_run(id),
            // Why an allocation has not run is checked for each.
            Some(NoticeProgress::Failed(id, _)) => is_wanted && self.outcome_of(id) != Some(Outcome::Succeeded),
            Some(NoticeProgress::Due | NoticeProgress::Started(_)) => false,
        };
        promise!(self, NoticeIsSent, is_right, "{} has ended as {end:?}, with {:?}", job.id(), job.notice);
        Ok(())
    }
}

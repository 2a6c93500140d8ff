//! Running after other jobs: a job waits until they have ended, and never starts if one has not ended as it asks.
//!
//! It waits for a job or a member, and not for one of their attempts. Nothing is done for it until that has ended.

use imbl::{OrdMap, OrdSet};

use super::backlog::Chore;
use super::{Jobs, Order};
use crate::ledger::allocation::Records;
use crate::model::{AllocationId, Archived, Cause, Condition, Ending, Indexes, Job, JobEnd, Now, Request, outcome};

/// How far a job that another is to run after has come.
#[derive(Clone, Debug)]
pub(in crate::ledger) enum Progress {
    /// With the id that its end will be told under.
    Unfinished(AllocationId),
    /// With those of an array's members that have not succeeded.
    Ended(JobEnd, Option<Indexes>),
    Unknown,
}

impl Progress {
    /// How a job that is to run after `id` ends, if this keeps it from ever starting.
    fn failure(&self, id: &AllocationId, condition: Condition, now: Now) -> Option<Ending> {
        let what = match self {
            Self::Unfinished(_) => return None,
            Self::Ended(end, _) => outcome::why_dependents_fail(condition, *end)?,
            Self::Unknown if condition == Condition::Ended => return None,
            Self::Unknown => "is no longer known".into(),
        };
        let after = if condition == Condition::Failed { "after a failure of" } else { "after" };
        Some(
            Ending::new(Cause::DependencyFailed, now).with_detail(format!("It was to run {after} {id}, which {what}.")),
        )
    }
}

impl Job {
    /// Works out afresh what it waits for, from how far each of its dependencies has come. Gives how it ends if one
    /// keeps it from ever starting.
    pub(in crate::ledger) fn link(&mut self, dependencies: &[Progress], now: Now) -> Option<Ending> {
        let (request, mut failure) = (self.template.request.clone(), None);
        self.waits_for.clear();
        self.conditions.clear();
        for ((other, condition), progress) in request.dependencies().zip(dependencies) {
            if !matches!(progress, Progress::Unknown) {
                self.failed_before.retain(|(array, _)| array != other);
            }
            let Progress::Unfinished(id) = progress else {
                failure = failure.or(self.note_end(other, condition, progress, now));
                continue;
            };
            if !self.waits_for.contains(id) {
                self.waits_for.push(id.clone());
            }
            if !self.conditions.contains(&(id.clone(), condition)) {
                self.conditions.push((id.clone(), condition));
            }
        }
        if self.conditions.iter().all(|(_, condition)| *condition == Condition::Succeeded) {
            self.conditions.clear();
        }
        failure
    }

    fn note_end(
        &mut self,
        other: &AllocationId,
        condition: Condition,
        progress: &Progress,
        now: Now,
    ) -> Option<Ending> {
        if let (Condition::EachSucceeded, Progress::Ended(_, Some(failed))) = (condition, progress) {
            self.failed_before.push((other.clone(), failed.clone()));
            return None;
        }
        progress.failure(other, condition, now)
    }
}

impl Jobs {
    /// For each that a request is to run after. `archived` is what the store has under their ids.
    pub(in crate::ledger) fn progress_of_all(
        &self,
        request: &Request,
        records: &Records,
        archived: &[Archived],
    ) -> Vec<Progress> {
        request.dependencies().zip(archived).map(|((id, _), archived)| self.progress(id, records, archived)).collect()
    }

    /// `id` is that of a job, a member, an attempt or a plain allocation. `archived` is what the store has under it.
    fn progress(&self, id: &AllocationId, records: &Records, archived: &Archived) -> Progress {
        let record = records.get(id).filter(|record| record.is_public()).or(archived.record.as_ref());
        let key = record.map_or_else(|| id.clone(), |record| record.first_id());
        let end = if let Some(job) = self.get(&key) {
            job.end
        } else if let Some((job, index)) = self.member(&key) {
            job.member_end(index)
        } else if let Some(end) = archived.job.as_ref().and_then(|job| job.end).or(archived.member_end) {
            Some(end)
        } else if let Some(record) = record {
            JobEnd::of(record)
        } else {
            return Progress::Unknown;
        };
        let failed = self.get(&key).or(archived.job.as_ref()).and_then(|job| job.failed_members.clone());
        end.map_or(Progress::Unfinished(key), |end| Progress::Ended(end, failed))
    }

    /// After a restart: tells those whose wait has ended, where the news was lost with the agent.
    pub(in crate::ledger) fn catch_up(&mut self, records: &Records, stored: &[(AllocationId, Archived)]) {
        for (id, archived) in stored {
            match self.progress(id, records, archived) {
                Progress::Unfinished(_) => {}
                progress => self.tell_dependents(id, progress),
            }
        }
    }

    /// A queued record whose job has been lost may have been waiting for anything.
    pub(in crate::ledger) fn end_orphans(&self, records: &Records, now: Now) -> Vec<Order> {
        let orphans = records.live(None).filter(|record| !record.holds() && self.of(record).is_none());
        let order = |id: &AllocationId, other: &AllocationId| {
            Some(Order::End {
                id: id.clone(),
                ending: Progress::Unknown.failure(other, Condition::Succeeded, now)?,
                grace: None,
            })
        };
        orphans.filter_map(|record| order(&record.id, record.request.dependencies().next()?.0)).collect()
    }

    pub(super) fn index_dependencies(&mut self, job: &Job, enter: bool) {
        for other in &job.waits_for {
            mark(&mut self.dependents, other, job.id(), enter);
        }
        for (other, _) in job.conditions.iter().filter(|(_, condition)| *condition == Condition::EachSucceeded) {
            mark(&mut self.member_dependents, other, job.id(), enter);
        }
    }

    pub(super) fn tell_dependents(&mut self, ended: &AllocationId, progress: Progress) {
        if let Some(jobs) = self.dependents.remove(ended) {
            self.backlog.push(Chore::TellDependents { ended: ended.clone(), progress, jobs });
        }
    }

    pub(super) fn on_dependency_ended(
        &mut self,
        id: &AllocationId,
        ended: &AllocationId,
        progress: &Progress,
        records: &Records,
        now: Now,
    ) -> Vec<Order> {
        let job =
            self.get(id).filter(|job| job.stopped.is_none() && job.end.is_none() && job.waits_for.contains(ended));
        let Some(conditions) = job.map(|job| job.conditions_on(ended)) else { return Vec::new() };
        // It has been requeued since.
        if matches!(self.progress(ended, records, &Archived::default()), Progress::Unfinished(_)) {
            mark(&mut self.dependents, ended, id, true);
            return Vec::new();
        }
        mark(&mut self.member_dependents, ended, id, false);
        let mut failure = None;
        self.update(id, |job| {
            job.waits_for.retain(|other| other != ended);
            job.conditions.retain(|(other, _)| other != ended);
            failure = conditions.into_iter().find_map(|condition| job.note_end(ended, condition, progress, now));
        });
        if let Some(ending) = failure {
            return self.stop(id, ending, records);
        }
        self.check_members_later(id);
        let Some(job) = self.get(id).filter(|job| !job.waits_as_a_whole()).cloned() else { return Vec::new() };
        self.first_unfinished(&job, records).iter().filter_map(|record| self.review(record, now)).collect()
    }
}

fn mark(index: &mut OrdMap<AllocationId, OrdSet<AllocationId>>, other: &AllocationId, job: &AllocationId, enter: bool) {
    let mut waiting = index.remove(other).unwrap_or_default();
    let _ = if enter { waiting.insert(job.clone()) } else { waiting.remove(job) };
    if !waiting.is_empty() {
        index.insert(other.clone(), waiting);
    }
}

//! A job's members: opening them one by one, their attempts and their ends, and stopping them all.

use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;

use super::attempts::{attempt_after_end, next_attempt};
use super::backlog::Chore;
use super::each::Fate;
use super::{Jobs, Order, Progress, Unsaved};
use crate::ledger::allocation::Records;
use crate::model::{
    AllocationId, Blocker, Cause, Code, Ending, Indexes, Job, JobEnd, JobMember, NoticeProgress, NoticeWhen, Now,
    Outcome, Phase, Record, Refusal, outcome,
};

/// How far an array has been opened.
#[derive(Clone, Debug, Default)]
pub(super) struct Cursor {
    /// All of its indexes before this place are open.
    place: usize,
    /// The queued member that stands in the queue for the unopened ones.
    next_in_line: Option<AllocationId>,
    /// With `after_each`: the unopened members whose wait is over. They go first.
    ready: OrdSet<u32>,
    /// With `after_each`: a member that was opened while it still waited, to stand in line while none is ready.
    stand_in: Option<u32>,
}

impl Cursor {
    /// For an array some of whose members are unopened again.
    pub(super) fn rewound(&self) -> Self {
        Self { place: 0, ..self.clone() }
    }
}

impl Jobs {
    /// The attempt that a call about a job, a member or any of their attempts is for.
    pub(in crate::ledger) fn current_attempt(&self, first_id: &AllocationId) -> Option<&AllocationId> {
        let (job, index) =
            self.get(first_id).filter(|job| !job.is_array()).map(|job| (job, 0)).or(self.member(first_id))?;
        job.members.get(&index).map(JobMember::last_attempt)
    }

    /// The queued member that stands in the queue for an array's unopened ones.
    pub(in crate::ledger) fn next_in_line(&self, array: &AllocationId) -> Option<&AllocationId> {
        self.cursors.get(array)?.next_in_line.as_ref()
    }

    /// Opens a member out of turn, since a call is about it.
    pub(in crate::ledger) fn open_for_call(&mut self, id: &AllocationId) -> Result<Vec<Order>, Refusal> {
        let Some((job, index)) = self.member(id).filter(|(job, index)| job.is_unopened(*index)) else {
            return Ok(Vec::new());
        };
        if self.unconfirmed.contains(job.id()) {
            return Err(Code::NotReady.because(format!("the array {} is still being stored; try again", job.id())));
        }
        Ok(vec![self.open(job.clone(), index)])
    }

    /// Once the member that stood for the rest of its array has started, or differs from them, the next one does.
    pub(super) fn keep_a_member_queued(&mut self, changed: &Record) -> Vec<Order> {
        let Some(job) = self.of(changed) else { return Vec::new() };
        let (template, id) = (job.template.clone(), &job.id().clone());
        if job.started_at.is_none() && changed.public_phase() == Phase::Active {
            self.update(id, |job| job.started_at = changed.granted_at().map(|at| at.wall));
        }
        let is_like_them = changed.phase() == Phase::Queued
            && !matches!(changed.blocker(), Some(Blocker::Host(_)))
            && changed.earmarked().is_empty()
            && (changed.priority, changed.time_limit, changed.delay)
                == (template.priority, template.time_limit, template.delay);
        if self.next_in_line(id) != Some(&changed.id) || is_like_them {
            return Vec::new();
        }
        let index = changed.attempt.as_ref().and_then(|attempt| attempt.index);
        self.cursors.entry(id.clone()).or_default().stand_in.take_if(|stand_in| Some(*stand_in) == index);
        if changed.cause() == Some(Cause::DependencyFailed) {
            // The next may end at once too, and so may thousands.
            self.cursors.entry(id.clone()).or_default().next_in_line = None;
            self.backlog.push(Chore::OpenNext(id.clone()));
            return Vec::new();
        }
        self.open_next(id)
    }

    pub(super) fn open_unless_one_waits(&mut self, id: &AllocationId) -> Vec<Order> {
        if self.next_in_line(id).is_none() { self.open_next(id) } else { Vec::new() }
    }

    /// For an unopened member that has waited for another array's.
    pub(super) fn on_member_ready(&mut self, job: Arc<Job>, index: u32) -> Vec<Order> {
        let (id, is_stuck) = (job.id().clone(), self.stand_in(&job).as_ref() == self.next_in_line(job.id()));
        self.cursors.entry(id.clone()).or_default().ready.insert(index);
        if is_stuck { self.open_next(&id) } else { self.open_unless_one_waits(&id) }
    }

    /// The attempt of an array's stand-in, while that still waits for another job.
    fn stand_in(&self, job: &Job) -> Option<AllocationId> {
        let index = self.cursors.get(job.id())?.stand_in.filter(|index| self.fate(job, *index) == Fate::Waits)?;
        job.open_attempt(index).filter(|_| job.stopped.is_none()).cloned()
    }

    /// Gives no order if all are open. A stopped job's members are ended by the backlog.
    pub(super) fn open_next(&mut self, id: &AllocationId) -> Vec<Order> {
        if self.get(id).is_some_and(|job| job.stopped.is_some()) {
            self.backlog.push(Chore::EndUnopened(id.clone()));
            return Vec::new();
        }
        self.open_lowest(id).into_iter().collect()
    }

    pub(super) fn open_lowest(&mut self, id: &AllocationId) -> Option<Order> {
        let job = self.get(id).filter(|job| job.is_array())?.clone();
        let (stand_in, is_stopped) = (self.stand_in(&job), job.stopped.is_some());
        let cursor = self.cursors.entry(id.clone()).or_default();
        cursor.place += job.all_indexes()[cursor.place..].iter().take_while(|index| !job.is_unopened(**index)).count();
        let ready = std::iter::from_fn(|| cursor.ready.remove_min()).find(|index| job.is_unopened(*index));
        cursor.next_in_line = stand_in;
        if ready.is_none() && cursor.next_in_line.is_some() {
            return None;
        }
        let index = ready.or(job.all_indexes().get(cursor.place).copied())?;
        if ready.is_none() && job.waits_by_member() {
            cursor.stand_in = Some(index);
        }
        let order = self.open(job, index);
        let opened = self.get(id).and_then(|job| job.open_attempt(index)).filter(|_| !is_stopped).cloned();
        self.cursors.entry(id.clone()).or_default().next_in_line = opened;
        Some(order)
    }

    pub(super) fn open(&mut self, job: Arc<Job>, index: u32) -> Order {
        let Some(member) = job.members.get(&index) else {
            let record = job.first_record(index);
            self.add_attempt(job.id(), index, record.id.clone());
            return Order::Open(Box::new(record));
        };
        let record = attempt_after_end(&job, index, member);
        self.add_attempt(job.id(), index, record.id.clone());
        Order::Retry(member.last_attempt().clone(), Box::new(record))
    }

    pub(super) fn add_attempt(&mut self, job: &AllocationId, index: u32, attempt: AllocationId) {
        self.update_unstored(job, |job| {
            let mut attempts = job.members.remove(&index).map(|member| member.attempts).unwrap_or_default();
            attempts.push(attempt);
            job.members.insert(index, JobMember { attempts, round: job.round, end: None });
            job.to_rerun.remove(&index);
        });
        self.unsaved.push(Unsaved::Member(job.clone(), index));
    }

    pub(super) fn on_released(&mut self, record: &Arc<Record>, now: Now) -> Vec<Order> {
        let Some(end) = JobEnd::of(record) else { return Vec::new() };
        let Some((job, attempt)) = self.of(record).cloned().zip(record.attempt.as_ref()) else {
            self.tell_dependents(&record.first_id(), Progress::Ended(end, None));
            return Vec::new();
        };
        let index = attempt.index.unwrap_or(0);
        if job.members.get(&index).is_none_or(|member| member.end.is_some() || *member.last_attempt() != record.id) {
            return Vec::new();
        }
        if job.started_at.is_none() && record.granted_at().is_some() {
            self.update(job.id(), |job| job.started_at = record.granted_at().map(|at| at.wall));
        }
        let mut orders = self.keep_a_member_queued(record);
        if let Some(why) = outcome::runs_again(record).filter(|_| job.stopped.is_none()) {
            let next = next_attempt(record, attempt, why, now);
            self.add_attempt(job.id(), index, next.id.clone());
            orders.push(Order::Retry(record.id.clone(), Box::new(next)));
        } else {
            self.end_member(&job, index, end);
        }
        orders
    }

    fn end_member(&mut self, job: &Job, index: u32, end: JobEnd) {
        self.update_unstored(job.id(), |job| {
            if let Some(member) = job.members.get_mut(&index) {
                member.end = Some(end);
            }
            *job.outcomes.entry(end.outcome.unwrap_or(Outcome::Unknown)).or_default() += 1;
        });
        self.unsaved.push(Unsaved::Member(job.id().clone(), index));
        if job.is_array() {
            self.tell_dependents(&job.member_id(index), Progress::Ended(end, None));
            self.tell_members(job.id(), index);
        }
        self.end_if_complete(job.id());
    }

    fn end_if_complete(&mut self, id: &AllocationId) {
        let Some(end) = self.get(id).filter(|job| job.end.is_none()).and_then(|job| job.end_of_members()) else {
            return;
        };
        self.update(id, |job| {
            let has_failed = |member: &JobMember| member.end.is_some_and(|end| end.outcome != Some(Outcome::Succeeded));
            let failed = job.members.iter().filter(|(_, member)| job.is_array() && has_failed(member));
            (job.end, job.failed_members) = (Some(end), Indexes::of(failed.map(|(index, _)| *index).collect()));
            let is_wanted = |when: &NoticeWhen| *when == NoticeWhen::Always || outcome::is_failure(end.outcome);
            job.notice = job.template.request.terms.notice.filter(is_wanted).map(|_| NoticeProgress::Due);
        });
        self.tell_dependents(id, Progress::Ended(end, self.get(id).and_then(|job| job.failed_members.clone())));
    }

    /// Ends all of a job's members for good. `running` is what those that have started are told.
    pub(in crate::ledger) fn cancel(
        &mut self,
        id: &AllocationId,
        queued: Ending,
        running: &Ending,
        grace: Duration,
        records: &Records,
    ) -> Vec<Order> {
        let mut orders = self.stop(id, queued, records);
        for order in &mut orders {
            if let Order::End { id, ending, grace: own } = order
                && records.get(id).is_some_and(|record| record.public_phase() != Phase::Queued)
            {
                (*ending, *own) = (running.clone(), Some(grace));
            }
        }
        orders
    }

    pub(super) fn stop(&mut self, id: &AllocationId, ending: Ending, records: &Records) -> Vec<Order> {
        let Some(job) = self.get(id).filter(|job| job.end.is_none()).cloned() else { return Vec::new() };
        if job.stopped.is_none() {
            self.update(id, |job| job.stopped = Some(ending.clone()));
            if !self.unconfirmed.contains(id) {
                self.backlog.push(Chore::EndUnopened(id.clone()));
            }
        }
        let order = |record: &Arc<Record>| Order::End { id: record.id.clone(), ending: ending.clone(), grace: None };
        self.first_unfinished(&job, records).iter().map(order).collect()
    }

    /// Takes up the jobs from the store, once the records are back too. Only damage leaves a member without its record.
    pub(in crate::ledger) fn resume(&mut self, records: &Records, now: Now) -> Vec<Order> {
        let mut orders = Vec::new();
        for job in self.by_id.clone().values() {
            self.resume_notice(job, records);
            if job.end.is_some() {
                continue;
            }
            self.check_members_later(job.id());
            for (index, id) in unfinished(job) {
                match records.get(id).filter(|record| self.of(record).is_some()) {
                    Some(record) => orders.extend(self.on_released(record, now)),
                    None => {
                        let end = JobEnd { at: now.wall, outcome: Some(Outcome::Unknown), exit_code: None };
                        self.end_member(job, index, end);
                    }
                }
            }
            if !self.cursors.contains_key(job.id()) && !self.unconfirmed.contains(job.id()) {
                orders.extend(self.open_next(job.id()));
            }
            self.end_if_complete(job.id());
        }
        orders
    }
}

/// The index and the last attempt of each open member that has not ended.
pub(super) fn unfinished(job: &Job) -> impl Iterator<Item = (u32, &AllocationId)> {
    job.members.iter().filter(|(_, member)| member.end.is_none()).map(|(index, member)| (*index, member.last_attempt()))
}

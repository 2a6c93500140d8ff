//! What keeps a queued attempt from its turn: a hold, another job, or a time that has not come.
//!
//! A record's blocker is not stored. It is worked out here, each time that the record or its job changes.

use std::sync::Arc;
use std::time::Duration;

use imbl::Vector;

use super::backlog::Chore;
use super::each::Fate;
use super::members::unfinished;
use super::{Jobs, Order};
use crate::ledger::allocation::{Change, Records};
use crate::model::{AllocationId, Blocker, Condition, Job, Now, Phase, Record, WaitReason, Waiting, outcome, words};

/// So many of a job's queued records follow a change at once. The backlog takes the others.
const AT_ONCE: usize = 32;

impl Jobs {
    /// What has to be done to a record so that it agrees with its job.
    pub(super) fn review(&self, record: &Record, now: Now) -> Option<Order> {
        if let Some(order) = self.missed_changes(record) {
            return Some(order);
        }
        let (job, id) = (self.of(record)?, record.id.clone());
        let fate = match (&job.stopped, record.phase()) {
            // Its ending has begun, with the grace that it was given then.
            (Some(_), Phase::Active) if record.is_last_attempt() => return None,
            // An active one's grant was under way when the job was stopped.
            (Some(ending), Phase::Queued | Phase::Active) => {
                return Some(Order::End { id, ending: ending.clone(), grace: None });
            }
            (None, Phase::Queued) => self.fate(job, record.attempt.as_ref()?.index.unwrap_or(0)),
            _ => return None,
        };
        let new = match fate {
            Fate::Fails(other) => return Some(Order::End { id, ending: other.ending(now), grace: None }),
            _ if record.delay.is_held => Some(Blocker::Held),
            Fate::Waits => Some(Blocker::Dependency),
            Fate::Ready => match record.delay.not_before.filter(|at| *at > now.wall && !is_misdated_pause(record, now))
            {
                Some(at) => Some(Blocker::Begin(at)),
                None => record.blocker().filter(|blocker| matches!(blocker, Blocker::Host(_))).cloned(),
            },
        };
        (new.as_ref() != record.blocker()).then(|| Order::ReplaceBlocker { id, old: record.blocker().cloned(), new })
    }

    /// The records of a job's unfinished members that are to be dealt with now: all that are past the queue, and the
    /// first that are in it. The backlog reviews the others.
    pub(super) fn first_unfinished(&mut self, job: &Job, records: &Records) -> Vec<Arc<Record>> {
        let is_own = |record: &&Arc<Record>| record.attempt.as_ref().is_some_and(|attempt| attempt.job == *job.id());
        let mut first = Vec::from_iter(records.holding(None).filter(is_own).cloned());
        let mut later = Vector::from_iter(unfinished(job).map(|(_, id)| id.clone()));
        let (enough, next_in_line) = (first.len() + AT_ONCE, self.next_in_line(job.id()).cloned());
        for id in next_in_line.into_iter().chain(std::iter::from_fn(|| later.pop_front())) {
            if first.iter().all(|record| record.id != id) {
                first.extend(records.get(&id).cloned());
            }
            if first.len() == enough {
                break;
            }
        }
        if !later.is_empty() {
            self.backlog.push(Chore::Review(later));
        }
        first
    }

    /// Why a queued record waits, if anything but the queue itself is the cause. `is_own` if the reader is its owner
    /// or an admin.
    pub(in crate::ledger) fn explain(&self, record: &Record, is_own: bool) -> Option<Waiting> {
        let is_retry = record.attempt.as_ref().is_some_and(|attempt| attempt.reruns.retries > 0);
        Some(match record.blocker()? {
            Blocker::Host(fault) => Waiting::for_host(fault, is_own),
            Blocker::Held => WaitReason::Held.because("it is held, until `gpufence unhold` lifts that"),
            Blocker::Begin(at) if is_retry => {
                WaitReason::Begin.because(format!("it has failed, and is tried again at {}", words::time(*at)))
            }
            Blocker::Begin(at) => WaitReason::Begin.because(format!("it is not to start before {}", words::time(*at))),
            Blocker::Dependency => {
                WaitReason::Dependency.because(self.of(record).and_then(|job| awaited(job)).unwrap_or_default())
            }
        })
    }

    pub(super) fn index_begin(&mut self, change: &Change) {
        let begin = |record: &Option<Arc<Record>>| match record.as_ref()?.blocker()? {
            Blocker::Begin(at) => Some((*at, change.id.clone())),
            _ => None,
        };
        if let Some(old) = begin(&change.old) {
            self.begins.remove(&old);
        }
        self.begins.extend(begin(&change.new));
    }

    /// As an uptime.
    pub(super) fn next_begin(&self, now: Now) -> Option<Duration> {
        let left = self.begins.get_min()?.0.duration_since(now.wall);
        Some(now.plus(left.try_into().unwrap_or_default()).uptime)
    }

    pub(in crate::ledger) fn on_clock_set_back(&mut self) {
        if !self.begins.is_empty() {
            self.backlog.push(Chore::Review(self.begins.iter().map(|(_, id)| id.clone()).collect()));
        }
    }

    /// A record whose time has come.
    pub(super) fn take_begun(&mut self, now: Now) -> Option<AllocationId> {
        self.begins.get_min().filter(|(at, _)| *at <= now.wall)?;
        self.begins.remove_min().map(|(_, id)| id)
    }
}

/// Whether it only pauses before a retry, until a time from a clock that was far ahead.
pub(super) fn is_misdated_pause(record: &Record, now: Now) -> bool {
    let is_retry = record.attempt.as_ref().is_some_and(|attempt| attempt.reruns.retries > 0);
    let is_pause = record.delay.not_before <= record.created_at.checked_add(outcome::LONGEST_RETRY_INTERVAL).ok();
    is_retry && is_pause && record.created_at > now.wall
}

fn awaited(job: &Job) -> Option<String> {
    let (first, others) = job.waits_for.split_first()?;
    let more = if others.is_empty() { String::new() } else { format!(" and {} more", others.len()) };
    Some(match job.conditions_on(first)[0] {
        Condition::Succeeded => format!("it runs after {first}{more}, which must succeed first"),
        Condition::Ended => format!("it runs after {first}{more}, which must end first"),
        Condition::Failed => format!("it runs after {first}{more}, and only if that does not succeed"),
        Condition::EachSucceeded => format!("it runs after the member of {first}{more} that has its index"),
    })
}

//! The three kinds of thing that callers see as a job, and how far each has come.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::ledger::NodeState;
use crate::model::{AllocationId, Job, JobEnd, Outcome, Phase, Record, outcome};

#[derive(Clone)]
pub(crate) enum Entry {
    Array(Arc<Job>),
    /// One member of an array, or the only member of any other job.
    Member(Arc<Job>, u32),
    /// An allocation that is no attempt of a job.
    Plain(Arc<Record>),
}

pub(crate) struct Found {
    pub entry: Entry,
    /// The oldest first.
    pub attempts: Vec<Arc<Record>>,
}

impl Entry {
    pub(super) fn of(job: Arc<Job>) -> Self {
        if job.is_array() { Self::Array(job) } else { Self::Member(job, 0) }
    }

    /// If the ledger has all that it takes to tell.
    pub(super) fn live(node: &NodeState, id: &AllocationId) -> Option<Self> {
        let jobs = node.jobs();
        if let Some(job) = jobs.get(id) {
            return Some(Self::of(job.clone()));
        }
        if let Some((job, index)) = jobs.member(id) {
            return Some(Self::Member(job.clone(), index));
        }
        let record = node.record(id).filter(|record| record.is_public())?;
        match (jobs.of(record), &record.attempt) {
            (Some(job), Some(attempt)) => Some(Self::Member(job.clone(), attempt.index.unwrap_or(0))),
            // Its job has ended, and is in the store.
            (_, Some(_)) if record.phase() == Phase::Released => None,
            _ => Some(Self::Plain(record.clone())),
        }
    }

    pub(crate) fn id(&self) -> AllocationId {
        match self {
            Self::Member(job, index) => job.member_id(*index),
            _ => self.request_record().id.clone(),
        }
    }

    pub(crate) fn number(&self) -> u64 {
        match self {
            Self::Member(job, index) => job.member_number(*index),
            _ => self.request_record().number(),
        }
    }

    /// A record that has its owner and its request.
    pub(crate) fn request_record(&self) -> &Record {
        match self {
            Self::Array(job) | Self::Member(job, _) => &job.template,
            Self::Plain(record) => record,
        }
    }

    /// `None` until it has ended for good.
    pub(crate) fn end(&self) -> Option<JobEnd> {
        match self {
            Self::Member(job, index) if job.is_array() => match job.is_unopened(*index) {
                false => job.member_end(*index),
                true => job.stopped.as_ref().and_then(|_| JobEnd::of(&job.first_record(*index))),
            },
            Self::Array(job) | Self::Member(job, _) => job.end,
            Self::Plain(record) => JobEnd::of(record),
        }
    }

    pub(crate) fn phase(&self, node: &NodeState) -> Phase {
        match self {
            _ if self.end().is_some() => Phase::Released,
            Self::Array(job) if job.stopped.is_some() => Phase::Releasing,
            Self::Array(_) => {
                let phases = self.phases(node);
                if phases.contains_key(&Phase::Active) || phases.contains_key(&Phase::Releasing) {
                    Phase::Active
                } else {
                    Phase::Queued
                }
            }
            Self::Member(job, index) => {
                let last = job.open_attempt(*index).and_then(|attempt| node.record(attempt));
                last.map_or(Phase::Queued, |record| record.public_phase())
            }
            Self::Plain(record) => record.public_phase(),
        }
    }

    /// How many of its members are in each phase.
    pub(crate) fn phases(&self, node: &NodeState) -> BTreeMap<Phase, u32> {
        let Self::Array(job) = self else { return [(self.phase(node), 1)].into() };
        let mut phases = BTreeMap::from([(Phase::Released, self.outcomes().values().sum())]);
        if job.end.is_none() {
            let own = node.holding().filter(|record| record.attempt.as_ref().is_some_and(|it| it.job == *job.id()));
            for phase in own.map(Record::public_phase).filter(|phase| *phase != Phase::Queued) {
                *phases.entry(phase).or_default() += 1;
            }
            phases.insert(Phase::Queued, (job.all_indexes().len() as u32).saturating_sub(phases.values().sum()));
        }
        phases.retain(|_, count| *count > 0);
        phases
    }

    /// How many of its members have ended with each outcome.
    pub(crate) fn outcomes(&self) -> BTreeMap<Outcome, u32> {
        let Self::Array(job) = self else {
            return self.end().and_then(|end| end.outcome).map(|outcome| (outcome, 1)).into_iter().collect();
        };
        let mut outcomes = job.outcomes.clone();
        // Those of a stopped array have ended, though they get their records only by and by.
        if job.stopped.is_some()
            && job.unopened() > 0
            && let Some(outcome) = job.first_record(job.all_indexes()[0]).outcome()
        {
            *outcomes.entry(outcome).or_default() += job.unopened() as u32;
        }
        outcomes
    }

    pub(super) fn has_failure(&self) -> bool {
        self.outcomes().into_keys().any(|one| outcome::is_failure(Some(one)))
    }
}

//! A job, and each of its members.

use std::collections::BTreeMap;
use std::ops::Not;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::ending::{Ending, Outcome};
use super::{checked, record, stored_enum};
use crate::model::{self, AllocationId, Indexes};

stored_enum!(Condition: Succeeded, Ended, Failed, EachSucceeded);

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Job {
    template: record::Record,
    indexes: Option<String>,
    waits_for: Vec<AllocationId>,
    /// True once it has ended. Until then they are counted from its members.
    outcomes: Vec<(Outcome, u32)>,
    stopped: Option<Ending>,
    started_at: Option<Timestamp>,
    end: Option<JobEnd>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    conditions: Vec<(AllocationId, Condition)>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    failed_before: Vec<(AllocationId, Indexes)>,
    /// Less those whose own rows have this `round`.
    to_rerun: Option<Indexes>,
    round: Option<u32>,
    requeued_at: Option<Timestamp>,
    failed_members: Option<Indexes>,
    notice: Option<Notice>,
    #[serde(default, skip_serializing_if = "Not::not")]
    has_new_max_running: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    changes: Vec<Change>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Change {
    number: u32,
    time_limit: Option<Duration>,
    priority: Option<i32>,
    may_raise_priority: bool,
    /// Null lifts the limit.
    #[serde(default, with = "serde_with::rust::double_option")]
    max_running: Option<Option<u32>>,
    is_held: Option<bool>,
    not_before: Option<Timestamp>,
}

impl From<(u32, model::JobChange)> for Change {
    fn from((number, change): (u32, model::JobChange)) -> Self {
        let model::JobChange { time_limit, priority, may_raise_priority, max_running, is_held, not_before } = change;
        Self { number, time_limit, priority, may_raise_priority, max_running, is_held, not_before }
    }
}

impl From<Change> for (u32, model::JobChange) {
    fn from(change: Change) -> Self {
        let Change { number, time_limit, priority, may_raise_priority, max_running, is_held, not_before } = change;
        (number, model::JobChange { time_limit, priority, may_raise_priority, max_running, is_held, not_before })
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Notice {
    Due,
    Started(AllocationId),
    Sent(AllocationId),
    Failed(AllocationId, String),
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Member {
    attempts: Vec<AllocationId>,
    round: Option<u32>,
    end: Option<JobEnd>,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct JobEnd {
    at: Timestamp,
    outcome: Option<Outcome>,
    exit_code: Option<i32>,
}

impl From<model::JobEnd> for JobEnd {
    fn from(model::JobEnd { at, outcome, exit_code }: model::JobEnd) -> Self {
        Self { at, outcome: outcome.map(Into::into), exit_code }
    }
}

impl From<JobEnd> for model::JobEnd {
    fn from(JobEnd { at, outcome, exit_code }: JobEnd) -> Self {
        Self { at, outcome: outcome.map(Into::into), exit_code }
    }
}

/// Without its members.
pub(crate) fn job_to_json(job: &model::Job) -> Result<String> {
    Ok(serde_json::to_string(&Job {
        template: (&*job.template).into(),
        indexes: job.indexes.as_ref().map(ToString::to_string),
        waits_for: job.waits_for.clone(),
        outcomes: job.outcomes.iter().map(|(outcome, count)| ((*outcome).into(), *count)).collect(),
        stopped: job.stopped.clone().map(Into::into),
        started_at: job.started_at,
        end: job.end.map(Into::into),
        conditions: job.conditions.iter().map(|(id, condition)| (id.clone(), (*condition).into())).collect(),
        failed_before: job.failed_before.clone(),
        to_rerun: Indexes::of(job.to_rerun.iter().copied().collect()),
        round: (job.round > 0).then_some(job.round),
        requeued_at: job.requeued_at,
        failed_members: job.failed_members.clone(),
        notice: job.notice.clone().map(|notice| match notice {
            model::NoticeProgress::Due => Notice::Due,
            model::NoticeProgress::Started(id) => Notice::Started(id),
            model::NoticeProgress::Sent(id) => Notice::Sent(id),
            model::NoticeProgress::Failed(id, detail) => Notice::Failed(id, detail),
        }),
        has_new_max_running: job.has_new_max_running,
        changes: job.changes.iter().copied().map(Into::into).collect(),
    })?)
}

pub(crate) fn job_from_json(json: &[u8]) -> Result<model::Job> {
    let stored: Job = serde_json::from_slice(json)?;
    let Job { template, indexes, waits_for, outcomes, stopped, started_at, end, .. } = stored;
    let job = model::Job {
        template: Arc::new(checked(template)?),
        indexes: indexes.map(|text| text.parse()).transpose()?,
        waits_for,
        members: Default::default(),
        outcomes: BTreeMap::from_iter(outcomes.into_iter().map(|(outcome, count)| (outcome.into(), count))),
        stopped: stopped.map(Into::into),
        started_at,
        end: end.map(Into::into),
        conditions: stored.conditions.into_iter().map(|(id, condition)| (id, condition.into())).collect(),
        failed_before: stored.failed_before,
        to_rerun: stored.to_rerun.iter().flat_map(Indexes::as_slice).copied().collect(),
        round: stored.round.unwrap_or(0),
        requeued_at: stored.requeued_at,
        failed_members: stored.failed_members,
        notice: stored.notice.map(|notice| match notice {
            Notice::Due => model::NoticeProgress::Due,
            Notice::Started(id) => model::NoticeProgress::Started(id),
            Notice::Sent(id) => model::NoticeProgress::Sent(id),
            Notice::Failed(id, detail) => model::NoticeProgress::Failed(id, detail),
        }),
        has_new_max_running: stored.has_new_max_running,
        changes: stored.changes.into_iter().map(Into::into).collect(),
    };
    ensure!(job.template.attempt.is_some() && !job.template.holds(), "the job {} has no usable template", job.id());
    Ok(job)
}

pub(crate) fn member_to_json(member: &model::JobMember) -> Result<String> {
    let round = (member.round > 0).then_some(member.round);
    Ok(serde_json::to_string(&Member { attempts: member.attempts.clone(), round, end: member.end.map(Into::into) })?)
}

pub(crate) fn member_from_json(json: &[u8]) -> Result<model::JobMember> {
    let Member { attempts, round, end } = serde_json::from_slice(json)?;
    ensure!(!attempts.is_empty(), "a member has no attempt");
    Ok(model::JobMember { attempts, round: round.unwrap_or(0), end: end.map(Into::into) })
}

//! Jobs.

use std::sync::Arc;

use super::allocation::{allocation_for, counted_cpus, in_queue, may_see_command, state, state_of};
use super::brief::BriefJob;
use crate::agent::{Caller, Entry, Found, Snapshot};
use crate::model::{Job, NoticeProgress, Phase, Record};
use crate::wire;

/// With what only its owner and admins may see.
pub(in crate::api) fn job_for(caller: &Caller, snapshot: &Snapshot, found: &Found) -> wire::Job {
    let record = found.entry.request_record();
    let command = record.command.clone().filter(|_| may_see_command(caller, record));
    wire::Job { command, ..describe(caller, snapshot, found, &found.attempts) }
}

/// Without its command, and without an attempt that says no more than the job does.
pub(in crate::api) fn brief_job_for(caller: &Caller, snapshot: &Snapshot, found: &Found) -> BriefJob {
    let has_only_waited = matches!(&found.attempts[..], [only] if state(only) == wire::State::Queued);
    BriefJob(describe(caller, snapshot, found, if has_only_waited { &[] } else { &found.attempts }))
}

fn describe(caller: &Caller, snapshot: &Snapshot, found: &Found, listed: &[Arc<Record>]) -> wire::Job {
    let (entry, last) = (&found.entry, found.attempts.last());
    let (node, record, end) = (&snapshot.node, entry.request_record(), entry.end());
    let is_requeued = matches!(entry, Entry::Member(job, index) if job.to_rerun.contains(index)) && end.is_none();
    let found_last = last.filter(|_| !is_requeued);
    let mut attempts: Vec<wire::Allocation> =
        listed.iter().map(|record| allocation_for(caller, snapshot, record)).collect();
    // One that had been left to the store before a requeue does not know of the next.
    for later in 1..attempts.len() {
        if attempts[later].retry_of.as_ref() == Some(&attempts[later - 1].id) {
            attempts[later - 1].retried_as = Some(attempts[later].id.clone());
        }
    }
    let (terms, current) = (record.request.terms.clone(), found_last.map_or(record, |last| &**last));
    let is_own = may_see_command(caller, record);
    let queue_fields = |attempt: &Record| in_queue(snapshot, attempt, state(attempt), is_own);
    let queued = last.map(|attempt| queue_fields(attempt)).unwrap_or_default();
    let mut job = wire::Job {
        id: entry.id(),
        number: entry.number(),
        owner: record.owner.as_ref().map(ToString::to_string),
        state: state_of(entry.phase(node)),
        outcome: end.and_then(|end| end.outcome),
        exit_code: end.and_then(|end| end.exit_code),
        request: record.request_as_made().into(),
        terms: wire::JobTerms {
            after_any: terms.after_any,
            after_failed: terms.after_failed,
            after_each: terms.after_each,
            begin: current.delay.not_before,
            signal: terms.signal,
            grace_seconds: terms.grace_seconds,
            continuations: terms.continuations,
            retries: terms.retries,
            ends_with_command: terms.ends_with_command,
        },
        time_limit_seconds: current.time_limit.map(|limit| limit.as_secs()),
        priority: current.priority,
        submitted: record.submitted().is_some(),
        notice: notice(entry),
        command: None,
        created_at: record.created_at,
        started_at: attempts.iter().find_map(|attempt| attempt.granted_at),
        ended_at: end.map(|end| end.at),
        waiting: queued.waiting,
        queue_position: queued.queue_position,
        estimated_start: queued.estimated_start,
        likely_start: queued.likely_start,
        cpus: last.and_then(|attempt| counted_cpus(attempt)),
        memory_mib: last.and_then(|attempt| attempt.request.memory_mib),
        attempts,
        array: None,
        member_of: None,
    };
    match entry {
        Entry::Array(array) => {
            job.started_at = array.started_at;
            job.waiting = next_in_line(snapshot, array).and_then(|next| queue_fields(&next).waiting);
            job.array = array_summary(snapshot, array);
        }
        Entry::Member(array, index) if array.is_array() => {
            if is_requeued {
                job.waiting = queue_fields(&array.first_record(*index)).waiting;
            }
            job.member_of = Some(wire::Membership { id: array.id().clone(), number: array.number(), index: *index });
        }
        Entry::Member(..) | Entry::Plain(_) => {}
    }
    job
}

/// `None` unless it is an array.
pub(in crate::api) fn array_summary(snapshot: &Snapshot, job: &Arc<Job>) -> Option<wire::ArraySummary> {
    let (indexes, entry) = (job.indexes.clone()?, Entry::Array(job.clone()));
    Some(wire::ArraySummary {
        size: indexes.as_slice().len() as u32,
        indexes,
        max_running: job.template.request.array.as_ref().and_then(|array| array.max_running),
        states: entry.phases(&snapshot.node).into_iter().map(|(phase, count)| (state_of(phase), count)).collect(),
        outcomes: entry.outcomes(),
    })
}

/// An array's is not its members'.
fn notice(entry: &Entry) -> Option<wire::NoticeReport> {
    let job = match entry {
        Entry::Array(job) => job,
        Entry::Member(job, _) if !job.is_array() => job,
        _ => return None,
    };
    let (state, allocation, detail) = match job.notice.clone()? {
        NoticeProgress::Due => (wire::NoticeState::Due, None, None),
        NoticeProgress::Started(id) => (wire::NoticeState::Due, Some(id), None),
        NoticeProgress::Sent(id) => (wire::NoticeState::Sent, Some(id), None),
        NoticeProgress::Failed(id, detail) => (wire::NoticeState::Failed, Some(id), Some(detail)),
    };
    Some(wire::NoticeReport { state, allocation, detail })
}

/// The queued member with the lowest index.
fn next_in_line(snapshot: &Snapshot, array: &Job) -> Option<Arc<Record>> {
    let unfinished = array.members.values().filter(|member| member.end.is_none());
    unfinished
        .filter_map(|member| snapshot.node.record(member.last_attempt()))
        .find(|record| record.phase() == Phase::Queued)
        .cloned()
}

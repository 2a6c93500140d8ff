//! The records of a member's further attempts.

use sha2::{Digest, Sha256};

use super::blockers::is_misdated_pause;
use crate::model::outcome::Rerun;
use crate::model::{AllocationId, Attempt, Delay, Job, JobMember, Now, Record, Reruns};

/// A dash, a letter and eight hex digits.
const SUFFIX_BYTES: usize = 10;
const MAX_ID_BYTES: usize = 128;

/// An id that starts like `first`, and that the store has never had if `unique` is new.
pub(super) fn fresh_id(first: &AllocationId, letter: char, unique: &str) -> AllocationId {
    let stem = &first.as_str()[..first.as_str().len().min(MAX_ID_BYTES - SUFFIX_BYTES)];
    let digest = Sha256::digest(format!("{first} {unique}"));
    format!("{stem}-{letter}{}", hex::encode(&digest[..4])).parse().expect("made of an id's characters")
}

/// It keeps the time limit, the priority and the hold that the last one had come to have.
pub(super) fn next_attempt(last: &Record, attempt: &Attempt, why: Rerun, now: Now) -> Record {
    let (mut reruns, mut not_before) = (Reruns { is_requeued: false, ..attempt.reruns }, None);
    match why {
        Rerun::Requeued => {}
        Rerun::Continued => reruns.continuations += 1,
        Rerun::Retried { pause } => (reruns.retries, not_before) = (reruns.retries + 1, Some(now.plus(pause).wall)),
    }
    let inherited = last.delay.not_before.filter(|_| !is_misdated_pause(last, now));
    let id = fresh_id(&attempt.first_id(), 'r', &format!("{} {}", last.id, now.wall));
    let attempt = Attempt {
        earlier: attempt.earlier + 1,
        previous: Some(last.id.clone()),
        next: None,
        reruns,
        ..attempt.clone()
    };
    Record {
        owner: last.owner.clone(),
        limited: last.limited,
        request: last.request.clone(),
        has_default_cpus: last.has_default_cpus,
        has_default_memory: last.has_default_memory,
        wanted: last.wanted.clone(),
        time_limit: last.time_limit,
        priority: last.priority,
        delay: Delay { not_before: not_before.max(inherited), ..last.delay },
        command: last.command.clone(),
        attempt: Some(attempt),
        ..Record::new(id, Default::default(), &last.boot_id, now)
    }
}

/// For a member that had ended for good. It starts afresh from its job, with all of its retries and continuations.
pub(super) fn attempt_after_end(job: &Job, index: u32, member: &JobMember) -> Record {
    let (mut record, last) = (job.first_record(index), member.last_attempt());
    record.created_at = job.requeued_at.unwrap_or(record.created_at);
    record.id = fresh_id(&record.id, 'r', &format!("{last} {}", record.created_at));
    if let Some(attempt) = &mut record.attempt {
        (attempt.earlier, attempt.previous) = (member.attempts.len() as u32, Some(last.clone()));
    }
    record
}

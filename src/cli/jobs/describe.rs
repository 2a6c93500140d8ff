//! Jobs and their attempts in words.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::Result;

use crate::cli::{output, times};
use crate::client::Client;
use crate::model::outcome::is_failure;
use crate::model::words;
use crate::slurm_commands::BatchScript;
use crate::wire::{Allocation, ArraySummary, Indexes, Job, JobFilter, Outcome, State};

/// Beyond this many members with one outcome, only their indexes are given.
const MEMBERS_TO_DESCRIBE: usize = 5;
/// Beyond this many that have not succeeded, as after a cancel, they are only counted.
const MEMBERS_TO_NAME: usize = 1000;

/// As in `timed out`.
pub(super) fn outcome_words(outcome: Outcome) -> String {
    outcome.in_words().into()
}

pub(super) fn user(owner: Option<&str>) -> &str {
    owner.map_or("(adopted)", output::owner)
}

/// The rest of a sentence that starts with the job's id.
pub(super) fn job_summary(job: &Job) -> String {
    match (&job.array, job.attempts.last(), job.outcome) {
        (Some(array), ..) if job.ended_at.is_some() => format!("is an array, and has ended: {}.", progress(array)),
        (Some(array), ..) => format!("is an array: {}.", progress(array)),
        (None, Some(attempt), None) if attempt.state == State::Released && job.state == State::Queued => {
            "is queued again.".into()
        }
        (None, Some(attempt), _) => summary(attempt),
        (None, None, Some(outcome)) => format!("has ended: {}.", outcome_words(outcome)),
        (None, None, None) => "has ended.".into(),
    }
}

/// The rest of a sentence that starts with the attempt's id.
pub(super) fn summary(attempt: &Allocation) -> String {
    let mut sentence = match (attempt.state, attempt.exit_code) {
        (State::Queued, _) => {
            format!("is queued at position {}: {}.", attempt.queue_position.unwrap_or(1), why_it_waits(attempt))
        }
        (State::Active, None) => attempt.idle_seconds.map_or("is running.".into(), |seconds| {
            format!("is running, and has left its GPUs idle for {}.", words::duration(Duration::from_secs(seconds)))
        }),
        (State::Active, Some(code)) => format!(
            "keeps its GPUs: its command has exited with {code}, but left processes behind. To end them: gpufence cancel {}",
            attempt.id
        ),
        (State::Releasing, _) => "is ending, and keeps its GPUs until its last process has.".into(),
        (State::Released, _) => ending(attempt),
    };
    if let Some(detail) = &attempt.release_detail {
        sentence += &format!(" {detail}");
    }
    if let Some(retry) = &attempt.retried_as {
        let stop = if sentence.ends_with('.') { "" } else { "." };
        sentence += &format!("{stop} It runs again as {retry}.");
    }
    sentence
}

fn ending(attempt: &Allocation) -> String {
    match (attempt.outcome, &attempt.signal, attempt.exit_code) {
        (Some(Outcome::Succeeded), ..) => "has finished, with exit code 0.".into(),
        (Some(Outcome::Failed), Some(signal), _) => format!("has failed: its command was killed by {signal}."),
        (Some(Outcome::Failed), None, Some(code)) => format!("has failed, with exit code {code}."),
        (Some(Outcome::Failed), None, None) => "has failed.".into(),
        (Some(Outcome::OutOfMemory), ..) => "ran out of memory.".into(),
        (Some(Outcome::NotStarted), ..) => "never started.".into(),
        _ if attempt.granted_at.is_none() => "never started.".into(),
        (Some(Outcome::Unknown), ..) => "has ended, and what its command did is not known.".into(),
        _ => "has ended.".into(),
    }
}

/// With its estimated start, if it has one.
pub(in crate::cli) fn why_it_waits(attempt: &Allocation) -> String {
    let start = (attempt.estimated_start)
        .map(|at| format!("; going by the time limits, it starts by {}", times::to_the_minute(at)));
    let likely = attempt.likely_start.map(times::to_the_minute);
    let likely = likely.filter(|likely| Some(likely) != attempt.estimated_start.map(times::to_the_minute).as_ref());
    let likely = likely.map(|at| format!("; going by earlier jobs, it is likely to start at {at}"));
    let detail = attempt.waiting.as_ref().map(|why| times::localised(&why.detail)).unwrap_or_default();
    format!("{detail}{}{}", likely.unwrap_or_default(), start.unwrap_or_default())
}

/// As in `12 done, 2 failed, 4 running, 62 queued`.
pub(in crate::cli) fn progress(array: &ArraySummary) -> String {
    let ended = array.outcomes.iter().map(|(outcome, count)| match outcome {
        Outcome::Succeeded => format!("{count} done"),
        other => format!("{count} {}", outcome_words(*other)),
    });
    let live = [(State::Releasing, "ending"), (State::Active, "running"), (State::Queued, "queued")]
        .into_iter()
        .filter_map(|(state, name)| Some(format!("{} {name}", array.states.get(&state)?)));
    Vec::from_iter(ended.chain(live)).join(", ")
}

/// Lines that name the members of an array that have not succeeded.
pub(super) fn failed_members(client: &Client, array: &Job) -> Result<Vec<String>> {
    let mut by_outcome: BTreeMap<Outcome, (Vec<String>, BTreeSet<u32>)> = BTreeMap::new();
    let failed = client.all_members(&array.id, JobFilter { failed: true, ..JobFilter::default() });
    for member in failed.take(MEMBERS_TO_NAME) {
        let member = member?;
        let Some((outcome, place)) = member.outcome.zip(member.member_of.as_ref()) else { continue };
        let (sentences, other_indexes) = by_outcome.entry(outcome).or_default();
        if sentences.len() < MEMBERS_TO_DESCRIBE {
            sentences.push(format!("{} {}", member.id, job_summary(&member)));
        } else {
            other_indexes.insert(place.index);
        }
    }
    let mut lines = Vec::new();
    for (outcome, (sentences, other_indexes)) in by_outcome {
        lines.extend(sentences);
        if let Some(indexes) = Indexes::of(other_indexes) {
            lines.push(format!("Also {}: {}-[{indexes}]", outcome_words(outcome), array.id));
        }
    }
    let counts = array.array.iter().flat_map(|array| &array.outcomes);
    let in_all: u32 = counts.filter(|(outcome, _)| is_failure(Some(**outcome))).map(|(_, count)| count).sum();
    if let Some(more @ 1..) = (in_all as usize).checked_sub(MEMBERS_TO_NAME) {
        lines.push(format!("And {more} more. To list them: gpufence jobs {} --state failed", array.id));
    }
    Ok(lines)
}

/// Quoted as a shell would need it.
pub(super) fn command_line(command: &[String]) -> String {
    let is_plain =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%…".contains(c));
    let quote =
        |word: &String| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', "'\\''")) };
    let typed = BatchScript::of_command(command).map(|script| script.as_typed());
    typed.as_deref().unwrap_or(command).iter().map(quote).collect::<Vec<_>>().join(" ")
}

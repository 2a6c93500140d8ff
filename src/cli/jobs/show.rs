//! `show`: all about one job or array, in words.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;

use super::describe::{command_line, failed_members, job_summary, outcome_words, summary};
use super::find::{attempt_of, find_one, one_member};
use super::stats;
use crate::cli::connect::{Connection, when_ready};
use crate::cli::{output, times};
use crate::client::Client;
use crate::model::words;
use crate::wire::{Allocation, AllocationId, ArraySummary, Extension, Job, NoticeReport, NoticeState, State};

/// A title, and its text. A row without text is left out.
pub(super) type Row = (&'static str, Option<String>);

#[derive(Args)]
pub(in crate::cli) struct Show {
    /// A job or an array: the name that you gave with --name, its id or number, or the first letters of its id
    job: String,
}

impl Show {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let mut job = find_one(&client, &self.job)?;
        if connection.json {
            return self.write_json(&client, job);
        }
        // Only the answer about one allocation has the exit code of a command whose children remain.
        if let Some(attempt) = job.attempts.last_mut().filter(|attempt| attempt.state == State::Active) {
            *attempt = when_ready(|| client.allocation(&attempt.id))?;
        }
        let name = job.request.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        output::line(format_args!("{}{name} {}", job.id, job_summary(&job)))?;
        let (now, launch) = (Timestamp::now(), client.job_launch(&job.id).ok());
        let mut rows = request_rows(&job, launch.as_ref().and_then(|launch| launch.workdir.clone()));
        rows.extend(terms_rows(&job));
        rows.extend(history_rows(&job, now));
        rows.extend(listed(
            "Extended",
            job.attempts.last().into_iter().flat_map(|it| &it.extensions).map(extension_line),
        ));
        let errors = launch.as_ref().and_then(|launch| launch.error.clone());
        if let Some(array) = &job.array {
            rows.push(("Output", launch.and_then(|launch| launch.output)));
            rows.push(("Errors", errors));
            rows.extend(array_rows(&client, &job, array)?);
        } else if let Some(attempt) = job.attempts.last() {
            rows.push(("Output", output_of(&client, attempt)));
            rows.push(("Errors", errors));
            rows.extend(stats::rows(attempt, &client.gpus()?.gpus));
        }
        if job.attempts.len() > 1 {
            rows.extend(listed("Attempts", job.attempts.iter().map(|attempt| attempt_line(attempt, now))));
        }
        rows.into_iter()
            .filter_map(|(title, text)| Some((title, text?)))
            .try_for_each(|(title, text)| output::line(format_args!("  {title:<11} {text}")))
    }

    /// One allocation. For an array it is a member's, with the array itself as `job`.
    fn write_json(&self, client: &Client, job: Job) -> Result<()> {
        let member = one_member(client, job.clone())?;
        let id = &attempt_of(&member, &self.job)?.id;
        let attempt = when_ready(|| client.allocation(id))?;
        if job.array.is_none() {
            return output::json(&attempt);
        }
        let mut value = serde_json::to_value(attempt)?;
        value["job"] = serde_json::to_value(job)?;
        output::json(&value)
    }
}

/// One row for each line, with the title on the first.
fn listed(title: &'static str, lines: impl IntoIterator<Item = String>) -> impl Iterator<Item = Row> {
    lines.into_iter().enumerate().map(move |(place, line)| (if place == 0 { title } else { "" }, Some(line)))
}

fn joined(items: impl Iterator<Item = String>) -> Option<String> {
    items.reduce(|list, item| format!("{list}, {item}"))
}

fn duration(seconds: u64) -> String {
    words::duration(Duration::from_secs(seconds))
}

fn request_rows(job: &Job, folder: Option<String>) -> Vec<Row> {
    let (request, attempt) = (&job.request, job.attempts.last());
    let priority = job.priority;
    let each = if job.array.is_some() { " each" } else { "" };
    let preemptible = if request.preemptible { ", preemptible" } else { "" };
    vec![
        ("Number", Some(job.number.to_string())),
        ("Member of", job.member_of.as_ref().map(|array| format!("{}, with index {}", array.id, array.index))),
        ("Owner", job.owner.as_deref().map(|owner| output::owner(owner).into())),
        ("Command", job.command.as_deref().map(command_line)),
        ("Folder", folder),
        ("Asked for", Some(format!("{}{each}{preemptible}", words::gpus(request.count())))),
        ("GPUs", attempt.and_then(|attempt| joined(attempt.gpus.iter().map(|gpu| gpu.index.to_string())))),
        ("CPUs", attempt.map_or(request.cpus, |attempt| attempt.cpus).map(|cpus| format!("{cpus}{each}"))),
        ("Memory", stats::main_memory(job).map(|text| text + each)),
        ("Time limit", job.time_limit_seconds.map(duration)),
        ("Lease", request.lease_seconds.map(|seconds| format!("it ends unless renewed every {}", duration(seconds)))),
        ("Priority", (priority != 0).then(|| priority.to_string())),
    ]
}

fn terms_rows(job: &Job) -> Vec<Row> {
    let (terms, ids) = (&job.terms, |ids: &[AllocationId]| joined(ids.iter().map(ToString::to_string)));
    let times = |count: u32, when: &str| {
        (count > 0).then(|| format!("{when}, {count} time{} at most", if count == 1 { "" } else { "s" }))
    };
    let reruns = [
        times(terms.continuations, "after its time limit"),
        times(terms.retries, "after a failure"),
        job.request.requeue.then(|| "when preempted or interrupted".to_owned()),
    ];
    let mut rows = vec![
        ("After", ids(&job.request.after)),
        ("After any", ids(&terms.after_any)),
        ("If failed", ids(&terms.after_failed)),
        ("After each", ids(&terms.after_each)),
        ("Not before", terms.begin.filter(|_| job.state == State::Queued).map(times::local)),
        (
            "Warning",
            terms.signal.map(|it| format!("SIG{}, {} before its time limit", it.name, duration(it.before_seconds))),
        ),
        ("Grace", terms.grace_seconds.map(|seconds| duration(seconds.into()))),
        ("Notice", job.notice.as_ref().map(notice_line)),
    ];
    rows.extend(listed("Runs again", reruns.into_iter().flatten()));
    rows
}

fn notice_line(notice: &NoticeReport) -> String {
    match (notice.state, &notice.allocation, &notice.detail) {
        (NoticeState::Due, ..) => "is being sent".into(),
        (NoticeState::Failed, Some(id), Some(detail)) => {
            format!("failed: {detail}. For its output: gpufence logs --stderr {id}")
        }
        (NoticeState::Failed, ..) => "failed".into(),
        (NoticeState::Sent, ..) => "sent".into(),
    }
}

fn history_rows(job: &Job, now: Timestamp) -> Vec<Row> {
    let attempt = job.attempts.last();
    let at = |moment: Option<Timestamp>| moment.map(|moment| times::describe(moment, now));
    let live = attempt.filter(|attempt| attempt.state != State::Released);
    vec![
        ("Submitted", at(Some(job.created_at))),
        ("Started", at(attempt.map_or(job.started_at, |attempt| attempt.granted_at))),
        ("Ends by", live.and_then(|attempt| ends_by(attempt, now))),
        ("Ended", at(job.ended_at)),
        ("Outcome", job.outcome.map(outcome_words)),
        ("Exit code", attempt.map_or(job.exit_code, |attempt| attempt.exit_code).map(|code| code.to_string())),
        ("Signal", attempt.and_then(|attempt| attempt.signal.clone())),
    ]
}

fn ends_by(attempt: &Allocation, now: Timestamp) -> Option<String> {
    let own_end = attempt.kill_at.or(attempt.expires_at);
    match attempt.drain_at.filter(|drain| own_end.is_none_or(|end| *drain < end)) {
        Some(drain) => Some(format!("{}, since its GPU is being drained", times::describe(drain, now))),
        None => own_end.map(|end| times::describe(end, now)),
    }
}

fn array_rows(client: &Client, job: &Job, array: &ArraySummary) -> Result<Vec<Row>> {
    let at_a_time = array.max_running.map(|most| format!(", {most} at a time")).unwrap_or_default();
    let members = format!("{}-[{}]{at_a_time}. To list them: gpufence jobs {0}", job.id, array.indexes);
    let mut rows =
        vec![("Members", Some(members)), ("Next waits", job.waiting.as_ref().map(|why| times::localised(&why.detail)))];
    rows.extend(listed("Failures", failed_members(client, job)?));
    Ok(rows)
}

/// Where to find it, for a command that the agent has started and that the caller may read.
fn output_of(client: &Client, attempt: &Allocation) -> Option<String> {
    attempt.granted_at?;
    let log = || format!("gpufence logs {0}; gpufence logs --stderr {0}", attempt.id);
    Some(client.sent_launch(&attempt.id).ok()?.output.unwrap_or_else(log))
}

fn extension_line(Extension { at, by, from_seconds, to_seconds }: &Extension) -> String {
    format!(
        "from {} to {}, by {} at {}",
        duration(*from_seconds),
        duration(*to_seconds),
        output::owner(by),
        times::local(*at)
    )
}

fn attempt_line(attempt: &Allocation, now: Timestamp) -> String {
    let ran = attempt.granted_at.map(|start| {
        let span = output::span(attempt.released_at.unwrap_or(now).duration_since(start).as_secs());
        format!(" ({span} from {})", times::local(start))
    });
    format!("{}{} {}", attempt.id, ran.unwrap_or_default(), summary(attempt))
}

//! `jobs`: a table of jobs, or a trace of them for `replay`.

use anyhow::Result;
use clap::{Args, ValueEnum};
use jiff::Timestamp;

use super::find::{all, with_ended};
use super::show::{command_line, has_failed};
use crate::cli::connect::Connection;
use crate::cli::{output, times};
use crate::wire::{Allocation, AllocationFilter, ReleaseReason, State, word};

const COMMAND_COLUMNS: usize = 40;

#[derive(Args)]
pub(in crate::cli) struct Jobs {
    /// Everybody's jobs
    #[arg(short, long)]
    all: bool,
    /// The jobs of this user, or of client:NAME
    #[arg(short, long)]
    user: Option<String>,
    /// Only those in this state
    #[arg(long, ignore_case = true)]
    state: Option<Wanted>,
    /// Leave out those that ended before a date (2026-01-31, in UTC), a time, or this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    since: Option<Timestamp>,
    /// Write those that have started as CSV, which `replay` reads
    #[arg(long, conflicts_with = "json")]
    csv: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Wanted {
    #[value(alias = "waiting", alias = "pending")]
    Queued,
    #[value(alias = "running")]
    Active,
    Releasing,
    #[value(alias = "ended")]
    Released,
    /// Released, and not with success
    Failed,
}

/// `alice` and `user:alice` name the same owner.
pub(super) fn owner_named(name: &str) -> String {
    if name.starts_with("user:") || name.starts_with("client:") { name.into() } else { format!("user:{name}") }
}

impl Jobs {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let (client, mine) = (connection.client()?, !self.all && self.user.is_none());
        let state = self.state.map(|wanted| match wanted {
            Wanted::Queued => State::Queued,
            Wanted::Active => State::Active,
            Wanted::Releasing => State::Releasing,
            Wanted::Released | Wanted::Failed => State::Released,
        });
        let filter = AllocationFilter {
            state,
            mine,
            owner: self.user.as_deref().map(owner_named),
            since: self.since,
            ..Default::default()
        };
        let mut jobs = if state.is_some() { all(&client, &filter) } else { with_ended(&client, &filter) }?;
        jobs.retain(|job| self.state != Some(Wanted::Failed) || has_failed(job));
        let now = Timestamp::now();
        if connection.json {
            output::json(&serde_json::json!({"allocations": jobs}))
        } else if self.csv {
            write_trace(&jobs, now)
        } else if jobs.is_empty() {
            output::line(if mine {
                "you have no such jobs; for everybody's: gpufence jobs --all"
            } else {
                "there are no such jobs"
            })
        } else {
            let header = ["JOB", "NAME", "USER", "GPUS", "STATE", "SUBMITTED", "RAN", "COMMAND"];
            output::table(header, jobs.iter().map(|job| row(job, now)))
        }
    }
}

fn user(job: &Allocation) -> &str {
    job.owner.as_deref().map_or("(adopted)", output::owner)
}

fn seconds_run(job: &Allocation, now: Timestamp) -> Option<f64> {
    Some(job.released_at.unwrap_or(now).duration_since(job.granted_at?).as_secs_f64().max(0.0))
}

fn row(job: &Allocation, now: Timestamp) -> [String; 8] {
    let state = match (job.state, job.release_reason, job.exit_code) {
        (State::Queued, ..) => {
            format!("queued ({})", job.waiting.as_ref().map(|why| word(why.reason)).unwrap_or_default())
        }
        (State::Active, ..) if job.idle_seconds.is_some() => "running (idle)".into(),
        (State::Active, ..) => "running".into(),
        (State::Releasing, ..) => "ending".into(),
        (_, Some(ReleaseReason::Exited), Some(0)) => "done".into(),
        (_, Some(ReleaseReason::Exited), Some(code)) => format!("failed ({code})"),
        (_, Some(ReleaseReason::Requested), _) if has_failed(job) => "cancelled".into(),
        (_, Some(ReleaseReason::Exited | ReleaseReason::Requested), _) => "ended".into(),
        (_, reason, _) => word(reason).replace('_', " "),
    };
    let mut command = command_line(job).unwrap_or_default();
    if let Some((cut, _)) = command.char_indices().nth(COMMAND_COLUMNS) {
        command.replace_range(cut.., "…");
    }
    let submitted = format!("{} ago", output::span(now.duration_since(job.created_at).as_secs()));
    let ran = seconds_run(job, now).map_or("-".into(), |seconds| output::span(seconds as i64));
    let name = job.request.name.clone().unwrap_or_default();
    [job.id.to_string(), name, user(job).into(), job.request.count().to_string(), state, submitted, ran, command]
}

fn write_trace(jobs: &[Allocation], now: Timestamp) -> Result<()> {
    let first = jobs.iter().map(|job| job.created_at).min().unwrap_or(now);
    let header = [
        "submit_seconds",
        "user",
        "gpus",
        "run_seconds",
        "limit_seconds",
        "id",
        "name",
        "release_reason",
        "exit_code",
        "command",
    ];
    let row = |(job, ran): (&Allocation, f64)| {
        [
            format!("{:.3}", job.created_at.duration_since(first).as_secs_f64()),
            output::as_cell_text(user(job)),
            job.request.count().to_string(),
            format!("{ran:.3}"),
            job.time_limit_seconds.map(|seconds| seconds.to_string()).unwrap_or_default(),
            job.id.to_string(),
            output::as_cell_text(job.request.name.as_deref().unwrap_or_default()),
            word(job.release_reason),
            job.exit_code.map(|code| code.to_string()).unwrap_or_default(),
            output::as_cell_text(&command_line(job).unwrap_or_default()),
        ]
    };
    output::csv(header, jobs.iter().filter_map(|job| Some((job, seconds_run(job, now)?))).map(row))
}

//! `jobs`: a table of jobs, or their attempts as JSON or CSV. Each is written page by page.

use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};
use jiff::Timestamp;

use super::describe::{command_line, outcome_words, progress, user};
use super::find::find_one;
use super::{all_hosts, expand, trace};
use crate::cli::connect::Connection;
use crate::cli::hosts::AllHosts;
use crate::cli::{output, times};
use crate::client::{self, Client};
use crate::model::outcome::is_failure;
use crate::wire::{Allocation, AllocationFilter, Job, JobFilter, Outcome, State, word};

pub(super) const HEADER: [&str; 9] = ["JOB", "NUMBER", "NAME", "USER", "GPUS", "STATE", "SUBMITTED", "RAN", "COMMAND"];
const COMMAND_COLUMNS: usize = 40;

#[derive(Args)]
pub(in crate::cli) struct Jobs {
    /// List the members of this array, in place of one row for each job or array
    #[arg(value_name = "ARRAY", conflicts_with_all = ["all", "user", "all_hosts"])]
    array: Option<String>,
    /// Everybody's jobs
    #[arg(short, long)]
    all: bool,
    /// The jobs of this user, or of client:NAME
    #[arg(short, long)]
    user: Option<String>,
    /// Only those in this state. An array is queued, active, releasing or failed if one of its members is
    #[arg(long, ignore_case = true)]
    state: Option<Wanted>,
    /// Leave out those that ended before a date (2026-01-31), a time, or this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    since: Option<Timestamp>,
    /// Write those that have started as CSV, which `replay` reads
    #[arg(long, conflicts_with = "json")]
    pub(super) csv: bool,
    #[command(flatten)]
    hosts: AllHosts,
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
    /// Ended, with an outcome other than success
    Failed,
}

impl Wanted {
    fn state(self) -> State {
        match self {
            Self::Queued => State::Queued,
            Self::Active => State::Active,
            Self::Releasing => State::Releasing,
            Self::Released | Self::Failed => State::Released,
        }
    }
}

pub(super) type List<'a, Item> = Box<dyn Iterator<Item = Result<Item, client::Error>> + 'a>;

/// `alice` and `user:alice` name the same owner.
pub(super) fn owner_named(name: &str) -> String {
    if name.starts_with("user:") || name.starts_with("client:") { name.into() } else { format!("user:{name}") }
}

impl Jobs {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        match self.hosts.hosts(connection)? {
            Some(hosts) => all_hosts::list(&self, hosts, connection.json),
            None => self.list(connection).map(|()| ExitCode::SUCCESS),
        }
    }

    fn list(&self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let array = self.array.as_ref().map(|word| find_one(&client, word)).transpose()?;
        if connection.json {
            return output::json_list("allocations", self.attempts(&client, array));
        }
        if self.csv {
            let oldest = match array.clone() {
                None => client.all_jobs(JobFilter { limit: Some(1), ..self.filter() }).next().transpose()?,
                array => array,
            };
            let origin = oldest.map_or_else(Timestamp::now, |job| job.created_at);
            return trace::write(self.attempts(&client, array), origin);
        }
        let mut jobs = self.jobs(&client, array).peekable();
        if jobs.peek().is_none() {
            return output::line(self.when_there_are_none());
        }
        let now = Timestamp::now();
        output::long_table(HEADER, jobs.map(|job| Ok(row(&job?, now))))
    }

    pub(super) fn when_there_are_none(&self) -> &'static str {
        if self.filter().mine {
            "you have no such jobs; for everybody's: gpufence jobs --all"
        } else {
            "there are no such jobs"
        }
    }

    /// Those that the table lists.
    pub(super) fn jobs<'a>(&self, client: &'a Client, array: Option<Job>) -> List<'a, Job> {
        let is_failed = self.state == Some(Wanted::Failed);
        let state = self.state.filter(|_| !is_failed).map(Wanted::state);
        jobs(client, array, JobFilter { state, failed: is_failed, ..self.filter() })
    }

    /// Whose jobs, and since when.
    fn filter(&self) -> JobFilter {
        let mine = !self.all && self.user.is_none() && self.array.is_none();
        JobFilter { mine, owner: self.user.as_deref().map(owner_named), since: self.since, ..JobFilter::default() }
    }

    /// Each attempt that fits, of each job and each member of an array.
    pub(super) fn attempts<'a>(&'a self, client: &'a Client, array: Option<Job>) -> List<'a, Allocation> {
        let JobFilter { mine, owner, since, .. } = self.filter();
        let attempts: List<Allocation> = if self.state.is_some() && array.is_none() {
            // An attempt's state need not be its job's, so a list of jobs could not leave any out.
            let state = self.state.map(Wanted::state);
            Box::new(client.all_allocations(AllocationFilter { state, mine, owner, since, ..Default::default() }))
        } else {
            let members = JobFilter { since, ..JobFilter::default() };
            let jobs = expand::with_members(client, jobs(client, array, self.filter()), members);
            Box::new(jobs.flat_map(|job| match job {
                Ok(job) => job.attempts.into_iter().map(Ok).collect(),
                Err(error) => vec![Err(error)],
            }))
        };
        Box::new(attempts.filter(|attempt| attempt.as_ref().ok().is_none_or(|attempt| self.fits(attempt))))
    }

    fn fits(&self, attempt: &Allocation) -> bool {
        self.state.is_none_or(|wanted| attempt.state == wanted.state())
            && (self.state != Some(Wanted::Failed) || is_failure(attempt.outcome))
            && self.since.zip(attempt.released_at).is_none_or(|(since, ended)| ended >= since)
    }
}

/// The members of the array, if one is given.
fn jobs(client: &Client, array: Option<Job>, filter: JobFilter) -> List<'_, Job> {
    match array {
        Some(array) => Box::new(expand::with_members(client, [Ok(array)], filter)),
        None => Box::new(client.all_jobs(filter)),
    }
}

pub(super) fn row(job: &Job, now: Timestamp) -> [String; 9] {
    let mut command = command_line(job.command.as_deref().unwrap_or_default());
    if let Some((cut, _)) = command.char_indices().nth(COMMAND_COLUMNS) {
        command.replace_range(cut.., "…");
    }
    let (started, ended) = match job.attempts.last() {
        Some(attempt) => (attempt.granted_at, attempt.released_at),
        None => (job.started_at, job.ended_at),
    };
    [
        job.id.to_string(),
        job.number.to_string(),
        job.request.name.clone().unwrap_or_default(),
        user(job.owner.as_deref()).into(),
        job.request.count().to_string(),
        state_words(job),
        format!("{} ago", output::span(now.duration_since(job.created_at).as_secs())),
        started.map_or("-".into(), |started| output::span(ended.unwrap_or(now).duration_since(started).as_secs())),
        command,
    ]
}

fn state_words(job: &Job) -> String {
    let why_it_waits = job.waiting.as_ref().map(|why| format!(" ({})", word(why.reason))).unwrap_or_default();
    if let Some(array) = &job.array {
        return progress(array) + &why_it_waits;
    }
    let attempt = job.attempts.last();
    let with = |words: &str, cause: Option<String>| cause.map_or(words.into(), |cause| format!("{words} ({cause})"));
    match (job.state, job.outcome) {
        (State::Queued, _) => format!("queued{why_it_waits}"),
        (State::Active, _) => with("running", attempt.and_then(|last| last.idle_seconds).map(|_| "idle".into())),
        (State::Releasing, _) => "ending".into(),
        (State::Released, None) => "ended".into(),
        (State::Released, Some(Outcome::Succeeded)) => "done".into(),
        (State::Released, Some(Outcome::Failed)) => {
            with("failed", attempt.and_then(|last| last.signal.clone()).or(job.exit_code.map(|code| code.to_string())))
        }
        (State::Released, Some(Outcome::NotStarted)) => {
            let reason = attempt.and_then(|last| last.release_reason);
            with("not started", reason.map(|reason| word(reason).replace('_', " ")))
        }
        (State::Released, Some(outcome)) => outcome_words(outcome),
    }
}

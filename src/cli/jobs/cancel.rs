//! `cancel`: end jobs for good.

use std::cmp::Reverse;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::{ArgGroup, Args};
use jiff::Timestamp;

use super::describe::job_summary;
use super::expand;
use super::find::find_each;
use super::list::owner_named;
use crate::cli::connect::{Connection, through_restarts, when_ready};
use crate::cli::{output, request};
use crate::client::Client;
use crate::model::words;
use crate::wire::{self, Code, Job, JobFilter, Outcome, State};

/// How long to wait, for all the jobs together, before reporting some as still ending.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).multiple(true).args(["jobs", "user", "label"])))]
pub(in crate::cli) struct Cancel {
    /// Jobs or arrays: names that you gave with --name, ids, numbers, or the first letters of ids
    #[arg(value_name = "JOB", conflicts_with_all = ["user", "label"])]
    jobs: Vec<String>,
    /// All jobs of this user, or of client:NAME
    #[arg(short, long)]
    user: Option<String>,
    /// Those with this label: your own, or with --user that user's. May repeat
    #[arg(long, value_name = "KEY=VALUE")]
    label: Vec<String>,
    /// Shown to the job's owner
    #[arg(long)]
    reason: Option<String>,
    /// The time between SIGTERM and SIGKILL, as far as the job's time limit allows [default: its own, or the host's]
    #[arg(long, value_name = "DURATION", value_parser = request::seconds)]
    grace: Option<u64>,
}

/// A job whose cancel the agent has taken.
struct Cancelled {
    job: Job,
    had_ended: bool,
    at: Timestamp,
}

impl Cancel {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let client = connection.client()?;
        let grace_seconds = self.grace.map(u32::try_from).transpose().context("--grace is too long")?;
        let how = wire::Cancel { grace_seconds, reason: self.reason.clone() };
        let mut jobs = self.chosen(&client)?;
        if jobs.is_empty() && !connection.json {
            output::line("there is no such job to cancel")?;
        }
        // The last in the queue go first, so that none starts, or fails by its dependency, in the meantime.
        jobs.sort_by_key(|job| (job.waiting.is_none(), Reverse(job.number)));
        let (mut cancelled, mut status) = (Vec::new(), ExitCode::SUCCESS);
        for before in jobs {
            match when_ready(|| client.cancel(&before.id, &how)) {
                Ok(job) => {
                    cancelled.push(Cancelled { job, had_ended: before.ended_at.is_some(), at: Timestamp::now() })
                }
                Err(error) => {
                    let what = match error.code() {
                        Some(Code::StoreUnavailable) => format!("the cancel of {} is not final", before.id),
                        _ => format!("cannot cancel {}", before.id),
                    };
                    status = output::report(&anyhow::Error::new(error).context(what), 1);
                }
            }
        }
        cancelled.sort_by_key(|one| one.job.number);
        let deadline = Instant::now() + PATIENCE;
        for Cancelled { job, .. } in cancelled.iter_mut().filter(|one| one.job.ended_at.is_none()) {
            *job =
                through_restarts(|| client.wait_for_job(&job.id, deadline.saturating_duration_since(Instant::now())))?;
        }
        if connection.json {
            let jobs = cancelled.into_iter().map(|one| one.job).collect();
            output::json_list("allocations", expand::last_attempts(&client, jobs))?;
        } else {
            for one in cancelled {
                output::line(format_args!("{} {}", one.job.id, one.describe(&client)?))?;
            }
        }
        Ok(status)
    }

    fn chosen(self, client: &Client) -> Result<Vec<Job>> {
        if !self.jobs.is_empty() {
            return find_each(client, &self.jobs);
        }
        let (mine, owner) = (self.user.is_none(), self.user.as_deref().map(owner_named));
        let filter = JobFilter { mine, owner, label: self.label, ended: Some(false), ..JobFilter::default() };
        Ok(client.all_jobs(filter).collect::<Result<_, _>>()?)
    }
}

impl Cancelled {
    /// The rest of a sentence that starts with the job's id.
    fn describe(&self, client: &Client) -> Result<String> {
        let job = &self.job;
        if self.had_ended {
            return Ok("had ended already".into());
        }
        if job.ended_at.is_some() {
            let ended_otherwise = job.outcome.is_some_and(|outcome| outcome != Outcome::Cancelled);
            return Ok(if ended_otherwise && job.started_at.is_some() {
                job_summary(job)
            } else {
                "is cancelled".into()
            });
        }
        let ending = JobFilter { state: Some(State::Releasing), ..JobFilter::default() };
        let mut last_kill = None;
        for one in expand::with_members(client, [Ok(job.clone())], ending) {
            last_kill = last_kill.max(one?.attempts.last().and_then(|attempt| attempt.kill_at));
        }
        Ok(match last_kill.and_then(|at| Duration::try_from(at.duration_since(self.at)).ok()) {
            Some(grace) => {
                let grace = words::duration(Duration::from_secs(grace.as_secs_f64().ceil() as u64));
                format!("has had SIGTERM, and gets SIGKILL within {grace}")
            }
            None => "is cancelled, and keeps its GPUs until its last process has ended".into(),
        })
    }
}

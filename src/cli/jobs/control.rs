//! `hold`, `unhold`, `requeue`, `update` and `signal`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};

use super::describe::job_summary;
use super::find::{find_each, find_one};
use crate::cli::connect::{Connection, when_ready};
use crate::cli::{output, request, times};
use crate::client::{self, Client};
use crate::model::outcome::is_failure;
use crate::model::words;
use crate::wire::{self, Job, JobChange, JobSignal, Recipients, SignalName, State, Timestamp};

#[derive(Args)]
pub(in crate::cli) struct Hold {
    /// Jobs, arrays or members: names that you gave with --name, ids, numbers, or the first letters of ids
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl Hold {
    pub(in crate::cli) fn execute(self, connection: &Connection, is_held: bool) -> Result<ExitCode> {
        let (client, change) = (connection.client()?, JobChange { held: Some(is_held), ..JobChange::default() });
        let what = if is_held { "is held" } else { "is no longer held" };
        for_each(connection, &client, &self.jobs, |job| Ok((client.update_job(&job.id, &change)?, what.to_owned())))
    }
}

#[derive(Args)]
pub(in crate::cli) struct Requeue {
    /// Jobs, arrays or members: names that you gave with --name, ids, numbers, or the first letters of ids
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
    /// Only the members that have ended, and have not succeeded
    #[arg(long)]
    failed: bool,
    /// Hold it too
    #[arg(long)]
    hold: bool,
}

impl Requeue {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let (client, how) = (connection.patient_client()?, wire::Requeue { failed: self.failed, hold: self.hold });
        for_each(connection, &client, &self.jobs, |before| {
            let (after, has_failure) = (client.requeue(&before.id, &how)?, has_failure(before));
            let what = match before.state {
                _ if how.failed && !has_failure => "has nothing that has failed, and is left as it is".into(),
                _ if after.array.is_some() => job_summary(&after),
                State::Queued => "waits already".into(),
                State::Released => "is queued again".into(),
                _ => "is being ended, and is then queued again".into(),
            };
            Ok((after, what))
        })
    }
}

fn has_failure(job: &Job) -> bool {
    let of_members = job.array.iter().flat_map(|array| array.outcomes.keys().copied());
    of_members.chain(job.outcome).any(|outcome| is_failure(Some(outcome)))
}

#[derive(Args)]
#[command(group = ArgGroup::new("change").required(true).multiple(true))]
pub(in crate::cli) struct Update {
    /// A job, an array or a member: the name that you gave with --name, its id or number, or the first letters of its id
    job: String,
    /// Its new time limit, as in 2h or 1-12:00:00
    #[arg(long, group = "change", value_name = "DURATION", value_parser = request::time_limit)]
    time: Option<u64>,
    /// From -1000 to 1000; higher goes first. A user can only lower it
    #[arg(long, group = "change", value_name = "N", allow_negative_numbers = true, value_parser = request::whole_number::<i32>)]
    priority: Option<i32>,
    /// How many of an array's members may run at once. With 0, any number may
    #[arg(long, group = "change", value_name = "N", value_parser = request::whole_number::<u32>)]
    max_running: Option<u32>,
    /// Not before this time: 2026-01-31 22:00, 22:00, 8h, or now
    #[arg(long, group = "change", value_name = "WHEN", value_parser = times::future)]
    begin: Option<Timestamp>,
}

impl Update {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let job = find_one(&client, &self.job)?;
        ensure!(job.ended_at.is_none(), "{} {}", job.id, job_summary(&job));
        let Self { time, priority, max_running, begin, .. } = self;
        let change = JobChange { time_limit_seconds: time, priority, max_running, begin, held: None };
        let job = when_ready(|| client.update_job(&job.id, &change))?;
        if connection.json {
            return output::json(&job);
        }
        let changes = [
            time.map(|seconds| format!("has a time limit of {}", words::duration(Duration::from_secs(seconds)))),
            priority.map(|priority| format!("has the priority {priority}")),
            max_running.map(|most| {
                if most == 0 { "runs any number at a time".into() } else { format!("runs {most} at a time") }
            }),
            begin.map(|at| format!("does not start before {}", times::local(at))),
        ];
        output::line(format_args!("{} now {}", job.id, Vec::from_iter(changes.into_iter().flatten()).join(", and ")))
    }
}

#[derive(Args)]
pub(in crate::cli) struct Signal {
    /// A running job, or an array: the name that you gave with --name, its id or number, or the first letters of its id
    job: String,
    /// A signal, such as USR1. It goes to the processes that have a handler for it, or to all if none has
    #[arg(value_name = "SIG")]
    signal: SignalName,
    /// Send it to every process
    #[arg(long)]
    all: bool,
}

impl Signal {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let job = find_one(&client, &self.job)?;
        let signal =
            JobSignal { signal: self.signal, to: if self.all { Recipients::All } else { Recipients::Handlers } };
        let job = when_ready(|| client.signal_job(&job.id, &signal))?;
        if connection.json {
            output::json(&job)
        } else {
            output::line(format_args!("{} has been sent SIG{}", job.id, self.signal))
        }
    }
}

/// `act` gives the job as it then stands, and the rest of a sentence about it. One refusal does not stop the others.
fn for_each(
    connection: &Connection,
    client: &Client,
    words: &[String],
    act: impl Fn(&Job) -> Result<(Job, String), client::Error>,
) -> Result<ExitCode> {
    let (mut jobs, mut done, mut status) = (find_each(client, words)?, Vec::new(), ExitCode::SUCCESS);
    // A job's dependencies have lower numbers, and have to wait again before it can.
    jobs.sort_by_key(|job| job.number);
    for job in &jobs {
        match when_ready(|| act(job)) {
            Ok((job, _)) if connection.json => done.push(job),
            Ok((job, what)) => output::line(format_args!("{} {what}", job.id))?,
            Err(refusal @ client::Error::Refused(_)) => status = output::report(&refusal.into(), 1),
            Err(error) => return Err(error.into()),
        }
    }
    if connection.json {
        output::json_list("jobs", done.into_iter().map(Ok))?;
    }
    Ok(status)
}

//! `scontrol`: show and change jobs, and show the node.

mod job;
mod show;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

use super::listing::JobName;
use super::options::Options;
use super::{Connect, Program, hostlist, label_key, node_name, print, start, values, version};
use crate::client::{Client, is_in_job, through_restarts, when_ready};
use crate::wire::{Job, JobChange, JobFilter, Requeue, State};

pub(super) const USAGE: &str = " COMMAND

Commands:
  show job|node|partition|reservation [NAME], show config, show hostnames|hostlist|hostlistsorted [HOSTS]
  hold|uhold|release|requeue|requeuehold JOB...
  update JobId=JOB [TimeLimit=[+|-]TIME] [Nice=N] [StartTime=TIME] [ArrayTaskThrottle=N]
  write batch_script JOB [FILE|-]
  wait_job JOB, ping, version";

pub(super) fn scontrol(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    let words = options.text_arguments()?;
    let (command, rest) =
        words.split_first().context("it needs a command, as in `scontrol show job`; it has no prompt")?;
    let hold = |held: bool| JobChange { held: Some(held), ..JobChange::default() };
    match command.to_lowercase().as_str() {
        "show" | "sho" | "sh" => show::show(rest, options, connect),
        "hold" | "uhold" | "holdu" => for_each(rest, connect, |client, job| change(client, job, &hold(true))),
        "release" => for_each(rest, connect, |client, job| change(client, job, &hold(false))),
        name @ ("requeue" | "requeuehold") => {
            // A job that requeues itself is signalled before the answer comes. submitit takes the death of this
            // process for a failure of the job.
            if is_in_job() {
                SigSet::from_iter([Signal::SIGTERM, Signal::SIGUSR1, Signal::SIGUSR2]).thread_block()?;
            }
            for_each(rest, connect, |client, job| requeue(client, job, name == "requeuehold"))
        }
        "update" => update(rest, connect),
        "write" => write_script(rest, connect),
        "wait_job" => for_each(rest, connect, wait_for_start),
        "ping" => {
            let client = connect()?;
            when_ready(|| client.node())?;
            print(format_args!("Slurmctld(primary) at {} is UP", node_name()))
        }
        "version" => print(version()),
        "help" => print(options.help().trim_end()),
        _ => bail!(
            "{command:.40} is not supported here; scontrol --help lists the commands, and gpufence has those for administrators"
        ),
    }
}

/// The jobs that a word names: `7`, `7_3`, `JobId=7` or `Name=train`.
fn named(word: &str, client: &Client) -> Result<Vec<Job>> {
    let (key, value) = word.split_once('=').unwrap_or(("jobid", word));
    let jobs = match key.to_lowercase().as_str() {
        "job" | "jobid" => value.parse::<JobName>()?.jobs(client)?,
        "name" | "jobname" => {
            let filter = JobFilter { name: Some(value.into()), mine: true, ended: Some(false), ..JobFilter::default() };
            client.all_jobs(filter).collect::<Result<_, _>>()?
        }
        _ => bail!("{key:.40} does not name a job"),
    };
    ensure!(!jobs.is_empty(), "Invalid job id specified");
    Ok(jobs)
}

/// It goes on after a failure.
fn for_each(words: &[String], connect: Connect<'_>, act: impl Fn(&Client, &Job) -> Result<()>) -> Result<ExitCode> {
    ensure!(!words.is_empty(), "it needs a job");
    let (client, mut status) = (connect()?, ExitCode::SUCCESS);
    for word in words.iter().flat_map(|word| hostlist::split_outside_brackets(word)) {
        let results = named(word, &client).map(|jobs| Vec::from_iter(jobs.iter().map(|job| act(&client, job))));
        for error in results.unwrap_or_else(|error| vec![Err(error)]).into_iter().filter_map(Result::err) {
            Program::Scontrol.say(format_args!("error: job {word:.80}: {error:#}"));
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}

fn change(client: &Client, job: &Job, change: &JobChange) -> Result<()> {
    Ok(when_ready(|| client.update_job(&job.id, change)).map(drop)?)
}

fn requeue(client: &Client, job: &Job, hold: bool) -> Result<()> {
    ensure!(
        !job.request.labels.contains_key(&label_key("no-requeue")) || job.request.requeue,
        "it was submitted with --no-requeue"
    );
    // A job that asks for this has saved its work, and would be lost if a restart of the agent made it fail.
    Ok(through_restarts(|| client.requeue(&job.id, &Requeue { hold, ..Requeue::default() })).map(drop)?)
}

fn wait_for_start(client: &Client, job: &Job) -> Result<()> {
    let attempt = job.attempts.last().context("name one member of the array")?;
    loop {
        match through_restarts(|| client.wait(&attempt.id, State::Active, Duration::from_secs(60)))?.state {
            State::Queued => {}
            State::Active => return Ok(()),
            _ => bail!("it is no longer running"),
        }
    }
}

fn update(words: &[String], connect: Connect<'_>) -> Result<ExitCode> {
    // `job 7` is as good as `job=7`.
    let (mut pairs, mut words) = (Vec::new(), words.iter());
    while let Some(word) = words.next() {
        let pair = word.split_once('=').or_else(|| Some((word, words.next()?)));
        let (key, value) = pair.with_context(|| format!("{word:.40} has no value"))?;
        pairs.push((key.to_lowercase(), value));
    }
    let jobs = Vec::from_iter(
        pairs.extract_if(.., |(key, _)| key == "job" || key == "jobid").map(|(_, jobs)| jobs.to_owned()),
    );
    ensure!(!jobs.is_empty(), "only jobs can be updated, as in `scontrol update JobId=7 TimeLimit=2:00:00`");
    ensure!(!pairs.is_empty(), "No changes specified");
    for_each(&jobs, connect, |client, job| {
        let mut wanted = JobChange::default();
        for (key, value) in &pairs {
            add_change(&mut wanted, key, value, job).with_context(|| format!("{key:.40}={value:.80}"))?;
        }
        change(client, job, &wanted)
    })
}

fn add_change(change: &mut JobChange, key: &str, value: &str, job: &Job) -> Result<()> {
    let sign = [key.chars().last(), value.chars().next()].into_iter().flatten().find(|sign| "+-".contains(*sign));
    match key.trim_end_matches(['+', '-']) {
        "timelimit" | "time" => {
            let seconds =
                values::time_limit(value.trim_start_matches(['+', '-']))?.context("a time limit cannot be lifted")?;
            let present = || job.time_limit_seconds.context("the job has no time limit");
            change.time_limit_seconds = Some(match sign {
                Some('+') => present()? + seconds,
                Some(_) => present()?.saturating_sub(seconds),
                None => seconds,
            });
        }
        "nice" => change.priority = Some(start::priority(value)?),
        "starttime" | "eligibletime" => change.begin = Some(values::future(value)?),
        "arraytaskthrottle" => change.max_running = Some(values::number(value)?),
        _ => bail!("only TimeLimit, Nice, StartTime and ArrayTaskThrottle can be changed"),
    }
    Ok(())
}

fn write_script(words: &[String], connect: Connect<'_>) -> Result<ExitCode> {
    let [what, job, file @ ..] = words else { bail!("write it as: scontrol write batch_script JOB [FILE]") };
    ensure!(what.eq_ignore_ascii_case("batch_script"), "only a batch_script can be written");
    let client = connect()?;
    let job = named(job, &client)?.remove(0);
    let script = when_ready(|| client.job_launch(&job.id))?.script.context("the agent has no script for that job")?;
    let file = file.first().cloned().unwrap_or(format!("slurm-{}.sh", job.number));
    if file == "-" {
        io::stdout().write_all(&script.0)?;
        return Ok(ExitCode::SUCCESS);
    }
    std::fs::write(&file, &script.0).with_context(|| format!("cannot write {file}"))?;
    print(format_args!("batch script for job {} written to {file}", job.number))
}

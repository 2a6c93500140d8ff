//! `scancel`: end jobs, or send them a signal.

use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use nix::sys::signal::Signal;
use nix::unistd::getuid;

use super::listing::{JobName, JobState, Rows, Selection};
use super::options::Options;
use super::{Connect, Program, hostlist, own_name};
use crate::client::{Client, when_ready};
use crate::model::member_id;
use crate::wire::{AllocationId, Cancel, Code, JobFilter, JobSignal, Recipients, SignalName};

pub(super) fn scancel(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    let arguments = options.text_arguments()?;
    let names = arguments.iter().flat_map(|argument| hostlist::split_outside_brackets(argument));
    let names = names.map(str::parse).collect::<Result<Vec<JobName>>>()?;
    let mut selection = Selection::read(options)?;
    ensure!(!names.is_empty() || !selection.is_empty(), "No job identification provided");
    if names.is_empty() && selection.users.is_empty() && !getuid().is_root() {
        selection.users.push(own_name());
    }
    if names.iter().any(|name| name.step.as_ref().is_some_and(|step| step != "batch")) {
        bail!("no record is kept of srun's steps; send the signal to that srun's process, or name the whole job");
    }
    let signal = options.parse("signal", |text| Ok(text.parse::<SignalName>()?))?;
    let to = match (options.has("full"), options.has("batch") || names.iter().any(|name| name.step.is_some())) {
        (true, _) => Recipients::All,
        (_, true) => Recipients::Command,
        _ => Recipients::Others,
    };

    let client = connect()?;
    let mut status = ExitCode::SUCCESS;
    // The newest first, so that none starts on what an earlier one leaves.
    for (name, id) in targets(&names, &selection, options.has("quiet"), &client)?.into_iter().rev() {
        let only_signals = signal.filter(|signal| signal.0 != Signal::SIGKILL || to != Recipients::Others);
        if options.has("verbose") {
            let what = only_signals.map_or("Terminating".into(), |signal| format!("Signal {} to", signal.0 as i32));
            Program::Scancel.say(format_args!("{what} job {name}"));
        }
        let done = match only_signals {
            Some(signal) => when_ready(|| client.signal_job(&id, &JobSignal { to, ..JobSignal::new(signal) })),
            None => {
                when_ready(|| client.cancel(&id, &Cancel { grace_seconds: signal.map(|_| 0), ..Cancel::default() }))
            }
        };
        match done {
            Err(error) if error.code() != Some(Code::WrongState) || !(names.is_empty() || options.has("quiet")) => {
                Program::Scancel.say(format_args!("error: Kill job error on job id {name}: {error}"));
                status = ExitCode::FAILURE;
            }
            _ => {}
        }
    }
    Ok(status)
}

/// Each with Slurm's id and the agent's. An array counts as one, unless only some of its members are meant.
fn targets(
    names: &[JobName],
    selection: &Selection,
    is_quiet: bool,
    client: &Client,
) -> Result<Vec<(String, AllocationId)>> {
    let mut jobs = Vec::new();
    if names.is_empty() {
        jobs = client.all_jobs(JobFilter { ended: Some(false), ..selection.filter() }).collect::<Result<_, _>>()?;
    }
    for name in names {
        let found = name.jobs(client)?;
        if found.is_empty() && !is_quiet {
            // As under Slurm, that is no failure: the job may have ended long ago.
            Program::Scancel
                .say(format_args!("error: Kill job error on job id {}: Invalid job id specified", name.number));
        }
        jobs.extend(found);
    }
    let (source, mut targets) = (Rows { client, ended_since: None, splits_arrays: false }, Vec::new());
    for job in jobs {
        let (whole, is_array) = ((job.number.to_string(), job.id.clone()), job.array.is_some());
        let rows = source.of(vec![job])?;
        if is_array && selection.states.is_empty() && !rows.is_empty() && rows.iter().all(|row| selection.takes(row)) {
            targets.push(whole);
            continue;
        }
        for row in rows.iter().filter(|row| row.state() != JobState::COMPLETING && selection.takes(row)) {
            let Some(indexes) = &row.waiting else {
                targets.push((row.id(), row.job.id.clone()));
                continue;
            };
            for index in indexes.as_slice() {
                targets.push((format!("{}_{index}", row.array_number()), member_id(&row.job.id, *index)?));
            }
        }
    }
    Ok(targets)
}

//! When a job starts, and what it and its owner are told.

use anyhow::{Context, Result, bail, ensure};

use crate::client::{Client, when_ready};
use crate::slurm_commands::listing::JobName;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{Program, own_name, values};
use crate::wire::{AllocationId, ArrayRequest, EarlySignal, JobFilter, Notice, Recipients};

const DEFAULT_SIGNAL_SECONDS: u32 = 60;

#[derive(Default)]
pub(super) struct Dependencies {
    pub ok: Vec<AllocationId>,
    pub any: Vec<AllocationId>,
    pub failed: Vec<AllocationId>,
    pub each: Vec<AllocationId>,
}

impl Dependencies {
    /// `name` is that of the job that is to wait.
    pub(super) fn read(text: &str, name: Option<&String>, client: &Client) -> Result<Self> {
        ensure!(!text.contains('?'), "a job can wait for all of its dependencies, but not for any one of them");
        let mut all = Self::default();
        for item in text.split(',').filter(|item| !item.is_empty()) {
            let (kind, jobs) = item.split_once(':').unwrap_or((item, ""));
            let (list, jobs) = match kind.to_lowercase().as_str() {
                "afterok" => (&mut all.ok, jobs),
                "afterany" => (&mut all.any, jobs),
                "afternotok" => (&mut all.failed, jobs),
                "aftercorr" => (&mut all.each, jobs),
                "singleton" => {
                    let filter =
                        JobFilter { mine: true, ended: Some(false), name: name.cloned(), ..JobFilter::default() };
                    for job in client.all_jobs(filter) {
                        all.any.push(job?.id);
                    }
                    continue;
                }
                _ if kind.starts_with(|first: char| first.is_ascii_digit()) => (&mut all.any, item),
                _ => bail!(
                    "{kind:.40} is not supported; there are afterok, afterany, afternotok, aftercorr and singleton"
                ),
            };
            for job in jobs.split(':') {
                let name: JobName = job.parse()?;
                list.extend(
                    name.ids(client)?.with_context(|| format!("Job dependency problem: there is no job {job}"))?,
                );
            }
        }
        Ok(all)
    }
}

/// Indexes, and after a `%` how many may run at once. An empty text, as a template leaves it, asks for no array.
pub(super) fn array(text: &str) -> Result<Option<ArrayRequest>> {
    if text.is_empty() {
        return Ok(None);
    }
    let (indexes, most) = text.split_once('%').unwrap_or((text, "0"));
    let indexes = indexes.trim_start_matches('[').trim_end_matches(']').parse()?;
    let max_running = Some(values::number(most)?).filter(|most| *most > 0);
    Ok(Some(ArrayRequest { max_running, ..ArrayRequest::new(indexes) }))
}

/// `[B:]SIGNAL[@SECONDS]`. `time_limit` is the job's own, if it has asked for one.
pub(super) fn signal(text: &str, time_limit: Option<u64>, client: &Client) -> Result<EarlySignal> {
    let (flags, rest) = text.split_once(':').unwrap_or(("", text));
    let to = match flags.to_uppercase().as_str() {
        "" => Recipients::Others,
        "B" => Recipients::Command,
        _ => bail!("only B: may come before the signal, since no job runs into a reservation"),
    };
    let (name, seconds) = rest.split_once('@').map_or((rest, None), |(name, seconds)| (name, Some(seconds)));
    let before = u64::from(seconds.map_or(Ok(DEFAULT_SIGNAL_SECONDS), values::number)?).max(1);
    let time_limit = if time_limit.is_some() { time_limit } else { when_ready(|| client.limits(None))?.max_seconds };
    // At the very start, the signal would kill a program that has yet to install its handler.
    let before = time_limit.filter(|limit| before >= *limit).map_or(before, |limit| limit / 2);
    Ok(EarlySignal { to, ..EarlySignal::new(name.parse()?, before) })
}

pub(super) fn notice(options: &Options) -> Result<Option<Notice>> {
    let Some(given) = options.last_of(&["mail-type"]) else { return Ok(None) };
    let (mut at_end, mut on_failure, mut unsent) = (false, false, Vec::new());
    for event in given.value.to_uppercase().split(',') {
        match event {
            "NONE" | "" => {}
            "END" => at_end = true,
            "FAIL" | "TIME_LIMIT" | "INVALID_DEPEND" => on_failure = true,
            "ALL" => {
                at_end = true;
                unsent.extend(["BEGIN", "REQUEUE"].map(String::from));
            }
            "BEGIN" | "REQUEUE" | "STAGE_OUT" | "ARRAY_TASKS" | "TIME_LIMIT_50" | "TIME_LIMIT_80" | "TIME_LIMIT_90" => {
                unsent.push(event.to_owned());
            }
            _ => bail!("{given}: {event:.40} is no type of mail"),
        }
    }
    if !unsent.is_empty() {
        Program::Sbatch.say(format_args!(
            "warning: {given}: mail is sent only at a job's end, and none for {}",
            unsent.join(", ")
        ));
    }
    let mail = Some(options.non_empty("mail-user").map_or_else(own_name, str::to_owned));
    Ok((at_end || on_failure).then(|| Notice { mail, unless_succeeded: !at_end, ..Notice::default() }))
}

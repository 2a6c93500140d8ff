//! `show`: all about one job, in words.

use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;

use super::find::find_one;
use super::stats;
use crate::cli::connect::Connection;
use crate::cli::{output, times};
use crate::model::words;
use crate::wire::{Allocation, ReleaseReason, State};

#[derive(Args)]
pub(in crate::cli) struct Show {
    /// The job's id, the first letters of that, or the name that you gave with --name
    job: String,
}

impl Show {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        // Only the answer about one allocation has the exit code of a command whose children remain.
        let job = client.allocation(&find_one(&client, &self.job)?.id)?;
        if connection.json {
            return output::json(&job);
        }
        let (now, launch) = (Timestamp::now(), client.sent_launch(&job.id).ok());
        let name = job.request.name.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
        output::line(format_args!("{}{name} {}", job.id, summary(&job)))?;
        let indexes: Vec<String> = job.gpus.iter().map(|gpu| gpu.index.to_string()).collect();
        let after: Vec<String> = job.request.after.iter().map(ToString::to_string).collect();
        let log = || format!("gpufence logs {0}; gpufence logs --stderr {0}", job.id);
        let at = |moment: Option<Timestamp>| moment.map(|moment| times::describe(moment, now));
        let rows = [
            ("Owner", job.owner.as_deref().map(|owner| output::owner(owner).into())),
            ("Command", command_line(&job)),
            ("Folder", launch.as_ref().and_then(|launch| launch.workdir.clone())),
            (
                "Asked for",
                Some(words::gpus(job.request.count()) + if job.request.preemptible { ", preemptible" } else { "" }),
            ),
            ("Retry of", job.retry_of.as_ref().map(ToString::to_string)),
            ("GPUs", Some(indexes.join(", ")).filter(|text| !text.is_empty())),
            ("Time limit", job.time_limit_seconds.map(|seconds| words::duration(Duration::from_secs(seconds)))),
            (
                "Lease",
                job.request
                    .lease_seconds
                    .map(|it| format!("it ends unless renewed every {}", words::duration(Duration::from_secs(it)))),
            ),
            ("Priority", (job.priority != 0).then(|| job.priority.to_string())),
            ("After", Some(after.join(", ")).filter(|text| !text.is_empty())),
            ("Submitted", at(Some(job.created_at))),
            ("Started", at(job.granted_at)),
            ("Ends by", at(job.expires_at)),
            ("Ended", at(job.released_at)),
            ("Exit code", job.exit_code.map(|code| code.to_string())),
            ("Output", launch.filter(|_| job.granted_at.is_some()).map(|launch| launch.output.unwrap_or_else(log))),
        ];
        rows.into_iter().chain(stats::rows(&job, &client.gpus()?.gpus)).try_for_each(|(title, text)| {
            text.map_or(Ok(()), |text| output::line(format_args!("  {title:<11} {text}")))
        })
    }
}

pub(super) fn summary(job: &Allocation) -> String {
    let detail = job.release_detail.as_ref().map(|detail| format!(" {detail}")).unwrap_or_default();
    let detail = detail + &job.retried_as.as_ref().map(|id| format!(" It runs again as {id}.")).unwrap_or_default();
    match (job.state, job.exit_code) {
        (State::Queued, _) => {
            format!("is queued at position {}: {}.", job.queue_position.unwrap_or(1), why_it_waits(job))
        }
        (State::Active, None) => job.idle_seconds.map_or("is running.".into(), |seconds| {
            format!("is running, and has left its GPUs idle for {}.", words::duration(Duration::from_secs(seconds)))
        }),
        (State::Active, Some(code)) => {
            format!(
                "keeps its GPUs: its command has exited with {code}, but left processes behind. To end them: gpufence cancel {}",
                job.id
            )
        }
        (State::Releasing, _) => format!("is ending, and keeps its GPUs until its last process has.{detail}"),
        _ if job.granted_at.is_none() => format!("never started.{detail}"),
        (_, Some(0)) if detail.is_empty() => "has finished, with exit code 0.".into(),
        (_, Some(code)) if detail.is_empty() => format!("has failed, with exit code {code}."),
        _ => format!("has ended.{detail}"),
    }
}

/// With its estimated start, if it has one.
pub(in crate::cli) fn why_it_waits(job: &Allocation) -> String {
    let start =
        job.estimated_start.map(|at| format!("; going by the time limits, it starts by {}", times::to_the_minute(at)));
    format!("{}{}", job.waiting.as_ref().map_or("", |why| &why.detail), start.unwrap_or_default())
}

/// Of one that has ended. An allocation without a command, which its owner has released, has not failed.
pub(super) fn has_failed(job: &Allocation) -> bool {
    match job.release_reason {
        _ if job.granted_at.is_none() || job.exit_code.is_some_and(|code| code != 0) => true,
        Some(ReleaseReason::Exited) => false,
        Some(ReleaseReason::Requested) => {
            job.release_detail.as_ref().is_some_and(|detail| detail.starts_with("Cancelled"))
        }
        _ => true,
    }
}

/// Quoted as a shell would need it.
pub(super) fn command_line(job: &Allocation) -> Option<String> {
    let is_plain =
        |word: &str| !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || "-_./=:,+@%…".contains(c));
    let quote =
        |word: &String| if is_plain(word) { word.clone() } else { format!("'{}'", word.replace('\'', "'\\''")) };
    Some(job.command.as_ref()?.iter().map(quote).collect::<Vec<_>>().join(" "))
}

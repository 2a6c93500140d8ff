//! `extend`: lengthen a time limit.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;

use super::describe::job_summary;
use super::expand;
use super::find::{find_one, last_attempt};
use crate::cli::connect::{Connection, when_ready};
use crate::cli::{output, request};
use crate::model::words;
use crate::wire::{Change, Code, JobFilter};

#[derive(Args)]
pub(in crate::cli) struct Extend {
    /// A name that you gave with --name, an id, a number, or the first letters of an id. An array means each of its
    /// members that has not ended
    job: String,
    /// How much to add to its time limit, as in 30m or 2h
    #[arg(value_name = "DURATION", value_parser = request::seconds)]
    more: u64,
}

impl Extend {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let found = find_one(&client, &self.job)?;
        ensure!(found.ended_at.is_none(), "{} {}", found.id, job_summary(&found));
        let (is_array, mut first_refusal, mut refused) = (found.array.is_some(), None, 0);
        for job in expand::with_members(&client, [Ok(found)], JobFilter { ended: Some(false), ..JobFilter::default() })
        {
            let job = job?;
            let attempt = last_attempt(&job)?;
            let limit =
                attempt.time_limit_seconds.with_context(|| format!("{} has no time limit to extend", job.id))?;
            let limit = limit.saturating_add(self.more);
            let change = Change { time_limit_seconds: Some(limit), ..Change::default() };
            match when_ready(|| client.change(&attempt.id, &change)) {
                // One member that has just ended, or that may not have more, does not keep the others from their time.
                Err(error) if is_array && error.code() == Some(Code::WrongState) => output::note(error),
                Err(error) if is_array && error.code() == Some(Code::LimitReached) => {
                    first_refusal.get_or_insert((job.id, error));
                    refused += 1;
                }
                changed if connection.json => output::json(&changed?)?,
                changed => {
                    let limit = words::duration(Duration::from_secs(changed?.time_limit_seconds.unwrap_or(limit)));
                    output::line(format_args!("{} now has a time limit of {limit}", job.id))?;
                }
            }
        }
        let Some((first, error)) = first_refusal else { return Ok(()) };
        let others = if refused > 1 { format!(" and {} more of its array", refused - 1) } else { String::new() };
        Err(error).context(format!("cannot extend {first}{others}"))
    }
}

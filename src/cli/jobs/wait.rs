//! `wait`: for scripts that go on once jobs have ended.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::describe::{failed_members, job_summary};
use super::expand;
use super::find::find_each;
use crate::cli::connect::{Connection, through_restarts};
use crate::cli::output;
use crate::model::outcome::is_failure;
use crate::wire::Job;

#[derive(Args)]
pub(in crate::cli) struct Wait {
    /// Jobs or arrays: names that you gave with --name, ids, numbers, or the first letters of ids
    #[arg(required = true, value_name = "JOB")]
    jobs: Vec<String>,
}

impl Wait {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let client = connection.patient_client()?;
        let mut jobs = find_each(&client, &self.jobs)?;
        for job in &mut jobs {
            while job.ended_at.is_none() {
                *job = through_restarts(|| client.wait_for_job(&job.id, Duration::from_secs(60)))?;
            }
            if is_failure(job.outcome) {
                output::note(format_args!("{} {}", job.id, job_summary(job)));
                if job.array.is_some() {
                    failed_members(&client, job)?.iter().for_each(|line| output::note(format_args!("  {line}")));
                }
            }
        }
        let status = jobs.iter().find(|job| is_failure(job.outcome)).map_or(0, status_of_failure);
        if connection.json {
            output::json_list("allocations", expand::last_attempts(&client, jobs))?;
        }
        Ok(ExitCode::from(status))
    }
}

/// Never 0, although a job that was ended may well have exited with that.
fn status_of_failure(job: &Job) -> u8 {
    job.exit_code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).max(1)
}

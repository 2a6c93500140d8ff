//! From jobs to their members, and to their attempts.

use std::iter;

use crate::client::{Client, Error};
use crate::wire::{Allocation, Job, JobFilter};

/// The jobs, with each array replaced by those of its members that fit the filter.
pub(super) fn with_members(
    client: &Client,
    jobs: impl IntoIterator<Item = Result<Job, Error>>,
    filter: JobFilter,
) -> impl Iterator<Item = Result<Job, Error>> {
    jobs.into_iter().flat_map(move |job| -> Box<dyn Iterator<Item = _>> {
        match job {
            Ok(job) if job.array.is_some() => Box::new(client.all_members(&job.id, filter.clone())),
            other => Box::new(iter::once(other)),
        }
    })
}

/// The last attempt of each job, and of each member of an array.
pub(super) fn last_attempts(client: &Client, jobs: Vec<Job>) -> impl Iterator<Item = Result<Allocation, Error>> {
    with_members(client, jobs.into_iter().map(Ok), JobFilter::default())
        .filter_map(|job| job.map(|mut job| job.attempts.pop()).transpose())
}

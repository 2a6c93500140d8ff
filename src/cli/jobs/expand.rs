//! The agent's lists, read one page at a time.

use std::iter;

use crate::cli::connect::when_ready;
use crate::client::{Client, Error};
use crate::wire::{Allocation, AllocationFilter, AllocationId, Job, JobFilter, State};

const PAGE_SIZE: usize = 1000;

/// The items of all pages. `fetch` takes the `next` of the page before. It ends after an error.
fn paged<Item, Next>(
    fetch: impl Fn(Option<Next>) -> Result<(Vec<Item>, Option<Next>), Error>,
) -> impl Iterator<Item = Result<Item, Error>> {
    let (mut next, mut is_done) = (None, false);
    let pages = iter::from_fn(move || {
        if is_done {
            return None;
        }
        let items: Vec<Result<Item, Error>> = match fetch(next.take()) {
            Ok((items, following)) => {
                next = following;
                items.into_iter().map(Ok).collect()
            }
            Err(error) => vec![Err(error)],
        };
        is_done = next.is_none();
        Some(items)
    });
    pages.flatten()
}

/// The filter's `limit` is the size of a page.
pub(super) fn jobs(client: &Client, filter: JobFilter) -> impl Iterator<Item = Result<Job, Error>> {
    paged(move |after| {
        let filter = JobFilter { after, limit: filter.limit.or(Some(PAGE_SIZE)), ..filter.clone() };
        when_ready(|| client.jobs(&filter)).map(|page| (page.jobs, page.next))
    })
}

/// The filter's `limit` is the size of a page.
pub(super) fn members(
    client: &Client,
    array: AllocationId,
    filter: JobFilter,
) -> impl Iterator<Item = Result<Job, Error>> {
    paged(move |after| {
        let filter = JobFilter { after, limit: filter.limit.or(Some(PAGE_SIZE)), ..filter.clone() };
        when_ready(|| client.members(&array, &filter)).map(|page| (page.jobs, page.next))
    })
}

pub(super) fn allocations(
    client: &Client,
    filter: AllocationFilter,
) -> impl Iterator<Item = Result<Allocation, Error>> {
    paged(move |after| {
        let filter = AllocationFilter { after, limit: Some(PAGE_SIZE), ..filter.clone() };
        when_ready(|| client.allocations(&filter)).map(|page| (page.allocations, page.next))
    })
}

/// The jobs, with each array replaced by those of its members that fit the filter.
pub(super) fn with_members(
    client: &Client,
    jobs: impl IntoIterator<Item = Result<Job, Error>>,
    filter: JobFilter,
) -> impl Iterator<Item = Result<Job, Error>> {
    jobs.into_iter().flat_map(move |job| -> Box<dyn Iterator<Item = _>> {
        match job {
            Ok(job) if job.array.is_some() => Box::new(members(client, job.id, filter.clone())),
            other => Box::new(iter::once(other)),
        }
    })
}

/// The last attempt of each job, and of each member of an array.
pub(super) fn last_attempts(client: &Client, jobs: Vec<Job>) -> impl Iterator<Item = Result<Allocation, Error>> {
    with_members(client, jobs.into_iter().map(Ok), JobFilter::default())
        .filter_map(|job| job.map(|mut job| job.attempts.pop()).transpose())
}

/// The allocations that have their GPUs. That costs nothing for the queue's length.
pub(in crate::cli) fn active(client: &Client) -> Result<Vec<Allocation>, Error> {
    let in_state =
        |state: State| client.allocations(&AllocationFilter { state: Some(state), ..AllocationFilter::default() });
    let (mut found, releasing) = (in_state(State::Active)?.allocations, in_state(State::Releasing)?.allocations);
    found.retain(|one| releasing.iter().all(|later| later.id != one.id));
    Ok([found, releasing].concat())
}

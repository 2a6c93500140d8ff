//! From what a user calls a job to its allocations.

use anyhow::{Result, anyhow, bail};

use crate::cli::connect::when_ready;
use crate::cli::output;
use crate::client::{self, Client};
use crate::wire::{Allocation, AllocationFilter, Code, State};

const PAGE: usize = 1000;

/// Every page of a list.
pub(super) fn all(client: &Client, filter: &AllocationFilter) -> Result<Vec<Allocation>, client::Error> {
    let (mut filter, mut found) = (AllocationFilter { limit: Some(PAGE), ..filter.clone() }, Vec::new());
    loop {
        let page = when_ready(|| client.allocations(&filter))?;
        found.extend(page.allocations);
        filter.after = page.next;
        if filter.after.is_none() {
            return Ok(found);
        }
    }
}

/// Those that have their GPUs. That costs nothing for the queue's length.
pub(in crate::cli) fn active(client: &Client) -> Result<Vec<Allocation>, client::Error> {
    let in_state =
        |state: State| client.allocations(&AllocationFilter { state: Some(state), ..AllocationFilter::default() });
    let (mut found, releasing) = (in_state(State::Active)?.allocations, in_state(State::Releasing)?.allocations);
    found.retain(|one| releasing.iter().all(|later| later.id != one.id));
    Ok([found, releasing].concat())
}

/// Live and released ones, the oldest first.
pub(super) fn with_ended(client: &Client, filter: &AllocationFilter) -> Result<Vec<Allocation>, client::Error> {
    let live = all(client, filter)?;
    let ended = all(client, &AllocationFilter { state: Some(State::Released), ..filter.clone() })?;
    // One that has ended meanwhile is in both.
    let mut found = [ended, live].concat();
    found.sort_by(|a, b| (a.created_at, &a.id).cmp(&(b.created_at, &b.id)));
    found.dedup_by(|later, earlier| later.id == earlier.id);
    Ok(found)
}

/// The allocation with this id. Or else the caller's with this name: the newest with the rest of its array, and all
/// that have not ended. Or else the only one, or the only array, whose id starts like this. The oldest comes first.
pub(super) fn find(client: &Client, job: &str) -> Result<Vec<Allocation>> {
    if let Ok(id) = job.parse() {
        match when_ready(|| client.allocation(&id)) {
            Err(error) if error.code() == Some(Code::NotFound) => {}
            found => return Ok(vec![found?]),
        }
    }
    let array = |one: &Allocation| one.request.array.as_ref().map(|array| array.id.clone());
    let mut named =
        with_ended(client, &AllocationFilter { mine: true, name: Some(job.into()), ..AllocationFilter::default() })?;
    if let Some(newest) = named.last().cloned() {
        named.retain(|one| {
            one.state != State::Released
                || one.id == newest.id
                || (array(one).is_some() && array(one) == array(&newest))
        });
        return Ok(named);
    }
    let by_prefix = AllocationFilter { id_prefix: Some(job.into()), ..AllocationFilter::default() };
    let found = if job.is_empty() { Vec::new() } else { with_ended(client, &by_prefix)? };
    match &found[..] {
        [] => Err(output::hint(
            anyhow!("no job has the id {job}, and none of yours has that name"),
            "list your jobs: gpufence jobs",
        )),
        [first, second, ..] if found.iter().any(|one| array(one).as_deref() != Some(job)) => {
            bail!(
                "{job:?} is the start of {} ids, such as {} and {}; give more of it",
                found.len(),
                first.id,
                second.id
            )
        }
        _ => Ok(found),
    }
}

/// Of several with one name, the newest that runs, or else the newest.
pub(in crate::cli) fn find_one(client: &Client, job: &str) -> Result<Allocation> {
    let found = find(client, job)?;
    let count = found.len();
    let one = found.into_iter().max_by_key(|one| one.state == State::Active).expect("none is an error");
    if count > 1 {
        output::note(format_args!("{count} jobs are called {job}; this is {}", one.id));
    }
    Ok(one)
}

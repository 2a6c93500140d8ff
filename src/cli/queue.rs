//! Waiting in line.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, bail};

use super::connect::{through_restarts, when_ready};
use super::{jobs, output};
use crate::client::{self, Client};
use crate::wire::{self, Allocation, AllocationId, Code, Request, State};

/// Asks, and returns the allocation once it is active. While it waits, it says why.
pub(super) fn wait_for_grant(client: &Client, id: &AllocationId, request: &Request) -> Result<Allocation> {
    let mut allocation = when_ready(|| client.allocate(id, request)).map_err(|error| match error.code() {
        Some(Code::InsufficientGpus) => {
            output::hint(error, "to wait in the queue, use run without --no-wait, or allocate with --queue")
        }
        _ => error.into(),
    })?;
    let mut told = String::new();
    while allocation.state == State::Queued {
        // Only the wait itself has to succeed.
        if let Ok(news) = describe(client, &allocation)
            && news != told
        {
            output::note(&news);
            told = news;
        }
        allocation = through_restarts(|| client.wait(id, State::Active, Duration::from_secs(2)))?;
    }
    if allocation.state != State::Active {
        let why = allocation.release_detail.unwrap_or_else(|| "The processes that it was for have ended.".into());
        bail!("{id} never started. {why}");
    }
    Ok(allocation)
}

fn describe(client: &Client, waiting: &Allocation) -> Result<String, client::Error> {
    let mut held: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for other in client.active_allocations()?.iter().filter(|other| !other.gpus.is_empty()) {
        let holder = format!("{} ({})", other.owner.as_deref().map_or("adopted", output::owner), other.id);
        held.entry(holder).or_default().extend(other.gpus.iter().map(|gpu| gpu.index.to_string()));
    }
    let holders = held.iter().map(|(holder, indexes)| format!("{holder} has GPU {}", indexes.join(",")));
    let gpus = client.gpus()?.gpus;
    let withheld = gpus
        .iter()
        .filter_map(|gpu| Some(format!("GPU {} is {}", gpu.index, wire::word(gpu.withheld.first()?.reason))));
    let reasons: Vec<String> = holders.chain(withheld).take(16).collect();
    let reasons = if reasons.is_empty() { String::new() } else { format!(" At present, {}.", reasons.join("; ")) };
    let position = waiting.queue_position.unwrap_or(1);
    Ok(format!("gpufence: {} is queued at position {position}: {}.{reasons}", waiting.id, jobs::why_it_waits(waiting)))
}

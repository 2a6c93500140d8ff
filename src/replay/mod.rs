//! Running a trace of jobs through the ledger, on a simulated clock and a host on which nothing fails.

mod host;
#[cfg(test)]
mod tests;
mod trace;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::model::{Owner, Policy, words};
use host::Host;
pub(crate) use trace::{Job, read};

/// For each job, in the trace's order: when it starts, or why it is refused. A job runs for all of its time,
/// even beyond its limit, since the trace says that it did.
pub(crate) fn run(jobs: &[Job], gpus: u32, mut policy: Policy) -> Result<Vec<Result<Duration, String>>> {
    for job in jobs {
        let needs = words::gpus(job.gpus as usize);
        ensure!(job.gpus <= gpus, "the job in line {} needs {needs}, and --gpus is {gpus}", job.line);
    }
    // The trace's users are not this host's.
    policy.overrides.iter_mut().for_each(|entry| entry.number = None);
    let mut uids: BTreeMap<&str, u32> = BTreeMap::new();
    let mut arrivals: Vec<usize> = (0..jobs.len()).collect();
    arrivals.sort_by_key(|number| jobs[*number].submit);
    let mut arrivals = arrivals.into_iter().peekable();
    let mut ends: BinaryHeap<Reverse<(Duration, usize)>> = BinaryHeap::new();
    let (mut host, mut outcomes) = (Host::new(gpus, policy), vec![Err("it never starts".to_owned()); jobs.len()]);
    loop {
        let next_end = ends.peek().map(|Reverse((at, _))| *at);
        let now = if let Some(number) = arrivals.next_if(|number| next_end.is_none_or(|end| jobs[*number].submit < end))
        {
            let (job, next_uid) = (&jobs[number], uids.len() as u32 + 1);
            let owner = Owner::user(*uids.entry(&job.user).or_insert(next_uid), &job.user, Vec::new());
            if let Err(refusal) = host.submit(number, job, owner) {
                outcomes[number] = Err(refusal.detail);
            }
            job.submit
        } else if let Some(Reverse((at, number))) = ends.pop() {
            host.end(number, at);
            at
        } else {
            return Ok(outcomes);
        };
        for number in host.started.drain(..) {
            outcomes[number] = Ok(now);
            ends.push(Reverse((now + jobs[number].run, number)));
        }
    }
}

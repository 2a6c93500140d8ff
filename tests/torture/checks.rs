//! What must hold while the agent is dead, after each restart, and at the end.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use crate::GPUS;
use crate::job::{DEADLINE, Job, Kind, Step};
use crate::operator::Operator;
use crate::support::{Host, Value, json, minors};
use crate::worker::Worker;

pub fn while_dead(host: &Host, workers: &mut [Worker]) {
    assert!(!host.log().contains("panicked"), "the agent panicked");
    let mut jobs: Vec<&mut Job> = workers.iter_mut().filter_map(|worker| worker.job.as_mut()).collect();
    for cgroup in cgroups(host) {
        let is_live = |job: &&mut Job| job.id == cgroup && job.seen["state"] != "released";
        assert!(jobs.iter().any(is_live), "the cgroup {cgroup} is left over");
    }
    let mut holders = BTreeMap::new();
    for job in &mut jobs {
        for gpu in gpus_behind_fence(host, job) {
            let other = holders.insert(gpu, job.id.clone());
            assert_eq!(other, None, "two jobs can open GPU {gpu}, and one is {}", job.id);
        }
    }
}

/// Checks that a job's process is alive, where it was said to be, and fenced. Returns the GPUs that it holds.
fn gpus_behind_fence(host: &Host, job: &mut Job) -> Vec<u32> {
    let Some(process) = &mut job.process else { return Vec::new() };
    // The place comes first: a process that is killed meanwhile leaves its cgroup, and then gives no answer.
    let place = if job.kind == Kind::Exits && job.was_told_to_end { None } else { process.allocation(host) };
    let Some(open) = process.opens() else {
        assert!(job.may_have_ended(), "the process of {} was killed: {}", job.id, job.seen);
        return Vec::new();
    };
    let expected_place = (job.kind != Kind::Attached).then(|| job.id.clone());
    assert!(place == expected_place || (place.is_none() && !job.is_inside), "{} is in {place:?}", job.id);
    let mut granted = if job.granted.is_some() { minors(&job.seen) } else { Vec::new() };
    granted.sort_unstable();
    if place.is_none() && !job.is_inside {
        // An attach that got no answer may be half done.
        let kept = if job.steps[0] == Step::Attach { granted } else { (0..GPUS.len() as u32).collect() };
        assert!(kept.iter().all(|gpu| open.contains(gpu)), "{} is not inside, and opens only {open:?}", job.id);
        return Vec::new();
    }
    assert_eq!(json!(open.len()), job.request["gpu_count"], "{} opens {open:?}", job.id);
    assert!(job.granted.is_none() || open == granted, "{} opens {open:?}: {}", job.id, job.seen);
    open
}

pub fn after_restart(host: &Host, workers: &mut [Worker], operator: &Operator, restarted: Instant) {
    let list = host.get("/v1/allocations");
    let all = list["allocations"].as_array().unwrap();
    let held: Vec<u32> = all.iter().flat_map(minors).collect();
    assert_eq!(held.len(), BTreeSet::from_iter(&held).len(), "a GPU has two owners: {list}");
    // One that has left the queue and is not yet active has position 1, beside the first that still waits.
    let is_starting = |one: &Value| one["waiting"]["detail"] == "its turn has come, and it is starting";
    let mut queue: Vec<&Value> =
        all.iter().filter(|one| !one["queue_position"].is_null() && !is_starting(one)).collect();
    queue.sort_by_key(|one| one["queue_position"].as_u64());
    let arrival = |one: &&Value| one["created_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap();
    assert!(
        queue.is_sorted_by_key(|one| (Reverse(one["priority"].as_i64()), arrival(one))),
        "the queue is out of order: {list}"
    );

    let mut live: BTreeMap<&str, &Value> = all.iter().map(|one| (one["id"].as_str().unwrap(), one)).collect();
    let withheld = operator.withheld();
    for worker in workers {
        if let Some(ended) = worker.ended.take() {
            assert_eq!(host.allocation(&ended.id), ended.seen, "a released record has changed");
        }
        let Some(job) = &mut worker.job else { continue };
        match live.remove(job.id.as_str()) {
            Some(allocation) => job.observe(allocation.clone()),
            // A request that got no answer may have left nothing.
            None if job.seen.is_null() => continue,
            None => job.observe(host.allocation(&job.id)),
        }
        withheld.check(job);
        let is_overdue = job.kind == Kind::TimeLimited && job.granted.is_some_and(|at| at + DEADLINE < restarted);
        assert!(!is_overdue || job.seen["state"] != "active", "a restart has extended a time limit: {}", job.seen);
    }
    assert!(live.is_empty(), "an allocation is left over: {live:?}");
    operator.check_after_restart(host);
}

pub fn nothing_is_left(host: &Host) {
    assert_eq!(host.get("/v1/allocations")["allocations"], json!([]));
    assert_eq!(cgroups(host), Vec::<String>::new());
    assert_eq!(host.get("/v1/node")["warnings"], json!([]));
}

/// Says what the run has covered. One of the default length or more must have covered every kind of job.
pub fn report(host: &Host, workers: &[Worker], operator: &Operator, kills: u64, each: Duration) {
    let mut completed: BTreeMap<Kind, usize> = BTreeMap::new();
    for (kind, count) in workers.iter().flat_map(|worker| &worker.completed) {
        *completed.entry(*kind).or_default() += count;
    }
    let answers: usize = workers.iter().map(|worker| worker.answers).sum();
    let waited: usize = workers.iter().map(|worker| worker.waited).sum();
    let (mode, &Operator { faults, cordons, reservations, .. }) = (host.mode, operator);
    println!(
        "{mode:?}: {kills} kills of {each:.0?} each, {answers} answers, {faults} faults, {cordons} cordons, {reservations} reservations"
    );
    println!("{mode:?}: jobs {completed:?}, of which {waited} waited in the queue");
    assert!(
        kills < 100 || (completed.len() == Kind::COUNT && waited > 0 && faults + cordons > 0),
        "the run covered too little"
    );
}

fn cgroups(host: &Host) -> Vec<String> {
    let entries = fs::read_dir(&host.root).unwrap().map(Result::unwrap);
    let folders = entries.filter(|entry| entry.file_type().unwrap().is_dir());
    folders.map(|folder| folder.file_name().into_string().unwrap()).collect()
}

//! Submitted jobs, in arrays and chains, through kills of the agent and its helpers, a full disk, a missing folder and
//! a silent name service. Some are held, retried, continued, requeued and told of, and they depend on each other in every
//! way. Each has to run as often as it may, with the right outcome, and usage has to equal their sum.
//!
//! `GPUFENCE_JOBS` is the number of jobs on each cgroup version.

mod faults;
mod sent;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use fastrand::Rng;

use crate::support::{Host, Value, eventually, on_both_versions};
use crate::{cap, number};
use faults::{Fault, Faults, SmallDisk};
use sent::Sent;

on_both_versions!(no_fault_of_the_host_loses_or_misreports_a_job);

/// More are submitted whenever fewer wait.
const LEAST_WAITING: u64 = 60;

fn no_fault_of_the_host_loses_or_misreports_a_job(host: Host) {
    let (jobs, seed) = (number("GPUFENCE_JOBS", 300), number("GPUFENCE_SEED", 1));
    println!("{:?}: GPUFENCE_SEED={seed}", host.mode);
    let (mut chance, _cap) = (Rng::with_seed(seed), cap::Cap::enter(&host));
    let mut host = host;
    let disk = SmallDisk::mount(&host);
    for folder in ["home", "marks"] {
        fs::create_dir(host.dir.join(folder)).unwrap();
        fs::set_permissions(host.dir.join(folder), fs::Permissions::from_mode(0o777)).unwrap();
    }
    host.public_binary();
    let mut faults = Faults::new(&mut host, disk);

    let (mut all, mut counts) = (Vec::<Sent>::new(), BTreeMap::<Fault, u32>::new());
    loop {
        let is_all_sent = all.iter().map(Sent::size).sum::<u64>() >= jobs;
        let waiting = host.get("/v1/queue?limit=1")["waiting"].as_u64().unwrap();
        if is_all_sent && waiting == 0 {
            break;
        }
        let count = if is_all_sent || waiting >= LEAST_WAITING { 0 } else { chance.usize(1..4) };
        let first_new = all.len();
        (0..count).for_each(|_| all.push(Sent::new(&all, &mut chance)));
        // Each kind comes round in turn, and often another comes on top of it.
        let kinds = [
            Fault::ALL[counts.values().sum::<u32>() as usize / 2 % Fault::ALL.len()],
            *chance.choice(&Fault::ALL).unwrap(),
        ];
        for fault in kinds {
            faults.begin(&mut host, fault);
            *counts.entry(fault).or_default() += 1;
            std::thread::sleep(Duration::from_millis(chance.u64(0..80)));
        }
        // A submit may be refused meanwhile. The same request again has to work afterwards, whatever came of it.
        all[first_new..].iter().for_each(|sent| _ = sent.submit(&host));
        faults.end_all(&host);
        all[first_new..].iter().for_each(|sent| eventually("a submit to be accepted", || sent.submit(&host)));
        std::thread::sleep(Duration::from_millis(chance.u64(100..500)));
    }

    wait_until_all_have_ended(&host);
    for sent in all.iter_mut().take(3) {
        sent.requeue_failed(&host);
        faults.begin(&mut host, Fault::AgentKilled);
    }
    wait_until_all_have_ended(&host);
    let outcomes = sent::check_all(&host, &all, &faults.unsupervised);
    check_usage(&host);
    println!("{:?}: {outcomes:?} after {counts:?}", host.mode);
    assert!(outcomes["succeeded"] > 0 && outcomes["failed"] > 0 && counts.len() == Fault::ALL.len());
    eventually("every GPU to be free", || host.free().len() == 8);
}

fn wait_until_all_have_ended(host: &Host) {
    let is_over = |job: &Value| job["ended_at"].is_string() && job["notice"]["state"] != "due";
    eventually("every job to end", || host.get("/v1/jobs?limit=1000")["jobs"].as_array().unwrap().iter().all(is_over));
}

fn check_usage(host: &Host) {
    let (mut expected, mut after) = (BTreeMap::<String, f64>::new(), String::new());
    loop {
        let page = host.get(&format!("/v1/allocations?state=released&limit=1000{after}"));
        for one in page["allocations"].as_array().unwrap() {
            *expected.entry(one["owner"].as_str().unwrap().into()).or_default() +=
                one["stats"]["gpu_seconds"].as_f64().unwrap();
        }
        let Value::String(next) = &page["next"] else { break };
        after = format!("&after={next}");
    }
    let usage = host.get("/v1/usage");
    assert_eq!(usage["usage"].as_array().unwrap().len(), expected.len());
    for row in usage["usage"].as_array().unwrap() {
        let sum = expected[row["key"].as_str().unwrap()];
        // Each job's figure is rounded to the microsecond.
        assert!((row["gpu_seconds"].as_f64().unwrap() - sum).abs() < 0.05, "its jobs add up to {sum}: {row}");
    }
}

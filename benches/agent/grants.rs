//! A grant and a release of 2 of 8 GPUs, over the socket.

use std::path::{Path, PathBuf};

use crate::line::{Line, fill, wear};
use crate::report::{Report, Samples};
use crate::support::{Host, json};
use crate::{Bench, floor};

/// Together they last several reconcile intervals.
const TURNS: usize = 50;
const EACH_TURN: usize = 100;

pub fn beside_the_kernel(bench: &Bench, report: &mut Report) {
    let mut declared = bench.host();
    declared.start();
    let (discovered, _machine) = bench.nvidia_host();
    let most = if bench.v1 { 10.0 } else { 5.0 };
    let mut agents = vec![("grant and release / bare system calls", Some(most), declared)];
    if bench.v1 {
        agents.push(("  with only the devices hierarchy", None, with_one_hierarchy(bench)));
    }
    // Much of the difference is the stand-in's own time, so this has no target.
    agents.push(("  with links, and NVML asked at each release", None, discovered));
    let mut times: Vec<[Samples; 2]> = agents.iter().map(|_| Default::default()).collect();
    let bare: Vec<Vec<PathBuf>> = agents.iter().map(|(_, _, host)| bare_folders(host)).collect();
    for _ in 0..bench.sized(TURNS) {
        for (((_, _, host), [ours, floor]), folders) in agents.iter().zip(&mut times).zip(&bare) {
            floor.time(EACH_TURN, || floor::fence_and_remove(host.mode, folders));
            turn(host, ours);
        }
    }
    for ((what, most, _), [ours, floor]) in agents.iter().zip(&times) {
        report.ratio(what, ours.median(), floor.median(), *most);
    }
}

fn with_one_hierarchy(bench: &Bench) -> Host {
    let mut host = bench.host();
    let table = host.dir.join("mtab");
    host.set(json!({"cgroups": {"mtab": table}})).start();
    host
}

/// A folder beside the agent's hierarchy, in each mount where an allocation has one.
fn bare_folders(host: &Host) -> Vec<PathBuf> {
    let allocation = host.grant_gpus("sample", 0);
    host.release("sample");
    let files = allocation["cgroup"]["procs_files"].as_array().unwrap().iter();
    files.map(|file| Path::new(file.as_str().unwrap()).ancestors().nth(3).unwrap().join("bare")).collect()
}

pub fn when_full(bench: &Bench, report: &mut Report) {
    let [mut empty, mut full] = [bench.host(), bench.host()];
    empty.start();
    full.start();
    wear(&full, bench.sized(100_000));
    fill(&full, bench.sized(4000));
    let (mut when_empty, mut when_full) = Default::default();
    for _ in 0..bench.sized(TURNS) {
        turn(&empty, &mut when_empty);
        turn(&full, &mut when_full);
    }
    report.ratio("the same with 4,000 live and 100,000 kept / empty", when_full.median(), when_empty.median(), 1.5);
    report.note("  p99", &format!("{:.2?} / {:.2?}", when_full.percentile(99), when_empty.percentile(99)));
}

fn turn(host: &Host, samples: &mut Samples) {
    let mut line = Line::to(host);
    samples.time(EACH_TURN, || line.grant_and_release());
}

//! What an idle agent costs, and whether use makes it grow.

use std::fs;
use std::time::{Duration, Instant};

use procfs::process::Process;

use crate::Bench;
use crate::line::wear;
use crate::report::Report;
use crate::support::{Host, json};

const IDLE_MILLISECONDS: usize = 30_000;
/// Past the 100,000 that are kept.
const TO_FILL: usize = 120_000;
const MIB: f64 = (1 << 20) as f64;

pub fn idle_and_worn(bench: &Bench, report: &mut Report) {
    let (host, _machine) = bench.nvidia_host();
    for n in 0..8 {
        // As `gpufence run` asks, which has the agent watch for each job's end.
        host.grant(&format!("job-{n}"), json!({"gpu_count": 1, "pids": [host.sleeper()], "release_when_empty": true}));
    }
    let (began, before) = (Instant::now(), processor_time(&host));
    std::thread::sleep(Duration::from_millis(bench.sized(IDLE_MILLISECONDS) as u64));
    let after = processor_time(&host);
    let [own, library] = [0, 1].map(|n| 100.0 * (after[n] - before[n]).as_secs_f64() / began.elapsed().as_secs_f64());
    report.amount("idle with 8 jobs: processor", own, "% of a core", 0.2);
    report.note("  and on the thread of the stand-in for NVML", &format!("{library:.2} % of a core"));
    report.amount("  resident", resident_mib(&host), "MiB", 24.0);
    drop(host);

    let mut host = bench.host();
    host.start();
    let measure = |grants: usize| {
        wear(&host, bench.sized(grants));
        [resident_mib(&host), stored_mib(&host), descriptors(&host) as f64]
    };
    let (full, worn) = (measure(TO_FILL), measure(bench.growth));
    report.note("with retention full", &format!("{:.1} MiB resident, {:.1} MiB stored", full[0], full[1]));
    // An allocator's free lists, and the slack in an index's pages, come and go by this much.
    report.amount(
        &format!("  growth over {} grants: resident", bench.sized(bench.growth)),
        worn[0] - full[0],
        "MiB",
        1.0,
    );
    report.amount("  stored", worn[1] - full[1], "MiB", 2.0);
    report.amount("  descriptors", worn[2] - full[2], "more", 0.0);
}

fn process(host: &Host) -> Process {
    Process::new(host.agent_pid() as i32).unwrap()
}

/// Of the agent without its NVML thread, and of that thread. The stand-in reads a file at every call.
fn processor_time(host: &Host) -> [Duration; 2] {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(host.agent_pid() as i32)).unwrap();
    let nvml = process(host).tasks().unwrap().flatten().find(|thread| thread.stat().unwrap().comm == "nvml").unwrap();
    let library = Duration::from_nanos(nvml.schedstat().unwrap().sum_exec_runtime);
    [Duration::from(clock.now().unwrap()) - library, library]
}

/// The fewest in a while: connections close a moment after their callers, and each round opens some files.
fn descriptors(host: &Host) -> usize {
    let count = |_| {
        std::thread::sleep(Duration::from_millis(10));
        process(host).fd_count().unwrap()
    };
    (0..20).map(count).min().unwrap()
}

pub fn resident_mib(host: &Host) -> f64 {
    process(host).status().unwrap().vmrss.unwrap() as f64 / 1024.0
}

fn stored_mib(host: &Host) -> f64 {
    let files = fs::read_dir(host.dir.join("state")).unwrap();
    files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() as f64 / MIB
}

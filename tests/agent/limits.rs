//! CPU and memory limits, and the other hierarchies that a job joins. The guest tests show that
//! the limits bind, on v2 too.

use std::fs;
use std::path::Path;

use crate::support::*;

on_both_versions!(limits_are_set_and_joined_only_where_they_apply, a_job_leaves_its_launchers_unit);

fn number(file: impl AsRef<Path>) -> i64 {
    fs::read_to_string(file).unwrap().trim().parse().unwrap()
}

fn has(cgroup: &Path, pid: u32) -> bool {
    fs::read_to_string(cgroup.join("cgroup.procs")).unwrap().lines().any(|line| line == pid.to_string())
}

fn limits_are_set_and_joined_only_where_they_apply(mut host: Host) {
    let (Some(cpu), Some(memory)) = (host.add_hierarchy("cpu"), host.add_hierarchy("memory")) else { return };
    host.set(json!({"cgroups": {"strict_cpu": true}})).start();
    let job = host.sleeper();
    let limited = host.grant("a", json!({"gpu_count": 1, "cpus": 12, "memory_mib": 64, "pids": [job]}));
    assert_eq!(limited["enforced"], json!({"devices": true, "cpu": true, "memory": true, "gpu_memory": false}));
    assert_eq!([number(cpu.join("a/cpu.shares")), number(cpu.join("a/cpu.cfs_quota_us"))], [12 * 1024, 1_200_000]);
    assert_eq!(number(memory.join("a/memory.limit_in_bytes")), 64 << 20);
    assert!(has(&cpu.join("a"), job) && has(&memory.join("a"), job));
    assert_eq!(host.grant_gpus("plain", 1)["cgroup"]["procs_files"].as_array().unwrap().len(), 1);
    assert_eq!(
        host.get("/v1/node")["available"],
        json!({"gpus": 6, "cpus": 4.0, "memory_mib": 65472, "gpu_memory_mib": 0})
    );

    host.set(json!({"cgroups": {"cpu_percent": 50}})).restart();
    assert_eq!([number(cpu.join("cpu.cfs_quota_us")), number(cpu.join("a/cpu.cfs_quota_us"))], [800_000, 600_000]);
    assert_eq!(host.grant_gpus("capped", 1)["enforced"]["cpu"], true);
    host.set(json!({"cgroups": {"cpu_percent": 100, "strict_cpu": false}})).restart();
    assert_eq!([number(cpu.join("cpu.cfs_quota_us")), number(cpu.join("a/cpu.cfs_quota_us"))], [-1, -1]);

    host.call("DELETE", "/v1/allocations/a?kill=true", Value::Null);
    host.becomes("a", "released");
    assert!(!cpu.join("a").exists() && !memory.join("a").exists());
}

#[test]
fn a_memory_limit_reaches_the_cgroups_below_where_that_is_not_the_default() {
    let mut host = Host::mock();
    let reach = host.dir.join("memory/jobs/a/memory.use_hierarchy");
    host.start();
    write(&reach, "0\n");
    host.grant("a", json!({"gpu_count": 1, "memory_mib": 64}));
    assert_eq!(number(reach), 1);
}

fn a_job_leaves_its_launchers_unit(mut host: Host) {
    let others = if host.mode == Mode::V1 { vec!["name=systemd", "", "freezer"] } else { vec!["name=systemd"] };
    let Some(folders) = others.into_iter().map(|name| host.add_hierarchy(name)).collect::<Option<Vec<_>>>() else {
        return;
    };
    host.start();
    let job = host.sleeper();
    host.grant("a", json!({"gpu_count": 1, "pids": [job]}));
    assert!(folders.iter().all(|folder| has(&folder.join("a"), job)));
    if let Some(freezer) = folders.get(2) {
        fs::write(freezer.join("a/freezer.state"), "FROZEN").unwrap();
    }
    host.call("DELETE", "/v1/allocations/a?kill=true", Value::Null);
    assert_eq!(host.wait(job), -9);
    host.becomes("a", "released");
    assert!(folders.iter().all(|folder| !folder.join("a").exists()));
}

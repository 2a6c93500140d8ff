//! What the real kernel denies, and what it does not.

use std::fs;

use crate::support::*;

on_both_versions!(
    every_other_gpu_is_denied_and_no_other_device,
    a_declared_gpu_closes_nothing_else_of_its_driver,
    fences_and_allocations_outlive_the_agent_and_its_store,
    switched_off_gpus_stay_denied,
    verify_reports_a_denial_from_above,
);

fn every_other_gpu_is_denied_and_no_other_device(mut host: Host) {
    host.set(json!({"gpus": {"limit": 6}})).start();
    let (a, none) = (host.grant_gpus("a", 2), host.grant_gpus("none", 0));
    let gpus = [&EIGHT[..], &["195:9", "226:128", "261:0"]].concat();
    assert_eq!(host.reachable(&a, &gpus), EIGHT[..2]);
    assert_eq!(host.reachable(&none, &gpus), [""; 0]);
    // A minor of each driver that the kernel has, chosen so that no real device is opened.
    let drivers = fs::read_to_string("/proc/devices").unwrap();
    let majors = drivers
        .lines()
        .skip(1)
        .take_while(|line| !line.is_empty())
        .filter(|line| !["nvidia", "drm", "accel"].iter().any(|gpu| line.contains(gpu)));
    let mut others: Vec<String> =
        majors.map(|line| format!("{}:1048570", line.split_whitespace().next().unwrap())).collect();
    others.extend(["195:255", "1:3", "1:9"].map(String::from));
    let others: Vec<&str> = others.iter().map(String::as_str).collect();
    assert_eq!(host.reachable(&a, &others), others);
    assert!(
        host.shell_in(&host.root.join("a"), r#"mknod "$1" c 195 5"#)
            .arg(host.dir.join("made"))
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(host.expect(200, "POST", "/v1/allocations/a/verify", Value::Null)["ok"], true);
}

fn a_declared_gpu_closes_nothing_else_of_its_driver(mut host: Host) {
    host.set(json!({"gpus": {"devices": ["1:200", "1:201"]}})).start();
    assert_eq!(
        host.reachable(&host.grant_gpus("a", 1), &["1:3", "1:200", "1:201", "1:202"]),
        ["1:3", "1:200", "1:202"]
    );
}

fn fences_and_allocations_outlive_the_agent_and_its_store(mut host: Host) {
    host.start();
    let job = host.sleeper();
    let before =
        [host.grant("busy", json!({"gpu_count": 2, "pids": [job], "labels": {"k": "v"}})), host.grant_gpus("idle", 3)];
    let store = host.dir.join("state/state.db");
    let disasters: [fn(&std::path::Path); 3] =
        [|_| {}, |store| fs::remove_dir_all(store.parent().unwrap()).unwrap(), |store| write(store, [7; 8192])];
    for disaster in disasters {
        host.crash();
        disaster(&store);
        let _ = fs::remove_file(host.dir.join("state/state.db-shm"));
        assert_eq!(host.reachable(&before[0], &EIGHT), EIGHT[..2]);
        host.start();
        assert_eq!(host.free(), [5, 6, 7]);
        assert_eq!([host.allocation("busy"), host.allocation("idle")], before);
        assert_eq!(host.reachable(&before[1], &EIGHT), EIGHT[2..5]);
        assert_eq!(host.status(job), None);
    }
}

fn switched_off_gpus_stay_denied(mut host: Host) {
    host.start();
    let running = host.grant_gpus("running", 1);
    host.set(json!({"gpus": {"enabled": false}})).restart();
    assert_eq!(host.reachable(&running, &EIGHT), EIGHT[..1]);
    assert_eq!(host.reachable(&host.grant_gpus("none", 0), &EIGHT), [""; 0]);
    assert!(
        host.refused("unsatisfiable", "PUT", "/v1/allocations/a", json!({"gpu_count": 1})).contains("gpus.enabled")
    );
}

fn verify_reports_a_denial_from_above(mut host: Host) {
    host.start();
    host.grant_gpus("a", 1);
    // Another agent's guard is somebody else's rule, on either version.
    let mut other = Host::real(host.mode).unwrap();
    other.set(json!({"cgroups": {"guard": [host.name_of(&host.scratch)]}})).start();
    let (status, table, _) = host.cli(&["verify", "a"]);
    assert_eq!(status, 1);
    assert!(
        table.lines().any(|line| line.split_whitespace().eq(["195:0", "allow", "deny"])) && table.contains("above it"),
        "{table}"
    );
}

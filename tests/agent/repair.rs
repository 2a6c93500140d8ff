//! Drift, and its repair.

use std::fs;
use std::path::Path;
use std::process::Stdio;

use crate::recovery::nvidia_card;
use crate::support::*;

on_both_versions!(
    a_changed_fence_is_repaired_and_counted,
    allocations_with_the_same_rules_keep_them_apart,
    a_repair_never_blocks_a_kept_device_or_opens_a_denied_one,
    a_driver_that_loads_later_opens_for_old_and_new_jobs,
    cgroups_that_come_and_go_are_noticed,
    nothing_leaks,
);

fn repairs(host: &Host) -> u64 {
    host.get("/v1/node")["repairs"].as_u64().unwrap()
}

/// Opens the fence as a runtime's update would.
pub fn open_fence(host: &Host, cgroup: &Path) {
    match host.mode {
        Mode::V2 => assert_eq!(strip_programs(cgroup), 1),
        _ => fs::write(cgroup.join("devices.allow"), "c 195:5 rw").unwrap(),
    }
}

fn a_changed_fence_is_repaired_and_counted(mut host: Host) {
    host.start();
    let (a, cgroup) = (host.grant_gpus("a", 2), host.root.join("a"));
    open_fence(&host, &cgroup);
    eventually("the repair", || repairs(&host) == 1);
    assert_eq!(host.reachable(&a, &EIGHT), EIGHT[..2]);
    xattr::remove(&cgroup, "trusted.gpufence.record").unwrap();
    eventually("the label", || repairs(&host) == 2);
    if host.mode == Mode::V1 {
        for (folder, rule) in [(&cgroup, "c 195:1 rw"), (&host.root, "c 1:* rwm")] {
            fs::write(folder.join("devices.deny"), rule).unwrap();
            eventually("the narrowed fence", || {
                host.expect(200, "POST", "/v1/allocations/a/verify", Value::Null)["ok"] == true
            });
            eventually("/dev/null", || fs::read_to_string(cgroup.join("devices.list")).unwrap().contains("c 1:* rwm"));
        }
    }
    host.lose_store();
    open_fence(&host, &cgroup);
    assert!(host.reachable(&a, &EIGHT).contains(&"195:5"));
    host.start();
    assert_eq!((host.reachable(&a, &EIGHT), host.allocation("a")), (EIGHT[..2].to_vec(), a));
    assert!(host.log().contains("repaired"));
}

fn allocations_with_the_same_rules_keep_them_apart(mut host: Host) {
    host.set(json!({"gpus": {"declared_memory_mib": 3000}})).start();
    let [a, b, c] = ["a", "b", "c"].map(|id| host.grant(id, json!({"gpu_count": 1, "share_mib": 1000})));
    open_fence(&host, &host.root.join("b"));
    assert_eq!(host.reachable(&a, &EIGHT), EIGHT[..1]);
    host.release("a");
    eventually("the repair", || repairs(&host) == 1);
    host.restart();
    assert_eq!([&b, &c].map(|share| host.reachable(share, &EIGHT)), [&EIGHT[..1]; 2]);
    assert_eq!(repairs(&host), 0);
}

fn a_repair_never_blocks_a_kept_device_or_opens_a_denied_one(mut host: Host) {
    host.set(json!({"gpus": {"devices": ["1:5", "1:7"]}, "cgroups": {"reconcile_interval_ms": 5}})).start();
    host.grant_gpus("a", 1);
    let (stop, going) = (host.dir.join("stop"), host.dir.join("going"));
    let script = r#": > "$2"; until [ -e "$1" ]; do : < /dev/null && : < /dev/zero && ! : < /dev/full || exit 1; done"#;
    let watcher = host.adopt(
        host.shell_in(&host.root.join("a"), script).args([&stop, &going]).stderr(Stdio::null()).spawn().unwrap(),
    );
    eventually("the loop", || going.exists());
    // More than the 64 programs that one cgroup can have.
    for round in 0..70 {
        let (before, draft) = (repairs(&host), host.dir.join("devices"));
        write(&draft, format!("Character devices:\n195 nvidia\n{} nvidia-caps\n{} other\n", 300 + round, 400 + round));
        fs::create_dir_all(host.dir.join("host/proc")).unwrap();
        fs::rename(draft, host.dir.join("host/proc/devices")).unwrap();
        eventually("the repair", || repairs(&host) > before);
    }
    write(stop, "");
    assert_eq!(host.wait(watcher), 0);
    assert_eq!(host.warnings().iter().filter(|code| *code == "repair_failed").count(), 0);
}

fn a_driver_that_loads_later_opens_for_old_and_new_jobs(mut host: Host) {
    host.set(json!({"gpus": {"devices": null}})).start();
    let old = host.grant_gpus("old", 0);
    let nested = host.root.join("old/nested");
    fs::create_dir(&nested).unwrap();
    nvidia_card(&host, 1, "GPU-00000001-1111-2222-3333-444444444444", 3);
    write(host.dir.join("host/proc/devices"), "Character devices:\n195 nvidia\n509 nvidia-uvm\n508 nvidia-caps\n");
    let devices = ["195:3", "509:0", "508:1"];
    eventually("the new driver", || host.free() == [0] && host.reachable_in(&nested, &devices) == ["509:0"]);
    assert_eq!(host.reachable(&old, &devices), ["509:0"]);
    assert_eq!(host.reachable(&host.grant_gpus("new", 1), &devices), ["195:3", "509:0"]);
    fs::remove_dir_all(host.dir.join("host/proc/driver")).unwrap();
    eventually("the GPU to be missed", || host.gpus()[0]["withheld"][0]["reason"] == "missing");
    assert_eq!((&host.allocation("new")["state"], host.reachable(&old, &devices)), (&json!("active"), vec!["509:0"]));
}

fn cgroups_that_come_and_go_are_noticed(mut host: Host) {
    host.start();
    host.grant_gpus("a", 8);
    fs::remove_dir(host.root.join("a")).unwrap();
    assert_eq!(host.becomes("a", "released")["release_reason"], "cgroup_gone");
    fs::remove_dir(&host.root).unwrap();
    assert_eq!(host.reachable(&host.grant_gpus("b", 1), &EIGHT), EIGHT[..1]);

    host.signal(host.agent_pid(), nix::sys::signal::Signal::SIGSTOP);
    ["empty", "stranger"].iter().for_each(|name| fs::create_dir(host.root.join(name)).unwrap());
    host.sleeper_in(&host.root.join("stranger"));
    host.signal(host.agent_pid(), nix::sys::signal::Signal::SIGCONT);
    assert_eq!(minors(&host.becomes("stranger", "active")).len(), 8);
    eventually("the empty one to go", || !host.root.join("empty").exists());
}

fn nothing_leaks(mut host: Host) {
    host.start();
    let count = |path: String| fs::read_dir(path).unwrap().count();
    let round = |n: u32| {
        let job = host.sleeper();
        host.grant(&format!("j{n}"), json!({"gpu_count": n % 8, "pids": [job]}));
        host.expect(200, "POST", &format!("/v1/allocations/j{n}/verify"), Value::Null);
        host.end(job);
        host.call("DELETE", &format!("/v1/allocations/j{n}"), Value::Null);
        host.becomes(&format!("j{n}"), "released");
    };
    round(0);
    // SQLite keeps the descriptor of a reader for the next one.
    host.get("/v1/allocations?state=released");
    // A program lives only as long as a cgroup or a descriptor holds it.
    let counts = || (count(format!("/proc/{}/fd", host.agent_pid())), count(host.root.display().to_string()));
    let before = counts();
    (1..30).for_each(round);
    eventually("descriptors and cgroups to go", || counts().0 <= before.0 && counts().1 == before.1);
}

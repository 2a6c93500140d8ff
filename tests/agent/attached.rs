//! Other managers' cgroups: attached ones, and the guard.

use std::fs;
use std::path::Path;

use crate::repair::open_fence;
use crate::support::*;

on_both_versions!(
    an_attached_cgroup_is_fenced_repaired_and_handed_back,
    some_cgroups_cannot_be_attached,
    a_cgroup_made_anew_is_not_the_one_being_released,
    the_guard_holds_until_it_is_lifted,
    teardown_refuses_while_an_agent_or_a_job_runs,
);

fn attach(host: &Host, id: &str, cgroup: &Path) -> (u16, Value) {
    host.call("POST", &format!("/v1/allocations/{id}/cgroups"), json!({"path": host.name_of(cgroup)}))
}

fn an_attached_cgroup_is_fenced_repaired_and_handed_back(mut host: Host) {
    let (theirs, later) = (host.scratch.join("theirs"), host.scratch.join("theirs/later"));
    fs::create_dir_all(theirs.join("child")).unwrap();
    let job = host.sleeper_in(&theirs.join("child"));
    host.start();
    host.grant("a", json!({"gpu_ids": ["3"]}));
    for _ in 0..2 {
        assert_eq!(attach(&host, "a", &theirs).1["cgroup"]["attached"], json!([host.name_of(&theirs)]));
    }
    fs::create_dir(&later).unwrap();
    let devices = ["195:0", "195:3", "195:5", "195:77", "195:255", "1:3"];
    assert_eq!(host.reachable_in(&later, &devices), ["195:3", "195:255", "1:3"]);
    open_fence(&host, &theirs);
    eventually("the repair", || host.reachable_in(&theirs, &devices) == ["195:3", "195:255", "1:3"]);
    host.lose_store();
    host.start();
    assert_eq!(host.expect(200, "POST", "/v1/allocations/a/verify", Value::Null)["ok"], true);
    host.call("DELETE", "/v1/allocations/a?kill=true", Value::Null);
    assert_eq!(host.wait(job), -9);
    host.becomes("a", "released");
    for cgroup in [theirs.join("child"), later] {
        assert_eq!(host.reachable_in(&cgroup, &devices), devices);
    }
    assert_eq!(xattr::list(&theirs).unwrap().count(), 0);
}

#[test]
fn on_v1_the_owners_rules_come_back_as_they_were() {
    let Some(mut host) = Host::real(Mode::V1) else { return };
    let [unit, narrow, container, privileged] =
        ["unit", "unit/narrow", "unit/container", "unit/privileged"].map(|name| host.scratch.join(name));
    for (cgroup, denied, allowed) in [
        (&unit, "c 195:6 rw", &[][..]),
        (&narrow, "c 195:1 rw", &[]),
        (&container, "a", &["c 1:3 rwm", "c 195:2 rw", "c 195:3 rw", "c 226:* rw"]),
        (&privileged, "a", &["c 1:* rwm", "c 195:0 rwm", "c 195:3 r", "c 261:* rwm", "c *:* m"]),
    ] {
        fs::create_dir(cgroup).unwrap();
        fs::write(cgroup.join("devices.deny"), denied).unwrap();
        allowed.iter().for_each(|rule| fs::write(cgroup.join("devices.allow"), rule).unwrap());
    }
    let devices = [&EIGHT[..], &["226:128", "261:0", "1:3"]].concat();
    let survey = |host: &Host| {
        [&unit, &narrow, &container, &privileged].map(|cgroup| {
            let mut list: Vec<String> =
                fs::read_to_string(cgroup.join("devices.list")).unwrap().lines().map(String::from).collect();
            list.sort();
            (list, host.reachable_in(cgroup, &devices))
        })
    };
    let before = survey(&host);
    host.start();
    for (n, top) in [&unit, &container].into_iter().enumerate() {
        let id = format!("a{n}");
        host.grant(&id, json!({"gpu_ids": ["3"]}));
        assert_eq!(attach(&host, &id, top).0, 200);
        assert_eq!(host.reachable_in(&container, &devices), ["195:3", "1:3"]);
        host.release(&id);
        assert_eq!(survey(&host), before);
    }
}

fn some_cgroups_cannot_be_attached(mut host: Host) {
    let [logins, taken, agents] = ["logins", "taken", "agents"].map(|name| host.scratch.join(name));
    [&logins, &taken, &agents].iter().for_each(|cgroup| fs::create_dir_all(cgroup.join("child")).unwrap());
    let guard = host.name_of(&logins);
    host.set(json!({"cgroups": {"guard": [guard]}})).start();
    host.grant_gpus("a", 1);
    host.grant_gpus("b", 1);
    assert_eq!(attach(&host, "b", &taken.join("child")).0, 200);
    for cgroup in [&host.scratch, &host.root.join("b"), &logins.join("child"), &taken] {
        assert_eq!(attach(&host, "a", cgroup).1["code"], "wrong_state", "{cgroup:?}");
    }
    fs::write(agents.join("child/cgroup.procs"), host.agent_pid().to_string()).unwrap();
    assert_eq!(attach(&host, "a", &agents).1["code"], "forbidden");
    for cgroup in [host.scratch.join("absent"), host.scratch.join("logins/../taken"), taken.join("cgroup.procs")] {
        assert_eq!(attach(&host, "a", &cgroup).1["code"], "invalid_request", "{cgroup:?}");
    }
}

fn a_cgroup_made_anew_is_not_the_one_being_released(mut host: Host) {
    let unit = host.scratch.join("theirs");
    fs::create_dir(&unit).unwrap();
    host.start();
    host.grant_gpus("first", 1);
    assert_eq!(attach(&host, "first", &unit).0, 200);
    let job = host.sleeper_in(&unit);
    host.expect(202, "DELETE", "/v1/allocations/first", Value::Null);
    host.crash();
    host.end(job);
    eventually("the unit's cgroup to go", || fs::remove_dir(&unit).is_ok());
    fs::create_dir(&unit).unwrap();
    let restarted = host.sleeper_in(&unit);
    host.start();
    host.becomes("first", "released");
    assert_eq!(host.status(restarted), None);
}

fn the_guard_holds_until_it_is_lifted(mut host: Host) {
    let (logins, late) = (host.scratch.join("user.slice"), host.scratch.join("late"));
    fs::create_dir(&logins).unwrap();
    let guards = [host.name_of(&logins), host.name_of(&late)];
    host.set(json!({"cgroups": {"guard": guards}})).start();
    let devices = ["195:0", "195:77", "226:128", "1:3"];
    assert_eq!(host.reachable_in(&logins, &devices), ["1:3"]);
    fs::create_dir_all(late.join("session")).unwrap();
    eventually("the late guard", || host.reachable_in(&late.join("session"), &devices) == ["1:3"]);
    let mut login = host.shell_in(&logins, r#""$1" run -- cat "$2""#);
    let said = login
        .arg(BIN)
        .arg(host.node("195:0"))
        .env("GPUFENCE_AGENT", host.dir.join("api.sock"))
        .output()
        .unwrap()
        .stderr;
    assert!(can_open(str::from_utf8(&said).unwrap()));

    host.lose_store();
    if host.mode == Mode::V1 {
        assert!(
            fs::write(logins.join("devices.allow"), "a").is_err(),
            "systemd resets the rules like this at each login"
        );
    }
    assert_eq!(host.reachable_in(&logins, &devices), ["1:3"]);
    host.set(json!({"cgroups": {"guard": [guards[0]]}})).start();
    assert_eq!(host.reachable_in(&late.join("session"), &devices), devices);
    host.crash();
    assert_eq!(host.cli(&["teardown", "--config", host.config().to_str().unwrap()]).0, 0);
    assert_eq!(host.reachable_in(&logins, &devices), devices);
    assert!(!host.root.exists() && fs::read_dir(&logins).unwrap().all(|entry| !entry.unwrap().path().is_dir()));
}

fn teardown_refuses_while_an_agent_or_a_job_runs(mut host: Host) {
    host.start();
    host.grant_gpus("idle", 1);
    host.grant("job", json!({"gpu_count": 1, "pids": [host.sleeper()]}));
    let config = host.config();
    assert!(host.cli(&["teardown", "--config", config.to_str().unwrap()]).2.contains("another agent is running"));
    host.crash();
    assert!(host.cli(&["teardown", "--config", config.to_str().unwrap()]).2.contains("a job is still running"));
    assert!(host.root.join("idle").exists());
}

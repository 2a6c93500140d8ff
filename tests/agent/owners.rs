//! An owner is a uid, whatever the name service says, and a scheduler ends no system process.

use std::fs;

use crate::support::*;

on_both_versions!(a_scheduler_cannot_kill_a_process_below_min_uid_in_an_adopted_cgroup);

/// Alice holds both GPUs of her quota, as "hers".
fn alice_at_her_quota() -> Option<Host> {
    if !is_root() {
        skip("root");
        return None;
    }
    let mut host = Host::mock();
    host.set(json!({"users": {"max_gpus": 2}})).set_users(&[("alice", ALICE)]);
    host.start_with(host.with_own_users(BIN));
    let granted = host.expect_as(ALICE, 201, "PUT", "/v1/allocations/hers", json!({"gpu_count": 2}));
    assert_eq!(granted["owner"], "user:alice");
    Some(host)
}

fn restart(host: &mut Host) {
    host.crash();
    host.start_with(host.with_own_users(BIN));
}

#[track_caller]
fn assert_still_hers(host: &Host) {
    let refusal = host.expect_as(ALICE, 409, "PUT", "/v1/allocations/more", json!({"gpu_count": 1}));
    assert_eq!(refusal["code"], "limit_reached");
    host.expect_as(ALICE, 200, "PUT", "/v1/allocations/hers", json!({"gpu_count": 2}));
    assert_eq!(host.expect_as(ALICE, 200, "DELETE", "/v1/allocations/hers", Value::Null)["state"], "released");
    host.expect_as(ALICE, 201, "PUT", "/v1/allocations/more", json!({"gpu_count": 1}));
}

#[test]
fn a_user_keeps_job_and_quota_while_the_name_service_is_down() {
    let Some(host) = alice_at_her_quota() else { return };
    host.set_users(&[]);
    assert_eq!(host.allocation("hers")["owner"], "user:alice");
    assert_still_hers(&host);
}

#[test]
fn a_user_keeps_job_and_quota_across_a_restart_while_the_name_service_is_down() {
    let Some(mut host) = alice_at_her_quota() else { return };
    host.set_users(&[]);
    restart(&mut host);
    assert_eq!(host.allocation("hers")["owner"], "user:alice");
    assert_still_hers(&host);
}

#[test]
fn a_label_alone_tells_the_owners_uid() {
    let Some(mut host) = alice_at_her_quota() else { return };
    host.set_users(&[]);
    host.lose_store();
    restart(&mut host);
    assert_eq!(host.allocation("hers")["owner"], "user:alice");
    assert_still_hers(&host);
}

#[test]
fn a_renamed_user_keeps_job_and_quota() {
    let Some(mut host) = alice_at_her_quota() else { return };
    host.set_users(&[("alicia", ALICE)]);
    // No remembered name may hide the change.
    restart(&mut host);
    assert_still_hers(&host);
}

#[test]
fn another_uid_that_gets_the_name_gets_neither_job_nor_quota() {
    let Some(mut host) = alice_at_her_quota() else { return };
    host.set_users(&[("alice", BOB)]);
    for id in ["before-restart", "after-restart"] {
        host.expect_as(BOB, 403, "DELETE", "/v1/allocations/hers", Value::Null);
        let path = format!("/v1/allocations/{id}");
        assert_eq!(host.expect_as(BOB, 201, "PUT", &path, json!({"gpu_count": 2}))["owner"], "user:alice");
        host.expect_as(BOB, 200, "DELETE", &path, Value::Null);
        restart(&mut host);
    }
    assert_still_hers(&host);
}

fn a_scheduler_cannot_kill_a_process_below_min_uid_in_an_adopted_cgroup(mut host: Host) {
    let [mixed, ordinary] = ["mixed", "ordinary"].map(|name| host.root.join(name));
    let spawn = |cgroup: &std::path::Path, uid: u32| {
        fs::create_dir_all(cgroup).unwrap();
        let pid = host.sleeper_as(uid);
        fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
        pid
    };
    let (spared, killed) = ([spawn(&mixed, ALICE), spawn(&mixed.join("below"), 0)], spawn(&ordinary, ALICE));
    let port = free_port();
    host.set(json!({"api": {"listen": format!("127.0.0.1:{port}"), "clients": [client("s", "schedule")]}})).start();
    let scheduler = Caller::tcp(port).named("s");

    let detail = scheduler.refused("forbidden", "DELETE", "/v1/allocations/mixed?kill=true", Value::Null);
    assert!(detail.contains("min_uid"), "{detail}");
    scheduler.call("DELETE", "/v1/allocations/ordinary?kill=true", Value::Null);
    assert_eq!(host.wait(killed), -9);
    host.becomes("ordinary", "released");
    assert_eq!(host.allocation("mixed")["state"], "active");
    assert_eq!(spared.map(|pid| host.status(pid)), [None, None]);
}

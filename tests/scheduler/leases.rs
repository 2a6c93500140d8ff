//! Leases and time limits: when they end a job, how, and when they must not.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Instant;

use jiff::Timestamp;
use nix::sys::signal::Signal;
use nix::unistd::{Gid, Group};

use crate::support::*;

on_both_versions!(an_expired_job_gets_sigterm_and_then_sigkill, run_ends_at_its_time_limit);

fn time(value: &Value) -> Timestamp {
    value.as_str().unwrap().parse().unwrap()
}

fn renew(host: &Host, id: &str) -> Value {
    host.expect(200, "POST", &format!("/v1/allocations/{id}/renew"), Value::Null)
}

fn wait_past(moment: &Value) {
    eventually("the lease's end to pass", || Timestamp::now() > time(moment));
}

#[test]
fn a_lease_outlasts_its_first_end_when_renewed_and_ends_when_not() {
    let mut host = Host::mock();
    host.start();
    let job = host.sleeper();
    let first = host.grant("a", json!({"gpu_count": 1, "pids": [job], "lease_seconds": 4}));
    eventually("the first end to pass", || {
        assert!(time(&renew(&host, "a")["expires_at"]) > time(&first["expires_at"]));
        Timestamp::now() > time(&first["expires_at"])
    });
    let last = renew(&host, "a");
    assert_eq!(host.status(job), None);
    let ended = host.becomes("a", "released");
    assert_eq!((&ended["release_reason"], host.wait(job)), (&json!("lease_expired"), -libc::SIGTERM));
    assert!(time(&ended["released_at"]) >= time(&last["expires_at"]));
    host.refused("wrong_state", "POST", "/v1/allocations/a/renew", Value::Null);
}

#[test]
fn a_lease_runs_in_the_queue_and_a_time_limit_from_the_grant() {
    let mut host = Host::mock();
    host.start();
    host.grant_gpus("all", 8);
    host.expect(202, "PUT", "/v1/allocations/limited", json!({"gpu_count": 1, "queue": true, "time_limit_seconds": 1}));
    host.expect(202, "PUT", "/v1/allocations/leased", json!({"gpu_count": 1, "queue": true, "lease_seconds": 2}));
    assert_eq!(host.becomes("leased", "released")["release_reason"], "lease_expired");
    assert_eq!(host.allocation("limited")["state"], "queued");
    host.release("all");
    assert_eq!(host.becomes("limited", "released")["release_reason"], "time_limit");
}

#[test]
fn neither_renewing_nor_a_restart_extends_a_time_limit() {
    let mut host = Host::mock();
    host.start();
    let granted = host.grant("a", json!({"gpu_count": 1, "lease_seconds": 7200, "time_limit_seconds": 3600}));
    assert_eq!(time(&granted["expires_at"]).duration_since(time(&granted["granted_at"])).as_secs(), 3600);
    assert_eq!(renew(&host, "a")["expires_at"], granted["expires_at"]);
    host.restart();
    assert_eq!(host.allocation("a")["expires_at"], granted["expires_at"]);
}

/// The lease's end passes between `stop` and `resume`.
fn lease_outlasts(stop: fn(&mut Host), resume: fn(&mut Host)) {
    let mut host = Host::mock();
    host.start();
    let job = host.sleeper();
    let granted = host.grant("a", json!({"gpu_count": 1, "pids": [job], "lease_seconds": 4}));
    stop(&mut host);
    wait_past(&granted["expires_at"]);
    let resumed = Timestamp::now();
    resume(&mut host);
    let ended = host.becomes("a", "released");
    assert_eq!((&ended["release_reason"], host.wait(job)), (&json!("lease_expired"), -libc::SIGTERM));
    // The time before the stop, and a little of the stop itself, may count against it.
    assert!(time(&ended["released_at"]).duration_since(resumed).as_secs() >= 2, "{ended}");
}

#[test]
fn downtime_does_not_end_a_lease() {
    lease_outlasts(Host::crash, Host::start);
}

#[test]
fn a_stopped_agent_does_not_end_a_lease() {
    lease_outlasts(
        |host| host.signal(host.agent_pid(), Signal::SIGSTOP),
        |host| host.signal(host.agent_pid(), Signal::SIGCONT),
    );
}

#[test]
fn a_clock_jump_changes_neither_a_lease_nor_usage() {
    let mut host = Host::mock();
    let (library, ahead) = (host.dir.join("clock.so"), host.dir.join("ahead"));
    let source = crate::in_repository("tests/scheduler/clock.c");
    assert!(Command::new("cc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]).status().unwrap().success());
    let mut serve = host.serve();
    serve.env("LD_PRELOAD", library).env("CLOCK_AHEAD", &ahead);
    host.start_with(serve);
    let long = host.grant("long", json!({"gpu_count": 1, "lease_seconds": 3600, "time_limit_seconds": 7200}));
    write(&ahead, "");
    let short = host.grant("short", json!({"gpu_count": 1, "lease_seconds": 2}));
    assert!(time(&short["created_at"]) > time(&long["expires_at"]), "the clock did not jump");
    let used = || host.get("/v1/usage")["usage"][0]["gpu_seconds"].as_f64().unwrap();
    assert!(used() < 86400.0, "the year counts as usage");
    fs::remove_file(ahead).unwrap();
    assert_eq!(host.becomes("short", "released")["release_reason"], "lease_expired");
    assert_eq!(host.allocation("long")["state"], "active");
    assert!((2.0..86400.0).contains(&used()));
}

fn an_expired_job_gets_sigterm_and_then_sigkill(mut host: Host) {
    host.set(json!({"grace_seconds": 4})).start();
    let script = "trap ': > terminated' TERM; : > ready; while :; do read -t 1; done";
    let mut stubborn = Command::new("bash");
    stubborn.args(["-c", script]).current_dir(&host.dir).stdin(std::process::Stdio::piped());
    let job = host.adopt(stubborn.spawn().unwrap());
    eventually("the trap", || host.dir.join("ready").exists());
    let began = Instant::now();
    host.grant("a", json!({"gpu_count": 8, "pids": [job], "time_limit_seconds": 1}));
    assert_eq!(host.wait(job), -libc::SIGKILL);
    assert!(host.dir.join("terminated").exists());
    assert!(began.elapsed().as_secs() >= 5, "it did not get its second and its grace");
    assert_eq!(host.becomes("a", "released")["release_reason"], "time_limit");
    assert_eq!(host.free().len(), 8);
}

fn run_ends_at_its_time_limit(mut host: Host) {
    host.start();
    let job = host.adopt(host.command(&["run", "--id", "a", "--time", "3s", "--", "sleep", "600"]).spawn().unwrap());
    assert_eq!(host.wait(job), -libc::SIGTERM);
    assert_eq!(host.becomes("a", "released")["release_reason"], "time_limit");
}

#[test]
fn max_seconds_is_a_users_default_and_longest_limit_and_binds_no_admin() {
    if !is_root() {
        return skip("root");
    }
    let mut host = Host::mock();
    let group = Group::from_gid(Gid::from_raw(NOBODY)).unwrap().unwrap().name;
    host.set(json!({"users": {"group": group, "max_seconds": 2}})).start();
    // The user may not be able to reach the build folder.
    assert!(Command::new("cp").arg(BIN).arg(&host.dir).status().unwrap().success());
    let allocate = |flags: &[&str]| {
        let mut command = Command::new(host.dir.join("gpufence"));
        command.arg("allocate").arg("--agent").arg(host.dir.join("api.sock")).args(flags);
        command.uid(NOBODY).gid(NOBODY).output().unwrap()
    };
    host.grant_gpus("admin", 1);
    let refused = allocate(&["--time", "3s"]);
    assert!(
        !refused.status.success() && String::from_utf8_lossy(&refused.stderr).contains("max_seconds"),
        "{refused:?}"
    );
    assert!(allocate(&["--id", "user"]).status.success());
    assert_eq!(host.becomes("user", "released")["release_reason"], "time_limit");
    assert_eq!(host.allocation("admin")["expires_at"], Value::Null);
}

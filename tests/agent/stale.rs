//! What the agent has noted follows a change: a moved state folder, and time that the agent has lost.

use std::fs;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::sys::signal::Signal;

use crate::support::*;

on_both_versions!(old_logs_follow_a_moved_state_folder, a_running_command_follows_a_moved_state_folder);

fn launch(host: &mut Host, script: &str) {
    host.set(json!({"launch": {"enabled": true}})).start();
    host.grant_gpus("job", 1);
    let body = json!({"command": ["sh", "-c", script, host.dir.join("go")], "user": "nobody"});
    host.expect(201, "PUT", "/v1/allocations/job/launch", body);
}

fn move_state_folder(host: &mut Host) {
    host.crash();
    let moved = host.dir.join("moved");
    fs::rename(host.dir.join("state"), &moved).unwrap();
    host.set(json!({"state_dir": moved})).start();
}

fn log(host: &Host, stream: &str) -> Value {
    host.get(&format!("/v1/allocations/job/logs/{stream}"))
}

fn old_logs_follow_a_moved_state_folder(mut host: Host) {
    launch(&mut host, "echo out; echo err >&2; exit 3");
    host.becomes("job", "released");
    move_state_folder(&mut host);
    assert_eq!([log(&host, "stdout"), log(&host, "stderr")], ["out\n", "err\n"]);
    assert_eq!(host.allocation("job")["exit_code"], 3);
}

fn a_running_command_follows_a_moved_state_folder(mut host: Host) {
    launch(&mut host, r#"echo before; until [ -e "$0" ]; do sleep 0.05; done; echo after; echo new >&2; exit 3"#);
    eventually("the first line", || log(&host, "stdout") == "before\n");
    move_state_folder(&mut host);
    write(host.dir.join("go"), "");
    let ended = host.becomes("job", "released");
    assert_eq!((&ended["release_reason"], &ended["exit_code"]), (&json!("exited"), &json!(3)));
    assert_eq!([log(&host, "stdout"), log(&host, "stderr")], ["before\nafter\n", "new\n"]);
}

/// Time itself is the input here. A restart of the lease would gain `USED` more than the stall.
#[test]
fn a_lease_gains_only_the_time_that_the_agent_was_stalled() {
    const USED: Duration = Duration::from_secs(6);
    const STALL: Duration = Duration::from_secs(3);
    let mut host = Host::mock();
    host.start();
    host.grant("job", json!({"gpu_count": 1, "lease_seconds": 3600}));
    let expiry = || host.allocation("job")["expires_at"].as_str().unwrap().parse::<Timestamp>().unwrap();
    std::thread::sleep(USED);

    let (began, before) = (Instant::now(), expiry());
    host.signal(host.agent_pid(), Signal::SIGSTOP);
    std::thread::sleep(STALL);
    host.signal(host.agent_pid(), Signal::SIGCONT);
    let gain = || expiry().duration_since(before).unsigned_abs();
    eventually("the lease to gain the stall", || gain() > STALL / 2);
    let (gained, lost_at_most) = (gain(), began.elapsed());
    assert!(gained < lost_at_most + USED / 2, "the lease gained {gained:?} from a stall of {lost_at_most:?}");
}

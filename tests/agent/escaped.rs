//! Processes that leave a job's cgroup with its GPU open, as `systemd-run --user --scope` lets them.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::sys::signal::Signal;

use crate::support::*;

on_both_versions!(
    a_gpu_stays_taken_until_an_escaped_process_closes_it_also_through_restarts,
    a_process_that_was_joined_by_its_pid_is_known_when_it_leaves,
    a_kill_order_gives_an_escaped_process_sigterm_and_then_sigkill,
    a_time_limit_reaches_an_escaped_process_while_others_are_still_inside,
    a_guard_gives_away_an_orphan_that_has_no_environment,
    monitors_and_other_shares_hold_up_no_release,
);

/// It stands in for a GPU that really opens.
const GPU: &str = "/dev/full";
const RELEASE: &str = "/v1/allocations/job";

/// All tests have the same GPU, so they take turns.
fn take_turn() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Starts an agent that never scans for strays after its start. Returns a cgroup to leave for.
fn start(host: &mut Host) -> PathBuf {
    let scope = host.scratch.join("scope");
    fs::create_dir(&scope).unwrap();
    host.set(json!({"gpus": {"devices": ["1:7"], "declared_memory_mib": 8192}, "cgroups": {"reconcile_interval_ms": 3_600_000}})).start();
    scope
}

/// Runs a script as the allocation "job", with the GPU open as descriptor 3. `leave` takes a shell out.
fn run(host: &Host, flags: &[&str], script: &str) -> u32 {
    let leave = format!("leave() {{ echo $BASHPID > {}/scope/cgroup.procs; }}", host.scratch.display());
    let script = format!("exec 3< {GPU}; {leave}\n{script}");
    let mut command = host.command(&[&["run", "--id", "job"], flags, &["--", "bash", "-c", &script]].concat());
    host.adopt(command.current_dir(&host.dir).spawn().unwrap())
}

fn wait_for_file(host: &Host, name: &str) -> String {
    let read = || fs::read_to_string(host.dir.join(name)).unwrap_or_default();
    eventually(name, || read().ends_with('\n'));
    read().trim().to_owned()
}

fn sleeper_on_the_gpu(host: &Host) -> u32 {
    host.adopt(Command::new("sleep").arg("600").stdin(File::open(GPU).unwrap()).spawn().unwrap())
}

/// Returns the warning's detail.
#[track_caller]
fn assert_kept_for(host: &Host, pid: impl std::fmt::Display) -> String {
    eventually("the search", || {
        assert_ne!(host.call("GET", RELEASE, Value::Null).1["state"], "released");
        host.warnings() == ["process_escaped"]
    });
    let detail = host.get("/v1/node")["warnings"][0]["detail"].as_str().unwrap().to_owned();
    assert!(detail.contains(&format!("pid {pid} has {GPU}")), "{detail}");
    assert_eq!((&host.allocation("job")["state"], host.free()), (&json!("releasing"), vec![]));
    detail
}

fn a_gpu_stays_taken_until_an_escaped_process_closes_it_also_through_restarts(mut host: Host) {
    let _turn = take_turn();
    start(&mut host);
    nix::unistd::mkfifo(&host.dir.join("gate"), nix::sys::stat::Mode::S_IRWXU).unwrap();
    // The parent ends last: without rounds, the agent looks at a cgroup only when a process of it ends.
    let child = "leave; echo $BASHPID > left; read < gate; exec sleep 600 3<&-";
    let job = run(&host, &[], &format!("({child}) & until [ -s left ]; do sleep 0.01; done"));
    let escaped = wait_for_file(&host, "left");
    host.wait(job);
    host.expect(202, "PUT", "/v1/allocations/next", json!({"gpu_count": 1, "queue": true}));
    assert_kept_for(&host, &escaped);
    host.restart();
    assert_kept_for(&host, &escaped);
    assert_eq!(host.allocation("next")["state"], "queued");
    host.lose_store();
    host.start();
    assert_kept_for(&host, &escaped);

    fs::write(host.dir.join("gate"), "\n").unwrap();
    assert_eq!(host.becomes("job", "released")["release_reason"], "exited");
    assert!(host.warnings().is_empty() && fs::exists(format!("/proc/{escaped}/fd/0")).unwrap());
}

fn a_process_that_was_joined_by_its_pid_is_known_when_it_leaves(mut host: Host) {
    let _turn = take_turn();
    let scope = start(&mut host);
    let [first, later] = [(); 2].map(|()| sleeper_on_the_gpu(&host));
    host.grant("job", json!({"gpu_count": 1, "pids": [first]}));
    host.expect(200, "POST", "/v1/allocations/job/processes", json!({"pid": later}));
    for pid in [first, later] {
        fs::write(scope.join("cgroup.procs"), pid.to_string()).unwrap();
    }
    host.expect(202, "DELETE", RELEASE, Value::Null);
    assert_kept_for(&host, first);
    assert!(assert_kept_for(&host, later).ends_with("gpufence release job --kill"));

    assert_eq!(host.cli(&["release", "job", "--kill", "--wait"]).0, 0);
    assert_eq!([host.wait(first), host.wait(later)], [-(Signal::SIGKILL as i32); 2]);
}

fn a_kill_order_gives_an_escaped_process_sigterm_and_then_sigkill(mut host: Host) {
    let _turn = take_turn();
    start(&mut host);
    let script = "trap 'echo > terminated' TERM; leave; echo > left; while true; do sleep 0.1 3<&-; done";
    let job = run(&host, &[], script);
    wait_for_file(&host, "left");
    host.expect(202, "DELETE", &format!("{RELEASE}?kill=true&grace_seconds=600"), Value::Null);
    wait_for_file(&host, "terminated");
    assert_kept_for(&host, job);

    assert_eq!(host.cli(&["release", "job", "--kill", "--wait"]).0, 0);
    assert_eq!(host.wait(job), -(Signal::SIGKILL as i32));
}

fn a_time_limit_reaches_an_escaped_process_while_others_are_still_inside(mut host: Host) {
    let _turn = take_turn();
    start(host.set(json!({"grace_seconds": 600})));
    // The child has no environment, so only its parent tells where it is from.
    let job = run(&host, &["--time", "3s"], "(leave; exec env -i sleep 600) & trap '' TERM; wait $!; echo $? > status");
    assert_eq!(wait_for_file(&host, "status"), (128 + Signal::SIGTERM as i32).to_string());
    host.wait(job);
    assert_eq!(host.becomes("job", "released")["release_reason"], "time_limit");
}

fn a_guard_gives_away_an_orphan_that_has_no_environment(mut host: Host) {
    let _turn = take_turn();
    let scope = host.name_of(&host.scratch.join("scope"));
    start(host.set(json!({"cgroups": {"guard": [scope]}})));
    let orphan =
        |name: &str, prefix: &str| format!("(exec env -i {prefix} bash -c 'echo $$ >&4; exec sleep 600' 4> {name}) & ");
    let script = format!(
        "sleep 600 3<&- & echo $! > inside; leave; {}{}exit",
        orphan("own", ""),
        orphan("others", &format!("setpriv --reuid={NOBODY}"))
    );
    let job = run(&host, &[], &script);
    let [inside, own, others] = ["inside", "own", "others"].map(|name| wait_for_file(&host, name).parse().unwrap());
    host.wait(job);
    host.signal(inside, Signal::SIGKILL);
    assert_kept_for(&host, own);

    host.expect(202, "DELETE", &format!("{RELEASE}?kill=true"), Value::Null);
    eventually("the owner's process to be killed", || !fs::exists(format!("/proc/{own}/fd/3")).unwrap_or(false));
    assert!(assert_kept_for(&host, others).contains(&format!("will not end pid {others}")));
    host.signal(others, Signal::SIGKILL);
    host.becomes("job", "released");
}

fn monitors_and_other_shares_hold_up_no_release(mut host: Host) {
    let _turn = take_turn();
    let scope = start(&mut host);
    let share = |id: &str, script: &str| {
        let script = format!("exec 3< {GPU}; {script}; echo > {id}; exec sleep 600");
        let mut command = host.command(&["run", "--id", id, "--share", "1g", "--", "bash", "-c", &script]);
        let pid = host.adopt(command.current_dir(&host.dir).spawn().unwrap());
        wait_for_file(&host, id);
        pid
    };
    let before = sleeper_on_the_gpu(&host);
    share("job", "true");
    let inside = share("inside", "true");
    let escaped = share("escaped", &format!("echo $$ > {}/cgroup.procs", scope.display()));
    let meanwhile = sleeper_on_the_gpu(&host);

    assert_eq!(host.cli(&["release", "job", "--kill", "--wait"]).0, 0);
    assert_eq!([before, inside, escaped, meanwhile].map(|pid| host.status(pid)), [None; 4]);
}

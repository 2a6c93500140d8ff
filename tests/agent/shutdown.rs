//! `gpufence shutdown`, with a stand-in for `systemctl`. `tests/system/guest` has a real shutdown.

use std::fs;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::*;

on_both_versions!(
    jobs_get_sigterm_and_their_grace_and_the_queue_is_kept,
    a_stopped_agent_is_started_to_end_the_jobs,
    no_job_ends_unless_the_host_is_shutting_down,
);

const STOPPING: &str = "812 shutdown.target start waiting";

/// Starts an agent to which `systemctl list-jobs` gives this answer.
fn start(host: &mut Host, jobs: &str) {
    let file = host.dir.join("bin/systemctl");
    write(host.dir.join("script"), format!("#!/bin/sh\necho '{jobs}'\n"));
    // A file that this process had open for writing could be busy in another test's child.
    assert!(Command::new("install").arg("-D").arg(host.dir.join("script")).arg(file).status().unwrap().success());
    let mut serve = host.set(json!({"grace_seconds": 2})).serve();
    serve.env("PATH", host.dir.join("bin"));
    host.start_with(serve);
}

fn shutdown(host: &Host) -> String {
    let mut command = host.command(&["shutdown", "--config", host.config().to_str().unwrap()]);
    let output = command.env("PATH", host.dir.join("bin")).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

fn job(host: &Host, id: &str, on_sigterm: &str) -> u32 {
    let script = format!("trap '{on_sigterm}' TERM; touch {id}; while true; do sleep 0.1; done");
    let mut run = host.command(&["run", "--id", id, "--gpus", "4", "--", "bash", "-c", &script]);
    let pid = host.adopt(run.current_dir(&host.dir).stderr(Stdio::null()).spawn().unwrap());
    eventually("the job to start", || host.dir.join(id).exists());
    pid
}

fn jobs_get_sigterm_and_their_grace_and_the_queue_is_kept(mut host: Host) {
    start(&mut host, STOPPING);
    let (polite, stubborn) = (job(&host, "polite", "sleep 0.2; exit 7"), job(&host, "stubborn", ""));
    let unit = host.scratch.join("inference.service");
    fs::create_dir(&unit).unwrap();
    let service = host.sleeper_in(&unit);
    host.grant_gpus("service", 0);
    host.expect(200, "POST", "/v1/allocations/service/cgroups", json!({"path": host.name_of(&unit)}));
    host.expect(202, "PUT", "/v1/allocations/next", json!({"gpu_count": 1, "queue": true}));

    assert_eq!(shutdown(&host), "every job has ended\n");
    assert_eq!([host.wait(polite), host.wait(stubborn)], [7, -(Signal::SIGKILL as i32)]);
    assert_eq!(["polite", "stubborn"].map(|id| host.allocation(id)["release_reason"].clone()), ["reboot", "reboot"]);
    assert_eq!(["next", "service"].map(|id| host.allocation(id)["state"].clone()), ["queued", "active"]);
    assert_eq!(host.status(service), None, "systemd stops its own services");
    assert!(
        host.refused("not_ready", "PUT", "/v1/allocations/late", json!({"gpu_count": 0})).contains("shutting down")
    );
}

fn a_stopped_agent_is_started_to_end_the_jobs(mut host: Host) {
    start(&mut host, STOPPING);
    let polite = job(&host, "polite", "exit 7");
    host.crash();
    shutdown(&host);
    assert_eq!(host.wait(polite), 7);
    host.start();
    assert_eq!(host.allocation("polite")["release_reason"], "reboot");
}

fn no_job_ends_unless_the_host_is_shutting_down(mut host: Host) {
    // Starting any service queues this job, since services conflict with that target.
    start(&mut host, "812 shutdown.target stop waiting");
    let pid = job(&host, "job", "exit 7");
    assert!(shutdown(&host).contains("the jobs keep running"));
    host.signal(host.agent_pid(), Signal::SIGPWR);
    eventually("the agent to have heard it", || host.log().contains("ignoring SIGPWR"));
    assert_eq!((&host.allocation("job")["state"], host.status(pid)), (&json!("active"), None));
}

//! `submit` and the commands around it, as a student uses them.

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;

use crate::support::*;

on_both_versions!(
    a_submitted_job_runs_as_its_user_behind_its_fence_after_a_crash,
    run_leaves_its_command_and_exit_code_in_the_history,
    a_job_is_warned_and_told_why_it_ends_in_its_log_and_on_its_terminal,
    exec_runs_inside_and_a_child_left_behind_hides_no_exit_code,
    a_preempted_command_runs_again_with_its_environment_and_wait_follows_it,
);

fn serving(mut host: Host) -> Host {
    let group = nix::unistd::Group::from_gid(NOBODY.into()).unwrap().unwrap().name;
    host.set(json!({"launch": {"enabled": true}, "users": {"group": group}})).start();
    host
}

#[track_caller]
fn prints(host: &Host, args: &[&str]) -> String {
    let (status, printed, said) = host.cli(args);
    assert_eq!(status, 0, "{args:?}: {said}");
    printed
}

fn as_nobody(host: &Host, args: &[&str]) -> Command {
    let mut command = Command::new(host.public_binary());
    command.args(args).env("GPUFENCE_AGENT", host.dir.join("api.sock")).env("LC_ALL", "C").uid(NOBODY).gid(NOBODY);
    command
}

fn ids(list: &Value) -> Vec<&str> {
    list["allocations"].as_array().unwrap().iter().map(|one| one["id"].as_str().unwrap()).collect()
}

fn a_submitted_job_runs_as_its_user_behind_its_fence_after_a_crash(host: Host) {
    let (mut host, nodes) = (serving(host), ["195:0", "195:1"]);
    let (home, nodes) = (host.dir.join("home"), nodes.map(|node| host.node(node).display().to_string()));
    fs::create_dir(&home).unwrap();
    fs::set_permissions(&home, fs::Permissions::from_mode(0o777)).unwrap();
    host.grant_gpus("all", 8);
    let script = format!("echo $(id -u) $SECRET $PWD; cat {}; exit 3", nodes.join(" "));
    let mut submit =
        as_nobody(&host, &["submit", "--id", "job", "--name", "train", "-o", "%j.out", "--", "sh", "-c", &script]);
    assert_eq!(submit.env("SECRET", "hunter2").current_dir(&home).output().unwrap().stdout, b"job\n");
    host.restart();
    assert!(prints(&host, &["show", "job"]).contains("is queued at position 1: it needs 1 GPU"));
    host.release("all");
    assert_eq!(as_nobody(&host, &["wait", "train"]).output().unwrap().status.code(), Some(3));

    let output = fs::read_to_string(home.join("job.out")).unwrap();
    assert!(output.starts_with(&format!("{NOBODY} hunter2 {}\n", home.display())), "{output}");
    assert_eq!(Vec::from_iter(output.lines().skip(1).map(can_open)), [true, false]);
    assert_eq!(fs::metadata(home.join("job.out")).unwrap().uid(), NOBODY);
    for file in walkdir::WalkDir::new(host.dir.join("state")).into_iter().map(Result::unwrap) {
        let has_secret = fs::read(file.path()).is_ok_and(|bytes| bytes.windows(7).any(|part| part == b"hunter2"));
        assert!(!has_secret || fs::metadata(file.path()).unwrap().mode() & 0o077 == 0, "{file:?}");
    }
    assert!(!host.log().contains("hunter2") && !host.get("/v1/allocations/job").to_string().contains("hunter2"));
}

fn a_preempted_command_runs_again_with_its_environment_and_wait_follows_it(host: Host) {
    let mut host = serving(host);
    let script = "[ -e started ] && exit $CODE; touch started; sleep 600";
    let flags = ["submit", "--id", "spare", "--name", "sweep", "-g", "8", "--preemptible", "--requeue", "--"];
    assert!(
        host.command(&flags)
            .args(["sh", "-c", script])
            .env("CODE", "5")
            .current_dir(&host.dir)
            .output()
            .unwrap()
            .status
            .success()
    );
    eventually("the first try", || host.dir.join("started").exists());
    host.expect(202, "PUT", "/v1/allocations/urgent", json!({"gpu_count": 1, "queue": true}));
    host.becomes("urgent", "active");
    host.restart();
    let first = host.allocation("spare");
    let retry = host.allocation(first["retried_as"].as_str().unwrap());
    assert_eq!((&first["release_reason"], &retry["retry_of"]), (&json!("preempted"), &json!("spare")));
    assert_eq!((&retry["state"], &retry["request"]["name"]), (&json!("queued"), &json!("sweep")));
    host.release("urgent");
    assert_eq!(host.cli(&["wait", "spare"]).0, 5);
}

fn run_leaves_its_command_and_exit_code_in_the_history(host: Host) {
    let host = serving(host);
    // Until its parent has waited for it, every kernel shows the exit code.
    let runs = [
        host.command(&["run", "--id", "root", "--", "sh", "-c", "exit 7"]),
        as_nobody(&host, &["run", "--id", "user", "--", "sh", "-c", "kill $$"]),
    ];
    let children = runs.map(|mut run| run.spawn().unwrap());
    for (id, code) in [("root", 7), ("user", 143)] {
        eventually("the run", || {
            host.call("GET", &format!("/v1/allocations/{id}"), Value::Null).1["state"] == "released"
        });
        let job = host.allocation(id);
        assert_eq!(
            (&job["exit_code"], &job["command"][0], &job["release_detail"]),
            (&json!(code), &json!("sh"), &Value::Null)
        );
    }
    children.into_iter().for_each(|mut child| assert!(!child.wait().unwrap().success()));
    let table = prints(&host, &["jobs", "--all"]);
    assert!(table.contains("failed (7)") && table.contains("sh -c 'exit 7'"), "{table}");
}

fn a_job_is_warned_and_told_why_it_ends_in_its_log_and_on_its_terminal(host: Host) {
    let host = serving(host);
    prints(&host, &["submit", "--id", "batch", "--time", "601", "--", "sleep", "600"]);
    let mut run = host
        .command(&["run", "--id", "shell", "--time", "601", "--", "sleep", "600"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let (mut terminal, mut warning) = (run.stderr.take().unwrap(), [0; 44]);
    terminal.read_exact(&mut warning).unwrap();
    assert_eq!(&warning, b"gpufence: shell reaches its time limit in 10");
    let log = || host.cli(&["logs", "--stderr", "batch"]).1;
    eventually("the warning", || log().contains("batch reaches its time limit in"));
    prints(&host, &["cancel", "batch", "shell", "--reason", "wrong \x1b[2J data"]);
    let told = "is ending. Cancelled by root: wrong \\u{1b}[2J data\n";
    assert!(std::io::read_to_string(terminal).unwrap().ends_with(told) && !run.wait().unwrap().success());
    assert_eq!((host.cli(&["wait", "batch"]).0, log().ends_with(told)), (143, true));
}

fn exec_runs_inside_and_a_child_left_behind_hides_no_exit_code(host: Host) {
    let host = serving(host);
    prints(&host, &["submit", "--id", "job", "--gpu", "3", "--", "sh", "-c", "sleep 600 & exit 5"]);
    eventually("the command's end", || host.allocation("job")["exit_code"] == 5);
    assert!(prints(&host, &["show", "jo"]).contains("left processes behind"));
    let [own, other] = ["195:3", "195:0"].map(|node| host.node(node).display().to_string());
    let (_, _, said) = host.cli(&["exec", "job", "--", "cat", &own, &other]);
    assert_eq!(Vec::from_iter(said.lines().map(can_open)), [true, false]);
    assert_eq!(as_nobody(&host, &["exec", "job", "--", "true"]).output().unwrap().status.code(), Some(125));
    host.expect(200, "POST", "/v1/allocations/job/signal", json!({"signal": "sigterm"}));
    assert_eq!(host.cli(&["wait", "job"]).0, 5);
}

#[test]
fn an_array_is_one_name_and_its_dependents_wait_for_all_of_it() {
    let host = serving(Host::mock());
    let note = format!("echo $GPUFENCE_ARRAY_INDEX >> {}/seen", host.dir.display());
    host.grant_gpus("all", 8);
    let array = prints(&host, &["submit", "--id", "sweep", "--array", "1-5:2%1", "--", "sh", "-c", &note]);
    assert_eq!(array, "sweep-1\nsweep-3\nsweep-5\n");
    prints(&host, &["submit", "--id", "report", "-g", "0", "--after", "sweep", "--", "sh", "-c", &note]);
    assert_eq!(host.allocation("report")["waiting"]["reason"], "dependency");
    host.release("all");
    prints(&host, &["wait", "sweep", "report"]);
    assert_eq!(fs::read_to_string(host.dir.join("seen")).unwrap(), "1\n3\n5\n\n");
}

#[test]
fn bad_input_names_its_cause_and_queues_nothing() {
    let mut host = Host::mock();
    host.start();
    assert!(host.cli(&["submit", "true"]).2.contains("launch.enabled"));
    host.crash();
    let host = serving(host);
    prints(&host, &["reserve", "first", "--all", "--from", "1h", "--for", "1h"]);
    host.grant("taken-2", json!({"gpu_count": 0}));
    for (args, cause) in [
        (&["submit", "--after", "nothing", "true"][..], "no job has the id nothing"),
        (&["submit", "--array", "0-10000", "true"], "10000 jobs at most"),
        (&["submit", "--array", "0-3", "--id", "taken", "true"], "taken-2 exists"),
        (&["submit", "--priority", "1001", "true"], "from -1000 to 1000"),
        (&["reserve", "past", "-g", "1", "--from", "2001-01-01", "--until", "1h"], "in the past"),
        (&["reserve", "over", "-g", "1", "--from", "90m", "--for", "1h"], "overlaps the reservation first"),
        (&["reserve", "whose", "-g", "1", "--for", "1m", "--user", "no-such-user"], "no user"),
        (&["replay", "/no/such.csv", "--gpus", "8"], "cannot read the trace /no/such.csv"),
    ] {
        let (status, _, said) = host.cli(args);
        assert!(status != 0 && said.contains(cause), "{args:?}: {said}");
    }
    assert_eq!(ids(&host.get("/v1/allocations")), ["taken-2"]);
    assert_eq!(prints(&host, &["reservations"]).lines().count(), 2);
    prints(&host, &["unreserve", "first"]);
    host.refused("not_found", "GET", "/v1/reservations/first", Value::Null);
}

#[test]
fn a_command_that_cannot_start_fails_its_job_with_the_cause_in_its_log() {
    let host = serving(Host::mock());
    prints(&host, &["submit", "--id", "job", "no-such-program"]);
    let (status, _, said) = host.cli(&["wait", "job"]);
    assert!(status == 127 && said.contains("no-such-program"), "{said}");
    assert!(prints(&host, &["logs", "--stderr", "job"]).contains("No such file"));
}

#[test]
fn pages_have_every_allocation_once_live_and_released() {
    let host = serving(Host::mock());
    let all: Vec<String> = (0..7).map(|n| format!("job{n}")).collect();
    let paged = |query: &str| {
        let (mut found, mut after) = (Vec::new(), String::new());
        loop {
            let page = host.get(&format!("/v1/allocations?limit=3{query}{after}"));
            found.extend(ids(&page).into_iter().map(String::from));
            let Some(next) = page["next"].as_str() else { return found };
            after = format!("&after={next}");
        }
    };
    all.iter().for_each(|id| drop(host.grant_gpus(id, 0)));
    assert_eq!(paged(""), all);
    all.iter().for_each(|id| drop(host.release(id)));
    assert_eq!(paged("&state=released"), all);
    host.refused("invalid_request", "GET", "/v1/allocations?after=elsewhere", Value::Null);
}

#[test]
fn the_csv_of_jobs_is_a_trace_for_replay_and_its_text_is_no_formula() {
    let host = serving(Host::mock());
    prints(&host, &["submit", "--id", "job", "--name", "=1+1;@x,\"y\"", "--time", "1h", "true"]);
    prints(&host, &["wait", "job"]);
    let (trace, file) = (prints(&host, &["jobs", "--all", "--csv"]), host.dir.join("trace.csv"));
    assert!(trace.contains(",3600,job,\"'=1+1;'@x,\"\"y\"\"\",exited,0,true\n"), "{trace}");
    write(&file, trace);
    let replayed: Value =
        serde_json::from_str(&prints(&host, &["replay", file.to_str().unwrap(), "--gpus", "1", "--json"])).unwrap();
    assert_eq!((&replayed["jobs"], &replayed["max_wait_seconds"]), (&json!([{"start_seconds": 0.0}]), &json!(0.0)));
}

#[test]
fn extend_moves_a_time_limit_and_renew_says_that_it_does_not() {
    let host = serving(Host::mock());
    let request = json!({"gpu_count": 1, "time_limit_seconds": 3600});
    host.grant("job", request.clone());
    let (status, _, said) = host.cli(&["renew", "job"]);
    assert!(status == 1 && said.contains("gpufence extend job"), "{said}");
    assert_eq!(prints(&host, &["extend", "job", "30m"]), "job now has a time limit of 1h 30m\n");
    assert_eq!(host.expect(200, "PUT", "/v1/allocations/job", request)["time_limit_seconds"], 5400);
    assert!(host.cli(&["allocate", "--share", "8"]).2.contains("write --share 8g"));
}

#[test]
fn status_sums_up_a_long_queue_and_gives_a_cordons_reason() {
    let host = serving(Host::mock());
    prints(&host, &["cordon", "0", "--reason", "fan"]);
    prints(&host, &["submit", "--gpu", "0", "--array", "1-50", "true"]);
    let status = prints(&host, &["status", "--wide"]);
    assert!(status.lines().count() < 45 && status.contains("and 30 more. In all 50 wait: 50 of "), "{status}");
    assert!(
        status.lines().any(|line| line.starts_with("#1 waits") && line.ends_with("GPU 0 is cordoned: fan")),
        "{status}"
    );
}

#[test]
fn a_rejected_reload_is_a_warning_until_one_succeeds() {
    let mut host = serving(Host::mock());
    for (order, is_rejected) in [("random", true), ("FAIR", false)] {
        host.set(json!({"queue": {"order": order}})).config();
        host.signal(host.agent_pid(), Signal::SIGHUP);
        eventually("the reload", || host.warnings().contains(&"reload_failed".into()) == is_rejected);
    }
}

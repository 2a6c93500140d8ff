//! Several hosts in one view. `tests/system/engines/hosts` has those that are reached through ssh.

use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use crate::support::{ALICE, BIN, BOB, Host, Value, eventually, is_root, json, skip, write};
use crate::{ODD_TEXT, background};

fn named(name: &str) -> Host {
    let mut host = Host::mock();
    host.set(json!({"node": {"name": name}})).start();
    host
}

fn socket(host: &Host) -> PathBuf {
    host.dir.join("api.sock")
}

/// The commands of a user whose list has these agents.
struct Listed<'a>(&'a Host);

impl<'a> Listed<'a> {
    fn new(home: &'a Host, agents: &[&Path]) -> Self {
        let lines = agents.iter().map(|agent| format!("{} # a host\r\n\r\n", agent.display()));
        write(home.dir.join(".config/gpufence/hosts"), format!("\u{feff}{}", lines.collect::<String>()));
        Self(home)
    }

    fn command(&self, words: &str) -> std::process::Command {
        let mut command = self.0.command(&Vec::from_iter(words.split(' ')));
        // The timeout is only there to end a test that has failed.
        command.args(["--timeout", "60s"]).env("HOME", &self.0.dir).env_remove("GPUFENCE_HOSTS");
        command
    }

    /// Its status, the words of each line of its output, and its standard error.
    fn table(&self, words: &str) -> (i32, Vec<String>, String) {
        let done = self.command(words).output().unwrap();
        let [printed, said] = [done.stdout, done.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        let lines = printed.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" "));
        (done.status.code().unwrap(), lines.collect(), said)
    }

    fn json(&self, words: &str) -> Value {
        serde_json::from_slice(&self.command(words).arg("--json").output().unwrap().stdout).unwrap()
    }
}

fn each(list: &Value, pointer: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

#[test]
fn jobs_of_all_hosts_are_listed_in_the_order_of_their_submission() {
    let (one, two) = (named("gpu-01"), named("gpu-02"));
    let (down, twice) = (one.dir.join("down.sock"), one.dir.join("./api.sock"));
    let lab = Listed::new(&one, &[&socket(&one), &down, &socket(&two), &twice, Path::new("gpu-04")]);
    two.grant("first", json!({"gpu_count": 1, "labels": {"a": ODD_TEXT}}));
    one.grant_gpus("second", 2);
    two.grant_gpus("third", 3);

    let (status, lines, said) = lab.table("jobs --all-hosts");
    let starts = Vec::from_iter(lines.iter().map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")));
    assert_eq!(
        (status, starts),
        (0, ["HOST JOB", "gpu-02 first", "gpu-01 second", "gpu-02 third"].map(String::from).into())
    );
    assert!(
        said.contains("down.sock is left out: No such file") && said.contains("gpu-04 is left out: write a URL"),
        "{said}"
    );

    let report = lab.json("jobs --all-hosts --state running");
    assert_eq!(each(&report["allocations"], "/host"), json!(["gpu-02", "gpu-01", "gpu-02"]));
    assert_eq!(each(&report["allocations"], "/id"), json!(["first", "second", "third"]));
    assert_eq!(each(&report["missing"], "/address"), json!([down, "gpu-04"]));

    let (status, lines, _) = lab.table("jobs --all-hosts --csv");
    assert!(status == 1 && lines[0].ends_with(",command,host") && lines[2].ends_with(",gpu-01"), "{lines:?}");
    assert_eq!(lab.table("jobs --all-hosts --state queued").1, ["the hosts that have answered have no such jobs"]);
    assert_eq!(Listed::new(&one, &[&down]).table("jobs --all-hosts").0, 1);
}

#[test]
fn status_has_the_gpus_of_all_hosts_and_tells_two_of_one_name_apart() {
    let (one, two, namesake) = (named("gpu-01"), named("gpu-02"), named("gpu-02"));
    two.grant_gpus("busy", 8);
    two.expect(202, "PUT", "/v1/allocations/waits", json!({"gpu_count": 1, "queue": true}));
    let lab = Listed::new(&one, &[&socket(&one), &socket(&two), &one.dir.join("down.sock")]);
    let (status, lines, said) = lab.table("status --all-hosts");
    assert!(status == 0 && said.contains("down.sock is left out"), "{said}");
    assert!(lines[0].starts_with("gpu-01: 8 of 8 GPUs free") && lines[1].ends_with(", 1 waiting"), "{lines:?}");
    let count = |start: &str| lines.iter().filter(|line| line.starts_with(start)).count();
    assert_eq!([count("HOST GPU"), count("gpu-01 "), count("gpu-02 "), count("gpu-02 7 in use busy")], [1, 8, 8, 1]);

    let report = Listed::new(&one, &[&socket(&one), &socket(&two), &socket(&namesake)]).json("status --all-hosts");
    assert_eq!(each(&report["hosts"], "/host"), json!(["gpu-01", socket(&two), socket(&namesake)]));
    assert_eq!(each(&report["hosts"], "/node/available/gpus"), json!([8, 0, 8]));
}

#[test]
fn watching_all_hosts_shows_one_go_and_come_back() {
    let (one, mut two) = (named("gpu-01"), named("gpu-02"));
    let lab = Listed::new(&one, &[&socket(&one), &socket(&two)]);
    let (_, printed) = background(&one, lab.command("status --all-hosts --watch"));
    eventually("both hosts", || printed().contains("gpu-02: 8 of 8"));
    two.crash();
    eventually("the host to be named", || printed().contains("api.sock is left out"));
    two.start();
    two.grant_gpus("job", 1);
    eventually("its return", || printed().contains("gpu-02: 7 of 8"));
}

#[test]
fn nodes_lists_the_earliest_start_first_and_says_why_a_host_has_none() {
    let ([endless, late, soon, free], mut small) = (["endless", "late", "soon", "free"].map(named), Host::mock());
    small.set(json!({"node": {"name": "small"}, "gpus": {"devices": ["195:0"]}})).start();
    endless.grant_gpus("full", 8);
    late.grant("full", json!({"gpu_count": 8, "time_limit_seconds": 7200}));
    soon.grant("full", json!({"gpu_count": 8, "time_limit_seconds": 600}));
    let sockets = [&small, &endless, &late, &soon, &free].map(socket);
    let lab = Listed::new(&free, &[&[Path::new("/down")], &sockets.each_ref().map(PathBuf::as_path)[..]].concat());

    let (status, lines, _) = lab.table("nodes -g 4 --time 1h");
    let expected =
        ["free 8/8 now", "soon 0/8 by ", "late 0/8 by ", "endless 0/8 not known", "small 1/1 refused", "unreach"];
    assert_eq!((status, lines.len()), (0, 7));
    assert!(lines[1..].iter().zip(expected).all(|(line, words)| line.contains(words)), "{lines:#?}");
    let report = lab.json("nodes -g 4");
    assert_eq!(each(&report["nodes"], "/estimate/queue_position"), json!([null, 1, 1, 1, null, null]));
    assert!(report["nodes"][4]["refusal"]["detail"].is_string(), "{report}");
    assert_eq!(
        each(&lab.json("nodes")["nodes"], "/node/name"),
        json!([null, "small", "endless", "late", "soon", "free"])
    );
    assert_eq!(free.get("/v1/allocations")["allocations"], json!([]));
}

#[test]
fn all_hosts_are_asked_before_any_has_answered() {
    let host = Host::mock();
    let paths = Vec::from_iter((0..100).map(|n| host.dir.join(format!("{n}.sock"))));
    let silent = Vec::from_iter(paths.iter().map(|path| UnixListener::bind(path).unwrap()));
    let mut command = host.command(&["usage", "--all-hosts", "--timeout", "1h"]);
    Listed::new(&host, &Vec::from_iter(paths.iter().map(PathBuf::as_path)));
    command.env("GPUFENCE_HOSTS", host.dir.join(".config/gpufence/hosts"));
    let (pid, printed) = background(&host, command);
    let mut connections = Vec::new();
    for listener in &silent {
        listener.set_nonblocking(true).unwrap();
        eventually("a call", || listener.accept().map(|connection| connections.push(connection)).is_ok());
    }
    drop(connections);
    assert_eq!((host.wait(pid), printed().matches("is left out").count()), (1, 100));
}

#[test]
fn a_list_that_is_missing_or_empty_is_an_error() {
    let host = Host::mock();
    let lab = Listed::new(&host, &[]);
    for words in ["jobs --all-hosts", "status --all-hosts", "usage --all-hosts", "nodes -g 1"] {
        let (status, _, said) = lab.table(words);
        assert!(status == 1 && said.contains("no hosts are listed"), "{said}");
        let said = lab.command(words).env("GPUFENCE_HOSTS", "/no/list").output().unwrap().stderr;
        assert!(String::from_utf8(said).unwrap().contains("cannot read the list of hosts, /no/list"));
    }
}

#[test]
fn usage_adds_up_a_person_with_two_uids_and_says_when_it_lacks_a_host() {
    if !is_root() {
        return skip("root, to act as other users");
    }
    let hosts = [("gpu-01", ALICE, BOB), ("gpu-02", BOB, ALICE)].map(|(name, ada, bob)| {
        let mut host = Host::mock();
        host.set(json!({"node": {"name": name}})).set_users(&[("ada", ada), ("bob", bob)]);
        host.start_with(host.with_own_users(BIN));
        host.expect_as(ada, 201, "PUT", "/v1/allocations/job", json!({"gpu_count": 1}));
        host.release("job");
        host
    });
    let seconds = hosts.each_ref().map(|host| host.get("/v1/usage")["usage"][0]["gpu_seconds"].as_f64().unwrap());
    let [one, two] = hosts.each_ref().map(socket);
    let lab = Listed::new(&hosts[0], &[&one, &two]);
    let report = lab.json("usage --all-hosts");
    assert_eq!([each(&report["usage"], "/key"), each(&report["usage"], "/jobs")], [json!(["user:ada"]), json!([2])]);
    assert!((report["usage"][0]["gpu_seconds"].as_f64().unwrap() - seconds[0] - seconds[1]).abs() < 1e-5);
    assert_eq!(lab.json("usage --all-hosts --by gpu")["usage"].as_array().unwrap().len(), 2);
    let (status, lines, _) = lab.table("usage --all-hosts --then-by host --csv");
    assert!(
        status == 0 && lines[0].starts_with("key,second_key,") && lines[1].starts_with("user:ada,gpu-0"),
        "{lines:?}"
    );

    let lab = Listed::new(&hosts[0], &[&one, Path::new("/down"), &two]);
    let (_, lines, _) = lab.table("usage --all-hosts");
    assert!(
        lines[3].ends_with(", on gpu-01, gpu-02") && lines[4] == "the total is incomplete: it lacks /down",
        "{lines:?}"
    );
    for format in ["", " --csv", " --json"] {
        let (status, _, said) = lab.table(&format!("usage --all-hosts{format}"));
        assert!(status == 1 && said.contains("/down is left out"), "{said}");
    }
}

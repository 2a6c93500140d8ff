//! What users are told, kept in `messages/` so that it can be read in one place.
//!
//! After a change of words, run `UPDATE_EXPECT=1 cargo test --test operator messages`, and read the difference.

use std::os::unix::process::CommandExt;
use std::process::Command;

use expect_test::{ExpectFile, expect_file};
use regex_lite::Regex;

use crate::machine::{Machine, address, uuid};
use crate::support::{ALICE, BIN, BOB, Host, USERS_GROUP, eventually, is_root, json, skip};

/// A user who is not in the group `gpufence`.
const GUEST: u32 = 61_003;

#[test]
fn help_texts() {
    let help = |words: &[&str]| {
        let output = Command::new(BIN).args(words).arg("--help").env_clear().env("COLUMNS", "120").output().unwrap();
        String::from_utf8(output.stdout).unwrap()
    };
    let mut text = help(&[]);
    let list = text.split("\nOptions:").next().unwrap().to_owned();
    for line in list.lines().filter(|line| line.starts_with("  ") && !line.starts_with("   ")) {
        let name = line.split_whitespace().next().unwrap();
        // Those flags are the same for all.
        text +=
            &format!("\n$ gpufence {name} --help\n{}", help(&[name]).split("\nReaching the agent:").next().unwrap());
    }
    expect_file!["messages/help.txt"].assert_eq(&text);
}

#[test]
fn every_way_to_ask_for_help_gives_the_groups_and_the_manuals_have_every_command() {
    let run = |words: &[&str]| Command::new(BIN).args(words).env_clear().output().unwrap();
    for printed in [run(&["-h"]).stdout, run(&["help"]).stdout, run(&[]).stderr] {
        assert_eq!(String::from_utf8(printed).unwrap(), String::from_utf8(run(&["--help"]).stdout).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    assert!(run(&["manuals", folder.path().to_str().unwrap()]).status.success());
    let read = |name: &str| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let page = read("gpufence.1");
    let places = ["submit", "serve", "allocate"].map(|name| page.find(&format!("gpufence\\-{name}(1)")).unwrap());
    assert!(places.is_sorted() && read("gpufence-drain.1").contains("kill\\-after"), "{page}");
    for completions in ["gpufence.bash", "_gpufence", "gpufence.fish"] {
        assert!(read(completions).contains("uncordon"), "{completions}");
    }
}

#[test]
fn refusals() {
    run_transcript(expect_file!["messages/refusals.txt"]);
}

#[test]
fn why_jobs_wait_and_end() {
    run_transcript(expect_file!["messages/jobs.txt"]);
}

/// Runs each line `USER$ COMMAND` of the file, and expects the lines below it. Those with `#` are remarks.
fn run_transcript(transcript: ExpectFile) {
    if !is_root() {
        return skip("root, to act as other users");
    }
    let (host, _machine) = shared_host();
    let program = host.public_binary();
    let mut text = String::new();
    for line in transcript.data().lines() {
        let Some((user, command)) = line.split_once("$ ").filter(|(user, _)| !user.contains(' ')) else {
            text += &if line.is_empty() || line.starts_with('#') { format!("{line}\n") } else { String::new() };
            continue;
        };
        let (uid, gid) = match user {
            "root" => (0, 0),
            "alice" => (ALICE, USERS_GROUP),
            "bob" => (BOB, USERS_GROUP),
            _ => (GUEST, GUEST),
        };
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!(r#"gpufence() {{ "$0" "$@"; }}; exec 2>&1; {command}"#)]).arg(&program);
        shell.env_clear().env("PATH", "/usr/bin:/bin").env("GPUFENCE_AGENT", host.dir.join("api.sock"));
        let printed = shell.current_dir("/").uid(uid).gid(gid).output().unwrap().stdout;
        text += &format!("{line}\n{}", without_what_varies(&String::from_utf8(printed).unwrap()));
    }
    transcript.assert_eq(&text);
    let debug_output =
        Regex::new(r"Some\(|\bNone\b|\bErr\(|expected (usize|[uif]\d|struct)|=V[12]\b|\w \{ \w+: ").unwrap();
    assert!(!debug_output.is_match(&text) && !debug_output.is_match(&host.log()), "{}", host.log());
}

/// Three H100s, a T4, and limits.
fn shared_host() -> (Host, Machine) {
    let (mut host, machine) = (Host::mock(), Machine::nvidia(&[0, 1, 2, 3]));
    let (at, uuid) = (address(3), uuid(3));
    let information = format!("Model: Tesla T4\nGPU UUID: {uuid}\nBus Location: {at}\nDevice Minor: 3\n");
    machine.write(format!("proc/driver/nvidia/gpus/{at}/information"), information);
    machine.set(&at, "memory 15109 0");
    host.set_users(&[("alice", ALICE), ("bob", BOB), ("guest", GUEST)]);
    host.discover(machine.root(), Some(machine.library())).set(json!({
        "node": {"name": "gpu-07", "cpus": 16, "memory_mib": 65_536},
        "users": {"max_gpus": 3, "max_seconds": 172_800},
        "launch": {"enabled": true},
    }));
    host.start_with(host.with_own_users(BIN));
    eventually("NVML's first readings", || host.gpus()[3]["memory_mib"] == 15_109);
    (host, machine)
}

/// Empty lines go too, since the file keeps those as remarks.
fn without_what_varies(text: &str) -> String {
    let patterns =
        [(r"20[2-8]\d-\d\d-\d\d [\d:]+ UTC", "TIME"), (r"\b(run|job|alloc)-[0-9a-f]{10}\b", "$1-ID"), ("\n\n", "\n")];
    patterns
        .iter()
        .fold(text.to_owned(), |text, (pattern, mask)| Regex::new(pattern).unwrap().replace_all(&text, *mask).into())
}

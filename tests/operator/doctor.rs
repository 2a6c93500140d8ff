//! `gpufence doctor`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::machine::Machine;
use crate::support::{EIGHT, Host, NOBODY, Value, json, on_both_versions, write};

on_both_versions!(
    it_proves_a_fence_and_leaves_nothing_behind,
    it_disturbs_no_running_agent,
    it_tells_whether_the_guard_is_up,
    it_names_somebody_elses_rule_above_the_hierarchy,
    without_root_it_proves_nothing_and_says_so,
);

struct Report {
    status: i32,
    checks: Vec<Value>,
}

impl Report {
    fn of(host: &Host) -> Self {
        let (status, text, _) = host.cli(&["doctor", "--json", "--config", host.config().to_str().unwrap()]);
        let report: Value = serde_json::from_str(&text).unwrap();
        let checks = report["checks"].as_array().unwrap().clone();
        assert_eq!(report["ok"], status == 0);
        assert_eq!(checks.iter().any(|check| check["verdict"] == "fail"), status == 1, "{text}");
        for check in &checks {
            assert_eq!(check["fix"].is_string(), check["verdict"] == "warn" || check["verdict"] == "fail", "{check}");
        }
        Self { status, checks }
    }

    #[track_caller]
    fn has(&self, verdict: &str, check: &str, detail: &str) -> &Self {
        let fits = |one: &&Value| one["verdict"] == verdict && one["check"] == check;
        let found = self.checks.iter().filter(fits).any(|one| one["detail"].as_str().unwrap().contains(detail));
        assert!(found, "no {verdict} of {check} with {detail:?} in {:#?}", self.checks);
        self
    }

    #[track_caller]
    fn passes(&self) {
        assert_eq!(self.status, 0, "{:#?}", self.checks);
    }
}

fn cgroups_in(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).filter(|path| path.is_dir()).collect()
}

fn it_proves_a_fence_and_leaves_nothing_behind(mut host: Host) {
    Report::of(&host)
        .has("ok", "fence", "195:0 and /dev/null open, 7 other nodes denied")
        .has("warn", "agent", "none is running")
        .has("warn", "logins", "no guard")
        .has("warn", "nodes", "has no file for 195:0")
        .passes();
    let (status, text, _) = host.cli(&["doctor", "--strict", "--config", host.config().to_str().unwrap()]);
    assert!(status == 1 && text.contains("fix: set cgroups.guard") && text.ends_with(", 0 failed\n"), "{text}");

    host.set(json!({"gpus": {"devices": []}}));
    Report::of(&host).has("warn", "gpus", "none found").has("ok", "fence", "1 other nodes denied").passes();
    assert!(cgroups_in(&host.scratch).is_empty() && !host.dir.join("state").exists());
}

fn it_disturbs_no_running_agent(mut host: Host) {
    host.start();
    let job = host.grant("job", json!({"gpu_count": 2, "pids": [host.sleeper()]}));
    host.grant("not-yet-joined", json!({"gpu_count": 1, "release_when_empty": true}));
    let before = host.get("/v1/node");
    Report::of(&host).has("ok", "agent", "serving").has("ok", "allocations", "2 probed").passes();
    assert_eq!(host.get("/v1/node"), before);
    assert_eq!(host.reachable(&job, &EIGHT), ["195:0", "195:1"]);
    assert_eq!(cgroups_in(&host.scratch), std::slice::from_ref(&host.root));
}

fn it_tells_whether_the_guard_is_up(mut host: Host) {
    let logins = host.scratch.join("logins");
    host.set(json!({"cgroups": {"guard": [host.name_of(&logins)]}}));
    Report::of(&host).has("warn", "logins", "is not there");
    fs::create_dir(&logins).unwrap();
    Report::of(&host).has("fail", "logins", "should be guarded, but can open 195:0");
    host.start();
    Report::of(&host).has("ok", "logins", "can open no GPU").passes();
}

fn it_names_somebody_elses_rule_above_the_hierarchy(mut host: Host) {
    let above = host.scratch.join("above");
    fs::create_dir(&above).unwrap();
    host.set(json!({"cgroups": {"hierarchy": host.name_of(&above.join("jobs"))}})).start();
    host.grant("job", json!({"gpu_ids": ["3"]}));
    host.crash();
    // Another agent's guard is such a rule, on either version.
    let own_settings = host.settings.clone();
    let guard = json!({"hierarchy": host.name_of(&host.root), "guard": [host.name_of(&above)]});
    host.set(json!({"state_dir": host.dir.join("other"), "gpus": {"devices": ["195:3"]}, "cgroups": guard})).start();
    host.crash();
    host.settings = own_settings;
    host.start();
    let report = Report::of(&host);
    report.has("fail", "fence", &format!("rule, on {} or above it, denies", above.display()));
    report.has("fail", "fence", "195:3").has("fail", "allocations", "job or above it, denies it 195:3");
}

fn without_root_it_proves_nothing_and_says_so(host: Host) {
    let mut doctor = Command::new(host.public_binary());
    let output = doctor.args(["doctor", "--config"]).arg(host.config()).uid(NOBODY).gid(NOBODY).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(text.contains("fix: sudo gpufence doctor") && text.contains("skip  fence"), "{text}");
}

#[test]
fn mock_mounts_and_bad_settings_fail() {
    let mut host = Host::mock();
    Report::of(&host).has("fail", "cgroups", "the kernel denies nothing").has("skip", "fence", "");
    write(host.dir.join("mtab"), "proc /proc proc rw 0 0\n");
    Report::of(&host).has("fail", "cgroups", "no cgroup2 mount");
    host.set(json!({"api": {"tls": {"cert": host.dir.join("no.crt"), "key": host.dir.join("no.key")}}}));
    Report::of(&host).has("fail", "settings", "no.key");
    host.set(json!({"gpus": {"limmit": 2}}));
    Report::of(&host).has("fail", "settings", "limmit");
}

/// No agent is started, so nothing listens.
#[test]
fn it_warns_of_an_exposed_api_and_of_a_missing_group() {
    let mut host = Host::mock();
    Report::of(&host).has("ok", "api", "only on the Unix socket");
    let api = json!({"listen": "0.0.0.0:7195", "allow_plaintext": true, "anonymous_read": true});
    host.set(json!({"api": api, "users": {"group": "no-such-group"}}));
    Report::of(&host)
        .has("warn", "api", "no TLS")
        .has("warn", "api", "sees user names")
        .has("warn", "users", "no group");
}

#[test]
fn it_finds_a_library_that_does_not_match_the_driver() {
    let (mut host, machine) = (Host::mock(), Machine::nvidia(&[0, 1]));
    host.set(json!({"gpus": {"devices": null, "host_root": machine.root(), "nvml_library": machine.library()}}));
    Report::of(&host).has("ok", "gpus", "2 found, with NVIDIA's driver 570.86.15");
    machine.install_library("580.1");
    Report::of(&host).has("warn", "driver", "NVML is unavailable");
}

//! `gpufence doctor`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::machine::Machine;
use crate::support::{BIN, EIGHT, Host, NOBODY, Value, client, is_root, json, on_both_versions, skip, write};

on_both_versions!(
    it_proves_a_fence_and_leaves_nothing_behind,
    it_disturbs_no_running_agent,
    it_tells_whether_the_guard_is_up,
    it_fails_a_guard_that_misses_the_live_logins_and_names_the_cgroup_to_guard,
    logins_inside_allocations_fail_nothing_and_cron_is_proved_too,
    it_names_somebody_elses_rule_above_the_hierarchy,
    without_root_it_proves_nothing_and_says_so,
);

struct Report {
    status: i32,
    checks: Vec<Value>,
}

impl Report {
    fn of(host: &Host) -> Self {
        Self::with_logins(host, &[])
    }

    /// As root, `doctor` runs in a pid namespace of its own. It sees none of the machine's logins there,
    /// and one of `nobody` in each of these cgroups.
    fn with_logins(host: &Host, cgroups: &[&Path]) -> Self {
        let log_in = |cgroup: &&Path| {
            let enter = format!("echo {NOBODY} > /proc/self/loginuid; echo 0 > {}/cgroup.procs", cgroup.display());
            format!("read < <({enter}; echo; exec sleep 600)\n")
        };
        let script = format!("set -e\n{}exec \"$@\"", cgroups.iter().map(log_in).collect::<String>());
        let mut command = Command::new(if is_root() { "unshare" } else { BIN });
        if is_root() {
            command.args(["--pid", "--fork", "--mount-proc", "bash", "-c", &script, "-", BIN]);
        }
        Self::from(command.args(["doctor", "--json", "--config"]).arg(host.config()))
    }

    fn from(doctor: &mut Command) -> Self {
        let output = doctor.stderr(Stdio::inherit()).output().unwrap();
        let (status, text) = (output.status.code().unwrap(), String::from_utf8(output.stdout).unwrap());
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
    fn advises(&self, fix: &str) -> &Self {
        let found = self.checks.iter().any(|one| one["fix"].as_str().is_some_and(|text| text.contains(fix)));
        assert!(found, "no fix with {fix:?} in {:#?}", self.checks);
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
    Report::of(&host).has("ok", "logins", "can open no GPU").has("skip", "logins", "nobody is logged in").passes();
}

fn make_cgroups<const N: usize>(host: &Host, names: [&str; N]) -> [PathBuf; N] {
    let folders = names.map(|name| host.scratch.join(name));
    folders.iter().for_each(|folder| fs::create_dir_all(folder).unwrap());
    folders
}

fn it_fails_a_guard_that_misses_the_live_logins_and_names_the_cgroup_to_guard(mut host: Host) {
    let [users, session, sshd] = make_cgroups(&host, ["users", "users/session", "sshd"]);
    let [users_name, session_name, sshd_name] = [&users, &session, &sshd].map(|folder| host.name_of(folder));
    let quoted = format!("{:?}", &sshd_name[1..]);
    let wanted = if sshd_name.starts_with("/user.slice/") { r#""user.slice""# } else { &quoted };
    Report::with_logins(&host, &[&sshd]).has("warn", "logins", "no guard").advises(wanted).passes();

    host.set(json!({"cgroups": {"guard": [users_name]}})).start();
    Report::with_logins(&host, &[&sshd])
        .has("ok", "logins", &format!("{users_name} can open no GPU"))
        .has("fail", "logins", &format!("the logins of nobody in {sshd_name} "))
        .advises(&format!("add {wanted} to cgroups.guard"));
    Report::with_logins(&host, &[&session, &sshd])
        .has("ok", "logins", &format!("the live logins in {session_name} can open no GPU"))
        .has("fail", "logins", &sshd_name);

    host.set(json!({"cgroups": {"guard": [users_name, sshd_name]}}));
    Report::with_logins(&host, &[&sshd]).has("fail", "logins", "nobody").advises("systemctl restart gpufence");
    host.restart();
    Report::with_logins(&host, &[&session, &sshd]).has("ok", "logins", "the live logins").passes();
}

fn logins_inside_allocations_fail_nothing_and_cron_is_proved_too(mut host: Host) {
    let [users, container, cron] = make_cgroups(&host, ["user.slice", "container", "system.slice/cron.service"]);
    host.set(json!({"cgroups": {"guard": [host.name_of(&users)]}})).start();
    host.grant_gpus("job", 1);
    host.expect(200, "POST", "/v1/allocations/job/cgroups", json!({"path": host.name_of(&container)}));
    Report::with_logins(&host, &[&users, &host.root.join("job"), &container, &cron])
        .has("ok", "logins", &format!("the live logins in {}, {} can", host.name_of(&cron), host.name_of(&users)))
        .has("ok", "logins", "cron.service can open no GPU")
        .passes();
}

#[test]
fn it_names_the_limits_that_the_running_agent_cannot_give_to_launched_commands() {
    let mut host = Host::mock();
    host.set(json!({"launch": {"enabled": true}}));
    Report::of(&host).has("skip", "limits", "cannot find the agent");
    let mut serve = Command::new("prlimit");
    serve.args(["--memlock=65536", "--nofile=4096", BIN, "serve", "--config"]).arg(host.config()).stderr(Stdio::null());
    host.start_with(serve);
    Report::from(&mut host.command(&["doctor", "--json", "--config", host.config().to_str().unwrap()]))
        .has("warn", "limits", "lock only 64 KiB")
        .advises("LimitMEMLOCK=infinity")
        .has("warn", "limits", "only 4096 files")
        .advises("LimitNOFILE=");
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
fn it_finds_each_misspelt_name_in_the_settings() {
    let mut host = Host::mock();
    let limits = json!([
        {"user": "root"}, {"user": "61001"}, {"group": "root"}, {"user": "rooot"}, {"group": "visoin"},
        {"user": "graduated", "until": "2001-01-01"},
    ]);
    let exempt = ["root", "user:root", "client:ci", "user:adda", "bobb", "client:cj"];
    let api = json!({"clients": [client("ci", "schedule")]});
    host.set(json!({"users": {"group": "root", "limits": limits}, "idle": {"exempt": exempt}, "api": api}));
    let report = Report::of(&host);
    report
        .has("warn", "users", r#"users.limits names the user "rooot""#)
        .has("warn", "users", r#"users.limits names the group "visoin""#)
        .has("warn", "users", r#"idle.exempt names the user "adda""#)
        .has("warn", "users", r#"idle.exempt names the user "bobb""#)
        .has("warn", "users", r#"idle.exempt names the client "cj""#);
    assert_eq!(report.checks.iter().filter(|one| one["detail"].as_str().unwrap().contains(" names the ")).count(), 5);
}

/// Runs `doctor` in a mount namespace of its own, after a script that has the host's folder in `$0`.
fn after_mounts(host: &Host, script: &str) -> Report {
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-ec", &format!("{script}; exec \"$@\"")]).arg(&host.dir);
    Report::from(command.args([BIN, "doctor", "--json", "--config"]).arg(host.config()))
}

#[test]
fn a_name_service_that_hangs_makes_a_name_unknown_and_not_misspelt() {
    if !is_root() {
        return skip("root");
    }
    let mut host = Host::mock();
    host.set(json!({"users": {"limits": [{"user": "ada"}, {"group": "vision"}]}}));
    // Opening a FIFO that nobody writes to never returns.
    let hang = r#"mkdir "$0/etc"; mkfifo "$0/etc/passwd" "$0/etc/group"; mount --bind "$0/etc" /etc"#;
    let report = after_mounts(&host, hang);
    for name in [r#"user "ada""#, r#"group "vision""#, r#"group "gpufence""#] {
        report.has("warn", "users", &format!("it is unknown whether the {name}"));
    }
    assert_eq!(report.checks.iter().filter(|one| one["check"] == "users").count(), 3);
}

#[test]
fn it_finds_too_little_disk_also_before_the_state_folder_is_made() {
    if !is_root() {
        return skip("root");
    }
    let mut host = Host::mock();
    host.set(json!({"state_dir": host.dir.join("disk/not/yet")}));
    let disk = r#"mkdir -p "$0/disk"; mount -t tmpfs -o size=40m none "$0/disk""#;
    let filled = |host: &Host, mib: u32| after_mounts(host, &format!(r#"{disk}; fallocate -l {mib}M "$0/disk/a""#));
    filled(&host, 10).has("ok", "disk", "has 30 MiB free");
    filled(&host, 34).has("warn", "disk", "has 6 MiB free; the store keeps 4 MiB, and one job's logs may take 4 MiB");
    filled(&host, 38).has("fail", "disk", "has 2 MiB free; below 4 MiB jobs' output is dropped");
    filled(&host, 40).has("fail", "disk", "is full");
    after_mounts(&host, &format!("{disk} -o ro")).has("fail", "disk", "is read-only");
    host.set(json!({"launch": {"max_user_mib": 100}}));
    filled(&host, 10).has("warn", "disk", "one user's logs may take 100 MiB").advises("launch.max_user_mib");
}

#[test]
fn it_finds_a_library_that_does_not_match_the_driver() {
    let (mut host, machine) = (Host::mock(), Machine::nvidia(&[0, 1]));
    host.set(json!({"gpus": {"devices": null, "host_root": machine.root(), "nvml_library": machine.library()}}));
    Report::of(&host).has("ok", "gpus", "2 found, with NVIDIA's driver 570.86.15");
    machine.install_library("580.1");
    Report::of(&host).has("warn", "driver", "NVML is unavailable");
}

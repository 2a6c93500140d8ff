//! A launched command gets its user's rights, and nothing of root's or the agent's.

use std::ffi::CString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::launching::{LAUNCH, log, ready, script, user};
use crate::support::*;

#[test]
fn files_and_folders_are_opened_as_the_user() {
    if !is_root() {
        return skip("root");
    }
    let host = ready(Host::mock());
    let [secret, private, own] = ["secret", "private", "own"].map(|name| host.dir.join(name));
    write(&secret, "root's");
    write(private.join("inside"), "root's");
    fs::create_dir(&own).unwrap();
    chown(&own, Some(NOBODY), None).unwrap();
    symlink(&secret, own.join("link")).unwrap();
    // Root's group may use them too, so keeping that group would show.
    fs::set_permissions(&secret, Permissions::from_mode(0o770)).unwrap();
    fs::set_permissions(&private, Permissions::from_mode(0o770)).unwrap();
    for changes in [
        json!({"files": {"copy": {"path": secret}}}),
        json!({"files": {"copy": {"path": own.join("link")}}}),
        json!({"files": {"copy": {"path": private.join("inside")}}}),
        json!({"workdir": private}),
        json!({"workdir": host.dir, "files": {"new": {"content": ""}}}),
        json!({"workdir": own, "files": {"link": {"content": "overwritten"}}}),
        json!({"command": [secret]}),
    ] {
        let mut launch = script(&host, "true");
        launch.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let detail = host.refused("invalid_request", "PUT", LAUNCH, launch);
        assert!(detail.contains("Permission denied"), "{changes}: {detail}");
    }
    assert_eq!(fs::read_to_string(secret).unwrap(), "root's");

    write(own.join("model"), "weights");
    let mut launch =
        script(&host, "id -u; id -G; stat -c '%u %a' .; stat -c %u a/b copy; cat a/b copy; ls .. || cat ../exit");
    launch["files"] = json!({"a/b": {"content": "text "}, "copy": {"path": own.join("model")}});
    host.expect(201, "PUT", LAUNCH, launch);
    assert_eq!(log(&host, "stdout?follow=true"), "65534\n65534\n65534 700\n65534\n65534\ntext weights");
    assert_eq!(log(&host, "stderr").matches("Permission denied").count(), 2);
}

#[test]
fn no_descriptor_variable_or_ignored_signal_of_the_agent_is_inherited() {
    let mut host = Host::mock();
    host.set(json!({"launch": {"enabled": true}}));
    let mut serve = Command::new("bash");
    serve.args(["-c", r#"trap '' QUIT USR1 RTMIN+3; umask 0; exec "$0" serve --config "$1" 7< "$1" 2> "$2""#, BIN]);
    serve.args([host.config(), host.dir.join("log")]).env("SECRET", "the agent's");
    host.start_with(serve);
    host.grant_gpus("a", 1);
    let text =
        "ls /proc/$$/fd; echo ${SECRET-unset}; umask; trap -p; exec grep -E '^(SigBlk|CapPrm)' /proc/self/status";
    host.expect(201, "PUT", LAUNCH, script(&host, text));
    let expected = "0\n1\n2\nunset\n0022\nSigBlk:\t0000000000000000\nCapPrm:\t0000000000000000\n";
    assert_eq!(log(&host, "stdout?follow=true"), expected);
}

#[test]
fn a_command_may_lock_and_open_as_much_as_the_agents_hard_limits_allow() {
    let mut host = Host::mock();
    host.set(json!({"launch": {"enabled": true}}));
    let mut serve = Command::new("prlimit");
    serve.args(["--memlock=4096:65536", "--nofile=1024:4096", BIN, "serve", "--config"]).arg(host.config());
    serve.stderr(fs::File::create(host.dir.join("log")).unwrap());
    host.start_with(serve);
    host.grant_gpus("a", 1);
    host.expect(201, "PUT", LAUNCH, script(&host, "ulimit -Sl; ulimit -Sn"));
    assert_eq!(log(&host, "stdout?follow=true"), "64\n4096\n");
}

#[test]
#[allow(unsafe_code)]
fn the_agents_session_keyring_is_not_inherited() {
    let host = Host::mock();
    let name = host.dir.file_name().unwrap().to_str().unwrap().to_owned();
    let text = CString::new(name.as_str()).unwrap();
    // SAFETY: the kernel only reads the name. The keyring goes to this thread and its children alone.
    let joined = unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, text.as_ptr()) };
    if !is_root() || joined < 0 {
        return skip("root and keyrings");
    }
    // Another user sees root's keyring there only by possessing it, as a mere change of user lets it.
    let heir = Command::new("cat").arg("/proc/keys").uid(NOBODY).gid(NOBODY).output().unwrap();
    assert!(String::from_utf8(heir.stdout).unwrap().contains(&name));
    let host = ready(host);
    host.expect(201, "PUT", LAUNCH, script(&host, "cat /proc/keys"));
    let keys = log(&host, "stdout?follow=true");
    assert!(keys.contains("_ses: empty") && !keys.contains(&name), "{keys}");
}

#[test]
fn the_agents_oom_score_is_not_inherited() {
    if !Command::new("sh").args(["-c", "echo 0 > /proc/self/oom_score_adj"]).status().unwrap().success() {
        return skip("the right to an OOM score of 0");
    }
    let host = ready(Host::mock());
    // A shield takes CAP_SYS_RESOURCE.
    let score = format!("/proc/{}/oom_score_adj", host.agent_pid());
    fs::write(&score, "-500").or_else(|_| fs::write(&score, "500")).unwrap();
    host.expect(201, "PUT", LAUNCH, script(&host, "cat /proc/self/oom_score_adj"));
    assert_eq!(log(&host, "stdout?follow=true"), "0\n");
}

#[test]
fn nothing_is_expanded_and_the_allocations_variables_win() {
    let host = ready(Host::mock());
    let env = json!({"TEXT": "$(id) ~ $HOME *", "CUDA_VISIBLE_DEVICES": "0,1,2", "$NAME": "odd"});
    let command = ["printenv", "TEXT", "CUDA_VISIBLE_DEVICES", "GPUFENCE_ALLOCATION", "$NAME"];
    host.expect(201, "PUT", LAUNCH, json!({"command": command, "user": user(), "env": env}));
    assert_eq!(log(&host, "stdout?follow=true"), "$(id) ~ $HOME *\n0\na\nodd\n");
}

#[test]
fn a_scheduler_launches_in_its_own_allocations_and_never_as_root() {
    let (mut host, port) = (Host::mock(), free_port());
    let clients = [client("mine", "schedule"), client("other", "schedule"), client("reader", "read")];
    let api = json!({"listen": format!("127.0.0.1:{port}"), "clients": clients});
    host.set(json!({"launch": {"enabled": true}, "api": api, "users": {"min_uid": 1}})).start();
    let [mine, other, reader] = ["mine", "other", "reader"].map(|name| Caller::tcp(port).named(name));
    mine.grant_gpus("a", 1);
    for root in ["root", "0"] {
        assert!(
            mine.refused("forbidden", "PUT", LAUNCH, json!({"command": ["true"], "user": root})).contains("min_uid")
        );
    }
    let launch = script(&host, "echo confidential");
    for caller in [&other, &reader] {
        caller.refused("forbidden", "PUT", LAUNCH, launch.clone());
    }
    mine.expect(201, "PUT", LAUNCH, launch);
    assert_eq!(mine.get("/v1/allocations/a/logs/stdout?follow=true"), "confidential\n");
    for caller in [&other, &reader] {
        caller.refused("forbidden", "GET", "/v1/allocations/a/logs/stdout", Value::Null);
        assert!(!caller.allocation("a").to_string().contains("confidential"));
    }
}

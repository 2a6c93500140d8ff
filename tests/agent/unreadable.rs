//! What the agent cannot read or write is reported, and never taken for empty, free or safe.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

on_both_versions!(
    a_process_whose_cgroup_cannot_be_read_is_not_moved,
    a_process_whose_cgroup_cannot_be_read_is_not_tied,
    a_guard_that_names_no_cgroup_is_a_warning_until_the_cgroup_is_there,
    a_failed_cdi_write_is_a_warning_and_is_tried_again,
);

fn warns(host: &Host, code: &str) -> bool {
    host.warnings().iter().any(|warning| warning == code)
}

/// Starts the agent with a process in the allocation "first". The agent can then no longer read where that
/// process is: in its mount namespace a socket, which nobody can open, covers the process's `cgroup` files.
fn hidden_process(host: &mut Host) -> u32 {
    let mut serve = Command::new("unshare");
    serve.args(["--mount", BIN]).args(host.serve().get_args()).stderr(fs::File::create(host.dir.join("log")).unwrap());
    host.start_with(serve);
    let (pid, cover) = (host.sleeper(), host.dir.join("cover"));
    host.grant("first", json!({"gpu_count": 1, "pids": [pid]}));
    UnixListener::bind(&cover).unwrap();
    for file in [format!("/proc/{pid}/cgroup"), format!("/proc/{pid}/task/{pid}/cgroup")] {
        let mut mount = Command::new("nsenter");
        mount.args(["--mount", "--target", &host.agent_pid().to_string(), "mount", "--bind"]).arg(&cover).arg(file);
        assert!(mount.status().unwrap().success());
    }
    pid
}

fn a_process_whose_cgroup_cannot_be_read_is_not_moved(mut host: Host) {
    let pid = hidden_process(&mut host);
    host.grant_gpus("second", 1);
    for (method, path, body) in [
        ("POST", "/v1/allocations/second/processes", json!({"pid": pid})),
        ("PUT", "/v1/allocations/third", json!({"gpu_count": 1, "pids": [pid]})),
    ] {
        let (status, answer) = host.call(method, path, body);
        assert!(status >= 400, "{path}: {answer}");
        let inside = fs::read_to_string(host.root.join("first/cgroup.procs")).unwrap();
        assert_eq!(inside.trim(), pid.to_string(), "{path} moved the process, and said {answer}");
    }
    assert_eq!(host.free().len(), 6);
}

fn a_process_whose_cgroup_cannot_be_read_is_not_tied(mut host: Host) {
    let pid = hidden_process(&mut host);
    let (status, answer) = host.call("PUT", "/v1/allocations/second", json!({"gpu_count": 1, "tied_to_pid": pid}));
    assert!(status >= 400, "{answer}");
    assert_eq!(host.free().len(), 7);
}

#[test]
fn nothing_is_granted_while_the_hierarchy_cannot_be_listed() {
    let mut host = Host::mock();
    let mut serve = Command::new(host.public_binary());
    serve.args(host.serve().get_args()).stderr(fs::File::create(host.dir.join("log")).unwrap());
    // Root can list any folder.
    if is_root() {
        assert!(Command::new("chown").args(["-R", &NOBODY.to_string()]).arg(&host.dir).status().unwrap().success());
        serve.uid(NOBODY).gid(NOBODY);
    }
    host.start_with(serve);
    host.grant_gpus("before", 1);

    fs::set_permissions(&host.root, Permissions::from_mode(0o311)).unwrap();
    eventually("the warning repair_failed", || warns(&host, "repair_failed"));
    host.refused("enforcement_failed", "PUT", "/v1/allocations/new", json!({"gpu_count": 1}));
    assert_eq!(host.allocation("before")["state"], "active");

    fs::set_permissions(&host.root, Permissions::from_mode(0o711)).unwrap();
    eventually("the warning to clear", || !warns(&host, "repair_failed"));
    host.grant_gpus("new", 1);
}

fn a_guard_that_names_no_cgroup_is_a_warning_until_the_cgroup_is_there(mut host: Host) {
    let logins = host.scratch.join("logins");
    host.set(json!({"cgroups": {"guard": [host.name_of(&logins)]}})).start();
    eventually("the warning guard_missing", || warns(&host, "guard_missing"));
    assert!(host.get("/v1/node")["warnings"].to_string().contains("logins"));

    fs::create_dir(&logins).unwrap();
    eventually("the warning to clear", || !warns(&host, "guard_missing"));
    assert_eq!(host.reachable_in(&logins, &["195:0", "1:3"]), ["1:3"]);
    eventually("no probe to be inside", || fs::remove_dir(&logins).is_ok());
    eventually("the warning to come back", || warns(&host, "guard_missing"));
}

fn a_failed_cdi_write_is_a_warning_and_is_tried_again(mut host: Host) {
    let folder = host.dir.join("cdi");
    write(&folder, "a file, where the folder should be");
    host.start();
    host.grant_gpus("job", 1);
    eventually("the warning cdi_failed", || warns(&host, "cdi_failed"));

    fs::remove_file(&folder).unwrap();
    eventually("the warning to clear", || !warns(&host, "cdi_failed"));
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    let mut specs = files.filter(|file| file.extension().is_some_and(|extension| extension == "json"));
    assert!(specs.any(|spec| fs::read_to_string(spec).unwrap().contains(r#""name":"job""#)));
}

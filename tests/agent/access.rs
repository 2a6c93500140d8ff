//! Roles and quotas.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::*;

fn sleeper_of(host: &Host, uid: u32) -> u32 {
    host.adopt(Command::new("sleep").arg("600").uid(uid).gid(uid).spawn().unwrap())
}

#[test]
fn tcp_callers_get_only_their_role() {
    let (mut host, port) = (Host::mock(), free_port());
    write(host.root.join("theirs/tasks"), "77");
    write(host.root.join("theirs/devices.list"), "c 195:7 rw");
    let clients = [client("a", "schedule"), client("b", "schedule"), client("r", "read"), client("boss", "admin")];
    host.set(
        json!({"api": {"listen": format!("127.0.0.1:{port}"), "clients": clients}, "users": {"min_uid": u32::MAX}}),
    )
    .start();
    let tcp = Caller::tcp(port);
    tcp.get("/healthz");
    tcp.refused("unauthenticated", "GET", "/v1/node", Value::Null);
    tcp.named("stranger").refused("unauthenticated", "GET", "/v1/node", Value::Null);
    assert_eq!(tcp.named("a").grant_gpus("j", 1)["owner"], "client:a");
    tcp.named("r").allocation("j");
    tcp.named("b").refused("id_in_use", "PUT", "/v1/allocations/j", json!({"gpu_count": 1}));
    for (name, method, path, body) in [
        ("r", "PUT", "/v1/allocations/k", json!({"gpu_count": 1})),
        ("r", "POST", "/v1/allocations/j/verify", Value::Null),
        ("b", "DELETE", "/v1/allocations/j", Value::Null),
        ("b", "POST", "/v1/allocations/j/renew", Value::Null),
        ("a", "POST", "/v1/allocations/j/processes", json!({"pid": host.sleeper()})),
        ("a", "POST", "/v1/allocations/j/cgroups", json!({"path": "/x"})),
        ("a", "POST", "/v1/node/cordon", Value::Null),
    ] {
        tcp.named(name).refused("forbidden", method, path, body);
    }
    tcp.named("b").expect(202, "DELETE", "/v1/allocations/theirs", Value::Null);
    tcp.named("boss").release("j");
}

#[test]
fn sighup_reloads_clients_and_a_bad_file_keeps_the_old_ones() {
    let (mut host, port) = (Host::mock(), free_port());
    host.set(json!({"api": {"listen": format!("127.0.0.1:{port}"), "clients": [client("old", "read")]}})).start();
    let tcp = Caller::tcp(port);
    host.set(json!({"api": {"clients": [client("new", "schedule")], "anonymous_read": true}})).config();
    host.signal(host.agent_pid(), Signal::SIGHUP);
    eventually("the old token to be refused", || tcp.named("old").call("GET", "/v1/node", Value::Null).0 == 401);
    tcp.get("/v1/node");
    tcp.refused("forbidden", "PUT", "/v1/allocations/a", json!({"gpu_count": 1}));
    host.set(json!({"api": {"clients": [], "mistyped": 1}})).config();
    host.signal(host.agent_pid(), Signal::SIGHUP);
    eventually("the complaint", || host.log().contains("mistyped"));
    tcp.named("new").grant_gpus("a", 1);
}

on_both_versions!(local_users_get_only_their_role_and_their_quota);

fn local_users_get_only_their_role_and_their_quota(mut host: Host) {
    let group = nix::unistd::Group::from_gid(NOBODY.into()).unwrap().unwrap().name;
    host.set(json!({"users": {"group": group, "max_gpus": 2}})).start();
    host.grant_gpus("roots", 1);
    let program = host.public_binary();
    let by = |uid: u32, args: &[&str]| {
        let output = Command::new(&program)
            .args(args)
            .env("GPUFENCE_AGENT", host.dir.join("api.sock"))
            .uid(uid)
            .gid(uid)
            .output()
            .unwrap();
        (output.status.success(), String::from_utf8(output.stderr).unwrap())
    };
    let fails = |uid, args: &[&str], cause: &str| {
        let (succeeded, said) = by(uid, args);
        assert!(!succeeded && said.contains(cause), "{args:?}: {said}");
    };
    assert!(by(1, &["status"]).0);
    fails(1, &["allocate"], "may not ask for GPUs");
    fails(NOBODY, &["allocate", "-g", "3", "--queue"], "users.max_gpus");
    fails(NOBODY, &["allocate", "--pid", &host.sleeper().to_string()], "another user");
    fails(NOBODY, &["release", "roots"], "is not the owner");
    fails(NOBODY, &["cordon", "0"], "admin");
    fails(NOBODY, &["run", "-g", "0", "--", program.to_str().unwrap(), "allocate"], "inside the job");
    assert!(by(NOBODY, &["allocate", "-g", "2", "--id", "mine", "--pid", &sleeper_of(&host, NOBODY).to_string()]).0);
    fails(NOBODY, &["allocate"], "users.max_gpus");

    host.set(json!({"users": {"max_gpus": 3}})).config();
    host.signal(host.agent_pid(), Signal::SIGHUP);
    let mut again = Command::new(&program);
    again.arg("allocate").env("GPUFENCE_AGENT", host.dir.join("api.sock")).uid(NOBODY).gid(NOBODY);
    eventually("the new quota", || again.output().unwrap().status.success());
}

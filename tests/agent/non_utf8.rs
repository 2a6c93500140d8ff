//! Process names, cgroup names, arguments and environments that are not UTF-8.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

on_both_versions!(
    a_process_with_a_cut_name_is_joined_waited_for_and_killed,
    a_process_joins_from_a_cgroup_whose_name_is_not_utf8,
    a_failed_join_returns_a_process_to_a_cgroup_whose_name_is_not_utf8,
    run_passes_on_any_bytes_whatever_its_own_name,
);

/// The kernel keeps 15 bytes of a name, which here ends in the middle of the eighth letter.
const LONG_NAME: &str = "тренировка";
const LATIN_1: &[u8] = b"caf\xe9";

fn link_to(host: &Host, program: impl AsRef<Path>, name: impl AsRef<Path>) -> PathBuf {
    let link = host.dir.join(name);
    symlink(program, &link).unwrap();
    link
}

fn a_process_with_a_cut_name_is_joined_waited_for_and_killed(mut host: Host) {
    host.start();
    let program = link_to(&host, "/bin/sleep", LONG_NAME);
    let [first, second, tied] = [(); 3].map(|()| {
        let pid = host.adopt(Command::new(&program).arg0("sleep").arg("600").spawn().unwrap());
        eventually("its name", || {
            fs::read(format!("/proc/{pid}/comm")).unwrap().starts_with(&LONG_NAME.as_bytes()[..15])
        });
        pid
    });
    host.grant("a", json!({"gpu_count": 1, "pids": [first]}));
    host.expect(200, "POST", "/v1/allocations/a/processes", json!({"pid": second}));
    let inside = fs::read_to_string(host.root.join("a/cgroup.procs")).unwrap();
    assert!([first, second].iter().all(|pid| inside.lines().any(|line| line == pid.to_string())), "{inside}");
    host.grant("tied", json!({"gpu_count": 1, "tied_to_pid": tied}));
    host.restart();
    assert_eq!(host.free(), [2, 3, 4, 5, 6, 7]);

    host.end(tied);
    host.becomes("tied", "released");
    host.call("DELETE", "/v1/allocations/a?kill=true", Value::Null);
    assert_eq!([host.wait(first), host.wait(second)], [-9, -9]);
    host.becomes("a", "released");
}

fn a_process_joins_from_a_cgroup_whose_name_is_not_utf8(mut host: Host) {
    let home = host.scratch.join(OsStr::from_bytes(LATIN_1));
    fs::create_dir(&home).unwrap();
    host.start();
    let job = host.sleeper_in(&home);
    host.grant("a", json!({"gpu_count": 1, "pids": [job]}));
    assert_eq!(fs::read_to_string(host.root.join("a/cgroup.procs")).unwrap(), format!("{job}\n"));
}

fn a_failed_join_returns_a_process_to_a_cgroup_whose_name_is_not_utf8(mut host: Host) {
    let (Some(cpu), Some(memory)) = (host.add_hierarchy("cpu"), host.add_hierarchy("memory")) else { return };
    let home = memory.with_file_name(OsStr::from_bytes(LATIN_1)).join("session");
    fs::create_dir_all(&home).unwrap();
    let job = host.sleeper_in(&home);
    host.start();
    host.grant("a", json!({"gpu_count": 1, "cpus": 1, "memory_mib": 64}));
    // The memory cgroup is joined before this one.
    fs::remove_dir(cpu.join("a")).unwrap();
    host.refused("enforcement_failed", "POST", "/v1/allocations/a/processes", json!({"pid": job}));
    assert_eq!(fs::read_to_string(home.join("cgroup.procs")).unwrap(), format!("{job}\n"));
}

fn run_passes_on_any_bytes_whatever_its_own_name(mut host: Host) {
    let group = nix::unistd::Group::from_gid(NOBODY.into()).unwrap().unwrap().name;
    host.set(json!({"users": {"group": group}}));
    let program = link_to(&host, host.public_binary(), LONG_NAME);
    let bytes = OsStr::from_bytes(LATIN_1);
    let mut serve = Command::new(&program);
    serve
        .args(host.serve().get_args())
        .arg0(bytes)
        .env(bytes, bytes)
        .stderr(fs::File::create(host.dir.join("log")).unwrap());
    host.start_with(serve);
    // Root moves itself, and a user is moved by the agent.
    for uid in [0, NOBODY] {
        let script = r#"printf '%s %s %s' "$1" "$WORD" "$CUDA_VISIBLE_DEVICES""#;
        let mut run = Command::new(&program);
        run.arg0(bytes).args(["run", "--", "sh", "-c", script, "sh"]).arg(bytes).uid(uid).gid(uid);
        run.env("GPUFENCE_AGENT", host.dir.join("api.sock")).env("WORD", bytes).env(bytes, "1");
        let done = run.output().unwrap();
        assert_eq!(done.stdout, b"caf\xe9 caf\xe9 0", "{done:?}");
        eventually("the GPU to come back", || host.free().len() == 8);
    }
}

#[test]
fn a_caller_with_a_cut_name_has_the_role_of_the_groups_that_it_carries() {
    if !is_root() {
        return skip("root");
    }
    let mut host = Host::mock();
    host.set(json!({"users": {"group": "root"}})).start();
    let program = link_to(&host, host.public_binary(), LONG_NAME);
    let allocate = |groups: &str| {
        let mut command = Command::new("setpriv");
        command.args([&format!("--reuid={NOBODY}"), &format!("--regid={NOBODY}"), groups]).arg(&program);
        command.args(["allocate", "--id", "a"]).env("GPUFENCE_AGENT", host.dir.join("api.sock")).output().unwrap()
    };
    assert_eq!(allocate("--clear-groups").status.code(), Some(1));
    let done = allocate("--groups=0");
    assert!(done.status.success(), "{done:?}");
    assert_eq!(host.allocation("a")["owner"], "user:nobody");
}

#[test]
fn a_simulated_agent_starts_under_a_name_that_is_not_utf8() {
    let mut host = Host::mock();
    host.set(json!({"gpus": {"devices": null, "shared_devices": null}}));
    let mut serve = host.serve();
    serve.arg0(OsStr::from_bytes(LATIN_1)).args(["--simulate", "2"]);
    host.start_with(serve);
    eventually("its suggestions", || host.log().contains("caf\u{fffd} --agent"));
    assert_eq!(host.free(), [0, 1]);
}

//! Probes, when somebody else's rule denies a GPU to the agent's own cgroup.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

on_both_versions!(
    verify_attach_and_the_guard_work_whatever_the_agents_cgroup_denies,
    adoption_finds_the_right_gpus_whatever_the_agents_cgroup_denies,
    doctor_proves_a_fence_whatever_its_own_cgroup_denies,
    a_node_in_dev_is_probed_where_none_can_be_made,
    verify_names_the_cause_where_no_node_is_to_be_had,
);

/// What the agent's cgroup denies for GPUs 0, 1 and 2.
const DENIED: [(u32, u32, &str); 3] = [(195, 0, "m"), (195, 1, "rw"), (195, 2, "rwm")];

/// Adds a rule that is not the agent's. Every other device stays open.
fn deny(host: &Host, cgroup: &Path, (major, minor, access): (u32, u32, &str)) {
    if host.mode == Mode::V1 {
        return fs::write(cgroup.join("devices.deny"), format!("c {major}:{minor} {access}")).unwrap();
    }
    let bits = [('m', 1), ('r', 2), ('w', 4)].iter().filter(|(letter, _)| access.contains(*letter));
    let mask = bits.map(|(_, bit)| bit << 16).sum();
    let instruction = |operation: u8, to: u8, from: u8, offset: i16, value: u32| {
        let registers = if cfg!(target_endian = "little") { from << 4 | to } else { to << 4 | from };
        [&[operation, registers][..], &offset.to_ne_bytes(), &value.to_ne_bytes()].concat()
    };
    let code = [
        instruction(0xb7, 0, 0, 0, 1),     // result = allow
        instruction(0x61, 2, 1, 4, 0),     // load the major
        instruction(0x55, 2, 0, 6, major), // exit if it is another
        instruction(0x61, 2, 1, 8, 0),     // load the minor
        instruction(0x55, 2, 0, 4, minor), // exit if it is another
        instruction(0x61, 2, 1, 0, 0),     // load the access
        instruction(0x57, 2, 0, 0, mask),  // keep its denied part
        instruction(0x15, 2, 0, 1, 0),     // exit if there is none
        instruction(0xb7, 0, 0, 0, 0),     // result = deny
        instruction(0x95, 0, 0, 0, 0),     // exit
    ]
    .concat();
    let (program_type, allow_multi) = (15, 2);
    let head = [[program_type, code.len() as u32 / 8], bpf::pointer(code.as_ptr()), bpf::pointer(c"".as_ptr())];
    let (program, folder) = (bpf::open(bpf::LOAD, head.as_flattened()), File::open(cgroup).unwrap());
    bpf::call(bpf::ATTACH, &[folder.as_raw_fd() as u32, program.as_raw_fd() as u32, bpf::CGROUP_DEVICE, allow_multi]);
}

fn child(host: &Host, name: &str) -> PathBuf {
    let cgroup = host.scratch.join(name);
    fs::create_dir(&cgroup).unwrap();
    cgroup
}

/// A cgroup beside the hierarchy, with the rules in [`DENIED`].
fn confined(host: &Host) -> PathBuf {
    let cgroup = child(host, "agent");
    DENIED.into_iter().for_each(|rule| deny(host, &cgroup, rule));
    assert_eq!(host.reachable_in(&cgroup, &EIGHT[..4]), ["195:0", "195:3"]);
    cgroup
}

fn gpufence_in(host: &Host, cgroup: &Path, subcommand: &str) -> Command {
    let mut command = host.shell_in(cgroup, r#"exec "$@""#);
    command.args([BIN, subcommand, "--config"]).arg(host.config()).env("GPUFENCE_AGENT", host.dir.join("api.sock"));
    command
}

fn start_in(host: &mut Host, cgroup: &Path) {
    let mut serve = gpufence_in(host, cgroup, "serve");
    serve.stderr(File::create(host.dir.join("log")).unwrap());
    host.start_with(serve);
}

/// Whether the fence is as granted, and the devices that were found open.
fn verify(host: &Host, id: &str) -> Value {
    let report = host.expect(200, "POST", &format!("/v1/allocations/{id}/verify"), Value::Null);
    let open = report["devices"].as_array().unwrap().iter().filter(|check| check["actual"] == "allow");
    json!([report["ok"], open.map(|check| &check["device"]).collect::<Vec<_>>()])
}

fn verify_attach_and_the_guard_work_whatever_the_agents_cgroup_denies(mut host: Host) {
    let (own, logins, theirs) = (confined(&host), child(&host, "logins"), child(&host, "theirs"));
    let guard = host.name_of(&logins);
    start_in(host.set(json!({"cgroups": {"guard": [guard]}})), &own);
    host.grant("a", json!({"gpu_ids": ["1", "2"]}));
    let as_granted = json!([true, ["195:1", "195:2", "195:255"]]);
    assert_eq!(verify(&host, "a"), as_granted);
    assert_eq!(host.reachable_in(&logins, &EIGHT), [""; 0]);

    host.expect(200, "POST", "/v1/allocations/a/cgroups", json!({"path": host.name_of(&theirs)}));
    assert_eq!(host.reachable_in(&theirs, &EIGHT), ["195:1", "195:2"]);
    assert_eq!(verify(&host, "a"), as_granted);
    host.release("a");
    assert_eq!(host.reachable_in(&theirs, &EIGHT), EIGHT);
}

fn adoption_finds_the_right_gpus_whatever_the_agents_cgroup_denies(mut host: Host) {
    let (own, found) = (confined(&host), host.root.join("found"));
    fs::create_dir_all(&found).unwrap();
    [0, 3, 4, 5, 6, 7].into_iter().for_each(|minor| deny(&host, &found, (195, minor, "rw")));
    host.sleeper_in(&found);
    start_in(&mut host, &own);
    assert_eq!(minors(&host.allocation("found")), [1, 2]);
}

fn doctor_proves_a_fence_whatever_its_own_cgroup_denies(host: Host) {
    let said = gpufence_in(&host, &confined(&host), "doctor").output().unwrap().stdout;
    let said = String::from_utf8(said).unwrap().split_whitespace().collect::<Vec<_>>().join(" ");
    assert!(said.contains("195:0 and /dev/null open, 7 other nodes denied"), "{said}");
}

fn a_node_in_dev_is_probed_where_none_can_be_made(mut host: Host) {
    // /dev/zero and /dev/full stand in for GPUs. The rules are above both the agent and its hierarchy.
    let (above, theirs) = (host.scratch.clone(), child(&host, "theirs"));
    [(1, 5, "m"), (1, 7, "m")].into_iter().for_each(|rule| deny(&host, &above, rule));
    let own = child(&host, "agent");
    start_in(host.set(json!({"gpus": {"devices": ["1:5", "1:7"], "shared_devices": []}})), &own);
    let granted = host.grant_gpus("a", 1);
    assert_eq!(host.reachable(&granted, &["1:3", "1:5", "1:7"]), ["1:3", "1:5"]);
    host.expect(200, "POST", "/v1/allocations/a/cgroups", json!({"path": host.name_of(&theirs)}));
    assert_eq!(verify(&host, "a"), json!([true, ["1:5"]]));
    assert_eq!(host.reachable_in(&theirs, &["1:3", "1:5", "1:7"]), ["1:3", "1:5"]);
}

fn verify_names_the_cause_where_no_node_is_to_be_had(mut host: Host) {
    // No host has a node for this minor.
    let (own, theirs) = (child(&host, "agent"), child(&host, "theirs"));
    start_in(host.set(json!({"gpus": {"devices": ["195:0", "195:200"]}})), &own);
    host.grant_gpus("a", 1);
    host.expect(200, "POST", "/v1/allocations/a/cgroups", json!({"path": host.name_of(&theirs)}));
    deny(&host, &host.scratch, (195, 200, "rwm"));
    let detail = host.refused("unsatisfiable", "POST", "/v1/allocations/a/verify", Value::Null);
    for part in ["195:200", "mknod", &host.name_of(&own), "DeviceAllow="] {
        assert!(detail.contains(part), "{part}: {detail}");
    }
}

#[test]
fn on_v1_verify_reads_the_list_where_a_rule_above_the_agent_and_its_jobs_denies_a_gpu() {
    let Some(mut host) = Host::real(Mode::V1) else { return };
    deny(&host, &host.scratch, (195, 200, "rwm"));
    let own = child(&host, "agent");
    start_in(host.set(json!({"gpus": {"devices": ["195:0", "195:1", "195:200"]}})), &own);
    host.grant("a", json!({"gpu_ids": ["195:0"]}));
    assert_eq!(verify(&host, "a"), json!([true, ["195:0", "195:255"]]));
    deny(&host, &host.scratch, (195, 0, "rwm"));
    assert_eq!(verify(&host, "a"), json!([false, ["195:255"]]));
}

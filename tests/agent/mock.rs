//! Granting and releasing on mock mounts, which needs no privileges.

use std::fs;
use std::path::Path;

use crate::support::*;

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap()
}

#[test]
fn the_lowest_free_gpus_are_granted_and_the_rest_denied() {
    let mut host = Host::mock();
    host.start();
    let first = host.grant_gpus("first", 2);
    assert_eq!((minors(&first), &first["denied_devices"]), (vec![0, 1], &json!(EIGHT[2..])));
    assert_eq!(
        read(host.root.join("first/devices.deny")),
        EIGHT[2..].iter().map(|node| format!("c {node} rwm\n")).collect::<String>()
    );
    assert_eq!(first["env"]["CUDA_VISIBLE_DEVICES"], "0,1");
    assert_eq!((&first["enforced"]["devices"], &host.get("/v1/node")["enforcing"]), (&json!(false), &json!(false)));
    assert_eq!(minors(&host.grant_gpus("second", 2)), [2, 3]);
    host.release("first");
    assert!(!host.root.join("first").exists());
    assert_eq!(minors(&host.grant_gpus("third", 3)), [0, 1, 4]);
    let env = json!({"CUDA_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void", "GPUFENCE_ALLOCATION": "none"});
    assert_eq!(host.grant_gpus("none", 0)["env"], env);
}

#[test]
fn each_hierarchy_has_only_its_own_controllers_files() {
    let mut host = Host::mock();
    host.start();
    host.grant("a", json!({"gpu_count": 1, "cpus": 1, "memory_mib": 64}));
    let files = |mount: &str| {
        let entries = fs::read_dir(host.dir.join(mount).join("jobs/a")).unwrap();
        let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        names
    };
    assert_eq!(files("cpu"), ["cpu.shares", "tasks"]);
    assert_eq!(files("memory"), ["memory.limit_in_bytes", "tasks"]);
    assert_eq!(files("devices"), ["devices.allow", "devices.deny", "devices.list", "tasks", "trusted.gpufence.record"]);
}

#[test]
fn six_of_eight_are_offered() {
    let mut host = Host::mock();
    host.set(json!({"gpus": {"limit": 6, "exclude": ["195:1", "GPU-mistyped"]}})).start();
    assert_eq!(host.free(), [0, 2, 3, 4, 5, 6]);
    assert!(host.warnings().contains(&"exclude_unmatched".into()));
    assert_eq!(host.grant_gpus("a", 6)["denied_devices"], json!(["195:1", "195:7"]));
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/b", json!({"gpu_count": 1}));
    for request in [json!({"gpu_count": 7}), json!({"gpu_ids": ["7"]}), json!({"gpu_ids": ["GPU-none"], "queue": true})]
    {
        host.refused("unsatisfiable", "PUT", "/v1/allocations/b", request);
    }
}

#[test]
fn containers_are_recovered_from_devices_list_alone() {
    let mut host = Host::mock();
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/hops");
    for file in
        walkdir::WalkDir::new(&fixtures).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file())
    {
        write(host.root.join(file.path().strip_prefix(&fixtures).unwrap()), read(file.path()));
    }
    host.start();
    let free: Vec<Value> =
        host.gpus().into_iter().filter(|gpu| gpu["available"] == true).map(|gpu| gpu["devices"][0].clone()).collect();
    assert_eq!(free, ["195:6", "195:7"]);
    let id = "container_1_0001_01_000002";
    let adopted = host.allocation(id);
    assert_eq!(
        (minors(&adopted), &adopted["origin"], &adopted["owner"]),
        (vec![2, 3], &json!("adopted"), &Value::Null)
    );
    assert_eq!(read(host.root.join(id).join("devices.list")), read(fixtures.join(id).join("devices.list")));
    host.grant_gpus("new", 1);
    assert_eq!(read(host.root.join("new/devices.list")).matches("c 195:").count(), 2, "its GPU and the shared device");
    write(host.root.join(id).join("tasks"), "");
    assert_eq!(host.becomes(id, "released")["release_reason"], "exited");
}

#[test]
fn a_gpu_that_two_adopted_cgroups_can_open_stays_taken_until_both_are_gone() {
    let mut host = Host::mock();
    for (name, list) in [("one", "c 195:0 r\r\n\r\nC 195:1 M\r\n"), ("two.scope", "c 195:0 w\nc *:* m\n")] {
        write(host.root.join(name).join("devices.list"), list);
        write(host.root.join(name).join("tasks"), "77\n");
    }
    host.start();
    assert_eq!((host.free().len(), host.gpus()[0]["allocations"].as_array().unwrap().len()), (7, 2));
    write(host.root.join("one/tasks"), "");
    host.becomes("one", "released");
    assert_eq!(host.free().len(), 7);
    write(host.root.join("two.scope/tasks"), "");
    eventually("the GPU to be free", || host.free().len() == 8);
}

#[test]
fn a_cgroup_is_deleted_only_when_tasks_is_there_and_empty() {
    let mut host = Host::mock();
    host.start();
    host.grant_gpus("a", 2);
    let tasks = host.root.join("a/tasks");
    let job = host.sleeper();
    write(&tasks, job.to_string());
    assert_eq!(host.expect(202, "DELETE", "/v1/allocations/a?kill=true", Value::Null)["state"], "releasing");
    assert_eq!(host.status(job), None, "the agent did not join it, so may not signal it");
    fs::remove_file(&tasks).unwrap();
    host.expect(202, "DELETE", "/v1/allocations/a", Value::Null);
    assert_eq!((host.root.join("a").exists(), host.free().len()), (true, 6));
    write(&tasks, "");
    host.becomes("a", "released");
    assert_eq!((host.root.join("a").exists(), host.free().len()), (false, 8));
}

#[test]
fn processes_that_the_agent_joined_are_pruned_and_killed() {
    let mut host = Host::mock();
    host.start();
    let (brief, long) = (host.sleeper(), host.sleeper());
    host.grant("a", json!({"gpu_count": 1, "pids": [brief, long], "release_when_empty": true}));
    host.refused("wrong_state", "PUT", "/v1/allocations/b", json!({"gpu_count": 1, "pids": [long]}));
    host.restart();
    host.end(brief);
    eventually("tasks to be pruned", || read(host.root.join("a/tasks")) == format!("{long}\n"));
    host.call("DELETE", "/v1/allocations/a?kill=true", Value::Null);
    assert_eq!(host.wait(long), -9);
    host.becomes("a", "released");
}

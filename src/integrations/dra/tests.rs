//! The driver's decisions. `tests/system/engines/kubernetes` runs it in a real cluster.

use serde_json::{Value, from_value, json};

use super::claim::Claim;
use super::grant::POD_LABEL;
use super::protocol::ClaimName;
use super::slice::{Host, device_name};
use crate::wire::GpuId;

/// GPUs 0, 1 and 2 are linked in a row.
fn host(count: u32) -> Host {
    let gpu = |n: u32| {
        json!({"id": format!("GPU-{n}"), "index": n, "vendor": "nvidia", "available": true,
            "devices": [format!("195:{n}")], "processes": [], "allocations": [], "withheld": [],
            "drives_display": false, "hard_memory_limits": false})
    };
    let link = |a, b, score| json!({"a": format!("GPU-{a}"), "b": format!("GPU-{b}"), "score": score});
    Host {
        gpus: from_value((0..count).map(gpu).collect()).unwrap(),
        links: from_value(json!([link(0, 1, 100), link(1, 2, 400), link(2, 3, 50)])).unwrap(),
        allocations: Vec::new(),
        reservations: Vec::new(),
    }
}

impl Host {
    /// An allocation with the driver's label.
    fn add(&mut self, index: Option<usize>, owner: &str, state: &str) {
        let id = format!("job-{}", self.allocations.len());
        index.into_iter().for_each(|index| self.gpus[index].allocations.push(id.parse().unwrap()));
        let allocation = json!({"id": id, "number": 1, "state": state, "owner": owner, "origin": "request", "gpus": [], "env": {},
            "request": {"gpu_count": 1, "labels": {POD_LABEL: "default/a"}}, "denied_devices": [],
            "enforced": {"devices": true, "cpu": false, "memory": false, "gpu_memory": false}, "created_at": "2025-01-01T00:00:00Z",
            "priority": 0, "extensions": [], "stats": {"gpu_seconds": 0}});
        self.allocations.push(from_value(allocation).unwrap());
    }

    fn published(&self, attribute: &str, kind: &str) -> Value {
        self.devices().iter().map(|device| device["attributes"][attribute][kind].clone()).collect()
    }
}

#[test]
fn the_slice_has_free_and_faulty_gpus_and_those_of_running_claims() {
    let mut host = host(8);
    host.add(Some(1), "user:root", "active");
    host.add(Some(2), "user:root", "releasing");
    host.add(Some(3), "user:mallory", "active");
    for (index, reason) in [(4, "unhealthy"), (5, "cordoned"), (6, "busy")] {
        host.gpus[index].withheld.push(from_value(json!({"reason": reason})).unwrap());
    }
    let reservation = json!({"id": "r", "gpu_count": 1, "gpu_ids": ["GPU-7"], "users": ["alice"], "groups": [],
        "from": "2030-01-01T00:00:00Z", "until": "2030-01-02T00:00:00Z", "in_the_way": []});
    host.reservations.push(from_value(reservation).unwrap());
    assert_eq!(host.published("index", "int"), json!([0, 1, 4]));
    assert_eq!(host.published("healthy", "bool"), json!([true, true, false]));

    host.add(None, "user:alice", "queued");
    assert_eq!(host.published("index", "int"), json!([]));
}

#[test]
fn gpus_that_reach_each_other_over_direct_links_are_one_group() {
    assert_eq!(host(4).published("linkGroup", "int"), json!([0, 0, 0, 3]));
    assert_eq!(host(4).published("linkedGpus", "int"), json!([1, 2, 1, 0]));
}

#[test]
fn a_model_is_cut_to_what_the_api_server_takes() {
    let mut host = host(2);
    host.gpus[0].model = Some(format!("x{}", "é".repeat(40)));
    assert_eq!(host.published("model", "string"), json!([format!("x{}", "é".repeat(31)), ""]));
}

#[test]
fn a_claim_gets_only_gpus_of_this_node_and_never_a_second_grant() {
    let (gpus, device) = (host(2).gpus, device_name(&GpuId::new("GPU-1")));
    let read = |uid: &str, key: &str, value: Value| {
        let mut choice = json!({"request": "big/any", "driver": "gpufence.local", "pool": "here", "device": device});
        choice[key] = value;
        let nic = json!({"request": "nic", "driver": "example.com", "pool": "here", "device": "eth1"});
        let object = json!({"metadata": {"uid": uid}, "status": {"allocation": {"devices": {"results": [nic, choice]}},
            "reservedFor": [{"resource": "pods", "name": "a", "uid": "p"}]}});
        let claim = Claim::read(&ClaimName { uid: "c".into(), ..ClaimName::default() }, &object, "here", &gpus);
        claim.map_or_else(|error| error.to_string(), |it| format!("{} {}", it.gpus[0].0, it.gpus[0].1.index))
    };
    assert_eq!(read("c", "adminAccess", json!(false)), "big 1");
    assert!(read("c", "adminAccess", json!(true)).contains("adminAccess"));
    assert!(read("c", "pool", json!("there")).contains("has no GPU there/"));
    assert!(read("c", "device", json!("gpu-0")).contains("has no GPU here/gpu-0"));
    assert!(read("d", "pool", json!("here")).contains("replaced"));
}

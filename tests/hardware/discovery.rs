//! What is offered, and what the kernel then lets a job open.

use crate::machine::{UVM_MAJOR, address, uuid};
use crate::support::{minors, on_both_versions};
use crate::*;

on_both_versions!(
    a_fence_follows_the_card_and_not_its_minor,
    a_display_adapter_stays_open_and_every_other_drm_node_does_not,
    an_amd_partition_opens_its_own_nodes_and_kfd,
    a_running_job_gains_uvm_when_it_loads_but_no_new_card,
);

fn a_fence_follows_the_card_and_not_its_minor(host: Host) {
    let machine = Machine::nvidia(&[2, 0, 1]);
    let host = serving(host, &machine);
    let nodes = ["195:0", "195:1", "195:2", "195:255"];
    let job = host.grant_gpus("a", 1);
    assert_eq!(host.reachable(&job, &nodes), [job["gpus"][0]["devices"][0].as_str().unwrap(), "195:255"]);
    host.release("a");

    let job = host.grant("b", json!({"gpu_ids": ["0"]}));
    assert_eq!((&job["env"]["NVIDIA_VISIBLE_DEVICES"], minors(&job)), (&json!(uuid(0)), vec![2]));
    assert_eq!(host.reachable(&job, &nodes), ["195:2", "195:255"]);

    // The driver is loaded again, and numbers the cards otherwise.
    let mut host = host;
    host.crash();
    (0..3).for_each(|card| machine.describe(card, card as u32, &uuid(card)));
    host.start();
    assert_eq!((minors(&host.allocation("b")), host.free()), (vec![0], vec![1, 2]));
    assert_eq!(host.reachable(&job, &nodes), ["195:0", "195:255"]);
}

fn a_display_adapter_stays_open_and_every_other_drm_node_does_not(host: Host) {
    let machine = Machine::from_fixture("drm");
    let host = serving(host, &machine);
    let job = host.grant("a", json!({"gpu_ids": ["0000:43:00.0"]}));
    let nodes = ["226:0", "226:1", "226:2", "226:128", "226:129", "226:132", "261:0"];
    assert_eq!(host.reachable(&job, &nodes), ["226:0", "226:1", "226:128"]);
}

fn an_amd_partition_opens_its_own_nodes_and_kfd(host: Host) {
    let machine = Machine::from_fixture("amd");
    machine.write("proc/devices", "Character devices:\n226 drm\n472 kfd\n");
    let host = serving(host, &machine);
    let job = host.grant("a", json!({"gpu_ids": ["GPU-00000000000000b2-p1"]}));
    let nodes = ["226:1", "226:2", "226:3", "226:128", "226:129", "226:130", "226:131", "472:0"];
    assert_eq!(host.reachable(&job, &nodes), ["226:2", "226:130", "472:0"]);
    assert_eq!((&job["env"]["ROCR_VISIBLE_DEVICES"], job["env"].get("CUDA_VISIBLE_DEVICES")), (&json!("0"), None));
}

fn a_running_job_gains_uvm_when_it_loads_but_no_new_card(host: Host) {
    let machine = Machine::nvidia(&[0]);
    machine.write("proc/devices", "Character devices:\n195 nvidia-frontend\n");
    let host = serving(host, &machine);
    let job = host.grant_gpus("a", 1);
    machine.write("proc/devices", format_args!("Character devices:\n195 nvidia\n{UVM_MAJOR} nvidia-uvm\n"));
    machine.set(address(1), format_args!("uuid {}", uuid(1)));
    machine.describe(1, 1, &uuid(1));
    let uvm = format!("{UVM_MAJOR}:0");
    eventually("the new card", || host.free() == [1]);
    eventually("uvm to open", || host.reachable(&job, &["195:0", "195:1", &uvm]) == ["195:0", &uvm]);
}

#[test]
fn the_mask_of_an_intel_grant_counts_whole_cards() {
    let machine = Machine::from_fixture("drm");
    let job = serving(Host::mock(), &machine).grant("a", json!({"gpu_count": 2, "model": "intel"}));
    let env = json!({
        "ZE_AFFINITY_MASK": "0,1",
        "ZE_FLAT_DEVICE_HIERARCHY": "COMPOSITE",
        "NVIDIA_VISIBLE_DEVICES": "void",
        "GPUFENCE_ALLOCATION": "a",
    });
    assert_eq!(job["env"], env);
}

#[test]
fn the_report_has_what_nvml_says_of_each_card() {
    let machine = Machine::nvidia(&[1, 0]);
    for fact in ["memory 40960 31000", "use 97", "temperature 74 92 89"] {
        machine.set(address(1), fact);
    }
    let host = serving(Host::mock(), &machine);
    assert_eq!(column(&host, "id"), json!([uuid(0), uuid(1)]));
    assert_eq!(column(&host, "devices"), json!([["195:1"], ["195:0"]]));
    assert_eq!(column(&host, "memory_mib"), json!([81559, 40960]));
    assert_eq!(column(&host, "memory_used_mib"), json!([480, 31000]));
    assert_eq!(column(&host, "utilization_percent"), json!([0, 97]));
    assert_eq!(column(&host, "temperature_celsius"), json!([31, 74]));
    assert_eq!(host.free(), [0, 1], "used memory alone makes no GPU busy");
}

#[test]
fn a_card_that_was_granted_before_its_uuid_was_known_is_not_granted_again() {
    let machine = Machine::nvidia(&[0, 1]);
    machine.remove(machine.library());
    (0..2).for_each(|card| machine.describe(card, card as u32, UNKNOWN_UUID));
    let mut host = serving(Host::mock(), &machine);
    assert_eq!(minors(&host.grant_gpus("a", 1)), [0]);
    (0..2).for_each(|card| machine.describe(card, card as u32, &uuid(card)));
    eventually("the UUIDs", || column(&host, "id") == json!([uuid(0), uuid(1)]));
    assert_eq!(host.free(), [1]);
    host.restart();
    assert_eq!(host.free(), [1]);
    host.release("a");
    assert_eq!(host.free(), [0, 1]);
}

//! Which GPUs a request gets where they differ, by what it can name them, and what the job is told.

use crate::machine::{NO_PROCESS, address, slice_uuid, uuid};
use crate::*;

fn order_of_grants(host: &Host) -> Vec<u64> {
    (0..host.free().len()).flat_map(|n| indexes(&host.grant_gpus(&format!("job-{n}"), 1))).collect()
}

#[test]
fn a_gpu_with_a_desktop_goes_late_and_one_with_leaked_memory_last() {
    let machine = Machine::nvidia(&[0, 1, 2, 3]);
    machine.set(address(0), "memory 81559 70000");
    machine.add(address(1), format_args!("draw {NO_PROCESS} 120"));
    machine.set(address(2), "memory 81559 20389");
    let host = serving(Host::mock(), &machine);
    assert!(warning(&host, "memory_in_use").unwrap().starts_with("GPU 0 has about 69 GiB"));
    assert_eq!(column(&host, "drives_display"), json!([false, true, false, false]));
    assert_eq!(indexes(&host.grant_gpus("three", 3)), [1, 2, 3]);
    host.release("three");
    assert_eq!(order_of_grants(&host), [2, 3, 1, 0]);
    machine.add(address(0), format_args!("draw {} 69000", NO_PROCESS + 1));
    eventually("the memory to have an owner", || warning(&host, "memory_in_use").is_none());
}

#[test]
fn the_smallest_card_that_is_sold_as_large_enough_goes_first() {
    let machine = Machine::nvidia(&[0, 1, 2, 3]);
    for (card, mib) in [143_771, 46_068, 81_920, 81_559].into_iter().enumerate() {
        machine.set(address(card), format_args!("memory {mib} 400"));
    }
    let host = serving(Host::mock(), &machine);
    let at_least = |count: u32, gib: u64| json!({"gpu_count": count, "min_gpu_memory_mib": gib * 1024});
    host.refused("unsatisfiable", "PUT", "/v1/allocations/a", at_least(2, 81));
    assert_eq!(indexes(&host.grant("a", at_least(2, 80))), [2, 3]);
    assert_eq!(indexes(&host.grant("b", at_least(1, 48))), [1]);
    assert_eq!(indexes(&host.grant("c", at_least(1, 48))), [0]);
}

#[test]
fn several_gpus_are_whole_cards_unless_slices_are_named() {
    let machine = Machine::nvidia(&[0, 1, 2]);
    machine.divide(0, 0, &[(0, 1, 0), (1, 2, 0), (2, 3, 0), (3, 4, 0)]);
    let host = serving(Host::mock(), &machine);
    assert_eq!(host.get("/v1/node")["max_allocation"]["gpus"], 2);
    assert!(host.refused("unsatisfiable", "PUT", "/v1/allocations/a", json!({"gpu_count": 3})).contains("MIG slice"));
    assert_eq!(indexes(&host.grant("a", json!({"gpu_count": 2, "model": "h100"}))), [4, 5]);
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/b", json!({"gpu_count": 2}));
    let by_id = host.grant("b", json!({"gpu_ids": ["0", "1"]}));
    assert_eq!(by_id["env"]["CUDA_VISIBLE_DEVICES"], format!("{},{}", slice_uuid(0, 0), slice_uuid(0, 1)));
    assert_eq!(indexes(&host.grant("c", json!({"gpu_count": 2, "model": "1G.10GB"}))), [2, 3]);
}

#[test]
fn a_card_that_goes_into_mig_mode_is_not_missing() {
    let machine = Machine::nvidia(&[0, 1]);
    let host = serving(Host::mock(), &machine);
    machine.divide(0, 0, &[]);
    eventually("the new mode", || host.free() == [1]);
    assert!(withheld(&host, 0, "excluded").contains("MIG mode with no slice"));
    machine.set(address(0), "mig 0");
    eventually("the old mode", || host.free() == [0, 1]);
}

#[test]
fn eight_hex_digits_of_an_id_name_its_gpu() {
    let machine = Machine::nvidia(&[0, 1, 2]);
    let twin = uuid(1).replace("cafe", "beef");
    machine.describe(2, 2, &twin);
    machine.set(address(2), format_args!("uuid {twin}"));
    let ab = "GPU-abcdef01-0000-4000-8000-00000000cafe";
    machine.describe(0, 0, ab);
    machine.set(address(0), format_args!("uuid {ab}"));
    let mut host = serving(Host::mock(), &machine);
    for name in ["GPU-abcdef01", "gpu-ABCDEF01-00", "abcdef01"] {
        assert_eq!(host.get(&format!("/v1/gpus/{name}"))["id"], ab);
    }
    host.refused("not_found", "GET", "/v1/gpus/GPU-abcdef0", Value::Null);
    assert!(host.refused("invalid_request", "GET", "/v1/gpus/GPU-00000001", Value::Null).contains("several"));
    host.set(json!({"gpus": {"exclude": ["GPU-abcdef01"]}})).restart();
    assert_eq!(host.free(), [1, 2]);
}

#[test]
fn a_declared_card_is_known_to_container_runtimes_by_its_uuid() {
    let (machine, mut host) = (Machine::nvidia(&[1, 0]), Host::mock());
    host.discover(machine.root(), Some(machine.library()))
        .set(json!({"gpus": {"devices": ["195:0", "195:1"]}}))
        .start();
    let job = host.grant("a", json!({"gpu_ids": [uuid(1)]}));
    assert_eq!(
        (&job["gpus"][0]["id"], &job["env"]["NVIDIA_VISIBLE_DEVICES"]),
        (&json!("declared-195-0"), &json!(uuid(1)))
    );
    machine.forget_uuid(1, 0);
    host.restart();
    assert_eq!(host.allocation("a")["env"], job["env"]);
}

#[test]
fn only_cards_that_are_there_use_up_the_limit() {
    let (machine, mut host) = (Machine::nvidia(&[0, 1, 2, 3]), Host::mock());
    host.set(json!({"gpus": {"limit": 2}}));
    let host = serving(host, &machine);
    machine.remove(format!("proc/driver/nvidia/gpus/{}", address(0)));
    eventually("the next card to be offered", || host.free() == [1, 2]);
    assert_eq!(host.get("/v1/node")["capacity"]["gpus"], 2);
    host.refused("unsatisfiable", "PUT", "/v1/allocations/a", json!({"gpu_count": 3, "queue": true}));
}

#[test]
fn a_job_inherits_no_variable_that_would_hide_its_gpus() {
    let masks = [
        "CUDA_VISIBLE_DEVICES",
        "HIP_VISIBLE_DEVICES",
        "ROCR_VISIBLE_DEVICES",
        "GPU_DEVICE_ORDINAL",
        "ZE_AFFINITY_MASK",
    ];
    for (name, count, expected) in [
        ("amd", "2", "HIP_VISIBLE_DEVICES=0,1 ROCR_VISIBLE_DEVICES=0,1"),
        ("amd", "0", "CUDA_VISIBLE_DEVICES= HIP_VISIBLE_DEVICES= ROCR_VISIBLE_DEVICES="),
        ("mig", "2", "CUDA_DEVICE_ORDER=PCI_BUS_ID CUDA_VISIBLE_DEVICES=0,1"),
    ] {
        let (machine, mut host) = (Machine::from_fixture(name), Host::mock());
        host.set(json!({"launch": {"enabled": true}}));
        let host = serving(host, &machine);
        let seen = |printed: &[u8]| {
            let is_of_gpus =
                |line: &&str| masks.iter().chain(&["CUDA_DEVICE_ORDER"]).any(|name| line.starts_with(name));
            let mut lines: Vec<&str> = str::from_utf8(printed).unwrap().lines().filter(is_of_gpus).collect();
            lines.sort();
            lines.join(" ")
        };
        let run =
            host.command(&["run", "-g", count, "--", "env"]).envs(masks.map(|mask| (mask, "5"))).output().unwrap();
        assert_eq!(seen(&run.stdout), expected);

        host.grant_gpus("launched", count.parse().unwrap());
        let env: serde_json::Map<_, _> = masks.into_iter().map(|mask| (mask.to_owned(), json!("5"))).collect();
        let launch = json!({"command": ["env"], "user": nix::unistd::geteuid().to_string(), "env": env});
        host.expect(201, "PUT", "/v1/allocations/launched/launch", launch);
        host.becomes("launched", "released");
        assert_eq!(seen(host.cli(&["logs", "launched"]).1.as_bytes()), expected);
    }
}

//! MIG slices as GPUs.

use crate::machine::{CAPS_MAJOR, capability, slice_uuid, uuid};
use crate::support::on_both_versions;
use crate::*;

on_both_versions!(a_slice_opens_its_card_and_its_own_capabilities_only);

/// Card 0, which has minor 1, is in three slices; the last two share a GPU instance.
fn divided() -> Machine {
    let machine = Machine::nvidia(&[1, 0]);
    machine.divide(0, 1, &[(0, 1, 0), (1, 2, 0), (2, 2, 1)]);
    machine
}

fn a_slice_opens_its_card_and_its_own_capabilities_only(host: Host) {
    let machine = divided();
    let mut host = serving(host, &machine);
    let [gi1, ci10, gi2, ci20, ci21, unmade] =
        [(1, None), (1, Some(0)), (2, None), (2, Some(0)), (2, Some(1)), (3, None)]
            .map(|(gi, ci)| format!("{CAPS_MAJOR}:{}", capability(1, gi, ci)));
    let [config, monitor] = [1, 2].map(|minor| format!("{CAPS_MAJOR}:{minor}"));
    let nodes = ["195:0", "195:1", "195:255", &config, &monitor, &gi1, &ci10, &gi2, &ci20, &ci21, &unmade];
    let jobs = [0, 1, 2, 3].map(|index| host.grant(&format!("job-{index}"), json!({"gpu_ids": [index.to_string()]})));
    let env = &jobs[1]["env"];
    assert_eq!((&env["CUDA_VISIBLE_DEVICES"], &env["NVIDIA_VISIBLE_DEVICES"]), (&json!("0"), &json!(slice_uuid(0, 1))));
    let check = |host: &Host| {
        assert_eq!(host.reachable(&jobs[0], &nodes), ["195:1", "195:255", &gi1, &ci10]);
        assert_eq!(host.reachable(&jobs[1], &nodes), ["195:1", "195:255", &gi2, &ci20]);
        assert_eq!(host.reachable(&jobs[2], &nodes), ["195:1", "195:255", &gi2, &ci21]);
        assert_eq!(host.reachable(&jobs[3], &nodes), ["195:0", "195:255"]);
        assert_eq!(host.free(), [0; 0]);
    };
    check(&host);

    // An agent that comes back without NVML cannot list the slices, and must not take them away.
    machine.remove(machine.library());
    host.restart();
    check(&host);
    host.lose_store();
    host.start();
    check(&host);
}

#[test]
fn slices_of_one_card_are_granted_and_freed_one_by_one() {
    let machine = divided();
    let host = serving(Host::mock(), &machine);
    assert_eq!(column(&host, "parent"), json!([uuid(0), uuid(0), uuid(0), null]));
    let small = json!({"gpu_count": 1, "model": "1g.10gb"});
    assert_eq!(["a", "b"].map(|id| indexes(&host.grant(id, small.clone()))), [[0], [1]]);
    host.release("a");
    assert_eq!(host.free(), [0, 2, 3]);
    host.refused("invalid_request", "PUT", "/v1/allocations/c", json!({"gpu_ids": ["195:1"]}));
}

#[test]
fn a_card_that_is_divided_under_its_holder_offers_no_slice_until_it_is_released() {
    let machine = Machine::nvidia(&[0, 1]);
    let host = serving(Host::mock(), &machine);
    host.grant("whole", json!({"gpu_ids": ["0"]}));
    machine.divide(0, 0, &[(0, 1, 0), (1, 2, 0)]);
    eventually("the slices", || column(&host, "id") == json!([slice_uuid(0, 0), slice_uuid(0, 1), uuid(1)]));
    assert_eq!(host.free(), [2]);
    host.release("whole");
    assert_eq!(host.free(), [0, 1, 2]);
}

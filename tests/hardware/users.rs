//! Who computes on a GPU: its own jobs, strays, and shares that take too much.

use std::fs::File;
use std::process::Command;

use crate::machine::address;
use crate::support::on_both_versions;
use crate::*;

on_both_versions!(
    each_process_is_listed_with_its_allocation_and_only_an_outsider_makes_a_gpu_busy,
    an_allocation_that_stays_over_its_share_is_ended_and_its_neighbour_is_not,
);

fn each_process_is_listed_with_its_allocation_and_only_an_outsider_makes_a_gpu_busy(host: Host) {
    let machine = Machine::nvidia(&[1, 0]);
    let host = serving(host, &machine);
    let (worker, stray) = (host.sleeper(), host.sleeper());
    host.grant("job", json!({"gpu_ids": ["0"], "pids": [worker]}));
    machine.add(address(0), format_args!("compute {worker} 5000"));
    machine.add(address(1), format_args!("compute {stray} 300"));
    next_round(&host, &machine, 0);
    let listed = json!([
        [{"pid": worker, "user": "root", "allocation": "job", "memory_mib": 5000}],
        [{"pid": stray, "user": "root", "allocation": null, "memory_mib": 300}],
    ]);
    assert_eq!((column(&host, "processes"), &host.gpus()[0]["withheld"]), (listed, &json!([])));
    assert!(withheld(&host, 1, "busy").contains(&stray.to_string()));

    let waiting = json!({"gpu_count": 1, "queue": true});
    host.expect(202, "PUT", "/v1/allocations/next", waiting);
    machine.unset(address(1), "compute");
    assert_eq!(indexes(&host.becomes("next", "active")), [1]);
}

#[test]
fn the_driver_is_asked_before_a_released_gpu_is_granted_again() {
    let machine = Machine::nvidia(&[0]);
    let mut host = Host::mock();
    // No round of readings comes during this test.
    host.set(json!({"cgroups": {"reconcile_interval_ms": 3_600_000, "release_timeout_ms": 60_000}}));
    let host = serving(host, &machine);
    host.grant_gpus("first", 1);
    host.expect(202, "PUT", "/v1/allocations/second", json!({"gpu_count": 1, "queue": true}));
    machine.add(address(0), format_args!("compute {} 300", host.sleeper()));
    host.release("first");
    withheld(&host, 0, "busy");
    assert_eq!(host.allocation("second")["state"], "queued");
}

#[test]
fn a_program_in_ignore_holders_makes_no_gpu_busy() {
    let machine = Machine::nvidia(&[0, 1]);
    let mut host = Host::mock();
    host.set(json!({"gpus": {"ignore_holders": ["sleep"]}}));
    machine.add(address(0), format_args!("draw {} 90", host.sleeper()));
    machine.add(address(1), format_args!("draw {} 90", std::process::id()));
    assert_eq!(serving(host, &machine).free(), [0]);
}

#[test]
fn where_no_driver_says_who_computes_an_open_node_counts() {
    let mut host = Host::mock();
    // /dev/full stands in for a GPU that really opens.
    host.set(json!({"gpus": {"devices": ["1:7", "195:1"]}})).start();
    let stray = host.adopt(Command::new("sleep").arg("600").stdin(File::open("/dev/full").unwrap()).spawn().unwrap());
    let is_listed = || host.gpus()[0]["processes"].as_array().unwrap().iter().any(|process| process["pid"] == stray);
    eventually("the stray to be found", is_listed);
    assert_eq!(host.free(), [1]);
    host.end(stray);
    eventually("the GPU to come back", || host.free() == [0, 1]);
}

#[test]
fn shares_pack_onto_one_gpu_until_its_memory_is_spoken_for() {
    let machine = Machine::nvidia(&[0, 1]);
    let host = serving(Host::mock(), &machine);
    let share = json!({"gpu_count": 1, "share_mib": 40000});
    assert_eq!(["a", "b", "c"].map(|id| indexes(&host.grant(id, share.clone()))), [[0], [0], [1]]);
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/whole", json!({"gpu_count": 1}));
    host.refused("unsatisfiable", "PUT", "/v1/allocations/huge", json!({"gpu_count": 1, "share_mib": 81560}));
}

fn an_allocation_that_stays_over_its_share_is_ended_and_its_neighbour_is_not(host: Host) {
    let machine = Machine::nvidia(&[0]);
    let host = serving(host, &machine);
    let [modest, first, second] = [(); 3].map(|()| host.sleeper());
    host.grant("modest", json!({"gpu_count": 1, "share_mib": 8000, "pids": [modest]}));
    host.grant("greedy", json!({"gpu_count": 1, "share_mib": 8000, "pids": [first, second]}));
    for (pid, mib) in [(modest, 8000), (first, 4000), (second, 4001)] {
        machine.add(address(0), format_args!("compute {pid} {mib}"));
    }
    assert_eq!(host.becomes("greedy", "released")["release_reason"], "over_share");
    assert!(host.wait(first) < 0 && host.wait(second) < 0);
    next_round(&host, &machine, 0);
    assert_eq!((&host.allocation("modest")["state"], host.status(modest)), (&json!("active"), None));
}

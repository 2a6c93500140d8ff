//! The queue goes by what is true of the GPUs now: their ids, their health and their users.

use crate::machine::{GPU_IS_LOST, XID, address, uuid};
use crate::*;

#[test]
fn a_queued_request_for_a_named_gpu_follows_its_id_becoming_a_uuid() {
    let machine = Machine::nvidia(&[0, 1]);
    machine.forget_uuid(1, 1);
    let host = serving(Host::mock(), &machine);
    let first_id = host.gpus()[1]["id"].clone();
    assert_ne!(first_id, uuid(1));
    host.grant("first", json!({"gpu_ids": [first_id]}));
    host.expect(202, "PUT", "/v1/allocations/second", json!({"gpu_ids": [first_id], "queue": true}));

    machine.describe(1, 1, &uuid(1));
    machine.unset(address(1), "fail");
    eventually("the UUID", || column(&host, "id") == json!([uuid(0), uuid(1)]));
    assert_eq!(host.allocation("second")["state"], "queued");
    host.release("first");
    assert_eq!(host.becomes("second", "active")["gpus"][0]["id"], uuid(1));
}

/// What happens to the one card while the agent is not looking.
#[derive(Clone, Copy)]
enum Change {
    Lost,
    Busy,
}

/// Changes the card and uncordons at once. A grant would stand, so "second" shows even the briefest mistake.
fn assert_not_granted_after(change: Change, uncordon: &str, host: &Host, machine: &Machine) {
    let (fact, words) = match change {
        Change::Lost => (format!("fail * {GPU_IS_LOST}"), "fallen off the bus"),
        Change::Busy => (format!("compute {} 300", host.sleeper()), "busy"),
    };
    machine.set(address(0), &fact);
    post(host, uncordon);
    eventually("the agent to see the change", || {
        let is_seen = host.gpus()[0]["withheld"].to_string().contains(words);
        assert_eq!(host.allocation("second")["state"], "queued");
        is_seen
    });

    machine.unset(address(0), fact.split(' ').next().unwrap());
    eventually("the grant, now that the card is well", || {
        if host.gpus()[0]["withheld"].to_string().contains("fallen off the bus") {
            post(host, "/v1/gpus/0/uncordon");
        }
        host.allocation("second")["state"] == "active"
    });
}

fn uncordon_a_drained_node(change: Change) {
    let machine = Machine::nvidia(&[0]);
    let host = serving(Host::mock(), &machine);
    users::line_up(&host);
    post(&host, "/v1/node/cordon");
    host.release("first");
    eventually("the driver to be let go", || machine.is_held_by(host.agent_pid()) == (false, false));
    assert_not_granted_after(change, "/v1/node/uncordon", &host, &machine);
}

fn uncordon_a_faulty_gpu(change: Change) {
    let (machine, mut host) = (Machine::nvidia(&[0]), Host::mock());
    // Long enough that the uncordon comes before the next round of readings.
    host.set(json!({"cgroups": {"reconcile_interval_ms": 1500, "release_timeout_ms": 60_000}}));
    let host = serving(host, &machine);
    users::line_up(&host);
    machine.add(address(0), format_args!("event {XID} 74"));
    eventually("the fault", || host.gpus()[0]["withheld"].to_string().contains("unhealthy"));
    host.release("first");
    assert_not_granted_after(change, "/v1/gpus/0/uncordon", &host, &machine);
}

#[test]
fn a_card_lost_while_the_node_was_drained_is_not_granted_at_the_uncordon() {
    uncordon_a_drained_node(Change::Lost);
}

#[test]
fn a_card_taken_while_the_node_was_drained_is_not_granted_at_the_uncordon() {
    uncordon_a_drained_node(Change::Busy);
}

#[test]
fn a_faulty_card_that_has_just_been_lost_is_not_granted_at_its_uncordon() {
    uncordon_a_faulty_gpu(Change::Lost);
}

#[test]
fn a_faulty_card_that_has_just_been_taken_is_not_granted_at_its_uncordon() {
    uncordon_a_faulty_gpu(Change::Busy);
}

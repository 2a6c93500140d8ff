//! `/metrics`.

use std::collections::BTreeMap;

use crate::machine::{address, uuid};
use crate::support::{Host, Value, eventually, json};
use crate::{admit, on_nvidia};

/// Each series, without its `gpufence_`.
fn scrape(host: &Host) -> BTreeMap<String, f64> {
    let text = host.get("/metrics");
    let samples = text.as_str().unwrap().lines().filter(|line| !line.starts_with('#'));
    let pairs = samples.map(|line| line.strip_prefix("gpufence_").unwrap().rsplit_once(' ').unwrap());
    pairs.map(|(series, value)| (series.to_owned(), value.parse().unwrap())).collect()
}

#[test]
fn they_follow_grants_the_queue_refusals_repairs_and_faults() {
    let (host, machine) = on_nvidia();
    let first = host.grant_gpus("first", 3);
    host.grant_gpus("none", 0);
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/large", json!({"gpu_count": 2}));
    host.expect(202, "PUT", "/v1/allocations/next", json!({"gpu_count": 2, "queue": true}));
    let waiting = scrape(&host);
    assert_eq!((waiting["queue_length"], waiting["queue_wait_seconds_count"]), (1.0, 0.0));
    assert!(waiting["queue_oldest_seconds"] > 0.0);

    host.release("first");
    let next = host.becomes("next", "active");
    host.expect(200, "POST", "/v1/allocations/next/renew", Value::Null);
    std::fs::remove_file(host.root.join("none/trusted.gpufence.record")).unwrap();
    machine.set(address(0), "use 75");
    machine.set(address(3), "ecc 1");
    eventually("the fault and the repair", || host.free().len() == 1 && host.get("/v1/node")["repairs"] == 1);

    let (found, gpu) = (scrape(&host), format!(r#"gpu="{}",index="0""#, uuid(0)));
    assert_eq!(next["gpus"][0]["index"], 0);
    for (series, value) in [
        (r#"gpus{state="held"}"#, 2.0),
        (r#"gpus{state="free"}"#, 1.0),
        (r#"gpus{state="unhealthy"}"#, 1.0),
        (r#"gpus{state="missing"}"#, 0.0),
        (r#"allocations{state="active"}"#, 2.0),
        (r#"refusals_total{code="insufficient_gpus"}"#, 1.0),
        (r#"releases_total{reason="requested"}"#, 1.0),
        (r#"warnings{code="not_enforcing"}"#, 1.0),
        (&format!("gpu_utilization_ratio{{{gpu}}}"), 0.75),
        (&format!("gpu_memory_used_bytes{{{gpu}}}"), 480.0 * 1024.0 * 1024.0),
        (&format!("gpu_held_ratio{{{gpu},owner={}}}", first["owner"]), 1.0),
        ("grant_duration_seconds_count", 2.0),
        ("queue_wait_seconds_count", 1.0),
        ("queue_length", 0.0),
        ("repairs_total", 1.0),
        ("gpu_faults_total", 1.0),
        ("enforcing", 0.0),
    ] {
        assert_eq!(found.get(series), Some(&value), "{series} in {found:#?}");
    }
}

#[test]
fn jobs_and_labels_add_no_series_and_owners_only_up_to_a_limit() {
    let (mut host, names) = (Host::mock(), std::array::from_fn::<_, 40, _>(|n| format!("team-{n}")));
    let callers = admit(&mut host, names.each_ref().map(String::as_str));
    host.set(json!({"gpus": {"declared_memory_mib": 6400}})).start();
    let gauges = |all: &BTreeMap<String, f64>| all.keys().filter(|series| !series.starts_with("usage_")).count();
    let before = gauges(&scrape(&host));
    for (caller, name) in callers.iter().zip(&names) {
        caller.grant(name, json!({"gpu_ids": ["0"], "share_mib": 100, "labels": {"job": name}}));
    }
    let after = scrape(&host);
    assert_eq!(gauges(&after) - before, 33);
    assert!(after.keys().all(|series| !series.contains("label:")));
    assert_eq!(after[r#"gpu_held_ratio{gpu="declared-195-0",index="0",owner="other"}"#], 8.0 / 64.0);
}

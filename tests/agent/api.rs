//! Requests, answers and problems.

use std::io::Write;
use std::os::unix::net::UnixStream;

use crate::support::*;

fn started() -> Host {
    let mut host = Host::mock();
    host.start();
    host
}

fn ids(list: &Value) -> Vec<&str> {
    list["allocations"].as_array().unwrap().iter().map(|allocation| allocation["id"].as_str().unwrap()).collect()
}

#[test]
fn every_request_is_safe_to_repeat_and_an_id_is_used_once() {
    let mut host = started();
    let first = host.grant_gpus("a", 2);
    assert_eq!(host.expect(200, "PUT", "/v1/allocations/a", json!({"gpu_count": 2, "queue": false})), first);
    host.refused("id_in_use", "PUT", "/v1/allocations/a", json!({"gpu_count": 3}));
    let released = host.release("a");
    host.restart();
    assert_eq!(host.release("a"), released);
    host.refused("id_in_use", "PUT", "/v1/allocations/a", json!({"gpu_count": 2}));
    host.set(json!({"retention_seconds": 0})).restart();
    eventually("the record to be dropped", || host.call("GET", "/v1/allocations/a", Value::Null).0 == 404);
    host.grant_gpus("a", 1);
}

#[test]
fn a_bad_request_names_its_cause_and_changes_nothing() {
    let host = started();
    let labels: serde_json::Map<_, _> = (0..65).map(|n| (n.to_string(), json!(""))).collect();
    for (body, cause) in [
        (json!([1]), "object"),
        (json!({}), "gpu_count"),
        (json!({"gpu_count": 1, "cpu": 1}), "\"cpu\""),
        (json!({"gpu_count": "2"}), "gpu_count"),
        (json!({"gpu_count": 1, "cpus": 0}), "cpus"),
        (json!({"gpu_count": 1, "lease_seconds": u64::MAX}), "lease_seconds"),
        (json!({"gpu_ids": ["0", "195:0"]}), "twice"),
        (json!({"gpu_count": 1, "pids": [0]}), "no process 0"),
        (json!({"gpu_count": 1, "labels": labels}), "64"),
        (json!({"gpu_count": 1, "labels": {"k": "x".repeat(512)}}), "512"),
    ] {
        let detail = host.refused("invalid_request", "PUT", "/v1/allocations/a", body);
        assert!(detail.contains(cause), "{detail}");
    }
    for path in
        ["tasks", "notify_on_release", "a.b", "%ff", "-a", "a?until=soon", "a?wait_seconds=nan", "a?untill=active"]
    {
        host.refused("invalid_request", "GET", &format!("/v1/allocations/{path}"), Value::Null);
    }
    host.refused("too_large", "PUT", "/v1/allocations/a", json!({"model": "x".repeat(1 << 20)}));
    // A client that reads only once it has sent all, and far more than a socket holds.
    let mut patient = UnixStream::connect(host.dir.join("api.sock")).unwrap();
    let head = "PUT /v1/allocations/a HTTP/1.1\r\nHost: a\r\nConnection: close\r\nContent-Length: 8000000\r\n\r\n";
    patient.write_all(&[head.as_bytes(), &vec![b' '; 8_000_000]].concat()).unwrap();
    assert!(std::io::read_to_string(patient).unwrap().contains("too_large"));
    host.refused("unsatisfiable", "PUT", "/v1/allocations/a", json!({"gpu_count": 1, "cpus": 16.5}));
    host.refused("method_not_allowed", "PATCH", "/v1/node", Value::Null);
    host.refused("not_found", "GET", "/v2/node", Value::Null);
    let from_a_page = host.request("PUT", "/v1/allocations/a").header("Origin", "null").body(r#"{"gpu_count": 1}"#);
    assert_eq!(from_a_page.send().unwrap().status(), 403);
    assert_eq!(ids(&host.get("/v1/allocations")), [""; 0]);
}

#[test]
fn lists_are_filtered_by_state_owner_and_label() {
    let host = started();
    host.grant("z", json!({"gpu_count": 8, "labels": {"job": "a=b c", "team": "x"}}));
    host.expect(202, "PUT", "/v1/allocations/waiting", json!({"gpu_count": 1, "queue": true, "labels": {"team": "x"}}));
    let owner = host.grant_gpus("gone", 0)["owner"].as_str().unwrap().to_owned();
    host.release("gone");
    for (query, expected) in [
        ("", vec!["z", "waiting"]),
        ("state=queued", vec!["waiting"]),
        ("state=released", vec!["gone"]),
        ("label=team=x&label=job=a%3Db+c", vec!["z"]),
        (&format!("owner={owner}&state=active"), vec!["z"]),
        ("owner=client:other", vec![]),
    ] {
        assert_eq!(ids(&host.get(&format!("/v1/allocations?{query}"))), expected, "{query}");
    }
}

#[test]
fn the_queue_is_first_come_first_served_across_a_restart() {
    let mut host = started();
    host.grant_gpus("running", 6);
    let job = host.sleeper();
    for (id, request) in [
        ("dies", json!({"gpu_count": 4, "pids": [job]})),
        ("big", json!({"gpu_count": 8})),
        ("small", json!({"gpu_count": 1})),
    ] {
        let mut request = request;
        request["queue"] = true.into();
        host.expect(202, "PUT", &format!("/v1/allocations/{id}"), request);
    }
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/jumper", json!({"gpu_count": 1}));
    host.grant_gpus("needs-no-gpu", 0);
    host.restart();
    assert_eq!(host.allocation("small?until=active&wait_seconds=0.05")["queue_position"], 3);
    host.end(job);
    assert_eq!(host.becomes("dies", "released")["release_reason"], "exited");
    std::thread::scope(|scope| {
        let waiter = scope.spawn(|| host.allocation("big?until=active&wait_seconds=60"));
        host.release("running");
        assert_eq!(minors(&waiter.join().unwrap()).len(), 8);
    });
    assert_eq!(host.allocation("small")["queue_position"], 1);
}

#[test]
fn cordons_withhold_gpus_and_hold_nobody_up() {
    let mut host = started();
    host.expect(200, "POST", "/v1/gpus/195:0/cordon", json!({"reason": "fan"}));
    host.expect(202, "PUT", "/v1/allocations/all", json!({"gpu_count": 8, "queue": true}));
    assert_eq!(minors(&host.grant_gpus("one", 1)), [1]);
    assert_eq!(host.expect(200, "POST", "/v1/node/cordon", Value::Null)["available"]["gpus"], 0);
    host.restart();
    host.refused("insufficient_gpus", "PUT", "/v1/allocations/b", json!({"gpu_count": 1}));
    host.release("one");
    host.expect(200, "POST", "/v1/node/uncordon", Value::Null);
    assert_eq!(host.get("/v1/gpus/0")["withheld"], json!([{"reason": "cordoned", "detail": "fan"}]));
    host.expect(200, "POST", "/v1/gpus/0/uncordon", Value::Null);
    host.becomes("all", "active");
}

#[test]
fn the_library_client_speaks_to_the_agent() {
    use gpufence::wire::{AllocationFilter, Code, Release, Request, State};
    let host = started();
    let client = gpufence::client::Client::builder(host.dir.join("api.sock").to_str().unwrap()).build().unwrap();
    let (id, mut request, mut filter) = ("a".parse().unwrap(), Request::gpus(8), AllocationFilter::default());
    request.labels.insert("k".into(), "v&w".into());
    let granted = client.allocate(&id, &request).unwrap();
    filter.label.push("k=v&w".into());
    let [listed] = &client.allocations(&filter).unwrap().allocations[..] else { panic!("not one allocation") };
    assert!(listed.gpus == granted.gpus && listed.stats.gpu_seconds > granted.stats.gpu_seconds);
    assert_eq!(client.allocate(&"b".parse().unwrap(), &request).unwrap_err().code(), Some(Code::InsufficientGpus));
    assert_eq!(client.release(&id, Release::default()).unwrap().state, State::Released);
}

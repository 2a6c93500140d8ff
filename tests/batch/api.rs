//! The routes of `/v1/jobs`.

use gpufence::client::Client;
use gpufence::wire::{ArrayRequest, Cancel, JobFilter, JobRequest, Launch, Outcome};

use crate::lab::*;
use crate::support::*;

fn request(more: Value) -> Value {
    let mut request = json!({"gpu_count": 1, "launch": {"command": ["true"]}});
    request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    request
}

#[test]
fn numbers_grow_name_jobs_and_are_never_used_twice() {
    let Some(mut lab) = Lab::open(json!({})) else { return };
    let number = |job: &Value| job["number"].as_u64().unwrap();
    let mut numbers = vec![number(&lab.grant_gpus("plain", 0))];
    numbers.push(number(&lab.expect_as(
        ALICE,
        201,
        "PUT",
        "/v1/jobs/a",
        request(json!({"array": {"indexes": "5,9"}})),
    )));
    for id in ["a-5", "a-9"] {
        let member = lab.ended(id);
        assert_eq!((number(&lab.allocation(id)), &member["member_of"]["id"]), (number(&member), &json!("a")));
        assert_eq!(lab.job(&number(&member).to_string()), member);
        numbers.push(number(&member));
    }
    lab.expect_as(ALICE, 201, "PUT", "/v1/jobs/b", request(json!({"after": [numbers[1].to_string()]})));
    assert_eq!(lab.ended("b")["outcome"], "succeeded");
    numbers.push(number(&lab.job("b")));
    lab.release("plain");
    lab.set(json!({"retention_seconds": 0}));
    lab.restart();
    eventually("the jobs to be forgotten", || ids(&lab.get("/v1/jobs")).is_empty());
    lab.restart();
    numbers.push(number(&lab.grant_gpus("later", 0)));
    assert!(numbers.is_sorted_by(|earlier, later| earlier < later), "{numbers:?}");
}

#[test]
fn a_repeat_gives_the_job_as_it_stands_and_another_request_or_user_is_refused() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.expect_as(ALICE, 201, "PUT", "/v1/jobs/job", request(json!({})));
    let ended = lab.ended("job");
    assert_eq!(lab.expect_as(ALICE, 200, "PUT", "/v1/jobs/job", request(json!({}))), ended);
    assert_eq!(lab.expect_as(ALICE, 200, "DELETE", "/v1/jobs/job", Value::Null), ended);
    for (uid, more) in [(BOB, json!({})), (ALICE, json!({"name": "x"})), (ALICE, json!({"array": {"indexes": "0"}}))] {
        assert_eq!(lab.expect_as(uid, 409, "PUT", "/v1/jobs/job", request(more))["code"], "id_in_use");
    }
}

#[test]
fn a_bad_request_names_its_cause_and_queues_nothing() {
    let Some(lab) = Lab::open(json!({})) else { return };
    for (more, status, cause) in [
        (json!({"array": {"indexes": "0-10000"}}), 400, "10000 jobs at most"),
        (json!({"array": {"indexes": "3-1"}}), 400, "no index"),
        (json!({"array": {"indexes": "1", "max_running": 0}}), 400, "max_running"),
        (json!({"launch": {"command": []}}), 400, "needs a program"),
        (json!({"after": ["nothing"]}), 400, "nothing"),
        (json!({"after": ["job"]}), 400, "job"),
        (json!({"pids": [1]}), 400, "pids"),
        (json!({"gpu_count": 9}), 422, "9 GPUs"),
    ] {
        let problem = lab.expect_as(ALICE, status, "PUT", "/v1/jobs/job", request(more));
        assert!(problem["detail"].as_str().unwrap().contains(cause), "{problem}");
    }
    assert_eq!(lab.get("/v1/jobs"), json!({"jobs": [], "next": null}));
    lab.refused("not_found", "GET", "/v1/jobs/job", Value::Null);
    lab.refused("not_found", "DELETE", "/v1/jobs/1", Value::Null);
    lab.refused("invalid_request", "GET", "/v1/jobs?limit=1001", Value::Null);
}

#[test]
fn pages_and_filters_have_each_job_and_each_member_once() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.submit("good", "--name train", "true");
    lab.submit_as(BOB, "bad", "--name train --label team=b", "false");
    ["good", "bad"].iter().for_each(|id| drop(lab.ended(id)));
    lab.grant_gpus("holder", 7);
    lab.submit("sweep", "--array 0-4", "[ $GPUFENCE_ARRAY_INDEX = 1 ] && sleep 600");
    lab.becomes("sweep-1", "active");
    let paged = |path: &str| {
        let (mut found, mut after) = (Vec::new(), String::new());
        loop {
            let page = lab.get(&format!("/v1/jobs{path}&limit=2{after}"));
            found.extend(ids(&page).into_iter().map(String::from));
            let Some(next) = page["next"].as_u64() else { return found.join(" ") };
            after = format!("&after={next}");
        }
    };
    for (path, expected) in [
        ("?mine=false", "good bad holder sweep"),
        ("?newest_first=true", "sweep holder bad good"),
        ("?mine=true", "holder"),
        ("?owner=user:alice", "good sweep"),
        ("?name=train", "good bad"),
        ("?label=team=b", "bad"),
        ("?id_prefix=sw", "sweep"),
        ("?ended=true", "good bad"),
        ("?failed=true", "bad sweep"),
        ("?state=queued", "sweep"),
        ("?state=active", "holder sweep"),
        ("?since=2999-01-01T00:00:00Z", "holder sweep"),
        ("/sweep/members?mine=false", "sweep-0 sweep-1 sweep-2 sweep-3 sweep-4"),
        ("/sweep/members?newest_first=true&state=queued", "sweep-4 sweep-3 sweep-2"),
        ("/sweep/members?failed=true", "sweep-0"),
    ] {
        assert_eq!(paged(path), expected, "{path}");
    }
    let array = &lab.job("sweep")["array"];
    assert_eq!(array["states"], json!({"queued": 3, "active": 1, "released": 1}));
    assert_eq!((&array["outcomes"], &array["size"]), (&json!({"failed": 1}), &json!(5)));
}

#[test]
fn a_brief_list_leaves_out_only_nulls_the_command_and_an_attempt_that_has_never_started() {
    let Some(lab) = Lab::open(json!({})) else { return };
    lab.grant_gpus("holder", 8);
    lab.submit("next", "--memory 1G", "true");
    let (mut whole, brief) = (lab.get("/v1/jobs"), lab.get("/v1/jobs?brief=true"));
    let next = &brief["jobs"][1];
    assert_eq!((&next["queue_position"], &next["memory_mib"]), (&json!(1), &json!(1024)));
    assert_eq!(brief["jobs"][0]["attempts"][0]["id"], "holder");
    assert_eq!(whole["jobs"][1]["attempts"][0]["id"], "next");
    whole["jobs"][1]["attempts"] = json!([]);
    // It moves with the clock.
    assert!(next["likely_start"].is_string());
    whole["jobs"][1]["likely_start"] = next["likely_start"].clone();
    whole["jobs"][1].as_object_mut().unwrap().retain(|name, value| name != "command" && !value.is_null());
    assert_eq!(&whole["jobs"][1], next);
}

#[test]
fn the_rust_client_submits_lists_and_cancels() {
    let mut host = Host::mock();
    host.set(json!({"launch": {"enabled": true}})).start();
    host.grant_gpus("all", 8);
    let (client, id) =
        (Client::builder(host.dir.join("api.sock").to_str().unwrap()).build().unwrap(), "a".parse().unwrap());
    let mut request = JobRequest::new(Launch::new(vec!["true".into()], ""), 1);
    request.array = Some(ArrayRequest::new("0-2".parse().unwrap()));
    request.labels.insert("team".into(), "a b&c".into());
    let job = client.submit(&id, &request).unwrap();
    let mut filter = JobFilter::default();
    filter.label.push("team=a b&c".into());
    assert_eq!(client.jobs(&filter).unwrap().jobs, [job]);
    assert_eq!(client.members(&id, &filter).unwrap().jobs.len(), 3);
    assert_eq!(client.job_launch(&id).unwrap().command, ["true"]);
    assert_eq!(client.cancel(&id, &Cancel::default()).unwrap().outcome, Some(Outcome::Cancelled));
}

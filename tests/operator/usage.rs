//! GPU time by owner. Each expected value comes from the agent's own timestamps.

use jiff::{SignedDuration, Timestamp};

use crate::admit;
use crate::support::{Host, Value, eventually, json};

fn at(allocation: &Value, field: &str) -> Timestamp {
    allocation[field].as_str().unwrap().parse().unwrap()
}

fn held(allocation: &Value) -> f64 {
    at(allocation, "released_at").duration_since(at(allocation, "granted_at")).as_secs_f64()
}

fn used(host: &Host, owner: &str, query: &str) -> f64 {
    let report = host.get(&format!("/v1/usage?{query}"));
    let entry = report["usage"].as_array().unwrap().iter().find(|one| one["key"] == format!("client:{owner}"));
    entry.map_or(0.0, |entry| entry["gpu_seconds"].as_f64().unwrap())
}

/// Times are kept to the microsecond.
#[track_caller]
fn assert_close(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-5, "{found} is not {expected}");
}

#[test]
fn it_is_exact_across_restarts_and_after_the_records_are_dropped() {
    let mut host = Host::mock();
    let [whole, part] = admit(&mut host, ["whole", "part"]);
    host.set(json!({"retention_seconds": 1, "gpus": {"declared_memory_mib": 16000}})).start();
    whole.grant_gpus("a", 3);
    part.grant("b", json!({"gpu_count": 2, "share_mib": 4000}));
    part.grant_gpus("none", 0);
    host.restart();
    let [a, b, _] = ["a", "b", "none"].map(|id| host.release(id));
    eventually("the records to be dropped", || host.call("GET", "/v1/allocations/b", Value::Null).0 == 404);
    host.restart();
    assert_close(used(&host, "whole", ""), 3.0 * held(&a));
    assert_close(used(&host, "part", ""), 0.5 * held(&b));

    whole.grant_gpus("a", 1);
    let again = host.release("a");
    assert_close(used(&host, "whole", ""), 3.0 * held(&a) + held(&again));
    assert_close(used(&host, "whole", &format!("since={}", at(&a, "released_at"))), held(&again));
    assert_eq!(host.get(&format!("/v1/usage?until={}", at(&a, "granted_at"))), json!({"usage": []}));
}

#[test]
fn a_period_cuts_a_running_allocation_and_the_same_one_once_released() {
    let mut host = Host::mock();
    let [caller] = admit(&mut host, ["a"]);
    host.start();
    let since = at(&caller.grant_gpus("job", 2), "granted_at") + SignedDuration::from_millis(10);
    let until = since + SignedDuration::from_millis(20);
    eventually("the period to pass", || Timestamp::now() > until);
    let period = format!("since={since}&until={until}");
    assert_close(used(&host, "a", &period), 0.04);
    assert_eq!(used(&host, "a", "since=2999-01-01T00:00:00Z"), 0.0);
    host.release("job");
    assert_close(used(&host, "a", &period), 0.04);
}

#[test]
fn the_time_that_a_host_was_down_is_not_counted() {
    let mut host = Host::mock();
    let [caller] = admit(&mut host, ["a"]);
    host.start();
    let granted_at = at(&caller.grant_gpus("job", 1), "granted_at");
    host.restart();
    let store = rusqlite::Connection::open(host.dir.join("state/state.db")).unwrap();
    let last_up = || {
        let stored =
            store.query_row("SELECT checkpoint ->> '$[2].wall' FROM checkpoint", [], |row| row.get::<_, String>(0));
        stored.map_or(0, |time| time.parse::<Timestamp>().unwrap().as_microsecond())
    };
    eventually("the store to note that the host is up", || last_up() > granted_at.as_microsecond());
    host.crash();
    let up_for = (last_up() - granted_at.as_microsecond()) as f64 / 1e6;
    store.execute("UPDATE allocations SET record = json_set(record, '$.boot_id', 'earlier')", []).unwrap();
    store.execute("UPDATE checkpoint SET checkpoint = json_set(checkpoint, '$[1]', 'earlier')", []).unwrap();
    drop(store);
    std::fs::remove_dir_all(&host.root).unwrap();
    host.start();
    assert_eq!(host.allocation("job")["release_reason"], "reboot");
    assert_close(used(&host, "a", ""), up_for);
}

#[test]
fn beyond_100_000_allocations_the_oldest_become_hourly_sums() {
    let mut host = Host::mock();
    let [caller] = admit(&mut host, ["a"]);
    host.start();
    caller.grant_gpus("job", 2);
    host.release("job");
    host.crash();
    let store = rusqlite::Connection::open(host.dir.join("state/state.db")).unwrap();
    let one_a_second = "WITH RECURSIVE s(n) AS (VALUES (0) UNION ALL SELECT n + 1 FROM s WHERE n < 103599)
        INSERT INTO usage SELECT (n + 1) * 1000000, 'job', n * 1000000, hold FROM s, usage";
    store.execute(one_a_second, []).unwrap();
    store.execute("DELETE FROM usage WHERE began > 103600000000", []).unwrap();
    host.start();
    let kept = || store.query_row("SELECT count(*) FROM usage", [], |row| row.get::<_, i64>(0)).unwrap();
    eventually("the first hour to be folded", || kept() == 100_000);
    assert_close(used(&host, "a", ""), 207_200.0);
    assert_close(used(&host, "a", "since=1970-01-01T00:45:00Z&until=1970-01-01T01:00:10Z"), 1820.0);
}

#[test]
fn the_command_prints_a_table_or_json_and_names_a_bad_period() {
    let mut host = Host::mock();
    let [caller] = admit(&mut host, ["a"]);
    host.start();
    caller.grant_gpus("job", 1);
    host.release("job");
    let table = host.cli(&["usage", "--since", "1D"]).1;
    assert!(table.starts_with("OWNER") && table.lines().nth(1).unwrap().starts_with("client:a "), "{table}");
    let printed: Value = serde_json::from_str(&host.cli(&["usage", "--json", "--since", "2020-01-31"]).1).unwrap();
    assert_eq!(printed, host.get("/v1/usage"));
    assert!(host.cli(&["usage", "--until", "2020-01-31T09:00:00+01:00"]).1.contains("nobody held a GPU"));
    assert!(host.cli(&["usage", "--since", "soon"]).2.contains("write a date as in"));
    assert!(host.cli(&["usage", "--since", "1h", "--until", "2h"]).2.contains("is after until"));
    assert!(host.refused("invalid_request", "GET", "/v1/usage?since=monday", Value::Null).contains("since"));
}

#[test]
fn a_wait_counts_once_where_its_job_starts_and_outlives_the_record() {
    let mut host = Host::mock();
    host.set(json!({"retention_seconds": 1})).start();
    let first = host.grant_gpus("first", 8);
    host.expect(202, "PUT", "/v1/allocations/second", json!({"gpu_count": 1, "queue": true}));
    host.release("first");
    eventually("its turn", || host.allocation("second")["state"] == "active");
    let second = host.release("second");
    eventually("the record to be dropped", || host.call("GET", "/v1/allocations/second", Value::Null).0 == 404);
    host.restart();
    let waits = [&first, &second].map(|one| at(one, "granted_at").duration_since(at(one, "created_at")).as_secs_f64());
    let row = |query: &str| host.get(&format!("/v1/usage?{query}"))["usage"][0].clone();
    assert_eq!(row("")["started_jobs"], 2);
    assert_close(row("")["mean_wait_seconds"].as_f64().unwrap(), (waits[0] + waits[1]) / 2.0);
    assert_close(row("")["max_wait_seconds"].as_f64().unwrap(), waits[0].max(waits[1]));
    let later = row(&format!("since={}", at(&second, "granted_at") + SignedDuration::from_micros(2)));
    assert_eq!(
        [&later["jobs"], &later["started_jobs"], &later["mean_wait_seconds"]],
        [&json!(1), &json!(0), &Value::Null]
    );
}

#[test]
fn it_is_split_at_the_users_midnights_and_by_a_second_key() {
    let mut host = Host::mock();
    host.start();
    host.grant("job", json!({"gpu_count": 2, "labels": {"project": "x"}}));
    host.release("job");
    host.crash();
    // In Berlin, from 23:00 on the last day of March until 03:00.
    let times =
        ["2026-03-31T21:00:00Z", "2026-04-01T01:00:00Z"].map(|at| at.parse::<Timestamp>().unwrap().as_microsecond());
    let store = rusqlite::Connection::open(host.dir.join("state/state.db")).unwrap();
    store.execute("INSERT INTO usage SELECT ?2, 'earlier', ?1, hold FROM usage LIMIT 1", times).unwrap();
    host.start();
    let printed = |zone: &str, flags: &str| {
        let mut command = host.command(&["usage", "--until", "2026-05-01"]);
        String::from_utf8(command.args(flags.split(' ')).env("TZ", zone).output().unwrap().stdout).unwrap()
    };
    let cells = |text: String, count: usize| {
        let words =
            |line: &str| Vec::from_iter(line.split([' ', ',']).filter(|word| !word.is_empty()).take(count)).join(" ");
        Vec::from_iter(text.lines().skip(1).map(words))
    };
    let copy = host.dir.join("localtime");
    std::fs::copy("/usr/share/zoneinfo/Europe/Berlin", &copy).unwrap();
    for berlin in ["Europe/Berlin", "CET-1CEST,M3.5.0,M10.5.0/3", copy.to_str().unwrap()] {
        let rows = cells(printed(berlin, "--per day --by label:project --csv"), 3);
        assert_eq!(rows, ["2026-03-31 x 7200.000", "2026-04-01 x 21600.000"], "{berlin}");
    }
    let table = cells(printed("UTC", "--per month --by label:project --then-by gpu"), 2);
    let expected = ["2026-03 x", "2026-03 x", "2026-03 total", "2026-04 x", "2026-04 x", "2026-04 total", "all total"];
    assert_eq!(table[..7], expected);
    let total = cells(printed("UTC", "--per month --by gpu"), 8).swap_remove(6);
    assert_eq!(total, "all total 8.00 28800 100% - - 1");

    let rows = host.get("/v1/usage?until=2026-05-01T00:00:00Z&per=month&by=gpu&then_by=group")["usage"].clone();
    let row = ["period", "second_key", "gpu_seconds", "started_jobs"].map(|field| [&rows[0][field], &rows[3][field]]);
    let group = &host.get("/v1/usage?by=group")["usage"][0]["key"];
    assert_eq!(json!(row), json!([["2026-03", "2026-04"], [group, group], [10800.0, 3600.0], [1, 0]]));
    for (query, cause) in [("per=week", "day or month"), ("time_zone=Mars", "Mars"), ("then_by=owner", "the same")] {
        assert!(host.refused("invalid_request", "GET", &format!("/v1/usage?{query}"), Value::Null).contains(cause));
    }
    assert!(host.cli(&["usage", "--by", "month"]).2.contains("--per month"));
}

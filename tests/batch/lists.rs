//! Lists of jobs, and what a long queue costs their readers.

use std::io::Read;
use std::process::Stdio;

use crate::commands::{prints, serving};
use crate::lab::*;
use crate::support::*;

#[test]
fn a_list_longer_than_a_page_has_each_member_once_in_straight_columns() {
    let host = serving(Host::mock());
    host.grant_gpus("all", 8);
    let members = prints(&host, &["submit", "--id", "sweep", "--array", "10001-12500", "true"]);
    let members = Vec::from_iter(members.lines());
    for args in [&["jobs", "--json", "sweep"][..], &["jobs", "--json", "--state", "queued"]] {
        assert_eq!(ids(&serde_json::from_str(&prints(&host, args)).unwrap()), members);
    }
    let table = prints(&host, &["jobs", "sweep"]);
    assert_eq!(Vec::from_iter(table.lines().skip(1).map(|row| row.split(' ').next().unwrap())), members);
    let column = table.find("STATE").unwrap();
    assert!(table.lines().skip(1).take(900).all(|row| row.find("queued") == Some(column)));
    assert_eq!(prints(&host, &["jobs"]).lines().count(), 3);
}

#[test]
fn the_memory_of_jobs_does_not_grow_with_the_list() {
    let host = serving(Host::mock());
    host.grant_gpus("all", 8);
    prints(&host, &["submit", "--id", "sweep", "--array", "1-8000", "true"]);
    let mut jobs = host.command(&["jobs", "--json"]).stdout(Stdio::piped()).spawn().unwrap();
    let (mut list, pid) = (jobs.stdout.take().unwrap(), host.adopt(jobs));
    // The command waits for this reader, so it is still there each time.
    let mut peak_after = |member: &str| {
        let (mut text, wanted) = (String::new(), format!("\"{member}\""));
        while !text.contains(&wanted) {
            text.drain(..text.len().saturating_sub(wanted.len()));
            assert!(list.by_ref().take(4096).read_to_string(&mut text).unwrap() > 0, "{member} is missing");
        }
        procfs::process::Process::new(pid as i32).unwrap().status().unwrap().vmhwm.unwrap()
    };
    let (early, late) = (peak_after("sweep-2500"), peak_after("sweep-7500"));
    assert!(late < early + early / 4, "{early} KiB after 2,500 members, and {late} KiB after 7,500");
    drop(list);
    assert_eq!(host.wait(pid), 128 + libc::SIGPIPE);
}

#[test]
fn pages_have_every_allocation_once_live_and_released() {
    let host = serving(Host::mock());
    let all: Vec<String> = (0..7).map(|n| format!("job{n}")).collect();
    let paged = |query: &str| {
        let (mut found, mut after) = (Vec::new(), String::new());
        loop {
            let page = host.get(&format!("/v1/allocations?limit=3{query}{after}"));
            found.extend(ids(&page).into_iter().map(String::from));
            let Some(next) = page["next"].as_str() else { return found };
            after = format!("&after={next}");
        }
    };
    all.iter().for_each(|id| drop(host.grant_gpus(id, 0)));
    assert_eq!(paged(""), all);
    all.iter().for_each(|id| drop(host.release(id)));
    assert_eq!(paged("&state=released"), all);
    host.refused("invalid_request", "GET", "/v1/allocations?after=elsewhere", Value::Null);
}

#[test]
fn the_csv_of_jobs_is_a_trace_for_replay_and_its_text_is_no_formula() {
    let host = serving(Host::mock());
    prints(&host, &["submit", "--id", "job", "--name", "=1+1;@x,\"y\"", "--time", "1h", "true"]);
    prints(&host, &["wait", "job"]);
    let (trace, file) = (prints(&host, &["jobs", "--all", "--csv"]), host.dir.join("trace.csv"));
    assert!(trace.contains(",3600,job,\"'=1+1;'@x,\"\"y\"\"\",exited,0,true\n"), "{trace}");
    write(&file, trace);
    let replayed: Value =
        serde_json::from_str(&prints(&host, &["replay", file.to_str().unwrap(), "--gpus", "1", "--json"])).unwrap();
    assert_eq!((&replayed["jobs"], &replayed["max_wait_seconds"]), (&json!([{"start_seconds": 0.0}]), &json!(0.0)));
}

#[test]
fn status_sums_up_a_long_queue_and_gives_a_cordons_reason() {
    let host = serving(Host::mock());
    prints(&host, &["cordon", "0", "--reason", "fan"]);
    prints(&host, &["submit", "--gpu", "0", "--array", "1-50", "true"]);
    for _ in 0..49 {
        prints(&host, &["submit", "--gpu", "0", "true"]);
    }
    // The array is one of the 20 rows.
    let status = prints(&host, &["status", "--wide"]);
    assert!(status.lines().count() < 45 && status.contains("and 30 more. In all 99 wait: 99 of "), "{status}");
    assert!(status.contains("50 × GPU 0") && status.contains("is an array: 50 queued"), "{status}");
    assert!(
        status.lines().any(|line| line.starts_with("#1 waits") && line.ends_with("GPU 0 is cordoned: fan")),
        "{status}"
    );
}

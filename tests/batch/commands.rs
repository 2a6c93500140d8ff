//! The commands around the queue, on mock mounts: reservations, `extend` and reloading.

use nix::sys::signal::Signal;

use crate::support::*;

pub fn serving(mut host: Host) -> Host {
    let group = nix::unistd::Group::from_gid(NOBODY.into()).unwrap().unwrap().name;
    host.set(json!({"launch": {"enabled": true}, "users": {"group": group}})).start();
    host
}

#[track_caller]
pub fn prints(host: &Host, args: &[&str]) -> String {
    let (status, printed, said) = host.cli(args);
    assert_eq!(status, 0, "{args:?}: {said}");
    printed
}

#[test]
fn a_bad_reservation_or_trace_names_its_cause() {
    let host = serving(Host::mock());
    prints(&host, &["reserve", "first", "--all", "--from", "1h", "--for", "1h"]);
    for (args, cause) in [
        (&["reserve", "past", "-g", "1", "--from", "2001-01-01", "--until", "1h"][..], "in the past"),
        (&["reserve", "over", "-g", "1", "--from", "90m", "--for", "1h"], "overlaps the reservation first"),
        (&["reserve", "whose", "-g", "1", "--for", "1m", "--user", "no-such-user"], "no user"),
        (&["replay", "/no/such.csv", "--gpus", "8"], "cannot read the trace /no/such.csv"),
    ] {
        let (status, _, said) = host.cli(args);
        assert!(status != 0 && said.contains(cause), "{args:?}: {said}");
    }
    assert_eq!(prints(&host, &["reservations"]).lines().count(), 2);
    prints(&host, &["unreserve", "first"]);
    host.refused("not_found", "GET", "/v1/reservations/first", Value::Null);
}

#[test]
fn extend_moves_a_time_limit_and_renew_says_that_it_does_not() {
    let host = serving(Host::mock());
    let request = json!({"gpu_count": 1, "time_limit_seconds": 3600});
    host.grant("job", request.clone());
    let (status, _, said) = host.cli(&["renew", "job"]);
    assert!(status == 1 && said.contains("gpufence extend job"), "{said}");
    assert_eq!(prints(&host, &["extend", "job", "30m"]), "job now has a time limit of 1h 30m\n");
    assert_eq!(host.expect(200, "PUT", "/v1/allocations/job", request)["time_limit_seconds"], 5400);
    assert!(host.cli(&["allocate", "--share", "8"]).2.contains("write --share 8g"));
}

#[test]
fn a_rejected_reload_is_a_warning_until_one_succeeds() {
    let mut host = serving(Host::mock());
    for (order, is_rejected) in [("random", true), ("FAIR", false)] {
        host.set(json!({"queue": {"order": order}})).config();
        host.signal(host.agent_pid(), Signal::SIGHUP);
        eventually("the reload", || host.warnings().contains(&"reload_failed".into()) == is_rejected);
    }
}

#[test]
fn a_reload_names_the_settings_that_need_a_restart_until_they_apply() {
    let mut host = serving(Host::mock());
    let reload = |host: &mut Host, changes| {
        host.set(changes).config();
        host.signal(host.agent_pid(), Signal::SIGHUP);
    };
    let is_needed = |host: &Host| host.warnings().contains(&"restart_needed".into());
    reload(&mut host, json!({"grace_seconds": 77, "gpus": {"limit": 2}, "queue": {"order": "fair"}}));
    let named = "the changes to grace_seconds, gpus.limit apply only after";
    eventually("the log to name them", || host.log().contains(named));
    eventually("status to name them", || prints(&host, &["status", "--json"]).contains(named));
    reload(&mut host, json!({"grace_seconds": null, "gpus": {"limit": null}}));
    eventually("the old values to clear it", || !is_needed(&host));
    reload(&mut host, json!({"grace_seconds": 77}));
    eventually("the warning", || is_needed(&host));
    host.restart();
    assert!(!is_needed(&host) && host.get("/v1/node")["grace_seconds"] == 77);
}

//! What the driver's readings become: idle jobs, a job's figures, and usage.

use crate::machine::address;
use crate::support::Mode;
use crate::*;

#[test]
fn an_idle_job_is_warned_in_its_log_and_ended_for_a_waiter_after_a_restart() {
    let Some(mut host) = Host::real(Mode::V2) else { return };
    let machine = Machine::nvidia(&[0, 1]);
    machine.set(address(1), "use 90");
    host.set(json!({"launch": {"enabled": true}, "idle": {"after_seconds": 1, "action": "release"}}));
    let mut host = serving(host, &machine);
    for id in ["forgotten", "working"] {
        assert_eq!(host.cli(&["submit", "--id", id, "--", "sleep", "600"]).0, 0);
    }
    let log = |host: &Host| host.cli(&["logs", "--stderr", "forgotten"]).1;
    eventually("the warning", || log(&host).contains("has left its GPUs idle"));
    let idle_before = host.allocation("forgotten")["idle_seconds"].as_f64().unwrap();
    host.restart();
    assert!(host.allocation("forgotten")["idle_seconds"].as_f64().unwrap() >= idle_before);
    assert!(host.cli(&["status"]).1.contains("forgotten has left its GPUs idle"));
    assert_eq!(host.cli(&["run", "--id", "waiter", "--", "true"]).0, 0);
    assert_eq!(host.allocation("forgotten")["release_reason"], "idle");
    assert!(log(&host).contains("waiter of root needed its GPUs"), "{}", log(&host));
    assert_eq!(host.allocation("working")["state"], "active");
}

#[test]
fn a_jobs_figures_reach_show_usage_and_the_metrics_and_outlive_its_record() {
    let (machine, mut host) = (Machine::nvidia(&[0]), Host::mock());
    machine.set(address(0), "energy 5000");
    host.set(json!({"api": {"metrics_labels": ["project"]}}));
    let mut host = serving(host, &machine);
    let worker = host.sleeper();
    host.grant("job", json!({"gpu_count": 1, "pids": [worker], "labels": {"project": "=1+1"}}));
    machine.set(address(0), format_args!("compute {worker} 3000"));
    for joules in [5000, 8600, 10, 3610] {
        machine.set(address(0), format_args!("energy {joules}"));
        next_round(&host, &machine, 0);
        host.restart();
    }
    host.end(worker);
    machine.unset(address(0), "compute");
    let stats = host.release("job")["stats"].clone();
    assert_eq!((&stats["energy_joules"], &stats["peak_gpu_memory_mib"]), (&json!(7200.0), &json!(3000)));
    let shown = host.cli(&["show", "job"]).1;
    for text in ["2.0 Wh", "at most 2.9 GiB of 80 GiB", "--share 4g", "GPU time. A share of a GPU may do"] {
        assert!(shown.contains(text), "{shown}");
    }

    host.set(json!({"retention_seconds": 1})).restart();
    eventually("the record to be dropped", || host.call("GET", "/v1/allocations/job", Value::Null).0 == 404);
    for (by, key) in [("owner", "user:root"), ("gpu", &machine::uuid(0)), ("label:project", "=1+1")] {
        let row = host.get(&format!("/v1/usage?by={by}"))["usage"][0].clone();
        assert_eq!((&row["key"], &row["energy_joules"], &row["jobs"]), (&json!(key), &json!(7200.0), &json!(1)));
        let series = format!("gpufence_usage_energy_joules_total{{by=\"{by}\",key=\"{key}\"}} 7200");
        assert!(host.get("/metrics").as_str().unwrap().contains(&series), "{series}");
    }
    let csv = host.cli(&["usage", "--by", "label:project", "--csv"]).1;
    assert!(csv.lines().nth(1).is_some_and(|row| row.starts_with("'=1+1,") && row.contains(",7200.000,1,1,")), "{csv}");
    assert!(host.refused("invalid_request", "GET", "/v1/usage?by=colour", Value::Null).contains("label:KEY"));
}

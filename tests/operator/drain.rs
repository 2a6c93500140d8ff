//! `gpufence drain`.

use crate::machine::address;
use crate::support::{Host, Value, eventually, json};
use crate::{background, on_nvidia};

#[test]
fn it_cordons_at_once_and_waits_only_for_those_gpus() {
    let mut host = Host::mock();
    host.start();
    let job = host.sleeper();
    host.grant("job", json!({"gpu_count": 2, "pids": [job]}));
    host.grant_gpus("other", 1);
    let (drain, printed) = background(&host, host.command(&["drain", "1", "3", "--reason", "fan"]));
    eventually("its progress", || printed().contains("on GPU 1\n"));
    assert!(printed().contains("1 of 2 GPUs are free") && printed().contains("  job of user:"), "{}", printed());
    assert_eq!(host.gpus()[3]["withheld"], json!([{"reason": "cordoned", "detail": "fan"}]));
    host.restart();
    assert_eq!((host.status(drain), host.status(job)), (None, None));
    host.end(job);
    host.release("job");
    assert_eq!(host.wait(drain), 0, "{}", printed());
    assert!(printed().ends_with("gpufence uncordon 1 3\n"), "{}", printed());
    assert_eq!(host.free(), [0, 4, 5, 6, 7]);
}

#[test]
fn kill_after_ends_the_holders_and_nobody_else() {
    let mut host = Host::mock();
    host.start();
    let (job, bystander) = (host.sleeper(), host.sleeper());
    host.grant("job", json!({"gpu_count": 8, "pids": [job]}));
    host.grant("no-gpu", json!({"gpu_count": 0, "pids": [bystander]}));
    host.expect(202, "PUT", "/v1/allocations/next", json!({"gpu_count": 1, "queue": true}));
    let (drain, printed) = background(&host, host.command(&["drain", "--all", "--kill-after", "1s", "--grace", "1h"]));
    assert_eq!((host.wait(job), host.wait(drain)), (-libc::SIGTERM, 0), "{}", printed());
    assert_eq!((host.status(bystander), &host.allocation("next")["state"]), (None, &json!("queued")));
}

#[test]
fn a_driver_upgrade_goes_as_the_guide_says() {
    let (host, machine) = on_nvidia();
    let stray = host.sleeper();
    machine.set(address(1), format_args!("compute {stray} 700"));
    eventually("the stray to be seen", || host.free().len() == 3);
    host.grant_gpus("job", 1);
    let (drain, printed) = background(&host, host.command(&["drain", "--all"]));
    eventually("it to name the stray", || printed().contains(&format!("pid {stray} of ")));
    host.end(stray);
    machine.unset(address(1), "compute");
    host.release("job");
    assert_eq!(host.wait(drain), 0, "{}", printed());
    eventually("the agent to let go of the driver", || machine.is_held_by(host.agent_pid()) == (false, false));

    machine.install_library("580.1");
    machine.load_driver("580.1");
    assert_eq!(host.cli(&["uncordon", "--all"]).0, 0);
    machine.set(address(0), "use 12");
    eventually("readings from the new driver", || host.gpus()[0]["utilization_percent"] == 12);
    assert_eq!((host.free().len(), host.warnings()), (4, vec!["not_enforcing".to_owned()]));
}

#[test]
fn a_wrong_name_cordons_nothing_and_an_uncordon_ends_the_wait() {
    let mut host = Host::mock();
    host.start();
    let (status, _, errors) = host.cli(&["drain", "0", "99"]);
    assert!(status == 1 && errors.contains("99"), "{errors}");
    assert_eq!((host.cli(&["drain"]).0, host.free().len()), (2, 8));

    host.grant_gpus("job", 1);
    let (drain, printed) = background(&host, host.command(&["drain", "0"]));
    eventually("its progress", || printed().contains("waiting for"));
    host.expect(200, "POST", "/v1/gpus/0/uncordon", Value::Null);
    assert!(host.wait(drain) == 1 && printed().contains("GPU 0 has been uncordoned"), "{}", printed());
}

//! A crash does not change why an allocation ended.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::support::*;

on_both_versions!(a_crash_during_a_release_keeps_its_reason);

fn a_crash_during_a_release_keeps_its_reason(mut host: Host) {
    let mut chance = fastrand::Rng::with_seed(1);
    host.start();
    for round in 0..24 {
        let ids = [0, 1, 2].map(|number| format!("job-{round}-{number}"));
        ids.iter().for_each(|id| drop(host.grant_gpus(id, 1)));
        let (watched, delay) = (host.root.join(chance.choice(&ids).unwrap()), chance.u64(0..300));
        std::thread::scope(|scope| {
            for id in &ids {
                scope.spawn(|| host.try_call("DELETE", &format!("/v1/allocations/{}", *id), Value::Null));
            }
            // The moment that matters is just after a cgroup has gone.
            let deadline = Instant::now() + Duration::from_secs(60);
            while watched.exists() {
                assert!(Instant::now() < deadline, "the release did not remove {}", watched.display());
                std::thread::sleep(Duration::from_micros(50));
            }
            std::thread::sleep(Duration::from_micros(delay));
            host.signal(host.agent_pid(), Signal::SIGKILL);
        });
        host.restart();
        for id in &ids {
            host.call("DELETE", &format!("/v1/allocations/{id}"), Value::Null);
            assert_eq!(host.becomes(id, "released")["release_reason"], "requested", "{id}");
        }
    }
}

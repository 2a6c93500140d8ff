//! `GET /v1/node` while everything else in the agent is busy or stuck.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::Bench;
use crate::line::Line;
use crate::report::{Report, Samples};
use crate::support::{Host, Value, eventually, json};

const TURNS: usize = 20;
const EACH_TURN: usize = 500;
/// Readers come now and then. Back to back, most reads would fall into the same few gaps of the load.
const PAUSE_MICROSECONDS: u64 = 1000;

pub fn under_load(bench: &Bench, report: &mut Report) {
    let ((calm, _calm_machine), (troubled, machine)) = (bench.nvidia_host(), bench.nvidia_host());
    troubled.grant("stuck", json!({"gpu_count": 2, "pids": [troubled.sleeper()]}));
    troubled.expect(202, "DELETE", "/v1/allocations/stuck", Value::Null);
    machine.set("driver", "hang *");
    eventually("NVML to hang", || troubled.warnings().contains(&"nvml_unavailable".into()));

    let (mut beside_other_work, mut under_load) = Default::default();
    for _ in 0..bench.sized(TURNS) {
        read(&calm, &mut beside_other_work, std::hint::spin_loop);
        let (mut grants, mut waits) = (Line::to(&troubled), Line::to(&troubled));
        std::thread::scope(|scope| {
            // It is answered after the release timeout, which is longer than a turn.
            scope.spawn(|| waits.call(202, "DELETE", "/v1/allocations/stuck", ""));
            read(&troubled, &mut under_load, || grants.grant_and_release());
        });
    }
    for percent in [50, 90, 99] {
        let what = format!("p{percent} of GET /v1/node under load / beside another busy process");
        report.ratio(&what, under_load.percentile(percent), beside_other_work.percentile(percent), None);
    }
}

/// Reads while another thread does `work` flat out.
fn read(host: &Host, samples: &mut Samples, mut work: impl FnMut() + Send) {
    let (mut line, done) = (Line::to(host), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                work();
            }
        });
        for _ in 0..EACH_TURN {
            std::thread::sleep(Duration::from_micros(fastrand::u64(..2 * PAUSE_MICROSECONDS)));
            samples.time(1, || line.call(200, "GET", "/v1/node", ""));
        }
        done.store(true, Ordering::Relaxed);
    });
}

//! What a long queue costs everybody else, and what fair share with backfill gains.

use std::fmt::Write;
use std::time::Duration;

use crate::Bench;
use crate::footprint::resident_mib;
use crate::line::Line;
use crate::report::{Report, Samples};
use crate::support::{Host, Value, json, write};

const TURNS: usize = 20;
const EACH_TURN: usize = 50;

/// They wait for one cordoned GPU, so that grants and releases go on beside them.
pub fn beside_a_long_queue(bench: &Bench, report: &mut Report) {
    let hosts = [100, 10_000].map(|count| with_waiting(bench, bench.sized(count)));
    let mut times: [[Samples; 3]; 2] = Default::default();
    for _ in 0..bench.sized(TURNS) {
        for (host, [grants, releases, statuses]) in hosts.iter().zip(&mut times) {
            let (mut line, mut paths) = (Line::to(host), Vec::new());
            for _ in 0..EACH_TURN {
                grants.time(1, || paths.push(line.grant(2)));
                releases.time(1, || line.call(200, "DELETE", &paths.pop().unwrap(), ""));
            }
            statuses.time(5, || assert_eq!(host.cli(&["status"]).0, 0));
        }
    }
    for (n, what) in ["a grant with 10,000 waiting / with 100", "  a release", "  status"].into_iter().enumerate() {
        report.ratio(what, times[1][n].median(), times[0][n].median(), 3.0);
    }
    report.amount("  resident", resident_mib(&hosts[1]), "MiB", 100.0);
}

fn with_waiting(bench: &Bench, count: usize) -> Host {
    let mut host = bench.host();
    host.set(json!({"launch": {"enabled": true}, "queue": {"order": "fair", "backfill": true}})).start();
    host.expect(200, "POST", "/v1/gpus/7/cordon", Value::Null);
    assert_eq!(host.cli(&["submit", "--gpu", "7", "--array", &format!("1-{count}"), "true"]).0, 0);
    host
}

pub fn fair_beside_first_come(bench: &Bench, report: &mut Report) {
    let host = bench.host();
    let (trace, settings) = (host.dir.join("trace.csv"), host.dir.join("queue.toml"));
    write(&trace, lab_trace(bench.sized(400)));
    let [fair, fifo] = ["[queue]\norder = \"fair\"\nbackfill = true", ""].map(|text| {
        write(&settings, text);
        let args = ["replay", trace.to_str().unwrap(), "--gpus", "8", "--config", settings.to_str().unwrap(), "--json"];
        serde_json::from_str::<Value>(&host.cli(&args).1).unwrap()
    });
    for (what, field) in [
        ("mean wait, fair with backfill / first come, first served", "mean_wait_seconds"),
        ("  the median user's mean wait", "median_user_wait_seconds"),
        ("  the longest wait", "max_wait_seconds"),
    ] {
        let [ours, beside] = [&fair, &fifo].map(|waits| Duration::from_secs(waits[field].as_f64().unwrap() as u64));
        report.ratio(what, ours, beside, None);
    }
}

/// Twenty users, of whom three send sweeps now and then. Jobs run from a minute to half a day, and ask for up to
/// four times that.
fn lab_trace(submissions: usize) -> String {
    let mut chance = fastrand::Rng::with_seed(1);
    let (mut trace, mut now) = ("submit_seconds,user,gpus,run_seconds,limit_seconds\n".to_owned(), 0.0);
    for _ in 0..submissions {
        now += -18_000.0 * (1.0 - chance.f64()).ln();
        let user = chance.usize(..20);
        let is_sweep = user < 3 && chance.bool();
        let (jobs, gpus) =
            if is_sweep { (chance.usize(10..80), 1) } else { (1, [1, 1, 1, 2, 2, 4, 8][chance.usize(..7)]) };
        let typical = 60.0 * 720_f64.powf(chance.f64().sqrt());
        let limit = (typical * (1.0 + 3.0 * chance.f64())).ceil();
        for _ in 0..jobs {
            writeln!(trace, "{now:.0},u{user},{gpus},{:.0},{limit}", typical * (0.7 + 0.3 * chance.f64())).unwrap();
        }
    }
    trace
}

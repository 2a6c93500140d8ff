//! The sums of the last day.

use super::*;
use crate::format::{self, FORMAT};
use crate::model::{GpuId, HOUR_MICROSECONDS, HeldGpu, History, Interval};

const MINUTE: i64 = HOUR_MICROSECONDS / 60;
const NOW: i64 = 1000 * HOUR_MICROSECONDS;

fn held(owner: &str, gpu: &str, fraction: f64, began: i64, ended: i64) -> Interval {
    let gpus = vec![HeldGpu { id: Some(GpuId::new(gpu)), fraction, ..HeldGpu::default() }];
    Interval {
        id: format!("{owner}{gpu}{began}"),
        began,
        ended,
        owner: Some(owner.into()),
        gpus,
        ..Interval::default()
    }
}

/// For each stretch and each of its owners: the GPU, the owner, and the GPU-minutes.
pub(super) fn minutes(folder: &Path, seconds: u32, now: i64, holding: &[Record]) -> Vec<String> {
    let (mut history, mut lines) = (History::of_last(seconds, now).unwrap(), Vec::new());
    reader(folder).add_to_history(&mut history, holding.iter()).unwrap();
    for (gpu, stretches) in history.into_stretches() {
        let gpu = gpu.as_ref().map_or("", GpuId::as_str);
        for (owner, seconds) in stretches.into_iter().flat_map(|stretch| stretch.owners) {
            lines.push(format!("{gpu} {} {}", owner.unwrap(), (seconds / 6.0).round() / 10.0));
        }
    }
    lines
}

#[test]
fn steps_with_the_same_owners_are_one_stretch_and_a_period_cuts_them() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, _) = open(dir.path());
    let ago = |minutes: i64| NOW - minutes * MINUTE;
    let intervals = vec![
        held("ada", "0", 1.0, ago(3000), ago(50)),
        held("ada", "0", 1.0, ago(50), ago(30)),
        held("bob", "0", 0.5, ago(20), ago(0)),
        held("eve", "0", 0.25, ago(10), ago(0)),
        held("ada", "1", 1.0, ago(5), ago(4)),
    ];
    store.save(&Batch { intervals, ..Batch::default() }).unwrap();
    let later = ["0 bob 5", "0 bob 5", "0 eve 2.5", "1 ada 1"];
    assert_eq!(minutes(dir.path(), 3600, NOW, &[]), [&["0 ada 30"][..], &later].concat());
    assert_eq!(minutes(dir.path(), 86_400, NOW, &[]), [&["0 ada 1410"][..], &later].concat());

    store.prune_history(at(NOW / 1_000_000)).unwrap();
    assert_eq!(minutes(dir.path(), 86_400, NOW, &[])[0], "0 ada 1410");
    store.prune_history(at(NOW / 1_000_000 + 86_400)).unwrap();
    assert_eq!(count(&store, "history"), 0);
}

#[test]
fn a_thousand_times_the_jobs_take_no_more_rows() {
    let rows = [24, 24_000].map(|jobs: i64| {
        let dir = tempfile::tempdir().unwrap();
        let (mut store, length) = (open(dir.path()).0, 24 * HOUR_MICROSECONDS / jobs);
        let job = |n: i64| held("ada", "0", 1.0, NOW - (n + 1) * length, NOW - n * length);
        store.save(&Batch { intervals: (0..jobs).map(job).collect(), ..Batch::default() }).unwrap();
        store.prune_history(at(NOW / 1_000_000)).unwrap();
        // Nothing but the sums is read.
        store.connection.execute_batch("DROP TABLE usage; DROP TABLE usage_by_hour").unwrap();
        assert_eq!(minutes(dir.path(), 86_400, NOW, &[]), ["0 ada 1440"]);
        assert_eq!(minutes(dir.path(), 900, NOW, &[]), ["0 ada 15"]);
        count(&store, "history")
    });
    assert_eq!(rows, [288 + 240; 2]);
}

#[test]
fn a_running_allocation_counts_once_although_the_store_is_ahead_of_the_reader() {
    let dir = tempfile::tempdir().unwrap();
    let (mut store, _) = open(dir.path());
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("fixtures/formats/{FORMAT}"));
    let sample = crate::testing::read_json(&fixture.join("labels.json"))["record"].to_string();
    let mut running = format::record_from_json(FORMAT, sample.as_bytes()).unwrap();
    running.owner = Some(Owner::Client("a".into()));
    running.measured = Default::default();
    running.attempt = None;
    running.granted_at_mut().unwrap().wall = at(NOW / 1_000_000 - 1800);
    let gpus = &mut running.resources_mut().unwrap().gpus;
    gpus.truncate(1);
    (gpus[0].id, gpus[0].fraction) = (GpuId::new("0"), 1.0);
    let seen = || minutes(dir.path(), 3600, NOW, std::slice::from_ref(&running));
    assert_eq!(seen(), ["0 client:a 30"]);

    let mut save_until = |record: Record, interval: Option<Interval>| {
        let records = vec![(record.id.clone(), Some(Arc::new(record)))];
        store.save(&Batch { records, intervals: Vec::from_iter(interval), ..Batch::default() }).unwrap();
    };
    let (mut counted, hour) = (running.clone(), at(NOW / 1_000_000 - 600));
    counted.measured.counted_until = Some(hour);
    save_until(counted.clone(), Interval::of(&running, hour));
    assert_eq!(seen(), ["0 client:a 30"]);
    let released = ended(counted, Cause::Cancelled, NOW / 1_000_000 - 60);
    save_until(released.clone(), Interval::of(&released, Timestamp::MAX));
    assert_eq!(seen(), ["0 client:a 29"]);
}

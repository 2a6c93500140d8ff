//! The last day's usage, summed by GPU, owner and step of time as each interval is stored. So reading it costs the
//! same however many jobs there have been.

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};

use super::{read, usage};
use crate::format::{self, FORMAT};
use crate::model::{GpuId, HeldGpu, History, Interval, Record, SCALES};

/// Adds the part of an interval that is within reach at `now`.
pub(super) fn add(connection: &Connection, interval: &Interval, now: i64) -> Result<()> {
    let mut add = connection.prepare_cached(
        "INSERT INTO history VALUES (?1, ?2, ?3, ?4, ?5) ON CONFLICT DO UPDATE SET gpu_seconds = gpu_seconds + ?5",
    )?;
    let owner = interval.owner.as_deref().unwrap_or_default();
    for scale in SCALES {
        for (began, seconds) in scale.steps_of(interval, scale.oldest_step(now), now) {
            for gpu in &interval.gpus {
                let id = gpu.id.as_ref().map_or("", GpuId::as_str);
                add.execute(params![scale.step, began, id, owner, seconds * gpu.fraction])?;
            }
        }
    }
    Ok(())
}

/// For a store that has had no such sums: makes them from its usage.
pub(super) fn fill(connection: &Connection, now: Timestamp) -> Result<()> {
    let (now, mut intervals) = (now.as_microsecond(), Vec::new());
    let since = SCALES[SCALES.len() - 1].oldest_step(now);
    usage::each(connection, since, now, |interval| intervals.push(interval))?;
    for mut interval in intervals {
        // The first release stored only how many GPUs there were. The record says which, for as long as it is kept.
        if interval.gpus.iter().all(|gpu| gpu.id.is_none())
            && let Some(record) = released(connection, &interval.id)
            && record.granted_at().is_some_and(|at| at.wall.as_microsecond() <= interval.began)
        {
            let held = record.gpus().iter().map(|it| HeldGpu {
                id: Some(it.id.clone()),
                fraction: it.fraction,
                ..HeldGpu::default()
            });
            interval.gpus = held.collect();
        }
        add(connection, &interval, now)?;
    }
    Ok(())
}

pub(super) fn prune(connection: &Connection, now: Timestamp) -> Result<()> {
    let mut delete = connection.prepare_cached("DELETE FROM history WHERE step = ?1 AND began < ?2")?;
    for scale in SCALES {
        delete.execute([scale.step, scale.oldest_step(now.as_microsecond())])?;
    }
    Ok(())
}

/// Adds the stored sums, and what the allocations in `holding` have held since those.
pub(super) fn read<'a>(
    connection: &Connection,
    history: &mut History,
    holding: impl Iterator<Item = &'a Record>,
) -> Result<()> {
    // A record is saved together with its interval. Read at one moment, the two neither overlap nor leave a gap.
    let moment = connection.unchecked_transaction()?;
    let mut sums = moment
        .prepare("SELECT gpu, began, owner, gpu_seconds FROM history WHERE step = ?1 AND began >= ?2 AND began < ?3")?;
    for row in sums.query_map([history.scale.step, history.since, history.until], |row| row.try_into())? {
        let (gpu, began, owner, gpu_seconds): (String, i64, String, f64) = row?;
        let known = |text: String| (!text.is_empty()).then_some(text);
        history.add(known(gpu).map(GpuId::new), began, known(owner), gpu_seconds);
    }
    let mut saved =
        moment.prepare("SELECT released_at IS NOT NULL, CAST(record AS BLOB) FROM allocations WHERE id = ?1")?;
    let until = Timestamp::from_microsecond(history.until)?;
    for record in holding {
        let row: Option<(bool, Vec<u8>)> = saved.query_row([record.id.as_str()], |row| row.try_into()).optional()?;
        let saved = match row {
            Some((true, _)) => continue,
            row => row.and_then(|(_, json)| format::record_from_json(FORMAT, &json).ok()),
        };
        let counted_until = saved.and_then(|saved| saved.measured.counted_until);
        if let Some(mut interval) = Interval::of(record, until) {
            interval.began = interval.began.max(counted_until.map_or(i64::MIN, |at| at.as_microsecond()));
            history.add_interval(&interval);
        }
    }
    Ok(())
}

/// The last `most` released allocations that had a GPU after `since`, the latest first.
pub(super) fn last_holders(connection: &Connection, gpu: &GpuId, since: i64, most: usize) -> Result<Vec<Record>> {
    let mut query =
        connection.prepare("SELECT id FROM usage WHERE ended > ?1 AND instr(hold, ?2) ORDER BY ended DESC")?;
    let mut records: Vec<Record> = Vec::new();
    for id in query.query_map(params![since, serde_json::to_string(gpu)?], |row| row.get::<_, String>(0))? {
        let is_new = |found: &Record| records.iter().all(|earlier| earlier.id != found.id);
        let has_it = |found: &Record| found.gpus().iter().any(|grant| grant.id == *gpu);
        records.extend(released(connection, &id?).filter(is_new).filter(has_it));
        if records.len() == most {
            break;
        }
    }
    Ok(records)
}

/// `None` if it is no longer kept, or is damaged.
fn released(connection: &Connection, id: &str) -> Option<Record> {
    read::released(connection, &id.parse().ok()?).ok()?
}

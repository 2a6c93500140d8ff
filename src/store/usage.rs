//! The GPU time, idle time and energy of allocations. They outlive the records.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, Row, params};
use sha2::{Digest, Sha256};

use crate::format::{interval_from_json, interval_to_json};
use crate::model::{HOUR_MICROSECONDS, HeldGpu, Interval, Waits};

/// The sums by the hour are kept for good, so they leave out labels that are longer than this together.
const MAX_FOLDED_LABEL_BYTES: usize = 1024;

pub(super) fn add(connection: &Connection, hold: &Interval) -> Result<()> {
    let mut insert = connection.prepare_cached("REPLACE INTO usage VALUES (?1, ?2, ?3, ?4)")?;
    insert.execute(params![hold.ended, hold.id, hold.began, interval_to_json(hold)?])?;
    Ok(())
}

/// From the id, the two times and the rest. `None` is a damaged row.
fn read(row: &Row<'_>) -> rusqlite::Result<Option<Interval>> {
    Ok(interval_from_json(row.get(0)?, row.get(1)?, row.get(2)?, row.get_ref(3)?.as_bytes()?).ok())
}

/// Visits the holds that overlap a period. A sum by the hour is one hold of that whole hour, without an id.
pub(super) fn each(connection: &Connection, since: i64, until: i64, mut visit: impl FnMut(Interval)) -> Result<()> {
    let mut query = connection.prepare(
        "SELECT id, began, ended, hold FROM usage WHERE ended > ?1 AND began < ?2 UNION ALL
         SELECT '', began, began + ?3, hold FROM usage_by_hour WHERE began > ?1 - ?3 AND began < ?2",
    )?;
    for hold in query.query_map([since, until, HOUR_MICROSECONDS], read)? {
        hold?.into_iter().for_each(&mut visit);
    }
    Ok(())
}

/// Moves the `count` oldest holds into sums by the hour, so that the store's size follows the time that has passed
/// and not the number of jobs. Returns how many it moved.
pub(super) fn fold(connection: &mut Connection, count: i64) -> Result<i64> {
    let transaction = connection.transaction()?;
    let oldest: Vec<Option<Interval>> = transaction
        .prepare_cached(
            "DELETE FROM usage WHERE (ended, id) IN (SELECT ended, id FROM usage ORDER BY ended LIMIT ?1)
             RETURNING id, began, ended, hold",
        )?
        .query_map([count], read)?
        .collect::<Result<_, _>>()?;
    for hold in oldest.iter().flatten() {
        for hour in hold.began.div_euclid(HOUR_MICROSECONDS)..=(hold.ended - 1).div_euclid(HOUR_MICROSECONDS) {
            add_to_hour(&transaction, hold, hour * HOUR_MICROSECONDS)?;
        }
    }
    transaction.commit()?;
    Ok(oldest.len() as i64)
}

/// Holds with the same owner, groups, labels and GPUs have one sum.
pub(super) fn add_to_hour(connection: &Connection, hold: &Interval, began: i64) -> Result<()> {
    let Some((microseconds, part)) = hold.overlap(began, began + HOUR_MICROSECONDS) else { return Ok(()) };
    let gpus = hold.gpus.iter().map(|gpu| HeldGpu { id: gpu.id.clone(), ..HeldGpu::default() }).collect();
    let (mut empty, mut label_bytes) = (Interval { starts: 0, waits: Waits::default(), gpus, ..hold.clone() }, 0);
    empty.labels.retain(|key, value| {
        label_bytes += key.len() + value.len();
        label_bytes <= MAX_FOLDED_LABEL_BYTES
    });
    let kind = hex::encode(&Sha256::digest(interval_to_json(&empty)?)[..16]);
    let mut find =
        connection.prepare_cached("SELECT '', 0, 0, hold FROM usage_by_hour WHERE began = ?1 AND kind = ?2")?;
    let mut sum = find.query_row(params![began, kind], read).optional()?.flatten().unwrap_or(empty);
    if hold.began >= began {
        sum.starts += hold.starts;
        sum.waits.add(hold.waits);
    }
    for (sum, gpu) in sum.gpus.iter_mut().zip(&hold.gpus) {
        sum.fraction += gpu.fraction * microseconds as f64 / HOUR_MICROSECONDS as f64;
        sum.amounts.add(gpu.amounts, part);
    }
    let mut replace = connection.prepare_cached("REPLACE INTO usage_by_hour VALUES (?1, ?2, ?3)")?;
    replace.execute(params![began, kind, interval_to_json(&sum)?])?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Amounts, GpuId, UsageBy, UsageSums};

    const MINUTE: i64 = HOUR_MICROSECONDS / 60;

    fn sums(connection: &Connection, by: &str, until: i64) -> Vec<(String, f64, Option<f64>, u64, Waits)> {
        let (mut sums, by) = (UsageSums::new(), by.parse::<UsageBy>().unwrap().into());
        each(connection, 0, until * MINUTE, |hold| hold.add_to(&mut sums, &by, 0, until * MINUTE)).unwrap();
        let rows = sums.into_iter().map(|(key, sum)| (key.key.unwrap_or_default(), sum));
        rows.map(|(key, sum)| (key, sum.gpu_seconds / 60.0, sum.amounts.energy_joules, sum.jobs, sum.waits)).collect()
    }

    #[test]
    fn folding_keeps_every_sum_for_whole_hours() {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = crate::store::tests::open(folder.path()).0.connection;
        for (id, project, began, ended, fraction) in
            [("a", "x", 30, 150, 1.0), ("b", "x", 60, 120, 0.5), ("c", "y", 0, 15, 1.0)]
        {
            let amounts = Amounts { idle_gpu_seconds: None, energy_joules: Some(400.0) };
            let hold = Interval {
                id: id.into(),
                began: began * MINUTE,
                ended: ended * MINUTE,
                starts: 1,
                waits: Waits::of_one(began as f64),
                owner: Some("user:a".into()),
                groups: vec![7, 8],
                labels: [("project".into(), project.into())].into(),
                gpus: vec![HeldGpu { id: Some(GpuId::new("gpu")), fraction, amounts }],
            };
            add(&connection, &hold).unwrap();
        }
        let all = |connection: &Connection| {
            ["owner", "group", "gpu", "label:project"].map(|by| [120, 999].map(|until| sums(connection, by, until)))
        };
        let before = all(&connection);
        let waits = Waits { count: 2, seconds: 90.0, longest_seconds: 60.0 };
        let expected =
            [("x".into(), 120.0, Some(700.0), 2, waits), ("y".into(), 15.0, Some(400.0), 1, Waits::of_one(0.0))];
        assert_eq!(before[3][0], expected);
        assert_eq!([1, 10].map(|count| fold(&mut connection, count).unwrap()), [1, 2]);
        assert_eq!(all(&connection), before);
    }
}

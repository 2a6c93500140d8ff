//! The GPU time of released allocations. It outlives their records.

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, params};

use crate::model::Record;

const HOUR_MICROSECONDS: i64 = 3_600_000_000;

/// A stretch of time in which an allocation held GPUs. Times are microseconds since 1970.
pub(crate) struct Hold<'a> {
    pub id: &'a str,
    pub owner: Option<String>,
    pub began: i64,
    pub ended: i64,
    /// A share counts by its fraction.
    pub gpus: f64,
}

impl<'a> Hold<'a> {
    /// What a record has held, up to `limit` at most.
    pub(crate) fn of(record: &'a Record, limit: Timestamp) -> Option<Self> {
        let hold = Self {
            id: record.id.as_str(),
            owner: record.owner.as_ref().map(ToString::to_string),
            began: record.granted_at()?.wall.as_microsecond(),
            ended: record.released_at().map_or(limit, |at| at.min(limit)).as_microsecond(),
            gpus: record.gpus().iter().map(|grant| grant.fraction).sum(),
        };
        (hold.gpus > 0.0 && hold.ended > hold.began).then_some(hold)
    }
}

pub(super) fn add(connection: &Connection, hold: &Hold<'_>) -> Result<()> {
    let mut insert = connection.prepare_cached("REPLACE INTO holds VALUES (?1, ?2, ?3, ?4, ?5)")?;
    insert.execute(params![hold.ended, hold.id, hold.began, hold.owner, hold.gpus])?;
    Ok(())
}

/// Visits the holds that overlap a period.
pub(super) fn each(connection: &Connection, since: i64, until: i64, mut visit: impl FnMut(Hold<'_>)) -> Result<()> {
    let mut query =
        connection.prepare("SELECT id, owner, began, ended, gpus FROM holds WHERE ended > ?1 AND began < ?2")?;
    let mut rows = query.query([since, until])?;
    while let Some(row) = rows.next()? {
        let (id, owner) = (row.get_ref(0)?.as_str()?, row.get(1)?);
        visit(Hold { id, owner, began: row.get(2)?, ended: row.get(3)?, gpus: row.get(4)? });
    }
    Ok(())
}

/// Moves the `count` oldest holds into sums by owner and hour, so that the store's size follows
/// the time that has passed and not the number of jobs. Returns how many it moved.
pub(super) fn fold(connection: &mut Connection, count: i64) -> Result<i64> {
    let transaction = connection.transaction()?;
    let oldest: Vec<(Option<String>, i64, i64, f64)> = transaction
        .prepare(
            "DELETE FROM holds WHERE (ended, id) IN (SELECT ended, id FROM holds ORDER BY ended LIMIT ?1)
             RETURNING owner, began, ended, gpus",
        )?
        .query_map([count], |row| row.try_into())?
        .collect::<Result<_, _>>()?;
    for (owner, began, ended, gpus) in &oldest {
        for hour in began.div_euclid(HOUR_MICROSECONDS)..=(ended - 1).div_euclid(HOUR_MICROSECONDS) {
            let start = hour * HOUR_MICROSECONDS;
            let part = (*ended.min(&(start + HOUR_MICROSECONDS)) - began.max(&start)) as f64 / HOUR_MICROSECONDS as f64;
            transaction
                .prepare_cached("INSERT INTO hours VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET gpus = gpus + ?3")?
                .execute(params![start, owner.as_deref().unwrap_or(""), gpus * part])?;
        }
    }
    transaction.commit()?;
    Ok(oldest.len() as i64)
}

/// Visits the sums that overlap a period, each as one hold of a whole hour.
pub(super) fn each_hour(
    connection: &Connection,
    since: i64,
    until: i64,
    mut visit: impl FnMut(Hold<'_>),
) -> Result<()> {
    let mut query = connection.prepare("SELECT owner, began, gpus FROM hours WHERE began > ?1 AND began < ?2")?;
    let mut rows = query.query([since - HOUR_MICROSECONDS, until])?;
    while let Some(row) = rows.next()? {
        let (owner, began) = (Some(row.get::<_, String>(0)?).filter(|owner| !owner.is_empty()), row.get(1)?);
        visit(Hold { id: "", owner, began, ended: began + HOUR_MICROSECONDS, gpus: row.get(2)? });
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folding_keeps_each_owners_sum_for_every_whole_hour() {
        let folder = tempfile::tempdir().unwrap();
        let mut connection = crate::store::file::open(&folder.path().join("db")).unwrap();
        let minute = HOUR_MICROSECONDS / 60;
        let holds = [("a", Some("user:a"), 30, 150, 2.0), ("b", Some("user:a"), 60, 120, 0.5), ("c", None, 0, 15, 1.0)];
        for (id, owner, began, ended, gpus) in holds {
            add(
                &connection,
                &Hold { id, owner: owner.map(String::from), began: began * minute, ended: ended * minute, gpus },
            )
            .unwrap();
        }
        assert_eq!(fold(&mut connection, 1).unwrap(), 1);
        let mut left = Vec::new();
        each(&connection, 0, i64::MAX, |hold| left.push(hold.id.to_owned())).unwrap();
        assert_eq!(left, ["b", "a"]);

        assert_eq!(fold(&mut connection, 10).unwrap(), 2);
        let mut sums = Vec::new();
        each_hour(&connection, 0, i64::MAX, |hold| sums.push((hold.owner.is_some(), hold.began / minute, hold.gpus)))
            .unwrap();
        assert_eq!(sums, [(false, 0, 0.25), (true, 0, 1.0), (true, 60, 2.5), (true, 120, 1.0)]);
    }
}

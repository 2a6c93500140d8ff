//! The records and the stock, in SQLite.
//!
//! No job outlives a power cut, so records are written without fsync. The stock has the cordons
//! and faults, which do outlive one, and is synced.

mod archive;
mod file;
#[cfg(test)]
mod tests;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};

use crate::model::{AllocationId, Record, Stock};
pub(crate) use archive::Archive;
pub(crate) use file::{NewerFormat, is_damage};

const FILE: &str = "state.db";
const MAX_RELEASED: i64 = 100_000;
/// Keeps one round of pruning short.
const PRUNE_BATCH: i64 = 1000;

/// What an earlier run left.
#[derive(Default)]
pub(crate) struct Contents {
    /// Those not released.
    pub records: Vec<Record>,
    pub stock: Option<Stock>,
    /// Where a damaged store went, and what was wrong with it.
    pub set_aside: Option<String>,
}

/// The one writing connection.
pub(crate) struct Store {
    connection: Connection,
    path: PathBuf,
    inode: u64,
    released: i64,
}

impl Store {
    /// Opens the store in `state_dir`, or a new one if there is none or it is damaged.
    pub(crate) fn open(state_dir: &Path) -> Result<(Self, Contents)> {
        let path = state_dir.join(FILE);
        match Self::load(&path) {
            Err(error) if is_damage(&error) => {
                let moved = file::set_aside(&path)?;
                let (store, contents) = Self::load(&path)?;
                let note = format!("{} is damaged ({error:#}), and is kept as {}", path.display(), moved.display());
                Ok((store, Contents { set_aside: Some(note), ..contents }))
            }
            outcome => outcome,
        }
    }

    fn load(path: &Path) -> Result<(Self, Contents)> {
        let connection = file::open(path)?;
        let records = connection
            .prepare("SELECT record FROM allocations WHERE released_at IS NULL")?
            .query_and_then([], decode)?
            .collect::<Result<_>>()?;
        let stock = connection.prepare("SELECT stock FROM node")?.query_and_then([], decode)?.next().transpose()?;
        let released =
            connection
                .query_row("SELECT count(*) FROM allocations WHERE released_at IS NOT NULL", [], |row| row.get(0))?;
        let store = Self { connection, path: path.to_owned(), inode: fs::metadata(path)?.ino(), released };
        Ok((store, Contents { records, stock, set_aside: None }))
    }

    /// False once somebody has deleted or replaced the file.
    pub(crate) fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode)
    }

    pub(crate) fn released(&self, id: &AllocationId) -> Result<Option<Record>> {
        released(&self.connection, id)
    }

    /// Writes all of it or none. An id without a record is deleted.
    pub(crate) fn save<'a>(
        &mut self,
        records: impl Iterator<Item = (&'a AllocationId, Option<&'a Record>)>,
        stock: Option<&Stock>,
    ) -> Result<()> {
        if stock.is_none() {
            return self.write(records, None);
        }
        self.connection.pragma_update(None, "synchronous", "FULL")?;
        let outcome = self.write(records, stock);
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        outcome
    }

    fn write<'a>(
        &mut self,
        records: impl Iterator<Item = (&'a AllocationId, Option<&'a Record>)>,
        stock: Option<&Stock>,
    ) -> Result<()> {
        let transaction = self.connection.transaction()?;
        let mut released = 0;
        for (id, record) in records {
            let Some(record) = record else {
                transaction.prepare_cached("DELETE FROM allocations WHERE id = ?1")?.execute([id.as_str()])?;
                continue;
            };
            let released_at = record.released_at.map(|at| at.as_microsecond());
            released += i64::from(released_at.is_some());
            transaction
                .prepare_cached("INSERT INTO allocations VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET released_at = ?2, record = ?3")?
                .execute(params![id.as_str(), released_at, serde_json::to_string(record)?])?;
        }
        if let Some(stock) = stock {
            transaction.execute("REPLACE INTO node VALUES (1, ?1)", [serde_json::to_string(stock)?])?;
        }
        transaction.commit()?;
        self.released += released;
        Ok(())
    }

    /// Whether pruning should not wait for its next round.
    pub(crate) fn is_overfull(&self) -> bool {
        self.released > MAX_RELEASED
    }

    /// Drops the records released before `cutoff`, and the oldest beyond the most that are kept.
    pub(crate) fn prune(&mut self, cutoff: Timestamp) -> Result<Vec<AllocationId>> {
        let excess = self.released - MAX_RELEASED;
        let (before, most) =
            if excess > 0 { (i64::MAX, excess.min(PRUNE_BATCH)) } else { (cutoff.as_microsecond(), PRUNE_BATCH) };
        let dropped: Vec<AllocationId> = self
            .connection
            .prepare_cached(
                "DELETE FROM allocations WHERE rowid IN
                 (SELECT rowid FROM allocations WHERE released_at < ?1 ORDER BY released_at LIMIT ?2) RETURNING id",
            )?
            .query_and_then([before, most], |row| Ok(row.get_ref(0)?.as_str()?.parse()?))?
            .collect::<Result<_>>()?;
        self.released -= dropped.len() as i64;
        Ok(dropped)
    }
}

fn released(connection: &Connection, id: &AllocationId) -> Result<Option<Record>> {
    let mut query =
        connection.prepare_cached("SELECT record FROM allocations WHERE id = ?1 AND released_at IS NOT NULL")?;
    query.query_row([id.as_str()], |row| Ok(decode(row))).optional()?.transpose()
}

fn decode<T: serde::de::DeserializeOwned>(row: &rusqlite::Row<'_>) -> Result<T> {
    Ok(serde_json::from_slice(row.get_ref(0)?.as_bytes()?)?)
}

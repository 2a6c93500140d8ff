//! The records and the inventory, in SQLite.
//!
//! No job outlives a power cut, so records are written without fsync. The inventory has the cordons
//! and faults, which do outlive one, and is synced.

mod archive;
mod file;
mod load;
mod schema;
#[cfg(test)]
mod tests;
mod usage;

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension, params};

use crate::format::{self, FORMAT};
use crate::model::{AllocationId, Hold, Inventory, Launch, OwnerKey, PastUse, Record};
pub(crate) use archive::Archive;
pub(crate) use file::NewerFormat;
pub(crate) use load::Contents;

const FILE: &str = "state.db";
const DROP_LAUNCH: &str = "DELETE FROM launches WHERE id = ?1";
const MAX_RELEASED: i64 = 100_000;
/// When there are too many, this many more go, so that not every release pays for a round of pruning.
const HEADROOM: i64 = 100;
/// Keeps one round of pruning short.
const PRUNE_BATCH: i64 = 1000;
/// Usage is exact for this many holds, and by the hour for those before.
const MAX_HOLDS: i64 = 100_000;
/// How often the store notes that the host is up. A reboot costs a job this much of its usage at most.
const UPTIME_INTERVAL: Duration = Duration::from_secs(60);

/// What one save writes.
#[derive(Default)]
pub(crate) struct Changes<'a> {
    /// An id without a record is deleted.
    pub records: &'a [(AllocationId, Option<Arc<Record>>)],
    pub launches: &'a [(AllocationId, Arc<Launch>)],
    /// The second of each pair gets the launch of the first.
    pub retries: &'a [(AllocationId, AllocationId)],
    /// Those of allocations that go on. A record that is released brings its last.
    pub holds: &'a [Hold],
    pub past_use: &'a [(OwnerKey, PastUse)],
    pub inventory: Option<&'a Inventory>,
}

/// The one writing connection.
pub(crate) struct Store {
    connection: Connection,
    path: PathBuf,
    inode: u64,
    released: i64,
    holds: i64,
    /// The boot of each record that an earlier run left.
    boots: HashMap<AllocationId, String>,
    /// When that run last knew the host to be up.
    last_up: Timestamp,
    uptime_noted: Option<Instant>,
}

impl Store {
    /// Opens the store in `state_dir`, or a new one if there is none or it is damaged.
    pub(crate) fn open(state_dir: &Path) -> Result<(Self, Contents)> {
        let path = state_dir.join(FILE);
        match Self::load(&path) {
            Err(error) if file::is_damage(&error) => {
                let moved = file::set_aside(&path)?;
                let (store, contents) = Self::load(&path)?;
                let note = format!("{} is damaged ({error:#}), and is kept as {}", path.display(), moved.display());
                Ok((store, Contents { set_aside: Some(note), ..contents }))
            }
            outcome => outcome,
        }
    }

    fn load(path: &Path) -> Result<(Self, Contents)> {
        let mut connection = file::open(path)?;
        let contents = load::contents(&mut connection)?;
        let released =
            connection
                .query_row("SELECT count(*) FROM allocations WHERE released_at IS NOT NULL", [], |row| row.get(0))?;
        let (holds, last_up) = connection.query_row(
            "SELECT (SELECT count(*) FROM usage), (SELECT coalesce(max(at), 0) FROM pulse)",
            [],
            |row| row.try_into(),
        )?;
        let store = Self {
            connection,
            path: path.to_owned(),
            inode: fs::metadata(path)?.ino(),
            released,
            holds,
            boots: contents.records.iter().map(|record| (record.id.clone(), record.boot_id.clone())).collect(),
            last_up: Timestamp::from_microsecond(last_up).unwrap_or_default(),
            uptime_noted: None,
        };
        Ok((store, contents))
    }

    /// False once somebody has deleted or replaced the file.
    pub(crate) fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode)
    }

    pub(crate) fn released(&self, id: &AllocationId) -> Result<Option<Record>> {
        released(&self.connection, FORMAT, id)
    }

    pub(crate) fn launch(&self, record: &Record) -> Result<Option<Launch>> {
        launch(&self.connection, record)
    }

    /// Writes all of it or none.
    pub(crate) fn save(&mut self, changes: &Changes<'_>) -> Result<()> {
        if changes.inventory.is_none() {
            return self.write(changes);
        }
        self.connection.pragma_update(None, "synchronous", "FULL")?;
        let outcome = self.write(changes);
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        outcome
    }

    fn write(
        &mut self,
        &Changes { records, launches, retries, holds, past_use, inventory }: &Changes<'_>,
    ) -> Result<()> {
        let transaction = self.connection.transaction()?;
        let (mut released, mut added) = (0, holds.len() as i64);
        holds.iter().try_for_each(|hold| usage::add(&transaction, hold))?;
        for (id, record) in records {
            let Some(record) = record else {
                transaction.prepare_cached("DELETE FROM allocations WHERE id = ?1")?.execute([id.as_str()])?;
                transaction.prepare_cached(DROP_LAUNCH)?.execute([id.as_str()])?;
                continue;
            };
            let released_at = record.released_at().map(|at| at.as_microsecond());
            released += i64::from(released_at.is_some());
            transaction
                .prepare_cached("INSERT INTO allocations VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET released_at = ?2, record = ?3")?
                .execute(params![id.as_str(), released_at, format::record_to_json(record)?])?;
            // A job that a reboot ended is released only once the host is back.
            let rebooted = self.boots.remove(id).is_some_and(|boot| boot != record.boot_id);
            let limit = if rebooted { self.last_up } else { Timestamp::MAX };
            if let Some(hold) = released_at.and_then(|_| Hold::of(record, limit)) {
                usage::add(&transaction, &hold)?;
                added += 1;
            }
        }
        for (id, launch) in launches {
            transaction
                .prepare_cached("REPLACE INTO launches VALUES (?1, ?2)")?
                .execute([id.as_str(), &format::launch_to_json(launch)?])?;
        }
        for (preempted, retry) in retries {
            let copy = "REPLACE INTO launches SELECT ?2, launch FROM launches WHERE id = ?1";
            transaction.execute(copy, [preempted.as_str(), retry.as_str()])?;
        }
        for (owner, past) in past_use {
            let mut upsert = transaction.prepare_cached(
                "INSERT INTO past_use VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET gpu_seconds = ?2, at = ?3",
            )?;
            upsert.execute(params![format::owner_key_to_text(owner), past.gpu_seconds, past.at.as_microsecond()])?;
        }
        if let Some(inventory) = inventory {
            transaction.execute("REPLACE INTO node VALUES (1, ?1)", [format::inventory_to_json(inventory)?])?;
        }
        transaction.commit()?;
        self.released += released;
        self.holds += added;
        Ok(())
    }

    /// Drops the records released before `cutoff`, and the oldest beyond the most that are kept.
    pub(crate) fn prune(&mut self, cutoff: Timestamp) -> Result<Vec<AllocationId>> {
        if self.holds > MAX_HOLDS {
            self.holds -= usage::fold(&mut self.connection, (self.holds - MAX_HOLDS).min(PRUNE_BATCH))?;
        }
        let excess = self.released - MAX_RELEASED;
        let (before, most) = if excess > 0 {
            (i64::MAX, (excess + HEADROOM).min(PRUNE_BATCH))
        } else {
            (cutoff.as_microsecond(), PRUNE_BATCH)
        };
        let transaction = self.connection.transaction()?;
        let dropped: Vec<Option<AllocationId>> = transaction
            .prepare_cached(
                "DELETE FROM allocations WHERE rowid IN
                 (SELECT rowid FROM allocations WHERE released_at < ?1 ORDER BY released_at LIMIT ?2) RETURNING id",
            )?
            .query_map([before, most], |row| Ok(row.get_ref(0)?.as_str().ok().and_then(|id| id.parse().ok())))?
            .collect::<Result<_, _>>()?;
        for id in dropped.iter().flatten() {
            transaction.prepare_cached(DROP_LAUNCH)?.execute([id.as_str()])?;
        }
        transaction.commit()?;
        self.released -= dropped.len() as i64;
        Ok(dropped.into_iter().flatten().collect())
    }

    /// Notes that the host is up, unless it has lately.
    pub(crate) fn note_uptime(&mut self) -> Result<()> {
        if self.uptime_noted.is_none_or(|at| at.elapsed() > UPTIME_INTERVAL) {
            self.connection.execute("REPLACE INTO pulse VALUES (1, ?1)", [Timestamp::now().as_microsecond()])?;
            self.uptime_noted = Some(Instant::now());
        }
        Ok(())
    }
}

/// Whether an error may be the file's fault. Opening the store again then makes a missing table, or finds the damage.
pub(crate) fn needs_reopening(error: &anyhow::Error) -> bool {
    file::is_damage(error)
}

fn released(connection: &Connection, format: u8, id: &AllocationId) -> Result<Option<Record>> {
    let mut query =
        connection.prepare_cached("SELECT record FROM allocations WHERE id = ?1 AND released_at IS NOT NULL")?;
    let found = query.query_row([id.as_str()], |row| Ok(decode(format, row))).optional()?.transpose();
    found.map_err(|error| anyhow!("the stored record of {id} is damaged: {error:#}"))
}

/// The launch of a record, live or released, unless it has been lost. An id may have had another before.
fn launch(connection: &Connection, record: &Record) -> Result<Option<Launch>> {
    let digest = record.submitted.as_ref().map(|it| &it.digest).or(record.launch().map(|it| &it.digest));
    let mut query = connection.prepare_cached("SELECT CAST(launch AS BLOB) FROM launches WHERE id = ?1")?;
    let json: Option<Vec<u8>> = query.query_row([record.id.as_str()], |row| row.get(0)).optional()?;
    Ok(json.and_then(|json| format::launch_from_json(&json).ok()).filter(|launch| Some(&launch.digest()) == digest))
}

fn decode(format: u8, row: &rusqlite::Row<'_>) -> Result<Record> {
    format::record_from_json(format, row.get_ref(0)?.as_bytes()?)
}

//! The jobs, the records and the inventory, in SQLite.
//!
//! A save is written to SQLite's log without fsync, and [`sync`] makes all of them so far outlive a power cut. Only a
//! save with the inventory, which has the cordons and faults, is synced at once.

mod archive;
mod checkpointer;
mod file;
mod history;
mod inventory_copy;
mod launches;
mod load;
mod migrate;
mod numbers;
mod prune;
mod read;
mod reserve;
mod run_times;
mod schema;
#[cfg(test)]
mod tests;
mod usage;
mod write;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;
use rusqlite::Connection;

use crate::model::{AllocationId, Batch, Launch, Lookup, LookupResult, Phase, Record, StoreContents};
pub(crate) use archive::{Archive, Reader, Search};
use checkpointer::Checkpointer;
pub(crate) use file::NewerFormat;
use inventory_copy::InventoryCopy;
pub(crate) use launches::{LaunchBytes, bytes_of as bytes_of_launch};
pub(crate) use migrate::Host;
pub(crate) use numbers::Numbers;
use reserve::Reserve;

const FILE: &str = "state.db";
const MAX_RELEASED: i64 = 100_000;
/// One round of pruning deletes this many rows of each kind, or else as many as have been released since the last.
const PRUNE_BATCH: i64 = 256;
/// Usage is exact for this many intervals, and by the hour for those before.
const MAX_INTERVALS: i64 = 100_000;

/// The one writing connection.
pub(crate) struct Store {
    checkpointer: Checkpointer,
    connection: Connection,
    path: PathBuf,
    inode: u64,
    inventory_copy: InventoryCopy,
    reserve: Reserve,
    max_released: i64,
    /// What one user's logs and launches may take together.
    max_user_bytes: u64,
    released_since_pruning: i64,
    intervals: i64,
    /// How many environments had been deleted when their erasure was last ordered.
    erasures: i64,
}

impl Store {
    /// Opens the store in `state_dir`, or a new one if there is none or it is damaged.
    pub(crate) fn open(state_dir: &Path, host: &dyn Host, max_user_bytes: u64) -> Result<(Self, StoreContents)> {
        let path = state_dir.join(FILE);
        match Self::load(&path, host, max_user_bytes) {
            Err(error) if file::is_damage(&error) => {
                let moved = file::set_aside(&path)?;
                let (store, contents) = Self::load(&path, host, max_user_bytes)?;
                let note = format!("{} is damaged ({error:#}), and is kept as {}", path.display(), moved.display());
                Ok((store, StoreContents { set_aside: Some(note), ..contents }))
            }
            outcome => outcome,
        }
    }

    fn load(path: &Path, host: &dyn Host, max_user_bytes: u64) -> Result<(Self, StoreContents)> {
        let mut damage = Vec::new();
        let mut connection = file::open(path, |connection, found| {
            damage = migrate::bring_up_to_date(connection, found, host)?;
            Ok(())
        })?;
        migrate::owners::give_uids(&mut connection, host)?;
        connection.execute_batch(schema::TOTALS)?;
        let state_dir = path.parent().unwrap_or(path);
        let inventory_copy = InventoryCopy::new(state_dir);
        let mut contents = load::contents(&mut connection, damage)?;
        contents.inventory = contents.inventory.or_else(|| inventory_copy.read());
        let intervals = connection.query_row("SELECT count(*) FROM usage", [], |row| row.get(0))?;
        let checkpointer = Checkpointer::start(path)?;
        // The last run may have ended before it could.
        checkpointer.erase_deleted();
        Ok((
            Self {
                checkpointer,
                erasures: 0,
                connection,
                path: path.to_owned(),
                inode: fs::metadata(path)?.ino(),
                inventory_copy,
                reserve: Reserve::new(state_dir),
                max_released: MAX_RELEASED,
                max_user_bytes,
                released_since_pruning: 0,
                intervals,
            },
            contents,
        ))
    }

    /// False once somebody has deleted or replaced the file.
    pub(crate) fn is_in_place(&self) -> bool {
        fs::metadata(&self.path).is_ok_and(|metadata| metadata.ino() == self.inode)
    }

    pub(crate) fn look_up(&self, lookup: &Lookup) -> Result<LookupResult> {
        read::look_up(&self.connection, lookup)
    }

    /// `None` unless it is whole, and so can be started.
    pub(crate) fn launch_of(&self, record: &Record) -> Result<Option<Launch>> {
        Ok(launches::of(&self.connection, record)?.filter(|stored| stored.is_whole).map(|stored| stored.launch))
    }

    /// Writes all of it or none.
    pub(crate) fn save(&mut self, batch: &Batch) -> Result<()> {
        self.inventory_copy.update(batch.inventory.as_ref());
        if batch.inventory.is_none() {
            return self.write(batch);
        }
        self.connection.pragma_update(None, "synchronous", "FULL")?;
        let result = self.write(batch);
        self.connection.pragma_update(None, "synchronous", "NORMAL")?;
        result
    }

    /// Keeps room on the disk for the saves that may use the reserve.
    pub(crate) fn fill_reserve(&self) -> Result<()> {
        self.reserve.fill().context("cannot keep room for the store")
    }

    fn write(&mut self, batch: &Batch) -> Result<()> {
        if batch.may_use_reserve {
            self.reserve.clone().use_for(|| self.write_once(batch))
        } else {
            self.write_once(batch)
        }
    }

    fn write_once(&mut self, batch: &Batch) -> Result<()> {
        let turn = self.checkpointer.writers_turn();
        let transaction = self.connection.transaction()?;
        write::Writer::new(&transaction).batch(batch)?;
        if !batch.launches.is_empty() {
            launches::make_room(&transaction, self.max_user_bytes, PRUNE_BATCH)?;
        }
        transaction.commit()?;
        drop(turn);
        self.after_writing();
        let records = batch.records.iter().filter_map(|(_, record)| record.as_ref());
        self.released_since_pruning += records.filter(|record| record.phase() == Phase::Released).count() as i64;
        self.intervals += batch.intervals.len() as i64;
        Ok(())
    }

    /// Drops the jobs and the records that ended before `cutoff`, and, if there are too many, the oldest of
    /// whoever has most.
    pub(crate) fn prune(&mut self, cutoff: Timestamp) -> Result<Vec<AllocationId>> {
        let most = std::mem::take(&mut self.released_since_pruning).max(PRUNE_BATCH);
        let turn = self.checkpointer.writers_turn();
        if self.intervals > MAX_INTERVALS {
            self.intervals -= usage::fold(&mut self.connection, (self.intervals - MAX_INTERVALS).min(most))?;
        }
        let transaction = self.connection.transaction()?;
        let dropped = prune::round(&transaction, cutoff, self.max_released, most)?;
        launches::make_room(&transaction, self.max_user_bytes, most)?;
        transaction.commit()?;
        drop(turn);
        self.after_writing();
        Ok(dropped)
    }

    /// Drops the sums that no history up to `now` has any more.
    pub(crate) fn prune_history(&mut self, now: Timestamp) -> Result<()> {
        let _turn = self.checkpointer.writers_turn();
        history::prune(&self.connection, now)
    }

    fn after_writing(&mut self) {
        let query = self.connection.prepare_cached("SELECT count FROM erasures");
        let erasures = query.and_then(|mut query| query.query_row([], |row| row.get(0))).unwrap_or(self.erasures);
        if std::mem::replace(&mut self.erasures, erasures) != erasures {
            self.checkpointer.erase_deleted();
        }
        self.checkpointer.on_written(&self.connection);
    }

    /// By uid.
    pub(crate) fn launch_bytes(&self) -> Result<BTreeMap<u32, LaunchBytes>> {
        launches::bytes_by_user(&self.connection)
    }
}

/// Makes all that has been saved so far outlive a power cut. SQLite keeps no lock on its log, so closing it drops none.
pub(crate) fn sync(state_dir: &Path) -> Result<()> {
    let log = state_dir.join(format!("{FILE}-wal"));
    fs::File::open(&log).and_then(|file| file.sync_data()).with_context(|| format!("cannot sync {}", log.display()))
}

/// Whether an error may be the file's fault. Opening the store again then makes a missing table, or finds the damage.
pub(crate) fn needs_reopening(error: &anyhow::Error) -> bool {
    file::is_damage(error)
}

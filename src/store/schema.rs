//! The tables, and how a store of an earlier format becomes one of this.

use anyhow::Result;
use rusqlite::{Connection, params};

use crate::format::{self, FORMAT};

/// Run at every opening. So a table that somebody has dropped comes back, and a new one needs no new format.
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS allocations (id TEXT PRIMARY KEY, released_at INTEGER, record TEXT NOT NULL) STRICT;
    CREATE INDEX IF NOT EXISTS allocations_by_release ON allocations (released_at) WHERE released_at IS NOT NULL;
    CREATE TABLE IF NOT EXISTS node (id INTEGER PRIMARY KEY CHECK (id = 1), stock TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS usage (
        ended INTEGER, id TEXT, began INTEGER NOT NULL, hold TEXT NOT NULL, PRIMARY KEY (ended, id)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS usage_by_hour (
        began INTEGER, kind TEXT, hold TEXT NOT NULL, PRIMARY KEY (began, kind)
    ) STRICT, WITHOUT ROWID;
    -- Format 1 had its usage in these two. They are only read.
    CREATE TABLE IF NOT EXISTS holds (
        ended INTEGER, id TEXT, began INTEGER NOT NULL, owner TEXT, gpus REAL NOT NULL, PRIMARY KEY (ended, id)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS hours (
        began INTEGER, owner TEXT, gpus REAL NOT NULL, PRIMARY KEY (began, owner)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS pulse (id INTEGER PRIMARY KEY CHECK (id = 1), at INTEGER NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS launches (id TEXT PRIMARY KEY, launch TEXT NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS past_use (owner TEXT PRIMARY KEY, gpu_seconds REAL NOT NULL, at INTEGER NOT NULL) STRICT;
    CREATE TABLE IF NOT EXISTS damaged_rows (name TEXT NOT NULL, content TEXT NOT NULL) STRICT;
";

/// All of it or none. `found` is 0 for a new store.
pub(super) fn bring_up_to_date(connection: &mut Connection, found: u8) -> Result<()> {
    let transaction = connection.transaction()?;
    transaction.execute_batch(TABLES)?;
    if found < FORMAT {
        rewrite_records(&transaction, found)?;
        transaction.pragma_update(None, "user_version", FORMAT)?;
    }
    Ok(transaction.commit()?)
}

/// A row that cannot be read stays as it is, and is dealt with like any other damaged row.
fn rewrite_records(connection: &Connection, found: u8) -> Result<()> {
    let ids = connection.prepare("SELECT rowid FROM allocations")?.query_map([], |row| row.get(0))?.collect();
    let ids: rusqlite::Result<Vec<i64>> = ids;
    let mut read = connection.prepare("SELECT CAST(record AS BLOB) FROM allocations WHERE rowid = ?1")?;
    let mut write = connection.prepare("UPDATE allocations SET record = ?2 WHERE rowid = ?1")?;
    for id in ids? {
        if let Ok(record) = format::record_from_json(found, &read.query_row([id], |row| row.get::<_, Vec<u8>>(0))?) {
            write.execute(params![id, format::record_to_json(&record)?])?;
        }
    }
    Ok(())
}

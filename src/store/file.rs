//! The database file: its format versions, and what counts as damage.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode};

const PAGE_BYTES: u64 = 4096;

/// Entry n takes a store from format n to n + 1. Never change one that has been released.
const MIGRATIONS: &[&str] = &["
    CREATE TABLE allocations (id TEXT PRIMARY KEY, released_at INTEGER, record TEXT NOT NULL) STRICT;
    CREATE INDEX allocations_by_release ON allocations (released_at) WHERE released_at IS NOT NULL;
    CREATE TABLE node (id INTEGER PRIMARY KEY CHECK (id = 1), stock TEXT NOT NULL) STRICT;
    CREATE TABLE holds (
        ended INTEGER, id TEXT, began INTEGER NOT NULL, owner TEXT, gpus REAL NOT NULL, PRIMARY KEY (ended, id)
    ) STRICT, WITHOUT ROWID;
    CREATE TABLE hours (began INTEGER, owner TEXT, gpus REAL NOT NULL, PRIMARY KEY (began, owner)) STRICT, WITHOUT ROWID;
    CREATE TABLE pulse (id INTEGER PRIMARY KEY CHECK (id = 1), at INTEGER NOT NULL) STRICT;
"];

#[derive(Debug, thiserror::Error)]
#[error("{path} has format {found}, from a newer release, and this one reads up to {}: upgrade gpufence", MIGRATIONS.len())]
pub(crate) struct NewerFormat {
    path: PathBuf,
    found: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct Damaged(pub String);

/// Whether the file's contents are at fault, and not the disk.
pub(crate) fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    // `Unknown` is SQLITE_ERROR: a table or a column is not as the format says.
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown))
        || error.is::<Damaged>()
        || error.is::<serde_json::Error>()
        || error.is::<rusqlite::types::FromSqlError>()
}

/// Opens or makes the file, checks it, and brings it to the present format.
pub(super) fn open(path: &Path) -> Result<Connection> {
    let is_new = match fs::metadata(path) {
        Ok(metadata) => {
            // SQLite takes an empty file for a new store, and ignores trailing bytes.
            let length = metadata.len();
            ensure!(length > 0 && length % PAGE_BYTES == 0, Damaged(format!("its {length} bytes are not whole pages")));
            false
        }
        Err(_) => {
            let made = OpenOptions::new().write(true).create_new(true).mode(0o600).open(path);
            made.with_context(|| format!("cannot make {}", path.display()))?;
            true
        }
    };
    connect(path).inspect_err(|_| {
        if is_new {
            // On a full disk, each try would otherwise leave an empty file to set aside.
            let _ = fs::remove_file(path);
        }
    })
}

fn connect(path: &Path) -> Result<Connection> {
    let mut connection = Connection::open(path)?;
    // Closing must not write to a file that is about to be set aside or refused.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    connection.busy_timeout(Duration::from_millis(250))?;
    let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(found <= MIGRATIONS.len() as i64, NewerFormat { path: path.to_owned(), found });
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok" && found >= 0, Damaged(verdict));
    ensure!(!connection.is_readonly(rusqlite::MAIN_DB)?, "{} is read-only", path.display());
    connection.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL"
    ))?;
    for (format, migration) in (1..).zip(MIGRATIONS).skip(found as usize) {
        let transaction = connection.transaction()?;
        transaction.execute_batch(migration)?;
        transaction.pragma_update(None, "user_version", format)?;
        transaction.commit()?;
    }
    Ok(connection)
}

/// Moves the store and its log to a new name, which it returns.
pub(super) fn set_aside(path: &Path) -> Result<PathBuf> {
    let with = |path: &Path, suffix: &str| PathBuf::from(OsString::from_iter([path.as_os_str(), suffix.as_ref()]));
    let target = with(path, &format!(".corrupt-{}", jiff::Timestamp::now().as_microsecond()));
    for suffix in ["-wal", "-shm", ""] {
        match fs::rename(with(path, suffix), with(&target, suffix)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            outcome => outcome.with_context(|| format!("cannot set the damaged {} aside", path.display()))?,
        }
    }
    Ok(target)
}

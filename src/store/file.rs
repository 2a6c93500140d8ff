//! The database file: opening it, and what counts as damage.

use std::ffi::OsString;
use std::fs::{self, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, ffi};

use crate::format::FORMAT;

const PAGE_BYTES: u64 = 4096;

#[derive(Debug, thiserror::Error)]
#[error("{path} has format {found}, from a newer release, and this one reads up to {FORMAT}: upgrade gpufence")]
pub(crate) struct NewerFormat {
    path: PathBuf,
    found: i64,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Damaged(String);

/// Whether the file's contents are at fault, and not the disk. Only opening it can tell.
pub(super) fn is_damage(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error_code);
    // `Unknown` is SQLITE_ERROR: a table or a column is not as the format says.
    matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase | ErrorCode::Unknown))
        || error.is::<Damaged>()
        || error.is::<rusqlite::types::FromSqlError>()
}

/// The log's index grows too, and SQLite reports a failure of that as an error of I/O.
pub(super) fn is_disk_full(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<rusqlite::Error>().and_then(rusqlite::Error::sqlite_error);
    cause.is_some_and(|cause| {
        cause.code == ErrorCode::DiskFull || cause.extended_code.get() == ffi::SQLITE_IOERR_SHMSIZE
    })
}

/// Opens or makes the file, checks it, and has `prepare` bring it from the format that it has to the present one.
pub(super) fn open(path: &Path, prepare: impl FnOnce(&mut Connection, u8) -> Result<()>) -> Result<Connection> {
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
    connect(path, prepare).inspect_err(|_| {
        if is_new {
            // On a full disk, each try would otherwise leave an empty file to set aside.
            let _ = fs::remove_file(path);
        }
    })
}

fn connect(path: &Path, prepare: impl FnOnce(&mut Connection, u8) -> Result<()>) -> Result<Connection> {
    let mut connection = Connection::open(path)?;
    // Closing must not write to a file that is about to be set aside or refused.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    // Otherwise a statement that compares an indexed column with a parameter is compiled anew for each value.
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_QPSG, true)?;
    connection.busy_timeout(Duration::from_millis(250))?;
    let found = format(&connection, path)?;
    let verdict: String = connection.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
    ensure!(verdict == "ok", Damaged(verdict));
    ensure!(!connection.is_readonly(rusqlite::MAIN_DB)?, "{} is read-only", path.display());
    connection.execute_batch(&format!(
        "PRAGMA page_size = {PAGE_BYTES}; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
         PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY; PRAGMA wal_autocheckpoint = 0"
    ))?;
    connection.set_prepared_statement_cache_capacity(64);
    prepare(&mut connection, found)?;
    Ok(connection)
}

/// It is 0 for a new store.
pub(super) fn format(connection: &Connection, path: &Path) -> Result<u8> {
    let found: i64 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    ensure!(found <= FORMAT.into(), NewerFormat { path: path.to_owned(), found });
    Ok(found.try_into().map_err(|_| Damaged(format!("there is no format {found}")))?)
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

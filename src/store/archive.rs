//! Released records, read beside the writer and without waiting for it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, OpenFlags};

use super::{FILE, decode, file, launch, released, usage};
use crate::model::{AllocationId, Hold, Launch, Record};

/// Each read has a connection of its own, so it always sees the file that is in place. That has an earlier
/// format for as long as it cannot be written.
pub(crate) struct Archive(PathBuf);

impl Archive {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(FILE))
    }

    pub(crate) fn record(&self, id: &AllocationId) -> Result<Option<Record>> {
        let connection = self.connect()?;
        released(&connection, file::format(&connection, &self.0)?, id)
    }

    /// What `select` makes of `most` records that it accepts, in order of release: those after this time in
    /// microseconds and id, or else the last. A damaged row is left out.
    pub(crate) fn list<T>(
        &self,
        after: Option<(i64, String)>,
        mut select: impl FnMut(Record) -> Option<T>,
        most: usize,
    ) -> Result<Vec<T>> {
        let connection = self.connect()?;
        let (format, order) = (file::format(&connection, &self.0)?, if after.is_some() { "ASC" } else { "DESC" });
        let mut query = connection.prepare(&format!(
            "SELECT record FROM allocations WHERE released_at >= ?1 AND (released_at > ?1 OR id > ?2)
             ORDER BY released_at {order}, id {order}"
        ))?;
        let start = after.clone().unwrap_or((i64::MIN, String::new()));
        let rows = query.query_map(start, |row| Ok(decode(format, row).ok().and_then(&mut select)))?;
        let mut found: Vec<T> = rows.filter_map(Result::transpose).take(most).collect::<Result<_, _>>()?;
        if after.is_none() {
            found.reverse();
        }
        Ok(found)
    }

    pub(crate) fn launch(&self, record: &Record) -> Result<Option<Launch>> {
        launch(&self.connect()?, record)
    }

    /// Visits the stored usage between two moments, given in microseconds.
    pub(crate) fn holds(&self, since: i64, until: i64, visit: impl FnMut(Hold)) -> Result<()> {
        usage::each(&self.connect()?, since, until, visit)
    }

    fn connect(&self) -> Result<Connection> {
        Ok(Connection::open_with_flags(&self.0, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
    }
}

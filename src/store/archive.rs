//! Released records, read beside the writer and without waiting for it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, OpenFlags};

use super::{FILE, Hold, decode, file, released, usage};
use crate::model::{AllocationId, Record};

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

    /// What `select` makes of the last `most` to be released that it accepts, newest first. A damaged row is left out.
    pub(crate) fn newest<T>(&self, mut select: impl FnMut(Record) -> Option<T>, most: usize) -> Result<Vec<T>> {
        let connection = self.connect()?;
        let format = file::format(&connection, &self.0)?;
        let mut query = connection
            .prepare("SELECT record FROM allocations WHERE released_at IS NOT NULL ORDER BY released_at DESC")?;
        let rows = query.query_map([], |row| Ok(decode(format, row).ok().and_then(&mut select)))?;
        Ok(rows.filter_map(Result::transpose).take(most).collect::<Result<_, _>>()?)
    }

    /// Visits what released allocations held between two moments, given in microseconds.
    pub(crate) fn holds(&self, since: i64, until: i64, mut visit: impl FnMut(Hold<'_>)) -> Result<()> {
        let mut connection = self.connect()?;
        // Folding moves holds from one table to the other.
        let moment = connection.transaction()?;
        usage::each(&moment, since, until, &mut visit)?;
        usage::each_hour(&moment, since, until, visit)
    }

    fn connect(&self) -> Result<Connection> {
        Ok(Connection::open_with_flags(&self.0, OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX)?)
    }
}

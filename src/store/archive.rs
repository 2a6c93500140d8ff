//! Released records, read beside the writer and without waiting for it.

use std::path::{Path, PathBuf};

use anyhow::Result;
use rusqlite::{Connection, OpenFlags};

use super::{FILE, Hold, decode, released, usage};
use crate::model::{AllocationId, Record};

/// Each read has a connection of its own, so it always sees the file that is in place.
pub(crate) struct Archive(PathBuf);

impl Archive {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(FILE))
    }

    pub(crate) fn record(&self, id: &AllocationId) -> Result<Option<Record>> {
        released(&self.connect()?, id)
    }

    /// The last `most` to be released of those that `wanted` accepts, newest first.
    pub(crate) fn newest(&self, wanted: impl Fn(&Record) -> bool, most: usize) -> Result<Vec<Record>> {
        self.connect()?
            .prepare("SELECT record FROM allocations WHERE released_at IS NOT NULL ORDER BY released_at DESC")?
            .query_and_then([], decode)?
            .filter(|record| record.as_ref().map_or(true, &wanted))
            .take(most)
            .collect()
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

//! What has ended, read beside the writer and without waiting for it.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rusqlite::{Connection, OpenFlags, OptionalExtension, named_params};

use super::{FILE, history, launches, read, usage};
use crate::format::{self, FORMAT};
use crate::model::{AllocationId, GpuId, History, Interval, Job, JobMember, Launch, OwnerKey, Record};

pub(crate) struct Archive(PathBuf);

/// Each has a connection of its own, so it sees the file that is in place.
pub(crate) struct Reader(Connection);

/// Narrows a list of jobs by what the store has indexes or columns for.
#[derive(Clone, Debug)]
pub(crate) struct Search {
    pub numbers: RangeInclusive<u64>,
    pub newest_first: bool,
    pub owner: Option<OwnerKey>,
    pub name: Option<String>,
    pub id_prefix: Option<String>,
    /// ASCII letters and digits that are somewhere in what is stored of it, in any case.
    pub letters: Option<String>,
    /// In microseconds.
    pub ended_since: i64,
}

impl Archive {
    pub(crate) fn new(state_dir: &Path) -> Self {
        Self(state_dir.join(FILE))
    }

    pub(crate) fn open(&self) -> Result<Reader> {
        let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_NO_MUTEX;
        let connection = Connection::open_with_flags(&self.0, flags)?;
        let found: u8 = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
        ensure!(found == FORMAT, "it has not been upgraded yet; see the node's warnings");
        Ok(Reader(connection))
    }
}

impl Reader {
    /// If it is released.
    pub(crate) fn record(&self, id: &AllocationId) -> Result<Option<Record>> {
        read::released(&self.0, id)
    }

    /// If it has ended. It comes without its members.
    pub(crate) fn job(&self, id: &AllocationId) -> Result<Option<Job>> {
        read::ended_job(&self.0, id)
    }

    pub(crate) fn members(&self, job: &Job, indexes: RangeInclusive<u32>) -> Result<Vec<(u32, JobMember)>> {
        read::members(&self.0, job, indexes)
    }

    /// Whether anything that has ended has this id.
    pub(crate) fn has(&self, id: &AllocationId) -> Result<bool> {
        Ok(!read::archived(&self.0, id)?.is_empty())
    }

    /// The id of the job, the member or the plain allocation that has this number.
    pub(crate) fn id_with_number(&self, number: u64) -> Result<Option<AllocationId>> {
        let Ok(stored) = i64::try_from(number) else { return Ok(None) };
        let of_job = "SELECT CAST(job AS BLOB) FROM jobs WHERE number <= ?1 ORDER BY number DESC LIMIT 1";
        let json: Option<Vec<u8>> = self.0.query_row(of_job, [stored], |row| row.get(0)).optional()?;
        if let Some(id) = json.and_then(|json| format::job_from_json(&json).ok()?.id_with_number(number)) {
            return Ok(Some(id));
        }
        let of_record = "SELECT id FROM allocations WHERE number = ?1 AND released_at IS NOT NULL AND job IS NULL";
        let id: Option<String> = self.0.query_row(of_record, [stored], |row| row.get(0)).optional()?;
        Ok(id.and_then(|id| id.parse().ok()))
    }

    /// What `select` makes of `most` records that it accepts, in order of release: those after this time in
    /// microseconds and id, or else the last. A damaged row is left out.
    pub(crate) fn records<T>(
        &self,
        after: Option<(i64, String)>,
        mut select: impl FnMut(Record) -> Option<T>,
        most: usize,
    ) -> Result<Vec<T>> {
        let order = if after.is_some() { "ASC" } else { "DESC" };
        let mut query = self.0.prepare(&format!(
            "SELECT {} FROM allocations WHERE released_at >= ?1 AND (released_at > ?1 OR id > ?2)
             ORDER BY released_at {order}, id {order}",
            read::RECORD
        ))?;
        let start = after.clone().unwrap_or((i64::MIN, String::new()));
        let rows = query.query_map(start, |row| Ok(read::record(row).ok().and_then(&mut select)))?;
        let mut found: Vec<T> = rows.filter_map(Result::transpose).take(most).collect::<Result<_, _>>()?;
        if after.is_none() {
            found.reverse();
        }
        Ok(found)
    }

    /// What `select` makes of the first `most` ended jobs that it accepts. They come without their members.
    pub(crate) fn jobs<T>(&self, search: &Search, select: impl Fn(Job) -> Option<T>, most: usize) -> Result<Vec<T>> {
        let rows = "SELECT job FROM jobs WHERE +ended_at >= :since AND (:like IS NULL OR job LIKE :like)";
        self.search(rows, search, |json| select(format::job_from_json(json).ok()?), most)
    }

    /// The same for the released allocations that are no attempt of a job.
    pub(crate) fn plain_records<T>(
        &self,
        search: &Search,
        select: impl Fn(Record) -> Option<T>,
        most: usize,
    ) -> Result<Vec<T>> {
        let rows =
            "SELECT record FROM allocations WHERE released_at IS NOT NULL AND job IS NULL AND +released_at >= :since
            AND (:like IS NULL OR record LIKE :like)";
        self.search(rows, search, |json| select(format::record_from_json(FORMAT, json).ok()?), most)
    }

    /// The `+` in `rows` keeps SQLite from going by the time, after which it would have to sort them all.
    fn search<T>(
        &self,
        rows: &str,
        search: &Search,
        select: impl Fn(&[u8]) -> Option<T>,
        most: usize,
    ) -> Result<Vec<T>> {
        let name = if search.name.is_some() { "name = :name" } else { ":name IS NULL" };
        let order = if search.newest_first { "DESC" } else { "ASC" };
        let mut query = self.0.prepare(&format!(
            "{rows} AND number BETWEEN :first AND :last AND {name} AND (:owner IS NULL OR owner = :owner)
             AND (:prefix IS NULL OR substr(id, 1, length(:prefix)) = :prefix) ORDER BY number {order}"
        ))?;
        let [first, last] =
            [search.numbers.start(), search.numbers.end()].map(|number| i64::try_from(*number).unwrap_or(i64::MAX));
        let values = named_params! {
            ":since": search.ended_since, ":first": first, ":last": last, ":name": search.name, ":prefix": search.id_prefix,
            ":owner": search.owner.as_ref().map(format::owner_key_to_text),
            ":like": search.letters.as_ref().map(|letters| format!("%{letters}%")),
        };
        let found = query.query_map(values, |row| Ok(row.get_ref(0)?.as_bytes().ok().and_then(&select)))?;
        Ok(found.filter_map(Result::transpose).take(most).collect::<Result<_, _>>()?)
    }

    /// The launch of a job, as it was sent. That of a cancelled job has no environment.
    pub(crate) fn launch(&self, id: &AllocationId) -> Result<Option<Launch>> {
        Ok(launches::get(&self.0, id)?.map(|stored| stored.launch))
    }

    /// Whether a job's launch is there with all that it takes to run it.
    pub(crate) fn has_whole_launch(&self, id: &AllocationId) -> Result<bool> {
        Ok(launches::get(&self.0, id)?.is_some_and(|stored| stored.is_whole))
    }

    pub(crate) fn launch_of(&self, record: &Record) -> Result<Option<Launch>> {
        Ok(launches::of(&self.0, record)?.map(|stored| stored.launch))
    }

    /// Adds the stored sums, and what the allocations in `holding` have held since those.
    pub(crate) fn add_to_history<'a>(
        &self,
        history: &mut History,
        holding: impl Iterator<Item = &'a Record>,
    ) -> Result<()> {
        history::read(&self.0, history, holding)
    }

    /// The last `most` released allocations that had a GPU after `since`, which is in microseconds.
    pub(crate) fn last_holders(&self, gpu: &GpuId, since: i64, most: usize) -> Result<Vec<Record>> {
        history::last_holders(&self.0, gpu, since, most)
    }

    /// Visits the stored usage between two moments, given in microseconds.
    pub(crate) fn intervals(&self, since: i64, until: i64, visit: impl FnMut(Interval)) -> Result<()> {
        usage::each(&self.0, since, until, visit)
    }
}

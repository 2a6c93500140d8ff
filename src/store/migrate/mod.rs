//! How a store of format 1 or 2 becomes one of this format: once, and all of it or none.
//!
//! | File | Does |
//! |---|---|
//! | `survey` | Finds which records belong together as attempts and arrays, and their order |
//! | `jobs` | Makes a job of each such group |
//! | `owners` | Gives uids to the owners that format 1 stored by name |

mod jobs;
pub(super) mod owners;
mod survey;

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::{Connection, OptionalExtension};

use super::write::Writer;
use super::{history, launches, schema, usage};
use crate::format::earlier::{self, EarlierRecord};
use crate::format::{self, FORMAT};
use crate::model::{Checkpoint, HOUR_MICROSECONDS, HeldGpu, Interval, Launch, Now, Owner, Phase, Record};
use survey::Unit;

/// What the host knows, and earlier formats did not store.
pub(crate) trait Host {
    /// `None` if there is no such user. An error means that the name service does not answer.
    fn uid_of(&self, name: &str) -> Result<Option<u32>>;

    /// Whether the command that was launched in this allocation has been started.
    fn has_started(&self, record: &Record) -> bool;
}

/// Format 1 lacked some of these, and any may have been dropped.
const SET_ASIDE: &str = "
    CREATE TABLE IF NOT EXISTS allocations (id TEXT, released_at INTEGER, record TEXT);
    CREATE TABLE IF NOT EXISTS launches (id TEXT, launch TEXT);
    CREATE TABLE IF NOT EXISTS holds (ended INTEGER, id TEXT, began INTEGER, owner TEXT, gpus REAL);
    CREATE TABLE IF NOT EXISTS hours (began INTEGER, owner TEXT, gpus REAL);
    CREATE TABLE IF NOT EXISTS pulse (id INTEGER, at INTEGER);
    DROP INDEX IF EXISTS allocations_by_release;
    ALTER TABLE allocations RENAME TO earlier_allocations;
    ALTER TABLE launches RENAME TO earlier_launches;
";

const DROP: &str = "
    DROP TABLE earlier_allocations; DROP TABLE earlier_launches; DROP TABLE holds; DROP TABLE hours; DROP TABLE pulse;
";

/// `found` is 0 for a new store. Gives what is wrong with each live row that has been moved to `damaged_rows`.
pub(super) fn bring_up_to_date(connection: &mut Connection, found: u8, host: &dyn Host) -> Result<Vec<String>> {
    let (transaction, mut damage) = (connection.transaction()?, Vec::new());
    let has_history = transaction.table_exists(None, "history")?;
    if found == 0 || found == FORMAT {
        transaction.execute_batch(schema::TABLES)?;
    } else {
        owners::check_name_service(&transaction, found, host)?;
        transaction.execute_batch(&[SET_ASIDE, schema::TABLES].concat())?;
        let writer = Writer::new(&transaction);
        damage = Migration { connection: &transaction, writer, format: found, host, last_number: 0 }.run()?;
        transaction.execute_batch(DROP)?;
    }
    if !has_history {
        history::fill(&transaction, Timestamp::now())?;
    }
    if found != FORMAT {
        transaction.pragma_update(None, "user_version", FORMAT)?;
    }
    transaction.commit()?;
    Ok(damage)
}

struct Migration<'a> {
    connection: &'a Connection,
    writer: Writer<'a>,
    format: u8,
    host: &'a dyn Host,
    last_number: u64,
}

impl Migration<'_> {
    fn run(mut self) -> Result<Vec<String>> {
        let survey = survey::survey(self.connection, self.format)?;
        // While the store could not be migrated, running jobs have had low numbers from their labels.
        self.last_number = survey.last_serial;
        for unit in &survey.units {
            match unit {
                Unit::Plain(row) => self.convert_plain(*row)?,
                Unit::Job(group) => self.convert_job(group, &survey)?,
            }
        }
        self.convert_usage()?;
        let last_up = self.connection.query_row("SELECT at FROM pulse", [], |row| row.get(0)).optional()?;
        self.writer.put_checkpoint(&Checkpoint {
            last_number: self.last_number,
            boot_id: String::new(),
            at: Now { wall: Timestamp::from_microsecond(last_up.unwrap_or(0)).unwrap_or_default(), ..Now::default() },
            trusted: Timestamp::now(),
        })?;
        Ok(survey.damage)
    }

    /// The first of `count` numbers that nothing has had.
    fn take_numbers(&mut self, count: u64) -> u64 {
        self.last_number += count;
        self.last_number - count + 1
    }

    fn read(&self, row: i64) -> Result<EarlierRecord> {
        let mut query =
            self.connection.prepare_cached("SELECT CAST(record AS BLOB) FROM earlier_allocations WHERE rowid = ?1")?;
        let mut found = earlier::from_json(self.format, &query.query_row([row], |row| row.get::<_, Vec<u8>>(0))?)?;
        let has_started = found.record.is_fenced() && self.host.has_started(&found.record);
        if let Some(launch) = found.record.resources_mut().and_then(|resources| resources.launch.as_mut()) {
            launch.has_started = has_started;
        }
        Ok(found)
    }

    /// `None` if it has been lost. The id may have had another launch before.
    fn launch_of(&self, record: &Record) -> Result<Option<Launch>> {
        let digest = record.submitted().map(|it| &it.digest).or(record.launch().map(|it| &it.digest));
        let mut query =
            self.connection.prepare_cached("SELECT CAST(launch AS BLOB) FROM earlier_launches WHERE id = ?1")?;
        let json: Option<Vec<u8>> = query.query_row([record.id.as_str()], |row| row.get(0)).optional()?;
        Ok(json.and_then(|json| format::launch_from_json(&json).ok()).filter(|launch| Some(&launch.digest()) == digest))
    }

    fn convert_plain(&mut self, row: i64) -> Result<()> {
        let mut record = self.read(row)?.record;
        record.set_number(self.take_numbers(1));
        self.keep_launched(&record, None)?;
        self.writer.put_record(&record)
    }

    /// Keeps the command that was launched into an allocation, if one was.
    fn keep_launched(&self, record: &Record, job: Option<u64>) -> Result<()> {
        let Some(launch) = self.launch_of(record)? else { return Ok(()) };
        // It says only whose room it counts against.
        let found = (record.phase() != Phase::Released).then(|| self.host.uid_of(&launch.user).ok()).flatten();
        let uid = found.flatten().or(record.owner.as_ref().and_then(Owner::uid)).unwrap_or(earlier::UNKNOWN_UID);
        launches::put(self.connection, &record.id, job, &launch, uid)
    }

    /// Format 1 had its usage in tables of its own, with only the owner and the number of GPUs.
    fn convert_usage(&self) -> Result<()> {
        let mut query = self.connection.prepare(
            "SELECT id, began, ended, owner, gpus, true FROM holds UNION ALL
             SELECT '', began, began + ?1, nullif(owner, ''), gpus, false FROM hours",
        )?;
        for row in query.query_map([HOUR_MICROSECONDS], |row| Ok(<(_, _, _, _, _, bool)>::try_from(row).ok()))? {
            let Some((id, began, ended, owner, fraction, is_exact)) = row? else { continue };
            let gpus = vec![HeldGpu { fraction, ..HeldGpu::default() }];
            let starts = u64::from(is_exact);
            let interval = Interval { id, began, ended, starts, owner, gpus, ..Interval::default() };
            if is_exact {
                usage::add(self.connection, &interval)?;
            } else {
                usage::add_to_hour(self.connection, &interval, began)?;
            }
        }
        Ok(())
    }
}

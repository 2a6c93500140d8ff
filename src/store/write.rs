//! Writing jobs and records, inside a transaction that the caller has begun.

use anyhow::Result;
use rusqlite::{Connection, OptionalExtension, params};

use super::{history, launches, usage};
use crate::format::{self, Base, earlier};
use crate::model::{AllocationId, Batch, Checkpoint, Job, OwnerKey, PastUse, Record};

pub(super) struct Writer<'a> {
    connection: &'a Connection,
    /// That of the array with this number, whose member was written last.
    base: Option<(i64, Base)>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(connection: &'a Connection) -> Self {
        Self { connection, base: None }
    }

    pub(super) fn batch(&mut self, batch: &Batch) -> Result<()> {
        for (id, job) in &batch.jobs {
            match (job, self.job_number(id)?) {
                (Some(job), _) => self.put_job(job)?,
                (None, Some(number)) => delete_job(self.connection, number)?,
                (None, None) => {}
            }
        }
        for (job, index) in &batch.members {
            self.put_member(job, *index)?;
        }
        for (id, launch, uid) in &batch.launches {
            launches::put(self.connection, id, self.job_number(id)?.map(|number| number as u64), launch, *uid)?;
        }
        for job in batch.jobs.iter().filter_map(|(_, job)| job.as_ref()) {
            launches::follow_job(self.connection, job)?;
        }
        for (id, record) in &batch.records {
            match record {
                Some(record) => self.put_record(record)?,
                None => self.delete_record(id)?,
            }
        }
        batch.intervals.iter().try_for_each(|interval| usage::add(self.connection, interval))?;
        batch.intervals.iter().try_for_each(|interval| history::add(self.connection, interval, interval.ended))?;
        batch.past_use.iter().try_for_each(|(owner, past)| self.put_past_use(owner, past))?;
        batch.run_times.iter().try_for_each(|(owner, times)| super::run_times::put(self.connection, owner, times))?;
        if let Some(inventory) = &batch.inventory {
            self.connection.execute("REPLACE INTO node VALUES (1, ?1)", [format::inventory_to_json(inventory)?])?;
        }
        batch.checkpoint.as_ref().map_or(Ok(()), |checkpoint| self.put_checkpoint(checkpoint))
    }

    fn job_number(&self, id: &AllocationId) -> Result<Option<i64>> {
        let mut query = self.connection.prepare_cached("SELECT number FROM jobs WHERE id = ?1")?;
        Ok(query.query_row([id.as_str()], |row| row.get(0)).optional()?)
    }

    /// Without its members.
    pub(super) fn put_job(&self, job: &Job) -> Result<()> {
        let (template, ended_at) = (&job.template, job.closed_at().map(|at| at.as_microsecond()));
        self.connection.prepare_cached("REPLACE INTO jobs VALUES (?1, ?2, ?3, ?4, ?5, ?6)")?.execute(params![
            job.number() as i64,
            job.id().as_str(),
            ended_at,
            owner(template),
            template.request.name,
            format::job_to_json(job)?
        ])?;
        Ok(())
    }

    pub(super) fn put_member(&self, job: &Job, index: u32) -> Result<()> {
        if let Some(member) = job.members.get(&index) {
            let mut put = self.connection.prepare_cached("REPLACE INTO members VALUES (?1, ?2, ?3)")?;
            put.execute(params![job.number() as i64, index, format::member_to_json(member)?])?;
        }
        Ok(())
    }

    /// Its job has to be there already.
    pub(super) fn put_record(&mut self, record: &Record) -> Result<()> {
        let job = record.attempt.as_ref().map(|attempt| self.job_number(&attempt.job)).transpose()?.flatten();
        let is_member = record.attempt.as_ref().is_some_and(|attempt| attempt.index.is_some());
        let patch = match job {
            Some(array) if is_member && record.released_at().is_some() => self.patch_for(array, record)?,
            _ => None,
        };
        let mut put = self.connection.prepare_cached(
            "INSERT INTO allocations VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT DO UPDATE
             SET released_at = ?2, job = ?3, number = ?4, owner = ?5, name = ?6, is_patch = ?7, record = ?8",
        )?;
        put.execute(params![
            record.id.as_str(),
            record.released_at().map(|at| at.as_microsecond()),
            job,
            record.number() as i64,
            owner(record),
            record.request.name.as_ref().filter(|_| job.is_none()),
            patch.is_some(),
            patch.map_or_else(|| format::record_to_json(record), Ok)?
        ])?;
        launches::follow_record(self.connection, record)
    }

    /// `None` if the array's base is damaged.
    fn patch_for(&mut self, array: i64, record: &Record) -> Result<Option<String>> {
        if self.base.as_ref().is_none_or(|(number, _)| *number != array) {
            let mut add = self.connection.prepare_cached("INSERT OR IGNORE INTO bases VALUES (?1, ?2)")?;
            add.execute(params![array, format::record_to_json(record)?])?;
            let mut get = self.connection.prepare_cached("SELECT CAST(base AS BLOB) FROM bases WHERE job = ?1")?;
            let json: Vec<u8> = get.query_row([array], |row| row.get(0))?;
            self.base = Base::from_json(&json).ok().map(|base| (array, base));
        }
        self.base.as_ref().map(|(_, base)| base.patch_for(record)).transpose()
    }

    fn delete_record(&self, id: &AllocationId) -> Result<()> {
        self.connection.prepare_cached("DELETE FROM allocations WHERE id = ?1")?.execute([id.as_str()])?;
        launches::delete_of_record(self.connection, id.as_str())
    }

    fn put_past_use(&self, owner: &OwnerKey, past: &PastUse) -> Result<()> {
        let mut put = self.connection.prepare_cached(
            "INSERT INTO past_use VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET gpu_seconds = ?2, at = ?3",
        )?;
        put.execute(params![format::owner_key_to_text(owner), past.gpu_seconds, past.at.as_microsecond()])?;
        Ok(())
    }

    pub(super) fn put_checkpoint(&self, checkpoint: &Checkpoint) -> Result<()> {
        let mut put = (self.connection)
            .prepare_cached("INSERT INTO checkpoint VALUES (1, ?1) ON CONFLICT DO UPDATE SET checkpoint = ?1")?;
        put.execute([format::checkpoint_to_json(checkpoint)?])?;
        Ok(())
    }
}

/// As the column `owner` has it.
pub(super) fn owner(record: &Record) -> String {
    match earlier::name_without_uid(record) {
        Some(name) => format!("user:{name}"),
        None => record.owner.as_ref().map(|owner| format::owner_key_to_text(&owner.key())).unwrap_or_default(),
    }
}

/// It leaves the members to the rounds of pruning, since there can be many.
pub(super) fn delete_job(connection: &Connection, number: i64) -> Result<()> {
    connection.prepare_cached("DELETE FROM jobs WHERE number = ?1")?.execute([number])?;
    connection.prepare_cached("DELETE FROM bases WHERE job = ?1")?.execute([number])?;
    connection.prepare_cached("REPLACE INTO deleted_jobs VALUES (?1)")?.execute([number])?;
    launches::delete_of_job(connection, number)
}

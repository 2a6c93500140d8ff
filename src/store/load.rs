//! Reading what an earlier run left. A row that makes no sense costs only itself.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use rusqlite::Connection;

use super::read;
use crate::format::{self, FORMAT};
use crate::model::{Checkpoint, Job, Outcome, OwnerKey, PastUse, StoreContents};

/// `damage` has what the migration has found.
pub(super) fn contents(connection: &mut Connection, mut damage: Vec<String>) -> Result<StoreContents> {
    let transaction = connection.transaction()?;
    let record = |name: &str, json: &[u8]| {
        let record = format::record_from_json(FORMAT, json)?;
        ensure!(record.id.as_str() == name, "it has the record of {}", record.id);
        Ok(record)
    };
    let live = Rows { table: "allocations", name: "id", content: "record", filter: "released_at IS NULL" };
    let records = live.read(&transaction, record, &mut damage)?;
    let node = Rows { table: "node", name: "'the known GPUs and their cordons'", content: "stock", filter: "true" };
    let inventory = node.read(&transaction, |_, json| format::inventory_from_json(json), &mut damage)?.pop();
    let jobs = jobs(&transaction, &mut damage)?;
    let awaited = BTreeSet::from_iter(jobs.iter().flat_map(|job| job.waits_for.clone()));
    // One that cannot be read counts as lost.
    let dependencies =
        awaited.into_iter().map(|id| (id.clone(), read::archived(&transaction, &id).unwrap_or_default())).collect();
    let checkpoint = checkpoint(&transaction, &mut damage)?;
    let past_use = past_use(&transaction)?;
    let run_times = super::run_times::load(&transaction)?;
    transaction.commit()?;
    let damaged_rows = damage.first().map(|first| {
        let (others, effect) = (damage.len() - 1, "a running job is rebuilt from its cgroup");
        let others = if others > 0 { format!(", and {others} more") } else { String::new() };
        format!("the store has a damaged row ({first}){others}; it is kept in the table damaged_rows, and {effect}")
    });
    Ok(StoreContents {
        records,
        jobs,
        dependencies,
        checkpoint,
        inventory,
        past_use,
        run_times,
        set_aside: None,
        damaged_rows,
    })
}

fn jobs(connection: &Connection, damage: &mut Vec<String>) -> Result<Vec<Job>> {
    let job = |name: &str, json: &[u8]| {
        let job = format::job_from_json(json)?;
        ensure!(job.id().as_str() == name && job.closed_at().is_none(), "it has another job, or one that has ended");
        Ok(job)
    };
    let mut jobs =
        Rows { table: "jobs", name: "id", content: "job", filter: "ended_at IS NULL" }.read(connection, job, damage)?;
    for job in &mut jobs {
        (job.members, job.outcomes) = (read::members(connection, job, 0..=u32::MAX)?.into(), Default::default());
        for end in job.members.values().filter_map(|member| member.end) {
            *job.outcomes.entry(end.outcome.unwrap_or(Outcome::Unknown)).or_default() += 1;
        }
    }
    Ok(jobs)
}

fn checkpoint(connection: &Connection, damage: &mut Vec<String>) -> Result<Option<Checkpoint>> {
    let rows = Rows { table: "checkpoint", name: "'the checkpoint'", content: "checkpoint", filter: "true" };
    Ok(rows.read(connection, |_, json| format::checkpoint_from_json(json), damage)?.pop())
}

/// A row that makes no sense counts as no use.
fn past_use(connection: &Connection) -> Result<Vec<(OwnerKey, PastUse)>> {
    let entry = |(owner, gpu_seconds, at): (String, f64, i64)| {
        let past = PastUse { gpu_seconds, at: jiff::Timestamp::from_microsecond(at).ok()? };
        Some((format::owner_key_from_text(&owner)?, past)).filter(|_| (0.0..1e30).contains(&gpu_seconds))
    };
    let mut query = connection.prepare("SELECT owner, gpu_seconds, at FROM past_use")?;
    let rows = query.query_map([], |row| Ok(row.try_into().ok().and_then(entry)))?;
    Ok(rows.filter_map(Result::transpose).collect::<Result<_, _>>()?)
}

/// Some rows of a table, each with a name and a content. The fields are SQL.
struct Rows {
    table: &'static str,
    name: &'static str,
    content: &'static str,
    filter: &'static str,
}

impl Rows {
    /// Moves those that do not decode to `damaged_rows`, and adds their causes to `damage`.
    fn read<T>(
        &self,
        connection: &Connection,
        decode: impl Fn(&str, &[u8]) -> Result<T>,
        damage: &mut Vec<String>,
    ) -> Result<Vec<T>> {
        let Self { table, name, content, filter } = self;
        let query = format!("SELECT rowid, CAST({name} AS BLOB), CAST({content} AS BLOB) FROM {table} WHERE {filter}");
        let rows: Vec<(i64, Vec<u8>, Vec<u8>)> =
            connection.prepare(&query)?.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?;
        let mut values = Vec::new();
        for (row, row_name, json) in rows {
            let row_name = String::from_utf8_lossy(&row_name);
            match decode(&row_name, &json) {
                Ok(value) => values.push(value),
                Err(error) => {
                    damage.push(format!("{row_name}: {error:#}"));
                    let keep =
                        format!("INSERT INTO damaged_rows SELECT {name}, {content} FROM {table} WHERE rowid = ?1");
                    connection.execute(&keep, [row])?;
                    connection.execute(&format!("DELETE FROM {table} WHERE rowid = ?1"), [row])?;
                }
            }
        }
        Ok(values)
    }
}

//! Reading what an earlier run left. A row that makes no sense costs only itself.

use anyhow::{Result, ensure};
use rusqlite::Connection;

use crate::format::{self, FORMAT};
use crate::model::{Inventory, OwnerKey, PastUse, Record};

#[derive(Default)]
pub(crate) struct Contents {
    /// Those not released.
    pub records: Vec<Record>,
    pub inventory: Option<Inventory>,
    pub past_use: Vec<(OwnerKey, PastUse)>,
    /// Where a damaged store went, and what was wrong with it.
    pub set_aside: Option<String>,
    /// Which rows were left out, and why.
    pub damaged_rows: Option<String>,
}

pub(super) fn contents(connection: &mut Connection) -> Result<Contents> {
    let transaction = connection.transaction()?;
    let mut damage = Vec::new();
    let record = |name: &str, json: &[u8]| {
        let record = format::record_from_json(FORMAT, json)?;
        ensure!(record.id.as_str() == name, "it has the record of {}", record.id);
        Ok(record)
    };
    let live = Rows { table: "allocations", name: "id", content: "record", filter: "released_at IS NULL" };
    let records = live.read(&transaction, record, &mut damage)?;
    let node = Rows { table: "node", name: "'the known GPUs and their cordons'", content: "stock", filter: "true" };
    let inventory = node.read(&transaction, |_, json| format::inventory_from_json(json), &mut damage)?.pop();
    let past_use = past_use(&transaction)?;
    transaction.commit()?;
    let damaged_rows = damage.first().map(|first| {
        let (others, effect) = (damage.len() - 1, "a running job is rebuilt from its cgroup");
        let others = if others > 0 { format!(", and {others} more") } else { String::new() };
        format!("the store has a damaged row ({first}){others}; it is kept in the table damaged_rows, and {effect}")
    });
    Ok(Contents { records, inventory, past_use, set_aside: None, damaged_rows })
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

//! `usage`: GPU time, idle time, energy and waiting times, of one host or of all.

mod add;
mod write;

use std::process::ExitCode;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use super::connect::{Connection, when_ready};
use super::hosts::{self, AllHosts};
use super::{output, times};
use crate::client::{self, Client};
use crate::model::{CalendarUnit, UsageBy};
use crate::wire::{self, OwnerUsage, UsageQuery};

#[derive(Args)]
pub(super) struct Usage {
    /// A date (2026-01-31), a time (2026-01-31 09:00), or this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    since: Option<Timestamp>,
    /// The end, written as for --since. A date means the start of that day, so that day is not counted [default: now]
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    until: Option<Timestamp>,
    /// Sum by owner, group, gpu, label:KEY or host. A job counts for each of its owner's groups
    #[arg(long, value_name = "WHAT", default_value = "owner")]
    by: String,
    /// Split each sum by a second of those
    #[arg(long, value_name = "WHAT")]
    then_by: Option<String>,
    /// Split the sums by the days or months of your time zone
    #[arg(long, value_name = "day|month")]
    per: Option<CalendarUnit>,
    /// Write CSV, for a spreadsheet
    #[arg(long, conflicts_with = "json")]
    csv: bool,
    #[command(flatten)]
    hosts: AllHosts,
}

/// What the command can sum by.
#[derive(PartialEq)]
enum Key {
    Host,
    /// One that an agent knows.
    Of(UsageBy),
}

/// Which sums are wanted.
struct Columns {
    per: Option<CalendarUnit>,
    by: Key,
    then_by: Option<Key>,
}

/// Groups overlap, and a job can have several GPUs and days, so totals are asked for and not added up from the rows.
#[derive(Default)]
struct Sums {
    rows: Vec<OwnerUsage>,
    /// By owner.
    for_total: Vec<OwnerUsage>,
    /// By period and owner.
    for_periods: Vec<OwnerUsage>,
}

impl Usage {
    pub(super) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let columns =
            Columns { per: self.per, by: key(&self.by)?, then_by: self.then_by.as_deref().map(key).transpose()? };
        ensure!(columns.then_by.as_ref() != Some(&columns.by), "--by and --then-by are the same");
        if let Some((since, until)) = self.since.zip(self.until) {
            ensure!(since <= until, "since ({}) is after until ({})", times::local(since), times::local(until));
        }
        let (query, is_table) = (self.query(&columns)?, !connection.json && !self.csv);
        let (sums, missing) = match self.hosts.hosts(connection)? {
            Some(mut hosts) => {
                let (answers, missing) = hosts.ask(|client| fetch(client, &query, is_table));
                (Vec::from_iter(answers.into_iter().map(|answer| (answer.host, answer.value))), Some(missing))
            }
            None => {
                let client = connection.client()?;
                (vec![when_ready(|| Ok((client.node()?.name, fetch(&client, &query, is_table)?)))?], None)
            }
        };
        let rows = add::rows(&columns, &sums, missing.is_some());
        match &missing {
            Some(missing) if connection.json => {
                let hosts = Vec::from_iter(sums.iter().map(|(host, _)| host));
                output::json(&json!({"usage": rows, "hosts": hosts, "missing": missing}))?;
            }
            None if connection.json => output::json(&wire::Usage { usage: rows })?,
            _ if self.csv => write::csv(&columns, &rows)?,
            _ => {
                let lacking = Vec::from_iter(missing.iter().flatten().map(|host| host.address.as_str()));
                write::table(&columns, &rows, &add::totals(&sums), lacking.is_empty())?;
                self.write_scope(missing.is_some().then_some(&sums), &lacking)?;
            }
        }
        Ok(hosts::report(&missing.unwrap_or_default(), true))
    }

    /// An agent is not asked to sum by host.
    fn query(&self, columns: &Columns) -> Result<UsageQuery> {
        let keys = [(Some(&self.by), Some(&columns.by)), (self.then_by.as_ref(), columns.then_by.as_ref())];
        let mut keys =
            keys.into_iter().filter(|(_, key)| *key != Some(&Key::Host)).filter_map(|(text, _)| text.cloned());
        Ok(UsageQuery {
            since: self.since,
            until: self.until,
            by: keys.next(),
            then_by: keys.next(),
            per: self.per.map(|unit| unit.word().into()),
            time_zone: self.per.map(|_| times::zone_name()).transpose()?,
        })
    }

    /// What has been counted, and what not.
    fn write_scope(&self, of_hosts: Option<&Vec<(String, Sums)>>, lacking: &[&str]) -> Result<()> {
        let since = self.since.map_or("the first record".into(), times::local);
        let until = times::local(self.until.unwrap_or_else(Timestamp::now));
        let hosts = of_hosts.map(|sums| Vec::from_iter(sums.iter().map(|(host, _)| host.as_str())).join(", "));
        let hosts = hosts.filter(|names| !names.is_empty()).map(|names| format!(", on {names}")).unwrap_or_default();
        output::line(format_args!("counted from {since} up to {until}{hosts}"))?;
        if lacking.is_empty() {
            return Ok(());
        }
        output::line(format_args!("the total is incomplete: it lacks {}", lacking.join(", ")))
    }
}

fn key(text: &str) -> Result<Key> {
    if text.eq_ignore_ascii_case("host") {
        return Ok(Key::Host);
    }
    text.parse().map(Key::Of).map_err(|error: String| match text.parse::<CalendarUnit>() {
        Ok(unit) => output::hint(anyhow!(error), format!("to split the sums by {0}: --per {0}", unit.word())),
        Err(_) => anyhow!(error),
    })
}

fn fetch(client: &Client, query: &UsageQuery, with_totals: bool) -> Result<Sums, client::Error> {
    let rows = client.usage(query)?.usage;
    if !with_totals {
        return Ok(Sums { rows, ..Sums::default() });
    }
    let by_owner = UsageQuery { by: None, then_by: None, ..query.clone() };
    let is_by_owner = query.then_by.is_none() && query.by.as_ref().is_none_or(|by| by.eq_ignore_ascii_case("owner"));
    let by_period = if is_by_owner { rows.clone() } else { client.usage(&by_owner)?.usage };
    if query.per.is_none() {
        return Ok(Sums { rows, for_total: by_period, for_periods: Vec::new() });
    }
    let for_total = client.usage(&UsageQuery { per: None, time_zone: None, ..by_owner })?.usage;
    Ok(Sums { rows, for_total, for_periods: by_period })
}

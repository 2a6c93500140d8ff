//! `squeue`: the jobs that wait or run.

use std::cmp::Ordering;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::columns::{Field, Format, with_letter};
use super::find::{JobName, RECENT, Rows};
use super::row::Row;
use super::select::Selection;
use super::squeue_fields::{FIELDS, FROM_COMMAND};
use super::state::JobState;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{Connect, LoadError, hostlist};
use crate::wire::{JobFilter, Timestamp};

const DEFAULT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const STARTS: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";

pub(in crate::slurm_commands) fn squeue(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    let default = if options.has("start") {
        STARTS
    } else if options.has("long") {
        LONG
    } else {
        DEFAULT
    };
    let mut format = Format::read(options, FIELDS, default, &["start", "long"])?;
    if options.has("noconvert") {
        format.replace('m', &("m", "minmemory", "MIN_MEMORY", |row| format!("{}M", row.memory_mib().unwrap_or(0))));
    }
    let keys = options
        .parse("sort", sort_keys)?
        .map_or_else(|| sort_keys(if options.has("start") { "S" } else { "P,t,-p" }), Ok)?;
    let mut selection = Selection::read(options)?;
    if options.has("start") && selection.states.is_empty() {
        selection.states.push(JobState::PENDING);
    }
    let arguments = options.text_arguments()?;
    let names =
        options.list(&["jobs"]).into_iter().chain(arguments.iter().flat_map(|it| hostlist::split_outside_brackets(it)));
    let names = names.map(str::parse).collect::<Result<Vec<JobName>>>()?;
    let unfinished = [JobState::PENDING, JobState::RUNNING, JobState::COMPLETING];
    let wants_ended = selection.states.iter().any(|state| !unfinished.contains(state));
    let brief = !format.fields().chain(keys.iter().map(|key| key.0)).any(|field| FROM_COMMAND.contains(&field.1));

    let client = connect()?;
    format.print(options, || {
        // The agent remembers a job for longer than Slurm's controller does, and a client may be slow to ask.
        let since = if names.is_empty() { Timestamp::now().checked_sub(RECENT)? } else { Timestamp::UNIX_EPOCH };
        let source =
            Rows { client: &client, ended_since: wants_ended.then_some(since), splits_arrays: options.has("array") };
        let rows: Box<dyn Iterator<Item = Result<Row>>> = if names.is_empty() {
            Box::new(source.matching(JobFilter { brief, ..selection.filter() }))
        } else {
            let jobs = names.iter().map(|name| name.jobs(&client)).collect::<Result<Vec<_>>>()?.concat();
            ensure!(names.len() > 1 || !jobs.is_empty(), LoadError::NoSuchJob);
            Box::new(source.of(jobs)?.into_iter().map(Ok))
        };
        let mut lines = Vec::new();
        for row in rows {
            let row = row?;
            if selection.takes(&row) {
                lines.push((
                    Vec::from_iter(keys.iter().map(|(field, _)| sort_value(&row, field))),
                    format.line_of(&row),
                ));
            }
        }
        lines.sort_by(|(one, _), (other, _)| compare(one, other, &keys));
        Ok(lines.into_iter().map(|(_, line)| line).collect())
    })
}

/// A field, and whether it falls.
type SortKey = (&'static Field<Row>, bool);

fn sort_keys(text: &str) -> Result<Vec<SortKey>> {
    let key = |key: &str| {
        let name = key.trim_start_matches(['+', '-']);
        let by_name = FIELDS.iter().find(|field| field.1.split(' ').any(|it| it.eq_ignore_ascii_case(name)));
        let by_letter =
            || with_letter(FIELDS, name.parse().ok().with_context(|| format!("there is no field {name:.40} here"))?);
        Ok((by_name.map_or_else(by_letter, Ok)?, key.starts_with('-')))
    };
    text.split(',').map(key).collect()
}

/// What a field is sorted by: numbers where it has them, and else its text.
type SortValue = ([i64; 2], String);

fn sort_value(row: &Row, field: &Field<Row>) -> SortValue {
    let number = match field.0 {
        "i" => return ([row.array_number() as i64, row.first_index().map_or(0, i64::from)], String::new()),
        // Of equal priorities, the one that will start first counts as the higher.
        "p" | "Q" => {
            let position = row.job.queue_position.unwrap_or(0);
            return ([row.priority().into(), -(position as i64)], String::new());
        }
        "M" => row.elapsed() as i64,
        "l" => row.job.time_limit_seconds.map_or(i64::MAX, |seconds| seconds as i64),
        "L" => row.time_left().map_or(i64::MAX, |seconds| seconds as i64),
        "m" => row.memory_mib().unwrap_or(0) as i64,
        _ => {
            let text = field.3(row);
            return ([text.parse().unwrap_or(0), 0], text);
        }
    };
    ([number, 0], String::new())
}

/// Each side has one value for each key.
fn compare(one: &[SortValue], other: &[SortValue], keys: &[SortKey]) -> Ordering {
    let mut each =
        keys.iter().zip(one.iter().zip(other)).map(|((_, falls), (a, b))| if *falls { b.cmp(a) } else { a.cmp(b) });
    each.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
}

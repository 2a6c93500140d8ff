//! `sacct`: jobs, with those that have ended.

use std::io::{self, BufWriter, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use nix::unistd::getuid;

use super::find::{JobName, Rows};
use super::row::Row;
use super::sacct_fields::{FIELDS, FROM_COMMAND, Field, Line};
use super::select::Selection;
use super::state::JobState;
use crate::model::words::for_terminal;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::values;
use crate::slurm_commands::{Connect, Program, own_name, print};
use crate::wire::{JobFilter, Timestamp};

const DEFAULT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF: &str = "JobID,State,ExitCode";
const LONG: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,MaxRSSNode,\
    MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,AllocCPUS,\
    Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,MaxDiskRead,\
    MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,ReqTRES,\
    AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,TRESUsageInMinNode,\
    TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,TRESUsageOutAve,\
    TRESUsageOutTot";
const MAX_WIDTH: usize = 10_000;

/// `NAME[%[-]WIDTH]`
fn column(text: &str) -> Result<Field> {
    let (name, width) = text.split_once('%').map_or((text, None), |(name, width)| (name, Some(width)));
    let lower = name.to_lowercase();
    let exact = FIELDS.iter().find(|field| field.0.eq_ignore_ascii_case(name));
    let field =
        exact.or_else(|| FIELDS.iter().find(|field| !name.is_empty() && field.0.to_lowercase().starts_with(&lower)));
    let field = field.with_context(|| {
        format!("Invalid field requested: {name:.40?}; sacct --helpformat lists those that there are")
    })?;
    let width =
        width.map_or(Some(field.1), |width| width.parse::<isize>().ok().filter(|it| it.unsigned_abs() <= MAX_WIDTH));
    let width = width.with_context(|| format!("{text:.80} has no usable width"))?;
    Ok((field.0, if width == 0 { field.1 } else { width }, field.2))
}

fn columns(options: &Options) -> Result<Vec<Field>> {
    let is_typed = options.last_of(&["format", "fields"]).is_some_and(|given| !given.is_from_variable());
    let preset = options.last_of(&["brief", "long"]).map(|given| if given.name == "brief" { BRIEF } else { LONG });
    let mut names = Vec::from_iter(preset.into_iter().flat_map(|names| names.split(',')));
    if is_typed || preset.is_none() {
        names.extend(options.list(&["format", "fields"]).into_iter().flat_map(str::split_whitespace));
    }
    match names[..] {
        [] => DEFAULT.split(',').map(column).collect(),
        [only] if only.eq_ignore_ascii_case("all") => Ok(FIELDS.into()),
        _ => names.into_iter().map(column).collect(),
    }
}

pub(in crate::slurm_commands) fn sacct(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    if options.has("helpformat") {
        return print(Vec::from_iter(FIELDS.iter().map(|field| field.0)).join("\n"));
    }
    ensure!(options.arguments.is_empty(), "Unknown arguments: {:?}; name jobs with -j", options.arguments);
    let columns = columns(options)?;
    let unit = options.parse("units", |text| {
        text.to_uppercase()
            .parse()
            .ok()
            .filter(|unit: &char| "KMGTP".contains(*unit))
            .context("it must be K, M, G, T or P")
    })?;
    let unit = unit.or(options.has("noconvert").then_some('M'));
    let names = options.list(&["jobs"]).into_iter().map(str::parse).collect::<Result<Vec<JobName>>>()?;
    if let Some(name) = names.iter().find(|name| name.step.as_ref().is_some_and(|step| step != "batch")) {
        Program::Sacct.say(format_args!(
            "warning: no record is kept of srun's steps, so job {} is listed as a whole",
            name.number
        ));
    }
    let brief = !columns.iter().any(|field| FROM_COMMAND.contains(&field.0));
    let rows = rows(options, &names, brief, connect)?;

    let mut output = BufWriter::new(io::stdout().lock());
    let style = options.last_of(&["parsable", "parsable2"]).map(|given| given.name);
    let delimiter = options.text("delimiter").unwrap_or("|");
    let mut write = |value: &dyn Fn(&Field) -> String| {
        let cells =
            columns.iter().map(|field| if style.is_some() { value(field) } else { cell(&value(field), field.1) });
        let line = Vec::from_iter(cells).join(if style.is_some() { delimiter } else { "" });
        writeln!(output, "{line}{}", if style == Some("parsable") { delimiter } else { "" })
    };
    if !options.has("noheader") {
        write(&|field| {
            if style.is_some() { field.0.to_owned() } else { format!("{:.*}", field.1.unsigned_abs(), field.0) }
        })?;
        if style.is_none() {
            write(&|field| "-".repeat(field.1.unsigned_abs()))?;
        }
    }
    for row in &rows {
        let has_step = !options.has("allocations") && row.is_batch() && row.start().is_some();
        for is_step in [false, true].into_iter().filter(|is_step| has_step || !is_step) {
            write(&|field| for_terminal(&field.2(&Line { row, is_step, unit })))?;
        }
    }
    output.flush()?;
    Ok(ExitCode::SUCCESS)
}

/// A value that is too long ends in `+`.
fn cell(value: &str, width: isize) -> String {
    let room = width.unsigned_abs();
    match width {
        _ if value.chars().count() > room => format!("{value:.*}+ ", room - 1),
        0.. => format!("{value:>room$} "),
        _ => format!("{value:room$} "),
    }
}

fn rows(options: &Options, names: &[JobName], brief: bool, connect: Connect<'_>) -> Result<Vec<Row>> {
    let mut selection = Selection::read(options)?;
    if options.has("allusers") {
        selection.users.clear();
    } else if selection.users.is_empty() && names.is_empty() && !getuid().is_root() {
        selection.users.push(own_name());
    }
    let (now, asks_for_states) = (Timestamp::now(), !selection.states.is_empty());
    let from = match options.parse("starttime", values::past)? {
        Some(from) => from,
        None if !names.is_empty() => Timestamp::UNIX_EPOCH,
        None if asks_for_states => now,
        None => values::past("today")?,
    };
    let until =
        options.parse("endtime", values::past)?.unwrap_or(if asks_for_states && names.is_empty() { from } else { now });
    ensure!(from <= until, "the start time is after the end time");

    let client = connect()?;
    let source = Rows { client: &client, ended_since: Some(from), splits_arrays: false };
    let mut rows = if names.is_empty() {
        source.matching(JobFilter { brief, ..selection.filter() }).collect::<Result<_>>()?
    } else {
        source.of(names.iter().map(|name| name.jobs(&client)).collect::<Result<Vec<_>>>()?.concat())?
    };
    let was_in = |row: &Row, state: JobState| {
        let (start, end) = (row.start(), row.job.ended_at);
        match state {
            JobState::PENDING => {
                start.or(end).is_none_or(|left| left >= from) && (start.or(end).is_none() || names.is_empty())
            }
            JobState::RUNNING => start.is_some_and(|start| start <= until) && (end.is_none() || names.is_empty()),
            _ => row.state() == state && end.is_some_and(|end| end <= until),
        }
    };
    rows.retain(|row| {
        selection.takes_in_any_state(row)
            && row.job.created_at.as_second() <= until.as_second()
            && (!asks_for_states || selection.states.iter().any(|state| was_in(row, *state)))
    });
    rows.sort_by_key(|row| (row.array_number(), row.waiting.is_some(), row.first_index()));
    Ok(rows)
}

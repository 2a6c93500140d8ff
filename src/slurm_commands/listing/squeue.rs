//! `squeue`: the jobs that wait or run.

use std::cmp::Ordering;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::columns::{Field, Format, with_letter};
use super::find::{JobName, RECENT, Rows};
use super::row::{JobState, Row};
use super::select::Selection;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::values::{self, short_duration};
use crate::slurm_commands::{CLUSTER, Connect, hostlist};
use crate::wire::Timestamp;

const DEFAULT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const STARTS: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const NULL: &str = "(null)";

static FIELDS: &[Field<Row>] = &[
    ("i", "jobarrayid", "JOBID", Row::id),
    ("A", "jobid", "JOBID", |row| row.job.number.to_string()),
    ("F", "arrayjobid", "ARRAY_JOB_ID", |row| row.array_number().to_string()),
    ("K", "arraytaskid", "ARRAY_TASK_ID", |row| row.index().unwrap_or("N/A".into())),
    ("j", "name", "NAME", Row::name),
    ("u", "username", "USER", |row| row.user().into()),
    ("U", "userid", "UID", |row| row.identity()[0].clone()),
    ("G", "groupid", "GROUP", |row| row.identity()[1].clone()),
    ("g", "groupname", "GROUP", |row| row.identity()[2].clone()),
    ("t", "statecompact", "ST", |row| row.state().1.into()),
    ("T", "state", "STATE", |row| row.state().0.into()),
    ("r", "reason", "REASON", |row| row.reason().into()),
    ("R", "reasonlist", "NODELIST(REASON)", reason_or_node),
    ("N", "nodelist", "NODELIST", Row::node),
    ("B", "batchhost", "EXEC_HOST", |row| row.start().map_or("n/a".into(), |_| row.node())),
    ("Y", "schednodes", "SCHEDNODES", |_| NULL.into()),
    ("D", "numnodes", "NODES", |_| "1".into()),
    ("C", "numcpus", "CPUS", |row| row.cpus().to_string()),
    ("c", "mincpus", "MIN_CPUS", |row| row.option_or("cpus-per-task", "1")),
    ("m", "minmemory", "MIN_MEMORY", |row| row.memory_mib().map_or("0".into(), values::size)),
    ("d", "mintmpdisk", "MIN_TMP_DISK", |_| "0".into()),
    ("b", "tres-per-node gres", "TRES_PER_NODE", |row| row.gres().unwrap_or("N/A".into())),
    ("M", "timeused", "TIME", |row| short_duration(row.elapsed())),
    ("l", "timelimit", "TIME_LIMIT", |row| row.time_limit(short_duration)),
    ("L", "timeleft", "TIME_LEFT", |row| row.time_left().map_or("UNLIMITED".into(), short_duration)),
    ("V", "submittime", "SUBMIT_TIME", |row| values::time(row.job.created_at)),
    ("S", "starttime", "START_TIME", |row| row.expected_start().map_or("N/A".into(), values::time)),
    ("e", "endtime", "END_TIME", |row| row.expected_end().map_or("N/A".into(), values::time)),
    ("P", "partition", "PARTITION", Row::partition),
    ("a", "account", "ACCOUNT", |row| row.option_or("account", NULL)),
    ("q", "qos", "QOS", |row| row.option_or("qos", "normal")),
    ("w", "wckey", "WCKEY", |row| row.option_or("wckey", NULL)),
    ("k", "comment", "COMMENT", |row| row.option_or("comment", NULL)),
    ("v", "reservation", "RESERVATION", |row| row.option_or("reservation", NULL)),
    ("f", "feature", "FEATURES", |row| row.option_or("constraint", NULL)),
    ("n", "reqnodes", "REQ_NODES", |row| row.option_or("nodelist", "")),
    ("x", "excnodes", "EXC_NODES", |row| row.option_or("exclude", "")),
    ("W", "licenses", "LICENSES", |_| NULL.into()),
    ("E", "dependency", "DEPENDENCY", Row::dependency),
    ("Q", "prioritylong", "PRIORITY", |row| row.priority().to_string()),
    ("p", "priority", "PRIORITY", |row| format!("{:.14}", f64::from(row.priority()) / f64::from(u32::MAX))),
    ("y", "nice", "NICE", |row| (-row.job.priority).to_string()),
    ("o", "command", "COMMAND", Row::command),
    ("Z", "workdir", "WORK_DIR", Row::folder),
    ("", "stdin", "STDIN", |row| row.files()[0].clone()),
    ("", "stdout", "STDOUT", |row| row.files()[1].clone()),
    ("", "stderr", "STDERR", |row| row.files()[2].clone()),
    ("", "numtasks", "TASKS", |row| row.tasks().to_string()),
    ("", "cpus-per-task", "CPUS_PER_TASK", |row| row.option_or("cpus-per-task", "1")),
    ("", "tres-alloc tres", "TRES_ALLOC", |row| row.resources().join(",")),
    ("", "tres-per-job", "TRES_PER_JOB", |_| "N/A".into()),
    ("", "tres-per-task", "TRES_PER_TASK", |row| {
        row.option("gpus-per-task").map_or("N/A".into(), |it| format!("gres:gpu:{it}"))
    }),
    ("", "eligibletime", "ELIGIBLE_TIME", |row| row.eligible().map_or("N/A".into(), values::time)),
    ("", "pendingtime", "PENDING_TIME", |row| row.time_waited().to_string()),
    ("", "exit_code", "EXIT_CODE", Row::exit_code),
    ("", "restartcnt", "RESTART_COUNT", |row| row.restarts().to_string()),
    ("", "requeue", "REQUEUE", |row| u8::from(row.job.request.requeue).to_string()),
    ("", "batchflag", "BATCH_FLAG", |row| u8::from(row.is_batch()).to_string()),
    ("", "cluster", "CLUSTER", |_| CLUSTER.into()),
];

fn reason_or_node(row: &Row) -> String {
    if row.state() == JobState::PENDING || row.reason() != "None" { format!("({})", row.reason()) } else { row.node() }
}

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

    let client = connect()?;
    format.print(options, || {
        // The agent remembers a job for longer than Slurm's controller does, and a client may be slow to ask.
        let since = if names.is_empty() { Timestamp::now().checked_sub(RECENT)? } else { Timestamp::UNIX_EPOCH };
        let source =
            Rows { client: &client, ended_since: wants_ended.then_some(since), splits_arrays: options.has("array") };
        let mut rows = if names.is_empty() {
            source.matching(selection.filter())?
        } else {
            let jobs = names.iter().map(|name| name.jobs(&client)).collect::<Result<Vec<_>>>()?.concat();
            ensure!(names.len() > 1 || !jobs.is_empty(), "Invalid job id specified");
            source.of(jobs)?
        };
        rows.retain(|row| selection.takes(row));
        Ok(sorted(rows, &keys))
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
fn sort_value(row: &Row, field: &Field<Row>) -> ([i64; 2], String) {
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

fn sorted(rows: Vec<Row>, keys: &[SortKey]) -> Vec<Row> {
    let with_values = |row: Row| (Vec::from_iter(keys.iter().map(|(field, _)| sort_value(&row, field))), row);
    let mut rows = Vec::from_iter(rows.into_iter().map(with_values));
    rows.sort_by(|(one, _), (other, _)| {
        let mut each =
            keys.iter().zip(one.iter().zip(other)).map(|((_, falls), (a, b))| if *falls { b.cmp(a) } else { a.cmp(b) });
        each.find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    rows.into_iter().map(|(_, row)| row).collect()
}

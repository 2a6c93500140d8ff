//! The record of a job in `scontrol show job`.

use crate::slurm_commands::listing::Row;
use crate::slurm_commands::values::{self, long_duration};
use crate::slurm_commands::{label_key, node_name};
use crate::wire::Timestamp;

const NULL: &str = "(null)";
/// The kept options that have a key of their own in a job's record.
const WITH_OWN_KEY: [&str; 19] = [
    "account",
    "comment",
    "constraint",
    "contiguous",
    "cpus-per-task",
    "dependency",
    "exclude",
    "gpus-per-task",
    "mcs-label",
    "network",
    "no-requeue",
    "nodelist",
    "ntasks",
    "oversubscribe",
    "partition",
    "qos",
    "reservation",
    "time-min",
    "wckey",
];

/// `has_details` adds which GPUs it has.
pub(super) fn record(row: &Row, has_details: bool) -> Vec<String> {
    let time = |moment: Option<Timestamp>| moment.map_or("Unknown".into(), values::time);
    let or_null = |name: &str| row.option_or(name, NULL);
    let ([uid, gid, group], [input, output, error]) = (row.identity(), row.files());
    let most = row.job.request.array.as_ref().and_then(|array| array.max_running);
    let throttle = most.map(|most| format!(" ArrayTaskThrottle={most}")).unwrap_or_default();
    let in_array = row.index().map(|index| format!(" ArrayJobId={} ArrayTaskId={index}{throttle}", row.array_number()));
    let mut lines = vec![
        format!("JobId={}{} JobName={}", row.job.number, in_array.unwrap_or_default(), row.name()),
        format!("UserId={}({uid}) GroupId={group}({gid}) MCS_label={}", row.user(), row.option_or("mcs-label", "N/A")),
        format!(
            "Priority={} Nice={} Account={} QOS={}",
            row.priority(),
            -row.job.priority,
            or_null("account"),
            row.option_or("qos", "normal")
        ),
        format!("JobState={} Reason={} Dependency={}", row.state().0, row.reason(), row.dependency()),
        format!(
            "Requeue={} Restarts={} BatchFlag={} Reboot=0 ExitCode={}",
            u8::from(row.job.request.requeue),
            row.restarts(),
            u8::from(row.is_batch()),
            row.exit_code()
        ),
        format!(
            "RunTime={} TimeLimit={} TimeMin={}",
            long_duration(row.elapsed()),
            row.time_limit(long_duration),
            row.duration_option("time-min").map_or("N/A".into(), long_duration)
        ),
        format!("SubmitTime={} EligibleTime={}", time(Some(row.job.created_at)), time(row.eligible())),
        format!("AccrueTime={}", time(row.eligible())),
        format!("StartTime={} EndTime={} Deadline=N/A", time(row.expected_start()), time(row.expected_end())),
        "SuspendTime=None SecsPreSuspend=0".into(),
        format!("Partition={} AllocNode:Sid={}:0", row.partition(), node_name()),
        format!("ReqNodeList={} ExcNodeList={}", or_null("nodelist"), or_null("exclude")),
        format!("NodeList={}", row.node()),
    ];
    lines.extend(row.start().map(|_| format!("BatchHost={}", row.node())));
    lines.extend([
        format!(
            "NumNodes=1 NumCPUs={} NumTasks={} CPUs/Task={}",
            row.cpus(),
            row.tasks(),
            row.option_or("cpus-per-task", "1")
        ),
        format!("TRES={}", row.resources().join(",")),
    ]);
    if has_details {
        lines.extend(gpus(row));
    }
    lines.extend([
        format!(
            "MinCPUsNode={} MinMemoryNode={} MinTmpDiskNode=0",
            row.option_or("cpus-per-task", "1"),
            row.memory_mib().map_or("0".into(), values::size)
        ),
        format!("Features={}", or_null("constraint")),
        format!(
            "OverSubscribe={} Contiguous={} Licenses=(null) Network={}",
            row.oversubscribe(),
            u8::from(row.option("contiguous").is_some()),
            or_null("network")
        ),
        format!("Command={}", row.command()),
        format!("WorkDir={}", row.folder()),
    ]);
    for (key, option) in [("Comment", "comment"), ("WCKey", "wckey"), ("Reservation", "reservation")] {
        lines.extend(row.option(option).map(|value| format!("{key}={value}")));
    }
    if row.is_batch() {
        lines.extend([format!("StdErr={error}"), format!("StdIn={input}"), format!("StdOut={output}")]);
    }
    lines.extend(row.gres().map(|gres| format!("TresPerNode={gres}")));
    lines.extend(row.option("gpus-per-task").map(|count| format!("TresPerTask=gres:gpu:{count}")));
    let prefix = label_key("");
    let kept = row.job.request.labels.iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value)));
    lines.extend(kept.filter(|(name, _)| !WITH_OWN_KEY.contains(name)).map(|(name, value)| format!("{name}={value}")));
    lines.push(format!("GpufenceId={}", row.job.id));
    lines
}

/// The host's indexes of the GPUs that a running job has.
fn gpus(row: &Row) -> Vec<String> {
    let granted = row.attempt().filter(|_| row.job.ended_at.is_none()).map_or(&[][..], |attempt| &attempt.gpus);
    if granted.is_empty() {
        return Vec::new();
    }
    let indexes = Vec::from_iter(granted.iter().map(|gpu| gpu.index.to_string())).join(",");
    let (count, memory) = (granted.len(), row.memory_mib().unwrap_or(0));
    vec![
        format!("JOB_GRES=gpu:{count}"),
        format!("  Nodes={} Mem={memory} GRES=gpu:{count}(IDX:{indexes})", row.node()),
    ]
}

//! `sinfo`: the one node, in the one partition or in any that is named.

use std::process::ExitCode;

use anyhow::{Result, ensure};

use super::columns::{Field, Format};
use super::node::Node;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::values::short_duration;
use crate::slurm_commands::{CLUSTER, Connect, DEFAULT_PARTITION, VERSION, hostlist, node_name};

struct Line {
    partition: String,
    node: Node,
}

static FIELDS: &[Field<Line>] = &[
    ("P", "partition", "PARTITION", |line| {
        line.partition.clone() + if line.partition == DEFAULT_PARTITION { "*" } else { "" }
    }),
    ("R", "partitionname", "PARTITION", |line| line.partition.clone()),
    ("a", "available", "AVAIL", |_| "up".into()),
    ("l", "time", "TIMELIMIT", |line| line.node.max_seconds.map_or("infinite".into(), short_duration)),
    ("L", "defaulttime", "DEFAULTTIME", |line| line.node.max_seconds.map_or("n/a".into(), short_duration)),
    ("D", "nodes", "NODES", |_| "1".into()),
    ("t", "statecompact", "STATE", |line| line.node.state()[1].into()),
    ("T", "statelong", "STATE", |line| line.node.state()[0].into()),
    ("N", "nodelist", "NODELIST", |_| node_name()),
    ("n", "nodehost", "HOSTNAMES", |_| node_name()),
    ("o", "nodeaddr", "NODE_ADDR", |_| node_name()),
    ("A", "nodeai", "NODES(A/I)", |line| counts(&line.node, line.node.is_busy().into(), 1)[..3].into()),
    ("F", "nodeaiot", "NODES(A/I/O/T)", |line| counts(&line.node, line.node.is_busy().into(), 1)),
    ("c", "cpus", "CPUS", |line| line.node.cpus().to_string()),
    ("C", "cpusstate", "CPUS(A/I/O/T)", |line| counts(&line.node, line.node.cpus_in_use(), line.node.cpus())),
    ("z", "socketcorethread", "S:C:T", |line| format!("{}:1:1", line.node.cpus())),
    ("X", "sockets", "SOCKETS", |line| line.node.cpus().to_string()),
    ("Y", "cores", "CORES", |_| "1".into()),
    ("Z", "threads", "THREADS", |_| "1".into()),
    ("O", "cpusload", "CPU_LOAD", |line| line.node.load()),
    ("m", "memory", "MEMORY", |line| line.node.memory_mib().to_string()),
    ("e", "freemem", "FREE_MEM", |line| line.node.free_memory_mib()),
    ("", "allocmem", "ALLOCMEM", |line| line.node.memory_mib_in_use().to_string()),
    ("d", "disk", "TMP_DISK", |_| "0".into()),
    ("w", "weight", "WEIGHT", |_| "1".into()),
    ("G", "gres", "GRES", |line| line.node.gres(false)),
    ("", "gresused", "GRES_USED", |line| line.node.gres(true)),
    ("f", "features", "AVAIL_FEATURES", |line| line.node.features()),
    ("b", "features_act", "ACTIVE_FEATURES", |line| line.node.features()),
    ("E", "reason", "REASON", |line| if line.node.is_drained() { "cordoned" } else { "none" }.into()),
    ("uU", "user userlong", "USER", |_| "Unknown".into()),
    ("H", "timestamp", "TIMESTAMP", |_| "Unknown".into()),
    ("s", "size", "JOB_SIZE", |_| "1-infinite".into()),
    ("r", "root", "ROOT", |_| "no".into()),
    ("h", "oversubscribe", "OVERSUBSCRIBE", |_| "NO".into()),
    ("g", "groups", "GROUPS", |_| "all".into()),
    ("v", "version", "VERSION", |_| VERSION.into()),
    ("p", "prioritytier", "PRIO_TIER", |_| "1".into()),
    ("I", "priorityjobfactor", "PRIO_JOB_FACTOR", |_| "1".into()),
    ("M", "preemptmode", "PREEMPT_MODE", |_| "OFF".into()),
    ("B", "maxcpuspernode", "MAX_CPUS_PER_NODE", |_| "UNLIMITED".into()),
    ("S", "allocnodes", "ALLOCNODES", |_| "all".into()),
    ("", "statecomplete", "STATECOMPLETE", |line| line.node.whole_state().to_lowercase()),
    ("", "comment", "COMMENT", |_| "(null)".into()),
    ("", "extra", "EXTRA", |_| "(null)".into()),
    ("", "port", "PORT", |_| "0".into()),
    ("V", "cluster", "CLUSTER", |_| CLUSTER.into()),
];

/// Allocated, idle, other and total.
fn counts(node: &Node, used: u64, total: u64) -> String {
    let (idle, other) = if node.is_drained() { (0, total - used) } else { (total - used, 0) };
    format!("{used}/{idle}/{other}/{total}")
}

pub(in crate::slurm_commands) fn sinfo(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    ensure!(options.arguments.is_empty(), "Unknown arguments: {:?}", options.arguments);
    let width = node_name().len().max("NODELIST".len()) + 1;
    let default = match (options.has("Node"), options.has("long")) {
        _ if options.has("summarize") => "%9P %.5a %.10l %.16F %N".into(),
        _ if options.has("list-reasons") => "%20E %9u %19H %N".into(),
        (true, true) => format!("%{width}N %.6D %.9P %.11T %4c %.8z %.6m %.8d %.6w %.8f %20E"),
        (true, false) => format!("%{width}N %.6D %.9P %6t"),
        (false, true) => "%9P %.5a %.10l %.10s %.4r %.8h %.10g %.6D %.11T %N".into(),
        (false, false) => "%9P %.5a %.10l %.6D %.6t %N".into(),
    };
    let format = Format::read(options, FIELDS, &default, &["summarize", "list-reasons", "Node", "long"])?;
    let partitions =
        Some(options.list(&["partition"])).filter(|names| !names.is_empty()).unwrap_or(vec![DEFAULT_PARTITION]);
    let is_named = options.parse("nodes", hostlist::expand)?.is_none_or(|names| names.contains(&node_name()));
    let states = Vec::from_iter(options.list(&["states"]).into_iter().map(str::to_lowercase));
    let client = connect()?;
    format.print(options, || {
        let node = Node::read(&client)?;
        let is_in = |state: &String| state == "all" || node.state().iter().any(|own| own.starts_with(state.as_str()));
        let is_shown = is_named
            && (states.is_empty() || states.iter().any(is_in))
            && !options.has("dead")
            && (node.is_drained() || !options.has("list-reasons"));
        let shown = partitions.iter().filter(|_| is_shown);
        Ok(shown.map(|name| format.line_of(&Line { partition: (*name).to_owned(), node: node.clone() })).collect())
    })
}

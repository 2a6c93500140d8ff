//! `scontrol show`: records of `Key=value`.

use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};

use super::job;
use crate::client::when_ready;
use crate::model::words::for_terminal;
use crate::slurm_commands::listing::{JobName, Node, RECENT, Rows};
use crate::slurm_commands::options::Options;
use crate::slurm_commands::values::{self, long_duration};
use crate::slurm_commands::{CLUSTER, Connect, DEFAULT_PARTITION, LoadError, VERSION, hostlist, node_name, print};
use crate::wire::{Indexes, JobFilter, Reservation, Timestamp};

pub(super) fn show(words: &[String], options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    let first = words.first().context("it needs to know what to show, as in `scontrol show job`")?;
    let (kind, name) =
        first.split_once('=').map_or((first.as_str(), words.get(1).map(String::as_str)), |it| (it.0, Some(it.1)));
    let kind = kind.to_lowercase();
    let is = |whole: &str, least: usize| kind.len() >= least && whole.starts_with(&kind);
    let records = if is("jobs", 1) || kind == "jobid" {
        jobs(name, options.has("details"), connect)?
    } else if is("nodes", 1) {
        let is_here = name.map(hostlist::expand).transpose()?.is_none_or(|names| names == [node_name()]);
        ensure!(is_here, "Node {} not found", name.unwrap_or_default());
        vec![node(&Node::read(&connect()?)?)]
    } else if is("partitions", 1) || kind == "partitionname" {
        vec![partition(name.unwrap_or(DEFAULT_PARTITION), &Node::read(&connect()?)?)]
    } else if is("reservations", 1) || kind == "reservationname" {
        reservations(name, connect)?
    } else if is("licenses", 1) {
        return print("No licenses configured in Slurm.");
    } else if is("configuration", 1) {
        return print(configuration(&Node::read(&connect()?)?));
    } else if is("hostnames", 5) {
        let list = name.map(str::to_owned).or_else(|| std::env::var("SLURM_JOB_NODELIST").ok());
        let names = hostlist::expand(&list.context("host list is empty")?)?;
        return names.iter().try_fold(ExitCode::SUCCESS, |_, name| print(name));
    } else if is("hostlistsorted", 5) {
        let list = name.context("host list is empty")?;
        let list =
            if list.starts_with('/') { std::fs::read_to_string(list).context(list.to_owned())? } else { list.into() };
        let mut names = hostlist::expand(&list)?;
        if kind.len() > "hostlist".len() {
            names.sort_by_key(|name| {
                (name.trim_end_matches(|it: char| it.is_ascii_digit()).to_owned(), name.len(), name.clone())
            });
        }
        return print(hostlist::compress(&names));
    } else {
        bail!(
            "{first:.40} cannot be shown here; there are job, node, partition, reservation, config, hostnames and hostlist"
        );
    };
    if records.is_empty() {
        print(format_args!("No {} in the system", if kind.starts_with('r') { "reservations" } else { "jobs" }))?;
    }
    for lines in records {
        let lines = Vec::from_iter(lines.iter().map(|line| for_terminal(line)));
        print(if options.has("oneliner") { lines.join(" ") } else { lines.join("\n   ") + "\n" })?;
    }
    Ok(ExitCode::SUCCESS)
}

fn jobs(name: Option<&str>, has_details: bool, connect: Connect<'_>) -> Result<Vec<Vec<String>>> {
    let client = connect()?;
    let rows = |since: Timestamp| Rows { client: &client, ended_since: Some(since), splits_arrays: false };
    let Some(name) = name else {
        let recent = rows(Timestamp::now().checked_sub(RECENT)?);
        return recent.matching(JobFilter::default()).map(|row| Ok(job::record(&row?, has_details))).collect();
    };
    let found = name.parse::<JobName>()?.jobs(&client)?;
    ensure!(!found.is_empty(), LoadError::NoSuchJob);
    Ok(rows(Timestamp::UNIX_EPOCH).of(found)?.iter().map(|row| job::record(row, has_details)).collect())
}

fn reservations(name: Option<&str>, connect: Connect<'_>) -> Result<Vec<Vec<String>>> {
    let client = connect()?;
    let mut all = when_ready(|| client.reservations())?.reservations;
    all.retain(|one| name.is_none_or(|name| one.id.as_str() == name));
    ensure!(name.is_none() || !all.is_empty(), "Reservation {:.80} not found", name.unwrap_or_default());
    let or_null = |names: &[String]| if names.is_empty() { "(null)".into() } else { names.join(",") };
    let record = |one: &Reservation| {
        let ([start, end], length) =
            ([one.from, one.until].map(values::time), one.until.as_second() - one.from.as_second());
        let state = if one.from <= Timestamp::now() { "ACTIVE" } else { "INACTIVE" };
        vec![
            format!(
                "ReservationName={} StartTime={start} EndTime={end} Duration={}",
                one.id,
                long_duration(length as u64)
            ),
            format!("Nodes={} NodeCnt=1 PartitionName={DEFAULT_PARTITION}", node_name()),
            format!("TRES=gres/gpu={}", one.gpu_count),
            format!("Users={} Groups={} Accounts=(null) State={state}", or_null(&one.users), or_null(&one.groups)),
        ]
    };
    Ok(all.iter().map(record).collect())
}

fn resources(cpus: u64, memory_mib: u64, gpus: usize) -> String {
    format!("cpu={cpus},mem={},gres/gpu={gpus}", values::size(memory_mib))
}

fn node(node: &Node) -> Vec<String> {
    let (name, features) = (node_name(), node.features());
    vec![
        format!("NodeName={name} Arch={} CoresPerSocket=1", std::env::consts::ARCH),
        format!(
            "CPUAlloc={} CPUEfctv={cpus} CPUTot={cpus} CPULoad={}",
            node.cpus_in_use(),
            node.load(),
            cpus = node.cpus()
        ),
        format!("AvailableFeatures={features}"),
        format!("ActiveFeatures={features}"),
        format!("Gres={}", node.gres(false)),
        format!("GresUsed={}", node.gres(true)),
        format!("NodeAddr={name} NodeHostName={name} Version={VERSION}"),
        format!(
            "RealMemory={} AllocMem={} FreeMem={} Sockets={} Boards=1",
            node.memory_mib(),
            node.memory_mib_in_use(),
            node.free_memory_mib(),
            node.cpus()
        ),
        format!("State={} ThreadsPerCore=1 TmpDisk=0 Weight=1", node.whole_state()),
        format!("Partitions={DEFAULT_PARTITION}"),
        format!("CfgTRES={}", resources(node.cpus(), node.memory_mib(), node.gpus())),
        format!("AllocTRES={}", resources(node.cpus_in_use(), node.memory_mib_in_use(), node.gpus_in_use())),
    ]
}

fn partition(name: &str, node: &Node) -> Vec<String> {
    let limit = |otherwise: &str| node.max_seconds.map_or(otherwise.into(), long_duration);
    vec![
        format!("PartitionName={name}"),
        "AllowGroups=ALL AllowAccounts=ALL AllowQos=ALL".into(),
        format!("AllocNodes=ALL Default={} QoS=N/A", if name == DEFAULT_PARTITION { "YES" } else { "NO" }),
        format!("DefaultTime={} DisableRootJobs=NO ExclusiveUser=NO GraceTime=0 Hidden=NO", limit("NONE")),
        format!("MaxNodes=1 MaxTime={} MinNodes=0 LLN=NO MaxCPUsPerNode=UNLIMITED", limit("UNLIMITED")),
        format!("Nodes={}", node_name()),
        "PriorityJobFactor=1 PriorityTier=1 RootOnly=NO ReqResv=NO OverSubscribe=NO".into(),
        "OverTimeLimit=NONE PreemptMode=OFF".into(),
        format!("State=UP TotalCPUs={} TotalNodes=1", node.cpus()),
        "DefMemPerNode=UNLIMITED MaxMemPerNode=UNLIMITED".into(),
        format!("TRES={},node=1", resources(node.cpus(), node.memory_mib(), node.gpus())),
    ]
}

/// The settings that clients ask for, with the values that describe how jobs are treated here.
fn configuration(node: &Node) -> String {
    let settings = [
        ("AccountingStorageType", "accounting_storage/slurmdbd".into()),
        ("ClusterName", CLUSTER.into()),
        ("GresTypes", "gpu".into()),
        ("JobFileAppend", "0".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", format!("{} sec", node.grace_seconds())),
        ("MaxArraySize", Indexes::MOST.to_string()),
        ("MinJobAge", format!("{} sec", RECENT.as_secs())),
        ("MpiDefault", "none".into()),
        ("SelectType", "select/cons_tres".into()),
        ("SlurmctldHost[0]", node_name()),
        ("SLURM_VERSION", VERSION.into()),
    ];
    let lines = Vec::from_iter(settings.iter().map(|(key, value): &(&str, String)| format!("{key:23} = {value}")));
    format!("Configuration data as of {}\n{}", values::time(Timestamp::now()), lines.join("\n"))
}

//! `status`: the GPUs, who holds them, and the queue.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;
use serde_json::json;

use super::connect::{Connection, through_restarts, when_ready};
use super::output;
use crate::client::{self, Client};
use crate::wire::{self, Allocation, AllocationFilter, Gpu, Node};

type Report = (Node, Vec<Gpu>, Vec<Allocation>);

#[derive(Args)]
pub(super) struct Status {
    /// Show it again every second
    #[arg(long)]
    watch: bool,
}

impl Status {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let mut report = when_ready(|| fetch(&client))?;
        loop {
            let (node, gpus, allocations) = &report;
            if connection.json {
                output::json(&json!({"node": node, "gpus": gpus, "allocations": allocations}))?;
            } else {
                if self.watch && io::stdout().is_terminal() {
                    write!(io::stdout(), "\x1b[H\x1b[2J")?;
                }
                show(&report)?;
            }
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(Duration::from_secs(1));
            report = through_restarts(|| fetch(&client))?;
        }
    }
}

fn fetch(client: &Client) -> Result<Report, client::Error> {
    Ok((client.node()?, client.gpus()?.gpus, client.allocations(&AllocationFilter::default())?.allocations))
}

fn show((node, gpus, allocations): &Report) -> Result<()> {
    let fences =
        if node.enforcing { format!("cgroup {}", wire::word(node.cgroup_version)) } else { "mock mounts".into() };
    let cordoned = if node.cordoned { ", cordoned" } else { "" };
    output::line(format_args!(
        "{}: {} of {} GPUs free, {fences}{cordoned}",
        node.name, node.available.gpus, node.capacity.gpus
    ))?;
    if !gpus.is_empty() {
        output::line("")?;
        output::table(["GPU", "MODEL", "MEMORY", "USE", "STATE"], gpus.iter().map(gpu_row))?;
    }
    if !allocations.is_empty() {
        output::line("")?;
        output::table(["ALLOCATION", "OWNER", "STATE", "GPUS", "AGE", "LEFT"], allocations.iter().map(allocation_row))?;
    }
    node.warnings.iter().try_for_each(|warning| output::line(format_args!("warning: {}", warning.detail)))
}

fn gpu_row(gpu: &Gpu) -> [String; 5] {
    let holders = gpu.allocations.iter().map(ToString::to_string);
    let reasons = gpu.withheld.iter().map(|why| match &why.detail {
        Some(detail) => format!("{} ({detail})", wire::word(why.reason)),
        None => wire::word(why.reason),
    });
    let known = |value: Option<String>| value.unwrap_or_else(|| "-".into());
    [
        gpu.index.to_string(),
        known(gpu.model.clone()),
        known(gpu.memory_mib.map(|mib| format!("{mib} MiB"))),
        known(gpu.utilization_percent.map(|percent| format!("{percent}%"))),
        if gpu.available { "free".into() } else { holders.chain(reasons).collect::<Vec<_>>().join(", ") },
    ]
}

fn allocation_row(allocation: &Allocation) -> [String; 6] {
    let now = Timestamp::now().as_second();
    let indexes: Vec<String> = allocation.gpus.iter().map(|gpu| gpu.index.to_string()).collect();
    let (state, gpus) = match allocation.queue_position {
        Some(position) => (format!("queued #{position}"), format!("wants {}", allocation.request.count())),
        None => (wire::word(allocation.state), if indexes.is_empty() { "-".into() } else { indexes.join(",") }),
    };
    [
        allocation.id.to_string(),
        allocation.owner.clone().unwrap_or_else(|| "(adopted)".into()),
        state,
        gpus,
        output::span(now - allocation.granted_at.unwrap_or(allocation.created_at).as_second()),
        allocation.expires_at.map_or_else(|| "-".into(), |at| output::span(at.as_second() - now)),
    ]
}

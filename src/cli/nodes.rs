//! `nodes`: many agents in one table, and the largest request that any one of them could grant.

use std::sync::Mutex;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use serde::Serialize;
use serde_json::json;

use super::connect::Connection;
use super::output;
use super::request::seconds;
use crate::model::words;
use crate::wire::{MaxAllocation, Node};

/// Each takes a few descriptors, of which a login has 1,024.
const AT_ONCE: usize = 64;

#[derive(Args)]
pub(super) struct Nodes {
    /// The agents' URLs or sockets. All get the same credentials
    #[arg(value_name = "URL")]
    addresses: Vec<String>,
    /// Give up on an agent after this long
    #[arg(long, value_name = "DURATION", value_parser = seconds, default_value = "5s")]
    timeout: u64,
}

#[derive(Serialize)]
struct Row<'a> {
    address: &'a str,
    node: Option<Node>,
    error: Option<String>,
}

impl Nodes {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        // Credentials that cannot be read are the caller's failure, and no node's.
        drop(connection.builder("")?);
        let mut rows: Vec<Row> =
            self.addresses.iter().map(|address| Row { address, node: None, error: None }).collect();
        let waiting = Mutex::new(rows.iter_mut());
        let next = || waiting.lock().expect("asking does not panic").next();
        std::thread::scope(|scope| {
            for _ in 0..self.addresses.len().min(AT_ONCE) {
                scope.spawn(|| {
                    while let Some(row) = next() {
                        match self.ask(connection, row.address) {
                            Ok(node) => row.node = Some(node),
                            Err(error) => row.error = Some(error.root_cause().to_string()),
                        }
                    }
                });
            }
        });
        let limits = rows.iter().filter_map(|row| Some(row.node.as_ref()?.max_allocation.clone())).reduce(larger);
        if connection.json {
            output::json(&json!({"nodes": rows, "limits": limits}))?;
        } else {
            output::table(
                ["AGENT", "NODE", "GPUS FREE", "CPUS FREE", "MEMORY FREE", "LABELS", "STATE"],
                rows.iter().map(cells),
            )?;
            output::line("")?;
            output::line(limits.map_or_else(|| "No node answered, so there are no limits.".into(), summary))?;
        }
        Ok(())
    }

    fn ask(&self, connection: &Connection, address: &str) -> Result<Node> {
        ensure!(address.contains('/'), "write a URL, as in https://gpu-07:7195, or the path of a socket");
        let timeout = Duration::from_secs(self.timeout.min(u32::MAX.into()));
        Ok(connection.builder(address)?.timeout(timeout).build()?.node()?)
    }
}

fn larger(a: MaxAllocation, b: MaxAllocation) -> MaxAllocation {
    MaxAllocation {
        gpus: a.gpus.max(b.gpus),
        cpus: a.cpus.max(b.cpus),
        memory_mib: a.memory_mib.max(b.memory_mib),
        memory_per_gpu_mib: a.memory_per_gpu_mib.max(b.memory_per_gpu_mib),
    }
}

fn summary(most: MaxAllocation) -> String {
    let per_gpu = most.memory_per_gpu_mib.map(|mib| format!(", {} on one GPU", words::size(mib))).unwrap_or_default();
    format!(
        "The most on any one node: {}, {} cpus, {} of memory{per_gpu}.",
        words::gpus(most.gpus),
        most.cpus,
        words::size(most.memory_mib)
    )
}

fn cells(row: &Row) -> [String; 7] {
    let Some(node) = &row.node else {
        let mut cells = [row.address, "-", "-", "-", "-", "-", ""].map(String::from);
        cells[6] = format!("unreachable: {}", row.error.as_deref().unwrap_or_default());
        return cells;
    };
    let (free, all) = (&node.available, &node.capacity);
    let labels: Vec<String> = node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut state = vec![if node.cordoned { "cordoned" } else { "ready" }];
    state.extend(node.warnings.iter().map(|warning| warning.code.as_str()));
    [
        row.address.to_owned(),
        node.name.clone(),
        format!("{}/{}", free.gpus, all.gpus),
        format!("{}/{}", free.cpus, all.cpus),
        format!("{} of {}", words::size(free.memory_mib), words::size(all.memory_mib)),
        if labels.is_empty() { "-".into() } else { labels.join(",") },
        state.join(", "),
    ]
}

//! `events`: changes as they happen, one a line.

use std::time::Duration;

use anyhow::Result;
use clap::Args;

use super::connect::{Connection, through_restarts, when_ready};
use super::output;
use crate::client;
use crate::wire::{self, Event};

#[derive(Args)]
pub(super) struct Events {
    /// Start after the event with this number [default: from now]
    #[arg(long, value_name = "REVISION")]
    after: Option<u64>,
}

impl Events {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let now = when_ready(|| client.node())?.revision;
        let mut seen = self.after.unwrap_or(now);
        loop {
            for event in through_restarts(|| client.events(Some(seen)))? {
                let (revision, event) = match event {
                    Err(client::Error::Unreachable { .. }) => break,
                    event => event?,
                };
                seen = revision;
                if connection.json {
                    let mut line = serde_json::to_value(&event)?;
                    line["revision"] = revision.into();
                    output::json_line(&line)?;
                } else {
                    output::line(format_args!("{revision} {}", describe(&event)))?;
                }
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

fn describe(event: &Event) -> String {
    let mut words: Vec<String> = Vec::new();
    match event {
        Event::Allocation(allocation) => {
            words.extend([format!("allocation {}", allocation.id), wire::word(allocation.state)]);
            words.extend(allocation.release_reason.map(wire::word));
            words.extend(allocation.exit_code.map(|code| format!("with code {code}")));
        }
        Event::Gpu(gpu) => {
            words.push(format!("gpu {}", gpu.index));
            words.extend(gpu.available.then(|| "free".into()));
            words.extend(gpu.allocations.iter().map(|id| format!("in {id}")));
            words.extend(gpu.reservation.iter().map(|id| format!("reserved by {id}")));
            words.extend(gpu.withheld.iter().map(|why| wire::word(why.reason)));
        }
        Event::Node(node) => {
            words.push(format!("node {}: {} of {} GPUs free", node.name, node.available.gpus, node.capacity.gpus));
            words.extend(node.cordoned.then(|| "(cordoned)".into()));
            words.extend(node.warnings.iter().map(|warning| format!("({})", warning.code)));
        }
        Event::Drift(drift) => words.push(format!("drift {} at {}", drift.kind, drift.cgroup)),
        Event::Reset(_) => words.push("reset: some events were missed".into()),
    }
    words.join(" ")
}

//! `nodes`: many agents in one table, with what they have free, or with when each would start a request.

use std::time::Duration;

use anyhow::{Result, anyhow};
use clap::Args;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::json;

use super::connect::Connection;
use super::hosts::{self, Answer, Hosts, Missing};
use super::request::RequestFlags;
use super::{output, times};
use crate::client::{self, Client};
use crate::model::words;
use crate::wire::{Estimate, MaxAllocation, Node, Problem, Request};

#[derive(Args)]
pub(super) struct Nodes {
    /// The agents' URLs or sockets. All get the same credentials [default: the list of hosts]
    #[arg(value_name = "URL")]
    addresses: Vec<String>,
    /// Give up on an agent after this long
    #[arg(long, value_name = "DURATION", value_parser = hosts::timeout, default_value = "5s")]
    timeout: Duration,
    #[command(flatten)]
    request: Option<RequestFlags>,
}

#[derive(Default, Serialize)]
struct Row {
    address: String,
    node: Option<Node>,
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    estimate: Option<Estimate>,
    /// Why it would not queue the request at all.
    #[serde(skip_serializing_if = "Option::is_none")]
    refusal: Option<Problem>,
}

/// When a host would start a request. The best comes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Start {
    Now,
    /// Going by the time limits.
    By(Timestamp),
    /// Going by how long jobs have run, which can be a wild guess for one without a limit.
    Perhaps(Timestamp),
    Unknown,
    Refused,
    NoAnswer,
}

/// `None` if there was no request.
type Verdict = Option<Result<Estimate, Problem>>;

impl Nodes {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let request = self.request.map(|flags| flags.into_request("job")).transpose()?.map(|(_, request)| request);
        let addresses = if self.addresses.is_empty() { hosts::listed()? } else { self.addresses };
        if addresses.is_empty() && request.is_some() {
            return Err(output::hint(anyhow!("no hosts are listed"), hosts::HOW_TO_LIST));
        } else if addresses.is_empty() {
            output::note(format_args!("gpufence: no hosts are listed; {}", hosts::HOW_TO_LIST));
        }
        let mut hosts = Hosts::new(connection, addresses, self.timeout)?;
        let replies = hosts.ask_each(|client| verdict(client, request.as_ref()));
        let mut rows = Vec::from_iter(replies.into_iter().map(Row::from));
        if request.is_some() {
            rows.sort_by_key(Row::start);
        }
        let limits = rows.iter().filter_map(|row| Some(row.node.as_ref()?.max_allocation.clone())).reduce(larger);
        if connection.json {
            output::json(&json!({"nodes": rows, "limits": limits}))
        } else if request.is_some() {
            output::table(["AGENT", "NODE", "GPUS FREE", "STARTS", "LIKELY", "WHY"], rows.iter().map(start_cells))
        } else {
            output::table(
                ["AGENT", "NODE", "GPUS FREE", "CPUS FREE", "MEMORY FREE", "LABELS", "STATE"],
                rows.iter().map(cells),
            )?;
            output::line("")?;
            output::line(limits.map_or_else(|| "No node answered, so there are no limits.".into(), summary))
        }
    }
}

fn verdict(client: &Client, request: Option<&Request>) -> Result<Verdict, client::Error> {
    let Some(request) = request else { return Ok(None) };
    match client.estimate(request) {
        Err(client::Error::Refused(problem)) => Ok(Some(Err(problem))),
        estimate => Ok(Some(Ok(estimate?))),
    }
}

impl From<Result<Answer<Verdict>, Missing>> for Row {
    fn from(reply: Result<Answer<Verdict>, Missing>) -> Self {
        match reply {
            Ok(Answer { address, node, value, .. }) => {
                let (estimate, refusal) = (value.clone().and_then(Result::ok), value.and_then(Result::err));
                Self { address, node: Some(node), error: None, estimate, refusal }
            }
            Err(Missing { address, error }) => Self { address, error: Some(error), ..Self::default() },
        }
    }
}

impl Row {
    fn start(&self) -> Start {
        let Some(estimate) = &self.estimate else {
            return if self.refusal.is_some() { Start::Refused } else { Start::NoAnswer };
        };
        match (estimate.queue_position, estimate.estimated_start, estimate.likely_start) {
            (None, ..) => Start::Now,
            (_, Some(at), _) => Start::By(at),
            (_, None, Some(at)) => Start::Perhaps(at),
            (_, None, None) => Start::Unknown,
        }
    }

    /// Its address, its name, and its free GPUs.
    fn first_cells(&self) -> [String; 3] {
        let Some(node) = &self.node else { return [&self.address, "-", "-"].map(String::from) };
        [self.address.clone(), node.name.clone(), format!("{}/{}", node.available.gpus, node.capacity.gpus)]
    }

    fn unreachable(&self) -> Option<String> {
        self.error.as_ref().map(|error| format!("unreachable: {error}"))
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
    let [address, name, gpus] = row.first_cells();
    let Some(node) = &row.node else {
        return [address, name, gpus, "-".into(), "-".into(), "-".into(), row.unreachable().unwrap_or_default()];
    };
    let (free, all) = (&node.available, &node.capacity);
    let labels: Vec<String> = node.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let mut state = vec![if node.cordoned { "cordoned" } else { "ready" }];
    state.extend(node.warnings.iter().map(|warning| warning.code.as_str()));
    [
        address,
        name,
        gpus,
        format!("{}/{}", free.cpus, all.cpus),
        format!("{} of {}", words::size(free.memory_mib), words::size(all.memory_mib)),
        if labels.is_empty() { "-".into() } else { labels.join(",") },
        state.join(", "),
    ]
}

fn start_cells(row: &Row) -> [String; 6] {
    let [address, name, gpus] = row.first_cells();
    let starts = match row.start() {
        Start::Now => "now".into(),
        Start::By(at) => format!("by {}", times::to_the_minute(at)),
        Start::Perhaps(_) | Start::Unknown => "not known".into(),
        Start::Refused => "refused".into(),
        Start::NoAnswer => "-".into(),
    };
    let waits = row.estimate.as_ref().filter(|estimate| estimate.queue_position.is_some());
    let likely = waits.and_then(|estimate| estimate.likely_start).map(|at| at.duration_since(Timestamp::now()));
    let likely = likely.map_or("-".into(), |wait| format!("in {}", output::span(wait.as_secs())));
    let why = waits.and_then(|estimate| Some(&estimate.waiting.as_ref()?.detail));
    let why = why.or(row.refusal.as_ref().map(|problem| &problem.detail)).map(|why| times::localised(why));
    [address, name, gpus, starts, likely, why.or(row.unreachable()).unwrap_or_default()]
}

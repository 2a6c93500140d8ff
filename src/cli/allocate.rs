//! `allocate`: an allocation for somebody else to fill.

use anyhow::{Result, ensure};
use clap::Args;

use super::connect::{Connection, when_ready};
use super::request::{self, RequestFlags};
use super::{output, queue};
use crate::client::Client;
use crate::process;
use crate::wire::{Release, Request};

#[derive(Args)]
pub(super) struct Allocate {
    /// Limit this existing cgroup to the allocation's GPUs. Name it as /proc/PID/cgroup does, or say `self`
    #[arg(long, value_name = "PATH|self")]
    cgroup: Option<String>,
    /// Move this process into the allocation. May repeat
    #[arg(long)]
    pid: Vec<u32>,
    /// Wait in the queue if the GPUs are not free. Ctrl-C does not leave the queue; `release` does
    #[arg(long)]
    queue: bool,
    /// End it unless it is renewed this often
    #[arg(long, value_name = "DURATION", value_parser = request::seconds)]
    lease: Option<u64>,
    /// Release it when its last process has ended
    #[arg(long)]
    release_when_empty: bool,
    /// Print its environment as KEY=VALUE lines, in place of its id
    #[arg(long, conflicts_with = "json")]
    print_env: bool,
    #[command(flatten)]
    request: RequestFlags,
}

impl Allocate {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let cgroup = self.cgroup.map(|name| if name == "self" { own_cgroup(&client) } else { Ok(name) }).transpose()?;
        let (id, request) = self.request.into_request("job")?;
        let request = Request {
            pids: self.pid,
            queue: self.queue,
            lease_seconds: self.lease,
            release_when_empty: self.release_when_empty,
            ..request
        };
        let is_repeat = cgroup.is_some() && when_ready(|| client.allocation(&id)).is_ok();
        let mut allocation = queue::wait_for_grant(&client, &id, &request)?;
        if let Some(cgroup) = cgroup {
            allocation = client.attach(&id, &cgroup).inspect_err(|_| {
                if !is_repeat {
                    let _ = client.release(&id, Release::default());
                }
            })?;
        }
        match (connection.json, self.print_env) {
            (true, _) => output::json(&allocation),
            (_, true) => {
                allocation.env.iter().try_for_each(|(name, value)| output::line(format_args!("{name}={value}")))
            }
            _ => output::line(id),
        }
    }
}

fn own_cgroup(client: &Client) -> Result<String> {
    ensure!(!client.address().contains("://"), "--cgroup self needs the agent's Unix socket");
    let version = when_ready(|| client.node())?.cgroup_version;
    Ok(process::cgroup_of(std::process::id(), version)?.to_string_lossy().into_owned())
}

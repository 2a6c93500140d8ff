//! `drain`: cordon GPUs, and wait until nothing is on them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{ArgGroup, Args};

use super::connect::{Connection, through_restarts, when_ready};
use super::{manage, output, request};
use crate::client::{self, Client};
use crate::wire::{AllocationId, Cordon, Gpu, GpuId, ReleaseReason, Withheld, WithheldReason};

const PAUSE: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true).args(["gpus", "all"])))]
pub(super) struct Drain {
    /// By id, index, PCI address, major:minor or /dev path
    #[arg(value_name = "GPU")]
    gpus: Vec<String>,
    /// All GPUs of this host. Once they are free, the agent closes the driver, so that it can be upgraded
    #[arg(long)]
    all: bool,
    /// End the allocations that are still there after this long. The agent does that, also if this command is gone
    #[arg(long, value_name = "DURATION", value_parser = request::seconds)]
    kill_after: Option<u64>,
    /// With --kill-after: the time between SIGTERM and SIGKILL [default: each job's own, or the host's]
    #[arg(long, value_name = "DURATION", requires = "kill_after", value_parser = request::seconds)]
    grace: Option<u64>,
    /// Shown to those who wait
    #[arg(long)]
    reason: Option<String>,
}

impl Drain {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let (began, mut told, mut held) = (Instant::now(), BTreeSet::new(), BTreeSet::new());
        held.extend(when_ready(|| client.gpus())?.gpus.into_iter().flat_map(|gpu| gpu.allocations));
        let chosen = self.cordon(&client)?;
        let drained = loop {
            let mut gpus = through_restarts(|| client.gpus())?.gpus;
            gpus.retain(|gpu| self.all || chosen.contains(&gpu.id));
            for gpu in &gpus {
                ensure!(cordon_of(gpu).is_some(), "GPU {} has been uncordoned, so it will not stay free", gpu.index);
            }
            let obstacles = through_restarts(|| obstacles(&client, &gpus))?;
            if obstacles.is_empty() {
                break gpus;
            }
            if obstacles != told {
                let free = gpus.iter().filter(|gpu| gpu.allocations.is_empty() && gpu.processes.is_empty()).count();
                let waited = output::span(began.elapsed().as_secs() as i64);
                output::note(format_args!("after {waited}, {free} of {} GPUs are free; waiting for:", gpus.len()));
                obstacles.iter().for_each(|obstacle| output::note(format_args!("  {obstacle}")));
                told = obstacles;
            }
            held.extend(gpus.into_iter().flat_map(|gpu| gpu.allocations));
            std::thread::sleep(PAUSE);
        };
        let was_ended = |id: &AllocationId| {
            client.allocation(id).is_ok_and(|one| one.release_reason == Some(ReleaseReason::Drained))
        };
        let killed: Vec<AllocationId> =
            held.into_iter().filter(|id| self.kill_after.is_some() && was_ended(id)).collect();
        killed.iter().for_each(|id| output::note(format_args!("ended {id}")));
        if connection.json {
            output::json(&serde_json::json!({"gpus": drained, "killed": killed}))?;
        } else {
            let indexes: Vec<String> = drained.iter().map(|gpu| gpu.index.to_string()).collect();
            let which = if self.all { "--all".into() } else { indexes.join(" ") };
            output::line(format_args!("drained; to offer them again: gpufence uncordon {which}"))?;
        }
        Ok(())
    }

    fn cordon(&self, client: &Client) -> Result<Vec<GpuId>> {
        let (kill_after_seconds, grace_seconds) =
            (self.kill_after.map(u32::try_from).transpose()?, self.grace.map(u32::try_from).transpose()?);
        let cordon = |old: Option<&str>| {
            let reason = Some(self.reason.as_deref().or(old).unwrap_or("draining").to_owned());
            Cordon { reason, kill_after_seconds, grace_seconds }
        };
        if self.all {
            when_ready(|| client.cordon_node(&cordon(None)))?;
        }
        let gpus = manage::resolve(client, &self.gpus)?;
        for gpu in &gpus {
            client.cordon(gpu.id.as_str(), &cordon(cordon_of(gpu).and_then(|why| why.detail.as_deref())))?;
        }
        Ok(gpus.into_iter().map(|gpu| gpu.id).collect())
    }
}

fn cordon_of(gpu: &Gpu) -> Option<&Withheld> {
    gpu.withheld.iter().find(|why| why.reason == WithheldReason::Cordoned)
}

/// One line for each allocation or stray process that is on these GPUs.
fn obstacles(client: &Client, gpus: &[Gpu]) -> Result<BTreeSet<String>, client::Error> {
    let allocations = client.active_allocations()?;
    let describe = |id: &AllocationId| match allocations.iter().find(|one| one.id == *id) {
        Some(one) => format!("{id} of {}", one.owner.as_deref().unwrap_or("nobody (adopted)")),
        None => id.to_string(),
    };
    let mut places: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for gpu in gpus {
        let strays = gpu.strays().map(|one| {
            format!(
                "pid {} of {}, which is in no job and which drain does not end,",
                one.pid,
                one.user.as_deref().unwrap_or("?")
            )
        });
        for what in gpu.allocations.iter().map(describe).chain(strays) {
            places.entry(what).or_default().push(gpu.index.to_string());
        }
    }
    Ok(places.into_iter().map(|(what, indexes)| format!("{what} on GPU {}", indexes.join(","))).collect())
}

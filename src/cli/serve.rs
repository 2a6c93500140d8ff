//! `serve` and `teardown`: assembling the daemon.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::{logging, output, simulate};
use crate::agent::{self, Agent, Mirror, Snapshot, Starting, blocking};
use crate::api::{self, Api, Heartbeats, Listeners};
use crate::config::Config;
use crate::integrations::cdi::Specs;
use crate::model::{AllocationId, Cgroup, Record};

#[derive(Args)]
pub(super) struct Settings {
    /// The settings [default: /etc/gpufence/config.toml, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Settings {
    pub(super) fn teardown(&self) -> Result<()> {
        agent::teardown(&Config::load(self.config.as_deref())?)
    }
}

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    settings: Settings,
    /// Invent N GPUs. It needs no set-up: fences are real as root, and mock otherwise
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=256))]
    simulate: Option<u32>,
}

impl Serve {
    pub(super) fn execute(self) -> Result<()> {
        logging::start()?;
        logging::abort_on_panic();
        let settings = self.load()?;
        let socket = settings.api.socket();
        let (api, heartbeats, address) =
            (Api::new(&settings)?, Heartbeats::new(&settings.scheduler)?, settings.api.listen);
        // A second worker would only be woken, and find nothing to do.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let spec_dir = settings.cdi.spec_dir.clone();
        let starting = Starting::new(settings, runtime.handle().clone()).map_err(suggest_root)?;
        let specs = Specs::new(&spec_dir, &Cgroup::cdi_kind(starting.fence().hierarchy()), &socket)?;
        let mirror = starting.fence().is_enforcing().then(|| Box::new(specs) as Box<dyn Mirror>);
        let outcome = runtime.block_on(async {
            let [mut reload, mut terminate, mut interrupt] =
                [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
            Listeners::bind(&socket, address).await?.serve(&api)?;
            let agent = blocking(move || starting.recover(mirror)).await?;
            api.open_for(agent.clone());
            heartbeats.map(|heartbeats| tokio::spawn(heartbeats.run(agent.clone())));
            tokio::spawn(feed_watchdog(agent.clone()));
            sd_notify::notify(&[NotifyState::Ready])?;
            tracing::info!(?socket, cgroup_version = ?agent.fence.version(), "ready");
            if let Some(count) = self.simulate {
                simulate::suggest(count, &socket, agent.fence.is_enforcing())?;
            }
            loop {
                tokio::select! {
                    _ = reload.recv() => self.reload(&api, &agent),
                    _ = terminate.recv() => break,
                    _ = interrupt.recv() => break,
                }
            }
            tracing::info!("stopping; jobs and their fences stay");
            let _ = std::fs::remove_file(&socket);
            Ok(())
        });
        // Nothing needs finishing: the agent is built to be killed at any moment.
        runtime.shutdown_background();
        outcome
    }

    fn load(&self) -> Result<Config> {
        let file = self.settings.config.as_deref();
        // The host's settings are for the host's agent.
        let mut settings =
            if self.simulate.is_some() && file.is_none() { Config::default() } else { Config::load(file)? };
        self.simulate.map_or(Ok(()), |count| simulate::adapt(&mut settings, count))?;
        Ok(settings)
    }

    fn reload(&self, api: &Api, agent: &Agent) {
        match self.load().and_then(|settings| api.reload(&settings).map(|()| agent.set_users(&settings.users))) {
            Ok(()) => tracing::info!("reloaded clients, certificates and [users]"),
            Err(error) => tracing::error!(cause = ?format!("{error:#}"), "cannot reload, and keeps the old settings"),
        }
    }
}

impl Mirror for Specs {
    fn show(&mut self, snapshot: &Snapshot, record: &Record) {
        warn_of_spec(self.write(&api::allocation(snapshot, record), &snapshot.inventory.shared_devices));
    }

    fn hide(&mut self, id: &AllocationId) {
        warn_of_spec(self.remove(id));
    }

    fn tidy(&mut self) {
        warn_of_spec(self.remove_stale());
    }
}

/// Only containers need the specs, so nothing else fails with them.
fn warn_of_spec(outcome: Result<()>) {
    if let Err(error) = outcome {
        tracing::warn!(cause = ?format!("{error:#}"), "the CDI specs are out of date");
    }
}

fn suggest_root(error: anyhow::Error) -> anyhow::Error {
    let is_denied = |cause: &std::io::Error| {
        matches!(cause.kind(), std::io::ErrorKind::PermissionDenied | std::io::ErrorKind::ReadOnlyFilesystem)
    };
    if error.chain().filter_map(|cause| cause.downcast_ref()).any(is_denied) {
        return output::hint(
            error,
            "run the agent as root, or try it as an ordinary user: gpufence serve --simulate 8",
        );
    }
    error
}

/// Only an answer from the owner of state counts as a sign of life.
async fn feed_watchdog(agent: Agent) {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    loop {
        agent.ping().await;
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(timeout / 4).await;
    }
}

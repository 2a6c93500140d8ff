//! `serve` and `teardown`: assembling the daemon.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};

use super::last_good::LastGood;
use super::{logging, output, shutdown, simulate};
use crate::agent::{self, Agent, Mirror, Snapshot, Starting, blocking};
use crate::api::{self, Api, Heartbeats, Listeners};
use crate::config::Config;
use crate::doctor::report;
use crate::integrations::cdi::Specs;
use crate::model::{AllocationId, Cgroup, Record};
use crate::process::systemd;
use crate::wire;

/// How often the users and groups of `users.limits` that were not found are looked up again.
const LOOKUP_INTERVAL: Duration = Duration::from_secs(3);

#[derive(Args)]
pub(super) struct Settings {
    /// The settings file [default: /etc/gpufence/config.toml, if it is there]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

impl Settings {
    pub(super) fn teardown(&self) -> Result<()> {
        agent::teardown(&Config::load(self.config.as_deref())?)?;
        self.last_good().forget()
    }

    pub(super) fn last_good(&self) -> LastGood {
        LastGood::of(self.config.as_deref())
    }
}

#[derive(Args)]
pub(super) struct Serve {
    #[command(flatten)]
    settings: Settings,
    /// Simulate N GPUs, to try gpufence without any set-up. Only as root does it use real cgroups
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(..=256))]
    simulate: Option<u32>,
    /// Simulate the GPUs of another host, from the file that `doctor --report` wrote there
    #[arg(long, value_name = "FILE", conflicts_with = "simulate")]
    report: Option<PathBuf>,
}

impl Serve {
    pub(super) fn execute(self) -> Result<()> {
        logging::start()?;
        logging::abort_on_panic();
        let last_good = (!self.is_simulated()).then(|| self.settings.last_good());
        self.serve(last_good.as_ref()).inspect_err(|_| match last_good.as_ref().map(LastGood::put_up_guard) {
            Some(Ok(cgroups)) if !cgroups.is_empty() => {
                tracing::warn!(
                    ?cgroups,
                    "the agent cannot start, so it has put up the guard of the last good settings"
                );
            }
            Some(Err(error)) => tracing::error!(cause = ?format!("{error:#}"), "cannot put up the last good guard"),
            _ => {}
        })
    }

    fn serve(&self, last_good: Option<&LastGood>) -> Result<()> {
        let settings = self.load()?;
        let socket = settings.api.socket();
        let (api, heartbeats, address) =
            (Api::new(&settings)?, Heartbeats::new(&settings.scheduler)?, settings.api.listen);
        // A second worker would only be woken, and find nothing to do.
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let (spec_dir, host_root) = (settings.cdi.spec_dir.clone(), settings.gpus.host_root.clone());
        self.report.as_ref().map_or(Ok(()), |file| report::unpack(file, &settings.gpus.host_root))?;
        let starting = Starting::new(settings, runtime.handle().clone()).map_err(suggest_root)?;
        let specs = Specs::new(&spec_dir, &Cgroup::cdi_kind(starting.fence().hierarchy()), &socket, &host_root)?;
        let mirror = starting.fence().is_enforcing().then(|| Box::new(specs) as Box<dyn Mirror>);
        let outcome = runtime.block_on(async {
            let [mut reload, mut terminate, mut interrupt] =
                [signal(SignalKind::hangup())?, signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
            let mut host_stops = signal(SignalKind::from_raw(shutdown::SIGNAL as i32))?;
            Listeners::bind(&socket, address).await?.serve(&api)?;
            let agent = blocking(move || starting.recover(mirror)).await?;
            agent.check_policy(&agent.settings)?;
            if let Some(Err(error)) = last_good.map(|copy| copy.keep(&agent.settings)) {
                tracing::warn!(cause = ?format!("{error:#}"), "a bad settings file and a reboot would lift the guard");
            }
            api.open_for(agent.clone());
            heartbeats.map(|heartbeats| tokio::spawn(heartbeats.run(agent.clone())));
            tokio::spawn(feed_watchdog(agent.clone()));
            sd_notify::notify(&[NotifyState::Ready])?;
            tracing::info!(?socket, cgroup_version = wire::word(agent.fence.version()), "ready");
            // Describing the routes and reading the store have taken megabytes.
            crate::process::give_back_freed_memory();
            if self.is_simulated() {
                simulate::suggest(agent.snapshot().node.inventory().gpus.len(), &socket, agent.fence.is_enforcing())?;
            }
            let (mut applied, mut retries) = (agent.settings.clone(), tokio::time::interval(LOOKUP_INTERVAL));
            retries.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
            loop {
                tokio::select! {
                    _ = reload.recv() => applied = self.reload(&api, &agent).unwrap_or(applied),
                    _ = retries.tick() => agent.look_up_again(&applied),
                    _ = host_stops.recv() => drop(tokio::spawn(shut_down(agent.clone()))),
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
        let mut settings = if self.is_simulated() && file.is_none() { Config::default() } else { Config::load(file)? };
        if let Some(count) = self.simulate {
            simulate::invent_gpus(&mut settings, count)?;
        } else if self.report.is_some() {
            simulate::use_report(&mut settings)?;
        }
        Ok(settings)
    }

    fn is_simulated(&self) -> bool {
        self.simulate.is_some() || self.report.is_some()
    }

    /// Gives the settings that it has taken up. The ledger logs a failure, as the warning that it is.
    fn reload(&self, api: &Api, agent: &Agent) -> Option<Config> {
        let loaded = self.load().inspect(|settings| agent.report_restart_needed(settings));
        match loaded.and_then(|it| agent.check_policy(&it).and_then(|()| api.reload(&it)).map(|()| it)) {
            Ok(settings) => {
                agent.set_policy(&settings);
                agent.report_reload(Ok(()));
                tracing::info!("reloaded clients, certificates, [users], [queue] and [idle]");
                Some(settings)
            }
            Err(error) => {
                agent.report_reload(Err(error));
                None
            }
        }
    }
}

impl Mirror for Specs {
    fn show(&mut self, snapshot: &Snapshot, record: &Record) -> Result<()> {
        self.write(&api::granted_allocation(snapshot, record), &snapshot.node.discovery().shared_devices)
    }

    fn hide(&mut self, id: &AllocationId) -> Result<()> {
        self.remove(id)
    }

    fn remove_stale(&mut self) -> Result<()> {
        Specs::remove_stale(self)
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

/// The signal alone is not believed: one sent by mistake must end no job.
async fn shut_down(agent: Agent) {
    match blocking(systemd::is_shutting_down).await {
        Ok(true) => agent.shut_down(),
        Ok(false) => tracing::warn!("ignoring {}: the host is not shutting down", shutdown::SIGNAL),
        Err(error) => tracing::error!(cause = ?format!("{error:#}"), "cannot tell whether the host is shutting down"),
    }
}

/// Only an answer from the ledger counts as a sign of life.
async fn feed_watchdog(agent: Agent) {
    let Some(timeout) = sd_notify::watchdog_enabled() else { return };
    loop {
        agent.ping().await;
        let _ = sd_notify::notify(&[NotifyState::Watchdog]);
        tokio::time::sleep(timeout / 4).await;
    }
}

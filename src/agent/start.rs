//! Starting: take the locks, recover, and only then serve.

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use procfs::Current;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::driver::Driver;
use super::executor::Executor;
use super::persister::Persister;
use super::publisher::Publisher;
use super::worker::spawn;
use super::{Agent, Mirror, Shared, Snapshot, gpu_name, now, observe, policy};
use crate::config::Config;
use crate::fence::Fence;
use crate::gpu::Hardware;
use crate::ledger::{Event, GpuSettings, Ledger, Settings};
use crate::process;
use crate::store::Archive;

/// The one path that no setting moves: agents with different settings have to meet at it.
const GPU_LOCK: &str = "/run/gpufence/gpus.lock";

/// An agent that owns its state folder, its hierarchy and its GPUs, and has not recovered yet.
pub(crate) struct Starting {
    agent: Agent,
    ledger: Ledger,
    inbox: mpsc::Receiver<Event>,
    locks: Vec<File>,
}

impl Starting {
    pub(crate) fn new(mut settings: Config, runtime: Handle) -> Result<Self> {
        let hardware = Hardware::new(&settings.gpus)?;
        let state_dir = std::path::absolute(settings.state_dir())?;
        settings.state_dir = Some(state_dir.clone());
        let mut locks = vec![lock_state(&state_dir)?];
        let fence = Fence::open(&settings.cgroups, cpus(&settings)?)?;
        if fence.is_enforcing() && hardware.is_real() {
            locks.push(lock_gpus()?);
        }
        let ledger = Ledger::new(ledger_settings(&settings, &fence)?, policy(&settings), now());
        // Above any revision of an earlier run, with nothing to store.
        let revision = now().wall.as_microsecond().max(0) as u64;
        let node_name = match &settings.node.name {
            Some(name) => name.clone(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        let (sender, inbox) = mpsc::channel();
        let shared = Shared {
            archive: Archive::new(&state_dir),
            launch_room: Default::default(),
            events: Default::default(),
            snapshots: watch::Sender::new(Arc::new(Snapshot::new(ledger.node().clone(), Vec::new(), revision))),
            inbox: sender,
            replies: Default::default(),
            runtime,
            settings,
            node_name,
            instance: format!("{:016x}", getrandom::u64()?),
            fence,
            hardware,
        };
        Ok(Self { agent: Agent(Arc::new(shared)), ledger, inbox, locks })
    }

    pub(crate) fn fence(&self) -> &Fence {
        &self.agent.fence
    }

    pub(crate) fn recover(self, mirror: Option<Box<dyn Mirror>>) -> Result<Agent> {
        let Self { agent, ledger, inbox, locks } = self;
        agent.fence.warnings.iter().for_each(|warning| tracing::warn!(code = warning.code, detail = ?warning.detail));
        let (ask_for_poll, polls) = mpsc::channel();
        let mut driver = Driver {
            ledger,
            executor: Executor::new(agent.clone(), ask_for_poll),
            persister: Persister::new(&agent),
            publisher: Publisher::new(agent.clone(), mirror),
        };
        driver.handle(Event::NumbersUsed(driver.persister.last_number()));
        driver.handle(Event::Started(Box::new(observe::gpus::round(&agent, Default::default()))));
        if let Some(cause) = driver.publisher.abort {
            bail!(cause);
        }
        spawn("ledger", move || {
            let _locks = locks;
            driver.run(&inbox);
        });
        agent.runtime.spawn(super::earlier_logs::count(agent.clone()));
        let (for_gpus, for_cgroups) = (agent.clone(), agent.clone());
        spawn("gpu-poll", move || observe::gpus::run(&for_gpus, &polls));
        spawn("cgroup-check", move || observe::cgroups::run(&for_cgroups));
        Ok(agent)
    }
}

/// Removes the agent's cgroups and lifts its guard. It refuses while an agent or a job runs.
pub(crate) fn teardown(settings: &Config) -> Result<()> {
    Fence::open(&settings.cgroups, cpus(settings)?)?.teardown()
}

/// Others may pass through to a launched command's working folder, but not open, and so lock, it.
pub(crate) fn make_state_folder(folder: &Path) -> Result<File> {
    let opened = DirBuilder::new().recursive(true).mode(0o711).create(folder).and_then(|()| File::open(folder));
    opened.with_context(|| format!("cannot use the state folder {}", folder.display()))
}

fn lock_state(folder: &Path) -> Result<File> {
    process::lock(make_state_folder(folder)?, format_args!("the state folder {}", folder.display()))
}

fn lock_gpus() -> Result<File> {
    let opened = Path::new(GPU_LOCK).parent().map_or(Ok(()), std::fs::create_dir_all);
    let opened = opened.and_then(|()| OpenOptions::new().append(true).create(true).mode(0o600).open(GPU_LOCK));
    process::lock(opened.with_context(|| format!("cannot open {GPU_LOCK}"))?, "this host's GPUs")
}

fn cpus(settings: &Config) -> Result<f64> {
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.context("cannot count the cpus")?;
    Ok(settings.node.cpus.unwrap_or(online as f64))
}

fn ledger_settings(settings: &Config, fence: &Fence) -> Result<Settings> {
    let memory_mib = procfs::Meminfo::current().context("cannot read /proc/meminfo")?.mem_total >> 20;
    let (gpus, names) = (&settings.gpus, |names: &[String]| names.iter().map(|name| gpu_name(name)).collect());
    Ok(Settings {
        boot_id: procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?.trim().to_owned(),
        cpus: cpus(settings)?,
        memory_mib: settings.node.memory_mib.map_or(memory_mib, |mib| mib.get().into()),
        grace: Duration::from_secs(settings.grace_seconds.into()),
        poll_interval: settings.cgroups.reconcile_interval(),
        launch_enabled: settings.launch.enabled,
        gpus: GpuSettings {
            enabled: gpus.enabled,
            exclude: names(&gpus.exclude),
            include: names(&gpus.include),
            limit: gpus.limit,
        },
        cgroups: fence.layout(),
    })
}

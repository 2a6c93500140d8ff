//! Starting: take the locks, recover, and only then serve.

use std::fs::{DirBuilder, File, OpenOptions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use procfs::Current;
use tokio::runtime::Handle;
use tokio::sync::watch;

use super::core::{Core, Job, spawn};
use super::{Agent, Mirror, Shared, Snapshot, gpu_name, inspect, monitor, now};
use crate::config::{Config, Gpus, Users};
use crate::fence::{Fence, NewerLabel};
use crate::gpu::Hardware;
use crate::ledger::{Ledger, Offer, Quota, Terms};
use crate::model::Origin;
use crate::process;
use crate::store::{Archive, NewerFormat};

/// The one path that no setting moves: agents with different settings have to meet at it.
const GPU_LOCK: &str = "/run/gpufence/gpus.lock";

/// An agent that owns its state folder, its hierarchy and its GPUs, and has not recovered yet.
pub(crate) struct Starting {
    agent: Agent,
    jobs: mpsc::Receiver<Job>,
    locks: Vec<File>,
}

impl Starting {
    pub(crate) fn new(mut settings: Config, runtime: Handle) -> Result<Self> {
        let terms = terms(&settings)?;
        let hardware = Hardware::new(&settings.gpus)?;
        let state_dir = std::path::absolute(settings.state_dir())?;
        settings.state_dir = Some(state_dir.clone());
        let mut locks = vec![lock_state(&state_dir)?];
        let fence = Fence::open(&settings.cgroups, terms.cpus)?;
        if fence.is_enforcing() && hardware.is_real() {
            locks.push(lock_gpus()?);
        }
        let snapshot = Snapshot {
            ledger: Ledger::new(terms, offer(&settings.gpus), quota(&settings.users)),
            inventory: Arc::default(),
            readings: Arc::default(),
            warnings: Vec::new(),
            repairs: 0,
            // Above any revision of an earlier run, with nothing to store.
            revision: now().wall.as_microsecond().max(0) as u64,
        };
        let node_name = match &settings.node.name {
            Some(name) => name.clone(),
            None => nix::unistd::gethostname()?.to_string_lossy().into_owned(),
        };
        let (sender, jobs) = mpsc::channel();
        let shared = Shared {
            archive: Archive::new(&state_dir),
            events: Default::default(),
            snapshots: watch::Sender::new(Arc::new(snapshot)),
            jobs: sender,
            runtime,
            settings,
            node_name,
            fence,
            hardware,
        };
        Ok(Self { agent: Agent(Arc::new(shared)), jobs, locks })
    }

    pub(crate) fn fence(&self) -> &Fence {
        &self.agent.fence
    }

    pub(crate) fn recover(self, mirror: Option<Box<dyn Mirror>>) -> Result<Agent> {
        let Self { agent, jobs, locks } = self;
        let mut core = Core::new(agent.clone(), mirror);
        agent.hardware.hold_driver(true);
        let inventory = agent.hardware.discover();
        core.take_inventory(inventory.clone());
        match core.open_store() {
            Err(error) if error.is::<NewerFormat>() || error.is::<NewerLabel>() => return Err(error),
            // The labels carry the running jobs until the disk is well again.
            opened => drop(core.report("store", "store_unavailable", opened)),
        }
        agent.fence.tend(&core.inventory.classes)?;
        core.meet_strangers(true)?;
        core.reconcile_all();
        let made = core.ledger.records().filter(|record| record.holds() && record.origin == Origin::Request);
        let limited = agent.fence.limit_cpu(made.filter_map(|record| Some((record.cgroup.as_ref()?, &record.request))));
        core.report("cpu", "limits_unavailable", limited);
        // Attributing processes takes a snapshot with the records, and promoting must wait for the strays.
        agent.snapshots.send_modify(|snapshot| Arc::make_mut(snapshot).ledger = core.ledger.clone());
        let (readings, users) = monitor::read(&agent, &inventory);
        core.take_readings(readings, users);
        core.ledger.restart_leases(now());
        core.settle();
        core.mirror.iter_mut().for_each(|mirror| mirror.tidy());
        agent.fence.warnings.iter().for_each(|warning| tracing::warn!(code = warning.code, detail = ?warning.detail));

        spawn("owner", move || {
            let _locks = locks;
            // A reader that woke on this core would otherwise wait for a whole grant. Only speed depends on it.
            let _ = process::give_way();
            core.run(&jobs);
        });
        let (watcher, inspector) = (agent.clone(), agent.clone());
        spawn("monitor", move || monitor::run(&watcher, inventory));
        spawn("inspector", move || inspect::run(&inspector));
        Ok(agent)
    }
}

/// Removes the agent's cgroups and lifts its guard. It refuses while an agent or a job runs.
pub(crate) fn teardown(settings: &Config) -> Result<()> {
    Fence::open(&settings.cgroups, terms(settings)?.cpus)?.teardown()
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

fn terms(settings: &Config) -> Result<Terms> {
    let online = nix::unistd::sysconf(nix::unistd::SysconfVar::_NPROCESSORS_ONLN)?.context("cannot count the cpus")?;
    let memory_mib = procfs::Meminfo::current().context("cannot read /proc/meminfo")?.mem_total >> 20;
    Ok(Terms {
        boot_id: procfs::sys::kernel::random::boot_id().context("cannot read the boot id")?.trim().to_owned(),
        cpus: settings.node.cpus.unwrap_or(online as f64),
        memory_mib: settings.node.memory_mib.map_or(memory_mib, |mib| mib.get().into()),
        grace: Duration::from_secs(settings.grace_seconds.into()),
    })
}

pub(super) fn offer(gpus: &Gpus) -> Offer {
    Offer {
        enabled: gpus.enabled,
        exclude: gpus.exclude.iter().map(|name| gpu_name(name)).collect(),
        include: gpus.include.iter().map(|name| gpu_name(name)).collect(),
        limit: gpus.limit,
    }
}

pub(super) fn quota(users: &Users) -> Quota {
    let max_time = users.max_seconds.map(|seconds| Duration::from_secs(seconds.get()));
    Quota { max_gpus: users.max_gpus, max_time, min_uid: users.min_uid }
}

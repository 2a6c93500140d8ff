//! Starting a command under a supervisor, and the folders that it leaves.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::{Job, mps};
use crate::agent::{Agent, blocking, cause, unavailable};
use crate::ledger::{LaunchOutcome, wrong_state};
use crate::model::{AllocationId, Code, GPU_MASKS, Launch, LaunchFault, Record, Refusal};
use crate::process::launch::{self, Order, Supervisor};
use crate::process::users::{self, Account};
use crate::process::{identify, short_host_name};

impl Agent {
    /// The most that one user's logs and stored commands take together.
    pub(crate) fn max_user_bytes(&self) -> u64 {
        let tenth_of_disk = || launch::disk_bytes(&self.settings.state_dir()).map_or(u64::MAX, |bytes| bytes / 10);
        self.settings.launch.max_user_mib.map_or_else(tenth_of_disk, |mib| u64::from(mib.get()) << 20)
    }
}

pub(super) fn make_folder(agent: &Agent, record: &Record) -> Result<PathBuf, Refusal> {
    let folder = launch::new_folder(&agent.settings.state_dir(), record);
    launch::make_folder(&folder).map(|()| folder).map_err(|error| unavailable(error.into()))
}

/// After a failure nothing of the command has run, and it may be tried again. A command whose supervisor has died
/// after marking it as started runs even so.
pub(super) async fn start(
    agent: &Agent,
    job: &Job,
    launch: Result<Arc<Launch>, Refusal>,
    may_start: bool,
) -> LaunchOutcome {
    let folder = launch::folder_of(&agent.settings.state_dir(), &job.record).unwrap_or_default();
    if launch::has_started(&folder) {
        return LaunchOutcome::StartedBefore;
    }
    let started = match launch {
        _ if !may_start => Err(LaunchFault::Command(wrong_state(&job.record, "launched in").detail)),
        Ok(launch) => supervise(agent, job, Arc::unwrap_or_clone(launch), folder.clone()).await,
        Err(refusal) if refusal.code == Code::StoreUnavailable => Err(LaunchFault::Host(refusal.detail)),
        Err(refusal) => Err(LaunchFault::Command(refusal.detail)),
    };
    match started {
        Err(fault) if !launch::has_started(&folder) => LaunchOutcome::Failed { fault, has_started: false },
        // Its mark could not be taken back, so it cannot be tried again.
        Err(fault @ LaunchFault::Command(_)) => LaunchOutcome::Failed { fault, has_started: true },
        Ok(()) | Err(LaunchFault::Host(_)) => LaunchOutcome::Started,
    }
}

/// A dry run, for a waiting job that has met a fault of the host. It fails only with such a fault: any other is for
/// the real start to find.
pub(super) async fn check(
    agent: &Agent,
    record: &Record,
    launch: Result<Arc<Launch>, Refusal>,
) -> Result<(), LaunchFault> {
    let (launch, uid) = match (launch, record.submitted()) {
        (Ok(launch), Some(submitted)) => (launch, submitted.uid),
        (Err(refusal), _) if refusal.code == Code::StoreUnavailable => return Err(LaunchFault::Host(refusal.detail)),
        _ => return Ok(()),
    };
    let (account, folder) = (account_with_uid(uid).await.map_err(host_fault)?, agent.settings.state_dir());
    launch::check_room(&folder).map_err(host_fault)?;
    let order = Order { is_dry_run: true, ..order(agent, record, account, Arc::unwrap_or_clone(launch), folder) };
    match Supervisor::start().await.map_err(host_fault)?.order(&order).await {
        Err(fault @ LaunchFault::Host(_)) => Err(fault),
        _ => Ok(()),
    }
}

/// A launch that came with the request runs as the uid which was checked then, whoever has its name by now.
async fn account_for(record: &Record, name: String) -> Result<Account, Refusal> {
    match record.submitted() {
        Some(submitted) => account_with_uid(submitted.uid).await,
        None => blocking(move || users::account_with_uid(users::find_user(&name)?.uid.as_raw())).await,
    }
}

async fn account_with_uid(uid: u32) -> Result<Account, Refusal> {
    match users::recent_account(uid) {
        Some(account) => Ok(account),
        None => blocking(move || users::account_with_uid(uid)).await,
    }
}

/// With nothing of its grant.
fn order(agent: &Agent, record: &Record, account: Account, launch: Launch, folder: PathBuf) -> Order {
    let mut launch = record.complete_launch(launch, &account.name, &short_host_name());
    let max_user_bytes = agent.max_user_bytes().saturating_sub(agent.stored_command_bytes(account.uid));
    launch.env.retain(|name, _| !GPU_MASKS.contains(&name.as_str()));
    Order {
        procs_files: Vec::new(),
        account,
        login: launch.login.take(),
        launch,
        allocation_env: BTreeMap::new(),
        folder,
        max_log_bytes: u64::from(agent.settings.launch.max_log_mib) << 20,
        max_user_bytes,
        ends_with_command: record.request.terms.ends_with_command,
        is_dry_run: false,
    }
}

async fn supervise(agent: &Agent, job: &Job, launch: Launch, folder: PathBuf) -> Result<(), LaunchFault> {
    // The user was known when the launch was accepted.
    let account = account_for(&job.record, launch.user.clone()).await.map_err(host_fault)?;
    mps::give_folder(agent, &job.record, account.uid);
    let join = |pid: u32| {
        let (agent, cgroup) = (agent.clone(), job.cgroup.clone());
        blocking(move || agent.fence.join(&cgroup, identify(pid)?.process))
    };
    if let Some(login) = &launch.login {
        agent.fence.keep_within(&job.cgroup, login.cgroup_limits).map_err(host_fault)?;
    }
    let supervisor = Supervisor::start().await.map_err(host_fault)?;
    let procs_files = if job.cgroup.mock { Vec::new() } else { job.cgroup.procs_files() };
    if job.cgroup.mock {
        join(supervisor.pid).await.map_err(host_fault)?;
    }
    let order =
        Order { procs_files, allocation_env: job.record.env(), ..order(agent, &job.record, account, launch, folder) };
    if let Some(pid) = supervisor.order(&order).await?
        && job.cgroup.mock
    {
        // On mock mounts a child does not inherit its cgroup. It may have ended already.
        let _ = join(pid).await;
    }
    Ok(())
}

fn host_fault(error: impl Into<anyhow::Error>) -> LaunchFault {
    LaunchFault::Host(cause(error.into()))
}

pub(super) fn folders_of(agent: &Agent, ids: &[AllocationId]) -> Vec<PathBuf> {
    let listings = ids.iter().filter_map(|id| fs::read_dir(launch::folders_of(&agent.settings.state_dir(), id)).ok());
    listings.flatten().flatten().map(|entry| entry.path()).collect()
}

pub(super) fn remove_folders(folders: &[PathBuf]) -> Result<()> {
    let remove = |folder: &PathBuf| {
        launch::remove_folder(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
        let _ = folder.parent().map(fs::remove_dir);
        Ok(())
    };
    folders.iter().map(remove).fold(Ok(()), Result::and)
}

//! Starting a command under a supervisor, and the folders that it leaves.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use super::Job;
use crate::agent::{Agent, blocking, failed, unavailable};
use crate::ledger::{LaunchOutcome, wrong_state};
use crate::model::{AllocationId, Code, GPU_MASKS, Launch, Record, Refusal};
use crate::process::identify;
use crate::process::launch::{self, Order, Outcome, RequestedSupervisor};
use crate::process::users::{self, Account};

pub(super) fn make_folder(agent: &Agent, record: &Record) -> Result<PathBuf, Refusal> {
    let folder = launch::new_folder(&agent.settings.state_dir(), record);
    launch::make_folder(&folder).map(|()| folder).map_err(|error| unavailable(error.into()))
}

pub(super) async fn start(
    agent: &Agent,
    job: &Job,
    launch: Result<Arc<Launch>, Refusal>,
    may_start: bool,
    supervisor: Option<RequestedSupervisor>,
) -> LaunchOutcome {
    let folder = launch::folder_of(&agent.settings.state_dir(), &job.record).unwrap_or_default();
    if launch::has_started(&folder) {
        return LaunchOutcome::StartedBefore;
    }
    let started = match may_start {
        true => {
            supervise(agent, job, launch, folder.clone(), supervisor.unwrap_or_else(RequestedSupervisor::new)).await
        }
        false => Err(wrong_state(&job.record, "launched in")),
    };
    started.map_or_else(
        |refusal| LaunchOutcome::Failed { refusal, has_started: launch::has_started(&folder) },
        |()| LaunchOutcome::Started,
    )
}

/// A launch that came with the request runs as the uid which was checked then, whoever has its name by now.
async fn account_for(record: &Record, name: String) -> Result<Account, Refusal> {
    let Some(uid) = record.submitted.as_ref().map(|submitted| submitted.uid) else {
        return blocking(move || users::account(users::find_user(&name)?)).await;
    };
    match users::recent_account(uid) {
        Some(account) => Ok(account),
        None => blocking(move || users::account_with_uid(uid)).await,
    }
}

async fn supervise(
    agent: &Agent,
    job: &Job,
    launch: Result<Arc<Launch>, Refusal>,
    folder: PathBuf,
    supervisor: RequestedSupervisor,
) -> Result<(), Refusal> {
    let mut launch = Arc::unwrap_or_clone(launch?);
    let account = account_for(&job.record, launch.user.clone()).await?;
    let join = |pid: u32| {
        let (agent, cgroup) = (agent.clone(), job.cgroup.clone());
        blocking(move || agent.fence.join(&cgroup, identify(pid)?.process).map_err(failed))
    };
    let supervisor = supervisor.ready().await.map_err(failed)?;
    let procs_files = if job.cgroup.mock { Vec::new() } else { job.cgroup.procs_files() };
    if job.cgroup.mock {
        join(supervisor.pid).await?;
    }
    launch.env.retain(|name, _| !GPU_MASKS.contains(&name.as_str()));
    let max_log_bytes = u64::from(agent.settings.launch.max_log_mib) << 20;
    let order = Order { procs_files, account, launch, allocation_env: job.record.env(), folder, max_log_bytes };
    match supervisor.order(&order).await.map_err(failed)? {
        Outcome::Failed(cause) => return Err(Code::InvalidRequest.because(cause)),
        Outcome::NotFenced(cause) => {
            return Err(Code::EnforcementFailed.because(format!("cannot join {}: {cause}", job.cgroup.path.display())));
        }
        // On mock mounts a child does not inherit its cgroup. It may have ended already.
        Outcome::Running(Some(pid)) if job.cgroup.mock => drop(join(pid).await),
        Outcome::Running(_) => {}
    }
    Ok(())
}

pub(super) fn folders_of(agent: &Agent, ids: &[AllocationId]) -> Vec<PathBuf> {
    let listings = ids.iter().filter_map(|id| fs::read_dir(launch::folders_of(&agent.settings.state_dir(), id)).ok());
    listings.flatten().flatten().map(|entry| entry.path()).collect()
}

pub(super) fn remove_folders(folders: &[PathBuf]) -> Result<()> {
    let remove = |folder: &PathBuf| {
        fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
        let _ = folder.parent().map(fs::remove_dir);
        Ok(())
    };
    folders.iter().map(remove).fold(Ok(()), Result::and)
}

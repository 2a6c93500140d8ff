//! Launching a command inside an allocation, once.

use std::fs;
use std::path::PathBuf;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::core::Core;
use super::{Agent, Caller, Made, blocking, failed, unavailable, wrong_state};
use crate::model::{AllocationId, Code, GPU_MASKS, Launch, Launched, Phase, Record, Refusal, Role};
use crate::process::identify;
use crate::process::launch::{self, Order, Outcome, Waiting};

impl Agent {
    pub(crate) async fn launch(&self, caller: Caller, id: AllocationId, launch: Launch) -> Result<Made, Refusal> {
        if !self.settings.launch.enabled {
            return Err(Code::Forbidden.because("launching is off on this node: set launch.enabled = true"));
        }
        if !matches!(caller.role, Role::Schedule | Role::Admin) {
            return Err(
                Code::Forbidden.because(format!("{} cannot launch: that takes the role schedule", caller.owner))
            );
        }
        launch.check()?;
        let name = launch.user.clone();
        let user = blocking(move || launch::find_user(&name)).await?;
        self.snapshot().ledger.may_act_as(&caller, &[user.uid.as_raw()])?;
        // It goes on if the caller hangs up, so that the allocation is not left busy.
        let agent = self.clone();
        let task = tokio::spawn(async move {
            let digest = hex::encode(Sha256::digest(serde_json::to_vec(&launch).expect("text serialises")));
            let made = agent
                .ask_about(id.clone(), move |core, id, reply| {
                    let begun = core.begin_launch(&caller, id, digest);
                    core.answer(reply, begun);
                })
                .await?;
            if !made.is_new {
                return Ok(made);
            }
            let started = agent.start_command(made.record, launch).await;
            agent
                .ask(move |core, reply| {
                    let made = core.end_launch(&id, started);
                    core.answer(reply, made);
                })
                .await
        });
        task.await.map_err(|error| Code::Internal.because(error.to_string()))?
    }

    async fn start_command(&self, record: Arc<Record>, mut launch: Launch) -> Result<(), Refusal> {
        launch.env.retain(|name, _| !GPU_MASKS.contains(&name.as_str()));
        let (Some(cgroup), Some(launched)) = (record.cgroup.clone(), &record.launch) else {
            return Err(wrong_state(&record, "launched in"));
        };
        let folder = launched.folder.clone();
        let join = |pid: u32| {
            let (agent, cgroup) = (self.clone(), cgroup.clone());
            blocking(move || agent.fence.join(&cgroup, identify(pid)?.process).map_err(failed))
        };
        let supervisor = Waiting::spawn().map_err(failed)?;
        join(supervisor.pid).await?;
        let max_log_bytes = u64::from(self.settings.launch.max_log_mib) << 20;
        match supervisor
            .order(&Order { launch, allocation_env: record.env(), folder, max_log_bytes })
            .await
            .map_err(failed)?
        {
            Outcome::Failed(cause) => return Err(Code::InvalidRequest.because(cause)),
            // On mock mounts a child does not inherit its cgroup. It may have ended already.
            Outcome::Running(Some(pid)) if cgroup.mock => drop(join(pid).await),
            Outcome::Running(_) => {}
        }
        Ok(())
    }

    /// A launched command's folder, for a caller who may read its logs.
    pub(crate) async fn launch_folder(&self, caller: &Caller, id: &AllocationId) -> Result<PathBuf, Refusal> {
        caller.may_allocate()?;
        let record = self.record(id).await?;
        caller.may_manage(&record)?;
        let launched =
            record.launch.as_ref().ok_or_else(|| Code::NotFound.because(format!("nothing was launched in {id}")))?;
        Ok(launched.folder.clone())
    }

    fn launch_folders(&self, id: &AllocationId) -> PathBuf {
        self.settings.state_dir().join("launched").join(id.as_str())
    }
}

impl Core {
    /// Records the launch before anything runs. `is_new` means that the command is still to start.
    fn begin_launch(&mut self, caller: &Caller, id: &AllocationId, digest: String) -> Result<Made, Refusal> {
        let record = self.managed(caller, id)?;
        match &record.launch {
            Some(launched) if launched.digest != digest => {
                return Err(Code::WrongState.because(format!("a different command has been launched in {id}")));
            }
            Some(launched) if launch::has_started(&launched.folder) => return Ok(Made { record, is_new: false }),
            _ if record.phase != Phase::Active => return Err(wrong_state(&record, "launched in")),
            // The agent died before the supervisor had its order.
            Some(_) => {}
            None => {
                // With the store lost, an id can come again, and must not find its namesake's files.
                let folder = self.agent.launch_folders(id).join(record.created_at.as_microsecond().to_string());
                launch::make_folder(&folder).map_err(|error| unavailable(error.into()))?;
                self.ledger.set_launch(id, Some(Launched { digest, folder }));
                self.save().inspect_err(|_| self.ledger.set_launch(id, None))?;
            }
        }
        self.busy.insert(id.clone(), Vec::new());
        Ok(Made { record: self.record(id)?, is_new: true })
    }

    fn end_launch(&mut self, id: &AllocationId, started: Result<(), Refusal>) -> Result<Made, Refusal> {
        let launched = self.ledger.record(id).and_then(|record| record.launch.as_ref());
        if started.is_err() && !launched.is_some_and(|launched| launch::has_started(&launched.folder)) {
            self.ledger.set_launch(id, None);
        }
        let made = started.and_then(|()| self.record(id)).map(|record| Made { record, is_new: true });
        if made.is_ok() {
            tracing::info!(allocation = %id, "launched");
        }
        self.idle(id);
        made
    }

    pub(super) fn remove_launch_folders(&mut self, ids: Vec<AllocationId>) {
        let folders = ids.iter().filter_map(|id| fs::read_dir(self.agent.launch_folders(id)).ok()).flatten().flatten();
        // Listed now: by the time they are removed, the id may be in use again.
        let folders: Vec<PathBuf> = folders.map(|entry| entry.path()).collect();
        if folders.is_empty() {
            return;
        }
        let remove = |folder: &PathBuf| {
            fs::remove_dir_all(folder)
                .map_err(|error| anyhow::anyhow!("cannot remove {}: {error}", folder.display()))?;
            let _ = folder.parent().map(fs::remove_dir);
            anyhow::Ok(())
        };
        self.cleaner.run(
            move |_| folders.iter().map(remove).fold(Ok(()), Result::and),
            |core, removed| {
                core.report("launched", "prune_failed", removed);
            },
        );
    }
}

//! What a submitted job takes over from the process that submits it.

use std::path::PathBuf;

use super::{Agent, Caller};
use crate::model::{CgroupLimits, Code, Launch, Login, Refusal};
use crate::process::surroundings;

impl Agent {
    /// Gives a launch the groups and limits of the calling process, if that is a local one of the user `runs_as`.
    pub(super) fn add_login(&self, launch: &mut Launch, caller: &Caller, runs_as: u32) -> Result<(), Refusal> {
        // A pid of 0 is that of a caller in a pid namespace that the agent cannot see into.
        let Some(pid) = caller.pid.filter(|pid| *pid != 0 && caller.owner.uid() == Some(runs_as)) else {
            return Ok(());
        };
        let read = || {
            let location = self.fence.locate(pid)?;
            let mut cgroup_limits = location.limits()?;
            if let Some(login) = self.limits_before_job(&location.folders())? {
                cgroup_limits.memory_bytes = login.memory_bytes;
            }
            anyhow::Ok(Login { cgroup_limits, ..surroundings::login_of(pid, runs_as)? })
        };
        launch.login = Some(read().map_err(|error| {
            Code::InvalidRequest.because(format!(
                "cannot read the groups and limits of process {pid}, which opened this connection: {error:#}"
            ))
        })?);
        Ok(())
    }

    /// For a process in a job that has a memory limit of its own, the limits of the login that the job came from. A
    /// small job may so submit a large one.
    fn limits_before_job(&self, cgroups: &[PathBuf]) -> anyhow::Result<Option<CgroupLimits>> {
        let snapshot = self.snapshot();
        let job = snapshot.node.allocation_at(cgroups).and_then(|id| snapshot.node.record(id));
        let Some(job) = job.filter(|job| job.request.memory_mib.is_some()) else { return Ok(None) };
        match job.members.first() {
            Some(member) => self.fence.limits_at(&member.homes).map(Some),
            None => Ok(self.archive.open()?.launch_of(job)?.and_then(|it| it.login).map(|it| it.cgroup_limits)),
        }
    }
}

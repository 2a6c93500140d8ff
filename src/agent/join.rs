//! Joining processes to an allocation.

use std::sync::Arc;

use super::core::Core;
use super::{Agent, Caller, failed, wrong_state};
use crate::fence::Location;
use crate::ledger::Ledger;
use crate::model::{AllocationId, Code, Phase, Pinned, Record, Refusal};
use crate::process;

impl Agent {
    pub(crate) async fn join(&self, caller: Caller, id: AllocationId, pid: u32) -> Result<Arc<Record>, Refusal> {
        self.ask_about(id, move |core, id, reply| {
            let checked =
                core.active(&caller, id, "joined").and_then(|record| Ok((record, core.joinable(&caller, pid)?)));
            let (record, process) = match checked {
                Ok(checked) => checked,
                Err(refusal) => return core.answer(reply, Err(refusal)),
            };
            let (ledger, id) = (core.ledger.clone(), id.clone());
            core.mover.run(
                move |agent| move_in(agent, &ledger, &record, process),
                move |core, joined| {
                    let record = joined.and_then(|()| {
                        core.ledger.note_join(&id, process);
                        core.record(&id)
                    });
                    core.answer(reply, record);
                },
            );
        })
        .await
    }
}

impl Core {
    /// An allocation that `caller` manages, if it is active.
    pub(super) fn active(&self, caller: &Caller, id: &AllocationId, what: &str) -> Result<Arc<Record>, Refusal> {
        let record = self.managed(caller, id)?;
        if record.phase == Phase::Active { Ok(record) } else { Err(wrong_state(&record, what)) }
    }

    pub(super) fn joinable(&self, caller: &Caller, pid: u32) -> Result<Pinned, Refusal> {
        let identity = process::identify(pid)?;
        self.ledger.may_act_as(caller, &identity.uids)?;
        Ok(identity.process)
    }
}

/// Refuses a process that is in another allocation. True if it is in this one already.
pub(super) fn check_free(
    ledger: &Ledger,
    pid: u32,
    location: &Location<'_>,
    id: &AllocationId,
) -> Result<bool, Refusal> {
    match ledger.allocation_at(&location.folders()) {
        Some(other) if other != id => {
            Err(Code::WrongState.because(format!("process {pid} is in the allocation {other}")))
        }
        inside => Ok(inside.is_some()),
    }
}

/// Moves a process in, or else leaves it where it was. For the mover.
pub(super) fn move_in(agent: &Agent, ledger: &Ledger, record: &Record, process: Pinned) -> Result<(), Refusal> {
    let cgroup = record.cgroup.as_ref().ok_or_else(|| wrong_state(record, "joined"))?;
    let location = agent.fence.locate(process.pid);
    if check_free(ledger, process.pid, &location, &record.id)? {
        return Ok(());
    }
    agent.fence.join(cgroup, process).map_err(|error| {
        let _ = agent.fence.send_home(cgroup, &location.member(cgroup, process));
        if process::is_alive(process) {
            failed(error)
        } else {
            Code::InvalidRequest.because(format!("process {} has ended", process.pid))
        }
    })
}

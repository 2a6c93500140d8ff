//! Joining a process to an active allocation.

use std::path::PathBuf;
use std::sync::Arc;

use super::calls::check_active;
use super::{Caller, Candidate, Ledger, NodeState, Task};
use crate::model::{AllocationId, Code, Member, ProcessId, Record, Refusal};

/// Members are remembered in case they leave with a GPU open. Beyond this many, the oldest is forgotten.
const MAX_MEMBERS: usize = 1024;

impl Ledger {
    pub(super) fn join(
        &mut self,
        record: Arc<Record>,
        caller: &Caller,
        candidate: Result<Candidate, Refusal>,
    ) -> Result<(), Refusal> {
        check_active(&record, "joined")?;
        let candidate = candidate?;
        self.node.check_joinable(caller, &candidate, &record.id)?;
        self.start_task(&record.id, Task::Join(candidate.process));
        Ok(())
    }

    pub(super) fn finish_join(&mut self, id: &AllocationId, process: ProcessId, joined: Result<(), Refusal>) {
        if let Err(refusal) = joined {
            return self.refuse(id, refusal);
        }
        self.node.records.update(id, |record| {
            record.resources_mut().into_iter().for_each(|resources| resources.had_processes = true);
            if record.members.iter().all(|member| member.process != process) {
                record.members.drain(..(record.members.len() + 1).saturating_sub(MAX_MEMBERS));
                record.members.push(Member { process, homes: Vec::new() });
            }
        });
        self.answer(id, false);
    }
}

impl NodeState {
    pub(super) fn check_joinable(
        &self,
        caller: &Caller,
        candidate: &Candidate,
        id: &AllocationId,
    ) -> Result<(), Refusal> {
        self.may_act_as(caller, &candidate.uids)?;
        self.is_inside(candidate.process.pid, &candidate.cgroups, id).map(drop)
    }

    /// Whether a process in these cgroups is in the allocation already. One in another allocation is refused:
    /// it may have that one's GPUs open.
    pub(crate) fn is_inside(&self, pid: u32, cgroups: &[PathBuf], id: &AllocationId) -> Result<bool, Refusal> {
        match self.allocation_at(cgroups) {
            Some(other) if other != id => {
                Err(Code::WrongState.because(format!("process {pid} is in the allocation {other}")))
            }
            inside => Ok(inside.is_some()),
        }
    }
}

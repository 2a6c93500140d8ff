//! Attaching cgroups that other managers own.

use std::path::Path;
use std::sync::Arc;

use super::core::Core;
use super::{Agent, Caller, failed, wrong_state};
use crate::config::CgroupName;
use crate::fence::{self, Act};
use crate::model::{AllocationId, Attached, Code, Origin, Record, Refusal};
use crate::process;

const MAX_ATTACHED: usize = 16;
const MAX_NAME_BYTES: usize = 512;

impl Agent {
    pub(crate) async fn attach(&self, caller: Caller, id: AllocationId, path: String) -> Result<Arc<Record>, Refusal> {
        caller.may_administer("attach a cgroup")?;
        if !path.is_empty() && path.trim_matches('/').is_empty() {
            return Err(
                Code::Forbidden.because("the root cgroup holds the init process and the agent, and cannot be attached")
            );
        }
        if path.len() > MAX_NAME_BYTES {
            return Err(Code::InvalidRequest.because(format!("path has more than {MAX_NAME_BYTES} bytes")));
        }
        let name: CgroupName = path.parse().map_err(|error| Code::InvalidRequest.because(format!("path: {error}")))?;
        self.ask_about(id, move |core, id, reply| {
            let attached = core.attach(&caller, id, &name).and_then(|()| core.record(id));
            core.answer(reply, attached);
        })
        .await
    }
}

impl Core {
    fn attach(&mut self, caller: &Caller, id: &AllocationId, name: &CgroupName) -> Result<(), Refusal> {
        let record = self.active(caller, id, "attached to")?;
        let before = record.cgroup.clone().filter(|_| record.origin == Origin::Request);
        let before = before.ok_or_else(|| wrong_state(&record, "attached to, being adopted"))?;
        let path = self.agent.fence.folder_of(name);
        let inode = fence::inode(&path)
            .ok_or_else(|| Code::InvalidRequest.because(format!("there is no cgroup {}", path.display())))?;
        let attached = Attached { name: name.to_string(), path, inode };
        let mut after = before.clone();
        if !before.attached.contains(&attached) {
            self.check_attachable(&attached.path, id)?;
            after.attached.retain(|old| old.path != attached.path && fence::is_there(&old.path));
            after.attached.push(attached.clone());
        }
        if after.attached.len() > MAX_ATTACHED {
            return Err(Code::LimitReached.because(format!("an allocation may have {MAX_ATTACHED} attached cgroups")));
        }
        // The label comes first, so that no crash leaves rules that nobody would lift.
        self.ledger.set_cgroup(id, after.clone());
        let (labelled, inventory) = (self.record(id)?, self.inventory.clone());
        let fenced = fence::write_record(&after, &labelled)
            .and_then(|()| fence::restrict(&after, &attached, &record.policy(&inventory.classes), Act::Mend));
        if fenced.is_err() && !before.attached.contains(&attached) {
            let _ = fence::lift(&after, &attached);
            self.ledger.set_cgroup(id, before);
        }
        fenced.map(|_| tracing::info!(allocation = %id, cgroup = ?attached.name, "attached")).map_err(failed)
    }

    pub(super) fn check_attachable(&mut self, path: &Path, id: &AllocationId) -> Result<(), Refusal> {
        let agent = self.agent.clone();
        process::check_all_touchable(&fence::occupants(&agent.fence.bare(path.to_owned())).map_err(failed)?.pids)?;
        let overlap =
            |what: String| Err(Code::WrongState.because(format!("the cgroup {} overlaps {what}", path.display())));
        let overlaps = |other: &Path| path.starts_with(other) || other.starts_with(path);
        if overlaps(agent.fence.hierarchy()) {
            return overlap("the agent's hierarchy".into());
        }
        if let Some(guard) = agent.fence.guards().iter().find(|guard| overlaps(guard)) {
            return overlap(format!("the guard on {}", guard.display()));
        }
        // A restarted service's last allocation may only be waiting to be noticed as empty.
        if let Some(other) = self.ledger.allocation_overlapping(path).cloned() {
            self.look(&other);
        }
        let is_renewal =
            |record: &Record| record.cgroup.iter().flat_map(|cgroup| &cgroup.attached).any(|old| old.path == path);
        match self.ledger.allocation_overlapping(path) {
            Some(other) if other != id || !self.record(id).is_ok_and(|record| is_renewal(&record)) => {
                overlap(format!("the allocation {other}"))
            }
            _ => Ok(()),
        }
    }
}

//! Attaching a cgroup that another manager owns: examine it, put it on the label, and then fence it.
//! In that order, no crash leaves rules that nobody would lift.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::calls::{Step, check_active};
use super::storage::AfterStoring;
use super::{Caller, ExaminedCgroup, Ledger, NodeState, Task, wrong_state};
use crate::model::{AllocationId, Attached, Code, Origin, Record, Refusal};

const MAX_ATTACHED: usize = 16;

impl Ledger {
    pub(super) fn attach(
        &mut self,
        record: Arc<Record>,
        caller: &Caller,
        name: String,
        path: PathBuf,
    ) -> Result<(), Refusal> {
        caller.may_administer("attach a cgroup")?;
        check_active(&record, "attached to")?;
        if record.origin != Origin::Request {
            return Err(wrong_state(&record, "attached to, being adopted"));
        }
        self.start_task(&record.id, Task::ExamineCgroup { name, path });
        Ok(())
    }

    pub(super) fn record_attachment(&mut self, id: &AllocationId, examined: Result<ExaminedCgroup, Refusal>) {
        let before = self.node.record(id).and_then(|record| record.cgroup()).map(|cgroup| cgroup.attached.clone());
        let (before, ExaminedCgroup { cgroup, mut remaining }) = match examined {
            Ok(examined) => (before.unwrap_or_default(), examined),
            Err(refusal) => return self.refuse(id, refusal),
        };
        if !before.contains(&cgroup) {
            if let Err(refusal) = self.node.check_attachable(&cgroup.path, id) {
                // A restarted service's last allocation may only be waiting to be noticed as empty.
                let other = self.node.allocation_overlapping(&cgroup.path).filter(|other| *other != id).cloned();
                if !self.wait_for_endings(id, other.into_iter().collect()) {
                    self.refuse(id, refusal);
                }
                return;
            }
            remaining.retain(|old| old.path != cgroup.path);
            remaining.push(cgroup.clone());
            if remaining.len() > MAX_ATTACHED {
                let detail = format!("an allocation may have {MAX_ATTACHED} attached cgroups");
                return self.refuse(id, Code::LimitReached.because(detail));
            }
            self.set_attached(id, remaining);
        }
        self.store_then(id, AfterStoring::FenceAttached { cgroup, before });
    }

    pub(super) fn fence_attached(
        &mut self,
        id: &AllocationId,
        cgroup: Attached,
        before: Vec<Attached>,
        labelled: Result<(), Refusal>,
    ) {
        let is_new = !before.contains(&cgroup);
        self.work_on(id).step = Step::Attaching(before);
        match labelled {
            Ok(()) => self.start_task(id, Task::Attach { cgroup, is_new }),
            Err(refusal) => self.finish_attach(id, Err(refusal)),
        }
    }

    pub(super) fn finish_attach(&mut self, id: &AllocationId, fenced: Result<(), Refusal>) {
        let Err(refusal) = fenced else {
            self.inform(id, "a cgroup has been attached".into());
            return self.answer(id, false);
        };
        if let Step::Attaching(before) = std::mem::take(&mut self.work_on(id).step) {
            self.set_attached(id, before);
        }
        self.refuse(id, refusal);
    }

    pub(super) fn set_attached(&mut self, id: &AllocationId, attached: Vec<Attached>) {
        self.node.records.update_resources(id, |resources| resources.cgroup.attached = attached);
    }
}

impl NodeState {
    /// No process may be behind two fences. A new cgroup in the place of one of its own is the exception.
    pub(super) fn check_attachable(&self, path: &Path, id: &AllocationId) -> Result<(), Refusal> {
        let refuse =
            |what: String| Err(Code::WrongState.because(format!("the cgroup {} overlaps {what}", path.display())));
        let overlaps = |other: &Path| path.starts_with(other) || other.starts_with(path);
        let layout = &self.settings.cgroups;
        if overlaps(&layout.hierarchy) {
            return refuse("the agent's hierarchy".into());
        }
        if let Some(guard) = layout.guards.iter().find(|guard| overlaps(guard)) {
            return refuse(format!("the guard on {}", guard.display()));
        }
        let own = self.record(id).and_then(|record| record.cgroup());
        let is_renewal = own.is_some_and(|own| own.attached.iter().any(|old| old.path == path));
        match self.allocation_overlapping(path) {
            Some(other) if other != id || !is_renewal => refuse(format!("the allocation {other}")),
            _ => Ok(()),
        }
    }
}

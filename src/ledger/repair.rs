//! Keeping the kernel as the records say: device rules that another program has changed are restored.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{
    AttachedFindings, Effect, Failure, Findings, GuardState, HostEffect, Ledger, Listing, NodeState, Notice, Repair,
    StoreEffect, Subject, Suspects,
};
use crate::model::{AllocationId, DeviceNumber, Origin, Phase, Record, ReleaseReason};

const LIMIT_FAILED: &str = "gpu_memory_limit_failed";

impl Ledger {
    /// The work of one interval. What has failed before is tried again, suspect or not.
    pub(super) fn take_suspects(&mut self, suspects: Suspects) {
        let Suspects { allocations, guards, hierarchy } = suspects;
        let (mut allocations, mut guards) = (BTreeSet::from_iter(allocations), BTreeSet::from_iter(guards));
        let mut must_list = hierarchy || !self.recovery.empty_cgroups.is_empty();
        for (subject, code) in self.node.problems.keys() {
            match subject {
                Subject::Allocation(id, _) => drop(allocations.insert(id.clone())),
                Subject::Guard(guard) => drop(guards.insert(guard.clone())),
                Subject::Node(_) => must_list |= *code == "repair_failed",
            }
        }
        self.effects.push(Effect::Host(HostEffect::PrepareHierarchy));
        self.effects.extend(must_list.then_some(Effect::Host(HostEffect::ListCgroups(Listing::Routine))));
        allocations.iter().for_each(|id| self.repair(id));
        self.effects.extend(guards.into_iter().map(|guard| Effect::Host(HostEffect::RepairGuard(guard))));
        self.effects.extend([Effect::Store(StoreEffect::Open), Effect::Publish(Notice::Retry)]);
        self.look_up_owners();
    }

    pub(super) fn repair_all(&mut self) {
        let ids: Vec<AllocationId> = self.node.records().map(|record| record.id.clone()).collect();
        self.effects.push(Effect::Host(HostEffect::PrepareHierarchy));
        ids.iter().for_each(|id| self.repair(id));
        let guards = self.node.settings.cgroups.guards.iter().cloned();
        self.effects.extend(guards.map(|guard| Effect::Host(HostEffect::RepairGuard(guard))));
    }

    pub(super) fn repair(&mut self, id: &AllocationId) {
        let Some(record) = self.node.record(id).cloned() else { return };
        match (record.phase(), self.work.contains_key(id)) {
            // A crash has left it half made.
            (Phase::Preparing, false) => self.undo(id, None),
            (Phase::Active | Phase::Releasing, _) => {
                self.effects.extend(
                    record.has_hard_limits().then(|| Effect::Host(HostEffect::RepairGpuMemory(record.clone()))),
                );
                self.effects.push(Effect::Host(HostEffect::Repair(record)));
            }
            _ => {}
        }
    }

    /// The job goes on whatever the outcome, and its share is still policed.
    pub(super) fn take_gpu_memory_outcome(&mut self, id: &AllocationId, outcome: Result<bool, Failure>) {
        let Some(cgroup) = self.node.record(id).filter(|record| record.is_fenced()).and_then(|it| it.cgroup()) else {
            return;
        };
        let path = cgroup.path.clone();
        if self.report(Subject::allocation(id), LIMIT_FAILED, outcome) == Some(true) {
            self.note_repair("gpu_memory", Some(id), &path);
        }
    }

    pub(super) fn take_findings(&mut self, id: &AllocationId, findings: Findings) {
        let Some(record) = self.node.record(id).filter(|record| record.is_fenced()).cloned() else { return };
        let path = record.cgroup().map(|cgroup| cgroup.path.clone()).unwrap_or_default();
        match findings.own {
            None if record.phase() == Phase::Active => {
                self.note_repair("cgroup_gone", Some(id), &path);
                self.begin_release(id, ReleaseReason::CgroupGone, None);
            }
            None => {}
            Some(own) => {
                if self.report(Subject::allocation(id), "repair_failed", own.fence) == Some(true) {
                    self.note_repair("fence", Some(id), &path);
                }
                if record.origin == Origin::Adopted {
                    self.widen_adopted(id, &own.opens);
                }
                if own.lacks_label {
                    self.note_repair("label", Some(id), &path);
                }
                if own.lacks_label || self.has_problem(Subject::allocation(id), "label_failed") {
                    self.node.records.touch(id);
                }
            }
        }
        findings.attached.into_iter().for_each(|attached| self.take_attached_findings(&record, attached));
        // Its last process may have left without ending.
        self.observe(id);
    }

    fn take_attached_findings(&mut self, record: &Record, findings: AttachedFindings) {
        let (id, AttachedFindings { cgroup, fence, replaced_by }) = (&record.id, findings);
        if self.report(Subject::Allocation(id.clone(), cgroup.name.clone()), "repair_failed", fence) == Some(true) {
            self.note_repair("attached", Some(id), &cgroup.path);
        }
        let may_follow = record.phase() == Phase::Active && self.node.check_attachable(&cgroup.path, id).is_ok();
        if let Some(inode) = replaced_by.filter(|_| may_follow) {
            self.node.records.update_resources(id, |resources| {
                resources.cgroup.attached.iter_mut().filter(|old| **old == cgroup).for_each(|old| old.inode = inode);
            });
            self.repair(id);
        }
    }

    /// A guard on a cgroup that is not there guards nothing, and may be a typing error.
    pub(super) fn take_guard_outcome(&mut self, guard: PathBuf, outcome: Result<GuardState, Failure>) {
        let Some(state) = self.report(Subject::Guard(guard.clone()), "guard_failed", outcome) else { return };
        if state == GuardState::Repaired {
            self.note_repair("guard", None, &guard);
        }
        let missing =
            || format!("cgroups.guard names {}, which is not there; it is guarded once it is", guard.display());
        let outcome = if state == GuardState::Missing { Err(missing()) } else { Ok(()) };
        self.report(Subject::Guard(guard), "guard_missing", outcome);
    }

    /// An adopted cgroup holds whatever it can open. It never loses a GPU: its processes may have that one open.
    pub(super) fn widen_adopted(&mut self, id: &AllocationId, opens: &BTreeSet<DeviceNumber>) {
        let Some(record) = self.node.record(id) else { return };
        let more: Vec<_> =
            self.node.unheld(record, opens).into_iter().map(|index| self.node.grant(index, None)).collect();
        self.node.records.update(id, |record| {
            let Some(resources) = record.resources_mut() else { return };
            resources.gpus.extend(more);
            resources.gpus.sort_by_key(|grant| grant.index);
            record.request.gpu_ids = Some(record.gpus().iter().map(|grant| grant.id.to_string()).collect());
        });
    }

    pub(super) fn note_repair(&mut self, kind: &'static str, allocation: Option<&AllocationId>, cgroup: &Path) {
        self.node.repairs += 1;
        let repair = Repair { kind, allocation: allocation.cloned(), cgroup: cgroup.to_owned() };
        self.effects.push(Effect::Publish(Notice::Repaired(repair)));
    }
}

impl NodeState {
    /// Whether all of its processes are known to be held to its share. Those in an attached cgroup are not.
    pub(crate) fn enforces_gpu_memory(&self, record: &Record) -> bool {
        record.has_hard_limits()
            && record.gpus().iter().all(|grant| grant.hard_limit.is_some())
            && record.cgroup().is_some_and(|cgroup| cgroup.attached.is_empty())
            && !self.problems.contains_key(&(Subject::allocation(&record.id), LIMIT_FAILED))
    }

    /// The indexes of the GPUs that an adopted cgroup can open and does not hold yet.
    pub(crate) fn unheld(&self, record: &Record, opens: &BTreeSet<DeviceNumber>) -> Vec<usize> {
        let gpus = self.inventory.gpus.iter().map(|known| &known.gpu).enumerate();
        gpus.filter(|(_, gpu)| gpu.devices.iter().any(|device| opens.contains(device)))
            .filter(|(_, gpu)| !record.gpus().iter().any(|grant| grant.id == gpu.id))
            .map(|(index, _)| index)
            .collect()
    }
}

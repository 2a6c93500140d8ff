//! Promises 1 to 4, judged by the model of the kernel: fences, who has each GPU, and signals.

use super::Simulation;
use super::checks::promise;
use crate::ledger::tests::kernel::{HIERARCHY, MEMORY_MIB, node};
use crate::ledger::tests::world::GPUS;
use crate::model::*;

impl Simulation {
    pub(super) fn check_fences(&self) -> Result<(), String> {
        let (node, kernel) = (self.world.ledger.node(), &self.world.kernel);
        for (pid, process) in kernel.processes.iter().filter(|(_, it)| it.cgroup.starts_with(HIERARCHY)) {
            let record = node.allocation_at(std::slice::from_ref(&process.cgroup)).and_then(|id| node.record(id));
            promise!(self, EachProcessHasAnAllocation, record.is_some(), "none has {pid}, in {:?}", process.cgroup);
            let (record, known) = (record.unwrap(), &node.discovery().classes.gpu_nodes);
            let fence = kernel.folders.get(&process.cgroup).and_then(|folder| folder.fence.as_ref());
            let is_held =
                |device: &DeviceNumber| !known.contains(device) || record.devices().any(|held| held == *device);
            let is_tight = fence.is_some_and(|fence| fence.iter().all(is_held));
            promise!(self, NoOtherGpuOpens, is_tight, "{} can open {fence:?}", record.id);
        }
        for record in node.holding().filter(|it| it.phase() == Phase::Active && it.origin == Origin::Request) {
            let (id, cgroup) = (&record.id, record.cgroup().unwrap());
            let fence = kernel.folders.get(&cgroup.path).and_then(|folder| folder.fence.clone());
            promise!(self, ActiveIsFenced, fence == Some(record.devices().collect()), "{id} has the fence {fence:?}");
            if record.has_hard_limits() {
                let limit = kernel.folders[&cgroup.path].gpu_memory;
                promise!(self, HardLimitIsSet, limit == record.request.share_mib, "{id} has the limit {limit:?}");
            }
            for attached in cgroup.attached.iter().filter(|attached| kernel.is_same(attached)) {
                let is_fenced = kernel.folders[&attached.path].fence == fence;
                promise!(self, AttachedIsFenced, is_fenced, "{} of {id} is not fenced", attached.name);
            }
        }
        Ok(())
    }

    /// By device nodes, which are what the kernel fences.
    pub(super) fn check_owners_of_gpus(&self) -> Result<(), String> {
        let all = Vec::from_iter(self.world.ledger.node().records().filter(|record| record.holds()));
        for device in (0..GPUS).map(node) {
            let holders = all.iter().filter(|record| record.devices().any(|held| held == device));
            let granted: Vec<_> = holders.map(|record| (&record.id, record.request.share_mib)).collect();
            if granted.len() > 1 {
                let sum: Option<u64> = granted.iter().map(|(_, share)| *share).sum();
                promise!(self, SharesFit, sum.is_some_and(|sum| sum <= MEMORY_MIB), "{device} is with {granted:?}");
            }
            for (pid, process) in self.world.kernel.processes.iter().filter(|(_, it)| it.open.contains_key(&device)) {
                let (job, is_held) = (&process.job, granted.iter().any(|(id, _)| Some(*id) == process.job.as_ref()));
                promise!(self, OpenGpuIsHeld, is_held, "{device} has been freed while {pid} of {job:?} has it open");
            }
        }
        Ok(())
    }

    /// No process is signalled unless somebody has asked for that, or its allocation has run out.
    pub(super) fn check_signals(&mut self) -> Result<(), String> {
        for (record, is_kill, at) in std::mem::take(&mut self.world.signalled) {
            use ReleaseReason::*;
            let is_ordered = match record.release_reason() {
                Some(LeaseExpired | TimeLimit | OverShare | Drained | Idle | Preempted | Reboot) => true,
                Some(Requeued) => self.control.requeues(&record.id) > 0,
                _ => self.told.was_asked_to_end(&record) == Some(true),
            };
            promise!(self, SignalIsOrdered, is_ordered, "the processes of {} were signalled", record.id);
            let is_due = record.kill_at().is_some_and(|due| !is_kill || due <= at.uptime);
            promise!(self, GraceIsKept, is_due, "the processes of {} were killed within their grace", record.id);
        }
        Ok(())
    }
}

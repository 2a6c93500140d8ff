//! A grant, step by step. A failure at any step undoes them all.
//!
//! 1. Take the GPUs, and check that the cgroup's name is free.
//! 2. Store the intent, so that recovery can undo the rest.
//! 3. Make the cgroup, fence it, and read the fence back. The same for the hard limits of a share.
//! 4. Label it, and move the processes in.
//! 5. Label and store it as active, and only then answer.

use super::calls::Step;
use super::storage::AfterStoring;
use super::{Failure, Ledger, Subject, Task};
use crate::model::{AllocationId, Code, Grant, Member, Record, Refusal, ReleaseReason, Resources, State};

impl Ledger {
    pub(super) fn prepare(&mut self, record: Record, gpus: Vec<Grant>, was_queued: bool) {
        let (id, cgroup) = (record.id.clone(), self.node.settings.cgroups.plan(&record.id, &record.request));
        let resources = Resources { gpus, cgroup, had_processes: false, launch: None };
        self.node.records.put(Record {
            state: State::Preparing { resources, was_queued },
            promised: Vec::new(),
            ..record
        });
        self.work_on(&id).step = Step::Checking;
        self.start_task(&id, Task::Check);
    }

    pub(super) fn store_intent(&mut self, id: &AllocationId, members: Result<Vec<Member>, Refusal>) {
        self.work_on(id).step = Step::Task;
        let had_members = self.node.record(id).is_some_and(|record| !record.members.is_empty());
        match members {
            Ok(members) if had_members && members.is_empty() => {
                self.give_up(id, Code::InvalidRequest.because("the processes in pids have ended"));
            }
            Ok(members) => {
                self.node.records.update(id, |record| record.members = members);
                self.store_then(id, AfterStoring::MakeCgroup);
            }
            Err(refusal) => self.give_up(id, refusal),
        }
    }

    pub(super) fn make_cgroup(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        match stored {
            Ok(()) => self.start_task(id, Task::Make),
            Err(refusal) => self.give_up(id, refusal),
        }
    }

    pub(super) fn limit_gpu_memory(&mut self, id: &AllocationId, made: Result<(), Refusal>) {
        match made.is_ok() && self.node.record(id).is_some_and(|record| record.has_hard_limits()) {
            true => self.start_task(id, Task::LimitGpuMemory),
            false => self.join_members(id, made),
        }
    }

    pub(super) fn join_members(&mut self, id: &AllocationId, made: Result<(), Refusal>) {
        match made {
            Ok(()) => self.start_task(id, Task::JoinMembers),
            Err(refusal) => self.undo(id, Some(refusal)),
        }
    }

    /// A submitted job gets its launch folder now, so that one save stores both the grant and the launch.
    pub(super) fn finish_preparing(&mut self, id: &AllocationId, joined: Result<(), Refusal>) {
        match joined {
            Ok(()) if self.node.record(id).is_some_and(|record| record.submitted.is_some()) => {
                self.start_task(id, Task::MakeLaunchFolder)
            }
            Ok(()) => self.activate(id),
            Err(refusal) => self.undo(id, Some(refusal)),
        }
    }

    pub(super) fn activate(&mut self, id: &AllocationId) {
        let granted_at = self.now;
        self.node.records.update(id, |record| {
            let had_processes = !record.members.is_empty();
            if let State::Preparing { resources, .. } = &record.state {
                record.state =
                    State::Active { resources: Resources { had_processes, ..resources.clone() }, granted_at };
            }
        });
        self.store_then(id, AfterStoring::AnswerGranted);
    }

    pub(super) fn answer_granted(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        if let Err(refusal) = stored {
            // A grant from the queue has no caller.
            let was_queued = self.call_on(id).is_none();
            self.node.records.update(id, |record| {
                if let Some(resources) = record.resources().cloned() {
                    record.state = State::Preparing { resources, was_queued };
                }
            });
            return self.undo(id, Some(refusal));
        }
        let has_launch = self.node.record(id).is_some_and(|record| record.launch().is_some());
        match has_launch && !self.has_callers(id) && !self.is_shutting_down {
            true => self.start_command(id, Ok(())),
            false => self.answer(id, true),
        }
        // Only now can it be preempted.
        self.queue_may_move |= self.node.record(id).is_some_and(|record| record.request.preemptible);
        if self.is_shutting_down {
            self.end_for_shutdown(id);
        }
    }

    /// Takes back a half-made grant. Without a `failure`, a crash has interrupted it.
    pub(super) fn undo(&mut self, id: &AllocationId, failure: Option<Refusal>) {
        self.work_on(id).failure = failure;
        self.start_task(id, Task::Undo);
    }

    /// If processes stay behind in the cgroup, so do its GPUs, until they end.
    pub(super) fn finish_undo(&mut self, id: &AllocationId, is_gone: Result<bool, Failure>) {
        let failure = self.work_on(id).failure.take();
        let is_gone = self.report(Subject::allocation(id), "release_failed", is_gone) == Some(true);
        if !is_gone {
            self.begin_release(id, ReleaseReason::EnforcementFailed, None);
        }
        match failure {
            Some(refusal) => self.give_up(id, refusal),
            None => {
                self.return_gpus(id);
                self.finish(id);
            }
        }
    }

    /// Ends a grant of which nothing is left in the kernel. One from the queue has nobody to tell, so its
    /// record says why. It keeps its place only if the store is to blame.
    fn give_up(&mut self, id: &AllocationId, refusal: Refusal) {
        self.inform(id, format!("a grant failed, and is undone: {refusal}"));
        if self.return_gpus(id) {
            match refusal.code {
                Code::StoreUnavailable => {}
                Code::InvalidRequest => self.begin_release(id, ReleaseReason::Exited, None),
                _ => {
                    let detail = format!("Its turn came, but the grant failed: {refusal}.");
                    self.begin_release_because(id, ReleaseReason::EnforcementFailed, None, Some(detail));
                }
            }
        }
        self.refuse(id, refusal);
    }

    /// Takes a preparing record back to the queue, which gives `true`, or to never having been.
    fn return_gpus(&mut self, id: &AllocationId) -> bool {
        let Some(&State::Preparing { was_queued, .. }) = self.node.record(id).map(|record| &record.state) else {
            return false;
        };
        if was_queued {
            self.node.records.update(id, |record| record.state = State::Queued);
        } else {
            self.node.records.delete(id);
        }
        self.queue_may_move = true;
        was_queued
    }
}

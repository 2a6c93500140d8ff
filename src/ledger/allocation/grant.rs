//! A grant, step by step. A failure at any step undoes them all.
//!
//! 1. Take the GPUs, and check that the cgroup's name is free.
//! 2. Store the intent, so that recovery can undo the rest.
//! 3. Make the cgroup, fence it, and read the fence back. The same for the hard limits of a share.
//! 4. Label it, and move the processes in.
//! 5. Label and store it as active. Only then start its command, if it has one, and answer.

use super::{Allocations, Stage};
use crate::ledger::{Failure, Task};
use crate::model::{
    AllocationId, Blocker, Cause, Code, Ending, Grant, Member, Phase, Record, Refusal, Resources, State,
};

impl Allocations<'_> {
    /// Enters a record that nobody waits for an answer about: a job's next member, or a member's next attempt.
    pub(in crate::ledger) fn open(&mut self, record: Record) {
        // Its job may have been submitted in an earlier boot.
        self.records.put(Record { boot_id: self.settings.boot_id.clone(), ..record });
    }

    /// Stores a new request, and then answers. An array comes without a record.
    pub(in crate::ledger) fn enqueue(&mut self, id: &AllocationId, record: Option<Record>) {
        if let Some(record) = record {
            self.records.put(record);
        }
        self.store(id, Stage::StoringRequest);
    }

    /// The first answer may have been lost with an agent that died before its sync. So a job's repeat waits for one.
    pub(in crate::ledger) fn answer_repeat(&mut self, id: &AllocationId) {
        let has_started = |record: &Record| record.launch().is_some_and(|launch| launch.has_started);
        if self.records.get(id).is_none_or(|record| record.attempt.is_some() && !has_started(record)) {
            self.await_sync_of_saved(id, Stage::SyncingRepeat)
        } else {
            self.answer(id, false)
        }
    }

    pub(super) fn on_request_stored(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        match stored {
            Ok(()) => self.answer(id, true),
            Err(refusal) => {
                // A job that has ended at once, and has been written, is the store's by now. It never runs anyway.
                let has_ended = self.records.get(id).is_some_and(|record| record.phase() == Phase::Released);
                if !(has_ended && self.storage.has_saved_job(id)) {
                    self.records.delete(id);
                }
                self.refuse(id, refusal);
            }
        }
    }

    pub(in crate::ledger) fn grant(&mut self, record: Record, gpus: Vec<Grant>) {
        let (id, was_queued) = (record.id.clone(), self.records.get(&record.id).is_some());
        let cgroup = match record.submitted() {
            Some(_) => self.settings.cgroups.plan_submitted(&id, &record.request),
            None => self.settings.cgroups.plan(&id, &record.request),
        };
        let resources = Resources::new(gpus, cgroup);
        self.records.put(Record { state: State::Preparing { resources, was_queued }, ..record });
        self.start_task(&id, Stage::Checking, Task::Check);
    }

    pub(super) fn on_checked(&mut self, id: &AllocationId, members: Result<Vec<Member>, Refusal>) {
        let had_members = self.records.get(id).is_some_and(|record| !record.members.is_empty());
        match members {
            Ok(members) if had_members && members.is_empty() => {
                self.give_up(id, Code::InvalidRequest.because("the processes in pids have ended"));
            }
            Ok(members) => {
                self.records.update(id, |record| record.members = members);
                self.store(id, Stage::StoringIntent);
            }
            Err(refusal) => self.give_up(id, refusal),
        }
    }

    pub(super) fn on_intent_stored(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        match stored {
            Ok(()) => self.start_task(id, Stage::MakingCgroup, Task::Make),
            Err(refusal) => self.give_up(id, refusal),
        }
    }

    pub(super) fn on_cgroup_made(&mut self, id: &AllocationId, made: Result<(), Refusal>) {
        if made.is_ok() && self.records.get(id).is_some_and(|record| record.has_hard_limits()) {
            self.start_task(id, Stage::LimitingGpuMemory, Task::LimitGpuMemory);
        } else {
            self.on_fenced(id, made);
        }
    }

    pub(super) fn on_fenced(&mut self, id: &AllocationId, fenced: Result<(), Refusal>) {
        match fenced {
            Ok(()) => self.start_task(id, Stage::JoiningMembers, Task::JoinMembers),
            Err(refusal) => self.undo(id, Some(refusal)),
        }
    }

    /// A submitted job gets its launch folder now, so that one save stores both the grant and the launch.
    pub(super) fn on_members_joined(&mut self, id: &AllocationId, joined: Result<(), Refusal>) {
        match joined {
            Ok(()) if self.records.get(id).is_some_and(|record| record.submitted().is_some()) => {
                self.start_task(id, Stage::MakingLaunchFolder, Task::MakeLaunchFolder)
            }
            Ok(()) => self.activate(id),
            Err(refusal) => self.undo(id, Some(refusal)),
        }
    }

    pub(super) fn activate(&mut self, id: &AllocationId) {
        let granted_at = self.now;
        self.records.update(id, |record| {
            if let State::Preparing { resources, .. } = &record.state {
                let resources = Resources { had_processes: !record.members.is_empty(), ..resources.clone() };
                record.state = State::Active { resources, granted_at };
            }
        });
        self.store(id, Stage::StoringGrant);
    }

    pub(super) fn on_grant_stored(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        if let Err(refusal) = stored {
            // A grant from the queue has no caller.
            let was_queued = self.work.call(id).is_none();
            self.records.update(id, |record| {
                if let Some(resources) = record.resources().cloned() {
                    record.state = State::Preparing { resources, was_queued };
                }
            });
            return self.undo(id, Some(refusal));
        }
        if self.work.is_shutting_down {
            self.end_for_shutdown(id);
        }
        if self.records.get(id).is_some_and(|record| record.submitted().is_some()) {
            self.on_launch_stored(id, Ok(()));
        } else {
            self.answer(id, true);
        }
    }

    /// Takes back a half-made grant. Without a `failure`, a crash has interrupted it.
    pub(super) fn undo(&mut self, id: &AllocationId, failure: Option<Refusal>) {
        self.start_task(id, Stage::Undoing(failure), Task::Undo);
    }

    /// If processes stay behind in the cgroup, so do its GPUs, until they end.
    pub(super) fn on_undone(&mut self, id: &AllocationId, failure: Option<Refusal>, is_gone: Result<bool, Failure>) {
        if self.report(id, "release_failed", is_gone) != Some(true) {
            self.end(id, Cause::GrantFailed, None);
        }
        match failure {
            Some(refusal) => self.give_up(id, refusal),
            None => {
                self.return_gpus(id, None);
                self.finish(id);
            }
        }
    }

    /// Ends a grant of which nothing is left in the kernel. A submitted job waits until the host is well. Any other
    /// from the queue has nobody to tell, so its record says why. That keeps its place only if the store is to blame.
    fn give_up(&mut self, id: &AllocationId, refusal: Refusal) {
        self.out.log(id, format!("a grant failed, and is undone: {refusal}"));
        if self.records.get(id).is_some_and(|record| record.awaits_launch()) {
            self.return_gpus(id, Some(Blocker::Host(refusal.detail.as_str().into())));
        } else if self.return_gpus(id, None) {
            match refusal.code {
                Code::StoreUnavailable => {}
                Code::InvalidRequest => self.end(id, Cause::Exited, None),
                _ => {
                    let detail = format!("Its turn came, but the grant failed: {refusal}.");
                    self.begin_ending(id, Ending::new(Cause::GrantFailed, self.now).with_detail(detail), None);
                }
            }
        }
        self.refuse(id, refusal);
    }

    /// Takes a preparing record back to the queue, which gives `true`, or to never having been.
    fn return_gpus(&mut self, id: &AllocationId, blocker: Option<Blocker>) -> bool {
        let Some(&State::Preparing { was_queued, .. }) = self.records.get(id).map(|record| &record.state) else {
            return false;
        };
        if was_queued {
            self.records.update(id, |record| record.state = State::queued(blocker));
        } else {
            self.records.delete(id);
        }
        was_queued
    }
}

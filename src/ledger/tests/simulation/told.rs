//! Promises 4, 5 and 7: what callers have been told stands, and an allocation ends only for a true reason.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::checks::promise;
use super::{Loss, Simulation, member_of};
use crate::ledger::*;
use crate::model::*;

#[derive(Default)]
pub(super) struct Told {
    /// Each allocation as callers last saw it.
    pub records: BTreeMap<AllocationId, Arc<Record>>,
    unanswered: BTreeMap<Ticket, Call>,
    /// Those whose request has been answered with yes.
    accepted: BTreeSet<AllocationId>,
    /// Those whose request was refused after all. A failing store keeps them for a while.
    pub refused: BTreeSet<AllocationId>,
    /// The jobs, members and plain allocations that a caller has asked to end, and whether to kill.
    asked_to_end: BTreeMap<AllocationId, bool>,
    /// Those whose cgroup has gone behind the back of the agent that now runs.
    pub removed: BTreeSet<AllocationId>,
    /// Those that the store had as holding GPUs, or as waiting for a process, when the host went down.
    pub rebooted: BTreeSet<AllocationId>,
}

impl Told {
    pub(super) fn note_call(&mut self, call: &Call) {
        let kills = match &call.command {
            Command::Release { grace, .. } => Some(grace.is_some()),
            Command::Cancel { .. } => Some(true),
            _ => None,
        };
        if let Some(kills) = kills {
            *self.asked_to_end.entry(member_of(&call.id)).or_default() |= kills;
        }
        self.unanswered.insert(call.ticket, call.clone());
    }

    /// The calls that the agent which now runs still has to answer.
    pub(super) fn unanswered_calls(&self) -> Vec<&AllocationId> {
        self.unanswered.values().map(|call| &call.id).collect()
    }

    pub(super) fn note_crash(&mut self) {
        self.unanswered.clear();
        self.refused.clear();
    }

    /// `Some(true)` if its processes were to be ended too.
    pub(super) fn was_asked_to_end(&self, record: &Record) -> Option<bool> {
        let member = member_of(&record.id);
        let array = split_member_id(&member).map(|(array, _)| array);
        [Some(member), array].into_iter().filter_map(|id| self.asked_to_end.get(&id?).copied()).max()
    }
}

impl Simulation {
    /// Readers may have seen a job while it was being stored. Its refusal may have gone with the agent.
    pub(super) fn forget_refused_jobs(&mut self) {
        let (told, saved) = (&mut self.told, &self.world.store.saved);
        for Call { id, command, .. } in told.unanswered.values().filter(|call| !told.accepted.contains(&call.id)) {
            let is_job = matches!(command, Command::Allocate(new) | Command::Submit(new) if new.is_job());
            let is_undone = |seen: &Arc<Record>| {
                seen.public_phase() == Phase::Queued
                    && saved.records.get(id).is_none_or(|it| it.created_at != seen.created_at)
            };
            if is_job && told.records.get(id).is_some_and(is_undone) {
                told.records.remove(id);
            }
        }
    }

    /// Callers go on from what the store or a label has kept. That is never less than they knew, but for a `loss`.
    pub(super) fn forget_lost_records(&mut self, loss: Loss) {
        for (id, told) in self.told.records.clone() {
            let (stored, kernel) = (self.world.store.saved.records.get(&id).cloned(), &self.world.kernel);
            let has_cgroup = |record: &Record| record.cgroup().is_some_and(|it| kernel.folders.contains_key(&it.path));
            if told.is_fenced() && has_cgroup(&told) && !self.world.stale_labels.contains(&id) {
                continue;
            }
            let label = kernel.folders.values().filter_map(|folder| folder.label.as_ref()).find(|it| it.id == id);
            let kept = label.cloned().map(Arc::new).into_iter().chain(stored.clone());
            let kept = kept.filter(|kept| kept.created_at == told.created_at).max_by_key(|kept| kept.edition);
            if kept.as_ref().is_some_and(|kept| kept.edition >= told.edition) && loss != Loss::Store {
                continue;
            }
            if kept.as_ref().is_some_and(|kept| kept.is_fenced() && !has_cgroup(kept)) {
                self.told.removed.insert(id.clone());
            }
            self.note_loss_of(&id);
            match kept.filter(|kept| kept.is_public() && (stored.is_some() || kept.is_fenced())) {
                Some(kept) => drop(self.told.records.insert(id, kept)),
                None => drop(self.told.records.remove(&id)),
            }
        }
        let (saved, told) = (&self.world.store.saved, &mut self.told);
        told.accepted.retain(|id| told.records.contains_key(id) || saved.jobs.contains_key(id));
    }

    /// Gives the calls that have been answered with yes.
    pub(super) fn check_replies(&mut self) -> Result<Vec<(Call, Answer)>, String> {
        let mut answered = Vec::new();
        for (ticket, reply) in std::mem::take(&mut self.world.replies) {
            let Some(call) = self.told.unanswered.remove(&ticket) else { continue };
            match reply {
                Ok(answer) => {
                    self.check_answer(&call, &answer)?;
                    answered.push((call, answer));
                }
                Err(refusal) => self.check_refusal(&call, &refusal)?,
            }
        }
        Ok(answered)
    }

    fn check_answer(&mut self, Call { id, command, caller, .. }: &Call, answer: &Answer) -> Result<(), String> {
        let job = self.job(id);
        let record = self.record(id).or(job.as_ref().map(|job| &job.template)).cloned();
        if let Some(record) = record.as_ref().filter(|_| caller.role == Role::User) {
            let is_owner = record.owner.as_ref().and_then(Owner::uid) == caller.owner.uid();
            promise!(self, OnlyOwnersManage, is_owner, "{} has had its way with {id}", caller.owner);
        }
        match command {
            Command::Allocate(new) | Command::Submit(new) => {
                let is_new = matches!(answer, Answer::Allocation { is_new: true, .. } | Answer::Job { is_new: true });
                self.told.refused.remove(id);
                if !self.told.accepted.insert(id.clone()) {
                    promise!(self, RepeatIsHarmless, !is_new, "a repeat has made {id} a second time");
                }
                let saved = &self.world.store.saved;
                let is_stored = !is_new || saved.records.contains_key(id) || saved.jobs.contains_key(id);
                let is_same = record.is_some_and(|record| *record.request == new.request);
                promise!(self, AnswerIsStored, is_stored && is_same, "{id} is not stored, or has another request");
            }
            Command::Release { .. } => {
                let is_ending = record.is_none_or(|record| record.phase() >= Phase::Releasing);
                promise!(self, ReleaseStands, is_ending, "the release of {id} was answered, and taken back");
            }
            _ => {}
        }
        Ok(())
    }

    fn check_refusal(&mut self, Call { id, command, caller, .. }: &Call, refusal: &Refusal) -> Result<(), String> {
        let (Command::Allocate(new) | Command::Submit(new)) = command else { return Ok(()) };
        let is_its = |old: &Record| *old.request == new.request && caller.owns(old);
        if !self.told.accepted.contains(id) {
            // Readers may have seen it while it was being stored.
            if self.told.records.get(id).is_some_and(|old| is_its(old) && self.run_of(old).is_none()) {
                self.told.records.remove(id);
            }
            if self.world.ledger.node().record(id).is_none() && refusal.code == Code::StoreUnavailable {
                self.told.refused.insert(id.clone());
            }
            self.world.announced.retain(|(seen, _)| seen.id != *id || !is_its(seen));
            return Ok(());
        }
        let is_repeat = match (command, self.job(id)) {
            (Command::Submit(_), Some(job)) => is_its(&job.template) && job.indexes == new.indexes,
            _ => self.record(id).is_some_and(|old| is_its(old) && old.phase() != Phase::Released),
        };
        // A job's repeat waits for a sync, and that of a job that has ended needs the store.
        if is_repeat && !(refusal.code == Code::StoreUnavailable && new.is_job()) {
            promise!(self, RepeatIsHarmless, false, "a repeat of {id} got: {refusal}");
        }
        Ok(())
    }

    pub(super) fn check_announcements(&mut self) -> Result<(), String> {
        std::mem::take(&mut self.world.announced).into_iter().try_for_each(|(record, at)| self.see(record, at))
    }

    /// Against all that the ledger and the store have now.
    pub(super) fn check_what_was_told(&mut self) -> Result<(), String> {
        for (id, told) in &self.told.records {
            let is_kept = self.record(id).is_some_and(|now| now.created_at == told.created_at);
            promise!(self, NothingIsLost, is_kept, "{id} was {}, and is lost", told.public_phase());
            self.check_end_stands(told, self.record(id).unwrap())?;
        }
        let (node, saved) = (self.world.ledger.node(), &self.world.store.saved);
        let stored = saved.records.values().filter(|it| it.phase() == Phase::Released && node.record(&it.id).is_none());
        let stored = stored.filter(|record| !self.told.refused.contains(&record.id));
        let is_news = |now: &&Arc<Record>| self.told.records.get(&now.id).is_none_or(|told| !Arc::ptr_eq(told, now));
        for record in Vec::from_iter(stored.chain(node.records()).filter(is_news).cloned()) {
            self.see(record, self.world.true_time())?;
        }
        Ok(())
    }

    fn see(&mut self, now: Arc<Record>, at: Duration) -> Result<(), String> {
        let (id, phase) = (&now.id, now.public_phase());
        let told = self.told.records.get(id).filter(|told| told.created_at == now.created_at).cloned();
        if told.is_none() && (!now.is_public() || self.told.records.contains_key(id)) {
            return Ok(());
        }
        if let Some(told) = &told {
            let before = told.public_phase();
            promise!(self, StateNeverGoesBack, phase >= before, "{id} was {before}, and is {phase} again");
            self.check_end_stands(told, &now)?;
            if before != Phase::Queued && now.is_fenced() && now.origin != Origin::Adopted {
                promise!(self, GpusStay, told.devices().eq(now.devices()), "{id} has other GPUs than it was given");
            }
        }
        let earlier_reason = told.as_ref().and_then(|told| told.release_reason());
        if let Some(reason) = now.release_reason().filter(|it| phase > Phase::Active && Some(*it) != earlier_reason) {
            let is_true = self.is_true_reason(&now, reason, told.as_deref());
            promise!(self, ReasonIsTrue, is_true, "{id} is said to have ended as {reason:?}");
            if reason != ReleaseReason::Exited {
                promise!(self, EndingIsExplained, now.release_detail().is_some(), "nothing says why {id} has ended");
            }
        }
        self.check_ending_times(&now, told.as_deref())?;
        if phase == Phase::Active && told.as_ref().is_none_or(|told| told.public_phase() == Phase::Queued) {
            self.note_active(&now, at);
        }
        if phase == Phase::Released && told.is_none_or(|told| told.phase() != Phase::Released) {
            self.check_outcome(&now)?;
            self.note_released(&now, at);
        }
        self.told.records.insert(now.id.clone(), now);
        Ok(())
    }

    fn check_end_stands(&self, told: &Record, now: &Record) -> Result<(), String> {
        if told.phase() == Phase::Released {
            let [was, is] = [told, now].map(|record| (record.outcome(), record.exit_code(), record.release_reason()));
            promise!(self, EndStands, was == is, "{} had ended as {was:?}, and now as {is:?}", told.id);
        }
        Ok(())
    }

    fn is_true_reason(&self, now: &Record, reason: ReleaseReason, told: Option<&Record>) -> bool {
        let request = &now.request;
        match reason {
            ReleaseReason::Requested => self.told.was_asked_to_end(now).is_some(),
            ReleaseReason::Exited => {
                request.release_when_empty || now.launch().is_some() || now.tie.is_some() || !request.pids.is_empty()
            }
            ReleaseReason::LeaseExpired => request.lease_seconds.is_some(),
            ReleaseReason::TimeLimit => now.time_limit.is_some(),
            ReleaseReason::OverShare => request.share_mib.is_some(),
            ReleaseReason::CgroupGone => self.told.removed.contains(&now.id),
            ReleaseReason::Reboot => self.step.reboots || self.told.rebooted.contains(&now.id),
            ReleaseReason::EnforcementFailed => told.is_none_or(|told| !told.is_fenced()),
            ReleaseReason::DependencyFailed => self.has_failed_dependency(now),
            ReleaseReason::LaunchFailed => now.submitted().is_some(),
            ReleaseReason::Drained => self.step.drains,
            ReleaseReason::Idle => self.step.ends_idle,
            ReleaseReason::Preempted => request.preemptible,
            ReleaseReason::Requeued => self.control.requeues(&now.id) > 0,
            ReleaseReason::Other => false,
        }
    }
}

impl NewRequest {
    pub(super) fn is_job(&self) -> bool {
        self.launch.is_some() || self.request.dependencies().next().is_some()
    }
}

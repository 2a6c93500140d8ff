//! New requests: granted now, queued or refused.

use std::sync::Arc;
use std::time::Duration;

use super::change::only_lower;
use super::storage::AfterStoring;
use super::{Application, Caller, Candidate, Ledger, Subject};
use crate::model::{
    AllocationId, Code, Grant, Member, Phase, Policy, Record, Refusal, ReleaseReason, Role, Submitted, WaitReason,
};

impl Ledger {
    /// A request under an id that is taken is accepted only if it is the same request again.
    pub(super) fn repeat(
        &mut self,
        record: &Record,
        caller: &Caller,
        application: &Application,
    ) -> Result<(), Refusal> {
        let digests =
            (record.submitted.as_ref().map(|it| &it.digest), application.launch.as_ref().map(|it| &it.digest));
        let cause = if record.phase() == Phase::Released {
            "has been released"
        } else if !caller.owns(record) {
            "belongs to somebody else"
        } else if record.request != application.request || digests.0 != digests.1 {
            "was made by a different request"
        } else {
            self.answer(&record.id, false);
            return Ok(());
        };
        Err(Code::IdInUse
            .because(format!("the allocation {} exists already, and {cause}; choose another id", record.id)))
    }

    pub(super) fn admit(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        application: &Application,
    ) -> Result<(), Refusal> {
        if self.is_shutting_down {
            return Err(Code::NotReady.because("the host is shutting down; ask again once it is back"));
        }
        if self.look_up_dependencies(id, &application.request) {
            return Ok(());
        }
        let (waits_for, failed_dependency) = self.sort_dependencies(id, &application.request)?;
        let record = Record { waits_for, ..self.new_record(id, caller, application)? };
        self.node.check_satisfiable(&record)?;
        self.node.check_limits(&record)?;
        let may_wait = record.request.queue || !record.request.after.is_empty();
        match self.grant_now(&record) {
            Ok(gpus) if failed_dependency.is_none() => self.prepare(record, gpus, false),
            Err(refusal) if !may_wait => {
                let holders = self.node.records.holders.values().flat_map(|holders| holders.keys().cloned());
                return if self.wait_for_endings(id, holders.collect()) { Ok(()) } else { Err(refusal) };
            }
            _ => {
                self.node.check_room_to_wait(&record)?;
                self.node.records.put(record);
                if failed_dependency.is_some() {
                    self.begin_release_because(id, ReleaseReason::DependencyFailed, None, failed_dependency);
                }
                self.store_then(id, AfterStoring::AnswerQueued);
            }
        }
        self.storage
            .unsaved_launches
            .extend(application.launch.as_ref().map(|order| (id.clone(), order.launch.clone())));
        Ok(())
    }

    fn new_record(&self, id: &AllocationId, caller: &Caller, application: &Application) -> Result<Record, Refusal> {
        let Application { request, command, launch, gpu_names, processes } = application;
        launch.as_ref().map_or(Ok(()), |order| self.check_submission(caller, order))?;
        let (node, processes, limited) = (&self.node, processes.clone()?, caller.role == Role::User);
        if let Some(inside) = node.allocation_at(&processes.caller_cgroups).filter(|_| limited) {
            let detail =
                format!("you are inside the job {inside}, and a job cannot ask for more GPUs; ask from outside it");
            return Err(Code::Forbidden.because(detail));
        }
        if limited && request.priority > Some(0) {
            return Err(only_lower(0));
        }
        let may_join = |candidate: &Candidate| node.check_joinable(caller, candidate, id).map(|()| candidate.process);
        let mut members = processes.members.iter().map(may_join).collect::<Result<Vec<_>, _>>()?;
        members.sort();
        members.dedup();
        Ok(Record {
            serial: node.records.last_serial + 1,
            owner: Some(caller.owner.clone()),
            limited,
            tie: processes.tie.as_ref().map(may_join).transpose()?,
            wanted: gpu_names.as_deref().map(|names| node.resolve_all(names)).transpose()?,
            members: members.into_iter().map(|process| Member { process, homes: Vec::new() }).collect(),
            time_limit: request
                .time_limit_seconds
                .map(Duration::from_secs)
                .or(node.policy.max_time_of(&caller.owner).filter(|_| limited)),
            priority: request.priority.unwrap_or(0),
            command: command.clone(),
            submitted: launch.as_ref().map(|order| Submitted { digest: order.digest.clone(), uid: order.uid }),
            lease_ends: request.lease_seconds.map(|seconds| self.now.plus(Duration::from_secs(seconds))),
            ..Record::new(id.clone(), request.clone(), &node.settings.boot_id, self.now)
        })
    }

    fn grant_now(&self, record: &Record) -> Result<Vec<Grant>, Refusal> {
        if let Some(cause) = &self.recovery.listing_failure {
            return Err(Code::EnforcementFailed.because(format!("no GPU can be granted while {cause}")));
        }
        self.try_newcomer(record).map_err(|waiting| match waiting.reason {
            WaitReason::Limit => Code::LimitReached.because(waiting.detail),
            _ => Code::InsufficientGpus.because(waiting.detail),
        })
    }

    pub(super) fn answer_queued(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        match stored {
            Ok(()) => {
                // It may have taken the place of one whose claim kept others back, or others may have to end for it.
                self.queue_may_move |= self.node.policy.backfill || self.can_end_any();
                self.answer(id, true);
            }
            Err(refusal) => {
                self.node.records.delete(id);
                self.refuse(id, refusal);
            }
        }
    }

    /// It applies to grants from now on.
    pub(super) fn set_policy(&mut self, policy: Policy) {
        let unmatched: Vec<String> = policy
            .unmatched()
            .map(|entry| format!("{} {:?}", if entry.is_group { "group" } else { "user" }, entry.name))
            .collect();
        let problem = format!(
            "users.limits or idle.exempt names the {}, which the name service does not know",
            unmatched.join(" and the ")
        );
        self.report(
            Subject::Node("settings"),
            "limits_unmatched",
            if unmatched.is_empty() { Ok(()) } else { Err(problem) },
        );
        // A warning that spoke of no end is no notice of one.
        if policy.idle.releases != self.node.policy.idle.releases {
            self.idle_warnings.clear();
        }
        (self.node.policy, self.queue_may_move) = (Arc::new(policy), true);
    }
}

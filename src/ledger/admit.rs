//! New requests: granted now, queued or refused.

use std::time::Duration;

use super::storage::AfterStoring;
use super::{Application, Caller, Candidate, Ledger, NodeState, UserLimits};
use crate::model::{AllocationId, Code, Grant, Member, Phase, Record, Refusal, Request, Role};

const MAX_LIVE: usize = 4096;
const MAX_LIVE_PER_USER: usize = 256;

impl Ledger {
    /// A request under an id that is taken is accepted only if it is the same request again.
    pub(super) fn repeat(&mut self, record: &Record, caller: &Caller, request: &Request) -> Result<(), Refusal> {
        let cause = if record.phase() == Phase::Released {
            "it has been released, and an id is used once"
        } else if !caller.owns(record) {
            "it belongs to another caller"
        } else if record.request != *request {
            "it was made by a different request"
        } else {
            self.answer(&record.id, false);
            return Ok(());
        };
        Err(Code::IdInUse.because(format!("the allocation {} exists: {cause}", record.id)))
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
        let record = self.new_record(id, caller, application)?;
        self.node.check_satisfiable(&record)?;
        let placed = self.node.check_limits(&record).map(|()| self.grant_now(&record));
        match placed {
            Ok(Ok(gpus)) => self.prepare(record, gpus, false),
            Ok(Err(_)) if record.request.queue => {
                self.node.records.put(record);
                self.store_then(id, AfterStoring::AnswerQueued);
            }
            Ok(Err(refusal)) | Err(refusal) => {
                let holders = self.node.records.holders.values().flat_map(|holders| holders.keys().cloned());
                if !self.wait_for_endings(id, holders.collect()) {
                    return Err(refusal);
                }
            }
        }
        Ok(())
    }

    fn new_record(&self, id: &AllocationId, caller: &Caller, application: &Application) -> Result<Record, Refusal> {
        let Application { request, gpu_names, processes } = application;
        let (node, processes, limited) = (&self.node, processes.clone()?, caller.role == Role::User);
        if let Some(inside) = node.allocation_at(&processes.caller_cgroups).filter(|_| limited) {
            let detail = format!("you are inside the allocation {inside}, and get no other from there");
            return Err(Code::Forbidden.because(detail));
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
                .or(node.limits.max_time.filter(|_| limited)),
            lease_ends: request.lease_seconds.map(|seconds| self.now.plus(Duration::from_secs(seconds))),
            ..Record::new(id.clone(), request.clone(), &node.settings.boot_id, self.now)
        })
    }

    fn grant_now(&self, record: &Record) -> Result<Vec<Grant>, Refusal> {
        if let Some(cause) = &self.recovery.listing_failure {
            return Err(Code::EnforcementFailed.because(format!("nothing is granted while {cause}")));
        }
        if record.request.count() == 0 {
            return Ok(Vec::new());
        }
        self.node.check_quota(record)?;
        if let Some(head) = self.node.head_of_queue() {
            return Err(Code::InsufficientGpus.because(format!("{} is waiting for GPUs, and comes first", head.id)));
        }
        self.node.place(record).ok_or_else(|| Code::InsufficientGpus.because(self.node.shortage(record)))
    }

    pub(super) fn answer_queued(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        match stored {
            Ok(()) => self.answer(id, true),
            Err(refusal) => {
                self.node.records.delete(id);
                self.refuse(id, refusal);
            }
        }
    }

    /// They apply to grants from now on.
    pub(super) fn set_limits(&mut self, limits: UserLimits) {
        (self.node.limits, self.queue_may_move) = (limits, true);
    }
}

impl NodeState {
    /// The limit that waiting helps with.
    pub(super) fn check_quota(&self, record: &Record) -> Result<(), Refusal> {
        let (held, asked) = (self.records.totals(record.owner.as_ref()).gpus, record.request.count());
        match self.limits.max_gpus {
            Some(most) if record.limited && held + asked > most => Err(Code::LimitReached
                .because(format!("you hold {held} GPUs and ask for {asked}; users.max_gpus is {most}"))),
            _ => Ok(()),
        }
    }

    /// The limits that it does not help with.
    fn check_limits(&self, record: &Record) -> Result<(), Refusal> {
        let reached = |detail: String| Err(Code::LimitReached.because(detail));
        if self.records.live >= MAX_LIVE {
            return reached(format!("the node has {MAX_LIVE} live allocations, which is its limit"));
        }
        if !record.limited {
            return Ok(());
        }
        if self.records.totals(record.owner.as_ref()).allocations >= MAX_LIVE_PER_USER {
            return reached(format!("you have {MAX_LIVE_PER_USER} live allocations, which is the limit for one user"));
        }
        if let Some(most) = self.limits.max_gpus.filter(|most| record.request.count() > *most) {
            return reached(format!("you ask for {} GPUs; users.max_gpus is {most}", record.request.count()));
        }
        match self.limits.max_time.zip(record.time_limit) {
            Some((most, asked)) if asked > most => {
                reached(format!("you ask for {} seconds; users.max_seconds is {}", asked.as_secs(), most.as_secs()))
            }
            _ => Ok(()),
        }
    }
}

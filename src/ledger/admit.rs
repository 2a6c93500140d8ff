//! New requests. Each part is asked in turn, and then it is granted, queued or refused.

use std::sync::Arc;
use std::time::Duration;

use super::jobs::Progress;
use super::{Caller, Candidate, Ledger, NewRequest, schedule};
use crate::model::{
    AllocationId, Attempt, Code, Condition, Delay, Grant, Indexes, Job, LookupResult, Member, Phase, Record, Refusal,
    Role, Submitted, WaitReason, member_id, split_member_id,
};

impl Ledger {
    /// `is_submit` if it has come as a job, and not as a request for an allocation.
    pub(super) fn on_new_request(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        new: &NewRequest,
        is_submit: bool,
    ) -> Result<(), Refusal> {
        let found = self.work.found(id);
        let (job, record) =
            (self.node.jobs.get(id).or(found.own.job.as_ref()).cloned(), self.allocations().current(id));
        let (what, objection) = match (job, record) {
            (Some(job), _) if is_submit => {
                ("job", objection_to_repeat(&template_as_sent(&job, new), job.indexes.as_ref(), caller, new))
            }
            // Its label has outlived the store.
            (None, Some(record)) if is_submit && record.attempt.as_ref().is_some_and(|it| it.job == *id) => {
                ("job", objection_to_repeat(&record, None, caller, new))
            }
            (_, Some(record)) if is_submit => {
                (if record.attempt.is_some() { "job" } else { "allocation" }, Some(DIFFERENT))
            }
            (_, Some(record)) if record.phase() == Phase::Released => ("allocation", Some("has been released")),
            (_, Some(record)) => ("allocation", objection_to_repeat(&record, None, caller, new)),
            (None, None) if found.own.is_empty() && self.node.jobs.member(id).is_none() => {
                return self.admit(id, caller, new, is_submit, &found);
            }
            (_, None) => ("job", Some(DIFFERENT)),
        };
        match objection {
            Some(cause) => {
                Err(Code::IdInUse.because(format!("the {what} {id} exists already, and {cause}; choose another id")))
            }
            None => {
                self.allocations().answer_repeat(id);
                Ok(())
            }
        }
    }

    fn admit(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        new: &NewRequest,
        is_submit: bool,
        found: &LookupResult,
    ) -> Result<(), Refusal> {
        if self.work.is_shutting_down() {
            return Err(Code::NotReady.because("the host is shutting down; ask again once it is back"));
        }
        let mut template = self.new_record(id, caller, new, is_submit)?;
        if template.limited || template.submitted().is_some() {
            self.node.give_default_amounts(&mut template);
        }
        let job = template.attempt.is_some().then(|| self.new_job(&template, new, found)).transpose()?;
        self.node.check_satisfiable(&template)?;
        self.node.check_limits(&template, self.now())?;
        self.check_terms(&template)?;
        let must_wait = template.delay != Delay::default()
            || job.as_ref().is_some_and(|job| job.is_array() || !job.waits_for.is_empty() || job.stopped.is_some());
        let gpus = match (!must_wait).then(|| self.grant_now(&template)) {
            Some(Ok(gpus)) => Some(gpus),
            Some(Err(refusal)) if !new.request.queue && new.request.after.is_empty() => {
                let holders = self.node.records.gpu_holders().cloned().collect();
                return if self.allocations().wait_for_endings(id, holders) { Ok(()) } else { Err(refusal) };
            }
            _ => {
                self.node.check_room_to_wait(&template, job.as_ref().map_or(1, |job| job.all_indexes().len()))?;
                None
            }
        };
        if let Some(job) = job {
            self.node.records.use_numbers_up_to(job.last_number());
            self.node.jobs.submit(job);
        }
        if let Some(order) = &new.launch {
            self.storage.save_launch(id, order);
        }
        match gpus {
            Some(gpus) => self.allocations().grant(template, gpus),
            None => self.allocations().enqueue(id, new.indexes.is_none().then_some(template)),
        }
        Ok(())
    }

    /// A request that brings a command, or waits for others, is a job's first attempt.
    fn new_record(
        &self,
        id: &AllocationId,
        caller: &Caller,
        new: &NewRequest,
        has_patterns: bool,
    ) -> Result<Record, Refusal> {
        let (NewRequest { request, command, launch, gpu_names, processes, .. }, node) = (new, &self.node);
        if let Some(order) = launch {
            caller.may_submit(&node.settings, &node.policy, order)?;
        }
        let (processes, limited) = (processes.clone()?, caller.role == Role::User);
        // A submitted command starts outside the caller's cgroup, and so gives the caller no GPU.
        let only_submits = launch.is_some() && !request.names_processes();
        if let Some(inside) = node.allocation_at(&processes.caller_cgroups).filter(|_| limited && !only_submits) {
            let detail = format!(
                "you are inside the job {inside}, and a job cannot ask for more GPUs; ask from outside it, or use `gpufence submit`"
            );
            return Err(Code::Forbidden.because(detail));
        }
        caller.may_set_priority(request.priority, 0)?;
        let may_join =
            |one: &Candidate| node.records.check_joinable(caller, &node.policy, one, id).map(|()| one.process);
        let mut members = processes.members.iter().map(may_join).collect::<Result<Vec<_>, _>>()?;
        members.sort();
        members.dedup();
        let number = node.records.last_number() + 1;
        let launch = launch.as_ref().map(|order| Submitted {
            id: id.clone(),
            digest: order.digest.clone(),
            uid: order.uid,
            has_patterns,
        });
        let is_job = launch.is_some() || !request.after.is_empty();
        Ok(Record {
            serial: number,
            owner: Some(caller.owner.clone()),
            limited,
            tie: processes.tie.as_ref().map(may_join).transpose()?,
            wanted: gpu_names.as_deref().map(|names| node.inventory.resolve_all(names)).transpose()?,
            members: members.into_iter().map(|process| Member { process, homes: Vec::new() }).collect(),
            time_limit: (request.time_limit_seconds.map(Duration::from_secs))
                .or(node.policy.max_time_of(&caller.owner).filter(|_| limited)),
            priority: request.priority.unwrap_or(0),
            delay: Delay { is_held: request.terms.hold, not_before: request.terms.begin },
            command: command.clone(),
            attempt: is_job.then(|| Attempt::first(id.clone(), number, launch)),
            lease_ends: request.lease_seconds.map(|seconds| self.now().plus(Duration::from_secs(seconds))),
            ..Record::new(id.clone(), request.clone(), &node.settings.boot_id, self.now())
        })
    }

    fn new_job(&self, template: &Record, new: &NewRequest, found: &LookupResult) -> Result<Job, Refusal> {
        let mut job = Job::new(template.clone(), new.indexes.clone(), Vec::new());
        if job.is_array() {
            self.check_member_ids(&job, found.taken_member_id.as_ref())?;
        }
        let dependencies = self.node.jobs.progress_of_all(&new.request, &self.node.records, &found.after);
        for (((other, condition), progress), archived) in
            new.request.dependencies().zip(&dependencies).zip(&found.after)
        {
            let invalid = |why: &str| Err(Code::InvalidRequest.because(format!("it cannot run after {other}: {why}")));
            if matches!(progress, Progress::Unknown) {
                let is_itself =
                    other == job.id() || split_member_id(other).is_some_and(|(array, _)| array == *job.id());
                return invalid(if is_itself {
                    "that is the job itself, which would be a cycle"
                } else {
                    "there is no such job"
                });
            }
            if condition == Condition::EachSucceeded {
                let theirs =
                    self.node.jobs.get(other).or(archived.job.as_ref()).and_then(|array| array.indexes.as_ref());
                match theirs.zip(job.indexes.as_ref()) {
                    None => return invalid("to go member by member, both have to be arrays"),
                    Some((theirs, own)) if theirs != own => {
                        let [theirs, own] = [theirs, own].map(ToString::to_string);
                        return invalid(&format!(
                            "to go member by member they need the same indexes, and it has {theirs:.200}, not {own:.200}"
                        ));
                    }
                    Some(_) => {}
                }
            }
        }
        job.stopped = job.link(&dependencies, self.now());
        Ok(job)
    }

    /// `stored` is one that the store has found in use.
    fn check_member_ids(&self, array: &Job, stored: Option<&AllocationId>) -> Result<(), Refusal> {
        let invalid =
            |error| Code::InvalidRequest.because(format!("the ids of its members would be too long: {error}"));
        member_id(array.id(), array.all_indexes().last().copied().unwrap_or(0)).map_err(invalid)?;
        let (first, start) = (member_id(array.id(), 0).map_err(invalid)?, format!("{}-", array.id()));
        let is_near = |id: &&AllocationId| id.as_str().starts_with(&start);
        let is_member = |id: &&AllocationId| {
            split_member_id(id).is_some_and(|(of, index)| of == *array.id() && array.has_index(index))
        };
        let mut live = self
            .node
            .records
            .ids_from(&first)
            .take_while(is_near)
            .chain(self.node.jobs.ids_from(&first).take_while(is_near));
        match live.find(is_member).or(stored) {
            Some(id) => {
                Err(Code::IdInUse.because(format!("its member would be {id}, which exists already; choose another id")))
            }
            None => Ok(()),
        }
    }

    fn grant_now(&self, record: &Record) -> Result<Vec<Grant>, Refusal> {
        if let Some(cause) = self.recovery.listing_failure() {
            return Err(Code::EnforcementFailed.because(format!("no GPU can be granted while {cause}")));
        }
        schedule::try_newcomer(&self.node, record, self.now()).map_err(|waiting| match waiting.reason {
            WaitReason::Limit => Code::LimitReached.because(waiting.detail),
            _ => Code::InsufficientGpus.because(waiting.detail),
        })
    }
}

const DIFFERENT: &str = "was made by a different request";

/// A repeat is still one after the limit on its running members has been changed.
fn template_as_sent(job: &Job, new: &NewRequest) -> Record {
    let mut template = Record::clone(&job.template);
    if job.has_new_max_running {
        Arc::make_mut(&mut template.request).array = new.request.array.clone();
    }
    template
}

/// A request under an id that is taken is accepted only if it is the same request again.
fn objection_to_repeat(
    old: &Record,
    indexes: Option<&Indexes>,
    caller: &Caller,
    new: &NewRequest,
) -> Option<&'static str> {
    let is_same = old.request_as_made() == new.request
        && indexes == new.indexes.as_ref()
        && old.submitted().map(|it| &it.digest) == new.launch.as_ref().map(|it| &it.digest);
    if !caller.owns(old) { Some("belongs to somebody else") } else { (!is_same).then_some(DIFFERENT) }
}

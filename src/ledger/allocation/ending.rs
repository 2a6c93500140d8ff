//! Beginning to end an allocation: who may, which cause stands, and when its processes get SIGKILL.

use std::time::Duration;

use super::deadlines::time_limit_ends;
use super::{Allocations, Stage};
use crate::ledger::{Command, Task};
use crate::model::{
    AllocationId, Cause, CommandReport, Ending, Now, Origin, Owner, Phase, Record, Refusal, Role, State, is_service,
    outcome,
};

impl Ending {
    /// That which a caller orders. `reason` is the caller's own text.
    pub(in crate::ledger) fn by_caller(
        by: &Owner,
        cause: Cause,
        reason: Option<&str>,
        is_queued: bool,
        now: Now,
    ) -> Self {
        let verb = if cause == Cause::Cancelled { "Cancelled" } else { "Released" };
        let when = if is_queued { " while it was queued" } else { "" };
        let why = reason.map_or(".".into(), |reason| format!(": {reason}"));
        Self::new(cause, now).with_detail(format!("{verb} by {}{when}{why}", by.in_words()))
    }
}

impl Allocations<'_> {
    /// With a `grace`, its processes are ended.
    pub(in crate::ledger) fn release(&mut self, record: &Record, grace: Option<Duration>) {
        if grace.is_some() && record.holds() {
            self.start_task(&record.id, Stage::ListingUids, Task::ListUids);
        } else {
            self.on_uids_listed(&record.id, Ok(Vec::new()));
        }
    }

    /// A scheduler may release any adopted cgroup, but end only processes that it could have started.
    pub(super) fn on_uids_listed(&mut self, id: &AllocationId, uids: Result<Vec<u32>, Refusal>) {
        let Some((call, record)) = self.work.call(id).cloned().zip(self.current(id)) else { return self.finish(id) };
        let (grace, reason) = match call.command {
            Command::Release { grace, reason } => (grace, reason),
            Command::Cancel { grace, reason } => (Some(grace), reason),
            _ => return self.finish(id),
        };
        let is_anothers = record.origin == Origin::Adopted && call.caller.role != Role::Admin;
        let permitted =
            uids.and_then(|uids| if is_anothers { call.caller.may_act_as(self.policy, &uids) } else { Ok(()) });
        if let Err(refusal) = permitted {
            return self.refuse(id, refusal);
        }
        let is_queued = record.public_phase() == Phase::Queued;
        let cause = if is_queued || grace.is_some() { Cause::Cancelled } else { Cause::GivenBack };
        self.end_for_good(
            id,
            Ending::by_caller(&call.caller.owner, cause, reason.as_deref(), is_queued, self.now),
            grace,
        );
        self.answer_change(id);
    }

    /// Whatever else has begun to end it, no other attempt follows. A grant that is under way is left to finish.
    pub(in crate::ledger) fn end_for_good(&mut self, id: &AllocationId, ending: Ending, grace: Option<Duration>) {
        if self.records.get(id).is_none_or(|record| matches!(record.phase(), Phase::Preparing | Phase::Released)) {
            return;
        }
        self.records.update(id, |record| {
            if let Some(attempt) = &mut record.attempt {
                attempt.is_last = true;
            }
        });
        self.begin_ending(id, ending, grace);
    }

    /// Another attempt follows, also if something else has begun to end it.
    pub(in crate::ledger) fn end_to_requeue(&mut self, id: &AllocationId, ending: Ending) {
        self.records.update(id, |record| {
            if let Some(attempt) = &mut record.attempt {
                attempt.reruns.is_requeued = true;
            }
        });
        self.begin_ending(id, ending, Some(self.own_grace(id)));
    }

    /// The one that its job has asked for, or else the host's.
    pub(in crate::ledger) fn own_grace(&self, id: &AllocationId) -> Duration {
        self.records.get(id).map_or(self.settings.grace, |record| record.grace(self.settings.grace))
    }

    /// For a cause that speaks for itself.
    pub(in crate::ledger) fn end(&mut self, id: &AllocationId, cause: Cause, grace: Option<Duration>) {
        self.begin_ending(id, Ending::new(cause, self.now), grace);
    }

    /// With a `grace`, the processes are ended. A later call can only bring that moment forward, and the ending is
    /// that of the first call, or else of the first that ends them.
    pub(in crate::ledger) fn begin_ending(&mut self, id: &AllocationId, new: Ending, grace: Option<Duration>) {
        let (now, own_grace) = (self.now, self.own_grace(id));
        let new = Ending { since: now, ..new };
        self.records.update(id, |record| {
            // No grace outlasts the time limit by more than the job's own.
            let latest =
                time_limit_ends(record).map_or(Duration::MAX, |end| end.max(now.uptime).saturating_add(own_grace));
            let (new_kill, granted_at) = (grace.map(|grace| now.plus(grace).uptime.min(latest)), record.granted_at());
            record.state = match record.state.clone() {
                State::Queued { .. } => record.released(new, &CommandReport::default(), now.wall),
                State::Preparing { resources, .. } | State::Active { resources, .. } => {
                    State::Releasing { resources, granted_at, ending: new, kill_at: new_kill }
                }
                State::Releasing { resources, ending, kill_at, .. } => {
                    let is_first_kill = kill_at.is_none() && new_kill.is_some();
                    let takes_over = match (outcome::waits_again(record, &ending), outcome::waits_again(record, &new)) {
                        (true, false) => true,
                        (false, true) => false,
                        _ => is_first_kill,
                    };
                    let ending = if takes_over { new } else { ending };
                    State::Releasing {
                        resources,
                        granted_at,
                        ending,
                        kill_at: kill_at.into_iter().chain(new_kill).min(),
                    }
                }
                released @ State::Released { .. } => released,
            };
        });
    }

    /// Each job gets SIGTERM, its grace and SIGKILL, and nothing more is granted. The queue is kept.
    pub(in crate::ledger) fn shut_down(&mut self) {
        self.work.is_shutting_down = true;
        for id in self.records.holding(None).map(|record| record.id.clone()).collect::<Vec<_>>() {
            self.end_for_shutdown(&id);
        }
    }

    /// systemd stops a pinned service in its own order, and with its own timeout.
    pub(super) fn end_for_shutdown(&mut self, id: &AllocationId) {
        let cgroup = self.records.get(id).filter(|record| record.is_fenced()).and_then(|record| record.cgroup());
        if cgroup.is_some_and(|cgroup| !cgroup.attached.iter().any(|attached| is_service(&attached.name))) {
            self.end(id, Cause::Reboot, Some(self.own_grace(id)));
        }
    }
}

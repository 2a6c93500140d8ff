//! A release, step by step. The GPUs stay taken until the last.
//!
//! 1. Label and store it as releasing, with its reason.
//! 2. If its processes are to be ended: SIGTERM, and after the grace SIGKILL.
//! 3. Wait until its cgroups are empty, and no process has left them with a GPU open.
//! 4. Remove its cgroup.
//! 5. Ask the driver who is still on its GPUs, and how they are.

use std::sync::Arc;
use std::time::Duration;

use super::{
    Command, DriverReport, Effect, EscapedProcess, Failure, HostEffect, Ledger, Listing, Observation, Occupancy,
    Subject, Task,
};
use crate::model::{AllocationId, Origin, Phase, Record, Refusal, ReleaseReason, Role, State, is_service};

/// The exit code that a shell gives for a command that it cannot find.
const NOT_STARTED: i32 = 127;

impl Ledger {
    pub(super) fn release_by_call(&mut self, record: Arc<Record>, grace: Option<Duration>) -> Result<(), Refusal> {
        if grace.is_some() && record.holds() {
            self.start_task(&record.id, Task::ListUids);
        } else {
            self.release_if_permitted(&record.id, Ok(Vec::new()));
        }
        Ok(())
    }

    /// A scheduler may release any adopted cgroup, but end only processes that it could have started.
    pub(super) fn release_if_permitted(&mut self, id: &AllocationId, uids: Result<Vec<u32>, Refusal>) {
        let Some((call, record)) = self.call_on(id).zip(self.current(id)) else { return self.finish(id) };
        let Command::Release { grace, reason } = call.command.clone() else { return self.finish(id) };
        let (verb, when) = match (record.phase(), grace) {
            (Phase::Queued, _) => ("Cancelled", " while it was queued"),
            (_, Some(_)) => ("Cancelled", ""),
            (_, None) => ("Released", ""),
        };
        let why = reason.map_or(".".into(), |reason| format!(": {reason}"));
        let detail = format!("{verb} by {}{when}{why}", call.caller.owner.in_words());
        let is_anothers = record.origin == Origin::Adopted && call.caller.role != Role::Admin;
        match uids.and_then(|uids| if is_anothers { self.node.may_act_as(&call.caller, &uids) } else { Ok(()) }) {
            Ok(()) => {
                self.begin_release_because(id, ReleaseReason::Requested, grace, Some(detail));
                // Whoever cancels a job while it is being preempted does not want it run again.
                self.node.records.update(id, |record| record.retry = record.released_at().and(record.retry.take()));
                self.answer(id, false);
            }
            Err(refusal) => self.refuse(id, refusal),
        }
    }

    /// For a reason that speaks for itself.
    pub(super) fn begin_release(&mut self, id: &AllocationId, reason: ReleaseReason, grace: Option<Duration>) {
        self.begin_release_because(id, reason, grace, None);
    }

    /// With a `grace`, the processes are ended. A later call can only bring that moment forward, and the
    /// reason is that of the first call, or else of the first that ends them.
    pub(super) fn begin_release_because(
        &mut self,
        id: &AllocationId,
        reason: ReleaseReason,
        grace: Option<Duration>,
        detail: Option<String>,
    ) {
        let (now, new_kill) = (self.now, grace.map(|grace| self.now.plus(grace).uptime));
        self.queue_may_move |= self.node.record(id).is_some_and(|record| record.phase() == Phase::Queued);
        self.node.records.update(id, |record| {
            let granted_at = record.granted_at();
            record.state = match record.state.clone() {
                State::Queued => State::Released {
                    resources: None,
                    granted_at,
                    reason,
                    detail,
                    released_at: now.wall,
                    exit_code: None,
                },
                State::Preparing { resources, .. } | State::Active { resources, .. } => {
                    State::Releasing { resources, granted_at, reason, detail, kill_at: new_kill }
                }
                State::Releasing { resources, kill_at: None, .. } if new_kill.is_some() => {
                    State::Releasing { resources, granted_at, reason, detail, kill_at: new_kill }
                }
                State::Releasing { resources, reason, detail, kill_at, .. } => State::Releasing {
                    resources,
                    granted_at,
                    reason,
                    detail,
                    kill_at: kill_at.into_iter().chain(new_kill).min(),
                },
                released @ State::Released { .. } => released,
            };
        });
    }

    /// Each job gets SIGTERM, its grace and SIGKILL, and nothing more is granted. The queue is kept.
    pub(super) fn shut_down(&mut self) {
        self.is_shutting_down = true;
        let ids: Vec<AllocationId> = self.node.records().map(|record| record.id.clone()).collect();
        ids.iter().for_each(|id| self.end_for_shutdown(id));
    }

    /// systemd stops a pinned service in its own order, and with its own timeout.
    pub(super) fn end_for_shutdown(&mut self, id: &AllocationId) {
        let cgroup = self.node.record(id).filter(|record| record.is_fenced()).and_then(|record| record.cgroup());
        if cgroup.is_some_and(|cgroup| !cgroup.attached.iter().any(|attached| is_service(&attached.name))) {
            self.begin_release(id, ReleaseReason::Reboot, Some(self.node.settings.grace));
        }
    }

    /// Takes an allocation as far towards released as its processes allow.
    pub(super) fn take_observation(&mut self, id: &AllocationId, observed: Result<Observation, Failure>) {
        let seen = self.report(Subject::allocation(id), "release_failed", observed);
        let Some((seen, record)) = seen.zip(self.node.record(id).cloned()) else { return self.look_later(id) };
        if seen.is_gone {
            // If it has only been renamed, its GPUs must be taken again before they are freed.
            self.effects.push(Effect::Host(HostEffect::ListCgroups(Listing::AfterLoss)));
        }
        match (record.phase(), seen.occupancy) {
            (Phase::Queued, _) => self.look_at_queued(id, &seen),
            (Phase::Active, _) if record.submitted.is_some() && !seen.has_launched => self.launch_submitted(&record),
            (Phase::Releasing, _) if must_be_told(&record, &seen) && self.watches.note_told(id) => {
                self.start_task(
                    id,
                    Task::Tell(format!("{id} is ending. {}", record.release_detail().unwrap_or_default())),
                );
            }
            (Phase::Active, Occupancy::Occupied(pid)) => {
                if record.request.release_when_empty {
                    self.node.records.update_resources(id, |resources| resources.had_processes = true);
                }
                self.look_after(id, pid);
            }
            (Phase::Active, Occupancy::Empty) if has_ended(&record, &seen) => {
                self.begin_release(id, ReleaseReason::Exited, None);
                self.clear_away(id, &seen);
            }
            // Unless a process that comes and goes would end it too, only its tie needs watching.
            (Phase::Active, Occupancy::Empty) if !record.request.release_when_empty && record.launch().is_none() => {
                self.look_after(id, seen.waiter);
            }
            (Phase::Releasing, Occupancy::Occupied(_)) => self.end_processes(id),
            (Phase::Releasing, Occupancy::Empty) => self.clear_away(id, &seen),
            _ => self.look_later(id),
        }
    }

    fn look_at_queued(&mut self, id: &AllocationId, seen: &Observation) {
        if seen.waiter.is_none() {
            self.begin_release(id, ReleaseReason::Exited, None);
        }
        self.look_after(id, seen.waiter);
    }

    fn end_processes(&mut self, id: &AllocationId) {
        match self.node.record(id).and_then(|record| record.kill_at()) {
            Some(at) if at <= self.now.uptime => self.start_task(id, Task::Kill),
            Some(_) if self.watches.note_sigterm(id) => self.start_task(id, Task::Terminate),
            _ => self.look_later(id),
        }
    }

    pub(super) fn finish_signal(&mut self, id: &AllocationId, sent: Result<(), Failure>) {
        self.report(Subject::allocation(id), "kill_failed", sent);
        self.look_later(id);
    }

    fn clear_away(&mut self, id: &AllocationId, seen: &Observation) {
        self.start_task(id, if seen.may_have_escapes { Task::FindEscaped } else { Task::Remove });
    }

    pub(super) fn take_escaped(&mut self, id: &AllocationId, escaped: Result<Vec<EscapedProcess>, Failure>) {
        let Some(escaped) = self.report(Subject::Allocation(id.clone(), "search".into()), "release_failed", escaped)
        else {
            return self.look_later(id);
        };
        let outcome = if escaped.is_empty() { Ok(()) } else { Err(describe_escaped(id, &escaped)) };
        match self.report(Subject::allocation(id), "process_escaped", outcome) {
            Some(()) => self.start_task(id, Task::Remove),
            None => self.end_processes(id),
        }
    }

    /// A process that has left the cgroup may still be on a GPU.
    pub(super) fn ask_driver(&mut self, id: &AllocationId, removed: Result<bool, Failure>) {
        if self.report(Subject::Allocation(id.clone(), "removal".into()), "release_failed", removed) != Some(true) {
            return self.look_later(id);
        }
        self.set_attached(id, Vec::new());
        let gpus = self.node.held_by(id).map(|known| known.gpu.clone()).collect();
        self.start_task(id, Task::AskDriver(gpus));
    }

    pub(super) fn finish_release(&mut self, id: &AllocationId, exit_code: Option<i32>, report: DriverReport) {
        self.take_report_at_release(id, report);
        let released_at = self.now.wall;
        self.node.records.update(id, |record| {
            if let State::Releasing { resources, granted_at, reason, detail, .. } = record.state.clone() {
                let exit_code = exit_code.or((reason == ReleaseReason::LaunchFailed).then_some(NOT_STARTED));
                record.state =
                    State::Released { resources: Some(resources), granted_at, reason, detail, released_at, exit_code };
            }
        });
        self.queue_may_move = true;
        self.finish(id);
    }

    /// Charges those that have just been released to their owners, and tells those who waited for them.
    pub(super) fn follow_endings(&mut self) {
        while let Some(id) = self.node.records.ended.pop() {
            let record = self.node.record(&id).cloned();
            if record.as_ref().is_none_or(|record| record.phase() == Phase::Released) {
                if let Some(record) = &record {
                    self.charge(record);
                    self.queue_retry(record);
                }
                self.tell_dependents(&id, record.as_deref());
            }
        }
    }
}

/// The agent is about to end its processes, or could not start them.
fn must_be_told(record: &Record, seen: &Observation) -> bool {
    let is_killed = record.kill_at().is_some() && seen.occupancy != Occupancy::Empty;
    record.gets_notices() && (is_killed || record.release_reason() == Some(ReleaseReason::LaunchFailed))
}

/// Whether an active allocation with an empty cgroup is over, and not still to begin.
fn has_ended(record: &Record, seen: &Observation) -> bool {
    let had_processes = record.resources().is_some_and(|resources| resources.had_processes);
    seen.has_launched
        || (record.tie.is_some() && seen.waiter.is_none())
        || (record.request.release_when_empty && had_processes)
}

fn describe_escaped(id: &AllocationId, escaped: &[EscapedProcess]) -> String {
    const MOST: usize = 8;
    let list: Vec<String> =
        escaped.iter().take(MOST).map(|one| format!("pid {} has {}", one.pid, one.file.display())).collect();
    let more = if escaped.len() > MOST { format!(", and {} more", escaped.len() - MOST) } else { String::new() };
    let fix = match escaped.iter().find(|one| !one.may_end) {
        Some(other) => format!("the agent will not end pid {}, which is another user's", other.pid),
        None => format!("to end them now: gpufence release {id} --kill"),
    };
    format!(
        "{id} keeps its GPUs until the processes that left its cgroup close them ({}{more}); {fix}",
        list.join(", ")
    )
}

//! A release, step by step. The GPUs stay taken until the last.
//!
//! 1. Label and store it as releasing, with its reason.
//! 2. If its processes are to be ended: SIGTERM, and after the grace SIGKILL.
//! 3. Wait until its cgroups are empty, and no process has left them with a GPU open.
//! 4. Remove its cgroup. If a job's outcome would go with the label, only once the store has that.
//! 5. Ask the driver who is still on its GPUs, and how they are.

use std::time::Duration;

use super::{Allocations, Stage};
use crate::ledger::{EscapedProcess, Failure, HostEffect, Listing, Observation, Occupancy, Task};
use crate::model::{
    AllocationId, Blocker, Cause, CommandReport, Ending, ExitStatus, Measured, MemoryReport, Phase, Record, Refusal,
    State, outcome,
};

const SIGKILL: i32 = 9;
/// Between two tries to store an ending.
const STORE_PAUSE: Duration = Duration::from_secs(2);

impl Allocations<'_> {
    /// Takes an allocation as far towards released as its processes allow.
    pub(super) fn on_observed(&mut self, id: &AllocationId, observed: Result<Observation, Failure>) {
        let Some(seen) = self.report(id, "release_failed", observed) else { return self.observe_later(id) };
        self.note_observation(id, &seen);
        let Some(record) = self.records.get(id).cloned() else { return self.observe_later(id) };
        match (record.phase(), seen.occupancy) {
            (Phase::Queued, _) => {
                if seen.waiter.is_none() {
                    self.end(id, Cause::Exited, None);
                }
                self.observe_after_exit(id, seen.waiter);
            }
            (Phase::Active, _) if record.submitted().is_some() && !seen.has_launched => self.launch_submitted(&record),
            (Phase::Releasing, _) if must_be_told(&record, &seen) && self.work.watches.note_told(id) => {
                let text = format!("{id} is ending. {}", record.private_release_detail().unwrap_or_default());
                self.start_task(id, Stage::Telling, Task::Tell(text));
            }
            // The supervisor kills what the command has left. These have joined from outside.
            (Phase::Active, Occupancy::Occupied(_))
                if seen.is_command_over && record.request.terms.ends_with_command =>
            {
                self.end(id, Cause::Exited, Some(Duration::ZERO));
                self.observe_later(id);
            }
            (Phase::Active, Occupancy::Occupied(pid)) => {
                if record.request.release_when_empty {
                    self.records.update_resources(id, |resources| resources.had_processes = true);
                }
                self.observe_after_exit(id, pid);
            }
            (Phase::Active, Occupancy::Empty) if is_over(&record, &seen) => {
                self.end(id, Cause::Exited, None);
                self.on_empty(&record, &seen);
            }
            // Unless a process that comes and goes would end it too, only its tie needs watching.
            (Phase::Active, Occupancy::Empty) if !record.request.release_when_empty && record.launch().is_none() => {
                self.observe_after_exit(id, seen.waiter);
            }
            (Phase::Releasing, Occupancy::Occupied(_)) => self.end_processes(id),
            (Phase::Releasing, Occupancy::Empty) => self.on_empty(&record, &seen),
            _ => self.observe_later(id),
        }
    }

    fn note_observation(&mut self, id: &AllocationId, seen: &Observation) {
        if seen.is_gone {
            // If it has only been renamed, its GPUs must be taken again before they are freed.
            self.out.on_host(HostEffect::ListCgroups(Listing::AfterLoss));
        }
        if seen.has_launched {
            self.note_started(id);
        }
        if seen.memory != MemoryReport::default() {
            self.records.update_resources(id, |resources| resources.memory = seen.memory);
        }
        if seen.cpu_time.is_some() {
            self.records.update_resources(id, |resources| resources.cpu_time = seen.cpu_time);
        }
        if seen.occupancy != Occupancy::Empty {
            self.note_running(id);
        }
    }

    fn note_running(&mut self, id: &AllocationId) {
        let is_being_ended = self.records.get(id).is_some_and(|record| record.kill_at().is_some());
        self.work.watches.note_running(id, is_being_ended);
    }

    fn end_processes(&mut self, id: &AllocationId) {
        match self.records.get(id).and_then(|record| record.kill_at()) {
            Some(at) if at <= self.now.uptime => self.start_task(id, Stage::EndingProcesses, Task::Kill),
            Some(_) if self.work.watches.note_sigterm(id) => {
                self.start_task(id, Stage::EndingProcesses, Task::Terminate)
            }
            _ => self.observe_later(id),
        }
    }

    pub(super) fn on_processes_signalled(&mut self, id: &AllocationId, sent: Result<(), Failure>) {
        self.report(id, "kill_failed", sent);
        self.observe_later(id);
    }

    fn on_empty(&mut self, record: &Record, seen: &Observation) {
        let is_over = is_over(record, seen);
        if seen.may_have_escapes {
            self.start_task(&record.id, Stage::FindingEscaped { is_over }, Task::FindEscaped);
        } else {
            self.remove_cgroup(&record.id, is_over);
        }
    }

    pub(super) fn on_escaped_found(
        &mut self,
        id: &AllocationId,
        is_over: bool,
        found: Result<Vec<EscapedProcess>, Failure>,
    ) {
        let Some(escaped) = self.report_part(id, "search", "release_failed", found) else {
            return self.observe_later(id);
        };
        let result = if escaped.is_empty() { Ok(()) } else { Err(describe_escaped(id, &escaped)) };
        if self.report(id, "process_escaped", result).is_some() {
            self.remove_cgroup(id, is_over);
        } else {
            self.note_running(id);
            self.end_processes(id);
        }
    }

    /// If the agent has set out to end a job and has found it over, as after an outage, then it has ended by itself.
    fn remove_cgroup(&mut self, id: &AllocationId, is_over: bool) {
        let (started_at, is_untouched) = (self.work.started_at, is_over && !self.work.watches.was_interrupted(id));
        self.records.update(id, |record| {
            if let State::Releasing { ending, kill_at: Some(_), .. } = &mut record.state
                && is_untouched
                && ending.cause != Cause::Cancelled
                // An earlier run may have signalled it.
                && ending.since.uptime >= started_at
            {
                *ending = Ending::new(Cause::Exited, ending.since);
            }
        });
        if self.records.get(id).is_some_and(|record| outcome::needs_its_record(record)) {
            self.store_ending(id);
        } else {
            self.start_task(id, Stage::RemovingCgroup, Task::Remove);
        }
    }

    /// Nothing is granted while the store is failing, so nobody waits for its GPUs. A shutdown takes the label anyway.
    pub(super) fn on_ending_stored(&mut self, id: &AllocationId, stored: Result<(), Refusal>) {
        if stored.is_ok() || self.work.is_shutting_down {
            self.start_task(id, Stage::RemovingCgroup, Task::Remove);
        } else {
            self.observe_after(id, STORE_PAUSE);
        }
    }

    /// A process that has left the cgroup may still be on a GPU.
    pub(super) fn on_cgroup_removed(&mut self, id: &AllocationId, removed: Result<bool, Failure>) {
        if self.report_part(id, "removal", "release_failed", removed) != Some(true) {
            return self.observe_later(id);
        }
        self.set_attached(id, Vec::new());
        let gpus = self.inventory.held_by(self.records, id).map(|known| known.gpu.clone()).collect();
        self.start_task(id, Stage::AskingDriver, Task::AskDriver(gpus));
    }

    pub(super) fn finish_release(&mut self, id: &AllocationId, mut command: CommandReport) {
        let (now, started_at, was_seen) = (self.now, self.work.started_at, self.work.watches.was_running(id));
        self.records.update(id, |record| {
            let Some(ending) = record.ending().filter(|_| record.holds()).cloned() else { return };
            if outcome::waits_again(record, &ending) {
                return go_back_to_queue(record, ending);
            }
            // SIGKILL takes the supervisor with the command.
            let is_killed = ending.cause != Cause::Exited && record.kill_at().is_some_and(|at| at <= now.uptime);
            if is_killed && record.launch().is_some_and(|launch| launch.has_started) {
                command.status.get_or_insert(ExitStatus::Signal(SIGKILL));
            }
            // Nobody is charged for the time that the agent was down after their job had ended.
            let ended_unseen = command.emptied_at.filter(|at| at.uptime < started_at && !was_seen);
            let held_since = record.granted_at().map_or(now.wall, |at| at.wall);
            let released_at = ended_unseen.map_or(now.wall, |at| now.wall_at(at.uptime).max(held_since).min(now.wall));
            record.state = record.released(ending, &command, released_at);
        });
        self.finish(id);
    }
}

fn go_back_to_queue(record: &mut Record, ending: Ending) {
    let fault = match ending.cause {
        Cause::GrantFailed | Cause::CgroupGone => Some("its cgroup could not be set up".to_owned()),
        _ => ending.fault,
    };
    record.state = State::queued(fault.map(|fault| Blocker::Host(fault.into())));
    (record.is_warned, record.signalled_at, record.measured) = (false, None, Measured::default());
}

/// The agent is about to end its processes, or has given up starting them.
fn must_be_told(record: &Record, seen: &Observation) -> bool {
    let is_killed =
        record.kill_at().is_some() && record.cause() != Some(Cause::Exited) && seen.occupancy != Occupancy::Empty;
    let is_public = record.public_phase() == Phase::Releasing;
    is_public && record.gets_notices() && (is_killed || record.ending().is_some_and(|ending| ending.fault.is_some()))
}

/// Whether an allocation with an empty cgroup is over, and not still to begin.
fn is_over(record: &Record, seen: &Observation) -> bool {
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

//! A model of launched commands, their supervisors and their folders.
//!
//! | Program | Does |
//! |---|---|
//! | `true`, `false` | Exits with 0 or 1 when it is told to, and dies of SIGTERM |
//! | `saves` | The same as `true`, but exits with 0 on SIGTERM |
//! | `stubborn` | The same as `true`, but ignores SIGTERM |
//! | `missing` | Cannot be started |

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::world::{Bug, World};
use crate::ledger::*;
use crate::model::*;

pub(super) const SIGKILL: i32 = 9;
pub(super) const SIGTERM: i32 = 15;

/// What has really happened to one start of a command.
#[derive(Clone, Debug)]
pub(super) struct Run {
    /// As it was at the start.
    pub record: Record,
    pub program: String,
    pub supervisor: u32,
    pub pid: u32,
    /// At its start, no power cut could have taken its grant.
    pub was_synced: bool,
    pub exit: Option<(ExitStatus, Now)>,
    /// It was sent SIGTERM or SIGKILL for its allocation while it ran.
    pub was_signalled: bool,
    /// Readers could see that it was to be ended, at the moment of its exit.
    pub was_announced_as_ending: bool,
    /// The kernel has killed a process of its cgroup for lack of memory.
    pub was_out_of_memory: bool,
    /// Its supervisor has noted its exit, and that note is still there.
    pub is_noted: bool,
}

impl Run {
    fn folder(&self) -> &Path {
        &self.record.launch().unwrap().folder
    }
}

impl World {
    /// Without its folder, a command has to be taken for started.
    pub(super) fn has_started(&self, record: &Record) -> bool {
        record.launch().is_some_and(|launch| self.launch_folders.get(&launch.folder).is_none_or(Option::is_some))
    }

    pub(super) fn command_report(&self, record: &Record) -> CommandReport {
        let report = record.launch().and_then(|launch| *self.launch_folders.get(&launch.folder)?).unwrap_or_default();
        if self.bug == Some(Bug::JudgesByExitCode) {
            let exited_at = report.exited_at.map(|at| Now { uptime: Default::default(), ..at });
            return CommandReport { exited_at, was_terminated: false, ..report };
        }
        report
    }

    pub(super) fn make_launch_folder(&mut self, record: &Record) -> Result<PathBuf, Refusal> {
        self.check_room().and_then(|()| self.fails("make launch folder")).map_err(|cause| unavailable(&cause))?;
        let folder = PathBuf::from(format!("/state/{}/{}", record.id, record.created_at));
        self.launch_folders.entry(folder.clone()).or_default();
        Ok(folder)
    }

    /// What a dry run finds too.
    pub(super) fn check_host(&self, record: &Record) -> Result<(), Failure> {
        match record.submitted().filter(|submitted| self.missing_homes.contains(&submitted.uid)) {
            Some(submitted) => Err(format!("/home/{} is not mounted", submitted.uid)),
            None => self.check_room(),
        }
    }

    pub(super) fn launch(&mut self, record: &Record, launch: Option<Arc<Launch>>, may_start: bool) -> LaunchOutcome {
        if self.has_started(record) && self.bug != Some(Bug::LaunchesTwice) {
            return LaunchOutcome::StartedBefore;
        }
        let started = match launch.or_else(|| self.store.saved.launch_of(record)) {
            _ if !may_start => Err(LaunchFault::Command(wrong_state(record, "launched in").detail)),
            Some(launch) => self.supervise(record, &launch.command[0]),
            None => Err(LaunchFault::Command("it was lost with the agent's store".into())),
        };
        started.map_or_else(|fault| LaunchOutcome::Failed { fault, has_started: false }, |()| LaunchOutcome::Started)
    }

    fn supervise(&mut self, record: &Record, program: &str) -> Result<(), LaunchFault> {
        let cgroup = &record.cgroup().unwrap().path;
        self.check_host(record).and_then(|()| self.fails("launch")).map_err(LaunchFault::Host)?;
        if !self.kernel.folders.contains_key(cgroup) {
            return Err(LaunchFault::Host("its cgroup has gone".into()));
        }
        if program == "missing" {
            return Err(LaunchFault::Command("there is no such program".into()));
        }
        let uid = record.submitted().map_or(1000, |submitted| submitted.uid);
        let [pid, supervisor] = [(); 2].map(|()| self.kernel.spawn(uid, cgroup));
        let command = self.kernel.processes.get_mut(&pid).unwrap();
        (command.supervisor, command.ignores_sigterm) = (Some(supervisor), program == "stubborn");
        let run = Run {
            record: record.clone(),
            program: program.into(),
            supervisor,
            pid,
            was_synced: self.store.synced().records.get(&record.id).is_some_and(|synced| synced.is_fenced()),
            exit: None,
            was_signalled: false,
            was_announced_as_ending: false,
            was_out_of_memory: self.kernel.folders[cgroup].oom_kills > 0,
            is_noted: false,
        };
        self.launch_folders.insert(run.folder().into(), Some(CommandReport::default()));
        self.runs.push(run);
        Ok(())
    }

    pub(super) fn is_supervisor(&self, pid: u32) -> bool {
        self.runs.iter().any(|run| run.supervisor == pid)
    }

    /// Has a supervisor write into its folder, if it still can. True if it has.
    fn note(&mut self, supervisor: u32, write: impl FnOnce(&mut CommandReport)) -> bool {
        let run = self.runs.iter().find(|run| run.supervisor == supervisor);
        let report = run.and_then(|run| self.launch_folders.get_mut(run.folder())?.as_mut());
        report.filter(|_| self.kernel.processes.contains_key(&supervisor)).map(write).is_some()
    }

    /// Without a `status`, it exits as its program does. A supervisor ends after the last process that it has started.
    pub(super) fn end_process(&mut self, pid: u32, status: Option<ExitStatus>) {
        let Some(supervisor) = self.kernel.processes.remove(&pid).and_then(|process| process.supervisor) else {
            return;
        };
        let now = self.now;
        if let Some(place) = self.runs.iter().position(|run| run.pid == pid) {
            let Run { program, was_signalled, .. } = &self.runs[place];
            let (status, was_terminated) =
                (status.unwrap_or(ExitStatus::Code((program == "false").into())), *was_signalled);
            let report = CommandReport { status: Some(status), exited_at: Some(now), emptied_at: None, was_terminated };
            let record = self.ledger.node().record(&self.runs[place].record.id);
            self.runs[place].was_announced_as_ending = record.is_some_and(|record| record.kill_at().is_some());
            self.runs[place].exit = Some((status, now));
            self.runs[place].is_noted = self.note(supervisor, |noted| *noted = report);
        }
        if self.kernel.processes.values().all(|process| process.supervisor != Some(supervisor)) {
            self.note(supervisor, |noted| noted.emptied_at = Some(now));
            self.kernel.processes.remove(&supervisor);
        }
    }

    /// SIGKILL takes a supervisor before it can note anything. SIGTERM it only notes.
    pub(super) fn send_to_all(&mut self, pids: &[u32], signal: i32) {
        for run in self.runs.iter_mut().filter(|run| run.exit.is_none() && pids.contains(&run.supervisor)) {
            run.was_signalled = true;
        }
        let (supervisors, others): (Vec<u32>, Vec<u32>) = pids.iter().partition(|pid| self.is_supervisor(**pid));
        if signal == SIGKILL {
            self.kernel.processes.retain(|pid, _| !supervisors.contains(pid));
        }
        for pid in others {
            let Some(process) = self.kernel.processes.get_mut(&pid) else { continue };
            process.sigterms += u32::from(signal == SIGTERM);
            let mut saves = false;
            if let Some(run) = self.runs.iter_mut().find(|run| run.pid == pid) {
                (run.was_signalled, saves) = (true, run.program == "saves" && signal == SIGTERM);
            }
            if signal == SIGKILL || !process.ignores_sigterm {
                self.end_process(pid, Some(if saves { ExitStatus::Code(0) } else { ExitStatus::Signal(signal) }));
            }
        }
    }

    pub(super) fn kill_for_memory(&mut self, pid: u32) {
        let cgroup = self.kernel.processes[&pid].cgroup.clone();
        let Some(folder) = self.kernel.folders.get_mut(&cgroup) else { return };
        folder.oom_kills += 1;
        if let Some(run) = self.runs.iter_mut().rfind(|run| run.record.cgroup().unwrap().path == cgroup) {
            run.was_out_of_memory = true;
        }
        self.end_process(pid, Some(ExitStatus::Signal(SIGKILL)));
    }

    /// Nobody syncs what a supervisor writes. `how` is from 1 to 3: the notes go, the marks too, or the folders.
    pub(super) fn lose_launch_marks(&mut self, how: u8) {
        match how {
            1 => self.launch_folders.values_mut().flatten().for_each(|report| *report = CommandReport::default()),
            2 => self.launch_folders.values_mut().for_each(|mark| *mark = None),
            _ => self.launch_folders.clear(),
        }
        self.runs.iter_mut().for_each(|run| run.is_noted = false);
    }
}

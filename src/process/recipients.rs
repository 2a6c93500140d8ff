//! Which of a job's processes get a signal, and in which order, so that its program can save its work.
//!
//! To signal them all at once will not do. A data loader dies of a signal that is not from its parent, and the trainer
//! then raises an error. To signal only the command will not do either: a shell passes no signal on.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use nix::sys::signal::Signal;
use procfs::process::StatFlags;

use crate::model::ProcessId;

/// What decides whether one process gets a signal.
#[derive(Clone, Debug)]
struct Traits {
    id: ProcessId,
    parent: u32,
    program: Option<String>,
    has_handler: bool,
    /// It has loaded its program itself, and leads a process group.
    stands_alone: bool,
    /// The pipes on its standard input and output, by the kernel's names for them.
    input: Option<String>,
    output: Option<String>,
}

/// A job's processes, as they stand towards one signal.
pub(crate) struct Processes {
    by_pid: BTreeMap<u32, Traits>,
    children: BTreeMap<u32, Vec<u32>>,
}

/// How far the SIGTERM of one ending has come.
pub(crate) struct Termination {
    signalled: BTreeSet<ProcessId>,
    spared: Vec<Spared>,
}

/// A process that is spared for as long as one of `for_sake_of` lives.
struct Spared {
    process: ProcessId,
    for_sake_of: Vec<ProcessId>,
}

impl Termination {
    /// With the pids that get it first.
    pub(crate) fn begin(processes: &Processes) -> (Self, Vec<u32>) {
        let spared = processes.spared();
        let first = processes.by_pid.values().filter(|one| !spared.contains_key(&one.id.pid)).map(|one| one.id);
        let signalled = BTreeSet::from_iter(first);
        let pids = signalled.iter().map(|process| process.pid).collect();
        (Self { signalled, spared: spared.into_values().collect() }, pids)
    }

    pub(crate) fn spared_count(&self) -> usize {
        self.spared.len()
    }

    /// Stops sparing, and gives, the processes that nobody needs any more.
    pub(crate) fn take_unneeded(&mut self, is_alive: impl Fn(ProcessId) -> bool) -> Vec<ProcessId> {
        let unneeded = self.spared.extract_if(.., |one| !one.for_sake_of.iter().copied().any(&is_alive));
        unneeded.map(|one| one.process).collect()
    }

    /// The pids that get it along with `first`: those, and all that they have forked during the grace. Parents come
    /// before their children, so that none has the time to replace one.
    pub(crate) fn with_offspring(&mut self, first: Vec<ProcessId>, processes: &Processes) -> Vec<u32> {
        let spared = BTreeSet::from_iter(self.spared.iter().map(|one| one.process));
        let (mut next, mut pids) = (first, Vec::new());
        while let Some(process) = next.pop() {
            let is_there = processes.by_pid.get(&process.pid).is_some_and(|one| one.id == process);
            if is_there && !spared.contains(&process) && self.signalled.insert(process) {
                pids.push(process.pid);
                next.extend(processes.children_of(process.pid).map(|child| child.id));
            }
        }
        pids
    }

    /// Late in the grace: the pids of all that have not had it, less what is helping a process that has.
    pub(crate) fn rest(mut self, processes: &Processes) -> Vec<u32> {
        let orphans = processes.by_pid.values().filter(|one| !processes.by_pid.contains_key(&one.parent));
        let first = self.spared.drain(..).map(|one| one.process).chain(orphans.map(|one| one.id)).collect();
        self.with_offspring(first, processes)
    }
}

impl Traits {
    /// It reads nothing that would wait for the process's memory or for a file system.
    fn read(pid: u32, signal: Signal) -> Option<Self> {
        let stat = super::live_stat(pid)?;
        let link = |name: &str| Some(fs::read_link(format!("/proc/{pid}/{name}")).ok()?.to_string_lossy().into_owned());
        let pipe = |name: &str| link(name).filter(|target| target.starts_with("pipe:"));
        Some(Self {
            id: ProcessId { pid, started: stat.starttime },
            parent: stat.ppid as u32,
            program: link("exe"),
            has_handler: stat.sigcatch & (1 << (signal as u32 - 1)) != 0,
            stands_alone: stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0 && stat.pgrp == stat.pid,
            input: pipe("fd/0"),
            output: pipe("fd/1"),
        })
    }
}

impl Processes {
    pub(crate) fn read(pids: &[u32], signal: Signal) -> Self {
        Self::of(pids.iter().filter_map(|pid| Traits::read(*pid, signal)))
    }

    fn of(all: impl Iterator<Item = Traits>) -> Self {
        let (by_pid, mut children) =
            (BTreeMap::from_iter(all.map(|one| (one.id.pid, one))), BTreeMap::<_, Vec<_>>::new());
        for one in by_pid.values() {
            children.entry(one.parent).or_default().push(one.id.pid);
        }
        Self { by_pid, children }
    }

    /// For a signal that is to tell the job something. It would kill a process that has no handler, so such a one
    /// gets it only if none has.
    pub(crate) fn handlers(&self) -> Vec<u32> {
        let spared = self.spared();
        let handlers = self.by_pid.values().filter(|one| one.has_handler).map(|one| one.id.pid);
        let first = Vec::from_iter(handlers.filter(|pid| !spared.contains_key(pid)));
        if first.is_empty() { self.by_pid.keys().copied().collect() } else { first }
    }

    /// For a signal that is to end the job: by pid, those that do not get it at first.
    fn spared(&self) -> BTreeMap<u32, Spared> {
        let mut for_sake_of: BTreeMap<u32, Vec<ProcessId>> = BTreeMap::new();
        let mut writers: BTreeMap<&str, ProcessId> = BTreeMap::new();
        for one in self.by_pid.values().filter(|one| one.has_handler) {
            let workers = self.workers_of(one);
            // A launcher such as torchrun would pass it on to each rank's whole group, with the rank's own workers.
            let is_launcher = workers.iter().all(|rank| rank.stands_alone && rank.has_handler)
                && workers.iter().any(|rank| !self.workers_of(rank).is_empty());
            if is_launcher {
                for_sake_of.entry(one.id.pid).or_default().extend(workers.iter().map(|rank| rank.id));
            } else {
                workers.iter().for_each(|worker| for_sake_of.entry(worker.id.pid).or_default().push(one.id));
            }
            if let Some(pipe) = &one.output {
                writers.entry(pipe).or_insert(one.id);
            }
        }
        // Without its `tee`, a program's next line of output would be its last.
        for one in self.by_pid.values().filter(|one| !one.has_handler) {
            if let Some(writer) = one.input.as_deref().and_then(|pipe| writers.get(pipe)) {
                for_sake_of.entry(one.id.pid).or_default().push(*writer);
            }
        }
        let spared = |(pid, for_sake_of)| (pid, Spared { process: self.by_pid[&pid].id, for_sake_of });
        for_sake_of.into_iter().map(spared).collect()
    }

    /// Its children that run the same program.
    fn workers_of(&self, parent: &Traits) -> Vec<&Traits> {
        let children = self.children_of(parent.id.pid);
        children.filter(|child| child.program.is_some() && child.program == parent.program).collect()
    }

    fn children_of(&self, pid: u32) -> impl Iterator<Item = &Traits> {
        self.children.get(&pid).into_iter().flatten().map(|pid| &self.by_pid[pid])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn process(pid: u32, parent: u32, program: &str, has_handler: bool) -> Traits {
        let (id, program) = (ProcessId { pid, started: 0 }, Some(program.to_owned()));
        Traits { id, parent, program, has_handler, stands_alone: false, input: None, output: None }
    }

    fn first_round(all: &[Traits]) -> Vec<u32> {
        Termination::begin(&Processes::of(all.iter().cloned())).1
    }

    #[test]
    fn a_trainers_workers_are_spared_and_its_shell_is_not() {
        let all = [process(2, 1, "bash", false), process(3, 2, "python", true), process(4, 3, "python", true)];
        assert_eq!(first_round(&all), [2, 3]);
        assert_eq!(Processes::of(all.into_iter()).handlers(), [3]);
    }

    #[test]
    fn what_is_forked_in_the_grace_gets_it_with_its_worker_or_late_but_not_while_it_helps_to_save() {
        let mut all = vec![process(2, 1, "python", true), process(3, 2, "python", false)];
        let begin = |all: &[Traits]| Termination::begin(&Processes::of(all[..2].iter().cloned())).0;
        all.extend([process(4, 3, "ffmpeg", false), process(5, 2, "cp", false), process(6, 1, "daemon", false)]);
        assert_eq!(begin(&all).rest(&Processes::of(all.iter().cloned())), [6, 3, 4]);

        let mut termination = begin(&all);
        assert_eq!(termination.take_unneeded(|_| true), []);
        let unneeded = termination.take_unneeded(|process| process.pid != 2);
        assert_eq!(termination.with_offspring(unneeded, &Processes::of(all[1..].iter().cloned())), [3, 4]);
    }

    #[test]
    fn without_a_handler_all_get_it() {
        let all = [process(2, 1, "python", false), process(3, 2, "python", false)];
        assert_eq!(first_round(&all), [2, 3]);
        assert_eq!(Processes::of(all.into_iter()).handlers(), [2, 3]);
    }

    #[test]
    fn ranks_that_have_workers_go_before_their_launcher() {
        let rank = |pid| Traits { stands_alone: true, ..process(pid, 2, "python", true) };
        let mut all = vec![process(2, 1, "python", true), rank(3), rank(4)];
        assert_eq!(first_round(&all), [2]);
        all.push(process(5, 3, "python", true));
        assert_eq!(first_round(&all), [3, 4]);
        // One that has workers of its own is a trainer.
        all.push(process(6, 2, "python", true));
        assert_eq!(first_round(&all), [2]);
    }

    #[test]
    fn the_reader_of_a_trainers_output_is_spared() {
        let pipe = Some("pipe:[7]".to_owned());
        let trainer = Traits { output: pipe.clone(), ..process(3, 2, "python", true) };
        assert_eq!(first_round(&[trainer, Traits { input: pipe, ..process(4, 2, "tee", false) }]), [3]);
    }
}

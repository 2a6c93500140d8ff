//! Escaped processes: those that have left a job's cgroup with one of its GPUs open.
//!
//! On cgroup v2 any user can leave, by asking systemd for a new scope. The kernel checks only at
//! `open`, so such a process can go on using the GPU. Its allocation therefore stays `releasing`, with
//! its cgroup and label, until a search that began after the cgroup emptied has found none.
//!
//! The kernel does not say where a process has been. It counts as the job's if it or an ancestor was
//! joined by its pid or has the job's `GPUFENCE_ALLOCATION`, or if it is under a guard that would not
//! have let it open the GPU.

use std::collections::{BTreeSet, HashSet};
use std::iter::successors;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use nix::sys::signal::Signal;
use procfs::Current;

use super::core::Core;
use super::{Agent, now};
use crate::fence;
use crate::ledger::Ledger;
use crate::model::{AllocationId, CgroupVersion, DRM_MAJOR, DeviceNumber, Owner, Pinned, Record};
use crate::process::open_devices::{self, OpenDevice};
use crate::process::{self, origin};

/// DRM minors below this are `cardN`, which logind opens for a desktop whatever its cgroup denies.
const DRM_CARD_MINORS: u32 = 64;

/// What is known of one allocation's escaped processes. None of it is stored: a new agent searches again.
#[derive(Default)]
pub(super) struct Escapes {
    /// The cgroup is empty, and nothing has escaped.
    pub ruled_out: bool,
    found: Vec<Escaped>,
    terminated: HashSet<u32>,
}

struct Escaped {
    process: Pinned,
    open: Vec<OpenDevice>,
    /// False for another user's process that only its place gives away: it may have been sent the descriptor.
    may_end: bool,
}

impl Core {
    /// Whether its cgroup may go as soon as it is empty. That takes no search if it has never had a
    /// process, or if none of its nodes can be opened.
    pub(super) fn nothing_has_escaped(&mut self, record: &Record) -> bool {
        self.watches.of(&record.id).escapes.ruled_out || !(has_had_processes(record) && has_a_driver(record))
    }

    /// With its cgroup empty: waits for the known ones, and searches again once they have let go.
    pub(super) fn wait_for_escaped(&mut self, record: &Record) {
        let watch = self.watches.of(&record.id);
        let found = &mut watch.escapes.found;
        found.retain(|one| one.open.iter().any(OpenDevice::is_still_open) && process::is_alive(one.process));
        // They may have had children since the last search.
        let has_new_order = record.kill.is_some() && !std::mem::replace(&mut watch.terminated, true);
        if !found.is_empty() && !has_new_order {
            return self.signal_escaped(&record.id);
        }
        self.busy.insert(record.id.clone(), Vec::new());
        self.search_for_escaped(record, |core, id, found_none| {
            let waiting = core.busy.remove(id).unwrap_or_default();
            if found_none {
                core.watches.of(id).escapes.ruled_out = true;
                core.look(id);
            }
            waiting.into_iter().for_each(|job| core.when_idle(id, job));
        });
    }

    /// Gives them SIGTERM together with the processes that are still inside.
    pub(super) fn terminate_escaped(&mut self, record: &Record) {
        if !self.nothing_has_escaped(record) {
            self.search_for_escaped(record, |_, _, _| ());
        }
    }

    /// `then` hears whether the search has succeeded and found none.
    fn search_for_escaped(&mut self, record: &Record, then: fn(&mut Core, &AllocationId, bool)) {
        let (id, record, ledger) = (record.id.clone(), record.clone(), self.ledger.clone());
        self.searcher.run(
            move |agent| search(agent, &ledger, &record),
            move |core, found| {
                let found = core.report(format_args!("/{id} search"), "release_failed", found);
                let found_none = found.as_ref().is_some_and(Vec::is_empty);
                if let Some(found) = found {
                    let warning = if found_none { Ok(()) } else { Err(describe(&id, &found)) };
                    core.report(format_args!("/{id}"), "process_escaped", warning);
                    core.watches.of(&id).escapes.found = found;
                    core.signal_escaped(&id);
                }
                then(core, &id, found_none);
            },
        );
    }

    fn signal_escaped(&mut self, id: &AllocationId) {
        let Some(kill) = self.ledger.record(id).and_then(|record| record.kill) else { return };
        let Escapes { found, terminated, .. } = &mut self.watches.of(id).escapes;
        for one in found.iter().filter(|one| one.may_end && process::is_alive(one.process)) {
            if kill.at <= now().uptime {
                process::send(one.process.pid, Signal::SIGKILL);
            } else if terminated.insert(one.process.pid) {
                process::send(one.process.pid, Signal::SIGTERM);
            }
        }
    }
}

fn has_had_processes(record: &Record) -> bool {
    let Some(cgroup) = record.cgroup.as_ref().filter(|cgroup| !cgroup.mock && !record.gpus.is_empty()) else {
        return false;
    };
    let is_known =
        record.had_processes || record.tie.is_some() || record.launch.is_some() || !cgroup.attached.is_empty();
    // Root can join by the cgroup's files, unseen. v2 counts the processor time of whatever has been inside.
    let is_unused =
        || std::fs::read_to_string(cgroup.path.join("cpu.stat")).is_ok_and(|stat| stat.starts_with("usage_usec 0\n"));
    is_known || (cgroup.version == CgroupVersion::V2 && !is_unused())
}

fn has_a_driver(record: &Record) -> bool {
    let Ok(drivers) = procfs::Devices::current() else { return true };
    nodes(record).any(|node| drivers.char_devices.iter().any(|driver| driver.major == node.major))
}

fn nodes(record: &Record) -> impl Iterator<Item = DeviceNumber> {
    record.gpus.iter().flat_map(|grant| &grant.devices).copied()
}

/// Reads the descriptors only of processes that started after the grant, or were put into it.
fn search(agent: &Agent, ledger: &Ledger, record: &Record) -> Result<Vec<Escaped>> {
    let devices: BTreeSet<DeviceNumber> = nodes(record).collect();
    let marker = format!("GPUFENCE_ALLOCATION={}", record.id);
    let is_new = |process| record.granted_at.is_some_and(|at| origin::started_since(process, at.uptime));
    let has_joined = |process| record.members.iter().any(|member| member.process == process);
    let mut found = Vec::new();
    // A tie alone proves nothing: it may be a scheduler's own process. As root, `run` is its own tie.
    for process in process::all()?.filter(|one| is_new(*one) || has_joined(*one) || record.tie == Some(*one)) {
        let mut open = open_devices::of(process.pid, &devices)?;
        if open.is_empty() {
            continue;
        }
        // Another share, or a sibling MIG slice, has every right to the same node.
        let folders = agent.fence.locate(process.pid).folders();
        if let Some(home) = ledger.allocation_at(&folders).and_then(|id| ledger.record(id)) {
            open.retain(|open| nodes(home).all(|node| node != open.device));
        }
        if open.is_empty() {
            continue;
        }
        let mut lineage = successors(Some(process), |one| origin::parent(*one).filter(|_| is_new(*one)));
        if lineage.any(|one| has_joined(one) || origin::has_variable(one, &marker)) {
            found.push(Escaped { process, open, may_end: true });
        } else if is_new(process) && is_guarded_from(agent, &folders, &unshared(ledger, record, &open))? {
            let user = process::open(process.pid).and_then(|process| process.uid().ok()).map(process::user_name);
            let may_end = user.is_some_and(|user| record.owner == Some(Owner::user(&user)));
            found.push(Escaped { process, open, may_end });
        }
    }
    Ok(found)
}

/// Those of the open nodes that a guarded process can have from this allocation only.
fn unshared(ledger: &Ledger, record: &Record, open: &[OpenDevice]) -> BTreeSet<DeviceNumber> {
    let others = ledger.records().filter(|other| other.id != record.id && other.holds());
    let shared: BTreeSet<DeviceNumber> = others.flat_map(|other| nodes(other)).collect();
    let is_card = |node: &DeviceNumber| node.major == DRM_MAJOR && node.minor < DRM_CARD_MINORS;
    open.iter().map(|open| open.device).filter(|node| !shared.contains(node) && !is_card(node)).collect()
}

/// Whether a process in these cgroups is under a guard that denies it one of `nodes`.
fn is_guarded_from(agent: &Agent, folders: &[PathBuf], nodes: &BTreeSet<DeviceNumber>) -> Result<bool> {
    match agent.fence.guards().iter().find(|guard| folders.iter().any(|folder| folder.starts_with(guard))) {
        Some(guard) if !nodes.is_empty() => Ok(fence::opens(&agent.fence.bare(guard.clone()), nodes)? != *nodes),
        _ => Ok(false),
    }
}

fn describe(id: &AllocationId, found: &[Escaped]) -> anyhow::Error {
    const MOST: usize = 8;
    let list: Vec<String> = found
        .iter()
        .take(MOST)
        .map(|one| format!("pid {} has {}", one.process.pid, one.open[0].file.display()))
        .collect();
    let more = if found.len() > MOST { format!(", and {} more", found.len() - MOST) } else { String::new() };
    let fix = match found.iter().find(|one| !one.may_end) {
        Some(other) => format!("the agent will not end pid {}, which is another user's", other.process.pid),
        None => format!("to end them now: gpufence release {id} --kill"),
    };
    anyhow!(
        "{id} keeps its GPUs until the processes that left its cgroup close them ({}{more}); {fix}",
        list.join(", ")
    )
}

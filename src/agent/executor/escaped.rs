//! Escaped processes: those that have left a job's cgroup with one of its GPUs open.
//!
//! On cgroup v2 any user can leave, by asking systemd for a new scope. The kernel checks only at `open`, so
//! such a process can go on using the GPU.
//!
//! The kernel does not say where a process has been. It counts as the job's if it or an ancestor was joined by
//! its pid or has the job's `GPUFENCE_ALLOCATION`, or if it is under a guard that would not have let it open
//! the GPU.

use std::collections::{BTreeSet, HashMap};
use std::iter::successors;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::Result;
use procfs::Current;

use super::Job;
use crate::agent::Agent;
use crate::fence;
use crate::ledger::{EscapedProcess, NodeState};
use crate::model::{AllocationId, Cgroup, CgroupVersion, DRM_MAJOR, DeviceNumber, ProcessId, Record};
use crate::process::open_devices::{self, OpenDevice};
use crate::process::{self, origin};

/// DRM minors below this are `cardN`, which logind opens for a desktop whatever its cgroup denies.
const DRM_CARD_MINORS: u32 = 64;

pub(super) struct Escaped {
    pub process: ProcessId,
    /// False for another user's process that only its place gives away: it may have been sent the descriptor.
    pub may_end: bool,
    open: Vec<OpenDevice>,
}

/// What the last search found for each allocation. None of it is stored: a new agent searches again.
#[derive(Default)]
pub(super) struct Known(Mutex<HashMap<AllocationId, Vec<Escaped>>>);

impl Known {
    /// It searches only once the known ones have let go, since they may have had children.
    pub(super) fn find(&self, agent: &Agent, job: &Job) -> Result<Vec<EscapedProcess>> {
        let mut known = self.0.lock().expect("no panic is survived");
        let mut found = known.remove(&job.record.id).unwrap_or_default();
        found.retain(|one| one.open.iter().any(OpenDevice::is_still_open) && process::is_alive(one.process));
        if found.is_empty() {
            found = search(agent, job)?;
        }
        let describe = |one: &Escaped| EscapedProcess {
            pid: one.process.pid,
            file: one.open[0].file.clone(),
            may_end: one.may_end,
        };
        let described = found.iter().map(describe).collect();
        known.extend((!found.is_empty()).then(|| (job.record.id.clone(), found)));
        Ok(described)
    }
}

/// False if it has never had a process, or if none of its nodes can be opened.
pub(super) fn are_possible(record: &Record, cgroup: &Cgroup) -> bool {
    !cgroup.mock && !record.gpus().is_empty() && has_had_processes(record, cgroup) && has_a_driver(record)
}

fn has_had_processes(record: &Record, cgroup: &Cgroup) -> bool {
    let has_joined = record.resources().is_some_and(|resources| resources.had_processes);
    let is_known = has_joined || record.tie.is_some() || record.launch().is_some() || !cgroup.attached.is_empty();
    // Root can join by the cgroup's files, unseen. v2 counts the processor time of whatever has been inside.
    let is_unused =
        || std::fs::read_to_string(cgroup.path.join("cpu.stat")).is_ok_and(|stat| stat.starts_with("usage_usec 0\n"));
    is_known || (cgroup.version == CgroupVersion::V2 && !is_unused())
}

fn has_a_driver(record: &Record) -> bool {
    let Ok(drivers) = procfs::Devices::current() else { return true };
    record.devices().any(|node| drivers.char_devices.iter().any(|driver| driver.major == node.major))
}

/// Reads the descriptors only of processes that started after the grant, or were put into it.
pub(super) fn search(agent: &Agent, Job { node, record, .. }: &Job) -> Result<Vec<Escaped>> {
    let devices: BTreeSet<DeviceNumber> = record.devices().collect();
    let marker = format!("GPUFENCE_ALLOCATION={}", record.id);
    let is_new = |process| record.granted_at().is_some_and(|at| origin::started_since(process, at.uptime));
    let has_joined = |process| record.members.iter().any(|member| member.process == process);
    let mut found = Vec::new();
    // A tie alone proves nothing: it may be a scheduler's own process. As root, `run` is its own tie.
    for process in process::all()?.filter(|one| is_new(*one) || has_joined(*one) || record.tie == Some(*one)) {
        let mut open = open_devices::of(process.pid, &devices)?;
        if open.is_empty() {
            continue;
        }
        let folders = match agent.fence.cgroups_of(process.pid) {
            Err(_) if !process::is_alive(process) => continue,
            folders => folders?,
        };
        // Another share, or a sibling MIG slice, has every right to the same node.
        if let Some(home) = node.allocation_at(&folders).and_then(|id| node.record(id)) {
            open.retain(|open| home.devices().all(|device| device != open.device));
        }
        if open.is_empty() {
            continue;
        }
        let mut lineage = successors(Some(process), |one| origin::parent(*one).filter(|_| is_new(*one)));
        if lineage.any(|one| has_joined(one) || origin::has_variable(one, &marker)) {
            found.push(Escaped { process, open, may_end: true });
        } else if is_new(process) && is_guarded_from(agent, &folders, &unshared(node, record, &open))? {
            let uid = process::status(process.pid).map(|status| status.ruid);
            let may_end = uid.is_some() && record.owner.as_ref().and_then(|owner| owner.uid()) == uid;
            found.push(Escaped { process, open, may_end });
        }
    }
    Ok(found)
}

/// Those of the open nodes that a guarded process can have from this allocation only.
fn unshared(node: &NodeState, record: &Record, open: &[OpenDevice]) -> BTreeSet<DeviceNumber> {
    let others = node.records().filter(|other| other.id != record.id && other.holds());
    let shared: BTreeSet<DeviceNumber> = others.flat_map(|other| other.devices()).collect();
    let is_card = |device: &DeviceNumber| device.major == DRM_MAJOR && device.minor < DRM_CARD_MINORS;
    open.iter().map(|open| open.device).filter(|device| !shared.contains(device) && !is_card(device)).collect()
}

/// Whether a process in these cgroups is under a guard that denies it one of `nodes`.
fn is_guarded_from(agent: &Agent, folders: &[PathBuf], nodes: &BTreeSet<DeviceNumber>) -> Result<bool> {
    match agent.fence.guards().iter().find(|guard| folders.iter().any(|folder| folder.starts_with(guard))) {
        Some(guard) if !nodes.is_empty() => Ok(fence::opens(&agent.fence.cgroup_at(guard.clone()), nodes)? != *nodes),
        _ => Ok(false),
    }
}

//! Allocations.

use std::collections::BTreeMap;

use crate::agent::{Caller, Snapshot};
use crate::model::{ExitStatus, Extension, Phase, Record, Role, rounded};
use crate::wire::{self, State};

pub(in crate::api) fn state(record: &Record) -> State {
    state_of(record.public_phase())
}

pub(super) fn state_of(phase: Phase) -> State {
    match phase {
        Phase::Queued | Phase::Preparing => State::Queued,
        Phase::Active => State::Active,
        Phase::Releasing => State::Releasing,
        Phase::Released => State::Released,
    }
}

pub(super) fn may_see_command(caller: &Caller, record: &Record) -> bool {
    caller.role == Role::Admin || caller.owns(record)
}

/// With what only its owner and admins may see.
pub(in crate::api) fn allocation_for(caller: &Caller, snapshot: &Snapshot, record: &Record) -> wire::Allocation {
    describe(snapshot, record, state(record), may_see_command(caller, record))
}

/// As anybody may see it.
pub(in crate::api) fn allocation(snapshot: &Snapshot, record: &Record) -> wire::Allocation {
    describe(snapshot, record, state(record), false)
}

/// With its GPUs and its cgroup, also while its command is only about to start.
pub(crate) fn granted_allocation(snapshot: &Snapshot, record: &Record) -> wire::Allocation {
    describe(snapshot, record, state_of(record.phase()), false)
}

fn describe(snapshot: &Snapshot, record: &Record, state: State, is_own: bool) -> wire::Allocation {
    let (ending, attempt) = (record.ending().filter(|_| state != State::Queued), record.attempt.as_ref());
    let InQueue { queue_position, waiting, estimated_start, likely_start } = in_queue(snapshot, record, state, is_own);
    let cgroup = record.cgroup().filter(|_| state != State::Queued);
    let gpus = if cgroup.is_some() { record.gpus() } else { &[] };
    let is_granted = |device: &_| gpus.iter().any(|grant| grant.devices.contains(device));
    wire::Allocation {
        id: record.id.clone(),
        number: record.number(),
        state,
        owner: record.owner.as_ref().map(ToString::to_string),
        origin: record.origin,
        request: record.request_as_made().into(),
        queue_position,
        waiting,
        estimated_start,
        likely_start,
        priority: record.priority,
        cpus: counted_cpus(record),
        memory_mib: record.request.memory_mib,
        extensions: record.extensions.iter().map(extension).collect(),
        time_limit_seconds: record.time_limit.map(|limit| limit.as_secs()),
        command: record.command.clone().filter(|_| is_own),
        gpus: gpus
            .iter()
            .map(|grant| wire::GrantedGpu { id: grant.id.clone(), index: grant.index, devices: grant.devices.clone() })
            .collect(),
        denied_devices: snapshot
            .node
            .discovery()
            .classes
            .gpu_nodes
            .iter()
            .filter(|device| !is_granted(device))
            .copied()
            .collect(),
        env: if cgroup.is_some() { record.env() } else { BTreeMap::new() },
        cdi_device: cgroup.and_then(|_| record.cdi_device()),
        cgroup: cgroup.map(|cgroup| wire::Cgroup {
            version: cgroup.version,
            // Somebody else may have given an adopted cgroup a name that is not UTF-8.
            path: cgroup.path.to_string_lossy().into_owned().into(),
            procs_files: cgroup.procs_files().iter().map(|file| file.to_string_lossy().into_owned().into()).collect(),
            attached: cgroup.attached.iter().map(|attached| attached.name.clone()).collect(),
        }),
        enforced: cgroup.filter(|cgroup| !cgroup.mock).map_or_else(wire::Enforced::default, |cgroup| wire::Enforced {
            devices: true,
            cpu: cgroup.cpu.is_some(),
            memory: cgroup.memory.is_some(),
            gpu_memory: snapshot.node.enforces_gpu_memory(record),
        }),
        created_at: record.created_at,
        granted_at: cgroup.and(record.granted_at()).map(|at| at.wall),
        expires_at: record.expiry().map(|(at, _)| at.wall),
        drain_at: (state == State::Active).then(|| snapshot.node.drain_of(record)).flatten(),
        kill_at: ending.zip(record.kill_at()).map(|(it, at)| it.since.plus(at.saturating_sub(it.since.uptime)).wall),
        released_at: record.released_at(),
        release_reason: ending.and(record.release_reason()),
        release_detail: ending
            .and_then(|_| if is_own { record.private_release_detail() } else { record.release_detail() }),
        outcome: record.outcome(),
        exit_code: record.exit_code(),
        signal: record.exit_status().and_then(signal_name),
        stats: stats(record),
        idle_seconds: snapshot.node.idle_time(record).map(|time| time.as_secs()),
        retry_of: attempt.and_then(|attempt| attempt.previous.clone()),
        retried_as: attempt.and_then(|attempt| attempt.next.clone()),
    }
}

/// The fields of an allocation, and of its job, that only a queued one has.
#[derive(Default)]
pub(super) struct InQueue {
    pub queue_position: Option<usize>,
    pub waiting: Option<wire::Waiting>,
    pub estimated_start: Option<wire::Timestamp>,
    pub likely_start: Option<wire::Timestamp>,
}

pub(super) fn in_queue(snapshot: &Snapshot, record: &Record, state: State, is_own: bool) -> InQueue {
    if record.phase() == Phase::Queued {
        let outlook = snapshot.forecast().outlook(&snapshot.node, record, is_own);
        return InQueue {
            queue_position: Some(outlook.position),
            waiting: Some(outlook.waiting),
            estimated_start: outlook.starts.latest,
            likely_start: outlook.starts.likely,
        };
    }
    if state != State::Queued {
        return InQueue::default();
    }
    let waiting = match record.ending().and_then(|ending| ending.fault.as_deref()) {
        Some(fault) => wire::Waiting::for_host(fault, is_own),
        None => wire::WaitReason::Gpus.because("its turn has come, and it is starting"),
    };
    InQueue { queue_position: Some(1), waiting: Some(waiting), ..InQueue::default() }
}

pub(super) fn counted_cpus(record: &Record) -> Option<f64> {
    Some(record.cpus()).filter(|cpus| *cpus > 0.0)
}

fn extension(Extension { at, by, from, to }: &Extension) -> wire::Extension {
    wire::Extension { at: *at, by: by.clone(), from_seconds: from.as_secs(), to_seconds: to.as_secs() }
}

fn signal_name(status: ExitStatus) -> Option<String> {
    let ExitStatus::Signal(number) = status else { return None };
    Some(
        nix::sys::signal::Signal::try_from(number)
            .map_or_else(|_| format!("signal {number}"), |signal| signal.to_string()),
    )
}

fn stats(record: &Record) -> wire::Stats {
    let (measured, totals) = (&record.measured, record.measured.totals());
    let end = record.released_at().unwrap_or_else(wire::Timestamp::now);
    let held = record
        .granted_at()
        .filter(|_| !record.awaits_launch())
        .map_or(0.0, |at| end.duration_since(at.wall).as_secs_f64().max(0.0));
    let cpu_time = record.resources().and_then(|resources| resources.cpu_time);
    wire::Stats {
        gpu_seconds: rounded(record.gpus().iter().fold(0.0, |sum, grant| sum + grant.fraction * held)),
        idle_gpu_seconds: totals.idle_gpu_seconds.map(rounded),
        mean_utilization_percent: measured.mean_utilization_percent().map(rounded),
        peak_gpu_memory_mib: measured.peak_memory_mib,
        energy_joules: totals.energy_joules.map(rounded),
        peak_memory_mib: record.resources().and_then(|resources| resources.memory.peak_mib),
        user_cpu_seconds: cpu_time.map(|time| time.user_ms as f64 / 1000.0),
        system_cpu_seconds: cpu_time.map(|time| time.system_ms as f64 / 1000.0),
    }
}

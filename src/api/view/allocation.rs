//! Allocations.

use std::collections::BTreeMap;

use crate::agent::Snapshot;
use crate::model::{Phase, Record};
use crate::wire::{self, State};

pub(in crate::api) fn state(record: &Record) -> State {
    match record.phase() {
        Phase::Queued | Phase::Preparing => State::Queued,
        Phase::Active => State::Active,
        Phase::Releasing => State::Releasing,
        Phase::Released => State::Released,
    }
}

/// The records that callers know of and that are not released, in order of arrival.
pub(in crate::api) fn live(snapshot: &Snapshot) -> impl Iterator<Item = &Record> {
    snapshot.node.records_in_order_after(0).map(AsRef::as_ref).filter(|record: &&Record| record.is_public())
}

pub(crate) fn allocation(snapshot: &Snapshot, record: &Record) -> wire::Allocation {
    let state = state(record);
    let cgroup = record.cgroup().filter(|_| state != State::Queued);
    let gpus = if cgroup.is_some() { record.gpus() } else { &[] };
    let is_granted = |device: &_| gpus.iter().any(|grant| grant.devices.contains(device));
    wire::Allocation {
        id: record.id.clone(),
        state,
        owner: record.owner.as_ref().map(ToString::to_string),
        origin: record.origin,
        request: record.request.clone(),
        queue_position: (state == State::Queued).then(|| snapshot.node.queue_position(record).unwrap_or(0) + 1),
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
        }),
        created_at: record.created_at,
        granted_at: record.granted_at().map(|at| at.wall),
        expires_at: record.expiry().map(|(at, _)| at.wall),
        released_at: record.released_at(),
        release_reason: record.release_reason(),
        exit_code: record.exit_code(),
    }
}

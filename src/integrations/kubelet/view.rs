//! What the agent's state means for pods. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use super::containers;
use super::protocol::{Assigned, Device, DeviceFile, Equipment, NumaNode, Offer, Topology};
use crate::integrations::{is_withheld, trusted_label};
use crate::model::DEVICE_PLUGIN_LABEL;
use crate::wire::{self, Allocation, DeviceNumber, Gpu, GpuId, State, WithheldReason};

pub(super) const UNHEALTHY: &str = "Unhealthy";
const RUNTIME_VARIABLE: &str = "NVIDIA_VISIBLE_DEVICES";

pub(super) struct View {
    pub gpus: Vec<Gpu>,
    /// Those not yet released.
    pub allocations: Vec<Allocation>,
    pub shared: Vec<DeviceNumber>,
    /// Those that have a file in `/dev`.
    pub files: BTreeMap<DeviceNumber, String>,
}

/// The GPU that a device name stands for.
pub(super) fn gpu_of(name: &str) -> GpuId {
    GpuId::new(name.rsplit_once("::").map_or(name, |(id, _)| id))
}

impl View {
    /// The kubelet keeps a pod's device files across reboots, and `/dev/nvidia3` may be another GPU by
    /// then. With the files in the name, it sees the old device gone and does not start that pod.
    pub(super) fn name(&self, gpu: &Gpu) -> String {
        let files: Vec<&str> = gpu.devices.iter().filter_map(|node| self.files.get(node)).map(String::as_str).collect();
        format!("{}::{}", gpu.id, hex::encode(&Sha256::digest(files.join(" "))[..4]))
    }

    pub(super) fn find(&self, name: &str) -> Result<&Gpu> {
        let gpu = self.gpus.iter().find(|gpu| gpu.id == gpu_of(name));
        let gpu = gpu.with_context(|| format!("the node has no GPU {name:?}"))?;
        ensure!(self.name(gpu) == name, "the device files of GPU {} have changed; make the pod anew", gpu.index);
        Ok(gpu)
    }

    /// The plugin's allocations, each with the id that its GPU had at the grant.
    pub(super) fn holds(&self) -> impl Iterator<Item = (&GpuId, &Allocation)> {
        let is_ours =
            |one: &&Allocation| one.state == State::Active && trusted_label(one, DEVICE_PLUGIN_LABEL).is_some();
        self.allocations.iter().filter(is_ours).filter_map(|hold| Some((&hold.gpus.first()?.id, hold)))
    }

    pub(super) fn hold(&self, gpu: &Gpu) -> Option<&Allocation> {
        self.holds().find(|(id, _)| **id == gpu.id).map(|(_, hold)| hold)
    }

    /// Refuses a GPU that no further pod may get.
    pub(super) fn check_in_service(&self, gpu: &Gpu) -> Result<()> {
        let held = self.hold(gpu).is_some();
        // A pod's processes are outside the allocation's cgroup, so the agent calls its GPU busy.
        if let Some(why) = gpu.withheld.iter().find(|why| !(held && why.reason == WithheldReason::Busy)) {
            bail!("GPU {} is {}", gpu.index, wire::word(why.reason));
        }
        if let Some(holder) = gpu.allocations.first().filter(|_| !held) {
            bail!("GPU {} belongs to the allocation {holder}", gpu.index);
        }
        match gpu.devices.iter().find(|node| !self.files.contains_key(node)) {
            Some(node) => bail!("GPU {} has no file in /dev for the device {node}", gpu.index),
            None => Ok(()),
        }
    }

    pub(super) fn offer(&self, resource: &str, assigned: &[Assigned]) -> Offer {
        // No new grant overtakes the queue, so a pod that came now would be refused for good.
        let in_service = self.gpus.iter().filter(|gpu| gpu.withheld.is_empty()).count();
        let is_ahead = |entry: &Allocation| entry.state == State::Queued && entry.request.count() <= in_service;
        let has_queue = self.allocations.iter().any(is_ahead);
        let device = |gpu: &Gpu| {
            let name = self.name(gpu);
            let is_in_use_as_another = assigned.iter().any(|set| {
                set.devices.iter().any(|old| gpu_of(old) == gpu.id && (*old != name || set.resource != resource))
            });
            let is_healthy =
                self.check_in_service(gpu).is_ok() && !is_in_use_as_another && (!has_queue || self.hold(gpu).is_some());
            Device {
                name,
                health: if is_healthy { "Healthy" } else { UNHEALTHY }.into(),
                topology: gpu.numa_node.map(|node| Topology { nodes: vec![NumaNode { id: node.into() }] }),
            }
        };
        let is_offered = |gpu: &&Gpu| !is_withheld(gpu, WithheldReason::Excluded);
        Offer { devices: self.gpus.iter().filter(is_offered).map(device).collect() }
    }

    /// What a container needs to use the GPUs of `holds`. It sees no others, so it needs no ordinals.
    pub(super) fn equipment(&self, holds: &[Allocation]) -> Equipment {
        let mut holds: Vec<&Allocation> = holds.iter().collect();
        holds.sort_by_key(|hold| hold.gpus.first().map(|gpu| gpu.index));
        let gpus = || holds.iter().flat_map(|hold| &hold.gpus);
        let nodes: BTreeSet<&DeviceNumber> = gpus().flat_map(|gpu| &gpu.devices).chain(&self.shared).collect();
        let file = |path: &String| DeviceFile {
            container_path: path.clone(),
            host_path: path.clone(),
            permissions: "rw".into(),
        };
        let visible = holds.iter().filter_map(|hold| hold.env.get(RUNTIME_VARIABLE)).map(String::as_str);
        let visible = visible.filter(|name| *name != "void").collect::<Vec<_>>().join(",");
        Equipment {
            env: [(RUNTIME_VARIABLE.into(), if visible.is_empty() { "void".into() } else { visible })].into(),
            mounts: gpus().map(|gpu| containers::mark(&gpu.id)).collect(),
            files: nodes.into_iter().filter_map(|node| self.files.get(node)).map(file).collect(),
        }
    }
}

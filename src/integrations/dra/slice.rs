//! Which GPUs the scheduler may give to claims, and what it knows of them. No I/O.

use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

use super::grant::POD_LABEL;
use crate::integrations::kubernetes::has_queue;
use crate::integrations::trusted_label;
use crate::wire::{self, Allocation, Gpu, GpuId, Link, Reservation, State, WithheldReason};

/// The API server's limits.
const MAX_DEVICES: usize = 128;
const MAX_TEXT_BYTES: usize = 64;
/// The score of one NVLink or XGMI link.
const DIRECT: u32 = 100;

/// The agent's state.
pub(super) struct Host {
    pub gpus: Vec<Gpu>,
    pub links: Vec<Link>,
    /// Those not yet released.
    pub allocations: Vec<Allocation>,
    pub reservations: Vec<Reservation>,
}

/// A claim keeps it across reboots, so it follows the id, which itself need not be a DNS label.
pub(super) fn device_name(gpu: &GpuId) -> String {
    format!("gpu-{}", hex::encode(&Sha256::digest(gpu.as_str())[..6]))
}

impl Host {
    /// The `devices` of the node's ResourceSlice.
    pub(super) fn devices(&self) -> Vec<Value> {
        // The pods' own GPUs go too. The scheduler would give each to the next pod just as a waiting job gets it.
        if has_queue(&self.gpus, &self.allocations, POD_LABEL) {
            return Vec::new();
        }
        self.gpus.iter().filter(|gpu| self.is_offered(gpu)).take(MAX_DEVICES).map(|gpu| self.device(gpu)).collect()
    }

    fn is_offered(&self, gpu: &Gpu) -> bool {
        let is_ours = |one: &Allocation| one.state == State::Active && trusted_label(one, POD_LABEL).is_some();
        // A pod has no time limit, so it is in the way of any reservation, however far off.
        let is_kept = |it: &Reservation| it.gpu_ids.contains(&gpu.id) && !it.users.iter().any(|user| user == "root");
        gpu.withheld.iter().all(|why| why.reason == WithheldReason::Unhealthy)
            && gpu.allocations.iter().all(|id| self.allocations.iter().any(|one| one.id == *id && is_ours(one)))
            && !self.reservations.iter().any(is_kept)
    }

    fn device(&self, gpu: &Gpu) -> Value {
        let text = |text: &str| json!({"string": text[..text.floor_char_boundary(MAX_TEXT_BYTES)]});
        let number = |number: u32| json!({"int": number});
        let attributes = [
            ("id", Some(text(gpu.id.as_str()))),
            ("index", Some(number(gpu.index))),
            ("vendor", Some(text(&wire::word(gpu.vendor)))),
            // A selector that names a missing attribute stops the scheduling of its pod on every node.
            ("model", Some(text(gpu.model.as_deref().unwrap_or_default()))),
            ("numaNode", gpu.numa_node.map(number)),
            ("linkGroup", Some(number(self.link_group(gpu)))),
            ("linkedGpus", Some(json!({"int": self.linked(&gpu.id).count()}))),
            ("healthy", Some(json!({"bool": gpu.withheld.is_empty()}))),
        ];
        let known: Map<_, _> = attributes.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect();
        let memory = format!("{}Mi", gpu.memory_mib.unwrap_or(0));
        json!({"name": device_name(&gpu.id), "attributes": known, "capacity": {"memory": {"value": memory}}})
    }

    fn linked(&self, gpu: &GpuId) -> impl Iterator<Item = &GpuId> {
        let both_ways =
            self.links.iter().filter(|link| link.score >= DIRECT).flat_map(|it| [(&it.a, &it.b), (&it.b, &it.a)]);
        both_ways.filter_map(move |(from, to)| (from == gpu).then_some(to))
    }

    /// The lowest index among the GPUs that it reaches over direct links.
    fn link_group(&self, gpu: &Gpu) -> u32 {
        let (mut reached, mut next) = (vec![&gpu.id], 0);
        while let Some(&from) = reached.get(next) {
            let new: Vec<&GpuId> = self.linked(from).filter(|to| !reached.contains(to)).collect();
            reached.extend(new);
            next += 1;
        }
        self.gpus.iter().filter(|other| reached.contains(&&other.id)).map(|other| other.index).fold(gpu.index, u32::min)
    }
}

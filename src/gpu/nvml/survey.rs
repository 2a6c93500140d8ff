//! What NVML knows that seldom changes: sizes, MIG slices and links.

use std::collections::BTreeMap;

use nvml_wrapper::Device;
use nvml_wrapper::enum_wrappers::device::{TemperatureThreshold, TopologyLevel};
use nvml_wrapper::error::NvmlError;

use super::raw::{self, Library};
use crate::gpu::nvidia::{Card, Instance};
use crate::gpu::{mib, pairs, score};
use crate::model::{GpuId, PciAddress};

/// `NVML_NVLINK_MAX_LINKS` of the newest drivers. A card refuses the numbers that it does not have.
const MAX_LINKS: u32 = 36;

#[derive(Clone, Default, PartialEq)]
pub(in crate::gpu) struct Survey {
    pub cards: BTreeMap<PciAddress, Facts>,
    /// The lower address first.
    pub links: BTreeMap<(PciAddress, PciAddress), Link>,
}

#[derive(Clone, Default, PartialEq)]
pub(in crate::gpu) struct Facts {
    pub uuid: Option<GpuId>,
    pub model: Option<String>,
    pub memory_mib: Option<u64>,
    pub slowdown_celsius: Option<u32>,
    pub shutdown_celsius: Option<u32>,
    pub mig_enabled: bool,
    /// In the order of their instances.
    pub slices: Vec<Slice>,
}

#[derive(Clone, PartialEq)]
pub(in crate::gpu) struct Slice {
    pub instance: Instance,
    /// NVML's, among those of its card.
    pub index: u32,
    pub uuid: Option<GpuId>,
    pub model: Option<String>,
    pub memory_mib: Option<u64>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(in crate::gpu) struct Link {
    /// The score of the path over PCIe.
    pub pci: Option<u32>,
    pub nvlinks: u32,
}

impl Survey {
    /// This one, brought up to date. What the library does not say now stays as it was.
    pub(super) fn renewed(&self, library: &Library, cards: &[Card]) -> Self {
        let mut survey = self.clone();
        let mut reached = Vec::new();
        for card in cards {
            let Ok(device) = library.device(card.address) else { continue };
            let uuid = device.uuid();
            if matches!(uuid, Err(NvmlError::GpuLost)) {
                continue;
            }
            let uuid = uuid.ok().map(GpuId::new);
            let same = |old: &&Facts| uuid.is_none() || old.uuid.is_none() || old.uuid == uuid;
            let old = self.cards.get(&card.address).filter(same).cloned().unwrap_or_default();
            survey.cards.insert(card.address, facts(&device, card, uuid, old));
            reached.push((card.address, Ends::of(&device), device));
        }
        reached.sort_by_key(|(address, ..)| *address);
        for (a, b) in pairs(reached.len()) {
            let ((here, near, device), (there, far, _)) = (&reached[a], &reached[b]);
            let pci = library.device(*there).and_then(|other| device.topology_common_ancestor(other)).ok();
            let direct = near.peers.iter().filter(|peer| *peer == there).count() as u32;
            let link = Link { pci: pci.map(pci_score), nvlinks: direct + near.switches.min(far.switches) };
            survey.links.insert((*here, *there), link);
        }
        survey
    }
}

/// `None` if the card does not say.
pub(super) fn mig_enabled(device: &Device) -> Option<bool> {
    match device.mig_mode() {
        Ok(mode) => Some(mode.current != 0),
        Err(NvmlError::NotSupported | NvmlError::FailedToLoadSymbol(_)) => Some(false),
        Err(_) => None,
    }
}

fn facts(device: &Device, card: &Card, uuid: Option<GpuId>, old: Facts) -> Facts {
    let mig_enabled = mig_enabled(device).unwrap_or(old.mig_enabled || card.is_divided);
    Facts {
        uuid: uuid.or(old.uuid),
        model: device.name().ok().or(old.model),
        memory_mib: size(device).or(old.memory_mib),
        slowdown_celsius: device.temperature_threshold(TemperatureThreshold::Slowdown).ok().or(old.slowdown_celsius),
        shutdown_celsius: device.temperature_threshold(TemperatureThreshold::Shutdown).ok().or(old.shutdown_celsius),
        mig_enabled,
        slices: if mig_enabled { slices(device, card, &old.slices) } else { Vec::new() },
    }
}

fn size(device: &Device) -> Option<u64> {
    raw::memory(device).ok().map(|(total, _)| mib(total))
}

fn slices(device: &Device, card: &Card, old: &[Slice]) -> Vec<Slice> {
    // A slice that NVML will not speak of now is kept while the driver's files show it.
    let kept = old.iter().filter(|slice| card.instances.contains(&slice.instance));
    let mut slices: BTreeMap<_, _> = kept.map(|slice| (slice.instance, slice.clone())).collect();
    // The count is the most that there could be, and any index below it may be unused.
    for index in 0..device.mig_device_count().unwrap_or(0) {
        let Ok(slice) = device.mig_device_by_index(index) else { continue };
        let Ok(instance) = raw::instance(&slice) else { continue };
        let old = slices.remove(&instance);
        let uuid = match &old {
            // It may have been granted under the id that it has.
            Some(Slice { uuid: None, .. }) => None,
            _ => slice.uuid().ok().map(GpuId::new).or_else(|| old.as_ref()?.uuid.clone()),
        };
        let model = slice.name().ok().or_else(|| old.as_ref()?.model.clone());
        let memory_mib = size(&slice).or_else(|| old.as_ref()?.memory_mib);
        slices.insert(instance, Slice { instance, index, uuid, model, memory_mib });
    }
    slices.into_values().collect()
}

/// Where a card's working NVLinks lead.
#[derive(Default)]
struct Ends {
    peers: Vec<PciAddress>,
    switches: u32,
}

impl Ends {
    fn of(device: &Device) -> Self {
        let mut ends = Self::default();
        for number in 0..MAX_LINKS {
            let link = device.link_wrapper_for(number);
            if !link.is_active().unwrap_or(false) {
                continue;
            }
            if raw::leads_to_switch(device, number).unwrap_or(false) {
                ends.switches += 1;
            } else {
                ends.peers.extend(link.remote_pci_info().ok().and_then(|end| end.bus_id.parse::<PciAddress>().ok()));
            }
        }
        ends
    }
}

fn pci_score(level: TopologyLevel) -> u32 {
    match level {
        TopologyLevel::Internal => score::SAME_BOARD,
        TopologyLevel::Single => score::ONE_SWITCH,
        TopologyLevel::Multiple => score::SEVERAL_SWITCHES,
        TopologyLevel::HostBridge => score::HOST_BRIDGE,
        TopologyLevel::Node => score::SAME_SOCKET,
        TopologyLevel::System => score::ACROSS_SOCKETS,
    }
}

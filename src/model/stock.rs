//! The GPUs that a node knows of, and what withholds them. Stored, and kept across boots.

use serde::{Deserialize, Serialize};

use super::{AllocationId, DeviceNumber, Gpu, GpuId, PciAddress};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stock {
    /// The boot in which the cards' device numbers were true.
    pub boot_id: String,
    /// A card's position is its index.
    pub cards: Vec<Card>,
    pub cordon: Option<Cordon>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Cordon {
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Card {
    pub gpu: Gpu,
    pub missing: bool,
    pub cordon: Option<Cordon>,
    pub fault: Option<String>,
    /// The setting that keeps it off the offer.
    #[serde(skip)]
    pub excluded: Option<&'static str>,
    /// Former ids under which allocations hold its nodes.
    #[serde(skip)]
    pub aliases: Vec<GpuId>,
}

impl Card {
    pub(crate) fn new(gpu: Gpu) -> Self {
        Self { gpu, missing: false, cordon: None, fault: None, excluded: None, aliases: Vec::new() }
    }

    /// Whether `name` is its id, index, PCI address or one of its nodes.
    pub(crate) fn answers_to(&self, index: usize, name: &str) -> bool {
        name.eq_ignore_ascii_case(self.gpu.id.as_str())
            || name.parse() == Ok(index)
            || name.parse::<PciAddress>().is_ok_and(|address| self.gpu.pci_address == Some(address))
            || name.parse::<DeviceNumber>().is_ok_and(|device| self.gpu.devices.contains(&device))
    }
}

/// A process on a GPU, and whose it is.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct GpuUser {
    pub pid: u32,
    pub user: Option<String>,
    pub allocation: Option<AllocationId>,
    pub memory_mib: Option<u64>,
}

//! The known GPUs, with their cordons and faults.

use serde::{Deserialize, Serialize};

use super::all;
use crate::model::{self, DeviceNumber, GpuId, GpuKind, PciAddress, Remedy, Vendor};

#[derive(Serialize, Deserialize)]
pub(super) struct Inventory {
    boot_id: String,
    cards: Vec<KnownGpu>,
    cordon: Option<Cordon>,
}

#[derive(Serialize, Deserialize)]
struct Cordon {
    reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct KnownGpu {
    gpu: Gpu,
    missing: bool,
    cordon: Option<Cordon>,
    fault: Option<String>,
    /// That of `fault`. The first release stored none.
    #[serde(default)]
    remedy: Option<Remedy>,
    #[serde(default)]
    condition: Option<(String, Remedy)>,
}

#[derive(Serialize, Deserialize)]
struct Gpu {
    id: GpuId,
    provisional: bool,
    #[serde(default)]
    uuid: Option<GpuId>,
    vendor: Vendor,
    #[serde(default)]
    kind: GpuKind,
    #[serde(default)]
    lacks_slices: bool,
    model: Option<String>,
    parent: Option<GpuId>,
    pci_address: Option<PciAddress>,
    numa_node: Option<u32>,
    memory_mib: Option<u64>,
    devices: Vec<DeviceNumber>,
}

impl From<&model::Inventory> for Inventory {
    fn from(inventory: &model::Inventory) -> Self {
        let cordon = inventory.cordon.clone().map(|cordon| Cordon { reason: cordon.reason });
        Self { boot_id: inventory.boot_id.clone(), cards: all(inventory.gpus.clone()), cordon }
    }
}

impl From<Inventory> for model::Inventory {
    fn from(Inventory { boot_id, cards, cordon }: Inventory) -> Self {
        Self { boot_id, gpus: all(cards), cordon: cordon.map(|cordon| model::Cordon { reason: cordon.reason }) }
    }
}

impl From<model::KnownGpu> for KnownGpu {
    fn from(known: model::KnownGpu) -> Self {
        let (fault, remedy) = known.fault.map(|fault| (fault.detail, fault.remedy)).unzip();
        let cordon = known.cordon.map(|cordon| Cordon { reason: cordon.reason });
        let condition = known.condition.map(|fault| (fault.detail, fault.remedy));
        Self { gpu: known.gpu.into(), missing: known.missing, cordon, fault, remedy, condition }
    }
}

impl From<KnownGpu> for model::KnownGpu {
    fn from(known: KnownGpu) -> Self {
        Self {
            missing: known.missing,
            cordon: known.cordon.map(|cordon| model::Cordon { reason: cordon.reason }),
            fault: known.fault.map(|detail| model::Fault { detail, remedy: known.remedy.unwrap_or(Remedy::Reset) }),
            condition: known.condition.map(|(detail, remedy)| model::Fault { detail, remedy }),
            ..Self::new(known.gpu.into())
        }
    }
}

/// Copies each field, so that one which either side lacks does not compile.
macro_rules! convert_gpu {
    ($from:ty => $to:ty) => {
        impl From<$from> for $to {
            fn from(gpu: $from) -> Self {
                Self {
                    id: gpu.id,
                    provisional: gpu.provisional,
                    uuid: gpu.uuid,
                    vendor: gpu.vendor,
                    kind: gpu.kind,
                    lacks_slices: gpu.lacks_slices,
                    model: gpu.model,
                    parent: gpu.parent,
                    pci_address: gpu.pci_address,
                    numa_node: gpu.numa_node,
                    memory_mib: gpu.memory_mib,
                    devices: gpu.devices,
                }
            }
        }
    };
}
convert_gpu!(model::Gpu => Gpu);
convert_gpu!(Gpu => model::Gpu);

//! Tells integrated and virtual adapters from the GPUs that a host has for computing.
//!
//! No driver says which it is. When in doubt a GPU is dedicated, since then it stays on offer and guarded.

use std::path::Path;

use super::host;
use crate::model::{GpuKind, PciAddress};

const INTEL: u32 = 0x8086;
const AMD: u32 = 0x1002;
/// Red Hat's virtio and QXL, QEMU, VMware, VirtualBox, Microsoft's Hyper-V, and Parallels.
const HYPERVISORS: [u32; 7] = [0x1af4, 0x1b36, 0x1234, 0x15ad, 0x80ee, 0x1414, 0x1ab8];
const VIRTUAL_DRIVERS: [&str; 4] = ["virtio_gpu", "virtio-pci", "virtio-mmio", "vmwgfx"];
/// The neural units in Intel's and AMD's processors.
const NPU_DRIVERS: [&str; 2] = ["intel_vpu", "amdxdna"];

/// The `gfx_target_version`s of the GPUs in Ryzen processors. That of the MI300A is a dedicated GPU's too.
const RYZEN_TARGETS: [u64; 15] = [
    80_001, 90_002, 90_009, 90_012, 100_103, 100_303, 100_305, 100_306, 100_307, 110_003, 110_500, 110_501, 110_502,
    110_503, 110_504,
];
/// Their PCI device ids, for a kernel that has no kfd topology.
const RYZEN_DEVICES: [u32; 20] = [
    0x1114, 0x13c0, 0x1506, 0x150e, 0x1586, 0x15bf, 0x15c8, 0x15d8, 0x15dd, 0x15e7, 0x1636, 0x1638, 0x163f, 0x164c,
    0x164d, 0x164e, 0x1681, 0x1900, 0x1901, 0x9874,
];

/// Of the device in this folder of sysfs.
pub(super) fn of_device(folder: &Path, address: Option<PciAddress>, driver: Option<&str>) -> GpuKind {
    let (vendor, device) = (pci_id(folder, "vendor"), pci_id(folder, "device"));
    let driver = driver.unwrap_or_default();
    if vendor.is_some_and(|vendor| HYPERVISORS.contains(&vendor)) || VIRTUAL_DRIVERS.contains(&driver) {
        return GpuKind::Virtual;
    }
    let is_integrated = match (address, vendor) {
        (None, _) => true,
        _ if NPU_DRIVERS.contains(&driver) => true,
        // Every Intel processor has its GPU in this slot. Cards are behind a bridge.
        (Some(address), Some(INTEL)) => (address.domain, address.bus, address.device) == (0, 0, 2),
        (Some(_), Some(AMD)) => device.is_some_and(|device| RYZEN_DEVICES.contains(&device)),
        _ => false,
    };
    if is_integrated { GpuKind::Integrated } else { GpuKind::Dedicated }
}

/// Of a node of the kfd topology, by its `gfx_target_version` and its `device_id`.
pub(super) fn of_kfd_node(target: Option<u64>, device: Option<u64>) -> GpuKind {
    let is_ryzen = target.is_some_and(|target| RYZEN_TARGETS.contains(&target))
        || device.is_some_and(|device| RYZEN_DEVICES.map(u64::from).contains(&device));
    if is_ryzen { GpuKind::Integrated } else { GpuKind::Dedicated }
}

/// The `vendor` or `device` of a PCI device.
pub(super) fn pci_id(folder: &Path, file: &str) -> Option<u32> {
    let text = host::value::<String>(folder.join(file))?.to_lowercase();
    u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()
}

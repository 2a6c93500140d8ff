//! What hardware is there, how it is doing and who uses it. One file per source.

mod declared;
mod host;
mod majors;
mod nvidia;
mod score;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::Result;

use crate::config;
use crate::model::{DeviceNumber, Gpu, GpuId, Inventory, PciAddress, Readings, SIMULATED_MAJOR, Warning};
use host::Host;
use majors::Majors;

pub(crate) struct Hardware {
    settings: config::Gpus,
    host: Host,
}

impl Hardware {
    pub(crate) fn new(settings: &config::Gpus) -> Result<Self> {
        Ok(Self { settings: settings.clone(), host: Host::new(&settings.host_root) })
    }

    /// Every GPU, offered or not. What goes wrong becomes a warning.
    pub(crate) fn discover(&self) -> Inventory {
        let majors = Majors::read(&self.host.path("proc/devices"));
        let memory_mib = self.settings.declared_memory_mib.map(|size| size.get().into());
        let mut inventory = Inventory::default();
        if let Some(count) = self.settings.simulate {
            (inventory.gpus, inventory.links) = declared::simulated(count, memory_mib);
        } else {
            inventory.gpus = nvidia::cards(&self.host, &mut inventory.warnings);
            inventory.gpus.sort_by_key(|gpu| gpu.pci_address);
            inventory.driver_version = nvidia::driver_version(&self.host);
            inventory.shared_devices.extend(majors.shared_devices());
            if let Some(list) = &self.settings.devices {
                inventory.gpus = list.iter().map(|gpu| declared::declared(gpu, memory_mib, &inventory.gpus)).collect();
            }
        }
        inventory.shared_devices.extend(&self.settings.shared_devices);
        inventory.classes = majors::classes(&inventory, &BTreeSet::new(), &majors, &Majors::running());
        inventory.classes.gpu_majors.extend(self.settings.simulate.map(|_| SIMULATED_MAJOR));
        inventory
    }

    /// How each GPU is doing and who uses it.
    pub(crate) fn read(&self, _gpus: &[Gpu]) -> Readings {
        Readings::new()
    }

    /// Some driver can say now who computes.
    pub(crate) fn can_ask(&self) -> bool {
        false
    }

    /// Who computes now, on those GPUs of which a driver can say.
    pub(crate) fn ask(&self, _gpus: &[Gpu]) -> Readings {
        Readings::new()
    }

    /// Lets go of the driver, so that it can be upgraded, or takes it up again.
    pub(crate) fn hold_driver(&self, _hold: bool) {}

    /// These are this host's own GPUs, which only one agent may have.
    pub(crate) fn is_real(&self) -> bool {
        match &self.settings.devices {
            _ if self.settings.simulate.is_some() => false,
            None => self.host.is_live(),
            Some(list) => {
                let running = Majors::running();
                list.iter().flat_map(|gpu| &gpu.0).any(|node| running.has_gpu_driver(node.major))
            }
        }
    }
}

/// The character device at a path, following links.
pub(crate) fn device_at(path: &Path) -> Option<DeviceNumber> {
    let device = path.metadata().ok().filter(|file| file.file_type().is_char_device())?.rdev();
    Some(DeviceNumber::new(libc::major(device), libc::minor(device)))
}

/// The id of a GPU that has no better one than its place.
fn id_at(address: PciAddress) -> GpuId {
    GpuId::new(format!("pci-{address}").replace([':', '.'], "-"))
}

fn skipped(what: impl Display, cause: impl Display) -> Warning {
    Warning::new("gpu_skipped", format!("{what} is not offered: {cause}"))
}

/// Every pair of positions below `count`, the lower one first.
fn pairs(count: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..count).flat_map(move |a| (a + 1..count).map(move |b| (a, b)))
}

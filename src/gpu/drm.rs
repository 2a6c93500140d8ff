//! Devices with DRM or accel nodes, whoever made them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use super::host::{self, Host, PCI_DEVICES};
use super::kind;
use crate::model::{DeviceNumber, Gpu, GpuId, PciAddress, Vendor};

const CLASSES: [&str; 2] = ["sys/class/drm", "sys/class/accel"];

/// These have render nodes with no GPU of their own. `amdgpu` keeps one for each partition that a
/// package could be cut into.
const NOT_GPUS: [&str; 3] = ["amdgpu_xcp", "vgem", "vkms"];

const TEGRA_DRIVERS: [&str; 3] = ["tegra-host1x", "tegra-drm", "nv_platform"];

/// The DRM and accel nodes of one device in sysfs.
#[derive(Default, PartialEq)]
pub(super) struct Nodes {
    /// Render and accel nodes. A display-only adapter has none.
    pub compute: Vec<DeviceNumber>,
    pub display: Vec<DeviceNumber>,
}

impl Nodes {
    pub(super) fn of(device: &Path) -> Self {
        let read = |class: &str, prefix: &str| -> Vec<DeviceNumber> {
            let nodes = host::numbered(device.join(class), prefix);
            nodes.into_iter().filter_map(|(_, node)| host::value(node.join("dev"))).collect()
        };
        Self { compute: [read("drm", "renderD"), read("accel", "accel")].concat(), display: read("drm", "card") }
    }

    pub(super) fn all(&self) -> impl Iterator<Item = DeviceNumber> {
        self.compute.iter().chain(&self.display).copied()
    }
}

pub(super) struct Adapter {
    pub folder: PathBuf,
    pub address: Option<PciAddress>,
    pub nodes: Nodes,
}

/// The kernel links every node from its class. Only a copy of sysfs may lack those links, and has
/// to be searched among all PCI devices, of which a server has hundreds.
fn pci_to_search(host: &Host) -> Option<PathBuf> {
    (!host.is_live()).then(|| host.path(PCI_DEVICES))
}

/// The folders whose entries change when an adapter comes or goes.
pub(super) fn listings(host: &Host) -> impl Iterator<Item = PathBuf> {
    CLASSES.map(|class| host.path(class)).into_iter().chain(pci_to_search(host))
}

pub(super) fn adapters(host: &Host) -> Vec<Adapter> {
    let pci = pci_to_search(host).into_iter().flat_map(host::entries).map(|(_, folder)| folder);
    // A node's folder is <device>/drm/<node>. The class also has a plain file, `version`.
    let nodes = CLASSES.into_iter().flat_map(|class| host::entries(host.path(class))).filter(|(_, node)| node.is_dir());
    let owners = nodes.filter_map(|(_, node)| Some(owner(node.canonicalize().ok()?.ancestors().nth(2)?).to_owned()));
    let adapter = |folder: PathBuf| {
        let children = host::numbered(&folder, "virtio").into_iter().map(|(_, child)| Nodes::of(&child));
        let nodes = std::iter::once(Nodes::of(&folder)).chain(children).find(|nodes| *nodes != Nodes::default())?;
        let folder = folder.canonicalize().ok()?;
        Some((folder.clone(), Adapter { address: address_of(&folder), folder, nodes }))
    };
    pci.chain(owners).filter_map(adapter).collect::<BTreeMap<_, _>>().into_values().collect()
}

/// Some kernels hang a virtio GPU's nodes below the `virtioN` child of its device.
fn owner(folder: &Path) -> &Path {
    let is_child = name_of(folder).strip_prefix("virtio").is_some_and(|number| number.parse::<u32>().is_ok());
    folder.parent().filter(|_| is_child).unwrap_or(folder)
}

fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

fn address_of(folder: &Path) -> Option<PciAddress> {
    name_of(folder).parse().ok()
}

impl Adapter {
    fn driver(&self) -> Option<String> {
        self.folder.join("driver").read_link().ok().map(|driver| name_of(&driver).to_owned())
    }

    /// A Jetson's display controller, or `host1x`, which has a render node and is no GPU. CUDA needs it open.
    pub(super) fn is_tegra_part(&self) -> bool {
        let is_by_driver = self.driver().is_some_and(|driver| TEGRA_DRIVERS.contains(&driver.as_str()));
        self.address.is_none()
            && (is_by_driver || self.folder.iter().any(|part| part.to_string_lossy().ends_with("host1x")))
    }

    /// It computes nothing, and stays open to all.
    pub(super) fn is_display_only(&self) -> bool {
        (self.nodes.compute.is_empty() && self.driver().as_deref() != Some("nvidia"))
            || self.is_tegra_part()
            || (self.address.is_none() && name_of(&self.folder).ends_with(".display"))
    }

    /// The GPU that it is, if no vendor's own source speaks for it.
    pub(super) fn gpu(&self) -> Option<Gpu> {
        let (name, driver) = (name_of(&self.folder), self.driver());
        if self.nodes.compute.is_empty()
            || driver.as_deref() == Some("nvidia")
            || NOT_GPUS.iter().any(|prefix| name.starts_with(prefix))
        {
            return None;
        }
        let (vendor_id, device_id) = (kind::pci_id(&self.folder, "vendor"), kind::pci_id(&self.folder, "device"));
        let (vendor, maker) = match vendor_id {
            Some(0x10de) => (Vendor::Nvidia, Some("NVIDIA")),
            Some(0x1002) => (Vendor::Amd, Some("AMD")),
            Some(0x8086) => (Vendor::Intel, Some("Intel")),
            Some(0x1af4) => (Vendor::Other, Some("Virtio")),
            _ => (Vendor::Other, driver.as_deref()),
        };
        let codes = vendor_id.zip(device_id).map(|(vendor, device)| format!("{vendor:04x}:{device:04x}"));
        let words: Vec<_> = maker.into_iter().chain(codes.as_deref()).collect();
        let id = match self.address {
            Some(address) => super::id_at(address),
            None => GpuId::new(format!("platform-{}", name.replace(|c: char| !c.is_ascii_alphanumeric(), "-"))),
        };
        Some(Gpu {
            provisional: self.address.is_some(),
            kind: kind::of_device(&self.folder, self.address, driver.as_deref()),
            model: product_name(&self.folder).or_else(|| (!words.is_empty()).then(|| words.join(" "))),
            pci_address: self.address,
            numa_node: host::value(self.folder.join("numa_node")),
            memory_mib: host::value(self.folder.join("mem_info_vram_total")).map(super::mib),
            ..Gpu::new(id, vendor, self.nodes.all().collect())
        })
    }
}

pub(super) fn product_name(device: &Path) -> Option<String> {
    host::value(device.join("product_name")).filter(|name: &String| !name.is_empty())
}

//! AMD GPUs and their partitions, from the kfd topology.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::drm::{self, Adapter};
use super::found::{Found, Source, Sysfs};
use super::host::{self, Host};
use super::kind;
use crate::model::{DRM_MAJOR, DeviceNumber, Gpu, GpuId, GpuProcess, PciAddress, Vendor, Warning};

pub(super) const NODES: &str = "sys/class/kfd/kfd/topology/nodes";
pub(super) const PROCESSES: &str = "sys/class/kfd/kfd/proc";
/// The first Linux in which `/dev/kfd` gives a process only the GPUs whose render nodes it may open.
const FIRST_FENCED: (u32, u32) = (5, 8);
const XGMI: u64 = 11;
/// The public and the private frame buffer.
const VRAM_HEAPS: [u64; 2] = [1, 2];

struct Properties(String);

impl Properties {
    fn of(folder: &Path) -> Self {
        Self(host::text(folder.join("properties")).unwrap_or_default())
    }

    fn get(&self, key: &str) -> Option<u64> {
        host::field(&self.0, key, ' ')?.parse().ok()
    }
}

/// A node of the topology that computes.
struct Node<'a> {
    number: u32,
    folder: PathBuf,
    properties: Properties,
    address: PciAddress,
    unique_id: Option<u64>,
    render: Option<DeviceNumber>,
    adapter: Option<&'a Adapter>,
}

impl Node<'_> {
    /// Partitions count up in the function bits of their package's address. Those of one package
    /// share a `unique_id`, but need not.
    fn belongs_with(&self, first: &Self) -> bool {
        let is_a_function = self.adapter.is_some_and(|adapter| adapter.address.is_some());
        slot(self.address) == slot(first.address)
            && !is_a_function
            && (self.address != first.address || (self.unique_id.is_some() && self.unique_id == first.unique_id))
    }
}

fn slot(address: PciAddress) -> PciAddress {
    PciAddress { function: 0, ..address }
}

/// Adds the GPUs, and returns every PCI address that the topology speaks for.
pub(super) fn discover(host: &Host, adapters: &[Adapter], found: &mut Found) -> BTreeSet<PciAddress> {
    let mut packages: Vec<Vec<Node>> = Vec::new();
    for (number, folder) in host::numbered(host.path(NODES), "") {
        match node(number, folder, adapters) {
            Ok(None) => {}
            Ok(Some(node)) => match packages.iter_mut().find(|package| node.belongs_with(&package[0])) {
                Some(package) => package.push(node),
                None => packages.push(vec![node]),
            },
            Err(cause) => found.warnings.push(super::skipped(format_args!("kfd node {number}"), cause)),
        }
    }
    let ids: Vec<_> = packages.iter().map(|package| package_id(&package[0], &packages)).collect();
    for (package, (id, by_place)) in packages.iter().zip(&ids) {
        add(host, package, id, *by_place, found);
    }
    let package_of: BTreeMap<_, _> = (packages.iter().zip(&ids))
        .flat_map(|(package, (id, _))| package.iter().map(move |node| (u64::from(node.number), id)))
        .collect();
    // Every partition has its package's links, so the first speaks for all.
    for (package, (id, _)) in packages.iter().zip(&ids) {
        let links = host::numbered(package[0].folder.join("io_links"), "");
        let links = links.iter().map(|(_, link)| Properties::of(link)).filter(|link| link.get("type") == Some(XGMI));
        for peer in links.filter_map(|link| package_of.get(&link.get("node_to")?)) {
            found.xgmi.extend([(id.clone(), (*peer).clone()), ((*peer).clone(), id.clone())]);
        }
    }
    packages.iter().map(|package| address_of(package)).collect()
}

fn node(number: u32, folder: PathBuf, adapters: &[Adapter]) -> Result<Option<Node<'_>>, &'static str> {
    let properties = Properties::of(&folder);
    if properties.get("simd_count").ok_or("its properties cannot be read")? == 0 {
        return Ok(None);
    }
    let [devfn, bus] = (properties.get("location_id").ok_or("it has no location_id")? as u16).to_le_bytes();
    let domain = properties.get("domain").unwrap_or(0) as u32;
    let minor = properties.get("drm_render_minor").filter(|minor| (1..1 << 20).contains(minor));
    let render = minor.map(|minor| DeviceNumber::new(DRM_MAJOR, minor as u32));
    Ok(Some(Node {
        number,
        folder,
        address: PciAddress { domain, bus, device: devfn >> 3, function: devfn & 7 },
        unique_id: properties.get("unique_id").filter(|id| *id != 0),
        adapter: adapters.iter().find(|adapter| render.is_some_and(|node| adapter.nodes.compute.contains(&node))),
        render,
        properties,
    }))
}

fn address_of(package: &[Node]) -> PciAddress {
    let first = &package[0];
    let from_topology = if is_whole(package) { first.address } else { slot(first.address) };
    first.adapter.and_then(|adapter| adapter.address).unwrap_or(from_topology)
}

/// A partition whose siblings cannot be read is still told by its node, which is not a PCI device's.
fn is_whole(package: &[Node]) -> bool {
    package.len() == 1 && package[0].adapter.is_none_or(|adapter| adapter.address.is_some())
}

/// ROCm's UUID if it is the only one of its kind, or else (and then `true`) an id from the place.
fn package_id(first: &Node, packages: &[Vec<Node>]) -> (GpuId, bool) {
    let others = || packages.iter().map(|package| &package[0]).filter(|other| other.number != first.number);
    match first.unique_id {
        Some(id) if others().all(|other| other.unique_id != first.unique_id) => {
            (GpuId::new(format!("GPU-{id:016x}")), false)
        }
        _ if others().all(|other| other.address != first.address) => (super::id_at(first.address), true),
        _ => (GpuId::new(format!("{}-node{}", super::id_at(first.address), first.number)), false),
    }
}

fn add(host: &Host, package: &[Node], id: &GpuId, by_place: bool, found: &mut Found) {
    let address = address_of(package);
    let device = host.pci(address);
    let whole = is_whole(package);
    let by_function = package.iter().map(|node| node.address.function).is_sorted_by(|a, b| a < b);
    let (product, numa_node) = (drm::product_name(&device), host.numa_node(address));
    let device_id = kind::pci_id(&device, "device").map(u64::from);
    for (position, node) in package.iter().enumerate() {
        let Some(render) = node.render else {
            found.warnings.push(super::skipped(format_args!("kfd node {}", node.number), "it has no render node"));
            continue;
        };
        let cards = node.adapter.iter().flat_map(|adapter| adapter.nodes.display.iter().copied());
        let number = if by_function { node.address.function.into() } else { position };
        let own_id = if whole { id.clone() } else { GpuId::new(format!("{id}-p{number}")) };
        let gpu = Gpu {
            provisional: whole && by_place,
            kind: kind::of_kfd_node(
                node.properties.get("gfx_target_version"),
                device_id.or(node.properties.get("device_id")),
            ),
            model: product.clone().or_else(|| architecture(&node.properties)),
            parent: (!whole).then(|| id.clone()),
            pci_address: Some(address),
            numa_node,
            memory_mib: memory_mib(&node.folder),
            ..Gpu::new(own_id, Vendor::Amd, std::iter::once(render).chain(cards).collect())
        };
        let kfd_id = host::value(node.folder.join("gpu_id"));
        found.gpus.push((gpu, Source::Sysfs(Sysfs { device: device.clone(), whole, kfd_id })));
    }
}

/// 90010 is gfx90a: two decimal digits each for the minor version and the stepping.
fn architecture(properties: &Properties) -> Option<String> {
    match properties.get("gfx_target_version") {
        Some(n @ 1..) => Some(format!("AMD gfx{}{:x}{:x}", n / 10_000, n / 100 % 100, n % 100)),
        _ => properties.get("device_id").map(|device| format!("AMD 1002:{device:04x}")),
    }
}

fn memory_mib(node: &Path) -> Option<u64> {
    let banks = host::numbered(node.join("mem_banks"), "").into_iter().map(|(_, bank)| Properties::of(&bank));
    let vram = banks.filter(|bank| bank.get("heap_type").is_some_and(|heap| VRAM_HEAPS.contains(&heap)));
    vram.filter_map(|bank| bank.get("size_in_bytes")).reduce(u64::saturating_add).map(super::mib).filter(|n| *n > 0)
}

/// Only a warning, since vendors' kernels and AMD's own driver bring the check to older releases.
pub(super) fn old_kernel(host: &Host) -> Option<Warning> {
    let release: String = host::value(host.path("proc/sys/kernel/osrelease"))?;
    let mut numbers = release.split(['.', '-']).map(|number| number.parse::<u32>().ok());
    ((numbers.next()??, numbers.next()??) < FIRST_FENCED).then(|| {
        let effect = "a job can reach every AMD GPU through /dev/kfd, unless amdgpu is newer than the kernel";
        Warning::new("amd_kernel_old", format!("Linux {release} is older than 5.8: {effect}"))
    })
}

/// Who has memory or a queue on each of these GPUs, by `gpu_id`. `None` if the kernel does not say.
pub(super) fn processes(host: &Host, wanted: &BTreeSet<u32>) -> Option<BTreeMap<u32, Vec<GpuProcess>>> {
    let folder = Some(host.path(PROCESSES)).filter(|folder| !wanted.is_empty() && folder.is_dir())?;
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for (pid, process) in host::numbered(folder, "") {
        // A process has a `vram_` file for every GPU that it may use, and not only for those it does.
        let sizes = host::numbered(&process, "vram_").into_iter().filter(|(gpu, _)| wanted.contains(gpu));
        let sizes: BTreeMap<u32, u64> = sizes.filter_map(|(gpu, file)| Some((gpu, host::value(file)?))).collect();
        let queues = host::numbered(process.join("queues"), "").into_iter();
        let mut used: BTreeSet<u32> = queues.filter_map(|(_, queue)| host::value(queue.join("gpuid"))).collect();
        used.extend(sizes.iter().filter(|(_, bytes)| **bytes > 0).map(|(gpu, _)| gpu));
        for gpu in used.intersection(wanted) {
            let memory_mib = sizes.get(gpu).copied().map(super::mib);
            users.entry(*gpu).or_default().push(GpuProcess { pid, memory_mib, only_draws: false });
        }
    }
    Some(users)
}

//! How well each pair of GPUs is linked, from the best source that knows.

use std::collections::BTreeMap;

use super::found::Found;
use super::host::Host;
use super::nvml::Survey;
use super::{pairs, score};
use crate::model::{Gpu, GpuId, Links, PciAddress, Warning};

fn package(gpu: &Gpu) -> &GpuId {
    gpu.parent.as_ref().unwrap_or(&gpu.id)
}

/// `twins` has, for each of `gpus`, the discovered GPU that it is.
pub(super) fn discovered(host: &Host, gpus: &[Gpu], twins: &[Option<&Gpu>], found: &Found, survey: &Survey) -> Links {
    let addresses = twins.iter().filter_map(|gpu| (*gpu)?.pci_address);
    let routes: BTreeMap<_, _> = addresses.map(|address| (address, route(host, address))).collect();
    let over_pci = |a: &Gpu, b: &Gpu| {
        let (here, there) = (a.pci_address?, b.pci_address?);
        let measured = survey.links.get(&(here.min(there), here.max(there))).copied().unwrap_or_default();
        let path = measured.pci.or_else(|| by_route(&routes[&here], &routes[&there])).or_else(|| by_socket(a, b));
        Some(path.unwrap_or(0) + measured.nvlinks * score::FAST_LINK)
    };
    let mut links = Links::default();
    for (i, j) in pairs(gpus.len()) {
        let (Some(a), Some(b)) = (twins[i], twins[j]) else { continue };
        let xgmi = found.xgmi.contains(&(package(a).clone(), package(b).clone()));
        let score = match package(a) == package(b) {
            true => score::SAME_PACKAGE,
            false => over_pci(a, b).unwrap_or(0) + u32::from(xgmi) * score::FAST_LINK,
        };
        links.set(&gpus[i].id, &gpus[j].id, score);
    }
    links
}

/// The host bridge and each bridge below it, down to the device: `pci0000:00/0000:00:01.0/…`.
fn route(host: &Host, address: PciAddress) -> Vec<String> {
    let path = host.pci(address).canonicalize().unwrap_or_default();
    let parts = path.iter().map(|part| part.to_string_lossy().into_owned());
    parts.skip_while(|part| !(part.starts_with("pci") && part.contains(':'))).collect()
}

fn by_route(a: &[String], b: &[String]) -> Option<u32> {
    let common = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    match (common, a.len().max(b.len()) - common) {
        (0, _) => None,
        (1, _) => Some(score::HOST_BRIDGE),
        // Below a switch's upstream port come one downstream port and the device.
        (_, ..=2) => Some(score::ONE_SWITCH),
        _ => Some(score::SEVERAL_SWITCHES),
    }
}

fn by_socket(a: &Gpu, b: &Gpu) -> Option<u32> {
    Some(if a.numa_node? == b.numa_node? { score::SAME_SOCKET } else { score::ACROSS_SOCKETS })
}

/// Links from `gpus.topology_file`, and a warning if it does not fit. `nvidia-smi` numbers whole
/// cards, so where those are as many as the file's GPUs, each slice takes its card's row.
pub(super) fn from_file(matrix: &[Vec<u32>], gpus: &[Gpu]) -> (Links, Option<Warning>) {
    let mut packages: Vec<_> = gpus.iter().map(package).collect();
    packages.dedup();
    let by_package = packages.len() == matrix.len();
    let row = |n: usize| packages.iter().position(|id| by_package && *id == package(&gpus[n])).unwrap_or(n);
    let mut links = Links::default();
    for (a, b) in pairs(gpus.len()) {
        let listed = matrix.get(row(a)).and_then(|scores| scores.get(row(b))).copied().unwrap_or(0);
        let score = if package(&gpus[a]) == package(&gpus[b]) { score::SAME_PACKAGE } else { listed };
        links.set(&gpus[a].id, &gpus[b].id, score);
    }
    let detail = || format!("gpus.topology_file has {} GPUs, and the node has {}", matrix.len(), gpus.len());
    (links, (!by_package && gpus.len() != matrix.len()).then(|| Warning::new("topology_mismatch", detail())))
}

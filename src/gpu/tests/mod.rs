mod amd;
mod declared;
mod drm;
mod health;
#[path = "../../../tests/hardware/machine.rs"]
mod machine;
mod mig;
mod nvidia;
mod nvml;
mod odd_files;
mod topology;

use std::time::{Duration, Instant};

use super::Hardware;
use crate::config;
use crate::model::{DeviceNumber, Inventory, Readings};
use machine::Machine;

fn settings(machine: &Machine) -> config::Gpus {
    let nvml_library = Some(machine.library()).filter(|library| library.exists());
    config::Gpus { host_root: machine.root().into(), nvml_library, ..config::Gpus::default() }
}

fn hardware(machine: &Machine) -> Hardware {
    Hardware::new(&settings(machine)).unwrap()
}

/// One round, as the agent makes it.
fn look(hardware: &Hardware) -> (Inventory, Readings) {
    let inventory = hardware.discover();
    let readings = hardware.read(&inventory.gpus);
    (inventory, readings)
}

#[track_caller]
fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "gave up waiting");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn listed<'a>(nodes: impl IntoIterator<Item = &'a DeviceNumber>) -> String {
    nodes.into_iter().map(ToString::to_string).collect::<Vec<_>>().join(" ")
}

fn nodes(inventory: &Inventory) -> Vec<String> {
    inventory.gpus.iter().map(|gpu| listed(&gpu.devices)).collect()
}

fn ids(inventory: &Inventory) -> Vec<&str> {
    inventory.gpus.iter().map(|gpu| gpu.id.as_str()).collect()
}

fn score(inventory: &Inventory, a: usize, b: usize) -> u32 {
    inventory.links.score(&inventory.gpus[a].id, &inventory.gpus[b].id)
}

fn warns(inventory: &Inventory, code: &str, detail: &str) -> bool {
    inventory.warnings.iter().any(|warning| warning.code == code && warning.detail.contains(detail))
}

/// For each GPU in order, its fault.
fn faults((inventory, readings): (Inventory, Readings)) -> Vec<String> {
    inventory
        .gpus
        .iter()
        .map(|gpu| readings[&gpu.id].fault.clone().map(|fault| fault.detail).unwrap_or_default())
        .collect()
}

/// For each GPU in order, its processes and their memory.
fn users((inventory, readings): (Inventory, Readings)) -> Vec<Vec<(u32, Option<u64>)>> {
    let of = |id| readings[id].processes.iter().map(|process| (process.pid, process.memory_mib)).collect();
    inventory.gpus.iter().map(|gpu| of(&gpu.id)).collect()
}

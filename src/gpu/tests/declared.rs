//! Declared and simulated GPUs, and the scan for who holds them.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Command};

use super::*;
use crate::gpu::device_at;
use crate::model::{DevicePolicy, SIMULATED_MAJOR, Vendor};

fn declaring(machine: &Machine, gpus: &[&str]) -> config::Gpus {
    config::Gpus { devices: Some(gpus.iter().map(|gpu| gpu.parse().unwrap()).collect()), ..settings(machine) }
}

fn discover(settings: &config::Gpus) -> Discovery {
    Hardware::new(settings).unwrap().discover()
}

#[test]
fn declared_gpus_keep_their_order_and_take_their_ids_from_all_of_their_nodes() {
    let machine = Machine::empty();
    let first = discover(&declaring(&machine, &["195:3", "226:0+226:128"]));
    let second = discover(&declaring(&machine, &["226:128+226:0", "195:3+226:129"]));
    assert_eq!(nodes(&first), ["195:3", "226:0 226:128"]);
    assert!(ids(&first)[1] == ids(&second)[0] && ids(&first)[0] != ids(&second)[1]);
    assert_eq!((first.gpus[0].vendor, first.gpus[1].vendor), (Vendor::Nvidia, Vendor::Other));
}

#[test]
fn a_declared_gpu_closes_its_major_unless_another_driver_has_it() {
    let machine = Machine::empty();
    let classes = discover(&declaring(&machine, &["1:7", "3000:0"])).classes;
    let policy = DevicePolicy { classes: &classes, granted: [].into() };
    let open = ["1:3", "1:7", "3000:0", "3000:1", "195:0"].map(|node| policy.allows(node.parse().unwrap()));
    assert_eq!(open, [true, false, false, false, false]);
}

#[test]
fn a_declared_gpu_gains_what_discovery_knows_of_it() {
    let machine = Machine::nvidia(&[1, 0]);
    machine.set(machine::address(1), "use 64");
    let (found, readings) = poll(&Hardware::new(&declaring(&machine, &["195:0"])).unwrap());
    assert_eq!((found.gpus[0].model.as_deref(), found.gpus[0].memory_mib), (Some("NVIDIA H100"), Some(81559)));
    assert_eq!(readings[&found.gpus[0].id].utilization_percent, Some(64));
    assert!(found.shared_devices.contains(&"195:255".parse().unwrap()));
}

#[test]
fn a_discovered_gpu_cannot_be_made_a_shared_device() {
    let machine = Machine::from_fixture("nvidia");
    let found = discover(&config::Gpus { shared_devices: vec!["195:0".parse().unwrap()], ..settings(&machine) });
    assert!(warns(&found, "shared_device_is_gpu", "195:0"));
    assert_eq!(listed(&found.classes.exempt), "195:254 195:255 511:0 511:1");
}

#[test]
fn simulated_gpus_are_on_a_major_of_their_own_and_linked_in_pairs() {
    let hardware = Hardware::new(&config::Gpus { simulate: Some(8), ..config::Gpus::default() }).unwrap();
    let found = hardware.discover();
    assert_eq!(listed(found.classes.gpu_nodes.iter().take(2)), "4000:0 4000:1");
    assert!(found.classes.gpu_majors.contains(&SIMULATED_MAJOR) && found.warnings.is_empty() && !hardware.is_real());
    assert!(score(&found, 0, 1) > score(&found, 0, 2) && score(&found, 0, 2) > score(&found, 0, 4));
}

#[test]
fn a_path_leads_to_its_character_device() {
    let machine = Machine::empty();
    std::os::unix::fs::symlink("/dev/null", machine.path("link")).unwrap();
    assert_eq!(device_at(&machine.path("link")), Some(DeviceNumber::new(1, 3)));
    assert_eq!((device_at(machine.root()), device_at(Path::new("/dev/none"))), (None, None));
}

struct Holder(Child);

impl Holder {
    fn of(device: &str, program: &Path) -> Self {
        Self(Command::new(program).arg("600").stdin(File::open(device).unwrap()).spawn().unwrap())
    }
}

impl Drop for Holder {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

#[test]
fn holders_are_found_less_the_agent_and_ignored_programs_and_go_when_they_end() {
    let machine = Machine::empty();
    // Longer than the kernel keeps of a program's name.
    let daemon = machine.path("nvidia-persistenced");
    std::os::unix::fs::symlink("/bin/sh", &daemon).unwrap();
    let mut ignored = Command::new(&daemon);
    ignored.args(["-c", "read line"]).stdin(std::process::Stdio::piped()).stderr(File::open("/dev/full").unwrap());
    let ignored = Holder(ignored.spawn().unwrap());
    let _own = File::open("/dev/full").unwrap();
    let hardware = Hardware::new(&declaring(&machine, &["1:7"])).unwrap();
    let pids = || users(poll(&hardware)).remove(0).into_iter().map(|(pid, _)| pid).collect::<Vec<_>>();
    pids();

    let stray = Holder::of("/dev/full", Path::new("sleep"));
    let pid = stray.0.id();
    eventually(|| pids().contains(&pid));
    assert!(!pids().contains(&ignored.0.id()) && !pids().contains(&std::process::id()));
    let gpus = hardware.discover().gpus;
    assert!(hardware.ask(&gpus).is_empty());
    let has_left = hardware.departures(&gpus);
    assert!(!has_left(&gpus[0].id, pid) && !has_left(&gpus[0].id, machine::NO_PROCESS));
    drop(stray);
    assert!(has_left(&gpus[0].id, pid));
    assert!(!pids().contains(&pid));
}

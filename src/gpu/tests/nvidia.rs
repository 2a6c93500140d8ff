//! NVIDIA cards from the driver's files alone.

use std::fs;

use super::*;
use crate::gpu::uvm;

#[test]
fn cards_come_in_pci_order_with_their_own_minors_and_drm_nodes() {
    let machine = Machine::from_fixture("nvidia");
    let hardware = hardware(&machine);
    let found = hardware.discover();
    assert_eq!(nodes(&found), ["195:2 226:129 226:1", "195:0", "195:3", "195:1"]);
    assert_eq!((found.gpus[0].model.as_deref(), found.gpus[0].numa_node), (Some("NVIDIA L40S"), Some(0)));
    assert_eq!(found.driver_version.as_deref(), Some("535.183.01"));
    assert!(warns(&found, "nvml_unavailable", "gpus.nvml_library") && !hardware.can_ask() && !hardware.is_real());
    assert_eq!(found, hardware.discover());
}

#[test]
fn a_card_loses_and_gains_drm_nodes_in_the_round_in_which_their_module_goes_and_comes() {
    let machine = Machine::from_fixture("nvidia");
    let hardware = hardware(&machine);
    // A change earns a second walk, after which sysfs is left alone.
    let settled = || [(); 3].map(|()| nodes(&hardware.discover()).remove(0));
    assert_eq!(settled(), ["195:2 226:129 226:1"; 3]);
    let folder = "devices/pci0000:16/0000:16:02.0/0000:17:00.0/drm";
    for name in [&format!("sys/{folder}"), "sys/class/drm/card1", "sys/class/drm/renderD129"] {
        machine.remove(name);
    }
    assert_eq!(settled(), ["195:2"; 3]);
    machine.write(format!("sys/{folder}/renderD140/dev"), "226:140\n");
    std::os::unix::fs::symlink(format!("../../{folder}/renderD140"), machine.path("sys/class/drm/renderD140")).unwrap();
    assert_eq!(settled(), ["195:2 226:140"; 3]);
}

#[test]
fn cards_without_a_uuid_are_told_apart_by_their_place() {
    let machine = Machine::from_fixture("nvidia");
    let found = hardware(&machine).discover();
    assert_eq!(ids(&found)[1..], ["pci-0000-31-00-0", "pci-0000-4b-00-0", "pci-0001-02-00-0"]);
    assert_eq!(found.gpus.iter().map(|gpu| gpu.provisional).collect::<Vec<_>>(), [false, true, true, true]);
}

#[test]
fn a_card_that_cannot_be_offered_is_named_and_stays_denied() {
    let machine = Machine::from_fixture("nvidia");
    let found = hardware(&machine).discover();
    assert!(warns(&found, "gpu_skipped", "0000:98:00.0 is not offered: the driver excludes it"));
    assert!(warns(&found, "gpu_skipped", "0000:b1:00.0 is not offered: its information file gives no device minor"));
    let policy = crate::model::DevicePolicy { classes: &found.classes, granted: [].into() };
    for node in ["195:4", "226:2", "226:130", "235:1"] {
        assert!(!policy.allows(node.parse().unwrap()), "{node}");
    }
}

#[test]
fn an_id_follows_its_card_when_the_minors_change() {
    let machine = Machine::from_fixture("drm");
    let hardware = hardware(&machine);
    let ours = |minors: [u32; 2]| {
        (0..2).for_each(|card| machine.describe(card, minors[card], &machine::uuid(card)));
        let cards = hardware.discover().gpus.into_iter().filter(|gpu| gpu.devices[0].major == 195);
        cards.map(|gpu| (gpu.id.to_string(), gpu.devices[0].minor)).collect::<Vec<_>>()
    };
    assert_eq!(ours([0, 1]), [(machine::uuid(0), 0), (machine::uuid(1), 1)]);
    assert_eq!(ours([1, 0]), [(machine::uuid(0), 1), (machine::uuid(1), 0)]);
}

#[test]
fn two_cards_that_claim_one_minor_or_one_uuid_are_not_both_offered() {
    let machine = Machine::empty();
    machine.describe(0, 0, "GPU-a");
    machine.describe(1, 0, "GPU-b");
    machine.describe(2, 2, "GPU-a");
    let found = hardware(&machine).discover();
    assert_eq!(nodes(&found), ["195:0"]);
    assert!(warns(&found, "gpu_skipped", "195:0 belongs to GPU-a") && warns(&found, "gpu_skipped", "has its id"));
}

#[test]
fn majors_are_looked_up_by_whole_name_among_character_devices_every_time() {
    let machine = Machine::from_fixture("nvidia");
    let hardware = hardware(&machine);
    let found = hardware.discover();
    assert_eq!(listed(&found.shared_devices), "195:254 195:255 511:0 511:1");
    assert!(found.classes.gpu_majors.is_superset(&[195, 226, 235, 261].into()));
    assert!(found.classes.other_majors.is_superset(&[1, 509, 511].into()));
    assert!(found.classes.other_majors.is_disjoint(&found.classes.gpu_majors));

    machine.write("proc/devices", "Character devices:\n195 nvidia\n480 nvidia-caps\n481 nvidia-caps-imex-channels\n");
    let found = hardware.discover();
    assert_eq!(listed(&found.shared_devices), "195:254 195:255");
    assert!(found.classes.gpu_majors.contains(&480) && found.classes.other_majors.contains(&481));

    machine.write("proc/devices", "Character devices:\n195 nvidia\n482 nvidia-uvm\n");
    assert_eq!(listed(&hardware.discover().classes.exempt), "195:254 195:255 482:0 482:1");
}

#[test]
fn files_copied_by_way_of_windows_read_the_same() {
    let machine = Machine::from_fixture("nvidia");
    let clean = hardware(&machine).discover();
    for file in walkdir::WalkDir::new(machine.root()).into_iter().flatten().filter(|file| file.file_type().is_file()) {
        let text = fs::read_to_string(file.path()).unwrap();
        fs::write(file.path(), format!("\r\n{}", text.replace('\n', " \r\n\r\n"))).unwrap();
    }
    assert_eq!(hardware(&machine).discover(), clean);
}

#[test]
fn a_wrong_host_root_is_named_and_every_gpu_major_stays_closed() {
    let machine = Machine::empty();
    let found = hardware(&machine).discover();
    assert!(warns(&found, "discovery_failed", "gpus.host_root"));
    assert!(found.classes.gpu_majors.is_superset(&[195, 226, 261].into()) && found.classes.other_majors.contains(&1));
}

#[test]
fn a_driver_file_that_blocks_leaves_the_gpus_as_last_seen() {
    let machine = Machine::from_fixture("nvidia");
    let hardware = hardware(&machine);
    let before = hardware.discover();
    let version = machine.path("proc/driver/nvidia/version");
    machine.remove(&version);
    nix::unistd::mkfifo(&version, nix::sys::stat::Mode::S_IRWXU).unwrap();
    let stalled = hardware.discover();
    assert!(warns(&stalled, "discovery_stalled", "") && stalled.gpus == before.gpus);

    let writer = fs::File::create(&version).unwrap();
    machine.remove(&version);
    drop(writer);
    eventually(|| !warns(&hardware.discover(), "discovery_stalled", ""));
}

#[test]
fn a_failure_to_load_uvm_says_what_was_tried() {
    let mut loader = uvm::Loader::default();
    let mut warning = None;
    eventually(|| {
        warning = loader.load(&[&["/nonexistent/loader"], &["false"], &["true"], &["never-reached"]]);
        warning.is_some()
    });
    let detail = warning.unwrap().detail;
    assert!(detail.contains("loader: No such file") && detail.contains("false: exit status: 1"), "{detail}");
    assert!(!detail.contains("never-reached"), "{detail}");
}

//! Intel's and other DRM and accel devices.

use super::*;
use crate::model::GpuKind::{Dedicated, Integrated, Virtual};
use crate::model::Vendor;

#[test]
fn whatever_computes_is_a_gpu_and_a_display_adapter_is_left_open() {
    let machine = Machine::from_fixture("drm");
    let found = hardware(&machine).discover();
    assert_eq!(nodes(&found), ["226:130 226:3", "226:131 226:4", "226:128 226:1", "226:129 226:2", "261:0", "226:133"]);
    assert_eq!([ids(&found)[0], ids(&found)[5]], ["pci-0000-00-04-0", "platform-fb000000-gpu"]);
    assert_eq!((found.gpus[2].vendor, found.gpus[2].model.as_deref()), (Vendor::Intel, Some("Intel 8086:56c0")));
    assert_eq!((found.gpus[0].numa_node, found.gpus[4].numa_node), (None, Some(1)));
    assert_eq!(listed(&found.classes.exempt), "226:0 226:5");
    assert_eq!(found.warnings, []);
    let kinds: Vec<_> = found.gpus.iter().map(|gpu| gpu.kind).collect();
    assert_eq!(kinds, [Virtual, Virtual, Dedicated, Dedicated, Dedicated, Integrated]);
}

#[test]
fn the_links_of_the_classes_are_enough_to_find_every_adapter() {
    let machine = Machine::from_fixture("drm");
    let searched = hardware(&machine).discover();
    machine.remove("sys/bus");
    let linked = hardware(&machine).discover();
    assert_eq!((linked.gpus, linked.classes), (searched.gpus, searched.classes));
}

#[test]
fn links_follow_the_pci_tree() {
    let machine = Machine::from_fixture("drm");
    let found = hardware(&machine).discover();
    assert_eq!([(2, 3), (0, 1), (2, 4), (2, 5)].map(|(a, b)| score(&found, a, b)), [50, 30, 10, 0]);
}

#[test]
fn a_gpu_that_is_unbound_and_bound_again_keeps_its_id_and_has_its_new_nodes() {
    let machine = Machine::from_fixture("drm");
    let hardware = hardware(&machine);
    let before = hardware.discover();
    assert_eq!(hardware.discover(), before);
    let folder = "devices/pci0000:00/0000:00:05.0/drm";
    for name in [&format!("sys/{folder}"), "sys/class/drm/card4", "sys/class/drm/renderD131"] {
        machine.remove(name);
    }
    assert!(!ids(&hardware.discover()).contains(&ids(&before)[1]));

    hardware.discover();
    machine.write(format!("sys/{folder}/renderD140/dev"), "226:140\n");
    std::os::unix::fs::symlink(format!("../../{folder}/renderD140"), machine.path("sys/class/drm/renderD140")).unwrap();
    let after = hardware.discover();
    assert_eq!((ids(&after), nodes(&after)[1].as_str()), (ids(&before), "226:140"));
}

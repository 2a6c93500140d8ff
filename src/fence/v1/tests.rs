use std::fs;

use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{AccessFlags, access};
use proptest::prelude::*;

use super::rules::*;
use super::*;
use crate::testing::{any_device, any_policy, scratch_cgroup, seeded};

fn any_rule() -> impl Strategy<Value = Rule> {
    let sometimes = prop::bool::weighted;
    (any_device(), sometimes(0.1), sometimes(0.1), sometimes(0.25), prop::sample::select(vec![1, 2, 3, 3, 4, 7, 7]))
        .prop_map(|(device, block, any_major, any_minor, access)| Rule {
            target: Target {
                block,
                major: Some(device.major).filter(|_| !any_major),
                minor: Some(device.minor).filter(|_| !any_minor),
            },
            access,
        })
}

fn any_change() -> impl Strategy<Value = Change> {
    prop_oneof![any_rule().prop_map(Change::Allow), any_rule().prop_map(Change::Deny)]
}

/// From a thread of its own, which v1 can move alone.
fn real_access(folder: &Path, nodes: &[PathBuf]) -> Vec<u8> {
    let look = || {
        fs::write(folder.join("tasks"), "0").unwrap();
        let bit = |node: &PathBuf, flag, bit| if access(node, flag).is_ok() { bit } else { 0 };
        let found =
            nodes.iter().map(|node| bit(node, AccessFlags::R_OK, READ) | bit(node, AccessFlags::W_OK, WRITE)).collect();
        fs::write(folder.ancestors().nth(3).unwrap().join("tasks"), "0").unwrap();
        found
    };
    std::thread::scope(|scope| scope.spawn(look).join().unwrap())
}

#[test]
fn the_model_of_the_rule_list_agrees_with_the_kernel() {
    let Some(scratch) = scratch_cgroup() else { return };
    let script = (
        0..3usize,
        prop::collection::vec((0..2usize, any_change()), 0..25),
        prop::collection::btree_set(any_device(), 8),
    );
    proptest!(seeded(150), |((closed, writes, devices) in script)| {
        let folders = [scratch.path().join("parent"), scratch.path().join("parent/child")];
        folders.iter().rev().for_each(|folder| drop(fs::remove_dir(folder)));
        // Neither denies by default, or the child does, or both do.
        let mut model = [RuleList::allow_all(), RuleList::allow_all()];
        for depth in 0..2 {
            fs::create_dir(&folders[depth]).unwrap();
            if depth + closed >= 2 {
                Layer::Kernel.write(&folders[depth], Change::DenyAll).unwrap();
                model[depth].apply(Change::DenyAll, &RuleList::allow_all());
            }
        }
        for (depth, change) in writes {
            let parent = if depth == 0 { RuleList::allow_all() } else { model[0].clone() };
            prop_assert_eq!(model[depth].apply(change, &parent), Layer::Kernel.write(&folders[depth], change).is_ok(), "{:?}", change);
            if let (0, Change::Deny(rule)) = (depth, change) {
                let parent = model[0].clone();
                model[1].inherit(rule, &parent);
            }
            for (list, folder) in model.iter().zip(&folders) {
                prop_assert_eq!(list.listing(), Layer::Kernel.list(folder).unwrap().listing());
            }
        }
        let dir = tempfile::tempdir().unwrap();
        let nodes: Vec<PathBuf> = devices.iter().map(|device| dir.path().join(device.to_string())).collect();
        for (node, device) in nodes.iter().zip(&devices) {
            mknod(node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(device.major.into(), device.minor.into())).unwrap();
        }
        prop_assert_eq!(real_access(&folders[1], &nodes), devices.iter().map(|device| model[1].access(*device)).collect::<Vec<_>>());
    });
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn restricting_takes_away_what_the_policy_denies_and_nothing_else(
        (classes, granted) in any_policy(),
        rules in prop::collection::vec(any_rule(), 0..8),
        devices in prop::collection::vec(any_device(), 20),
    ) {
        let policy = DevicePolicy { classes: &classes, granted };
        let before = RuleList { allow_by_default: false, exceptions: rules.into_iter().collect() };
        let after = RuleList { allow_by_default: false, exceptions: before.exceptions.restricted(&policy) };
        prop_assert_eq!(after.exceptions.restricted(&policy), after.exceptions.clone());
        for device in devices {
            // A wildcard cannot be spelled out for a major that has no driver, and no device either.
            if !policy.allows(device) || device.major != 77 {
                prop_assert_eq!(after.access(device), if policy.allows(device) { before.access(device) } else { 0 }, "{}", device);
            }
        }
    }

    #[test]
    fn any_tampering_is_mended(
        (classes, granted) in any_policy(),
        tampering in prop::collection::vec(any_change(), 0..6),
        devices in prop::collection::vec(any_device(), 20),
    ) {
        // Spelling out a declared GPU's ordinary major takes hundreds of writes, and is covered above.
        let on_gpu_major = |device: &DeviceNumber| classes.gpu_majors.contains(&device.major);
        let granted = granted.into_iter().filter(on_gpu_major).collect();
        let classes = crate::model::DeviceClasses { gpu_nodes: classes.gpu_nodes.iter().copied().filter(on_gpu_major).collect(), ..classes.clone() };
        let (policy, mount) = (DevicePolicy { classes: &classes, granted }, tempfile::tempdir_in("/dev/shm").unwrap());
        let (v1, job) = (V1 { layer: Layer::Mock, signature: String::new() }, mount.path().join("jobs/a"));
        // A hierarchy that allows by default lets anything be written below it.
        Layer::Mock.make_all(&job).unwrap();
        v1.enforce(&job, &policy, Action::Create).unwrap();
        tampering.into_iter().for_each(|change| Layer::Mock.write(&job, change).unwrap());
        v1.enforce(&job, &policy, Action::Repair).unwrap();
        prop_assert!(!v1.enforce(&job, &policy, Action::Check).unwrap());
        for device in devices.into_iter().filter(|device| device.major != 77) {
            prop_assert_eq!(v1.access(&job, &[device]).unwrap()[0], if policy.allows(device) { OPEN } else { 0 }, "{}", device);
        }
    }
}

//! What the unit tests have in common.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::model::{DeviceClasses, DeviceNumber};

pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig { cases, rng_seed: RngSeed::Fixed(195), failure_persistence: None, ..ProptestConfig::default() }
}

/// Few enough numbers that rules collide: two GPU majors, two ordinary ones, and one without a driver.
pub(crate) fn any_device() -> impl Strategy<Value = DeviceNumber> {
    (prop::sample::select(vec![195, 226, 7, 510, 77]), prop::sample::select(vec![0, 1, 2, 255]))
        .prop_map(|(major, minor)| DeviceNumber::new(major, minor))
}

/// A host's devices, and those of its GPU nodes that are granted.
pub(crate) fn any_policy() -> impl Strategy<Value = (DeviceClasses, BTreeSet<DeviceNumber>)> {
    let devices = || prop::collection::btree_set(any_device(), 0..8);
    (devices(), devices(), devices()).prop_map(|(granted, others, exempt)| {
        let gpu_nodes = &granted | &others;
        let classes = DeviceClasses {
            gpu_majors: [195, 226].into(),
            other_majors: [7, 510].into(),
            exempt: &exempt - &gpu_nodes,
            gpu_nodes,
        };
        (classes, granted)
    })
}

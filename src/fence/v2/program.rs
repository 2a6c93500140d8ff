//! A policy as BPF instructions. No I/O.
//!
//! The kernel passes `struct bpf_cgroup_dev_ctx { u32 access_type; u32 major; u32 minor; }`, with the
//! access in the upper half of the first field and the device type in the lower. 1 allows, 0 denies.

use crate::model::{DeviceNumber, DevicePolicy};

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const MOVE: u8 = 0xb7;
const JUMP_IF_NOT_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;

const BLOCK: u32 = 1;
const READ_OR_WRITE: u32 = (2 | 4) << 16;

/// A list of cases, of which the first that fits decides.
pub(super) fn generate(policy: &DevicePolicy<'_>) -> Vec<u8> {
    let mut code = Code::default();
    for (register, offset) in [(KIND, 0), (ACCESS, 0), (MAJOR, 4), (MINOR, 8)] {
        code.push(LOAD_WORD, register, CONTEXT, offset, 0);
    }
    code.push(AND, KIND, 0, 0, 0xffff);
    code.push(AND, ACCESS, 0, 0, READ_OR_WRITE);
    code.case(&[(KIND, BLOCK)], true);
    // Container runtimes make nodes that they never open.
    code.case(&[(ACCESS, 0)], true);
    let on_gpu_major = |device: &DeviceNumber| policy.classes.gpu_majors.contains(&device.major);
    for device in policy.named().filter(on_gpu_major).chain(policy.denied().filter(|device| !on_gpu_major(device))) {
        code.case(&[(MAJOR, device.major), (MINOR, device.minor)], policy.allows(device));
    }
    for major in &policy.classes.gpu_majors {
        code.case(&[(MAJOR, *major)], false);
    }
    code.case(&[], true);
    code.0
}

#[derive(Default)]
struct Code(Vec<u8>);

impl Code {
    fn push(&mut self, operation: u8, destination: u8, source: u8, offset: i16, immediate: u32) {
        let registers =
            if cfg!(target_endian = "little") { source << 4 | destination } else { destination << 4 | source };
        self.0.extend([operation, registers]);
        self.0.extend(offset.to_ne_bytes());
        self.0.extend(immediate.to_ne_bytes());
    }

    /// Returns `allow` if each register has its value, and otherwise goes on to the next case.
    fn case(&mut self, conditions: &[(u8, u32)], allow: bool) {
        for (done, (register, value)) in conditions.iter().enumerate() {
            self.push(JUMP_IF_NOT_EQUAL, *register, 0, (conditions.len() - done + 1) as i16, *value);
        }
        self.push(MOVE, RESULT, 0, 0, allow.into());
        self.push(EXIT, 0, 0, 0, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{any_device, any_policy, seeded};

    proptest! {
        #![proptest_config(seeded(200))]

        #[test]
        fn the_bytes_agree_with_the_policy((classes, granted) in any_policy(), devices in prop::collection::vec(any_device(), 30)) {
            let policy = DevicePolicy { classes: &classes, granted };
            let code = generate(&policy);
            let machine = rbpf::EbpfVmRaw::new(Some(&code)).unwrap();
            for device in devices {
                for (kind, access) in [(2, 2), (2, 4), (2, 6), (2, 1), (2, 7), (1, 6)] {
                    let mut context = [access << 16 | kind, device.major, device.minor].map(u32::to_ne_bytes).concat();
                    let expected = kind == 1 || access == 1 || policy.allows(device);
                    prop_assert_eq!(machine.execute_program(&mut context).unwrap(), u64::from(expected), "{} {}", device, access);
                }
            }
        }
    }
}

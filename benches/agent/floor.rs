//! The least that the kernel needs to fence 2 of 8 GPUs and to forget it: mkdir, rules, rmdir.

use std::fs::{self, File};
use std::io::Write;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;

use crate::support::{Mode, bpf};

/// As `(operation, registers, offset, immediate)`: of major 195, only the minors 0, 1 and 255 open.
const PROGRAM: [(u8, u8, i16, u32); 10] = [
    (0x61, 0x12, 4, 0),
    (0x61, 0x13, 8, 0),
    (0x55, 0x02, 5, 195),
    (0x15, 0x03, 4, 0),
    (0x15, 0x03, 3, 1),
    (0x15, 0x03, 2, 255),
    (0xb7, 0x00, 0, 0),
    (0x95, 0x00, 0, 0),
    (0xb7, 0x00, 0, 1),
    (0x95, 0x00, 0, 0),
];

/// The first folder gets the rules. The others are in the hierarchies that a job only joins.
pub fn fence_and_remove(mode: Mode, folders: &[PathBuf]) {
    folders.iter().for_each(|folder| fs::create_dir(folder).unwrap());
    let folder = &folders[0];
    if mode == Mode::V1 {
        let mut deny = File::options().write(true).open(folder.join("devices.deny")).unwrap();
        (2..8).for_each(|minor| deny.write_all(format!("c 195:{minor} rw").as_bytes()).unwrap());
    } else {
        let (cgroup, program) = (File::open(folder).unwrap(), load());
        bpf::call(bpf::ATTACH, &[cgroup.as_raw_fd() as u32, program.as_raw_fd() as u32, bpf::CGROUP_DEVICE, 2]);
    }
    folders.iter().for_each(|folder| fs::remove_dir(folder).unwrap());
}

fn load() -> OwnedFd {
    let encode = |(operation, registers, offset, immediate): (u8, u8, i16, u32)| {
        [&[operation, registers][..], &offset.to_le_bytes(), &immediate.to_le_bytes()].concat()
    };
    let code: Vec<u8> = PROGRAM.into_iter().flat_map(encode).collect();
    let (instructions, licence) = (bpf::pointer(code.as_ptr()), bpf::pointer(c"Apache-2.0".as_ptr()));
    bpf::open(bpf::LOAD, &[[15, PROGRAM.len() as u32], instructions, licence].concat())
}

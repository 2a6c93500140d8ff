//! Taking device programs off a v2 cgroup, as a container runtime's update does.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::path::Path;

fn bpf(command: u32, words: &[u32]) -> (u32, [u32; 64]) {
    let mut attributes = [0u32; 64];
    attributes[..words.len()].copy_from_slice(words);
    // SAFETY: the buffer has the size given, and the one pointer that is ever in it is to a live array.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(&attributes)) };
    assert!(result >= 0, "{}", std::io::Error::last_os_error());
    (result as u32, attributes)
}

/// Returns how many there were.
pub fn strip_programs(cgroup: &Path) -> usize {
    let (folder, mut ids) = (File::open(cgroup).unwrap(), [0u32; 64]);
    let (target, address) = (folder.as_raw_fd() as u32, (ids.as_mut_ptr().expose_provenance() as u64).to_ne_bytes());
    let halves = [&address[..4], &address[4..]].map(|half| u32::from_ne_bytes(half.try_into().unwrap()));
    let count = bpf(16, &[target, 6, 0, 0, halves[0], halves[1], 64]).1[6] as usize;
    for id in &ids[..count] {
        let program = bpf(13, &[*id]).0;
        bpf(9, &[target, program, 6]);
        // SAFETY: the descriptor is new, and nothing else has it.
        unsafe { libc::close(program as i32) };
    }
    count
}

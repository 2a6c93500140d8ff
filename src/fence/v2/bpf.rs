//! The `bpf(2)` calls for device programs. Offsets are those of `linux/bpf.h`.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

const PROG_LOAD: u32 = 5;
const PROG_ATTACH: u32 = 8;
const PROG_DETACH: u32 = 9;
const PROG_GET_FD_BY_ID: u32 = 13;
const OBJ_GET_INFO_BY_FD: u32 = 15;
const PROG_QUERY: u32 = 16;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// With any other flag, a child could override our program, or could not have one of its own.
const F_ALLOW_MULTI: u32 = 2;
/// The kernel's limit for one cgroup.
const MAX_PROGRAMS: usize = 64;

/// What the kernel knows a program by.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct ProgramId {
    pub id: u32,
    /// A hash of its instructions.
    pub tag: [u8; 8],
}

pub(super) struct Program {
    fd: OwnedFd,
    pub program_id: ProgramId,
    pub name: String,
}

/// `union bpf_attr`, zeroed and larger than any kernel's: some write past a short one.
#[repr(C, align(8))]
struct Attributes([u8; 256]);

impl Attributes {
    fn new(words: &[u32]) -> Self {
        Self([0; 256]).with(0, &words.iter().flat_map(|word| word.to_ne_bytes()).collect::<Vec<_>>())
    }

    fn with(mut self, offset: usize, bytes: &[u8]) -> Self {
        self.0[offset..offset + bytes.len()].copy_from_slice(bytes);
        self
    }

    fn with_pointer<T>(self, offset: usize, pointer: *const T) -> Self {
        self.with(offset, &(pointer.expose_provenance() as u64).to_ne_bytes())
    }

    /// # Safety
    /// Each pointer in the attributes must be valid for what `command` does with it.
    unsafe fn call(&mut self, command: u32) -> io::Result<i32> {
        // SAFETY: the buffer has the size that is passed, and the caller vouches for what it points to.
        let result = unsafe { libc::syscall(libc::SYS_bpf, command, self.0.as_mut_ptr(), self.0.len()) };
        if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result as i32) }
    }
}

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_ne_bytes(std::array::from_fn(|n| bytes[offset + n]))
}

/// `name` has 15 bytes at most.
pub(super) fn load(code: &[u8], name: &str) -> io::Result<Program> {
    let mut attributes = Attributes::new(&[PROG_TYPE_CGROUP_DEVICE, (code.len() / 8) as u32])
        .with_pointer(8, code.as_ptr())
        .with_pointer(16, c"Apache-2.0".as_ptr())
        .with(48, name.as_bytes());
    // SAFETY: the kernel reads the instructions and the licence, which outlive the call.
    let mut load = || unsafe { open(&mut attributes, PROG_LOAD) };
    let loaded = load();
    if !matches!(&loaded, Err(error) if error.raw_os_error() == Some(libc::EPERM)) {
        return loaded;
    }
    // Before Linux 5.11, all of root's programs count against this limit, which is often 16 pages.
    // It is put back, since launched commands inherit it.
    let (soft, hard) = getrlimit(Resource::RLIMIT_MEMLOCK)?;
    setrlimit(Resource::RLIMIT_MEMLOCK, RLIM_INFINITY, RLIM_INFINITY)?;
    let loaded = load();
    setrlimit(Resource::RLIMIT_MEMLOCK, soft, hard)?;
    loaded
}

/// The ids of the device programs on the cgroup itself.
pub(super) fn attached(cgroup: &File) -> io::Result<Vec<u32>> {
    let mut ids = [0u32; MAX_PROGRAMS];
    let mut query =
        Attributes::new(&[cgroup.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, 0, 0, 0, 0, MAX_PROGRAMS as u32])
            .with_pointer(16, ids.as_mut_ptr());
    // SAFETY: the kernel writes at most MAX_PROGRAMS ids.
    unsafe { query.call(PROG_QUERY) }?;
    Ok(ids.into_iter().take(word(&query.0, 24) as usize).collect())
}

/// `None` if its owner has let go of it since.
pub(super) fn find(id: u32) -> io::Result<Option<Program>> {
    // SAFETY: there is no pointer.
    match unsafe { open(&mut Attributes::new(&[id]), PROG_GET_FD_BY_ID) } {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        found => found.map(Some),
    }
}

pub(super) fn attach(cgroup: &File, program: &Program) -> io::Result<()> {
    bind(PROG_ATTACH, cgroup, program, F_ALLOW_MULTI)
}

pub(super) fn detach(cgroup: &File, program: &Program) -> io::Result<()> {
    bind(PROG_DETACH, cgroup, program, 0)
}

fn bind(command: u32, cgroup: &File, program: &Program, flags: u32) -> io::Result<()> {
    let words = [cgroup.as_raw_fd() as u32, program.fd.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, flags];
    // SAFETY: there is no pointer.
    unsafe { Attributes::new(&words).call(command) }.map(drop)
}

/// # Safety
/// As for [`Attributes::call`], and `command` must return a new descriptor.
unsafe fn open(attributes: &mut Attributes, command: u32) -> io::Result<Program> {
    // SAFETY: the caller vouches for both, so nothing else owns the descriptor.
    let fd = unsafe { OwnedFd::from_raw_fd(attributes.call(command)?) };
    // `struct bpf_prog_info`, up to the end of the name. Its zeroed lengths ask for no arrays.
    let mut info = [0u8; 80];
    let mut query = Attributes::new(&[fd.as_raw_fd() as u32, info.len() as u32]).with_pointer(8, info.as_mut_ptr());
    // SAFETY: the kernel writes at most `info.len()` bytes.
    unsafe { query.call(OBJ_GET_INFO_BY_FD) }?;
    let name = String::from_utf8_lossy(&info[64..]).trim_end_matches('\0').to_owned();
    Ok(Program { fd, program_id: ProgramId { id: word(&info, 4), tag: std::array::from_fn(|n| info[8 + n]) }, name })
}

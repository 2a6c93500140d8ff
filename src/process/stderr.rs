//! Writing to another process's standard error.

use std::fs::{self, File, OpenOptions};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};

use crate::model::DeviceNumber;

/// Consoles and serial lines, and pseudo-terminals.
const TERMINAL_MAJORS: [u32; 2] = [4, 136];

/// Opens it anew if it is a terminal, a file, or with `may_be_pipe` a pipe. The agent is root, so it takes only
/// what the process has open for writing, and what belongs to that process's user.
pub(crate) fn open_stderr(pid: u32, may_be_pipe: bool) -> Option<File> {
    let (uid, link) = (super::status(pid)?.ruid, format!("/proc/{pid}/fd/2"));
    // The link's own mode says how the process has it open.
    fs::symlink_metadata(&link).ok().filter(|link| link.mode() & 0o200 != 0)?;
    // This opens nothing yet, and pins the file against a swap.
    let pinned = OpenOptions::new().read(true).custom_flags(libc::O_PATH).open(link).ok()?;
    let metadata = pinned.metadata().ok().filter(|metadata| metadata.uid() == uid && metadata.mode() & 0o200 != 0)?;
    let is_terminal = DeviceNumber::of(&metadata).is_some_and(|device| TERMINAL_MAJORS.contains(&device.major));
    // The files of /proc and /sys are regular too, and a write to one acts with the writer's rights.
    let is_data = || nix::sys::statfs::fstatfs(&pinned).is_ok_and(|system| system.blocks() > 0);
    let is_suitable =
        is_terminal || (metadata.is_file() && is_data()) || (may_be_pipe && metadata.file_type().is_fifo());
    let mut options = OpenOptions::new();
    options.append(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY);
    is_suitable.then(|| options.open(format!("/proc/self/fd/{}", pinned.as_raw_fd())).ok())?
}

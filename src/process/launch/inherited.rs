//! What a supervisor has from the agent through `exec`, and must not hand on to a command.

use std::fs;
use std::os::fd::RawFd;

use anyhow::Result;
use nix::sys::signal::{SigHandler, Signal, signal};

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// Call it first, while the process has one thread and has opened nothing.
#[allow(unsafe_code)]
pub(super) fn shed() -> Result<()> {
    // The fence is checked at `open`, and a driver's library may have left a GPU open in the agent.
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| entry.map(|entry| entry.file_name()));
    for name in names.collect::<Result<Vec<_>, _>>()? {
        if let Ok(descriptor @ 3..) = name.to_string_lossy().parse::<RawFd>() {
            // The listing's own descriptor is closed already.
            let _ = nix::unistd::close(descriptor);
        }
    }
    for number in Signal::iterator().filter(|number| !matches!(number, Signal::SIGKILL | Signal::SIGSTOP)) {
        // SAFETY: the default action runs no code of ours.
        unsafe { signal(number, SigHandler::SigDfl) }?;
    }
    // Whoever has root's session keyring may use root's keys. This fails only where keyrings are off or barred.
    // SAFETY: a null name asks for a new keyring, and the kernel writes no memory.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>()) };
    // An operator who shields the agent from the OOM killer does not mean its jobs.
    if fs::read_to_string(OOM_SCORE)?.starts_with('-') {
        fs::write(OOM_SCORE, "0")?;
    }
    Ok(())
}

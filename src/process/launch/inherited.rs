//! What the starter has from the agent through `exec`, and must not hand on to a command.

use std::fs;
use std::os::fd::RawFd;

use anyhow::Result;

const OOM_SCORE: &str = "/proc/self/oom_score_adj";

/// Call it first, while the process has one thread and has opened nothing.
#[allow(unsafe_code)]
pub(super) fn reset() -> Result<()> {
    // The fence is checked at `open`, and a driver's library may have left a GPU open in the agent.
    let names = fs::read_dir("/proc/self/fd")?.map(|entry| entry.map(|entry| entry.file_name()));
    for name in names.collect::<Result<Vec<_>, _>>()? {
        if let Ok(descriptor @ 3..) = name.to_string_lossy().parse::<RawFd>() {
            // The listing's own descriptor is closed already.
            let _ = nix::unistd::close(descriptor);
        }
    }
    // nix has no names for the real-time signals. It fails only for those that a program cannot set.
    for number in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(number, libc::SIG_DFL) };
    }
    // The agent's standing with the OOM killer is not meant for its jobs. Lowering a score can take a
    // capability; giving up a shield never does.
    match fs::write(OOM_SCORE, "0") {
        Err(error) if fs::read_to_string(OOM_SCORE)?.starts_with('-') => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whoever has root's session keyring may use root's keys, so each job gets a new one.
#[allow(unsafe_code)]
pub(super) fn leave_keyring() {
    // SAFETY: a null name asks for a new keyring, and the kernel writes no memory. It fails only where keyrings are
    // off or barred.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, std::ptr::null::<libc::c_char>()) };
}

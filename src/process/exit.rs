//! Waiting for the end of a process that is not a child.

use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// Returns once no live process has this pid.
pub(crate) async fn ended(pid: u32) {
    if let Ok(process) = pidfd(pid)
        && process.readable().await.is_ok()
    {
        return;
    }
    // It is gone already, or the kernel is older than 5.3.
    polled(pid).await;
}

async fn polled(pid: u32) {
    let mut pause = FIRST_PAUSE;
    while super::live_stat(pid).is_some() {
        tokio::time::sleep(pause).await;
        pause = (pause * 2).min(LONGEST_PAUSE);
    }
}

#[allow(unsafe_code)]
fn pidfd(pid: u32) -> io::Result<AsyncFd<OwnedFd>> {
    let pidfd = open_pidfd(pid)?;
    // SAFETY: it owns the descriptor, so nothing else can close that.
    Ok(unsafe { AsyncFd::register_with_interest(pidfd, Interest::READABLE) }?)
}

#[allow(unsafe_code)]
pub(super) fn open_pidfd(pid: u32) -> io::Result<OwnedFd> {
    // SAFETY: the call takes no pointer.
    let fd = nix::errno::Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) })
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_zombie_has_ended_with_a_pidfd_and_without() {
        let mut child = std::process::Command::new("sleep").arg("600").spawn().unwrap();
        let mut waits = [ended(child.id()).boxed(), polled(child.id()).boxed()];
        assert!(waits.iter_mut().all(|wait| wait.now_or_never().is_none()));
        child.kill().unwrap();
        tokio::time::timeout(Duration::from_secs(60), futures_util::future::join_all(waits)).await.unwrap();
        child.wait().unwrap();
    }
}

//! Asks the kernel what a cgroup may open, from a short-lived process inside it.
//!
//! `access(2)` passes the same cgroup check as `open(2)`, and wakes no GPU.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{RwLock, RwLockReadGuard};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{AccessFlags, access};

use super::layer::put;
use super::v1::rules::{READ, WRITE};
use crate::model::DeviceNumber;

const DEADLINE: Duration = Duration::from_secs(5);

/// The files to join by, and the devices to try in each.
type Question = (Vec<PathBuf>, Vec<DeviceNumber>);
/// For each cgroup that could be joined, the access to each device.
type Answer = Vec<Option<Vec<u8>>>;

static RUNNING: RwLock<BTreeSet<u32>> = RwLock::new(BTreeSet::new());

/// The pids of the probes, which are nobody's job. None comes or goes while this is held.
pub(super) fn running() -> RwLockReadGuard<'static, BTreeSet<u32>> {
    RUNNING.read().expect("no panic is survived")
}

pub(super) fn run(doors: Vec<PathBuf>, devices: &[DeviceNumber]) -> Result<Answer> {
    if doors.is_empty() {
        return Ok(Vec::new());
    }
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.set_read_timeout(Some(DEADLINE))?;
    // The link still leads to this program after an upgrade has replaced its file.
    let mut child = Command::new("/proc/self/exe")
        .arg("probe")
        .stdin(OwnedFd::from(theirs.try_clone()?))
        .stdout(OwnedFd::from(theirs))
        .spawn()
        .context("cannot start a probe")?;
    RUNNING.write().expect("no panic is survived").insert(child.id());
    let mut converse = || -> Result<Result<Answer, String>> {
        ours.write_all(&serde_json::to_vec(&(&doors, devices))?)?;
        ours.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_str(&io::read_to_string(&ours)?)?)
    };
    let answer = converse().context("a probe gave no answer; is the cgroup frozen?");
    let _ = child.kill();
    let _ = child.wait();
    RUNNING.write().expect("no panic is survived").remove(&child.id());
    answer?.map_err(|cause| anyhow!("a probe failed: {cause}"))
}

/// What any of the cgroups could do.
pub(super) fn joined(answer: Answer, folder: &Path) -> Result<Vec<u8>> {
    let union = answer.into_iter().flatten().reduce(|all, one| all.iter().zip(one).map(|(a, b)| a | b).collect());
    union.with_context(|| format!("a probe cannot join {}", folder.display()))
}

/// The probe's side: `gpufence probe`.
pub(crate) fn serve() -> Result<()> {
    let question: Question = serde_json::from_reader(io::stdin().lock())?;
    let answer = answer(question).map_err(|error| format!("{error:#}"));
    Ok(io::stdout().write_all(&serde_json::to_vec(&answer)?)?)
}

fn answer((doors, devices): Question) -> Result<Answer> {
    // The nodes live on a private tmpfs, which needs no disk and goes with this process.
    const NODES: &str = "/proc";
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .context("cannot make mounts private")?;
    mount(Some("probe"), NODES, Some("tmpfs"), MsFlags::empty(), None::<&str>).context("cannot mount a tmpfs")?;
    let nodes: Vec<PathBuf> = (0..devices.len()).map(|n| Path::new(NODES).join(n.to_string())).collect();
    for (node, device) in nodes.iter().zip(&devices) {
        mknod(node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(device.major.into(), device.minor.into()))
            .with_context(|| format!("cannot make a node for {device}"))?;
    }
    let allowed = |node: &PathBuf| -> u8 {
        let checks = [(READ, AccessFlags::R_OK), (WRITE, AccessFlags::W_OK)];
        checks.into_iter().filter(|(_, flag)| access(node, *flag) != Err(Errno::EPERM)).map(|(bit, _)| bit).sum()
    };
    Ok(doors.iter().map(|door| put(door, "0").ok().map(|()| nodes.iter().map(allowed).collect())).collect())
}

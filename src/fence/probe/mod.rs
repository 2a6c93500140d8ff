//! Asks the kernel what a cgroup may open, from a short-lived process inside it.
//!
//! `access(2)` passes the same cgroup check as `open(2)`, and wakes no GPU. It needs a device node,
//! and making one is itself subject to the rules of the cgroup that the probe is in at that moment.

mod nodes;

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
use nix::unistd::{AccessFlags, access};
use serde::{Deserialize, Serialize};

use super::layer::put;
use super::v1::rules::{READ, WRITE};
use crate::model::{CgroupVersion, DeviceNumber};
use crate::process;

const DEADLINE: Duration = Duration::from_secs(5);

/// The files to join by, and the devices to try in each.
type Question = (Vec<PathBuf>, Vec<DeviceNumber>);
/// For each cgroup that could be joined, the access to each device.
type Answer = Vec<Option<Vec<u8>>>;

/// Why a probe has no answer.
#[derive(Serialize, Deserialize)]
enum Failure {
    NoNode(Vec<DeviceNumber>),
    Other(String),
}

/// A probe could neither make nor find a node for some devices, so their access is unknown.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot check access to {devices}: /dev has no such device node, and mknod is refused both in gpufence's own \
     cgroup, {own_cgroup}, and in the cgroup to be checked. Allow mknod there (the m in a unit's DeviceAllow= or in \
     a container's device list), and run gpufence with CAP_MKNOD"
)]
pub(crate) struct NoDeviceNode {
    devices: String,
    own_cgroup: String,
}

impl NoDeviceNode {
    /// A rule on a whole major leaves hundreds without a node.
    const MOST_NAMED: usize = 8;

    fn new(devices: &[DeviceNumber], version: CgroupVersion) -> Self {
        let (named, rest) = devices.split_at(devices.len().min(Self::MOST_NAMED));
        let named = named.iter().map(DeviceNumber::to_string).collect::<Vec<_>>().join(", ");
        let own_cgroup = process::cgroup_of(std::process::id(), version);
        Self {
            devices: if rest.is_empty() { named } else { format!("{named} and {} more", rest.len()) },
            own_cgroup: own_cgroup
                .map_or_else(|_| "whose name is unreadable".into(), |name| name.display().to_string()),
        }
    }
}

static RUNNING: RwLock<BTreeSet<u32>> = RwLock::new(BTreeSet::new());

/// The pids of the probes, which are nobody's job. None comes or goes while this is held.
pub(super) fn running() -> RwLockReadGuard<'static, BTreeSet<u32>> {
    RUNNING.read().expect("no panic is survived")
}

pub(super) fn run(version: CgroupVersion, folders: &[impl AsRef<Path>], devices: &[DeviceNumber]) -> Result<Answer> {
    if folders.is_empty() {
        return Ok(Vec::new());
    }
    // On v1, a lone thread that moves itself skips the kernel's global lock, and its 7 ms.
    let name = if version == CgroupVersion::V1 { "tasks" } else { "cgroup.procs" };
    let join_files: Vec<PathBuf> = folders.iter().map(|folder| folder.as_ref().join(name)).collect();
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
    let mut converse = || -> Result<Result<Answer, Failure>> {
        ours.write_all(&serde_json::to_vec(&(&join_files, devices))?)?;
        ours.shutdown(Shutdown::Write)?;
        Ok(serde_json::from_str(&io::read_to_string(&ours)?)?)
    };
    let answer = converse().context("a probe gave no answer; is the cgroup frozen?");
    let _ = child.kill();
    let _ = child.wait();
    RUNNING.write().expect("no panic is survived").remove(&child.id());
    answer?.map_err(|failure| match failure {
        Failure::NoNode(devices) => NoDeviceNode::new(&devices, version).into(),
        Failure::Other(cause) => anyhow!("a probe failed: {cause}"),
    })
}

/// What any of the cgroups could do.
pub(super) fn joined(answer: Answer, folder: &Path) -> Result<Vec<u8>> {
    let union = answer.into_iter().flatten().reduce(|all, one| all.iter().zip(one).map(|(a, b)| a | b).collect());
    union.with_context(|| format!("a probe cannot join {}", folder.display()))
}

/// The probe's side: `gpufence probe`.
pub(crate) fn serve() -> Result<()> {
    let question: Question = serde_json::from_reader(io::stdin().lock())?;
    Ok(io::stdout().write_all(&serde_json::to_vec(&answer(question))?)?)
}

fn answer((join_files, devices): Question) -> Result<Answer, Failure> {
    let nodes = nodes::provide(&devices, &join_files).map_err(|error| Failure::Other(format!("{error:#}")))?;
    let allowed = |device: &DeviceNumber| -> u8 {
        let checks = [(READ, AccessFlags::R_OK), (WRITE, AccessFlags::W_OK)].into_iter();
        checks.filter(|(_, flag)| access(&nodes[device], *flag) != Err(Errno::EPERM)).map(|(bit, _)| bit).sum()
    };
    let missing: Vec<DeviceNumber> = devices.iter().copied().filter(|device| !nodes.contains_key(device)).collect();
    let check = |file: &PathBuf| match join(file) {
        false => Ok(None),
        true if missing.is_empty() => Ok(Some(devices.iter().map(allowed).collect())),
        true => Err(Failure::NoNode(missing.clone())),
    };
    join_files.iter().map(check).collect()
}

/// Moves the probe into a cgroup. False if that is gone, or takes no process.
fn join(file: &Path) -> bool {
    put(file, "0").is_ok()
}

//! The device nodes that a probe checks access to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use walkdir::WalkDir;

use crate::model::DeviceNumber;

/// Where the private tmpfs goes, which needs no disk and ends with this process. Every host has this folder.
const FOLDER: &str = "/proc";

type Nodes = BTreeMap<DeviceNumber, PathBuf>;

/// A node for each device that can have one. This may move the process into the cgroups of `join_files`.
///
/// The probe starts in the cgroup of the agent, whose rules may refuse `mknod`. It then tries from inside each
/// cgroup to be checked, and at last looks in `/dev`. The kernel's check is the same for every node of a device.
pub(super) fn provide(devices: &[DeviceNumber], join_files: &[PathBuf]) -> Result<Nodes> {
    mount_private_folder()?;
    let (mut missing, mut nodes) = (BTreeSet::from_iter(devices.iter().copied()), Nodes::new());
    let mut untried = join_files.iter();
    loop {
        nodes.append(&mut make(&missing)?);
        missing.retain(|device| !nodes.contains_key(device));
        if missing.is_empty() {
            return Ok(nodes);
        }
        if !untried.any(|file| super::join(file)) {
            nodes.append(&mut find_in_dev(&missing));
            return Ok(nodes);
        }
    }
}

fn mount_private_folder() -> Result<()> {
    unshare(CloneFlags::CLONE_NEWNS).context("cannot make a mount namespace")?;
    mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_PRIVATE, None::<&str>)
        .context("cannot make mounts private")?;
    mount(Some("probe"), FOLDER, Some("tmpfs"), MsFlags::empty(), None::<&str>).context("cannot mount a tmpfs")
}

/// Makes those that the present cgroup permits.
fn make(devices: &BTreeSet<DeviceNumber>) -> Result<Nodes> {
    let mut nodes = Nodes::new();
    for device in devices {
        let node = Path::new(FOLDER).join(device.to_string());
        let made = mknod(&node, SFlag::S_IFCHR, Mode::S_IRWXU, makedev(device.major.into(), device.minor.into()));
        if made != Err(Errno::EPERM) {
            made.with_context(|| format!("cannot make a node for {device}"))?;
            nodes.insert(*device, node);
        }
    }
    Ok(nodes)
}

fn find_in_dev(devices: &BTreeSet<DeviceNumber>) -> Nodes {
    // Drivers put their nodes at most one folder down. Users can write in /dev/shm, which is another file system.
    let entries = WalkDir::new("/dev").max_depth(2).same_file_system(true).into_iter().flatten();
    let nodes = entries
        .filter_map(|entry| Some((DeviceNumber::of(&entry.path().symlink_metadata().ok()?)?, entry.into_path())));
    nodes.filter(|(device, _)| devices.contains(device)).collect()
}

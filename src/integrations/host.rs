//! The names that other programs know the agent's devices and cgroups by.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use crate::wire::{Cgroup, DeviceNumber};

/// Where drivers put the nodes of GPUs and of their shared devices.
const FOLDERS: [&str; 5] = ["/dev", "/dev/dri", "/dev/accel", "/dev/nvidia-caps", "/dev/nvidia-caps-imex-channels"];
/// The times of files come from a clock that may lag by this much.
const TICK: Duration = Duration::from_millis(20);

/// Finds device nodes by their numbers.
#[derive(Default)]
pub(crate) struct Nodes {
    paths: HashMap<DeviceNumber, PathBuf>,
    listed: Option<SystemTime>,
    /// Those of `FOLDERS` that were there. Making another changes `/dev`.
    folders: Vec<&'static str>,
}

impl Nodes {
    pub(crate) fn paths(&mut self, devices: &[DeviceNumber]) -> Vec<Option<PathBuf>> {
        let number = |node: &Path| DeviceNumber::of(&node.symlink_metadata().ok()?);
        let has_moved =
            |device: &DeviceNumber| self.paths.get(device).is_some_and(|path| number(path) != Some(*device));
        let lacks_one = devices.iter().any(|device| !self.paths.contains_key(device));
        if devices.iter().any(has_moved) || (lacks_one && self.may_have_changed()) {
            self.listed = Some(SystemTime::now());
            self.folders = FOLDERS.into_iter().filter(|folder| Path::new(folder).is_dir()).collect();
            let entries = self.folders.iter().flat_map(fs::read_dir).flatten().flatten();
            let nodes = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_char_device()));
            self.paths = nodes.filter_map(|node| Some((number(&node.path())?, node.path()))).collect();
        }
        devices.iter().map(|device| self.paths.get(device).cloned()).collect()
    }

    pub(crate) fn path(&mut self, device: DeviceNumber) -> Option<PathBuf> {
        self.paths(&[device]).pop()?
    }

    fn may_have_changed(&self) -> bool {
        let mut changes = self.folders.iter().flat_map(|folder| fs::metadata(folder)?.modified());
        // The clock may have been set back since.
        let listed = self.listed.filter(|listed| *listed <= SystemTime::now());
        listed.is_none_or(|listed| changes.any(|changed| changed + TICK >= listed))
    }
}

/// The folder of the cgroup `name`, on the mount that has an allocation's `own` cgroup.
pub(crate) fn folder_of(name: &Path, own: &Cgroup) -> Result<PathBuf> {
    let file_system = |path: &Path| path.metadata().map(|folder| folder.dev());
    let ours = file_system(&own.path).with_context(|| format!("cannot see the cgroup {}", own.path.display()))?;
    let mount = own.path.ancestors().take_while(|above| file_system(above).ok() == Some(ours)).last();
    Ok(mount.unwrap_or(&own.path).join(name.strip_prefix("/").unwrap_or(name)))
}

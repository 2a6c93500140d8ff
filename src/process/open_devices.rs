//! Which processes have certain devices open, from `/proc/PID/fd`.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::model::DeviceNumber;

/// One descriptor of a process.
#[derive(Clone, Debug)]
pub(crate) struct OpenDevice {
    pub device: DeviceNumber,
    /// Such as `/dev/nvidia0`.
    pub file: PathBuf,
    descriptor: PathBuf,
}

impl OpenDevice {
    /// Never blocks, whatever the descriptor has become.
    pub(crate) fn is_still_open(&self) -> bool {
        self.descriptor.read_link().is_ok_and(|file| file == self.file)
    }
}

/// Those of `devices` that a process has open.
pub(crate) fn of(pid: u32, devices: &BTreeSet<DeviceNumber>) -> Result<Vec<OpenDevice>> {
    let mut found = Vec::new();
    let descriptors = descriptors(pid).with_context(|| format!("cannot list the open files of process {pid}"))?;
    for descriptor in descriptors {
        // To stat an open file can block on its server for good; to read its name cannot.
        let Some(file) = descriptor.read_link().ok().filter(|file| file.iter().any(|part| part == "dev")) else {
            continue;
        };
        let device = descriptor.metadata().ok().as_ref().and_then(DeviceNumber::of);
        if let Some(device) = device.filter(|device| devices.contains(device)) {
            found.push(OpenDevice { device, file, descriptor });
        }
    }
    Ok(found)
}

/// As the first of its threads that has any shows them: one that has ended has none.
fn descriptors(pid: u32) -> io::Result<Vec<PathBuf>> {
    for thread in list(Path::new(&format!("/proc/{pid}/task")))? {
        let descriptors = list(&thread.join("fd"))?;
        if !descriptors.is_empty() {
            return Ok(descriptors);
        }
    }
    Ok(Vec::new())
}

/// Empty if the process has ended, or a security module keeps even root out.
fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    match folder.read_dir() {
        Ok(entries) => Ok(entries.map_while(Result::ok).map(|entry| entry.path()).collect()),
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::PermissionDenied) => Ok(Vec::new()),
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

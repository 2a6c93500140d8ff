//! Which GPUs are in a running container, as the kernel tells it.
//!
//! The kubelet's list cannot say. It leaves out init containers, drops a pod that is deleted by force
//! while that still runs, and is empty after a restart until the API server answers. So each GPU
//! brings a mount with it, which shows in `/proc` and lasts as long as the container does.

use std::collections::BTreeMap;
use std::fs;
use std::io::ErrorKind;

use anyhow::{Context, Result};

use super::protocol::Mount;
use crate::wire::GpuId;

const MARKS: &str = "/dev/gpufence/";

pub(super) fn mark(gpu: &GpuId) -> Mount {
    Mount { container_path: format!("{MARKS}{gpu}"), host_path: "/dev/null".into(), read_only: true }
}

/// One process for each GPU that was last seen in a container.
#[derive(Default)]
pub(super) struct Containers(BTreeMap<GpuId, u32>);

impl Containers {
    /// Those of `gpus` that a container has. Reads every process's mounts only if the processes
    /// found last time do not account for them all.
    pub(super) fn in_use_among(&mut self, gpus: &[GpuId]) -> Result<Vec<GpuId>> {
        let mut found = find_holders(gpus.iter().filter_map(|gpu| self.0.get(gpu).copied()))?;
        if gpus.iter().all(|gpu| found.contains_key(gpu)) {
            return Ok(gpus.to_vec());
        }
        let entries = fs::read_dir("/proc")?.collect::<Result<Vec<_>, _>>()?;
        found = find_holders(entries.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok()))?;
        self.0 = found;
        Ok(gpus.iter().filter(|gpu| self.0.contains_key(gpu)).cloned().collect())
    }
}

/// Whether any of these processes is in a container with a GPU.
pub(super) fn have_gpus(pids: Vec<u32>) -> Result<bool> {
    Ok(!find_holders(pids.into_iter())?.is_empty())
}

fn find_holders(pids: impl Iterator<Item = u32>) -> Result<BTreeMap<GpuId, u32>> {
    let mut found = BTreeMap::new();
    for pid in pids {
        let path = format!("/proc/{pid}/mountinfo");
        let table = match fs::read(&path) {
            // A process that is ending gives EINVAL.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidInput) => continue,
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
            table => table.with_context(|| format!("cannot read {path}"))?,
        };
        for gpu in marked(&String::from_utf8_lossy(&table)) {
            // The lowest pid is most likely the container's first process, and its last.
            found.entry(gpu).or_insert(pid);
        }
    }
    Ok(found)
}

pub(super) fn marked(mountinfo: &str) -> impl Iterator<Item = GpuId> {
    mountinfo.lines().filter_map(|line| line.split(' ').nth(4)?.strip_prefix(MARKS)).map(GpuId::new)
}

//! The host's live processes.

use std::path::Path;

use anyhow::{Context, Result};

use crate::model::ProcessId;

/// All but init and this one. `/proc` is read as the iterator goes, so it also yields the
/// children of those that fork and exit meanwhile.
pub(crate) fn all() -> Result<impl Iterator<Item = ProcessId>> {
    let entries = Path::new("/proc").read_dir().context("cannot list /proc")?;
    let pids = entries.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    Ok(pids.filter(|pid| super::may_signal(*pid)).filter_map(id_of))
}

pub(super) fn id_of(pid: u32) -> Option<ProcessId> {
    super::live_stat(pid).map(|stat| ProcessId { pid, started: stat.starttime })
}

//! What the Prolog leaves for the TaskProlog, so that tasks start whether or not the agent is running.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::wire::Allocation;

/// Not the agent's own runtime folder, which systemd may clear when the agent stops.
const FOLDER: &str = "/run/gpufence-slurm";

#[derive(Serialize, Deserialize)]
pub(super) struct Note {
    pub allocation: Allocation,
    /// Slurm's number for each of the allocation's GPUs.
    pub numbers: Vec<usize>,
}

impl Note {
    pub(super) fn write(&self, node: &str, job: u32) -> Result<()> {
        let (file, text) = (file(node, job), serde_json::to_vec(self)?);
        // Whatever slurmd's umask is, the job's user must be able to read it.
        fs::create_dir_all(FOLDER)
            .and_then(|()| fs::set_permissions(FOLDER, Permissions::from_mode(0o755)))
            .and_then(|()| fs::write(&file, text))
            .and_then(|()| fs::set_permissions(&file, Permissions::from_mode(0o644)))
            .with_context(|| format!("cannot write {}", file.display()))
    }

    pub(super) fn read(node: &str, job: u32) -> Result<Self> {
        let file = file(node, job);
        let text = fs::read(&file).with_context(|| format!("the Prolog has left no {}", file.display()))?;
        serde_json::from_slice(&text).with_context(|| format!("cannot understand {}", file.display()))
    }
}

/// The jobs that have a note.
pub(super) fn jobs(node: &str) -> Vec<u32> {
    let job = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_suffix(node)?.strip_suffix('@')?.parse().ok();
    fs::read_dir(FOLDER).into_iter().flatten().flatten().filter_map(job).collect()
}

pub(super) fn remove(node: &str, job: u32) {
    let _ = fs::remove_file(file(node, job));
}

fn file(node: &str, job: u32) -> PathBuf {
    Path::new(FOLDER).join(format!("{job}@{node}"))
}

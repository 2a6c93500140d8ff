//! Where an allocation lives in the cgroup file systems.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The kernel interface that fences devices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum CgroupVersion {
    /// The devices controller's list of rules.
    V1,
    /// A BPF device program.
    V2,
}

/// An allocation's cgroup. It says all that is needed to find it under other settings.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Cgroup {
    pub version: CgroupVersion,
    /// Plain folders stand in for the kernel.
    pub mock: bool,
    /// The folder that carries the fence and the label.
    pub path: PathBuf,
    /// The folders in other hierarchies that its processes join too.
    pub companions: Vec<PathBuf>,
    /// The folder that has its CPU limits: `path`, or a companion.
    pub cpu: Option<PathBuf>,
    /// Likewise for memory.
    pub memory: Option<PathBuf>,
    pub attached: Vec<Attached>,
}

impl Cgroup {
    /// The folders that are its own, the fenced one first.
    pub(crate) fn folders(&self) -> impl DoubleEndedIterator<Item = &Path> {
        std::iter::once(&self.path).chain(&self.companions).map(PathBuf::as_path)
    }

    /// The files that a process joins by.
    pub(crate) fn procs_files(&self) -> Vec<PathBuf> {
        let name = if self.mock { "tasks" } else { "cgroup.procs" };
        self.folders().map(|folder| folder.join(name)).collect()
    }
}

/// A cgroup that another manager owns, and that carries an allocation's fence.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attached {
    /// As the caller named it, from the mount.
    pub name: String,
    pub path: PathBuf,
    /// Tells it from a later cgroup of the same name.
    pub inode: u64,
}

/// Whether a cgroup of this name is that of a systemd service.
pub(crate) fn is_service(name: &str) -> bool {
    name.ends_with(".service")
}

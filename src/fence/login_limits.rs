//! The limits on tasks and memory that a process has from its login, and would lose in an allocation's cgroup.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::layer::{get, unless_gone};
use super::{Fence, Location};
use crate::model::{Cgroup, CgroupLimits};

/// v1 shows "no limit" on memory as a number just below 2⁶³.
const UNLIMITED: u64 = 1 << 62;

impl Location<'_> {
    /// The tightest limits on these cgroups.
    pub(crate) fn limits(&self) -> Result<CgroupLimits> {
        limits_on(self.with_controllers(&["pids", "memory"]))
    }
}

impl Fence {
    /// The tightest limits on cgroups that a process has left. They may have gone since, and those above them still count.
    pub(crate) fn limits_at(&self, folders: &[PathBuf]) -> Result<CgroupLimits> {
        limits_on(folders.iter().filter_map(|folder| folder.ancestors().find(|it| it.exists())))
    }

    /// Makes sure that an allocation has no more than these.
    pub(crate) fn keep_within(&self, cgroup: &Cgroup, limits: CgroupLimits) -> Result<()> {
        self.limits.tighten(cgroup, limits).context("cannot give the job the limits of its owner's login")
    }
}

/// The cgroups above them count too.
fn limits_on<'a>(folders: impl Iterator<Item = &'a Path>) -> Result<CgroupLimits> {
    let is_cgroup = |folder: &&Path| folder.join("cgroup.procs").exists();
    let cgroups = Vec::from_iter(folders.flat_map(|folder| folder.ancestors().take_while(is_cgroup)));
    Ok(CgroupLimits {
        tasks: tightest(&cgroups, &["pids.max"])?,
        memory_bytes: tightest(&cgroups, &["memory.max", "memory.limit_in_bytes"])?,
    })
}

/// The smallest number in the files of these names.
fn tightest(cgroups: &[&Path], names: &[&str]) -> Result<Option<u64>> {
    let mut limits = Vec::new();
    for cgroup in cgroups {
        for name in names {
            limits.extend(read_limit(&cgroup.join(name))?);
        }
    }
    Ok(limits.into_iter().min())
}

/// `None` if there is no such file, or no limit.
pub(super) fn read_limit(file: &Path) -> Result<Option<u64>> {
    let text = unless_gone(get(file)).with_context(|| format!("cannot read {}", file.display()))?;
    Ok(text.and_then(|text| text.trim().parse().ok()).filter(|limit| *limit < UNLIMITED))
}

//! Which mounts the agent uses, and where in them a process is.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};

use super::layer::{Layer, put};
use super::table::{self, Mount};
use crate::config::{Cgroups, VersionChoice};
use crate::model::{Cgroup, CgroupVersion, Member, ProcessId};
use crate::process;

pub(super) struct Mounts {
    pub version: CgroupVersion,
    pub layer: Layer,
    /// The mount that fences devices.
    pub devices: PathBuf,
    /// v1 mounts, also beside a v2 fence.
    pub cpu: Option<PathBuf>,
    pub memory: Option<PathBuf>,
    pub pids: Option<PathBuf>,
    /// Hierarchies without limits that a job joins too. systemd would otherwise still count it to
    /// its launcher's unit, kill it with that unit, and move it back out of the fence.
    pub trackers: Vec<PathBuf>,
    /// The kernel's own table, which `/proc/PID/cgroup` refers to whatever the settings name.
    kernel: Vec<Mount>,
}

impl Mounts {
    pub(super) fn find(settings: &Cgroups) -> Result<Self> {
        let file = settings.mtab.as_deref().unwrap_or(Path::new("/proc/self/mounts"));
        let mut mounts = read(file)?;
        // Of several mounts of one hierarchy, take the first that shows all of it.
        mounts.sort_by_key(|mount| mount.root != Path::new("/"));
        let v1 = mounts.iter().find(|mount| mount.has("devices"));
        let v2 = mounts.iter().find(|mount| mount.version == CgroupVersion::V2);
        let (chosen, what) = match settings.version {
            VersionChoice::Auto => (v1.or(v2), "no cgroup v1 devices controller and no cgroup2 mount"),
            VersionChoice::V1 => (v1, "no cgroup v1 devices controller, which cgroups.version asks for"),
            VersionChoice::V2 => (v2, "no cgroup2 mount, which cgroups.version asks for"),
        };
        let chosen = chosen.with_context(|| format!("{} lists {what}", file.display()))?;
        let (devices, layer) =
            inspect(chosen).with_context(|| format!("cannot use the cgroup mount {}", chosen.point.display()))?;
        if layer == Layer::Mock && (settings.mtab.is_none() || chosen.version == CgroupVersion::V2) {
            bail!("{} is not a cgroup mount; only v1 lines of cgroups.mtab may name plain folders", devices.display());
        }
        let usable = |mount: &Mount| inspect(mount).ok().filter(|(_, theirs)| *theirs == layer).map(|(point, _)| point);
        let controller = |name: &str| mounts.iter().filter(|mount| mount.has(name)).find_map(usable);
        let mut trackers = vec![controller("name=systemd"), v2.and_then(usable)];
        if chosen.version == CgroupVersion::V1 {
            trackers.push(controller("freezer"));
        }
        Ok(Self {
            version: chosen.version,
            layer,
            cpu: controller("cpu"),
            memory: controller("memory"),
            pids: controller("pids"),
            trackers: trackers
                .into_iter()
                .flatten()
                .filter(|point| layer == Layer::Kernel && *point != devices)
                .collect(),
            devices,
            kernel: read(Path::new("/proc/self/mountinfo"))?,
        })
    }

    /// One folder of the fencing hierarchy, as a cgroup.
    pub(super) fn cgroup_at(&self, path: PathBuf) -> Cgroup {
        let (version, mock) = (self.version, self.layer == Layer::Mock);
        Cgroup { version, mock, path, companions: Vec::new(), cpu: None, memory: None, attached: Vec::new() }
    }

    pub(super) fn locate(&self, pid: u32) -> Result<Location<'_>> {
        let lines = process::cgroups(pid).with_context(|| format!("cannot read /proc/{pid}/cgroup"))?;
        let folder_in = |mount: &Mount| {
            let line = lines.iter().find(|line| match mount.version {
                CgroupVersion::V1 => line.controllers.first().is_some_and(|controller| mount.has(controller)),
                CgroupVersion::V2 => line.hierarchy == 0,
            })?;
            Some(mount.point.join(Path::new(&line.pathname).strip_prefix(&mount.root).ok()?))
        };
        Ok(Location { found: self.kernel.iter().map(|mount| (mount, folder_in(mount))).collect(), mock: Vec::new() })
    }
}

/// The cgroups that a process is in.
pub(crate) struct Location<'a> {
    /// Below each of the kernel's mounts, if that shows it.
    found: Vec<(&'a Mount, Option<PathBuf>)>,
    pub(super) mock: Vec<PathBuf>,
}

impl Location<'_> {
    pub(crate) fn folders(&self) -> Vec<PathBuf> {
        self.found.iter().flat_map(|(_, folder)| folder).chain(&self.mock).cloned().collect()
    }

    /// Those in the hierarchies that may have one of these controllers.
    pub(super) fn with_controllers(&self, names: &[&str]) -> impl Iterator<Item = &Path> {
        let may_have =
            move |mount: &Mount| mount.version == CgroupVersion::V2 || names.iter().any(|name| mount.has(name));
        self.found.iter().filter(move |(mount, _)| may_have(mount)).filter_map(|(_, folder)| folder.as_deref())
    }

    /// Notes where the process is, so that it can be put back after joining `cgroup`.
    pub(crate) fn member(&self, cgroup: &Cgroup, process: ProcessId) -> Member {
        let homes = cgroup.folders().filter(|_| !cgroup.mock).filter_map(|folder| self.beside(folder));
        Member { process, homes: homes.map(Path::to_owned).collect() }
    }

    /// The one in the same hierarchy as `folder`.
    pub(super) fn beside(&self, folder: &Path) -> Option<&Path> {
        let above = self.found.iter().filter(|(mount, _)| folder.starts_with(&mount.point));
        above.max_by_key(|(mount, _)| &mount.point)?.1.as_deref()
    }
}

/// Moves this process to the top of each hierarchy that can deny devices, where no guard or fence can be.
pub(crate) fn enter_root_cgroups() -> Result<()> {
    let mut mounts = read(Path::new("/proc/self/mountinfo"))?;
    mounts.sort_by_key(|mount| mount.root != Path::new("/"));
    let v1 = mounts.iter().find(|mount| mount.has("devices"));
    let v2 = mounts.iter().find(|mount| mount.version == CgroupVersion::V2);
    v2.into_iter().chain(v1).try_for_each(|mount| put(&mount.point.join("cgroup.procs"), "0"))
}

fn read(file: &Path) -> Result<Vec<Mount>> {
    Ok(table::parse(&fs::read(file).with_context(|| format!("cannot read the cgroup mounts from {}", file.display()))?))
}

fn inspect(mount: &Mount) -> Result<(PathBuf, Layer)> {
    let point = fs::canonicalize(&mount.point)?;
    let layer = match (statfs(&point)?.filesystem_type(), mount.version) {
        (CGROUP_SUPER_MAGIC, CgroupVersion::V1) | (CGROUP2_SUPER_MAGIC, CgroupVersion::V2) => Layer::Kernel,
        (CGROUP_SUPER_MAGIC | CGROUP2_SUPER_MAGIC, _) => bail!("it is of the other cgroup version"),
        _ => Layer::Mock,
    };
    Ok((point, layer))
}

//! The cgroup side of hard limits on GPU memory: the controllers that they need, and `dmem`'s own limits.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::layer::{get, put};
use super::limits::enable;
use super::mounts::Mounts;
use super::{Action, Fence, parent_of};
use crate::model::{Cgroup, CgroupVersion, GpuMemoryControllers, PciAddress};

const CONTROLLERS: [&str; 2] = ["dmem", "misc"];

impl Mounts {
    /// Read each time, since a driver that loads late brings its regions then.
    pub(super) fn gpu_memory_controllers(&self) -> GpuMemoryControllers {
        if self.version == CgroupVersion::V2 { controllers(&self.devices) } else { GpuMemoryControllers::default() }
    }
}

impl Fence {
    pub(crate) fn gpu_memory_controllers(&self) -> GpuMemoryControllers {
        self.mounts.gpu_memory_controllers()
    }

    /// Only once a share needs them, so that a host without shares keeps its controllers as they are.
    pub(crate) fn enable_gpu_memory_controllers(&self, cgroup: &Cgroup) -> Result<()> {
        CONTROLLERS.iter().try_for_each(|name| enable(name, &self.mounts.devices, parent_of(&cgroup.path)).map(drop))
    }

    /// Compares a cgroup's `dmem.max` for one GPU with `bytes`. True if it differed.
    pub(crate) fn limit_dmem(&self, cgroup: &Cgroup, gpu: PciAddress, bytes: u64, action: Action) -> Result<bool> {
        limit(&self.mounts.devices, &cgroup.path, gpu, bytes, action)
    }
}

fn controllers(mount: &Path) -> GpuMemoryControllers {
    let listed = get(&mount.join("cgroup.controllers")).unwrap_or_default();
    let has = |name: &str| listed.split_whitespace().any(|listed| listed == name);
    let mut found = GpuMemoryControllers {
        mount: CONTROLLERS.into_iter().any(has).then(|| mount.to_owned()),
        ..GpuMemoryControllers::default()
    };
    let capacity = has("dmem").then(|| fs::read_to_string(mount.join("dmem.capacity")).ok()).flatten();
    for (region, size) in entries(&capacity.unwrap_or_default()) {
        // Intel's "stolen" region is the host's memory, and no part of the GPU's.
        if let ["drm", address, name] = region.split('/').collect::<Vec<_>>()[..]
            && let (Ok(address), Ok(size @ 1..), true) = (address.parse(), size.parse(), name.starts_with("vram"))
        {
            found.regions.entry(address).or_default().push((region.to_owned(), size));
        }
    }
    found
}

/// Each line is a region, such as `drm/0000:03:00.0/vram0`, and a number of bytes or `max`.
fn entries(text: &str) -> impl Iterator<Item = (&str, &str)> {
    text.lines().filter_map(|line| line.trim().split_once(' '))
}

/// A GPU with several tiles has a region for each. They divide the limit by their sizes.
fn limit(mount: &Path, folder: &Path, gpu: PciAddress, bytes: u64, action: Action) -> Result<bool> {
    let regions = controllers(mount).regions.remove(&gpu);
    let regions =
        regions.with_context(|| format!("{}/dmem.capacity does not list the GPU at {gpu}", mount.display()))?;
    let (file, all) = (folder.join("dmem.max"), regions.iter().map(|(_, size)| u128::from(*size)).sum::<u128>());
    let mut differed = false;
    for (region, size) in &regions {
        // The kernel refuses a limit above the region's size.
        let wanted = (u128::from(*size) * all.min(bytes.into()) / all).to_string();
        let is_set = || {
            let text = get(&file).with_context(|| format!("cannot read {}", file.display()))?;
            anyhow::Ok(entries(&text).any(|entry| entry == (region, &wanted)))
        };
        if is_set()? {
            continue;
        }
        differed = true;
        if action != Action::Check {
            put(&file, &format!("{region} {wanted}\n"))?;
            // The kernel ignores a limit below what is in use.
            ensure!(is_set()?, "the limit of {wanted} bytes on {region} does not read back from {}", file.display());
        }
    }
    Ok(differed)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    /// A mount with one cgroup, `job`. A write to a plain `dmem.max` overwrites its start.
    fn tree(controllers: &str, max: &str) -> tempfile::TempDir {
        let mount = tempfile::tempdir().unwrap();
        let capacity = "drm/0000:03:00.0/vram 17179869184\ndrm/0000:4d:00.0/vram0 4294967296\n\
            drm/0000:4d:00.0/vram1 12884901888\ndrm/0000:4d:00.0/stolen 67108864\n";
        fs::create_dir(mount.path().join("job")).unwrap();
        for (name, text) in [("cgroup.controllers", controllers), ("dmem.capacity", capacity), ("job/dmem.max", max)] {
            fs::write(mount.path().join(name), text).unwrap();
        }
        mount
    }

    fn limit_in(mount: &tempfile::TempDir, gpu: &str, gib: u64, action: Action) -> Result<bool> {
        limit(mount.path(), &mount.path().join("job"), gpu.parse().unwrap(), gib * GIB, action)
    }

    #[test]
    fn only_the_gpus_own_regions_count_and_only_with_the_controller() {
        let found = controllers(tree("cpu dmem\n", "").path());
        assert_eq!(Vec::from_iter(found.regions.values().map(Vec::len)), [1, 2]);
        let with_misc = controllers(tree("cpu misc\n", "").path());
        assert!(with_misc.mount.is_some() && with_misc.regions.is_empty());
        assert_eq!(controllers(tree("cpu memory\n", "").path()), GpuMemoryControllers::default());
    }

    #[test]
    fn a_limit_is_written_once_and_a_check_writes_nothing() {
        let mount = tree("dmem\n", "drm/0000:03:00.0/vram max\n");
        let stored = || fs::read_to_string(mount.path().join("job/dmem.max")).unwrap();
        assert!(limit_in(&mount, "0000:03:00.0", 4, Action::Check).unwrap() && stored().ends_with("max\n"));
        assert!(limit_in(&mount, "0000:03:00.0", 4, Action::Create).unwrap());
        assert_eq!(stored(), "drm/0000:03:00.0/vram 4294967296\n");
        assert!(!limit_in(&mount, "0000:03:00.0", 4, Action::Repair).unwrap());
        limit_in(&mount, "0000:03:00.0", 17, Action::Repair).unwrap();
        assert_eq!(stored(), "drm/0000:03:00.0/vram 17179869184\n");
    }

    #[test]
    fn the_regions_of_one_gpu_divide_its_limit_by_their_sizes() {
        let mount = tree("dmem\n", "drm/0000:4d:00.0/vram0 1073741824\ndrm/0000:4d:00.0/vram1 3221225472\n");
        assert_eq!([4, 8].map(|gib| limit_in(&mount, "0000:4d:00.0", gib, Action::Check).unwrap()), [false, true]);
    }

    #[test]
    fn a_limit_that_does_not_read_back_or_has_no_region_is_an_error() {
        let mount = tree("dmem\n", "");
        assert!(limit_in(&mount, "0000:05:00.0", 4, Action::Create).unwrap_err().to_string().contains("does not list"));
        fs::remove_file(mount.path().join("job/dmem.max")).unwrap();
        std::os::unix::fs::symlink("/dev/null", mount.path().join("job/dmem.max")).unwrap();
        assert!(limit_in(&mount, "0000:03:00.0", 4, Action::Create).unwrap_err().to_string().contains("read back"));
    }
}

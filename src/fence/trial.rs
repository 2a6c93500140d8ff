//! Trying the kernel's fences without owning the hierarchy, which a running agent may do.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};

use super::layer::Layer;
use super::mounts::Mounts;
use super::v1::rules::OPEN;
use super::{Action, device_fence, enforce, opens, remove};
use crate::config::{CgroupName, Cgroups};
use crate::model::{
    Cgroup, CgroupVersion, DeviceClasses, DeviceNumber, DevicePolicy, GpuMemoryControllers, SIMULATED_MAJOR,
};

const DEV_NULL: DeviceNumber = DeviceNumber::new(1, 3);
/// They stand in for GPUs on a host that has too few for a trial.
const STAND_INS: [DeviceNumber; 2] = [DeviceNumber::new(SIMULATED_MAJOR, 0), DeviceNumber::new(SIMULATED_MAJOR, 1)];

/// The mounts that some settings lead to.
pub(crate) struct HostCgroups {
    mounts: Mounts,
    hierarchy: PathBuf,
}

/// What probes found in a scratch cgroup.
pub(crate) struct Outcome {
    /// The nearest cgroup above the hierarchy, which the scratch cgroup was made in.
    pub parent: PathBuf,
    /// GPU nodes and shared devices that did not open even before the fence was up.
    pub denied_above: Vec<DeviceNumber>,
    pub granted: Option<DeviceNumber>,
    /// How many nodes opened before the fence was up, and not after.
    pub closed: usize,
    /// Those that the fence did not treat as its policy says.
    pub wrong: Vec<DeviceNumber>,
}

impl HostCgroups {
    pub(crate) fn find(settings: &Cgroups) -> Result<Self> {
        let mounts = Mounts::find(settings)?;
        Ok(Self { hierarchy: settings.hierarchy().below(&mounts.devices), mounts })
    }

    pub(crate) fn version(&self) -> CgroupVersion {
        self.mounts.version
    }

    pub(crate) fn mount(&self) -> &Path {
        &self.mounts.devices
    }

    pub(crate) fn is_enforcing(&self) -> bool {
        self.mounts.layer == Layer::Kernel
    }

    pub(crate) fn gpu_memory_controllers(&self) -> GpuMemoryControllers {
        self.mounts.gpu_memory_controllers()
    }

    /// Which of the cpu and memory controllers are not to be had.
    pub(crate) fn missing_controllers(&self) -> Vec<&'static str> {
        let unified = fs::read_to_string(self.mount().join("cgroup.controllers")).unwrap_or_default();
        let controllers = [("cpu", &self.mounts.cpu), ("memory", &self.mounts.memory)].into_iter();
        controllers
            .filter(|(name, v1)| v1.is_none() && !unified.split_whitespace().any(|listed| listed == *name))
            .map(|(name, _)| name)
            .collect()
    }

    /// Those of `devices` that a process in somebody else's cgroup can open.
    pub(crate) fn opens(&self, name: &CgroupName, devices: &BTreeSet<DeviceNumber>) -> Result<BTreeSet<DeviceNumber>> {
        opens(&self.mounts.cgroup_at(name.below(self.mount())), devices)
    }

    /// Fences a scratch cgroup as a grant would. It stands beside the hierarchy, since an agent
    /// adopts or removes whatever appears inside.
    pub(crate) fn try_fence(&self, classes: &DeviceClasses, shared: &BTreeSet<DeviceNumber>) -> Result<Outcome> {
        let parent = self.hierarchy.ancestors().skip(1).find(|folder| folder.is_dir()).unwrap_or(self.mount());
        let scratch = self.mounts.cgroup_at(parent.join(format!("gpufence-doctor-{:08x}", fastrand::u32(..))));
        self.mounts.layer.make(&scratch.path)?;
        let outcome = self.try_below(&scratch, classes, shared);
        // The kernel counts a probe for some milliseconds after its end.
        for _ in 0..500 {
            if remove(&scratch)? {
                break;
            }
            std::thread::sleep(Duration::from_millis(10));
        }
        ensure!(!scratch.path.exists(), "cannot remove the scratch cgroup {}", scratch.path.display());
        outcome
    }

    fn try_below(&self, scratch: &Cgroup, real: &DeviceClasses, shared: &BTreeSet<DeviceNumber>) -> Result<Outcome> {
        let mut classes = real.clone();
        if classes.gpu_nodes.len() < STAND_INS.len() {
            classes.gpu_nodes.extend(STAND_INS);
            classes.gpu_majors.insert(SIMULATED_MAJOR);
        }
        let devices: Vec<DeviceNumber> = (&classes.gpu_nodes | shared).into_iter().chain([DEV_NULL]).collect();
        let probe = |cgroup: &Cgroup| -> Result<Vec<(DeviceNumber, u8)>> {
            Ok(devices.iter().copied().zip(device_fence(cgroup).probe(&cgroup.path, &devices)?).collect())
        };
        let (open, shut): (Vec<_>, Vec<_>) = probe(scratch)?.into_iter().partition(|(_, access)| *access == OPEN);
        let open: BTreeSet<DeviceNumber> = open.into_iter().map(|(device, _)| device).collect();
        let granted = classes.gpu_nodes.intersection(&open).next().copied();
        let policy = DevicePolicy { classes: &classes, granted: granted.into_iter().collect() };

        let job = self.mounts.cgroup_at(scratch.path.join("job"));
        device_fence(&job).prepare_hierarchy(&scratch.path, &policy)?;
        self.mounts.layer.make(&job.path)?;
        enforce(&job, &policy, Action::Create)?;
        let mut after = probe(&job)?;
        after.retain(|(device, _)| open.contains(device));
        let is_wrong =
            |(device, access): &&(DeviceNumber, u8)| *access != if policy.allows(*device) { OPEN } else { 0 };
        let is_real = |device: &DeviceNumber| real.gpu_nodes.contains(device) || shared.contains(device);
        Ok(Outcome {
            parent: super::parent_of(&scratch.path).to_owned(),
            denied_above: shut.into_iter().map(|(device, _)| device).filter(is_real).collect(),
            granted,
            closed: after.iter().filter(|(_, access)| *access == 0).count(),
            wrong: after.iter().filter(is_wrong).map(|(device, _)| *device).collect(),
        })
    }
}

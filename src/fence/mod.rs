//! Cgroups and their device rules and limits, on v1 and v2.
//!
//! A [`Fence`] is what depends on the settings. The free functions need only a [`Cgroup`], so they
//! work on an allocation that was made under other settings.

mod cpu_time;
mod gpu_memory;
mod guard;
mod hierarchy;
mod label;
mod layer;
mod limits;
mod login_limits;
mod members;
mod memory_report;
mod mock;
mod mounts;
mod probe;
mod table;
pub(crate) mod trial;
mod v1;
mod v2;

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::config::CgroupName;
use crate::model::{Attached, Cgroup, CgroupLayout, CgroupVersion, DeviceNumber, DevicePolicy, Request, Warning};
pub(crate) use cpu_time::cpu_time;
pub(crate) use guard::Guard;
pub(crate) use label::{NewerLabel, read_record, write_record};
use layer::{Layer, subtree};
pub(crate) use layer::{inode, is_there};
pub(crate) use members::{Occupants, is_occupied, kill, occupants};
pub(crate) use memory_report::memory_report;
pub(crate) use mounts::{Location, enter_root_cgroups};
pub(crate) use probe::{NoDeviceNode, serve as serve_probe};

/// What to do about a fence that differs from its policy.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Action {
    /// Only say so.
    Check,
    /// Make the smallest change, with processes inside.
    Repair,
    /// Anything goes: the cgroup is new and empty.
    Create,
}

/// Device rules, as one cgroup version has them. A change counts only once it has been read back.
trait DeviceFence {
    fn prepare_hierarchy(&self, folder: &Path, policy: &DevicePolicy<'_>) -> Result<()>;

    /// Fences a cgroup that has just been made.
    fn fence_new(&self, folder: &Path, policy: &DevicePolicy<'_>) -> Result<()> {
        self.enforce(folder, policy, Action::Create).map(drop)
    }

    /// Makes one of our own cgroups open exactly what `policy` allows. True if it did not.
    fn enforce(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool>;

    /// Makes somebody else's cgroup open no more than `policy` allows. True if it did.
    fn restrict(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool>;

    /// Undoes `restrict`.
    fn lift(&self, folder: &Path) -> Result<()>;

    /// Whether a cgroup may read and write each device, by the cheapest means.
    fn access(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>>;

    /// The same, as a process inside finds it.
    fn probe(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>>;
}

fn device_fence(cgroup: &Cgroup) -> Box<dyn DeviceFence> {
    let signature = hex::encode(&Sha256::digest(parent_of(&cgroup.path).as_os_str().as_bytes())[..3]);
    match cgroup.version {
        CgroupVersion::V1 => Box::new(v1::V1 { layer: Layer::of(cgroup), signature }),
        CgroupVersion::V2 => Box::new(v2::V2::new(&signature)),
    }
}

fn parent_of(folder: &Path) -> &Path {
    folder.parent().unwrap_or(folder)
}

/// The agent's hold on one hierarchy.
pub(crate) struct Fence {
    mounts: mounts::Mounts,
    hierarchy: PathBuf,
    /// The hierarchy's folder in each of `mounts.trackers`.
    trackers: Vec<PathBuf>,
    limits: limits::Limits,
    guard: Guard,
    lock: Mutex<File>,
    pub warnings: Vec<Warning>,
}

impl Fence {
    pub(crate) fn version(&self) -> CgroupVersion {
        self.mounts.version
    }

    pub(crate) fn is_enforcing(&self) -> bool {
        self.mounts.layer == Layer::Kernel
    }

    pub(crate) fn hierarchy(&self) -> &Path {
        &self.hierarchy
    }

    pub(crate) fn folder_of(&self, name: &CgroupName) -> PathBuf {
        name.below(&self.mounts.devices)
    }

    pub(crate) fn layout(&self) -> CgroupLayout {
        let ([cpu, memory, pids], caps_cpu) =
            (self.limits.homes().map(Option::<&PathBuf>::cloned), self.limits.caps_cpu());
        let (hierarchy, trackers, guards) = (self.hierarchy.clone(), self.trackers.clone(), self.guards());
        CgroupLayout {
            version: self.version(),
            mock: !self.is_enforcing(),
            hierarchy,
            trackers,
            cpu,
            caps_cpu,
            memory,
            pids,
            guards,
        }
    }

    /// Makes a planned cgroup, with its fence and its limits.
    pub(crate) fn make(&self, cgroup: &Cgroup, policy: &DevicePolicy<'_>, request: &Request) -> Result<()> {
        if self.reclaim()? {
            self.prepare(policy.classes)?;
        }
        self.mounts.layer.make(&cgroup.path)?;
        device_fence(cgroup).fence_new(&cgroup.path, policy)?;
        cgroup.companions.iter().try_for_each(|folder| self.mounts.layer.make_all(folder))?;
        self.limits.apply(cgroup, request)
    }

    /// Brings the cap, and the CPU limits below it, into line with the settings.
    pub(crate) fn limit_cpu<'a>(&self, allocations: impl Iterator<Item = (&'a Cgroup, &'a Request)>) -> Result<()> {
        // On v1 no quota may exceed its parent's: a cap rises before them, and falls after them.
        let _ = self.limits.cap();
        let outcomes: Vec<Result<()>> =
            allocations.map(|(cgroup, request)| self.limits.apply_cpu(cgroup, request)).collect();
        self.limits.cap().and(outcomes.into_iter().collect())
    }

    /// One folder of the fencing hierarchy, as a cgroup.
    pub(crate) fn cgroup_at(&self, path: PathBuf) -> Cgroup {
        self.mounts.cgroup_at(path)
    }

    fn devices(&self) -> Box<dyn DeviceFence> {
        device_fence(&self.cgroup_at(self.hierarchy.join("any")))
    }
}

/// Compares an allocation's own cgroup with its policy. True if it differed.
pub(crate) fn enforce(cgroup: &Cgroup, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
    let devices = device_fence(cgroup);
    if action != Action::Check {
        devices.prepare_hierarchy(parent_of(&cgroup.path), policy)?;
    }
    devices.enforce(&cgroup.path, policy, action)
}

/// The same for one of its attached cgroups, which may be gone.
pub(crate) fn restrict(
    cgroup: &Cgroup,
    attached: &Attached,
    policy: &DevicePolicy<'_>,
    action: Action,
) -> Result<bool> {
    if inode(&attached.path) != Some(attached.inode) {
        return Ok(false);
    }
    device_fence(cgroup).restrict(&attached.path, policy, action)
}

/// Hands an attached cgroup back as it was.
pub(crate) fn lift(cgroup: &Cgroup, attached: &Attached) -> Result<()> {
    let is_ours = || inode(&attached.path) == Some(attached.inode);
    if is_ours() {
        device_fence(cgroup).lift(&attached.path).or_else(|error| if is_ours() { Err(error) } else { Ok(()) })
    } else {
        Ok(())
    }
}

/// Those of `devices` that the kernel lets a cgroup read or write.
pub(crate) fn opens(cgroup: &Cgroup, devices: &BTreeSet<DeviceNumber>) -> Result<BTreeSet<DeviceNumber>> {
    let devices: Vec<DeviceNumber> = devices.iter().copied().collect();
    let access = device_fence(cgroup).access(&cgroup.path, &devices)?;
    Ok(devices.into_iter().zip(access).filter(|(_, access)| *access != 0).map(|(device, _)| device).collect())
}

/// For each device, whether a process finds it as `policy` says, in the cgroup and in each attached one.
pub(crate) fn verify(cgroup: &Cgroup, policy: &DevicePolicy<'_>, devices: &[DeviceNumber]) -> Result<Vec<bool>> {
    let attached = cgroup.attached.iter().map(|attached| &attached.path).filter(|folder| is_there(folder));
    let mut as_expected = vec![true; devices.len()];
    for folder in std::iter::once(&cgroup.path).chain(attached) {
        for (n, access) in device_fence(cgroup).probe(folder, devices)?.into_iter().enumerate() {
            as_expected[n] &= access == if policy.allows(devices[n]) { v1::rules::OPEN } else { 0 };
        }
    }
    Ok(as_expected)
}

/// Removes an empty allocation's cgroups bottom-up, and hands the attached ones back. False means
/// that the kernel still counts a process, as it does for some milliseconds after one has ended.
pub(crate) fn remove(cgroup: &Cgroup) -> Result<bool> {
    cgroup.attached.iter().try_for_each(|attached| lift(cgroup, attached))?;
    // The labelled folder goes last, so that nothing is left behind without a record.
    for top in cgroup.folders().rev() {
        for folder in subtree(top)?.iter().rev() {
            if !Layer::of(cgroup).remove(folder)? {
                return Ok(false);
            }
        }
    }
    Ok(true)
}

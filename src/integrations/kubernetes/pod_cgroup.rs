//! The cgroup that the kubelet makes for a pod, above those of its containers.
//!
//! Runtimes rewrite the device rules of a container's own cgroup, and leave this one alone. It is
//! `kubepods/burstable/podUID`, or with systemd `kubepods.slice/…/kubepods-burstable-podUID.slice`, where the
//! UID has underscores for its hyphens. The kubelet's `cgroupRoot` can put more in front.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::client::Client;
use crate::integrations::host;
use crate::process;
use crate::wire::{Allocation, Cgroup, CgroupVersion, State};

#[derive(Debug, PartialEq)]
pub(crate) struct PodCgroup {
    pub uid: String,
    /// From the mount.
    name: PathBuf,
    folder: PathBuf,
}

impl PodCgroup {
    /// Looks on the mount that has the cgroup of `allocation`.
    pub(crate) fn find(uid: &str, allocation: &Allocation) -> Result<Option<Self>> {
        let mount = mount_of(allocation)?;
        Self::search(uid, &mount).with_context(|| format!("cannot search the cgroups in {}", mount.display()))
    }

    /// For a pod that has no container yet. On v1 the kubelet leaves its `devices` cgroup for the runtime to make, so
    /// that is made here, under the name that the pod has in `memory`. The kubelet removes it with the others.
    pub(crate) fn find_or_make(uid: &str, allocation: &Allocation) -> Result<Option<Self>> {
        if fence_of(allocation)?.version == CgroupVersion::V2 {
            return Self::find(uid, allocation);
        }
        let mount = mount_of(allocation)?;
        let found = Self::search(uid, &mount.with_file_name("memory")).context("cannot search the memory cgroups")?;
        let Some(pod) = found.and_then(|pod| Self::at(&pod.name, &mount)) else { return Ok(None) };
        fs::create_dir_all(&pod.folder).with_context(|| format!("cannot make {}", pod.folder.display()))?;
        Ok(Some(pod))
    }

    /// That of the pod which a process is in.
    pub(crate) fn around(pid: u32, allocation: &Allocation) -> Result<Self> {
        let (mount, own) = (mount_of(allocation)?, process::cgroup_of(pid, fence_of(allocation)?.version)?);
        let topmost = own.ancestors().filter_map(|name| Self::at(name, &mount)).last();
        topmost.with_context(|| format!("the container is in {}, which is not below a pod's cgroup", own.display()))
    }

    /// Those that carry an allocation's fence, or did until their pods were removed.
    pub(crate) fn attached_to(allocation: &Allocation) -> Result<Vec<Self>> {
        let Some(own) = allocation.cgroup.as_ref().filter(|own| !own.attached.is_empty()) else {
            return Ok(Vec::new());
        };
        let mount = mount_of(allocation)?;
        Ok(own.attached.iter().filter_map(|name| Self::at(name.as_ref(), &mount)).collect())
    }

    /// Puts the pod behind an allocation's fence. One that is being released takes no more pods, but keeps its
    /// fence and its GPUs for as long as those that it has are running.
    pub(crate) fn attach(&self, agent: &Client, allocation: &Allocation) -> Result<()> {
        if allocation.state != State::Releasing || !Self::attached_to(allocation)?.contains(self) {
            agent.attach(&allocation.id, &self.name.to_string_lossy()).context("cannot fence the pod")?;
        }
        Ok(())
    }

    /// The processes of all its containers. A running pod has at least that of its sandbox.
    pub(crate) fn pids(&self) -> Result<Vec<u32>> {
        let read = || -> io::Result<Vec<u32>> {
            let (mut pids, mut folders) = (Vec::new(), vec![self.folder.clone()]);
            while let Some(folder) = folders.pop() {
                let listed = unless_gone(fs::read_to_string(folder.join("cgroup.procs")))?;
                pids.extend(listed.lines().flat_map(str::parse::<u32>));
                folders.extend(children(&folder)?.iter().map(fs::DirEntry::path));
            }
            Ok(pids)
        };
        read().with_context(|| format!("cannot list the processes in {}", self.folder.display()))
    }

    fn at(name: &Path, mount: &Path) -> Option<Self> {
        let last = name.file_name()?.to_str().filter(|_| name.to_string_lossy().contains("kubepods"))?;
        let uid = match last.strip_suffix(".slice") {
            Some(unit) => unit.rsplit_once("-pod")?.1.replace('_', "-"),
            None => last.strip_prefix("pod")?.to_owned(),
        };
        Some(Self { uid, name: name.to_owned(), folder: mount.join(name.strip_prefix("/").ok()?) })
    }

    /// Breadth first, and never inside another pod or a user's cgroup, where anybody can choose the names.
    fn search(uid: &str, mount: &Path) -> io::Result<Option<Self>> {
        let (owner, mut waiting) = (mount.metadata()?.uid(), VecDeque::from([(PathBuf::from("/"), mount.to_owned())]));
        while let Some((above, folder)) = waiting.pop_front() {
            for child in children(&folder)? {
                let name = above.join(child.file_name());
                match Self::at(&name, mount) {
                    Some(pod) if pod.uid == uid => return Ok(Some(pod)),
                    None if child.metadata().is_ok_and(|it| it.uid() == owner) => {
                        waiting.push_back((name, child.path()))
                    }
                    _ => {}
                }
            }
        }
        Ok(None)
    }
}

fn fence_of(allocation: &Allocation) -> Result<&Cgroup> {
    let own = allocation.cgroup.as_ref().with_context(|| format!("{} is still waiting for its GPUs", allocation.id))?;
    Some(own).filter(|_| allocation.enforced.devices).context("the agent is on mock mounts, and cannot fence a pod")
}

fn mount_of(allocation: &Allocation) -> Result<PathBuf> {
    host::folder_of(Path::new("/"), fence_of(allocation)?)
}

fn children(folder: &Path) -> io::Result<Vec<fs::DirEntry>> {
    let mut entries: Vec<fs::DirEntry> = unless_gone(fs::read_dir(folder).and_then(Iterator::collect))?;
    entries.retain(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    Ok(entries)
}

/// A cgroup that goes while it is read gives `ENODEV`. A threaded one gives `EOPNOTSUPP`, and the one above it lists
/// its processes.
fn unless_gone<T: Default>(outcome: io::Result<T>) -> io::Result<T> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(T::default()),
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENODEV | libc::EOPNOTSUPP)) => Ok(T::default()),
        outcome => outcome,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_is_found_under_either_cgroup_driver_and_never_inside_another_pod() {
        let mount = tempfile::tempdir().unwrap();
        let pods = [
            ("a-1", "/kubepods/poda-1"),
            ("b-2", "/kubepods/burstable/podb-2"),
            ("c-3", "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-podc_3.slice"),
            ("d-4", "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-podd_4.slice"),
        ];
        for name in pods.map(|(_, name)| name).into_iter().chain(["/kubepods/poda-1/pode-5", "/other/podf-6"]) {
            fs::create_dir_all(mount.path().join(&name[1..])).unwrap();
        }
        let find = |uid| PodCgroup::search(uid, mount.path()).unwrap();
        pods.into_iter().for_each(|(uid, name)| assert_eq!(find(uid).unwrap().name, Path::new(name)));
        assert_eq!([find("e-5"), find("f-6")], [None, None]);

        fs::write(mount.path().join("kubepods/poda-1/pode-5/cgroup.procs"), "7\n8\n").unwrap();
        assert_eq!(["a-1", "b-2"].map(|uid| find(uid).unwrap().pids().unwrap()), [vec![7, 8], vec![]]);
    }
}

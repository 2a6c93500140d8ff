//! The processes of live logins, with or without systemd.

use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::model::CgroupVersion;

/// `loginuid` where no login has set it.
const UNSET: u32 = u32::MAX;

/// One process of a login.
pub(crate) struct Login {
    pub pid: u32,
    /// In the hierarchy that fences devices, named from its mount.
    pub cgroup: PathBuf,
    /// Who has logged in, whatever `sudo` has made of them since.
    uid: u32,
}

impl Login {
    fn of(pid: u32, version: CgroupVersion) -> Option<Self> {
        let uid = by_pam(pid).or_else(|| by_logind(pid))?;
        let cgroup = super::cgroup_of(pid, version).ok()?;
        // On v1, a process that is exiting shows in the root cgroup.
        super::is_running(pid).then_some(Self { pid, cgroup, uid })
    }

    pub(crate) fn user(&self) -> String {
        super::user_name(self.uid)
    }

    pub(crate) fn is_still_there(&self, version: CgroupVersion) -> bool {
        Self::of(self.pid, version).is_some_and(|now| now.cgroup == self.cgroup)
    }
}

pub(crate) fn logins(version: CgroupVersion) -> Result<Vec<Login>> {
    Ok(super::all()?.filter_map(|process| Login::of(process.pid, version)).collect())
}

/// pam_loginuid marks a login, and the kernel passes the mark on to its children.
fn by_pam(pid: u32) -> Option<u32> {
    fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?.trim().parse().ok().filter(|uid| *uid != UNSET)
}

/// systemd keeps a user's sessions and services in `user-UID.slice` in its own hierarchy, wherever
/// they are in the others.
fn by_logind(pid: u32) -> Option<u32> {
    super::cgroups(pid)?.iter().find_map(|cgroup| {
        let (uid, _) = cgroup.pathname.strip_prefix("/user.slice/user-")?.split_once(".slice")?;
        uid.parse().ok()
    })
}

//! The files of a cgroup: the kernel's, or plain ones that are kept as the kernel would.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use super::mock;
use super::v1::controllers::{self, Limit};
use super::v1::rules::{Change, RuleList};
use crate::model::Cgroup;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Layer {
    Kernel,
    Mock,
}

impl Layer {
    pub(super) fn of(cgroup: &Cgroup) -> Self {
        if cgroup.mock { Self::Mock } else { Self::Kernel }
    }

    /// Makes a cgroup that is not there yet.
    pub(super) fn make(self, folder: &Path) -> Result<()> {
        fs::create_dir(folder).with_context(|| format!("cannot make the cgroup {}", folder.display()))?;
        if self == Self::Mock { mock::add_control_files(folder) } else { Ok(()) }
    }

    /// Makes a cgroup and its ancestors, as far as they are not there.
    pub(super) fn make_all(self, folder: &Path) -> Result<()> {
        let made = self.make(folder);
        match (made.as_ref().err().and_then(anyhow::Error::downcast_ref).map(io::Error::kind), folder.parent()) {
            (Some(ErrorKind::AlreadyExists), _) => Ok(()),
            (Some(ErrorKind::NotFound), Some(parent)) => self.make_all(parent).and_then(|()| self.make(folder)),
            _ => made,
        }
    }

    /// Removes a cgroup that has no children. False means that it is still in use.
    pub(super) fn remove(self, folder: &Path) -> Result<bool> {
        match if self == Self::Mock { fs::remove_dir_all(folder) } else { fs::remove_dir(folder) } {
            Err(error) if matches!(error.kind(), ErrorKind::ResourceBusy | ErrorKind::DirectoryNotEmpty) => Ok(false),
            outcome => {
                unless_gone(outcome).map(|_| true).with_context(|| format!("cannot remove {}", folder.display()))
            }
        }
    }

    pub(super) fn list(self, folder: &Path) -> Result<RuleList> {
        let file = folder.join("devices.list");
        let list = match self {
            Self::Kernel => get(&file).map_err(Into::into).and_then(|text| Ok(RuleList::parse(&text)?)),
            Self::Mock => mock::list(folder),
        };
        list.with_context(|| format!("cannot read {}", file.display()))
    }

    pub(super) fn write(self, folder: &Path, change: Change) -> Result<()> {
        if self == Self::Kernel {
            return controllers::change_rule(folder, change);
        }
        let line = match change {
            Change::Allow(rule) | Change::Deny(rule) => rule.to_string(),
            Change::DenyAll => "a".to_owned(),
        };
        let file = folder.join(change.file_name());
        mock::write(folder, change, &file, &line).with_context(|| cannot_write(&file, &line))
    }

    /// Writes a v1 limit.
    pub(super) fn set_limit(self, folder: &Path, limit: Limit) -> Result<()> {
        if self == Self::Kernel {
            return controllers::set_limit(folder, limit);
        }
        let (file, value) = (folder.join(limit.file_name()), limit.value().to_string());
        mock::replace(&file, value.as_bytes()).with_context(|| cannot_write(&file, &value))
    }

    /// Bytes that stick to a cgroup and go with it.
    pub(super) fn note(self, folder: &Path, name: &str) -> Result<Option<Vec<u8>>> {
        let note = match self {
            Self::Kernel => unless_gone(xattr::get(folder, attribute(name))).map(Option::flatten),
            Self::Mock => unless_gone(fs::read(folder.join(attribute(name)))),
        };
        note.with_context(|| format!("cannot read {} of {}", attribute(name), folder.display()))
    }

    pub(super) fn set_note(self, folder: &Path, name: &str, bytes: &[u8]) -> Result<()> {
        let written = match self {
            Self::Kernel => xattr::set(folder, attribute(name), bytes),
            Self::Mock => mock::replace(&folder.join(attribute(name)), bytes),
        };
        written.with_context(|| format!("cannot set {} on {}", attribute(name), folder.display()))
    }

    pub(super) fn remove_note(self, folder: &Path, name: &str) -> Result<()> {
        let removed = match self {
            Self::Kernel => xattr::remove(folder, attribute(name)),
            Self::Mock => fs::remove_file(folder.join(attribute(name))),
        };
        match removed {
            Err(error) if error.raw_os_error() == Some(libc::ENODATA) => Ok(()),
            outcome => unless_gone(outcome)
                .map(drop)
                .with_context(|| format!("cannot remove {} from {}", attribute(name), folder.display())),
        }
    }
}

/// Only a process with `CAP_SYS_ADMIN` can read or write the `trusted` namespace.
fn attribute(name: &str) -> String {
    format!("trusted.gpufence.{name}")
}

/// Reads a control file. Their size shows as 0, for which `fs::read_to_string` starts with 32 bytes at a time.
pub(super) fn get(file: &Path) -> io::Result<String> {
    let mut text = String::with_capacity(4096);
    File::open(file)?.take(u64::MAX).read_to_string(&mut text)?;
    Ok(text)
}

/// Writes a control file, and never makes one.
pub(super) fn put(file: &Path, value: &str) -> Result<()> {
    let written = OpenOptions::new().write(true).open(file).and_then(|mut control| control.write_all(value.as_bytes()));
    written.with_context(|| cannot_write(file, value))
}

pub(super) fn cannot_write(file: &Path, value: &str) -> String {
    format!("cannot write {value:?} to {}", file.display())
}

/// `None` if the file or its cgroup is gone. A file that was open when its cgroup went gives `ENODEV`.
pub(super) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENODEV)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

pub(crate) fn inode(folder: &Path) -> Option<u64> {
    fs::metadata(folder).ok().filter(fs::Metadata::is_dir).map(|metadata| metadata.ino())
}

/// Whether a cgroup is there. Failing to look is not the same as finding nothing.
pub(crate) fn is_there(folder: &Path) -> bool {
    !matches!(folder.try_exists(), Ok(false))
}

pub(super) fn is_unified(folder: &Path) -> bool {
    statfs(folder).is_ok_and(|mount| mount.filesystem_type() == CGROUP2_SUPER_MAGIC)
}

/// Whether v2 counts a process in or below a cgroup. v1 keeps no such count.
pub(super) fn is_populated(folder: &Path) -> bool {
    // Looking for a file that is not there costs several times as much as asking.
    is_unified(folder) && get(&folder.join("cgroup.events")).is_ok_and(|events| events.contains("populated 1"))
}

pub(super) fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let read = || -> io::Result<Vec<PathBuf>> {
        let mut folders = Vec::new();
        // Each child has a link to its parent, and counting is cheaper than listing the control files.
        if fs::metadata(folder)?.nlink() == 2 {
            return Ok(folders);
        }
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                folders.push(entry.path());
            }
        }
        folders.sort();
        Ok(folders)
    };
    Ok(unless_gone(read()).with_context(|| format!("cannot list {}", folder.display()))?.unwrap_or_default())
}

/// A cgroup and all below it, each after its parent.
pub(super) fn subtree(top: &Path) -> Result<Vec<PathBuf>> {
    let mut folders = vec![top.to_owned()];
    let mut done = 0;
    while done < folders.len() {
        folders.extend(children(&folders[done])?);
        done += 1;
    }
    Ok(folders)
}

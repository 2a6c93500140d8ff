//! The `proc/` and `sys/` below `gpus.host_root`. A file that cannot be read is a value not known.

use std::fs;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::model::{DeviceNumber, PciAddress};

#[derive(Clone)]
pub(super) struct Host {
    root: PathBuf,
}

impl Host {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.canonicalize().unwrap_or_else(|_| root.to_owned()) }
    }

    /// These are the running kernel's own files.
    pub(super) fn is_live(&self) -> bool {
        self.root == Path::new("/")
    }

    pub(super) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }

    pub(super) fn pci(&self, address: PciAddress) -> PathBuf {
        self.path(format!("sys/bus/pci/devices/{address}"))
    }

    /// The kernel writes -1 for none.
    pub(super) fn numa_node(&self, address: PciAddress) -> Option<u32> {
        value(self.pci(address).join("numa_node"))
    }
}

pub(super) fn text(path: impl AsRef<Path>) -> Option<String> {
    fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
}

/// A file that holds one value.
pub(super) fn value<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.trim().parse().ok()
}

/// What stands after `key` and `separator` on a line.
pub(super) fn field<'a>(text: &'a str, key: &str, separator: char) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.trim().split_once(separator));
    pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case(key)).map(|(_, value)| value.trim())
}

/// A folder's entries with their names, in the order of those.
pub(super) fn entries(folder: impl AsRef<Path>) -> Vec<(String, PathBuf)> {
    let listed = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut found: Vec<_> = listed.map(|entry| (entry.file_name().to_string_lossy().into(), entry.path())).collect();
    found.sort();
    found
}

/// The entries named `prefix` and a number, in the order of the numbers.
pub(super) fn numbered(folder: impl AsRef<Path>, prefix: &str) -> Vec<(u32, PathBuf)> {
    let number = |(name, path): (String, PathBuf)| Some((name.strip_prefix(prefix)?.parse().ok()?, path));
    let mut found: Vec<_> = entries(folder).into_iter().filter_map(number).collect();
    found.sort();
    found
}

/// The DRM and accel nodes of one device in sysfs.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Nodes {
    /// Render and accel nodes. A display-only adapter has none.
    pub compute: Vec<DeviceNumber>,
    pub display: Vec<DeviceNumber>,
}

impl Nodes {
    pub(super) fn of(device: &Path) -> Self {
        let read = |class: &str, prefix: &str| -> Vec<DeviceNumber> {
            numbered(device.join(class), prefix).into_iter().filter_map(|(_, node)| value(node.join("dev"))).collect()
        };
        Self { compute: [read("drm", "renderD"), read("accel", "accel")].concat(), display: read("drm", "card") }
    }

    pub(super) fn all(self) -> impl Iterator<Item = DeviceNumber> {
        self.compute.into_iter().chain(self.display)
    }
}

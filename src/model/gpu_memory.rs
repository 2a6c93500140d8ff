//! How a share is held to its size.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::PciAddress;

/// What makes an allocation of GPU memory fail once a cgroup has had its share. Stored.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum HardLimit {
    /// NVIDIA's driver.
    Nvml,
    /// The kernel's controller for device memory.
    Dmem,
}

/// A GPU's hard limit, or else what it would take to have one.
pub(crate) type HardLimitSupport = Result<HardLimit, &'static str>;

/// What cgroup v2 has for hard limits.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct GpuMemoryControllers {
    /// The mount, if it has `dmem` or `misc`. NVIDIA's driver keeps its limits in either.
    pub mount: Option<PathBuf>,
    /// The names and sizes of each GPU's regions in `dmem.capacity`.
    pub regions: BTreeMap<PciAddress, Vec<(String, u64)>>,
}

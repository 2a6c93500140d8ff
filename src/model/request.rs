//! What a caller asks for.

use std::collections::BTreeMap;
use std::ops::Not;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Code, Refusal};

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 512;
const MAX_LIST: usize = 256;
const MAX_NAME_BYTES: usize = 128;
/// Ten years: far from the edge of any clock's arithmetic.
const MAX_SECONDS: u64 = 315_360_000;

/// A request for an allocation. Give either `gpu_count` or `gpu_ids`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(examples(json!({"gpu_count": 1, "lease_seconds": 60, "labels": {"job": "bert"}})))]
#[non_exhaustive]
pub struct Request {
    /// How many GPUs; 0 is allowed.
    pub gpu_count: Option<u32>,
    /// Exactly these GPUs, each by id, the start of an id, index, PCI address, `major:minor` or `/dev` path.
    #[schema(max_items = 256)]
    pub gpu_ids: Option<Vec<String>>,
    /// Part of the model name, in any letter case.
    pub model: Option<String>,
    /// Only GPUs with at least this much memory, or sold as having it. The smallest of them go first.
    pub min_gpu_memory_mib: Option<u64>,
    /// Take only this much of each GPU's memory, beside other shares.
    #[schema(minimum = 1)]
    pub share_mib: Option<u64>,
    /// A CPU weight, and with `cgroups.strict_cpu` a ceiling.
    #[schema(exclusive_minimum = 0)]
    pub cpus: Option<f64>,
    /// A memory limit.
    #[schema(minimum = 1)]
    pub memory_mib: Option<u64>,
    /// Processes to join before the allocation counts as active.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 256)]
    pub pids: Vec<u32>,
    /// Released once this process has ended and the cgroup is empty. The process is not moved.
    pub tied_to_pid: Option<u32>,
    /// Wait in line if the GPUs are not free.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub queue: bool,
    /// Killed and released unless renewed this often.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub lease_seconds: Option<u64>,
    /// Killed and released this long after the grant.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub time_limit_seconds: Option<u64>,
    /// Release once it has had processes and has none.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub release_when_empty: bool,
    /// At most 64, each of at most 512 bytes, key and value together.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Request {
    /// A request for any `count` GPUs.
    pub fn gpus(count: u32) -> Self {
        Self { gpu_count: Some(count), ..Self::default() }
    }

    /// How many GPUs it asks for.
    pub fn count(&self) -> usize {
        self.gpu_ids.as_ref().map_or(self.gpu_count.unwrap_or(0) as usize, Vec::len)
    }

    /// Refuses what would be wrong on any node.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let invalid = |detail: String| Err(Code::InvalidRequest.because(detail));
        if self.gpu_count.is_some() == self.gpu_ids.is_some() {
            return invalid("give either gpu_count or gpu_ids".into());
        }
        if self.cpus.is_some_and(|cpus| !(cpus.is_finite() && cpus > 0.0)) {
            return invalid("cpus must be above 0".into());
        }
        for (name, size) in [("memory_mib", self.memory_mib), ("share_mib", self.share_mib)] {
            if size == Some(0) {
                return invalid(format!("{name} must be above 0"));
            }
        }
        for (name, seconds) in [("lease_seconds", self.lease_seconds), ("time_limit_seconds", self.time_limit_seconds)]
        {
            if seconds.is_some_and(|seconds| !(1..=MAX_SECONDS).contains(&seconds)) {
                return invalid(format!("{name} must be from 1 to {MAX_SECONDS}"));
            }
        }
        let gpu_ids = self.gpu_ids.as_deref().unwrap_or_default();
        for (name, length, most) in [
            ("gpu_ids", gpu_ids.len(), MAX_LIST),
            ("pids", self.pids.len(), MAX_LIST),
            ("labels", self.labels.len(), MAX_LABELS),
        ] {
            if length > most {
                return invalid(format!("{name} has {length} entries; the limit is {most}"));
            }
        }
        if gpu_ids.iter().chain(&self.model).any(|name| name.len() > MAX_NAME_BYTES) {
            return invalid(format!("model and each of gpu_ids may have {MAX_NAME_BYTES} bytes at most"));
        }
        for (key, value) in &self.labels {
            if key.is_empty() || key.contains('=') {
                return invalid("a key in labels is empty or has = in it".into());
            }
            if key.len() + value.len() > MAX_LABEL_BYTES {
                let key: String = key.chars().take(40).collect();
                return invalid(format!("labels: {key:?} and its value have more than {MAX_LABEL_BYTES} bytes"));
            }
        }
        Ok(())
    }
}

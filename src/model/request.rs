//! What a caller asks for.

use std::collections::BTreeMap;

use super::{AllocationId, Code, Launch, Refusal, Terms};

/// The label of the allocations that the Kubernetes device plugin makes.
pub(crate) const DEVICE_PLUGIN_LABEL: &str = "kubernetes_resource";

const MAX_LABELS: usize = 64;
const MAX_LABEL_BYTES: usize = 512;
const MAX_LIST: usize = 256;
const MAX_NAME_BYTES: usize = 128;
const MAX_AFTER: usize = 512;
/// A request has to fit on a cgroup's label.
const MAX_AFTER_BYTES: usize = 12 << 10;
const MAX_PRIORITY: i32 = 1000;
/// Ten years: far from the edge of any clock's arithmetic.
const MAX_SECONDS: u64 = 315_360_000;

/// What an allocation needs, and on what terms. `wire::Request` says what each field means.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Request {
    pub gpu_count: Option<u32>,
    pub gpu_ids: Option<Vec<String>>,
    pub model: Option<String>,
    pub min_gpu_memory_mib: Option<u64>,
    pub share_mib: Option<u64>,
    pub cpus: Option<f64>,
    pub memory_mib: Option<u64>,
    pub pids: Vec<u32>,
    pub tied_to_pid: Option<u32>,
    pub queue: bool,
    pub lease_seconds: Option<u64>,
    pub time_limit_seconds: Option<u64>,
    pub release_when_empty: bool,
    pub labels: BTreeMap<String, String>,
    pub name: Option<String>,
    pub after: Vec<AllocationId>,
    pub priority: Option<i32>,
    pub array: Option<Array>,
    pub preemptible: bool,
    pub requeue: bool,
    pub terms: Terms,
}

/// Of one owner's allocations with this `id`, only `max_running` run at once.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Array {
    pub id: String,
    pub max_running: Option<u32>,
}

pub(crate) fn check_priority(priority: Option<i32>) -> Result<(), Refusal> {
    match priority.filter(|priority| !(-MAX_PRIORITY..=MAX_PRIORITY).contains(priority)) {
        Some(priority) => Err(Code::InvalidRequest
            .because(format!("priority is {priority}, and must be from -{MAX_PRIORITY} to {MAX_PRIORITY}"))),
        None => Ok(()),
    }
}

pub(crate) fn check_seconds(name: &str, seconds: Option<u64>) -> Result<(), Refusal> {
    let is_valid = seconds.is_none_or(|seconds| (1..=MAX_SECONDS).contains(&seconds));
    if is_valid {
        Ok(())
    } else {
        Err(Code::InvalidRequest.because(format!("{name} must be from 1 second to 10 years")))
    }
}

impl Request {
    /// Whether it is to be joined by, or tied to, a process that runs already.
    pub(crate) fn names_processes(&self) -> bool {
        !self.pids.is_empty() || self.tied_to_pid.is_some()
    }

    /// A request for any `count` GPUs.
    #[cfg(test)]
    pub(crate) fn gpus(count: u32) -> Self {
        Self { gpu_count: Some(count), ..Self::default() }
    }

    /// How many GPUs it asks for.
    pub(crate) fn count(&self) -> usize {
        self.gpu_ids.as_ref().map_or(self.gpu_count.unwrap_or(0) as usize, Vec::len)
    }

    /// Refuses what would be wrong on any node.
    pub(crate) fn check(&self, launch: Option<&Launch>) -> Result<(), Refusal> {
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
        check_seconds("lease_seconds", self.lease_seconds)?;
        check_seconds("time_limit_seconds", self.time_limit_seconds)?;
        check_priority(self.priority)?;
        launch.map_or(Ok(()), Launch::check)?;
        self.terms.check()?;
        if self
            .name
            .iter()
            .chain(self.array.as_ref().map(|array| &array.id))
            .any(|name| name.is_empty() || name.len() > MAX_NAME_BYTES)
        {
            return invalid(format!("name, and the id of an array, must have 1 to {MAX_NAME_BYTES} bytes"));
        }
        let names_processes = !self.pids.is_empty() || self.tied_to_pid.is_some();
        if self.requeue && (launch.is_none() || names_processes) {
            return invalid("requeue needs a launch, and does not go with pids or tied_to_pid".into());
        }
        if self.array.as_ref().is_some_and(|array| array.max_running == Some(0)) {
            return invalid("max_running of an array must be above 0".into());
        }
        if self.dependencies().map(|(id, _)| id.as_str().len()).sum::<usize>() > MAX_AFTER_BYTES {
            return invalid(format!("the ids in after have more than {MAX_AFTER_BYTES} bytes together"));
        }
        let gpu_ids = self.gpu_ids.as_deref().unwrap_or_default();
        for (name, length, most) in [
            ("gpu_ids", gpu_ids.len(), MAX_LIST),
            ("pids", self.pids.len(), MAX_LIST),
            ("after", self.dependencies().count(), MAX_AFTER),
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

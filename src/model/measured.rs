//! What the GPUs' readings have shown of one allocation.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;

use super::GpuId;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Measured {
    pub gpus: BTreeMap<GpuId, MeasuredGpu>,
    /// Summed over its GPUs: the time for which their utilisation is known.
    pub known_seconds: f64,
    /// The same, with each second multiplied by its utilisation.
    pub percent_seconds: f64,
    /// On any one of its GPUs.
    pub peak_memory_mib: Option<u64>,
    /// For how long every reading has found all of its GPUs idle. `None` unless the last one did.
    pub idle_for: Option<Duration>,
    /// The same for each of its GPUs that the last reading found idle.
    pub idle_gpus: BTreeMap<GpuId, Duration>,
    /// The store has its usage up to here. `None` is the time of its grant.
    pub counted_until: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct MeasuredGpu {
    pub since_grant: Amounts,
    /// The part of that since `counted_until`.
    pub uncounted: Amounts,
    /// The driver's counter at the last reading.
    pub last_millijoules: Option<u64>,
}

/// `None` is what no reading has told.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Amounts {
    pub idle_gpu_seconds: Option<f64>,
    pub energy_joules: Option<f64>,
}

impl Amounts {
    /// Adds this `part` of `more`.
    pub(crate) fn add(&mut self, more: Self, part: f64) {
        let add = |sum: &mut Option<f64>, more: Option<f64>| {
            more.into_iter().for_each(|more| *sum.get_or_insert_default() += more * part);
        };
        add(&mut self.idle_gpu_seconds, more.idle_gpu_seconds);
        add(&mut self.energy_joules, more.energy_joules);
    }
}

impl Measured {
    pub(crate) fn mean_utilization_percent(&self) -> Option<f64> {
        (self.known_seconds > 0.0).then(|| self.percent_seconds / self.known_seconds)
    }

    pub(crate) fn totals(&self) -> Amounts {
        let mut totals = Amounts::default();
        self.gpus.values().for_each(|gpu| totals.add(gpu.since_grant, 1.0));
        totals
    }
}

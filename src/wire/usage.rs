//! GPU time, idle time, energy and waiting times.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::model::{Amounts, UsageKey, UsageSum, UsageSums, Waits, rounded};

/// A stretch of time, and what to sum its usage by.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct UsageQuery {
    /// RFC 3339. Without it, from the first allocation.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// RFC 3339. Without it, up to now.
    #[param(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// `owner`, `group`, `gpu` or `label:KEY`; by default `owner`. A job counts for each of its owner's groups.
    #[param(pattern = "^(owner|group|gpu|label:.+)$")]
    pub by: Option<String>,
    /// Splits each sum by a second key, written as for `by`.
    #[param(pattern = "^(owner|group|gpu|label:.+)$")]
    pub then_by: Option<String>,
    /// Splits each sum by `day` or `month`.
    #[param(pattern = "^(day|month)$")]
    pub per: Option<String>,
    /// Whose midnights `per` goes by: a name such as `Europe/Berlin`, or a POSIX `TZ` rule. By default UTC.
    #[param(example = "UTC")]
    pub time_zone: Option<String>,
}

/// Usage in a period.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Usage {
    /// By period, and within each the largest first. The rows of one `key` stay together.
    pub usage: Vec<OwnerUsage>,
}

/// The usage of one owner, group, GPU or value of a label.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct OwnerUsage {
    /// With `per`: the day as in `2026-01-31`, or the month as in `2026-01`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub period: Option<String>,
    /// The owner, the group's name, the GPU's id or the label's value. Null for the jobs that have none.
    pub key: Option<String>,
    /// With `then_by`: the same for that. Absent for the jobs that have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub second_key: Option<String>,
    /// From grant to release, whether or not the GPUs were working. A share counts by its fraction.
    pub gpu_seconds: f64,
    /// The part of that in which readings found a GPU below `idle.below_percent`. Null without readings.
    pub idle_gpu_seconds: Option<f64>,
    /// Shares divide a GPU's energy by their sizes. Null without readings.
    pub energy_joules: Option<f64>,
    /// How many allocations held a GPU in the period.
    pub jobs: u64,
    /// How many of them started in it, and have a known wait.
    pub started_jobs: u64,
    /// Of those, from the submission, or from `begin` if that is later, to the start. Null if there are none.
    pub mean_wait_seconds: Option<f64>,
    /// The longest of those waits.
    pub max_wait_seconds: Option<f64>,
}

impl Usage {
    pub(crate) fn of(sums: UsageSums) -> Self {
        let mut of_keys: BTreeMap<_, f64> = BTreeMap::new();
        for (UsageKey { period, key, .. }, sum) in &sums {
            *of_keys.entry((period, key)).or_default() += sum.gpu_seconds;
        }
        let mut rows = Vec::from_iter(sums.iter().map(|(key, sum)| (key, of_keys[&(&key.period, &key.key)], sum)));
        rows.sort_by(|(a, of_a, sum_a), (b, of_b, sum_b)| {
            let by_key = a.period.cmp(&b.period).then(of_b.total_cmp(of_a)).then_with(|| a.key.cmp(&b.key));
            by_key.then(sum_b.gpu_seconds.total_cmp(&sum_a.gpu_seconds))
        });
        Self { usage: rows.into_iter().map(|(key, _, sum)| OwnerUsage::of(key.clone(), sum)).collect() }
    }
}

impl OwnerUsage {
    fn of(UsageKey { period, key, second_key }: UsageKey, sum: &UsageSum) -> Self {
        Self {
            period,
            key,
            second_key,
            gpu_seconds: rounded(sum.gpu_seconds),
            idle_gpu_seconds: sum.amounts.idle_gpu_seconds.map(rounded),
            energy_joules: sum.amounts.energy_joules.map(rounded),
            jobs: sum.jobs,
            started_jobs: sum.waits.count,
            mean_wait_seconds: sum.waits.mean().map(rounded),
            max_wait_seconds: sum.waits.longest().map(rounded),
        }
    }

    /// Its figures, in the form in which they can be added to others.
    pub(crate) fn sum(&self) -> UsageSum {
        let waits = Waits {
            count: self.started_jobs,
            seconds: self.mean_wait_seconds.unwrap_or(0.0) * self.started_jobs as f64,
            longest_seconds: self.max_wait_seconds.unwrap_or(0.0),
        };
        let amounts = Amounts { idle_gpu_seconds: self.idle_gpu_seconds, energy_joules: self.energy_joules };
        UsageSum { gpu_seconds: self.gpu_seconds, amounts, jobs: self.jobs, waits }
    }
}

/// What one allocation has done with its GPUs, memory and CPUs so far. Any unknown value is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Stats {
    /// From grant to release. A share counts by its fraction.
    pub gpu_seconds: f64,
    /// The part of that in which readings found a GPU below `idle.below_percent`.
    pub idle_gpu_seconds: Option<f64>,
    /// Over its GPUs and its time. That of a shared GPU includes the other shares' work.
    pub mean_utilization_percent: Option<f64>,
    /// The most that a reading found on any one of its GPUs.
    pub peak_gpu_memory_mib: Option<u64>,
    /// Shares divide a GPU's energy by their sizes.
    pub energy_joules: Option<f64>,
    /// The most main memory that its processes had together. Known once they have ended, where the kernel counts it.
    pub peak_memory_mib: Option<u64>,
    /// The CPU time that its processes took in user mode. Known once they have ended, where the kernel counts it.
    pub user_cpu_seconds: Option<f64>,
    /// The CPU time that the kernel took for them.
    pub system_cpu_seconds: Option<f64>,
}

impl Stats {
    /// In user mode and in the kernel together.
    pub fn cpu_seconds(&self) -> Option<f64> {
        Some(self.user_cpu_seconds? + self.system_cpu_seconds?)
    }
}

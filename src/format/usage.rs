//! What has been measured of an allocation, and the usage that outlives its record.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::model::{self, GpuId};

/// Idle GPU-seconds, and joules.
#[derive(Default, PartialEq, Serialize, Deserialize)]
struct Amounts(Option<f64>, Option<f64>);

impl From<model::Amounts> for Amounts {
    fn from(amounts: model::Amounts) -> Self {
        Self(amounts.idle_gpu_seconds, amounts.energy_joules)
    }
}

impl From<Amounts> for model::Amounts {
    fn from(Amounts(idle, energy): Amounts) -> Self {
        Self { idle_gpu_seconds: idle.map(possible), energy_joules: energy.map(possible) }
    }
}

/// Damage can leave an amount that JSON could not store again.
fn possible(amount: f64) -> f64 {
    if (0.0..1e30).contains(&amount) { amount } else { 0.0 }
}

#[derive(Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Measured {
    /// Since the grant, since `counted_until`, and the last energy counter.
    gpus: BTreeMap<GpuId, (Amounts, Amounts, Option<u64>)>,
    known_seconds: f64,
    percent_seconds: f64,
    peak_memory_mib: Option<u64>,
    pub idle_for: Option<Duration>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub idle_gpus: BTreeMap<GpuId, Duration>,
    counted_until: Option<Timestamp>,
}

impl Measured {
    pub(super) fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl From<&model::Measured> for Measured {
    fn from(measured: &model::Measured) -> Self {
        let model::Measured { known_seconds, percent_seconds, peak_memory_mib, idle_for, counted_until, .. } =
            *measured;
        let stored = |gpu: &model::MeasuredGpu| (gpu.since_grant.into(), gpu.uncounted.into(), gpu.last_millijoules);
        let gpus = measured.gpus.iter().map(|(id, gpu)| (id.clone(), stored(gpu))).collect();
        let idle_gpus = measured.idle_gpus.clone();
        Self { gpus, known_seconds, percent_seconds, peak_memory_mib, idle_for, idle_gpus, counted_until }
    }
}

impl From<Measured> for model::Measured {
    fn from(
        Measured { gpus, known_seconds, percent_seconds, peak_memory_mib, idle_for, idle_gpus, counted_until }: Measured,
    ) -> Self {
        let read = |(since_grant, uncounted, last_millijoules): (Amounts, Amounts, _)| model::MeasuredGpu {
            since_grant: since_grant.into(),
            uncounted: uncounted.into(),
            last_millijoules,
        };
        Self {
            gpus: gpus.into_iter().map(|(id, gpu)| (id, read(gpu))).collect(),
            known_seconds: possible(known_seconds),
            percent_seconds: possible(percent_seconds),
            peak_memory_mib,
            idle_for,
            idle_gpus,
            counted_until,
        }
    }
}

/// An interval without its id and its times, which have columns of their own.
#[derive(Serialize, Deserialize)]
struct Interval {
    starts: u64,
    owner: Option<String>,
    groups: Vec<u32>,
    labels: BTreeMap<String, String>,
    /// Each with its fraction.
    gpus: Vec<(Option<GpuId>, f64, Amounts)>,
    /// How many there are, their seconds together, and the longest one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    waits: Option<(u64, f64, f64)>,
}

pub(crate) fn interval_to_json(interval: &model::Interval) -> Result<String> {
    let model::Interval { starts, waits, owner, groups, labels, gpus, .. } = interval.clone();
    let waits = (waits.count > 0).then_some((waits.count, waits.seconds, waits.longest_seconds));
    let gpus = gpus.into_iter().map(|gpu| (gpu.id, gpu.fraction, gpu.amounts.into())).collect();
    Ok(serde_json::to_string(&Interval { starts, owner, groups, labels, gpus, waits })?)
}

pub(crate) fn interval_from_json(id: String, began: i64, ended: i64, json: &[u8]) -> Result<model::Interval> {
    let Interval { starts, owner, groups, labels, gpus, waits } = serde_json::from_slice(json)?;
    let (count, seconds, longest) = waits.unwrap_or_default();
    let waits = model::Waits { count, seconds: possible(seconds), longest_seconds: possible(longest) };
    let read = |(id, fraction, amounts): (_, f64, Amounts)| model::HeldGpu {
        id,
        fraction: possible(fraction),
        amounts: amounts.into(),
    };
    let gpus = gpus.into_iter().map(read).collect();
    Ok(model::Interval { id, began, ended, starts, waits, owner, groups, labels, gpus })
}

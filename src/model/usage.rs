//! Who has held which GPUs when, and the sums of that.

use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use jiff::Timestamp;

use super::{Amounts, Calendar, GpuId, Record};

pub(crate) const HOUR_MICROSECONDS: i64 = 3_600_000_000;
/// Of sums that are split by period or by a second key.
pub(crate) const MAX_SPLIT_SUMS: usize = 100_000;

/// A time in which an allocation held GPUs. A long allocation has one for each hour, so that its idle
/// time and energy count in the period in which they were measured. Times are microseconds since 1970.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Interval {
    pub id: String,
    pub began: i64,
    pub ended: i64,
    /// How many allocations start with it.
    pub starts: u64,
    /// Of those. Earlier releases did not store it.
    pub waits: Waits,
    pub owner: Option<String>,
    pub groups: Vec<u32>,
    pub labels: BTreeMap<String, String>,
    pub gpus: Vec<HeldGpu>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct HeldGpu {
    /// The first release did not store it.
    pub id: Option<GpuId>,
    /// A share counts by its part of the GPU's memory.
    pub fraction: f64,
    pub amounts: Amounts,
}

/// How long some allocations waited: from their submission, or from the time that they were not to start before.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Waits {
    pub count: u64,
    /// All together.
    pub seconds: f64,
    pub longest_seconds: f64,
}

/// What usage is summed by.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum UsageBy {
    Owner,
    /// By gid. A job counts for each of its owner's groups.
    Group,
    Gpu,
    Label(String),
}

/// All that usage is summed by.
#[derive(Clone, Debug)]
pub(crate) struct UsageSplit {
    pub per: Option<Calendar>,
    pub by: UsageBy,
    pub then_by: Option<UsageBy>,
}

/// A key that is `None` is not in use, or has the jobs without an owner, a group or that label.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UsageKey {
    pub period: Option<String>,
    pub key: Option<String>,
    pub second_key: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct UsageSum {
    pub gpu_seconds: f64,
    pub amounts: Amounts,
    pub jobs: u64,
    pub waits: Waits,
}

pub(crate) type UsageSums = BTreeMap<UsageKey, UsageSum>;

/// For an answer. Times are kept to the microsecond.
pub(crate) fn rounded(amount: f64) -> f64 {
    (amount * 1e6).round() / 1e6
}

impl Waits {
    pub(crate) fn of_one(seconds: f64) -> Self {
        Self { count: 1, seconds, longest_seconds: seconds }
    }

    pub(crate) fn add(&mut self, more: Self) {
        self.count = self.count.saturating_add(more.count);
        self.seconds += more.seconds;
        self.longest_seconds = self.longest_seconds.max(more.longest_seconds);
    }

    pub(crate) fn mean(self) -> Option<f64> {
        (self.count > 0).then(|| self.seconds / self.count as f64)
    }

    pub(crate) fn longest(self) -> Option<f64> {
        (self.count > 0).then_some(self.longest_seconds)
    }
}

impl UsageSum {
    pub(crate) fn add(&mut self, more: &Self) {
        self.gpu_seconds += more.gpu_seconds;
        self.amounts.add(more.amounts, 1.0);
        self.jobs = self.jobs.saturating_add(more.jobs);
        self.waits.add(more.waits);
    }
}

impl From<UsageBy> for UsageSplit {
    fn from(by: UsageBy) -> Self {
        Self { per: None, by, then_by: None }
    }
}

impl UsageSplit {
    /// Then nothing more is added to them.
    pub(crate) fn has_too_many(&self, sums: &UsageSums) -> bool {
        (self.per.is_some() || self.then_by.is_some()) && sums.len() > MAX_SPLIT_SUMS
    }
}

impl FromStr for UsageBy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, key) = text.split_once(':').map_or((text, None), |(kind, key)| (kind, Some(key)));
        match (kind.to_ascii_lowercase().as_str(), key) {
            ("owner", None) => Ok(Self::Owner),
            ("group", None) => Ok(Self::Group),
            ("gpu", None) => Ok(Self::Gpu),
            ("label", Some(key)) if !key.is_empty() => Ok(Self::Label(key.into())),
            _ => Err(format!("usage cannot be summed by \"{text:.60}\"; write owner, group, gpu or label:KEY")),
        }
    }
}

impl Interval {
    /// What a record has held that the store has not counted yet, up to `limit` at most.
    pub(crate) fn of(record: &Record, limit: Timestamp) -> Option<Self> {
        let began = record
            .measured
            .counted_until
            .unwrap_or(record.granted_at().filter(|_| !record.awaits_launch())?.wall)
            .as_microsecond();
        let ended = record.released_at().map_or(limit, |at| at.min(limit)).as_microsecond();
        let gpus = record.gpus().iter().map(|grant| HeldGpu {
            id: Some(grant.id.clone()),
            fraction: grant.fraction,
            amounts: record.measured.gpus.get(&grant.id).map(|gpu| gpu.uncounted).unwrap_or_default(),
        });
        let could_start = record.created_at.max(record.delay.not_before.unwrap_or(Timestamp::MIN)).as_microsecond();
        let waited = Waits::of_one(began.saturating_sub(could_start).max(0) as f64 / 1e6);
        let is_first = record.measured.counted_until.is_none();
        (ended > began && !record.gpus().is_empty()).then(|| Self {
            id: record.id.to_string(),
            began,
            ended,
            starts: is_first.into(),
            waits: if is_first { waited } else { Waits::default() },
            owner: record.owner.as_ref().map(ToString::to_string),
            groups: record.owner.as_ref().map(|owner| owner.groups().to_vec()).unwrap_or_default(),
            labels: record.request.labels.clone(),
            gpus: gpus.collect(),
        })
    }

    /// How many of its microseconds are within a period, and which part of all of them that is.
    pub(crate) fn overlap(&self, since: i64, until: i64) -> Option<(i64, f64)> {
        let within = self.ended.min(until).saturating_sub(self.began.max(since));
        (within > 0).then(|| (within, within as f64 / self.ended.saturating_sub(self.began) as f64))
    }

    /// Adds the part of it that is between two times.
    pub(crate) fn add_to(&self, sums: &mut UsageSums, split: &UsageSplit, mut since: i64, until: i64) {
        while self.overlap(since, until).is_some() && !split.has_too_many(sums) {
            let Some(calendar) = &split.per else { return self.add_within(sums, split, None, since, until) };
            since = since.max(self.began);
            let Some((period, end)) = calendar.period_at(since) else { return };
            self.add_within(sums, split, Some(period), since, end.min(until));
            since = end;
        }
    }

    fn add_within(&self, sums: &mut UsageSums, split: &UsageSplit, period: Option<String>, since: i64, until: i64) {
        let Some((microseconds, part)) = self.overlap(since, until) else { return };
        // A job counts once: where it starts, or else where the period does. Its wait counts only where it starts.
        let jobs = if self.began <= since { self.starts.max(1) } else { self.starts };
        let waits = if self.began >= since { self.waits } else { Waits::default() };
        for (key, gpus) in self.keys(Some(&split.by), &self.gpus) {
            for (second_key, gpus) in self.keys(split.then_by.as_ref(), gpus) {
                let sum = sums.entry(UsageKey { period: period.clone(), key: key.clone(), second_key }).or_default();
                sum.add(&UsageSum { jobs, waits, ..UsageSum::default() });
                for gpu in gpus {
                    sum.gpu_seconds += gpu.fraction * microseconds as f64 / 1e6;
                    sum.amounts.add(gpu.amounts, part);
                }
            }
        }
    }

    /// The keys that it counts for, each with those of `gpus` that count for it.
    fn keys<'a>(&self, by: Option<&UsageBy>, gpus: &'a [HeldGpu]) -> Vec<(Option<String>, &'a [HeldGpu])> {
        match by {
            Some(UsageBy::Owner) => vec![(self.owner.clone(), gpus)],
            Some(UsageBy::Group) if !self.groups.is_empty() => {
                BTreeSet::from_iter(&self.groups).into_iter().map(|gid| (Some(gid.to_string()), gpus)).collect()
            }
            Some(UsageBy::Gpu) => {
                gpus.chunks(1).map(|gpu| (gpu[0].id.as_ref().map(ToString::to_string), gpu)).collect()
            }
            Some(UsageBy::Label(key)) => vec![(self.labels.get(key).cloned(), gpus)],
            Some(UsageBy::Group) | None => vec![(None, gpus)],
        }
    }
}

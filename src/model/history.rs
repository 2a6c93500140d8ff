//! Who has had which GPU over the last day, summed by steps of time. Times are microseconds since 1970.

use std::collections::BTreeMap;

use super::{GpuId, HOUR_MICROSECONDS, Interval};

const SECOND: i64 = 1_000_000;

/// The length of a step, and how far back there are such steps.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Scale {
    pub step: i64,
    pub reach: i64,
}

/// The finest first.
pub(crate) const SCALES: [Scale; 2] = [
    Scale { step: 15 * SECOND, reach: HOUR_MICROSECONDS },
    Scale { step: 300 * SECOND, reach: 24 * HOUR_MICROSECONDS },
];

impl Scale {
    /// The start of the step that a moment is in.
    pub(crate) fn step_at(self, moment: i64) -> i64 {
        moment.saturating_sub(moment.rem_euclid(self.step))
    }

    /// The start of the oldest step that is within reach at `now`.
    pub(crate) fn oldest_step(self, now: i64) -> i64 {
        self.step_at(now.saturating_sub(self.reach))
    }

    /// The steps from `first` to `until` that an interval reaches into: the start of each, and its seconds in that.
    pub(crate) fn steps_of(self, interval: &Interval, first: i64, until: i64) -> impl Iterator<Item = (i64, f64)> {
        let starts = (self.step_at(interval.began).max(first)..interval.ended.min(until)).step_by(self.step as usize);
        starts.filter_map(move |began| {
            let (microseconds, _) = interval.overlap(began, began.saturating_add(self.step).min(until))?;
            Some((began, microseconds as f64 / SECOND as f64))
        })
    }
}

/// GPU-seconds by owner.
type Owners = BTreeMap<Option<String>, f64>;

/// The sums for one period. Its size follows from the numbers of GPUs and owners, and not from that of the jobs.
pub(crate) struct History {
    pub scale: Scale,
    pub since: i64,
    pub until: i64,
    /// By GPU, and then by the start of a step.
    sums: BTreeMap<Option<GpuId>, BTreeMap<i64, Owners>>,
}

/// Steps in a row, in each of which the same owners had a GPU.
#[derive(Debug, PartialEq)]
pub(crate) struct Stretch {
    pub began: i64,
    pub ended: i64,
    pub owners: Owners,
}

impl History {
    /// An empty one that starts with a whole step. `None` if no scale reaches so far back.
    pub(crate) fn of_last(seconds: u32, until: i64) -> Option<Self> {
        let length = i64::from(seconds) * SECOND;
        let scale = SCALES.into_iter().find(|scale| length <= scale.reach)?;
        Some(Self { scale, since: scale.step_at(until - length), until, sums: BTreeMap::new() })
    }

    pub(crate) fn add(&mut self, gpu: Option<GpuId>, step: i64, owner: Option<String>, gpu_seconds: f64) {
        *self.sums.entry(gpu).or_default().entry(step).or_default().entry(owner).or_default() += gpu_seconds;
    }

    pub(crate) fn add_interval(&mut self, interval: &Interval) {
        for (step, seconds) in self.scale.steps_of(interval, self.since, self.until) {
            for gpu in &interval.gpus {
                self.add(gpu.id.clone(), step, interval.owner.clone(), seconds * gpu.fraction);
            }
        }
    }

    /// Each GPU that somebody has had, with its stretches in order of time.
    pub(crate) fn into_stretches(self) -> impl Iterator<Item = (Option<GpuId>, Vec<Stretch>)> {
        self.sums.into_iter().map(move |(gpu, steps)| {
            let mut stretches: Vec<Stretch> = Vec::new();
            for (began, owners) in steps {
                let ended = (began + self.scale.step).min(self.until);
                match stretches.last_mut().filter(|last| last.ended == began && last.owners.keys().eq(owners.keys())) {
                    Some(last) => {
                        last.ended = ended;
                        last.owners.values_mut().zip(owners.values()).for_each(|(sum, more)| *sum += more);
                    }
                    None => stretches.push(Stretch { began, ended, owners }),
                }
            }
            (gpu, stretches)
        })
    }
}

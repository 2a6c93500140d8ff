//! What each round of readings adds to an allocation's utilisation, memory, idle time and energy.

use std::time::Duration;

use crate::ledger::NodeState;
use crate::model::{Amounts, KnownGpu, Measured, Reading, Record};

impl NodeState {
    /// With the present readings, which stand for the last `span`.
    pub(super) fn measured_after(&self, record: &Record, span: Duration) -> Measured {
        let (mut measured, seconds) = (record.measured.clone(), span.as_secs_f64());
        let was_idle = std::mem::take(&mut measured.idle_gpus);
        for grant in record.gpus() {
            let found = self.gpu_of(grant).and_then(|known| Some((known, self.readings().get(&known.gpu.id)?)));
            let percent = found.and_then(|(_, reading)| reading.utilization_percent);
            let is_below = percent.map(|percent| percent < self.policy.idle.below_percent);
            if is_below == Some(true) {
                // An earlier release stored only the time for which all of them had been idle.
                let so_far = was_idle.get(&grant.id).copied().or(measured.idle_for);
                let time = so_far.map_or(Duration::ZERO, |so_far| so_far.saturating_add(span));
                measured.idle_gpus.insert(grant.id.clone(), time);
            }
            let Some((known, reading)) = found else { continue };
            measured.peak_memory_mib = measured.peak_memory_mib.max(self.memory_of(record, known, reading));
            if let Some(percent) = percent {
                measured.known_seconds += seconds;
                measured.percent_seconds += seconds * f64::from(percent);
            } else if reading.energy_millijoules.is_none() {
                continue;
            }
            let gpu = measured.gpus.entry(grant.id.clone()).or_default();
            // A counter that has gone back has been reset, and what was used just before that is not known.
            let used =
                reading.energy_millijoules.zip(gpu.last_millijoules).and_then(|(now, last)| now.checked_sub(last));
            gpu.last_millijoules = reading.energy_millijoules.or(gpu.last_millijoules);
            let amounts = Amounts {
                idle_gpu_seconds: is_below.map(|is_below| if is_below { seconds * grant.fraction } else { 0.0 }),
                energy_joules: used.map(|millijoules| millijoules as f64 / 1000.0 * self.part_of_energy(record, known)),
            };
            gpu.since_grant.add(amounts, 1.0);
            gpu.uncounted.add(amounts, 1.0);
        }
        let of_each = record.gpus().iter().map(|grant| measured.idle_gpus.get(&grant.id).copied());
        measured.idle_for = of_each.min().flatten();
        measured
    }

    /// The GPU memory of its processes. Where the driver does not say whose memory it is, a whole GPU's is all the holder's.
    fn memory_of(&self, record: &Record, known: &KnownGpu, reading: &Reading) -> Option<u64> {
        let mut own = self.users(known).iter().filter(|user| user.allocation.as_ref() == Some(&record.id)).peekable();
        let is_listed = own.peek().is_some() || reading.unowned_memory_mib.is_some();
        let of_processes = own.map(|user| user.memory_mib).sum::<Option<u64>>().filter(|_| is_listed);
        of_processes.or(reading.memory_used_mib.filter(|_| record.request.share_mib.is_none()))
    }

    /// Shares divide all of a GPU's energy among them, by their sizes.
    fn part_of_energy(&self, record: &Record, known: &KnownGpu) -> f64 {
        let all: u64 = self.holders(known).filter_map(|(_, share)| share).sum();
        record.request.share_mib.map_or(1.0, |own| own as f64 / all.max(1) as f64)
    }
}

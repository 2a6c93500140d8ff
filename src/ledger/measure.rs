//! What each round of readings adds to an allocation's utilisation, memory, idle time and energy.

use std::time::Duration;

use super::{Ledger, NodeState};
use crate::model::{Amounts, Grant, HOUR_MICROSECONDS, Hold, KnownGpu, Measured, Reading, Record};

impl Ledger {
    /// A reading speaks for no more time than this. Nothing is known of a longer gap, such as a restart.
    pub(super) fn reading_lasts(&self) -> Duration {
        self.node.settings.poll_interval * 2 + Duration::from_secs(1)
    }

    /// For a round that `began` at this uptime.
    pub(super) fn measure(&mut self, began: Duration) {
        let last_round = self.last_round.replace(self.now.uptime).unwrap_or(self.now.uptime);
        let is_measured = |record: &&Record| record.is_fenced() && !record.gpus().is_empty();
        let mut changes = Vec::new();
        for record in self.node.holding().filter(is_measured) {
            // An earlier reading is of the GPUs' last holder.
            let Some(granted) = record.granted_at().filter(|at| at.uptime <= began) else { continue };
            let span = self.now.uptime.saturating_sub(last_round.max(granted.uptime)).min(self.reading_lasts());
            changes.push((record.id.clone(), self.node.measured_after(record, span)));
        }
        for (id, measured) in changes {
            if self.node.records.set_measured(&id, measured) {
                self.storage.unsaved.insert(id);
            }
        }
        self.count_past_hour();
    }

    /// Once an hour, hands the store what each allocation has used since the last time.
    fn count_past_hour(&mut self) {
        let (now, hour_of) = (self.now.wall, |microsecond: i64| microsecond.div_euclid(HOUR_MICROSECONDS));
        let is_due = |record: &&Record| {
            let began = record.measured.counted_until.or(record.granted_at().map(|at| at.wall));
            self.storage.is_working
                && began.is_some_and(|at| hour_of(at.as_microsecond()) < hour_of(now.as_microsecond()))
        };
        let with_hold = |record: &Record| Some((Hold::of(record, now)?, record.id.clone(), record.measured.clone()));
        for (hold, id, mut measured) in self.node.holding().filter(is_due).filter_map(with_hold).collect::<Vec<_>>() {
            measured.counted_until = Some(now);
            measured.gpus.values_mut().for_each(|gpu| gpu.uncounted = Amounts::default());
            self.node.records.set_measured(&id, measured);
            self.storage.unsaved.insert(id);
            self.storage.unsaved_holds.push(hold);
        }
    }
}

impl NodeState {
    /// With the present readings, which stand for the last `span`.
    fn measured_after(&self, record: &Record, span: Duration) -> Measured {
        let (mut measured, mut is_idle, seconds) = (record.measured.clone(), true, span.as_secs_f64());
        for grant in record.gpus() {
            let found = self.gpu_of(grant).and_then(|known| Some((known, self.readings.get(&known.gpu.id)?)));
            let percent = found.and_then(|(_, reading)| reading.utilization_percent);
            let is_below = percent.map(|percent| percent < self.policy.idle.below_percent);
            is_idle &= is_below == Some(true);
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
        measured.idle_for =
            is_idle.then(|| measured.idle_for.map_or(Duration::ZERO, |so_far| so_far.saturating_add(span)));
        measured
    }

    pub(crate) fn gpu_of(&self, grant: &Grant) -> Option<&KnownGpu> {
        self.inventory.gpus.iter().find(|known| known.gpu.id == grant.id || known.aliases.contains(&grant.id))
    }

    /// That of its processes. Where the driver does not say whose memory it is, a whole GPU's is all the holder's.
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

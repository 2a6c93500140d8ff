//! The stored intervals are the time for which each allocation has really held its GPUs, once.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Simulation;
use super::checks::promise;
use crate::ledger::tests::world::Granting;
use crate::model::*;

/// The agent notes this often that the host is up, so a power cut can take so much.
const CHECKPOINT_INTERVAL: Duration = Duration::from_secs(60);
/// Each event takes a microsecond.
const SLACK: Duration = Duration::from_millis(2);

/// The times are true ones, whatever the host's clock says.
#[derive(Clone, Default)]
struct Hold {
    gpus: usize,
    /// It cannot have held them before this.
    granted: Duration,
    /// That of an earlier grant in this boot, which was undone. A power cut can bring it back.
    undone: Option<Duration>,
    /// It has held them from then, and at least until it was last seen to have its cgroup and its processes.
    active: Option<Duration>,
    in_use_until: Duration,
    released: Option<Duration>,
    /// The store may have lost a part.
    is_incomplete: bool,
}

#[derive(Default)]
pub(super) struct Usage {
    holds: BTreeMap<AllocationId, Hold>,
    checked_intervals: usize,
}

impl Simulation {
    fn intervals_of(&self, id: &AllocationId) -> Vec<Interval> {
        self.world.store.saved.intervals.values().filter(|it| it.id == id.as_str()).cloned().collect()
    }

    pub(super) fn note_granting(&mut self, Granting { record, true_time, .. }: &Granting) {
        let earlier = self.usage.holds.get(&record.id).map(|hold| hold.undone.unwrap_or(hold.granted));
        let undone = earlier.filter(|at| self.reboots.last().is_none_or(|reboot| reboot < at));
        let hold = Hold { gpus: record.gpus().len(), granted: *true_time, undone, ..Hold::default() };
        self.usage.holds.insert(record.id.clone(), hold);
    }

    pub(super) fn has_been_granted(&self, record: &Record) -> bool {
        record.granted_at().is_some() || self.usage.holds.contains_key(&record.id)
    }

    pub(super) fn note_active(&mut self, record: &Record, at: Duration) {
        if let Some(hold) = self.usage.holds.get_mut(&record.id) {
            (hold.active, hold.in_use_until) = (Some(at), at);
        }
    }

    pub(super) fn note_released(&mut self, record: &Record, at: Duration) {
        if let Some(hold) = self.usage.holds.get_mut(&record.id) {
            hold.released = Some(at);
        }
    }

    pub(super) fn forget_lost_usage(&mut self, id: &AllocationId) {
        let hold = self.usage.holds.entry(id.clone()).or_default();
        (hold.is_incomplete, hold.released) = (true, None);
    }

    pub(super) fn forget_all_usage(&mut self) {
        self.usage.holds.values_mut().for_each(|hold| hold.is_incomplete = true);
    }

    /// Nobody holds a GPU while the host is down.
    pub(super) fn end_holds_at_reboot(&mut self) {
        for hold in self.usage.holds.values_mut().filter(|hold| hold.released.is_none()) {
            hold.in_use_until = hold.in_use_until.saturating_sub(CHECKPOINT_INTERVAL);
            hold.granted = hold.undone.take().unwrap_or(hold.granted);
        }
    }

    pub(super) fn check_usage(&mut self) -> Result<(), String> {
        let (node, now) = (self.world.ledger.node(), self.world.true_time());
        for record in node.holding().filter(|record| record.is_fenced()) {
            // Only a supervisor notes when it was, if the last process ends while the agent is down.
            let inside = self.world.kernel.inside(&record.cgroup().unwrap().path);
            let is_in_use = self.run_of(record).map_or(!inside.is_empty(), |run| inside.contains(&run.supervisor));
            if let Some(hold) = self.usage.holds.get_mut(&record.id).filter(|_| is_in_use) {
                hold.in_use_until = now;
            }
        }
        let saved = &self.world.store.saved;
        if std::mem::replace(&mut self.usage.checked_intervals, saved.intervals.len()) != saved.intervals.len() {
            for interval in saved.intervals.values() {
                let record = self.record(&interval.id.parse().unwrap());
                let has_held = record.is_some_and(|it| it.granted_at().is_some() && !it.awaits_launch());
                promise!(self, NoUsageWithoutAHold, has_held, "{} has held no GPU, and has usage", interval.id);
            }
        }
        let is_stored = |id: &AllocationId| saved.records.get(id).is_some_and(|it| it.phase() == Phase::Released);
        for (id, hold) in &self.usage.holds {
            if hold.released.is_some() && hold.gpus > 0 && is_stored(id) {
                self.check_hold(id, hold)?;
            }
        }
        // One that is not synced may yet be released once more.
        let is_final = |id: &AllocationId| self.world.store.synced().archived(id).record.is_some();
        self.usage.holds.retain(|id, hold| hold.released.is_none() || !is_final(id));
        Ok(())
    }

    fn check_hold(&self, id: &AllocationId, hold: &Hold) -> Result<(), String> {
        let intervals = self.intervals_of(id);
        let counted = Duration::from_micros(intervals.iter().map(|it| (it.ended - it.began) as u64).sum());
        let most = hold.released.unwrap().min(self.first_reboot_after(hold.granted)) - hold.granted;
        promise!(self, UsageIsNotTooHigh, counted <= most + SLACK, "{id} is charged {counted:?} for {most:?}");
        if !intervals.is_empty() {
            let starts: u64 = intervals.iter().map(|interval| interval.starts).sum();
            let is_once = (starts == 1 || hold.is_incomplete) && intervals.iter().all(|it| it.gpus.len() == hold.gpus);
            promise!(self, UsageCountsOnce, is_once, "{id} has had {} GPUs once, and has {intervals:?}", hold.gpus);
        }
        if let Some(active) = hold.active.filter(|_| !hold.is_incomplete) {
            let least = hold.in_use_until.saturating_sub(active);
            promise!(self, UsageIsNotTooLow, counted + SLACK >= least, "{id} is charged {counted:?} for {least:?}");
        }
        Ok(())
    }

    fn first_reboot_after(&self, time: Duration) -> Duration {
        self.reboots.iter().copied().find(|at| *at >= time).unwrap_or(Duration::MAX)
    }
}

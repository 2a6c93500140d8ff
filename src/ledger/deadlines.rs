//! Leases, time limits, and the two clocks that they are kept by.

use std::time::Duration;

use super::{Effect, HostEffect, Ledger};
use crate::model::{AllocationId, Code, Now, Phase, Record, Refusal, words};

/// While there is a lease, the ledger asks for a tick this often, so that it notices having been stopped.
const PULSE: Duration = Duration::from_millis(250);
const STALL: Duration = Duration::from_millis(750);

impl Ledger {
    pub(super) fn next_deadline(&self) -> Option<Duration> {
        let pulse = (self.node.records.leases > 0).then(|| self.now.uptime + PULSE);
        let (records, now) = (&self.node.records, self.now);
        let of_jobs = [&records.deadlines, &records.warnings].into_iter().filter_map(|all| Some(all.get_min()?.0));
        let drains = self.node.drains().map(|(_, _, drain)| drain.at);
        let on_wall_clock = drains.chain(self.node.inventory.reservations.values().map(|it| it.request.until));
        let to_come =
            on_wall_clock.filter(|at| *at > now.wall).map(|at| now.uptime + at.duration_since(now.wall).unsigned_abs());
        of_jobs.chain(to_come).filter(|_| self.recovery.is_done).chain(pulse).min()
    }

    pub(super) fn advance_clock(&mut self, now: Now) {
        let last = std::mem::replace(&mut self.now, now);
        let gap = now.uptime.saturating_sub(last.uptime);
        // Nobody could renew while the agent did not answer, so each lease gains that time, and no more.
        if gap > STALL && self.node.records.leases > 0 {
            self.update_all(|record| record.lease_ends = record.lease_ends.map(|ends| ends.plus(gap)));
        }
        // Grants are dated anew once the wall clock has been set, so that their usage is the time that passed.
        if let Some(jump) = now.jump_since(last) {
            let moved = |time: jiff::Timestamp| time.checked_add(jump).unwrap_or(now.wall);
            self.update_all(|record| {
                if let Some(at) = record.granted_at_mut().filter(|at| now.jump_since(**at).is_some()) {
                    at.wall = moved(at.wall);
                    record.measured.counted_until = record.measured.counted_until.map(moved);
                }
            });
        }
    }

    /// Changes every record that is not released.
    pub(super) fn update_all(&mut self, change: impl Fn(&mut Record)) {
        let live = self.node.records().filter(|record| record.phase() != Phase::Released);
        let ids: Vec<AllocationId> = live.map(|record| record.id.clone()).collect();
        ids.iter().for_each(|id| self.node.records.update(id, &change));
    }

    pub(super) fn renew(&mut self, record: &Record) -> Result<(), Refusal> {
        let (id, now) = (&record.id, self.now);
        if record.phase() > Phase::Active {
            return Err(Code::WrongState.because(format!("the allocation {id} has ended, and cannot be renewed")));
        }
        self.node.records.update(id, |record| restart_lease(record, now));
        self.answer(id, false);
        Ok(())
    }

    /// Ends the allocations whose lease or time is up.
    pub(super) fn expire(&mut self) {
        let is_due = |(at, _): &&(Duration, AllocationId)| *at <= self.now.uptime && self.recovery.is_done;
        let due: Vec<AllocationId> =
            self.node.records.deadlines.iter().take_while(is_due).map(|(_, id)| id.clone()).collect();
        for id in due {
            if let Some((_, reason)) = self.node.record(&id).and_then(|record| record.expiry()) {
                self.begin_release(&id, reason, Some(self.node.settings.grace));
            }
        }
        if self.recovery.is_done {
            self.warn_of_time_limits();
            self.end_drained_jobs();
            self.drop_past_reservations();
        }
    }

    fn warn_of_time_limits(&mut self) {
        while let Some((_, id)) = self.node.records.warnings.get_min().filter(|(at, _)| *at <= self.now.uptime).cloned()
        {
            self.node.records.update(&id, |record| record.is_warned = true);
            let record = self.node.records.by_id[&id].clone();
            let end =
                record.granted_at().zip(record.time_limit).map(|(at, limit)| at.plus(limit).uptime).unwrap_or_default();
            let left = words::duration(end.saturating_sub(self.now.uptime) + Duration::from_millis(500));
            let text = format!(
                "{id} reaches its time limit in {left}, and is ended then. For more time: gpufence extend {id} 1h"
            );
            self.effects.push(Effect::Host(HostEffect::Tell(record, text)));
        }
    }
}

pub(super) fn restart_lease(record: &mut Record, now: Now) {
    record.lease_ends = record.request.lease_seconds.map(|seconds| now.plus(Duration::from_secs(seconds)));
}

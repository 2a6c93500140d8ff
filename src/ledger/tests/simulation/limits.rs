//! Promise 10, and the administrator's limits: quotas, arrays' throttles, reservations and time limits.

use std::collections::BTreeMap;
use std::time::Duration;

use super::Simulation;
use super::checks::promise;
use crate::ledger::tests::world::{GRACE, Granting};
use crate::ledger::*;
use crate::model::*;

/// The gid that `total_gpus` is set for.
pub(super) const GROUP: u32 = 50;
/// The ledger looks at an ending allocation at least this often.
const LOOK: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Limits {
    /// The number of a ticket from when the settings or the reservation last changed.
    pub last_reload: u64,
    /// As its maker was told.
    pub reservation: Option<Reservation>,
    /// The clock was right when it was made, so nothing excuses dropping it early.
    pub is_reservation_dated_right: bool,
    /// The time limit and the priority that each allocation has had after its last change.
    terms: BTreeMap<AllocationId, (Option<Duration>, i32)>,
}

impl Simulation {
    pub(super) fn check_grants(&mut self) -> Result<(), String> {
        for granting in std::mem::take(&mut self.world.grantings) {
            self.note_granting(&granting);
            self.check_dependencies(&granting.record)?;
            self.check_not_delayed(&granting)?;
            self.check_notice_start(&granting)?;
            self.check_quotas(&granting)?;
            self.check_reservation(&granting.record, granting.at, granting.record.time_limit)?;
        }
        Ok(())
    }

    fn check_quotas(&self, Granting { record, node, limits, .. }: &Granting) -> Result<(), String> {
        let (id, owner) = (&record.id, record.owner.as_ref().unwrap());
        let holders = || node.records().filter(|other| other.holds());
        let is_owners = |other: &Record| other.owner.as_ref().is_some_and(|theirs| theirs.uid() == owner.uid());
        if let Some(most) = record.request.array.as_ref().and_then(|array| array.max_running) {
            let count = holders().filter(|it| it.request.array == record.request.array && is_owners(it)).count();
            promise!(self, ArrayThrottle, count <= most as usize, "{id} is one of {count}, and {most} may run");
        }
        // Neither preemptible jobs nor GPUs that are reserved for their user count against a limit.
        let counted = |other: &Record| {
            let uid = other.owner.as_ref().and_then(Owner::uid).filter(|uid| *uid > 0 && !other.request.preemptible);
            let reservations = || node.inventory().reservations.values();
            let is_reserved = |gpu, uid| reservations().any(|it| it.gpus.contains(gpu) && it.uids.contains(&uid));
            // Nor does one that has gone from the host, and with the store from the inventory.
            let known = node.inventory().gpus.iter().filter(|it| node.holders(it).any(|(id, _)| *id == other.id));
            uid.map_or(0, |uid| known.filter(|it| !is_reserved(&it.gpu.id, uid)).count())
        };
        if counted(record) == 0 {
            return Ok(());
        }
        if let Some(most) = limits.max_gpus {
            let held: usize = holders().filter(|it| is_owners(it)).map(|it| counted(it)).sum();
            promise!(self, UserQuota, held <= most, "with {id}, {owner} has {held} GPUs, and may have {most}");
        }
        let is_in_group = |other: &Record| other.owner.as_ref().is_some_and(|it| it.groups().contains(&GROUP));
        if let Some(most) = limits.overrides.first().and_then(|it| it.total_gpus).filter(|_| is_in_group(record)) {
            let held: usize = holders().filter(|it| is_in_group(it)).map(|it| counted(it)).sum();
            promise!(self, GroupQuota, held <= most, "with {id}, the group has {held} GPUs, and may have {most}");
        }
        Ok(())
    }

    /// For a record that may run from `from` for `limit`.
    fn check_reservation(&self, record: &Record, from: Now, limit: Option<Duration>) -> Result<(), String> {
        let Some(reservation) = &self.limits.reservation else { return Ok(()) };
        let is_theirs = record.owner.as_ref().and_then(Owner::uid).is_some_and(|uid| reservation.uids.contains(&uid));
        let overlaps =
            from.wall < reservation.request.until && limit.is_none_or(|limit| from.plus(limit).wall > reservation.from);
        if overlaps && !is_theirs && !record.gpus().is_empty() {
            let is_apart = record.gpus().iter().all(|grant| !reservation.gpus.contains(&grant.id));
            promise!(self, ReservationIsKeptFree, is_apart, "{} could run into the reservation", record.id);
        }
        Ok(())
    }

    /// A clock that is ahead deletes nothing.
    pub(super) fn check_reservation_lasts(&mut self) -> Result<(), String> {
        let now = self.world.now.wall - self.world.clock_error.max(Default::default());
        let is_there = !self.world.ledger.node().inventory().reservations.is_empty();
        let has_time_left = self.limits.reservation.as_ref().is_some_and(|it| it.request.until > now);
        if has_time_left && self.limits.is_reservation_dated_right {
            promise!(self, ReservationLasts, is_there, "the reservation has gone before its time");
        }
        self.limits.reservation.take_if(|_| !is_there);
        Ok(())
    }

    /// A local user gets no more by changing a request than by making one.
    pub(super) fn check_terms(&mut self, call: &Call, answer: &Answer) -> Result<(), String> {
        if matches!(call.command, Command::Update(..)) {
            self.limits.terms.clear();
        }
        let Answer::Allocation { record, is_new } = answer else { return Ok(()) };
        // Any other answer may overtake that to an earlier change, which waits for a sync.
        if !is_new && !matches!(call.command, Command::Change { .. }) {
            return Ok(());
        }
        let is_judged_as_now = call.ticket.0 > self.limits.last_reload;
        let (id, limit) = (&record.id, record.time_limit);
        let before = self.limits.terms.insert(id.clone(), (limit, record.priority));
        let is_longer = match (&call.command, before) {
            _ if call.caller.role != Role::User => return Ok(()),
            (Command::Allocate(_) | Command::Submit(_), _) => *is_new,
            (Command::Change { .. }, Some((old_limit, old_priority))) => {
                promise!(self, UserRaisesNoPriority, record.priority <= old_priority, "{id} has a higher priority");
                let is_longer = old_limit.is_some() && limit > old_limit;
                if let Some(granted_at) =
                    record.granted_at().filter(|_| is_longer && is_judged_as_now && self.world.clock_error.is_zero())
                {
                    let left = granted_at.plus(limit.unwrap()).uptime.saturating_sub(self.world.now.uptime);
                    self.check_reservation(record, self.world.now, Some(left))?;
                }
                is_longer
            }
            _ => false,
        };
        // The settings may have been reloaded since an earlier step's call was judged.
        if let Some(most) = self.world.limits.max_time.filter(|_| is_longer && is_judged_as_now) {
            promise!(self, UserTimeLimit, limit.is_some_and(|limit| limit <= most), "{id} may run for {limit:?}");
        }
        Ok(())
    }

    pub(super) fn forget_lost_terms(&mut self) {
        self.limits.terms.clear();
        self.limits.reservation.take_if(|own| {
            let stored = self.world.store.saved.inventory.iter().flat_map(|it| it.reservations.values());
            !Vec::from_iter(stored).contains(&&*own)
        });
    }

    /// For a record that has changed.
    pub(super) fn check_ending_times(&self, now: &Record, told: Option<&Record>) -> Result<(), String> {
        let (id, Some(end)) = (&now.id, end_of_time(now)) else { return Ok(()) };
        let uptime = self.world.now.uptime;
        if now.cause() == Some(Cause::TimeLimit) && now.is_fenced() {
            promise!(self, TimeLimitIsNotEarly, end <= now.ending().unwrap().since.uptime, "{id} is ended too soon");
        }
        if let Some(kill_at) = now.kill_at() {
            let earlier = told.and_then(Record::kill_at).filter(|_| told.unwrap().granted_at() == now.granted_at());
            let latest = earlier.unwrap_or(end.max(uptime) + GRACE);
            promise!(self, GraceIsCapped, kill_at <= latest, "{id} is killed at {kill_at:?}, and not by {latest:?}");
        }
        Ok(())
    }

    /// Once the agent has run undisturbed since the uptime `since`.
    pub(super) fn check_deadlines(&self, since: Duration) -> Result<(), String> {
        let now = self.world.now.uptime;
        for record in self.world.ledger.node().holding().filter(|record| record.is_fenced()) {
            let id = &record.id;
            if end_of_time(record).is_some_and(|end| end.max(since) + LOOK < now) {
                promise!(self, TimeLimitIsEnforced, record.kill_at().is_some(), "{id} runs past its time limit");
            }
            if record.kill_at().is_some() {
                let is_overdue = record.kill_at().is_some_and(|at| at.max(since) + LOOK < now);
                let inside = self.world.kernel.inside(&record.cgroup().unwrap().path);
                promise!(self, KillIsOnTime, !is_overdue || inside.is_empty(), "{id} runs past its grace");
            }
        }
        Ok(())
    }
}

/// As an uptime.
fn end_of_time(record: &Record) -> Option<Duration> {
    Some(record.granted_at()?.uptime + record.time_limit?)
}

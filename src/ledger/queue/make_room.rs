//! Ending idle and preemptible jobs for one that waits.
//!
//! That is done only for a job which nothing but their GPUs keeps from starting. The GPUs are then **promised** to
//! it: nobody else gets them, and they count against its owner's limits. It starts when they are empty.

use std::time::Duration;

use super::planner::Planner;
use crate::ledger::{Ledger, Subject};
use crate::model::{AllocationId, GpuId, Phase, Record, ReleaseReason, words};

/// A job that may be ended.
#[derive(Clone, Copy)]
struct Endable<'a> {
    record: &'a Record,
    /// `None` if it is only preemptible.
    idle_for: Option<Duration>,
    /// The GPU-seconds that it has had, and would lose.
    work: f64,
}

/// What it takes to start one waiting job.
struct Room {
    waiter: AllocationId,
    gpus: Vec<GpuId>,
    /// Each with its idle time, if that is the reason.
    to_end: Vec<(AllocationId, Option<Duration>)>,
}

impl Ledger {
    /// Makes or takes back one promise. `None` if there is nothing to do.
    pub(super) fn make_room(&mut self) -> Option<()> {
        if self.node.records.queue.is_empty() {
            return None;
        }
        if let Some(id) = self.broken_promise() {
            self.node.records.update(&id, |record| record.promised.clear());
            return Some(());
        }
        let Room { waiter, gpus, to_end } = self.find_room()?;
        let whose = self.node.record(&waiter)?.owner.as_ref().map(|owner| format!(" of {}", owner.in_words()));
        let needed = format!("{waiter}{} needed its GPUs", whose.unwrap_or_default());
        self.node.records.update(&waiter, |record| record.promised = gpus);
        for (id, idle_for) in to_end {
            let (reason, detail) = match idle_for {
                Some(time) => {
                    (ReleaseReason::Idle, format!("It was idle for {}, and {needed}.", words::duration(time)))
                }
                None => (ReleaseReason::Preempted, format!("It was preemptible, and {needed}.")),
            };
            if reason == ReleaseReason::Preempted {
                self.plan_retry(&id);
            }
            self.begin_release_because(&id, reason, Some(self.node.settings.grace), Some(detail));
        }
        Some(())
    }

    pub(in crate::ledger) fn can_end_any(&self) -> bool {
        self.node.holding().any(|record| self.endable(record).is_some())
    }

    /// A job whose promised GPUs would no longer let it start, as after a cordon or a fault.
    fn broken_promise(&self) -> Option<AllocationId> {
        let mut planner = Planner::new(&self.node, self.now);
        let is_broken = |waiter: &&Record| {
            let mut gpus = self.with_room(waiter, &planner.reachable(waiter, Duration::ZERO), &[]);
            gpus.retain(|index| waiter.promised.contains(&self.node.inventory.gpus[*index].gpu.id));
            !self.node.are_enough(waiter, &gpus)
        };
        self.node.promised().find(is_broken).map(|waiter| waiter.id.clone())
    }

    fn find_room(&self) -> Option<Room> {
        let endable: Vec<Endable<'_>> = self.node.holding().filter_map(|record| self.endable(record)).collect();
        if endable.is_empty() {
            return None;
        }
        let mut planner = Planner::new(&self.node, self.now);
        for waiter in self.node.firsts_in_order(None, self.now.wall) {
            // One that is still being stored may yet be refused.
            if waiter.promised.is_empty() && !self.work.contains_key(&waiter.id) {
                let reachable = planner.reachable(waiter, self.node.settings.grace);
                if let Some(room) = self.room_for(waiter, &reachable, &endable) {
                    return Some(room);
                }
            }
            let _ = planner.decide(waiter);
        }
        None
    }

    fn endable<'a>(&self, record: &'a Record) -> Option<Endable<'a>> {
        let idle_for = self.idle_time_to_end(record);
        if !(idle_for.is_some() || record.request.preemptible) || !record.is_fenced() || self.is_leaving(record) {
            return None;
        }
        let held = record.granted_at().map_or(Duration::ZERO, |at| self.now.uptime.saturating_sub(at.uptime));
        let work = held.as_secs_f64() * record.gpus().iter().map(|grant| grant.fraction).sum::<f64>();
        Some(Endable { record, idle_for, work })
    }

    /// It is gone within the grace anyway.
    fn is_leaving(&self, record: &Record) -> bool {
        let is_empty = matches!(record.release_reason(), Some(ReleaseReason::Exited | ReleaseReason::LaunchFailed))
            && !self.has_problem(Subject::allocation(&record.id), "process_escaped");
        record.phase() == Phase::Releasing
            && (is_empty || record.kill_at().is_some_and(|at| at <= self.now.plus(self.node.settings.grace).uptime))
    }

    /// Those of `gpus` that have room for `waiter` once `ended`, and the jobs that are leaving, have gone.
    fn with_room(&self, waiter: &Record, gpus: &[usize], ended: &[Endable<'_>]) -> Vec<usize> {
        let stays = |id: &AllocationId| {
            ended.iter().all(|one| one.record.id != *id) && self.node.record(id).is_some_and(|it| !self.is_leaving(it))
        };
        let has_room = |index: &usize| {
            let known = &self.node.inventory.gpus[*index];
            let mut shares = self.node.holders(known).filter(|(id, _)| stays(id)).map(|(_, share)| share);
            match waiter.request.share_mib.zip(known.gpu.memory_mib) {
                Some((own, all)) => shares.sum::<Option<u64>>().is_some_and(|taken| taken.saturating_add(own) <= all),
                None => shares.next().is_none(),
            }
        };
        gpus.iter().copied().filter(has_room).collect()
    }

    /// Idle jobs go before preemptible ones, the longest idle first. Of preemptible ones it takes as few as will do,
    /// and then those that lose the least work.
    fn room_for(&self, waiter: &Record, reachable: &[usize], endable: &[Endable<'_>]) -> Option<Room> {
        let will_do = |ended: &[Endable<'_>]| self.node.are_enough(waiter, &self.with_room(waiter, reachable, ended));
        let mut all = endable.to_vec();
        all.retain(|one| one.idle_for.is_some() || !waiter.request.preemptible);
        if reachable.is_empty() || !will_do(&all) {
            return None;
        }
        let size = |one: &Endable<'_>| -> f64 {
            let useful = one.record.gpus().iter().filter(|grant| reachable.contains(&(grant.index as usize)));
            useful.map(|grant| grant.fraction).sum()
        };
        // All are chosen at first, and then each in turn is spared if the others will do: the smallest first.
        all.sort_by(|a, b| {
            a.idle_for.cmp(&b.idle_for).then(size(a).total_cmp(&size(b))).then(b.work.total_cmp(&a.work))
        });
        let (mut chosen, mut spared) = (all.clone(), Vec::new());
        for one in all {
            let mut rest = chosen.clone();
            rest.retain(|other| other.record.id != one.record.id);
            if will_do(&rest) {
                chosen = rest;
                spared.extend(one.idle_for.is_none().then_some(one));
            }
        }
        // One that was spared may do as well as one that was chosen, and lose less.
        spared.sort_by(|a, b| a.work.total_cmp(&b.work));
        chosen.sort_by(|a, b| b.work.total_cmp(&a.work));
        for place in 0..chosen.len() {
            let with = |other| will_do(&[&chosen[..place], &[other], &chosen[place + 1..]].concat());
            let is_better = |other: &Endable<'_>| chosen[place].idle_for.is_none() && other.work < chosen[place].work;
            if let Some(better) = spared.iter().position(|other| is_better(other) && with(*other)) {
                chosen[place] = spared.remove(better);
            }
        }
        let grants = self.node.place(waiter, &self.with_room(waiter, reachable, &chosen));
        Some(Room {
            waiter: waiter.id.clone(),
            gpus: grants.into_iter().map(|grant| grant.id).collect(),
            to_end: chosen.into_iter().map(|one| (one.record.id.clone(), one.idle_for)).collect(),
        })
    }
}

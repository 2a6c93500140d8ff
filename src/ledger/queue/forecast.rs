//! What readers are told of the queue: each allocation's position, why it waits, and when it may start.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use jiff::Timestamp;

use super::lines::Kind;
use super::order::Order;
use super::planner::{Obstacle, Planner, UNKNOWN};
use crate::ledger::NodeState;
use crate::ledger::gpus::Among;
use crate::model::{AllocationId, Now, Record, WaitReason, Waiting, words};

/// So many at the front of the queue get an estimated start.
const ESTIMATED: usize = 100;

/// The queue of one [`NodeState`], at one moment.
#[derive(Clone)]
pub(crate) struct Forecast {
    order: Order,
    /// For each line, its first and what keeps that from starting.
    obstacles: BTreeMap<Kind, (AllocationId, Option<Obstacle>)>,
    front: Vec<Arc<Record>>,
    starts: HashMap<AllocationId, Timestamp>,
    /// By serial, once [`Self::prepare_for_list`] has been called.
    positions: OnceLock<HashMap<u64, usize>>,
}

impl Forecast {
    pub(crate) fn new(node: &NodeState, now: Now) -> Self {
        let (order, mut planner) = (Order::new(node, now.wall), Planner::new(node, now));
        let firsts = node.firsts_in_order(None, now.wall).into_iter();
        let obstacles =
            firsts.map(|first| (Kind::of(first), (first.id.clone(), planner.decide(first).err()))).collect();
        let mut front: Vec<Arc<Record>> =
            node.records.lines.iter().flat_map(|line| line.iter().take(ESTIMATED)).cloned().collect();
        front.sort_by_cached_key(|record| order.rank(node, record));
        front.truncate(ESTIMATED);
        let starts = estimate(node, &mut planner, &front, now);
        Self { order, obstacles, front, starts, positions: OnceLock::new() }
    }

    /// `count` of the queue in its order, after the first `skipped`. Only beyond the first hundred is all of it sorted.
    pub(crate) fn part(&self, node: &NodeState, skipped: usize, count: usize) -> Vec<Arc<Record>> {
        if skipped.saturating_add(count) <= ESTIMATED {
            return self.front.iter().skip(skipped).take(count).cloned().collect();
        }
        let mut all: Vec<&Arc<Record>> = node.records.lines.iter().flatten().collect();
        all.sort_by_cached_key(|record| self.order.rank(node, record));
        all.into_iter().skip(skipped).take(count).cloned().collect()
    }

    /// Sorts the whole queue once, which is cheaper than finding every position by itself.
    pub(crate) fn prepare_for_list(&self, node: &NodeState) {
        self.positions.get_or_init(|| {
            let mut ranks: Vec<_> =
                node.records.lines.iter().flatten().map(|record| self.order.rank(node, record)).collect();
            ranks.sort_unstable();
            ranks.into_iter().map(|(.., serial)| serial).zip(1..).collect()
        });
    }

    /// It counts from 1.
    pub(crate) fn position(&self, node: &NodeState, record: &Record) -> usize {
        self.positions.get().and_then(|positions| positions.get(&record.serial).copied()).unwrap_or_else(|| {
            let rank = self.order.rank(node, record);
            let searches = node
                .records
                .lines
                .iter()
                .map(|line| line.binary_search_by(|other| self.order.rank(node, other).cmp(&rank)));
            1 + searches.map(|(Ok(ahead) | Err(ahead))| ahead).sum::<usize>()
        })
    }

    pub(crate) fn waiting(&self, node: &NodeState, record: &Record) -> Waiting {
        match self.obstacles.get(&Kind::of(record)) {
            Some((first, None | Some(Obstacle::Gpus))) if *first != record.id => {
                node.explain(record, Obstacle::Order(first.clone()))
            }
            Some((_, Some(obstacle))) => node.explain(record, obstacle.clone()),
            _ => WaitReason::Gpus.because(
                "its GPUs are free, so it is about to start; if it does not, see the warnings in `gpufence status`",
            ),
        }
    }

    pub(crate) fn estimated_start(&self, id: &AllocationId) -> Option<Timestamp> {
        self.starts.get(id).copied()
    }
}

/// Gives each in turn the earliest time at which enough GPUs are free, if every job runs to its limit.
fn estimate(
    node: &NodeState,
    planner: &mut Planner<'_>,
    front: &[Arc<Record>],
    now: Now,
) -> HashMap<AllocationId, Timestamp> {
    let gpus = &node.inventory.gpus;
    let mut free_in: Vec<Duration> = gpus.iter().map(|known| node.free_in(known, now, true)).collect();
    let reservations = node.inventory.reservations.values();
    let reopenings: Vec<Duration> =
        reservations.filter_map(|it| it.request.until.duration_since(now.wall).try_into().ok()).collect();
    let mut starts = HashMap::new();
    // Any ordinary job that comes later goes before a preemptible one.
    let can_be_told = |record: &Record| record.waits_for.is_empty() && !record.request.preemptible;
    for record in front.iter().filter(|record| can_be_told(record) && node.check_quota(record).is_ok()) {
        let (suitable, count) = (planner.suitable(record), record.request.count());
        if !node.are_enough(record, &suitable.in_service) {
            continue;
        }
        let mut times: Vec<Duration> =
            suitable.in_service.iter().map(|index| free_in[*index]).chain(reopenings.clone()).collect();
        times.sort_unstable();
        times.dedup();
        let gpus_at = |time: Duration| {
            let at = now.plus(time).wall;
            let is_open =
                |index: &usize| node.reservation_against(record, &gpus[*index].gpu.id, at, record.time_limit).is_none();
            let free: Vec<usize> =
                suitable.in_service.iter().copied().filter(|index| free_in[*index] <= time).filter(is_open).collect();
            Some((time, node.by_vendor(&free).into_iter().find(|group| group.len() >= count)?))
        };
        let Some((start, mut chosen)) = times.into_iter().find_map(gpus_at) else { continue };
        chosen.sort_by_key(|index| std::cmp::Reverse(free_in[*index]));
        if !node.policy.backfill && reopenings.is_empty() {
            suitable.in_service.iter().for_each(|index| free_in[*index] = free_in[*index].max(start));
        }
        chosen
            .iter()
            .take(count)
            .for_each(|index| free_in[*index] = start.saturating_add(record.time_limit.unwrap_or(UNKNOWN)));
        starts.extend((start < UNKNOWN).then(|| (record.id.clone(), now.plus(start).wall)));
    }
    starts
}

impl NodeState {
    pub(super) fn explain(&self, record: &Record, obstacle: Obstacle) -> Waiting {
        match obstacle {
            Obstacle::Dependency => {
                let more = record
                    .waits_for
                    .len()
                    .checked_sub(1)
                    .filter(|more| *more > 0)
                    .map(|more| format!(" and {more} more"));
                let first = record.waits_for.first().map(ToString::to_string).unwrap_or_default();
                WaitReason::Dependency
                    .because(format!("it runs after {first}{}, which must succeed first", more.unwrap_or_default()))
            }
            Obstacle::Limit(detail) => WaitReason::Limit.because(detail),
            Obstacle::Withheld => WaitReason::Withheld.because(self.shortage(record)),
            Obstacle::Reservation(id) => {
                let limit = record
                    .time_limit
                    .map_or("no time limit".into(), |it| format!("a time limit of {}", words::duration(it)));
                WaitReason::Reservation
                    .because(format!("with {limit}, it could run into {}", self.describe_reservation(&id)))
            }
            Obstacle::Gpus if self.fits(record, Among::Free) => {
                WaitReason::Gpus.because("the GPUs that are free are reserved, and the others are in use")
            }
            Obstacle::Gpus => WaitReason::Gpus.because(self.shortage(record)),
            Obstacle::Promised => {
                WaitReason::Gpus.because("other jobs are being ended for it, and it starts when they have gone")
            }
            Obstacle::Order(first) => WaitReason::Order.because(format!("{first} is ahead of it in the queue")),
        }
    }
}

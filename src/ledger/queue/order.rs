//! The order of the queue: ordinary jobs before preemptible ones, then by priority, and then by arrival. With fair
//! share, a job counts as having arrived earlier if its owner has used little lately, or if it is small. That head
//! start is bounded, so whoever has waited long enough comes first.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::f64::consts::LN_2;
use std::time::Duration;

use jiff::Timestamp;

use crate::ledger::{Ledger, NodeState};
use crate::model::{Owner, OwnerKey, PastUse, Record};

const DAY: f64 = 86_400.0;
/// The head start of an owner who has used nothing.
const FOR_NO_USE: f64 = 10.0 * DAY;
/// It halves with each such part of everybody's recent use that is the owner's.
const HALVING_PART: f64 = 0.25;
/// The head start for each halving of a job's GPUs times its time limit.
const FOR_HALF_THE_SIZE: f64 = 1.2 * DAY;
/// Sizes count between these, in GPU-seconds. A job without a time limit counts as the largest. The range is such
/// that no size makes up for having had all of the recent use.
const SIZES: [f64; 2] = [3600.0, 8.0 * DAY];

/// The lesser goes first.
pub(super) type Rank = (bool, Reverse<i32>, i64, u64);

/// The order at one moment.
#[derive(Clone, Debug)]
pub(super) struct Order {
    /// Each owner's part of all recent use. `None` is first come, first served.
    parts: Option<BTreeMap<OwnerKey, f64>>,
}

impl Order {
    pub(super) fn new(node: &NodeState, now: Timestamp) -> Self {
        let parts = || {
            let half_life = node.policy.half_life;
            let past = node.past_use.iter().map(|(owner, past)| (owner.clone(), decayed(*past, now, half_life)));
            let mut uses: BTreeMap<OwnerKey, f64> = past.collect();
            for record in node.holding() {
                let owner = record.owner.as_ref().map(|owner| uses.entry(owner.key()).or_default());
                owner.into_iter().for_each(|sum| *sum += use_of(record, now, half_life));
            }
            let all = uses.values().sum::<f64>().max(f64::MIN_POSITIVE);
            uses.into_iter().map(|(owner, own)| (owner, own / all)).collect()
        };
        Self { parts: node.policy.is_fair.then(parts) }
    }

    pub(super) fn rank(&self, node: &NodeState, record: &Record) -> Rank {
        let arrival = self.parts.as_ref().map_or(0, |parts| {
            let part = |owner: &Owner| parts.get(&owner.key()).unwrap_or(&0.0) / node.policy.weight_of(owner);
            let for_use = FOR_NO_USE * (-record.owner.as_ref().map_or(0.0, part) / HALVING_PART).exp2();
            let size = record.time_limit.map_or(f64::MAX, |limit| limit.as_secs_f64() * record.request.count() as f64);
            let for_size = FOR_HALF_THE_SIZE * (SIZES[1] / size.clamp(SIZES[0], SIZES[1])).log2();
            record.created_at.as_millisecond() - ((for_use + for_size) * 1000.0) as i64
        });
        (record.request.preemptible, Reverse(record.priority), arrival, record.serial)
    }
}

fn decayed(past: PastUse, now: Timestamp, half_life: Duration) -> f64 {
    past.gpu_seconds * (-now.duration_since(past.at).as_secs_f64().max(0.0) / half_life.as_secs_f64()).exp2()
}

/// The GPU-seconds that a record has held until `now`, each as it counts by then.
fn use_of(record: &Record, now: Timestamp, half_life: Duration) -> f64 {
    let held = record.granted_at().map_or(0.0, |at| now.duration_since(at.wall).as_secs_f64().max(0.0));
    let (gpus, mean_life) =
        (record.gpus().iter().map(|grant| grant.fraction).sum::<f64>(), half_life.as_secs_f64() / LN_2);
    gpus * mean_life * -(-held / mean_life).exp_m1()
}

impl NodeState {
    /// The first of each line, and a request that is not in the queue yet.
    pub(super) fn firsts_in_order<'a>(&'a self, newcomer: Option<&'a Record>, now: Timestamp) -> Vec<&'a Record> {
        let mut firsts: Vec<&Record> = self.records.lines.iter().map(|line| &*line[0]).chain(newcomer).collect();
        if firsts.len() > 1 {
            let order = Order::new(self, now);
            firsts.sort_by_cached_key(|record| order.rank(self, record));
        }
        firsts
    }
}

impl Ledger {
    /// Adds an allocation that has just been released to its owner's past use. That is kept in any order, so
    /// that fair share has a history from the moment that it is turned on.
    pub(in crate::ledger) fn charge(&mut self, record: &Record) {
        let (now, half_life) = (self.now.wall, self.node.policy.half_life);
        let Some(owner) = record.owner.as_ref().filter(|_| !record.gpus().is_empty()).map(|owner| owner.key()) else {
            return;
        };
        let before = self.node.past_use.get(&owner).map_or(0.0, |past| decayed(*past, now, half_life));
        self.node
            .past_use
            .insert(owner.clone(), PastUse { gpu_seconds: before + use_of(record, now, half_life), at: now });
        self.storage.unsaved_use.insert(owner);
    }
}

//! The queue: who goes next, and why the others wait.
//!
//! | File | Has the rules of |
//! |---|---|
//! | `lines` | Which waiting allocations are alike, so that only the first of them need be looked at |
//! | `order` | Ordinary jobs first, then priority, then arrival or fair share |
//! | `limits` | What one user, group or array may hold |
//! | `dependencies` | `after` |
//! | `reservations` | GPUs that are kept for some users, or for maintenance |
//! | `planner` | Who may start now, and backfill |
//! | `make_room`, `retry` | Ending idle and preemptible jobs for one that waits, and queueing a command again |
//! | `forecast` | Positions, reasons and estimated starts, for readers |

mod dependencies;
mod forecast;
mod limits;
mod lines;
mod make_room;
mod order;
mod planner;
mod reservations;
mod retry;

pub(crate) use forecast::Forecast;
pub(super) use lines::Lines;
use planner::Planner;

use super::Ledger;
use crate::model::{Grant, Record, Waiting};

impl Ledger {
    /// Starts the grants whose turn has come.
    pub(super) fn start_queued(&mut self) {
        let is_paused = !self.recovery.is_done
            || self.recovery.listing_failure.is_some()
            || !self.storage.is_working
            || self.is_shutting_down;
        while self.queue_may_move && !is_paused {
            let mut planner = Planner::new(&self.node, self.now);
            let mut firsts = self.node.firsts_in_order(None, self.now.wall).into_iter();
            match firsts.find_map(|record| Some((record, planner.decide(record).ok()?))) {
                // Its work, such as storing it, ends in a moment.
                Some((record, _)) if self.work.contains_key(&record.id) => return,
                Some((record, usable)) => {
                    let (record, gpus) = (record.clone(), self.node.place(record, &usable));
                    self.prepare(record, gpus, true);
                }
                None => self.queue_may_move = self.make_room().is_some(),
            }
        }
    }

    /// The GPUs that a new request gets now, or why it would have to wait.
    pub(super) fn try_newcomer(&self, newcomer: &Record) -> Result<Vec<Grant>, Waiting> {
        let mut planner = Planner::new(&self.node, self.now);
        // One that needs no GPU gets in nobody's way.
        if newcomer.request.count() > 0 {
            let ahead = self.node.firsts_in_order(Some(newcomer), self.now.wall).into_iter();
            ahead.take_while(|record| record.id != newcomer.id).for_each(|record| drop(planner.decide(record)));
        }
        match planner.decide(newcomer) {
            Ok(usable) => Ok(self.node.place(newcomer, &usable)),
            Err(obstacle) => Err(self.node.explain(newcomer, obstacle)),
        }
    }
}

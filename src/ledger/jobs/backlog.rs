//! Work on many jobs at once, such as the cancel of an array. It is done a slice at a time, with other events between.
//!
//! None of it is stored: what is left of it after a crash follows from the stored jobs.

use imbl::{OrdSet, Vector};

use super::{Jobs, Order, Progress};
use crate::ledger::allocation::Records;
use crate::model::{AllocationId, Blocker, Now};

/// So many jobs or records take about as long as one grant.
const SLICE: usize = 8;

#[derive(Clone, Debug)]
pub(super) enum Chore {
    /// Give each unopened member of a stopped job its released record.
    EndUnopened(AllocationId),
    /// Put a member of this array into the queue, unless one stands there for the others.
    OpenNext(AllocationId),
    TellDependents {
        ended: AllocationId,
        progress: Progress,
        jobs: OrdSet<AllocationId>,
    },
    /// What the member with this index of each of these arrays waits for has ended.
    TellMembers {
        index: u32,
        arrays: OrdSet<AllocationId>,
    },
    /// Look at what each member of this array waits for, from this place on.
    CheckMembers(AllocationId, usize),
    /// Bring each of these records into line with its job.
    Review(Vector<AllocationId>),
    Unblock {
        blocker: Blocker,
        records: OrdSet<AllocationId>,
    },
}

#[derive(Clone, Debug, Default)]
pub(super) struct Backlog {
    chores: Vector<Chore>,
    /// Put off while the store fails. Their records would pile up, and a cancel would have to be saved with all of them.
    awaiting_store: Vector<Chore>,
    /// How many more steps may be taken before the next tick.
    allowance: usize,
}

impl Backlog {
    pub(super) fn is_empty(&self) -> bool {
        self.chores.is_empty()
    }

    pub(super) fn push(&mut self, chore: Chore) {
        self.chores.push_back(chore);
    }
}

impl Jobs {
    /// Call it before each event. Once a slice has been used up, only a tick brings the next.
    pub(in crate::ledger) fn begin_slice(&mut self, is_tick: bool) {
        if is_tick || self.backlog.is_empty() {
            self.backlog.allowance = SLICE;
        }
    }

    /// Takes one step, if there is one to take in this slice. Chores take turns, so a long one holds up no other.
    pub(in crate::ledger) fn work(
        &mut self,
        records: &Records,
        is_store_working: bool,
        now: Now,
    ) -> Option<Vec<Order>> {
        while is_store_working && let Some(chore) = self.backlog.awaiting_store.pop_front() {
            self.backlog.push(chore);
        }
        if let Some(check) = self.faults.due_check(now) {
            return Some(vec![check]);
        }
        if self.backlog.allowance > 0
            && let Some(id) = self.take_begun(now)
        {
            self.backlog.push(Chore::Review(Vector::unit(id)));
        }
        self.backlog.allowance = self.backlog.allowance.checked_sub(usize::from(!self.backlog.is_empty()))?;
        let mut chore = self.backlog.chores.pop_front()?;
        let (orders, has_more) = match &mut chore {
            Chore::EndUnopened(_) if !is_store_working => {
                self.backlog.awaiting_store.push_back(chore);
                return Some(Vec::new());
            }
            Chore::EndUnopened(id) => {
                let is_stopped = self.get(id).is_some_and(|job| job.stopped.is_some());
                let order = if is_stopped { self.open_lowest(id) } else { None };
                let has_more = order.is_some();
                (order.into_iter().collect(), has_more)
            }
            Chore::OpenNext(id) => (self.open_unless_one_waits(id), false),
            Chore::TellDependents { ended, progress, jobs } => {
                let orders = jobs.remove_min().map(|id| self.on_dependency_ended(&id, ended, progress, records, now));
                (orders.unwrap_or_default(), !jobs.is_empty())
            }
            Chore::TellMembers { index, arrays } => {
                let orders = arrays.remove_min().map(|id| self.check_member(&id, *index, records, now));
                (orders.unwrap_or_default(), !arrays.is_empty())
            }
            Chore::CheckMembers(id, place) => self.check_members(id, place, records, now),
            Chore::Review(ids) => {
                let record = ids.pop_front().and_then(|id| records.get(&id));
                let order = record.and_then(|record| self.review(record, now));
                (order.into_iter().collect(), !ids.is_empty())
            }
            Chore::Unblock { blocker, records } => {
                let order =
                    records.remove_min().map(|id| Order::ReplaceBlocker { id, old: Some(blocker.clone()), new: None });
                (order.into_iter().collect(), !records.is_empty())
            }
        };
        if has_more {
            self.backlog.push(chore);
        }
        Some(orders)
    }
}

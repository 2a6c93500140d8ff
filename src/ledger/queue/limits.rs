//! What one user, group or array may hold, and how many may wait.

use std::time::Duration;

use crate::ledger::NodeState;
use crate::model::{Code, Owner, Record, Refusal, words};

const MAX_HOLDING: usize = 4096;
const MAX_HOLDING_PER_USER: usize = 256;
const MAX_WAITING: usize = 100_000;
const MAX_WAITING_PER_USER: usize = 10_000;

fn limited_owner(record: &Record) -> Option<&Owner> {
    record.owner.as_ref().filter(|_| record.limited)
}

/// Those of a preemptible job count against no limit.
fn counted_gpus(record: &Record) -> usize {
    if record.request.preemptible { 0 } else { record.request.count() }
}

impl NodeState {
    /// The limits that keep an allocation waiting. Those to whom GPUs are promised count as having them.
    pub(super) fn check_quota(&self, record: &Record) -> Result<(), String> {
        let promised = || self.promised().filter(|other| other.id != record.id);
        if self.records.holding.len() + promised().count() >= MAX_HOLDING {
            return Err(format!("this host runs {MAX_HOLDING} jobs, which is its limit"));
        }
        if let Some((array, most)) = record.request.array.as_ref().and_then(|array| Some((array, array.max_running?))) {
            let is_sibling = |other: &&Record| {
                other.request.array.as_ref().is_some_and(|theirs| theirs.id == array.id)
                    && other.owner.as_ref().map(Owner::key) == record.owner.as_ref().map(Owner::key)
            };
            if self.holding().chain(promised()).filter(is_sibling).count() >= most as usize {
                return Err(format!("only {most} of its array's jobs may run at a time"));
            }
        }
        let Some(owner) = limited_owner(record) else { return Ok(()) };
        self.check_size(record).map_err(|cause| format!("{cause}, so it cannot start unless that limit is raised"))?;
        let (mut totals, asked) = (self.records.totals(Some(owner)), counted_gpus(record));
        for other in promised().filter(|other| other.owner.as_ref().is_some_and(|theirs| theirs.is(owner))) {
            (totals.holding, totals.gpus) = (totals.holding + 1, totals.gpus + counted_gpus(other));
        }
        if totals.holding >= MAX_HOLDING_PER_USER {
            return Err(format!(
                "{} runs {MAX_HOLDING_PER_USER} jobs, which is the limit for one user",
                owner.in_words()
            ));
        }
        if let Some(most) = self.policy.max_gpus_of(owner).filter(|most| asked > 0 && totals.gpus + asked > *most) {
            return Err(format!(
                "it needs {}, and {} already has {} of the {most} that users.max_gpus allows",
                words::gpus(asked),
                owner.in_words(),
                totals.gpus
            ));
        }
        for group in self.policy.overrides.iter().filter(|entry| asked > 0 && entry.covers(owner)) {
            let Some(most) = group.total_gpus else { continue };
            let members = self
                .holding()
                .chain(promised())
                .filter(|other| limited_owner(other).is_some_and(|owner| group.covers(owner)));
            let held: usize = members.map(counted_gpus).sum();
            if held + asked > most {
                return Err(format!(
                    "it needs {}, and the group {} already has {held} of the {most} that its total_gpus allows",
                    words::gpus(asked),
                    group.name
                ));
            }
        }
        Ok(())
    }

    /// A limit that no waiting helps with. It may have been lowered since the request came.
    fn check_size(&self, record: &Record) -> Result<(), String> {
        let Some(owner) = limited_owner(record) else { return Ok(()) };
        let totals = self.policy.overrides.iter().filter(|entry| entry.covers(owner));
        let totals =
            totals.filter_map(|group| Some((group.total_gpus?, format!("total_gpus of the group {}", group.name))));
        let mut limits =
            self.policy.max_gpus_of(owner).map(|most| (most, "users.max_gpus".into())).into_iter().chain(totals);
        match limits.find(|(most, _)| counted_gpus(record) > *most) {
            Some((most, name)) => Err(format!(
                "the request is for {}, and {name} allows {} at most {most}",
                words::gpus(record.request.count()),
                owner.in_words()
            )),
            None => Ok(()),
        }
    }

    /// The limits by which a new request is refused outright.
    pub(in crate::ledger) fn check_limits(&self, record: &Record) -> Result<(), Refusal> {
        self.check_size(record)
            .map_err(|cause| Code::LimitReached.because(format!("{cause}; ask for fewer, or for a preemptible job")))?;
        self.check_time_limit(limited_owner(record), record.time_limit)
    }

    pub(in crate::ledger) fn check_time_limit(
        &self,
        owner: Option<&Owner>,
        asked: Option<Duration>,
    ) -> Result<(), Refusal> {
        match owner.and_then(|owner| self.policy.max_time_of(owner)).zip(asked) {
            Some((most, asked)) if asked > most => Err(Code::LimitReached.because(format!(
                "the time limit would be {}, and users.max_seconds allows at most {}",
                words::duration(asked),
                words::duration(most)
            ))),
            _ => Ok(()),
        }
    }

    /// How many more allocations may wait. `owner` is one whom the limits of `[users]` bind.
    pub(crate) fn room_to_wait(&self, owner: Option<&Owner>) -> usize {
        let own = owner.map(|owner| MAX_WAITING_PER_USER.saturating_sub(self.records.totals(Some(owner)).waiting));
        MAX_WAITING.saturating_sub(self.records.queue.len()).min(own.unwrap_or(usize::MAX))
    }

    pub(in crate::ledger) fn check_room_to_wait(&self, record: &Record) -> Result<(), Refusal> {
        let detail = || {
            format!("the queue is full: {MAX_WAITING} jobs may wait, and {MAX_WAITING_PER_USER} of one user; try later")
        };
        if self.room_to_wait(limited_owner(record)) > 0 { Ok(()) } else { Err(Code::LimitReached.because(detail())) }
    }
}

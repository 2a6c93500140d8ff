//! Promise 8: a job that has been acknowledged is kept, and each of its attempts starts once, when it may.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use super::checks::promise;
use super::{Loss, Simulation, member_of};
use crate::ledger::tests::commands::Run;
use crate::ledger::*;
use crate::model::*;

#[derive(Default)]
pub(super) struct Jobs {
    /// With the numbers of each and of its members. Only the loss of the store takes one out.
    pub acknowledged: BTreeMap<AllocationId, RangeInclusive<u64>>,
    /// The highest of those numbers when each id was first asked for.
    highest_before: BTreeMap<AllocationId, u64>,
    /// The allocations whose command had not exited when an order to kill it was answered.
    pub doomed: BTreeSet<AllocationId>,
    /// The attempts that were stored as about to start when the host went down. Nobody can tell whether they had.
    pub maybe_started: BTreeSet<AllocationId>,
    /// Those that were still waiting when the store was lost with their commands.
    pub orphans: BTreeSet<AllocationId>,
    checked_runs: usize,
    /// The runs before this one are from a store that has been lost, so their ids are free again.
    first_run_of_store: usize,
}

impl Jobs {
    pub(super) fn note_request(&mut self, id: &AllocationId) {
        let highest = self.acknowledged.values().map(|numbers| *numbers.end()).max().unwrap_or(0);
        self.highest_before.entry(id.clone()).or_insert(highest);
    }
}

impl Simulation {
    pub(super) fn forget_lost_jobs(&mut self, loss: Loss) {
        let jobs = &mut self.jobs;
        if loss == Loss::Store {
            (jobs.acknowledged, jobs.highest_before) = Default::default();
            jobs.first_run_of_store = self.world.runs.len();
            let labels = self.world.kernel.folders.values().filter_map(|folder| folder.label.as_ref());
            jobs.orphans.extend(labels.map(|label| label.id.clone()));
        }
    }

    pub(super) fn note_reboot(&mut self) {
        for record in self.world.store.saved.records.values() {
            if record.is_fenced() && record.launch().is_some() {
                self.jobs.maybe_started.insert(record.id.clone());
            }
            if record.holds() || record.waiters().next().is_some() {
                self.told.rebooted.insert(record.id.clone());
            }
        }
    }

    pub(super) fn check_answer_about_job(&mut self, Call { id, command, ticket, .. }: &Call) -> Result<(), String> {
        match command {
            Command::Allocate(new) | Command::Submit(new) if new.is_job() && !self.jobs.orphans.contains(id) => {
                let synced = self.world.store.synced();
                let job = synced.jobs.get(id).filter(|job| job.indexes == new.indexes);
                let has_launch = new.launch.is_none() || synced.launches.contains_key(id);
                promise!(self, SubmitIsSynced, job.is_some() && has_launch, "a power cut would lose {id}");
                let count = new.indexes.as_ref().map_or(0, |indexes| indexes.as_slice().len() as u64);
                let (first, before) = (job.unwrap().template.serial, self.jobs.highest_before[id]);
                promise!(self, NumbersGrow, first > before, "{id} has the number {first}, after {before}");
                self.jobs.acknowledged.entry(id.clone()).or_insert(first..=first + count);
            }
            Command::Cancel { .. } if !self.control.is_requeued_after(id, *ticket) => {
                let target = member_of(id);
                self.doom(|record| member_of(&record.id) == target || record.attempt.iter().any(|it| it.job == target));
            }
            Command::Release { grace: Some(_), .. } => self.doom(|record| record.id == *id),
            _ => {}
        }
        Ok(())
    }

    fn doom(&mut self, is_meant: impl Fn(&Record) -> bool) {
        let has_exited = |record: &Record| self.run_of(record).is_some_and(|run| run.exit.is_some());
        let running = self.world.ledger.node().holding().filter(|it| it.is_fenced() && is_meant(it) && !has_exited(it));
        let ids = Vec::from_iter(running.map(|record| record.id.clone()));
        self.jobs.doomed.extend(ids);
    }

    pub(super) fn check_jobs_are_kept(&self) -> Result<(), String> {
        let (node, synced) = (self.world.ledger.node(), self.world.store.synced());
        let mut taken = Vec::new();
        for (id, numbers) in &self.jobs.acknowledged {
            let stored = synced.jobs.get(id).filter(|job| job.template.serial == *numbers.start());
            let has_ended = || self.world.store.saved.jobs.get(id).is_some_and(|job| job.end.is_some());
            let is_kept = stored.is_some() && (node.jobs().get(id).is_some() || has_ended());
            promise!(self, JobIsKept, is_kept, "{id} was acknowledged, and is lost");
            taken.push((*numbers.start(), *numbers.end(), id));
        }
        let plain = node.holding().filter(|record| record.attempt.is_none() && record.origin == Origin::Request);
        taken.extend(plain.map(|record| (record.number(), record.number(), &record.id)));
        taken.sort_unstable();
        for pair in taken.windows(2) {
            promise!(self, NumberIsUnique, pair[0].1 < pair[1].0, "a number is used twice: {pair:?}");
        }
        Ok(())
    }

    pub(super) fn run_of(&self, record: &Record) -> Option<&Run> {
        self.world.runs.iter().rfind(|run| run.record.id == record.id && run.record.created_at == record.created_at)
    }

    pub(super) fn check_starts(&mut self) -> Result<(), String> {
        let runs = &self.world.runs;
        for place in std::mem::replace(&mut self.jobs.checked_runs, runs.len())..runs.len() {
            let record = &runs[place].record;
            let id = &record.id;
            let is_first =
                runs[..place].iter().all(|it| (&it.record.id, it.record.created_at) != (id, record.created_at));
            promise!(self, AttemptStartsOnce, is_first, "the command of {id} has run twice");
            if record.submitted().is_some() {
                promise!(self, StartIsSynced, runs[place].was_synced, "a power cut would have {id} run again");
                self.check_rerun(record, runs.get(self.jobs.first_run_of_store..place).unwrap_or_default())?;
                self.check_not_cancelled(record)?;
            }
        }
        Ok(())
    }
}

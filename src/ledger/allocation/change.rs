//! Changes to a queued or running allocation, and signals.

use std::time::Duration;

use super::{Allocations, Stage, wrong_state};
use crate::ledger::{Caller, Failure, Task};
use crate::model::{
    AllocationId, Blocker, Code, Extension, GpuId, JobChange, Measured, Origin, Phase, Recipients, Record, Refusal,
    SignalName, State,
};

impl Allocations<'_> {
    /// The request stays as it was made, so that it can still be repeated.
    pub(in crate::ledger) fn change(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        time_limit: Option<Duration>,
        priority: Option<i32>,
    ) {
        self.note_extension(id, caller, time_limit);
        self.apply_change(id, JobChange { time_limit, priority, may_raise_priority: true, ..JobChange::default() });
        self.answer_change(id);
    }

    /// For a change that has been checked, and is about to be applied.
    pub(in crate::ledger) fn note_extension(
        &mut self,
        id: &AllocationId,
        caller: &Caller,
        time_limit: Option<Duration>,
    ) {
        let at = self.now.wall;
        self.records.update(id, |record| {
            if let Some((from, to)) = record.time_limit.zip(time_limit).filter(|(from, to)| to > from) {
                record.note_extension(Extension { at, by: caller.owner.to_string(), from, to });
            }
        });
    }

    /// One that has ended meanwhile stays as it was.
    pub(in crate::ledger) fn apply_change(&mut self, id: &AllocationId, change: JobChange) {
        self.records.update(id, |record| {
            if record.phase() != Phase::Released {
                change.apply_to(record);
            }
        });
    }

    pub(in crate::ledger) fn apply_job_changes(&mut self, id: &AllocationId, changes: Vec<(u32, JobChange)>) {
        self.records.update(id, |record| {
            for (number, change) in changes {
                if record.phase() != Phase::Released && number > record.last_change() {
                    record.apply_job_change(number, change);
                }
            }
        });
    }

    /// Of a queued allocation, and only if its blocker is still `old`.
    pub(in crate::ledger) fn replace_blocker(
        &mut self,
        id: &AllocationId,
        old: Option<&Blocker>,
        new: Option<Blocker>,
    ) {
        self.records.update(id, |record| {
            if record.phase() == Phase::Queued && record.blocker() == old {
                record.state = State::queued(new);
            }
        });
    }

    pub(in crate::ledger) fn earmark(&mut self, id: &AllocationId, gpus: Vec<GpuId>) {
        self.records.update(id, |record| {
            if let State::Queued { earmarked, .. } = &mut record.state {
                *earmarked = gpus;
            }
        });
    }

    /// Queues a job's next attempt, behind all who wait.
    pub(in crate::ledger) fn queue_attempt(&mut self, previous: &AllocationId, mut next: Record) {
        self.records.update(previous, |record| {
            if let Some(attempt) = &mut record.attempt {
                attempt.next = Some(next.id.clone());
            }
        });
        next.serial = self.records.last_number() + 1;
        super::deadlines::restart_lease(&mut next, self.now);
        self.open(next);
    }

    pub(in crate::ledger) fn set_measured(&mut self, id: &AllocationId, measured: Measured) {
        if self.records.set_measured(id, measured) {
            self.storage.save_record(id);
        }
    }

    /// Has it sent as an event, although its record is the same.
    pub(in crate::ledger) fn announce(&mut self, id: &AllocationId) {
        self.records.touch(id);
    }

    /// Those who wait for a GPU follow it to its new id.
    pub(in crate::ledger) fn rename_wanted(&mut self, old: &GpuId, new: &GpuId) {
        self.records.update_all(|record| {
            if !record.is_fenced() {
                record.wanted.iter_mut().flatten().filter(|id| *id == old).for_each(|id| *id = new.clone());
            }
        });
    }

    /// Gives each grant its GPU's present index and nodes.
    pub(in crate::ledger) fn follow_gpus(&mut self) {
        let inventory = self.inventory;
        for id in self.records.gpu_holders().cloned().collect::<Vec<_>>() {
            self.records.update_resources(&id, |held| held.gpus.iter_mut().for_each(|grant| inventory.refresh(grant)));
        }
    }

    pub(in crate::ledger) fn signal(
        &mut self,
        record: &Record,
        caller: &Caller,
        signal: SignalName,
        to: Recipients,
    ) -> Result<(), Refusal> {
        if record.origin == Origin::Adopted {
            caller.may_administer("signal the processes of an adopted cgroup")?;
        }
        if !matches!(record.public_phase(), Phase::Active | Phase::Releasing) {
            return Err(wrong_state(record, "signalled"));
        }
        self.start_task(&record.id, Stage::Signalling, Task::Signal(signal, to));
        Ok(())
    }

    pub(super) fn on_signal_sent(&mut self, id: &AllocationId, sent: Result<(), Failure>) {
        match sent {
            Ok(()) => self.answer(id, false),
            Err(cause) => self.refuse(id, Code::EnforcementFailed.because(cause)),
        }
    }
}

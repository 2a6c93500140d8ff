//! Releasing: watching cgroups until they are empty, ending their processes, and freeing their GPUs.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::core::Core;
use super::{Agent, Caller, failed, monitor, now};
use crate::fence;
use crate::model::{AllocationId, Cgroup, Gpu, Phase, Record, Refusal, ReleaseReason};
use crate::process::{self, launch};

const SHORTEST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);
const WITNESS_PAUSE: Duration = Duration::from_millis(50);

/// An allocation that ends when its processes do.
struct Watch {
    due: Instant,
    pause: Duration,
    /// One of its processes. While that exists, the cgroup need not be read.
    witness: Option<u32>,
    terminated: bool,
    killing: bool,
}

#[derive(Default)]
pub(super) struct Watches {
    all: HashMap<AllocationId, Watch>,
    next: Option<Instant>,
}

impl Watches {
    pub(super) fn next_sweep(&self) -> Option<Instant> {
        self.next
    }

    /// Starts, refreshes or ends the watch on a record that has changed.
    pub(super) fn update(&mut self, id: &AllocationId, record: Option<&Record>) {
        if record.is_some_and(Record::ends_with_processes) {
            let watch = self.of(id);
            (watch.witness, watch.pause) = (None, SHORTEST_PAUSE);
            self.later(id, None);
        } else {
            self.all.remove(id);
        }
    }

    fn of(&mut self, id: &AllocationId) -> &mut Watch {
        let new =
            || Watch { due: Instant::now(), pause: SHORTEST_PAUSE, witness: None, terminated: false, killing: false };
        self.all.entry(id.clone()).or_insert_with(new)
    }

    fn later(&mut self, id: &AllocationId, witness: Option<u32>) {
        let watch = self.of(id);
        watch.witness = witness;
        watch.due = Instant::now() + if witness.is_some() { WITNESS_PAUSE } else { watch.pause };
        watch.pause = if witness.is_some() { SHORTEST_PAUSE } else { (watch.pause * 2).min(LONGEST_PAUSE) };
        let due = watch.due;
        self.next = Some(self.next.map_or(due, |next| next.min(due)));
    }
}

impl Agent {
    /// With a `grace`, ends its processes. Waits for the release timeout at most.
    pub(crate) async fn release(
        &self,
        caller: Caller,
        id: AllocationId,
        grace: Option<Duration>,
    ) -> Result<Arc<Record>, Refusal> {
        let record = self
            .ask_about(id, move |core, id, reply| {
                let outcome = core.managed(&caller, id).and_then(|record| {
                    if let Some(cgroup) = record.cgroup.as_ref().filter(|_| grace.is_some() && record.holds()) {
                        process::check_all_touchable(&fence::occupants(cgroup).map_err(failed)?.pids)?;
                    }
                    core.ledger.release(id, ReleaseReason::Requested, grace, now());
                    core.look(id);
                    core.record(id)
                });
                core.answer(reply, outcome);
            })
            .await?;
        match record.phase {
            Phase::Released => Ok(record),
            _ => self.wait(&record.id, Phase::Released, self.settings.cgroups.release_timeout()).await,
        }
    }
}

impl Core {
    pub(super) fn sweep(&mut self) {
        let began = Instant::now();
        if self.watches.next.is_none_or(|next| next > began) {
            return;
        }
        let mut due = Vec::new();
        for (id, watch) in &mut self.watches.all {
            match watch.witness {
                Some(pid) if process::exists(pid) => watch.due = began + WITNESS_PAUSE,
                None if watch.due > began => {}
                _ => due.push(id.clone()),
            }
        }
        due.iter().for_each(|id| self.look(id));
        // However many there are, sweeping takes a tenth of the owner's time at most.
        let earliest = Instant::now() + began.elapsed() * 9;
        self.watches.next = self.watches.all.values().map(|watch| watch.due.max(earliest)).min();
    }

    /// Looks at once at those that hold GPUs. Returns one whose GPUs are about to be free.
    pub(super) fn look_at_holders(&mut self) -> Option<AllocationId> {
        let stock = self.ledger.stock().clone();
        let holders = stock.cards.iter().flat_map(|card| self.ledger.holders(card));
        let watched: Vec<AllocationId> =
            holders.map(|(id, _)| id).filter(|id| self.watches.all.contains_key(id)).cloned().collect();
        watched.iter().for_each(|id| self.look(id));
        watched.into_iter().rfind(|id| {
            self.busy.contains_key(id) && self.record(id).is_ok_and(|record| record.phase == Phase::Releasing)
        })
    }

    /// Takes an allocation as far towards released as its processes allow.
    pub(super) fn look(&mut self, id: &AllocationId) {
        let Some(record) = self.ledger.record(id).filter(|record| record.ends_with_processes()).cloned() else {
            return self.watches.update(id, None);
        };
        self.watches.later(id, None);
        if self.busy.contains_key(id) {
            return;
        }
        let Some(cgroup) = &record.cgroup else {
            match record.members.iter().find(|member| process::is_alive(member.process)) {
                Some(member) => self.watches.later(id, Some(member.process.pid)),
                None => self.ledger.release(id, ReleaseReason::Exited, None, now()),
            }
            return;
        };
        let outcome = self.look_inside(&record, cgroup);
        self.report(format_args!("/{id}"), "release_failed", outcome);
    }

    fn look_inside(&mut self, record: &Record, cgroup: &Cgroup) -> Result<()> {
        let id = &record.id;
        if !fence::is_there(&cgroup.path) {
            // If it has only been renamed, its GPUs must be taken again before they are freed.
            self.meet_strangers(false)?;
        }
        let occupants = fence::occupants(cgroup)?;
        if occupants.any {
            if record.phase == Phase::Releasing {
                return self.end_processes(record, cgroup);
            }
            if record.request.release_when_empty {
                self.ledger.note_processes(id);
            }
            if let Some(pid) = occupants.pids.first() {
                self.watches.later(id, Some(*pid));
            }
            return Ok(());
        }
        if record.phase == Phase::Active {
            let has_run = record.launch.as_ref().is_some_and(|launched| launch::has_started(&launched.folder));
            if !(has_run || (record.request.release_when_empty && record.had_processes)) {
                return Ok(());
            }
            self.ledger.release(id, ReleaseReason::Exited, None, now());
        }
        if !self.watches.of(id).killing && fence::remove(cgroup)? {
            self.free(record);
        }
        Ok(())
    }

    fn end_processes(&mut self, record: &Record, cgroup: &Cgroup) -> Result<()> {
        let Some(kill) = record.kill else { return Ok(()) };
        let watch = self.watches.of(&record.id);
        if kill.at > now().uptime {
            return if std::mem::replace(&mut watch.terminated, true) { Ok(()) } else { fence::terminate(cgroup) };
        }
        if !std::mem::replace(&mut watch.killing, true) {
            let (id, cgroup) = (record.id.clone(), cgroup.clone());
            self.killer.run(
                move |_| fence::kill(&cgroup),
                move |core, killed| {
                    core.watches.of(&id).killing = false;
                    core.watches.later(&id, None);
                    core.report(format_args!("/{id}"), "kill_failed", killed);
                },
            );
        }
        Ok(())
    }

    /// Its cgroup is gone. A process that left it may still be on a GPU, so the driver is asked first.
    fn free(&mut self, record: &Record) {
        let id = record.id.clone();
        let exit_code = record.launch.as_ref().and_then(|launched| launch::exit_code(&launched.folder));
        if let Some(cgroup) = record.cgroup.clone().filter(|cgroup| !cgroup.attached.is_empty()) {
            self.ledger.set_cgroup(&id, Cgroup { attached: Vec::new(), ..cgroup });
        }
        if record.gpus.is_empty() || !self.agent.hardware.can_ask() {
            return self.ledger.finish_release(&id, exit_code, now());
        }
        let gpus: Vec<Gpu> = self
            .inventory
            .gpus
            .iter()
            .filter(|gpu| record.gpus.iter().any(|grant| grant.id == gpu.id))
            .cloned()
            .collect();
        self.busy.insert(id.clone(), Vec::new());
        self.asker.run(
            move |agent| monitor::attribute(agent, &agent.hardware.ask(&gpus)),
            move |core, users| {
                core.asked.extend(users.keys().map(|id| (id.clone(), Instant::now())));
                core.ledger.observe_users(users);
                core.ledger.finish_release(&id, exit_code, now());
                core.idle(&id);
            },
        );
    }
}

//! Releasing: watching cgroups until they are empty, ending their processes, and freeing their GPUs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::core::Core;
use super::{Agent, Caller, failed, monitor, now};
use crate::fence;
use crate::model::{AllocationId, Cgroup, Gpu, Phase, Record, Refusal, ReleaseReason};
use crate::process::{self, launch};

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
        let due = self.watches.due(began);
        if !due.is_empty() {
            due.iter().for_each(|id| self.look(id));
            self.watches.rest_after(began.elapsed());
        }
    }

    /// Looks at once at those that hold GPUs. Returns one whose GPUs are about to be free.
    pub(super) fn look_at_holders(&mut self) -> Option<AllocationId> {
        let stock = self.ledger.stock().clone();
        let holders = stock.cards.iter().flat_map(|card| self.ledger.holders(card));
        let watched: Vec<AllocationId> = holders.map(|(id, _)| id).filter(|id| self.watches.has(id)).cloned().collect();
        watched.iter().for_each(|id| self.look(id));
        watched.into_iter().rfind(|id| {
            self.busy.contains_key(id) && self.record(id).is_ok_and(|record| record.phase == Phase::Releasing)
        })
    }

    /// Takes an allocation as far towards released as its processes allow.
    pub(super) fn look(&mut self, id: &AllocationId) {
        let Some(record) = self.ledger.record(id).filter(|record| record.ends_with_processes()).cloned() else {
            return self.watches.end(id);
        };
        self.watches.later(id);
        if self.busy.contains_key(id) {
            return;
        }
        let Some(cgroup) = &record.cgroup else {
            match record.waiters().find(|waiter| process::is_alive(*waiter)) {
                Some(waiter) => self.watches.after(id, waiter.pid, &self.agent),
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
        let is_killing = self.watches.of(id).killing;
        if record.phase == Phase::Releasing
            && !is_killing
            && self.nothing_has_escaped(record)
            && self.agent.fence.remove_if_bare(cgroup)?
        {
            self.free(record);
            return Ok(());
        }
        let occupants = fence::occupants(cgroup)?;
        if occupants.any {
            if record.phase == Phase::Releasing {
                self.watches.of(id).escapes.ruled_out = false;
                return self.end_processes(record, cgroup);
            }
            if record.request.release_when_empty {
                self.ledger.note_processes(id);
            }
            if let Some(pid) = occupants.pids.first() {
                self.watches.after(id, *pid, &self.agent);
            }
            return Ok(());
        }
        if occupants.unsure {
            return Ok(());
        }
        if record.phase == Phase::Active {
            let has_run = record.launch.as_ref().is_some_and(|launched| launch::has_started(&launched.folder));
            let is_untied = record.tie.is_some_and(|tie| !process::is_alive(tie));
            if !(has_run || is_untied || (record.request.release_when_empty && record.had_processes)) {
                // Unless a process that comes and goes would end it too, only the tie needs watching.
                if let Some(tie) = record.tie.filter(|_| !record.request.release_when_empty && record.launch.is_none())
                {
                    self.watches.after(id, tie.pid, &self.agent);
                }
                return Ok(());
            }
            self.ledger.release(id, ReleaseReason::Exited, None, now());
        }
        if is_killing {
            return Ok(());
        }
        if !self.nothing_has_escaped(record) {
            self.wait_for_escaped(record);
        } else if fence::remove(cgroup)? {
            self.free(record);
        }
        Ok(())
    }

    fn end_processes(&mut self, record: &Record, cgroup: &Cgroup) -> Result<()> {
        let Some(kill) = record.kill else { return Ok(()) };
        let watch = self.watches.of(&record.id);
        if kill.at > now().uptime {
            if std::mem::replace(&mut watch.terminated, true) {
                return Ok(());
            }
            self.terminate_escaped(record);
            return fence::terminate(cgroup);
        }
        if !std::mem::replace(&mut watch.killing, true) {
            let (id, cgroup) = (record.id.clone(), cgroup.clone());
            self.killer.run(
                move |_| fence::kill(&cgroup),
                move |core, killed| {
                    core.watches.of(&id).killing = false;
                    core.watches.soon(&id);
                    core.report(format_args!("/{id}"), "kill_failed", killed);
                },
            );
        }
        Ok(())
    }

    /// Its cgroup is gone. Somebody else may be on one of its GPUs, so the driver is asked first.
    fn free(&mut self, record: &Record) {
        let id = record.id.clone();
        let exit_code = record.launch.as_ref().and_then(|launched| launch::exit_code(&launched.folder));
        if let Some(cgroup) = record.cgroup.clone().filter(|cgroup| !cgroup.attached.is_empty()) {
            self.ledger.set_cgroup(&id, Cgroup { attached: Vec::new(), ..cgroup });
        }
        if record.gpus.is_empty() || !self.agent.hardware.can_ask() {
            return self.ledger.finish_release(&id, exit_code, now());
        }
        // A card may be held under an id that it no longer has.
        let cards = self.ledger.stock().cards.iter().filter(|card| self.ledger.holders(card).any(|(by, _)| *by == id));
        let gpus: Vec<Gpu> = cards.map(|card| card.gpu.clone()).collect();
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

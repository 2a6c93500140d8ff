//! What must happen once nothing fails any more.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::Simulation;
use super::checks::promise;
use crate::ledger::tests::kernel::{LOGINS, gpu};
use crate::ledger::tests::world::{GPUS, root};
use crate::ledger::*;
use crate::model::*;

/// Longer than the longest pause between two checks of a fault.
const PATIENCE: Duration = Duration::from_secs(6);

impl Simulation {
    /// Neither the agent nor its disk fails from here on, and the ledger has heard of all that has happened.
    fn calm_down(&mut self) -> Result<(), String> {
        let world = &mut self.world;
        (world.failing, world.crash_after, world.store.is_full, world.store.cannot_sync) = (None, None, false, false);
        world.settle();
        world.inbox.push_back(world.inspection());
        world.pass_with_readings(1);
        self.check()
    }

    /// While nothing goes wrong, whoever others are ended for does start.
    pub(super) fn ask_calmly(&mut self, name: u16, request: Request) -> Result<(), String> {
        self.calm_down()?;
        let is_ended_for_another =
            |record: &&Arc<Record>| matches!(record.cause(), Some(Cause::Idle | Cause::Preempted));
        let before = self.world.store.saved.records.clone();
        let request = Request { queue: true, preemptible: false, ..request };
        self.ask(1, format!("calm{name}").parse().unwrap(), request.into(), false);
        self.world.pass_with_readings(2);
        let mut waiters = BTreeSet::new();
        for _ in 0..100 {
            self.check()?;
            let ended = self.world.store.saved.records.values().filter(is_ended_for_another);
            for ended in ended.filter(|it| before.get(&it.id).is_none_or(|old| old.phase() < Phase::Releasing)) {
                let detail = ended.release_detail().unwrap_or_default();
                let named = detail.split_once(", and ").and_then(|(_, rest)| rest.split(' ').next());
                waiters.extend(named.map(|id| id.parse::<AllocationId>().unwrap()));
            }
            if self.world.ledger.node().records().all(|record| record.earmarked().is_empty()) {
                break;
            }
            self.world.pass_with_readings(1);
        }
        for waiter in waiters.iter().filter_map(|id| self.record(id)) {
            let has_given_up = waiter.release_reason() == Some(ReleaseReason::LeaseExpired);
            let has_had_turn = self.has_been_granted(waiter);
            promise!(self, RoomIsUsed, has_had_turn || has_given_up, "jobs were ended in vain for {}", waiter.id);
        }
        Ok(())
    }

    /// Once all is well again and the jobs end, the whole queue is served, and nothing is left.
    pub(super) fn check_that_all_ends(&mut self) -> Result<(), String> {
        self.begin_step();
        self.calm_down()?;
        self.lift_all_limits()?;
        if !self.world.missing_homes.is_empty() {
            self.serve_queue()?;
            let is_at_fault = |it: &Record| it.submitted().is_some_and(|it| self.world.missing_homes.contains(&it.uid));
            let waiting = Vec::from_iter(self.stuck().filter(|it| !is_at_fault(it)).map(|it| &it.id));
            promise!(self, FaultHoldsUpNobodyElse, waiting.is_empty(), "these wait for another's fault: {waiting:?}");
            self.world.missing_homes.clear();
        }
        self.serve_queue()?;
        let stuck = Vec::from_iter(self.stuck().map(|record| (&record.id, record.phase(), record.blocker())));
        let unanswered = self.told.unanswered_calls();
        promise!(self, EverythingEnds, stuck.is_empty() && unanswered.is_empty(), "{stuck:?}, {unanswered:?}");
        let (node, synced) = (self.world.ledger.node(), self.world.store.synced());
        for id in self.jobs.acknowledged.keys() {
            let is_its = |record: &&Arc<Record>| record.attempt.as_ref().is_some_and(|attempt| attempt.job == *id);
            let waits = node.records().filter(is_its).any(|record| record.phase() == Phase::Queued);
            promise!(self, JobHasEnded, synced.jobs[id].end.is_some() || waits, "{id} has neither an end nor a record");
            self.check_notice_is_sent(&self.job(id).unwrap())?;
        }
        let left = Vec::from_iter(
            self.world.kernel.folders.values().filter_map(|it| it.fence.as_ref().and(it.label.as_ref())),
        );
        promise!(self, NothingIsLeft, left.is_empty(), "these have left their cgroups behind: {left:?}");
        Ok(())
    }

    fn lift_all_limits(&mut self) -> Result<(), String> {
        self.reload(Policy { max_gpus: None, overrides: Vec::new(), ..self.world.limits.clone() });
        self.reserve(None, None);
        self.world.set_clock(Default::default());
        for id in Vec::from_iter(self.world.ledger.node().jobs().numbered(0..=u64::MAX).map(|job| job.id().clone())) {
            self.call(root(), id, Command::Update(None, JobChange { is_held: Some(false), ..JobChange::default() }));
        }
        self.check()?;
        let world = &mut self.world;
        world.kernel.conditions.clear();
        world.kernel.gpus = (0..GPUS).map(gpu).collect();
        world.settle();
        for gpu in [None].into_iter().chain((0..GPUS).map(|gpu| Some(gpu.to_string()))) {
            let ticket = world.ticket();
            world.handle(Event::Cordon(CordonRequest { ticket, caller: root(), gpu, cordon: None }));
            world.settle();
        }
        self.check()
    }

    /// Lets each command exit, and gives back each other allocation, until no more start.
    fn serve_queue(&mut self) -> Result<(), String> {
        for _ in 0..200 {
            let world = &mut self.world;
            for (pid, process) in world.kernel.processes.clone() {
                let is_a_jobs =
                    process.cgroup != Path::new(LOGINS) || process.job.is_some() || process.supervisor.is_some();
                if is_a_jobs && !world.is_supervisor(pid) {
                    world.end_process(pid, None);
                }
            }
            let round = world.round(None);
            world.inbox.extend([Event::GpusPolled(round), world.inspection()]);
            world.pass(Duration::from_millis(250));
            if world.ledger.node().holding().next().is_none() && self.stuck().next().is_some() {
                self.world.pass(PATIENCE);
            }
            self.check()?;
            let held =
                Vec::from_iter(self.world.ledger.node().holding().map(|it| (it.id.clone(), it.submitted().is_some())));
            if held.is_empty() {
                break;
            }
            for (id, _) in held.into_iter().filter(|(_, is_submitted)| !is_submitted) {
                self.call(root(), id, Command::Release { grace: None, reason: None });
            }
        }
        Ok(())
    }

    /// The live records, less those that wait for a GPU which the host no longer has, or for another live one.
    fn stuck(&self) -> impl Iterator<Item = &Record> {
        let node = self.world.ledger.node();
        let is_live = move |id: &AllocationId| {
            node.public_record(id).is_some_and(|it| it.phase() != Phase::Released)
                || node.jobs().get(id).is_some_and(|job| job.end.is_none())
                || node.records().any(|it| it.phase() != Phase::Released && super::member_of(&it.id) == *id)
        };
        let live = node.records().filter(|it| it.phase() != Phase::Released && node.forgotten_gpu(it).is_none());
        live.filter(move |it| !node.jobs().of(it).is_some_and(|job| job.waits_for.iter().any(is_live))).map(|it| &**it)
    }
}

//! What each step does to the model.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jiff::SignedDuration;

use super::limits::GROUP;
use super::steps::{By, Control, Step, Submit, What};
use super::{Loss, Simulation, member_of};
use crate::ledger::tests::commands::SIGTERM;
use crate::ledger::tests::kernel::{HIERARCHY, LOGINS, gpu, node};
use crate::ledger::tests::world::{Ask, attach, launch, root, scheduler, submission, user};
use crate::ledger::*;
use crate::model::*;

const USERS: usize = 3;

/// A request as it was sent, so that it can be repeated.
#[derive(Clone)]
pub(super) struct Sent {
    caller: usize,
    id: AllocationId,
    ask: Ask,
    is_submit: bool,
}

/// The users come first, and two of them are in the group.
fn caller(number: usize) -> Caller {
    let uid = 1000 + number as u32;
    match number {
        0 | 1 => Caller { owner: Owner::user(uid, &format!("user{uid}"), vec![GROUP]), ..user(uid) },
        2 => user(uid),
        3 => scheduler(),
        _ => root(),
    }
}

impl By {
    fn caller(self, owner: usize) -> Caller {
        match self {
            Self::Root => root(),
            Self::Owner => caller(owner),
            Self::Stranger => caller((owner + 1) % USERS),
        }
    }
}

fn pick<T>(items: impl IntoIterator<Item = T>, number: usize) -> Option<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    (!items.is_empty()).then(|| items.swap_remove(number % items.len()))
}

fn service(number: u8) -> String {
    format!("/cgroup/system/{number}")
}

impl Simulation {
    pub(super) fn ask(&mut self, by: usize, id: AllocationId, ask: Ask, is_submit: bool) {
        let new = self.world.new_request(ask.clone());
        self.sent.push(Sent { caller: by, id: id.clone(), ask, is_submit });
        self.jobs.note_request(&id);
        self.call(caller(by), id, if is_submit { Command::Submit(new) } else { Command::Allocate(new) });
    }

    pub(super) fn call(&mut self, caller: Caller, id: AllocationId, command: Command) {
        let call = Call { ticket: self.world.ticket(), caller, id, command };
        self.told.note_call(&call);
        self.control.note_call(&call);
        self.world.handle(Event::Call(call));
    }

    /// A live allocation, or one of the last requests or of their members, each with its owner's number as a caller.
    fn target(&self, number: usize) -> Option<(AllocationId, usize)> {
        let live = self.world.ledger.node().records().filter(|it| it.is_public() && it.phase() != Phase::Released);
        let owner = |record: &Record| (0..=USERS).find(|it| caller(*it).owns(record)).unwrap_or(USERS + 1);
        let mut all = Vec::from_iter(live.map(|record| (record.id.clone(), owner(record))));
        for Sent { caller, id, ask, .. } in self.sent.iter().rev().take(6) {
            let indexes = ask.indexes.iter().flat_map(|indexes| indexes.as_slice().iter().rev().take(2));
            all.extend(indexes.flat_map(|index| [member_id(id, *index).unwrap(), id.clone()]).map(|id| (id, *caller)));
            all.push((id.clone(), *caller));
        }
        pick(all, number)
    }

    fn submit(&mut self, submit: Submit) {
        let Submit { name, user, program, mut request, indexes, max_running, after, same_id_as, as_allocation, .. } =
            submit;
        let taken = same_id_as.and_then(|number| self.target(number)).map(|(id, _)| id);
        let id = taken.filter(|id| self.is_taken_for_good(id)).unwrap_or(format!("batch{name}").parse().unwrap());
        for (number, condition) in after {
            let is_alike =
                |sent: &&Sent| sent.ask.indexes.is_some() && sent.ask.indexes == indexes.and_then(|it| it.parse().ok());
            let other = match condition {
                Condition::EachSucceeded => pick(self.sent.iter().filter(is_alike), number).map(|sent| sent.id.clone()),
                _ => self.target(number).map(|(id, _)| id),
            };
            match condition {
                Condition::Succeeded => request.after.extend(other),
                Condition::Ended => request.terms.after_any.extend(other),
                Condition::Failed => request.terms.after_failed.extend(other),
                Condition::EachSucceeded => request.terms.after_each.extend(other),
            }
        }
        let now = self.world.now.wall - self.world.clock_error;
        request.terms.begin = submit.begins_in_seconds.map(|seconds| now + Duration::from_secs(seconds));
        request.array = indexes.map(|_| Array { id: id.to_string(), max_running });
        // So that it is no repeat of the request that has the id.
        request.name = Some(name.to_string());
        let (uid, indexes) = (1000 + user as u32, indexes.map(|text| text.parse().unwrap()));
        self.ask(user, id, Ask { uid, indexes, ..submission(program, request) }, !as_allocation);
    }

    fn is_taken_for_good(&self, id: &AllocationId) -> bool {
        let array = split_member_id(id).map(|(array, _)| array);
        self.jobs.acknowledged.contains_key(array.as_ref().unwrap_or(id))
    }

    fn call_about_target(&mut self, target: usize, by: By, what: What) {
        let Some((id, owner)) = self.target(target) else { return };
        let command = match what {
            What::Cancel { grace_seconds } => {
                Command::Cancel { grace: Duration::from_secs(grace_seconds), reason: None }
            }
            What::Release { grace_seconds } => {
                Command::Release { grace: grace_seconds.map(Duration::from_secs), reason: None }
            }
            What::TimeLimit { seconds } => {
                Command::Change { time_limit: Some(Duration::from_secs(seconds)), priority: None }
            }
            What::Priority(priority) => Command::Change { time_limit: None, priority: Some(priority) },
            What::Signal => Command::Signal("USR1".parse().unwrap(), Recipients::All),
            What::Renew => Command::Renew,
        };
        self.call(by.caller(owner), id, command);
    }

    /// As the agent does it: a requeue is followed by one for each later job that it may have let down.
    fn control_target(&mut self, target: usize, by: By, what: Control) {
        let Some((member, owner)) = self.target(target).map(|(id, owner)| (member_of(&id), owner)) else { return };
        let (id, index) = split_member_id(&member).map_or((member, None), |(array, index)| (array, Some(index)));
        let Some(job) = self.job(&id).filter(|job| job.template.submitted().is_some()) else { return };
        let command = match what {
            Control::Hold(is_held) => {
                Command::Update(index, JobChange { is_held: Some(is_held), ..Default::default() })
            }
            Control::Update { seconds, priority } => {
                let time_limit = seconds.map(Duration::from_secs);
                Command::Update(index, JobChange { time_limit, priority, ..Default::default() })
            }
            Control::Requeue { scope, hold } => {
                Command::Requeue(RequeueCall { job: Arc::new(job), index, scope, hold })
            }
        };
        self.call(by.caller(owner), id, command);
        if matches!(what, Control::Requeue { .. }) {
            let all = self.jobs.acknowledged.keys().filter_map(|id| self.job(id));
            let mut let_down = Vec::from_iter(all.filter(|job| job.outcomes.contains_key(&Outcome::NotStarted)));
            let_down
                .retain(|job| job.template.submitted().is_some() && job.template.request.dependencies().count() > 0);
            let_down.sort_by_key(Job::number);
            for job in let_down.into_iter().map(Arc::new) {
                let (id, scope) = (job.id().clone(), RequeueScope::LetDown);
                self.call(root(), id, Command::Requeue(RequeueCall { job, index: None, scope, hold: false }));
            }
        }
    }

    pub(super) fn reload(&mut self, limits: Policy) {
        self.step.ends_idle |= limits.idle.releases;
        (self.world.limits, self.limits.last_reload) = (limits.clone(), self.world.ticket().0);
        self.world.handle(Event::PolicyChanged(limits));
    }

    /// `None` removes it.
    pub(super) fn reserve(&mut self, request: Option<ReservationRequest>, uid: Option<u32>) {
        let is_removal = request.is_none();
        let ticket = self.world.reserve("kept", request, uid);
        self.limits.last_reload = ticket.0;
        match self.world.replies.remove(&ticket) {
            Some(Ok(Answer::Reservation { reservation, .. })) if !is_removal => {
                self.limits.reservation = Some(*reservation);
                self.limits.is_reservation_dated_right = self.world.clock_error.is_zero();
            }
            Some(Err(_)) => {}
            _ => self.limits.reservation = None,
        }
    }

    fn call_about(&mut self, number: usize, command: Command) {
        let live = self.world.ledger.node().records().filter(|it| it.is_public() && it.phase() != Phase::Released);
        if let Some(id) = pick(live, number).map(|record| record.id.clone()) {
            self.call(root(), id, command);
        }
    }

    /// A process of a job, as opposed to one that is still being moved into it.
    fn job_process(&self, number: usize) -> Option<u32> {
        let node = self.world.ledger.node();
        let is_in_job = |cgroup: &PathBuf| {
            node.allocation_at(std::slice::from_ref(cgroup)).is_some_and(|id| node.record(id).unwrap().is_fenced())
        };
        pick(
            self.world
                .kernel
                .processes
                .iter()
                .filter(|(pid, process)| is_in_job(&process.cgroup) && !self.world.is_supervisor(**pid)),
            number,
        )
        .map(|(pid, _)| *pid)
    }

    pub(super) fn act(&mut self, step: Step) {
        match step {
            Step::Allocate { name, caller: by, mut request, with_process, tied, after } => {
                request.after.extend(after.and_then(|number| self.target(number)).map(|(id, _)| id));
                let mut spawn = || self.world.kernel.spawn(caller(by).owner.uid().unwrap_or(1000), LOGINS);
                request.pids.extend(with_process.then(&mut spawn));
                request.tied_to_pid = tied.then(spawn);
                self.ask(by, format!("job{name}").parse().unwrap(), Ask::from(*request), false);
            }
            Step::Submit(submit) => self.submit(*submit),
            Step::Call { target, by, what } => self.call_about_target(target, by, what),
            Step::Control { target, by, what } => self.control_target(target, by, what),
            Step::Reserve { gpus, seconds, for_user } => {
                let [from, until] = [1, 1 + seconds].map(|it| self.world.now.plus(Duration::from_secs(it)).wall);
                let request =
                    ReservationRequest { gpu_count: Some(gpus), from: Some(from), until, ..Default::default() };
                self.reserve((gpus > 0).then_some(request), for_user.then_some(1000));
            }
            Step::Reload { is_fair, backfill, max_gpus, group_gpus, max_seconds, ends_idle } => {
                let (after, old) = (ends_idle.then_some(Duration::from_secs(1)), self.world.limits.clone());
                let idle = IdlePolicy { after, releases: ends_idle, ..old.idle.clone() };
                let group = Override { name: "lab".into(), is_group: true, number: Some(GROUP), ..Override::default() };
                let overrides = vec![Override { total_gpus: group_gpus, ..group }];
                let max_time = max_seconds.map(Duration::from_secs);
                self.reload(Policy { is_fair, backfill, max_gpus, max_time, overrides, idle, ..old });
            }
            Step::Drain(gpu) => {
                let drain =
                    Some(Drain { at: self.world.now.wall, grace: Some(Duration::from_secs(1)), by: "root".into() });
                let (ticket, cordon) = (self.world.ticket(), Some(Cordon { reason: None, drain }));
                self.step.drains = true;
                self.world.handle(Event::Cordon(CordonRequest {
                    ticket,
                    caller: root(),
                    gpu: Some(gpu.to_string()),
                    cordon,
                }));
            }
            Step::Repeat(number) => {
                if let Some(Sent { caller, id, ask, is_submit }) = pick(self.sent.iter().rev().take(8), number).cloned()
                {
                    self.ask(caller, id, ask, is_submit);
                }
            }
            Step::Join(number) => {
                let pid = self.world.kernel.spawn(1000, LOGINS);
                self.call_about(number, Command::Join(self.world.kernel.candidate(pid)));
            }
            Step::Attach { allocation, service: number } => {
                self.world.kernel.make(service(number));
                // A process that enters, opens a GPU and leaves, all between two steps of a release, is beyond this model.
                let node = self.world.ledger.node();
                let holder = node.allocation_at(&[service(number).into()]).and_then(|id| node.record(id));
                if holder.is_none_or(|holder| holder.phase() == Phase::Active) {
                    self.world.kernel.spawn(1000, service(number));
                }
                self.call_about(allocation, attach(&service(number)));
            }
            Step::Launch(number) => self.call_about(number, launch("same")),
            Step::Cordon { gpu, on } => {
                let (ticket, gpu) = (self.world.ticket(), gpu.map(|gpu| gpu.to_string()));
                let cordon = on.then_some(Cordon::default());
                self.world.handle(Event::Cordon(CordonRequest { ticket, caller: root(), gpu, cordon }));
            }
            step => self.happen(step),
        }
    }

    fn happen(&mut self, step: Step) {
        match step {
            Step::OpenGpus { process, mib } => {
                self.job_process(process).into_iter().for_each(|pid| self.world.open_gpus(pid, mib))
            }
            Step::Fork { process, ignores_sigterm } => {
                let Some(parent) = pick(self.world.kernel.processes.values(), process).cloned() else { return };
                // An escaped process that forks and exits just as it is searched for is beyond this model.
                if parent.cgroup != Path::new(LOGINS) {
                    let pid = self.world.kernel.spawn(parent.uid, &parent.cgroup);
                    let child = self.world.kernel.processes.get_mut(&pid).unwrap();
                    (child.ignores_sigterm, child.supervisor) = (ignores_sigterm, parent.supervisor);
                }
            }
            Step::Exit(number) => {
                if let Some(pid) = pick(self.world.kernel.processes.keys(), number).copied() {
                    self.world.end_process(pid, None);
                }
                self.world.notice_exits();
            }
            Step::Finish(number) => self.finish_command(number),
            Step::KillForMemory(number) => {
                if let Some(pid) = self.job_process(number) {
                    self.world.kill_for_memory(pid);
                    self.world.notice_exits();
                }
            }
            Step::UseGpu { gpu, percent } => {
                self.world.kernel.utilization.remove(&node(gpu));
                self.world.kernel.utilization.extend(percent.map(|percent| (node(gpu), percent)));
            }
            Step::Escape(number) => {
                let process = self.job_process(number).and_then(|pid| self.world.kernel.processes.get_mut(&pid));
                process.into_iter().for_each(|process| process.cgroup = LOGINS.into());
            }
            Step::Damage { cgroup, how } => self.damage(cgroup, how),
            Step::RestartService(number) => {
                let path = PathBuf::from(service(number));
                self.world.kernel.processes.retain(|_, process| process.cgroup != path);
                self.world.kernel.remove(&path);
                self.world.kernel.make(&path);
                self.world.notice_exits();
            }
            Step::ForeignJob(name) => self.start_foreign_job(name),
            Step::Fault { gpu, lasts } => {
                let faults = if lasts { &mut self.world.kernel.conditions } else { &mut self.world.kernel.faults };
                faults.insert(node(gpu), Fault { detail: "it is broken".into(), remedy: Remedy::Reset });
            }
            Step::Recover(gpu) => drop(self.world.kernel.conditions.remove(&node(gpu))),
            Step::Replug { gpu: slot, renamed } => {
                let gpus = &mut self.world.kernel.gpus;
                if gpus.extract_if(.., |gpu| gpu.devices[0] == node(slot)).count() == 0 || renamed {
                    let id = if renamed { GpuId::new(format!("GPU-other-{slot}")) } else { gpu(slot).id };
                    gpus.push(Gpu { id, ..gpu(slot) });
                    gpus.sort_by_key(|gpu| gpu.pci_address);
                }
            }
            step => self.run_agent(step),
        }
    }

    fn finish_command(&mut self, number: usize) {
        let running = self.world.runs.iter().filter(|run| self.world.kernel.processes.contains_key(&run.pid));
        if let Some(pid) = pick(running, number).map(|run| run.pid) {
            self.world.end_process(pid, None);
            self.world.notice_exits();
        }
    }

    /// The next inspection, which comes at once, has to put it right.
    fn damage(&mut self, number: usize, how: u8) {
        let fenced = self.world.ledger.node().records().filter(|it| it.is_fenced() && it.origin == Origin::Request);
        let Some((id, Cgroup { path, attached, .. })) =
            pick(fenced, number).map(|it| (it.id.clone(), it.cgroup().unwrap().clone()))
        else {
            return;
        };
        match (how, self.world.kernel.folders.get_mut(&path)) {
            (0, Some(folder)) => folder.fence = None,
            (1, Some(folder)) => folder.label = None,
            // Without a cgroup and a store, nothing is left of an allocation whose processes are elsewhere.
            _ if attached.is_empty()
                && self.world.kernel.processes.values().all(|process| process.job.as_ref() != Some(&id)) =>
            {
                self.told.removed.extend(self.world.kernel.remove(&path).then_some(id));
            }
            _ => {}
        }
        (self.world.failing, self.world.crash_after) = (None, None);
        self.world.handle(self.world.inspection());
    }

    /// It is done while the agent is down, since a running one could grant that GPU before it notices.
    fn start_foreign_job(&mut self, name: u16) {
        let (node, kernel) = (self.world.ledger.node(), &self.world.kernel);
        let is_free = |known: &&KnownGpu| !node.is_held(known) && !known.missing && kernel.gpus.contains(&known.gpu);
        let is_stored = !self.world.store.is_full && self.world.ledger.storage.is_working();
        let Some(known) = node.inventory().gpus.iter().find(is_free).filter(|_| is_stored).cloned() else { return };
        self.world.crash();
        let path = Path::new(HIERARCHY).join(format!("foreign{name}"));
        if !self.world.kernel.folders.contains_key(&path) {
            self.world.kernel.make(&path).fence = Some(known.gpu.devices.into_iter().collect());
            self.world.kernel.spawn(0, path);
        }
    }

    fn run_agent(&mut self, step: Step) {
        let world = &mut self.world;
        match step {
            Step::DoSlow(number) if !world.slow.is_empty() => world.do_slow(number % world.slow.len()),
            Step::DoSlow(_) | Step::Deliver => {
                let event = world.inbox.pop_front().unwrap_or(Event::Tick);
                world.handle(event);
            }
            Step::Poll if world.has_round_pending() => {}
            Step::Poll => {
                let round = world.round(None);
                world.inbox.push_back(Event::GpusPolled(round));
            }
            Step::Inspect => world.inbox.push_back(world.inspection()),
            Step::Pass { milliseconds } => world.pass(Duration::from_millis(milliseconds)),
            Step::Stall { seconds } => world.now = world.now.plus(Duration::from_secs(seconds)),
            step => self.go_wrong(step),
        }
    }

    fn go_wrong(&mut self, step: Step) {
        let world = &mut self.world;
        match step {
            Step::FailNextEffect => world.failing = Some(""),
            Step::DiskFull(is_full) => world.store.is_full = is_full,
            Step::SyncsFail(fail) => world.store.cannot_sync = fail,
            Step::MissingHome(user) => world.missing_homes = user.iter().map(|it| 1000 + (it % USERS) as u32).collect(),
            Step::SetClock { error_minutes } => {
                self.control.has_clock_been_set |= error_minutes != 0;
                world.set_clock(SignedDuration::from_mins(error_minutes));
            }
            Step::CrashAfter { effects } => world.crash_after = Some(effects),
            Step::Outage { seconds, finish } => {
                world.crash();
                world.now = world.now.plus(Duration::from_millis(500));
                self.finish_command(finish);
                self.world.now = self.world.now.plus(Duration::from_secs(seconds));
            }
            Step::LoseStore => {
                world.lose_store();
                // Nothing is left of an allocation whose own cgroup is gone too.
                let is_kept =
                    |job: &AllocationId| world.kernel.folders.contains_key(&Path::new(HIERARCHY).join(job.as_str()));
                world.kernel.processes.retain(|_, process| process.job.as_ref().is_none_or(is_kept));
                self.step.loss = Some(Loss::Store);
                self.forget_all_usage();
            }
            Step::Shutdown { .. } => {
                world.crash();
                let pids = Vec::from_iter(world.kernel.processes.keys().copied());
                world.send_to_all(&pids, SIGTERM);
                self.take_host_down(0);
            }
            Step::PowerCut { writes, marks } => {
                if marks > 0 {
                    world.lose_launch_marks(marks);
                }
                self.take_host_down(writes);
            }
            _ => unreachable!("it is another kind of step"),
        }
    }

    fn take_host_down(&mut self, lost_writes: usize) {
        self.reboots.push(self.world.true_time());
        self.world.cut_power(lost_writes);
        (self.step.reboots, self.step.loss) = (true, (lost_writes > 0).then_some(Loss::Writes));
        self.note_reboot();
        self.end_holds_at_reboot();
    }
}

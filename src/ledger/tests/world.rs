//! A host with a ledger on it, and the driver loop that connects the two.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jiff::{SignedDuration, Timestamp};

use super::commands::Run;
use super::kernel::{HIERARCHY, Kernel, LOGINS, gpu};
use super::store::Store;
use crate::ledger::{Notice, *};
use crate::model::*;

pub(super) const GPUS: u32 = 4;
pub(super) const GRACE: Duration = Duration::from_secs(10);

/// Faults to plant, to show that the simulation finds them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    FreesBeforeEmpty,
    OverlooksEscapes,
    WritesNoLabels,
    StoresNoQueue,
    /// A repeated launch starts its command again.
    LaunchesTwice,
    /// A save comes after the other effects of its event.
    StoresLast,
    /// A sync is answered, and not done.
    NeverSyncs,
    /// The same only for a grant from the queue, so that its command starts before the attempt is on the disk.
    StartsBeforeSync,
    /// The same only for a cancel or another change to a job.
    AnswersBeforeSync,
    /// A command that has saved its work on SIGTERM counts as having exited by itself.
    JudgesByExitCode,
}

/// A grant at its first step.
pub(super) struct Granting {
    pub record: Arc<Record>,
    pub node: NodeState,
    pub limits: Policy,
    pub at: Now,
    pub true_time: Duration,
}

pub(super) struct World {
    pub ledger: Ledger,
    pub kernel: Kernel,
    pub store: Store,
    pub now: Now,
    /// By how much the wall clock is ahead.
    pub clock_error: SignedDuration,
    pub settings: Settings,
    pub limits: Policy,
    /// The users whose jobs a fault of the host keeps from starting.
    pub missing_homes: BTreeSet<u32>,
    /// Each launch's folder, and what its supervisor has noted, once that has started the command.
    pub launch_folders: BTreeMap<PathBuf, Option<CommandReport>>,
    /// Slow effects that are still to be done.
    pub slow: Vec<Effect>,
    /// What those that are done have sent.
    pub inbox: VecDeque<Event>,
    pub watched: BTreeMap<AllocationId, u32>,
    pub replies: BTreeMap<Ticket, Result<Answer, Refusal>>,
    pub runs: Vec<Run>,
    /// Each allocation whose processes were signalled, as it was then, whether with SIGKILL, and when.
    pub signalled: Vec<(Record, bool, Now)>,
    /// Each allocation whose cgroup was to be removed outside a shutdown, and what the store had of it then.
    pub removals: Vec<(Record, Option<Arc<Record>>)>,
    /// Each allocation that was sent the signal before its time limit, and when.
    pub early_signals: Vec<(AllocationId, Now)>,
    /// `grantings` and `announced` are kept.
    pub is_recorded: bool,
    pub grantings: Vec<Granting>,
    /// Each state of a record that readers could see, with the true time.
    pub announced: Vec<(Arc<Record>, Duration)>,
    /// Those whose label could not be written the last time.
    pub stale_labels: BTreeSet<AllocationId>,
    /// A save or a sync has failed, and no save has worked since.
    pub is_store_behind: bool,
    /// What has been written to the jobs' terminals and logs.
    pub told: Vec<String>,
    /// The next effect of this name fails. An empty name is that of any.
    pub failing: Option<&'static str>,
    /// The agent dies after so many more effects.
    pub crash_after: Option<u32>,
    pub is_down: bool,
    /// The agent has been told since its start that the host is going down.
    pub is_shutting_down: bool,
    pub bug: Option<Bug>,
    /// Each effect is printed as it is carried out.
    pub is_traced: bool,
    last_ticket: u64,
}

impl World {
    /// With its agent started.
    pub(super) fn new() -> Self {
        let cgroups = CgroupLayout {
            version: CgroupVersion::V2,
            mock: false,
            hierarchy: HIERARCHY.into(),
            trackers: Vec::new(),
            cpu: None,
            caps_cpu: false,
            memory: None,
            pids: None,
            guards: vec![LOGINS.into()],
        };
        let gpus = GpuSettings { enabled: true, exclude: Vec::new(), include: Vec::new(), limit: None };
        let settings = Settings {
            boot_id: "first".into(),
            cpus: 8.0,
            memory_mib: 1024,
            grace: GRACE,
            poll_interval: Duration::from_secs(1),
            launch_enabled: Some(true),
            gpus,
            cgroups,
        };
        let idle = IdlePolicy { below_percent: 5, ..IdlePolicy::default() };
        let limits = Policy { min_uid: 1000, half_life: Duration::from_secs(3600), idle, ..Policy::default() };
        let mut world = Self {
            ledger: Ledger::new(settings.clone(), limits.clone(), Now::default()),
            kernel: Kernel::default(),
            store: Store::default(),
            now: Now::default(),
            settings,
            limits,
            missing_homes: BTreeSet::new(),
            launch_folders: BTreeMap::new(),
            slow: Vec::new(),
            inbox: VecDeque::new(),
            watched: BTreeMap::new(),
            replies: BTreeMap::new(),
            runs: Vec::new(),
            signalled: Vec::new(),
            removals: Vec::new(),
            early_signals: Vec::new(),
            told: Vec::new(),
            clock_error: SignedDuration::ZERO,
            is_recorded: false,
            grantings: Vec::new(),
            announced: Vec::new(),
            stale_labels: BTreeSet::new(),
            is_store_behind: false,
            failing: None,
            crash_after: None,
            is_down: true,
            is_shutting_down: false,
            bug: None,
            is_traced: false,
            last_ticket: 0,
        };
        world.kernel.gpus = (0..GPUS).map(gpu).collect();
        world.kernel.make(LOGINS);
        world.start();
        world
    }

    /// Since 1970. It goes on through reboots, and nobody can set it.
    pub(super) fn true_time(&self) -> Duration {
        (self.now.wall - self.clock_error).duration_since(Timestamp::UNIX_EPOCH).unsigned_abs()
    }

    pub(super) fn set_clock(&mut self, error: SignedDuration) {
        self.now.wall += error - std::mem::replace(&mut self.clock_error, error);
    }

    /// `kill -9`.
    pub(super) fn crash(&mut self) {
        (self.is_down, self.is_shutting_down, self.crash_after) = (true, false, None);
        self.store.close();
        self.slow.clear();
        self.inbox.clear();
        self.watched.clear();
    }

    pub(super) fn start(&mut self) {
        assert!(self.is_down);
        (self.ledger, self.is_down) = (Ledger::new(self.settings.clone(), self.limits.clone(), self.now), false);
        let round = self.round(None);
        self.handle(Event::Started(round));
    }

    /// Takes the host down. It comes back with no process or cgroup, and without an agent.
    pub(super) fn reboot(&mut self) {
        self.cut_power(0);
    }

    /// The same, with the loss of up to so many writes to the store.
    pub(super) fn cut_power(&mut self, writes: usize) {
        self.crash();
        self.store.lose_writes(writes);
        self.kernel.processes.clear();
        self.kernel.folders.retain(|path, _| path == LOGINS);
        self.settings.boot_id += "+";
        self.now = Now { uptime: Duration::ZERO, ..self.now.plus(Duration::from_secs(30)) };
    }

    /// The state folder has been deleted.
    pub(super) fn lose_store(&mut self) {
        self.crash();
        self.store = Store::default();
        self.lose_launch_marks(3);
    }

    /// As the driver loop does it. Replies go out at the end, unless the agent dies first.
    pub(super) fn handle(&mut self, event: Event) {
        let (mut events, mut replies, mut changed) = (VecDeque::from([event]), Vec::new(), BTreeSet::new());
        for count in 0.. {
            let Some(event) = events.pop_front().filter(|_| !self.is_down) else { break };
            assert!(count < 100_000, "the ledger does not come to rest");
            self.now = self.now.plus(Duration::from_micros(1));
            self.is_store_behind |= matches!(event, Event::Synced(_, Err(_)));
            self.is_shutting_down |= matches!(event, Event::ShuttingDown);
            let mut effects = self.ledger.apply(event, self.now);
            if self.bug == Some(Bug::StoresLast) {
                effects.sort_by_key(|it| matches!(it, Effect::Store(StoreEffect::Label(_) | StoreEffect::Save(_))));
            }
            for effect in effects {
                match effect {
                    Effect::Publish(Notice::Reply(ticket, reply)) => replies.push((ticket, reply)),
                    Effect::Publish(Notice::Abort(cause)) => panic!("the agent does not start: {cause}"),
                    Effect::Publish(Notice::Changed(id, _)) if self.is_recorded => drop(changed.insert(id)),
                    Effect::Publish(_) => {}
                    _ if self.crash_after == Some(0) => return self.crash(),
                    effect if is_slow(&effect) => {
                        if is_sync(&effect) {
                            self.store.begin_sync();
                        }
                        self.slow.push(effect);
                    }
                    effect => {
                        self.crash_after = self.crash_after.map(|left| left - 1);
                        events.extend(self.carry_out(effect));
                    }
                }
            }
        }
        let (node, at) = (self.ledger.node(), self.true_time());
        self.announced.extend(changed.iter().filter_map(|id| node.record(id)).map(|record| (record.clone(), at)));
        for (ticket, reply) in replies {
            assert!(self.replies.insert(ticket, reply).is_none(), "a call has had two replies");
        }
    }

    fn carry_out(&mut self, effect: Effect) -> Option<Event> {
        if self.is_traced {
            println!("      {:.160}", summary(&effect));
        }
        if let Effect::Task(record, Task::Check) = &effect
            && self.is_recorded
        {
            let (node, limits) = (self.ledger.node().clone(), self.limits.clone());
            self.grantings.push(Granting {
                record: record.clone(),
                node,
                limits,
                at: self.now,
                true_time: self.true_time(),
            });
        }
        match effect {
            Effect::Task(record, task) => Some(Event::Done(record.id.clone(), self.run_task(&record, task))),
            Effect::Host(effect) => self.run_on_host(effect),
            Effect::Store(effect) => self.run_on_store(effect),
            Effect::Publish(_) => None,
        }
    }

    /// Does one of the slow effects. The ledger hears of it later.
    pub(super) fn do_slow(&mut self, place: usize) {
        // Syncs end in the order in which they were asked for.
        let place = self.slow.iter().position(is_sync).filter(|_| is_sync(&self.slow[place])).unwrap_or(place);
        // One thread makes all rounds, and waits for each to be applied.
        let is_poll = |effect: &Effect| matches!(effect, Effect::Host(HostEffect::PollGpus { .. }));
        if !(is_poll(&self.slow[place]) && self.has_round_pending()) {
            let effect = self.slow.remove(place);
            let outcome = self.carry_out(effect);
            self.inbox.extend(outcome);
        }
    }

    pub(super) fn has_round_pending(&self) -> bool {
        self.inbox.iter().any(|event| matches!(event, Event::GpusPolled(_)))
    }

    /// Sends word of the watched processes that have ended.
    pub(super) fn notice_exits(&mut self) {
        let ended = self.watched.extract_if(.., |_, pid| !self.kernel.processes.contains_key(pid));
        self.inbox.extend(ended.map(|(id, pid)| Event::ProcessEnded(id, pid)));
    }

    /// Runs until nothing more happens without time passing.
    pub(super) fn settle(&mut self) {
        while !self.is_down {
            self.notice_exits();
            if let Some(event) = self.inbox.pop_front() {
                self.handle(event);
            } else if !self.slow.is_empty() {
                self.do_slow(0);
            } else if self.ledger.next_tick().is_some_and(|at| at <= self.now.uptime) {
                self.handle(Event::Tick);
            } else {
                return;
            }
        }
    }

    /// Lets time pass, with every tick on time.
    pub(super) fn pass(&mut self, span: Duration) {
        let end = self.now.uptime + span;
        self.settle();
        while let Some(at) = self.ledger.next_tick().filter(|at| *at <= end && !self.is_down) {
            self.now = self.now.plus(at.saturating_sub(self.now.uptime));
            self.settle();
        }
        self.now = self.now.plus(end.saturating_sub(self.now.uptime));
    }

    pub(super) fn round(&mut self, uncordon: Option<Ticket>) -> Box<GpuRound> {
        let report = self.kernel.report(&self.kernel.gpus);
        self.kernel.faults.clear();
        Box::new(GpuRound { began: self.now.uptime, discovery: self.kernel.discovery(), report, uncordon })
    }

    /// Lets time pass, with a round of readings at the end of each second.
    pub(super) fn pass_with_readings(&mut self, seconds: u64) {
        for _ in 0..seconds {
            self.pass(Duration::from_secs(1));
            let round = self.round(None);
            self.handle(Event::GpusPolled(round));
            self.settle();
        }
    }

    /// With everything suspect.
    pub(super) fn inspection(&self) -> Event {
        let allocations = self.ledger.node().records().map(|record| record.id.clone()).collect();
        Event::Inspected(Differences { allocations, guards: vec![LOGINS.into()], hierarchy: true })
    }

    pub(super) fn ticket(&mut self) -> Ticket {
        self.last_ticket += 1;
        Ticket(self.last_ticket)
    }

    /// Makes a reservation, maybe for one user, or with `None` removes it.
    pub(super) fn reserve(&mut self, name: &str, request: Option<ReservationRequest>, uid: Option<u32>) -> Ticket {
        let (ticket, uids) = (self.ticket(), Vec::from_iter(uid));
        let wanted = request.map(|request| {
            (Reservation { request, gpus: Vec::new(), from: self.now.wall, uids, gids: Vec::new() }, None)
        });
        self.handle(Event::Reservation(Box::new(ReservationCall {
            ticket,
            caller: root(),
            id: name.parse().unwrap(),
            wanted,
        })));
        ticket
    }

    /// As `PUT /v1/allocations/{id}` sends it.
    pub(super) fn application(&self, ask: impl Into<Ask>) -> Command {
        Command::Allocate(self.new_request(ask.into()))
    }

    pub(super) fn new_request(&self, Ask { request, program, uid, indexes }: Ask) -> Arc<NewRequest> {
        let find = || {
            let members = request.pids.iter().map(|pid| self.kernel.candidate(*pid)).collect::<Result<_, _>>()?;
            let tie = request.tied_to_pid.map(|pid| self.kernel.candidate(pid)).transpose()?;
            Ok(NamedProcesses { caller_cgroups: Vec::new(), members, tie })
        };
        Arc::new(NewRequest {
            gpu_names: request.gpu_ids.clone(),
            processes: find(),
            command: None,
            launch: program.map(|program| order(program, uid)),
            indexes,
            request,
        })
    }
}

/// What a caller sends to get an allocation or to queue a job.
#[derive(Clone, Debug)]
pub(super) struct Ask {
    pub request: Request,
    /// One of those in `commands`.
    pub program: Option<&'static str>,
    /// The one that the program runs as.
    pub uid: u32,
    pub indexes: Option<Indexes>,
}

impl From<Request> for Ask {
    fn from(request: Request) -> Self {
        Self { request, program: None, uid: 1000, indexes: None }
    }
}

fn summary(effect: &Effect) -> String {
    match effect {
        Effect::Task(record, task) => format!("{} ({}): {task:?}", record.id, record.phase()),
        Effect::Store(StoreEffect::Label(record)) => format!("{} ({}): Label", record.id, record.phase()),
        Effect::Store(StoreEffect::Save(batch)) => {
            let Batch { records, jobs, .. } = &**batch;
            format!(
                "Save {:?}, jobs {:?}",
                Vec::from_iter(records.iter().map(|(id, it)| (id.as_str(), it.as_ref().map(|it| it.phase())))),
                Vec::from_iter(jobs.iter().map(|(id, it)| (id.as_str(), it.is_some())))
            )
        }
        Effect::Host(HostEffect::Repair(record)) => format!("{} ({}): Repair", record.id, record.phase()),
        Effect::Host(HostEffect::CheckLaunch(record, fault)) => format!("{}: CheckLaunch({fault})", record.id),
        other => format!("{other:?}"),
    }
}

fn is_sync(effect: &Effect) -> bool {
    matches!(effect, Effect::Store(StoreEffect::Sync(_)))
}

fn is_slow(effect: &Effect) -> bool {
    match effect {
        Effect::Task(record, Task::JoinMembers) => !record.members.is_empty(),
        Effect::Task(_, task) => {
            use Task::*;
            matches!(task, Join(_) | Launch { .. } | FindEscaped | AskDriver(_) | LimitGpuMemory)
                || matches!(task, Signal(..) | Tell(_) | Terminate | Kill)
        }
        Effect::Host(effect) => {
            matches!(effect, HostEffect::PollGpus { .. } | HostEffect::CheckLaunch(..) | HostEffect::RepairGpuMemory(_))
        }
        Effect::Store(_) | Effect::Publish(_) => is_sync(effect),
    }
}

pub(super) fn root() -> Caller {
    Caller { owner: Owner::user(0, "root", Vec::new()), role: Role::Admin, pid: None }
}

pub(super) fn user(uid: u32) -> Caller {
    Caller { owner: Owner::user(uid, &format!("user{uid}"), Vec::new()), role: Role::User, pid: None }
}

pub(super) fn scheduler() -> Caller {
    Caller { owner: Owner::Client("scheduler".into()), role: Role::Schedule, pid: None }
}

fn order(program: &str, uid: u32) -> LaunchOrder {
    let launch = Arc::new(Launch::new(vec![program.into()], format!("user{uid}")));
    LaunchOrder { launch, digest: program.into(), uid }
}

pub(super) fn launch(program: &str) -> Command {
    Command::Launch(order(program, 1000))
}

pub(super) fn submission(program: &'static str, request: Request) -> Ask {
    Ask { program: Some(program), ..Request { queue: true, ..request }.into() }
}

pub(super) fn attach(path: &str) -> Command {
    Command::Attach { name: path.into(), path: path.into() }
}

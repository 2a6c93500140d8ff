//! The owner's loop: take a job, settle what follows from it, publish, and only then answer.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::persist::Keeper;
use super::watches::Watches;
use super::{Agent, Caller, Change, Mirror, Snapshot, mirror, now, unknown};
use crate::ledger::Ledger;
use crate::model::{AllocationId, GpuId, Inventory, Readings, Record, Refusal, Warning};

pub(super) type Job = Box<dyn FnOnce(&mut Core) + Send>;
pub(super) type Reply<T> = oneshot::Sender<Result<T, Refusal>>;

/// While a deadline is set, the owner wakes this often, so that it notices having been stopped.
const PULSE: Duration = Duration::from_millis(250);
const STALL: Duration = Duration::from_millis(750);

pub(super) struct Core {
    pub agent: Agent,
    pub ledger: Ledger,
    pub inventory: Arc<Inventory>,
    pub readings: Arc<Readings>,
    /// When the driver was last asked about a GPU outside the rounds of readings.
    pub asked: BTreeMap<GpuId, Instant>,
    pub keeper: Keeper,
    pub watches: Watches,
    pub mirror: Option<Box<dyn Mirror>>,
    /// Moves one process at a time, so that none can join two allocations at once.
    pub mover: Worker,
    pub killer: Worker,
    /// Searches for processes that have left a job with its GPU open.
    pub searcher: Worker,
    pub asker: Worker,
    pub cleaner: Worker,
    /// The allocations that a slow step is under way on, and the jobs that wait for it.
    pub busy: HashMap<AllocationId, Vec<Job>>,
    /// What is wrong now, by what it is wrong with.
    pub troubles: BTreeMap<String, Warning>,
    /// Events that the next snapshot will come with.
    pub changes: Vec<Change>,
    pub repairs: u64,
    /// The host is going down, so nothing more is granted.
    pub shutting_down: bool,
    /// What waits for the next snapshot: answers, and what need not hold them up.
    sequels: Vec<Box<dyn FnOnce() + Send>>,
    /// The uptime at which it last looked at the deadlines, if there were any.
    awake: Option<Duration>,
}

impl Core {
    pub(super) fn new(agent: Agent, mirror: Option<Box<dyn Mirror>>) -> Self {
        let snapshot = agent.snapshot();
        Self {
            ledger: snapshot.ledger.clone(),
            inventory: snapshot.inventory.clone(),
            readings: Arc::default(),
            asked: BTreeMap::new(),
            keeper: Keeper::default(),
            watches: Watches::default(),
            mirror,
            mover: Worker::new("mover", &agent),
            killer: Worker::new("killer", &agent),
            searcher: Worker::new("escape-search", &agent),
            asker: Worker::new("asker", &agent),
            cleaner: Worker::new("cleaner", &agent),
            busy: HashMap::new(),
            troubles: BTreeMap::new(),
            changes: Vec::new(),
            repairs: 0,
            shutting_down: false,
            sequels: Vec::new(),
            awake: None,
            agent,
        }
    }

    pub(super) fn run(mut self, jobs: &mpsc::Receiver<Job>) {
        loop {
            let deadline = self.ledger.next_deadline().map(|at| at.saturating_sub(now().uptime).min(PULSE));
            let sweep = self.watches.next_sweep().map(|at| at.saturating_duration_since(Instant::now()));
            if let Ok(job) = jobs.recv_timeout(deadline.into_iter().chain(sweep).min().unwrap_or(Duration::MAX)) {
                job(&mut self);
            }
            self.settle();
        }
    }

    pub(super) fn settle(&mut self) {
        let now = now();
        if self.awake.is_some_and(|then| now.uptime.saturating_sub(then) > STALL) {
            self.ledger.restart_leases(now);
        }
        self.ledger.follow_clock(now);
        self.ledger.expire(now);
        self.sweep();
        self.promote();
        self.awake = self.ledger.next_deadline().map(|_| now.uptime);
        self.commit();
        self.publish();
        self.sequels.drain(..).for_each(|sequel| sequel());
    }

    fn publish(&mut self) {
        let old = self.agent.snapshot();
        let standing = self.inventory.warnings.iter().chain(&self.agent.fence.warnings).chain(self.troubles.values());
        let mut new = Snapshot {
            ledger: self.ledger.clone(),
            inventory: self.inventory.clone(),
            readings: self.readings.clone(),
            warnings: standing.cloned().chain(self.ledger.warnings()).collect(),
            repairs: self.repairs,
            revision: old.revision,
        };
        if let Some(copy) = &mut self.mirror {
            mirror::advance(copy.as_mut(), &old, &new, &self.changes);
        }
        new.revision = self.agent.events.append(&old, &new, std::mem::take(&mut self.changes));
        // Those who wait care only for events.
        self.agent.snapshots.send_if_modified(|snapshot| {
            *snapshot = Arc::new(new);
            snapshot.revision != old.revision
        });
        self.afterwards(move || drop(old));
    }

    /// Answers once the snapshot shows what the answer says.
    pub(super) fn answer<T: Send + 'static>(&mut self, reply: Reply<T>, outcome: Result<T, Refusal>) {
        // The caller may have hung up; what it asked for stands.
        self.afterwards(move || drop(reply.send(outcome)));
    }

    /// Does something after the next snapshot, and after the answers given so far.
    pub(super) fn afterwards(&mut self, sequel: impl FnOnce() + Send + 'static) {
        self.sequels.push(Box::new(sequel));
    }

    pub(super) fn when_idle(&mut self, id: &AllocationId, job: Job) {
        match self.busy.get_mut(id) {
            Some(waiting) => waiting.push(job),
            None => job(self),
        }
    }

    /// Ends the slow step on an allocation.
    pub(super) fn idle(&mut self, id: &AllocationId) {
        for job in self.busy.remove(id).unwrap_or_default() {
            self.when_idle(id, job);
        }
    }

    /// A record, live or released.
    pub(super) fn record(&self, id: &AllocationId) -> Result<Arc<Record>, Refusal> {
        match self.ledger.record(id) {
            Some(record) => Ok(record.clone()),
            None => self.keeper.released(id)?.map(Arc::new).ok_or_else(|| unknown(id)),
        }
    }

    pub(super) fn managed(&self, caller: &Caller, id: &AllocationId) -> Result<Arc<Record>, Refusal> {
        caller.may_allocate()?;
        let record = self.record(id)?;
        caller.may_manage(&record)?;
        Ok(record)
    }

    /// Keeps a warning up for as long as something fails, and logs it once.
    pub(super) fn report<T>(&mut self, subject: impl ToString, code: &str, outcome: anyhow::Result<T>) -> Option<T> {
        match &outcome {
            Ok(_) if self.troubles.is_empty() => {}
            Ok(_) => drop(self.troubles.remove(&format!("{} {code}", subject.to_string()))),
            Err(error) => {
                let warning = Warning::new(code, format!("{error:#}"));
                if self.troubles.insert(format!("{} {code}", subject.to_string()), warning.clone()).as_ref()
                    != Some(&warning)
                {
                    tracing::error!(code, detail = ?warning.detail);
                }
            }
        }
        outcome.ok()
    }
}

type Work = Box<dyn FnOnce(&Agent) + Send>;

/// A thread that does slow work, one piece at a time.
pub(super) struct Worker(mpsc::Sender<Work>);

impl Worker {
    fn new(name: &str, agent: &Agent) -> Self {
        let (sender, pieces) = mpsc::channel::<Work>();
        let agent = agent.clone();
        spawn(name, move || pieces.into_iter().for_each(|work| work(&agent)));
        Self(sender)
    }

    /// Does `work` on the worker, and then `then` with its result on the owner.
    pub(super) fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Agent) -> T + Send + 'static,
        then: impl FnOnce(&mut Core, T) + Send + 'static,
    ) {
        let piece = move |agent: &Agent| {
            let result = work(agent);
            agent.tell(move |core| then(core, result));
        };
        self.0.send(Box::new(piece)).expect("a worker runs as long as the process");
    }
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().name(name.to_owned()).spawn(body).expect("the agent cannot run without its threads");
}

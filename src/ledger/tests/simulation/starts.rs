//! No promised start is delayed, and no later job passes an overdue one.
//!
//! These promises take months to come into play, and a restart or a fault may break the first. So they have a
//! simulation of their own, in which only users do things: ask, extend and give back.

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;

use crate::ledger::tests::world::{GPUS, World, root, user};
use crate::ledger::*;
use crate::model::*;

const HOUR: u64 = 3600;
const WEEK: Duration = Duration::from_secs(7 * 24 * HOUR);
/// The ledger takes a moment to see that an allocation is empty.
const SLACK: Duration = Duration::from_secs(1);

struct Asked {
    uid: u32,
    run_time: Duration,
    /// As the docs state it: a week, and one more for each job that it found waiting.
    due: Timestamp,
}

struct Calm {
    world: World,
    random: Rng,
    has_limits: bool,
    asked: BTreeMap<AllocationId, Asked>,
    /// Those that were waiting at the last check.
    waiting: Vec<AllocationId>,
    promise: Option<(AllocationId, Timestamp)>,
    promises_kept: u32,
    starts_beside_overdue: u32,
    extensions: [u32; 2],
}

impl Calm {
    fn new(seed: u64) -> Self {
        let (mut world, mut random) = (World::new(), Rng::with_seed(seed));
        let (is_fair, max_gpus) = (seed % 4 < 3, random.bool().then_some(3));
        let has_limits = seed.is_multiple_of(2);
        // A job that waits for its owner's limit holds up nobody else, overdue or not.
        let max_gpus = max_gpus.filter(|_| has_limits);
        world.limits = Policy { is_fair, backfill: true, max_gpus, half_life: WEEK, ..world.limits.clone() };
        world.handle(Event::PolicyChanged(world.limits.clone()));
        let (asked, waiting, promise, promises_kept, starts_beside_overdue, extensions) = Default::default();
        Self { world, random, has_limits, asked, waiting, promise, promises_kept, starts_beside_overdue, extensions }
    }

    fn call(&mut self, caller: Caller, id: &AllocationId, command: Command) -> bool {
        let ticket = self.world.ticket();
        self.world.handle(Event::Call(Call { ticket, caller, id: id.clone(), command }));
        self.world.settle();
        self.check();
        self.world.replies.remove(&ticket).is_some_and(|reply| reply.is_ok())
    }

    fn ask(&mut self) {
        let random = &mut self.random;
        let seconds = [HOUR, 30 * HOUR, 900 * HOUR][random.usize(..3)] * random.u64(1..=100) / 100;
        let request = Request {
            queue: true,
            time_limit_seconds: self.has_limits.then(|| seconds * random.u64(1..4) + 60),
            ..Request::gpus([1, 1, 1, 2, 3, GPUS][random.usize(..6)])
        };
        // Newcomers cost nothing, so only the bound keeps a stream of them from starving the others.
        let uid = 1000 + if random.bool() { random.u32(..2) } else { 2 + self.asked.len() as u32 };
        let id = format!("job{}", self.asked.len()).parse().unwrap();
        let due = self.world.now.plus(WEEK * (1 + self.world.ledger.node().queue_length() as u32)).wall;
        self.asked.insert(AllocationId::clone(&id), Asked { uid, run_time: Duration::from_secs(seconds), due });
        self.waiting.push(id.clone());
        self.call(user(uid), &id, self.world.application(request));
    }

    /// Somebody whose start is not the promised one asks for more time, and uses it.
    fn extend(&mut self) {
        let promised_to = self.promise.as_ref().map(|(id, _)| self.asked[id].uid);
        let running = self.world.ledger.node().holding().filter(|it| Some(self.asked[&it.id].uid) != promised_to);
        let running = Vec::from_iter(running.filter_map(|record| Some((record.id.clone(), record.time_limit?))));
        let Some((id, limit)) = self.random.choice(running) else { return };
        let more = Duration::from_secs(self.random.u64(1..200 * HOUR));
        let command = Command::Change { time_limit: Some(limit + more), priority: None };
        let is_allowed = self.call(user(self.asked[&id].uid), &id, command);
        self.extensions[usize::from(is_allowed)] += 1;
        if is_allowed {
            self.asked.get_mut(&id).unwrap().run_time += more;
        }
    }

    fn pass(&mut self, span: Duration) {
        let until = self.world.now.uptime + span;
        loop {
            let end = |it: &Record| Some((it.granted_at()?.uptime + self.asked[&it.id].run_time, it.id.clone()));
            let next = self.world.ledger.node().holding().filter_map(end).min().filter(|(end, _)| *end <= until);
            self.world.pass(next.as_ref().map_or(until, |(end, _)| *end).saturating_sub(self.world.now.uptime));
            let Some((_, id)) = next else { return };
            assert!(self.call(root(), &id, Command::Release { grace: None, reason: None }));
        }
    }

    fn check(&mut self) {
        let (node, now) = (self.world.ledger.node(), self.world.now);
        let is_waiting = |id: &AllocationId| node.record(id).is_some_and(|record| record.phase() == Phase::Queued);
        let serial = |id: &AllocationId| node.record(id).unwrap().serial;
        let is_new = |record: &&Record| self.waiting.contains(&record.id);
        for started in node.holding().filter(is_new).filter(|_| !self.has_limits) {
            for overdue in self.waiting.iter().filter(|id| is_waiting(id) && self.asked[*id].due <= now.wall) {
                self.starts_beside_overdue += 1;
                assert!(started.serial < serial(overdue), "{} has passed {overdue}, which is overdue", started.id);
            }
        }
        if let Some((id, promised)) = self.promise.take_if(|(id, _)| !is_waiting(id)) {
            let start = node.record(&id).and_then(|record| record.granted_at()).unwrap().wall;
            assert!(start <= promised + SLACK, "{id} was promised {promised}, and has started at {start}");
            self.promises_kept += 1;
        }
        if let (None, Some(id)) = (&self.promise, node.schedule.pinned()) {
            let latest = Forecast::new(node, now).outlook(node, node.record(id).unwrap(), true).starts.latest;
            self.promise = Some((id.clone(), latest.expect("a pinned job has a latest start")));
        }
        self.waiting = self.asked.keys().filter(|id| is_waiting(id)).cloned().collect();
    }
}

#[test]
fn no_promised_start_is_delayed_and_no_later_job_passes_an_overdue_one() {
    let mut applied = [0; 4];
    for seed in 0..std::env::var("GPUFENCE_SEEDS").map_or(16, |count| count.parse().unwrap()) {
        println!("seed {seed}");
        let mut calm = Calm::new(seed);
        for _ in 0..60 {
            calm.ask();
            calm.extend();
            let pause = Duration::from_secs(calm.random.u64(1..140 * HOUR));
            calm.pass(pause);
        }
        calm.pass(WEEK * 1000);
        assert!(calm.waiting.is_empty() && calm.promise.is_none(), "{:?} never start", calm.waiting);
        let counts = [calm.promises_kept, calm.starts_beside_overdue, calm.extensions[0], calm.extensions[1]];
        applied = std::array::from_fn(|place| applied[place] + counts[place]);
    }
    assert!(applied.iter().all(|count| *count >= 20), "the steps hardly ever lead to a check: {applied:?}");
}

//! Deterministic simulation: random steps on the model, with the contract's promises checked after each.
//!
//! `GPUFENCE_CRASHES` is the number of crashes to get through, and `GPUFENCE_SEED` the first seed.

mod actions;
mod checks;
mod control;
mod dependencies;
mod fences;
mod jobs;
mod limits;
mod outcomes;
mod progress;
mod queue;
mod reruns;
mod starts;
mod steps;
mod told;
mod usage;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::kernel::node;
use super::world::{Bug, World};
use crate::ledger::Event;
use crate::model::{AllocationId, Job, Record, split_member_id};
use checks::Counts;
use steps::Step;

const STEPS: usize = 200;
/// Each check has to be applied this often in a run of the default length.
const LEAST_APPLIED: u64 = 5;

struct Simulation {
    world: World,
    sent: Vec<actions::Sent>,
    step: StepInHand,
    told: told::Told,
    jobs: jobs::Jobs,
    control: control::Control,
    outcomes: outcomes::Outcomes,
    limits: limits::Limits,
    usage: usage::Usage,
    counts: Counts,
    crashes: u64,
    /// The true times at which the host has gone down.
    reboots: Vec<Duration>,
}

/// What may end allocations, or excuse a loss, in one step. It is found out anew for each.
#[derive(Default)]
struct StepInHand {
    drains: bool,
    ends_idle: bool,
    reboots: bool,
    loss: Option<Loss>,
}

/// What has gone with the agent, through no fault of its own. That excuses only what the store and labels now lack.
#[derive(Clone, Copy, PartialEq)]
enum Loss {
    /// Changes that a failing store has not taken, or that were not synced at a power cut.
    Writes,
    Store,
}

/// The id of the job or the member that this is an attempt of. Any other id is its own.
fn member_of(id: &AllocationId) -> AllocationId {
    id.as_str().split_once("-r").map_or_else(|| id.clone(), |(first, _)| first.parse().unwrap())
}

/// The id of the job or the array that this names a member or an attempt of.
fn job_of(id: &AllocationId) -> AllocationId {
    let member = member_of(id);
    split_member_id(&member).map_or(member, |(array, _)| array)
}

impl Simulation {
    fn new(bug: Option<Bug>, is_traced: bool) -> Self {
        let mut world = World::new();
        world.kernel.hard_limits.extend([0, 1].map(node));
        world.kernel.utilization.extend([1, 2].map(|gpu| (node(gpu), 0)));
        // Usage is stored by the hour, and one ends soon.
        world.pass(Duration::from_secs(2 * 3600 - 12));
        (world.bug, world.is_traced, world.is_recorded) = (bug, is_traced, true);
        let (sent, step, told, jobs, control, outcomes, limits, usage, counts, reboots) = Default::default();
        Self { world, sent, step, told, jobs, control, outcomes, limits, usage, counts, crashes: 0, reboots }
    }

    fn record(&self, id: &AllocationId) -> Option<&Arc<Record>> {
        self.world.ledger.node().record(id).or(self.world.store.saved.records.get(id))
    }

    /// With its members.
    fn job(&self, id: &AllocationId) -> Option<Job> {
        self.world.ledger.node().jobs().get(id).map(|job| Job::clone(job)).or_else(|| self.world.store.saved.job(id))
    }

    fn begin_step(&mut self) {
        let drains = self.world.ledger.node.inventory.drains().next().is_some();
        self.step = StepInHand { drains, ends_idle: self.world.limits.idle.releases, ..StepInHand::default() };
    }

    fn take(&mut self, step: &Step) -> Result<(), String> {
        self.begin_step();
        let (since, is_undisturbed) = (self.world.now.uptime, self.world.failing.is_none());
        match step.clone() {
            Step::AskCalmly { name, request } => self.ask_calmly(name, *request)?,
            Step::Shutdown { tells_agent: true, milliseconds } => {
                (self.step.reboots, self.world.crash_after) = (true, None);
                self.world.handle(Event::ShuttingDown);
                self.world.pass(Duration::from_millis(milliseconds));
                self.check()?;
                self.act(step.clone());
            }
            step => self.act(step),
        }
        if matches!(step, Step::Pass { .. }) && is_undisturbed && !self.world.is_down {
            self.check_deadlines(since)?;
        }
        while self.world.is_down {
            self.restart()?;
        }
        self.check()
    }

    fn restart(&mut self) -> Result<(), String> {
        self.crashes += 1;
        self.check_history()?;
        self.forget_refused_jobs();
        self.told.note_crash();
        let is_behind = std::mem::take(&mut self.world.is_store_behind);
        if let Some(loss) = self.step.loss.take().or(is_behind.then_some(Loss::Writes)) {
            self.forget_lost_records(loss);
            self.forget_lost_jobs(loss);
            self.forget_lost_orders(loss);
            self.forget_lost_job_ends();
            self.forget_lost_terms();
        }
        // A second crash may come during recovery.
        self.world.crash_after = self.crashes.is_multiple_of(5).then_some((self.crashes % 23) as u32);
        self.world.now = self.world.now.plus(Duration::from_millis(100));
        self.world.start();
        self.step.drains |= self.world.ledger.node.inventory.drains().next().is_some();
        Ok(())
    }

    /// The store and the labels have less of this allocation than callers have seen.
    fn note_loss_of(&mut self, id: &AllocationId) {
        self.jobs.doomed.remove(id);
        self.outcomes.lost_endings.insert(id.clone());
        self.forget_lost_usage(id);
    }

    /// All that has happened since the last call.
    fn check_history(&mut self) -> Result<(), String> {
        self.check_starts()?;
        self.check_grants()?;
        self.check_signals()?;
        self.check_removals()?;
        for (call, answer) in self.check_replies()? {
            self.check_answer_about_job(&call)?;
            self.check_order_is_synced(&call)?;
            self.note_answered_order(&call);
            self.check_terms(&call, &answer)?;
        }
        self.check_announcements()
    }

    fn check(&mut self) -> Result<(), String> {
        self.check_history()?;
        self.check_fences()?;
        self.check_owners_of_gpus()?;
        self.check_what_was_told()?;
        self.check_jobs_are_kept()?;
        self.check_job_ends()?;
        self.check_reservation_lasts()?;
        self.check_usage()?;
        self.check_queue()
    }
}

/// The number of crashes and how often each check was applied, or the promise that was broken.
fn run(steps: &[Step], bug: Option<Bug>) -> Result<(u64, Counts), String> {
    simulate(steps, bug, false)
}

fn simulate(steps: &[Step], bug: Option<Bug>, is_traced: bool) -> Result<(u64, Counts), String> {
    let mut simulation = Simulation::new(bug, is_traced);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        steps.iter().try_for_each(|step| {
            is_traced.then(|| println!("{}", describe(step)));
            simulation.take(step)
        })?;
        is_traced.then(|| println!("All is well from here on"));
        simulation.check_that_all_ends()
    }));
    outcome.unwrap_or_else(|_| Err("a panic".into())).map(|()| (simulation.crashes, simulation.counts))
}

/// Odd seeds are for a host that mostly runs batch jobs.
fn steps(seed: u64) -> Vec<Step> {
    let mut random = Rng::with_seed(seed);
    (0..STEPS).map(|_| Step::random(&mut random, seed % 2 == 1)).collect()
}

fn broken_check(steps: &[Step], bug: Option<Bug>) -> Option<String> {
    run(steps, bug).err()?.split(':').next().map(String::from)
}

/// Leaves out ever smaller runs of steps, for as long as the rest still fails the same check.
fn shrink(mut steps: Vec<Step>, bug: Option<Bug>) -> Vec<Step> {
    let (before, broken) = (steps.len(), broken_check(&steps, bug));
    for length in [64, 32, 16, 8, 4, 3, 2, 1] {
        let mut start = 0;
        while start < steps.len() {
            let fewer = [&steps[..start], &steps[steps.len().min(start + length)..]].concat();
            if broken_check(&fewer, bug) == broken { steps = fewer } else { start += length }
        }
    }
    if steps.len() < before { shrink(steps, bug) } else { steps }
}

/// Without the fields that are not set.
fn describe(step: &Step) -> String {
    regex_lite::Regex::new(r"\w+: (None|false|\[\]|\{\}),? |(continuations|retries): 0, ")
        .unwrap()
        .replace_all(&format!("{step:?}"), "")
        .into_owned()
}

#[test]
fn no_order_of_events_failures_and_crashes_breaks_a_promise() {
    let number = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (wanted, first) = (number("GPUFENCE_CRASHES", 1500), number("GPUFENCE_SEED", 0));
    let (mut crashes, mut seed, all) = (0, first, Counts::default());
    while crashes < wanted {
        let (more, counts) = run(&steps(seed), None).unwrap_or_else(|_| {
            let broken = simulate(&shrink(steps(seed), None), None, true).err().unwrap();
            panic!("with GPUFENCE_SEED={seed}, the steps above break {broken}")
        });
        counts.iter().for_each(|(check, count)| all.add(check, count));
        (crashes, seed) = (crashes + more, seed + 1);
    }
    println!("{all}{crashes} crashes in {} steps of {} seeds", (seed - first) * STEPS as u64, seed - first);
    let seldom = Vec::from_iter(all.iter().filter(|(_, count)| *count < LEAST_APPLIED));
    assert!(seldom.is_empty(), "the steps hardly ever lead to these checks: {seldom:?}");
}

#[test]
fn each_planted_bug_is_found_and_shrunk_to_a_few_steps() {
    use Bug::*;
    let of_fences = [FreesBeforeEmpty, OverlooksEscapes, WritesNoLabels, StoresNoQueue, StoresLast];
    for bug in
        of_fences.into_iter().chain([LaunchesTwice, NeverSyncs, StartsBeforeSync, AnswersBeforeSync, JudgesByExitCode])
    {
        let failing = (0..2000).map(steps).find(|steps| run(steps, Some(bug)).is_err());
        let fewest = shrink(failing.unwrap_or_else(|| panic!("{bug:?} is not found")), Some(bug));
        if run(&fewest, None).is_err() {
            panic!("without {bug:?}, the steps above break {}", simulate(&fewest, None, true).err().unwrap());
        }
        assert!(fewest.len() <= 20, "{bug:?}: {:#?}", Vec::from_iter(fewest.iter().map(describe)));
        println!("{bug:?}, in {} steps: {}", fewest.len(), run(&fewest, Some(bug)).err().unwrap());
    }
}

//! What callers, jobs, the hardware and bad luck can do, and how often. `actions` does it.

use fastrand::Rng;

use crate::ledger::RequeueScope;
use crate::ledger::tests::world::GPUS;
use crate::model::{Condition, EarlySignal, NoticeWhen, Request, Terms};

/// Each number picks one of whatever there is at the time, so a step still means something when others are left out.
#[derive(Clone, Debug)]
pub(super) enum Step {
    Allocate {
        name: u16,
        caller: usize,
        request: Box<Request>,
        with_process: bool,
        tied: bool,
        after: Option<usize>,
    },
    Submit(Box<Submit>),
    /// A caller sends an earlier request again.
    Repeat(usize),
    /// About a job, an array, a member, an attempt or a plain allocation, live or not.
    Call {
        target: usize,
        by: By,
        what: What,
    },
    /// An ordinary job is queued while nothing goes wrong, and there is time to make room for it.
    AskCalmly {
        name: u16,
        request: Box<Request>,
    },
    /// The same about a job, an array or a member only.
    Control {
        target: usize,
        by: By,
        what: Control,
    },
    Join(usize),
    Attach {
        allocation: usize,
        service: u8,
    },
    Launch(usize),

    /// From soon. With no GPUs, it removes the reservation.
    Reserve {
        gpus: u32,
        seconds: u64,
        for_user: bool,
    },
    Reload {
        is_fair: bool,
        backfill: bool,
        max_gpus: Option<usize>,
        group_gpus: Option<usize>,
        max_seconds: Option<u64>,
        ends_idle: bool,
    },
    Drain(u32),
    /// `None` is the node.
    Cordon {
        gpu: Option<u32>,
        on: bool,
    },

    OpenGpus {
        process: usize,
        mib: Option<u64>,
    },
    Fork {
        process: usize,
        ignores_sigterm: bool,
    },
    /// Of any process, a supervisor too.
    Exit(usize),
    /// A launched command comes to its end.
    Finish(usize),
    KillForMemory(usize),
    /// With `None`, the driver does not know how busy it is.
    UseGpu {
        gpu: u32,
        percent: Option<u32>,
    },
    /// A process gets itself moved out of its cgroup.
    Escape(usize),
    /// Another program takes away the fence or the label of a cgroup, or removes an empty one.
    Damage {
        cgroup: usize,
        how: u8,
    },
    RestartService(u8),
    /// Another manager starts a job in the hierarchy, on a GPU that is free.
    ForeignJob(u16),
    Fault {
        gpu: u32,
        lasts: bool,
    },
    Recover(u32),
    /// A GPU goes or comes back, maybe under another id.
    Replug {
        gpu: u32,
        renamed: bool,
    },

    DoSlow(usize),
    Deliver,
    Poll,
    Inspect,
    Pass {
        milliseconds: u64,
    },
    Stall {
        seconds: u64,
    },

    FailNextEffect,
    DiskFull(bool),
    SyncsFail(bool),
    /// One user's home is not mounted. `None` brings all of them back.
    MissingHome(Option<usize>),
    /// The wall clock is off by so much from now on.
    SetClock {
        error_minutes: i64,
    },
    CrashAfter {
        effects: u32,
    },
    /// The agent is down for so long, and a command ends meanwhile.
    Outage {
        seconds: u64,
        finish: usize,
    },
    LoseStore,
    /// The agent is told first, or else each process gets SIGTERM when it has gone.
    Shutdown {
        tells_agent: bool,
        milliseconds: u64,
    },
    /// It takes so many of the writes that are not synced. For `marks`, see `World::lose_launch_marks`.
    PowerCut {
        writes: usize,
        marks: u8,
    },
}

#[derive(Clone, Debug)]
pub(super) struct Submit {
    pub name: u16,
    pub user: usize,
    pub program: &'static str,
    pub request: Request,
    pub indexes: Option<&'static str>,
    pub max_running: Option<u32>,
    pub after: Vec<(usize, Condition)>,
    pub begins_in_seconds: Option<u64>,
    /// It asks for the id of something that there is already.
    pub same_id_as: Option<usize>,
    /// It comes as a request for an allocation.
    pub as_allocation: bool,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum By {
    Root,
    Owner,
    Stranger,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum What {
    Cancel { grace_seconds: u64 },
    Release { grace_seconds: Option<u64> },
    TimeLimit { seconds: u64 },
    Priority(i32),
    Signal,
    Renew,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Control {
    Hold(bool),
    Update { seconds: Option<u64>, priority: Option<i32> },
    Requeue { scope: RequeueScope, hold: bool },
}

/// How often a kind of step comes on a host that mostly grants allocations, and on one that mostly runs batch jobs.
type Weights = [u32; 2];

type MakeStep = fn(&mut Rng) -> Step;

const KINDS: &[(Weights, MakeStep)] = &[
    ([32, 6], allocate),
    ([12, 30], |random| Step::Submit(Box::new(submit(random)))),
    ([6, 6], |random| Step::Repeat(any(random))),
    ([4, 8], |random| {
        let grace_seconds = grace(random);
        call(random, What::Cancel { grace_seconds })
    }),
    ([20, 6], |random| {
        let grace_seconds = random.bool().then(|| grace(random));
        call(random, What::Release { grace_seconds })
    }),
    ([4, 4], |random| {
        let seconds = random.u64(1..12);
        call(random, What::TimeLimit { seconds })
    }),
    ([2, 2], |random| {
        let priority = random.i32(-2..3);
        call(random, What::Priority(priority))
    }),
    ([1, 8], |random| {
        let is_held = sometimes(random, 40);
        control(random, Control::Hold(is_held))
    }),
    ([1, 3], |random| {
        let (seconds, priority) = (random.bool().then(|| random.u64(1..12)), random.bool().then(|| random.i32(-2..3)));
        control(random, Control::Update { seconds, priority })
    }),
    ([1, 8], |random| {
        let (scope, hold) = (one_of(random, &[RequeueScope::All, RequeueScope::Failed]), sometimes(random, 15));
        control(random, Control::Requeue { scope, hold })
    }),
    ([2, 1], |random| call(random, What::Signal)),
    ([4, 1], |random| call(random, What::Renew)),
    ([4, 2], |random| Step::AskCalmly { name: random.u16(..), request: Box::new(request(random)) }),
    ([6, 1], |random| Step::Join(any(random))),
    ([6, 1], |random| Step::Attach { allocation: any(random), service: random.u8(..2) }),
    ([8, 1], |random| Step::Launch(any(random))),
    ([4, 3], |random| Step::Reserve { gpus: gpu(random), seconds: random.u64(1..9), for_user: random.bool() }),
    ([4, 4], reload),
    ([2, 1], |random| Step::Drain(gpu(random))),
    ([8, 3], |random| Step::Cordon { gpu: sometimes(random, 80).then(|| gpu(random)), on: sometimes(random, 25) }),
    ([14, 3], |random| Step::OpenGpus { process: any(random), mib: random.bool().then(|| random.u64(1..50)) }),
    ([6, 3], |random| Step::Fork { process: any(random), ignores_sigterm: random.bool() }),
    ([12, 4], |random| Step::Exit(any(random))),
    ([4, 36], |random| Step::Finish(any(random))),
    ([1, 2], |random| Step::KillForMemory(any(random))),
    ([8, 1], |random| Step::UseGpu { gpu: gpu(random), percent: one_of(random, &[None, Some(0), Some(0), Some(90)]) }),
    ([4, 1], |random| Step::Escape(any(random))),
    ([4, 1], |random| Step::Damage { cgroup: any(random), how: random.u8(..3) }),
    ([2, 0], |random| Step::RestartService(random.u8(..2))),
    ([2, 0], |random| Step::ForeignJob(random.u16(..))),
    ([2, 0], |random| Step::Fault { gpu: gpu(random), lasts: random.bool() }),
    ([2, 0], |random| Step::Recover(gpu(random))),
    ([2, 0], |random| Step::Replug { gpu: gpu(random), renamed: random.bool() }),
    ([36, 40], |random| Step::DoSlow(any(random))),
    ([36, 40], |_| Step::Deliver),
    ([6, 4], |_| Step::Poll),
    ([6, 8], |_| Step::Inspect),
    ([14, 28], |random| Step::Pass { milliseconds: random.u64(..1500) }),
    ([0, 1], |_| Step::Pass { milliseconds: 11_000 }),
    ([2, 1], |random| Step::Stall { seconds: random.u64(1..4) }),
    ([6, 5], |_| Step::FailNextEffect),
    ([4, 5], |random| Step::DiskFull(sometimes(random, 25))),
    ([2, 4], |random| Step::SyncsFail(sometimes(random, 25))),
    ([1, 3], |random| Step::MissingHome(random.bool().then(|| any(random)))),
    ([2, 2], |random| Step::SetClock { error_minutes: one_of(random, &[0, 0, -60, 365 * 24 * 60]) }),
    ([18, 12], |random| Step::CrashAfter { effects: random.u32(..12) }),
    ([1, 2], |random| Step::Outage { seconds: random.u64(1..12), finish: any(random) }),
    ([2, 0], |_| Step::LoseStore),
    ([1, 1], |random| Step::Shutdown { tells_agent: random.bool(), milliseconds: random.u64(..400) }),
    ([1, 3], |random| Step::PowerCut { writes: one_of(random, &[0, 1, 2, 3, 5, 8, 1000]), marks: random.u8(..4) }),
];

impl Step {
    pub(super) fn random(random: &mut Rng, is_batch_host: bool) -> Self {
        let weight = |weights: &Weights| weights[usize::from(is_batch_host)];
        let mut left = random.u32(..KINDS.iter().map(|(weights, _)| weight(weights)).sum::<u32>());
        for (weights, make) in KINDS {
            match left.checked_sub(weight(weights)) {
                Some(rest) => left = rest,
                None => return make(random),
            }
        }
        unreachable!("the number is below the sum of the weights")
    }
}

fn any(random: &mut Rng) -> usize {
    random.usize(..1000)
}

fn gpu(random: &mut Rng) -> u32 {
    random.u32(..GPUS)
}

fn sometimes(random: &mut Rng, percent: u8) -> bool {
    random.u8(..100) < percent
}

fn one_of<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

fn grace(random: &mut Rng) -> u64 {
    one_of(random, &[0, 1, 2, 365 * 86_400])
}

fn by(random: &mut Rng) -> By {
    one_of(random, &[By::Root, By::Root, By::Owner, By::Owner, By::Owner, By::Stranger])
}

fn call(random: &mut Rng, what: What) -> Step {
    Step::Call { target: any(random), by: by(random), what }
}

fn control(random: &mut Rng, what: Control) -> Step {
    Step::Control { target: any(random), by: by(random), what }
}

fn allocate(random: &mut Rng) -> Step {
    Step::Allocate {
        name: random.u16(..),
        caller: random.usize(..5),
        request: Box::new(request(random)),
        with_process: random.bool(),
        tied: sometimes(random, 16),
        after: sometimes(random, 10).then(|| any(random)),
    }
}

fn submit(random: &mut Rng) -> Submit {
    let (mut request, is_array) = (request(random), sometimes(random, 35));
    request.requeue = sometimes(random, if request.preemptible { 70 } else { 25 });
    let (has_terms, mut conditions) = (random.bool(), vec![Condition::Succeeded]);
    if has_terms {
        request.time_limit_seconds = random.bool().then(|| random.u64(2..4));
        (request.terms, request.lease_seconds) = (terms(random, request.time_limit_seconds.is_some()), None);
        conditions.extend([Condition::Ended, Condition::Failed]);
        conditions.extend(if is_array { &[Condition::EachSucceeded; 4][..] } else { &[] });
    }
    request.lease_seconds.take_if(|_| is_array || sometimes(random, 70));
    request.gpu_count = request.gpu_count.map(|count| if random.bool() { 1 } else { count });
    Submit {
        name: random.u16(..),
        user: random.usize(..3),
        program: one_of(
            random,
            &["true", "true", "true", "saves", "saves", "saves", "stubborn", "false", "false", "missing"],
        ),
        request,
        indexes: is_array.then(|| one_of(random, &["0-1", "0-2", "0-2", "0-2", "0-2", "1-7:2", "5", "0-11"])),
        max_running: random.bool().then(|| random.u32(1..3)),
        after: (0..one_of(random, &[0, 0, 0, 1, 1, 2])).map(|_| (any(random), one_of(random, &conditions))).collect(),
        begins_in_seconds: (has_terms && sometimes(random, 20)).then(|| random.u64(1..4)),
        same_id_as: sometimes(random, 4).then(|| any(random)),
        as_allocation: !is_array && !has_terms && sometimes(random, 25),
    }
}

fn terms(random: &mut Rng, has_time_limit: bool) -> Terms {
    Terms {
        hold: sometimes(random, 20),
        signal: random.bool().then(|| EarlySignal::new("USR1".parse().unwrap(), 1)),
        grace_seconds: random.bool().then(|| random.u32(..3)),
        continuations: if has_time_limit { one_of(random, &[0, 1, 1, 1, 2]) } else { 0 },
        retries: random.u32(..3),
        notice: one_of(random, &[None, Some(NoticeWhen::Always), Some(NoticeWhen::UnlessSucceeded)]),
        ..Terms::default()
    }
}

fn reload(random: &mut Rng) -> Step {
    Step::Reload {
        is_fair: random.bool(),
        backfill: random.bool(),
        max_gpus: random.bool().then(|| random.usize(1..4)),
        group_gpus: random.bool().then(|| random.usize(1..4)),
        max_seconds: sometimes(random, 30).then(|| random.u64(4..9)),
        ends_idle: random.bool(),
    }
}

fn request(random: &mut Rng) -> Request {
    let [by_name, share, lease, limit, when_empty, preemptible] =
        [20, 25, 20, 30, 33, 25].map(|percent| sometimes(random, percent));
    Request {
        gpu_count: (!by_name).then(|| random.u32(..4)),
        gpu_ids: by_name.then(|| vec![gpu(random).to_string()]),
        share_mib: share.then(|| random.u64(30..70)),
        queue: random.bool(),
        lease_seconds: lease.then(|| random.u64(1..5)),
        time_limit_seconds: limit.then(|| random.u64(1..8)),
        release_when_empty: when_empty,
        preemptible,
        ..Request::default()
    }
}

//! A record.

use std::ops::Not;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::all;
use super::ending::{Ending, ExitStatus, Outcome};
use super::parts::{Cgroup, Grant, Launched, Member, Moment, Process, Request};
use super::usage::Measured;
use crate::model::{self, AllocationId, GpuId};

/// A label has room for 64 KiB, and a user can be in thousands of groups.
const MAX_GROUPS: usize = 1024;

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
pub(super) struct Record {
    id: AllocationId,
    edition: u64,
    serial: u64,
    boot_id: String,
    created_at: Timestamp,
    is_adopted: bool,
    owner: Option<Owner>,
    limited: bool,
    request: Request,
    #[serde(default, skip_serializing_if = "Not::not")]
    has_default_cpus: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    has_default_memory: bool,
    wanted: Option<Vec<GpuId>>,
    pub members: Vec<Member>,
    tie: Option<Process>,
    time_limit: Option<Duration>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    extensions: Vec<Extension>,
    lease_ends: Option<Moment>,
    priority: i32,
    command: Option<Vec<String>>,
    #[serde(default, skip_serializing_if = "Not::not")]
    is_warned: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    is_held: bool,
    not_before: Option<Timestamp>,
    signalled_at: Option<Duration>,
    attempt: Option<Attempt>,
    #[serde(default, skip_serializing_if = "Measured::is_empty")]
    pub measured: Measured,
    state: State,
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Attempt {
    job: AllocationId,
    index: Option<u32>,
    number: u64,
    earlier: u32,
    previous: Option<AllocationId>,
    next: Option<AllocationId>,
    #[serde(default, skip_serializing_if = "Not::not")]
    is_last: bool,
    launch: Option<Submitted>,
    array_number: Option<u64>,
    retries: Option<u32>,
    continuations: Option<u32>,
    #[serde(default, skip_serializing_if = "Not::not")]
    is_requeued: bool,
    news: Option<News>,
    last_change: Option<u32>,
}

#[derive(Serialize, Deserialize)]
struct News {
    job: AllocationId,
    number: u64,
    outcome: Outcome,
    exit_code: Option<i32>,
    summary: String,
}

#[derive(Serialize, Deserialize)]
struct Extension {
    at: Timestamp,
    by: String,
    from: Duration,
    to: Duration,
}

#[derive(Serialize, Deserialize)]
struct Submitted {
    id: AllocationId,
    digest: String,
    uid: u32,
    has_patterns: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Owner {
    User { uid: u32, name: String, groups: Vec<u32> },
    Client { name: String },
}

/// What blocks a queued one is not stored: it follows from its job, or is found again at its next try.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    Queued {
        earmarked: Vec<GpuId>,
    },
    Preparing {
        resources: Resources,
        was_queued: bool,
    },
    Active {
        resources: Resources,
        granted_at: Moment,
    },
    Releasing {
        resources: Resources,
        granted_at: Option<Moment>,
        ending: Ending,
        kill_at: Option<Duration>,
    },
    Released {
        resources: Option<Resources>,
        granted_at: Option<Moment>,
        ending: Ending,
        released_at: Timestamp,
        outcome: Option<Outcome>,
        status: Option<ExitStatus>,
    },
}

#[serde_with::skip_serializing_none]
#[derive(Serialize, Deserialize)]
struct Resources {
    gpus: Vec<Grant>,
    cgroup: Cgroup,
    had_processes: bool,
    launch: Option<Launched>,
    oom_kills: u64,
    peak_memory_mib: Option<u64>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    memory_limit_mib: Option<u64>,
    /// In user mode, and in the kernel.
    cpu_milliseconds: Option<(u64, u64)>,
}

impl From<&model::Record> for Record {
    fn from(record: &model::Record) -> Self {
        let owner = match &record.owner {
            Some(model::Owner::User(user)) => {
                let groups = user.groups.iter().copied().take(MAX_GROUPS).collect();
                Some(Owner::User { uid: user.uid, name: user.name.to_string(), groups })
            }
            Some(model::Owner::Client(name)) => Some(Owner::Client { name: name.to_string() }),
            Some(model::Owner::Anonymous) | None => None,
        };
        Self {
            id: record.id.clone(),
            edition: record.edition,
            serial: record.serial,
            boot_id: record.boot_id.clone(),
            created_at: record.created_at,
            is_adopted: record.origin == model::Origin::Adopted,
            owner,
            limited: record.limited,
            request: model::Request::clone(&record.request).into(),
            has_default_cpus: record.has_default_cpus,
            has_default_memory: record.has_default_memory,
            extensions: record.extensions.iter().cloned().map(Into::into).collect(),
            wanted: record.wanted.clone(),
            members: all(&record.members),
            tie: record.tie.map(Process::from),
            time_limit: record.time_limit,
            lease_ends: record.lease_ends.map(Moment::from),
            priority: record.priority,
            command: record.command.clone(),
            is_warned: record.is_warned,
            is_held: record.delay.is_held,
            not_before: record.delay.not_before,
            signalled_at: record.signalled_at,
            attempt: record.attempt.clone().map(Into::into),
            measured: (&record.measured).into(),
            state: (&record.state).into(),
        }
    }
}

impl From<Record> for model::Record {
    fn from(record: Record) -> Self {
        let owner = |owner: Owner| match owner {
            Owner::User { uid, name, groups } => model::Owner::user(uid, &name, groups),
            Owner::Client { name } => model::Owner::Client(name.into()),
        };
        Self {
            id: record.id,
            edition: record.edition,
            serial: record.serial,
            boot_id: record.boot_id,
            created_at: record.created_at,
            origin: if record.is_adopted { model::Origin::Adopted } else { model::Origin::Request },
            owner: record.owner.map(owner),
            limited: record.limited,
            request: Arc::new(record.request.into()),
            has_default_cpus: record.has_default_cpus,
            has_default_memory: record.has_default_memory,
            extensions: all(record.extensions),
            wanted: record.wanted,
            members: all(record.members),
            tie: record.tie.map(Into::into),
            time_limit: record.time_limit,
            lease_ends: record.lease_ends.map(Into::into),
            priority: record.priority,
            command: record.command,
            is_warned: record.is_warned,
            delay: model::Delay { is_held: record.is_held, not_before: record.not_before },
            signalled_at: record.signalled_at,
            attempt: record.attempt.map(Into::into),
            measured: record.measured.into(),
            state: record.state.into(),
        }
    }
}

impl From<model::Extension> for Extension {
    fn from(model::Extension { at, by, from, to }: model::Extension) -> Self {
        Self { at, by, from, to }
    }
}

impl From<Extension> for model::Extension {
    fn from(Extension { at, by, from, to }: Extension) -> Self {
        Self { at, by, from, to }
    }
}

impl From<model::Attempt> for Attempt {
    fn from(attempt: model::Attempt) -> Self {
        let model::Attempt {
            job,
            index,
            array_number,
            number,
            earlier,
            previous,
            next,
            is_last,
            launch,
            reruns,
            last_change,
            news,
        } = attempt;
        let launch = launch.map(|model::Submitted { id, digest, uid, has_patterns }| Submitted {
            id,
            digest,
            uid,
            has_patterns,
        });
        let [retries, continuations] = [reruns.retries, reruns.continuations].map(|used| (used > 0).then_some(used));
        let news = news.map(Arc::unwrap_or_clone).map(|it| News {
            job: it.job,
            number: it.number,
            outcome: it.outcome.into(),
            exit_code: it.exit_code,
            summary: it.summary,
        });
        let is_requeued = reruns.is_requeued;
        Self {
            job,
            index,
            number,
            earlier,
            previous,
            next,
            is_last,
            launch,
            array_number,
            retries,
            continuations,
            is_requeued,
            news,
            last_change: (last_change > 0).then_some(last_change),
        }
    }
}

impl From<Attempt> for model::Attempt {
    fn from(attempt: Attempt) -> Self {
        let Attempt { job, index, array_number, number, earlier, previous, next, is_last, launch, news, .. } = attempt;
        let launch = launch.map(|Submitted { id, digest, uid, has_patterns }| model::Submitted {
            id,
            digest,
            uid,
            has_patterns,
        });
        let reruns = model::Reruns {
            retries: attempt.retries.unwrap_or(0),
            continuations: attempt.continuations.unwrap_or(0),
            is_requeued: attempt.is_requeued,
        };
        let news = news.map(|News { job, number, outcome, exit_code, summary }| {
            Arc::new(model::News { job, number, outcome: outcome.into(), exit_code, summary })
        });
        let last_change = attempt.last_change.unwrap_or(0);
        Self { job, index, array_number, number, earlier, previous, next, is_last, launch, reruns, last_change, news }
    }
}

impl From<&model::State> for State {
    fn from(state: &model::State) -> Self {
        match state {
            model::State::Queued { earmarked, .. } => Self::Queued { earmarked: earmarked.clone() },
            model::State::Preparing { resources, was_queued } => {
                Self::Preparing { resources: resources.into(), was_queued: *was_queued }
            }
            model::State::Active { resources, granted_at } => {
                Self::Active { resources: resources.into(), granted_at: (*granted_at).into() }
            }
            model::State::Releasing { resources, granted_at, ending, kill_at } => Self::Releasing {
                resources: resources.into(),
                granted_at: granted_at.map(Into::into),
                ending: ending.clone().into(),
                kill_at: *kill_at,
            },
            model::State::Released { resources, granted_at, ending, released_at, outcome, status } => Self::Released {
                resources: resources.as_ref().map(Into::into),
                granted_at: granted_at.map(Into::into),
                ending: ending.clone().into(),
                released_at: *released_at,
                outcome: outcome.map(Into::into),
                status: status.map(Into::into),
            },
        }
    }
}

impl From<State> for model::State {
    fn from(state: State) -> Self {
        match state {
            State::Queued { earmarked } => Self::Queued { blocker: None, earmarked },
            State::Preparing { resources, was_queued } => Self::Preparing { resources: resources.into(), was_queued },
            State::Active { resources, granted_at } => {
                Self::Active { resources: resources.into(), granted_at: granted_at.into() }
            }
            State::Releasing { resources, granted_at, ending, kill_at } => Self::Releasing {
                resources: resources.into(),
                granted_at: granted_at.map(Into::into),
                ending: ending.into(),
                kill_at,
            },
            State::Released { resources, granted_at, ending, released_at, outcome, status } => Self::Released {
                resources: resources.map(Into::into),
                granted_at: granted_at.map(Into::into),
                ending: ending.into(),
                released_at,
                outcome: outcome.map(Into::into),
                status: status.map(Into::into),
            },
        }
    }
}

impl From<&model::Resources> for Resources {
    fn from(model::Resources { gpus, cgroup, had_processes, launch, memory, cpu_time }: &model::Resources) -> Self {
        Self {
            gpus: all(gpus),
            cgroup: cgroup.into(),
            had_processes: *had_processes,
            launch: launch.as_ref().map(Into::into),
            oom_kills: memory.oom_kills,
            peak_memory_mib: memory.peak_mib,
            memory_limit_mib: memory.limit_mib,
            cpu_milliseconds: cpu_time.map(|it| (it.user_ms, it.system_ms)),
        }
    }
}

impl From<Resources> for model::Resources {
    fn from(stored: Resources) -> Self {
        let Resources {
            gpus,
            cgroup,
            had_processes,
            launch,
            oom_kills,
            peak_memory_mib,
            memory_limit_mib,
            cpu_milliseconds,
        } = stored;
        let memory = model::MemoryReport { oom_kills, peak_mib: peak_memory_mib, limit_mib: memory_limit_mib };
        let cpu_time = cpu_milliseconds.map(|(user_ms, system_ms)| model::CpuTime { user_ms, system_ms });
        Self { gpus: all(gpus), cgroup: cgroup.into(), had_processes, launch: launch.map(Into::into), memory, cpu_time }
    }
}

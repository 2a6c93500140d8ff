//! Jobs: what users submit, with their attempts.

use std::collections::BTreeMap;
use std::ops::Not;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Allocation, AllocationId, EarlySignal, Indexes, Launch, Notice, Outcome, Recipients, Request, SignalName, State,
    Waiting,
};

/// A command to queue, or an array of them. Give either `gpu_count` or `gpu_ids`.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[schema(examples(json!({"gpu_count": 1, "launch": {"command": ["python", "train.py"]}, "array": {"indexes": "0-79"}})))]
#[non_exhaustive]
pub struct JobRequest {
    /// What to run. Its `output` and `error` take patterns: `%j` is the id of the job or the member, `%J` its number,
    /// `%A` the array's number, `%a` the index, `%x` the name, `%u` the user, `%N` the host, and `%%` a percent sign.
    /// A width, as in `%4a`, pads a number with zeros.
    pub launch: Launch,
    /// Runs it once for each index.
    pub array: Option<ArrayRequest>,
    /// How many GPUs; 0 is allowed.
    pub gpu_count: Option<u32>,
    /// Exactly these GPUs, named as in a request for an allocation.
    #[schema(max_items = 256)]
    pub gpu_ids: Option<Vec<String>>,
    /// Part of the model name, in any letter case.
    pub model: Option<String>,
    /// Only GPUs with at least this much memory, or sold as having it.
    pub min_gpu_memory_mib: Option<u64>,
    /// Take only this much of each GPU's memory, beside other shares.
    #[schema(minimum = 1)]
    pub share_mib: Option<u64>,
    /// A CPU weight, and with `cgroups.strict_cpu` a ceiling.
    #[schema(exclusive_minimum = 0)]
    pub cpus: Option<f64>,
    /// A memory limit.
    #[schema(minimum = 1)]
    pub memory_mib: Option<u64>,
    /// Each attempt is ended this long after its start.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub time_limit_seconds: Option<u64>,
    /// At most 64, each of at most 512 bytes, key and value together.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// A name for people, of at most 128 bytes. Unlike an id, it can be used again.
    pub name: Option<String>,
    /// Jobs, arrays or members, by id or number. It waits until they have succeeded, and never starts if one does not.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 512)]
    pub after: Vec<AllocationId>,
    /// It waits until these have ended in any way. All four lists together may have 512 entries.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 512)]
    pub after_any: Vec<AllocationId>,
    /// It waits until these have ended, and never starts if one has succeeded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 512)]
    pub after_failed: Vec<AllocationId>,
    /// Arrays with the same indexes. Each member waits for the success of theirs that has its index.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schema(max_items = 512)]
    pub after_each: Vec<AllocationId>,
    /// Higher goes first; 0 by default. A local user can only lower it.
    #[schema(minimum = -1000, maximum = 1000)]
    pub priority: Option<i32>,
    /// It counts against no limit on GPUs, and is ended when an ordinary job needs those that it has.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub preemptible: bool,
    /// Once preempted or interrupted, it is queued again.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub requeue: bool,
    /// After reaching its time limit it is queued again, so many times at most. So it is if it ends after its `signal`.
    #[schema(maximum = 1000)]
    pub continuations: Option<u32>,
    /// After it has failed it is queued again, so many times at most.
    #[schema(maximum = 1000)]
    pub retries: Option<u32>,
    /// It waits until it is no longer held.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub hold: bool,
    /// It does not start before this time.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
    /// Tells it to save its work before it is ended.
    pub signal: Option<EarlySignal>,
    /// The time from SIGTERM to SIGKILL, up to `users.max_grace_seconds`; by default the host's.
    pub grace_seconds: Option<u32>,
    /// Once its command has exited, the processes that it has left behind are killed.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub ends_with_command: bool,
    /// How its owner hears of its end.
    pub notice: Option<Notice>,
}

impl JobRequest {
    /// A job that runs `launch` on any `count` GPUs.
    pub fn new(launch: Launch, count: u32) -> Self {
        Self {
            launch,
            array: None,
            gpu_count: Some(count),
            gpu_ids: None,
            model: None,
            min_gpu_memory_mib: None,
            share_mib: None,
            cpus: None,
            memory_mib: None,
            time_limit_seconds: None,
            labels: BTreeMap::new(),
            name: None,
            after: Vec::new(),
            priority: None,
            preemptible: false,
            requeue: false,
            after_any: Vec::new(),
            after_failed: Vec::new(),
            after_each: Vec::new(),
            continuations: None,
            retries: None,
            hold: false,
            begin: None,
            signal: None,
            grace_seconds: None,
            ends_with_command: false,
            notice: None,
        }
    }
}

/// The members of an array. Each has the array's id, a dash and its index as its own id.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ArrayRequest {
    /// At most 10,000.
    pub indexes: Indexes,
    /// How many members may run at once.
    #[schema(minimum = 1)]
    pub max_running: Option<u32>,
}

impl ArrayRequest {
    /// An array of which any number may run at once.
    pub fn new(indexes: Indexes) -> Self {
        Self { indexes, max_running: None }
    }
}

/// A job, an array, or one member of an array. An allocation that is no attempt of a job counts as a job of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Job {
    /// As its owner chose it. Unless it is an array, its first attempt has the same.
    pub id: AllocationId,
    /// Never used twice on a host. It names the job wherever its id does.
    pub number: u64,
    /// `client:NAME` or `user:NAME`; null when adopted.
    pub owner: Option<String>,
    /// That of its last attempt. An array is `active` while a member has GPUs, and `released` once all have ended.
    pub state: State,
    /// Null until it has ended for good, and for a plain allocation that was given back.
    pub outcome: Option<Outcome>,
    /// That of its last attempt. An array has that of the first member that has not succeeded, or else 0.
    pub exit_code: Option<i32>,
    /// What each of its attempts asks for.
    pub request: Request,
    /// The rest of what was asked for.
    #[serde(default)]
    pub terms: JobTerms,
    /// The one that applies now: the request's, the default for its user, or a later change.
    pub time_limit_seconds: Option<u64>,
    /// The request's, unless it has been changed since.
    #[serde(default)]
    pub priority: i32,
    /// The agent starts its command, and so can run it again.
    #[serde(default)]
    pub submitted: bool,
    /// Null unless it has asked for a notice, and one is due or has been tried.
    pub notice: Option<NoticeReport>,
    /// The first KiB of what it runs, for its owner and admins only.
    pub command: Option<Vec<String>>,
    /// When it was submitted.
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    /// When its first attempt or member started.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub started_at: Option<Timestamp>,
    /// When it ended for good.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
    /// Why it, or an array's next member, is still queued.
    pub waiting: Option<Waiting>,
    /// That of its last attempt, as are the next four. Null for an array.
    pub queue_position: Option<usize>,
    /// By the time limits.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub estimated_start: Option<Timestamp>,
    /// By how long its owner's jobs have run.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub likely_start: Option<Timestamp>,
    /// How many it counts as: the request's, or a default.
    pub cpus: Option<f64>,
    /// Its limit on main memory: the request's, or a default.
    pub memory_mib: Option<u64>,
    /// Its runs, the oldest first. Those past their retention are left out. Empty for an array.
    pub attempts: Vec<Allocation>,
    /// Null unless it is an array.
    pub array: Option<ArraySummary>,
    /// Null unless it is a member of an array.
    pub member_of: Option<Membership>,
}

/// What a job has asked for, beyond what an allocation can. Each field is as in the request for it, and is left out
/// if it has its default.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
#[non_exhaustive]
pub struct JobTerms {
    /// It runs after these have ended in any way.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_any: Vec<AllocationId>,
    /// It runs after these have not succeeded.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_failed: Vec<AllocationId>,
    /// Each member runs after the member of these that has its index.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub after_each: Vec<AllocationId>,
    /// It does not start before this time.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
    /// What it gets before it is ended.
    pub signal: Option<EarlySignal>,
    /// By default the host's.
    pub grace_seconds: Option<u32>,
    /// How often it may be queued again after its time limit.
    #[serde(skip_serializing_if = "is_zero")]
    pub continuations: u32,
    /// How often it may be queued again after it has failed.
    #[serde(skip_serializing_if = "is_zero")]
    pub retries: u32,
    /// What its command leaves behind is killed.
    #[serde(skip_serializing_if = "Not::not")]
    pub ends_with_command: bool,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// How far the notice of a job's end has come.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct NoticeReport {
    /// Whether it has been sent.
    pub state: NoticeState,
    /// The allocation that runs it, and has its logs. Null until it starts.
    pub allocation: Option<AllocationId>,
    /// Why it has failed.
    pub detail: Option<String>,
}

/// Whether a notice has been sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NoticeState {
    /// It is about to run, or runs.
    Due,
    /// It has exited with 0.
    Sent,
    /// It has not. Also stands for a state from a later release.
    #[serde(other)]
    Failed,
}

/// An array's members in sum.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct ArraySummary {
    /// Those of all its members.
    pub indexes: Indexes,
    /// How many members may run at once.
    pub max_running: Option<u32>,
    /// How many members it has.
    pub size: u32,
    /// How many members are in each state. A state that none is in is left out.
    pub states: BTreeMap<State, u32>,
    /// How many of those that have ended have each outcome.
    pub outcomes: BTreeMap<Outcome, u32>,
}

/// A member's place in its array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Membership {
    /// The array's id.
    pub id: AllocationId,
    /// The array's number.
    pub number: u64,
    /// The member's index.
    pub index: u32,
}

/// The header that repeats [`Jobs::next`], so that a client can ask for a page while it reads the one before.
pub(crate) const NEXT_PAGE: &str = "gpufence-next";

/// One page of jobs, or of an array's members.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Jobs {
    /// In the order of their numbers.
    pub jobs: Vec<Job>,
    /// The `after` of the next page, or null.
    pub next: Option<u64>,
}

/// Narrows a list of jobs, or of an array's members.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct JobFilter {
    /// Only those in this state. An array fits `queued`, `active` or `releasing` if one of its members does.
    pub state: Option<State>,
    /// Only those that have ended, or with `false` only those that have not.
    pub ended: Option<bool>,
    /// Only those that have ended with an outcome other than `succeeded`. An array fits if one of its members does.
    #[serde(default)]
    #[param(required = false)]
    pub failed: bool,
    /// `client:NAME` or `user:NAME`.
    pub owner: Option<String>,
    /// Only the caller's own.
    #[serde(default)]
    #[param(required = false)]
    pub mine: bool,
    /// Only those with this name.
    pub name: Option<String>,
    /// Only those whose id starts with this.
    pub id_prefix: Option<String>,
    /// Only those that have each of these words in their id, their name or their owner, in any letter case.
    pub search: Option<String>,
    /// `key=value`. It may repeat, and then all must fit.
    #[serde(default, skip_serializing)]
    #[param(required = false)]
    pub label: Vec<String>,
    /// Leaves out those that ended before this time.
    #[param(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    /// Lists the highest number first.
    #[serde(default)]
    #[param(required = false)]
    pub newest_first: bool,
    /// Leaves out a job's `command`, its fields that are null, and its only attempt if that is still queued.
    #[serde(default)]
    #[param(required = false)]
    pub brief: bool,
    /// The size of a page; 100 by default.
    #[param(minimum = 1, maximum = 1000)]
    pub limit: Option<usize>,
    /// The `next` of the page before.
    pub after: Option<u64>,
}

/// How to cancel a job.
#[derive(Clone, Debug, Default, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[non_exhaustive]
pub struct Cancel {
    /// The time between SIGTERM and SIGKILL; by default the job's own, or the host's. With 0 there is no SIGTERM.
    pub grace_seconds: Option<u32>,
    /// For its owner to read. At most 512 bytes.
    pub reason: Option<String>,
}

/// Changes to a job, a member or a whole array that has not ended. They hold for its later attempts too.
#[serde_with::skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct JobChange {
    /// It counts from the start of each attempt.
    #[schema(minimum = 1, maximum = 315_360_000)]
    pub time_limit_seconds: Option<u64>,
    /// A local user can only lower it.
    #[schema(minimum = -1000, maximum = 1000)]
    pub priority: Option<i32>,
    /// How many of an array's members may run at once. With 0, any number may.
    pub max_running: Option<u32>,
    /// Holds what waits of it, or lifts that.
    pub held: Option<bool>,
    /// What waits of it does not start before this time.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub begin: Option<Timestamp>,
}

/// How to queue a job again.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Requeue {
    /// Only those of its members that have ended, and have not succeeded.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub failed: bool,
    /// What is queued again is held.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub hold: bool,
}

/// A signal for a running job, or for all running members of an array.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct JobSignal {
    /// Which signal.
    pub signal: SignalName,
    /// Who gets it.
    #[serde(default)]
    pub to: Recipients,
}

impl JobSignal {
    /// For the processes that have a handler for it.
    pub fn new(signal: SignalName) -> Self {
        Self { signal, to: Recipients::Handlers }
    }
}

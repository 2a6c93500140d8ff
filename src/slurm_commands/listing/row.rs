//! A job in Slurm's words.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Mutex;

use nix::unistd::{Group, User};

use super::state::JobState;
use crate::slurm_commands::start::{BatchScript, FileNames};
use crate::slurm_commands::{DEFAULT_PARTITION, LABEL_PREFIX, node_name, values};
use crate::wire::{Allocation, Indexes, Job, Outcome, ReleaseReason, SignalName, State, Timestamp, WaitReason};

/// Slurm has no negative priorities, and 0 is that of a held job.
const PRIORITY_OFFSET: i32 = 1001;
/// What Slurm gives as the signal of a job that has run out of memory.
const OUT_OF_MEMORY_SIGNAL: i32 = 125;

/// A job, a member, or waiting members of an array.
pub(in crate::slurm_commands) struct Row {
    pub job: Rc<Job>,
    /// The waiting members that it stands for. Then `job` is their array.
    pub waiting: Option<Indexes>,
    /// It is one of those, written as any other member is.
    pub(super) is_split: bool,
    pub(super) script: OnceCell<Option<Box<BatchScript>>>,
}

impl Row {
    pub(super) fn new(job: Rc<Job>, waiting: Option<Indexes>) -> Self {
        Self { job, waiting, is_split: false, script: OnceCell::new() }
    }

    pub(in crate::slurm_commands) fn attempt(&self) -> Option<&Allocation> {
        self.job.attempts.last()
    }

    pub(in crate::slurm_commands) fn id(&self) -> String {
        match (self.index(), self.waiting.is_some() && !self.is_split) {
            (Some(indexes), true) => format!("{}_[{indexes}]", self.array_number()),
            (Some(index), false) => format!("{}_{index}", self.array_number()),
            (None, _) => self.job.number.to_string(),
        }
    }

    /// A job that is in no array has its own.
    pub(in crate::slurm_commands) fn array_number(&self) -> u64 {
        self.job.member_of.as_ref().map_or(self.job.number, |it| it.number)
    }

    /// Its own, or those of the members that wait, with the limit on those that run.
    pub(in crate::slurm_commands) fn index(&self) -> Option<String> {
        let Some(waiting) = &self.waiting else { return Some(self.job.member_of.as_ref()?.index.to_string()) };
        let most = self.job.array.as_ref().and_then(|array| array.max_running).filter(|_| !self.is_split);
        Some(values::indexes(waiting) + &most.map(|most| format!("%{most}")).unwrap_or_default())
    }

    pub(super) fn first_index(&self) -> Option<u32> {
        self.waiting.as_ref().map(|it| it.as_slice()[0]).or(self.job.member_of.as_ref().map(|it| it.index))
    }

    pub(in crate::slurm_commands) fn name(&self) -> String {
        self.job.request.name.clone().unwrap_or_else(|| self.job.id.to_string())
    }

    pub(in crate::slurm_commands) fn user(&self) -> &str {
        self.job.owner.as_deref().map_or("(null)", |owner| owner.strip_prefix("user:").unwrap_or(owner))
    }

    /// The owner's uid, gid and group, each empty if there is none.
    pub(in crate::slurm_commands) fn identity(&self) -> [String; 3] {
        static KNOWN: Mutex<BTreeMap<String, [String; 3]>> = Mutex::new(BTreeMap::new());
        let look_up = || {
            let user = User::from_name(self.user()).ok()??;
            let group = Group::from_gid(user.gid).ok().flatten().map_or(user.gid.to_string(), |group| group.name);
            Some([user.uid.to_string(), user.gid.to_string(), group])
        };
        let mut known = KNOWN.lock().expect("nothing panics with it");
        known.entry(self.user().to_owned()).or_insert_with(|| look_up().unwrap_or_default()).clone()
    }

    /// The value of an option that it was submitted with.
    pub(in crate::slurm_commands) fn option(&self, name: &str) -> Option<&str> {
        let mut labels = self.job.request.labels.iter();
        labels.find(|(key, _)| key.strip_prefix(LABEL_PREFIX) == Some(name)).map(|(_, value)| value.as_str())
    }

    pub(in crate::slurm_commands) fn option_or(&self, name: &str, otherwise: &str) -> String {
        self.option(name).unwrap_or(otherwise).to_owned()
    }

    /// In seconds.
    pub(in crate::slurm_commands) fn duration_option(&self, name: &str) -> Option<u64> {
        values::time_limit(self.option(name)?).ok()?
    }

    pub(in crate::slurm_commands) fn oversubscribe(&self) -> &'static str {
        if self.option("oversubscribe").is_some() { "YES" } else { "OK" }
    }

    pub(super) fn sockets_cores_threads(&self) -> String {
        ["sockets-per-node", "cores-per-socket", "threads-per-core"]
            .map(|name| self.option(name).unwrap_or("*"))
            .join(":")
    }

    pub(in crate::slurm_commands) fn partition(&self) -> String {
        self.option("partition").filter(|name| !name.is_empty()).unwrap_or(DEFAULT_PARTITION).to_owned()
    }

    pub(in crate::slurm_commands) fn state(&self) -> JobState {
        let reason = self.attempt().and_then(|attempt| attempt.release_reason);
        match (self.job.state, self.job.outcome) {
            _ if self.waiting.is_some() => JobState::PENDING,
            (State::Active, _) => JobState::RUNNING,
            (State::Releasing, _) => JobState::COMPLETING,
            _ if self.job.ended_at.is_none() => JobState::PENDING,
            (_, None | Some(Outcome::Succeeded)) => JobState::COMPLETED,
            (_, Some(Outcome::Cancelled)) => JobState::CANCELLED,
            (_, Some(Outcome::TimedOut)) => JobState::TIMEOUT,
            (_, Some(Outcome::OutOfMemory)) => JobState::OUT_OF_MEMORY,
            (_, Some(Outcome::Preempted)) => JobState::PREEMPTED,
            (_, Some(Outcome::Interrupted)) => JobState::NODE_FAIL,
            // What it was to run after has failed, or its `srun` was ended while it waited.
            (_, Some(Outcome::NotStarted))
                if matches!(reason, None | Some(ReleaseReason::DependencyFailed | ReleaseReason::Exited)) =>
            {
                JobState::CANCELLED
            }
            // Before Linux 6.15, the agent may miss the exit code of a process that it has not started.
            (_, Some(Outcome::Unknown)) if !self.is_batch() => JobState::UNKNOWN,
            (_, Some(Outcome::Failed | Outcome::NotStarted | Outcome::Unknown)) => JobState::FAILED,
        }
    }

    pub(in crate::slurm_commands) fn reason(&self) -> &'static str {
        let reason = self.attempt().and_then(|attempt| attempt.release_reason);
        match self.state() {
            JobState::PENDING => self.job.waiting.as_ref().map_or("None", |waiting| match waiting.reason {
                WaitReason::Gpus | WaitReason::Cpus | WaitReason::Memory => "Resources",
                WaitReason::Order | WaitReason::Other => "Priority",
                WaitReason::Limit if self.job.request.array.as_ref().is_some_and(|it| it.max_running.is_some()) => {
                    "JobArrayTaskLimit"
                }
                WaitReason::Limit => "AssocGrpGRES",
                WaitReason::Dependency => "Dependency",
                WaitReason::Reservation => "Reservation",
                WaitReason::Withheld | WaitReason::Host => "ReqNodeNotAvail",
                WaitReason::Held => "JobHeldUser",
                WaitReason::Begin => "BeginTime",
            }),
            _ if reason == Some(ReleaseReason::DependencyFailed) => "DependencyNeverSatisfied",
            JobState::FAILED => "NonZeroExitCode",
            JobState::TIMEOUT => "TimeLimit",
            JobState::OUT_OF_MEMORY => "OutOfMemory",
            _ => "None",
        }
    }

    /// The exit code and the signal, as `wait` packs them.
    pub(super) fn wait_status(&self) -> i32 {
        let signal = self.attempt().and_then(|attempt| attempt.signal.as_ref()?.parse::<SignalName>().ok());
        match signal {
            _ if self.state() == JobState::OUT_OF_MEMORY => OUT_OF_MEMORY_SIGNAL,
            Some(signal) => signal.0 as i32,
            None => self.job.exit_code.unwrap_or(0) << 8,
        }
    }

    /// The exit code and the signal, as in `0:15`.
    pub(in crate::slurm_commands) fn exit_code(&self) -> String {
        let status = self.wait_status();
        format!("{}:{}", status >> 8, status & 0xff)
    }

    /// That of its last attempt.
    pub(in crate::slurm_commands) fn start(&self) -> Option<Timestamp> {
        self.attempt()?.granted_at.filter(|_| self.state() != JobState::PENDING)
    }

    /// For a job that waits, the estimate.
    pub(in crate::slurm_commands) fn expected_start(&self) -> Option<Timestamp> {
        self.start().or(self.job.estimated_start).or(self.job.likely_start)
    }

    /// By its time limit, or by a drain that ends it sooner.
    pub(super) fn time_left(&self) -> Option<u64> {
        let by_limit = self.job.time_limit_seconds.map(|limit| limit.saturating_sub(self.elapsed()));
        let by_drain = self.drain_at().map(|at| at.duration_since(Timestamp::now()).as_secs().max(0) as u64);
        by_limit.into_iter().chain(by_drain).min()
    }

    fn drain_at(&self) -> Option<Timestamp> {
        self.attempt()?.drain_at
    }

    /// For a job that has not ended, by its time limit or a drain.
    pub(in crate::slurm_commands) fn expected_end(&self) -> Option<Timestamp> {
        let limit = || self.job.time_limit_seconds.map(std::time::Duration::from_secs);
        let by_limit = || self.expected_start()?.checked_add(limit()?).ok();
        self.job.ended_at.or_else(|| by_limit().into_iter().chain(self.drain_at()).min())
    }

    pub(in crate::slurm_commands) fn eligible(&self) -> Option<Timestamp> {
        let is_blocked = ["JobHeldUser", "Dependency"].contains(&self.reason());
        (!is_blocked).then(|| self.job.terms.begin.unwrap_or(self.job.created_at).max(self.job.created_at))
    }

    pub(in crate::slurm_commands) fn elapsed(&self) -> u64 {
        let end = self.job.ended_at.unwrap_or_else(Timestamp::now);
        self.start().map_or(0, |start| (end.as_second() - start.as_second()).max(0) as u64)
    }

    pub(super) fn time_waited(&self) -> u64 {
        let until = self.start().or(self.job.ended_at).unwrap_or_else(Timestamp::now);
        until.duration_since(self.job.created_at).as_secs().max(0) as u64
    }

    pub(in crate::slurm_commands) fn time_limit(&self, write: fn(u64) -> String) -> String {
        self.job.time_limit_seconds.map_or("UNLIMITED".into(), write)
    }

    /// Empty until it starts.
    pub(in crate::slurm_commands) fn node(&self) -> String {
        self.start().map(|_| node_name()).unwrap_or_default()
    }

    pub(in crate::slurm_commands) fn tasks(&self) -> u64 {
        self.option("ntasks").and_then(|tasks| tasks.parse().ok()).unwrap_or(1)
    }

    pub(in crate::slurm_commands) fn cpus(&self) -> u64 {
        self.job.cpus.or(self.job.request.cpus).map_or(self.tasks(), |cpus| cpus.ceil() as u64)
    }

    pub(in crate::slurm_commands) fn memory_mib(&self) -> Option<u64> {
        self.job.memory_mib.or(self.job.request.memory_mib)
    }

    pub(in crate::slurm_commands) fn priority(&self) -> i32 {
        if self.reason() == "JobHeldUser" { 0 } else { self.job.priority + PRIORITY_OFFSET }
    }

    pub(in crate::slurm_commands) fn restarts(&self) -> usize {
        self.job.attempts.len().saturating_sub(1)
    }

    /// As in `gres:gpu:a100:2`.
    pub(in crate::slurm_commands) fn gres(&self) -> Option<String> {
        let model = self.job.request.model.as_ref().map(|model| format!("{}:", model.replace(' ', "_")));
        let count = self.job.request.count();
        (count > 0).then(|| format!("gres:gpu:{}{count}", model.unwrap_or_default()))
    }

    /// What it asks for, by the names of Slurm's trackable resources, in the order that `squeue` has.
    pub(in crate::slurm_commands) fn resources(&self) -> Vec<String> {
        let gpus = self.job.request.count();
        let mut all = vec![format!("cpu={}", self.cpus())];
        all.extend(self.memory_mib().map(|mib| format!("mem={}", values::size(mib))));
        all.extend(["node=1".to_owned(), format!("billing={}", self.cpus())]);
        all.extend((gpus > 0).then(|| format!("gres/gpu={gpus}")));
        all
    }

    /// Only while it waits for them.
    pub(in crate::slurm_commands) fn dependency(&self) -> String {
        self.option("dependency").filter(|_| self.state() == JobState::PENDING).unwrap_or("(null)").to_owned()
    }

    /// Only its owner and administrators can know it.
    pub(in crate::slurm_commands) fn script(&self) -> Option<&BatchScript> {
        self.script.get_or_init(|| BatchScript::of_command(self.job.command.as_ref()?).map(Box::new)).as_deref()
    }

    pub(in crate::slurm_commands) fn is_batch(&self) -> bool {
        self.job.id.as_str().starts_with("sbatch-")
    }

    pub(in crate::slurm_commands) fn command(&self) -> String {
        let words = self.script().map(|script| &script.words).or(self.job.command.as_ref());
        words.map_or("(null)".into(), |words| words.join(" "))
    }

    pub(in crate::slurm_commands) fn folder(&self) -> String {
        self.script().map_or("(null)".into(), |script| script.chdir.clone())
    }

    /// The files for its input, output and errors. Waiting members have no names yet, and so get the patterns.
    pub(in crate::slurm_commands) fn files(&self) -> [String; 3] {
        let Some(script) = self.script() else { return ["(null)"; 3].map(String::from) };
        let member_of = self.job.member_of.as_ref().map(|it| (it.number, it.index));
        let names = FileNames {
            job: self.job.number,
            member_of,
            name: self.name(),
            user: self.user().into(),
            ..FileNames::default()
        };
        let (input, error) =
            (script.input.as_deref().unwrap_or("/dev/null"), script.error.as_ref().unwrap_or(&script.output));
        [input, &script.output, error].map(|pattern| {
            let file = if self.waiting.is_some() { pattern.into() } else { names.expand(pattern) };
            Path::new(&script.chdir).join(file).display().to_string()
        })
    }
}

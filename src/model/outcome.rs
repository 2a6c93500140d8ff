//! Every rule about a job's outcome. Whatever reports an outcome, or depends on one, has it from here.
//!
//! | To know | Ask |
//! |---|---|
//! | How an attempt has ended | [`Record::released`] |
//! | Whether only its record can tell that | [`needs_its_record`] |
//! | Whether it goes back to the queue, since it never began | [`waits_again`] |
//! | Whether its job gets another attempt | [`runs_again`] |
//! | How an array has ended | [`of_array`] |
//! | Whether those who wait for it may start | [`why_dependents_fail`] |
//!
//! A job, or a member of an array, has the outcome of its last attempt.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Cause, CommandReport, Condition, Ending, ExitStatus, JobEnd, Record, State};

/// The exit code that a shell gives for a command that it cannot find.
const NOT_FOUND: i32 = 127;
/// From the start of an attempt that fails to the start of the next. It doubles with each retry.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_secs(1);
pub(crate) const LONGEST_RETRY_INTERVAL: Duration = Duration::from_secs(60);

/// How a job, or one attempt of it, has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Outcome {
    /// Its command exited with 0 before anybody began to end it.
    Succeeded,
    /// Its command exited with another code, or died of a signal.
    Failed,
    /// Its owner or an administrator ended it.
    Cancelled,
    /// It reached its time limit, or its lease ran out.
    TimedOut,
    /// It went over its main memory, or over its share of a GPU's.
    OutOfMemory,
    /// It was preemptible or idle, and another job needed its GPUs.
    Preempted,
    /// A reboot, a drain, a requeue or the loss of its cgroup ended it.
    Interrupted,
    /// Its command never ran.
    NotStarted,
    /// What its command did could not be read. Also stands for an outcome from a later release.
    #[serde(other)]
    Unknown,
}

/// Why a job gets another attempt.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Rerun {
    Requeued,
    Continued,
    Retried { pause: Duration },
}

impl Outcome {
    pub(crate) fn in_words(self) -> &'static str {
        match self {
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::TimedOut => "timed out",
            Self::OutOfMemory => "out of memory",
            Self::Preempted => "preempted",
            Self::Interrupted => "interrupted",
            Self::NotStarted => "not started",
            Self::Unknown => "unknown",
        }
    }
}

impl Record {
    /// Its state once it has ended at `released_at`, by `ending`, and with what is known of its command.
    pub(crate) fn released(&self, ending: Ending, command: &CommandReport, released_at: Timestamp) -> State {
        let has_started = self.has_started() || command.status.is_some();
        let outcome = match ending.cause {
            _ if has_started => self.outcome_of_run(&ending, command),
            Cause::Cancelled | Cause::GivenBack => Some(Outcome::Cancelled),
            _ => Some(Outcome::NotStarted),
        };
        let status = match ending.cause {
            Cause::LaunchFailed | Cause::HostFault if !has_started => Some(ExitStatus::Code(NOT_FOUND)),
            _ => command.status,
        };
        let resources = self.resources().filter(|_| self.is_fenced()).cloned();
        State::Released { resources, granted_at: self.granted_at(), ending, released_at, outcome, status }
    }

    fn has_started(&self) -> bool {
        let has_launched = self.launch().is_some_and(|launch| launch.has_started);
        self.granted_at().is_some() && (has_launched || self.submitted().is_none())
    }

    fn had_memory_kill(&self) -> bool {
        self.resources().is_some_and(|resources| resources.memory.oom_kills > 0)
    }

    /// A program that is told that its time is nearly up saves its work and exits, often with 0. That cannot be told
    /// from its being done, and to run a finished program once more costs less than to take half of one for the whole.
    fn has_stopped_to_be_continued(&self, command: &CommandReport) -> bool {
        let is_after_signal = self.signalled_at.zip(command.exited_at).is_some_and(|(sent, exit)| exit.uptime >= sent);
        self.request.terms.continuations > 0 && is_after_signal && !command.was_terminated
    }

    /// What the command did, and when, comes first: an ending that began after its exit changes nothing.
    fn outcome_of_run(&self, ending: &Ending, command: &CommandReport) -> Option<Outcome> {
        match imposed_by(ending.cause) {
            Some(imposed) if !has_exited_before(ending, command) => Some(imposed),
            // A pipeline exits with the code of its last program, which may be 0 even so.
            _ if self.had_memory_kill() => Some(Outcome::OutOfMemory),
            _ if self.has_stopped_to_be_continued(command) => Some(Outcome::TimedOut),
            _ => match command.status {
                // Many a program saves its work on SIGTERM, and exits with 0.
                Some(ExitStatus::Code(0)) if command.was_terminated => Some(Outcome::Interrupted),
                Some(ExitStatus::Code(0)) => Some(Outcome::Succeeded),
                Some(_) => Some(Outcome::Failed),
                None if self.has_launch() || self.command.is_some() => Some(Outcome::Unknown),
                None => None,
            },
        }
    }
}

/// The outcome of a command that was still running when this began to end it. `None` if it leaves commands alone.
fn imposed_by(cause: Cause) -> Option<Outcome> {
    match cause {
        Cause::Exited | Cause::GivenBack => None,
        Cause::Cancelled => Some(Outcome::Cancelled),
        Cause::LeaseExpired | Cause::TimeLimit => Some(Outcome::TimedOut),
        Cause::OverShare => Some(Outcome::OutOfMemory),
        Cause::Idle | Cause::Preempted => Some(Outcome::Preempted),
        Cause::Requeued | Cause::Drained | Cause::Reboot | Cause::CgroupGone => Some(Outcome::Interrupted),
        Cause::GrantFailed | Cause::DependencyFailed | Cause::LaunchFailed | Cause::HostFault => {
            Some(Outcome::NotStarted)
        }
    }
}

/// Whether the command is known to have exited before anybody began to end it. The agent may learn of a shutdown only
/// afterwards, or may have lost an ending with its store. The supervisor's SIGTERM then tells that there was one.
pub(crate) fn has_exited_before(ending: &Ending, command: &CommandReport) -> bool {
    !command.was_terminated && command.exited_at.is_some_and(|at| at.uptime < ending.since.uptime)
}

/// Whether a submitted command that is ending would get a wrong outcome from its supervisor's note alone. Whoever
/// cancels it is told if that is not stored, and a restart finds out about a reboot or a lost cgroup by itself.
pub(crate) fn needs_its_record(record: &Record) -> bool {
    let is_imposed = |cause: Cause| imposed_by(cause).is_some() && !matches!(cause, Cause::Reboot | Cause::CgroupGone);
    let has_more_to_tell =
        record.cause().is_some_and(is_imposed) || record.signalled_at.is_some() || record.had_memory_kill();
    has_more_to_tell && record.submitted().is_some() && record.has_started() && !record.is_last_attempt()
}

/// Whether an allocation goes back to the queue once its cgroup has gone. A job whose command has not started is
/// used up only by a cancel, a lapsed lease or a fault of its own.
pub(crate) fn waits_again(record: &Record, ending: &Ending) -> bool {
    let is_final = matches!(
        ending.cause,
        Cause::Exited | Cause::GivenBack | Cause::Cancelled | Cause::LeaseExpired | Cause::LaunchFailed
    );
    record.awaits_launch() && !is_final
}

/// Whether the job of a released allocation gets another attempt, and why. A cancel is final.
pub(crate) fn runs_again(record: &Record) -> Option<Rerun> {
    let used = record.attempt.as_ref().filter(|attempt| !attempt.is_last)?.reruns;
    let terms = &record.request.terms;
    match record.outcome()? {
        _ if used.is_requeued => Some(Rerun::Requeued),
        Outcome::Preempted | Outcome::Interrupted if record.request.requeue => Some(Rerun::Requeued),
        Outcome::TimedOut if used.continuations < terms.continuations => Some(Rerun::Continued),
        Outcome::Failed if used.retries < terms.retries => {
            let ran = record.released_at()?.duration_since(record.granted_at()?.wall).try_into().unwrap_or_default();
            let interval = FIRST_RETRY_INTERVAL.saturating_mul(2u32.saturating_pow(used.retries));
            Some(Rerun::Retried { pause: interval.min(LONGEST_RETRY_INTERVAL).saturating_sub(ran) })
        }
        _ => None,
    }
}

/// From how many members have each outcome. Where those that have not succeeded differ, the array has `failed`,
/// unless it was cancelled as a whole.
pub(crate) fn of_array(members: &BTreeMap<Outcome, u32>, stopped_by: Option<Cause>) -> Outcome {
    let others: Vec<Outcome> = members.keys().copied().filter(|outcome| *outcome != Outcome::Succeeded).collect();
    match others[..] {
        [] => Outcome::Succeeded,
        [only] => only,
        _ if stopped_by == Some(Cause::Cancelled) => Outcome::Cancelled,
        _ => Outcome::Failed,
    }
}

/// `None` if a job that has ended lets those who wait for it start. Otherwise the end of "…, which".
pub(crate) fn why_dependents_fail(condition: Condition, JobEnd { outcome, exit_code, .. }: JobEnd) -> Option<String> {
    Some(match outcome {
        Some(Outcome::Succeeded) if condition == Condition::Failed => "has succeeded".into(),
        Some(Outcome::Succeeded) => return None,
        _ if matches!(condition, Condition::Ended | Condition::Failed) => return None,
        Some(Outcome::Failed) => exit_code.map_or("failed".into(), |code| format!("ended with exit code {code}")),
        Some(Outcome::Cancelled) => "was cancelled".into(),
        Some(Outcome::TimedOut) => "ran out of time".into(),
        Some(Outcome::OutOfMemory) => "ran out of memory".into(),
        Some(Outcome::Preempted) => "was preempted".into(),
        Some(Outcome::Interrupted) => "was interrupted".into(),
        Some(Outcome::NotStarted) => "never started".into(),
        Some(Outcome::Unknown) | None => "ended without an exit code".into(),
    })
}

/// Whether it is known not to have succeeded. A plain allocation that was given back has neither failed nor succeeded.
pub(crate) fn is_failure(outcome: Option<Outcome>) -> bool {
    outcome.is_some_and(|outcome| outcome != Outcome::Succeeded)
}

//! One allocation: the steps that its caller takes, and what any answer about it must say.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::process::Process;
use crate::support::{Host, Value, json, minors};

/// The length of a lease, and of a time limit.
pub const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// Its process comes with the grant or joins later, and its caller releases it.
    Released,
    /// Its process is in an attached cgroup, and its caller releases it.
    Attached,
    /// Its caller releases it at once, in the queue or not.
    Cancelled,
    Launched,
    /// Its launch comes with its request, and it may run after its caller's last job.
    Submitted,
    /// A submitted job whose caller changes its time limit and priority, and then ends it by a signal.
    Signalled,
    /// A submitted job that is to run after its caller's last job, which has failed.
    Doomed,
    /// It ends with its process.
    Exits,
    Leased,
    TimeLimited,
}

impl Kind {
    pub const COUNT: usize = 10;

    pub fn is_submitted(self) -> bool {
        matches!(self, Self::Submitted | Self::Signalled | Self::Doomed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    Request,
    AwaitGrant,
    Join,
    Attach,
    Launch,
    Renew,
    Change,
    AwaitStart,
    Signal,
    Exit,
    Release,
    AwaitEnd,
    ReadLog,
}

pub struct Job {
    pub id: String,
    pub kind: Kind,
    pub request: Value,
    /// The first is repeated until it has been answered.
    pub steps: VecDeque<Step>,
    pub process: Option<Process>,
    /// An answer has said that its process is behind the fence.
    pub is_inside: bool,
    pub exit_code: u8,
    /// Its caller has sent the release, or ended its process, or launched its command.
    pub was_told_to_end: bool,
    /// Before the first try of its request.
    pub created: Instant,
    /// Before the last renewal that was answered.
    pub renewed: Instant,
    /// After the first answer that showed the grant.
    pub granted: Option<Instant>,
    pub waited: bool,
    /// The last answer, or null.
    pub seen: Value,
}

impl Job {
    pub fn new(host: &Host, id: String, kind: Kind, chance: &mut Rng) -> Self {
        use Step::*;
        let process = (kind != Kind::Launched && !kind.is_submitted()).then(|| Process::start(host));
        let (joins_later, seconds) = (chance.bool(), DEADLINE.as_secs());
        let (mut request, steps): (Value, &[Step]) = match kind {
            Kind::Released if joins_later => (json!({}), &[AwaitGrant, Join, Release, AwaitEnd]),
            Kind::Released => (json!({}), &[AwaitGrant, Release, AwaitEnd]),
            Kind::Attached => (json!({}), &[AwaitGrant, Attach, AwaitGrant, Release, AwaitEnd]),
            Kind::Cancelled => (json!({}), &[Release, AwaitEnd]),
            Kind::Launched => (json!({}), &[AwaitGrant, Launch, AwaitEnd, ReadLog]),
            Kind::Submitted => (json!({"name": "batch"}), &[AwaitEnd, ReadLog]),
            Kind::Signalled => (json!({}), &[Change, AwaitStart, Signal, AwaitEnd, ReadLog]),
            Kind::Doomed => (json!({}), &[AwaitEnd]),
            Kind::Exits => (json!({"release_when_empty": true}), &[AwaitGrant, Exit, AwaitEnd]),
            Kind::Leased => (json!({"lease_seconds": seconds}), &[Renew, AwaitGrant, Renew, Renew, AwaitEnd]),
            Kind::TimeLimited => (json!({"time_limit_seconds": seconds}), &[AwaitGrant, AwaitEnd]),
        };
        let is_slow = matches!(kind, Kind::Leased | Kind::TimeLimited);
        request["gpu_count"] = json!(if is_slow { 1 } else { chance.u32(0..4) });
        request["queue"] = json!(is_slow || chance.u32(0..4) > 0);
        if let Some(process) = process.as_ref().filter(|_| !steps.contains(&Join) && !steps.contains(&Attach)) {
            request["pids"] = json!([process.pid()]);
        }
        Self {
            id,
            kind,
            request,
            steps: [&[Request], steps].concat().into(),
            process,
            is_inside: false,
            exit_code: if chance.bool() { 0 } else { chance.u8(0..100) },
            was_told_to_end: false,
            created: Instant::now(),
            renewed: Instant::now(),
            granted: None,
            waited: false,
            seen: Value::Null,
        }
    }

    pub fn path(&self) -> String {
        format!("/v1/allocations/{}", self.id)
    }

    /// The only reason for which it may end.
    fn reason(&self) -> &'static str {
        match self.kind {
            Kind::Released | Kind::Attached | Kind::Cancelled => "requested",
            Kind::Launched | Kind::Submitted | Kind::Signalled | Kind::Exits => "exited",
            Kind::Doomed => "dependency_failed",
            Kind::Leased => "lease_expired",
            Kind::TimeLimited => "time_limit",
        }
    }

    pub fn may_have_ended(&self) -> bool {
        match self.kind {
            Kind::Leased => self.renewed.elapsed() >= DEADLINE,
            Kind::TimeLimited => self.created.elapsed() >= DEADLINE,
            Kind::Submitted | Kind::Doomed => true,
            _ => self.was_told_to_end,
        }
    }

    /// Checks an answer against the request and against the earlier answers.
    pub fn observe(&mut self, now: Value) {
        let (before, kind) = (&self.seen, self.kind);
        let rank =
            |one: &Value| ["queued", "active", "releasing", "released"].iter().position(|it| one["state"] == *it);
        assert!(rank(&now).is_some() && rank(&now) >= rank(before), "the state went back from {before} to {now}");
        for field in ["created_at", "granted_at", "released_at", "release_reason", "exit_code"] {
            assert!(before[field].is_null() || before[field] == now[field], "{field} changed from {before} to {now}");
        }
        if kind == Kind::Signalled && !self.steps.contains(&Step::Change) {
            assert_eq!(
                (&now["time_limit_seconds"], &now["priority"]),
                (&json!(3600), &json!(1)),
                "a change is lost: {now}"
            );
        }
        assert!(kind != Kind::Doomed || now["granted_at"].is_null(), "it was granted after a failed job: {now}");
        self.waited |= now["state"] == "queued";
        if !now["granted_at"].is_null() {
            assert_eq!(json!(minors(&now).len()), self.request["gpu_count"], "{now}");
            assert!(self.granted.is_none() || before["gpus"] == now["gpus"], "GPUs changed from {before} to {now}");
            self.granted.get_or_insert_with(Instant::now);
            self.is_inside |= !self.request["pids"].is_null();
        }
        if now["state"] == "releasing" || now["state"] == "released" {
            assert!(self.may_have_ended(), "a job of the kind {kind:?} ended too early: {now}");
            assert_eq!(now["release_reason"], self.reason(), "a job of the kind {kind:?} has the wrong reason: {now}");
        }
        if now["state"] == "released" {
            let exit_code =
                matches!(kind, Kind::Launched | Kind::Submitted | Kind::Signalled).then_some(self.exit_code);
            assert_eq!(now["exit_code"], json!(exit_code), "{now}");
            if let Some(process) = self.process.as_mut().filter(|_| self.is_inside) {
                assert_eq!(process.opens(), None, "a process outlived its allocation: {now}");
            }
        }
        self.seen = now;
    }
}

//! One test for each rule, in files named after those that have the rules.

mod admit;
mod arrays;
mod attempts;
mod clock;
mod control;
mod deadlines;
mod faults;
mod gpus;
mod grant;
mod hard_limits;
mod idle;
mod jobs;
mod make_room;
mod measure;
mod outcomes;
mod queue;
mod recovery;
mod release;
mod storage;

use std::time::Duration;

use super::kernel::*;
use super::world::*;
use crate::ledger::*;
use crate::model::*;

const MOMENT: Duration = Duration::from_millis(300);

fn id(name: &str) -> AllocationId {
    name.parse().unwrap()
}

fn queued(count: u32) -> Request {
    Request { queue: true, ..Request::gpus(count) }
}

fn named(gpu: &str) -> Request {
    Request { gpu_ids: Some(vec![gpu.into()]), ..Request::default() }
}

fn job(program: &'static str) -> Ask {
    submission(program, Request::gpus(1))
}

fn after(program: &'static str, others: &[&str]) -> Ask {
    submission(program, Request { after: others.iter().map(|other| id(other)).collect(), ..Request::gpus(1) })
}

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

impl World {
    /// Whether the call has made something new.
    fn call(&mut self, caller: Caller, name: &str, command: Command) -> Result<bool, Code> {
        let ticket = self.ticket();
        self.handle(Event::Call(Call { ticket, caller, id: id(name), command }));
        self.settle();
        let reply = self.replies.remove(&ticket).ok_or(Code::Internal)?;
        Ok(matches!(
            reply.map_err(|refusal| refusal.code)?,
            Answer::Allocation { is_new: true, .. } | Answer::Job { is_new: true }
        ))
    }

    fn ask(&mut self, caller: Caller, name: &str, request: impl Into<Ask>) -> Result<Phase, Code> {
        self.call(caller, name, self.application(request)).map(|_| self.phase(name))
    }

    /// As the user whom it runs as. False for a repeat.
    fn submit(&mut self, name: &str, ask: Ask) -> Result<bool, Code> {
        self.call(user(ask.uid), name, Command::Submit(self.new_request(ask)))
    }

    fn cancel(&mut self, name: &str) {
        self.call(root(), name, Command::Cancel { grace: GRACE, reason: None }).unwrap();
        self.pass(MOMENT);
    }

    /// As the store has it.
    fn job(&self, name: &str) -> Job {
        self.store.saved.job(&id(name)).unwrap()
    }

    fn outcome(&self, name: &str) -> Option<Outcome> {
        self.job(name).end?.outcome
    }

    fn has_run(&self, name: &str) -> bool {
        self.runs.iter().any(|run| run.record.id == id(name))
    }

    fn charged_seconds(&self, name: &str) -> i64 {
        let intervals = self.store.saved.intervals.values().filter(|interval| interval.id == name);
        intervals.map(|interval| interval.ended - interval.began + 1000).sum::<i64>() / 1_000_000
    }

    /// Grants it with one process inside, and gives its pid.
    fn run(&mut self, name: &str, request: Request) -> u32 {
        let pid = self.kernel.spawn(1000, LOGINS);
        assert_eq!(self.ask(user(1000), name, Request { pids: vec![pid], ..request }), Ok(Phase::Active));
        pid
    }

    fn release(&mut self, name: &str, grace: Option<Duration>) -> Phase {
        self.call(root(), name, Command::Release { grace, reason: None }).unwrap();
        self.phase(name)
    }

    fn exit(&mut self, pid: u32) {
        self.end_process(pid, None);
        self.pass(MOMENT);
    }

    fn command_of(&self, name: &str) -> u32 {
        self.runs.iter().rfind(|run| run.record.id == id(name)).unwrap().pid
    }

    fn end_command_of(&mut self, name: &str) {
        self.exit(self.command_of(name));
    }

    fn next_attempt(&self, name: &str) -> Option<String> {
        self.record(name).attempt.as_ref()?.next.as_ref().map(ToString::to_string)
    }

    fn record(&self, name: &str) -> &Record {
        self.ledger.node().record(&id(name)).or(self.store.saved.records.get(&id(name))).unwrap()
    }

    fn phase(&self, name: &str) -> Phase {
        self.record(name).phase()
    }

    fn end_of(&self, name: &str) -> (Phase, Option<ReleaseReason>) {
        (self.phase(name), self.record(name).release_reason())
    }

    fn has_warning(&self, code: &str) -> bool {
        self.ledger.node().warnings().iter().any(|warning| warning.code == code)
    }

    fn restart(&mut self) {
        self.crash();
        self.start();
        self.settle();
    }

    fn poll(&mut self) {
        let round = self.round(None);
        self.handle(Event::GpusPolled(round));
        self.settle();
    }

    fn inspect(&mut self) {
        self.handle(self.inspection());
        self.settle();
    }

    fn cordon(&mut self, gpu: Option<&str>, on: bool) {
        let (ticket, cordon) = (self.ticket(), on.then_some(Cordon::default()));
        self.handle(Event::Cordon(CordonRequest { ticket, caller: root(), gpu: gpu.map(String::from), cordon }));
        self.settle();
        assert!(self.replies[&ticket].is_ok());
    }

    fn limit(&mut self, limits: Policy) {
        self.limits = limits.clone();
        self.handle(Event::PolicyChanged(limits));
    }
}

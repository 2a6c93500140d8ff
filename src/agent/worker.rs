//! Threads for slow effects.

use std::sync::mpsc;

use super::Agent;
use crate::ledger::Event;

type Job = Box<dyn FnOnce(&Agent) -> Event + Send>;

/// A thread that does one job at a time, and sends the ledger the outcome of each.
pub(super) struct Worker(mpsc::Sender<Job>);

impl Worker {
    pub(super) fn new(name: &str, agent: &Agent) -> Self {
        let (sender, jobs) = mpsc::channel::<Job>();
        let agent = agent.clone();
        spawn(name, move || jobs.into_iter().for_each(|job| agent.send(job(&agent))));
        Self(sender)
    }

    /// Gives `None`, since there is no outcome yet.
    pub(super) fn start(&self, job: impl FnOnce(&Agent) -> Event + Send + 'static) -> Option<Event> {
        self.0.send(Box::new(job)).expect("a worker runs as long as the process");
        None
    }
}

pub(super) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) {
    std::thread::Builder::new().name(name.to_owned()).spawn(body).expect("the agent cannot run without its threads");
}

//! When to look again at each allocation that ends with its processes.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use tokio::task::AbortHandle;

use super::Agent;
use super::escaped::Escapes;
use crate::model::AllocationId;
use crate::process;

const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Watch {
    due: Option<Instant>,
    pause: Duration,
    witness: Option<Witness>,
    pub terminated: bool,
    pub killing: bool,
    pub escapes: Escapes,
}

/// One of its processes. Until that ends, the cgroup need not be read.
struct Witness {
    pid: u32,
    has_ended: bool,
    waiting: AbortHandle,
}

impl Drop for Witness {
    fn drop(&mut self) {
        self.waiting.abort();
    }
}

#[derive(Default)]
pub(super) struct Watches {
    all: HashMap<AllocationId, Watch>,
    schedule: BTreeSet<(Instant, AllocationId)>,
    /// No sweep starts before this.
    rest: Option<Instant>,
}

impl Watches {
    pub(super) fn has(&self, id: &AllocationId) -> bool {
        self.all.contains_key(id)
    }

    pub(super) fn of(&mut self, id: &AllocationId) -> &mut Watch {
        self.all.entry(id.clone()).or_default()
    }

    pub(super) fn end(&mut self, id: &AllocationId) {
        if let Some(due) = self.all.remove(id).and_then(|watch| watch.due) {
            self.schedule.remove(&(due, id.clone()));
        }
    }

    /// Something has changed, so the pauses start short again.
    pub(super) fn soon(&mut self, id: &AllocationId) {
        self.of(id).pause = Duration::ZERO;
        self.later(id);
    }

    /// After twice the last pause.
    pub(super) fn later(&mut self, id: &AllocationId) {
        let watch = self.of(id);
        watch.pause = (watch.pause * 2).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
        let due = Instant::now() + watch.pause;
        self.set_due(id, Some(due));
    }

    /// Not before this process has ended.
    pub(super) fn after(&mut self, id: &AllocationId, pid: u32, agent: &Agent) {
        let watch = self.of(id);
        match &watch.witness {
            // The kernel lists a process for a moment after its end.
            Some(witness) if witness.pid == pid && witness.has_ended => return self.later(id),
            Some(witness) if witness.pid == pid => {}
            _ => {
                let (teller, id) = (agent.clone(), id.clone());
                let waiting = agent.runtime.spawn(async move {
                    process::ended(pid).await;
                    teller.tell(move |core| core.watches.hear_of_end(&id, pid));
                });
                watch.witness = Some(Witness { pid, has_ended: false, waiting: waiting.abort_handle() });
            }
        }
        self.set_due(id, None);
    }

    fn hear_of_end(&mut self, id: &AllocationId, pid: u32) {
        let witness = self.all.get_mut(id).and_then(|watch| watch.witness.as_mut());
        if let Some(witness) = witness.filter(|witness| witness.pid == pid) {
            witness.has_ended = true;
            self.of(id).pause = Duration::ZERO;
            self.set_due(id, Some(Instant::now()));
        }
    }

    pub(super) fn next_sweep(&self) -> Option<Instant> {
        self.schedule.first().map(|(due, _)| self.rest.map_or(*due, |rest| rest.max(*due)))
    }

    /// Those to look at now.
    pub(super) fn due(&self, now: Instant) -> Vec<AllocationId> {
        let rested = self.rest.is_none_or(|rest| rest <= now);
        self.schedule.iter().take_while(|(due, _)| rested && *due <= now).map(|(_, id)| id.clone()).collect()
    }

    /// However many there are, sweeping takes a tenth of the owner's time at most.
    pub(super) fn rest_after(&mut self, sweep: Duration) {
        self.rest = Some(Instant::now() + sweep * 9);
    }

    fn set_due(&mut self, id: &AllocationId, due: Option<Instant>) {
        if let Some(old) = std::mem::replace(&mut self.of(id).due, due) {
            self.schedule.remove(&(old, id.clone()));
        }
        self.schedule.extend(due.map(|due| (due, id.clone())));
    }
}

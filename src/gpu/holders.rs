//! Who has a GPU open, from `/proc/*/fd`: the answer of last resort, where no driver says who computes.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use nix::time::{ClockId, clock_gettime};

use super::worker::{Worker, lock};
use super::{device_at, host};
use crate::model::DeviceNumber;

/// The processor time that scanning earns in a round: 0.1% of a core at the default interval.
const ALLOWANCE: Duration = Duration::from_millis(2);
/// How long a round waits for a scan of nodes that were not watched before.
const FIRST_SCAN: Duration = Duration::from_millis(500);

struct Holder {
    pid: u32,
    node: DeviceNumber,
    descriptor: PathBuf,
}

impl Holder {
    fn holds(&self) -> bool {
        device_at(&self.descriptor) == Some(self.node)
    }
}

#[derive(Default)]
struct State {
    watched: BTreeSet<DeviceNumber>,
    holders: Vec<Holder>,
    /// Processor time spent and not yet earned.
    debt: Duration,
}

pub(super) struct Holders {
    worker: Worker<()>,
    state: Arc<Mutex<State>>,
}

impl Holders {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self { worker: Worker::spawn("gpu-holders", || ())?, state: Arc::default() })
    }

    /// One round: the pids that the last scan found on `nodes`, and that still have them open.
    pub(super) fn of(&self, nodes: BTreeSet<DeviceNumber>) -> BTreeSet<(DeviceNumber, u32)> {
        let mut state = lock(&self.state);
        state.debt = state.debt.saturating_sub(ALLOWANCE);
        let is_new = !nodes.is_subset(&state.watched);
        if nodes.is_empty() {
            state.watched.clear();
        } else if !self.worker.is_stuck() && (is_new || state.debt.is_zero()) {
            state.watched = nodes.clone();
            drop(state);
            let (shared, wanted) = (self.state.clone(), nodes.clone());
            self.worker.run(if is_new { FIRST_SCAN } else { Duration::ZERO }, move |()| {
                let start = thread_time();
                let holders = scan(&wanted);
                let mut state = lock(&shared);
                // Those that have left stay until the next round, so that `has_left` still knows of them.
                state.holders.retain(|held| !held.holds());
                state.holders.extend(holders);
                state.debt = thread_time().saturating_sub(start);
            });
            state = lock(&self.state);
        }
        state.holders.retain(|held| nodes.contains(&held.node) && held.holds());
        state.holders.iter().map(|held| (held.node, held.pid)).collect()
    }

    /// The last round listed it, and it has closed all of those nodes since.
    pub(super) fn has_left(&self, pid: u32) -> bool {
        let state = lock(&self.state);
        let mut own = state.holders.iter().filter(|held| held.pid == pid).peekable();
        own.peek().is_some() && !own.any(Holder::holds)
    }
}

fn thread_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

fn scan(nodes: &BTreeSet<DeviceNumber>) -> Vec<Holder> {
    let mut holders = Vec::new();
    for (pid, process) in host::numbered("/proc", "") {
        for descriptor in process.join("fd").read_dir().into_iter().flatten().flatten().map(|entry| entry.path()) {
            // To stat an open file can block on its server for good; to read its name cannot.
            let in_dev = descriptor.read_link().is_ok_and(|file| file.iter().any(|part| part == "dev"));
            if let Some(node) = in_dev.then(|| device_at(&descriptor)).flatten().filter(|node| nodes.contains(node)) {
                holders.push(Holder { pid, node, descriptor });
            }
        }
    }
    holders
}

//! The shell around the ledger, and the handle that the API reaches it by. Nothing here decides anything.
//!
//! ```text
//!   requests ──┐                                 ┌──► executor ──► fence, process
//!   observe ───┼── Event ──► driver ──► Effect ──┼──► persister ──► store, labels
//!   timer ─────┘              ▲  (Ledger::apply) └──► publisher ──► snapshot, events, CDI specs, replies
//!                             └── each outcome, as another Event
//! ```

mod driver;
mod earlier_logs;
mod events;
mod executor;
mod gpu_memory;
mod history;
mod jobs;
mod launch_room;
mod login;
mod mirror;
mod observe;
mod persister;
mod policy;
mod publisher;
mod reads;
mod requests;
mod reservations;
mod start;
mod syncer;
mod upgrade;
mod usage;
mod worker;

use std::sync::{Arc, OnceLock, mpsc};

use tokio::sync::watch;

use crate::config::Config;
use crate::fence::Fence;
use crate::gpu::{self, Hardware};
pub(crate) use crate::ledger::{Caller, RequeueScope};
use crate::ledger::{Event, Forecast, NodeState};
use crate::model::{Code, Now, Refusal, Warning};
use crate::store::Archive;
pub(crate) use events::Change;
pub(crate) use jobs::{Entry, Found, SearchWords, Selection};
pub(crate) use mirror::Mirror;
pub(crate) use policy::policy;
pub(crate) use start::{Starting, make_state_folder, teardown};

/// The state at one moment.
#[derive(Clone)]
pub(crate) struct Snapshot {
    pub node: NodeState,
    pub warnings: Vec<Warning>,
    /// That of the last event.
    pub revision: u64,
    taken_at: jiff::Timestamp,
    forecast: OnceLock<Forecast>,
}

impl Snapshot {
    fn new(node: NodeState, warnings: Vec<Warning>, revision: u64) -> Self {
        Self { node, warnings, revision, taken_at: jiff::Timestamp::now(), forecast: OnceLock::new() }
    }

    /// The first reader that needs it works it out.
    pub(crate) fn forecast(&self) -> &Forecast {
        self.forecast.get_or_init(|| Forecast::new(&self.node, now()))
    }
}

/// What all of the agent's threads have in common.
pub(crate) struct Shared {
    /// As they were at the start.
    pub settings: Config,
    pub node_name: String,
    /// Tells this run of the agent from any other, on any host.
    pub instance: String,
    pub fence: Fence,
    hardware: Hardware,
    archive: Archive,
    launch_room: launch_room::LaunchRoom,
    events: events::Log,
    snapshots: watch::Sender<Arc<Snapshot>>,
    inbox: mpsc::Sender<Event>,
    replies: requests::Replies,
    runtime: tokio::runtime::Handle,
}

#[derive(Clone)]
pub(crate) struct Agent(Arc<Shared>);

impl std::ops::Deref for Agent {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Agent {
    pub(crate) fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub(crate) fn subscribe(&self) -> watch::Receiver<Arc<Snapshot>> {
        self.snapshots.subscribe()
    }

    /// It is dropped only if the agent has failed to start.
    fn send(&self, event: Event) {
        let _ = self.inbox.send(event);
    }
}

/// A GPU's name with a `/dev` path turned into its number, which the ledger can resolve.
pub(crate) fn gpu_name(name: &str) -> String {
    let device = name.starts_with("/dev/").then(|| gpu::device_at(name.as_ref())).flatten();
    device.map_or_else(|| name.to_owned(), |device| device.to_string())
}

pub(crate) fn now() -> Now {
    let uptime = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME).expect("Linux has this clock");
    Now { wall: jiff::Timestamp::now(), uptime: uptime.into() }
}

pub(crate) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        // A panic has ended the process already, so the runtime is shutting down.
        Err(_) => std::future::pending().await,
    }
}

/// An error with its causes, as the ledger takes it.
fn cause(error: anyhow::Error) -> String {
    format!("{error:#}")
}

fn failed(error: anyhow::Error) -> Refusal {
    Code::EnforcementFailed.because(cause(error))
}

fn unavailable(error: anyhow::Error) -> Refusal {
    crate::ledger::unavailable(&cause(error))
}

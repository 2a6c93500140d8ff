//! Keeps a copy of the active allocations, somewhere outside the agent, in step with the answers.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, OnceLock};

use tokio::sync::Mutex;

use super::view;
use crate::agent::{Agent, Snapshot, blocking};
use crate::model::{Phase, Record};
use crate::wire::{Allocation, AllocationId, DeviceNumber};

/// Such a copy. Its methods may block, and are called one at a time.
pub(crate) trait Mirror: Send + 'static {
    /// An allocation is active, and is new or may have changed.
    fn show(&mut self, allocation: &Allocation, shared_devices: &[DeviceNumber]);

    /// One that was shown is active no more.
    fn hide(&mut self, id: &AllocationId);

    /// All that survived a restart have been shown, so whatever else is left of earlier runs can go.
    fn tidy(&mut self);
}

#[derive(Clone, Default)]
pub(super) struct Mirrored(OnceLock<Arc<Mutex<Progress>>>);

struct Progress {
    mirror: Box<dyn Mirror>,
    revision: Option<u64>,
    shown: HashMap<AllocationId, Arc<Record>>,
    shared_devices: BTreeSet<DeviceNumber>,
}

impl Mirrored {
    pub(super) async fn start(&self, mirror: Box<dyn Mirror>, agent: &Agent) {
        let (mut changes, snapshot) = (agent.subscribe(), agent.snapshot());
        let mut progress = Progress { mirror, revision: None, shown: HashMap::new(), shared_devices: BTreeSet::new() };
        let progress = blocking(move || {
            progress.advance(&snapshot);
            progress.mirror.tidy();
            progress
        })
        .await;
        self.0.get_or_init(|| Arc::new(Mutex::new(progress)));
        let (mirrored, agent) = (self.clone(), agent.clone());
        tokio::spawn(async move {
            loop {
                // A shared device can appear without an event.
                let _ = tokio::time::timeout(agent.settings.cgroups.reconcile_interval(), changes.changed()).await;
                mirrored.catch_up(&agent).await;
            }
        });
    }

    /// Returns once the mirror shows what the agent knew at the call, or something later.
    pub(super) async fn catch_up(&self, agent: &Agent) {
        let Some(progress) = self.0.get() else { return };
        let mut progress = progress.clone().lock_owned().await;
        // Taken under the lock, so that the mirror never goes back in time.
        let snapshot = agent.snapshot();
        if progress.revision != Some(snapshot.revision) || progress.shared_devices != snapshot.inventory.shared_devices
        {
            blocking(move || progress.advance(&snapshot)).await;
        }
    }
}

impl Progress {
    fn advance(&mut self, snapshot: &Snapshot) {
        let is_active = |record: &&Arc<Record>| record.phase == Phase::Active;
        for (id, _) in self.shown.extract_if(|id, _| snapshot.ledger.record(id).filter(is_active).is_none()) {
            self.mirror.hide(&id);
        }
        if self.shared_devices != snapshot.inventory.shared_devices {
            self.shared_devices.clone_from(&snapshot.inventory.shared_devices);
            self.shown.clear();
        }
        let shared_devices = Vec::from_iter(self.shared_devices.iter().copied());
        for record in snapshot.ledger.records().filter(is_active) {
            if self.shown.get(&record.id).is_none_or(|shown| !Arc::ptr_eq(shown, record)) {
                self.mirror.show(&view::allocation(snapshot, record), &shared_devices);
                self.shown.insert(record.id.clone(), record.clone());
            }
        }
        self.revision = Some(snapshot.revision);
    }
}

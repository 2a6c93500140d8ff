//! The effects on the store and the labels.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::syncer::Syncer;
use super::upgrade::ThisHost;
use super::{Agent, cause, start};
use crate::fence::{self, NewerLabel};
use crate::ledger::{EarlierRun, Event, StoreEffect, Traces, Unreadable, unavailable};
use crate::model::{Batch, Code, Launch, Record, Refusal};
use crate::process::launch;
use crate::store::{self, NewerFormat, Numbers, Store};

pub(super) struct Persister {
    store: Option<Store>,
    folder: PathBuf,
    retention: Duration,
    max_user_bytes: u64,
    numbers: Arc<Numbers>,
    syncer: Syncer,
    agent: Agent,
}

impl Persister {
    pub(super) fn new(agent: &Agent) -> Self {
        let retention = Duration::from_secs(agent.settings.retention_seconds.into());
        let numbers = Arc::new(Numbers::read(&agent.settings.state_dir(), &agent.snapshot().node.settings().boot_id));
        Self {
            store: None,
            folder: agent.settings.state_dir(),
            retention,
            max_user_bytes: agent.max_user_bytes(),
            syncer: Syncer::new(agent, numbers.clone()),
            numbers,
            agent: agent.clone(),
        }
    }

    /// The highest that an earlier run may have used.
    pub(super) fn last_number(&self) -> u64 {
        self.numbers.last()
    }

    /// Gives the result of a quick effect.
    pub(super) fn run(&mut self, effect: StoreEffect) -> Option<Event> {
        Some(match effect {
            StoreEffect::Open => {
                let opened = self.open().map_err(unreadable);
                if let Some(Err(error)) = self.store.as_ref().map(Store::fill_reserve) {
                    tracing::debug!("{error:#}");
                }
                Event::StoreOpened(opened)
            }
            StoreEffect::LookUp(lookup) => {
                Event::LookedUp(lookup.id.clone(), self.with_store("read", |store| store.look_up(&lookup)))
            }
            StoreEffect::Label(record) => Event::Labelled(record.id.clone(), label(&record).map_err(cause)),
            StoreEffect::Save(batch) => {
                let saved = self.save(&batch);
                Event::Saved(batch, saved)
            }
            StoreEffect::Sync(waiters) => {
                self.syncer.start(waiters);
                return None;
            }
            StoreEffect::Prune(now) => {
                let cutoff = now.checked_sub(self.retention).unwrap_or(jiff::Timestamp::MIN);
                let pruned =
                    self.with_store("prune", |store| store.prune_history(now).and_then(|()| store.prune(cutoff)));
                self.publish_launch_bytes();
                Event::Pruned(pruned)
            }
        })
    }

    fn save(&mut self, batch: &Batch) -> Result<(), String> {
        self.note_numbers(batch).map_err(cause)?;
        self.with_store("write", |store| store.save(batch))?;
        let has_launch = |(_, record): &(_, Option<Arc<Record>>)| record.as_ref().is_some_and(|it| it.has_launch());
        if !batch.jobs.is_empty() || batch.records.iter().any(has_launch) {
            self.publish_launch_bytes();
        }
        Ok(())
    }

    /// The limit of the numbers is synced ahead of them, and with each submit. So a grant waits for that only if it is
    /// the first of this run, or comes right behind a large array.
    fn note_numbers(&self, batch: &Batch) -> Result<()> {
        if self.numbers.note(batch.checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.last_number))? {
            self.syncer.start(Vec::new());
        }
        let mut records = batch.records.iter().filter_map(|(_, record)| record.as_ref());
        if records.any(|record| record.submitted().is_none() && !self.numbers.is_safe(record.number())) {
            self.numbers.sync()?;
        }
        Ok(())
    }

    fn publish_launch_bytes(&self) {
        if let Some(Ok(bytes)) = self.store.as_ref().map(Store::launch_bytes) {
            self.agent.launch_room.set_stored(bytes);
        }
    }

    /// The launch that came with a record's request.
    pub(super) fn submitted_launch(&mut self, record: &Record) -> Result<Arc<Launch>, Refusal> {
        let found = self.with_store("read", |store| store.launch_of(record)).map_err(|cause| unavailable(&cause))?;
        found.map(Arc::new).ok_or_else(|| Code::NotFound.because("it was lost with the agent's store"))
    }

    fn with_store<T>(&mut self, verb: &str, action: impl FnOnce(&mut Store) -> Result<T>) -> Result<T, String> {
        let outcome = action(self.store.as_mut().ok_or("the store cannot be opened; see the node's warnings")?);
        // Opening it again makes a missing table, or sets a damaged file aside.
        self.store.take_if(|_| outcome.as_ref().is_err_and(store::needs_reopening));
        outcome.map_err(|error| format!("cannot {verb} the store: {error:#}"))
    }

    fn open(&mut self) -> Result<Option<Box<EarlierRun>>> {
        if self.store.as_ref().is_some_and(Store::is_in_place) {
            return Ok(None);
        }
        self.store = None;
        start::make_state_folder(&self.folder)?;
        let opened = Store::open(&self.folder, &ThisHost::new(self.folder.clone()), self.max_user_bytes);
        let (store, contents) =
            opened.with_context(|| format!("cannot open the store in {}", self.folder.display()))?;
        let traces_of = |record: &Record| {
            let label = match record.cgroup().map(fence::read_record).transpose() {
                Err(error) if error.is::<NewerLabel>() => return Err(error),
                // Its repair reports a label that cannot be read.
                label => label.ok().flatten().flatten(),
            };
            let command =
                launch::folder_of(&self.folder, record).map(|folder| launch::report(&folder)).unwrap_or_default();
            Ok(Traces { label, command })
        };
        let traces = contents.records.iter().map(traces_of).collect::<Result<_>>()?;
        // If it fails, so does the next save that has a new number.
        let _ = self.numbers.reopen();
        self.store = Some(store);
        self.publish_launch_bytes();
        Ok(Some(Box::new(EarlierRun { store: contents, traces })))
    }
}

/// A cgroup that has gone needs none.
fn label(record: &Record) -> Result<()> {
    let Some(cgroup) = record.cgroup() else { return Ok(()) };
    fence::write_record(cgroup, record).or_else(|error| if fence::is_there(&cgroup.path) { Err(error) } else { Ok(()) })
}

pub(super) fn unreadable(error: anyhow::Error) -> Unreadable {
    Unreadable { is_from_newer_release: error.is::<NewerFormat>() || error.is::<NewerLabel>(), cause: cause(error) }
}

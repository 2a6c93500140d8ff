//! The effects on the store and the labels.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{cause, now, start};
use crate::config::Config;
use crate::fence::{self, NewerLabel};
use crate::ledger::{Batch, Event, StoreContents, StoreEffect, Subject, Unreadable, unavailable};
use crate::model::{Code, Launch, Record, Refusal};
use crate::store::{self, NewerFormat, Store};

pub(super) struct Persister {
    store: Option<Store>,
    folder: PathBuf,
    retention: Duration,
}

impl Persister {
    pub(super) fn new(settings: &Config) -> Self {
        Self {
            store: None,
            folder: settings.state_dir(),
            retention: Duration::from_secs(settings.retention_seconds.into()),
        }
    }

    pub(super) fn run(&mut self, effect: StoreEffect) -> Event {
        match effect {
            StoreEffect::Open => Event::StoreOpened(self.open().map_err(unreadable)),
            StoreEffect::LookUp(id) => {
                let found = self.with_store("read", |store| store.released(&id));
                Event::LookedUp(id, found.map(|record| record.map(Arc::new)))
            }
            StoreEffect::LookUpDependencies(id, others) => {
                let find = |store: &mut Store| {
                    others.into_iter().map(|other| Ok((other.clone(), store.released(&other)?.map(Arc::new)))).collect()
                };
                Event::DependenciesLookedUp(id, self.with_store("read", find))
            }
            StoreEffect::Label(record) => Event::Labelled(record.id.clone(), label(&record).map_err(cause)),
            StoreEffect::Save(batch) => {
                let Batch { records, launches, retries, holds, past_use, inventory } = &batch;
                let changes =
                    store::Changes { records, launches, retries, holds, past_use, inventory: inventory.as_deref() };
                let saved = self.with_store("write", |store| store.save(&changes));
                Event::Saved(batch, saved)
            }
            StoreEffect::NoteUptime => {
                let outcome = self.with_store("write", Store::note_uptime);
                Event::Reported { subject: Subject::Node("uptime"), code: "store_unavailable", outcome }
            }
            StoreEffect::Prune => {
                let cutoff = now().wall.checked_sub(self.retention).unwrap_or(jiff::Timestamp::MIN);
                Event::Pruned(self.with_store("prune", |store| store.prune(cutoff)))
            }
        }
    }

    /// The launch that came with a record's request.
    pub(super) fn submitted_launch(&mut self, record: &Record) -> Result<Arc<Launch>, Refusal> {
        let found = self.with_store("read", |store| store.launch(record)).map_err(|cause| unavailable(&cause))?;
        found.map(Arc::new).ok_or_else(|| Code::NotFound.because("it was lost with the agent's store"))
    }

    fn with_store<T>(&mut self, verb: &str, action: impl FnOnce(&mut Store) -> Result<T>) -> Result<T, String> {
        let outcome = action(self.store.as_mut().ok_or("the store cannot be opened; see the node's warnings")?);
        // Opening it again makes a missing table, or sets a damaged file aside.
        self.store.take_if(|_| outcome.as_ref().is_err_and(store::needs_reopening));
        outcome.map_err(|error| format!("cannot {verb} the store: {error:#}"))
    }

    fn open(&mut self) -> Result<Option<Box<StoreContents>>> {
        if self.store.as_ref().is_some_and(Store::is_in_place) {
            return Ok(None);
        }
        self.store = None;
        start::make_state_folder(&self.folder)?;
        let opened = Store::open(&self.folder);
        let (store, contents) =
            opened.with_context(|| format!("cannot open the store in {}", self.folder.display()))?;
        let with_label = |record: Record| match record.cgroup().map(fence::read_record).transpose() {
            Err(error) if error.is::<NewerLabel>() => Err(error),
            // Its repair reports a label that cannot be read.
            label => Ok((record, label.ok().flatten().flatten())),
        };
        let awaited = BTreeSet::from_iter(contents.records.iter().flat_map(|record| &record.waits_for));
        let dependencies = awaited.into_iter().filter_map(|id| store.released(id).ok()?).collect();
        let records = contents.records.into_iter().map(with_label).collect::<Result<_>>()?;
        self.store = Some(store);
        let store::Contents { inventory, past_use, set_aside, damaged_rows, .. } = contents;
        Ok(Some(Box::new(StoreContents { records, dependencies, inventory, past_use, set_aside, damaged_rows })))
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

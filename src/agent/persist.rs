//! Keeping the store and the labels in step with the ledger, also while the store is failing.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};

use super::core::Core;
use super::{Change, now, unavailable};
use crate::fence;
use crate::model::{AllocationId, Code, Phase, Record, Refusal, Stock, Warning};
use crate::store::{self, Contents, Store};

#[derive(Default)]
pub(super) struct Keeper {
    store: Option<Store>,
    /// What an earlier run stored has been taken up.
    loaded: bool,
    /// The last write failed. Only a grant or the next tick tries again.
    failing: bool,
    unsaved: BTreeSet<AllocationId>,
    /// Saved since the last commit, which forgets those that are released.
    saved: Vec<AllocationId>,
    /// Changed, and not yet labelled or announced.
    changed: Vec<AllocationId>,
    saved_stock: Option<Arc<Stock>>,
    /// The last to be labelled, which a commit need not label again.
    labelled: Option<Arc<Record>>,
}

impl Keeper {
    pub(super) fn is_failing(&self) -> bool {
        self.failing
    }

    pub(super) fn label(&mut self, record: Arc<Record>) -> Result<()> {
        record.cgroup.iter().try_for_each(|cgroup| fence::write_record(cgroup, &record))?;
        self.labelled = Some(record);
        Ok(())
    }

    pub(super) fn released(&self, id: &AllocationId) -> Result<Option<Record>, Refusal> {
        self.store.as_ref().ok_or_else(not_open)?.released(id).map_err(unavailable)
    }
}

fn not_open() -> Refusal {
    Code::StoreUnavailable.because("the store cannot be opened; see the node's warnings")
}

impl Core {
    /// Opens the store if it is not open. Returns whether records were taken up, which then need
    /// comparing with the kernel.
    pub(super) fn open_store(&mut self) -> Result<bool> {
        if self.keeper.store.as_ref().is_some_and(Store::is_in_place) {
            return Ok(false);
        }
        (self.keeper.store, self.keeper.failing) = (None, true);
        let folder = self.agent.settings.state_dir();
        super::start::make_state_folder(&folder)?;
        let (store, contents) =
            Store::open(&folder).with_context(|| format!("cannot open the store in {}", folder.display()))?;
        (self.keeper.store, self.keeper.failing, self.keeper.saved_stock) = (Some(store), false, None);
        self.keeper.unsaved.extend(self.ledger.records().map(|record| record.id.clone()));
        if let Some(note) = &contents.set_aside {
            tracing::warn!("{note}; allocations are rebuilt from their cgroups");
            self.troubles.insert("store set aside".into(), Warning::new("store_corrupt", note));
        }
        let is_first = !std::mem::replace(&mut self.keeper.loaded, true);
        if is_first {
            self.take_up(contents)?;
        }
        Ok(is_first)
    }

    fn take_up(&mut self, contents: Contents) -> Result<()> {
        if let Some(stock) = contents.stock {
            self.ledger.restore_stock(stock);
            self.take_stock();
        }
        for record in contents.records {
            let label = record.cgroup.as_ref().map(fence::read_record).transpose()?.flatten();
            let label = label.filter(|label| label.created_at == record.created_at);
            let labelled = label.is_some();
            // The label is ahead if the store was failing.
            self.ledger.restore(
                label.filter(|label| label.edition > record.edition).unwrap_or(record),
                labelled,
                now(),
            );
        }
        self.ledger.restored();
        Ok(())
    }

    fn collect_changes(&mut self) {
        for id in self.ledger.take_changes() {
            self.keeper.unsaved.insert(id.clone());
            self.keeper.changed.push(id);
        }
    }

    /// Writes all that has changed, in one transaction.
    pub(super) fn save(&mut self) -> Result<(), Refusal> {
        self.collect_changes();
        let (keeper, ledger) = (&mut self.keeper, &self.ledger);
        let store = keeper.store.as_mut().ok_or_else(not_open)?;
        let stock = Some(ledger.stock()).filter(|stock| keeper.saved_stock.as_ref() != Some(stock));
        if keeper.unsaved.is_empty() && stock.is_none() {
            return Ok(());
        }
        let records = keeper.unsaved.iter().map(|id| (id, ledger.record(id).map(Arc::as_ref)));
        let outcome = store.save(records, stock.map(Arc::as_ref));
        keeper.failing = outcome.is_err();
        match &outcome {
            Ok(()) => {
                keeper.saved_stock = Some(ledger.stock().clone());
                let saved = std::mem::take(&mut keeper.unsaved);
                keeper.saved.extend(saved);
            }
            // Opening it again sets it aside.
            Err(error) if store::is_damage(error) => keeper.store = None,
            Err(_) => {}
        }
        let refusal = outcome.as_ref().err().map(|error| unavailable(anyhow::anyhow!("{error:#}")));
        self.report("store", "store_unavailable", outcome.context("cannot write the store"));
        refusal.map_or(Ok(()), Err)
    }

    /// Saves, labels and announces all that has changed.
    pub(super) fn commit(&mut self) {
        if self.keeper.failing {
            self.collect_changes();
        } else {
            // A failure is reported, and only grants depend on it.
            let _ = self.save();
        }
        let mut done = BTreeSet::new();
        for id in std::mem::take(&mut self.keeper.changed).into_iter().filter(|id| done.insert(id.clone())) {
            let record = self.ledger.record(&id).cloned();
            match &record {
                Some(record) if record.ends_with_processes() => self.watches.soon(&id),
                _ => self.watches.end(&id),
            }
            let Some(record) = record.filter(|record| record.phase != Phase::Preparing) else { continue };
            if record.phase == Phase::Released {
                let ended = record.clone();
                self.afterwards(
                    move || tracing::info!(allocation = %ended.id, reason = ?ended.release_reason, "released"),
                );
                self.troubles.retain(|subject, _| !subject.starts_with(&format!("/{id} ")));
            }
            if !self.keeper.labelled.as_ref().is_some_and(|labelled| Arc::ptr_eq(labelled, &record)) {
                self.label(&record);
            }
            self.changes.push(Change::Allocation(record));
        }
        for id in std::mem::take(&mut self.keeper.saved) {
            if !self.keeper.unsaved.contains(&id)
                && self.ledger.record(&id).is_some_and(|record| record.phase == Phase::Released)
            {
                self.ledger.forget(&id);
            }
        }
        if self.keeper.store.as_ref().is_some_and(Store::is_overfull) && !self.keeper.failing {
            self.prune();
        }
    }

    pub(super) fn label(&mut self, record: &Arc<Record>) {
        if let Some(cgroup) = record.cgroup.as_ref().filter(|_| record.holds()) {
            let written = self
                .keeper
                .label(record.clone())
                .or_else(|error| if fence::is_there(&cgroup.path) { Err(error) } else { Ok(()) });
            self.report(format_args!("/{}", record.id), "label_failed", written);
        }
    }

    /// Once each interval: gets a failing store going again, and drops what is past its retention.
    pub(super) fn tend_store(&mut self) {
        let opened = self.open_store();
        if opened.is_err() {
            self.report("store", "store_unavailable", opened);
            return;
        }
        if opened.is_ok_and(|took_up| took_up) {
            self.reconcile_all();
        }
        if self.save().is_ok() {
            // An empty node leaves its disk alone.
            let store = self.keeper.store.as_mut().filter(|_| self.ledger.records().next().is_some());
            let noted = store.map_or(Ok(()), Store::pulse);
            self.report("pulse", "store_unavailable", noted.context("cannot write the store"));
            self.prune();
        }
    }

    fn prune(&mut self) {
        let retention = Duration::from_secs(self.agent.settings.retention_seconds.into());
        let cutoff = now().wall.checked_sub(retention).unwrap_or(jiff::Timestamp::MIN);
        let Some(dropped) = self.keeper.store.as_mut().map(|store| store.prune(cutoff)) else { return };
        if let Some(ids) = self.report("store", "prune_failed", dropped).filter(|ids| !ids.is_empty()) {
            self.remove_launch_folders(ids);
        }
    }
}

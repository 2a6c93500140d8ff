//! Bringing ledger and kernel into line: observe, compare, mend. Recovery is its first round.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::core::Core;
use super::{Change, Drift, now};
use crate::fence::{self, Act};
use crate::ledger::{Ledger, Stranger, Verdict};
use crate::model::{AllocationId, Cgroup, DeviceNumber, Origin, Phase, Record};

impl Core {
    pub(super) fn reconcile_all(&mut self) {
        let ids: Vec<AllocationId> = self.ledger.records().map(|record| record.id.clone()).collect();
        self.reconcile(&ids);
        for folder in self.agent.fence.guards().to_vec() {
            self.mend_guard(&folder);
        }
    }

    /// Looks again at each record, and mends what really differs.
    pub(super) fn reconcile(&mut self, ids: &[AllocationId]) {
        for id in ids {
            let Some(record) = self.ledger.record(id).cloned() else { continue };
            // Its slow step will finish the grant, or the release.
            if self.busy.contains_key(id) && record.phase != Phase::Active {
                continue;
            }
            let cgroup = record.cgroup.as_ref();
            match (Ledger::judge(&record, cgroup.is_some_and(|cgroup| fence::is_there(&cgroup.path))), cgroup) {
                (Verdict::Undo, _) => self.undo(id),
                (Verdict::Release(reason), Some(cgroup)) => {
                    self.repaired("cgroup_gone", Some(id), &cgroup.path);
                    self.ledger.release(id, reason, None, now());
                }
                (Verdict::Keep, Some(cgroup)) => self.mend(&record, cgroup),
                _ => {}
            }
            self.look(id);
            self.mend_attached(id);
        }
    }

    fn mend(&mut self, record: &Arc<Record>, cgroup: &Cgroup) {
        let id = &record.id;
        if record.origin == Origin::Adopted {
            let opens = self.opens(cgroup);
            self.ledger.widen_adopted(id, &opens);
        } else {
            let mended = fence::enforce(cgroup, &record.policy(&self.inventory.classes), Act::Mend);
            if self.report(format_args!("/{id}"), "repair_failed", mended) == Some(true) {
                self.repaired("fence", Some(id), &cgroup.path);
            }
        }
        if fence::read_record(cgroup).is_ok_and(|label| label.is_none()) {
            self.label(record);
            self.repaired("label", Some(id), &cgroup.path);
        }
    }

    fn mend_attached(&mut self, id: &AllocationId) {
        let Some(record) = self.ledger.record(id).filter(|record| record.holds()).cloned() else { return };
        let Some(mut cgroup) = record.cgroup.clone() else { return };
        for attached in &mut cgroup.attached {
            // Its owner has made it anew, as systemd does when it restarts a unit.
            if let Some(inode) =
                fence::inode(&attached.path).filter(|inode| *inode != attached.inode && record.phase == Phase::Active)
                && self.check_attachable(&attached.path, id).is_ok()
            {
                attached.inode = inode;
            }
        }
        self.ledger.set_cgroup(id, cgroup.clone());
        for attached in &cgroup.attached {
            let mended = fence::restrict(&cgroup, attached, &record.policy(&self.inventory.classes), Act::Mend);
            if self.report(format_args!("/{id} {}", attached.name), "repair_failed", mended) == Some(true) {
                self.repaired("attached", Some(id), &attached.path);
            }
        }
    }

    pub(super) fn mend_guard(&mut self, folder: &Path) {
        let mended = self.agent.fence.guard(folder, &self.inventory.classes, Act::Mend);
        if self.report(format_args!("guard {}", folder.display()), "guard_failed", mended) == Some(true) {
            self.repaired("guard", None, folder);
        }
    }

    /// Restores or adopts the cgroups that no record names. `tidy` removes the empty ones.
    pub(super) fn meet_strangers(&mut self, tidy: bool) -> Result<()> {
        let outcomes: Vec<Result<()>> =
            self.agent.fence.folders()?.iter().map(|folder| self.meet(folder, tidy)).collect();
        self.ledger.restored();
        outcomes.into_iter().collect()
    }

    pub(super) fn meet(&mut self, folder: &Path, tidy: bool) -> Result<()> {
        if self.ledger.allocation_overlapping(folder).is_some() || !fence::is_there(folder) {
            return Ok(());
        }
        let cgroup = self.agent.fence.found(folder);
        if let Some(record) = fence::read_record(&cgroup)?
            && self.ledger.record(&record.id).is_none_or(|known| !known.holds())
        {
            let id = record.id.clone();
            self.ledger.restore(record, true, now());
            if self.ledger.allocation_overlapping(folder).is_some() {
                self.repaired("restored", Some(&id), folder);
                return Ok(());
            }
        }
        if fence::occupants(&cgroup).map_or(true, |occupants| occupants.any) {
            let (id, opens) = (self.id_for(folder), self.opens(&cgroup));
            self.repaired("adopted", Some(&id), folder);
            self.ledger.adopt(id, Stranger { cgroup, opens }, now());
        } else if tidy && fence::remove(&cgroup)? {
            self.repaired("removed", None, folder);
        }
        Ok(())
    }

    /// If the kernel will not say, it is taken to open them all.
    fn opens(&self, cgroup: &Cgroup) -> BTreeSet<DeviceNumber> {
        let nodes = &self.inventory.classes.gpu_nodes;
        fence::opens(cgroup, nodes).unwrap_or_else(|error| {
            tracing::warn!(cgroup = ?cgroup.path, cause = ?format!("{error:#}"), "taken to hold every GPU");
            nodes.clone()
        })
    }

    /// The folder's name, unless that is no id or has been used.
    fn id_for(&self, folder: &Path) -> AllocationId {
        let name = folder.file_name().unwrap_or_default();
        if let Some(id) = name.to_str().and_then(|name| name.parse().ok()).filter(|id| self.record(id).is_err()) {
            return id;
        }
        let readable: String = name
            .as_bytes()
            .iter()
            .take(100)
            .map(|byte| if byte.is_ascii_alphanumeric() { *byte as char } else { '_' })
            .collect();
        let unique = Sha256::digest([name.as_bytes(), &now().wall.as_nanosecond().to_ne_bytes()].concat());
        format!("adopted-{readable}-{}", hex::encode(&unique[..4])).parse().expect("made of an id's characters")
    }

    fn repaired(&mut self, kind: &'static str, allocation: Option<&AllocationId>, cgroup: &Path) {
        tracing::warn!(kind, allocation = allocation.map(AllocationId::as_str), ?cgroup, "repaired");
        self.repairs += 1;
        self.changes.push(Change::Drift(Drift { kind, allocation: allocation.cloned(), cgroup: cgroup.to_owned() }));
    }
}

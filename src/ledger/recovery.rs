//! Finding the allocations that an earlier run left: in the store, on labels, or as bare cgroups.
//!
//! The start takes the same steps as every later interval, and grants nothing until they are done.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use super::deadlines::restart_lease;
use super::{
    DriverReport, Effect, Failure, GpuRound, HostEffect, Ledger, Listing, Notice, StoreContents, StoreEffect, Subject,
    UnknownCgroup, Unreadable,
};
use crate::model::{AllocationId, Attached, Origin, Policy, Record, ReleaseReason, Request, Resources, State};

#[derive(Default)]
pub(super) struct Recovery {
    pub is_done: bool,
    /// Why the hierarchy cannot be listed. A cgroup in it could then have any GPU, so none is granted.
    pub listing_failure: Option<Failure>,
    /// Those that the last routine listing found empty.
    pub empty_cgroups: BTreeSet<PathBuf>,
    has_read_store: bool,
    /// Its processes can be told from strays only once the records are back.
    first_report: DriverReport,
}

impl Ledger {
    pub(super) fn start(&mut self, round: GpuRound) {
        self.take_discovery(round.discovery);
        self.recovery.first_report = round.report;
        self.effects.push(Effect::Store(StoreEffect::Open));
    }

    pub(super) fn take_store(&mut self, opened: Result<Option<Box<StoreContents>>, Unreadable>) {
        match opened {
            Err(unreadable) if unreadable.is_from_newer_release && !self.recovery.is_done => {
                return self.effects.push(Effect::Publish(Notice::Abort(unreadable.cause)));
            }
            // The labels carry the running jobs until the disk is well again.
            Err(unreadable) => {
                self.storage.is_working = false;
                self.report::<()>(Subject::Node("store"), "store_unavailable", Err(unreadable.cause));
            }
            Ok(contents) => {
                contents.into_iter().for_each(|contents| self.take_contents(*contents));
                self.maintain_store();
            }
        }
        if !self.recovery.is_done {
            self.effects.push(Effect::Host(HostEffect::ListCgroups(Listing::AtStart)));
        }
    }

    fn take_contents(&mut self, contents: StoreContents) {
        for (code, note) in [("store_corrupt", contents.set_aside), ("store_row_damaged", contents.damaged_rows)] {
            if let Some(note) = note {
                self.report::<()>(Subject::Node("stored data"), code, Err(note));
            }
        }
        // From then on, the ledger knows better than any store.
        if !std::mem::replace(&mut self.recovery.has_read_store, true) {
            self.node.past_use.extend(contents.past_use);
            let labels = contents.records.iter().filter_map(|(_, label)| label.as_ref()?.cgroup());
            let attached: Vec<Attached> = labels.flat_map(|cgroup| cgroup.attached.clone()).collect();
            for (mut stored, label) in contents.records {
                // While the store was failing, it may have ended, and another may have got its attached cgroup.
                if let Some(resources) = stored.resources_mut().filter(|_| label.is_none()) {
                    resources.cgroup.attached.retain(|own| attached.iter().all(|other| other.path != own.path));
                }
                // The label is ahead if the store was failing.
                let label = label.filter(|label| label.created_at == stored.created_at);
                let is_labelled = label.is_some();
                self.restore(label.filter(|label| label.edition > stored.edition).unwrap_or(stored), is_labelled);
            }
            contents.dependencies.iter().for_each(|ended| self.tell_dependents(&ended.id, Some(ended)));
            self.restore_inventory(contents.inventory);
            if self.recovery.is_done {
                self.repair_all();
            }
        }
        self.save_everything();
    }

    /// Enters a record from the store or from a label, unless a newer edition is here.
    fn restore(&mut self, mut record: Record, is_labelled: bool) {
        if self.node.record(&record.id).is_some_and(|known| known.edition > record.edition) {
            return;
        }
        // How long the agent was down is not known, and nobody could renew meanwhile.
        restart_lease(&mut record, self.now);
        if record.boot_id != self.node.settings.boot_id {
            record.boot_id = self.node.settings.boot_id.clone();
            self.adjust_after_reboot(&mut record, is_labelled);
        }
        if self.node.records.queue.get(&record.serial).is_some_and(|id| *id != record.id) {
            record.serial = self.node.records.last_serial + 1;
        }
        self.node.records.put(record);
        self.queue_may_move = true;
    }

    /// No pid, device number or uptime of another boot means anything, and a cgroup of the same name is somebody
    /// else's. Only a plain folder keeps its label through a reboot.
    fn adjust_after_reboot(&self, record: &mut Record, is_labelled: bool) {
        let now = self.now;
        if is_labelled {
            record.members.clear();
            record.resources_mut().into_iter().flat_map(|held| &mut held.gpus).for_each(|grant| grant.devices.clear());
            record.granted_at_mut().into_iter().for_each(|at| at.uptime = now.uptime);
            if let State::Releasing { kill_at: Some(at), .. } = &mut record.state {
                *at = now.uptime;
            }
            return;
        }
        let was_waiting = matches!(record.state, State::Queued | State::Preparing { was_queued: true, .. });
        record.state = if was_waiting && record.waiters().next().is_none() {
            State::Queued
        } else {
            State::Released {
                resources: record.resources().filter(|_| record.is_fenced()).cloned(),
                granted_at: record.granted_at(),
                reason: record.release_reason().unwrap_or(ReleaseReason::Reboot),
                detail: record.release_detail(),
                released_at: now.wall,
                exit_code: None,
            }
        };
    }

    pub(super) fn take_listing(&mut self, purpose: Listing, found: Result<Vec<UnknownCgroup>, Failure>) {
        let newer =
            found.iter().flatten().filter_map(|one| one.label.as_ref().err()).find(|it| it.is_from_newer_release);
        if let Some(cause) =
            newer.map(|newer| &newer.cause).or(found.as_ref().err()).filter(|_| purpose == Listing::AtStart)
        {
            return self.effects.push(Effect::Publish(Notice::Abort(cause.clone())));
        }
        self.recovery.listing_failure =
            found.as_ref().err().map(|cause| format!("the agent cannot see its cgroups: {cause}"));
        self.queue_may_move = true;
        let found = self.report(Subject::Node("listing"), "repair_failed", found).unwrap_or_default();
        let unreadable = found.iter().find_map(|one| one.label.as_ref().err()).map(|it| it.cause.clone());
        self.report(Subject::Node("labels"), "repair_failed", unreadable.map_or(Ok(()), Err));

        let (mut empty, mut entered) = (BTreeSet::new(), Vec::new());
        for unknown in found {
            let (cgroup, is_removable) = (unknown.cgroup.clone(), unknown.label.is_ok());
            if self.node.allocation_overlapping(&cgroup.path).is_some() {
                continue;
            }
            match self.restore_or_adopt(unknown) {
                Some(id) => entered.push(id),
                // Whoever has just made a cgroup gets one interval to put a process into it.
                None if is_removable && (purpose == Listing::AtStart || self.is_left_empty(purpose, &cgroup.path)) => {
                    self.note_repair("removed", None, &cgroup.path);
                    self.effects.push(Effect::Host(HostEffect::RemoveCgroup(cgroup)));
                }
                None => drop(empty.insert(cgroup.path)),
            }
        }
        if purpose == Listing::Routine {
            self.recovery.empty_cgroups = empty;
        }
        self.node.follow_gpus();
        if purpose == Listing::AtStart { self.finish_start() } else { entered.iter().for_each(|id| self.repair(id)) }
    }

    fn is_left_empty(&self, purpose: Listing, cgroup: &Path) -> bool {
        purpose == Listing::Routine && self.recovery.empty_cgroups.contains(cgroup)
    }

    /// `None` for a cgroup that has neither a usable label nor a process.
    fn restore_or_adopt(&mut self, unknown: UnknownCgroup) -> Option<AllocationId> {
        let path = &unknown.cgroup.path;
        if let Ok(Some(record)) = unknown.label
            && self.node.record(&record.id).is_none_or(|known| !known.holds())
        {
            self.restore(record, true);
            if let Some(id) = self.node.allocation_overlapping(path).cloned() {
                self.note_repair("restored", Some(&id), path);
                return Some(id);
            }
        }
        if !unknown.is_occupied {
            return None;
        }
        let id = self.id_for(path, unknown.is_name_used);
        self.note_repair("adopted", Some(&id), path);
        let request = Request { gpu_ids: Some(Vec::new()), release_when_empty: true, ..Request::default() };
        let resources = Resources { gpus: Vec::new(), cgroup: unknown.cgroup, had_processes: true, launch: None };
        self.node.records.put(Record {
            serial: self.node.records.last_serial + 1,
            origin: Origin::Adopted,
            state: State::Active { resources, granted_at: self.now },
            ..Record::new(id.clone(), request, &self.node.settings.boot_id, self.now)
        });
        self.widen_adopted(&id, &unknown.opens);
        Some(id)
    }

    /// The folder's name, unless that is no id or has been used.
    fn id_for(&self, folder: &Path, is_used: bool) -> AllocationId {
        let name = folder.file_name().unwrap_or_default();
        let is_free = |id: &AllocationId| !is_used && self.node.record(id).is_none() && !self.work.contains_key(id);
        if let Some(id) = name.to_str().and_then(|name| name.parse().ok()).filter(is_free) {
            return id;
        }
        let letter = |byte: &u8| if byte.is_ascii_alphanumeric() { *byte as char } else { '_' };
        let readable: String = name.as_bytes().iter().take(100).map(letter).collect();
        let unique = Sha256::digest([name.as_bytes(), &self.now.wall.as_nanosecond().to_ne_bytes()].concat());
        format!("adopted-{readable}-{}", hex::encode(&unique[..4])).parse().expect("made of an id's characters")
    }

    fn finish_start(&mut self) {
        let now = self.now;
        self.repair_all();
        self.effects.push(Effect::Host(HostEffect::LimitCpus));
        let report = std::mem::take(&mut self.recovery.first_report);
        self.take_report(report, now.uptime);
        self.update_all(|record| restart_lease(record, now));
        self.look_up_owners();
        self.end_orphaned_dependents();
        self.set_policy(Policy::clone(&self.node.policy));
        // Only the store knows when the jobs that a reboot ended were last running.
        self.forget_released(0);
        self.recovery.is_done = true;
        self.effects.push(Effect::Publish(Notice::Ready));
    }
}

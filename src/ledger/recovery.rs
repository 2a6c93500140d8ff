//! The start, and the repairs of each interval.
//!
//! The start takes the same steps as every later interval, and grants nothing until they are done.

use std::collections::BTreeSet;
use std::path::PathBuf;

use super::{
    Differences, DriverReport, EarlierRun, Failure, GpuRound, GuardState, HostEffect, Ledger, Listing, Notice,
    StoreEffect, Subject, UnknownCgroup, Unreadable,
};
use crate::model::{AllocationId, Archived, Policy};

#[derive(Default)]
pub(super) struct Recovery {
    is_done: bool,
    /// Why the hierarchy cannot be listed. A cgroup in it could then have any GPU, so none is granted.
    listing_failure: Option<Failure>,
    /// Those that the last routine listing found empty.
    empty_cgroups: BTreeSet<PathBuf>,
    has_read_store: bool,
    /// Its processes can be told from strays only once the records are back.
    first_report: DriverReport,
    /// What the stored jobs wait for. That is judged once the labels have been read too.
    dependencies: Vec<(AllocationId, Archived)>,
}

impl Recovery {
    pub(super) fn is_done(&self) -> bool {
        self.is_done
    }

    pub(super) fn listing_failure(&self) -> Option<&Failure> {
        self.listing_failure.as_ref()
    }

    pub(super) fn may_grant(&self) -> bool {
        self.is_done && self.listing_failure.is_none()
    }
}

impl Ledger {
    pub(super) fn on_start(&mut self, round: GpuRound) {
        self.on_discovery(round.discovery);
        self.recovery.first_report = round.report;
        self.out.on_store(StoreEffect::Open);
    }

    pub(super) fn on_store_opened(&mut self, opened: Result<Option<Box<EarlierRun>>, Unreadable>) {
        match opened {
            Err(unreadable) if unreadable.is_from_newer_release && !self.recovery.is_done => {
                return self.out.publish(Notice::Abort(unreadable.cause));
            }
            // The labels carry the running jobs until the disk is well again.
            Err(unreadable) => {
                self.storage.note_failure();
                self.report::<()>(Subject::Node("store"), "store_unavailable", Err(unreadable.cause));
            }
            Ok(contents) => {
                if let Some(contents) = contents {
                    self.on_store_read(*contents);
                }
                self.maintain_store();
            }
        }
        if !self.recovery.is_done {
            self.out.on_host(HostEffect::ListCgroups(Listing::AtStart));
        }
    }

    fn on_store_read(&mut self, EarlierRun { store: contents, traces }: EarlierRun) {
        for (code, note) in [("store_corrupt", contents.set_aside), ("store_row_damaged", contents.damaged_rows)] {
            if let Some(note) = note {
                self.report::<()>(Subject::Node("stored data"), code, Err(note));
            }
        }
        // From then on, the ledger knows better than any store.
        if !std::mem::replace(&mut self.recovery.has_read_store, true) {
            if let Some(checkpoint) = &contents.checkpoint {
                self.clock.restore(checkpoint, &self.node.settings.boot_id);
                self.node.records.use_numbers_up_to(checkpoint.last_number);
            }
            self.node.accounts.restore(contents.past_use, contents.run_times, self.node.policy.half_life);
            for job in contents.jobs {
                self.node.records.use_numbers_up_to(job.last_number());
                self.node.jobs.restore(job);
            }
            let last_up = contents.checkpoint.unwrap_or_default();
            self.allocations().restore_stored(contents.records, traces, &last_up);
            self.recovery.dependencies = contents.dependencies;
            let found = self.node.inventory.restore(contents.inventory);
            self.on_discovery(found);
            if self.recovery.is_done {
                self.resume_jobs();
                self.repair_all();
            }
        }
        self.storage.save_everything(&self.node);
    }

    fn resume_jobs(&mut self) {
        self.pass_on_changes();
        let (now, dependencies) = (self.now(), std::mem::take(&mut self.recovery.dependencies));
        let mut orders = self.node.jobs.resume(&self.node.records, now);
        orders.extend(self.node.jobs.end_orphans(&self.node.records, now));
        self.carry_out(orders);
        self.node.jobs.catch_up(&self.node.records, &dependencies);
    }

    pub(super) fn on_cgroups_listed(&mut self, purpose: Listing, found: Result<Vec<UnknownCgroup>, Failure>) {
        let newer =
            found.iter().flatten().filter_map(|one| one.label.as_ref().err()).find(|it| it.is_from_newer_release);
        if let Some(cause) =
            newer.map(|newer| &newer.cause).or(found.as_ref().err()).filter(|_| purpose == Listing::AtStart)
        {
            return self.out.publish(Notice::Abort(cause.clone()));
        }
        self.recovery.listing_failure =
            found.as_ref().err().map(|cause| format!("the agent cannot see its cgroups: {cause}"));
        let found = self.report(Subject::Node("listing"), "repair_failed", found).unwrap_or_default();
        let unreadable = found.iter().find_map(|one| one.label.as_ref().err()).map(|it| it.cause.clone());
        self.report(Subject::Node("labels"), "repair_failed", unreadable.map_or(Ok(()), Err));

        let (mut empty, mut entered) = (BTreeSet::new(), Vec::new());
        for unknown in found {
            let (cgroup, is_removable) = (unknown.cgroup.clone(), unknown.label.is_ok());
            if self.node.allocation_overlapping(&cgroup.path).is_some() {
                continue;
            }
            // Whoever has just made a cgroup gets one interval to put a process into it.
            let has_had_time = purpose == Listing::AtStart
                || (purpose == Listing::Routine && self.recovery.empty_cgroups.contains(&cgroup.path));
            match self.allocations().restore_or_adopt(unknown) {
                Some(id) => entered.push(id),
                None if is_removable && has_had_time => {
                    self.node.warnings.note_repair(&mut self.out, "removed", None, &cgroup.path);
                    self.out.on_host(HostEffect::RemoveCgroup(cgroup));
                }
                None => drop(empty.insert(cgroup.path)),
            }
        }
        if purpose == Listing::Routine {
            self.recovery.empty_cgroups = empty;
        }
        self.follow_gpus();
        if purpose == Listing::AtStart {
            return self.finish_start();
        }
        for id in &entered {
            self.allocations().repair(id);
        }
    }

    fn finish_start(&mut self) {
        self.resume_jobs();
        self.repair_all();
        self.out.on_host(HostEffect::LimitCpus);
        let report = std::mem::take(&mut self.recovery.first_report);
        self.on_readings(report, self.now().uptime);
        self.allocations().restart_leases();
        self.set_policy(Policy::clone(&self.node.policy));
        self.recovery.is_done = true;
        self.out.publish(Notice::Ready);
    }

    /// The work of one interval. What has failed before is tried again, whether or not it seems to differ.
    pub(super) fn on_inspected(&mut self, differences: Differences) {
        let Differences { allocations, guards, hierarchy } = differences;
        let (mut allocations, mut guards) = (BTreeSet::from_iter(allocations), BTreeSet::from_iter(guards));
        let mut must_list = hierarchy || !self.recovery.empty_cgroups.is_empty();
        for (subject, warning) in self.node.warnings.all() {
            match subject {
                Subject::Allocation(id, _) => drop(allocations.insert(id.clone())),
                Subject::Guard(guard) => drop(guards.insert(guard.clone())),
                Subject::Node(_) => must_list |= warning.code == "repair_failed",
            }
        }
        self.out.on_host(HostEffect::PrepareHierarchy);
        if must_list {
            self.out.on_host(HostEffect::ListCgroups(Listing::Routine));
        }
        self.repair(allocations, guards);
        self.out.on_store(StoreEffect::Open);
        self.out.publish(Notice::Retry);
    }

    pub(super) fn repair_all(&mut self) {
        self.out.on_host(HostEffect::PrepareHierarchy);
        let ids = self.node.holding().map(|record| record.id.clone()).collect();
        self.repair(ids, self.node.settings.cgroups.guards.iter().cloned().collect());
    }

    fn repair(&mut self, allocations: BTreeSet<AllocationId>, guards: BTreeSet<PathBuf>) {
        for id in &allocations {
            self.allocations().repair(id);
        }
        for guard in guards {
            self.out.on_host(HostEffect::RepairGuard(guard));
        }
    }

    /// A guard on a cgroup that is not there guards nothing, and may be a typing error.
    pub(super) fn on_guard_checked(&mut self, guard: PathBuf, result: Result<GuardState, Failure>) {
        let Some(state) = self.report(Subject::Guard(guard.clone()), "guard_failed", result) else { return };
        if state == GuardState::Repaired {
            self.node.warnings.note_repair(&mut self.out, "guard", None, &guard);
        }
        let missing =
            || format!("cgroups.guard names {}, which is not there; it is guarded once it is", guard.display());
        let result = if state == GuardState::Missing { Err(missing()) } else { Ok(()) };
        self.report(Subject::Guard(guard), "guard_missing", result);
    }
}

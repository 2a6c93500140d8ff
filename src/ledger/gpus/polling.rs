//! Taking up what the drivers say: in rounds, and at each release.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::cordon::Uncordon;
use crate::ledger::{DriverReport, Effect, GpuRound, Ledger, Notice, Ticket};
use crate::model::{AllocationId, Discovery, Fault, GpuId, GpuProcess, GpuUser, Inventory, Links, Readings};

#[derive(Default)]
pub(in crate::ledger) struct Polling {
    /// As discovery gave it.
    found: Discovery,
    /// The ids by which the inventory knows those of `found` whose driver has forgotten their UUID.
    known_as: BTreeMap<GpuId, GpuId>,
    /// The uptime of each GPU's last release. What an older round saw on it is out of date.
    released_at: BTreeMap<GpuId, Duration>,
    pub(super) uncordons: BTreeMap<Ticket, Uncordon>,
    /// For how many rounds in a row each allocation has been over its share.
    pub(super) over_share: BTreeMap<AllocationId, u32>,
}

impl Ledger {
    /// All in one event, so that the queue gets no GPU before its faults and strays are known.
    pub(in crate::ledger) fn take_round(&mut self, round: GpuRound) {
        let uncordon = round.uncordon.and_then(|ticket| self.polling.uncordons.remove_entry(&ticket));
        uncordon.iter().for_each(|(_, uncordon)| self.uncordon(uncordon));
        if round.discovery != self.polling.found || uncordon.is_some() {
            let before = self.node.discovery.clone();
            self.take_discovery(round.discovery);
            if self.node.discovery != before {
                self.repair_all();
            }
        }
        self.take_report(round.report, round.began);
        uncordon.into_iter().for_each(|(ticket, uncordon)| self.answer_uncordon(ticket, uncordon));
    }

    /// Takes up what an earlier run knew.
    pub(in crate::ledger) fn restore_inventory(&mut self, stored: Option<Inventory>) {
        stored.into_iter().for_each(|stored| self.node.merge_inventory(stored));
        self.take_discovery(self.polling.found.clone());
    }

    pub(in crate::ledger) fn take_discovery(&mut self, found: Discovery) {
        let new_warnings = found.warnings.iter().filter(|warning| !self.polling.found.warnings.contains(warning));
        self.effects.extend(new_warnings.map(|warning| Effect::Publish(Notice::Warning(warning.clone()))));
        if found.gpus != self.polling.found.gpus {
            self.effects.push(Effect::Publish(Notice::Info(None, format!("found {} GPUs", found.gpus.len()))));
        }
        self.polling.known_as = self.node.recall_ids(&found.gpus);
        let mut known = Discovery { links: Links::default(), ..found.clone() };
        known.gpus.iter_mut().for_each(|gpu| gpu.id = self.known_id(&gpu.id));
        known.hard_limits = found.hard_limits.iter().map(|(id, support)| (self.known_id(id), *support)).collect();
        for (a, first) in found.gpus.iter().enumerate() {
            for (b, second) in found.gpus[..a].iter().enumerate() {
                known.links.set(&known.gpus[a].id, &known.gpus[b].id, found.links.score(&first.id, &second.id));
            }
        }
        self.node.discover(known);
        (self.polling.found, self.queue_may_move) = (found, true);
    }

    fn known_id(&self, id: &GpuId) -> GpuId {
        self.polling.known_as.get(id).unwrap_or(id).clone()
    }

    /// That of a round, which `began` at this uptime.
    pub(in crate::ledger) fn take_report(&mut self, mut report: DriverReport, began: Duration) {
        report.readings =
            std::mem::take(&mut report.readings).into_iter().map(|(id, it)| (self.known_id(&id), it)).collect();
        let mut users = self.attribute(&report);
        let mut readings: Readings = report.readings;
        for (id, reading) in &mut readings {
            let is_outsider = |pid: u32| users[id].iter().any(|user| user.pid == pid && user.allocation.is_none());
            reading.drives_display |=
                reading.processes.iter().any(|seen| seen.shows_something() && is_outsider(seen.pid));
            // Where the driver gives no utilisation, as for a MIG slice, having a process counts as work.
            if reading.utilization_percent.map_or(reading.processes.is_empty(), |percent| percent == 0) {
                reading.idle_since =
                    self.node.readings.get(id).and_then(|last| last.idle_since).or(Some(self.now.wall));
            }
        }
        self.polling.released_at.retain(|_, at| *at > began);
        users.retain(|id, _| !self.polling.released_at.contains_key(id));
        self.node.set_users(users);
        let unhealthy = self.node.update_health(&readings);
        self.announce(unhealthy);
        self.node.readings = Arc::new(readings);
        self.police_shares();
        self.measure(began);
        self.warn_of_idleness();
        self.queue_may_move = true;
    }

    /// That on the GPUs of an allocation whose cgroup has just been removed.
    pub(in crate::ledger) fn take_report_at_release(&mut self, id: &AllocationId, report: DriverReport) {
        let gpus = self.node.held_by(id).map(|known| (known.gpu.id.clone(), self.now.uptime));
        self.polling.released_at.extend(gpus.collect::<Vec<_>>());
        self.node.set_users(self.attribute(&report));
        self.node.forget_users_of(id);
        let unhealthy = self.node.record_faults(&report.readings);
        self.announce(unhealthy);
    }

    /// Finds the allocation of each process on a GPU.
    fn attribute(&self, report: &DriverReport) -> BTreeMap<GpuId, Vec<GpuUser>> {
        let user = |&GpuProcess { pid, memory_mib, only_draws }: &GpuProcess| {
            let details = report.processes.get(&pid).cloned().unwrap_or_default();
            let allocation = self.node.allocation_at(&details.cgroups).cloned();
            GpuUser { pid, user: details.user, program: details.program, allocation, memory_mib, only_draws }
        };
        report.readings.iter().map(|(id, reading)| (id.clone(), reading.processes.iter().map(user).collect())).collect()
    }

    fn announce(&mut self, unhealthy: Vec<(GpuId, Fault)>) {
        self.effects.extend(unhealthy.into_iter().map(|(id, fault)| Effect::Publish(Notice::Unhealthy(id, fault))));
    }
}

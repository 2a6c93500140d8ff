//! Taking up what the drivers say: in rounds, and at each release.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use imbl::OrdMap;

use super::GpuInventory;
use super::cordon::Uncordon;
use crate::ledger::allocation::Records;
use crate::ledger::outbox::Outbox;
use crate::ledger::{DriverReport, Notice, Ticket};
use crate::model::{AllocationId, Discovery, Fault, GpuId, GpuProcess, GpuUser, Inventory, Links, Now, Readings};

#[derive(Clone, Debug, Default)]
pub(super) struct Polling {
    /// As discovery gave it.
    found: Arc<Discovery>,
    /// The ids by which the inventory knows those of `found` whose driver has forgotten their UUID.
    known_as: Arc<BTreeMap<GpuId, GpuId>>,
    /// The uptime of each GPU's last release. What an older round saw on it is out of date.
    released_at: OrdMap<GpuId, Duration>,
    pub(super) uncordons: OrdMap<Ticket, Uncordon>,
}

impl GpuInventory {
    pub(in crate::ledger) fn has_found(&self, found: &Discovery) -> bool {
        *self.polling.found == *found
    }

    /// Takes up what an earlier run knew. Gives what was last discovered, which has to be taken up again.
    pub(in crate::ledger) fn restore(&mut self, stored: Option<Inventory>) -> Discovery {
        if let Some(stored) = stored {
            self.merge_inventory(stored);
        }
        Discovery::clone(&self.polling.found)
    }

    /// Gives the old and the new id of each GPU that has been renamed.
    pub(in crate::ledger) fn on_discovery(&mut self, found: Discovery, out: &mut Outbox) -> Vec<(GpuId, GpuId)> {
        for warning in found.warnings.iter().filter(|warning| !self.polling.found.warnings.contains(warning)) {
            out.publish(Notice::Warning(warning.clone()));
        }
        if found.gpus != self.polling.found.gpus {
            out.publish(Notice::Info(None, format!("found {} GPUs", found.gpus.len())));
        }
        self.polling.known_as = Arc::new(self.recall_ids(&found.gpus));
        let mut known = Discovery { links: Links::default(), ..found.clone() };
        known.gpus.iter_mut().for_each(|gpu| gpu.id = self.known_id(&gpu.id));
        known.hard_limits = found.hard_limits.iter().map(|(id, support)| (self.known_id(id), *support)).collect();
        for (a, first) in found.gpus.iter().enumerate() {
            for (b, second) in found.gpus[..a].iter().enumerate() {
                known.links.set(&known.gpus[a].id, &known.gpus[b].id, found.links.score(&first.id, &second.id));
            }
        }
        self.polling.found = Arc::new(found);
        self.discover(known)
    }

    fn known_id(&self, id: &GpuId) -> GpuId {
        self.polling.known_as.get(id).unwrap_or(id).clone()
    }

    /// For a round that `began` at this uptime.
    pub(in crate::ledger) fn on_readings(
        &mut self,
        mut report: DriverReport,
        began: Duration,
        records: &Records,
        out: &mut Outbox,
    ) {
        report.readings =
            std::mem::take(&mut report.readings).into_iter().map(|(id, it)| (self.known_id(&id), it)).collect();
        count_monitors_in_jobs(records, &mut report);
        let mut users = attribute(records, &report);
        let mut readings: Readings = report.readings;
        for (id, reading) in &mut readings {
            let is_outsider = |pid: u32| users[id].iter().any(|user| user.pid == pid && user.allocation.is_none());
            reading.drives_display |=
                reading.processes.iter().any(|seen| seen.shows_something() && is_outsider(seen.pid));
        }
        self.polling.released_at = self.polling.released_at.clone().into_iter().filter(|(_, at)| *at > began).collect();
        users.retain(|id, _| !self.polling.released_at.contains_key(id));
        self.set_users(users);
        let unhealthy = self.update_health(&readings);
        announce(unhealthy, out);
        self.readings = Arc::new(readings);
    }

    /// For the GPUs of an allocation whose cgroup has just been removed.
    pub(in crate::ledger) fn on_readings_at_release(
        &mut self,
        id: &AllocationId,
        report: &DriverReport,
        records: &Records,
        now: Now,
        out: &mut Outbox,
    ) {
        let gpus = self.held_by(records, id).map(|known| (known.gpu.id.clone(), now.uptime));
        self.polling.released_at.extend(gpus.collect::<Vec<_>>());
        self.set_users(attribute(records, report));
        self.forget_users_of(id);
        let unhealthy = self.record_faults(&report.readings);
        announce(unhealthy, out);
    }
}

/// Inside an allocation every process counts, whatever its program is.
fn count_monitors_in_jobs(records: &Records, report: &mut DriverReport) {
    let is_in_job = |seen: &mut GpuProcess| {
        report.processes.get(&seen.pid).is_some_and(|details| records.at(&details.cgroups).is_some())
    };
    for reading in report.readings.values_mut() {
        reading.processes.extend(reading.monitors.extract_if(.., is_in_job));
    }
}

/// Finds the allocation of each process on a GPU.
fn attribute(records: &Records, report: &DriverReport) -> BTreeMap<GpuId, Vec<GpuUser>> {
    let user = |&GpuProcess { pid, memory_mib, only_draws }: &GpuProcess| {
        let details = report.processes.get(&pid).cloned().unwrap_or_default();
        let allocation = records.at(&details.cgroups).cloned();
        GpuUser { pid, user: details.user, program: details.program, allocation, memory_mib, only_draws }
    };
    report.readings.iter().map(|(id, reading)| (id.clone(), reading.processes.iter().map(user).collect())).collect()
}

fn announce(unhealthy: Vec<(GpuId, Fault)>, out: &mut Outbox) {
    for (id, fault) in unhealthy {
        out.publish(Notice::Unhealthy(id, fault));
    }
}

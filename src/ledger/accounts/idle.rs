//! Idle jobs: which they are, their warning, and from when they may be ended. The schedule ends them.

use std::time::Duration;

use jiff::Timestamp;

use super::Accounts;
use crate::ledger::allocation::Records;
use crate::ledger::outbox::Outbox;
use crate::ledger::{HostEffect, NodeState, Settings};
use crate::model::{AllocationId, DEVICE_PLUGIN_LABEL, KnownGpu, Now, Origin, Policy, Record, words};

const LONGEST_NOTICE: Duration = Duration::from_secs(600);

/// For how long it has been idle, once that is long enough to call it so.
pub(in crate::ledger) fn idle_time(record: &Record, policy: &Policy) -> Option<Duration> {
    let is_exempt =
        record.owner.as_ref().is_some_and(|owner| policy.idle.exempt.iter().any(|entry| entry.covers(owner)));
    let time = record.measured.idle_for.filter(|_| record.is_fenced() && !is_exempt)?;
    (time >= policy.idle.after?).then_some(time)
}

/// The time between the warning and the earliest end, if it can be ended at all. Nobody asked the agent for an
/// adopted cgroup. The device plugin would at once take back the GPUs that the kubelet has given to a pod.
fn notice(record: &Record, policy: &Policy) -> Option<Duration> {
    let is_roots = record.owner.as_ref().is_some_and(|owner| owner.uid() == Some(0));
    let is_for_a_pod = is_roots && record.request.labels.contains_key(DEVICE_PLUGIN_LABEL);
    let can_end = policy.idle.releases && record.origin == Origin::Request && !is_for_a_pod;
    let after = policy.idle.after.filter(|_| can_end)?;
    Some(LONGEST_NOTICE.min(after / 4))
}

impl NodeState {
    /// Since when all that hold a GPU have left it idle. The time without readings is left out, as it is for a job.
    pub(crate) fn idle_since(&self, known: &KnownGpu) -> Option<Timestamp> {
        let of_holder = |id: &AllocationId| {
            let record = self.record(id)?;
            let grant =
                record.gpus().iter().find(|grant| self.gpu_of(grant).is_some_and(|it| it.gpu.id == known.gpu.id))?;
            let since = self.accounts.last_round?.saturating_sub(*record.measured.idle_gpus.get(&grant.id)?);
            Some(record.granted_at()?.wall_at(since))
        };
        self.holders(known).map(|(id, _)| of_holder(id)).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

impl Accounts {
    /// Once for each spell of idleness, and gives those that it has warned. The warnings are not stored, so a restart
    /// gives a new one, with new notice.
    pub(in crate::ledger) fn warn_of_idleness(
        &mut self,
        records: &Records,
        policy: &Policy,
        now: Now,
        out: &mut Outbox,
    ) -> Vec<AllocationId> {
        let (before, mut warned) = (std::mem::take(&mut self.idle_warnings), Vec::new());
        for record in records.holding(None) {
            let (id, Some(time)) = (&record.id, idle_time(record, policy)) else { continue };
            if let Some(at) = before.get(id) {
                self.idle_warnings.insert(id.clone(), *at);
            } else if record.kill_at().is_none() {
                let text = warning(record, time, policy);
                out.log(id, text.clone());
                if record.gets_notices() {
                    out.on_host(HostEffect::Tell(record.clone(), text));
                }
                self.idle_warnings.insert(id.clone(), now.uptime);
                warned.push(id.clone());
            }
        }
        warned
    }

    /// A warning that spoke of no end is no notice of one.
    pub(in crate::ledger) fn on_policy_changed(&mut self, old: &Policy, new: &Policy) {
        if old.idle.releases != new.idle.releases {
            self.idle_warnings.clear();
        }
    }

    /// Its idle time, if it has had its notice and a fresh reading still finds it idle.
    pub(in crate::ledger) fn idle_time_to_end(
        &self,
        record: &Record,
        policy: &Policy,
        settings: &Settings,
        now: Now,
    ) -> Option<Duration> {
        let has_had_notice = *self.idle_warnings.get(&record.id)? + notice(record, policy)? <= self.last_round?;
        let is_fresh = now.uptime <= self.last_round? + settings.reading_lasts();
        idle_time(record, policy).filter(|_| has_had_notice && is_fresh)
    }
}

fn warning(record: &Record, idle_for: Duration, policy: &Policy) -> String {
    let advice = match notice(record, policy) {
        Some(notice) => format!(
            "If it is still idle in {}, it is ended as soon as another job needs them.",
            words::duration(notice.max(Duration::from_secs(1)))
        ),
        None => format!("If you have finished, free them for others: gpufence cancel {}", record.id),
    };
    format!("{} has left its GPUs idle for {}. {advice}", record.id, words::duration(idle_for))
}

//! Idle jobs: which they are, their warning, and from when they may be ended. `queue/make_room` ends them.

use std::time::Duration;

use super::{Effect, HostEffect, Ledger, NodeState};
use crate::model::{DEVICE_PLUGIN_LABEL, Origin, Record, words};

const LONGEST_NOTICE: Duration = Duration::from_secs(600);

impl NodeState {
    /// For how long it has been idle, once that is long enough to call it so.
    pub(crate) fn idle_time(&self, record: &Record) -> Option<Duration> {
        let (policy, owner) = (&self.policy.idle, record.owner.as_ref());
        let is_exempt = owner.is_some_and(|owner| policy.exempt.iter().any(|entry| entry.covers(owner)));
        let time = record.measured.idle_for.filter(|_| record.is_fenced() && !is_exempt)?;
        (time >= policy.after?).then_some(time)
    }

    /// The time between the warning and the earliest end, if it can be ended at all. Nobody asked the agent for an
    /// adopted cgroup. The device plugin would at once take back the GPUs that the kubelet has given to a pod.
    fn idle_notice(&self, record: &Record) -> Option<Duration> {
        let is_roots = record.owner.as_ref().is_some_and(|owner| owner.uid() == Some(0));
        let is_for_a_pod = is_roots && record.request.labels.contains_key(DEVICE_PLUGIN_LABEL);
        let can_end = self.policy.idle.releases && record.origin == Origin::Request && !is_for_a_pod;
        let after = self.policy.idle.after.filter(|_| can_end)?;
        Some(LONGEST_NOTICE.min(after / 4))
    }
}

impl Ledger {
    /// Once for each spell of idleness. The warnings are not stored, so a restart gives a new one, with new notice.
    pub(super) fn warn_of_idleness(&mut self) {
        let node = &self.node;
        self.idle_warnings.retain(|id, _| node.record(id).is_some_and(|record| node.idle_time(record).is_some()));
        let is_new = |record: &&Record| !self.idle_warnings.contains_key(&record.id) && record.kill_at().is_none();
        let idle =
            node.holding().filter(is_new).filter_map(|record| Some((record.id.clone(), node.idle_time(record)?)));
        for (id, time) in idle.collect::<Vec<_>>() {
            let record = self.node.records.by_id[&id].clone();
            let outcome = match self.node.idle_notice(&record) {
                Some(notice) => format!(
                    "If it is still idle in {}, it is ended as soon as another job needs them.",
                    words::duration(notice.max(Duration::from_secs(1)))
                ),
                None => format!("If you have finished, free them for others: gpufence cancel {id}"),
            };
            let text = format!("{id} has left its GPUs idle for {}. {outcome}", words::duration(time));
            self.inform(&id, text.clone());
            self.effects.extend(record.gets_notices().then_some(Effect::Host(HostEffect::Tell(record, text))));
            // A scheduler hears of it as an event.
            self.node.records.touch(&id);
            self.idle_warnings.insert(id, self.now.uptime);
        }
    }

    /// Its idle time, if it has had its notice and a fresh reading still finds it idle.
    pub(super) fn idle_time_to_end(&self, record: &Record) -> Option<Duration> {
        let has_had_notice = *self.idle_warnings.get(&record.id)? + self.node.idle_notice(record)? <= self.last_round?;
        let is_fresh = self.now.uptime <= self.last_round? + self.reading_lasts();
        self.node.idle_time(record).filter(|_| has_had_notice && is_fresh)
    }
}

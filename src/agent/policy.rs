//! The settings of the queue, the limits and idle jobs, with their users and groups looked up.

use std::time::Duration;

use jiff::Timestamp;

use super::{Agent, cause};
use crate::config::{Config, IdleAction, Limit, QueueOrder};
use crate::ledger::{Event, Subject};
use crate::model::{IdlePolicy, Override, Policy};
use crate::process::users;

/// It waits for the name service, with a deadline.
pub(crate) fn policy(settings: &Config) -> Policy {
    let (queue, limits) = (&settings.queue, &settings.users);
    let entry = |limit: &Limit| Override {
        name: limit.user.clone().or(limit.group.clone()).unwrap_or_default(),
        is_group: limit.group.is_some(),
        number: match (&limit.user, &limit.group) {
            (Some(user), _) => user.parse().ok().or_else(|| users::uid_of(user)),
            (_, group) => group.as_deref().and_then(users::gid_of),
        },
        max_gpus: limit.max_gpus,
        max_time: limit.max_seconds.map(|seconds| Duration::from_secs(seconds.get())),
        weight: limit.weight,
        total_gpus: limit.total_gpus,
        until: limit.until,
        has_expired: limit.until.is_some_and(|until| until <= Timestamp::now()),
    };
    // Of several entries for one user or group, the one that expires first counts first.
    let mut entries = Vec::from_iter(&limits.limits);
    let first_of =
        |limit: &Limit| limits.limits.iter().position(|it| (&it.user, &it.group) == (&limit.user, &limit.group));
    entries.sort_by_cached_key(|limit| (first_of(limit), limit.until.unwrap_or(Timestamp::MAX)));
    let exempt = |name: &String| {
        let name = name.strip_prefix("user:").unwrap_or(name).to_owned();
        let number =
            name.parse().ok().or_else(|| if name.starts_with("client:") { None } else { users::uid_of(&name) });
        Override { name, number, ..Override::default() }
    };
    Policy {
        is_fair: queue.order == QueueOrder::Fair,
        backfill: queue.backfill,
        half_life: Duration::from_secs(queue.half_life_seconds.get()),
        short_gpus: queue.short_gpus,
        short_time: Duration::from_secs(queue.short_seconds.get().into()),
        cpus_per_gpu: limits.cpus_per_gpu,
        memory_mib_per_gpu: limits.memory_mib_per_gpu.map(|mib| mib.get().into()),
        max_gpus: limits.max_gpus,
        max_time: limits.max_seconds.map(|seconds| Duration::from_secs(seconds.get())),
        max_grace: Duration::from_secs(limits.max_grace_seconds.into()),
        min_uid: limits.min_uid,
        overrides: entries.into_iter().map(entry).collect(),
        idle: IdlePolicy {
            after: settings.idle.after_seconds.map(|seconds| Duration::from_secs(seconds.get().into())),
            below_percent: settings.idle.below_percent,
            releases: settings.idle.action == IdleAction::Release,
            exempt: settings.idle.exempt.iter().map(exempt).collect(),
        },
    }
}

impl Agent {
    /// Refuses settings that this host's GPUs rule out. One on which none has been found yet rules out nothing.
    pub(crate) fn check_policy(&self, settings: &Config) -> anyhow::Result<()> {
        let policy = Policy { short_gpus: settings.queue.short_gpus, ..Policy::default() };
        match self.snapshot().node.offered().len() {
            0 => Ok(()),
            gpus => policy.check_short_gpus(gpus).map_err(anyhow::Error::msg),
        }
    }

    pub(crate) fn set_policy(&self, settings: &Config) {
        self.send(Event::PolicyChanged(policy(settings)));
    }

    /// Looks up the names that were not found, since the name service may have been down. Their limits are off until then.
    pub(crate) fn look_up_again(&self, settings: &Config) {
        let unmatched = self.snapshot().node.policy().unmatched().count();
        if unmatched == 0 {
            return;
        }
        let policy = policy(settings);
        if policy.unmatched().count() < unmatched {
            self.send(Event::PolicyChanged(policy));
        }
    }

    /// It stays a warning until the agent restarts, or a reload finds the old values again.
    pub(crate) fn report_restart_needed(&self, settings: &Config) {
        let keys = settings.keys_needing_restart(&self.settings);
        let result = match keys.as_slice() {
            [] => Ok(()),
            keys => Err(format!("the changes to {} apply only after `systemctl restart gpufence`", keys.join(", "))),
        };
        self.send(Event::Reported { subject: Subject::Node("settings"), code: "restart_needed", result });
    }

    /// A reload that has been rejected stays a warning until one succeeds.
    pub(crate) fn report_reload(&self, outcome: anyhow::Result<()>) {
        let outcome = outcome
            .map_err(|error| format!("the settings were not reloaded, so the old ones still apply: {}", cause(error)));
        self.send(Event::Reported { subject: Subject::Node("settings"), code: "reload_failed", result: outcome });
    }
}

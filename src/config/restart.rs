//! Which settings a reload cannot apply.

use std::path::absolute;

use super::sections::{Api, Cdi, Cgroups, Config, Gpus, Launch, Node, Scheduler};

/// The keys before the `;` whose values differ. Every field must be named on one side, so a new one cannot be forgotten.
macro_rules! changed {
    ($prefix:literal, $old:expr, $new:expr, $section:ident { $($key:ident),*; $($other:ident),* }) => {{
        let $section { $($key,)* $($other: _,)* } = $old;
        [$((*$key != $new.$key).then_some(concat!($prefix, stringify!($key)))),*]
    }};
}

impl Config {
    /// The keys that differ from those which the agent started with, and that only a restart applies.
    pub(crate) fn keys_needing_restart(&self, started_with: &Self) -> Vec<&'static str> {
        let (old, new) = (started_with.with_defaults_written_out(), self.with_defaults_written_out());
        let sections: [&[Option<&str>]; 9] = [
            &changed!("", &old, new, Config {
                state_dir, retention_seconds, grace_seconds;
                node, api, gpus, cgroups, users, queue, idle, launch, scheduler, cdi
            }),
            &changed!("node.", &old.node, new.node, Node { name, labels, cpus, memory_mib, advertise_url; }),
            &changed!("api.", &old.api, new.api, Api {
                socket, listen, metrics_labels;
                tls, allow_plaintext, anonymous_read, clients
            }),
            // Other certificates need no restart.
            &[(old.api.tls.is_some() != new.api.tls.is_some()).then_some("api.tls")],
            &changed!("gpus.", &old.gpus, new.gpus, Gpus {
                enabled, host_root, nvml_library, topology_file, devices, declared_memory_mib, shared_devices, exclude,
                include, limit, ignore_holders, ignore_xids, fatal_xids, hard_memory_limits, start_timeout_seconds;
                simulate
            }),
            &changed!("cgroups.", &old.cgroups, new.cgroups, Cgroups {
                mtab, version, hierarchy, release_timeout_ms, reconcile_interval_ms, cpu_percent, strict_cpu, guard;
            }),
            &changed!("launch.", &old.launch, new.launch, Launch { enabled, max_log_mib, max_user_mib; }),
            &changed!("scheduler.", &old.scheduler, new.scheduler, Scheduler { url, interval_ms, token_file, ca; }),
            &changed!("cdi.", &old.cdi, new.cdi, Cdi { spec_dir; }),
        ];
        sections.concat().into_iter().flatten().collect()
    }

    /// To write a default into the file is no change.
    fn with_defaults_written_out(&self) -> Self {
        let mut settings = self.clone();
        settings.state_dir = absolute(self.state_dir()).ok();
        settings.api.socket = Some(self.api.socket());
        settings.cgroups.hierarchy = Some(self.cgroups.hierarchy());
        settings
    }
}

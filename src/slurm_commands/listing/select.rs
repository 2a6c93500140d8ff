//! The options that pick jobs by their owner, name, state and the like.

use anyhow::{Context, Result};
use nix::unistd::User;

use super::row::Row;
use super::state::JobState;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{hostlist, node_name, own_name};
use crate::wire::JobFilter;

/// An empty list takes every job.
pub(in crate::slurm_commands) struct Selection {
    pub users: Vec<String>,
    pub names: Vec<String>,
    pub states: Vec<JobState>,
    /// Options that a job has kept, each with the values that will do.
    kept: Vec<(&'static str, Vec<String>)>,
    nodes: Vec<String>,
}

impl Selection {
    pub(in crate::slurm_commands) fn read(options: &Options) -> Result<Self> {
        let list = |names: &[&str]| Vec::from_iter(options.list(names).into_iter().map(str::to_owned));
        let users = if options.has("me") { vec![own_name()] } else { list(&["user", "users", "uid"]) };
        let states = options.list(&["states", "state"]);
        let is_all = states.iter().any(|state| state.eq_ignore_ascii_case("all"));
        let mut kept = vec![
            ("partition", list(&["partition"])),
            ("account", list(&["account", "accounts"])),
            ("qos", list(&["qos"])),
            ("wckey", list(&["wckey", "wckeys"])),
            ("reservation", list(&["reservation"])),
        ];
        kept.retain(|(_, values)| !values.is_empty());
        Ok(Self {
            users: users.iter().map(|user| user_name(user)).collect::<Result<_>>()?,
            names: list(&["name", "jobname"]),
            states: if is_all {
                JobState::ALL.into()
            } else {
                states.into_iter().map(JobState::named).collect::<Result<_>>()?
            },
            kept,
            nodes: options.parse("nodelist", hostlist::expand)?.unwrap_or_default(),
        })
    }

    pub(in crate::slurm_commands) fn is_empty(&self) -> bool {
        self.users.len() + self.names.len() + self.states.len() + self.kept.len() + self.nodes.len() == 0
    }

    /// The part of it that the agent can apply.
    pub(in crate::slurm_commands) fn filter(&self) -> JobFilter {
        let only = |list: &[String]| list.first().filter(|_| list.len() == 1).cloned();
        JobFilter {
            owner: only(&self.users).map(|user| format!("user:{user}")),
            name: only(&self.names),
            ..JobFilter::default()
        }
    }

    pub(in crate::slurm_commands) fn takes(&self, row: &Row) -> bool {
        self.takes_in_any_state(row) && (self.states.is_empty() || self.states.contains(&row.state()))
    }

    pub(super) fn takes_in_any_state(&self, row: &Row) -> bool {
        let fits = |(name, values): &(&str, Vec<String>)| {
            let own = if *name == "partition" { row.partition() } else { row.option_or(name, "") };
            own.split(',').any(|own| values.iter().any(|value| value.eq_ignore_ascii_case(own)))
        };
        (self.users.is_empty() || self.users.iter().any(|user| user == row.user()))
            && (self.names.is_empty() || self.names.contains(&row.name()))
            && self.kept.iter().all(fits)
            && (self.nodes.is_empty()
                || (row.start().is_some() && self.nodes.iter().any(|it| *it == node_name() || it == "localhost")))
    }
}

/// From a name or a uid.
fn user_name(text: &str) -> Result<String> {
    let by_uid = |uid: u32| User::from_uid(uid.into()).ok().flatten().map_or(uid.to_string(), |user| user.name);
    let by_name = User::from_name(text).ok().flatten().map(|user| user.name);
    by_name.or_else(|| text.parse().ok().map(by_uid)).with_context(|| format!("Invalid user: {text:.80}"))
}

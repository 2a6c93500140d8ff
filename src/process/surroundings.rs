//! What a job takes over from the process that submits it: variables, umask, groups and resource limits.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use procfs::process::{Limit, LimitValue, Limits, Status};

use super::launch::OPEN_FILES;
use crate::model::{Groups, Launch, Login, RESOURCE_LIMITS};

/// The soft limit on open files that a login has unless somebody has chosen another.
const DEFAULT_OPEN_FILES: u64 = 1024;

/// The kernel's name for each of [`RESOURCE_LIMITS`], and its line in `/proc/PID/limits`.
fn resource_named(name: &str) -> (Resource, fn(&Limits) -> Limit) {
    match name {
        "as" => (Resource::RLIMIT_AS, |limits| limits.max_address_space),
        "core" => (Resource::RLIMIT_CORE, |limits| limits.max_core_file_size),
        "cpu" => (Resource::RLIMIT_CPU, |limits| limits.max_cpu_time),
        "data" => (Resource::RLIMIT_DATA, |limits| limits.max_data_size),
        "fsize" => (Resource::RLIMIT_FSIZE, |limits| limits.max_file_size),
        "nofile" => (Resource::RLIMIT_NOFILE, |limits| limits.max_open_files),
        "nproc" => (Resource::RLIMIT_NPROC, |limits| limits.max_processes),
        "rss" => (Resource::RLIMIT_RSS, |limits| limits.max_resident_set),
        "stack" => (Resource::RLIMIT_STACK, |limits| limits.max_stack_size),
        _ => unreachable!("{name} is not in RESOURCE_LIMITS"),
    }
}

/// Those variables of this process whose names are wanted. `warn` is told of each that a launch cannot have.
pub(crate) fn variables(is_wanted: impl Fn(&str) -> bool, warn: impl Fn(String)) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::new();
    for (name, value) in std::env::vars_os().filter(|(name, _)| is_wanted(&name.to_string_lossy())) {
        if let Some((name, value)) = name.to_str().zip(value.to_str()) {
            variables.insert(name.to_owned(), value.to_owned());
        } else {
            warn(format!("the variable {} is not UTF-8, and is left out", name.display()));
        }
    }
    variables
}

/// Gives a launch the umask and the soft limits of this process. The agent reads the rest by itself.
pub(crate) fn capture(launch: &mut Launch) {
    // It can be read only by setting it.
    let own = umask(Mode::S_IRWXG | Mode::S_IRWXO);
    umask(own);
    launch.umask = Some(own.bits());
    for name in RESOURCE_LIMITS {
        match getrlimit(resource_named(name).0) {
            // Too few for NCCL, so the agent's default applies.
            Ok((DEFAULT_OPEN_FILES, _)) if name == "nofile" => {}
            Ok((soft, _)) => drop(launch.soft_limits.insert(name.into(), Some(soft).filter(|it| *it != RLIM_INFINITY))),
            Err(_) => {}
        }
    }
}

/// The groups and hard limits of a process that has called as `uid`.
pub(crate) fn login_of(pid: u32, uid: u32) -> Result<Login> {
    let process = super::open(pid).context("it has ended")?;
    let (limits, status) = (process.limits()?, super::read::<Status>(&process, "status").context("it has ended")?);
    // Since it connected, it may have become a set-uid or set-gid program. Neither changes the real gid by itself.
    let groups = ([status.ruid, status.euid, status.suid] == [uid; 3])
        .then_some(Groups { primary: status.rgid, supplementary: status.groups });
    let hard_limit = |name: &str| match resource_named(name).1(&limits).hard_limit {
        LimitValue::Value(limit) => Some((name.to_owned(), limit)),
        LimitValue::Unlimited => None,
    };
    // A job may open more files than a login, for NCCL's sake.
    let hard_limits = RESOURCE_LIMITS.into_iter().filter(|name| *name != "nofile").filter_map(hard_limit).collect();
    Ok(Login { groups, hard_limits, ..Login::default() })
}

/// Sets the limits of this process, which is about to become a command. No hard limit rises.
pub(super) fn set_limits(soft_limits: &BTreeMap<String, Option<u64>>, login: Option<&Login>) -> Result<()> {
    // Unlike a login, it gets limits that suit NCCL.
    for (resource, wanted) in [(Resource::RLIMIT_NOFILE, OPEN_FILES), (Resource::RLIMIT_MEMLOCK, RLIM_INFINITY)] {
        let (_, hard) = getrlimit(resource)?;
        setrlimit(resource, hard.min(wanted), hard)?;
    }
    for name in RESOURCE_LIMITS {
        let resource = resource_named(name).0;
        let (soft, hard) = getrlimit(resource)?;
        let soft = soft_limits.get(name).map_or(soft, |wanted| wanted.unwrap_or(RLIM_INFINITY));
        let hard = login.and_then(|login| login.hard_limits.get(name)).map_or(hard, |limit| hard.min(*limit));
        setrlimit(resource, soft.min(hard), hard).with_context(|| format!("cannot set the limit {name}"))?;
    }
    Ok(())
}

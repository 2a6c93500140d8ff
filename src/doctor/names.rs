//! The users, groups and clients that the settings name.

use jiff::Timestamp;
use nix::unistd::Group;

use super::{Findings, listed};
use crate::config::Config;
use crate::process::users;

pub(super) fn check(findings: &mut Findings, settings: &Config) {
    check_users_group(findings, &settings.users.group);
    let in_force =
        settings.users.limits.iter().filter(|limit| limit.until.is_none_or(|until| until > Timestamp::now()));
    for limit in in_force {
        if let Some(name) = &limit.user {
            check_name(findings, "users.limits", Kind::User, name);
        }
        if let Some(name) = &limit.group {
            check_name(findings, "users.limits", Kind::Group, name);
        }
    }
    for entry in &settings.idle.exempt {
        match entry.strip_prefix("client:") {
            None => check_name(findings, "idle.exempt", Kind::User, entry.strip_prefix("user:").unwrap_or(entry)),
            Some(name) if settings.api.clients.iter().any(|client| client.name == name) => {}
            Some(name) => findings.warn(
                "users",
                format_args!("idle.exempt names the client {name:?}, which is not in api.clients"),
                "correct the name, or take it out",
            ),
        }
    }
}

#[derive(Clone, Copy)]
enum Kind {
    User,
    Group,
}

fn check_name(findings: &mut Findings, key: &str, kind: Kind, name: &str) {
    // A uid or gid needs no entry.
    if name.parse::<u32>().is_ok() {
        return;
    }
    let (word, database, exists) = match kind {
        Kind::User => ("user", "passwd", users::user_exists(name)),
        Kind::Group => ("group", "group", users::group_exists(name)),
    };
    match exists {
        Some(true) => {}
        Some(false) => findings.warn(
            "users",
            format_args!("{key} names the {word} {name:?}, whom this host does not know, so that applies to nobody"),
            &format!("correct the name; if it is right, find out why `getent {database}` lacks it"),
        ),
        None => report_unknown(findings, key, word, name),
    }
}

fn report_unknown(findings: &mut Findings, key: &str, word: &str, name: &str) {
    let detail = format!("it is unknown whether the {word} {name:?} of {key} exists: the name service does not answer");
    findings.warn("users", detail, "run doctor again once `getent passwd` and `getent group` work");
}

fn check_users_group(findings: &mut Findings, name: &str) {
    match users::group_exists(name) {
        Some(true) => findings.ok("users", format_args!("members of the group {name} may allocate")),
        Some(false) => findings.warn(
            "users",
            format_args!("there is no group {name}, so only root may allocate on this host"),
            &format!(
                "correct users.group, or run groupadd --system {name}, and for each user: usermod -aG {name} USER"
            ),
        ),
        // The next lookup has no deadline.
        None => return report_unknown(findings, "users.group", "group", name),
    }
    if let Ok(Some(docker)) = Group::from_name("docker")
        && !docker.mem.is_empty()
    {
        let detail = format!("the group docker is as good as root, and reaches every GPU: {}", listed(&docker.mem));
        findings.warn("users", detail, "take them out of that group, and give them a rootless engine");
    }
}

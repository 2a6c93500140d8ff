//! `submit` through `ssh://`: what a job takes from this login, and what from the login on its own host.
//!
//! As with Slurm, the environment goes with the job, since hosts of one lab usually share their homes. The relay there
//! looks for the folder, the program and the output files. The agent takes groups and hard limits from the relay.

use std::collections::{BTreeMap, HashSet};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize};

use super::{Checked, check, environment, paths};
use crate::cli::output;
use crate::client::Client;
use crate::process::{short_host_name, surroundings};
use crate::wire::{AllocationId, JobRequest, Launch};

/// They describe one login on one host, so the job gets those of its own host, or none.
const LOGIN_VARIABLES: [&str; 15] = [
    "HOME",
    "USER",
    "LOGNAME",
    "SHELL",
    "MAIL",
    "HOST",
    "HOSTNAME",
    "TMPDIR",
    "DISPLAY",
    "WAYLAND_DISPLAY",
    "XAUTHORITY",
    "KRB5CCNAME",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
    "GPUFENCE_AGENT",
];
const LOGIN_PREFIXES: [&str; 3] = ["SSH_", "XDG_SESSION_", "TMUX"];

#[derive(Serialize, Deserialize)]
struct Question {
    id: AllocationId,
    request: JobRequest,
    /// The working folder by the way that led to it, which may be through links that only this host has.
    typed_folder: Option<String>,
}

/// An error, and its hint.
type Refusal = (String, Option<String>);

/// Has the request checked and completed on the agent's host.
pub(super) fn check_there(client: &Client, id: &AllocationId, request: &JobRequest) -> Result<Checked> {
    let question = Question { id: id.clone(), request: request.clone(), typed_folder: typed_folder() };
    let mut checked = client.ask_relay::<Result<Checked, Refusal>>(&question)?.map_err(|refusal| match refusal {
        (error, Some(hint)) => output::hint(anyhow!(error), hint),
        (error, None) => anyhow!(error),
    })?;
    let Launch { command, env, .. } = &request.launch;
    if let Ok(here) = paths::check_program(&command[0], env.get("PATH").map(String::as_str))
        && let Some(there) = checked.program.as_ref().filter(|there| **there != here)
    {
        let (here, there) = (here.display(), there.display());
        checked.notes.push(format!("on {} the job runs {there}, where here it would be {here}", client.address()));
    }
    Ok(checked)
}

fn typed_folder() -> Option<String> {
    let identity = |folder: &str| Path::new(folder).metadata().ok().map(|found| (found.dev(), found.ino()));
    std::env::var("PWD").ok().filter(|typed| typed.starts_with('/') && identity(typed) == identity("."))
}

/// In the relay: the answer to a question of [`check_there`].
pub(in crate::cli) fn check_for_another_host(question: &str) -> String {
    let checked = serde_json::from_str(question).context("its gpufence is of another version").and_then(check_here);
    let answer: Result<Checked, Refusal> =
        checked.map_err(|error| (format!("on {}: {error:#}", short_host_name()), output::hint_of(&error)));
    serde_json::to_string(&answer).expect("paths made of text serialise")
}

fn check_here(Question { id, mut request, typed_folder }: Question) -> Result<Checked> {
    let launch = &mut request.launch;
    let real_folder = launch.workdir.take().context("the job has no working folder")?;
    let folder = typed_folder.filter(|typed| Path::new(typed).is_dir()).unwrap_or(real_folder);
    if let Err(cause) = std::env::set_current_dir(&folder) {
        let what = if Path::new(&folder).exists() { "cannot be entered" } else { "is missing" };
        let error = anyhow!(cause).context(format!("the working folder {folder} {what}"));
        return Err(output::hint(
            error,
            "a job gets the folder that submit is run in, so use one that both hosts have",
        ));
    }
    launch.workdir = Some(paths::working_folder()?);
    launch.env = merge(std::mem::take(&mut launch.env), environment());
    launch.env.insert("PWD".into(), folder);
    // It counts all of the user's processes on a host, and by default follows that host's memory.
    let mut own = Launch::new(Vec::new(), "");
    surroundings::capture(&mut own);
    launch.soft_limits.extend(own.soft_limits.remove_entry("nproc"));
    check(&id, &request)
}

/// The submitter's variables go before those of the login here. This login's `PATH` follows theirs.
fn merge(sent: BTreeMap<String, String>, mut own: BTreeMap<String, String>) -> BTreeMap<String, String> {
    let is_of_login =
        |name: &str| LOGIN_VARIABLES.contains(&name) || LOGIN_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    let path = sent.get("PATH").zip(own.get("PATH")).map(|(sent, own)| {
        let mut seen = HashSet::new();
        Vec::from_iter(sent.split(':').chain(own.split(':')).filter(|folder| seen.insert(*folder))).join(":")
    });
    // With shared homes, a startup file can name an agent for use from elsewhere. The job's own is on this host.
    own.retain(|name, value| name != "GPUFENCE_AGENT" || !value.contains("://"));
    own.extend(sent.into_iter().filter(|(name, _)| !is_of_login(name)));
    own.extend(path.map(|path| ("PATH".into(), path)));
    own
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_has_the_submitters_variables_but_the_login_of_its_own_host() {
        let variables = |text: &str| -> BTreeMap<String, String> {
            text.split(' ').filter_map(|pair| pair.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect()
        };
        let sent = "HOME=/home/a SEED=1 LANG=de PATH=/venv:/bin SSH_AUTH_SOCK=/a DISPLAY=:0 GPUFENCE_AGENT=ssh://b";
        let own = "HOME=/home/b CUDA_HOME=/cuda LANG=C PATH=/cuda/bin:/bin GPUFENCE_AGENT=ssh://c";
        let expected = "HOME=/home/b SEED=1 LANG=de CUDA_HOME=/cuda PATH=/venv:/bin:/cuda/bin";
        assert_eq!(merge(variables(sent), variables(own)), variables(expected));
    }
}

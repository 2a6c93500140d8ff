//! `exec`: run a command inside a running job.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::Args;

use super::describe::job_summary;
use super::find::{find_one, last_attempt, one_member};
use crate::cli::connect::{Connection, when_ready};
use crate::cli::{output, run};
use crate::client::Client;
use crate::process;
use crate::slurm_commands::BatchScript;
use crate::wire::{AllocationFilter, Job, State};

/// They belong to the terminal or the login that `exec` is typed in, and the job's may be long gone.
const SESSION_VARIABLES: [&str; 14] = [
    "TERM",
    "COLORTERM",
    "COLUMNS",
    "LINES",
    "DISPLAY",
    "XAUTHORITY",
    "SSH_AUTH_SOCK",
    "SSH_CLIENT",
    "SSH_CONNECTION",
    "SSH_TTY",
    "TMUX",
    "TMUX_PANE",
    "XDG_RUNTIME_DIR",
    "DBUS_SESSION_BUS_ADDRESS",
];

/// A job's working folder, and its environment.
type Surroundings = (Option<PathBuf>, Vec<(OsString, OsString)>);

#[derive(Args)]
pub(in crate::cli) struct Exec {
    /// A running job of yours: its name, id or number, or the first letters of its id
    job: String,
    /// Keep this terminal's folder and environment, in place of the job's
    #[arg(long)]
    here: bool,
    /// The command, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl Exec {
    pub(in crate::cli) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let client = run::local_client(connection, "exec")?;
        let job = one_member(&client, find_one(&client, &self.job)?)?;
        ensure!(job.state == State::Active, "{} {}", job.id, job_summary(&job));
        let attempt = last_attempt(&job)?;
        let (folder, mut env) = if self.here { None } else { surroundings(&client, &job) }.unwrap_or_default();
        env.retain(|(name, value)| {
            !SESSION_VARIABLES.iter().any(|own| name == own) && (name != "TMPDIR" || Path::new(value).is_dir())
        });
        let mut command = Command::new(&self.command[0]);
        command.args(&self.command[1..]).envs(env);
        if let Some(folder) = folder {
            match std::env::set_current_dir(&folder) {
                Ok(()) => drop(command.env("PWD", folder)),
                Err(error) => output::note(format_args!("gpufence: cannot enter {}: {error}", folder.display())),
            }
        }
        run::become_command(&when_ready(|| client.join(&attempt.id, std::process::id()))?, &mut command)
    }
}

/// Only of the caller's own job. Another user's `PATH` or `LD_PRELOAD` would run their code as an administrator.
fn surroundings(client: &Client, job: &Job) -> Option<Surroundings> {
    let (uid, attempt) = (nix::unistd::geteuid().as_raw(), job.attempts.last()?);
    let own = AllocationFilter { mine: true, state: Some(State::Active), ..AllocationFilter::default() };
    client.allocations(&own).ok()?.allocations.iter().find(|own| own.id == attempt.id)?;
    if let Some(pid) = job.request.pids.first() {
        // That of `gpufence run` is known only to its process.
        let own = process::open(*pid).filter(|process| process.uid().is_ok_and(|owner| owner == uid))?;
        return Some((own.cwd().ok(), own.environ().ok()?.into_iter().collect()));
    }
    let mut launch = client.job_launch(&job.id).ok().filter(|launch| launch.user.is_empty())?;
    if BatchScript::of_command(&launch.command).is_some() {
        launch.env.extend(BatchScript::variables(attempt, job.member_of.as_ref().map(|it| it.index)));
    }
    Some((
        launch.workdir.map(Into::into),
        launch.env.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
    ))
}

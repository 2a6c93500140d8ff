//! Slurm's commands for one host, as clients of the API. The binary acts as one of them when it is called by its name.
//!
//! A Slurm job is an ordinary job or allocation, and its Slurm id is that one's number. The agent knows nothing of Slurm.

mod hostlist;
pub(crate) mod links;
mod listing;
mod options;
mod scancel;
mod scontrol;
mod start;
mod values;

use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result};
use nix::unistd::{User, gethostname, getuid};

use crate::client::{self, Client};
use crate::model::words;
use options::Options;
pub(crate) use start::{BatchScript, is_of_own_slurm_job};

/// Clients parse this. It is the release that the commands are compared with.
const VERSION: &str = "22.05.8";
const CLUSTER: &str = "gpufence";
/// That of a job that names none.
const DEFAULT_PARTITION: &str = "main";
const LABEL_PREFIX: &str = "slurm.";

/// Gives a client of the agent. It is called only by a command that needs one.
pub(crate) type Connect<'a> = &'a dyn Fn() -> Result<Client>;

/// Why jobs cannot be read, in Slurm's words. Clients go by them to tell a job that has ended from one that they cannot see.
#[derive(Debug, thiserror::Error)]
enum LoadError {
    #[error("Unable to contact slurm controller")]
    NoAgent,
    #[error("Invalid job id specified")]
    NoSuchJob,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Program {
    Sbatch,
    Srun,
    Salloc,
    Squeue,
    Sacct,
    Scancel,
    Scontrol,
    Sinfo,
    Sacctmgr,
    Sshare,
}

impl Program {
    const ALL: [Self; 10] = [
        Self::Sbatch,
        Self::Srun,
        Self::Salloc,
        Self::Squeue,
        Self::Sacct,
        Self::Scancel,
        Self::Scontrol,
        Self::Sinfo,
        Self::Sacctmgr,
        Self::Sshare,
    ];

    /// The one that a process stands for whose first argument is this.
    pub(crate) fn called(path: &OsStr) -> Option<Self> {
        Self::ALL.into_iter().find(|program| Path::new(path).file_name().is_some_and(|name| name == program.name()))
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Sbatch => "sbatch",
            Self::Srun => "srun",
            Self::Salloc => "salloc",
            Self::Squeue => "squeue",
            Self::Sacct => "sacct",
            Self::Scancel => "scancel",
            Self::Scontrol => "scontrol",
            Self::Sinfo => "sinfo",
            Self::Sacctmgr => "sacctmgr",
            Self::Sshare => "sshare",
        }
    }

    fn usage(self) -> &'static str {
        match self {
            Self::Sbatch => " [SCRIPT [ARGUMENTS...]]",
            Self::Srun => " COMMAND [ARGUMENTS...]",
            Self::Salloc => " [COMMAND [ARGUMENTS...]]",
            Self::Scancel => " [JOB[_INDEX]...]",
            Self::Scontrol => scontrol::USAGE,
            Self::Sacctmgr => " list|show ...",
            Self::Squeue | Self::Sacct | Self::Sinfo | Self::Sshare => "",
        }
    }

    /// Its options end at the first other word.
    fn runs_a_command(self) -> bool {
        matches!(self, Self::Sbatch | Self::Srun | Self::Salloc)
    }

    /// Writes a line to standard error, after the command's name.
    fn say(self, text: impl Display) {
        write_error(self.name(), text);
    }

    pub(crate) fn main(self, arguments: Vec<OsString>, connect: Connect<'_>) -> ExitCode {
        self.execute(arguments, &|| connect().context(LoadError::NoAgent)).unwrap_or_else(|mut error| {
            // Whoever was reading has seen enough.
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
                return ExitCode::from(128 + libc::SIGPIPE as u8);
            }
            if error.downcast_ref().is_some_and(client::Error::is_restart) {
                error = error.context(LoadError::NoAgent);
            }
            if error.is::<LoadError>() && matches!(self, Self::Squeue | Self::Scontrol) {
                write_error("slurm_load_jobs error", format_args!("{error:#}"));
            } else {
                self.say(format_args!("error: {error:#}"));
            }
            ExitCode::FAILURE
        })
    }

    fn execute(self, arguments: Vec<OsString>, connect: Connect<'_>) -> Result<ExitCode> {
        links::yield_to_real_slurm(self, &arguments)?;
        let options = Options::read(self, arguments, |name| std::env::var(name).ok())?;
        if options.has("help") || options.has("usage") {
            return print(options.help().trim_end());
        }
        if options.has("version") {
            return print(version());
        }
        match self {
            Self::Sbatch => start::sbatch(options, connect),
            Self::Srun => start::srun(options, connect),
            Self::Salloc => start::salloc(&options, connect),
            Self::Squeue => listing::squeue(&options, connect),
            Self::Sacct => listing::sacct(&options, connect),
            Self::Sinfo => listing::sinfo(&options, connect),
            Self::Sacctmgr | Self::Sshare => list_no_accounts(self, &options),
            Self::Scancel => scancel::scancel(&options, connect),
            Self::Scontrol => scontrol::scontrol(&options, connect),
        }
    }
}

fn write_error(prefix: &str, text: impl Display) {
    let _ = io::stderr().write_all(format!("{prefix}: {}\n", words::for_terminal(&text.to_string())).as_bytes());
}

/// Clients ask these two whether an account exists before they use it, and take an empty list for a yes.
fn list_no_accounts(program: Program, options: &Options) -> Result<ExitCode> {
    let why = "there are no accounts here, and a job may name any; `gpufence limits` shows your limits and share";
    let lists = options.arguments.first().is_some_and(|word| word == "list" || word == "show");
    anyhow::ensure!(program == Program::Sshare || lists, "{why}");
    program.say(why);
    Ok(ExitCode::SUCCESS)
}

fn version() -> String {
    format!("slurm {VERSION} (gpufence {})", env!("CARGO_PKG_VERSION"))
}

fn print(line: impl Display) -> Result<ExitCode> {
    writeln!(io::stdout(), "{line}")?;
    Ok(ExitCode::SUCCESS)
}

/// The host's name without its domain, as Slurm names a node. Scripts connect to it.
fn node_name() -> String {
    let name = gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

fn own_account() -> Option<User> {
    User::from_uid(getuid()).ok().flatten()
}

fn own_name() -> String {
    own_account().map_or_else(|| getuid().to_string(), |user| user.name)
}

/// The key of the label in which a job keeps something of Slurm's.
fn label_key(name: &str) -> String {
    format!("{LABEL_PREFIX}{name}")
}

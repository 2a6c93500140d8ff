//! `gpufence slurm-script`: a batch job's command. It gives the stored script its input and Slurm's variables, and
//! becomes it. The agent has entered its folder, found its input and opened its output, and so has waited out any
//! fault of the host in those.
//!
//! Jobs that wait have this command line stored, so a later release must go on reading it.

use std::convert::Infallible;
use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use nix::unistd::dup2_stdin;

use super::environment::{self, Variables, variables};
use super::files::{FileNames, open_input};
use super::step::STEPS_VARIABLE;
use crate::client::through_restarts;
use crate::slurm_commands::options::utf8;
use crate::slurm_commands::{Connect, node_name, own_name};
use crate::wire::{Allocation, State};

const SUBCOMMAND: &str = "slurm-script";

/// Its folder and its output are here for the listings, which have only a job's command.
#[derive(Clone, Debug, Parser)]
pub(crate) struct BatchScript {
    #[arg(long)]
    pub(in crate::slurm_commands) chdir: String,
    #[arg(long)]
    pub(in crate::slurm_commands) output: String,
    #[arg(long)]
    pub(in crate::slurm_commands) error: Option<String>,
    #[arg(long)]
    pub(in crate::slurm_commands) input: Option<String>,
    /// The file that the script was read from, and the script's arguments
    #[arg(required = true, last = true)]
    pub(in crate::slurm_commands) words: Vec<String>,
}

impl BatchScript {
    pub(super) fn command(&self) -> Result<Vec<String>> {
        let binary = utf8(env::current_exe().context("cannot find this program's own file")?.into())?;
        // The kernel marks the path once an upgrade has replaced the file. The job is to run the new one.
        let binary = binary.strip_suffix(" (deleted)").unwrap_or(&binary);
        let mut command = vec![binary.into(), SUBCOMMAND.into()];
        command.extend([format!("--chdir={}", self.chdir), format!("--output={}", self.output)]);
        command.extend(self.error.as_ref().map(|file| format!("--error={file}")));
        command.extend(self.input.as_ref().map(|file| format!("--input={file}")));
        Ok([&command[..], &["--".into()], &self.words].concat())
    }

    /// The reverse of [`Self::command`]. `None` for any other command.
    pub(crate) fn of_command(command: &[String]) -> Option<Self> {
        command.get(1).filter(|word| *word == SUBCOMMAND).and_then(|_| Self::try_parse_from(&command[1..]).ok())
    }

    /// What its owner knows it by.
    pub(crate) fn as_typed(&self) -> Vec<String> {
        let words = self.words.iter().skip_while(|word| *word == "(null)").cloned();
        std::iter::once("sbatch".to_owned()).chain(words).collect()
    }

    /// Those of Slurm's that were not known at submit. `index` is that of a member of an array.
    pub(crate) fn variables(attempt: &Allocation, index: Option<u32>) -> Variables {
        let from_agent = |name: &str| attempt.env.get(name).cloned();
        let mut all = environment::of_grant(attempt);
        all.extend(
            ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"].map(|name| (name.into(), "0".into())),
        );
        all.extend(variables([
            ("SLURM_ARRAY_JOB_ID", from_agent("GPUFENCE_ARRAY_NUMBER")),
            ("SLURM_ARRAY_TASK_ID", index.map(|index| index.to_string())),
            ("SLURM_RESTART_COUNT", from_agent("GPUFENCE_ATTEMPT").filter(|count| count != "0")),
            ("SLURMD_NODENAME", Some(node_name())),
            ("HOSTNAME", Some(node_name())),
            ("ENVIRONMENT", Some("BATCH".into())),
        ]));
        all
    }

    /// It returns only if the script cannot be run.
    pub(crate) fn execute(self, connect: Connect<'_>) -> Result<Infallible> {
        let from_agent =
            |name: &str| env::var(name).with_context(|| format!("{name} is not set, so this is no batch job"));
        let (script, id) = (from_agent("GPUFENCE_SCRIPT")?, from_agent("GPUFENCE_ALLOCATION")?.parse()?);
        let client = connect()?;
        let allocation = through_restarts(|| client.wait(&id, State::Active, Duration::from_secs(60)))?;
        let number_in = |name: &str| env::var(name).ok()?.parse::<u64>().ok();
        let index = number_in("GPUFENCE_ARRAY_INDEX").and_then(|index| u32::try_from(index).ok());
        let member_of = number_in("GPUFENCE_ARRAY_NUMBER").zip(index);
        let name = allocation.request.name.clone().unwrap_or_default();
        let names = FileNames { job: allocation.number, member_of, name, user: own_name(), ..FileNames::default() };
        if let Some(file) = &self.input {
            dup2_stdin(open_input(&names.expand(file))?)?;
        }

        let error = Command::new(&script)
            .args(&self.words[1..])
            .envs(Self::variables(&allocation, index))
            .envs(variables([
                ("SLURM_TASK_PID", Some(std::process::id().to_string())),
                ("TMPDIR", Some(env::var("TMPDIR").unwrap_or("/tmp".into()))),
                ("PWD", Some(self.chdir.clone())),
            ]))
            .env(STEPS_VARIABLE, from_agent("GPUFENCE_SCRIPT_FOLDER")?)
            .exec();
        Err(error).context("cannot run the script; is the interpreter that it names after #! installed?")
    }
}

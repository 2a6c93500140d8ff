//! The commands. `serve` and `teardown` assemble the daemon; the others talk to one over HTTP.

mod allocate;
mod cdi_hook;
mod connect;
mod doctor;
mod drain;
mod events;
mod import_yarn;
mod kubelet_plugin;
mod launch;
mod logging;
mod logs;
mod manage;
mod nodes;
mod output;
mod queue;
mod request;
mod run;
mod serve;
mod simulate;
mod slurm;
mod status;
mod token;
mod usage;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::{api, fence, process};
use connect::Connection;

/// Grants a host's GPUs to jobs, and has the kernel deny them every other GPU
#[derive(Parser)]
#[command(name = "gpufence", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Run the agent
    Serve(serve::Serve),
    /// Wait for GPUs, and run a command with only those
    Run(run::Run),
    /// Make an allocation, and print its id
    Allocate(allocate::Allocate),
    /// Release an allocation
    Release(manage::Release),
    /// Restart an allocation's lease
    Renew(manage::Renew),
    /// Show the GPUs, who holds them, and the queue
    Status(status::Status),
    /// Probe an allocation's fence from inside
    Verify(manage::Verify),
    /// Withhold GPUs from new allocations
    Cordon(manage::Cordon),
    /// Clear a cordon, a recorded fault or a missing card
    Uncordon(manage::Targets),
    /// Start a command inside an allocation, as another user
    Launch(launch::Launch),
    /// Print a launched command's output
    Logs(logs::Logs),
    /// Follow changes
    Events(events::Events),
    /// Show many agents in one table
    Nodes(nodes::Nodes),
    /// Print the settings that match a NodeManager's yarn-site.xml
    ImportYarn(import_yarn::ImportYarn),
    /// Show GPU time by owner
    Usage(usage::Usage),
    /// Cordon GPUs, and wait until they are free
    Drain(drain::Drain),
    /// Check the host, and prove a fence on it
    Doctor(doctor::Doctor),
    /// Hooks for Slurm's Prolog, Epilog and health check
    Slurm(slurm::Slurm),
    /// Offer the GPUs to Kubernetes, as a device plugin
    KubeletPlugin(kubelet_plugin::KubeletPlugin),
    #[command(hide = true)]
    CdiHook(cdi_hook::CdiHook),
    /// Make a token, and print the settings that admit it
    Token(token::Token),
    /// Remove the agent's cgroups and lift the guard, with the agent stopped and no job left
    Teardown(serve::Settings),
    /// Print the API's OpenAPI document
    #[command(hide = true)]
    Openapi,
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals { folder: PathBuf },
    #[command(hide = true)]
    Probe,
    #[command(hide = true)]
    Supervise,
}

pub(crate) fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            let _ = error.print();
            let is_run = Cli::command()
                .ignore_errors(true)
                .try_get_matches()
                .is_ok_and(|found| found.subcommand_name() == Some("run"));
            return ExitCode::from(if is_run && error.use_stderr() { run::FAILED } else { error.exit_code() as u8 });
        }
    };
    let failure = if matches!(cli.command, Command::Run(_)) { run::FAILED } else { 1 };
    execute(cli).unwrap_or_else(|error| output::report(&error, failure))
}

fn execute(Cli { command, connection }: Cli) -> Result<ExitCode> {
    match command {
        Command::Run(run) => return run.execute(&connection),
        Command::Verify(verify) => return verify.execute(&connection),
        Command::Launch(command) => return command.execute(&connection),
        Command::Logs(command) => return command.execute(&connection),
        Command::Events(command) => return command.execute(&connection),
        Command::Nodes(command) => return command.execute(&connection),
        Command::ImportYarn(command) => return command.execute(&connection),
        Command::Usage(command) => return command.execute(&connection),
        Command::Drain(command) => return command.execute(&connection),
        Command::Doctor(command) => return command.execute(&connection),
        Command::Slurm(command) => return command.execute(&connection),
        Command::KubeletPlugin(command) => return command.execute(&connection),
        Command::CdiHook(command) => return command.execute(&connection),
        Command::Serve(serve) => serve.execute(),
        Command::Allocate(allocate) => allocate.execute(&connection),
        Command::Release(release) => release.execute(&connection),
        Command::Renew(renew) => renew.execute(&connection),
        Command::Status(status) => status.execute(&connection),
        Command::Cordon(cordon) => cordon.execute(&connection),
        Command::Uncordon(targets) => targets.uncordon(&connection),
        Command::Token(token) => token.execute(connection.json),
        Command::Teardown(settings) => settings.teardown(),
        Command::Openapi => output::json(&api::document()),
        Command::Manuals { folder } => write_manuals(&folder),
        Command::Probe => fence::serve_probe(),
        Command::Supervise => process::launch::supervise(),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn write_manuals(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    clap_mangen::generate_to(Cli::command(), folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "gpufence", folder)?;
    }
    Ok(())
}

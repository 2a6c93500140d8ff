//! The commands. `serve` and `teardown` assemble the daemon; the others talk to one over HTTP.

mod allocate;
mod connect;
mod logging;
mod manage;
mod output;
mod queue;
mod request;
mod run;
mod serve;
mod simulate;
mod status;
mod token;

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

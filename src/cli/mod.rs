//! The commands. `serve` and `teardown` assemble the daemon; most others talk to one over HTTP.

mod allocate;
mod cdi_hook;
mod connect;
mod doctor;
mod dra_driver;
mod drain;
mod events;
mod help;
mod hosts;
mod import_yarn;
mod jobs;
mod kubelet_plugin;
mod last_good;
mod launch;
mod limits;
mod logging;
mod logs;
mod manage;
mod nodes;
mod output;
mod queue;
mod relay;
mod replay;
mod request;
mod reservations;
mod run;
mod serve;
mod shutdown;
mod simulate;
mod slurm;
mod status;
mod times;
mod token;
mod unguarded;
mod usage;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Termination};

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{CommandFactory, Parser, Subcommand};
use clap_complete::Shell;

use crate::{api, fence, process, slurm_commands};
use connect::Connection;

const INTRODUCTION: &str = "\
To start:
  gpufence status                                    see which GPUs are free
  gpufence run -g 1 -- python train.py               run on one GPU, in this terminal
  gpufence submit -g 2 --time 4h -- python train.py  queue a job, and log out
  gpufence jobs                                      see how your jobs are doing
  gpufence help submit                               read about one command

A job and its GPUs are also called an allocation. Its fence is the kernel's rule that denies it every other GPU.";

/// Shares a host's GPUs among jobs. Each job waits its turn, and can open only the GPUs that it was given
#[derive(Parser)]
#[command(name = "gpufence", version, after_help = INTRODUCTION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: Connection,
}

// The order is that of `--help`, whose groups `help.rs` begins.
#[derive(Subcommand)]
// `run` need not build the other commands' flags.
#[command(defer = true)]
enum Command {
    /// Show the GPUs, who holds them, and the queue
    Status(status::Status),
    /// Wait for GPUs, then run a command on them in this terminal
    Run(run::Run),
    /// Queue a command as a batch job, and print its id. It survives a logout
    Submit(Box<jobs::Submit>),
    /// List your jobs: those that wait, run or have ended
    Jobs(jobs::Jobs),
    /// Say why a job waits, or how it ended
    Show(jobs::Show),
    /// Print the output of a submitted or launched job
    Logs(logs::Logs),
    /// Wait for jobs to end. Exits with 0, or with the exit code of the first that failed
    Wait(jobs::Wait),
    /// End jobs. They get SIGTERM, and SIGKILL after a grace period
    Cancel(jobs::Cancel),
    /// Run a command inside a running job, such as nvidia-smi or a shell
    Exec(jobs::Exec),
    /// Lengthen a job's time limit
    Extend(jobs::Extend),
    /// Keep waiting jobs from starting
    Hold(jobs::Hold),
    /// Let held jobs start
    Unhold(jobs::Hold),
    /// Queue running or ended jobs again
    Requeue(jobs::Requeue),
    /// Change a job's or an array's time limit, priority or start
    Update(jobs::Update),
    /// Send a signal to a running job
    Signal(jobs::Signal),
    /// Show your limits, what you have used lately, and where that puts you in the queue
    Limits(limits::Limits),
    /// Show GPU time, idle time, energy and waiting times, by owner, group, GPU, label, day or month
    Usage(usage::Usage),
    /// List the reservations
    Reservations,
    /// Show the free GPUs of several hosts, or when each would start a job with the needs given
    Nodes(nodes::Nodes),
    /// Make sbatch, srun, squeue and Slurm's other commands, as links in a folder to put in your PATH
    SlurmCommands { folder: PathBuf },
    /// Check the settings, the GPUs, and that the kernel really denies GPUs here
    Doctor(doctor::Doctor),
    /// Run the agent, the service that hands out this host's GPUs
    Serve(serve::Serve),
    /// Take GPUs out of service, and wait until their jobs have ended
    Drain(drain::Drain),
    /// Take GPUs out of service. Running jobs keep them, and new jobs do not get them
    Cordon(manage::Cordon),
    /// Put GPUs back into service after a cordon or a fault, or forget a GPU that is missing
    Uncordon(manage::Targets),
    /// Reserve GPUs for some users, or for maintenance
    Reserve(reservations::Reserve),
    /// Remove a reservation
    Unreserve(reservations::Unreserve),
    /// Simulate the queue on a list of past jobs, to try settings. It needs no agent
    Replay(replay::Replay),
    /// Print each change of a job, a GPU or the host as it happens
    Events(events::Events),
    /// Check that an allocation can open its own GPUs and no others
    Verify(manage::Verify),
    /// For root: run a command where every GPU opens, such as nvidia-smi on a host with a guard
    Unguarded(unguarded::Unguarded),
    /// Make a token for the HTTP API, and print the lines to add to the settings
    Token(token::Token),
    /// Remove the agent's cgroups, and let logins open GPUs again. Stop the agent and all jobs first
    Teardown(serve::Settings),
    /// Take GPUs without running a command, and print the allocation's id
    Allocate(allocate::Allocate),
    /// Start a command inside an allocation, as another user
    Launch(launch::Launch),
    /// Renew an allocation's lease, so that it does not end
    Renew(manage::Renew),
    /// Give an allocation's GPUs back
    Release(manage::Release),
    /// Hooks for Slurm's Prolog, Epilog and health check
    Slurm(slurm::Slurm),
    /// Offer the GPUs to Kubernetes, as a device plugin
    KubeletPlugin(kubelet_plugin::KubeletPlugin),
    /// Offer the GPUs to Kubernetes, as a driver for Dynamic Resource Allocation
    DraDriver(dra_driver::DraDriver),
    /// Print the settings that match a NodeManager's yarn-site.xml
    ImportYarn(import_yarn::ImportYarn),
    /// End the jobs gracefully if the host is shutting down; gpufence-shutdown.service runs this
    Shutdown(shutdown::Shutdown),
    /// Guard the cgroups that are new since the agent's last round; a guarded service runs this as it starts
    ExtendGuard(serve::Settings),
    #[command(hide = true)]
    SlurmScript(slurm_commands::BatchScript),
    #[command(hide = true)]
    DraHook(dra_driver::DraHook),
    #[command(hide = true)]
    CdiHook(cdi_hook::CdiHook),
    /// Print the API's OpenAPI document
    #[command(hide = true)]
    Openapi,
    /// Write the man pages and shell completions
    #[command(hide = true)]
    Manuals { folder: PathBuf },
    #[command(hide = true)]
    Relay,
    #[command(hide = true)]
    Probe,
    #[command(hide = true)]
    Supervise,
}

/// Slurm's commands have no flags for reaching the agent, so only the variables count.
#[derive(Parser)]
struct WithoutFlags {
    #[command(flatten)]
    connection: Connection,
}

pub(crate) fn main() -> ExitCode {
    let mut arguments = std::env::args_os();
    if let Some(program) = arguments.next().and_then(|path| slurm_commands::Program::called(&path)) {
        let connect = || WithoutFlags::try_parse_from([""])?.connection.socket_client(program.name());
        return program.main(arguments.collect(), &connect);
    }
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => {
            // Only a call that fails or wants help pays for the groups.
            let error = help::with_groups(Cli::command()).try_get_matches().err().filter(is_help).unwrap_or(error);
            let _ = error.print();
            let is_run = Cli::command()
                .ignore_errors(true)
                .try_get_matches()
                .is_ok_and(|found| matches!(found.subcommand_name(), Some("run" | "exec" | "unguarded")));
            return ExitCode::from(if is_run && error.use_stderr() { run::FAILED } else { error.exit_code() as u8 });
        }
    };
    let failure =
        if matches!(cli.command, Command::Run(_) | Command::Exec(_) | Command::Unguarded(_)) { run::FAILED } else { 1 };
    execute(cli).unwrap_or_else(|error| output::report(&error, failure))
}

fn is_help(error: &clap::Error) -> bool {
    matches!(error.kind(), ErrorKind::DisplayHelp | ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand)
}

/// A command gives its own exit status, or `()` for success.
fn execute(Cli { command, connection }: Cli) -> Result<ExitCode> {
    Ok(match command {
        Command::Serve(command) => command.execute()?.report(),
        Command::Run(command) => command.execute(&connection)?.report(),
        Command::Submit(command) => command.execute(&connection)?.report(),
        Command::Jobs(command) => command.execute(&connection)?.report(),
        Command::Show(command) => command.execute(&connection)?.report(),
        Command::Wait(command) => command.execute(&connection)?.report(),
        Command::Cancel(command) => command.execute(&connection)?.report(),
        Command::Exec(command) => command.execute(&connection)?.report(),
        Command::Extend(command) => command.execute(&connection)?.report(),
        Command::Hold(command) => command.execute(&connection, true)?,
        Command::Unhold(command) => command.execute(&connection, false)?,
        Command::Requeue(command) => command.execute(&connection)?,
        Command::Update(command) => command.execute(&connection)?.report(),
        Command::Signal(command) => command.execute(&connection)?.report(),
        Command::Limits(command) => command.execute(&connection)?.report(),
        Command::Reserve(command) => command.execute(&connection)?.report(),
        Command::Unreserve(command) => command.execute(&connection)?.report(),
        Command::Reservations => reservations::list(&connection)?.report(),
        Command::Replay(command) => command.execute(connection.json)?.report(),
        Command::Allocate(command) => command.execute(&connection)?.report(),
        Command::Release(command) => command.execute(&connection)?.report(),
        Command::Renew(command) => command.execute(&connection)?.report(),
        Command::Status(command) => command.execute(&connection)?.report(),
        Command::Verify(command) => command.execute(&connection)?.report(),
        Command::Cordon(command) => command.execute(&connection)?.report(),
        Command::Uncordon(command) => command.uncordon(&connection)?.report(),
        Command::Launch(command) => command.execute(&connection)?.report(),
        Command::Logs(command) => command.execute(&connection)?.report(),
        Command::Events(command) => command.execute(&connection)?.report(),
        Command::Nodes(command) => command.execute(&connection)?.report(),
        Command::ImportYarn(command) => command.execute(&connection)?.report(),
        Command::Usage(command) => command.execute(&connection)?.report(),
        Command::Drain(command) => command.execute(&connection)?.report(),
        Command::Doctor(command) => {
            connection.refuse_ssh("doctor", "sudo gpufence doctor")?;
            command.execute(&connection)?.report()
        }
        Command::Unguarded(command) => command.execute()?.report(),
        Command::SlurmCommands { folder } => slurm_commands::links::make(&folder)?.report(),
        Command::SlurmScript(script) => match script.execute(&|| connection.socket_client("sbatch"))? {},
        Command::Slurm(command) => command.execute(&connection)?.report(),
        Command::KubeletPlugin(command) => command.execute(&connection)?.report(),
        Command::DraDriver(command) => command.execute(&connection)?.report(),
        Command::DraHook(command) => command.execute(&connection)?.report(),
        Command::CdiHook(command) => command.execute(&connection)?.report(),
        Command::Token(command) => command.execute(&connection)?.report(),
        Command::Teardown(command) => command.teardown()?.report(),
        Command::Shutdown(command) => command.execute()?.report(),
        Command::ExtendGuard(settings) => settings.last_good().extend_guard()?.report(),
        Command::Openapi => output::json(&api::document())?.report(),
        Command::Manuals { folder } => write_manuals(&folder)?.report(),
        Command::Relay => relay::execute(&connection)?.report(),
        Command::Probe => fence::serve_probe()?.report(),
        Command::Supervise => process::launch::start_supervisors()?.report(),
    })
}

fn write_manuals(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    clap_mangen::generate_to(Cli::command(), folder)?;
    for shell in [Shell::Bash, Shell::Zsh, Shell::Fish] {
        clap_complete::generate_to(shell, &mut Cli::command(), "gpufence", folder)?;
    }
    Ok(())
}

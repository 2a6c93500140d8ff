//! `run`: wait for GPUs, join the allocation, and become the command.
//!
//! The allocation ends with its last process, so nothing stays behind to clean up. That holds in the
//! queue too: Ctrl-C ends this process, and the agent drops an entry whose process has ended.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};
use clap::Args;
use nix::sys::socket::{getsockopt, sockopt};

use super::connect::Connection;
use super::request::RequestFlags;
use super::{output, queue};
use crate::client::Client;
use crate::model::{GPU_MASKS, THREAD_VARIABLES, set_thread_count, shortened};
use crate::process::cgroup_of;
use crate::wire::{Allocation, Request};

/// As `env` has them.
pub(super) const FAILED: u8 = 125;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Args)]
pub(super) struct Run {
    /// Fail at once if the GPUs are not free, instead of waiting
    #[arg(long)]
    no_wait: bool,
    /// The command, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
    #[command(flatten)]
    request: RequestFlags,
}

impl Run {
    pub(super) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let client = local_client(connection, "run")?;
        let (id, request) = self.request.into_request("run")?;
        let command = shortened(&Vec::from_iter(self.command.iter().map(|word| word.to_string_lossy().into_owned())));
        let (queue, pids) = (!self.no_wait, vec![std::process::id()]);
        let request = Request { queue, pids, release_when_empty: true, command: Some(command), ..request };
        let allocation = queue::wait_for_grant(&client, &id, &request)?;
        let mut command = Command::new(&self.command[0]);
        let mut threads =
            THREAD_VARIABLES.iter().filter_map(|name| Some((name.to_string(), std::env::var(name).ok()?))).collect();
        set_thread_count(&mut threads, allocation.cpus);
        become_command(&allocation, command.args(&self.command[1..]).envs(threads))
    }
}

/// A client of an agent that knows this process by its pid. To any other, that would name some other process.
pub(super) fn local_client(connection: &Connection, command: &str) -> Result<Client> {
    connection.refuse_ssh(command, &format!("gpufence {command} …"))?;
    let client = connection.client()?;
    ensure!(!client.address().contains("://"), "{command} needs the agent's Unix socket; on another host, use launch");
    let agent = getsockopt(&UnixStream::connect(client.address())?, sockopt::PeerCredentials)?;
    ensure!(
        agent.pid() != 0,
        "{command} must be in the agent's pid namespace; attach a container's cgroup with allocate --cgroup"
    );
    Ok(client)
}

/// For a process that has joined the allocation. It returns only if the command cannot be run.
pub(super) fn become_command(allocation: &Allocation, command: &mut Command) -> Result<ExitCode> {
    if let Some(cgroup) = allocation.cgroup.as_ref().filter(|_| allocation.enforced.devices) {
        let inside = cgroup_of(std::process::id(), cgroup.version)?.ends_with(allocation.id.as_str());
        ensure!(inside, "this process is not inside the fence of {}, so the command is not run", allocation.id);
    }
    for mask in GPU_MASKS {
        command.env_remove(mask);
    }
    Ok(exec(command.envs(&allocation.env)))
}

/// Becomes the command, or says why it cannot.
pub(super) fn exec(command: &mut Command) -> ExitCode {
    let error = command.exec();
    let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { CANNOT_RUN };
    output::report(
        &anyhow::Error::new(error).context(format!("cannot run {}", command.get_program().display())),
        status,
    )
}

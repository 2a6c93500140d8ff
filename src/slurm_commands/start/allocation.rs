//! A job that this process is itself inside: `salloc`, and what `srun` shares with it.

use std::ffi::OsString;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt};

use super::children::{Children, Event};
use super::environment::{self, Variables};
use super::needs::Needs;
use super::request::{new_id, request};
use super::step::STEPS_VARIABLE;
use super::terms::Dependencies;
use crate::client::{Client, through_restarts, when_ready};
use crate::model::{GPU_MASKS, shortened};
use crate::process::cgroup_of;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{Connect, Program, own_account, values};
use crate::wire::{Allocation, Request, State};

/// A job that was made for this process, and that ends with it.
pub(super) struct OwnJob {
    pub allocation: Allocation,
    /// Slurm's, and the allocation's.
    pub variables: Variables,
    pub steps_folder: PathBuf,
}

impl OwnJob {
    /// If this process ends while it waits, the agent drops the request.
    pub(super) fn wait_for(program: Program, options: &Options, command: &[OsString], client: &Client) -> Result<Self> {
        let needs = Needs::read(options)?;
        let mut variables = environment::of_request(options, &needs)?;
        // Lightning goes by this name to tell that no srun has started it.
        let default_name = if program == Program::Salloc { Path::new("interactive") } else { Path::new(&command[0]) };
        let resources = request(options, &needs, default_name, client)?;
        let after = options.parse("dependency", |text| {
            let Dependencies { ok, any, failed, each } = Dependencies::read(text, resources.name.as_ref(), client)?;
            ensure!(any.len() + failed.len() + each.len() == 0, "only sbatch can wait for anything but afterok");
            Ok(ok)
        })?;
        let request = Request {
            after: after.unwrap_or_default(),
            queue: true,
            pids: vec![own_pid(client)?],
            release_when_empty: true,
            command: Some(shortened(&Vec::from_iter(command.iter().map(|word| word.to_string_lossy().into_owned())))),
            ..resources
        };
        let allocation = wait_for_grant(program, options, &request, client).context("Unable to allocate resources")?;
        check_inside(&allocation)?;

        let steps_folder = std::env::temp_dir().join(format!("gpufence-{}-{:016x}", allocation.id, getrandom::u64()?));
        DirBuilder::new()
            .mode(0o700)
            .create(&steps_folder)
            .with_context(|| format!("cannot make {}", steps_folder.display()))?;
        variables.extend(environment::of_grant(&allocation));
        if program == Program::Srun {
            variables.remove("SLURM_JOB_GPUS");
        }
        variables.extend(allocation.env.clone());
        variables.insert("GPUFENCE_AGENT".into(), std::path::absolute(client.address())?.display().to_string());
        variables.insert(STEPS_VARIABLE.into(), steps_folder.display().to_string());
        Ok(Self { allocation, variables, steps_folder })
    }
}

impl Drop for OwnJob {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.steps_folder);
    }
}

/// When `--immediate` gives up.
pub(super) fn patience(options: &Options) -> Result<Option<Instant>> {
    let seconds = options.parse("immediate", |text| if text.is_empty() { Ok(1) } else { values::number(text) })?;
    Ok(seconds.map(|seconds| Instant::now() + Duration::from_secs(seconds.max(1).into())))
}

fn wait_for_grant(program: Program, options: &Options, request: &Request, client: &Client) -> Result<Allocation> {
    let (id, deadline) = (new_id(program)?, patience(options)?);
    let mut allocation = when_ready(|| client.allocate(&id, request))?;
    let tells = allocation.state == State::Queued && !options.has("quiet");
    if tells {
        program.say(format_args!("job {} queued and waiting for resources", allocation.number));
    }
    while allocation.state == State::Queued {
        let left = deadline.map_or(Duration::from_secs(60), |at| at.saturating_duration_since(Instant::now()));
        ensure!(
            !left.is_zero(),
            "Requested nodes are busy: {}",
            allocation.waiting.map(|it| it.detail).unwrap_or_default()
        );
        allocation = through_restarts(|| client.wait(&id, State::Active, left.min(Duration::from_secs(60))))?;
    }
    if allocation.state != State::Active {
        bail!("job {} never started. {}", allocation.number, allocation.release_detail.unwrap_or_default());
    }
    if tells {
        program.say(format_args!("job {} has been allocated resources", allocation.number));
    }
    Ok(allocation)
}

/// 0 if the agent is in another pid namespace.
pub(super) fn agent_pid(socket: &str) -> Result<i32> {
    Ok(getsockopt(&UnixStream::connect(socket)?, sockopt::PeerCredentials)?.pid())
}

/// To an agent in another pid namespace, it would name some other process.
pub(super) fn own_pid(client: &Client) -> Result<u32> {
    ensure!(
        agent_pid(client.address())? != 0,
        "this process is not in the agent's pid namespace, so it cannot join a job"
    );
    Ok(std::process::id())
}

pub(super) fn is_inside(allocation: &Allocation) -> Result<bool> {
    let Some(cgroup) = &allocation.cgroup else { return Ok(false) };
    let own = || cgroup_of(std::process::id(), cgroup.version);
    Ok(!allocation.enforced.devices || own()?.iter().any(|part| part == allocation.id.as_str()))
}

pub(super) fn check_inside(allocation: &Allocation) -> Result<()> {
    ensure!(
        is_inside(allocation)?,
        "this process is not inside the fence of job {}, so nothing is run",
        allocation.number
    );
    Ok(())
}

pub(in crate::slurm_commands) fn salloc(options: &Options, connect: Connect<'_>) -> Result<ExitCode> {
    let mut words = options.arguments.clone();
    if words.is_empty() {
        let shell = std::env::var_os("SHELL").or_else(|| Some(own_account()?.shell.into()));
        words.push(shell.unwrap_or("/bin/sh".into()));
    }
    let client = connect()?;
    let (job, socket) = (OwnJob::wait_for(Program::Salloc, options, &words, &client)?, client.address().to_owned());
    drop(client);
    let tell = |what: &str| {
        if !options.has("quiet") {
            Program::Salloc.say(format_args!("{what} job allocation {}", job.allocation.number));
        }
    };
    tell("Granted");
    let mut command = Command::new(&words[0]);
    for mask in GPU_MASKS {
        command.env_remove(mask);
    }
    command.args(&words[1..]).envs(&job.variables).current_dir(options.non_empty("chdir").unwrap_or("."));
    let mut children = Children::new(socket)?;
    children.spawn(0, &mut command).with_context(|| format!("cannot run {}", words[0].display()))?;
    let status = match children.next(None)? {
        Event::Ended(_, status) => status.code(),
        Event::AllEnded | Event::Deadline => 1,
    };
    tell("Relinquishing");
    Ok(status.into())
}

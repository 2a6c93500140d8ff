//! `slurm`: the programs that `slurm.conf` names.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};

use super::connect::Connection;
use super::{output, request};
use crate::client::{self, Client};
use crate::integrations::slurm::{Job, Node, gres, set_drain, task};
use crate::wire::Code;

#[derive(Args)]
pub(super) struct Slurm {
    /// A GPU that is Slurm's. May repeat; give every hook the same [default: all on offer]
    #[arg(long, global = true, value_name = "GPU", value_delimiter = ',')]
    gpu: Vec<String>,
    /// The cgroup that Slurm keeps its jobs in [default: /slurm on v1, /system.slice/slurmstepd.scope on v2]
    #[arg(long, global = true, value_name = "PATH")]
    cgroup: Option<PathBuf>,
    /// The node's name in Slurm [default: the short host name]
    #[arg(long, global = true, env = "SLURMD_NODENAME", value_name = "NAME")]
    node: Option<String>,
    /// How long to wait for an agent that is restarting
    #[arg(long, global = true, value_name = "DURATION", value_parser = request::seconds, default_value = "10s")]
    patience: u64,
    #[command(subcommand)]
    hook: Hook,
}

#[derive(Subcommand)]
enum Hook {
    /// Grant a job the GPUs that Slurm chose, and fence its cgroup
    Prolog {
        #[arg(long, env = "SLURM_JOB_ID")]
        job: u32,
        #[arg(long, env = "SLURM_JOB_UID")]
        uid: u32,
        #[arg(long, env = "SLURM_JOB_USER")]
        user: Option<String>,
        /// The job's GPUs, by their places in gres.conf
        #[arg(long, env = "SLURM_JOB_GPUS", value_name = "N,N", value_parser = numbers)]
        job_gpus: Option<Numbers>,
    },
    /// Stop a task that is outside its job's fence, or else print its environment
    TaskProlog {
        #[arg(long, env = "SLURM_JOB_ID")]
        job: u32,
        /// The task's GPUs, as Slurm numbers them
        #[arg(long, env = "CUDA_VISIBLE_DEVICES", value_name = "N,N")]
        task_gpus: Option<String>,
    },
    /// Release a job's GPUs
    Epilog {
        #[arg(long, env = "SLURM_JOB_ID")]
        job: u32,
    },
    /// Release what ended jobs have left, and drain the node while one of Slurm's GPUs cannot be granted
    HealthCheck,
    /// Print the node's lines for gres.conf
    GresConf,
}

#[derive(Clone, Default)]
struct Numbers(Vec<usize>);

fn numbers(text: &str) -> Result<Numbers> {
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    Ok(Numbers(entries.map(str::parse).collect::<Result<_, _>>().context("write numbers as in 0,2")?))
}

impl Slurm {
    pub(super) fn execute(self, connection: &Connection) -> Result<ExitCode> {
        let name = self.node_name()?;
        let node = || {
            let client = self.wait_for_agent(connection)?;
            anyhow::Ok(Node { name: name.clone(), gpus: gres::select(&client, &self.gpu)?, client })
        };
        // Slurm keeps the first reason of a drain. One of ours is lifted by the health check; its own
        // "Prolog error" would wait for an administrator.
        let drain = |error: &anyhow::Error| set_drain(&name, Some(&format!("{error:#}")));
        match &self.hook {
            Hook::Prolog { job, uid, user, job_gpus } => {
                let job = Job { id: *job, uid: *uid, user: user.clone(), gpus: job_gpus.clone().unwrap_or_default().0 };
                let node = node().inspect_err(|error| drop(drain(error)))?;
                node.start(job, self.cgroup.as_deref()).inspect_err(|error| {
                    if may_pass(error) {
                        let _ = drain(error);
                    }
                })?;
            }
            Hook::TaskProlog { job, task_gpus } => {
                // A task without GPUs may carry whatever its user's shell had.
                let bound = task_gpus.as_deref().and_then(|text| numbers(text).ok()).unwrap_or_default();
                // Slurm throws a TaskProlog's standard error away, and shows the user what follows `print`.
                let env = task::environment(&name, *job, &bound.0)
                    .inspect_err(|error| drop(output::line(format_args!("print gpufence: {error:#}"))))?;
                task::BY_ORDINAL.iter().try_for_each(|name| output::line(format_args!("unset {name}")))?;
                env.iter().try_for_each(|(name, value)| output::line(format_args!("export {name}={value}")))?;
            }
            Hook::Epilog { job } => match node().and_then(|node| node.end(*job)).and_then(|()| node()?.fault()) {
                Ok(None) => {}
                Ok(Some(fault)) => set_drain(&name, Some(&fault))?,
                Err(error) => drain(&error)?,
            },
            Hook::HealthCheck => {
                let fault = node().and_then(|node| node.sweep()).and_then(|()| node()?.fault());
                let fault = fault.unwrap_or_else(|error| Some(format!("{error:#}")));
                set_drain(&name, fault.as_deref())?;
                fault.map_or(Ok(()), output::line)?;
            }
            Hook::GresConf => gres::lines(&node()?)?.iter().try_for_each(output::line)?,
        }
        Ok(ExitCode::SUCCESS)
    }

    fn node_name(&self) -> Result<String> {
        let name = match self.node.clone().filter(|name| !name.is_empty()) {
            Some(name) => name,
            None => nix::unistd::gethostname()?.to_string_lossy().split('.').next().unwrap_or_default().to_owned(),
        };
        // To Slurm's commands, a comma or a bracket would make it a list of nodes.
        let is_plain = name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        ensure!(is_plain, "{name:?} is not the name of one node");
        Ok(name)
    }

    fn wait_for_agent(&self, connection: &Connection) -> Result<Client> {
        let began = Instant::now();
        loop {
            match connection.client().and_then(|client| Ok(client.node().map(|_| client)?)) {
                Err(_) if began.elapsed() < Duration::from_secs(self.patience) => {
                    std::thread::sleep(Duration::from_millis(200));
                }
                outcome => return outcome,
            }
        }
    }
}

/// Whether a later job could succeed with nothing mended by hand.
fn may_pass(error: &anyhow::Error) -> bool {
    error.downcast_ref::<client::Error>().is_some_and(|error| {
        error.code().is_none_or(|code| matches!(code, Code::InsufficientGpus | Code::NotReady | Code::StoreUnavailable))
    })
}

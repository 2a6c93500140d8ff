//! The variables that a job gets.

use std::collections::BTreeMap;
use std::env;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use nix::unistd::{getgid, getuid};

use super::needs::{MEMORY, Needs, TASKS_PER_NODE};
use super::step::STEPS_VARIABLE;
use crate::process::surroundings;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{CLUSTER, DEFAULT_PARTITION, Program, links, node_name, own_account, own_name, values};
use crate::wire::Allocation;

pub(super) type Variables = BTreeMap<String, String>;

/// The starts of the names, after `SLURM_`, that describe one job.
const OF_ONE_JOB: [&str; 21] = [
    "ARRAY_",
    "CLUSTER_NAME",
    "CPUS_",
    "EXPORT_ENV",
    "GPU",
    "GTIDS",
    "JOB",
    "LAUNCH_NODE",
    "LOCALID",
    "MEM_PER_",
    "NNODES",
    "NODE",
    "NPROCS",
    "NTASKS",
    "OPEN_MODE",
    "PROCID",
    "RESTART_COUNT",
    "SRUN_",
    "STEP",
    "SUBMIT_",
    "TASK",
];

/// Whether a variable describes the Slurm job that this process is in. A job that it submits must not inherit that, or
/// it would take itself for this one.
pub(crate) fn is_of_own_slurm_job(name: &str) -> bool {
    let is_of_one_job = match name.strip_prefix("SLURM_") {
        Some(rest) => OF_ONE_JOB.iter().any(|start| rest.starts_with(start)),
        None => ["SLURMD_NODENAME", STEPS_VARIABLE].contains(&name),
    };
    is_of_one_job && env::var_os("SLURM_JOB_ID").is_some()
}

pub(super) fn variables<const N: usize>(pairs: [(&str, Option<String>); N]) -> Variables {
    pairs.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()
}

pub(super) fn joined<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(",")
}

/// What `--export` says.
pub(super) struct Export {
    pub passes_all: bool,
    wants_login: bool,
    /// With the values that the option gives, or else that this process has.
    pub named: Variables,
}

impl Export {
    pub(super) fn read(options: &Options) -> Result<Self> {
        let mut export = Self { passes_all: false, wants_login: true, named: Variables::new() };
        let mut quote = None;
        let items = options.text("export").unwrap_or("ALL").split(|letter| {
            match quote {
                None if letter == '\'' || letter == '"' => quote = Some(letter),
                Some(open) if letter == open => quote = None,
                _ => {}
            }
            letter == ',' && quote.is_none()
        });
        for item in items {
            match (item.to_uppercase().as_str(), item.split_once('=')) {
                ("ALL", _) => (export.passes_all, export.wants_login) = (true, false),
                ("NIL", _) => export.wants_login = false,
                ("NONE" | "", _) => {}
                (_, Some((name, value))) => {
                    ensure!(!name.is_empty(), "--export: {item:.80?} has no name");
                    let unquoted =
                        ['\'', '"'].into_iter().find_map(|quote| value.strip_prefix(quote)?.strip_suffix(quote));
                    export.named.insert(name.into(), unquoted.unwrap_or(value).into());
                }
                (_, None) => export.named.extend(env::var(item).ok().map(|value| (item.to_owned(), value))),
            }
        }
        Ok(export)
    }

    /// What a batch job has from the one who submits it.
    pub(super) fn for_batch_job(self, options: &Options) -> Variables {
        let mut all = Variables::new();
        if self.wants_login || options.has("get-user-env") {
            match login_variables() {
                Ok(login) => all = login,
                Err(error) => Program::Sbatch.say(format_args!("warning: the job has no login environment: {error:#}")),
            }
        }
        // Slurm's commands are in any PATH, and these are not.
        if let Some(folder) = links::folder() {
            let path = all.entry("PATH".into()).or_insert("/usr/local/bin:/usr/bin:/bin".into());
            *path = format!("{path}:{}", folder.display());
        }
        let is_passed = |name: &str| (self.passes_all || name.starts_with("SLURM_")) && !is_of_own_slurm_job(name);
        all.extend(surroundings::variables(is_passed, |text| Program::Sbatch.say(format_args!("warning: {text}"))));
        all.extend(self.named);
        all
    }
}

/// What the user's shell has after a login.
fn login_variables() -> Result<Variables> {
    let user = own_account().context("the user has no account")?;
    let can_log_in = !user.shell.ends_with("nologin") && !user.shell.ends_with("false");
    let shell = if can_log_in { user.shell.clone() } else { "/bin/sh".into() };
    let done = Command::new(&shell)
        .args(["-l", "-c", "printf '\\0'; /usr/bin/env -0"])
        .env_clear()
        .envs([("USER", &user.name), ("LOGNAME", &user.name)])
        .envs([("HOME", &user.dir), ("SHELL", &user.shell)])
        .env("PATH", "/usr/local/bin:/usr/bin:/bin")
        .stdin(Stdio::null())
        .output()
        .with_context(|| format!("cannot run {}", shell.display()))?;
    ensure!(done.status.success(), "{} -l ended with {}", shell.display(), done.status);
    // A profile may print a greeting first.
    let entries = done.stdout.split(|byte| *byte == 0).skip(1);
    let pairs = entries.filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='));
    Ok(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect())
}

/// Those that are known before the job is queued. Most are set only if their option was given.
pub(super) fn of_request(options: &Options, needs: &Needs) -> Result<Variables> {
    let text = |name: &str| options.text(name).map(str::to_owned);
    let memory = |name: &str| {
        let given = options.last_of(&MEMORY).filter(|given| given.name == name);
        given.and_then(|given| values::mebibytes(&given.value).ok()).map(|mib| mib.to_string())
    };
    let (node, one, tasks) = (Some(node_name()), Some("1".to_owned()), needs.tasks.map(|tasks| tasks.to_string()));
    let partition = options.non_empty("partition").and_then(|list| list.split(',').next()).unwrap_or(DEFAULT_PARTITION);
    let folder = env::current_dir().context("cannot use the working folder")?;
    Ok(variables([
        ("SLURM_CLUSTER_NAME", Some(CLUSTER.into())),
        ("SLURM_SUBMIT_DIR", Some(folder.display().to_string())),
        ("SLURM_SUBMIT_HOST", node.clone()),
        ("SLURM_JOB_NODELIST", node.clone()),
        ("SLURM_NODELIST", node),
        ("SLURM_JOB_NUM_NODES", one.clone()),
        ("SLURM_NNODES", one),
        ("SLURM_JOB_PARTITION", Some(partition.into())),
        ("SLURM_JOB_ACCOUNT", text("account")),
        ("SLURM_JOB_QOS", text("qos")),
        ("SLURM_JOB_RESERVATION", text("reservation")),
        ("SLURM_JOB_DEPENDENCY", text("dependency")),
        ("SLURM_NTASKS", tasks.clone()),
        ("SLURM_NPROCS", tasks),
        ("SLURM_TASKS_PER_NODE", Some(needs.tasks.unwrap_or(1).to_string())),
        ("SLURM_NTASKS_PER_NODE", options.last_of(&TASKS_PER_NODE).map(|given| given.value.clone())),
        ("SLURM_NTASKS_PER_GPU", text("ntasks-per-gpu")),
        ("SLURM_CPUS_PER_TASK", needs.cpus_per_task.map(|cpus| cpus.to_string())),
        ("SLURM_CPUS_PER_GPU", text("cpus-per-gpu")),
        ("SLURM_GPUS", text("gpus")),
        ("SLURM_GPUS_PER_NODE", text("gpus-per-node")),
        ("SLURM_GPUS_PER_TASK", text("gpus-per-task")),
        ("SLURM_GPU_BIND", text("gpu-bind")),
        ("SLURM_MEM_PER_NODE", memory("mem")),
        ("SLURM_MEM_PER_CPU", memory("mem-per-cpu")),
        ("SLURM_MEM_PER_GPU", memory("mem-per-gpu")),
    ]))
}

/// A job that counts as no CPUs has one for each task.
pub(super) fn cpu_count(allocation: &Allocation) -> u32 {
    let tasks = allocation.request.labels.get(&crate::slurm_commands::label_key("ntasks"));
    allocation.cpus.map_or_else(|| tasks.and_then(|it| it.parse().ok()).unwrap_or(1), |cpus| cpus.ceil() as u32)
}

/// Those that are known once the job has started.
pub(super) fn of_grant(allocation: &Allocation) -> Variables {
    let (number, cpus) = (Some(allocation.number.to_string()), Some(cpu_count(allocation).to_string()));
    let gpus = Some(&allocation.gpus).filter(|gpus| !gpus.is_empty());
    variables([
        ("SLURM_JOB_ID", number.clone()),
        ("SLURM_JOBID", number),
        ("SLURM_JOB_NAME", allocation.request.name.clone()),
        ("SLURM_JOB_USER", Some(own_name())),
        ("SLURM_JOB_UID", Some(getuid().to_string())),
        ("SLURM_JOB_GID", Some(getgid().to_string())),
        ("SLURM_JOB_CPUS_PER_NODE", cpus.clone()),
        ("SLURM_CPUS_ON_NODE", cpus),
        ("SLURM_GPUS_ON_NODE", gpus.map(|gpus| gpus.len().to_string())),
        ("SLURM_JOB_GPUS", gpus.map(|gpus| joined(gpus.iter().map(|gpu| gpu.index)))),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_in_export_may_have_commas_inside_quotes() {
        let export = Export::read(&Options::of(Program::Sbatch, "--export=ALL,A='1,2',B=x=y").unwrap()).unwrap();
        assert!(export.passes_all && !export.wants_login);
        assert_eq!(export.named, variables([("A", Some("1,2".into())), ("B", Some("x=y".into()))]));
    }
}

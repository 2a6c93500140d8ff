//! `srun`: run ranks inside the job that this process is in, or else inside a new one.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Context, Result, ensure};

use super::allocation::{OwnJob, check_inside, is_inside, own_pid, patience};
use super::environment::{self, Export, Variables, cpu_count, joined, variables};
use super::files::FileNames;
use super::needs::{GPU_TOTALS, Needs, TASKS_PER_NODE};
use super::ranks::Ranks;
use super::request::{request, tell_start};
use super::step::{Binding, STEPS_VARIABLE, Step, Wanted};
use crate::client::{Client, through_restarts};
use crate::model::{GPU_MASKS, THREAD_VARIABLES};
use crate::slurm_commands::listing::JobName;
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{Connect, Program, node_name, own_name, values};
use crate::wire::{Allocation, State};

/// The job that a step runs in.
struct Surroundings {
    allocation: Allocation,
    member_of: Option<(u64, u32)>,
    /// Those of the job's variables that this process lacks.
    variables: Variables,
    steps_folder: Option<PathBuf>,
}

pub(in crate::slurm_commands) fn srun(mut options: Options, connect: Connect<'_>) -> Result<ExitCode> {
    ensure!(!options.arguments.is_empty(), "No command given to execute");
    let inherited = ["SLURM_JOB_ID", "GPUFENCE_ALLOCATION"].into_iter().find_map(|name| env::var(name).ok());
    let job = options.text("jobid").map(str::to_owned).or(inherited).filter(|job| !job.is_empty());
    if job.is_some() {
        prefer_the_steps_own(&mut options);
    }
    let (needs, ranks) = (Needs::read(&options)?, Ranks::read(&options)?);
    options.parse("mpi", |kind| {
        // Several ranks would each take itself for the only one.
        let is_harmless = kind == "none" || needs.tasks.unwrap_or(1) == 1;
        ensure!(is_harmless, "there is no PMI server here; start MPI programs with mpirun");
        Ok(())
    })?;
    let client = connect()?;
    if options.has("test-only") {
        let resources = request(&options, &needs, Path::new(&options.arguments[0]), &client)?;
        return tell_start(Program::Srun, &options, &resources, &client);
    }
    let own_job;
    let surroundings = match &job {
        Some(job) => enter(job, &client).with_context(|| format!("Unable to confirm allocation for job {job:.80}"))?,
        None => {
            own_job = OwnJob::wait_for(Program::Srun, &options, &options.arguments, &client)?;
            let (allocation, variables) = (own_job.allocation.clone(), own_job.variables.clone());
            Surroundings { allocation, member_of: None, variables, steps_folder: Some(own_job.steps_folder.clone()) }
        }
    };
    let socket = client.address().to_owned();
    drop(client);

    let number = surroundings.allocation.number;
    let (step, gpus) = begin_step(&options, &needs, &surroundings, job.is_some())
        .with_context(|| format!("Unable to create step for job {number}"))?;
    let commands = commands(&options, &needs, &surroundings, step.number, &gpus)?;
    let name = surroundings.allocation.request.name.clone().unwrap_or_default();
    let (member_of, step_number) = (surroundings.member_of, Some(step.number));
    let names = FileNames { job: number, member_of, name, user: own_name(), step: step_number, task: 0 };
    // The agent holds a job to its own time limit.
    let time_limit = options.parse("time", values::time_limit)?.flatten().filter(|_| job.is_some());
    ranks.run(commands, &names, time_limit, socket)
}

/// The job's variables give a step its defaults, but must not contradict what its command line says.
fn prefer_the_steps_own(options: &mut Options) {
    let is_own = |options: &Options, names: &[&str]| options.last_of(names).is_some_and(|it| !it.is_from_variable());
    options.ignore_variables_for(&GPU_TOTALS);
    options.ignore_variables_for(&["exclusive", "time", "cpus-per-gpu"]);
    if is_own(options, &["ntasks"]) {
        options.ignore_variables_for(&TASKS_PER_NODE);
    } else if is_own(options, &TASKS_PER_NODE) || is_own(options, &["ntasks-per-gpu"]) {
        options.ignore_variables_for(&["ntasks"]);
    }
    if is_own(options, &GPU_TOTALS) {
        options.ignore_variables_for(&["gpus-per-task", "ntasks-per-gpu"]);
    }
}

/// Joins a running job, unless this process is inside it.
fn enter(job: &str, client: &Client) -> Result<Surroundings> {
    let id = match job.parse::<JobName>() {
        Ok(name) if name.indexes.is_some() => {
            name.ids(client)?.and_then(|mut ids| ids.pop()).context("there is none")?
        }
        _ => job.parse()?,
    };
    let mut job = through_restarts(|| client.job(&id))?;
    let attempt = job.attempts.pop().filter(|it| matches!(it.state, State::Active | State::Releasing));
    let allocation = attempt.context("it is not running")?;
    let was_inside = is_inside(&allocation)?;
    if !was_inside {
        let pid = own_pid(client)?;
        through_restarts(|| client.join(&allocation.id, pid))?;
        check_inside(&allocation)?;
    }
    let has_variables = env::var("SLURM_JOB_ID").is_ok_and(|id| id == allocation.number.to_string());
    let mut variables = allocation.env.clone();
    if !has_variables {
        let options = Options::read(Program::Srun, Vec::new(), |_| None)?;
        variables.extend(environment::of_request(&options, &Needs::default())?);
        variables.extend(environment::of_grant(&allocation));
    }
    let steps_folder = env::var_os(STEPS_VARIABLE).filter(|_| has_variables).map(PathBuf::from);
    Ok(Surroundings { allocation, member_of: job.member_of.map(|it| (it.number, it.index)), variables, steps_folder })
}

/// With the places of the step's GPUs among the job's.
fn begin_step(options: &Options, needs: &Needs, job: &Surroundings, is_one_of_many: bool) -> Result<(Step, Vec<u32>)> {
    let (all_gpus, all_cpus) = (job.allocation.gpus.len() as u32, cpu_count(&job.allocation));
    let gpus = needs.gpus.unwrap_or(all_gpus);
    ensure!(gpus <= all_gpus, "it asks for {gpus} GPUs, and the job has {all_gpus}");
    let takes_turns = is_one_of_many && !options.has("overlap");
    let own_gpus = Wanted { count: if takes_turns { needs.gpus.unwrap_or(0) } else { 0 }, of: all_gpus };
    let is_exact = takes_turns && (options.has("exact") || options.has("exclusive"));
    // A job that counts as no CPUs has no turns to take on them.
    let cpus = if is_exact && job.allocation.cpus.is_some() { needs.cpus.or(needs.tasks).unwrap_or(1) } else { 0 };
    let tasks = job.allocation.request.labels.get(&crate::slurm_commands::label_key("ntasks"));
    let slots = all_cpus.max(tasks.and_then(|tasks| tasks.parse().ok()).unwrap_or(1));
    let own_cpus = Wanted { count: cpus.min(slots), of: slots };
    let step = match &job.steps_folder {
        Some(folder) => Step::begin(folder, own_gpus, own_cpus, patience(options)?, options.has("quiet"))?,
        None => {
            ensure!(
                own_gpus.count == 0 || gpus == all_gpus,
                "only a step that the job's own script starts can have some of its GPUs to itself; add --overlap"
            );
            Step::unrecorded()
        }
    };
    let places = if step.gpus.is_empty() { Vec::from_iter(0..gpus) } else { step.gpus.clone() };
    Ok((step, places))
}

/// One for each rank.
fn commands(options: &Options, needs: &Needs, job: &Surroundings, step: u64, gpus: &[u32]) -> Result<Vec<Command>> {
    let (tasks, export) = (needs.tasks.unwrap_or(1), Export::read(options)?);
    let binding = match (options.parse("gpu-bind", Binding::read)?, needs.gpus_per_task) {
        (Some(binding), _) => binding,
        (None, Some(each)) => Binding::GpusPerTask(each),
        (None, None) => options.parse("ntasks-per-gpu", values::positive)?.map_or(Binding::All, Binding::TasksPerGpu),
    };
    let step_variables = step_variables(options, needs, job, step, gpus);
    let folder = options.non_empty("chdir").map(std::path::absolute).transpose()?;
    ensure!(
        folder.as_ref().is_none_or(|it| it.is_dir()),
        "--chdir: there is no folder {}",
        options.non_empty("chdir").unwrap_or_default()
    );
    // As under Slurm, a program in the working folder needs no `./`.
    let program = Path::new(&options.arguments[0]);
    let search_path = env::var_os("PATH").unwrap_or_default();
    let folders = env::split_paths(&search_path).chain([folder.clone().map_or_else(env::current_dir, Ok)?]);
    let is_executable =
        |file: &PathBuf| file.is_file() && nix::unistd::eaccess(file, nix::unistd::AccessFlags::X_OK).is_ok();
    let found =
        folders.map(|it| it.join(program)).find(is_executable).filter(|_| program.parent() == Some(Path::new("")));

    let command_of = |rank: u32| {
        let mut command = Command::new(found.as_deref().unwrap_or(program));
        command.args(&options.arguments[1..]);
        if !export.passes_all {
            let is_kept = |name: &str| name.starts_with("SLURM") || name.starts_with("GPUFENCE_");
            command.env_clear().envs(env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_kept)));
        }
        command.envs(&export.named);
        for name in GPU_MASKS {
            command.env_remove(name);
        }
        command.envs(&job.variables).envs(&step_variables).env_remove("SLURM_TASK_PID");
        let own_gpus = binding.deal(gpus, rank)?;
        command.envs(["SLURM_PROCID", "SLURM_LOCALID"].map(|name| (name, rank.to_string())));
        command.envs(masks(&job.allocation, &own_gpus));
        if gpus.is_empty() {
            command.env_remove("SLURM_GPUS_ON_NODE").env_remove("SLURM_STEP_GPUS");
        }
        if let Some(folder) = &folder {
            command.current_dir(folder).env("PWD", folder);
        }
        Ok(command)
    };
    (0..tasks).map(command_of).collect()
}

fn step_variables(options: &Options, needs: &Needs, job: &Surroundings, step: u64, gpus: &[u32]) -> Variables {
    let count = needs.tasks.unwrap_or(1);
    let (step, tasks) = (Some(step.to_string()), Some(count.to_string()));
    let as_job = tasks.clone().filter(|_| !options.has("preserve-env"));
    let indexes = gpus.iter().map(|place| job.allocation.gpus[*place as usize].index);
    let mut all = variables([
        ("SLURM_STEP_ID", step.clone()),
        ("SLURM_STEPID", step),
        ("SLURM_STEP_NODELIST", Some(node_name())),
        ("SLURM_STEP_NUM_NODES", Some("1".into())),
        ("SLURM_STEP_NUM_TASKS", tasks.clone()),
        ("SLURM_STEP_TASKS_PER_NODE", tasks.clone()),
        ("SLURM_STEP_GPUS", Some(joined(indexes))),
        ("SLURM_GPUS_ON_NODE", Some(gpus.len().to_string())),
        ("SLURM_NTASKS", as_job.clone()),
        ("SLURM_NPROCS", as_job),
        ("SLURM_TASKS_PER_NODE", tasks),
        ("SLURM_CPUS_PER_TASK", needs.cpus_per_task.map(|cpus| cpus.to_string())),
        ("SLURM_JOB_NAME", options.non_empty("job-name").map(str::to_owned)),
        ("SLURM_GTIDS", Some(joined(0..count))),
        ("SLURM_NODEID", Some("0".into())),
        ("SLURM_LAUNCH_NODE_IPADDR", Some("127.0.0.1".into())),
        ("SLURMD_NODENAME", Some(node_name())),
    ]);
    // The agent's count of threads is for the whole job. The user's own stays.
    let [threads, agents_threads] = THREAD_VARIABLES.map(|name| env::var(name).ok());
    if threads == agents_threads && job.allocation.cpus.is_some() {
        let each = needs.cpus_per_task.unwrap_or(cpu_count(&job.allocation) / count).max(1);
        all.extend(THREAD_VARIABLES.map(|name| (name.to_owned(), each.to_string())));
    }
    all
}

/// The job's variables that list its GPUs, with only those at these places.
fn masks(allocation: &Allocation, places: &[u32]) -> Variables {
    let narrowed = |name: &str| {
        let all = Vec::from_iter(allocation.env.get(name)?.split(','));
        let listed = joined(places.iter().filter_map(|place| all.get(*place as usize)));
        Some(match name {
            // It counts among those that ROCR's variable leaves.
            "HIP_VISIBLE_DEVICES" => joined(0..places.len()),
            "NVIDIA_VISIBLE_DEVICES" if places.is_empty() => "void".into(),
            // Empty would mean every GPU, so it names one that the job does not have.
            "ZE_AFFINITY_MASK" if places.is_empty() => all.len().to_string(),
            _ => listed,
        })
    };
    GPU_MASKS.into_iter().filter_map(|name| Some((name.to_owned(), narrowed(name)?))).collect()
}

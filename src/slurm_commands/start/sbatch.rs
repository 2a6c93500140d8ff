//! `sbatch`: queue a script.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::{AccessFlags, eaccess};

use super::BatchScript;
use super::environment::{self, Export, Variables, variables};
use super::files::{self, FileNames};
use super::needs::Needs;
use super::request::{new_id, request, tell_start};
use super::terms::{self, Dependencies};
use crate::client::{Client, through_restarts};
use crate::model::Indexes;
use crate::model::outcome::is_failure;
use crate::model::words::for_terminal;
use crate::process::surroundings;
use crate::slurm_commands::options::{Options, utf8};
use crate::slurm_commands::{Connect, Program, own_name, print, values};
use crate::wire::{ArrayRequest, Job, JobFilter, JobRequest, Launch, Script};

pub(in crate::slurm_commands) fn sbatch(mut options: Options, connect: Connect<'_>) -> Result<ExitCode> {
    let (origin, script) = read_script(&options)?;
    if !options.has("wrap") {
        options.read_directives(&script)?;
        if let Some(wrap) = options.last_of(&["wrap"]) {
            bail!("{wrap}: it belongs on the command line");
        }
    }
    options.parse("kill-on-invalid-dep", |answer| {
        ensure!(answer.eq_ignore_ascii_case("yes"), "a job whose dependency can never be met is always cancelled");
        Ok(())
    })?;
    let (needs, array) = (Needs::read(&options)?, options.parse("array", terms::array)?.flatten());
    let client = connect()?;
    let resources = request(&options, &needs, &origin, &client)?;
    let after = options.parse("dependency", |text| Dependencies::read(text, resources.name.as_ref(), &client))?;
    let after = after.unwrap_or_default();
    let start = batch_script(&options, &origin, array.is_some())?;
    let name = resources.name.clone().unwrap_or_default();
    let mut launch =
        launch(&options, &start, FileNames { name, user: own_name(), ..FileNames::default() }, array.as_ref())?;
    if options.has("test-only") {
        return tell_start(Program::Sbatch, &options, &resources, &client);
    }

    launch.script = Some(Script(script.into()));
    launch.env = Export::read(&options)?.for_batch_job(&options);
    launch.env.extend(environment::of_request(&options, &needs)?);
    launch.env.extend(batch_variables(&options, array.as_ref(), &client)?);
    surroundings::capture(&mut launch);
    let request = JobRequest {
        array,
        model: resources.model,
        cpus: resources.cpus,
        memory_mib: resources.memory_mib,
        time_limit_seconds: resources.time_limit_seconds,
        labels: resources.labels,
        name: resources.name,
        priority: resources.priority,
        after: after.ok,
        after_any: after.any,
        after_failed: after.failed,
        after_each: after.each,
        requeue: options.last_of(&["requeue", "no-requeue"]).is_none_or(|given| given.name == "requeue"),
        hold: options.has("hold"),
        begin: options.parse("begin", values::future)?,
        signal: options.parse("signal", |text| terms::signal(text, resources.time_limit_seconds, &client))?,
        notice: terms::notice(&options)?,
        ends_with_command: true,
        ..JobRequest::new(launch, resources.gpu_count.unwrap_or(0))
    };
    let id = new_id(Program::Sbatch)?;
    // The agent may have stored it before it went away. Then the repeat finds it, and changes nothing.
    let job = through_restarts(|| client.submit(&id, &request)).context("Batch job submission failed")?;
    let clusters = options.last_of(&["clusters", "cluster"]).and_then(|given| given.value.split(',').next());
    let cluster = |before: &str| clusters.map(|name| format!("{before}{}", for_terminal(name))).unwrap_or_default();
    if options.has("parsable") {
        print(format_args!("{}{}", job.number, cluster(";")))?;
    } else if !options.has("quiet") {
        print(format_args!("Submitted batch job {}{}", job.number, cluster(" on cluster ")))?;
    }
    if options.has("wait") {
        return wait(job, &client);
    }
    // Dropping it waits for its thread, which the exit ends anyway.
    std::mem::forget(client);
    Ok(ExitCode::SUCCESS)
}

/// Its file, or else the name that Slurm gives such a job, and its bytes.
fn read_script(options: &Options) -> Result<(PathBuf, Vec<u8>)> {
    let most = Script::MAX_BYTES as u64 + 1;
    let mut script = Vec::new();
    let origin = match (options.text("wrap"), options.arguments.first()) {
        (Some(_), Some(_)) => bail!("--wrap does not go with a script or its arguments"),
        (Some(command), None) => return Ok(("wrap".into(), format!("#!/bin/sh\n{command}\n").into())),
        (None, None) => {
            io::stdin().take(most).read_to_end(&mut script).context("cannot read the script from standard input")?;
            "sbatch".into()
        }
        (None, Some(name)) => {
            let search_path = std::env::var_os("PATH").unwrap_or_default();
            let in_path =
                std::env::split_paths(&search_path).map(|folder| folder.join(name)).find(|file| file.is_file());
            let file = std::path::absolute(in_path.filter(|_| !Path::new(name).exists()).unwrap_or(name.into()))?;
            File::open(&file)
                .and_then(|file| file.take(most).read_to_end(&mut script))
                .with_context(|| format!("Unable to open file {}", name.display()))?;
            file
        }
    };
    check_script(&script)?;
    Ok((origin, script))
}

fn check_script(script: &[u8]) -> Result<()> {
    ensure!(script.len() <= Script::MAX_BYTES, "the script is too large: it may have {} MiB", Script::MAX_BYTES >> 20);
    ensure!(!script.trim_ascii().is_empty(), "the script is empty");
    ensure!(
        crate::model::text::to_utf8(&script[..script.len().min(4)]) == script[..script.len().min(4)],
        "the script starts with a byte order mark, where #! must be; save it as UTF-8 without one"
    );
    ensure!(script.starts_with(b"#!"), "this is no batch script: its first line must start with #!, as in #!/bin/bash");
    ensure!(!script.contains(&0), "the script has a NUL character");
    ensure!(
        !script.windows(2).any(|pair| pair == b"\r\n"),
        "the script has DOS line breaks (\\r\\n, CRLF) in place of UNIX ones (\\n); dos2unix converts them"
    );
    Ok(())
}

fn batch_script(options: &Options, origin: &Path, is_array: bool) -> Result<BatchScript> {
    let folder =
        std::path::absolute(options.non_empty("chdir").unwrap_or(".")).context("cannot use the working folder")?;
    let default_output = if is_array { "slurm-%A_%a.out" } else { "slurm-%j.out" };
    let shown = if origin.is_absolute() { origin.display().to_string() } else { "(null)".into() };
    Ok(BatchScript {
        chdir: utf8(PathBuf::from_iter(folder.components()).into())?,
        output: options.non_empty("output").unwrap_or(default_output).to_owned(),
        error: options.non_empty("error").map(str::to_owned),
        input: options.non_empty("input").map(str::to_owned),
        words: [shown].into_iter().chain(options.text_arguments()?.into_iter().skip(1)).collect(),
    })
}

/// With its command, its folder and its output. A job that starts only later may name folders that are still to be made.
fn launch(options: &Options, start: &BatchScript, names: FileNames, array: Option<&ArrayRequest>) -> Result<Launch> {
    let is_array = array.is_some();
    let (folder, output) = (check_folder(&start.chdir), check_output(start, &names));
    let (has_folder, has_output) = (folder.is_ok(), output.is_ok());
    if !["dependency", "hold", "begin"].into_iter().any(|name| options.has(name)) {
        folder.and(output)?;
    }
    let input = start.input.as_ref().filter(|_| is_array || is_input_there(start, &names, None));
    let members = array.filter(|_| input.is_some()).map_or(&[][..], |array| array.indexes.as_slice());
    let without_input = members.iter().copied().filter(|index| !is_input_there(start, &names, Some(*index)));
    Ok(Launch {
        workdir: Some(start.chdir.clone()),
        output: Some(names.for_agent(&start.output, is_array)),
        error: start.error.as_ref().map(|file| names.for_agent(file, is_array)),
        truncate: !files::appends(options)?,
        make_folders: true,
        paths_checked: has_folder,
        output_is_to_come: !has_output,
        required_file: input.map(|file| names.for_agent(file, is_array)),
        required_file_except: Indexes::of(without_input.collect()),
        ..Launch::new(start.command()?, "")
    })
}

/// `index` is that of a member of an array. The job's number is not known yet, so it gets one that no job has.
fn is_input_there(start: &BatchScript, names: &FileNames, index: Option<u32>) -> bool {
    let names = FileNames { job: u64::MAX, member_of: index.map(|index| (u64::MAX, index)), ..names.clone() };
    start.input.as_ref().is_some_and(|pattern| Path::new(&start.chdir).join(names.expand(pattern)).is_file())
}

fn check_folder(folder: &str) -> Result<()> {
    let entered = eaccess(&Path::new(folder).join("."), AccessFlags::X_OK);
    entered.map_err(io::Error::from).with_context(|| format!("cannot enter {folder}"))
}

/// Under Slurm, a job that cannot write its output fails later and leaves no word of why.
fn check_output(start: &BatchScript, names: &FileNames) -> Result<()> {
    let folder = Path::new(&start.chdir);
    for pattern in [&start.output].into_iter().chain(&start.error) {
        let file = folder.join(names.expand(pattern));
        ensure!(!file.is_dir() && !pattern.ends_with('/'), "cannot write to {pattern}, which is a folder");
        let nearest = file.ancestors().find(|path| path.exists()).unwrap_or(folder);
        // These name the job's own descriptors, and not this process's.
        if !matches!(pattern.as_str(), "/dev/stdout" | "/dev/stderr") {
            eaccess(nearest, AccessFlags::W_OK)
                .map_err(io::Error::from)
                .with_context(|| format!("cannot write the output {pattern} to {}", nearest.display()))?;
        }
    }
    Ok(())
}

fn batch_variables(options: &Options, array: Option<&ArrayRequest>, client: &Client) -> Result<Variables> {
    let indexes = array.map(|array| array.indexes.as_slice());
    let step = |indexes: &[u32]| {
        let mut steps = indexes.windows(2).map(|pair| pair[1] - pair[0]);
        steps.next().filter(|first| steps.all(|step| step == *first)).unwrap_or(1)
    };
    let mode = if files::appends(options)? { "a" } else { "t" };
    Ok(variables([
        ("GPUFENCE_AGENT", Some(std::path::absolute(client.address())?.display().to_string())),
        ("SLURM_EXPORT_ENV", options.text("export").filter(|it| !it.eq_ignore_ascii_case("all")).map(str::to_owned)),
        ("SLURM_OPEN_MODE", options.has("open-mode").then(|| mode.to_owned())),
        ("SLURM_ARRAY_TASK_COUNT", indexes.map(|indexes| indexes.len().to_string())),
        ("SLURM_ARRAY_TASK_MIN", indexes.map(|indexes| indexes[0].to_string())),
        ("SLURM_ARRAY_TASK_MAX", indexes.map(|indexes| indexes[indexes.len() - 1].to_string())),
        ("SLURM_ARRAY_TASK_STEP", indexes.map(|indexes| step(indexes).to_string())),
    ]))
}

/// Gives the job's exit code, or the highest in an array. One that ended in any other way counts as 1.
fn wait(mut job: Job, client: &Client) -> Result<ExitCode> {
    while job.ended_at.is_none() {
        job = through_restarts(|| client.wait_for_job(&job.id, Duration::from_secs(60)))?;
    }
    let failed = JobFilter { failed: true, ..JobFilter::default() };
    let jobs =
        if job.array.is_some() { client.all_members(&job.id, failed).collect::<Result<_, _>>()? } else { vec![job] };
    let status = |job: &Job| {
        let has_exited = job.attempts.last().is_some_and(|attempt| attempt.signal.is_none());
        job.exit_code.filter(|_| has_exited).and_then(|code| u8::try_from(code).ok()).unwrap_or(1).max(1)
    };
    Ok(jobs.iter().filter(|job| is_failure(job.outcome)).map(status).max().unwrap_or(0).into())
}

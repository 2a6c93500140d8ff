//! The request for resources that `sbatch`, `srun` and `salloc` have in common.

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::needs::Needs;
use super::step::Binding;
use crate::client::{Client, when_ready};
use crate::slurm_commands::options::Options;
use crate::slurm_commands::{DEFAULT_PARTITION, Program, label_key, node_name, values};
use crate::wire::{AllocationId, Request, Timestamp};

const LOWEST_PRIORITY: i32 = -1000;
/// Options that are honoured, and that a listing shows as they were given.
const SHOWN: [&str; 6] = ["constraint", "dependency", "reservation", "cpus-per-task", "gpus-per-task", "no-requeue"];

/// Ids that grow with time lie together in the agent's indexes, which makes a long queue much faster to go through.
pub(super) fn new_id(program: Program) -> Result<AllocationId> {
    Ok(format!("{}-{:x}{:03x}", program.name(), Timestamp::now().as_microsecond(), getrandom::u32()? >> 20).parse()?)
}

/// `program` gives the job its name, unless an option does.
pub(super) fn request(options: &Options, needs: &Needs, program: &Path, client: &Client) -> Result<Request> {
    options.parse("gpu-bind", Binding::read)?;
    let default_name = program.file_name().unwrap_or_default().to_string_lossy();
    let default_name = &default_name[..default_name.floor_char_boundary(128)];
    let mut request = Request::gpus(needs.gpus.unwrap_or(0));
    request.name = Some(options.text("job-name").unwrap_or(default_name).to_owned()).filter(|name| !name.is_empty());
    request.model = needs.model.clone();
    request.memory_mib = needs.memory_mib(options)?;
    request.time_limit_seconds = options.parse("time", values::time_limit)?.flatten();
    request.priority = options.parse("nice", |text| priority(if text.is_empty() { "100" } else { text }))?;

    let most = || when_ready(|| client.node()).map(|node| node.max_allocation);
    request.cpus = match (needs.cpus, needs.tasks) {
        (Some(cpus), _) => Some(cpus.into()),
        // The host has a default for each GPU.
        _ if request.count() > 0 => None,
        (None, Some(tasks @ 2..)) if !options.has("overcommit") => Some(f64::from(tasks).min(most()?.cpus)),
        _ => Some(1.0),
    };
    if options.has("exclusive") {
        let most = most()?;
        request.cpus = Some(most.cpus.max(needs.cpus.map_or(0.0, f64::from)));
        request.gpu_count = request.gpu_count.max(Some(most.gpus as u32));
    }
    if request.memory_mib == Some(0) {
        request.memory_mib = Some(most()?.memory_mib);
    }
    if let Some(model) = options.parse("constraint", |features| model_with(features, client))?.flatten()
        && request.count() > 0
    {
        ensure!(
            request.model.as_ref().is_none_or(|it| it.eq_ignore_ascii_case(&model)),
            "--constraint names a second model of GPU"
        );
        request.model = Some(model);
    }
    options.parse("reservation", |name| {
        let all = when_ready(|| client.reservations())?.reservations;
        ensure!(name.is_empty() || all.iter().any(|it| it.id.as_str() == name), "there is no such reservation");
        Ok(())
    })?;

    let shown = SHOWN.into_iter().filter_map(|name| Some((name, options.text(name)?)));
    request.labels =
        options.kept().into_iter().chain(shown).map(|(name, value)| (label_key(name), value.into())).collect();
    // The agent has the whole list in another form.
    request.labels.retain(|key, value| *key != label_key("dependency") || value.len() < 400);
    request.labels.extend(needs.tasks.map(|tasks| (label_key("ntasks"), tasks.to_string())));
    Ok(request)
}

pub(in crate::slurm_commands) fn priority(nice: &str) -> Result<i32> {
    let nice: i32 = nice.parse().ok().context("it is no whole number")?;
    Ok(nice.saturating_neg().max(LOWEST_PRIORITY))
}

/// The model of GPU that the first alternative which this host meets asks for, if it asks for one.
fn model_with(features: &str, client: &Client) -> Result<Option<String>> {
    let features = features.trim_start_matches('[').trim_end_matches(']');
    ensure!(!features.contains(['(', '[', '*']), "only features with & and | between them are understood");
    let (labels, gpus) = (when_ready(|| client.node())?.labels, when_ready(|| client.gpus())?.gpus);
    let models = Vec::from_iter(gpus.iter().filter_map(|gpu| gpu.model.as_ref()).map(|model| model.to_lowercase()));
    for alternative in features.split('|') {
        let is_label = |feature: &str| labels.iter().any(|(key, value)| key == feature || value == feature);
        let others = alternative.split(['&', ',']).map(str::trim).filter(|it| !it.is_empty() && !is_label(it));
        match &Vec::from_iter(others.map(|feature| feature.to_lowercase().replace('_', " ")))[..] {
            [] => return Ok(None),
            [model] if models.iter().any(|name| name.contains(model)) => return Ok(Some(model.clone())),
            _ => {}
        }
    }
    anyhow::bail!("Invalid feature specification: no GPU has that in its name, and node.labels does not have it")
}

/// For `--test-only`.
pub(super) fn tell_start(program: Program, options: &Options, request: &Request, client: &Client) -> Result<ExitCode> {
    let estimate = when_ready(|| client.estimate(request)).context("allocation failure")?;
    let start = if estimate.queue_position.is_none() { Some(Timestamp::now()) } else { estimate.estimated_start };
    let begin = options.parse("begin", values::future)?;
    program.say(format_args!(
        "Job 0 to start at {} using {} processors on nodes {} in partition {}",
        start
            .or(estimate.likely_start)
            .map_or("Unknown".into(), |start| values::time(start.max(begin.unwrap_or(start)))),
        request.cpus.unwrap_or(1.0).ceil(),
        node_name(),
        options.non_empty("partition").unwrap_or(DEFAULT_PARTITION),
    ));
    Ok(ExitCode::SUCCESS)
}

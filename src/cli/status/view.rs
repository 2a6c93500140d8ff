//! What `status` says, and in which order.

use std::collections::HashMap;
use std::time::Duration;

use anstyle::Style;
use jiff::Timestamp;

use super::Report;
use super::screen::{Cell, Screen, plain, styled};
use crate::cli::jobs::{progress, why_it_waits};
use crate::cli::output::{self, BAD, GOOD, NOTABLE, span};
use crate::cli::{reservations, times};
use crate::integrations;
use crate::model::words;
use crate::wire::{
    Allocation, AllocationId, Gpu, Queue, QueuedArray, QueuedOwner, Reservation, State, WaitReason, WithheldReason,
    word,
};

/// A job that loads its data is idle too, so only a longer pause stands out.
const LONG_IDLE_SECONDS: i64 = 600;
pub(super) const GPU_HEADER: [&str; 8] = ["GPU", "STATE", "ALLOCATION", "OWNER", "AGE", "LEFT", "USE", "MEMORY"];

pub(super) fn draw(screen: &mut Screen, report: &Report, now: Timestamp) {
    let Report { node, gpus, allocations, queue, reservations } = report;
    screen.paragraph(&styled(Style::new().bold(), headline(report)));
    let (all, free) = (&node.capacity, &node.available);
    if free.cpus < all.cpus || free.memory_mib < all.memory_mib {
        let (cpus, memory_mib) = (((all.cpus - free.cpus) * 1000.0).round() / 1000.0, all.memory_mib - free.memory_mib);
        let [memory, all_memory] = [memory_mib, all.memory_mib].map(words::size);
        screen.paragraph(&plain(format_args!(
            "Jobs have {cpus} of {} and {memory} of {all_memory} of main memory",
            words::cpus(all.cpus)
        )));
    }
    if node.short_gpus > 0 {
        let (count, time) = (words::gpus(node.short_gpus), words::duration(Duration::from_secs(node.short_seconds)));
        screen.paragraph(&plain(format_args!("{count} kept for jobs with a time limit of at most {time}")));
    }
    for run in gpus.chunk_by(|a, b| a.model == b.model) {
        if let Some(model) = &run[0].model {
            screen.paragraph(&plain(format_args!("{}: {model}", named(run))));
        }
    }

    screen.table(GPU_HEADER, gpu_table(report, now));

    let row = |one: &Allocation| {
        let [id, owner, waited, _] = holder(one, now);
        let (id, wants) = match array_of(queue, one) {
            Some(array) => (plain(&array.id), format!("{} × {}", waiting_members(array), wants(one))),
            None => (id, wants(one)),
        };
        [plain(position(one)), id, owner, waited, plain(wants)]
    };
    screen.table(["QUEUE", "ALLOCATION", "OWNER", "WAITED", "WANTS"], queue.first.iter().map(row).collect());
    queue_notes(queue).iter().for_each(|note| screen.paragraph(note));

    let reserved = reservations.iter().map(|one| {
        let (from, until) = (times::describe(one.from, now), times::local(one.until));
        let reason = one.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        let (count, whom) = (words::gpus(one.gpu_count), reservations::for_whom(one));
        let from = if one.from > now { format!(" from {from}") } else { String::new() };
        plain(format_args!("{count} reserved for {whom}{from} until {until}{reason}"))
    });
    let warnings = node.warnings.iter().map(|warning| styled(NOTABLE, format_args!("warning: {}", warning.detail)));
    let notes: Vec<Cell> =
        notes(gpus).into_iter().chain(job_notes(gpus, allocations)).chain(reserved).chain(warnings).collect();
    if !notes.is_empty() {
        screen.text.push('\n');
        notes.iter().for_each(|note| screen.paragraph(note));
    }
}

pub(super) fn headline(Report { node, .. }: &Report) -> String {
    let (version, cordoned) = (word(node.cgroup_version), if node.cordoned { ", cordoned" } else { "" });
    let fences = if node.enforcing { format!("fenced by cgroup {version}") } else { "not fenced (mock mounts)".into() };
    format!("{}: {} of {} GPUs free, {fences}{cordoned}", node.name, node.available.gpus, node.capacity.gpus)
}

pub(super) fn gpu_table(Report { gpus, allocations, reservations, .. }: &Report, now: Timestamp) -> Vec<[Cell; 8]> {
    let by_id: HashMap<&AllocationId, &Allocation> = allocations.iter().map(|one| (&one.id, one)).collect();
    let rows = gpus.iter().flat_map(|gpu| gpu_rows(gpu, &by_id, reservations, now));
    let without_gpu = allocations.iter().filter(|one| one.state != State::Queued && one.gpus.is_empty()).map(|one| {
        let [id, owner, age, left] = holder(one, now);
        [plain("-"), plain("no GPU"), id, owner, age, left, plain(""), plain("")]
    });
    rows.chain(without_gpu).collect()
}

fn position(queued: &Allocation) -> String {
    format!("#{}", queued.queue_position.unwrap_or(1))
}

/// The array for which an entry of the queue stands.
fn array_of<'a>(queue: &'a Queue, entry: &Allocation) -> Option<&'a QueuedArray> {
    queue.arrays.iter().find(|array| array.next == entry.id)
}

fn waiting_members(array: &QueuedArray) -> usize {
    array.members.states.get(&State::Queued).map_or(1, |count| *count as usize)
}

/// How long the rest of the queue is, how far its arrays have come, and why the first ones wait.
fn queue_notes(queue: &Queue) -> Vec<Cell> {
    let mut notes = Vec::new();
    let shown: usize = queue.first.iter().map(|one| array_of(queue, one).map_or(1, waiting_members)).sum();
    if queue.waiting > shown {
        let name = |one: &QueuedOwner| output::owner(one.owner.as_deref().unwrap_or_default()).to_owned();
        let owners: Vec<String> =
            queue.owners.iter().take(5).map(|one| format!("{} of {}", one.waiting, name(one))).collect();
        let (more, others) = (queue.waiting - shown, if queue.owners.len() > 5 { ", and others" } else { "" });
        notes.push(plain(format_args!(
            "and {more} more. In all {} wait: {}{others}. See gpufence jobs --all",
            queue.waiting,
            owners.join(", ")
        )));
    }
    notes.extend(queue.arrays.iter().map(|it| plain(format_args!("{} is an array: {}", it.id, progress(&it.members)))));
    // That one stands behind another is plain from the table.
    let is_news = |one: &Allocation| {
        one.estimated_start.is_some() || one.waiting.as_ref().is_some_and(|why| why.reason != WaitReason::Order)
    };
    let mut reasons: Vec<(String, String)> =
        queue.first.iter().filter(|one| is_news(one)).map(|one| (position(one), why_it_waits(one))).collect();
    reasons.dedup_by(|later, earlier| later.1 == earlier.1);
    notes.extend(reasons.iter().take(5).map(|(position, why)| plain(format_args!("{position} waits: {why}"))));
    notes
}

/// One row for each holder: shares of a GPU get one each.
fn gpu_rows(
    gpu: &Gpu,
    by_id: &HashMap<&AllocationId, &Allocation>,
    reservations: &[Reservation],
    now: Timestamp,
) -> Vec<[Cell; 8]> {
    let mut holders: Vec<[Cell; 4]> = gpu
        .allocations
        .iter()
        // The two lists are fetched one after the other.
        .map(|id| by_id.get(id).map_or_else(|| [plain(id), plain(""), plain(""), plain("")], |one| holder(one, now)))
        .collect();
    if holders.is_empty() {
        let reservation = reservations.iter().find(|one| gpu.reservation.as_ref() == Some(&one.id));
        holders.push(reservation.map_or_else(Default::default, |one| {
            let [age, left] =
                [now.duration_since(one.from), one.until.duration_since(now)].map(|it| span(it.as_secs()));
            [plain(&one.id), plain(reservations::for_whom(one)), plain(age), plain(left)]
        }));
    }
    let usage = gpu.utilization_percent.map_or("-".into(), |percent| format!("{percent}%"));
    let memory = match (gpu.memory_used_mib, gpu.memory_mib) {
        (Some(used), Some(all)) => format!("{}/{}G", gib(used), gib(all)),
        (None, Some(all)) => format!("{}G", gib(all)),
        (_, None) => "-".into(),
    };
    let mut own = [plain(gpu.index), state(gpu, now), plain(usage), plain(memory)];
    let row = |[id, owner, age, left]: [Cell; 4]| {
        let [index, state, usage, memory] = std::mem::take(&mut own);
        [index, state, id, owner, age, left, usage, memory]
    };
    holders.into_iter().map(row).collect()
}

fn state(gpu: &Gpu, now: Timestamp) -> Cell {
    let worst = gpu.withheld.iter().map(|why| why.reason).max_by_key(|reason| tone(*reason) == BAD);
    match (worst, gpu.idle_since.map(|since| now.duration_since(since).as_secs())) {
        (Some(reason), _) => styled(tone(reason), word(reason)),
        (None, _) if gpu.available => styled(GOOD, "free"),
        (None, _) if gpu.allocations.is_empty() => styled(NOTABLE, "reserved"),
        (None, Some(idle)) => {
            styled(if idle < LONG_IDLE_SECONDS { Style::new() } else { NOTABLE }, format_args!("idle {}", span(idle)))
        }
        (None, None) => plain("in use"),
    }
}

fn tone(reason: WithheldReason) -> Style {
    if matches!(reason, WithheldReason::Unhealthy | WithheldReason::Missing) { BAD } else { NOTABLE }
}

/// Its id, owner, age and time left.
fn holder(allocation: &Allocation, now: Timestamp) -> [Cell; 4] {
    let held_for = integrations::held_for(allocation);
    let owner = held_for.as_deref().or(allocation.owner.as_deref()).unwrap_or("(adopted)");
    let age = now.duration_since(allocation.granted_at.unwrap_or(allocation.created_at)).as_secs();
    // A lease is renewed, so its end says nothing of how long the job will run.
    let to_limit = allocation.time_limit_seconds.map(|limit| limit as i64 - age);
    let to_drain = allocation.drain_at.map(|at| at.duration_since(now).as_secs());
    let left = match (allocation.state, to_limit.into_iter().chain(to_drain).min()) {
        (State::Releasing, _) => "ending".into(),
        (_, Some(seconds)) => span(seconds),
        _ if allocation.request.lease_seconds.is_some() => "lease".into(),
        _ => "-".into(),
    };
    [plain(&allocation.id), plain(output::owner(owner)), plain(span(age)), plain(left)]
}

fn wants(Allocation { request, cpus, memory_mib, .. }: &Allocation) -> String {
    let gpus = match (&request.gpu_ids, request.count()) {
        (Some(names), _) => format!("GPU {}", names.join(",")),
        (None, count) => words::gpus(count),
    };
    let parts = [
        Some(gpus),
        request.preemptible.then(|| "preemptible".into()),
        request.model.clone(),
        request.min_gpu_memory_mib.map(|mib| format!("at least {}", words::size(mib))),
        request.share_mib.map(|mib| format!("a share of {}", words::size(mib))),
        cpus.map(words::cpus),
        memory_mib.map(|mib| format!("{} of memory", words::size(mib))),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// The jobs that are idle or preemptible, and what holds the shares to their sizes.
fn job_notes(gpus: &[Gpu], allocations: &[Allocation]) -> Vec<Cell> {
    let mut notes = Vec::new();
    for (one, seconds) in allocations.iter().filter_map(|one| Some((one, one.idle_seconds?))) {
        notes.push(styled(NOTABLE, format_args!("{} has left its GPUs idle for {}", one.id, span(seconds as i64))));
    }
    let holds = |gpu: &Gpu, one: &Allocation| gpu.allocations.contains(&one.id);
    let is_lent = |gpu: &Gpu| allocations.iter().any(|one| one.request.preemptible && holds(gpu, one));
    for run in gpus.chunk_by(|a, b| is_lent(a) == is_lent(b)).filter(|run| is_lent(&run[0])) {
        notes.push(plain(format_args!("{}: preemptible jobs, which end when an ordinary job waits", named(run))));
    }
    let how = |gpu: &Gpu| {
        let mut shares = allocations.iter().filter(|one| one.request.share_mib.is_some() && holds(gpu, one)).peekable();
        shares.peek()?;
        Some(match (shares.find(|one| !one.enforced.gpu_memory), &gpu.hard_memory_limits_need) {
            (None, _) => "each share has a hard limit on its memory".into(),
            (Some(_), Some(need)) => {
                format!("a job that takes more than its share is ended. A hard limit needs {need}")
            }
            (Some(one), None) => format!("the share of {} has no hard limit, though new ones get one", one.id),
        })
    };
    for run in gpus.chunk_by(|a, b| how(a) == how(b)) {
        notes.extend(how(&run[0]).map(|how| plain(format_args!("{}: {how}", named(run)))));
    }
    notes
}

/// Why GPUs are withheld, and the processes that are on a GPU without holding it.
fn notes(gpus: &[Gpu]) -> Vec<Cell> {
    let mut notes = Vec::new();
    for run in gpus.chunk_by(|a, b| a.withheld == b.withheld) {
        // The strays below say more of a busy GPU.
        for why in run[0].withheld.iter().filter(|why| why.reason != WithheldReason::Busy) {
            let detail = why.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
            notes.push(styled(tone(why.reason), format_args!("{} {}{detail}", named(run), word(why.reason))));
            notes.extend(why.fix.as_ref().map(|fix| plain(format_args!("To fix it: {fix}"))));
        }
    }
    for gpu in gpus {
        if gpu.drives_display && gpu.available {
            notes.push(plain(format_args!("GPU {} drives a display, so it is granted after the others", gpu.index)));
        }
        for stray in gpu.strays() {
            let user = stray.user.as_deref().unwrap_or("an unknown user");
            let memory = stray.memory_mib.map(|mib| format!(", using {}", words::size(mib))).unwrap_or_default();
            let program = stray.program.as_ref().map(|name| format!(" ({name})")).unwrap_or_default();
            notes.push(styled(
                NOTABLE,
                format_args!(
                    "GPU {} has a stray process, which is in no job: pid {}{program} of {user}{memory}",
                    gpu.index, stray.pid
                ),
            ));
        }
    }
    notes
}

fn named(run: &[Gpu]) -> String {
    match run {
        [first, .., last] => format!("GPUs {}-{}", first.index, last.index),
        _ => format!("GPU {}", run[0].index),
    }
}

fn gib(mib: u64) -> String {
    let gib = mib as f64 / 1024.0;
    if gib < 9.95 { format!("{}", (gib * 10.0).round() / 10.0) } else { format!("{gib:.0}") }
}

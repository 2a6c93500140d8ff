//! What a job has done with its GPUs, its memory and its CPUs, in words.

use std::time::Duration;

use super::show::Row;
use crate::model::words;
use crate::wire::{Allocation, Gpu, Job};

/// A job that uses less than this part of what it holds gets a hint.
const SMALL_PART: f64 = 0.25;

/// Rows for `show`, each with its title.
pub(super) fn rows(job: &Allocation, gpus: &[Gpu]) -> Vec<Row> {
    let (stats, time) = (&job.stats, |seconds: f64| words::duration(Duration::from_secs(seconds.round() as u64)));
    let idle = stats.idle_gpu_seconds.map(|idle| format!(", of which {} idle", time(idle))).unwrap_or_default();
    let own = gpus.iter().filter(|gpu| job.gpus.iter().any(|granted| granted.id == gpu.id));
    let held_mib = job.request.share_mib.or(own.filter_map(|gpu| gpu.memory_mib).min());
    let of_held = held_mib.map(|mib| format!(" of {}", words::size(mib))).unwrap_or_default();
    let share = |mib: u64| {
        let how = if job.enforced.gpu_memory { "as a hard limit" } else { "and the job is ended if it takes more" };
        format!("{} of each GPU, {how}", words::size(mib))
    };
    let energy = |joules: f64| match joules / 3600.0 {
        watt_hours @ ..1000.0 => format!("{watt_hours:.1} Wh"),
        watt_hours => format!("{:.1} kWh", watt_hours / 1000.0),
    };
    let mut rows = vec![
        ("Share", job.request.share_mib.filter(|_| !job.gpus.is_empty()).map(share)),
        ("GPU time", (!job.gpus.is_empty()).then(|| format!("{}{idle}", time(stats.gpu_seconds)))),
        ("Utilisation", stats.mean_utilization_percent.map(|percent| format!("{percent:.0}% on average"))),
        ("GPU memory", stats.peak_gpu_memory_mib.map(|mib| format!("at most {}{of_held}", words::size(mib)))),
        ("CPU time", stats.cpu_seconds().map(time)),
        ("Energy", stats.energy_joules.map(energy)),
    ];
    rows.extend(hints(job, held_mib).map(|hint| ("Hint", hint)));
    rows
}

/// Its peak and its limit.
pub(super) fn main_memory(job: &Job) -> Option<String> {
    let attempt = job.attempts.last();
    let is_unenforced = attempt.is_some_and(|attempt| attempt.granted_at.is_some() && !attempt.enforced.memory);
    let limit = attempt.map_or(job.request.memory_mib, |attempt| attempt.memory_mib).map(|mib| {
        format!(
            "a limit of {}{}",
            words::size(mib),
            if is_unenforced { ", which this host does not enforce" } else { "" }
        )
    });
    match (attempt.and_then(|attempt| attempt.stats.peak_memory_mib).map(words::size), limit) {
        (Some(peak), Some(limit)) => Some(format!("at most {peak}, with {limit}")),
        (Some(peak), None) => Some(format!("at most {peak}")),
        (None, limit) => limit,
    }
}

fn hints(job: &Allocation, held_mib: Option<u64>) -> [Option<String>; 2] {
    let on_work = |percent: f64| {
        let advice = if job.gpus.len() > 1 { "Fewer GPUs may do" } else { "A share of a GPU may do" };
        format!("It used only {percent:.0}% of its GPU time. {advice}, or the GPUs may be waiting for their data.")
    };
    let on_memory = |(peak, held): (u64, u64)| {
        // Readings are seconds apart, and can miss the true peak.
        let gib = (peak + peak / 4).div_ceil(1024);
        let text = format!("It used only a small part of its GPU memory. To leave the rest to others: --share {gib}g");
        (peak > 0 && (peak as f64) < held as f64 * SMALL_PART && gib * 1024 < held).then_some(text)
    };
    [
        job.stats.mean_utilization_percent.filter(|percent| *percent < 100.0 * SMALL_PART).map(on_work),
        job.stats.peak_gpu_memory_mib.zip(held_mib).and_then(on_memory),
    ]
}

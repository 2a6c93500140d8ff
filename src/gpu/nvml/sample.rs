//! One look at one card or slice.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::connection::Handle;
use super::raw::{self, List};
use super::survey::Facts;
use crate::gpu::nvidia::Instance;
use crate::gpu::{Sample, mib};
use crate::model::{GpuProcess, PciAddress, Reading};

/// A whole card, or one slice of it.
pub(in crate::gpu) type Target = (PciAddress, Option<Instance>);
pub(in crate::gpu) type Samples = BTreeMap<Target, Sample>;

/// Handles are reused when slices are made anew, so each is checked for being the slice that it was.
pub(super) fn slice_of<'a>(card: &Handle<'a>, facts: &Facts, instance: Instance) -> Option<Handle<'a>> {
    let slice = facts.slices.iter().find(|slice| slice.instance == instance)?;
    card.slice(slice.index).ok().filter(|slice| slice.ask("instance", raw::instance) == Ok(instance))
}

pub(super) fn of_card(card: &Handle, facts: &Facts) -> Samples {
    let heat = Reading {
        temperature_celsius: card.ask("temperature", raw::temperature).ok(),
        slowdown_celsius: facts.slowdown_celsius,
        shutdown_celsius: facts.shutdown_celsius,
        ..Reading::default()
    };
    let sample = |gpu: &Handle| Sample {
        reading: Reading {
            utilization_percent: gpu.ask("utilization", |device| Ok(device.utilization_rates()?.gpu)).ok(),
            memory_used_mib: gpu.ask("memory", raw::memory).ok().map(|memory| mib(memory.used)),
            ..heat.clone()
        },
        processes: processes(gpu),
    };
    if !facts.mig_enabled {
        // It is counted for the card only, so a slice has none.
        let mut whole = sample(card);
        whole.reading.energy_millijoules = card.ask("energy", |device| device.total_energy_consumption()).ok();
        return Samples::from([((card.address(), None), whole)]);
    }
    let of_slice = |instance| Some(((card.address(), Some(instance)), sample(&slice_of(card, facts, instance)?)));
    facts.slices.iter().map(|slice| slice.instance).filter_map(of_slice).collect()
}

/// Those that compute or draw. One that does both is on both lists, with the same memory.
pub(super) fn processes(gpu: &Handle) -> Option<Vec<GpuProcess>> {
    let list = |question: &str, list: List| {
        let entries = gpu.ask(question, |device| raw::processes(device, list)).ok()?;
        let process = |entry: raw::Process| GpuProcess {
            pid: entry.pid,
            memory_mib: entry.bytes.map(mib),
            only_draws: matches!(list, List::Graphics),
        };
        Some(entries.into_iter().map(process).collect::<Vec<_>>())
    };
    let mut all = list("compute processes", List::Compute)?;
    // An MPS client has a server, which computes.
    if !all.is_empty() {
        all.extend(list("MPS processes", List::Mps).unwrap_or_default());
    }
    all.extend(list("graphics processes", List::Graphics).unwrap_or_default());
    all.sort_by_key(|process| (process.pid, Reverse(process.memory_mib)));
    all.dedup_by(|again, first| {
        first.only_draws &= again.pid != first.pid || again.only_draws;
        again.pid == first.pid
    });
    Some(all)
}

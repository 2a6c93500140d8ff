//! How a GPU is doing, from the files that its driver keeps beside the device in sysfs.

use std::collections::BTreeMap;
use std::path::Path;

use super::health::{Symptom, is_new_count};
use super::host;
use crate::model::{Fault, Reading};

/// `amdgpu`'s name for the memory controller.
const MEMORY_BLOCK: &str = "umc";

/// The uncorrectable errors that `amdgpu` has counted in each block of a GPU.
pub(super) type ErrorCounts = BTreeMap<String, u64>;

/// Use and memory are counted for the package only, so a partition has neither.
pub(super) fn read(device: &Path, whole: bool) -> Reading {
    let monitor = host::numbered(device.join("hwmon"), "hwmon").into_iter().next().map(|(_, folder)| folder);
    // Some have no edge sensor, and start with the junction's.
    let sensor = |name| {
        let input: u32 = host::value(monitor.as_ref()?.join(format!("{name}_input")))?;
        Some(input / 1000)
    };
    Reading {
        utilization_percent: whole.then(|| host::value(device.join("gpu_busy_percent"))).flatten(),
        memory_used_mib: whole.then(|| host::value(device.join("mem_info_vram_used"))).flatten().map(super::mib),
        energy_millijoules: monitor
            .as_ref()
            .filter(|_| whole)
            .and_then(|monitor| host::value::<u64>(monitor.join("energy1_input")))
            .map(|microjoules| microjoules / 1000),
        temperature_celsius: ["temp1", "temp2"].into_iter().find_map(sensor),
        drives_display: drives_display(device),
        ..Reading::default()
    }
}

/// A card's folder has one for each of its connectors, such as `card0-DP-1`.
fn drives_display(device: &Path) -> bool {
    let connectors = host::numbered(device.join("drm"), "card").into_iter().flat_map(|(_, card)| host::entries(card));
    let mut states = connectors.filter(|(name, _)| name.starts_with("card")).map(|(_, folder)| folder.join("enabled"));
    states.any(|file| host::value::<String>(file).is_some_and(|state| state.eq_ignore_ascii_case("enabled")))
}

/// The files are `ras/BLOCK_err_count`, or on an MI300 `ras/aca_BLOCK`. A block that does not answer is left out.
pub(super) fn error_counts(device: &Path) -> ErrorCounts {
    let mut counts = ErrorCounts::new();
    for (name, file) in host::entries(device.join("ras")) {
        let Some(block) = name.strip_prefix("aca_").or(name.strip_suffix("_err_count")) else { continue };
        let text = host::text(file).unwrap_or_default();
        if let Some(count) = host::field(&text, "ue", ':').and_then(|count| count.parse().ok()) {
            // Where a kernel has both files, they count the same errors.
            let most = counts.entry(block.to_owned()).or_default();
            *most = u64::max(*most, count);
        }
    }
    counts
}

/// The fault, if a block has errors that were not `known`.
pub(super) fn new_errors(known: &ErrorCounts, counts: &ErrorCounts) -> Option<Fault> {
    let new = counts.iter().filter(|(block, count)| is_new_count(known.get(*block).copied(), **count));
    match new.max_by_key(|(block, _)| *block == MEMORY_BLOCK)? {
        (block, count) if block == MEMORY_BLOCK => Symptom::MemoryErrors(*count).fault(),
        (_, count) => Symptom::HardwareErrors(*count).fault(),
    }
}

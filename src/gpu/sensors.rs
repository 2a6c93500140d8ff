//! How a GPU is doing, from the files that its driver keeps beside the device in sysfs.

use std::path::Path;

use super::host;
use crate::model::Reading;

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
        temperature_celsius: ["temp1", "temp2"].into_iter().find_map(sensor),
        ..Reading::default()
    }
}

/// The uncorrectable errors that `amdgpu` has counted in the GPU's memory.
pub(super) fn memory_errors(device: &Path) -> Option<u64> {
    host::field(&host::text(device.join("ras/umc_err_count"))?, "ue", ':')?.parse().ok()
}

//! Hosts whose GPUs have no device node each, so that no fence can tell them apart.

use super::drm::Adapter;
use super::host::{self, Host};
use crate::model::Warning;

pub(super) const DEVICE_TREES: [&str; 2] = ["proc/device-tree/compatible", "sys/firmware/devicetree/base/compatible"];
/// Any of these shows the one device through which WSL reaches all of Windows' GPUs.
pub(super) const WSL_DEVICES: [&str; 2] = ["sys/class/misc/dxg", "dev/dxg"];
/// The same for the driver of a Jetson's GPU.
pub(super) const JETSON_DRIVERS: [&str; 3] = ["sys/module/nvgpu", "dev/nvgpu", "dev/nvhost-gpu"];

pub(super) fn warnings(host: &Host, adapters: &[Adapter], has_nvidia_card: bool) -> Vec<Warning> {
    let has_any = |names: &[&str]| names.iter().any(|name| host.path(name).exists());
    let says =
        |file: &str, word: &str| host::text(host.path(file)).is_some_and(|text| text.to_lowercase().contains(word));
    let is_wsl = has_any(&WSL_DEVICES) || says("proc/misc", " dxg") || says("proc/sys/kernel/osrelease", "wsl2");
    // A Jetson Thor has an ordinary NVIDIA card, which can be fenced.
    let is_tegra =
        adapters.iter().any(Adapter::is_tegra_part) || DEVICE_TREES.iter().any(|file| says(file, "nvidia,tegra"));
    let has_nvgpu = has_any(&JETSON_DRIVERS) || says("proc/devices", "nvgpu") || says("proc/devices", "nvhost-gpu");
    let causes = [
        is_wsl.then_some("this is WSL, where all GPUs are reached through the one device /dev/dxg"),
        (has_nvgpu || (is_tegra && !has_nvidia_card))
            .then_some("this is a Jetson (Tegra), whose built-in GPU is reached through /dev/nvgpu and /dev/nvhost-*"),
    ];
    let effect = "gpufence cannot fence such a GPU: it is not offered, and every process can use it";
    causes.into_iter().flatten().map(|cause| Warning::new("gpu_not_fenced", format!("{cause}. {effect}"))).collect()
}

//! Programs that have a GPU open without running a job on it.

use std::path::{Path, PathBuf};

use super::host;

/// The kernel cuts a program's name to this many bytes.
const NAME_BYTES: usize = 15;

/// They only watch or manage GPUs.
const MONITORS: &[&str] = &[
    "amd-metrics-exporter",
    "amd-smi",
    "amdgpu_top",
    "btop",
    "cadvisor",
    "dcgm-exporter",
    "dcgmi",
    "glances",
    "gpu-feature-discovery",
    "gpud",
    "gpustat",
    "intel_gpu_top",
    "netdata",
    "nv-fabricmanager",
    "nv-hostengine",
    "nvidia-device-plugin",
    "nvidia-gridd",
    "nvidia-imex",
    "nvidia-persistenced",
    "nvidia-powerd",
    "nvidia-settings",
    "nvidia-smi",
    "nvidia_gpu_exporter",
    "nvitop",
    "nvtop",
    "radeontop",
    "rdcd",
    "rocm-smi",
    "telegraf",
    "xpu-smi",
    "xpumd",
];

/// Parts of a desktop. NVML lists several of them as computing, since they draw with Vulkan or encode video.
const DESKTOP: &[&str] = &[
    "Hyprland",
    "Xorg",
    "Xwayland",
    "cinnamon",
    "cosmic-comp",
    "gnome-control-center",
    "gnome-remote-desktop-daemon",
    "gnome-shell",
    "kwin_wayland",
    "kwin_x11",
    "mutter-x11-frames",
    "nautilus",
    "plasmashell",
    "ptyxis",
    "snapd-desktop-integration",
    "sway",
    "weston",
    "xdg-desktop-portal-gnome",
    "xfwm4",
];

/// What a process runs. Both are empty if it has gone.
pub(super) struct Program {
    name: Vec<u8>,
    file: PathBuf,
}

impl Program {
    pub(super) fn of(pid: u32) -> Self {
        let name = host::bytes(format!("/proc/{pid}/comm")).unwrap_or_default();
        let file = Path::new(&format!("/proc/{pid}/exe")).read_link().unwrap_or_default();
        Self { name: name.strip_suffix(b"\n").unwrap_or(&name).to_vec(), file }
    }

    pub(super) fn is_monitor(&self) -> bool {
        self.is_one_of(MONITORS)
    }

    pub(super) fn is_desktop(&self) -> bool {
        self.is_one_of(DESKTOP)
    }

    pub(super) fn is_one_of(&self, programs: &[impl AsRef<str>]) -> bool {
        programs.iter().map(AsRef::as_ref).filter(|program| !program.is_empty()).any(|program| {
            self.name == program.as_bytes()[..program.len().min(NAME_BYTES)] || self.file.ends_with(program)
        })
    }
}

//! What to do about each of the node's warnings.

use super::{Findings, Verdict};
use crate::model::Warning;

pub(super) const SEE_THE_LOG: &str = "read the agent's log: journalctl -u gpufence";

pub(super) fn explain(findings: &mut Findings, warnings: &[Warning]) {
    use Verdict::{Fail, Warn};
    for warning in warnings {
        let (check, verdict, fix) = match warning.code.as_str() {
            "nvml_unavailable" => {
                ("driver", Warn, "install the libnvidia-ml that matches the loaded driver, or set gpus.nvml_library")
            }
            "nvml_gpu_unavailable" | "discovery_stalled" | "gpu_skipped" => {
                ("driver", Warn, "look for the driver's errors in `dmesg`; a GPU may need a reset")
            }
            "nvml_paused" => ("driver", Warn, "reset that GPU now, and then uncordon it"),
            "drained_gpu_open" => ("driver", Warn, "to reset or reconfigure it, run `gpufence drain --all` first"),
            "mig_without_slices" => (
                "gpus",
                Warn,
                "create slices with `gpufence unguarded -- nvidia-smi mig -cgi PROFILE -C`, or turn MIG off with `gpufence unguarded -- nvidia-smi -i GPU -mig 0`",
            ),
            "memory_in_use" => (
                "gpus",
                Warn,
                "look for a process that has it open with `fuser -v`; if there is none, drain the GPU and run `gpufence unguarded -- nvidia-smi -r -i GPU`",
            ),
            "gpu_not_fenced" => {
                ("gpus", Fail, "do not rely on gpufence to keep jobs off that GPU; no setting can change this")
            }
            "amd_kernel_old" => ("driver", Warn, "use Linux 5.8 or later, or AMD's own amdgpu"),
            "uvm_missing" => ("driver", Fail, "run `nvidia-modprobe -u -c 0`; CUDA does not start without it"),
            "discovery_failed" => ("driver", Fail, "mount /proc and /sys below gpus.host_root, or correct it"),
            "topology_mismatch" => {
                ("settings", Warn, "save `gpufence unguarded -- nvidia-smi topo -m` to gpus.topology_file again")
            }
            "exclude_unmatched" | "include_unmatched" => {
                ("settings", Warn, "name the GPU by an id from `gpufence status --json`")
            }
            "shared_device_is_gpu" => ("settings", Warn, "take it out of gpus.shared_devices"),
            "not_enforcing" => ("agent", Fail, "remove cgroups.mtab from the settings, and restart the agent as root"),
            "store_unavailable" => {
                ("agent", Fail, "make room in state_dir and let root write there; the agent retries")
            }
            "store_corrupt" => {
                ("agent", Warn, "submit again the jobs that were waiting; a restart clears this warning")
            }
            "store_row_damaged" => ("agent", Warn, "check the queue; a restart clears this warning"),
            "reload_failed" => ("settings", Warn, "correct the settings, and run `systemctl reload gpufence`"),
            "restart_needed" => ("settings", Warn, "systemctl restart gpufence; jobs are not disturbed"),
            "limits_unmatched" => ("settings", Warn, "check the name with `getent passwd` or `getent group`"),
            "gpu_memory_limit_failed" => ("shares", Warn, "look for the driver's errors in `dmesg`; the agent retries"),
            "guard_missing" => ("logins", Warn, "check the name in cgroups.guard"),
            "cdi_failed" => ("agent", Warn, "make room in cdi.spec_dir and let root write there; the agent retries"),
            "repair_failed" | "guard_failed" => ("agent", Fail, SEE_THE_LOG),
            _ => ("agent", Warn, SEE_THE_LOG),
        };
        findings.add(check, verdict, &warning.detail, Some(fix));
    }
}

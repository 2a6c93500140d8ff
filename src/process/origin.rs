//! Where a process comes from: when it started, from which parent, and with which environment.

use std::fs;
use std::time::Duration;

use super::list::id_of;
use crate::model::ProcessId;

const ENVIRONMENT_TRIES: u32 = 10;
const ENVIRONMENT_PAUSE: Duration = Duration::from_millis(10);

/// Whether it started at this uptime or later, to the kernel's clock tick.
pub(crate) fn started_since(process: ProcessId, uptime: Duration) -> bool {
    u128::from(process.started) >= uptime.as_millis() * u128::from(procfs::ticks_per_second()) / 1000
}

pub(crate) fn parent(process: ProcessId) -> Option<ProcessId> {
    let stat = super::live_stat(process.pid).filter(|stat| stat.starttime == process.started)?;
    id_of(stat.ppid.try_into().ok()?)
}

/// Whether its program was started with this `NAME=VALUE`. It can block for as long as the process
/// is stuck in a driver.
pub(crate) fn has_variable(process: ProcessId, setting: &str) -> bool {
    // In the middle of an `exec` the environment reads as empty.
    for _ in 0..ENVIRONMENT_TRIES {
        let Ok(all) = fs::read(format!("/proc/{}/environ", process.pid)) else { break };
        if !all.is_empty() {
            return all.split(|byte| *byte == 0).any(|one| one == setting.as_bytes());
        }
        std::thread::sleep(ENVIRONMENT_PAUSE);
    }
    false
}

//! The CPU time that the kernel has counted for an allocation.

use std::path::Path;

use super::layer::get;
use crate::model::{Cgroup, CpuTime};

/// Read it before the cgroup is removed. v2 counts it without any controller, and v1 only with `cpuacct`.
pub(crate) fn cpu_time(cgroup: &Cgroup) -> Option<CpuTime> {
    cgroup.folders().find_map(from_cpu_stat).or_else(|| cgroup.folders().find_map(from_cpuacct))
}

/// v1 has a file of that name too, without these lines.
fn from_cpu_stat(folder: &Path) -> Option<CpuTime> {
    let text = get(&folder.join("cpu.stat")).ok()?;
    let micros = |key: &str| text.lines().find_map(|line| line.strip_prefix(key)?.parse::<u64>().ok());
    Some(CpuTime { user_ms: micros("user_usec ")? / 1000, system_ms: micros("system_usec ")? / 1000 })
}

fn from_cpuacct(folder: &Path) -> Option<CpuTime> {
    let nanos = |name: &str| get(&folder.join(name)).ok()?.trim().parse::<u64>().ok();
    Some(CpuTime {
        user_ms: nanos("cpuacct.usage_user")? / 1_000_000,
        system_ms: nanos("cpuacct.usage_sys")? / 1_000_000,
    })
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn each_version_has_its_own_files_and_unit() {
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text: &str| fs::write(folder.path().join(name), text).unwrap();
        let expected = Some(CpuTime { user_ms: 2000, system_ms: 500 });

        write("cpu.stat", "nr_periods 0\nnr_throttled 0\nthrottled_time 0\n");
        assert_eq!([from_cpu_stat(folder.path()), from_cpuacct(folder.path())], [None, None]);
        write("cpu.stat", "usage_usec 2500000\nuser_usec 2000000\nsystem_usec 500000\n");
        write("cpuacct.usage_user", "2000000000\n");
        write("cpuacct.usage_sys", "500000000\n");
        assert_eq!([from_cpu_stat(folder.path()), from_cpuacct(folder.path())], [expected, expected]);
    }
}

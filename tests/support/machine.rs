//! What the machine that runs the tests has.

use std::fs;
use std::path::{Path, PathBuf};

/// Says, past the test runner's capture, that a test cannot run here. In CI that is a failure.
pub fn skip(needs: &str) {
    use std::io::Write;
    let name = std::thread::current().name().unwrap_or("a test").to_owned();
    assert!(std::env::var_os("CI").is_none(), "{name} cannot run: it needs {needs}");
    std::io::stderr().write_all(format!("skipped {name}: it needs {needs}\n").as_bytes()).unwrap();
}

pub fn is_root() -> bool {
    nix::unistd::geteuid().is_root()
}

/// The mount of a v1 controller (`""` is v2), and this process's cgroup in it.
pub fn own_cgroup(controller: &str) -> Option<(PathBuf, PathBuf)> {
    let (mounts, cgroups) =
        (fs::read_to_string("/proc/self/mounts").ok()?, fs::read_to_string("/proc/self/cgroup").ok()?);
    let lists = |list: &str| list.split(',').any(|name| name == controller);
    let mut mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let mount = mounts.find(|fields| {
        if controller.is_empty() { fields[2] == "cgroup2" } else { fields[2] == "cgroup" && lists(fields[3]) }
    })?;
    let own = cgroups.lines().map(|line| line.splitn(3, ':').collect::<Vec<_>>()).find(|fields| lists(fields[1]))?;
    Some((mount[1].into(), Path::new(mount[1]).join(&own[2][1..])))
}

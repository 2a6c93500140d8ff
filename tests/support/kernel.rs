//! What the real kernel lets a process do.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::Pid;
use serde_json::Value;

use super::Host;

/// Kills what is in one of the tests' own cgroups, and removes it.
pub(super) fn remove_cgroup(folder: &Path) {
    let deadline = Instant::now() + Duration::from_secs(20);
    while folder.exists() && Instant::now() < deadline {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir()) {
            remove_cgroup(&entry.path());
        }
        for pid in fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default().lines().flat_map(str::parse) {
            if pid > 1 && pid as u32 != std::process::id() {
                let _ = kill(Pid::from_raw(pid), Signal::SIGKILL);
            }
        }
        if fs::remove_dir(folder).is_err() {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

/// Reads the error of a real `open`. A node without a device gives `ENXIO`, `ENODEV` or `EIO`, once the cgroup has let it pass.
pub fn can_open(message: &str) -> bool {
    let passed =
        message.trim().is_empty() || message.contains("No such device") || message.contains("Input/output error");
    assert!(passed || message.contains("Operation not permitted"), "{message}");
    passed
}

impl Host {
    /// A node for a device, which anybody may open.
    pub fn node(&self, device: &str) -> PathBuf {
        let path = self.dir.join(format!("node-{}", device.replace(':', "-")));
        let (major, minor) = device.split_once(':').unwrap();
        if mknod(&path, SFlag::S_IFCHR, Mode::empty(), makedev(major.parse().unwrap(), minor.parse().unwrap())).is_ok()
        {
            fs::set_permissions(&path, std::os::unix::fs::PermissionsExt::from_mode(0o666)).unwrap();
        }
        path
    }

    /// A shell that joins a cgroup and then runs `script`.
    pub fn shell_in(&self, cgroup: &Path, script: &str) -> Command {
        let mut command = Command::new("bash");
        command
            .env("LC_ALL", "C")
            .args(["-c", &format!("echo $$ > \"$0\" || exit 99\n{script}")])
            .arg(cgroup.join("cgroup.procs"));
        command
    }

    /// Which of `devices` a process in the cgroup can `open`.
    pub fn reachable_in<'a>(&self, cgroup: &Path, devices: &[&'a str]) -> Vec<&'a str> {
        let script = r#"for node; do { : <> "$node" && echo; } 2>&1; done; true"#;
        let output =
            self.shell_in(cgroup, script).args(devices.iter().map(|device| self.node(device))).output().unwrap();
        let answers = String::from_utf8(output.stdout.clone()).unwrap();
        assert_eq!(answers.lines().count(), devices.len(), "{output:?}");
        devices.iter().zip(answers.lines()).filter(|(_, answer)| can_open(answer)).map(|(device, _)| *device).collect()
    }

    /// The same, inside an allocation.
    pub fn reachable<'a>(&self, allocation: &Value, devices: &[&'a str]) -> Vec<&'a str> {
        self.reachable_in(Path::new(allocation["cgroup"]["path"].as_str().unwrap()), devices)
    }
}

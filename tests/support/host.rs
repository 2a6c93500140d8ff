//! A scratch host, and the agent on it.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::Mutex;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::kernel::remove_cgroup;
use super::{Caller, eventually, is_root, own_cgroup, skip};

pub const BIN: &str = env!("CARGO_BIN_EXE_gpufence");
pub const EIGHT: [&str; 8] = ["195:0", "195:1", "195:2", "195:3", "195:4", "195:5", "195:6", "195:7"];
pub const NOBODY: u32 = 65534;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    Mock,
    V1,
    V2,
}

/// A host with eight declared GPUs. It derefs to root's [`Caller`] on the socket.
pub struct Host {
    pub mode: Mode,
    pub dir: PathBuf,
    /// The mount that fences devices.
    pub mount: PathBuf,
    /// A cgroup of this test's own, beside whose `jobs` it may make others.
    pub scratch: PathBuf,
    /// The agent's hierarchy.
    pub root: PathBuf,
    /// As JSON; written as TOML at each start.
    pub settings: Value,
    pub agent: Option<Child>,
    caller: Caller,
    children: Mutex<Vec<Child>>,
    cgroups: Vec<PathBuf>,
    _dir: TempDir,
}

impl std::ops::Deref for Host {
    type Target = Caller;

    fn deref(&self) -> &Caller {
        &self.caller
    }
}

impl Host {
    /// On mock mounts at `dir/{devices,cpu,memory}`, which need no privileges.
    pub fn mock() -> Self {
        let dir = scratch_dir();
        let mounts = ["devices", "cpu", "memory"].map(|name| (name, dir.path().join(name)));
        mounts.iter().for_each(|(_, mount)| fs::create_dir(mount).unwrap());
        let table: String =
            mounts.iter().map(|(name, mount)| format!("none {} cgroup rw,{name} 0 0\n", mount.display())).collect();
        Self::new(Mode::Mock, dir, mounts[0].1.clone(), mounts[0].1.clone(), &table)
    }

    /// On the real kernel. `None` means that the test has been skipped.
    pub fn real(mode: Mode) -> Option<Self> {
        let controller = if mode == Mode::V1 { "devices" } else { "" };
        let Some((mount, own)) = own_cgroup(controller).filter(|_| is_root()) else {
            skip(&format!("root and a cgroup {mode:?} mount"));
            return None;
        };
        let dir = scratch_dir();
        let scratch = own.join(dir.path().file_name().unwrap());
        fs::create_dir(&scratch).unwrap();
        let table = format!(
            "cgroup {} {} 0 0\n",
            mount.display(),
            if mode == Mode::V1 { "cgroup rw,devices" } else { "cgroup2 rw" }
        );
        let mut host = Self::new(mode, dir, mount, scratch.clone(), &table);
        host.cgroups.push(scratch);
        Some(host)
    }

    fn new(mode: Mode, dir: TempDir, mount: PathBuf, scratch: PathBuf, table: &str) -> Self {
        let (path, root) = (dir.path().canonicalize().unwrap(), scratch.join("jobs"));
        write(path.join("mtab"), table);
        let settings = json!({
            "state_dir": path.join("state"),
            "node": {"cpus": 16, "memory_mib": 65536},
            "api": {"socket": path.join("api.sock")},
            "cdi": {"spec_dir": path.join("cdi")},
            "gpus": {"devices": EIGHT, "shared_devices": ["195:255"], "host_root": path.join("host")},
            "cgroups": {
                "mtab": path.join("mtab"),
                "hierarchy": root.strip_prefix(&mount).unwrap(),
                "release_timeout_ms": 300,
                "reconcile_interval_ms": 100,
            },
        });
        let caller = Caller::socket(&path.join("api.sock"));
        Self {
            mode,
            dir: path,
            mount,
            scratch,
            root,
            settings,
            agent: None,
            caller,
            children: Mutex::default(),
            cgroups: Vec::new(),
            _dir: dir,
        }
    }

    /// Adds a real hierarchy to the mount table (`""` is v2), and returns the agent's folder in it.
    pub fn add_hierarchy(&mut self, controller: &str) -> Option<PathBuf> {
        let Some((_, own)) = own_cgroup(controller) else {
            skip(&format!("a cgroup mount with {controller:?}"));
            return None;
        };
        let point = own.join(self.dir.file_name().unwrap());
        fs::create_dir(&point).unwrap();
        self.cgroups.push(point.clone());
        let kind = if controller.is_empty() { "cgroup2 rw".to_owned() } else { format!("cgroup rw,{controller}") };
        let table = fs::read_to_string(self.dir.join("mtab")).unwrap();
        write(self.dir.join("mtab"), format!("{table}cgroup {} {kind} 0 0\n", point.display()));
        Some(point.join(self.root.strip_prefix(&self.mount).unwrap()))
    }

    /// A cgroup's name from the mount, as the API and the settings take it.
    pub fn name_of(&self, cgroup: &Path) -> String {
        format!("/{}", cgroup.strip_prefix(&self.mount).unwrap().display())
    }

    /// Merges `changes` into the settings; null removes a key.
    pub fn set(&mut self, changes: Value) -> &mut Self {
        merge(&mut self.settings, changes);
        self
    }

    /// Has the GPUs discovered below `root`, in place of the declared ones.
    pub fn discover(&mut self, root: &Path, nvml: Option<PathBuf>) -> &mut Self {
        self.set(json!({"gpus": {"devices": null, "shared_devices": null, "host_root": root, "nvml_library": nvml}}))
    }

    /// Writes the settings file.
    pub fn config(&self) -> PathBuf {
        write(self.dir.join("config.toml"), toml::to_string(&self.settings).unwrap());
        self.dir.join("config.toml")
    }

    /// `gpufence serve` with these settings, logging to [`Self::log`].
    pub fn serve(&self) -> Command {
        let log = File::options().append(true).create(true).open(self.dir.join("log")).unwrap();
        let mut command = Command::new(BIN);
        command.arg("serve").arg("--config").arg(self.config()).stdout(log.try_clone().unwrap()).stderr(log);
        command
    }

    pub fn start(&mut self) {
        self.start_with(self.serve());
    }

    pub fn start_with(&mut self, mut command: Command) {
        assert!(self.agent.is_none(), "the agent is running already");
        self.agent = Some(command.spawn().unwrap());
        eventually("the agent to be ready", || {
            assert!(self.agent.as_mut().unwrap().try_wait().unwrap().is_none(), "the agent has ended:\n{}", self.log());
            self.try_call("GET", "/readyz", Value::Null).is_ok_and(|(status, _)| status == 200)
        });
    }

    /// What the agent says as it gives up.
    pub fn refuses_to_start(&self) -> String {
        let before = self.log().len();
        let pid = self.adopt(self.serve().spawn().unwrap());
        assert_eq!(self.wait(pid), 1, "{}", self.log());
        self.log()[before..].to_owned()
    }

    /// `kill -9`.
    pub fn crash(&mut self) {
        if let Some(mut agent) = self.agent.take() {
            agent.kill().unwrap();
            agent.wait().unwrap();
        }
    }

    pub fn restart(&mut self) {
        self.crash();
        self.start();
    }

    pub fn lose_store(&mut self) {
        self.crash();
        fs::remove_dir_all(self.dir.join("state")).unwrap();
    }

    pub fn agent_pid(&self) -> u32 {
        self.agent.as_ref().unwrap().id()
    }

    pub fn signal(&self, pid: u32, signal: Signal) {
        kill(Pid::from_raw(pid as i32), signal).unwrap();
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.dir.join("log")).unwrap_or_default()
    }

    /// A copy of the binary that any user can run.
    pub fn public_binary(&self) -> PathBuf {
        // A file that this process had open for writing could be busy in another test's child.
        let copy = self.dir.join("gpufence");
        assert!(Command::new("install").arg(BIN).arg(&copy).status().unwrap().success());
        copy
    }

    /// A client command, aimed at this agent.
    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = Command::new(BIN);
        command.args(args).env("GPUFENCE_AGENT", self.dir.join("api.sock")).env("LC_ALL", "C");
        // The developer's own hosts are not to be asked.
        command.env("GPUFENCE_HOSTS", "/dev/null");
        command
    }

    /// Runs a client command: its status, standard output and standard error.
    pub fn cli(&self, args: &[&str]) -> (i32, String, String) {
        let Output { status, stdout, stderr } = self.command(args).output().unwrap();
        (status.code().unwrap(), String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap())
    }

    /// A process that does nothing, and is killed with the host.
    pub fn sleeper(&self) -> u32 {
        self.adopt(Command::new("sleep").arg("600").stdin(Stdio::null()).spawn().unwrap())
    }

    pub fn sleeper_in(&self, cgroup: &Path) -> u32 {
        let pid = self.sleeper();
        fs::write(cgroup.join("cgroup.procs"), pid.to_string()).unwrap();
        pid
    }

    /// Has a child killed with the host.
    pub fn adopt(&self, child: Child) -> u32 {
        let pid = child.id();
        self.children.lock().unwrap().push(child);
        pid
    }

    /// An adopted child's exit code, or minus its signal, if it has ended.
    pub fn status(&self, pid: u32) -> Option<i32> {
        use std::os::unix::process::ExitStatusExt;
        let status =
            self.children.lock().unwrap().iter_mut().rfind(|child| child.id() == pid).unwrap().try_wait().unwrap()?;
        status.code().or(status.signal().map(|signal| -signal))
    }

    pub fn wait(&self, pid: u32) -> i32 {
        eventually("a child to end", || self.status(pid).is_some());
        self.status(pid).unwrap()
    }

    /// Kills an adopted child, and waits for it.
    pub fn end(&self, pid: u32) {
        self.signal(pid, Signal::SIGKILL);
        self.wait(pid);
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        self.crash();
        if std::thread::panicking() {
            let log = self.log();
            eprintln!(
                "the agent's log ends with:\n{}",
                &log[log.floor_char_boundary(log.len().saturating_sub(4000))..]
            );
        }
        for child in self.children.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()) {
            let _ = child.kill();
        }
        self.cgroups.iter().for_each(|cgroup| remove_cgroup(cgroup));
        for child in self.children.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner()) {
            let _ = child.wait();
        }
    }
}

/// An entry of `api.clients` whose token is `token-NAME`.
pub fn client(name: &str, role: &str) -> Value {
    json!({"name": name, "role": role, "token_sha256": hex::encode(Sha256::digest(format!("token-{name}")))})
}

/// Writes a file, and the folders above it.
pub fn write(path: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, contents).unwrap();
}

/// Not in /tmp, which may be mounted `nodev`.
fn scratch_dir() -> TempDir {
    tempfile::Builder::new()
        .prefix("gpufence-test-")
        .permissions(Permissions::from_mode(0o755))
        .tempdir_in("/var/tmp")
        .unwrap()
}

fn merge(into: &mut Value, changes: Value) {
    match (into, changes) {
        (Value::Object(into), Value::Object(changes)) => {
            for (key, value) in changes {
                if value.is_null() {
                    into.remove(&key);
                } else {
                    merge(into.entry(key).or_insert(json!({})), value);
                }
            }
        }
        (into, changes) => *into = changes,
    }
}

//! Launching a command under a supervisor.
//!
//! The supervisor is a process of this program inside the allocation's cgroup, so it and the command
//! outlive the agent. All that they leave is in one folder:
//!
//! | File | Is |
//! |---|---|
//! | `exit` | The mark that the command has been started, and then how it has ended. Until the start it is `exit.new`. |
//! | `stdout`, `stderr` | The logs. `log` has their other files. |
//! | `script` | The copy of the launch's script, while the command runs. |
//! | `tmp` | A link to the folder that stands in for a `TMPDIR` that has gone. |
//! | `work/` | The default working folder, which a script gets even if it has another. |
//!
//! The folder is made before the launch is recorded, so a recorded launch without one has lost it.

mod command;
mod exit_file;
mod fault;
mod inherited;
mod line;
pub(crate) mod log;
mod start;
mod starter;
mod supervisor;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use nix::sys::statvfs::{FsFlags, statvfs};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::users::Account;
use crate::model::{AllocationId, Launch, LaunchFault, Login, Record};
pub(crate) use exit_file::{Pids, is_over, pids, report};
pub(crate) use starter::start_supervisors;

/// A command's soft limit on open files. The usual 1,024 is too few for NCCL's sockets and a data loader's
/// tensors. It stays below the hard limit, since some programs close every possible descriptor one by one.
pub(crate) const OPEN_FILES: u64 = 65_536;
const EXIT: &str = "exit";
const SCRIPT: &str = "script";
const WORK: &str = "work";
/// In blocks, and in inodes.
const ROOM_TO_START: u64 = 4;
const TEMPORARY_LINK: &str = "tmp";
/// How long a supervisor waits for its command to start.
const START_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the agent waits for a supervisor, which may first have to wait for that of an earlier agent.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(25);
/// How long it waits for one that has failed to leave the cgroup.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// What the agent tells a supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// It joins by these before it does anything else.
    pub procs_files: Vec<PathBuf>,
    pub account: Account,
    pub login: Option<Login>,
    pub launch: Launch,
    pub allocation_env: BTreeMap<String, String>,
    pub folder: PathBuf,
    /// For each of the two logs.
    pub max_log_bytes: u64,
    /// For all logs of the user.
    pub max_user_bytes: u64,
    /// What the command leaves behind is killed.
    #[serde(default)]
    pub ends_with_command: bool,
    /// It only looks, as the user, for faults of the host. Nothing is made, and nothing of the command runs.
    #[serde(default)]
    pub is_dry_run: bool,
}

/// What a supervisor answers: the command's pid, unless another supervisor has started it.
type Answer = Result<Option<u32>, LaunchFault>;

/// A supervisor that waits for its order. It ends by itself if none comes.
pub(crate) struct Supervisor {
    pub pid: u32,
    line: UnixStream,
}

impl Supervisor {
    pub(crate) async fn start() -> Result<Self> {
        let line = starter::new_supervisor().context("cannot start a supervisor")?;
        line.set_nonblocking(true)?;
        let mut line = UnixStream::from_std(line)?;
        let pid = timeout(START_TIMEOUT, line.read_u32()).await.context("cannot start a supervisor in time")?;
        Ok(Self { pid: pid.context("cannot start a supervisor: its starter was killed, or cannot fork")?, line })
    }

    pub(crate) async fn order(mut self, order: &Order) -> Answer {
        let answer = match timeout(SUPERVISOR_TIMEOUT, self.exchange(order)).await {
            Ok(Ok(answer)) => answer,
            Ok(Err(_)) => Err(LaunchFault::Host("its supervisor was killed, or ended without an answer".into())),
            Err(_) if !order.is_dry_run && has_started(&order.folder) => Ok(None),
            Err(_) => {
                super::send(self.pid, Signal::SIGKILL);
                Err(LaunchFault::Host("its supervisor does not answer".into()))
            }
        };
        if answer.is_err() {
            // It must be out of the cgroup before anybody takes it for a job.
            let _ = timeout(EXIT_TIMEOUT, super::ended(self.pid)).await;
        }
        answer
    }

    async fn exchange(&mut self, order: &Order) -> Result<Answer> {
        self.line.write_all(&serde_json::to_vec(order)?).await?;
        self.line.shutdown().await?;
        let mut answer = Vec::new();
        self.line.read_to_end(&mut answer).await?;
        Ok(serde_json::from_slice(&answer)?)
    }
}

/// Has the folder of each allocation that has had this id.
pub(crate) fn folders_of(state_dir: &Path, id: &AllocationId) -> PathBuf {
    state_dir.join("launched").join(id.as_str())
}

pub(crate) fn new_folder(state_dir: &Path, record: &Record) -> PathBuf {
    folders_of(state_dir, &record.id).join(record.created_at.as_microsecond().to_string())
}

/// That of an allocation's launched command: where it was made, or else where a move of `state_dir` has taken it.
pub(crate) fn folder_of(state_dir: &Path, record: &Record) -> Option<PathBuf> {
    let made = &record.launch()?.folder;
    Some(if made.exists() { made.clone() } else { folders_of(state_dir, &record.id).join(made.file_name()?) })
}

/// Makes the folder. Users can pass through it to their working folders, and list nothing.
pub(crate) fn make_folder(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o711).create(folder)?;
    folder.ancestors().take(4).try_for_each(|folder| {
        let mode = fs::metadata(folder)?.permissions().mode();
        if mode & 0o011 == 0o011 {
            Ok(())
        } else {
            fs::set_permissions(folder, fs::Permissions::from_mode(mode | 0o011))
        }
    })
}

/// `None` if the launch has no private folder.
pub(crate) fn owner_of_working_folder(folder: &Path) -> Option<u32> {
    fs::symlink_metadata(folder.join(WORK)).ok().map(|metadata| metadata.uid())
}

/// Fails if a launch's folder and exit file would not fit, or could not be written.
pub(crate) fn check_room(state_dir: &Path) -> Result<()> {
    let disk = statvfs(state_dir).with_context(|| format!("cannot look at {}", state_dir.display()))?;
    ensure!(!disk.flags().contains(FsFlags::ST_RDONLY), "the disk of {} is read-only", state_dir.display());
    // Some file systems count no inodes.
    let has_room = disk.blocks_free() >= ROOM_TO_START && (disk.files() == 0 || disk.files_free() >= ROOM_TO_START);
    ensure!(has_room || disk.blocks() == 0, "the disk of {} is full", state_dir.display());
    Ok(())
}

/// The size of the file system that has the state folder. `None` if it has none, as a tmpfs without a limit.
pub(crate) fn disk_bytes(state_dir: &Path) -> Option<u64> {
    statvfs(state_dir).ok().map(|disk| disk.blocks() * disk.fragment_size()).filter(|bytes| *bytes > 0)
}

/// When in doubt, as with the state folder lost, it has: a command must never run twice.
pub(crate) fn has_started(folder: &Path) -> bool {
    folder.join(EXIT).try_exists().unwrap_or(true) || !folder.exists()
}

/// Removes all that a launch has left.
pub(crate) fn remove_folder(folder: &Path) -> io::Result<()> {
    remove_temporary_folder(folder);
    // An account that is too high mends itself before it refuses anything.
    let _ = log::give_back(folder);
    fs::remove_dir_all(folder)
}

/// For a command that has ended. Each member of an array has a copy of its own.
pub(crate) fn remove_script(folder: &Path) {
    let _ = fs::remove_file(folder.join(SCRIPT));
}

/// The supervisor does it at its end, unless it is killed.
fn remove_temporary_folder(folder: &Path) {
    if let Ok(temporary) = fs::read_link(folder.join(TEMPORARY_LINK)) {
        let _ = fs::remove_dir_all(temporary);
        let _ = fs::remove_file(folder.join(TEMPORARY_LINK));
    }
}

/// Held while the command is started, and while the newest file of a log changes.
fn lock_folder(folder: &Path) -> io::Result<fs::File> {
    let file = fs::File::open(folder)?;
    file.lock().map(|()| file)
}

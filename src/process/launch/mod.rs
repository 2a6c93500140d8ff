//! Launching a command under a supervisor.
//!
//! The supervisor is a process of this program inside the allocation's cgroup, so it and the command
//! outlive the agent. All that they leave is in one folder:
//!
//! | File | Is |
//! |---|---|
//! | `exit` | Made by the one supervisor that may start the command; blank until that ends. |
//! | `stdout`, `stderr` | The logs, each from its first byte. |
//! | `work/` | The default working folder. |
//!
//! The folder is made before the launch is recorded, so a recorded launch without one has lost it.

mod command;
mod inherited;
mod starter;
mod supervisor;

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::users::Account;
use crate::model::{AllocationId, Launch, Record, Stream};
pub(crate) use starter::start_supervisors;

/// A command's soft limit on open files. The usual 1,024 is too few for NCCL's sockets and a data loader's
/// tensors. It stays below the hard limit, since some programs close every possible descriptor one by one.
pub(crate) const OPEN_FILES: u64 = 65_536;
const EXIT: &str = "exit";
/// If staging takes longer, the launch is answered, and a failure goes to its log instead.
const PATIENCE: Duration = Duration::from_secs(10);

/// What the agent tells a supervisor.
#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    /// It joins by these before it does anything else.
    pub procs_files: Vec<PathBuf>,
    pub account: Account,
    pub launch: Launch,
    pub allocation_env: BTreeMap<String, String>,
    pub folder: PathBuf,
    pub max_log_bytes: u64,
}

/// What a supervisor answers.
#[derive(Serialize, Deserialize)]
pub(crate) enum Outcome {
    /// With the command's pid, if this supervisor has just started it.
    Running(Option<u32>),
    Failed(String),
    /// It could not get behind the fence, and has started nothing.
    NotFenced(String),
}

/// A supervisor that waits for its order. It ends by itself if none comes.
pub(crate) struct Supervisor {
    pub pid: u32,
    line: UnixStream,
}

/// A supervisor that has been asked for, and gets ready beside other work.
pub(crate) struct RequestedSupervisor(Result<std::os::unix::net::UnixStream>);

impl RequestedSupervisor {
    /// Call it in the runtime's context.
    pub(crate) fn new() -> Self {
        Self(starter::new_supervisor())
    }

    pub(crate) async fn ready(self) -> Result<Supervisor> {
        let line = self.0?;
        line.set_nonblocking(true)?;
        let mut line = UnixStream::from_std(line)?;
        let pid = tokio::time::timeout(PATIENCE, line.read_u32()).await?.context("cannot start a supervisor")?;
        Ok(Supervisor { pid, line })
    }
}

impl Supervisor {
    pub(crate) async fn order(mut self, order: &Order) -> Result<Outcome> {
        let text = serde_json::to_vec(order)?;
        // Half an order starts nothing, so running out of patience here is a failure.
        tokio::time::timeout(PATIENCE, self.line.write_all(&text))
            .await
            .context("the supervisor does not read the command to start")??;
        self.line.shutdown().await?;
        let exchange = async {
            let mut answer = Vec::new();
            self.line.read_to_end(&mut answer).await?;
            let outcome = serde_json::from_slice(&answer).context("the supervisor ended without an answer")?;
            if !matches!(outcome, Outcome::Running(_)) {
                // It must be out of the cgroup before anybody takes it for a job.
                super::ended(self.pid).await;
            }
            Ok(outcome)
        };
        tokio::time::timeout(PATIENCE, exchange).await.unwrap_or(Ok(Outcome::Running(None)))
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

/// When in doubt, as with the state folder lost, it has: a command must never run twice.
pub(crate) fn has_started(folder: &Path) -> bool {
    folder.join(EXIT).try_exists().unwrap_or(true) || !folder.exists()
}

/// Once the cgroup is empty. A blank file means that SIGKILL took the supervisor with the command.
pub(crate) fn exit_code(folder: &Path) -> Option<i32> {
    fs::read_to_string(folder.join(EXIT)).ok().map(|text| text.trim().parse().unwrap_or(128 + libc::SIGKILL))
}

/// The same while other processes may remain: `None` until the command itself has ended.
pub(crate) fn exit_code_so_far(folder: &Path) -> Option<i32> {
    fs::read_to_string(folder.join(EXIT)).ok()?.trim().parse().ok()
}

/// The supervisor and the agent both append to it.
pub(crate) fn open_log(folder: &Path, stream: Stream) -> io::Result<fs::File> {
    fs::OpenOptions::new().append(true).create(true).mode(0o600).open(log(folder, stream))
}

pub(crate) fn log(folder: &Path, stream: Stream) -> PathBuf {
    folder.join(match stream {
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
    })
}

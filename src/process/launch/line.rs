//! The end of the line to its supervisor that a process has until it becomes the command.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use super::exit_file::ExitFile;
use crate::model::LaunchFault;

/// What the process tells its supervisor, one a line.
#[derive(Serialize, Deserialize)]
pub(super) enum Progress {
    /// What it is about to do, for the message if it hangs there.
    Step(String),
    MadeTemporary(PathBuf),
    /// It waits for the mark, and then calls `exec`.
    Ready,
    /// It waits for the mark, and then goes on copying files.
    StillStaging,
    Failed(LaunchFault),
}

pub(super) struct Line<'a> {
    supervisor: UnixStream,
    /// `None` once the command is marked as started, and in a dry run.
    unmarked: Option<&'a ExitFile>,
}

impl<'a> Line<'a> {
    pub(super) fn new(supervisor: UnixStream, exit_file: Option<&'a ExitFile>) -> Self {
        Self { supervisor, unmarked: exit_file }
    }

    pub(super) fn tell(&self, progress: &Progress) {
        let line = serde_json::to_string(progress).expect("text serialises") + "\n";
        // The supervisor may have gone. Writing to a `UnixStream` raises no SIGPIPE.
        let _ = (&self.supervisor).write_all(line.as_bytes());
    }

    pub(super) fn begin(&self, step: String) {
        self.tell(&Progress::Step(step));
    }

    /// So that it is not left hanging in a file system. A change of user undoes this.
    pub(super) fn die_with_supervisor(&self) -> io::Result<()> {
        set_pdeathsig(Signal::SIGKILL)?;
        // It fails if the supervisor has died before that.
        (&self.supervisor).write(&[]).map(drop)
    }

    /// Has the command marked as started, unless it is already. From then on it has to run, with its supervisor or
    /// without.
    pub(super) fn await_mark(&mut self, progress: &Progress) -> Result<()> {
        let Some(exit_file) = self.unmarked.take() else { return Ok(()) };
        set_pdeathsig(None)?;
        self.tell(progress);
        // Whether the byte comes or the supervisor dies, there will be no mark that is not there by then.
        if self.supervisor.read_exact(&mut [0]).is_err() {
            let is_marked = exit_file.is_marked().context("cannot look into the state folder")?;
            ensure!(is_marked, "its supervisor was killed");
        }
        Ok(())
    }
}

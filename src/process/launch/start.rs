//! How a supervisor starts its command, so that it runs once or, after a failure, not at all.
//!
//! ```text
//! supervisor                      its child
//!   locks the folder, forks ───►  becomes the user, enters the folder, stages files, opens the output
//!   makes the mark          ◄───  Ready
//!   sends a byte, or dies   ───►  goes on only if the mark is its own
//!                           ◄───  exec, which closes the line; or Failed, and the mark is removed again
//! ```
//!
//! The mark is the exit file getting its name, which is one system call. So wherever a supervisor is killed, either
//! there is no mark and the command never runs, or there is one and it does.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufRead, BufReader, ErrorKind, PipeReader, PipeWriter, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, chown, fchown, symlink};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork};

use super::command;
use super::exit_file::ExitFile;
use super::line::{Line, Progress};
use super::{
    Order, SCRIPT, START_TIMEOUT, TEMPORARY_LINK, WORK, fault, has_started, lock_folder, remove_script,
    remove_temporary_folder,
};
use crate::model::LaunchFault;
use crate::process::enter_cgroups;

pub(super) struct Started {
    pub command: Pid,
    pub outputs: [PipeReader; 2],
    pub exit_file: ExitFile,
    /// Large files are still being copied, which counts as the command's own work.
    pub staging: Option<Child>,
}

/// The process that is to become the command.
pub(super) struct Child {
    pid: Pid,
    line: BufReader<UnixStream>,
    /// What it has last said that it does.
    step: String,
    is_marked: bool,
}

enum Stage {
    Ready,
    StillStaging,
    Executed,
    TimedOut,
}

/// `None` if another supervisor has started the command, or after a dry run.
pub(super) fn start(order: &Order) -> Result<Option<Started>, LaunchFault> {
    if order.is_dry_run {
        let (mut child, _) = Child::fork(order, &mut None, None).map_err(fault::of_host)?;
        return match child.wait(&order.folder, Some(START_TIMEOUT))? {
            Stage::TimedOut => Err(child.give_up()),
            _ => Ok(None),
        };
    }
    enter_cgroups(&order.procs_files).context("cannot join its cgroup").map_err(fault::of_host)?;
    // A supervisor of an agent that has died may still be starting it.
    let mut lock = Some(lock_folder(&order.folder).context("cannot lock its folder").map_err(fault::of_host)?);
    if has_started(&order.folder) {
        return Ok(None);
    }
    let mut exit_file = ExitFile::prepare(&order.folder).map_err(cannot_write)?;
    let (mut child, outputs) = Child::fork(order, &mut lock, Some(&exit_file)).map_err(fault::of_host)?;
    exit_file.note_start(child.pid.as_raw() as u32);
    match child.start(&order.folder, &exit_file) {
        Ok(is_staging) => {
            Ok(Some(Started { command: child.pid, outputs, exit_file, staging: is_staging.then_some(child) }))
        }
        Err(fault) => {
            exit_file.remove();
            remove_temporary_folder(&order.folder);
            Err(fault)
        }
    }
}

impl Child {
    #[allow(unsafe_code)]
    fn fork(order: &Order, lock: &mut Option<File>, exit_file: Option<&ExitFile>) -> Result<(Self, [PipeReader; 2])> {
        let (uid, gid) = (Some(order.account.uid), Some(order.account.gid));
        let default_workdir = order.folder.join(WORK);
        if (order.launch.workdir.is_none() || order.launch.script.is_some()) && !order.is_dry_run {
            // A launch that failed may have staged files there, as another user.
            let _ = fs::remove_dir_all(&default_workdir);
            DirBuilder::new().mode(0o700).create(&default_workdir).context("cannot make a working folder")?;
            chown(&default_workdir, uid, gid).context("cannot give the user a working folder")?;
        }
        if let Some(script) = order.launch.script.as_ref().filter(|_| !order.is_dry_run) {
            remove_script(&order.folder);
            let made = File::options().write(true).create_new(true).mode(0o500).open(order.folder.join(SCRIPT));
            made.and_then(|mut file| file.write_all(&script.0).and_then(|()| fchown(&file, uid, gid)))
                .context("cannot write its script to the state folder")?;
        }
        // Opening `/dev/stdout` checks the pipe's owner.
        let users_pipe = || -> io::Result<(PipeReader, PipeWriter)> {
            let (reader, writer) = io::pipe()?;
            fchown(&writer, uid, None)?;
            Ok((reader, writer))
        };
        let (stdout, stdout_end) = users_pipe().context("cannot make a pipe")?;
        let (stderr, stderr_end) = users_pipe().context("cannot make a pipe")?;
        let (line, childs_line) = UnixStream::pair().context("cannot make a socket")?;
        // SAFETY: this process has one thread, so the child may do anything.
        let ForkResult::Parent { child: pid } = (unsafe { fork() }).context("cannot fork")? else {
            // A child that hangs must not keep the lock.
            drop((line, lock.take()));
            command::become_command(
                order,
                &default_workdir,
                [stdout_end, stderr_end],
                Line::new(childs_line, exit_file),
            )
        };
        let step = "switch to its user".to_owned();
        Ok((Self { pid, line: BufReader::new(line), step, is_marked: false }, [stdout, stderr]))
    }

    /// True if it is still staging files.
    fn start(&mut self, folder: &Path, exit_file: &ExitFile) -> Result<bool, LaunchFault> {
        let stage = self.wait(folder, Some(START_TIMEOUT))?;
        if matches!(stage, Stage::TimedOut) {
            return Err(self.give_up());
        }
        exit_file.mark_as_started().map_err(cannot_write).inspect_err(|_| self.end())?;
        self.is_marked = true;
        self.line.get_mut().write_all(b"+").map_err(|_| killed())?;
        if matches!(stage, Stage::StillStaging) {
            return Ok(true);
        }
        if matches!(self.wait(folder, Some(START_TIMEOUT))?, Stage::TimedOut) {
            // `exec` closes the line before the command's first instruction. So if the line is still open once
            // SIGSTOP is on its way, the command has not run, and will not.
            let _ = kill(self.pid, Signal::SIGSTOP);
            if matches!(self.wait(folder, Some(Duration::ZERO))?, Stage::TimedOut) {
                return Err(self.give_up());
            }
            let _ = kill(self.pid, Signal::SIGCONT);
        }
        Ok(false)
    }

    /// Sees a child that was still staging through to its `exec`.
    pub(super) fn finish(mut self, folder: &Path) -> Result<(), LaunchFault> {
        self.wait(folder, None).map(drop)
    }

    /// Reads what the child says, until it gets to its next stage.
    fn wait(&mut self, folder: &Path, timeout: Option<Duration>) -> Result<Stage, LaunchFault> {
        let deadline = timeout.map(|timeout| Instant::now() + timeout);
        loop {
            let left = deadline.map(|at| at.saturating_duration_since(Instant::now()).max(Duration::from_millis(1)));
            let mut text = String::new();
            let read = self.line.get_ref().set_read_timeout(left).and_then(|()| self.line.read_line(&mut text));
            match (read, serde_json::from_str(&text)) {
                (Err(error), _) if error.kind() == ErrorKind::WouldBlock => return Ok(Stage::TimedOut),
                (Ok(_), Ok(Progress::Step(step))) => self.step = step,
                (Ok(_), Ok(Progress::MadeTemporary(path))) => drop(symlink(path, folder.join(TEMPORARY_LINK))),
                (Ok(_), Ok(Progress::Ready)) => return Ok(Stage::Ready),
                (Ok(_), Ok(Progress::StillStaging)) => return Ok(Stage::StillStaging),
                (Ok(_), Ok(Progress::Failed(fault))) => {
                    // Without a deadline, the supervisor takes its status as the command's.
                    if deadline.is_some() {
                        let _ = waitpid(self.pid, None);
                    }
                    return Err(fault);
                }
                // The child died with the byte unread.
                (Err(error), _) if error.kind() == ErrorKind::ConnectionReset => return Err(killed()),
                _ if self.is_marked => return Ok(Stage::Executed),
                _ => return Err(killed()),
            }
            if !self.is_marked && deadline.is_some_and(|at| Instant::now() > at) {
                return Ok(Stage::TimedOut);
            }
        }
    }

    /// For a child that is known not to hang.
    fn end(&self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        let _ = waitpid(self.pid, None);
    }

    /// It does not wait, since a process that hangs in a file system may not die at once.
    fn give_up(&self) -> LaunchFault {
        let _ = kill(self.pid, Signal::SIGKILL);
        let (step, seconds) = (&self.step, START_TIMEOUT.as_secs());
        LaunchFault::Host(format!("it could not {step} within {seconds} seconds; a file system may hang"))
    }
}

fn killed() -> LaunchFault {
    LaunchFault::Host("its process was killed before it could become the command".into())
}

fn cannot_write(error: io::Error) -> LaunchFault {
    fault::of_host(anyhow::Error::new(error).context("cannot write to the state folder"))
}

//! The process that keeps a launched command's logs and exit code. It keeps the agent's user, so
//! the command cannot tamper with it, and it never touches a path that a caller gave.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, chown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::{EXIT, Order, Outcome, command, inherited, open_log};
use crate::model::Stream;
use crate::process::enter_cgroups;

/// The exit code of a command that could not be started.
const NOT_STARTED: i32 = 127;
const CHUNK_BYTES: usize = 1 << 14;

/// In a process that the starter has just forked, with every signal blocked.
#[allow(unsafe_code)]
pub(super) fn supervise(mut agent: UnixStream) -> Result<()> {
    agent.write_all(&std::process::id().to_be_bytes())?;
    inherited::leave_keyring();
    dup2_stdin(File::open("/dev/null")?)?;
    setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let endings = SignalFd::with_flags(&SigSet::from(Signal::SIGCHLD), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
    let mut text = Vec::with_capacity(CHUNK_BYTES);
    agent.read_to_end(&mut text)?;
    let order: Order = serde_json::from_slice(&text)?;
    let exit_path = order.folder.join(EXIT);
    let mut tell = |outcome: Outcome| agent.write_all(&serde_json::to_vec(&outcome)?);
    if let Err(error) = enter_cgroups(&order.procs_files) {
        return Ok(tell(Outcome::NotFenced(error.to_string()))?);
    }
    // Room for the exit code is taken now, in case the disk fills up.
    let exit_file =
        match private().create_new(true).open(&exit_path).and_then(|mut file| file.write_all(b"    ").map(|()| file)) {
            Ok(file) => file,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Ok(tell(Outcome::Running(None))?),
            Err(error) => {
                let _ = fs::remove_file(&exit_path);
                return Ok(tell(Outcome::Failed(format!("cannot write {}: {error}", exit_path.display())))?);
            }
        };
    // It stays open, and so follows a move of the state folder.
    let note_exit = |code: i32| exit_file.write_all_at(format!("{code:<4}").as_bytes(), 0);
    let (command, outputs) = match start(&order) {
        Ok(started) => started,
        Err(error) => {
            if tell(Outcome::Failed(format!("{error:#}"))).is_ok() {
                return Ok(fs::remove_file(&exit_path)?);
            }
            // Nobody is listening, so the failure becomes the command's own.
            note_exit(NOT_STARTED)?;
            return Ok(writeln!(open_log(&order.folder, Stream::Stderr)?, "gpufence: {error:#}")?);
        }
    };
    let _ = tell(Outcome::Running(Some(command.as_raw() as u32)));
    drop(agent);
    // The logs are made when there is something to write, and so must follow a move of the state folder too.
    let folder = std::env::set_current_dir(&order.folder).map_or(order.folder.as_path(), |()| Path::new("."));
    let with_log = |(stream, output)| Log { output, folder, stream, file: None, room: order.max_log_bytes };
    let mut logs = Vec::from_iter([Stream::Stdout, Stream::Stderr].into_iter().zip(outputs).map(with_log));
    // Orphans come to this process, so it has children until the last descendant has ended.
    let mut has_children = true;
    while has_children || !logs.is_empty() {
        let watched = logs.iter().map(|log| log.output.as_fd()).chain([endings.as_fd()]);
        let mut watched = Vec::from_iter(watched.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)));
        let _ = poll(&mut watched, PollTimeout::NONE);
        let mut is_ready = Vec::from_iter(watched.iter().map(|one| one.any() == Some(true))).into_iter();
        logs.retain_mut(|log| is_ready.next() != Some(true) || log.copy_some());
        if is_ready.next() == Some(true) {
            let _ = endings.read_signal();
            has_children = clear_away_children(command, |code| drop(note_exit(code)));
        }
    }
    // The next job waits for this process to end, and the C library's exit handlers have nothing to do here.
    // SAFETY: nothing is buffered, and the kernel closes the files.
    unsafe { libc::_exit(0) }
}

/// Takes the status of each child that has ended. False if none is left. nix's `wait` would lose the status of one
/// that a real-time signal has killed.
#[allow(unsafe_code)]
fn clear_away_children(command: Pid, note_exit: impl Fn(i32)) -> bool {
    loop {
        let mut raw = 0;
        // SAFETY: the pointer is to a live integer.
        let pid = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) };
        let status = ExitStatus::from_raw(raw);
        if pid <= 0 {
            return pid == 0;
        } else if pid == command.as_raw() {
            note_exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
        }
    }
}

/// Returns once the command has been executed, with its two outputs.
#[allow(unsafe_code)]
fn start(order: &Order) -> Result<(Pid, [PipeReader; 2])> {
    let default_workdir = order.folder.join("work");
    if order.launch.workdir.is_none() {
        // A launch that failed may have staged files there, as another user.
        let _ = fs::remove_dir_all(&default_workdir);
        DirBuilder::new().mode(0o700).create(&default_workdir).context("cannot make a working folder")?;
        chown(&default_workdir, Some(order.account.uid), Some(order.account.gid))
            .context("cannot give the user a working folder")?;
    }
    let ((stdout, stdout_end), (stderr, stderr_end), (failure, mut failure_end)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    // SAFETY: this process has one thread, so the child may do anything.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let redirected = dup2_stdout(&stdout_end).and(dup2_stderr(&stderr_end));
        let Err(error) = redirected.map_err(Into::into).and_then(|()| command::exec(order, &default_workdir));
        let _ = write!(failure_end, "{error:#}");
        std::process::exit(NOT_STARTED);
    };
    // A successful exec closes the child's end without a word.
    drop((stdout_end, stderr_end, failure_end));
    let cause = io::read_to_string(failure)?;
    if !cause.is_empty() {
        waitpid(child, None)?;
        anyhow::bail!(cause);
    }
    Ok((child, [stdout, stderr]))
}

/// One of the command's outputs, and where it goes.
struct Log<'a> {
    output: PipeReader,
    folder: &'a Path,
    stream: Stream,
    file: Option<File>,
    room: u64,
}

impl Log<'_> {
    /// False at its end. Past the cap, or on a full disk, output is dropped: the command is never held up or killed.
    fn copy_some(&mut self) -> bool {
        let mut buffer = [0; CHUNK_BYTES];
        let Ok(count @ 1..) = self.output.read(&mut buffer) else { return false };
        let kept = self.room.min(count as u64);
        if self.file.is_none() {
            self.file = open_log(self.folder, self.stream).ok();
        }
        if self.file.as_mut().is_some_and(|file| file.write_all(&buffer[..kept as usize]).is_ok()) {
            self.room -= kept;
        }
        true
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

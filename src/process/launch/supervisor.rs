//! The process that keeps a launched command's logs and exit code. It keeps the agent's user, so
//! the command cannot tamper with it, and it never touches a path that a caller gave.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io::{self, ErrorKind, PipeReader, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt, chown};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};

use super::{EXIT, Order, Outcome, command, inherited, open_log};
use crate::model::Stream;
use crate::process::{enter_cgroups, users};

/// The exit code of a command that could not be started.
const NOT_STARTED: i32 = 127;

/// `gpufence supervise`. Standard input is a socket to the agent.
pub(crate) fn supervise() -> Result<()> {
    // The SIGTERM that the whole cgroup gets is for the command.
    SigSet::all().thread_block()?;
    inherited::reset()?;
    let mut agent = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    dup2_stdin(File::open("/dev/null")?)?;
    setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let order: Order = serde_json::from_str(&io::read_to_string(&agent)?)?;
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
    std::thread::scope(|scope| {
        for (stream, output) in [Stream::Stdout, Stream::Stderr].into_iter().zip(outputs) {
            let order = &order;
            scope.spawn(move || keep_log(output, open_log(&order.folder, stream), order.max_log_bytes));
        }
        // Orphans come to this process, so the last wait ends when the last descendant has.
        while let Some((pid, status)) = wait_for_any() {
            if pid == command {
                let _ = note_exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
            }
        }
    });
    Ok(())
}

/// nix's `wait` loses the status of a child that a real-time signal has killed.
#[allow(unsafe_code)]
fn wait_for_any() -> Option<(Pid, ExitStatus)> {
    let mut status = 0;
    // SAFETY: the pointer is to a live integer. Every signal is blocked, so there is no EINTR.
    let pid = unsafe { libc::wait(&mut status) };
    (pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status)))
}

/// Returns once the command has been executed, with its two outputs.
#[allow(unsafe_code)]
fn start(order: &Order) -> Result<(Pid, [PipeReader; 2])> {
    let user = users::find_user_on_this_thread(&order.launch.user)?;
    let default_workdir = order.folder.join("work");
    if order.launch.workdir.is_none() {
        // A launch that failed may have staged files there, as another user.
        let _ = fs::remove_dir_all(&default_workdir);
        DirBuilder::new().mode(0o700).create(&default_workdir).context("cannot make a working folder")?;
        chown(&default_workdir, Some(user.uid.as_raw()), Some(user.gid.as_raw()))
            .context("cannot give the user a working folder")?;
    }
    let ((stdout, stdout_end), (stderr, stderr_end), (failure, mut failure_end)) =
        (io::pipe()?, io::pipe()?, io::pipe()?);
    // SAFETY: this process has one thread so far, so the child may do anything.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        let redirected = dup2_stdout(&stdout_end).and(dup2_stderr(&stderr_end));
        let Err(error) = redirected.map_err(Into::into).and_then(|()| command::exec(order, &user, &default_workdir));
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

/// Past the cap, or on a full disk, output is dropped: the command is never held up or killed.
fn keep_log(mut output: PipeReader, mut file: io::Result<File>, mut room: u64) {
    let mut buffer = vec![0; 1 << 16];
    while let Ok(count @ 1..) = output.read(&mut buffer) {
        let kept = room.min(count as u64);
        if file.as_mut().is_ok_and(|file| file.write_all(&buffer[..kept as usize]).is_ok()) {
            room -= kept;
        }
    }
}

fn private() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.write(true).create(true).mode(0o600);
    options
}

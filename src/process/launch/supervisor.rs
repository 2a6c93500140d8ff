//! The process that keeps a launched command's logs and exit status. It keeps the agent's user, so
//! the command cannot tamper with it, and it never touches a path that a caller gave.

use std::fs::File;
use std::io::{PipeReader, Read, Write};
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::{Pid, dup2_stdin, setsid};

use super::log::{self, Budget, Writer};
use super::start::{self, Started};
use super::{Answer, Order, inherited, remove_temporary_folder};
use crate::model::{ExitStatus, LaunchFault, Stream};
use crate::process;

const CHUNK_BYTES: usize = 1 << 14;

/// In a process that the starter has just forked, with every signal blocked.
#[allow(unsafe_code)]
pub(super) fn supervise(mut agent: UnixStream) -> Result<()> {
    // Until here it has the agent's line to the starter.
    dup2_stdin(File::open("/dev/null")?)?;
    agent.write_all(&std::process::id().to_be_bytes())?;
    inherited::leave_keyring();
    setsid()?;
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals_of =
        |signal| SignalFd::with_flags(&SigSet::from(signal), SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK);
    let (endings, terminations) = (signals_of(Signal::SIGCHLD)?, signals_of(Signal::SIGTERM)?);
    let mut text = Vec::with_capacity(CHUNK_BYTES);
    agent.read_to_end(&mut text)?;
    let order: Order = serde_json::from_slice(&text)?;
    let started = start::start(&order);
    let pid_of = |started: &Option<Started>| started.as_ref().map(|started| started.command.as_raw() as u32);
    let answer: Answer = started.as_ref().map(pid_of).map_err(LaunchFault::clone);
    // An agent that has gone learns from the exit file whether the command was started.
    let _ = agent.write_all(&serde_json::to_vec(&answer)?);
    // A child that is still staging has the line open too.
    let _ = agent.shutdown(Shutdown::Both);
    drop(agent);
    let Ok(Some(Started { command, outputs, mut exit_file, staging })) = started else { return Ok(()) };

    // The logs are made when there is something to write, and so must follow a move of the state folder.
    let folder = std::env::set_current_dir(&order.folder).map_or(order.folder.as_path(), |()| Path::new("."));
    if let Some(Err(LaunchFault::Host(cause) | LaunchFault::Command(cause))) = staging.map(|it| it.finish(folder)) {
        // The agent has had its answer, so the failure becomes the command's own.
        let _ = log::add_line(folder, &format!("gpufence: {cause}\n"));
    }
    let budget = Budget::new(folder, &order.folder, order.account.uid, order.max_user_bytes);
    let with_log = |(stream, output)| (output, Writer::new(folder, stream, order.max_log_bytes, &budget));
    let mut logs = Vec::from_iter([Stream::Stdout, Stream::Stderr].into_iter().zip(outputs).map(with_log));
    // Orphans come to this process, so it has children until the last descendant has ended.
    let (mut has_children, mut kills_leftovers) = (true, false);
    while has_children || !logs.is_empty() {
        let watched = logs.iter().map(|(output, _)| output.as_fd()).chain([endings.as_fd()]);
        let mut watched = Vec::from_iter(watched.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)));
        let _ = poll(&mut watched, PollTimeout::NONE);
        let mut is_ready = Vec::from_iter(watched.iter().map(|one| one.any() == Some(true))).into_iter();
        logs.retain_mut(|(output, log)| is_ready.next() != Some(true) || copy_some(output, log));
        if is_ready.next() == Some(true) {
            let _ = endings.read_signal();
            has_children = reap_children(command, |status| {
                let was_terminated = matches!(terminations.read_signal(), Ok(Some(_)));
                exit_file.note_exit(status, was_terminated);
                // In the grace of an ending, a shell is gone at once while its program still saves its work.
                kills_leftovers = order.ends_with_command && !was_terminated;
            });
            if !has_children {
                exit_file.note_emptied();
            } else if kills_leftovers {
                kill_children();
            }
        }
    }
    let _ = budget.close();
    remove_temporary_folder(folder);
    // The next job waits for this process to end, and the C library's exit handlers have nothing to do here.
    // SAFETY: nothing is buffered, and the kernel closes the files.
    unsafe { libc::_exit(0) }
}

/// Their children then come to this process, and are killed in turn. No child's pid is used again before it is reaped.
fn kill_children() {
    let is_child = |pid: &u32| process::status(*pid).is_some_and(|status| status.ppid as u32 == std::process::id());
    let all = process::all().into_iter().flatten().map(|process| process.pid);
    all.filter(is_child).for_each(|pid| process::send(pid, Signal::SIGKILL));
}

/// Takes the status of each child that has ended. False if none is left. nix's `wait` would lose the status of one
/// that a real-time signal has killed.
#[allow(unsafe_code)]
fn reap_children(command: Pid, mut on_exit: impl FnMut(ExitStatus)) -> bool {
    loop {
        let mut raw = 0;
        // SAFETY: the pointer is to a live integer.
        let pid = unsafe { libc::waitpid(-1, &mut raw, libc::WNOHANG) };
        let status = std::process::ExitStatus::from_raw(raw);
        if pid <= 0 {
            return pid == 0;
        } else if pid == command.as_raw() {
            on_exit(status.code().map_or(ExitStatus::Signal(status.signal().unwrap_or(0)), ExitStatus::Code));
        }
    }
}

/// False at the end of the output.
fn copy_some(mut output: &PipeReader, log: &mut Writer) -> bool {
    let mut buffer = [0; CHUNK_BYTES];
    let count = output.read(&mut buffer).unwrap_or(0);
    log.write(&buffer[..count]);
    if count == 0 {
        let _ = log.note_loss();
    }
    count > 0
}

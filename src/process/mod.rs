//! Processes: who they are, whether they still live, and signals to them.

mod enter;
mod exit;
mod exit_code;
pub(crate) mod launch;
mod list;
mod lock;
pub(crate) mod open_devices;
pub(crate) mod origin;
mod peer;
mod recipients;
pub(crate) mod sessions;
mod stderr;
pub(crate) mod surroundings;
pub(crate) mod systemd;
pub(crate) mod users;

use std::io::Read;
use std::path::PathBuf;

use anyhow::Context;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use procfs::process::{Process, Stat, StatFlags, Status};
use procfs::{FromBufRead, ProcError, ProcessCGroup, ProcessCGroups};

use crate::model::{CgroupVersion, Code, ProcessId, Refusal};
pub(crate) use enter::enter_cgroups;
pub(crate) use exit::ended;
pub(crate) use exit_code::ExitCodeReader;
pub(crate) use list::all;
pub(crate) use lock::lock;
pub(crate) use peer::serving;
pub(crate) use recipients::{Processes, Termination};
pub(crate) use stderr::open_stderr;
pub(crate) use users::user_name;

/// A live process that a caller has named.
pub(crate) struct Identity {
    pub process: ProcessId,
    /// Real, effective and saved.
    pub uids: [u32; 3],
}

/// Finds the process that a pid or a thread id belongs to, unless nobody may touch it.
pub(crate) fn identify(pid: u32) -> Result<Identity, Refusal> {
    let absent = || Code::InvalidRequest.because(format!("there is no process {pid}"));
    // Its descriptor stays with this process, and never leads to a later one with the same pid.
    let thread = open(pid).ok_or_else(absent)?;
    let status = read::<Status>(&thread, "status").ok_or_else(absent)?;
    // Writing a thread's id to a cgroup moves its whole process.
    let leader = status.tgid as u32;
    if leader != pid {
        return identify(leader);
    }
    let stat = thread.stat().ok().filter(is_live).ok_or_else(absent)?;
    check_touchable(&stat)?;
    Ok(Identity {
        process: ProcessId { pid: leader, started: stat.starttime },
        uids: [status.ruid, status.euid, status.suid],
    })
}

/// Refuses a cgroup's processes if one of them is out of bounds.
pub(crate) fn check_all_touchable(pids: &[u32]) -> Result<(), Refusal> {
    pids.iter().filter_map(|pid| live_stat(*pid)).try_for_each(|stat| check_touchable(&stat))
}

fn check_touchable(stat: &Stat) -> Result<(), Refusal> {
    let what = if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 {
        "a kernel thread"
    } else if stat.pid == 1 {
        "the init process"
    } else if stat.pid as u32 == std::process::id() {
        "the agent"
    } else {
        return Ok(());
    };
    Err(Code::Forbidden.because(format!("process {} is {what}, which nobody may join, attach or kill", stat.pid)))
}

/// One that cannot be read, as with no descriptor left, is taken to live.
pub(crate) fn is_alive(process: ProcessId) -> bool {
    match Process::new(process.pid as i32).and_then(|process| process.stat()) {
        Ok(stat) => is_live(&stat) && stat.starttime == process.started,
        Err(ProcError::PermissionDenied(_)) => true,
        Err(ProcError::Io(error, _)) => error.raw_os_error() != Some(libc::ESRCH),
        Err(_) => false,
    }
}

/// It lives, and has not begun to exit.
pub(crate) fn is_running(pid: u32) -> bool {
    live_stat(pid).is_some_and(|stat| stat.flags & StatFlags::PF_EXITING.bits() == 0 || stat.num_threads > 1)
}

/// Whether a signal to `pid` would reach one process, and neither init nor the agent.
pub(crate) fn may_signal(pid: u32) -> bool {
    pid > 1 && pid != std::process::id() && i32::try_from(pid).is_ok()
}

pub(crate) fn send(pid: u32, signal: Signal) {
    if may_signal(pid) {
        // It fails when the process has ended, which is the aim.
        let _ = signal::kill(Pid::from_raw(pid as i32), signal);
    }
}

/// The cgroups of a process, as one of its threads that runs has them. A first thread that has ended
/// shows in the root on v1, and stays behind in every move on v2.
pub(crate) fn cgroups(pid: u32) -> Option<Vec<ProcessCGroup>> {
    let process = open(pid)?;
    let runs = |stat: Stat| stat.flags & StatFlags::PF_EXITING.bits() == 0;
    let other = || process.tasks().ok()?.flatten().find(|thread| thread.stat().is_ok_and(runs));
    let thread = if process.stat().is_ok_and(runs) { None } else { other() };
    let file = thread.map_or_else(|| "cgroup".to_owned(), |thread| format!("task/{}/cgroup", thread.tid));
    read::<ProcessCGroups>(&process, &file).map(|cgroups| cgroups.0)
}

/// Its cgroup in the hierarchy that fences devices, named from its mount.
pub(crate) fn cgroup_of(pid: u32, version: CgroupVersion) -> anyhow::Result<PathBuf> {
    let mut cgroups = cgroups(pid).with_context(|| format!("cannot read the cgroups of process {pid}"))?.into_iter();
    let found = cgroups.find(|cgroup| match version {
        CgroupVersion::V1 => cgroup.controllers.iter().any(|controller| controller == "devices"),
        CgroupVersion::V2 => cgroup.hierarchy == 0,
    });
    Ok(found
        .with_context(|| format!("process {pid} is in no cgroup of the hierarchy that the agent uses"))?
        .pathname
        .into())
}

/// The name of a process's user, for display.
pub(crate) fn user_of(pid: u32) -> Option<String> {
    status(pid).map(|status| user_name(status.ruid))
}

/// This host's name, up to its first dot.
pub(crate) fn short_host_name() -> String {
    let name = nix::unistd::gethostname().unwrap_or_default();
    name.to_string_lossy().split('.').next().unwrap_or_default().to_owned()
}

/// The name of a process's program, for display.
pub(crate) fn program_of(pid: u32) -> Option<String> {
    live_stat(pid).map(|stat| stat.comm)
}

/// Its `/proc/PID/status`, whatever bytes its name has.
pub(crate) fn status(pid: u32) -> Option<Status> {
    read(&open(pid)?, "status")
}

/// Parses a file of `/proc/PID`. `procfs` refuses one that is not UTF-8, `stat` apart. But a cgroup's name
/// can be any bytes, and the kernel cuts a process's name after 15 bytes, even inside a character.
fn read<T: FromBufRead>(process: &Process, file: &str) -> Option<T> {
    let mut bytes = Vec::with_capacity(4096);
    process.open_relative(file).ok()?.read_to_end(&mut bytes).ok()?;
    T::from_buf_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

pub(crate) fn open(pid: u32) -> Option<Process> {
    Process::new(i32::try_from(pid).ok()?).ok()
}

fn live_stat(pid: u32) -> Option<Stat> {
    open(pid)?.stat().ok().filter(is_live)
}

/// A first thread that has ended shows as a zombie while the others run on.
fn is_live(stat: &Stat) -> bool {
    !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1
}

/// The C library keeps freed memory that lies between blocks in use, until it is asked to give it back.
#[allow(unsafe_code)]
pub(crate) fn give_back_freed_memory() {
    // SAFETY: it takes the allocator's own locks, and touches no block that is in use.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_cut_inside_a_character_does_not_hide_the_user() {
        let thread = std::thread::spawn(|| {
            nix::sys::prctl::set_name(c"тренировка").unwrap();
            user_of(nix::unistd::gettid().as_raw() as u32)
        });
        assert_eq!(thread.join().unwrap(), Some(user_name(nix::unistd::getuid().as_raw())));
    }
}

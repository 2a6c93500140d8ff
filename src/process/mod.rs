//! Processes: who they are, whether they still live, and signals to them.

pub(crate) mod launch;
mod lock;

use nix::sys::signal::{self, Signal};
use nix::unistd::{Pid, Uid, User};
use procfs::process::{Process, Stat, StatFlags};

use crate::model::{Code, Pinned, Refusal};
pub(crate) use lock::lock;

/// A live process that a caller has named.
pub(crate) struct Identity {
    pub process: Pinned,
    /// Real, effective and saved.
    pub uids: [u32; 3],
}

/// Finds the process that a pid or a thread id belongs to, unless nobody may touch it.
pub(crate) fn identify(pid: u32) -> Result<Identity, Refusal> {
    let absent = || Code::InvalidRequest.because(format!("there is no process {pid}"));
    // Writing a thread's id to a cgroup moves its whole process.
    let status = open(pid).and_then(|thread| thread.status().ok()).ok_or_else(absent)?;
    let leader = status.tgid as u32;
    let stat = live_stat(leader).ok_or_else(absent)?;
    check_touchable(&stat)?;
    let status = open(leader).and_then(|process| process.status().ok()).ok_or_else(absent)?;
    Ok(Identity {
        process: Pinned { pid: leader, started: stat.starttime },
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

pub(crate) fn is_alive(process: Pinned) -> bool {
    live_stat(process.pid).is_some_and(|stat| stat.starttime == process.started)
}

/// One system call. A zombie, or a later process with the same pid, passes too.
pub(crate) fn exists(pid: u32) -> bool {
    signal::kill(Pid::from_raw(pid as i32), None) != Err(nix::errno::Errno::ESRCH)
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

/// The name of a process's user. The user database may be remote, and slow.
pub(crate) fn user_of(pid: u32) -> Option<String> {
    open(pid)?.status().ok().map(|status| user_name(status.ruid))
}

/// A user's name, or else the uid.
pub(crate) fn user_name(uid: u32) -> String {
    User::from_uid(Uid::from_raw(uid)).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

pub(crate) fn open(pid: u32) -> Option<Process> {
    Process::new(i32::try_from(pid).ok()?).ok()
}

fn live_stat(pid: u32) -> Option<Stat> {
    // A first thread that has ended shows as a zombie while the others run on.
    open(pid)?.stat().ok().filter(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
}

//! How readily a thread gives up its core.

use std::io;
use std::time::Duration;

/// Longer than Linux's default, which is 3 ms at most.
const LONG_SLICE: Duration = Duration::from_millis(5);

/// Lets a thread that wakes on this one's core run first. This one's share of the core stays the same.
///
/// Since Linux 6.12 a shorter time slice preempts a longer one. Older kernels ignore the slice.
#[allow(unsafe_code)]
pub(crate) fn give_way() -> io::Result<()> {
    // SAFETY: its fields are all integers.
    let mut policy: libc::sched_attr = unsafe { std::mem::zeroed() };
    // SAFETY: the kernel writes at most the size that is passed.
    nix::Error::result(unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut policy, size_of_val(&policy), 0) })?;
    policy.sched_runtime = LONG_SLICE.as_nanos() as u64;
    // SAFETY: the kernel reads the size that it has just written into the struct.
    nix::Error::result(unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const policy, 0) })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    #[test]
    fn giving_way_keeps_a_threads_priority() {
        let nice = || procfs::process::Process::myself().unwrap().task_from_tid(nix::unistd::gettid().as_raw());
        let nice = move || nice().unwrap().stat().unwrap().nice;
        let thread = std::thread::spawn(move || {
            let tid = nix::unistd::gettid().to_string();
            assert!(std::process::Command::new("renice").args(["19", "-p", &tid]).output().unwrap().status.success());
            super::give_way().unwrap();
            nice()
        });
        assert_eq!(thread.join().unwrap(), 19);
    }
}

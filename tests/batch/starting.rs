//! A supervisor that is killed during a start costs the job no run, and gives it no second one.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::sys::stat::Mode as FileMode;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{Pid, mkfifo};
use procfs::process::Process;

use crate::lab::*;
use crate::support::*;

/// A job that stages a file into a FIFO, and so waits for the test before it can start.
struct Stalled {
    id: String,
    supervisor: Pid,
    fifo: PathBuf,
    mark: PathBuf,
}

impl Stalled {
    fn submit(lab: &Lab, id: &str, bytes: u64) -> Self {
        let (fifo, source) = (lab.home.join(format!("staged-{id}")), lab.home.join("source"));
        mkfifo(&fifo, FileMode::S_IRWXU).unwrap();
        std::os::unix::fs::chown(&fifo, Some(ALICE), None).unwrap();
        File::create(&source).unwrap().set_len(bytes).unwrap();
        let launch = json!({
            "command": ["sh", "-c", format!("echo >> ran-{id}")], "user": "alice", "workdir": lab.home,
            "files": {format!("staged-{id}"): {"path": source}},
        });
        let (path, request) = (format!("/v1/jobs/{id}"), json!({"gpu_count": 8, "launch": launch}));
        lab.grant_gpus(&format!("before-{id}"), 8);
        assert!(lab.call("PUT", &path, request).0 < 300);
        lab.release(&format!("before-{id}"));
        let mut supervisor = None;
        eventually("the supervisor's child", || {
            let pids = fs::read_to_string(lab.root.join(id).join("cgroup.procs")).unwrap_or_default();
            let mut all = pids.lines().filter_map(|pid| Process::new(pid.parse().unwrap()).ok()?.status().ok());
            supervisor = all.find(|it| it.ruid == ALICE && it.state.starts_with('S')).map(|it| Pid::from_raw(it.ppid));
            supervisor.is_some()
        });
        let folder = fs::read_dir(lab.dir.join("state/launched").join(id)).unwrap().next().unwrap().unwrap();
        Self { id: id.into(), supervisor: supervisor.unwrap(), fifo, mark: folder.path().join("exit") }
    }

    /// A second start finds no FIFO.
    fn open(&self) -> File {
        let file = File::open(&self.fifo).unwrap();
        fs::remove_file(&self.fifo).unwrap();
        file
    }

    fn assert_runs_once(&self, lab: &Lab) -> Value {
        let job = lab.ended(&self.id);
        assert_eq!(lab.lines(&format!("ran-{}", self.id)).len(), 1, "{job}");
        job["outcome"].clone()
    }
}

#[allow(unsafe_code)]
fn ptrace(request: libc::c_uint, pid: Pid) {
    let none = std::ptr::null_mut::<libc::c_void>();
    // SAFETY: none of the requests that are used here reads or writes memory.
    assert_eq!(unsafe { libc::ptrace(request, pid.as_raw(), none, none) }, 0, "{}", io::Error::last_os_error());
}

#[test]
fn a_job_runs_once_whichever_system_call_is_its_supervisors_last() {
    let Some(lab) = Lab::open(json!({"launch": {"enabled": true}})) else { return };
    let mut outcomes = Vec::new();
    while outcomes.iter().filter(|outcome| **outcome == "unknown").count() < 3 {
        let job = Stalled::submit(&lab, &format!("job{}", outcomes.len()), 0);
        let await_stop = || waitpid(job.supervisor, Some(WaitPidFlag::__WALL)).unwrap();
        ptrace(libc::PTRACE_SEIZE, job.supervisor);
        ptrace(libc::PTRACE_INTERRUPT, job.supervisor);
        await_stop();
        let _open = job.open();
        // It stops when it enters a call, and when it leaves it.
        for _ in 0..2 * outcomes.len() {
            ptrace(libc::PTRACE_SYSCALL, job.supervisor);
            await_stop();
        }
        let is_marked = job.mark.exists();
        kill(job.supervisor, Signal::SIGKILL).unwrap();
        await_stop();
        outcomes.push(job.assert_runs_once(&lab));
        assert_eq!(outcomes.last().unwrap(), if is_marked { "unknown" } else { "succeeded" });
    }
    assert_eq!(outcomes[0], "succeeded");
}

#[test]
fn a_job_that_counts_as_started_while_it_copies_large_files_outlives_its_supervisor() {
    let Some(lab) = Lab::open(json!({"launch": {"enabled": true}})) else { return };
    let job = Stalled::submit(&lab, "job", 256 << 20);
    let mut staged = job.open();
    while !job.mark.exists() {
        assert!(staged.read(&mut [0; 1 << 16]).unwrap() > 0);
        std::thread::sleep(Duration::from_millis(5));
    }
    eventually("the job to be running", || lab.job("job")["started_at"].is_string());
    kill(job.supervisor, Signal::SIGKILL).unwrap();
    io::copy(&mut staged, &mut io::sink()).unwrap();
    assert_eq!(job.assert_runs_once(&lab), "unknown");
}

//! The file `exit`: the mark that a command has been started, and what its supervisor notes of its end.
//!
//! It is JSON, padded with spaces, and has only the pids until the command ends. Supervisors of releases before 0.2 write only
//! the exit code, with 128 added for a signal, and they outlive an upgrade.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use jiff::Timestamp;
use nix::errno::Errno;
use nix::fcntl::{AtFlags, renameat};
use nix::sys::stat::{fstat, fstatat};
use nix::time::{ClockId, clock_gettime};
use nix::unistd::{UnlinkatFlags, unlinkat};
use serde::{Deserialize, Serialize};

use super::EXIT;
use crate::model::{CommandReport, ExitStatus, Now};

/// The file has its room from the start, in case the disk fills up.
const BYTES: usize = 256;
const UNMARKED: &str = "exit.new";

#[derive(Default, Serialize, Deserialize)]
struct Noted {
    code: Option<i32>,
    signal: Option<i32>,
    exited_at: Option<Moment>,
    emptied_at: Option<Moment>,
    was_terminated: bool,
    #[serde(default)]
    pids: Pids,
}

/// `None` for a process that has ended, or that an earlier release has started.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Pids {
    pub supervisor: Option<u32>,
    pub command: Option<u32>,
}

/// Microseconds since 1970, and since the boot.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Moment(i64, u64);

impl Moment {
    fn now() -> Self {
        Self(Timestamp::now().as_microsecond(), uptime().as_micros() as u64)
    }

    fn read(self) -> Option<Now> {
        Some(Now { wall: Timestamp::from_microsecond(self.0).ok()?, uptime: Duration::from_micros(self.1) })
    }
}

fn uptime() -> Duration {
    clock_gettime(ClockId::CLOCK_BOOTTIME).expect("Linux has this clock").into()
}

/// A supervisor's own. It stays open, and so follows a move of the state folder. Its lock ends with the supervisor.
pub(super) struct ExitFile {
    file: File,
    folder: File,
    noted: Noted,
}

impl ExitFile {
    /// It is no mark yet. The caller has to hold the folder's lock, and to have found no mark there.
    pub(super) fn prepare(folder: &Path) -> io::Result<Self> {
        // The child of a supervisor that was killed may still have that one open.
        let _ = fs::remove_file(folder.join(UNMARKED));
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(folder.join(UNMARKED))?;
        file.write_all(&[b' '; BYTES]).and_then(|()| file.lock())?;
        Ok(Self { file, folder: File::open(folder)?, noted: Noted::default() })
    }

    pub(super) fn mark_as_started(&self) -> io::Result<()> {
        Ok(renameat(&self.folder, UNMARKED, &self.folder, EXIT)?)
    }

    /// Whether the mark is this very file, and not a later supervisor's. The user may ask that too.
    pub(super) fn is_marked(&self) -> io::Result<bool> {
        match fstatat(&self.folder, EXIT, AtFlags::empty()) {
            Err(Errno::ENOENT) => Ok(false),
            mark => Ok(mark?.st_ino == fstat(&self.file)?.st_ino),
        }
    }

    /// For a command that has not run, and will not.
    pub(super) fn remove(self) {
        for name in [EXIT, UNMARKED] {
            let _ = unlinkat(&self.folder, name, UnlinkatFlags::NoRemoveDir);
        }
    }

    pub(super) fn note_start(&mut self, command: u32) {
        self.noted.pids = Pids { supervisor: Some(std::process::id()), command: Some(command) };
        self.write();
    }

    pub(super) fn note_exit(&mut self, status: ExitStatus, was_terminated: bool) {
        let (code, signal) = match status {
            ExitStatus::Code(code) => (Some(code), None),
            ExitStatus::Signal(signal) => (None, Some(signal)),
        };
        let pids = Pids { command: None, ..self.noted.pids };
        self.noted = Noted { code, signal, exited_at: Some(Moment::now()), emptied_at: None, was_terminated, pids };
        self.write();
    }

    pub(super) fn note_emptied(&mut self) {
        self.noted.emptied_at.get_or_insert_with(Moment::now);
        self.write();
    }

    /// If it fails, the status stays unknown.
    fn write(&self) {
        let text = serde_json::to_string(&self.noted).expect("numbers serialise");
        let _ = self.file.write_all_at(format!("{text:<BYTES$}").as_bytes(), 0);
    }
}

/// What the supervisor has noted so far. A file that is blank or missing says nothing.
pub(crate) fn report(folder: &Path) -> CommandReport {
    let text = fs::read_to_string(folder.join(EXIT)).unwrap_or_default();
    if let Ok(code) = text.trim().parse() {
        let at = last_written(&folder.join(EXIT));
        return CommandReport {
            status: Some(ExitStatus::Code(code)),
            exited_at: at,
            emptied_at: at,
            ..Default::default()
        };
    }
    let noted: Noted = serde_json::from_str(&text).unwrap_or_default();
    CommandReport {
        status: noted.code.map(ExitStatus::Code).or(noted.signal.map(ExitStatus::Signal)),
        exited_at: noted.exited_at.and_then(Moment::read),
        emptied_at: noted.emptied_at.and_then(Moment::read),
        was_terminated: noted.was_terminated,
    }
}

pub(crate) fn pids(folder: &Path) -> Pids {
    let text = fs::read_to_string(folder.join(EXIT)).ok().filter(|_| has_supervisor(folder)).unwrap_or_default();
    serde_json::from_str::<Noted>(&text).unwrap_or_default().pids
}

/// Whether there is a mark that no supervisor of this release has written.
pub(super) fn is_from_earlier_release(folder: &Path) -> bool {
    fs::read(folder.join(EXIT)).is_ok_and(|text| !text.starts_with(b"{"))
}

/// The command has ended, and so has its supervisor.
pub(crate) fn is_over(folder: &Path) -> bool {
    report(folder).status.is_some() && !has_supervisor(folder)
}

/// Whether the supervisor still lives. In doubt it does.
pub(super) fn has_supervisor(folder: &Path) -> bool {
    match File::open(folder.join(EXIT)) {
        Ok(file) => file.try_lock_shared().is_err(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

fn last_written(file: &Path) -> Option<Now> {
    let modified = fs::metadata(file).ok()?.modified().ok()?;
    let age = modified.elapsed().unwrap_or_default();
    Some(Now { wall: modified.try_into().ok()?, uptime: uptime().saturating_sub(age) })
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_signal_is_told_from_a_code_and_a_blank_file_says_nothing() {
        for status in [ExitStatus::Signal(11), ExitStatus::Code(139)] {
            let (folder, before) = (tempfile::tempdir().unwrap(), uptime());
            assert_eq!(report(folder.path()), CommandReport::default());
            let mut file = ExitFile::prepare(folder.path()).unwrap();
            file.mark_as_started().unwrap();
            assert_eq!(report(folder.path()), CommandReport::default());
            file.note_exit(status, true);
            let exited = report(folder.path());
            assert_eq!((exited.status, exited.emptied_at, exited.was_terminated), (Some(status), None, true));
            file.note_emptied();
            let times = [exited.exited_at, report(folder.path()).emptied_at].map(|at| at.unwrap().uptime.as_micros());
            assert!([before.as_micros(), times[0], times[1], uptime().as_micros()].is_sorted());
        }
    }

    #[test]
    fn a_later_supervisors_mark_is_not_that_of_one_which_was_killed() {
        let folder = tempfile::tempdir().unwrap();
        let [killed, later] = [(); 2].map(|()| ExitFile::prepare(folder.path()).unwrap());
        assert!(!later.is_marked().unwrap());
        later.mark_as_started().unwrap();
        assert_eq!([killed.is_marked().unwrap(), later.is_marked().unwrap()], [false, true]);
    }

    #[test]
    fn an_earlier_releases_file_has_the_time_of_its_last_change() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(EXIT), "    ").unwrap();
        assert_eq!(report(folder.path()), CommandReport::default());
        fs::write(folder.path().join(EXIT), "3   ").unwrap();
        let written = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_000);
        File::open(folder.path().join(EXIT)).unwrap().set_modified(written).unwrap();
        let read = report(folder.path());
        assert_eq!((read.status, read.exited_at.unwrap().wall.as_second()), (Some(ExitStatus::Code(3)), 1_700_000_000));
    }
}

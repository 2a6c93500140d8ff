//! Whether a job could start now: its program, its working folder and its output file.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess};

use crate::cli::output;

/// As a job has it if its environment has none.
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// The kernel reads no more of a script's first line.
const INTERPRETER_LINE_BYTES: u64 = 256;

/// Why a path cannot be used.
pub(super) struct Unusable {
    /// It is not there at all, so an earlier job could still make it.
    pub is_missing: bool,
    pub error: anyhow::Error,
}

impl Unusable {
    fn new(cause: io::Error, what: String) -> Self {
        Self { is_missing: cause.kind() == ErrorKind::NotFound, error: anyhow::Error::new(cause).context(what) }
    }

    fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { error: output::hint(self.error, hint), ..self }
    }
}

/// This process's own, which the job gets.
pub(super) fn working_folder() -> Result<String> {
    let folder = std::env::current_dir().context("cannot use the working folder")?;
    eaccess(&folder, AccessFlags::X_OK)
        .map_err(io::Error::from)
        .with_context(|| format!("cannot enter the working folder {}", folder.display()))?;
    folder
        .into_os_string()
        .into_string()
        .map_err(|folder| anyhow!("the working folder's name, {folder:?}, is not UTF-8"))
}

/// Looks for the program as `execvp` will, in `search_path` unless it has a slash.
pub(super) fn check_program(program: &str, search_path: Option<&str>) -> Result<PathBuf, Unusable> {
    let found = if program.contains('/') {
        executable(Path::new(program)).map(|()| program.into())
    } else {
        search(program, search_path.unwrap_or(DEFAULT_PATH))
    };
    let file = found.map_err(|cause| {
        let unusable = Unusable::new(cause, format!("cannot run {program:?}"));
        if unusable.is_missing && program.contains([' ', '=', '|', ';', '>']) {
            unusable.with_hint("no shell sees the command; for one, write: -- bash -c '…'")
        } else if unusable.is_missing && Path::new(program).is_file() {
            unusable.with_hint(format!("the working folder is not in PATH; write ./{program}"))
        } else {
            unusable
        }
    })?;
    let Some(interpreter) = interpreter_of(&file) else { return Ok(file) };
    executable(Path::new(&interpreter)).map(|()| file).map_err(|cause| {
        let unusable = Unusable::new(cause, format!("cannot run {interpreter:?}, the interpreter of {program:?}"));
        if interpreter.ends_with('\r') {
            Unusable { is_missing: false, ..unusable }.with_hint("its lines end as on Windows; dos2unix converts them")
        } else {
            unusable
        }
    })
}

/// The job appends to the file, and makes it if its folder is there.
pub(super) fn check_output(file: &str) -> Result<(), Unusable> {
    let path = Path::new(file);
    let cannot = |cause: Errno| Unusable::new(cause.into(), format!("cannot write to {file:?}"));
    if path.is_dir() || file.ends_with('/') {
        return Err(cannot(Errno::EISDIR));
    }
    // These name the job's own descriptors, and not this process's.
    if matches!(file, "/dev/stdout" | "/dev/stderr") {
        return Ok(());
    }
    match (eaccess(path, AccessFlags::W_OK), path.parent()) {
        (Err(Errno::ENOENT), Some(folder)) => {
            let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
            eaccess(folder, AccessFlags::W_OK | AccessFlags::X_OK)
                .map_err(|cause| Unusable::new(cause.into(), format!("cannot make {file:?} in the folder {folder:?}")))
        }
        (outcome, _) => outcome.map_err(cannot),
    }
}

fn search(program: &str, search_path: &str) -> io::Result<PathBuf> {
    let mut failure = io::Error::new(ErrorKind::NotFound, "no folder in PATH has it");
    for file in search_path.split(':').map(|folder| Path::new(folder).join(program)).filter(|file| file.is_file()) {
        match executable(&file) {
            Ok(()) => return Ok(file),
            Err(cause) => failure = cause,
        }
    }
    Err(failure)
}

fn executable(file: &Path) -> io::Result<()> {
    eaccess(file, AccessFlags::X_OK)?;
    match file.metadata()? {
        found if found.is_file() => Ok(()),
        found if found.is_dir() => Err(Errno::EISDIR.into()),
        _ => Err(Errno::EACCES.into()),
    }
}

/// What a script names after `#!`. A program that may be run but not read has none.
fn interpreter_of(file: &Path) -> Option<String> {
    let mut start = Vec::new();
    File::open(file).ok()?.take(INTERPRETER_LINE_BYTES).read_to_end(&mut start).ok()?;
    let line = start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?;
    let name = line.split(|byte| b" \t\0".contains(byte)).find(|word| !word.is_empty())?;
    String::from_utf8(name.to_vec()).ok()
}

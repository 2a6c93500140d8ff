//! Becoming the user, and then the command. Whatever a caller supplied is used only after the first.

use std::convert::Infallible;
use std::fs::{self, DirBuilder, File, OpenOptions, Permissions};
use std::io::{self, ErrorKind, PipeWriter, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, Gid, access, dup2_stderr, dup2_stdout, geteuid, setgid, setgroups, setsid, setuid};

use super::line::{Line, Progress};
use super::{Order, SCRIPT, START_TIMEOUT, fault};
use crate::model::{Launch, LaunchFault, StagedFile};
use crate::process::surroundings;

/// The exit code of a command that could not be started.
const NOT_STARTED: i32 = 127;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const DEFAULT_UMASK: u32 = 0o022;
/// They name folders that a login has, and that may go when it ends.
const TEMPORARY_VARIABLES: [&str; 2] = ["TMPDIR", "XDG_RUNTIME_DIR"];
/// The start of the path of a folder that stands in for those. It goes with the job that it was made for.
const STAND_IN: &str = "/tmp/gpufence-job-";
const COPY_STEP_BYTES: u64 = 1 << 20;
/// Copying that takes longer counts as the command's own work, since the agent cannot wait for it.
const LONGEST_STAGING: Duration = START_TIMEOUT.checked_div(2).unwrap();

/// In the supervisor's child.
pub(super) fn become_command(order: &Order, default_workdir: &Path, pipes: [PipeWriter; 2], mut supervisor: Line) -> ! {
    let Err(fault) = exec(order, default_workdir, pipes, &mut supervisor);
    supervisor.tell(&Progress::Failed(fault));
    std::process::exit(NOT_STARTED)
}

fn exec(
    order: &Order,
    default_workdir: &Path,
    [stdout, stderr]: [PipeWriter; 2],
    supervisor: &mut Line,
) -> Result<Infallible, LaunchFault> {
    let (user, launch, began) = (&order.account, &order.launch, Instant::now());
    dup2_stdout(stdout).and(dup2_stderr(stderr)).map_err(fault::of_host)?;
    become_user(order).with_context(|| format!("cannot switch to the user {}", user.name)).map_err(fault::of_host)?;
    supervisor.die_with_supervisor().map_err(fault::of_host)?;

    let default_workdir = if order.is_dry_run { Path::new("/") } else { default_workdir };
    let workdir = launch.workdir.as_ref().map_or(default_workdir, Path::new);
    supervisor.begin(format!("enter {}", workdir.display()));
    std::env::set_current_dir(workdir)
        .with_context(|| format!("{} cannot enter {}", user.name, workdir.display()))
        .map_err(|error| fault::of_path(error, launch.paths_checked))?;
    if let Some(path) = &launch.required_file {
        supervisor.begin(format!("find {path:?}"));
        fs::metadata(path)
            .with_context(|| format!("{} cannot find {path:?}", user.name))
            .map_err(|error| fault::of_path(error, true))?;
    }
    if order.is_dry_run {
        check_paths(order, supervisor)?;
        supervisor.tell(&Progress::Ready);
        std::process::exit(0);
    }
    for (name, source) in &launch.files {
        supervisor.begin(format!("put {name:?} into the working folder"));
        let on_progress = || {
            if began.elapsed() > LONGEST_STAGING { supervisor.await_mark(&Progress::StillStaging) } else { Ok(()) }
        };
        stage(Path::new(name), source, on_progress)
            .with_context(|| format!("{} cannot put {name:?} into the working folder", user.name))
            .map_err(|error| fault::of_path(error, false))?;
    }
    let open = |path: &String| {
        supervisor.begin(format!("open {path:?}"));
        open_output(path, launch).map_err(|error| output_fault(error, path, order))
    };
    let [output, error] = [launch.output.as_ref().map(open).transpose()?, launch.error.as_ref().map(open).transpose()?];
    output.as_ref().map_or(Ok(()), dup2_stdout).map_err(fault::of_host)?;
    error.as_ref().or(output.as_ref()).map_or(Ok(()), dup2_stderr).map_err(fault::of_host)?;
    let mut command = Command::new(&launch.command[0]);
    command
        .args(&launch.command[1..])
        .env_clear()
        .env("PATH", DEFAULT_PATH)
        .envs([("USER", &user.name), ("LOGNAME", &user.name)])
        .envs([("HOME", &user.home), ("SHELL", &user.shell)])
        .envs(&launch.env)
        .envs(&order.allocation_env);
    if launch.script.is_some() {
        command.env("GPUFENCE_SCRIPT", order.folder.join(SCRIPT)).env("GPUFENCE_SCRIPT_FOLDER", default_workdir);
    }
    if launch.paths_checked || order.login.is_some() {
        replace_temporary_folders(&mut command, launch, supervisor).map_err(fault::of_host)?;
    }

    find_program(launch, supervisor)?;
    supervisor.await_mark(&Progress::Ready).map_err(fault::of_host)?;
    surroundings::set_limits(&launch.soft_limits, order.login.as_ref()).map_err(fault::of_host)?;
    Err(exec_fault(command.exec(), launch))
}

/// With what a login would give it, in place of what the agent has.
fn become_user(order: &Order) -> Result<()> {
    let user = &order.account;
    if geteuid().is_root() {
        let (gid, groups) = match order.login.as_ref().and_then(|login| login.groups.as_ref()) {
            Some(groups) => (groups.primary, &groups.supplementary),
            None => (user.gid, &user.groups),
        };
        setgroups(&Vec::from_iter(groups.iter().copied().map(Gid::from_raw)))?;
        setgid(gid.into())?;
    }
    setuid(user.uid.into())?;
    setsid()?;
    SigSet::empty().thread_set_mask()?;
    umask(Mode::from_bits_truncate(order.launch.umask.unwrap_or(DEFAULT_UMASK)));
    Ok(())
}

fn open_output(path: &str, launch: &Launch) -> io::Result<File> {
    if launch.make_folders {
        fs::create_dir_all(folder_of(path))?;
    }
    // Opening a FIFO would otherwise wait for a reader.
    let file = OpenOptions::new()
        .write(true)
        .truncate(launch.truncate)
        .create(true)
        .custom_flags(libc::O_APPEND | libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path)?;
    fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
    Ok(file)
}

fn folder_of(file: &str) -> PathBuf {
    Path::new(".").join(file).with_file_name("")
}

fn output_fault(error: io::Error, path: &str, order: &Order) -> LaunchFault {
    let launch = &order.launch;
    let was_usable = launch.paths_checked && !launch.output_is_to_come;
    // Without its mount, the folder would have to be made in the mount point, which is root's.
    let lacks_mount = launch.make_folders && error.kind() == ErrorKind::PermissionDenied && !folder_of(path).exists();
    let error = anyhow::Error::new(error).context(format!("{} cannot write to {path:?}", order.account.name));
    if was_usable && lacks_mount { fault::of_host(error) } else { fault::of_path(error, was_usable) }
}

/// The new folder is not below the state folder: a job could fill that, and the path of a socket must be short.
fn replace_temporary_folders(command: &mut Command, launch: &Launch, supervisor: &Line) -> Result<()> {
    let mut gone = Vec::new();
    for name in TEMPORARY_VARIABLES {
        let Some(folder) = launch.env.get(name).filter(|folder| folder.starts_with('/')) else { continue };
        supervisor.begin(format!("find {folder}, its {name},"));
        if folder.starts_with(STAND_IN) || !Path::new(folder).is_dir() {
            gone.push(name);
        }
    }
    if gone.is_empty() {
        return Ok(());
    }
    let folder = PathBuf::from(format!("{STAND_IN}{:016x}", getrandom::u64()?));
    let made = DirBuilder::new().mode(0o700).create(&folder);
    made.and_then(|()| fs::set_permissions(&folder, Permissions::from_mode(0o700)))
        .with_context(|| format!("cannot make a folder in /tmp in place of its {}", gone[0]))?;
    command.envs(gone.into_iter().map(|name| (name, &folder)));
    supervisor.tell(&Progress::MadeTemporary(folder));
    Ok(())
}

/// Meets the faults that opening the output and `exec` would, with the same words.
fn check_paths(order: &Order, supervisor: &Line) -> Result<(), LaunchFault> {
    let launch = &order.launch;
    for path in launch.output.iter().chain(&launch.error) {
        supervisor.begin(format!("open {path:?}"));
        let folder = folder_of(path);
        let nearest = folder.ancestors().find(|it| !launch.make_folders || it.exists()).unwrap_or(&folder);
        let target = if Path::new(path).exists() { Path::new(path) } else { nearest };
        access(target, AccessFlags::W_OK).map_err(|error| output_fault(error.into(), path, order))?;
    }
    find_program(launch, supervisor)
}

/// Meets the commonest faults of `exec` before there is a mark to take back.
fn find_program(launch: &Launch, supervisor: &Line) -> Result<(), LaunchFault> {
    let program = &launch.command[0];
    supervisor.begin(format!("load {program:?}"));
    let found = if program.contains('/') {
        fs::metadata(program).map(drop)
    } else if has_program(launch) {
        Ok(())
    } else {
        Err(io::Error::from_raw_os_error(libc::ENOENT))
    };
    found.map_err(|error| exec_fault(error, launch))
}

fn has_program(launch: &Launch) -> bool {
    let program = &launch.command[0];
    let folders = if program.contains('/') { "" } else { launch.env.get("PATH").map_or(DEFAULT_PATH, String::as_str) };
    folders.split(':').any(|folder| Path::new(folder).join(program).is_file())
}

/// `exec` says "no such file" also of a program that is there, if its interpreter is not. Waiting cures none of those.
fn exec_fault(error: io::Error, launch: &Launch) -> LaunchFault {
    let (program, is_there) = (&launch.command[0], has_program(launch));
    if is_there && error.kind() == ErrorKind::NotFound {
        let hint = "look at its #! line, which must not end with CRLF";
        return LaunchFault::Command(format!("cannot run {program:?}: its interpreter is missing; {hint}"));
    }
    fault::of_path(
        anyhow::Error::new(error).context(format!("cannot run {program:?}")),
        launch.paths_checked && !launch.program_is_to_come,
    )
}

fn stage(target: &Path, source: &StagedFile, mut on_progress: impl FnMut() -> Result<()>) -> Result<()> {
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let path = match source {
        StagedFile::Content(content) => return Ok(fs::write(target, content)?),
        StagedFile::Path(path) => path,
    };
    // Opening a FIFO would otherwise wait for a writer.
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let from = opened.with_context(|| format!("cannot read {path:?}"))?;
    let original = from.metadata()?;
    ensure!(original.is_file(), "{path:?} is not a regular file");
    // Copying a file onto itself would empty it.
    if !fs::metadata(target).is_ok_and(|there| (there.dev(), there.ino()) == (original.dev(), original.ino())) {
        let mut to = OpenOptions::new()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(original.mode() & 0o777 | 0o200)
            .open(target)?;
        while io::copy(&mut (&from).take(COPY_STEP_BYTES), &mut to)? > 0 {
            on_progress()?;
        }
    }
    Ok(())
}

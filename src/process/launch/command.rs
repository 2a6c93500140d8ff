//! Becoming the user, and then the command. Whatever a caller supplied is used only after the first.

use std::convert::Infallible;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, dup2_stderr, dup2_stdout, geteuid, setgid, setgroups, setsid, setuid};

use super::{OPEN_FILES, Order};
use crate::model::StagedFile;

pub(super) fn exec(order: &Order, default_workdir: &Path) -> Result<Infallible> {
    let user = &order.account;
    if geteuid().is_root() {
        setgroups(&Vec::from_iter(user.groups.iter().copied().map(Gid::from_raw)))?;
        setgid(user.gid.into())?;
    }
    setuid(user.uid.into()).with_context(|| format!("cannot switch to the user {}", user.name))?;
    // What a login would give it, in place of what the agent has.
    setsid()?;
    SigSet::empty().thread_set_mask()?;
    umask(Mode::from_bits_truncate(0o022));
    // Unlike a login, it gets limits that suit NCCL, as far as the agent's hard limits go.
    for (resource, wanted) in [(Resource::RLIMIT_NOFILE, OPEN_FILES), (Resource::RLIMIT_MEMLOCK, RLIM_INFINITY)] {
        let (_, most) = getrlimit(resource)?;
        setrlimit(resource, most.min(wanted), most)?;
    }

    let launch = &order.launch;
    let workdir = launch.workdir.as_ref().map_or(default_workdir, Path::new);
    std::env::set_current_dir(workdir).with_context(|| format!("{} cannot enter {}", user.name, workdir.display()))?;
    for (name, source) in &launch.files {
        stage(Path::new(name), source)
            .with_context(|| format!("{} cannot put {name:?} into the working folder", user.name))?;
    }
    if let Some(path) = &launch.output {
        // Opening a FIFO would otherwise wait for a reader.
        let opened =
            OpenOptions::new().append(true).create(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
        let file = opened.with_context(|| format!("{} cannot write to {path:?}", user.name))?;
        fcntl(&file, FcntlArg::F_SETFL(OFlag::O_APPEND))?;
        dup2_stdout(&file).and(dup2_stderr(&file))?;
    }
    let error = Command::new(&launch.command[0])
        .args(&launch.command[1..])
        .env_clear()
        .env("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
        .envs([("USER", &user.name), ("LOGNAME", &user.name)])
        .envs([("HOME", &user.home), ("SHELL", &user.shell)])
        .envs(&launch.env)
        .envs(&order.allocation_env)
        .exec();
    Err(error).with_context(|| format!("cannot run {:?}", launch.command[0]))
}

fn stage(target: &Path, source: &StagedFile) -> Result<()> {
    target.parent().map_or(Ok(()), fs::create_dir_all)?;
    let path = match source {
        StagedFile::Content(content) => return Ok(fs::write(target, content)?),
        StagedFile::Path(path) => path,
    };
    // Opening a FIFO would otherwise wait for a writer.
    let opened = OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    let mut from = opened.with_context(|| format!("cannot read {path:?}"))?;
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
        io::copy(&mut from, &mut to)?;
    }
    Ok(())
}

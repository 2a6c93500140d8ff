//! `serve --simulate`: settings that need no set-up, and stay out of a real agent's way.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;

use super::output;
use crate::config::Config;

const ROOTS_FOLDER: &str = "/run/gpufence-sim";
const SOCKET: &str = "api.sock";

/// Where a simulated agent may be listening: this user's, then root's.
pub(super) fn sockets() -> Vec<PathBuf> {
    let own = Some(folder()).filter(|folder| is_own(folder));
    own.into_iter().chain([ROOTS_FOLDER.into()]).map(|folder| folder.join(SOCKET)).collect()
}

/// Fills in whatever the settings leave open.
pub(super) fn adapt(settings: &mut Config, count: u32) -> Result<()> {
    let folder = folder();
    let own = |name: &str| -> Result<PathBuf> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(&folder)
            .with_context(|| format!("cannot make {}", folder.display()))?;
        ensure!(is_own(&folder), "{} belongs to another user", folder.display());
        Ok(folder.join(name))
    };
    settings.gpus.simulate = Some(count);
    settings.cgroups.hierarchy.get_or_insert("gpufence-sim".parse()?);
    if settings.state_dir.is_none() {
        settings.state_dir = Some(own("state")?);
    }
    if settings.api.socket.is_none() {
        settings.api.socket = Some(own(SOCKET)?);
    }
    if settings.cgroups.mtab.is_none() && !geteuid().is_root() {
        let mut table = String::new();
        for controller in ["devices", "cpu", "memory"] {
            let mount = own("cgroup")?.join(controller);
            fs::create_dir_all(&mount)?;
            let escaped = mount.to_string_lossy().replace('\\', "\\134").replace(' ', "\\040");
            table += &format!("none {escaped} cgroup rw,{controller} 0 0\n");
        }
        fs::write(settings.cgroups.mtab.insert(own("mtab")?), table)?;
    }
    Ok(())
}

pub(super) fn suggest(count: u32, socket: &Path, enforcing: bool) -> Result<()> {
    let program = std::env::args().next().unwrap_or_else(|| "gpufence".into());
    let flag = if sockets().iter().any(|known| known == socket) {
        String::new()
    } else {
        format!(" --agent {}", socket.display())
    };
    let fences = if enforcing { "real fences" } else { "mock fences (as root they are real)" };
    output::line(format_args!("gpufence is serving {count} simulated GPUs with {fences}. In another terminal, try:"))?;
    for command in
        ["status", "run -- printenv CUDA_VISIBLE_DEVICES", "allocate --id demo", "verify demo", "release demo"]
    {
        output::line(format_args!("  {program}{flag} {command}"))?;
    }
    output::line(format_args!("  curl --unix-socket {} http://localhost/v1/node", socket.display()))
}

fn folder() -> PathBuf {
    if geteuid().is_root() {
        return ROOTS_FOLDER.into();
    }
    // `su` leaves the variable pointing at somebody else's folder.
    match std::env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from).filter(|folder| is_own(folder)) {
        Some(runtime) => runtime.join("gpufence-sim"),
        None => std::env::temp_dir().join(format!("gpufence-sim-{}", geteuid())),
    }
}

fn is_own(folder: &Path) -> bool {
    fs::symlink_metadata(folder).is_ok_and(|metadata| metadata.is_dir() && metadata.uid() == geteuid().as_raw())
}

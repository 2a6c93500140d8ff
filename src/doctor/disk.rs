//! Whether the disk of the state folder has room for the store and for jobs' logs.

use std::path::absolute;

use anyhow::{Context, Result};
use nix::sys::statvfs::statvfs;

use super::Findings;
use crate::config::Config;
use crate::model::words;
use crate::process::launch::{self, log};

const MAKE_ROOM: &str = "make room there, or set state_dir to a folder on another disk";

pub(super) fn check(findings: &mut Findings, settings: &Config) {
    if let Err(error) = measure(findings, settings) {
        findings.fail("disk", error, MAKE_ROOM);
    }
}

fn measure(findings: &mut Findings, settings: &Config) -> Result<()> {
    let state_dir = absolute(settings.state_dir())?;
    // The agent makes the folder at its first start.
    let folder = state_dir.ancestors().find(|folder| folder.exists()).context("there is no root folder")?;
    launch::check_room(folder)?;
    let disk = statvfs(folder).with_context(|| format!("cannot look at {}", folder.display()))?;
    let (size, free) = (disk.blocks() * disk.fragment_size(), disk.blocks_available() * disk.fragment_size());
    if size == 0 {
        findings.ok("disk", format_args!("the disk of {} has no limit", state_dir.display()));
        return Ok(());
    }
    let in_words = |bytes: u64| words::size(bytes >> 20);
    let state = format!("the disk of {} has {} free", state_dir.display(), in_words(free));
    let kept = log::bytes_kept_free(size);
    let (for_logs, whose) = room_for_logs(settings, size);
    if free < kept {
        let detail = format!("{state}; below {} jobs' output is dropped, and soon jobs are refused", in_words(kept));
        findings.fail("disk", detail, MAKE_ROOM);
    } else if free < kept + for_logs {
        let detail =
            format!("{state}; the store keeps {}, and {whose} may take {}", in_words(kept), in_words(for_logs));
        findings.warn("disk", detail, &format!("{MAKE_ROOM}, or lower launch.max_user_mib"));
    } else {
        findings.ok("disk", state);
    }
    Ok(())
}

/// What should fit, and a name for it. A user's default budget grows with the disk, so a large disk need not have it free.
fn room_for_logs(settings: &Config, disk_bytes: u64) -> (u64, &'static str) {
    let launch = &settings.launch;
    match launch.max_user_mib {
        _ if launch.enabled == Some(false) => (0, "logs"),
        Some(mib) => (u64::from(mib.get()) << 20, "one user's logs"),
        None => (((2 * u64::from(launch.max_log_mib)) << 20).min(disk_bytes / 10), "one job's logs"),
    }
}

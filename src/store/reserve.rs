//! Room on the disk for changes to jobs and their ends, so that a cancel is stored even when others have filled the disk.

use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use nix::fcntl::posix_fallocate;
use nix::sys::statvfs::statvfs;

use super::file::is_disk_full;

const FILE: &str = "reserve";
/// Or a twentieth of a small disk.
const MOST_BYTES: u64 = 1 << 20;
/// Less than a cancel writes, since other saves take what it leaves.
const FIRST_BYTES: u64 = 8 << 10;

/// A file that does nothing but take that room.
#[derive(Clone)]
pub(super) struct Reserve {
    state_dir: PathBuf,
}

impl Reserve {
    pub(super) fn new(state_dir: &Path) -> Self {
        Self { state_dir: state_dir.to_owned() }
    }

    /// Takes the room, unless it has it or the disk is short of room itself.
    pub(super) fn fill(&self) -> Result<()> {
        let (disk, path) = (statvfs(&self.state_dir)?, self.state_dir.join(FILE));
        let (size, free) = (disk.blocks() * disk.fragment_size(), disk.blocks_free() * disk.fragment_size());
        let wanted = MOST_BYTES.min(size / 20);
        if free > 2 * wanted && fs::metadata(&path).map_or(0, |file| file.len()) < wanted {
            let file = OpenOptions::new().write(true).create(true).truncate(false).mode(0o600).open(path)?;
            posix_fallocate(&file, 0, wanted.try_into()?)?;
        }
        Ok(())
    }

    /// Repeats a write for as long as it finds the disk full, and gives the disk twice as much each time.
    pub(super) fn use_for(&self, mut write: impl FnMut() -> Result<()>) -> Result<()> {
        let mut bytes = FIRST_BYTES;
        loop {
            match write() {
                Err(error) if is_disk_full(&error) && self.free(bytes) => bytes *= 2,
                result => return result,
            }
        }
    }

    /// False if nothing is left.
    fn free(&self, bytes: u64) -> bool {
        let Ok(file) = OpenOptions::new().write(true).open(self.state_dir.join(FILE)) else { return false };
        let left = file.metadata().map_or(0, |file| file.len());
        left > 0 && file.set_len(left.saturating_sub(bytes)).is_ok()
    }
}

//! Unpacking a report, which comes from somebody else.

use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path};

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use tar::EntryType;

/// Unpacked. That of a host with 64 GPUs has a twentieth of this.
const LARGEST_MIB: u64 = 128;

/// Replaces `folder` with the report's files.
pub(crate) fn unpack(file: &Path, folder: &Path) -> Result<()> {
    let unpacked = || -> Result<()> {
        let mut bytes = Vec::new();
        let read = GzDecoder::new(File::open(file)?).take((LARGEST_MIB << 20) + 1).read_to_end(&mut bytes);
        read.context("it is not a whole .tar.gz file")?;
        ensure!(bytes.len() as u64 <= LARGEST_MIB << 20, "unpacked, it has more than {LARGEST_MIB} MiB");
        if folder.exists() {
            fs::remove_dir_all(folder)?;
        }
        fs::create_dir_all(folder)?;
        for entry in tar::Archive::new(bytes.as_slice()).entries()? {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            let is_safe = match entry.header().entry_type() {
                EntryType::Regular | EntryType::Directory => true,
                EntryType::Symlink => entry.link_name()?.is_some_and(|target| stays_inside(&path, &target)),
                _ => false,
            };
            let is_below_link = path.ancestors().any(|above| folder.join(above).is_symlink());
            ensure!(is_safe && !is_below_link && entry.unpack_in(folder)?, "{} has no place in one", path.display());
        }
        ensure!(folder.join("proc").is_dir(), "it has no proc/");
        Ok(())
    };
    unpacked().with_context(|| format!("cannot use {} as a report of `gpufence doctor --report`", file.display()))
}

/// A report's links go up, no further than its root, and then only down.
fn stays_inside(link: &Path, target: &Path) -> bool {
    let is_name = |part: Component| matches!(part, Component::Normal(_));
    let ups = target.components().take_while(|part| *part == Component::ParentDir).count();
    ups < link.components().filter(|part| is_name(*part)).count() && target.components().skip(ups).all(is_name)
}

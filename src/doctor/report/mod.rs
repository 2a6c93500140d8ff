//! A report: one `.tar.gz` with what discovery read and what NVML answered. Unpacked, it is a `gpus.host_root`.

mod scrub;
mod tree;
mod unpack;

use std::fs::File;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;

use crate::config::Gpus;
use crate::gpu::{ANSWERS_FILE, Hardware};
use crate::model::Discovery;
use scrub::Scrubber;
use tree::{Entry, Tree};
pub(crate) use unpack::unpack;

/// Returns what discovery found. It overwrites no file.
pub(crate) fn write(settings: &Gpus, file: &Path) -> Result<Discovery> {
    let capture = Hardware::new(settings)?.capture();
    let mut tree = Tree::new(&capture.root);
    capture.patterns.iter().try_for_each(|(folder, pattern)| tree.add_matches(folder, pattern))?;
    let meminfo = capture.memory_mib.map(|mib| format!("MemTotal: {} kB\n", mib << 10));
    tree.entries.extend(meminfo.map(|text| ("proc/meminfo".into(), Entry::File(text))));
    if !capture.nvml.is_empty() {
        tree.entries.insert(ANSWERS_FILE.into(), Entry::File(serde_json::to_string_pretty(&capture.nvml)? + "\n"));
    }
    let archive = pack(tree)?;
    let written = File::create_new(file).and_then(|mut output| output.write_all(&archive));
    written.with_context(|| format!("cannot write the report to {}", file.display()))?;
    Ok(capture.discovery)
}

/// No entry has an owner or a time.
fn pack(tree: Tree) -> Result<Vec<u8>> {
    let (mut archive, mut scrubber) =
        (tar::Builder::new(GzEncoder::new(Vec::new(), Compression::best())), Scrubber::new());
    for (path, entry) in tree.entries {
        let (kind, mode, text) = match &entry {
            Entry::Folder => (tar::EntryType::Directory, 0o755, String::new()),
            Entry::Link(_) => (tar::EntryType::Symlink, 0o777, String::new()),
            Entry::File(text) => (tar::EntryType::Regular, 0o644, scrubber.file(&path, text)),
        };
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(text.len() as u64);
        header.set_uid(0);
        header.set_gid(0);
        let path = scrubber.path(&path);
        match entry {
            Entry::Link(target) => archive.append_link(&mut header, path, scrubber.path(&target))?,
            Entry::Folder | Entry::File(_) => archive.append_data(&mut header, path, text.as_bytes())?,
        }
    }
    Ok(archive.into_inner()?.finish()?)
}

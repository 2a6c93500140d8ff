//! A copy of some files below a root, with the folders and links that lead to them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::Result;

const LONGEST_FILE: u64 = 1 << 20;

pub(super) enum Entry {
    Folder,
    Link(PathBuf),
    File(String),
}

pub(super) struct Tree {
    root: PathBuf,
    /// By their paths from the root, so each comes after its folder.
    pub entries: BTreeMap<PathBuf, Entry>,
}

impl Tree {
    pub(super) fn new(root: &Path) -> Self {
        Self { root: root.to_owned(), entries: BTreeMap::new() }
    }

    pub(super) fn add_matches(&mut self, folder: &Path, pattern: &str) -> Result<()> {
        let folder = glob::Pattern::escape(&folder.to_string_lossy());
        for path in glob::glob(&format!("{}/{pattern}", folder.trim_end_matches('/')))?.flatten() {
            self.add(&path);
        }
        Ok(())
    }

    /// Adds each step of a path. Returns where it leads, unless that is nowhere or outside the root.
    fn add(&mut self, path: &Path) -> Option<PathBuf> {
        let mut reached = PathBuf::new();
        for name in path.strip_prefix(&self.root).ok()? {
            let (step, on_host) = (reached.join(name), self.root.join(&reached).join(name));
            let kind = fs::symlink_metadata(&on_host).ok()?.file_type();
            if kind.is_symlink() {
                let target = self.add(&on_host.canonicalize().ok()?)?;
                let to_root: PathBuf = reached.iter().map(|_| "..").collect();
                self.entries.insert(step, Entry::Link(to_root.join(&target)));
                reached = target;
                continue;
            }
            if !self.entries.contains_key(&step) {
                // Of a device node, it matters only that it is there.
                let text = || if kind.is_file() { read(&on_host) } else { Some(String::new()) };
                self.entries.insert(step.clone(), if kind.is_dir() { Entry::Folder } else { Entry::File(text()?) });
            }
            reached = step;
        }
        Some(reached)
    }
}

fn read(file: &Path) -> Option<String> {
    let mut bytes = Vec::new();
    File::open(file).and_then(|file| file.take(LONGEST_FILE).read_to_end(&mut bytes)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

//! Takes out of a report whatever could tell whose host it is. Equal values stay equal.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use regex_lite::{Captures, Regex};

/// Above any pid that Linux gives, so that a report's processes are nobody's on another host.
const FIRST_PID: usize = 5_000_000;

pub(super) struct Scrubber {
    uuid: Regex,
    /// AMD's serial numbers of a GPU and of its XGMI hive, and NVML's pids.
    number: Regex,
    /// A line of an NVIDIA card's `information` that is known to tell of the model and the slot only.
    harmless_line: Regex,
    version: Regex,
    /// Each real value, and its place in the order of first sight.
    seen: BTreeMap<String, usize>,
}

impl Scrubber {
    pub(super) fn new() -> Self {
        let regex = |pattern: &str| Regex::new(pattern).expect("a valid pattern");
        let fields = "Model|IRQ|GPU UUID|Video BIOS|Bus Type|DMA Size|DMA Mask|Bus Location|Device Minor|GPU Firmware";
        Self {
            uuid: regex("(?i)[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"),
            number: regex(r#"(?i)(unique_id\s+|hive_id\s+|"pid": )([1-9][0-9]*)"#),
            harmless_line: regex(&format!(r"(?i)^\s*({fields}|GPU Excluded|Blacklisted)\s*:")),
            version: regex(r"\b[0-9]+(\.[0-9]+)+\b"),
            seen: BTreeMap::new(),
        }
    }

    /// A virtual machine's bus has UUIDs in its folders' names.
    pub(super) fn path(&mut self, path: &Path) -> PathBuf {
        self.uuids(&path.to_string_lossy()).into()
    }

    pub(super) fn file(&mut self, path: &Path, text: &str) -> String {
        let version = self.version.find(text).map_or("", |found| found.as_str());
        // A kernel or a driver that was built on the host can have the names of its builder and the host.
        let text = match path.file_name().and_then(|name| name.to_str()) {
            Some("version") => format!("NVRM version: NVIDIA UNIX Kernel Module  {version}\n"),
            Some("osrelease") => {
                format!("{version}{}\n", if text.to_lowercase().contains("wsl2") { "-WSL2" } else { "" })
            }
            Some("information") => {
                text.split_inclusive('\n').filter(|line| self.harmless_line.is_match(line)).collect()
            }
            _ => text.to_owned(),
        };
        let seen = &mut self.seen;
        let text = self.number.replace_all(&text, |found: &Captures| {
            let first = if found[1].contains("pid") { FIRST_PID } else { 0 };
            format!("{}{}", &found[1], first + place(seen, &found[0]))
        });
        self.uuids(&text)
    }

    fn uuids(&mut self, text: &str) -> String {
        let seen = &mut self.seen;
        let invent = |found: &Captures| format!("{:08x}-0000-4000-8000-000000000000", place(seen, &found[0]));
        self.uuid.replace_all(text, invent).into_owned()
    }
}

/// From 1.
fn place(seen: &mut BTreeMap<String, usize>, value: &str) -> usize {
    let next = seen.len() + 1;
    *seen.entry(value.to_lowercase()).or_insert(next)
}

//! The list of hosts: one agent a line, as `--agent` takes it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::model::text;

const OWN_FILE: &str = ".config/gpufence/hosts";
const SYSTEM_FILE: &str = "/etc/gpufence/hosts";
const MAX_BYTES: usize = 1 << 20;

pub(in crate::cli) const HOW_TO_LIST: &str =
    "write one agent a line, as in ssh://gpu-01, into ~/.config/gpufence/hosts or the file in GPUFENCE_HOSTS";

/// The agents in the first file that is there. With no file there are none.
pub(in crate::cli) fn listed() -> Result<Vec<String>> {
    let named = std::env::var_os("GPUFENCE_HOSTS").filter(|name| !name.is_empty()).map(PathBuf::from);
    let mut usual = std::env::home_dir().map(|home| home.join(OWN_FILE)).into_iter().chain([SYSTEM_FILE.into()]);
    // A file that cannot be looked at may well be there, and so is not passed over.
    let is_absent = |file: &Path| {
        file.symlink_metadata()
            .is_err_and(|error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory))
    };
    let Some(file) = named.or_else(|| usual.find(|file| !is_absent(file))) else { return Ok(Vec::new()) };
    read(&file).with_context(|| format!("cannot read the list of hosts, {}", file.display()))
}

fn read(file: &Path) -> Result<Vec<String>> {
    let mut saved = Vec::new();
    File::open(file)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut saved)?;
    ensure!(saved.len() <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    Ok(addresses(&saved))
}

fn addresses(saved: &[u8]) -> Vec<String> {
    let (text, mut seen) = (text::decode(saved), HashSet::new());
    // Files that have been joined have a byte order mark in the middle.
    let is_blank = |c: char| c.is_whitespace() || c == '\u{feff}';
    let lines = text.split(['\n', '\r']).map(|line| line.split('#').next().unwrap_or_default().trim_matches(is_blank));
    lines.filter(|line| !line.is_empty() && seen.insert(*line)).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_reads_the_same_however_it_was_saved() {
        let untidy = "\u{feff}# the lab\r\n\r\n ssh://a\t# new\r\n\u{feff}/run/b c.sock \rssh://a\n#ssh://d";
        let wide = Vec::from_iter(untidy.encode_utf16().flat_map(u16::to_le_bytes));
        for saved in ["ssh://a\n/run/b c.sock\n".as_bytes(), untidy.as_bytes(), &wide] {
            assert_eq!(addresses(saved), ["ssh://a", "/run/b c.sock"]);
        }
    }

    #[test]
    fn a_file_without_an_end_is_refused() {
        assert_eq!(read(Path::new("/dev/zero")).unwrap_err().to_string(), "it is larger than 1 MiB");
    }
}

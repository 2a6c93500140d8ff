//! A launched command's two logs.
//!
//! A log is one file, `stdout` or `stderr`, until it reaches its cap or its owner's budget. Then it keeps its start
//! in that file, and its end in *pieces* such as `stdout.1048576`, of which the oldest is dropped as the newest grows.
//! The number is the offset of the piece's first byte in all that the command has written.
//!
//! The supervisor and the agent both append to the newest file, and lock the folder while that may change.

mod budget;
mod reader;
mod writer;

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::model::Stream;
pub(crate) use budget::bytes_kept_free;
pub(super) use budget::{Budget, give_back};
pub(crate) use budget::{count, note_all_counted, uncounted};
pub(crate) use reader::Reader;
pub(super) use writer::Writer;

/// The agent's latest line, after its offset in `stderr`. It is shown even once that part has been dropped.
const LAST_WORDS: &str = "last-words";
/// The mark that the logs have made room for newer ones.
const REMOVED: &str = "logs-removed";

#[derive(Clone, Copy, Debug, PartialEq)]
struct Piece {
    start: u64,
    bytes: u64,
}

impl Piece {
    fn end(self) -> u64 {
        self.start + self.bytes
    }
}

fn name_of(stream: Stream) -> &'static str {
    match stream {
        Stream::Stdout => "stdout",
        Stream::Stderr => "stderr",
    }
}

fn path_of(folder: &Path, stream: Stream, start: u64) -> PathBuf {
    folder.join(if start == 0 { name_of(stream).to_owned() } else { format!("{}.{start}", name_of(stream)) })
}

fn open_to_append(file: &Path) -> io::Result<File> {
    OpenOptions::new().append(true).create(true).mode(0o600).open(file)
}

/// A log's files, the first one included, in their order.
fn pieces(folder: &Path, stream: Stream) -> io::Result<Vec<Piece>> {
    let mut pieces = Vec::new();
    for entry in fs::read_dir(folder)? {
        let (name, size) = entry.map(|entry| (entry.file_name(), entry.metadata().map(|it| it.len())))?;
        let start = match name.to_str().and_then(|name| name.strip_prefix(name_of(stream))) {
            Some("") => Some(0),
            rest => rest.and_then(|rest| rest.strip_prefix('.')?.parse().ok()),
        };
        match (start, size) {
            (Some(start), Ok(bytes)) => pieces.push(Piece { start, bytes }),
            (Some(_), Err(error)) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    pieces.sort_by_key(|piece| piece.start);
    Ok(pieces)
}

/// Adds a line of gpufence's own to the end of `stderr`.
pub(crate) fn add_line(folder: &Path, line: &str) -> io::Result<()> {
    let _lock = super::lock_folder(folder)?;
    let newest = pieces(folder, Stream::Stderr)?.pop().unwrap_or(Piece { start: 0, bytes: 0 });
    open_to_append(&path_of(folder, Stream::Stderr, newest.start))?.write_all(line.as_bytes())?;
    let mut last_words = open_to_append(&folder.join(LAST_WORDS))?;
    last_words.set_len(0)?;
    last_words.write_all(format!("{} {line}", newest.end()).as_bytes())
}

/// Whether the logs have made room for newer ones of the same user.
pub(crate) fn were_removed(folder: &Path) -> bool {
    folder.join(REMOVED).exists()
}

/// For the logs of a command that has ended.
fn remove(folder: &Path) -> io::Result<()> {
    for stream in [Stream::Stdout, Stream::Stderr] {
        for piece in pieces(folder, stream)? {
            fs::remove_file(path_of(folder, stream, piece.start))?;
        }
    }
    File::create(folder.join(REMOVED)).map(drop)
}

#[cfg(test)]
mod tests;

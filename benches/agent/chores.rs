//! What a grant and a release must do beside the bare calls, each in a plain form.

use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::Connection;

use crate::line::Line;
use crate::support::Host;

/// About the size of a record, a label and a spec.
const BYTES: [u8; 800] = [b'x'; 800];

pub struct Chores {
    /// One table without an index, so that a commit writes few pages.
    store: Connection,
    spec: PathBuf,
}

impl Chores {
    pub fn new(host: &Host) -> Self {
        let store = Connection::open(host.dir.join("bare.db")).unwrap();
        store.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; CREATE TABLE t (record)").unwrap();
        Self { store, spec: "/run/bare.json".into() }
    }

    /// Two empty requests, the read-back, a label, two commits, and a spec that comes and goes.
    pub fn run(&self, line: &mut Line, fenced: &Path) {
        fs::read(fenced.join("devices.list")).unwrap();
        xattr::set(fenced, "trusted.bare", &BYTES).unwrap();
        fs::write(self.spec.with_extension("tmp"), BYTES).unwrap();
        fs::rename(self.spec.with_extension("tmp"), &self.spec).unwrap();
        for _ in 0..2 {
            self.store.prepare_cached("INSERT INTO t VALUES (?1)").unwrap().execute([BYTES]).unwrap();
            line.call(200, "GET", "/healthz", "");
        }
        fs::remove_file(&self.spec).unwrap();
    }
}

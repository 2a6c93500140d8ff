//! The spec files, one for each active allocation.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::integrations::host::Nodes;
use crate::wire::{Allocation, AllocationId, DeviceNumber};

/// Longer than the hook waits for an agent that is recovering.
const HOOK_TIMEOUT_SECONDS: u32 = 120;

/// One agent's specs, in a folder that it shares with other vendors and other agents.
pub(crate) struct Specs {
    folder: PathBuf,
    /// What the names of this agent's files start with.
    prefix: String,
    program: PathBuf,
    socket: PathBuf,
    nodes: Nodes,
    written: HashMap<AllocationId, (PathBuf, String)>,
}

impl Specs {
    /// The hooks will run this program, and reach the agent at `socket`.
    pub(crate) fn new(folder: &Path, kind: &str, socket: &Path) -> Result<Self> {
        Ok(Self {
            folder: folder.to_owned(),
            prefix: file_stem(kind, ""),
            program: std::env::current_exe().context("cannot find this program's own path")?,
            socket: std::path::absolute(socket)?,
            nodes: Nodes::default(),
            written: HashMap::new(),
        })
    }

    pub(crate) fn write(&mut self, allocation: &Allocation, shared_devices: &[DeviceNumber]) -> Result<()> {
        let Some((kind, name)) = allocation.cdi_device.as_ref().and_then(|device| device.split_once('=')) else {
            return Ok(());
        };
        let spec = json!({
            // An engine refuses a version that is newer than it knows, so this is the oldest that fits.
            "cdiVersion": if name.starts_with(|c: char| c.is_ascii_digit()) { "0.5.0" } else { "0.3.0" },
            "kind": kind,
            "devices": [{"name": name, "containerEdits": self.edits(allocation, shared_devices)}],
        });
        let (file, text) = (self.folder.join(file_stem(kind, name) + ".json"), format!("{spec:#}\n"));
        if self.written.get(&allocation.id).is_none_or(|(_, old)| *old != text) {
            // An engine reads only *.json and *.yaml, so it never sees half a spec.
            let draft = file.with_extension("tmp");
            fs::create_dir_all(&self.folder)
                .and_then(|()| fs::write(&draft, &text))
                .and_then(|()| fs::rename(&draft, &file))
                .with_context(|| format!("cannot write {}", file.display()))?;
            self.written.insert(allocation.id.clone(), (file, text));
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, id: &AllocationId) -> Result<()> {
        self.written.remove(id).map_or(Ok(()), |(file, _)| remove(&file))
    }

    /// Removes this agent's files from earlier runs.
    pub(crate) fn remove_stale(&self) -> Result<()> {
        let current: HashSet<&PathBuf> = self.written.values().map(|(file, _)| file).collect();
        let entries = unless_absent(fs::read_dir(&self.folder));
        let entries = entries.with_context(|| format!("cannot read {}", self.folder.display()))?.into_iter().flatten();
        let ours = entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(&self.prefix));
        ours.map(|entry| entry.path()).filter(|file| !current.contains(file)).try_for_each(|file| remove(&file))
    }

    fn edits(&mut self, allocation: &Allocation, shared_devices: &[DeviceNumber]) -> Value {
        let mut devices: Vec<DeviceNumber> = allocation.gpus.iter().flat_map(|gpu| gpu.devices.clone()).collect();
        if !devices.is_empty() {
            devices.extend(shared_devices);
        }
        devices.sort_unstable();
        devices.dedup();
        let node = |device: DeviceNumber| {
            // The runtime makes the node from its numbers, so the host need not have one.
            let path = self.nodes.path(device).unwrap_or_else(|| format!("/dev/char/{device}").into());
            let path = path.to_string_lossy();
            json!({"path": path, "type": "c", "major": device.major, "minor": device.minor, "fileMode": 0o666})
        };
        json!({
            "deviceNodes": devices.into_iter().map(node).collect::<Vec<_>>(),
            "env": allocation.env.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>(),
            "hooks": [{
                "hookName": "createRuntime",
                "path": self.program.to_string_lossy(),
                "args": ["gpufence", "cdi-hook", "--agent", self.socket.to_string_lossy(), allocation.id],
                "timeout": HOOK_TIMEOUT_SECONDS,
            }],
        })
    }
}

/// No kind has an underscore, so no kind's files start like another's.
fn file_stem(kind: &str, name: &str) -> String {
    format!("{}_{name}", kind.replace('/', "-"))
}

fn remove(file: &Path) -> Result<()> {
    unless_absent(fs::remove_file(file)).map(drop).with_context(|| format!("cannot remove {}", file.display()))
}

fn unless_absent<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

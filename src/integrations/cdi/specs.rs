//! The spec files, one for each active allocation.

use std::borrow::Cow;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;

use crate::integrations::host::Nodes;
use crate::wire::{Allocation, AllocationId, DeviceNumber};

/// Longer than the hook waits for an agent that is recovering.
const HOOK_TIMEOUT_SECONDS: u32 = 120;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    cdi_version: &'static str,
    kind: &'a str,
    devices: [Device<'a>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Device<'a> {
    name: &'a str,
    container_edits: Edits<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Edits<'a> {
    device_nodes: Vec<Node>,
    env: Vec<String>,
    hooks: [Hook<'a>; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Node {
    path: String,
    r#type: char,
    major: u32,
    minor: u32,
    file_mode: u32,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Hook<'a> {
    hook_name: &'static str,
    path: Cow<'a, str>,
    args: [Cow<'a, str>; 5],
    timeout: u32,
}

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

    pub(crate) fn write(&mut self, allocation: &Allocation, shared_devices: &BTreeSet<DeviceNumber>) -> Result<()> {
        let Some((kind, name)) = allocation.cdi_device.as_ref().and_then(|device| device.split_once('=')) else {
            return Ok(());
        };
        // An engine refuses a version that is newer than it knows, so this is the oldest that fits.
        let cdi_version = if name.starts_with(|c: char| c.is_ascii_digit()) { "0.5.0" } else { "0.3.0" };
        let devices = [Device { name, container_edits: self.edits(allocation, shared_devices) }];
        let text = serde_json::to_string(&Spec { cdi_version, kind, devices })?;
        let file = self.folder.join(file_stem(kind, name) + ".json");
        if self.written.get(&allocation.id).is_none_or(|(_, old)| *old != text) {
            // An engine reads only *.json and *.yaml, so it never sees half a spec.
            let draft = file.with_extension("tmp");
            fs::write(&draft, &text)
                .or_else(|_| fs::create_dir_all(&self.folder).and_then(|()| fs::write(&draft, &text)))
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

    fn edits<'a>(&'a mut self, allocation: &'a Allocation, shared_devices: &BTreeSet<DeviceNumber>) -> Edits<'a> {
        let mut devices: Vec<DeviceNumber> = allocation.gpus.iter().flat_map(|gpu| gpu.devices.clone()).collect();
        if !devices.is_empty() {
            devices.extend(shared_devices);
        }
        devices.sort_unstable();
        devices.dedup();
        let node = |(device, path): (&DeviceNumber, Option<PathBuf>)| {
            // The runtime makes the node from its numbers, so the host need not have one.
            let path = path.map_or_else(|| format!("/dev/char/{device}"), |path| path.to_string_lossy().into_owned());
            Node { path, r#type: 'c', major: device.major, minor: device.minor, file_mode: 0o666 }
        };
        let device_nodes = devices.iter().zip(self.nodes.paths(&devices)).map(node).collect();
        let (socket, id) = (self.socket.to_string_lossy(), allocation.id.as_str());
        let hook = Hook {
            hook_name: "createRuntime",
            path: self.program.to_string_lossy(),
            args: ["gpufence".into(), "cdi-hook".into(), "--agent".into(), socket, id.into()],
            timeout: HOOK_TIMEOUT_SECONDS,
        };
        let env = allocation.env.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Edits { device_nodes, env, hooks: [hook] }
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

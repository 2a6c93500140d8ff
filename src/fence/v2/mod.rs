//! Fences on cgroup v2: a BPF device program, generated for each policy.
//!
//! The programs on a cgroup and on its ancestors all have to agree, so ours narrows what others allow,
//! and theirs are never touched. The exception is an ancestor's that asks to be overridden.

mod bpf;
mod program;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, ensure};

use super::layer::subtree;
use super::{Action, DeviceFence, probe};
use crate::model::{CgroupVersion, DeviceNumber, DevicePolicy};
use bpf::{Program, ProgramId};

/// A program's name and its instructions.
type Source = (String, Vec<u8>);

/// What the kernel made of each program that has been loaded. Its hash function varies by release, and
/// JIT hardening hides instructions, so asking the kernel is the only way to recognise a program.
static LOADED: LazyLock<Mutex<HashMap<Source, ProgramId>>> = LazyLock::new(Mutex::default);
const MAX_LOADED: usize = 4096;

pub(super) struct V2 {
    /// That of this agent's programs, and of no other agent's.
    name: String,
}

impl V2 {
    pub(super) fn new(signature: &str) -> Self {
        Self { name: format!("gpufence_{signature}") }
    }

    fn ours(&self, ids: &[u32]) -> Result<Vec<Program>> {
        let found: Vec<Program> = ids.iter().filter_map(|id| bpf::find(*id).transpose()).collect::<Result<_, _>>()?;
        Ok(found.into_iter().filter(|program| program.name == self.name).collect())
    }

    fn fence(&self, cgroup: &File, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        let source = (self.name.clone(), program::generate(policy));
        let mut old = self.ours(&attached(cgroup)?)?;
        let tag = if old.is_empty() { None } else { Some(program_id(&source)?.tag) };
        let fitting = old.iter().position(|program| Some(program.program_id.tag) == tag).map(|place| old.remove(place));
        let differs = fitting.is_none() || !old.is_empty();
        if !differs || action == Action::Check {
            return Ok(differs);
        }
        // While both are attached, a device opens only if both allow it. BPF_F_REPLACE needs Linux 5.6.
        let kept = fitting.map_or_else(|| attach(cgroup, &source), Ok)?;
        old.iter().try_for_each(|program| bpf::detach(cgroup, program)).context("cannot detach a device program")?;
        let ids = attached(cgroup)?;
        ensure!(
            ids.contains(&kept.program_id.id) && !old.iter().any(|program| ids.contains(&program.program_id.id)),
            "the device program does not read back"
        );
        Ok(true)
    }
}

fn known(source: &Source) -> Option<ProgramId> {
    LOADED.lock().expect("no panic is survived").get(source).copied()
}

fn program_id(source: &Source) -> Result<ProgramId> {
    known(source).map_or_else(|| load(source).map(|program| program.program_id), Ok)
}

fn load(source: &Source) -> Result<Program> {
    let program = bpf::load(&source.1, &source.0).context("cannot load a BPF device program")?;
    let mut loaded = LOADED.lock().expect("no panic is survived");
    if loaded.len() >= MAX_LOADED {
        loaded.clear();
    }
    loaded.insert(source.clone(), program.program_id);
    Ok(program)
}

/// Loading is the dearest step of a grant, so a program that the kernel still has is used again.
fn attach(cgroup: &File, source: &Source) -> Result<Program> {
    let same = known(source)
        .and_then(|program_id| bpf::find(program_id.id).ok()?.filter(|program| program.program_id == program_id));
    let program = same.map_or_else(|| load(source), Ok)?;
    bpf::attach(cgroup, &program).context("cannot attach a device program")?;
    Ok(program)
}

fn attached(cgroup: &File) -> Result<Vec<u32>> {
    bpf::attached(cgroup).context("cannot list the device programs")
}

impl DeviceFence for V2 {
    fn prepare_hierarchy(&self, _: &Path, _: &DevicePolicy<'_>) -> Result<()> {
        // An allocation's own program is the whole fence.
        Ok(())
    }

    fn enforce(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        self.restrict(folder, policy, action)
    }

    fn restrict(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        let fenced = || self.fence(&File::open(folder)?, policy, action);
        fenced().with_context(|| format!("cannot fence {}", folder.display()))
    }

    fn lift(&self, folder: &Path) -> Result<()> {
        let lifted = || -> Result<()> {
            let cgroup = File::open(folder)?;
            Ok(self.ours(&attached(&cgroup)?)?.iter().try_for_each(|program| bpf::detach(&cgroup, program))?)
        };
        lifted().with_context(|| format!("cannot lift the fence from {}", folder.display()))
    }

    fn access(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        self.probe(folder, devices)
    }

    fn probe(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        let mut found = probe::run(CgroupVersion::V2, &[folder], devices)?;
        if found.iter().all(Option::is_none) {
            // A cgroup that hands controllers to its children cannot have processes of its own.
            found = probe::run(CgroupVersion::V2, &subtree(folder)?, devices)?;
        }
        probe::joined(found, folder)
    }
}

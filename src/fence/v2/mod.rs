//! Fences on cgroup v2: a BPF device program, generated for each cgroup.
//!
//! The programs on a cgroup and on its ancestors all have to agree, so ours only ever narrows what
//! others allow, and others' programs are never touched.

mod bpf;
mod program;

use std::collections::HashMap;
use std::fs::File;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use anyhow::{Context, Result, ensure};

use super::layer::subtree;
use super::{Act, DeviceFence, probe};
use crate::model::{DeviceNumber, Policy};
use bpf::{Program, Tag};

/// The kernel's tag for each program that has been loaded. Its hash function varies by release, and
/// JIT hardening hides instructions, so asking the kernel is the only way to recognise a program.
static TAGS: LazyLock<Mutex<HashMap<Vec<u8>, Tag>>> = LazyLock::new(Mutex::default);
const MAX_TAGS: usize = 4096;

pub(super) struct V2 {
    /// Tells this agent's programs from another's.
    pub signature: String,
}

impl V2 {
    fn name(&self) -> String {
        format!("gpufence_{}", self.signature)
    }

    fn ours(&self, cgroup: &File) -> Result<Vec<Program>> {
        let name = self.name();
        Ok(bpf::attached(cgroup)
            .context("cannot list the device programs")?
            .into_iter()
            .filter(|program| program.name == name)
            .collect())
    }

    fn load(&self, code: &[u8]) -> Result<Program> {
        let program = bpf::load(code, &self.name()).context("cannot load a BPF device program")?;
        let mut tags = TAGS.lock().expect("no panic is survived");
        if tags.len() >= MAX_TAGS {
            tags.clear();
        }
        tags.insert(code.to_vec(), program.tag);
        Ok(program)
    }

    fn fence(&self, cgroup: &File, code: &[u8], act: Act) -> Result<bool> {
        let old = self.ours(cgroup)?;
        if let [only] = old.as_slice() {
            let known = TAGS.lock().expect("no panic is survived").get(code).copied();
            if only.tag == known.map_or_else(|| self.load(code).map(|program| program.tag), Ok)? {
                return Ok(false);
            }
        }
        if act == Act::Look {
            return Ok(true);
        }
        // While both are attached, a device opens only if both allow it. BPF_F_REPLACE needs Linux 5.6.
        let new = self.load(code)?;
        bpf::attach(cgroup, &new).context("cannot attach a device program")?;
        old.iter().try_for_each(|program| bpf::detach(cgroup, program)).context("cannot detach a device program")?;
        ensure!(
            matches!(self.ours(cgroup)?.as_slice(), [only] if only.id == new.id),
            "the device program does not read back"
        );
        Ok(true)
    }
}

impl DeviceFence for V2 {
    fn prepare_hierarchy(&self, _: &Path, _: &Policy<'_>) -> Result<()> {
        // An allocation's own program is the whole fence.
        Ok(())
    }

    fn enforce(&self, folder: &Path, policy: &Policy<'_>, act: Act) -> Result<bool> {
        self.restrict(folder, policy, act)
    }

    fn restrict(&self, folder: &Path, policy: &Policy<'_>, act: Act) -> Result<bool> {
        let fenced = || self.fence(&File::open(folder)?, &program::generate(policy), act);
        fenced().with_context(|| format!("cannot fence {}", folder.display()))
    }

    fn lift(&self, folder: &Path) -> Result<()> {
        let lifted = || -> Result<()> {
            let cgroup = File::open(folder)?;
            Ok(self.ours(&cgroup)?.iter().try_for_each(|program| bpf::detach(&cgroup, program))?)
        };
        lifted().with_context(|| format!("cannot lift the fence from {}", folder.display()))
    }

    fn access(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        self.probe(folder, devices)
    }

    fn probe(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        let mut found = probe::run(vec![folder.join("cgroup.procs")], devices)?;
        if found.iter().all(Option::is_none) {
            // A cgroup that hands controllers to its children cannot have processes of its own.
            found = probe::run(subtree(folder)?.iter().map(|below| below.join("cgroup.procs")).collect(), devices)?;
        }
        probe::joined(found, folder)
    }
}

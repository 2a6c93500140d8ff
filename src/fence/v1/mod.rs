//! Fences on cgroup v1: `devices.allow`, `devices.deny` and `devices.list`.
//!
//! The hierarchy denies by default and lists every device of the host. An allocation inherits that
//! list and has each other GPU taken off it, so its `devices.list` names exactly its GPUs.

pub(super) mod controllers;
mod foreign;
pub(super) mod rules;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::layer::{Layer, subtree};
use super::{Action, DeviceFence, NoDeviceNode, parent_of, probe};
use crate::model::{CgroupVersion, DeviceNumber, DevicePolicy};
#[cfg(test)]
pub(super) use foreign::Note;
use rules::{Change, MKNOD, OPEN, Rule, RuleList, Rules};

pub(super) struct V1 {
    pub layer: Layer,
    /// Tells this agent's notes on a cgroup from another's.
    pub signature: String,
}

/// One cgroup of a subtree that is being changed.
struct Level {
    folder: PathBuf,
    allow_by_default: bool,
    /// What it can open. Where it allows by default, as far as a probe has looked.
    current: Rules,
    wanted: Rules,
}

impl DeviceFence for V1 {
    /// Only ever adds: a denial here would reach adopted cgroups, whose rules stay as they are.
    fn prepare_hierarchy(&self, folder: &Path, policy: &DevicePolicy<'_>) -> Result<()> {
        let mut list = self.layer.list(folder)?;
        if list.allow_by_default {
            if subtree(folder)?.len() > 1 {
                // Too late to change its default; `enforce` changes each allocation's instead.
                return Ok(());
            }
            self.layer.write(folder, Change::DenyAll)?;
            list = self.layer.list(folder)?;
        }
        for rule in every_device(policy).minus(&list.exceptions).iter() {
            // A cgroup above may forbid it, or only its mknod. That fails a grant only if the grant needs it.
            let without_mknod = Rule { access: rule.access & OPEN, ..rule };
            if self.layer.write(folder, Change::Allow(rule)).is_err() && rule.access == OPEN | MKNOD {
                let _ = self.layer.write(folder, Change::Allow(without_mknod));
            }
        }
        Ok(())
    }

    /// Takes it that the cgroup has inherited the usual list, and looks closer only if it does not read back.
    fn fence_new(&self, folder: &Path, policy: &DevicePolicy<'_>) -> Result<()> {
        policy.denied().try_for_each(|device| self.layer.write(folder, Change::Deny(by_name(device))))?;
        if self.layer.list(folder)? != (RuleList { allow_by_default: false, exceptions: Rules::everything(policy) }) {
            self.prepare_hierarchy(parent_of(folder), policy)?;
            self.enforce(folder, policy, Action::Create)?;
        }
        Ok(())
    }

    fn enforce(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        let hierarchy = parent_of(folder);
        let offered = self.layer.list(hierarchy)?;
        let offered = if offered.allow_by_default { every_device(policy) } else { offered.exceptions };
        let mut list = self.layer.list(folder)?;
        if list.allow_by_default {
            if action != Action::Create {
                // Changing its default would take even /dev/null from its processes for a moment.
                return self.restrict(folder, policy, action);
            }
            self.layer.write(folder, Change::DenyAll)?;
            offered.iter().try_for_each(|rule| self.layer.write(folder, Change::Allow(rule)))?;
            list = self.layer.list(folder)?;
        }
        let wanted = offered.restricted(policy);
        let named = policy.granted.iter().copied().map(by_name);
        let wanted = wanted.plus(&named.filter(|rule| !wanted.cover(Rule { access: OPEN, ..*rule })).collect());
        if list.exceptions == wanted || action == Action::Check {
            return Ok(list.exceptions != wanted);
        }
        let mut levels = Vec::new();
        for below in subtree(folder)?.into_iter().skip(1) {
            let Ok(theirs) = self.layer.list(&below) else { continue };
            // One that has only inherited the list follows it. One with a list of its own gains nothing.
            let wanted = if theirs == list { wanted.clone() } else { theirs.exceptions.restricted(policy) };
            levels.push(Level { folder: below, allow_by_default: false, current: theirs.exceptions, wanted });
        }
        levels
            .insert(0, Level { folder: folder.to_owned(), allow_by_default: false, current: list.exceptions, wanted });
        self.converge(&levels)?;
        let found = self.layer.list(folder)?;
        ensure!(
            !found.allow_by_default && found.exceptions == levels[0].wanted,
            "{}/devices.list does not read back as it was written",
            folder.display()
        );
        Ok(true)
    }

    fn restrict(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        self.restrict_foreign(folder, policy, action)
    }

    fn lift(&self, folder: &Path) -> Result<()> {
        self.lift_foreign(folder)
    }

    fn access(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        let list = self.layer.list(folder)?;
        if list.allow_by_default {
            return self.probe(folder, devices);
        }
        Ok(devices.iter().map(|device| list.access(*device)).collect())
    }

    fn probe(&self, folder: &Path, devices: &[DeviceNumber]) -> Result<Vec<u8>> {
        match self.probe_each(&[folder], devices) {
            Err(error) if error.is::<NoDeviceNode>() => {
                // Where the default is to deny, the list is all that the kernel checks.
                let list = self.layer.list(folder)?;
                ensure!(!list.allow_by_default, error);
                Ok(devices.iter().map(|device| list.access(*device)).collect())
            }
            answer => probe::joined(answer?, folder),
        }
    }
}

impl V1 {
    fn probe_each(&self, folders: &[&Path], devices: &[DeviceNumber]) -> Result<Vec<Option<Vec<u8>>>> {
        if self.layer == Layer::Kernel {
            return probe::run(CgroupVersion::V1, folders, devices);
        }
        let lists = folders.iter().map(|folder| self.layer.list(folder).ok());
        Ok(lists.map(|list| list.map(|list| devices.iter().map(|device| list.access(*device)).collect())).collect())
    }

    /// Takes each level, listed top-down, from its current rules to the wanted ones. Allowances go
    /// first, so that a kept device never fails to open; no step opens what neither list allows.
    ///
    /// A failed write stops nothing, since the denials matter most. Only the top's failures count:
    /// it bounds the cgroups below it, which their owners may change or remove at any time.
    fn converge(&self, levels: &[Level]) -> Result<()> {
        let mut outcome = Ok(());
        let mut write = |depth: usize, rules: Rules, change: fn(Rule) -> Change| {
            for rule in rules.iter() {
                let written = self.layer.write(&levels[depth].folder, change(rule));
                if depth == 0 && outcome.is_ok() {
                    outcome = written;
                }
            }
        };
        for (depth, level) in levels.iter().enumerate() {
            write(depth, level.wanted.minus(&level.current), Change::Allow);
        }
        for (depth, level) in
            levels.iter().enumerate().rev().filter(|(depth, level)| *depth == 0 || !level.allow_by_default)
        {
            write(depth, level.current.minus(&level.wanted), Change::Deny);
        }
        // A denial also strikes the same entry from every descendant, even where a wildcard above
        // still permits it.
        for (depth, level) in levels.iter().enumerate().skip(1).filter(|(_, level)| !level.allow_by_default) {
            if let Ok(list) = self.layer.list(&level.folder) {
                write(depth, level.wanted.minus(&list.exceptions), Change::Allow);
            }
        }
        outcome
    }
}

fn by_name(device: DeviceNumber) -> Rule {
    Rule { target: device.into(), access: OPEN | MKNOD }
}

/// The hierarchy's list: every device of the host, each GPU node by name.
fn every_device(policy: &DevicePolicy<'_>) -> Rules {
    Rules::everything(&DevicePolicy { classes: policy.classes, granted: &policy.granted | &policy.classes.gpu_nodes })
}

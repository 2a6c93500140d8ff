//! Fencing a v1 cgroup that somebody else owns, and handing it back as it was.
//!
//! A denial on v1 destroys what it overrides, in the cgroup and in all below it. So each of them
//! first gets a note of what is about to change, and lifting the fence reverses only that.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::rules::{LOW_MINORS, Rule, Rules};
use super::{Level, V1};
use crate::fence::layer::{is_there, subtree};
use crate::fence::{Action, DeviceFence, label, parent_of};
use crate::model::{DeviceNumber, DevicePolicy};

/// An empty child. At a login and at a reload, systemd resets a unit's rules by writing `a`, which the
/// kernel refuses on a cgroup that has children. systemd removes it with the unit; other owners would not.
const PIN: &str = "gpufence.pin";

/// What a fence changed in one cgroup. Stored.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(in crate::fence) struct Note {
    allow_by_default: bool,
    taken: Rules,
    added: Rules,
}

impl V1 {
    pub(super) fn restrict_foreign(&self, folder: &Path, policy: &DevicePolicy<'_>, action: Action) -> Result<bool> {
        let is_unit = folder.extension().is_some_and(|kind| kind == "slice" || kind == "service" || kind == "scope");
        let unpinned = is_unit && !is_there(&folder.join(PIN)) && self.layer.list(folder)?.allow_by_default;
        if action == Action::Check {
            return Ok(unpinned || self.leaks(folder, policy)?);
        }
        if unpinned {
            self.layer.make(&folder.join(PIN))?;
        }
        let mut levels = self.survey(folder, &closable(policy))?;
        let originals: Vec<Rules> = levels.iter().map(|level| level.wanted.clone()).collect();
        for depth in 0..levels.len() {
            let (above, rest) = levels.split_at_mut(depth);
            let level = &mut rest[0];
            let parent =
                above.iter().find(|parent| parent.folder == parent_of(&level.folder) && !parent.allow_by_default);
            // The kernel drops an entry that the parent no longer covers.
            let lasts = |rule: &Rule| parent.is_none_or(|parent| parent.wanted.cover(*rule));
            level.wanted = level.wanted.restricted(policy).iter().filter(lasts).collect();
        }
        if levels[0].current == levels[0].wanted {
            return Ok(unpinned);
        }
        for (depth, (level, original)) in levels.iter().zip(&originals).enumerate().rev() {
            let note = Note {
                allow_by_default: level.allow_by_default,
                taken: original.minus(&level.wanted),
                added: level.wanted.minus(original),
            };
            let written = label::write(self.layer, &level.folder, &self.note_name(), &note);
            if depth == 0 {
                written?;
            }
        }
        self.converge(&levels)?;
        ensure!(!self.leaks(folder, policy)?, "{} can still open a GPU that was denied to it", folder.display());
        Ok(true)
    }

    pub(super) fn lift_foreign(&self, folder: &Path) -> Result<()> {
        self.layer.remove(&folder.join(PIN))?;
        let Some(note) = self.note(folder) else { return Ok(()) };
        let taken =
            note.taken.iter().filter_map(|rule| Some(DeviceNumber::new(rule.target.major?, rule.target.minor?)));
        let levels = self.survey(folder, &taken.collect::<Vec<_>>())?;
        // It fails where a cgroup above has denied the same device since, and then that stands.
        let _ = self.converge(&levels);
        levels.iter().rev().try_for_each(|level| self.layer.remove_note(&level.folder, &self.note_name()))
    }

    /// The subtree, each level wanting the rules that it had before any fence of ours.
    fn survey(&self, top: &Path, devices: &[DeviceNumber]) -> Result<Vec<Level>> {
        let mut lists = vec![(top.to_owned(), self.layer.list(top)?)];
        lists.extend(
            subtree(top)?
                .into_iter()
                .skip(1)
                .filter_map(|folder| self.layer.list(&folder).ok().map(|list| (folder, list))),
        );
        let hidden: Vec<&Path> =
            lists.iter().filter(|(_, list)| list.allow_by_default).map(|(folder, _)| folder.as_path()).collect();
        let mut probed = self.probe_each(&hidden, devices)?.into_iter();
        let mut notes: BTreeMap<PathBuf, Note> = BTreeMap::new();
        let mut levels = Vec::new();
        for (folder, list) in lists {
            let allow_by_default = list.allow_by_default;
            let current = if allow_by_default {
                let Some(access) = probed.next().flatten() else {
                    ensure!(folder != top, "cannot probe {}", top.display());
                    continue;
                };
                devices.iter().zip(access).map(|(device, access)| Rule { target: (*device).into(), access }).collect()
            } else {
                list.exceptions
            };
            // A cgroup that was made after the fence has copied it from its parent. A note from
            // before the owner changed the default would now mean the opposite.
            let inherited = || notes.get(parent_of(&folder)).filter(|_| allow_by_default).cloned();
            let note = self.note(&folder).or_else(inherited).filter(|note| note.allow_by_default == allow_by_default);
            let note = note.unwrap_or_default();
            let wanted = current.plus(&note.taken).minus(&note.added);
            notes.insert(folder.clone(), note);
            levels.push(Level { folder, allow_by_default, current, wanted });
        }
        Ok(levels)
    }

    /// Whether it can open something that `policy` denies.
    fn leaks(&self, folder: &Path, policy: &DevicePolicy<'_>) -> Result<bool> {
        let list = self.layer.list(folder)?;
        if !list.allow_by_default {
            return Ok(list.exceptions.restricted(policy) != list.exceptions);
        }
        // Denials are written in rising order, so the last of each major speaks for the absent rest.
        let last = |major: &u32| {
            LOW_MINORS.rev().map(|minor| DeviceNumber::new(*major, minor)).find(|device| !policy.allows(*device))
        };
        let sample: Vec<DeviceNumber> =
            policy.denied().chain(policy.classes.gpu_majors.iter().filter_map(last)).collect();
        Ok(self.probe(folder, &sample)?.iter().any(|access| *access != 0))
    }

    fn note(&self, folder: &Path) -> Option<Note> {
        label::read(self.layer, folder, &self.note_name()).ok().flatten()
    }

    fn note_name(&self) -> String {
        format!("undo.{}", self.signature)
    }
}

/// Every node that may be, or become, a GPU. A wildcard denial could not be narrowed later.
fn closable(policy: &DevicePolicy<'_>) -> Vec<DeviceNumber> {
    let classes = policy.classes;
    let minors = classes.gpu_majors.iter().flat_map(|major| LOW_MINORS.map(|minor| DeviceNumber::new(*major, minor)));
    minors.chain(classes.gpu_nodes.iter().copied()).chain(policy.named()).collect::<BTreeSet<_>>().into_iter().collect()
}

//! The guard: cgroups that are denied every GPU, except an integrated or virtual one that no job gets.
//!
//! The hierarchy's label lists them, so that a later run finds and lifts those that its settings no
//! longer name. The label goes at a reboot, as the guard does.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::layer::is_there;
use super::{Action, Fence, label};
use crate::model::{DeviceClasses, DevicePolicy};

const GUARDS: &str = "guards";

impl Fence {
    pub(crate) fn guards(&self) -> &[PathBuf] {
        &self.guards
    }

    /// Whether the guard was, or with [`Action::Check`] is, missing from a guarded cgroup that is there.
    pub(crate) fn guard(&self, folder: &Path, classes: &DeviceClasses, action: Action) -> Result<bool> {
        match self.devices().restrict(folder, &DevicePolicy { classes, granted: classes.desktop_nodes.clone() }, action)
        {
            Err(_) if !is_there(folder) => Ok(false),
            outcome => outcome,
        }
    }

    /// Lifts every guard but those in `keep`, and notes these on the hierarchy.
    pub(super) fn keep_guards(&self, keep: &[PathBuf]) -> Result<()> {
        let noted: Vec<PathBuf> = label::read(self.mounts.layer, &self.hierarchy, GUARDS)?.unwrap_or_default();
        for folder in noted.iter().chain(&self.guards).filter(|folder| !keep.contains(folder) && is_there(folder)) {
            self.devices().lift(folder)?;
        }
        if noted == keep { Ok(()) } else { label::write(self.mounts.layer, &self.hierarchy, GUARDS, &keep) }
    }
}

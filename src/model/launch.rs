//! A command to start inside an allocation.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::{Code, Refusal};

/// A command, and what it starts with. No shell sees any of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Launch {
    /// The program, looked up in its own `PATH`, and the arguments.
    #[schema(min_items = 1)]
    pub command: Vec<String>,
    /// A user's name or uid. A local user may leave it out of a request for an allocation.
    #[serde(default)]
    pub user: String,
    /// The allocation's own variables win over these, and any that would hide its GPUs are left out.
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    /// An absolute path. The default is a fresh private folder, removed with the record.
    pub workdir: Option<String>,
    /// Written as the user, by paths below the working folder.
    #[serde(default)]
    pub files: BTreeMap<String, StagedFile>,
    /// A file for both its outputs, in place of the logs. The user appends to it, from the working folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
}

/// Where a staged file's bytes come from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum StagedFile {
    /// This text.
    Content(String),
    /// A regular file on the node, read as the user.
    Path(String),
}

/// One of a launched command's two logs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Stream {
    /// Its standard output.
    Stdout,
    /// Its standard error.
    Stderr,
}

impl Launch {
    /// The program and its arguments, to run as `user`.
    pub fn new(command: Vec<String>, user: impl Into<String>) -> Self {
        Self { command, user: user.into(), env: BTreeMap::new(), workdir: None, files: BTreeMap::new(), output: None }
    }

    /// Tells a repeat from a different launch.
    pub(crate) fn digest(&self) -> String {
        hex::encode(Sha256::digest(serde_json::to_vec(self).expect("text serialises")))
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let invalid = |detail: String| Err(Code::InvalidRequest.because(detail));
        if self.command.first().is_none_or(String::is_empty) {
            return invalid("command needs a program".into());
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return invalid(format!("env: {name:?} cannot be the name of a variable"));
        }
        let sources =
            self.files.values().filter_map(|file| if let StagedFile::Path(path) = file { Some(path) } else { None });
        let paths: Vec<&String> = self.workdir.iter().chain(sources).collect();
        if let Some(path) = paths.iter().find(|path| !path.starts_with('/')) {
            return invalid(format!("{path:?} must be an absolute path"));
        }
        let is_below = |name: &str| {
            !name.is_empty() && Path::new(name).components().all(|part| matches!(part, Component::Normal(_)))
        };
        if let Some(name) = self.files.keys().find(|name| !is_below(name)) {
            return invalid(format!("files: {name:?} must be a path below the working folder"));
        }
        let mut texts =
            self.command.iter().chain(self.env.keys()).chain(self.env.values()).chain(self.files.keys()).chain(paths);
        if texts.by_ref().chain(&self.output).any(|text| text.contains('\0')) {
            return invalid("an argument, variable or path has a NUL character".into());
        }
        Ok(())
    }
}

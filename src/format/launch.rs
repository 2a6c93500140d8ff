//! A launch, as the store keeps it beside its record.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::model;

#[derive(Serialize, Deserialize)]
struct Launch {
    command: Vec<String>,
    user: String,
    env: BTreeMap<String, String>,
    workdir: Option<String>,
    files: BTreeMap<String, StagedFile>,
    output: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StagedFile {
    Content(String),
    Path(String),
}

pub(crate) fn launch_to_json(launch: &model::Launch) -> Result<String> {
    let model::Launch { command, user, env, workdir, files, output } = launch.clone();
    let stored = |file: model::StagedFile| match file {
        model::StagedFile::Content(text) => StagedFile::Content(text),
        model::StagedFile::Path(path) => StagedFile::Path(path),
    };
    let files = files.into_iter().map(|(name, file)| (name, stored(file))).collect();
    Ok(serde_json::to_string(&Launch { command, user, env, workdir, files, output })?)
}

pub(crate) fn launch_from_json(json: &[u8]) -> Result<model::Launch> {
    let Launch { command, user, env, workdir, files, output } = serde_json::from_slice(json)?;
    let read = |file: StagedFile| match file {
        StagedFile::Content(text) => model::StagedFile::Content(text),
        StagedFile::Path(path) => model::StagedFile::Path(path),
    };
    let files = files.into_iter().map(|(name, file)| (name, read(file))).collect();
    Ok(model::Launch { command, user, env, workdir, files, output })
}

//! A launch, as the store keeps it beside its record.

use std::collections::BTreeMap;
use std::ops::Not;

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
    #[serde(default, skip_serializing_if = "Not::not")]
    paths_checked: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    program_is_to_come: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    output_is_to_come: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    required_file: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    required_file_except: Option<model::Indexes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    umask: Option<u32>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    soft_limits: BTreeMap<String, Option<u64>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    login: Option<Login>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(default, skip_serializing_if = "Not::not")]
    truncate: bool,
    #[serde(default, skip_serializing_if = "Not::not")]
    make_folders: bool,
    /// In Base64.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    script: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    notice: Option<Notice>,
}

#[derive(Serialize, Deserialize)]
struct Notice {
    command: Option<String>,
    mail: Option<String>,
    unless_succeeded: bool,
}

#[derive(Serialize, Deserialize)]
struct Login {
    /// The primary group, and the supplementary ones.
    groups: Option<(u32, Vec<u32>)>,
    hard_limits: BTreeMap<String, u64>,
    max_tasks: Option<u64>,
    max_memory_bytes: Option<u64>,
}

impl From<model::Login> for Login {
    fn from(model::Login { groups, hard_limits, cgroup_limits }: model::Login) -> Self {
        let groups = groups.map(|groups| (groups.primary, groups.supplementary));
        Self { groups, hard_limits, max_tasks: cgroup_limits.tasks, max_memory_bytes: cgroup_limits.memory_bytes }
    }
}

impl From<Login> for model::Login {
    fn from(Login { groups, hard_limits, max_tasks, max_memory_bytes }: Login) -> Self {
        let groups = groups.map(|(primary, supplementary)| model::Groups { primary, supplementary });
        Self {
            groups,
            hard_limits,
            cgroup_limits: model::CgroupLimits { tasks: max_tasks, memory_bytes: max_memory_bytes },
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum StagedFile {
    Content(String),
    Path(String),
}

pub(crate) fn launch_to_json(launch: &model::Launch) -> Result<String> {
    let model::Launch {
        command,
        user,
        env,
        workdir,
        files,
        output,
        paths_checked,
        program_is_to_come,
        output_is_to_come,
        required_file,
        required_file_except,
        umask,
        soft_limits,
        login,
        error,
        truncate,
        make_folders,
        script,
        notice,
    } = launch.clone();
    let stored = |file: model::StagedFile| match file {
        model::StagedFile::Content(text) => StagedFile::Content(text),
        model::StagedFile::Path(path) => StagedFile::Path(path),
    };
    let files = files.into_iter().map(|(name, file)| (name, stored(file))).collect();
    let login = login.map(Into::into);
    Ok(serde_json::to_string(&Launch {
        command,
        user,
        env,
        workdir,
        files,
        output,
        paths_checked,
        program_is_to_come,
        output_is_to_come,
        required_file,
        required_file_except,
        umask,
        soft_limits,
        login,
        error,
        truncate,
        make_folders,
        script: script.map(|script| script.to_string()),
        notice: notice.map(|model::Notice { command, mail, unless_succeeded }| Notice {
            command,
            mail,
            unless_succeeded,
        }),
    })?)
}

pub(crate) fn launch_from_json(json: &[u8]) -> Result<model::Launch> {
    let Launch {
        command,
        user,
        env,
        workdir,
        files,
        output,
        paths_checked,
        program_is_to_come,
        output_is_to_come,
        required_file,
        required_file_except,
        umask,
        soft_limits,
        login,
        error,
        truncate,
        make_folders,
        script,
        notice,
    } = serde_json::from_slice(json)?;
    let read = |file: StagedFile| match file {
        StagedFile::Content(text) => model::StagedFile::Content(text),
        StagedFile::Path(path) => model::StagedFile::Path(path),
    };
    let files = files.into_iter().map(|(name, file)| (name, read(file))).collect();
    let login = login.map(Into::into);
    let script = script.map(|text| text.parse()).transpose().map_err(anyhow::Error::msg)?;
    let notice =
        notice.map(|Notice { command, mail, unless_succeeded }| model::Notice { command, mail, unless_succeeded });
    Ok(model::Launch {
        command,
        user,
        env,
        workdir,
        files,
        output,
        paths_checked,
        program_is_to_come,
        output_is_to_come,
        required_file,
        required_file_except,
        umask,
        soft_limits,
        login,
        error,
        truncate,
        make_folders,
        script,
        notice,
    })
}

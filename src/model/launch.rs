//! A command to start inside an allocation.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Not;
use std::path::{Component, Path};
use std::str::FromStr;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::{DeserializeFromStr, SerializeDisplay};
use sha2::{Digest, Sha256};
use utoipa::ToSchema;

use super::{Code, Indexes, Login, Refusal};

/// The resource limits that a job takes over, by their names in `prlimit` and `limits.conf`.
pub(crate) const RESOURCE_LIMITS: [&str; 9] = ["as", "core", "cpu", "data", "fsize", "nofile", "nproc", "rss", "stack"];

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
    /// A file for its standard error alone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Each start empties `output` and `error` first.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub truncate: bool,
    /// Each start makes the folders of `output` and `error`, if they are missing.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub make_folders: bool,
    /// A file that is stored with it. The command finds a private, executable copy at the path in `GPUFENCE_SCRIPT`,
    /// and a private folder for its small files in `GPUFENCE_SCRIPT_FOLDER`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub script: Option<Script>,
    /// The sender has seen the program, the working folder and the output's folder. If one is missing at the start,
    /// that is a fault of the host, and a submitted job waits for it.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub paths_checked: bool,
    /// An exception to `paths_checked`: an earlier job is to make the program, so its absence is final.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub program_is_to_come: bool,
    /// The same for the folders of `output` and `error`.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub output_is_to_come: bool,
    /// A file that the command will read, and that the sender has seen. Its absence too is a fault of the host.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_file: Option<String>,
    /// The members of an array whose `required_file` the sender has not seen. They start without it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub required_file_except: Option<Indexes>,
    /// The default is 18, which is 022 in octal.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(maximum = 511)]
    pub umask: Option<u32>,
    /// Soft resource limits, as far as the hard ones allow: `as`, `core`, `cpu`, `data`, `fsize`, `nofile`, `nproc`,
    /// `rss` and `stack`, in the kernel's units. Null is unlimited.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub soft_limits: BTreeMap<String, Option<u64>>,
    /// Only the agent sets it, for a local caller who launches as themselves.
    #[serde(skip)]
    pub(crate) login: Option<Login>,
    /// Only the agent sets it, from the request for a job.
    #[serde(skip)]
    pub(crate) notice: Option<Notice>,
}

/// Up to 4 MiB of any bytes, in Base64.
#[derive(Clone, Debug, PartialEq, SerializeDisplay, DeserializeFromStr, ToSchema)]
#[schema(value_type = String, format = Byte, example = "IyEvYmluL3NoCg==")]
pub struct Script(pub Arc<[u8]>);

impl Script {
    /// The most that a script may have.
    pub const MAX_BYTES: usize = 4 << 20;
}

impl FromStr for Script {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        BASE64_STANDARD.decode(text).map(|bytes| Self(bytes.into())).map_err(|error| format!("not Base64: {error}"))
    }
}

impl fmt::Display for Script {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&BASE64_STANDARD.encode(&self.0))
    }
}

/// How a job's owner hears that it, or the whole array, has ended for good. Give `command`, `mail` or both.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Notice {
    /// For `sh -c`. It runs once, as the job's user and with no GPU, in the job's folder and environment.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// An address, or several with commas between them, for the host's `sendmail`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mail: Option<String>,
    /// There is none if the job has succeeded.
    #[serde(default, skip_serializing_if = "Not::not")]
    pub unless_succeeded: bool,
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
        Self {
            command,
            user: user.into(),
            env: BTreeMap::new(),
            workdir: None,
            files: BTreeMap::new(),
            output: None,
            error: None,
            truncate: false,
            make_folders: false,
            script: None,
            paths_checked: false,
            program_is_to_come: false,
            output_is_to_come: false,
            required_file: None,
            required_file_except: None,
            umask: None,
            soft_limits: BTreeMap::new(),
            login: None,
            notice: None,
        }
    }

    /// Tells a repeat from a different launch. Digests are stored, so the text that is hashed must never change for
    /// a launch that an earlier release took: a new field goes at the end, and only where it is set.
    pub(crate) fn digest(&self) -> String {
        let Self {
            command,
            user,
            env,
            workdir,
            files,
            output,
            umask,
            soft_limits,
            error,
            truncate,
            make_folders,
            script,
            notice,
            paths_checked: _,
            program_is_to_come: _,
            output_is_to_come: _,
            required_file: _,
            required_file_except: _,
            login: _,
        } = self;
        let source = |file: &StagedFile| match file {
            StagedFile::Content(text) => json!({"content": text}),
            StagedFile::Path(path) => json!({"path": path}),
        };
        let files = BTreeMap::from_iter(files.iter().map(|(name, file)| (name, source(file))));
        let fields = [
            ("command", Some(json!(command))),
            ("user", Some(json!(user))),
            ("env", Some(json!(env))),
            ("workdir", Some(json!(workdir))),
            ("files", Some(json!(files))),
            ("output", output.as_ref().map(|output| json!(output))),
            ("umask", umask.map(|umask| json!(umask))),
            ("soft_limits", (!soft_limits.is_empty()).then(|| json!(soft_limits))),
            ("error", error.as_ref().map(|error| json!(error))),
            ("truncate", truncate.then(|| json!(true))),
            ("script", script.as_ref().map(|script| json!(hex::encode(Sha256::digest(&script.0))))),
            ("notice", notice.as_ref().map(|notice| json!([notice.command, notice.mail]))),
            ("make_folders", make_folders.then(|| json!(true))),
        ];
        let fields =
            Vec::from_iter(fields.into_iter().filter_map(|(name, value)| Some(format!("\"{name}\":{}", value?))));
        hex::encode(Sha256::digest(format!("{{{}}}", fields.join(","))))
    }

    /// The names of files that may have patterns.
    pub(crate) fn patterns(&self) -> impl Iterator<Item = &String> {
        self.output.iter().chain(&self.error).chain(&self.required_file)
    }

    pub(crate) fn check(&self) -> Result<(), Refusal> {
        let invalid = |detail: String| Err(Code::InvalidRequest.because(detail));
        if self.command.first().is_none_or(String::is_empty) {
            return invalid("command needs a program".into());
        }
        if let Some(name) = self.env.keys().find(|name| name.is_empty() || name.contains('=')) {
            return invalid(format!("env: {name:?} cannot be the name of a variable"));
        }
        if let Some(umask) = self.umask.filter(|umask| *umask > 0o777) {
            return invalid(format!("umask is {umask}, and may be 511 at most, which is 777 in octal"));
        }
        if let Some(name) = self.soft_limits.keys().find(|name| !RESOURCE_LIMITS.contains(&name.as_str())) {
            return invalid(format!("soft_limits: {name:.40?} is none of {}", RESOURCE_LIMITS.join(", ")));
        }
        if self.script.as_ref().is_some_and(|script| script.0.len() > Script::MAX_BYTES) {
            return Err(Code::TooLarge.because(format!("a script may have {} MiB at most", Script::MAX_BYTES >> 20)));
        }
        self.notice.as_ref().map_or(Ok(()), Notice::check)?;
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
        if texts.by_ref().chain(self.patterns()).any(|text| text.contains('\0')) {
            return invalid("an argument, variable or path has a NUL character".into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_launch_keeps_the_digest_that_earlier_releases_stored_for_it() {
        for sent in [
            r#"{"command":["true"],"user":"","env":{},"workdir":null,"files":{}}"#,
            r#"{"command":["a","é\n"],"user":"ada","env":{"A":"1","B":"\""},"workdir":"/w","files":{"x":{"content":"c"},"y":{"path":"/p"}},"output":"o"}"#,
        ] {
            let launch: Launch = serde_json::from_str(sent).unwrap();
            assert_eq!(launch.digest(), hex::encode(Sha256::digest(sent)));
            assert_eq!(Launch { login: Some(Login::default()), ..launch.clone() }.digest(), launch.digest());
            assert_ne!(Launch { umask: Some(0o77), ..launch.clone() }.digest(), launch.digest());
        }
    }

    #[test]
    fn no_caller_can_send_a_login() {
        let login =
            Login { groups: Some(crate::model::Groups { primary: 0, supplementary: vec![] }), ..Login::default() };
        let launch: Launch = serde_json::from_value(json!({"command": ["id"], "login": login})).unwrap();
        assert_eq!(launch.login, None);
    }
}

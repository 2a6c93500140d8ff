//! Settings, read and checked once.

mod restart;
mod sections;
#[cfg(test)]
mod tests;
mod values;

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use toml::de::{DeTable, DeValue};

use crate::model::words;
pub(crate) use sections::{ApiClient, Cgroups, Config, Gpus, Limit, Scheduler, Tls};
pub(crate) use values::{CgroupName, DeclaredGpu, IdleAction, QueueOrder, TokenDigest, VersionChoice};

pub(crate) const DEFAULT_PATH: &str = "/etc/gpufence/config.toml";

impl Config {
    /// Reads `path`, or else the default file if it is there.
    pub(crate) fn load(path: Option<&Path>) -> Result<Self> {
        let file = path.unwrap_or(Path::new(DEFAULT_PATH));
        match fs::read_to_string(file) {
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_none() => Ok(Self::default()),
            text => Self::parse(&text.with_context(|| format!("cannot read {}", file.display()))?, file),
        }
    }

    pub(crate) fn parse(text: &str, file: &Path) -> Result<Self> {
        let fault = |offset: Option<usize>, key: &str, cause: &str| {
            let line = offset.map_or(1, |offset| text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1);
            let key = if key == "." { String::new() } else { format!("{key}: ") };
            anyhow!("{}, line {line}: {key}{cause}", file.display())
        };
        let syntax = |error: &toml::de::Error, key: &str| {
            fault(error.span().map(|span| span.start), key, &words::without_rust_types(error.message()))
        };
        let table = toml::Deserializer::parse(text).map_err(|error| syntax(&error, "."))?;
        let config: Self = serde_path_to_error::deserialize(table)
            .map_err(|error| syntax(error.inner(), &error.path().to_string()))?;
        match config.conflict() {
            Some((key, cause)) => Err(fault(offset_of(text, &key), &key, &cause)),
            None => Ok(config),
        }
    }

    /// The first key that makes no sense beside the others, and why.
    fn conflict(&self) -> Option<(String, String)> {
        let found = |key: &str, cause: String| Some((key.to_owned(), cause));
        let api = &self.api;
        let paths = [
            ("state_dir", self.state_dir.as_ref()),
            ("api.socket", api.socket.as_ref()),
            ("gpus.host_root", Some(&self.gpus.host_root)),
            ("gpus.topology_file", self.gpus.topology_file.as_ref()),
            ("cgroups.mtab", self.cgroups.mtab.as_ref()),
            ("cdi.spec_dir", Some(&self.cdi.spec_dir)),
        ];
        if let Some((key, _)) = paths.iter().find(|(_, path)| path.is_some_and(|path| path.as_os_str().is_empty())) {
            return found(key, "the path is empty; leave the key out for its default".into());
        }
        if let Some(listen) = api.listen
            && !(listen.ip().is_loopback() || api.tls.is_some() || api.allow_plaintext)
        {
            return found(
                "api.listen",
                format!("{listen} is beyond loopback: set api.tls, or api.allow_plaintext = true"),
            );
        }
        for (n, client) in api.clients.iter().enumerate() {
            let key = format!("api.clients.{n}");
            if client.name.is_empty() {
                return found(&key, "the name is empty".into());
            }
            if client.token_sha256.is_some() == client.cert_name.is_some() {
                return found(&key, "give either token_sha256 or cert_name".into());
            }
            if client.cert_name.is_some() && api.tls.as_ref().is_none_or(|tls| tls.client_ca.is_none()) {
                return found(&key, "cert_name needs api.tls.client_ca".into());
            }
            let same = |other: &&ApiClient| {
                (&other.token_sha256, &other.cert_name) == (&client.token_sha256, &client.cert_name)
            };
            if let Some(other) = api.clients[..n].iter().find(same) {
                return found(&key, format!("the client {:?} has the same credential", other.name));
            }
        }
        for (n, limit) in self.users.limits.iter().enumerate() {
            let key = format!("users.limits.{n}");
            if limit.user.is_some() == limit.group.is_some() {
                return found(&key, "give either user or group".into());
            }
            if limit.user.is_some() && limit.total_gpus.is_some() {
                return found(&format!("{key}.total_gpus"), "it is for a group; a user has max_gpus".into());
            }
            if limit.weight.is_some_and(|weight| !(weight.is_finite() && weight > 0.0)) {
                return found(&format!("{key}.weight"), "it must be above 0".into());
            }
            if self.users.limits[..n]
                .iter()
                .any(|other| (&other.user, &other.group, other.until) == (&limit.user, &limit.group, limit.until))
            {
                return found(&key, "an earlier entry is for the same user or group; join the two".into());
            }
        }
        if self.idle.action == IdleAction::Release && self.idle.after_seconds.is_none() {
            return found("idle.action", "no job is ever idle without idle.after_seconds; set that too".into());
        }
        let mut seen = BTreeSet::new();
        for device in self.gpus.devices.iter().flatten().flat_map(|gpu| &gpu.0) {
            if !seen.insert(device) {
                return found("gpus.devices", format!("{device} is given twice"));
            }
            if self.gpus.shared_devices.contains(device) {
                return found("gpus.shared_devices", format!("{device} is a GPU too, and every job could open it"));
            }
        }
        if let Some(xid) = self.gpus.fatal_xids.iter().find(|xid| self.gpus.ignore_xids.contains(xid)) {
            return found("gpus.fatal_xids", format!("XID {xid} is in gpus.ignore_xids too; keep it in one list"));
        }
        let hierarchy = self.cgroups.hierarchy();
        if let Some(guard) = self.cgroups.guard.iter().find(|guard| guard.overlaps(&hierarchy)) {
            return found(
                "cgroups.guard",
                format!("{guard} overlaps the hierarchy {hierarchy}, so no job could open its GPUs"),
            );
        }
        None
    }
}

/// Where a dotted key stands in the text.
fn offset_of(text: &str, key: &str) -> Option<usize> {
    let document = DeValue::Table(DeTable::parse(text).ok()?.into_inner());
    let (mut value, mut offset) = (&document, None);
    for part in key.split('.') {
        let next = match part.parse::<usize>() {
            Ok(index) => value.get(index),
            Err(_) => value.get(part),
        }?;
        (value, offset) = (next.get_ref(), Some(next.span().start));
    }
    offset
}

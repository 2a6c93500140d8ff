//! The settings, and who can reach the agent.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use super::{Findings, ReadCredentials};
use crate::config::{Config, DEFAULT_PATH};

pub(super) fn settings(
    findings: &mut Findings,
    file: Option<&Path>,
    read_credentials: ReadCredentials,
) -> Option<Config> {
    let fix = "correct the file; the agent does not start with it as it is";
    let settings = Config::load(file).map_err(|error| findings.fail("settings", error, fix)).ok()?;
    let file = file.unwrap_or(Path::new(DEFAULT_PATH));
    if let Err(error) = read_credentials(&settings) {
        findings.fail("settings", error, fix);
    } else if others_may(0o002, file) {
        let detail = format!("anybody can change {}, and so become an admin", file.display());
        findings.fail("settings", detail, &format!("chmod o-w {}", file.display()));
    } else if file.exists() {
        findings.ok("settings", format_args!("{} is valid", file.display()));
    } else {
        findings.ok("settings", format_args!("there is no {}, so the defaults apply", file.display()));
    }
    Some(settings)
}

pub(super) fn api(findings: &mut Findings, settings: &Config) {
    let api = &settings.api;
    let Some(address) = api.listen else { return findings.ok("api", "only on the Unix socket") };
    let (is_local, before) = (address.ip().is_loopback(), findings.0.len());
    if !is_local && api.tls.is_none() {
        let fix = "set api.tls, or listen on 127.0.0.1";
        findings.warn("api", format_args!("{address} has no TLS, so tokens cross the network in the clear"), fix);
    }
    if !is_local && api.anonymous_read {
        let fix = "turn api.anonymous_read off, and make a token: gpufence token NAME --role read";
        findings.warn("api", format_args!("whoever reaches {address} sees user names, jobs and labels"), fix);
    }
    if api.clients.is_empty() && !api.anonymous_read {
        let fix = "add a client: gpufence token NAME --role read";
        findings.warn(
            "api",
            format_args!("it listens on {address}, but api.clients is empty, so it refuses everybody there"),
            fix,
        );
    }
    if let Some(key) = api.tls.as_ref().map(|tls| &tls.key).filter(|key| others_may(0o004, key)) {
        let fix = format!("chmod o-r {}", key.display());
        findings.warn("api", format_args!("the private key {} is readable by all", key.display()), &fix);
    }
    if findings.0.len() == before {
        findings.ok("api", format_args!("{address}, {}", if is_local { "for this host only" } else { "with TLS" }));
    }
}

fn others_may(bits: u32, file: &Path) -> bool {
    file.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.mode() & bits != 0)
}

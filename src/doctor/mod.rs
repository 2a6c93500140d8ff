//! Checks of a host. They take none of the agent's locks, and change nothing that it owns: the proofs of
//! a hard limit and of CUDA ask it for GPUs, as any caller would.

mod access;
mod cuda;
mod disk;
mod fences;
mod hardware;
mod limits;
mod logins;
mod names;
pub(crate) mod report;
mod shares;
mod systemd;
mod warnings;

use std::fmt::Display;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde::Serialize;

use crate::client::Client;
use crate::config::Config;
use crate::wire::{Gpu, Node};
pub(crate) use cuda::try_cuda;
pub(crate) use shares::try_gpu_memory;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Verdict {
    Ok,
    /// The agent keeps its promises, but this may not be what the operator wants.
    Warn,
    Fail,
    /// It cannot be checked now, as after an earlier failure.
    Skip,
}

#[derive(Serialize)]
pub(crate) struct Finding {
    pub check: &'static str,
    pub verdict: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn ok(&mut self, check: &'static str, detail: impl Display) {
        self.add(check, Verdict::Ok, detail, None);
    }

    fn skip(&mut self, check: &'static str, detail: impl Display) {
        self.add(check, Verdict::Skip, detail, None);
    }

    fn warn(&mut self, check: &'static str, detail: impl Display, fix: &str) {
        self.add(check, Verdict::Warn, detail, Some(fix));
    }

    fn fail(&mut self, check: &'static str, detail: impl Display, fix: &str) {
        self.add(check, Verdict::Fail, detail, Some(fix));
    }

    /// The alternate form gives an error with its causes.
    fn add(&mut self, check: &'static str, verdict: Verdict, detail: impl Display, fix: Option<&str>) {
        self.0.push(Finding { check, verdict, detail: format!("{detail:#}"), fix: fix.map(str::to_owned) });
    }
}

/// The agent that runs with these settings, and what it says.
struct Running {
    client: Client,
    node: Node,
    gpus: Vec<Gpu>,
}

/// Reads the certificates and the token that the settings name, as the agent does at its start.
type ReadCredentials = fn(&Config) -> anyhow::Result<()>;

pub(crate) fn examine(file: Option<&Path>, with_cuda: bool, read_credentials: ReadCredentials) -> Vec<Finding> {
    let mut findings = Findings::default();
    if let Some(settings) = access::settings(&mut findings, file, read_credentials) {
        let agent = agent(&mut findings, &settings);
        let inventory = hardware::check(&mut findings, &settings, agent.as_ref());
        fences::check(&mut findings, &settings.cgroups, &inventory, agent.as_ref());
        shares::check(&mut findings, &settings, &inventory, agent.as_ref());
        if with_cuda {
            cuda::check(&mut findings, &settings, agent.as_ref());
        }
        systemd::check(&mut findings);
        limits::check(&mut findings, &settings);
        disk::check(&mut findings, &settings);
        access::api(&mut findings, &settings);
        names::check(&mut findings, &settings);
    }
    findings.0
}

fn agent(findings: &mut Findings, settings: &Config) -> Option<Running> {
    let socket = settings.api.socket();
    if let Err(error) = UnixStream::connect(&socket) {
        findings.warn(
            "agent",
            format!("none is running at {}: {error}", socket.display()),
            "systemctl enable --now gpufence",
        );
        return None;
    }
    let ask = || -> anyhow::Result<Running> {
        let client = Client::builder(socket.to_string_lossy()).build()?;
        Ok(Running { node: client.node()?, gpus: client.gpus()?.gpus, client })
    };
    let agent = ask().map_err(|error| findings.fail("agent", error, warnings::SEE_THE_LOG)).ok()?;
    if agent.node.version == env!("CARGO_PKG_VERSION") {
        findings.ok("agent", format_args!("version {} is serving at {}", agent.node.version, socket.display()));
    } else {
        let detail = format!("version {} is running, and this is {}", agent.node.version, env!("CARGO_PKG_VERSION"));
        findings.warn("agent", detail, "systemctl restart gpufence; jobs are not disturbed");
    }
    warnings::explain(findings, &agent.node.warnings);
    Some(agent)
}

/// The first few, and how many more there are.
fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    const MOST: usize = 8;
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.split_at_checked(MOST) {
        Some((first, rest)) if !rest.is_empty() => format!("{} and {} more", first.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

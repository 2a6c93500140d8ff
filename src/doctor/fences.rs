//! The cgroup mounts, a fence on trial, and the fences of running jobs.

use nix::unistd::geteuid;

use super::{Findings, Running, listed, logins, warnings};
use crate::config::Cgroups;
use crate::fence::trial::HostCgroups;
use crate::model::Discovery;
use crate::wire::{Access, AllocationFilter, Code, Origin, State, word};

const OTHERS_RULE: &str = "remove that rule (a unit's DevicePolicy= or DeviceAllow=, or a container's device list), \
    or set cgroups.hierarchy to a place outside it";

pub(super) fn check(findings: &mut Findings, settings: &Cgroups, discovery: &Discovery, agent: Option<&Running>) {
    let host_cgroups = mounts(findings, settings);
    if geteuid().is_root() {
        findings.ok("privileges", "running as root");
    } else {
        findings.fail("privileges", "only root can make and probe fences", "sudo gpufence doctor");
    }
    let Some(host_cgroups) = host_cgroups.filter(|_| geteuid().is_root()) else {
        return findings.skip("fence", "it takes root and a real cgroup mount to try one");
    };
    trial(findings, &host_cgroups, discovery);
    if let Some(agent) = agent
        && let Err(error) = allocations(findings, agent)
    {
        findings.fail("allocations", error, warnings::SEE_THE_LOG);
    }
    let denied = &discovery.classes.gpu_nodes - &discovery.classes.desktop_nodes;
    logins::check(findings, &host_cgroups, settings, agent, &denied);
}

fn mounts(findings: &mut Findings, settings: &Cgroups) -> Option<HostCgroups> {
    let fix =
        "mount cgroup2, or the v1 devices controller, below /sys/fs/cgroup; check cgroups.mtab and cgroups.version";
    let host_cgroups = HostCgroups::find(settings).map_err(|error| findings.fail("cgroups", error, fix)).ok()?;
    let mount = host_cgroups.mount().display();
    if !host_cgroups.is_enforcing() {
        let detail = format!("{mount} is a plain folder, so the kernel denies nothing");
        findings.fail("cgroups", detail, "remove cgroups.mtab from the settings");
        return None;
    }
    findings.ok("cgroups", format_args!("{} at {mount}", word(host_cgroups.version())));
    match host_cgroups.missing_controllers().as_slice() {
        [] => findings.ok("controllers", "cpu and memory are there"),
        missing => findings.warn(
            "controllers",
            format_args!("no {} controller: such limits are not enforced", missing.join(" or ")),
            "mount it or have it delegated, and look for cgroup_disable= in /proc/cmdline",
        ),
    }
    Some(host_cgroups)
}

fn trial(findings: &mut Findings, host_cgroups: &HostCgroups, discovery: &Discovery) {
    let fix = "run on Linux 4.18 or later with CONFIG_CGROUP_DEVICE or CONFIG_CGROUP_BPF, with the cgroup mount \
        writable, and with CAP_SYS_ADMIN and CAP_MKNOD";
    let outcome = match host_cgroups.try_fence(&discovery.classes, &discovery.shared_devices) {
        Ok(outcome) => outcome,
        Err(error) => return findings.fail("fence", error, fix),
    };
    let parent = outcome.parent.display();
    if !outcome.denied_above.is_empty() {
        let devices = listed(&outcome.denied_above);
        let detail = format!("somebody else's rule, on {parent} or above it, denies {devices} even when granted");
        findings.fail("fence", detail, OTHERS_RULE);
    }
    match outcome.granted.filter(|_| outcome.closed > 0) {
        _ if !outcome.wrong.is_empty() => {
            findings.fail("fence", format_args!("the kernel did not follow a fence on {}", listed(&outcome.wrong)), fix)
        }
        Some(granted) => findings.ok(
            "fence",
            format_args!(
                "proved on a scratch cgroup: {granted} and /dev/null open, {} other nodes denied",
                outcome.closed
            ),
        ),
        None => findings.fail("fence", format_args!("{parent} lets too few devices through to prove one"), OTHERS_RULE),
    }
}

/// The agent does the probing, since it knows not to take a probe for a job's process.
fn allocations(findings: &mut Findings, agent: &Running) -> anyhow::Result<()> {
    let active = agent.client.allocations(&AllocationFilter { state: Some(State::Active), ..Default::default() })?;
    let (mut sound, before) = (0, findings.0.len());
    for allocation in &active.allocations {
        let id = &allocation.id;
        // The rules of an adopted cgroup are not the agent's.
        if allocation.origin == Origin::Adopted {
            continue;
        }
        let report = match agent.client.verify(id) {
            Ok(report) => report,
            Err(error) if matches!(error.code(), Some(Code::WrongState | Code::NotFound)) => continue,
            Err(_) if agent.client.allocation(id).is_ok_and(|now| now.state != State::Active) => continue,
            Err(error) => {
                findings.warn(
                    "allocations",
                    format_args!("cannot probe {id}: {error}"),
                    &format!("gpufence verify {id}"),
                );
                continue;
            }
        };
        let wrongly = |actual: Access| {
            let checks = report.devices.iter().filter(|check| check.actual == actual && check.expected != actual);
            Some(listed(checks.map(|check| check.device))).filter(|devices| !devices.is_empty())
        };
        if let Some(devices) = wrongly(Access::Allow) {
            findings.fail("allocations", format_args!("{id} can open {devices}, not its own"), warnings::SEE_THE_LOG);
        }
        if let Some(devices) = wrongly(Access::Deny) {
            let detail = format!("somebody else's rule, on the cgroup of {id} or above it, denies it {devices}");
            findings.fail("allocations", detail, OTHERS_RULE);
        }
        sound += usize::from(report.ok);
    }
    if sound > 0 && findings.0.len() == before {
        findings.ok("allocations", format_args!("{sound} probed from inside, and each fence holds"));
    }
    Ok(())
}

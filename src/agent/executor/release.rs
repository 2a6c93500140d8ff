//! Looking into an allocation's cgroups, and ending what is there.

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{Job, escaped, signals};
use crate::agent::observe::gpus;
use crate::agent::{Agent, failed};
use crate::fence::{self, Occupants};
use crate::ledger::{Observation, Occupancy, TaskResult};
use crate::model::{Cgroup, CommandReport, ExitStatus, Gpu, Record, Refusal};
use crate::process::{self, launch};

pub(super) fn observe_queued(record: &Record) -> Observation {
    let waiter = record.waiters().find(|waiter| process::is_alive(*waiter)).map(|waiter| waiter.pid);
    Observation { waiter, ..Observation::default() }
}

pub(super) fn observe(agent: &Agent, Job { record, cgroup, .. }: &Job) -> Result<Observation> {
    // Both before the cgroup is read: a tie that joins and ends, or a command that starts, shows there by then.
    let waiter = record.tie.filter(|tie| process::is_alive(*tie)).map(|tie| tie.pid);
    let folder = launch::folder_of(&agent.settings.state_dir(), record);
    let has_launched = folder.as_deref().is_some_and(launch::has_started);
    let is_command_over = record.request.terms.ends_with_command && folder.as_deref().is_some_and(launch::is_over);
    let occupancy = match fence::occupants(cgroup)? {
        Occupants { any: true, pids, .. } => {
            // The process that is named is watched, and it is the supervisor's end that ends such a job.
            let own = folder.as_deref().filter(|_| record.request.terms.ends_with_command).map(launch::pids);
            let supervisor = own.and_then(|own| own.supervisor).filter(|pid| pids.contains(pid));
            Occupancy::Occupied(supervisor.or(pids.first().copied()))
        }
        Occupants { unsure: true, .. } => Occupancy::Unsure,
        _ => Occupancy::Empty,
    };
    let may_have_escapes = occupancy == Occupancy::Empty && escaped::are_possible(record, cgroup);
    let had_processes = has_launched || record.resources().is_some_and(|resources| resources.had_processes);
    let has_emptied = occupancy == Occupancy::Empty && had_processes;
    Ok(Observation {
        memory: if has_emptied { fence::memory_report(cgroup) } else { Default::default() },
        cpu_time: if has_emptied { fence::cpu_time(cgroup) } else { None },
        occupancy,
        waiter,
        is_gone: !fence::is_there(&cgroup.path),
        has_launched,
        is_command_over,
        may_have_escapes,
    })
}

/// Those of the processes inside. One that cannot be read counts as root's.
pub(super) fn uids(cgroup: &Cgroup) -> Result<Vec<u32>, Refusal> {
    let pids = fence::occupants(cgroup).map_err(failed)?.pids;
    process::check_all_touchable(&pids)?;
    let of = |pid: u32| match process::status(pid) {
        Some(status) => vec![status.ruid, status.euid, status.suid],
        None => Vec::from_iter(process::is_running(pid).then_some(0)),
    };
    Ok(pids.into_iter().flat_map(of).collect())
}

/// SIGKILL or SIGTERM, to those inside and then to those that have escaped.
pub(super) fn signal(agent: &Agent, job: &Job, is_kill: bool) -> Result<()> {
    let sent = if is_kill { fence::kill(&job.cgroup) } else { signals::terminate(agent, &job.record, &job.cgroup) };
    if escaped::are_possible(&job.record, &job.cgroup) {
        let found =
            escaped::search(agent, job)?.into_iter().filter(|one| one.may_end && process::is_alive(one.process));
        found.for_each(|one| process::send(one.process.pid, if is_kill { Signal::SIGKILL } else { Signal::SIGTERM }));
    }
    sent
}

/// The kernel refuses to remove a cgroup with a process, but nothing else guards one that has just entered an
/// attached cgroup.
pub(super) fn remove(cgroup: &Cgroup) -> Result<bool> {
    Ok((cgroup.attached.is_empty() || !fence::occupants(cgroup)?.any) && fence::remove(cgroup)?)
}

/// `own_status` is that of the command which a caller has run in it.
pub(super) fn ask_driver(agent: &Agent, job: &Job, gpus: &[Gpu], own_status: Option<ExitStatus>) -> TaskResult {
    let command = match launch::folder_of(&agent.settings.state_dir(), &job.record) {
        Some(folder) => {
            launch::remove_script(&folder);
            launch::report(&folder)
        }
        None => CommandReport { status: own_status, ..CommandReport::default() },
    };
    let report = if gpus.is_empty() { Default::default() } else { gpus::report(agent, gpus, agent.hardware.ask(gpus)) };
    TaskResult::DriverAsked { command, report }
}

//! Signals to a job's processes: its owner's, and the SIGTERM of an ending. `process::recipients` says who gets them.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::agent::{Agent, blocking, now};
use crate::fence;
use crate::model::{Cause, Cgroup, EarlySignal, Recipients, Record};
use crate::process::launch::{self, Pids};
use crate::process::{self, Processes, Termination};

/// How often to look whether a spared process is still needed.
const PAUSE: Duration = Duration::from_millis(50);
/// How often to look whether a job is still there, if none is spared.
const LONG_PAUSE: Duration = Duration::from_secs(1);

/// A job's processes, less its supervisor.
fn pids_of(agent: &Agent, record: &Record, cgroup: &Cgroup) -> Result<(Vec<u32>, Pids)> {
    let mut pids = fence::occupants(cgroup)?.pids;
    let known = match launch::folder_of(&agent.settings.state_dir(), record) {
        Some(folder) => launch::pids(&folder),
        None => Pids { supervisor: None, command: record.members.first().map(|member| member.process.pid) },
    };
    let [supervisor, command] = [known.supervisor, known.command].map(|pid| pid.filter(|pid| pids.contains(pid)));
    pids.retain(|pid| Some(*pid) != supervisor);
    Ok((pids, Pids { supervisor, command }))
}

pub(super) fn send(agent: &Agent, record: &Record, cgroup: &Cgroup, signal: Signal, to: Recipients) -> Result<()> {
    let (mut pids, known) = pids_of(agent, record, cgroup)?;
    let recipients = match to {
        Recipients::All => pids,
        Recipients::Command => Vec::from_iter(known.command),
        Recipients::Handlers => Processes::read(&pids, signal).handlers(),
        Recipients::Others => {
            pids.retain(|pid| Some(*pid) != known.command);
            Processes::read(&pids, signal).handlers()
        }
    };
    recipients.into_iter().for_each(|pid| process::send(pid, signal));
    Ok(())
}

/// The one that a job has asked for before its time limit.
pub(super) fn send_early(agent: &Agent, record: &Record) -> Result<()> {
    let Some((signal, cgroup)) = record.request.terms.signal.zip(record.cgroup()) else { return Ok(()) };
    send(agent, record, cgroup, signal.name.0, signal.to)
}

/// Begins the grace. What comes later in it is left to a task, and a restarted agent begins anew.
pub(super) fn terminate(agent: &Agent, record: &Record, cgroup: &Cgroup) -> Result<()> {
    let grace = record.kill_at().unwrap_or_default().saturating_sub(now().uptime);
    // From this the supervisor knows that an exit with 0 is no success.
    if let Some(supervisor) = pids_of(agent, record, cgroup)?.1.supervisor {
        process::send(supervisor, Signal::SIGTERM);
    }
    let Some(signal) = signal_before_sigterm(record) else { return send_sigterm(agent, record, cgroup) };
    send_early(agent, record)?;
    let pause = Duration::from_secs(signal.before_seconds).min(grace * 2 / 3);
    let (later, record, cgroup) = (agent.clone(), record.clone(), cgroup.clone());
    agent.runtime.spawn(async move {
        tokio::time::sleep(pause).await;
        if is_still_ending(&later, &record) {
            // If it fails, SIGKILL follows even so, and reports the cause.
            let _ = blocking(move || send_sigterm(&later, &record, &cgroup)).await;
        }
    });
    Ok(())
}

/// A job's early signal, if the agent ends it of its own accord and has not just sent that.
fn signal_before_sigterm(record: &Record) -> Option<EarlySignal> {
    let is_due = match record.cause()? {
        Cause::Cancelled | Cause::Requeued | Cause::Exited => false,
        Cause::TimeLimit => record.signalled_at.is_none(),
        _ => true,
    };
    record.request.terms.signal.filter(|signal| is_due && signal.name.0 != Signal::SIGTERM)
}

fn is_still_ending(agent: &Agent, record: &Record) -> bool {
    let is_same = |it: &Arc<Record>| it.created_at == record.created_at && it.kill_at().is_some();
    agent.snapshot().node.record(&record.id).is_some_and(is_same)
}

fn send_sigterm(agent: &Agent, record: &Record, cgroup: &Cgroup) -> Result<()> {
    let (termination, first) =
        Termination::begin(&Processes::read(&pids_of(agent, record, cgroup)?.0, Signal::SIGTERM));
    first.into_iter().for_each(|pid| process::send(pid, Signal::SIGTERM));
    let left = record.kill_at().unwrap_or_default().saturating_sub(now().uptime);
    let late = now().uptime + left * 9 / 10;
    agent.runtime.spawn(terminate_the_rest(agent.clone(), Arc::new(record.clone()), termination, late));
    Ok(())
}

/// A spared process gets SIGTERM once those are gone for whose sake it was spared, and any other at the uptime `late`.
async fn terminate_the_rest(agent: Agent, record: Arc<Record>, mut termination: Termination, late: Duration) {
    while now().uptime < late {
        let count = termination.spared_count() as u64;
        let pause = if count == 0 { LONG_PAUSE } else { PAUSE.max(Duration::from_millis(count)) };
        tokio::time::sleep(pause.min(late.saturating_sub(now().uptime))).await;
        if !is_still_ending(&agent, &record) {
            return;
        }
        let (agent, record) = (agent.clone(), record.clone());
        termination = blocking(move || {
            let unneeded = termination.take_unneeded(process::is_alive);
            if !unneeded.is_empty() {
                terminate_some(&agent, &record, |processes| termination.with_offspring(unneeded, processes));
            }
            termination
        })
        .await;
    }
    blocking(move || terminate_some(&agent, &record, |processes| termination.rest(processes))).await;
}

/// If the processes cannot be listed, SIGKILL follows even so, and reports the cause.
fn terminate_some(agent: &Agent, record: &Record, choose: impl FnOnce(&Processes) -> Vec<u32>) {
    if let Some(Ok((pids, _))) = record.cgroup().map(|cgroup| pids_of(agent, record, cgroup)) {
        choose(&Processes::read(&pids, Signal::SIGTERM))
            .into_iter()
            .for_each(|pid| process::send(pid, Signal::SIGTERM));
    }
}

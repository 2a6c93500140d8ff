//! Making an allocation's cgroup, and putting processes and other cgroups behind its fence.

use std::path::PathBuf;

use anyhow::Result;

use super::{Job, mps};
use crate::agent::{Agent, failed};
use crate::fence::{self, Action};
use crate::ledger::ExaminedCgroup;
use crate::model::{Attached, Code, Member, Owner, ProcessId, Refusal};
use crate::process;

pub(super) fn check(agent: &Agent, Job { record, cgroup, .. }: &Job) -> Result<Vec<Member>, Refusal> {
    if fence::is_there(&cgroup.path) {
        return Err(Code::IdInUse.because(format!("the cgroup {} exists already", cgroup.path.display())));
    }
    let locate = |&Member { process, .. }: &Member| {
        let member = agent.fence.locate(process.pid).map(|location| location.member(cgroup, process));
        process::is_alive(process).then(|| member.map_err(failed))
    };
    record.members.iter().filter_map(locate).collect()
}

/// No process is ever in a cgroup without a label. One that gets no process now has its label once it is active.
pub(super) fn make(agent: &Agent, Job { node, record, cgroup }: &Job) -> Result<(), Refusal> {
    mps::make_folder(agent, record).map_err(failed)?;
    let made = agent.fence.make(cgroup, &record.policy(&node.discovery().classes), &record.request);
    made.and_then(|()| if record.members.is_empty() { Ok(()) } else { fence::write_record(cgroup, record) })
        .map_err(failed)
}

pub(super) fn join_members(agent: &Agent, job: &Job) -> Result<(), Refusal> {
    job.record.members.iter().try_for_each(|member| join(agent, job, member.process))
}

/// Moves a process in, or else leaves it where it was.
pub(super) fn join(agent: &Agent, Job { node, record, cgroup }: &Job, process: ProcessId) -> Result<(), Refusal> {
    let refusal = |error: anyhow::Error| match process::is_alive(process) {
        true => failed(error),
        false => Code::InvalidRequest.because(format!("process {} has ended", process.pid)),
    };
    let location = agent.fence.locate(process.pid).map_err(refusal)?;
    if node.is_inside(process.pid, &location.folders(), &record.id)? {
        return Ok(());
    }
    // A scheduler may gather processes that each had a limit of their own, and sets the limit of their sum itself.
    if record.command.is_some() || record.owner.as_ref().and_then(Owner::uid).is_some_and(|uid| uid != 0) {
        location.limits().and_then(|limits| agent.fence.keep_within(cgroup, limits)).map_err(refusal)?;
    }
    agent.fence.join(cgroup, process).map_err(|error| {
        let _ = agent.fence.move_back(cgroup, &location.member(cgroup, process));
        refusal(error)
    })
}

/// False if a process stays behind, as one that was forked inside does.
pub(super) fn undo(agent: &Agent, Job { record, cgroup, .. }: &Job) -> Result<bool> {
    let moved: Vec<Result<()>> = record.members.iter().map(|member| agent.fence.move_back(cgroup, member)).collect();
    moved.into_iter().collect::<Result<()>>()?;
    // On mock mounts a half-made folder has no `tasks`, and would count as occupied for good.
    Ok(fence::occupants(cgroup)?.pids.is_empty() && fence::remove(cgroup)?)
}

pub(super) fn examine(agent: &Agent, job: &Job, name: String, path: PathBuf) -> Result<ExaminedCgroup, Refusal> {
    let absent = || Code::InvalidRequest.because(format!("there is no cgroup {}", path.display()));
    let cgroup = Attached { name, inode: fence::inode(&path).ok_or_else(absent)?, path };
    if !job.cgroup.attached.contains(&cgroup) {
        check_touchable(agent, cgroup.path.clone())?;
    }
    let remaining = job.cgroup.attached.iter().filter(|old| fence::is_there(&old.path)).cloned().collect();
    Ok(ExaminedCgroup { cgroup, remaining })
}

/// Refuses a cgroup that has the init process, a kernel thread or the agent.
pub(super) fn check_touchable(agent: &Agent, path: PathBuf) -> Result<(), Refusal> {
    process::check_all_touchable(&fence::occupants(&agent.fence.cgroup_at(path)).map_err(failed)?.pids)
}

pub(super) fn attach(Job { node, record, cgroup }: &Job, attached: &Attached, is_new: bool) -> Result<(), Refusal> {
    let fenced = fence::restrict(cgroup, attached, &record.policy(&node.discovery().classes), Action::Repair);
    if fenced.is_err() && is_new {
        let _ = fence::lift(cgroup, attached);
    }
    fenced.map(drop).map_err(failed)
}

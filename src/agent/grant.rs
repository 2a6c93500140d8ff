//! A grant: make the cgroup, fence it, read it back, join, label it, record it as active, answer. A
//! failure at any step undoes them all.
//!
//! The intent is recorded first if there are processes to move, so that recovery can put them back.
//! Without any, a crash leaves either an empty cgroup, which is removed, or a whole and labelled one.

use super::core::{Core, Reply};
use super::{Agent, Caller, Made, failed, gpu_name, join, now};
use crate::fence;
use crate::ledger::Ledger;
use crate::model::{AllocationId, Code, Member, Phase, Refusal, ReleaseReason, Request, Role};
use crate::process;

struct Application {
    id: AllocationId,
    caller: Caller,
    request: Request,
    gpu_names: Option<Vec<String>>,
    /// Jobs that have just ended have had their chance to make room.
    looked_again: bool,
}

impl Agent {
    pub(crate) async fn allocate(&self, caller: Caller, id: AllocationId, request: Request) -> Result<Made, Refusal> {
        caller.may_allocate()?;
        request.check()?;
        let gpu_names = request.gpu_ids.as_ref().map(|names| names.iter().map(|name| gpu_name(name)).collect());
        let application = Application { id: id.clone(), caller, request, gpu_names, looked_again: false };
        self.ask_about(id, move |core, _, reply| core.apply(application, reply)).await
    }
}

impl Core {
    fn apply(&mut self, application: Application, reply: Reply<Made>) {
        let id = application.id.clone();
        let outcome = match self.record(&id) {
            Ok(record) => {
                let repeat = Ledger::check_repeat(&record, &application.caller, &application.request);
                return self.answer(reply, repeat.map(|()| Made { record, is_new: false }));
            }
            Err(refusal) if refusal.code == Code::NotFound => self.admit(&application),
            Err(refusal) => Err(refusal),
        };
        match outcome {
            Ok(()) if self.ledger.record(&id).is_some_and(|record| record.phase == Phase::Queued) => {
                let saved = self.save().inspect_err(|_| self.ledger.withdraw(&id));
                self.conclude(&id, saved, Some(reply));
            }
            Ok(()) => self.prepare(&id, Some(reply)),
            Err(refusal)
                if matches!(refusal.code, Code::InsufficientGpus | Code::LimitReached) && !application.looked_again =>
            {
                let freeing = self.look_at_holders();
                let application = Application { looked_again: true, ..application };
                let again = move |core: &mut Core| core.when_idle(&id, Box::new(|core| core.apply(application, reply)));
                match freeing {
                    Some(other) => self.when_idle(&other, Box::new(again)),
                    None => again(self),
                }
            }
            Err(refusal) => self.answer(reply, Err(refusal)),
        }
    }

    fn admit(&mut self, application: &Application) -> Result<(), Refusal> {
        let Application { id, caller, request, gpu_names, .. } = application;
        if self.shutting_down {
            return Err(Code::NotReady.because("the host is shutting down; ask again once it is back"));
        }
        if let Some(pid) = caller.pid.filter(|_| caller.role == Role::User)
            && let Some(inside) = self.ledger.allocation_at(&self.agent.fence.locate(pid).folders())
        {
            return Err(
                Code::Forbidden.because(format!("you are inside the allocation {inside}, and get no other from there"))
            );
        }
        let member = |pid: u32| {
            let process = self.joinable(caller, pid)?;
            let location = self.agent.fence.locate(process.pid);
            join::check_free(&self.ledger, process.pid, &location, id)?;
            Ok(location.member(&self.agent.fence.plan(id, request), process))
        };
        let mut members: Vec<Member> = request.pids.iter().copied().map(member).collect::<Result<_, Refusal>>()?;
        members.sort_by_key(|member| member.process.pid);
        members.dedup_by_key(|member| member.process);
        let tie = request.tied_to_pid.map(member).transpose()?;
        // Whoever waits goes first, so that a refusal never names an entry that could have started.
        self.promote();
        self.ledger.admit(id.clone(), caller, request.clone(), gpu_names.as_deref(), members, now())?;
        tie.inspect(|tie| self.ledger.tie(id, tie.process));
        Ok(())
    }

    /// Starts the grants whose turn has come.
    pub(super) fn promote(&mut self) {
        while !self.keeper.is_failing()
            && !self.shutting_down
            && let Some(id) = self.ledger.promote()
        {
            self.prepare(&id, None);
        }
    }

    /// Takes a preparing record to active, or undoes it.
    fn prepare(&mut self, id: &AllocationId, reply: Option<Reply<Made>>) {
        let record = match self.make_cgroup(id).and_then(|()| self.record(id)) {
            Ok(record) if !record.members.is_empty() => record,
            outcome => return self.activate(id, outcome.map(drop), reply),
        };
        self.busy.insert(id.clone(), Vec::new());
        let (ledger, id) = (self.ledger.clone(), id.clone());
        self.mover.run(
            move |agent| {
                record.members.iter().try_for_each(|member| join::move_in(agent, &ledger, &record, member.process))
            },
            move |core, joined| {
                core.activate(&id, joined, reply);
                core.idle(&id);
            },
        );
    }

    fn make_cgroup(&mut self, id: &AllocationId) -> Result<(), Refusal> {
        let (agent, inventory, record) = (self.agent.clone(), self.inventory.clone(), self.record(id)?);
        let cgroup = agent.fence.plan(id, &record.request);
        if fence::is_there(&cgroup.path) {
            return Err(Code::IdInUse.because(format!("the cgroup {} exists already", cgroup.path.display())));
        }
        let mut members = record.members.clone();
        if record.waited {
            members.retain(|member| process::is_alive(member.process));
            for member in &mut members {
                *member = agent.fence.locate(member.process.pid).member(&cgroup, member.process);
            }
        }
        if members.is_empty() && !record.members.is_empty() {
            return Err(Code::InvalidRequest.because("the processes in pids have ended"));
        }
        self.ledger.intend(id, cgroup.clone(), members);
        // A plain folder is made in several steps, and half of one would pass for occupied.
        if !record.members.is_empty() || cgroup.mock {
            self.save()?;
        }
        agent.fence.make(&cgroup, &record.policy(&inventory.classes), &record.request).map_err(failed)?;
        // No process is ever in a cgroup without a label.
        if record.members.is_empty() { Ok(()) } else { self.write_label(id) }
    }

    fn activate(&mut self, id: &AllocationId, so_far: Result<(), Refusal>, reply: Option<Reply<Made>>) {
        let outcome = so_far.and_then(|()| {
            self.ledger.activate(id, now());
            self.write_label(id)?;
            self.save()
        });
        if let Err(refusal) = &outcome {
            tracing::warn!(allocation = %id, cause = ?refusal.detail, "a grant failed, and is undone");
            self.undo(id);
            // One that waited has nobody to tell. It keeps its place only if the store is to blame.
            match refusal.code {
                Code::StoreUnavailable => {}
                Code::InvalidRequest => self.ledger.release(id, ReleaseReason::Exited, None, now()),
                _ => self.ledger.release(id, ReleaseReason::EnforcementFailed, None, now()),
            }
        }
        self.conclude(id, outcome, reply);
    }

    fn write_label(&mut self, id: &AllocationId) -> Result<(), Refusal> {
        let record = self.record(id)?;
        self.keeper.label(record).map_err(failed)
    }

    fn conclude(&mut self, id: &AllocationId, outcome: Result<(), Refusal>, reply: Option<Reply<Made>>) {
        let made = outcome.and_then(|()| self.record(id)).map(|record| Made { record, is_new: true });
        let record = made.as_ref().ok().map(|made| made.record.clone());
        if let Some(reply) = reply {
            self.answer(reply, made);
        }
        let Some(record) = record else { return };
        self.afterwards(move || {
            let gpus: Vec<u32> = record.gpus.iter().map(|grant| grant.index).collect();
            let what = if record.phase == Phase::Queued { "queued" } else { "granted" };
            let owner = record.owner.as_ref().map(ToString::to_string);
            tracing::info!(allocation = %record.id, ?owner, ?gpus, "{what}");
        });
    }

    /// Takes back a half-made grant. If processes stay behind in it, so do its GPUs, until they end.
    pub(super) fn undo(&mut self, id: &AllocationId) {
        let Some(record) = self.ledger.record(id).cloned() else { return };
        let cleared = record.cgroup.as_ref().map_or(Ok(true), |cgroup| {
            let sent: Vec<_> = record.members.iter().map(|member| self.agent.fence.send_home(cgroup, member)).collect();
            sent.into_iter().collect::<anyhow::Result<()>>()?;
            // On mock mounts a half-made folder has no `tasks`, and would count as occupied for good.
            anyhow::Ok(fence::occupants(cgroup)?.pids.is_empty() && fence::remove(cgroup)?)
        });
        match self.report(format_args!("/{id}"), "release_failed", cleared) {
            Some(true) => self.ledger.undo(id),
            _ => self.ledger.release(id, ReleaseReason::EnforcementFailed, None, now()),
        }
    }
}

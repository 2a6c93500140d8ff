//! From a caller's request to an event, with what the host says of the processes and users that it names.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::oneshot;

use super::{Agent, Caller, blocking, failed, gpu_name};
use crate::config::CgroupName;
use crate::ledger::{
    Answer, Call, Candidate, Command, CordonRequest, Event, LaunchOrder, NamedProcesses, NewRequest, Ticket,
};
use crate::model::{
    AllocationId, Code, Cordon, Indexes, KnownGpu, Launch, Patterns, Phase, Recipients, Record, Refusal, Request, Role,
    check_priority, check_seconds, shortened,
};
use crate::process::{self, users};

const MAX_CGROUP_NAME_BYTES: usize = 512;

type Reply = Result<Answer, Refusal>;

/// The callers who wait for the ledger.
#[derive(Default)]
pub(super) struct Replies {
    last_ticket: AtomicU64,
    waiting: Mutex<HashMap<Ticket, oneshot::Sender<Reply>>>,
}

impl Replies {
    pub(super) fn deliver(&self, ticket: Ticket, reply: Reply) {
        let caller = self.waiting.lock().expect("no panic is survived").remove(&ticket);
        // The caller may have hung up; what it asked for stands.
        drop(caller.map(|caller| caller.send(reply)));
    }
}

/// The outcome of a request that is safe to repeat.
pub(crate) struct Made {
    pub record: Arc<Record>,
    pub is_new: bool,
}

impl Agent {
    /// `command` is what the caller will run in it, for the record.
    pub(crate) async fn allocate(
        &self,
        caller: Caller,
        id: AllocationId,
        request: Request,
        launch: Option<Launch>,
        command: Option<Vec<String>>,
    ) -> Result<Made, Refusal> {
        let new = self.new_request(&caller, request, launch, command).await?;
        let _room = self.claim_room(&id, new.launch.as_ref()).await?;
        self.call(caller, id, Command::Allocate(Arc::new(new))).await
    }

    /// Queues a job, or with `indexes` an array. False for a repeat.
    pub(crate) async fn submit(
        &self,
        caller: Caller,
        id: AllocationId,
        request: Request,
        launch: Launch,
        indexes: Option<Indexes>,
    ) -> Result<bool, Refusal> {
        for pattern in launch.patterns() {
            Patterns::check(pattern).map_err(|cause| Code::InvalidRequest.because(cause))?;
        }
        let new = NewRequest { indexes, ..self.new_request(&caller, request, Some(launch), None).await? };
        let _room = self.claim_room(&id, new.launch.as_ref()).await?;
        let command = Command::Submit(Arc::new(new));
        match self.ask(|ticket| Event::Call(Call { ticket, caller, id, command })).await? {
            Answer::Allocation { is_new, .. } | Answer::Job { is_new } => Ok(is_new),
            _ => Err(wrong_answer()),
        }
    }

    pub(crate) async fn cancel(
        &self,
        caller: Caller,
        id: AllocationId,
        grace: Duration,
        reason: Option<String>,
    ) -> Result<(), Refusal> {
        self.ask(|ticket| Event::Call(Call { ticket, caller, id, command: Command::Cancel { grace, reason } }))
            .await
            .map(drop)
    }

    async fn new_request(
        &self,
        caller: &Caller,
        mut request: Request,
        launch: Option<Launch>,
        command: Option<Vec<String>>,
    ) -> Result<NewRequest, Refusal> {
        caller.may_allocate()?;
        request.check(launch.as_ref())?;
        for other in request.dependencies_mut() {
            *other = self.resolve(other.clone()).await?;
        }
        // A pid of 0 is that of a caller in a pid namespace that the agent cannot see into.
        let from = caller.pid.filter(|pid| caller.role == Role::User && *pid != 0);
        let (agent, caller, pids, tie) = (self.clone(), caller.clone(), request.pids.clone(), request.tied_to_pid);
        let reads_nothing = launch.is_none() && from.is_none() && !request.names_processes();
        let read_host = move || {
            let mut launch = launch.map(|launch| launch_order(launch, caller.owner.uid())).transpose()?;
            if let Some(order) = &mut launch {
                agent.add_login(Arc::make_mut(&mut order.launch), &caller, order.uid)?;
            }
            Ok::<_, Refusal>((launch, agent.named_processes(from, pids, tie)))
        };
        let (launch, processes) = if reads_nothing { read_host()? } else { blocking(read_host).await? };
        let command =
            launch.as_ref().map(|order| &order.launch.command).or(command.as_ref()).map(|words| shortened(words));
        let gpu_names = request.gpu_ids.as_ref().map(|names| names.iter().map(|name| gpu_name(name)).collect());
        Ok(NewRequest { request, indexes: None, command, launch, gpu_names, processes })
    }

    fn named_processes(
        &self,
        caller: Option<u32>,
        pids: Vec<u32>,
        tie: Option<u32>,
    ) -> Result<NamedProcesses, Refusal> {
        Ok(NamedProcesses {
            caller_cgroups: caller.map_or(Ok(Vec::new()), |pid| self.fence.cgroups_of(pid)).map_err(failed)?,
            members: pids.into_iter().map(|pid| self.candidate(pid)).collect::<Result<_, _>>()?,
            tie: tie.map(|pid| self.candidate(pid)).transpose()?,
        })
    }

    /// With a `grace`, ends its processes. Waits for the release timeout at most.
    pub(crate) async fn release(
        &self,
        caller: Caller,
        id: AllocationId,
        grace: Option<Duration>,
        reason: Option<String>,
    ) -> Result<Arc<Record>, Refusal> {
        let record = self.call(caller, id, Command::Release { grace, reason }).await?.record;
        match record.phase() {
            Phase::Released => Ok(record),
            _ => self.wait(&record.id, Phase::Released, self.settings.cgroups.release_timeout()).await,
        }
    }

    pub(crate) async fn renew(&self, caller: Caller, id: AllocationId) -> Result<Arc<Record>, Refusal> {
        Ok(self.call(caller, id, Command::Renew).await?.record)
    }

    pub(crate) async fn change(
        &self,
        caller: Caller,
        id: AllocationId,
        seconds: Option<u64>,
        priority: Option<i32>,
    ) -> Result<Arc<Record>, Refusal> {
        check_seconds("time_limit_seconds", seconds).and(check_priority(priority))?;
        Ok(self
            .call(caller, id, Command::Change { time_limit: seconds.map(Duration::from_secs), priority })
            .await?
            .record)
    }

    pub(crate) async fn signal(&self, caller: Caller, id: AllocationId, name: &str) -> Result<Arc<Record>, Refusal> {
        let signal = name.parse().map_err(|_| {
            Code::InvalidRequest.because(format!("signal is {name:.40?}, and must be a name such as USR1 or TERM"))
        })?;
        Ok(self.call(caller, id, Command::Signal(signal, Recipients::All)).await?.record)
    }

    pub(crate) async fn join(&self, caller: Caller, id: AllocationId, pid: u32) -> Result<Arc<Record>, Refusal> {
        let agent = self.clone();
        let candidate = blocking(move || agent.candidate(pid)).await;
        Ok(self.call(caller, id, Command::Join(candidate)).await?.record)
    }

    pub(crate) async fn attach(&self, caller: Caller, id: AllocationId, path: String) -> Result<Arc<Record>, Refusal> {
        caller.may_administer("attach a cgroup")?;
        if !path.is_empty() && path.trim_matches('/').is_empty() {
            let detail = "the root cgroup holds the init process and the agent, and cannot be attached";
            return Err(Code::Forbidden.because(detail));
        }
        if path.len() > MAX_CGROUP_NAME_BYTES {
            return Err(Code::InvalidRequest.because(format!("path has more than {MAX_CGROUP_NAME_BYTES} bytes")));
        }
        let name: CgroupName = path.parse().map_err(|error| Code::InvalidRequest.because(format!("path: {error}")))?;
        let command = Command::Attach { name: name.to_string(), path: self.fence.folder_of(&name) };
        Ok(self.call(caller, id, command).await?.record)
    }

    pub(crate) async fn launch(&self, caller: Caller, id: AllocationId, launch: Launch) -> Result<Made, Refusal> {
        caller.may_launch(self.snapshot().node.settings())?;
        launch.check()?;
        let order = blocking(move || launch_order(launch, None)).await?;
        let _room = self.claim_room(&id, Some(&order)).await?;
        self.call(caller, id, Command::Launch(order)).await
    }

    /// Cordons a GPU, or with `None` clears it. Returns it with its index, even if that has made it go.
    pub(crate) async fn cordon(
        &self,
        caller: &Caller,
        gpu: &str,
        cordon: Option<Cordon>,
    ) -> Result<(usize, KnownGpu), Refusal> {
        let (caller, gpu) = (caller.clone(), Some(gpu_name(gpu)));
        match self.ask(|ticket| Event::Cordon(CordonRequest { ticket, caller, gpu, cordon })).await? {
            Answer::Gpu(index, known) => Ok((index, *known)),
            _ => Err(wrong_answer()),
        }
    }

    pub(crate) async fn cordon_node(&self, caller: &Caller, cordon: Option<Cordon>) -> Result<(), Refusal> {
        let caller = caller.clone();
        self.ask(|ticket| Event::Cordon(CordonRequest { ticket, caller, gpu: None, cordon })).await.map(drop)
    }

    /// Gives each job SIGTERM, its grace and SIGKILL, and grants nothing more. The queue is kept.
    pub(crate) fn shut_down(&self) {
        self.send(Event::ShuttingDown);
    }

    /// Returns once the ledger has applied every event that was sent before.
    pub(crate) async fn ping(&self) {
        let _ = self.ask(Event::Ping).await;
    }

    fn candidate(&self, pid: u32) -> Result<Candidate, Refusal> {
        let process::Identity { process, uids } = process::identify(pid)?;
        Ok(Candidate { process, uids, cgroups: self.fence.cgroups_of(process.pid).map_err(failed)? })
    }

    async fn call(&self, caller: Caller, id: AllocationId, command: Command) -> Result<Made, Refusal> {
        match self.ask(|ticket| Event::Call(Call { ticket, caller, id, command })).await? {
            Answer::Allocation { record, is_new } => Ok(Made { record, is_new }),
            _ => Err(wrong_answer()),
        }
    }

    pub(super) async fn ask(&self, event: impl FnOnce(Ticket) -> Event) -> Reply {
        let (ticket, (sender, reply)) =
            (Ticket(self.replies.last_ticket.fetch_add(1, Ordering::Relaxed)), oneshot::channel());
        self.replies.waiting.lock().expect("no panic is survived").insert(ticket, sender);
        self.send(event(ticket));
        reply.await.unwrap_or_else(|_| Err(Code::Internal.because("the agent dropped the request")))
    }
}

/// A launch that names no user is for the local caller with `own_uid`.
fn launch_order(launch: Launch, own_uid: Option<u32>) -> Result<LaunchOrder, Refusal> {
    let uid = match (launch.user.is_empty(), own_uid) {
        (false, _) => users::find_user(&launch.user)?.uid.as_raw(),
        // The caller has just been looked up, and a name service that is down may deny the user.
        (true, Some(uid)) if users::has_known(uid) => uid,
        (true, Some(uid)) => users::find_user(&uid.to_string())?.uid.as_raw(),
        (true, None) => return Err(Code::InvalidRequest.because("the launch needs a user")),
    };
    Ok(LaunchOrder { digest: launch.digest(), launch: Arc::new(launch), uid })
}

pub(super) fn wrong_answer() -> Refusal {
    Code::Internal.because("the agent answered another kind of request")
}

//! Changing jobs, queuing them again and signalling them. Reading what has ended takes time, so that is done here and
//! not in the ledger.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;

use super::{Entry, Source};
use crate::agent::{Agent, Caller};
use crate::ledger::{Call, Command, Event, RequeueCall, RequeueScope};
use crate::model::{AllocationId, Code, Job, JobChange, Outcome, Phase, Recipients, Record, Refusal, SignalName};
use crate::store::Search;

impl Source<'_> {
    /// With its members, and with whether all that it needs to run again is still stored.
    fn whole_job(&self, id: &AllocationId) -> Result<Option<(Arc<Job>, bool)>> {
        let Some(mut job) = self.job(id)? else { return Ok(None) };
        if job.end.is_none() {
            return Ok(Some((job, true)));
        }
        if job.members.is_empty() {
            let members = self.archive()?.members(&job, 0..=u32::MAX)?;
            Arc::make_mut(&mut job).members.extend(members);
        }
        let has_launch = job.template.submitted().map(|it| self.archive()?.has_whole_launch(&it.id)).transpose()?;
        Ok(Some((job, has_launch == Some(true))))
    }

    /// The later jobs that have a member which never started, and that were to run after others. The earliest first.
    fn not_started_after(&self, job: &Job) -> Result<Vec<Arc<Job>>> {
        let numbers = job.last_number() + 1..=u64::MAX;
        let is_let_down = |job: &Job| {
            (job.stopped.is_some() || job.outcomes.contains_key(&Outcome::NotStarted))
                && job.template.request.dependencies().next().is_some()
        };
        let (newest_first, owner, name, id_prefix, letters) = Default::default();
        let search =
            Search { numbers: numbers.clone(), newest_first, owner, name, id_prefix, letters, ended_since: i64::MIN };
        let mut found = self.archive()?.jobs(&search, |job| is_let_down(&job).then(|| Arc::new(job)), usize::MAX)?;
        found.extend(self.snapshot.node.jobs().numbered(numbers).filter(|job| is_let_down(job)).cloned());
        found.sort_by_key(|job| job.number());
        found.dedup_by_key(|job| job.number());
        Ok(found)
    }

    /// The id of the job or the array that `id` names a member or an attempt of.
    fn job_id_of(&self, id: &AllocationId) -> Result<Option<AllocationId>> {
        Ok(self.entry(id)?.map(|entry| entry.request_record().id.clone()))
    }
}

impl Agent {
    /// `id` is that of a job, a member, an array or a plain allocation.
    pub(crate) async fn update_job(&self, caller: Caller, id: &AllocationId, change: JobChange) -> Result<(), Refusal> {
        let (_, found) = self.job(id).await?;
        caller.may_manage(found.entry.request_record())?;
        let (job, index) = match &found.entry {
            Entry::Array(job) => (job, None),
            Entry::Member(job, index) => (job, job.is_array().then_some(*index)),
            Entry::Plain(_)
                if change.is_held.is_some() || change.not_before.is_some() || change.max_running.is_some() =>
            {
                let detail = format!("{id} was not submitted, so only its time limit and its priority can be changed");
                return Err(Code::WrongState.because(detail));
            }
            Entry::Plain(record) => {
                let seconds = change.time_limit.as_ref().map(Duration::as_secs);
                return self.change(caller, record.id.clone(), seconds, change.priority).await.map(drop);
            }
        };
        self.tell_ledger(caller, job.id().clone(), Command::Update(index, change)).await
    }

    /// What never started because of it waits again too. That is seen through even if the caller hangs up.
    pub(crate) async fn requeue(
        &self,
        caller: Caller,
        id: &AllocationId,
        scope: RequeueScope,
        hold: bool,
    ) -> Result<(), Refusal> {
        let (_, found) = self.job(id).await?;
        caller.may_manage(found.entry.request_record())?;
        let (job, index) = match found.entry {
            Entry::Array(job) => (job, None),
            Entry::Member(job, index) if job.template.submitted().is_some() => {
                (job.clone(), job.is_array().then_some(index))
            }
            _ => {
                return Err(
                    Code::WrongState.because(format!("{id} was not submitted, so the agent cannot run it again"))
                );
            }
        };
        let agent = self.clone();
        let work = self.runtime.spawn(async move {
            agent.requeue_one(&caller, job.id(), index, scope, hold).await?;
            agent.requeue_dependents(&caller, job).await
        });
        work.await.unwrap_or_else(|_| Err(Code::NotReady.because("the agent is stopping")))
    }

    async fn requeue_one(
        &self,
        caller: &Caller,
        id: &AllocationId,
        index: Option<u32>,
        scope: RequeueScope,
        hold: bool,
    ) -> Result<(), Refusal> {
        let wanted = id.clone();
        let (_, found) = self.read_jobs(move |source| source.whole_job(&wanted)).await?;
        let (job, can_run) = found.ok_or_else(|| Code::NotFound.because(format!("there is no job {id}")))?;
        if !can_run && !job.is_cancelled() {
            let detail = format!("{id} cannot be requeued: its command is no longer stored; submit it anew");
            return Err(Code::WrongState.because(detail));
        }
        self.tell_ledger(caller.clone(), id.clone(), Command::Requeue(RequeueCall { job, index, scope, hold })).await
    }

    /// A job comes after all that it depends on, so one pass finds the dependents of dependents too.
    async fn requeue_dependents(&self, caller: &Caller, first: Arc<Job>) -> Result<(), Refusal> {
        let mut requeued = BTreeSet::from([first.id().clone()]);
        for job in self.read_jobs(move |source| source.not_started_after(&first)).await?.1 {
            if !self.depends_on(&job, &requeued).await? {
                continue;
            }
            match self.requeue_one(caller, job.id(), None, RequeueScope::LetDown, false).await {
                Ok(()) => drop(requeued.insert(job.id().clone())),
                // It was cancelled, or another that it was to run after has failed too, or its owner is at a limit.
                Err(refusal) if matches!(refusal.code, Code::WrongState | Code::NotFound | Code::LimitReached) => {}
                Err(refusal) => return Err(refusal),
            }
        }
        Ok(())
    }

    async fn depends_on(&self, job: &Job, others: &BTreeSet<AllocationId>) -> Result<bool, Refusal> {
        for (id, _) in job.template.request.dependencies() {
            // The id of a member or of a later attempt has more after a dash.
            let (has_suffix, id) = (id.as_str().contains('-'), id.clone());
            if others.contains(&id)
                || (has_suffix
                    && self
                        .read_jobs(move |source| source.job_id_of(&id))
                        .await?
                        .1
                        .is_some_and(|of| others.contains(&of)))
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// To the running attempt of a job or a member, or to each of an array's.
    pub(crate) async fn signal_job(
        &self,
        caller: Caller,
        id: &AllocationId,
        signal: SignalName,
        to: Recipients,
    ) -> Result<(), Refusal> {
        let (snapshot, found) = self.job(id).await?;
        caller.may_manage(found.entry.request_record())?;
        let is_own = |record: &&Record| match &found.entry {
            Entry::Array(array) => record.attempt.as_ref().is_some_and(|attempt| attempt.job == *array.id()),
            entry => record.first_id() == entry.id(),
        };
        let running = snapshot.node.holding().filter(is_own).filter(|record| record.public_phase() != Phase::Queued);
        let mut has_sent = false;
        for attempt in Vec::from_iter(running.map(|record| record.id.clone())) {
            match self.tell_ledger(caller.clone(), attempt, Command::Signal(signal, to)).await {
                Ok(()) => has_sent = true,
                Err(refusal) if refusal.code == Code::WrongState => {}
                Err(refusal) => return Err(refusal),
            }
        }
        if has_sent {
            Ok(())
        } else {
            Err(Code::WrongState.because(format!("{id} is not running, so it cannot be signalled")))
        }
    }

    async fn tell_ledger(&self, caller: Caller, id: AllocationId, command: Command) -> Result<(), Refusal> {
        self.ask(|ticket| Event::Call(Call { ticket, caller, id, command })).await.map(drop)
    }
}

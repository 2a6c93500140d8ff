//! Reading jobs: the live ones from a snapshot, and the others from the archive.

mod control;
mod entry;
mod list;
mod search;

use std::cell::OnceCell;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
pub(crate) use entry::{Entry, Found};
pub(crate) use list::Selection;
pub(crate) use search::SearchWords;

use super::{Agent, Caller, Snapshot, blocking, unavailable};
use crate::model::{AllocationId, Code, Job, Launch, Record, Refusal, split_member_id};
use crate::process::{short_host_name, user_name};
use crate::store::Reader;

/// One look at the jobs. The snapshot is taken first: what that has forgotten, the store has by then.
struct Source<'a> {
    agent: &'a Agent,
    snapshot: &'a Snapshot,
    /// Opened only when it is needed, so that live jobs can be read while the store cannot.
    reader: OnceCell<Reader>,
}

impl Source<'_> {
    fn archive(&self) -> Result<&Reader> {
        match self.reader.get() {
            Some(reader) => Ok(reader),
            None => self.agent.archive.open().map(|reader| self.reader.get_or_init(|| reader)),
        }
    }

    /// An ended one comes without its members.
    fn job(&self, id: &AllocationId) -> Result<Option<Arc<Job>>> {
        match self.snapshot.node.jobs().get(id) {
            Some(job) => Ok(Some(job.clone())),
            None => Ok(self.archive()?.job(id)?.map(Arc::new)),
        }
    }

    /// `id` is that of a job, a member, any of their attempts, or a plain allocation.
    fn entry(&self, id: &AllocationId) -> Result<Option<Entry>> {
        let node = &self.snapshot.node;
        if let Some(entry) = Entry::live(node, id) {
            return Ok(Some(entry));
        }
        if let Some(job) = self.job(id)? {
            return Ok(Some(Entry::of(job)));
        }
        let record = match node.public_record(id) {
            Some(record) => Some(record),
            None => self.archive()?.record(id)?.map(Arc::new),
        };
        let place = match &record {
            Some(record) => record.attempt.as_ref().map(|attempt| (attempt.job.clone(), attempt.index)),
            None => split_member_id(id).map(|(array, index)| (array, Some(index))),
        };
        if let Some((job, index)) = place
            && let Some(job) =
                self.job(&job)?.filter(|job| job.is_array() == index.is_some() && job.has_index(index.unwrap_or(0)))
        {
            return Ok(Some(Entry::Member(job, index.unwrap_or(0))));
        }
        Ok(record.map(Entry::Plain))
    }

    /// Adds what takes further reading: an ended job's member, and the records of the attempts.
    fn complete(&self, mut entry: Entry) -> Result<Found> {
        let mut attempts = Vec::new();
        match &mut entry {
            Entry::Array(_) => {}
            Entry::Plain(record) => attempts.push(record.clone()),
            Entry::Member(job, index) => {
                if job.end.is_some() && !job.members.contains_key(index) {
                    let members = self.archive()?.members(job, *index..=*index)?;
                    Arc::make_mut(job).members.extend(members);
                }
                for id in
                    job.members.get(index).map_or_else(|| vec![job.member_id(*index)], |member| member.attempts.clone())
                {
                    match self.snapshot.node.public_record(&id) {
                        Some(record) => attempts.push(record),
                        None => attempts.extend(self.archive()?.record(&id)?.map(Arc::new)),
                    }
                }
            }
        }
        Ok(Found { entry, attempts })
    }

    fn launch_of(&self, record: &Record) -> Result<Option<Launch>> {
        let user = record.submitted().map(|submitted| user_name(submitted.uid)).unwrap_or_default();
        Ok(self.archive()?.launch_of(record)?.map(|launch| record.complete_launch(launch, &user, &short_host_name())))
    }

    /// An id that is all digits, and that nothing has, is a number.
    fn resolve(&self, id: &AllocationId, number: u64) -> Result<Option<AllocationId>> {
        let node = &self.snapshot.node;
        if node.record(id).is_some()
            || node.jobs().get(id).is_some()
            || self.archive().and_then(|it| it.has(id)).unwrap_or(false)
        {
            return Ok(None);
        }
        let plain = || node.beside_batch_queue(number..=number).next().map(|record| record.id.clone());
        match node.jobs().id_with_number(number).or_else(plain) {
            Some(id) => Ok(Some(id)),
            None => self.archive()?.id_with_number(number),
        }
    }
}

impl Agent {
    /// It gives the snapshot too, which the answer has to be described with.
    async fn read_jobs<T: Send + 'static>(
        &self,
        read: impl FnOnce(&Source<'_>) -> Result<T> + Send + 'static,
    ) -> Result<(Arc<Snapshot>, T), Refusal> {
        let (agent, snapshot) = (self.clone(), self.snapshot());
        blocking(move || {
            let found = read(&Source { agent: &agent, snapshot: &snapshot, reader: OnceCell::new() });
            Ok((snapshot, found.map_err(unavailable)?))
        })
        .await
    }

    /// The id that a caller means, who may have given a job's number.
    pub(crate) async fn resolve(&self, id: AllocationId) -> Result<AllocationId, Refusal> {
        let Ok(number) = id.as_str().parse::<u64>() else { return Ok(id) };
        Ok(self.read_jobs(move |source| Ok(source.resolve(&id, number)?.unwrap_or(id))).await?.1)
    }

    pub(crate) async fn job(&self, id: &AllocationId) -> Result<(Arc<Snapshot>, Found), Refusal> {
        let wanted = id.clone();
        let read = move |source: &Source<'_>| source.entry(&wanted)?.map(|entry| source.complete(entry)).transpose();
        let (snapshot, found) = self.read_jobs(read).await?;
        Ok((snapshot, found.ok_or_else(|| Code::NotFound.because(format!("there is no job {id}")))?))
    }

    /// The job once it has ended for good, or as it stands after `patience`.
    pub(crate) async fn wait_for_job(
        &self,
        id: &AllocationId,
        patience: Duration,
    ) -> Result<(Arc<Snapshot>, Found), Refusal> {
        let (mut snapshots, (snapshot, found)) = (self.subscribe(), self.job(id).await?);
        if found.entry.end().is_some() || patience.is_zero() {
            return Ok((snapshot, found));
        }
        let id = found.entry.id();
        let ended =
            snapshots.wait_for(|snapshot| Entry::live(&snapshot.node, &id).is_none_or(|entry| entry.end().is_some()));
        drop(tokio::time::timeout(patience, ended).await);
        self.job(&id).await
    }

    /// The launch of an allocation, with the names of its files as it has them.
    pub(in crate::agent) async fn launch_of(&self, record: Arc<Record>) -> Result<Option<Launch>, Refusal> {
        Ok(self.read_jobs(move |source| source.launch_of(&record)).await?.1)
    }

    /// A job's launch as it was sent, for a caller who may manage it. A member has its array's, with its own index.
    pub(crate) async fn job_launch(&self, caller: &Caller, id: &AllocationId) -> Result<Launch, Refusal> {
        let (_, Found { entry, attempts }) = self.job(id).await?;
        caller.may_manage(entry.request_record())?;
        let read = move |source: &Source<'_>| match (attempts.last(), &entry) {
            (Some(record), _) => source.launch_of(record),
            (None, Entry::Member(job, index)) => source.launch_of(&job.first_record(*index)),
            (None, _) => entry.request_record().submitted().map_or(Ok(None), |it| source.archive()?.launch(&it.id)),
        };
        self.read_jobs(read).await?.1.ok_or_else(|| Code::NotFound.because(format!("the agent has no launch for {id}")))
    }
}

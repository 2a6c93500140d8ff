//! New requests, and the queue.

use std::time::Duration;

use super::fit::Among;
use super::{Caller, Ledger};
use crate::model::{AllocationId, Code, Grant, Member, Now, Phase, Record, Refusal, Request, Role};

const MAX_LIVE: usize = 4096;
const MAX_LIVE_PER_USER: usize = 256;

impl Ledger {
    /// Accepts a request under an id that is taken only if it is the same request again.
    pub(crate) fn check_repeat(record: &Record, caller: &Caller, request: &Request) -> Result<(), Refusal> {
        let cause = if record.phase == Phase::Released {
            "it has been released, and an id is used once"
        } else if record.owner.as_ref() != Some(&caller.owner) {
            "it belongs to another caller"
        } else if record.request != *request {
            "it was made by a different request"
        } else {
            return Ok(());
        };
        Err(Code::IdInUse.because(format!("the allocation {} exists: {cause}", record.id)))
    }

    /// Enters a request under a new id, as preparing or queued. `gpu_names` is `request.gpu_ids`
    /// with `/dev` paths turned into numbers.
    pub(crate) fn admit(
        &mut self,
        id: AllocationId,
        caller: &Caller,
        request: Request,
        gpu_names: Option<&[String]>,
        members: Vec<Member>,
        now: Now,
    ) -> Result<(), Refusal> {
        let limited = caller.role == Role::User;
        let record = Record {
            serial: self.book.last_serial + 1,
            owner: Some(caller.owner.clone()),
            limited,
            wanted: gpu_names.map(|names| self.resolve_all(names)).transpose()?,
            members,
            time_limit: request.time_limit_seconds.map(Duration::from_secs).or(self.quota.max_time.filter(|_| limited)),
            lease_ends: request.lease_seconds.map(|seconds| now.plus(Duration::from_secs(seconds))),
            ..Record::new(id, request, &self.terms.boot_id, now)
        };
        self.check_satisfiable(&record)?;
        self.check_limits(&record)?;
        match self.grant_now(&record) {
            Ok(gpus) => self.book.put(Record { phase: Phase::Preparing, gpus, ..record }),
            Err(_) if record.request.queue => self.book.put(Record { waited: true, ..record }),
            Err(refusal) => return Err(refusal),
        }
        Ok(())
    }

    /// Gives the first entry whose turn has come its GPUs, and makes it preparing.
    pub(crate) fn promote(&mut self) -> Option<AllocationId> {
        let head = self.head_of_queue()?;
        let (id, gpus) = (head.id.clone(), self.place(head)?);
        self.book.update(&id, |record| (record.phase, record.gpus) = (Phase::Preparing, gpus));
        Some(id)
    }

    /// The entry that nothing may overtake: the first that waits only for others to finish.
    pub(super) fn head_of_queue(&self) -> Option<&Record> {
        let mut entries = self.queue().map(|id| &*self.book.records[id]);
        entries.find(|record| self.check_quota(record).is_ok() && self.fits(record, Among::InService))
    }

    fn grant_now(&self, record: &Record) -> Result<Vec<Grant>, Refusal> {
        if record.request.count() == 0 {
            return Ok(Vec::new());
        }
        self.check_quota(record)?;
        if let Some(head) = self.head_of_queue() {
            return Err(Code::InsufficientGpus.because(format!("{} is waiting for GPUs, and comes first", head.id)));
        }
        self.place(record).ok_or_else(|| Code::InsufficientGpus.because(self.shortage(record)))
    }

    fn check_quota(&self, record: &Record) -> Result<(), Refusal> {
        let held = self.book.tally(record.owner.as_ref()).gpus;
        match self.quota.max_gpus {
            Some(most) if record.limited && held + record.request.count() > most => Err(Code::LimitReached.because(
                format!("you hold {held} GPUs and ask for {}; users.max_gpus is {most}", record.request.count()),
            )),
            _ => Ok(()),
        }
    }

    /// The limits that waiting does not help with.
    fn check_limits(&self, record: &Record) -> Result<(), Refusal> {
        let reached = |detail: String| Err(Code::LimitReached.because(detail));
        if self.book.live >= MAX_LIVE {
            return reached(format!("the node has {MAX_LIVE} live allocations, which is its limit"));
        }
        if !record.limited {
            return Ok(());
        }
        if self.book.tally(record.owner.as_ref()).allocations >= MAX_LIVE_PER_USER {
            return reached(format!("you have {MAX_LIVE_PER_USER} live allocations, which is the limit for one user"));
        }
        if let Some(most) = self.quota.max_gpus.filter(|most| record.request.count() > *most) {
            return reached(format!("you ask for {} GPUs; users.max_gpus is {most}", record.request.count()));
        }
        match self.quota.max_time.zip(record.time_limit) {
            Some((most, asked)) if asked > most => {
                reached(format!("you ask for {} seconds; users.max_seconds is {}", asked.as_secs(), most.as_secs()))
            }
            _ => Ok(()),
        }
    }
}

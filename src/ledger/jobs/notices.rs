//! Notices of jobs' ends. A job stays in the ledger until its notice has run, so that none is lost in a restart.

use std::sync::Arc;

use imbl::{OrdMap, OrdSet};

use super::Jobs;
use super::attempts::fresh_id;
use crate::ledger::allocation::{Records, WorkList};
use crate::model::{
    AllocationId, Attempt, Job, NOTICE_TIME_LIMIT, News, NoticeProgress, Now, Outcome, Owner, OwnerKey, Record,
    Request, words,
};

/// So many of one owner's notices run at once. Nobody waits for another's.
const AT_ONCE: usize = 4;

#[derive(Clone, Debug, Default)]
struct OwnersNotices {
    /// By the jobs' numbers.
    due: OrdSet<u64>,
    running: OrdSet<u64>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Notices(OrdMap<Option<OwnerKey>, OwnersNotices>);

impl Notices {
    pub(super) fn index(&mut self, job: &Job, enter: bool) {
        if !job.has_notice_pending() {
            return;
        }
        let owner = job.template.owner.as_ref().map(Owner::key);
        let mut own = self.0.remove(&owner).unwrap_or_default();
        let numbers = if job.notice == Some(NoticeProgress::Due) { &mut own.due } else { &mut own.running };
        let _ = if enter { numbers.insert(job.number()) } else { numbers.remove(&job.number()) };
        if !own.due.is_empty() || !own.running.is_empty() {
            self.0.insert(owner, own);
        }
    }
}

impl Jobs {
    /// The record of a notice that is to start now, outside the queue.
    pub(in crate::ledger) fn start_notice(&mut self, records: &Records, work: &WorkList, now: Now) -> Option<Record> {
        let may_start = self.notices.0.values().filter(|own| own.running.len() < AT_ONCE);
        let due = may_start.filter_map(|own| self.get(self.by_number.get(own.due.get_min()?)?));
        // A job that has ended at once may still be being stored, and be refused.
        let job = due.filter(|job| !work.is_busy(job.id())).min_by_key(|job| job.number())?.clone();
        let (template, number) = (&job.template, records.last_number() + 1);
        let id = fresh_id(job.id(), 'n', &format!("{number} {}", now.wall));
        let attempt = Attempt {
            news: Some(Arc::new(News::of(&job, job.end?))),
            ..Attempt::first(id.clone(), number, template.submitted().cloned())
        };
        self.update(job.id(), |job| job.notice = Some(NoticeProgress::Started(id.clone())));
        Some(Record {
            serial: number,
            owner: template.owner.clone(),
            time_limit: Some(NOTICE_TIME_LIMIT),
            attempt: Some(attempt),
            ..Record::new(id, Request { gpu_count: Some(0), ..Request::default() }, &template.boot_id, now)
        })
    }

    /// Without a `record`, it was lost before it could start.
    pub(super) fn on_notice_ended(&mut self, job: &AllocationId, id: &AllocationId, record: Option<&Record>) {
        if self.get(job).is_none_or(|job| job.notice != Some(NoticeProgress::Started(id.clone()))) {
            return;
        }
        let failed = |detail: String| NoticeProgress::Failed(id.clone(), detail);
        let progress = match record.map(|record| (record.outcome().unwrap_or(Outcome::Unknown), record.exit_code())) {
            None | Some((Outcome::Interrupted, _)) => NoticeProgress::Due,
            Some((Outcome::Succeeded, _)) => NoticeProgress::Sent(id.clone()),
            Some((Outcome::Failed, Some(code))) => failed(format!("it exited with {code}")),
            Some((Outcome::TimedOut, _)) => failed(format!("it took more than {}", words::duration(NOTICE_TIME_LIMIT))),
            Some((outcome, _)) => failed(format!("it has ended as {}", outcome.in_words())),
        };
        self.update(job, |job| job.notice = Some(progress));
    }

    /// After a restart.
    pub(super) fn resume_notice(&mut self, job: &Job, records: &Records) {
        if let Some(NoticeProgress::Started(id)) = &job.notice {
            let record = records.get(id).map(|record| &**record);
            if record.is_none_or(|record| record.released_at().is_some()) {
                self.on_notice_ended(job.id(), id, record);
            }
        }
    }
}

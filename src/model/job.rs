//! A job: what a user has submitted. It has one member, or is an array of them. Each run of a member is an attempt,
//! in an allocation of its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use imbl::{OrdMap, OrdSet};
use jiff::Timestamp;

use super::{
    AllocationId, Blocker, Cause, CommandReport, Condition, Ending, Indexes, InvalidName, JobChange, Launch, News,
    NoticeProgress, Outcome, Patterns, Record, State,
};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Job {
    /// The queued record that each member starts as a copy of. Its id and serial are the job's id and number.
    pub template: Arc<Record>,
    /// `None` unless it is an array.
    pub indexes: Option<Indexes>,
    /// The jobs, members and plain allocations that it is to run after, and that have not ended.
    pub waits_for: Vec<AllocationId>,
    /// What it asks of those. Of one that is not here, it asks success.
    pub conditions: Vec<(AllocationId, Condition)>,
    /// The arrays in its `after_each` that have ended, each with its members that have not succeeded.
    pub failed_before: Vec<(AllocationId, Indexes)>,
    /// By index, the members that have had a record. The others are *unopened*, and cost nothing until their turn.
    /// A job that is no array has the one member 0.
    pub members: OrdMap<u32, JobMember>,
    /// The members that had ended, and are to run again. They count as unopened, and their old ends do not count.
    pub to_rerun: OrdSet<u32>,
    /// How often such members have been added, and when last.
    pub round: u32,
    pub requeued_at: Option<Timestamp>,
    /// How many members have ended with each outcome.
    pub outcomes: BTreeMap<Outcome, u32>,
    /// What has ended it as a whole. Its unopened members end by this, without starting.
    pub stopped: Option<Ending>,
    pub started_at: Option<Timestamp>,
    pub end: Option<JobEnd>,
    /// Once an array has ended, its members that have not succeeded.
    pub failed_members: Option<Indexes>,
    pub notice: Option<NoticeProgress>,
    /// Its template's request no longer has the `max_running` that was sent.
    pub has_new_max_running: bool,
    /// The changes to it as a whole that an open member may not have had yet, by rising number. They are stored
    /// before any member gets them, so no crash leaves one half made.
    pub changes: Vec<(u32, JobChange)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct JobMember {
    /// The oldest first. Never empty.
    pub attempts: Vec<AllocationId>,
    /// Its job's, when the last was added.
    pub round: u32,
    pub end: Option<JobEnd>,
}

/// How a job, or a member, has ended for good.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct JobEnd {
    pub at: Timestamp,
    pub outcome: Option<Outcome>,
    pub exit_code: Option<i32>,
}

/// An allocation's place in its job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attempt {
    pub job: AllocationId,
    /// `None` unless the job is an array.
    pub index: Option<u32>,
    pub array_number: Option<u64>,
    /// That of the job, or of the member.
    pub number: u64,
    /// How many attempts came before it.
    pub earlier: u32,
    pub previous: Option<AllocationId>,
    pub next: Option<AllocationId>,
    /// It has been cancelled, so no other follows, whatever has ended it.
    pub is_last: bool,
    /// `None` for a request that only waits for other jobs.
    pub launch: Option<Submitted>,
    pub reruns: Reruns,
    /// The number of the last of its job's `changes` that it has had.
    pub last_change: u32,
    /// If it runs the notice of another job's end, with that job's launch.
    pub news: Option<Arc<News>>,
}

/// How many of its job's retries and continuations have been used before an attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Reruns {
    pub retries: u32,
    pub continuations: u32,
    /// A caller has asked for another attempt, however this one ends.
    pub is_requeued: bool,
}

/// A launch that came with the request. The launch itself is in the store only, once for the whole job.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Submitted {
    /// The id that the store has it under.
    pub id: AllocationId,
    /// Tells a repeat from a different launch.
    pub digest: String,
    pub uid: u32,
    /// It came as a job, and not with a request for an allocation. So the names of its output files have patterns.
    pub has_patterns: bool,
}

impl Attempt {
    pub(crate) fn first(job: AllocationId, number: u64, launch: Option<Submitted>) -> Self {
        let (index, array_number, previous, next, reruns, news) = Default::default();
        let (earlier, is_last, last_change) = (0, false, 0);
        Self { job, index, array_number, number, earlier, previous, next, is_last, launch, reruns, last_change, news }
    }

    pub(crate) fn first_id(&self) -> AllocationId {
        self.index.and_then(|index| member_id(&self.job, index).ok()).unwrap_or_else(|| self.job.clone())
    }

    /// The launch of its job, with this attempt's index. What a job that has submitted it was told is left out.
    pub(crate) fn specialise(&self, mut launch: Launch) -> Launch {
        if self.launch.as_ref().is_some_and(|submitted| submitted.has_patterns) {
            launch.env.retain(|name, _| !SOME_JOBS_VARIABLES.contains(&name.as_str()));
        }
        if let Some(index) = self.index {
            launch.env.insert("GPUFENCE_ARRAY_INDEX".into(), index.to_string());
        }
        launch
    }
}

/// The agent sets these for some jobs, and so would not replace them for the others.
const SOME_JOBS_VARIABLES: [&str; 7] = [
    "GPUFENCE_ARRAY_INDEX",
    "GPUFENCE_ARRAY_NUMBER",
    "GPUFENCE_SCRIPT",
    "GPUFENCE_SCRIPT_FOLDER",
    "GPUFENCE_OUTCOME",
    "GPUFENCE_EXIT_CODE",
    "GPUFENCE_SUMMARY",
];

impl Record {
    pub(crate) fn last_change(&self) -> u32 {
        self.attempt.as_ref().map_or(0, |attempt| attempt.last_change)
    }

    /// Applies one of its job's `changes`.
    pub(crate) fn apply_job_change(&mut self, number: u32, change: JobChange) {
        change.apply_to(self);
        if let Some(attempt) = &mut self.attempt {
            attempt.last_change = number;
        }
    }

    /// Its job's launch as it runs it, for the user with this name on the host with this one.
    pub(crate) fn complete_launch(&self, launch: Launch, user: &str, host: &str) -> Launch {
        if let Some(news) = self.news() {
            return news.launch(launch, host);
        }
        let mut launch = self.expand_patterns(launch, user, host);
        let index = self.attempt.as_ref().and_then(|attempt| attempt.index);
        if launch.required_file_except.take().zip(index).is_some_and(|(excepted, index)| excepted.contains(index)) {
            launch.required_file = None;
        }
        if self.submitted().is_some() {
            super::set_thread_count(&mut launch.env, self.request.cpus);
        }
        launch
    }

    pub(crate) fn expand_patterns(&self, mut launch: Launch, user: &str, host: &str) -> Launch {
        let attempt = self.attempt.as_ref().filter(|_| self.submitted().is_some_and(|it| it.has_patterns));
        let Some(attempt) = attempt else { return launch };
        let program = launch.command.first().and_then(|program| program.rsplit('/').next()).unwrap_or_default();
        let member_of = attempt.index.map(|index| (attempt.array_number.unwrap_or(0), index));
        let name = self.request.name.as_deref().unwrap_or(program);
        let patterns = Patterns { id: &attempt.first_id(), number: attempt.number, member_of, name, user, host };
        for file in launch.output.iter_mut().chain(&mut launch.error).chain(&mut launch.required_file) {
            *file = patterns.expand(file).unwrap_or_else(|_| file.clone());
        }
        launch
    }
}

impl JobEnd {
    /// `None` until it is released.
    pub(crate) fn of(record: &Record) -> Option<Self> {
        Some(Self { at: record.released_at()?, outcome: record.outcome(), exit_code: record.exit_code() })
    }
}

impl JobMember {
    pub(crate) fn last_attempt(&self) -> &AllocationId {
        self.attempts.last().expect("a member has had an attempt")
    }
}

/// It fails only if the id would be too long.
pub(crate) fn member_id(array: &AllocationId, index: u32) -> Result<AllocationId, InvalidName> {
    format!("{array}-{index}").parse()
}

/// The array and the index that an id would name, if there were such an array.
pub(crate) fn split_member_id(id: &AllocationId) -> Option<(AllocationId, u32)> {
    let (array, digits) = id.as_str().rsplit_once('-')?;
    let index = digits.parse::<u32>().ok().filter(|index| index.to_string() == digits)?;
    Some((array.parse().ok()?, index))
}

impl Job {
    pub(crate) fn new(template: Record, indexes: Option<Indexes>, waits_for: Vec<AllocationId>) -> Self {
        let (members, outcomes) = Default::default();
        Self {
            template: Arc::new(template),
            indexes,
            waits_for,
            conditions: Vec::new(),
            failed_before: Vec::new(),
            members,
            to_rerun: OrdSet::new(),
            round: 0,
            requeued_at: None,
            outcomes,
            stopped: None,
            started_at: None,
            end: None,
            failed_members: None,
            notice: None,
            has_new_max_running: false,
            changes: Vec::new(),
        }
    }

    pub(crate) fn id(&self) -> &AllocationId {
        &self.template.id
    }

    pub(crate) fn number(&self) -> u64 {
        self.template.serial
    }

    /// An array's members have the numbers that follow its own.
    pub(crate) fn last_number(&self) -> u64 {
        self.number() + self.indexes.as_ref().map_or(0, |indexes| indexes.as_slice().len() as u64)
    }

    pub(crate) fn is_array(&self) -> bool {
        self.indexes.is_some()
    }

    /// Those of all its members, in rising order.
    pub(crate) fn all_indexes(&self) -> &[u32] {
        self.indexes.as_ref().map_or(&[0], Indexes::as_slice)
    }

    pub(crate) fn has_index(&self, index: u32) -> bool {
        self.all_indexes().binary_search(&index).is_ok()
    }

    pub(crate) fn member_id(&self, index: u32) -> AllocationId {
        let id = if self.is_array() { member_id(self.id(), index).ok() } else { None };
        id.unwrap_or_else(|| self.id().clone())
    }

    pub(crate) fn member_number(&self, index: u32) -> u64 {
        let (Ok(place) | Err(place)) = self.all_indexes().binary_search(&index);
        self.number() + if self.is_array() { place as u64 + 1 } else { 0 }
    }

    /// The id of the job, or of the member, that has this number.
    pub(crate) fn id_with_number(&self, number: u64) -> Option<AllocationId> {
        match number.checked_sub(self.number())? {
            0 => Some(self.id().clone()),
            place => Some(self.member_id(*self.indexes.as_ref()?.as_slice().get(usize::try_from(place - 1).ok()?)?)),
        }
    }

    /// Its end, as it follows from its members'. `None` while a member has not ended.
    pub(crate) fn end_of_members(&self) -> Option<JobEnd> {
        if (self.outcomes.values().sum::<u32>() as usize) < self.all_indexes().len() {
            return None;
        }
        let ends = || self.members.values().filter_map(|member| member.end);
        if !self.is_array() {
            return ends().next();
        }
        Some(JobEnd {
            at: ends().map(|end| end.at).max()?,
            outcome: Some(super::outcome::of_array(&self.outcomes, self.stopped.as_ref().map(|ending| ending.cause))),
            exit_code: ends().find(|end| super::outcome::is_failure(end.outcome)).map_or(Some(0), |end| end.exit_code),
        })
    }

    /// Whether a member waits for a record: its first, or the first since a requeue.
    pub(crate) fn is_unopened(&self, index: u32) -> bool {
        self.end.is_none() && (!self.members.contains_key(&index) || self.to_rerun.contains(&index))
    }

    /// `None` until the member has ended for good.
    pub(crate) fn member_end(&self, index: u32) -> Option<JobEnd> {
        self.members.get(&index).filter(|_| !self.to_rerun.contains(&index))?.end
    }

    /// The attempt of a member that is open, and has not ended.
    pub(crate) fn open_attempt(&self, index: u32) -> Option<&AllocationId> {
        self.members.get(&index).filter(|member| member.end.is_none()).map(JobMember::last_attempt)
    }

    /// Takes back the ends of these members, and its own.
    pub(crate) fn run_again(&mut self, ended: &[u32], now: Timestamp) {
        if ended.is_empty() && self.end.is_some() {
            return;
        }
        (self.stopped, self.end, self.failed_members, self.notice) = (None, None, None, None);
        (self.round, self.requeued_at) = (self.round + 1, Some(now));
        self.to_rerun.extend(ended.iter().copied());
        self.count_outcomes();
    }

    /// For one from the store. Its own row is not written each time that a member is opened again.
    pub(crate) fn settle_reruns(&mut self) {
        let is_pending =
            |index: &u32| self.members.get(index).is_some_and(|it| it.round < self.round && it.end.is_some());
        self.to_rerun = self.to_rerun.iter().copied().filter(is_pending).collect();
        self.count_outcomes();
    }

    fn count_outcomes(&mut self) {
        self.outcomes.clear();
        for (_, member) in self.members.iter().filter(|(index, _)| !self.to_rerun.contains(*index)) {
            if let Some(end) = member.end {
                *self.outcomes.entry(end.outcome.unwrap_or(Outcome::Unknown)).or_default() += 1;
            }
        }
    }

    /// What it asks of one that it waits for. It may be named in several lists.
    pub(crate) fn conditions_on(&self, other: &AllocationId) -> Vec<Condition> {
        let listed =
            Vec::from_iter(self.conditions.iter().filter(|(id, _)| id == other).map(|(_, condition)| *condition));
        if listed.is_empty() { vec![Condition::Succeeded] } else { listed }
    }

    /// None of its members can start before another job has ended.
    pub(crate) fn waits_as_a_whole(&self) -> bool {
        self.waits_for.iter().any(|other| self.conditions_on(other) != [Condition::EachSucceeded])
    }

    pub(crate) fn waits_by_member(&self) -> bool {
        self.conditions.iter().any(|(_, condition)| *condition == Condition::EachSucceeded)
    }

    /// As a whole, or member by member. That is final.
    pub(crate) fn is_cancelled(&self) -> bool {
        self.stopped.as_ref().is_some_and(|ending| ending.cause == Cause::Cancelled)
            || (self.end.is_some() && self.outcomes.keys().eq([&Outcome::Cancelled]))
    }

    pub(crate) fn has_notice_pending(&self) -> bool {
        matches!(self.notice, Some(NoticeProgress::Due | NoticeProgress::Started(_)))
    }

    /// When it ended, once nothing more is to be done for it. Until then the ledger keeps it, and loads it at a start.
    pub(crate) fn closed_at(&self) -> Option<Timestamp> {
        self.end.filter(|_| !self.has_notice_pending()).map(|end| end.at)
    }

    /// How many members are still unopened.
    pub(crate) fn unopened(&self) -> usize {
        if self.end.is_some() {
            0
        } else {
            self.all_indexes().len().saturating_sub(self.members.len()) + self.to_rerun.len()
        }
    }

    /// How many of those wait for their turn: all of them, unless it has been stopped.
    pub(crate) fn unopened_waiting(&self) -> usize {
        if self.stopped.is_some() { 0 } else { self.unopened() }
    }

    /// The record that an unopened member would get now.
    pub(crate) fn first_record(&self, index: u32) -> Record {
        let mut record = Record::clone(&self.template);
        (record.id, record.serial) = (self.member_id(index), self.member_number(index));
        if let Some(attempt) = &mut record.attempt {
            (attempt.index, attempt.number) = (self.is_array().then_some(index), record.serial);
            attempt.array_number = self.is_array().then_some(self.number());
        }
        record.state = match &self.stopped {
            Some(ending) => record.released(ending.clone(), &CommandReport::default(), ending.since.wall),
            None if record.delay.is_held => State::queued(Some(Blocker::Held)),
            None => State::queued((!self.waits_for.is_empty()).then_some(Blocker::Dependency)),
        };
        record
    }
}

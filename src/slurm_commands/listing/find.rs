//! From Slurm's ids and the agent's lists to rows.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result};

use super::row::Row;
use crate::client::{Client, when_ready};
use crate::model::member_id;
use crate::wire::{AllocationId, Code, Indexes, Job, JobFilter, State, Timestamp};

/// For so long Slurm's controller remembers a job that has ended: the default of `MinJobAge`.
pub(in crate::slurm_commands) const RECENT: Duration = Duration::from_secs(300);

/// As in `7`, `7_3`, `7_[1-4]` and `7.batch`.
#[derive(Debug)]
pub(in crate::slurm_commands) struct JobName {
    pub number: u64,
    pub indexes: Option<Indexes>,
    pub step: Option<String>,
}

impl FromStr for JobName {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let read = || {
            let (job, step) = text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step.to_owned())));
            let (number, indexes) = job.split_once('_').unwrap_or((job, "*"));
            let indexes = indexes.trim_start_matches('[').split([']', '%']).next()?;
            let indexes = if indexes == "*" { None } else { Some(indexes.parse().ok()?) };
            Some(Self { number: number.parse().ok()?, indexes, step })
        };
        read().with_context(|| format!("Invalid job id {text:.80}"))
    }
}

impl JobName {
    /// The job or the whole array.
    fn job(&self, client: &Client) -> Result<Option<Job>> {
        // Somebody may have chosen these digits as the id of another job.
        let job = find(client, &self.number.to_string().parse()?)?;
        if job.as_ref().is_none_or(|job| job.number == self.number) {
            return Ok(job);
        }
        let filter = JobFilter { after: self.number.checked_sub(1), limit: Some(1), ..JobFilter::default() };
        Ok(when_ready(|| client.jobs(&filter))?.jobs.pop().filter(|job| job.number == self.number))
    }

    /// What the agent calls the job, the array or the members. `None` if there is no such thing.
    pub(in crate::slurm_commands) fn ids(&self, client: &Client) -> Result<Option<Vec<AllocationId>>> {
        let Some(job) = self.job(client)? else { return Ok(None) };
        let Some(wanted) = &self.indexes else { return Ok(Some(vec![job.id])) };
        let all = job.array.as_ref().map_or(&[][..], |array| array.indexes.as_slice());
        let there = wanted.as_slice().iter().filter(|index| all.binary_search(index).is_ok());
        let ids = there.map(|index| member_id(&job.id, *index)).collect::<Result<Vec<_>, _>>()?;
        Ok(Some(ids).filter(|ids| !ids.is_empty()))
    }

    /// Empty if there is no such thing.
    pub(in crate::slurm_commands) fn jobs(&self, client: &Client) -> Result<Vec<Job>> {
        if self.indexes.is_none() {
            return Ok(Vec::from_iter(self.job(client)?));
        }
        self.ids(client)?.unwrap_or_default().iter().filter_map(|id| find(client, id).transpose()).collect()
    }
}

fn find(client: &Client, id: &AllocationId) -> Result<Option<Job>> {
    match when_ready(|| client.job(id)) {
        Err(error) if error.code() == Some(Code::NotFound) => Ok(None),
        found => Ok(Some(found?)),
    }
}

/// How to make rows of jobs.
pub(in crate::slurm_commands) struct Rows<'a> {
    pub client: &'a Client,
    /// Jobs that ended before this are left out. With `None`, all that have ended are.
    pub ended_since: Option<Timestamp>,
    /// An array's waiting members get a row each, in place of one for all.
    pub splits_arrays: bool,
}

impl Rows<'_> {
    /// One page of jobs is in memory at a time. With `brief` in the filter, a row has no command, folder or files.
    pub(in crate::slurm_commands) fn matching(&self, filter: JobFilter) -> impl Iterator<Item = Result<Row>> {
        let filter =
            JobFilter { ended: self.ended_since.is_none().then_some(false), since: self.ended_since, ..filter };
        self.client.all_jobs(filter).map(|job| self.of_one(job?)).flat_map(|rows| {
            let (rows, error) = rows.map_or_else(|error| (Vec::new(), Some(error)), |rows| (rows, None));
            rows.into_iter().map(Ok).chain(error.map(Err))
        })
    }

    /// A job may be there twice, and a member beside its array.
    pub(in crate::slurm_commands) fn of(&self, jobs: Vec<Job>) -> Result<Vec<Row>> {
        let arrays = BTreeSet::from_iter(jobs.iter().filter(|job| job.array.is_some()).map(|job| job.number));
        let (mut seen, mut rows) = (BTreeSet::new(), Vec::new());
        for job in jobs {
            if seen.insert(job.number) && job.member_of.as_ref().is_none_or(|it| !arrays.contains(&it.number)) {
                rows.extend(self.of_one(job)?);
            }
        }
        Ok(rows)
    }

    fn of_one(&self, mut job: Job) -> Result<Vec<Row>> {
        self.complete_command(&mut job);
        let job = Rc::new(job);
        let mut rows = if job.array.is_some() { self.of_array(job)? } else { vec![Row::new(job, None)] };
        rows.retain(|row| row.job.ended_at.is_none_or(|end| self.ended_since.is_some_and(|since| end >= since)));
        Ok(rows)
    }

    /// A list has only the start of a command, which may end among the names of a batch job's files.
    fn complete_command(&self, job: &mut Job) {
        if job.command.as_ref().and_then(|words| words.last()).is_some_and(|last| last.ends_with('…'))
            && let Ok(launch) = self.client.job_launch(&job.id)
        {
            job.command = Some(launch.command);
        }
    }

    /// Of the members that wait and those that have ended, it reads the fewer, unless it has to show the latter.
    fn of_array(&self, array: Rc<Job>) -> Result<Vec<Row>> {
        let summary = array.array.clone().context("it is no array")?;
        let count = |state: State| summary.states.get(&state).copied().unwrap_or(0);
        let in_state = |state: Option<State>, since: Option<Timestamp>| {
            let filter = JobFilter {
                state,
                since,
                ended: (state.is_none() && since.is_none()).then_some(false),
                ..JobFilter::default()
            };
            self.client.all_members(&array.id, filter).collect::<Result<Vec<_>, _>>()
        };
        let index_of = |job: &Job| job.member_of.as_ref().map_or(0, |it| it.index);
        let mut members = BTreeMap::new();
        let mut waiting = BTreeSet::new();
        if count(State::Queued) <= count(State::Released) {
            members.extend(in_state(None, self.ended_since)?.into_iter().map(|job| (index_of(&job), job)));
            waiting.extend(members.iter().filter(|(_, job)| job.state == State::Queued).map(|(index, _)| *index));
        } else {
            // In the order in which a member goes through them, so that none is missed that moves on meanwhile.
            for state in [State::Active, State::Releasing, State::Released] {
                if count(State::Queued) < summary.size {
                    members.extend(in_state(Some(state), None)?.into_iter().map(|job| (index_of(&job), job)));
                }
            }
            waiting.extend(summary.indexes.as_slice().iter().filter(|index| !members.contains_key(index)));
        }
        members.retain(|index, _| !waiting.contains(index));

        let mut rows = Vec::new();
        for mut member in members.into_values() {
            member.command.clone_from(&array.command);
            rows.push(Row::new(Rc::new(member), None));
        }
        let groups =
            if self.splits_arrays { waiting.into_iter().map(|index| [index].into()).collect() } else { vec![waiting] };
        let groups = groups.into_iter().filter_map(Indexes::of);
        rows.extend(
            groups.map(|indexes| Row { is_split: self.splits_arrays, ..Row::new(array.clone(), Some(indexes)) }),
        );
        Ok(rows)
    }
}

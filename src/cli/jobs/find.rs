//! From what a user calls a job to that job.
//!
//! A word is the name of one of the caller's jobs; or else an id or a number; or else the start of an id.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow, bail};

use crate::cli::connect::when_ready;
use crate::cli::output;
use crate::client::Client;
use crate::model::outcome::is_failure;
use crate::wire::{Allocation, AllocationId, Code, Job, JobFilter, State};

/// Above this many jobs, reading a whole list is quicker than asking about each.
const MANY: usize = 200;

/// The jobs that the words mean, each once. All are found before anything is done to one, since a word may be wrong.
pub(super) fn find_each(client: &Client, words: &[String]) -> Result<Vec<Job>> {
    let mut found = Vec::new();
    if words.len() > MANY {
        let listed = Listed::read(client, words)?;
        for word in words {
            found.extend(listed.get(word).map_or_else(|| by_id(client, word), Ok)?);
        }
    } else {
        for word in words {
            found.extend(find(client, word)?);
        }
    }
    Ok(without_repeats(found))
}

/// Of several jobs with one name, the newest that runs, or else the newest.
pub(super) fn find_one(client: &Client, word: &str) -> Result<Job> {
    let found = find(client, word)?;
    let count = found.len();
    let job = found.into_iter().max_by_key(|job| job.state == State::Active).expect("finding none is an error");
    if count > 1 {
        output::note(format_args!("{count} jobs are called {word}; this is {}", job.id));
    }
    Ok(job)
}

/// All attempts of the job that the word means, the oldest first. A later attempt's own id means only that one.
pub(in crate::cli) fn find_attempts(client: &Client, word: &str) -> Result<Vec<Allocation>> {
    let job = one_member(client, find_one(client, word)?)?;
    let attempt = attempt_of(&job, word)?;
    Ok(if attempt.id.as_str() == word && attempt.id != job.id { vec![attempt.clone()] } else { job.attempts })
}

/// The job's attempt that has the word as its id, or else its last one.
pub(super) fn attempt_of<'a>(job: &'a Job, word: &str) -> Result<&'a Allocation> {
    let is_name = job.request.name.as_deref() == Some(word);
    job.attempts.iter().find(|attempt| !is_name && attempt.id.as_str() == word).map_or_else(|| last_attempt(job), Ok)
}

pub(super) fn last_attempt(job: &Job) -> Result<&Allocation> {
    job.attempts.last().with_context(|| format!("{} ended so long ago that only its outcome is kept", job.id))
}

/// The job itself, unless it is an array. For that, the newest member that runs; once it has ended, the first that has
/// not succeeded; or else the newest.
pub(super) fn one_member(client: &Client, job: Job) -> Result<Job> {
    let Some(array) = &job.array else { return Ok(job) };
    let newest = JobFilter { newest_first: true, limit: Some(1), ..JobFilter::default() };
    let filter = if array.states.contains_key(&State::Active) {
        JobFilter { state: Some(State::Active), ..newest.clone() }
    } else if is_failure(job.outcome) {
        JobFilter { failed: true, newest_first: false, ..newest.clone() }
    } else {
        newest.clone()
    };
    let members = |filter: JobFilter| client.all_members(&job.id, filter);
    let member = members(filter).chain(members(newest)).next();
    let member = member.with_context(|| format!("{} ended so long ago that only its outcome is kept", job.id))??;
    output::note(format_args!("{} is an array; this is its member {}", job.id, member.id));
    Ok(member)
}

/// Never none. The oldest comes first.
fn find(client: &Client, word: &str) -> Result<Vec<Job>> {
    let named = JobFilter { mine: true, name: Some(word.into()), ..JobFilter::default() };
    let newest = client.all_jobs(JobFilter { newest_first: true, limit: Some(1), ..named.clone() }).next();
    let Some(newest) = newest.transpose()? else { return by_id(client, word) };
    let mut found: Vec<Job> = client.all_jobs(JobFilter { ended: Some(false), ..named }).collect::<Result<_, _>>()?;
    found.push(newest);
    Ok(without_repeats(found))
}

/// The job with this id or number, or else the only one whose id starts like this.
fn by_id(client: &Client, word: &str) -> Result<Vec<Job>> {
    if let Ok(id) = word.parse() {
        match when_ready(|| client.job(&id)) {
            Err(error) if error.code() == Some(Code::NotFound) => {}
            found => return Ok(vec![found?]),
        }
    }
    let mut found: Vec<Job> = Vec::new();
    // Allocations can be grouped by the `array` in their requests, without being one job.
    let is_grouped = |job: &Job| job.request.array.as_ref().is_some_and(|array| array.id == word);
    if !word.is_empty() {
        for job in client.all_jobs(JobFilter { id_prefix: Some(word.into()), ..JobFilter::default() }) {
            let job = job?;
            if let Some(first) = found.first().filter(|first| !(is_grouped(first) && is_grouped(&job))) {
                bail!("{word:?} is the start of several ids, such as {} and {}; give more of it", first.id, job.id);
            }
            found.push(job);
        }
    }
    if found.is_empty() {
        let error = anyhow!("no job has the id or number {word}, and none of yours has that name");
        return Err(output::hint(error, "list your jobs: gpufence jobs"));
    }
    Ok(found)
}

fn without_repeats(mut jobs: Vec<Job>) -> Vec<Job> {
    let mut seen = BTreeSet::new();
    jobs.retain(|job| seen.insert(job.number));
    jobs
}

/// What many words mean, as far as the caller's jobs and the members of the arrays among them tell.
#[derive(Default)]
struct Listed {
    /// The newest job with each name, after those that have not ended.
    by_name: BTreeMap<String, Vec<Job>>,
    /// If the words name every member of a large array, each stands for the array.
    by_id: BTreeMap<String, Job>,
}

impl Listed {
    fn read(client: &Client, words: &[String]) -> Result<Self> {
        let (words, mut listed) = (BTreeSet::from_iter(words.iter().map(String::as_str)), Self::default());
        for job in client.all_jobs(JobFilter { mine: true, ..JobFilter::default() }) {
            let job = job?;
            if let Some(name) = job.request.name.clone().filter(|name| words.contains(name.as_str())) {
                let named = listed.by_name.entry(name).or_default();
                named.pop_if(|earlier| earlier.ended_at.is_some());
                named.push(job.clone());
            }
            listed.keep_if_wanted(job, &words);
        }
        let mut counts: BTreeMap<AllocationId, usize> = BTreeMap::new();
        for array in words.iter().filter_map(|word| word.rsplit_once('-')?.0.parse().ok()) {
            *counts.entry(array).or_default() += 1;
        }
        for (array, _) in counts.into_iter().filter(|(_, count)| *count > MANY) {
            listed.read_members(client, &array, &words)?;
        }
        Ok(listed)
    }

    /// It adds nothing if the words only look like the ids of an array's members.
    fn read_members(&mut self, client: &Client, id: &AllocationId, words: &BTreeSet<&str>) -> Result<()> {
        let job = match when_ready(|| client.job(id)) {
            Err(error) if error.code() == Some(Code::NotFound) => return Ok(()),
            job => job?,
        };
        let Some(array) = job.array.as_ref().filter(|_| job.id == *id) else { return Ok(()) };
        let ids = Vec::from_iter(array.indexes.as_slice().iter().map(|index| format!("{id}-{index}")));
        if ids.iter().all(|id| words.contains(id.as_str()) && !self.by_name.contains_key(id)) {
            self.by_id.extend(ids.into_iter().map(|id| (id, job.clone())));
            return Ok(());
        }
        for member in client.all_members(&job.id, JobFilter::default()) {
            self.keep_if_wanted(member?, words);
        }
        Ok(())
    }

    fn keep_if_wanted(&mut self, job: Job, words: &BTreeSet<&str>) {
        if words.contains(job.id.as_str()) {
            self.by_id.insert(job.id.to_string(), job);
        }
    }

    fn get(&self, word: &str) -> Option<Vec<Job>> {
        self.by_name.get(word).cloned().or_else(|| Some(vec![self.by_id.get(word)?.clone()]))
    }
}

//! What readers are told of the queue: each allocation's position, why it waits, and when it may start.
//!
//! An array's unopened members stand right behind its next one. Blocked allocations stand behind all that are ready.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use jiff::Timestamp;

use super::entries::{Entry, Place};
use super::inputs::Inputs;
use crate::ledger::capacity::Among;
use crate::ledger::{NodeState, Subject};
use crate::model::{Now, Record, WaitReason, Waiting, words};
use crate::schedule::{self, ESTIMATED, Job, Reason, Time};

/// The queue of one [`NodeState`], at one moment.
#[derive(Clone)]
pub(crate) struct Forecast {
    now: Timestamp,
    inputs: Inputs,
    plan: schedule::Forecast,
    /// By serial, for a job and then its followers. The first reader that needs them works them out.
    starts: OnceLock<HashMap<u64, Vec<schedule::Starts>>>,
    /// By serial, once [`Self::prepare_for_list`] has been called.
    positions: OnceLock<HashMap<u64, usize>>,
}

/// What is told of one queued allocation.
pub(crate) struct Outlook {
    /// It counts from 1.
    pub position: usize,
    pub waiting: Waiting,
    /// The first hundred have them.
    pub starts: Starts,
}

/// A queued record's entry. For an array's unopened member it is the next member's, and how far behind that it is.
type InLine<'a> = Option<(&'a Entry, usize)>;

/// When an allocation starts, if no new one goes before it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Starts {
    pub latest: Option<Timestamp>,
    pub likely: Option<Timestamp>,
}

impl From<schedule::Starts> for Starts {
    fn from(schedule::Starts { latest, likely }: schedule::Starts) -> Self {
        let moment = |time: Option<Time>| Timestamp::from_microsecond(time?).ok();
        Self { latest: moment(latest), likely: moment(likely) }
    }
}

impl Forecast {
    pub(crate) fn new(node: &NodeState, now: Now) -> Self {
        let inputs = Inputs::new(node, now);
        let plan = inputs.ask(node, None, |plan| plan.forecast());
        Self { now: now.wall, inputs, plan, starts: OnceLock::new(), positions: OnceLock::new() }
    }

    fn in_order<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a Arc<Job>> {
        self.plan.in_order().chain(node.schedule.blocked.iter())
    }

    /// `count` of the queue in its order, after the first `skipped`.
    pub(crate) fn part(&self, node: &NodeState, mut skipped: usize, count: usize) -> Vec<Arc<Record>> {
        let mut part = Vec::new();
        for job in self.in_order(node) {
            if part.len() == count {
                break;
            }
            if skipped >= job.members() {
                skipped -= job.members();
                continue;
            }
            let Some(record) = node.planned(job.serial) else { continue };
            let skipped = std::mem::take(&mut skipped);
            part.extend((skipped == 0).then(|| record.clone()));
            if let Some(array) = node.jobs.of(record).filter(|_| job.followers > 0) {
                let unopened = array.all_indexes().iter().filter(|index| array.is_unopened(**index));
                let wanted = unopened.skip(skipped.saturating_sub(1)).take(count - part.len());
                part.extend(wanted.map(|index| Arc::new(array.first_record(*index))));
            }
        }
        part
    }

    /// The queue in its order, with only the first of each array's members.
    pub(crate) fn folded<'a>(&'a self, node: &'a NodeState) -> impl Iterator<Item = &'a Arc<Record>> {
        let mut seen = HashSet::new();
        let records = self.in_order(node).filter_map(|job| node.planned(job.serial));
        records.filter(move |record| node.jobs.of(record).is_none_or(|job| seen.insert(job.number())))
    }

    /// Goes through the whole queue once, which is cheaper than finding every position by itself.
    pub(crate) fn prepare_for_list(&self, node: &NodeState) {
        let next = |position: &mut usize, job: &Arc<Job>| {
            Some((job.serial, std::mem::replace(position, *position + job.members())))
        };
        self.positions.get_or_init(|| self.in_order(node).scan(1, next).collect());
    }

    /// `is_own` if the reader is its owner or an admin.
    pub(crate) fn outlook(&self, node: &NodeState, record: &Record, is_own: bool) -> Outlook {
        let entry = node.entry_of(record);
        let position = self.position(node, entry);
        let starts = self.starts(node, entry.filter(|_| record.blocker().is_none() && position <= ESTIMATED));
        Outlook { position, waiting: self.waiting(node, record, entry, is_own), starts }
    }

    fn position(&self, node: &NodeState, entry: InLine<'_>) -> usize {
        let Some((Entry { job, place, .. }, behind)) = entry else { return node.queue_length().max(1) };
        let known = self.positions.get().and_then(|positions| positions.get(&job.serial).copied());
        behind
            + known.unwrap_or_else(|| match place {
                Place::Blocked { .. } => 1 + self.plan.members() + node.schedule.blocked.members_before(job),
                _ => self.plan.position(job),
            })
    }

    fn waiting(&self, node: &NodeState, record: &Record, entry: InLine<'_>, is_own: bool) -> Waiting {
        if let Some(waiting) = node.jobs.explain(record, is_own) {
            return waiting;
        }
        let found = entry.and_then(|(Entry { job, .. }, behind)| match self.plan.reason(job) {
            None | Some(Reason::Gpus) if behind > 0 => Some((job, Reason::Order(job.serial))),
            reason => Some((job, reason?)),
        });
        match (found, node.warnings.get(Subject::Node("store"), "store_unavailable")) {
            (Some((job, reason)), _) => node.explain(record, job, &reason, self.now),
            (None, Some(warning)) => Waiting::for_host(&warning.detail, true),
            (None, None) => WaitReason::Gpus.because(
                "its turn has come, so it is about to start; if it does not, see the warnings in `gpufence status`",
            ),
        }
    }

    fn starts(&self, node: &NodeState, entry: InLine<'_>) -> Starts {
        let Some((entry, behind)) = entry else { return Starts::default() };
        let all = self.starts.get_or_init(|| self.inputs.ask(node, None, |plan| plan.starts(&self.plan, ESTIMATED)));
        all.get(&entry.job.serial).and_then(|members| members.get(behind)).copied().unwrap_or_default().into()
    }
}

impl NodeState {
    fn entry_of(&self, record: &Record) -> InLine<'_> {
        if let Some(entry) = self.schedule.entries.get(&record.id) {
            return Some((entry, 0));
        }
        let (array, index) = self.jobs.member(&record.id)?;
        let entry = self.schedule.entries.get(self.schedule.next_members.get(array.id())?)?;
        let (Ok(place) | Err(place)) = array.all_indexes().binary_search(&index);
        // Counted from the end, where few members have been opened.
        let opened = array.members.range(index..).count().saturating_sub(array.to_rerun.range(index..).count());
        let unopened_from_it_on = array.all_indexes().len() - place - opened;
        Some((entry, 1 + array.unopened().saturating_sub(unopened_from_it_on)))
    }

    /// What a request would be told if it were queued now. With no position it would start at once.
    pub(super) fn forecast_for(&self, record: &Record, now: Now) -> (Option<(usize, Waiting)>, Starts) {
        let job = self.newcomer(record, now);
        let (wait, starts) = Inputs::new(self, now).ask(self, Some(record), |plan| plan.forecast_newcomer(&job));
        (wait.map(|(position, reason)| (position, self.explain(record, &job, &reason, now.wall))), starts.into())
    }

    pub(super) fn explain(&self, record: &Record, job: &Job, reason: &Reason, now: Timestamp) -> Waiting {
        let mut detail = reason.in_words(job, &self.policy).unwrap_or_default();
        if reason.is_excess() {
            detail.push_str(", so it cannot start unless that limit is raised");
        }
        match *reason {
            Reason::Limit { .. } | Reason::TooWideForLong { .. } => WaitReason::Limit.because(detail),
            Reason::Cpus { .. } => WaitReason::Cpus.because(detail),
            Reason::Memory { .. } => WaitReason::Memory.because(detail),
            Reason::KeptForShortJobs | Reason::Promised => WaitReason::Gpus.because(detail),
            Reason::Withheld => match self.host_fault(record) {
                Some(fault) => WaitReason::Host.because(fault),
                None => WaitReason::Withheld.because(self.shortage(record, now)),
            },
            Reason::Reservation(place) => {
                let limit = record
                    .time_limit
                    .map_or("no time limit".into(), |it| format!("a time limit of {}", words::duration(it)));
                let id = self.inventory().reservations.keys().nth(place);
                let reservation = id.map(|id| self.inventory.describe_reservation(id)).unwrap_or_default();
                WaitReason::Reservation.because(format!("with {limit}, it could run into {reservation}"))
            }
            Reason::Gpus if self.fits(record, Among::Free) => WaitReason::Gpus
                .because("the GPUs that are free are reserved or kept for another job, and the others are in use"),
            Reason::Gpus => WaitReason::Gpus.because(self.shortage(record, now)),
            Reason::Order(serial) => {
                let first = self.planned(serial).map_or("another job".into(), |first| first.id.to_string());
                WaitReason::Order.because(format!("{first} is ahead of it in the queue"))
            }
        }
    }
}

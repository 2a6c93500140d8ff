//! Pages of jobs, and of an array's members.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::Result;
use jiff::Timestamp;

use super::{Entry, Found, SearchWords, Source};
use crate::agent::{Agent, Snapshot};
use crate::ledger::NodeState;
use crate::model::{AllocationId, Code, OwnerKey, Phase, Refusal};
use crate::store::Search;

/// An ended array's members are read so many at a time.
const MEMBERS_AT_ONCE: usize = 1000;

/// `wire::JobFilter` says what each field means.
pub(crate) struct Selection {
    pub phase: Option<Phase>,
    pub ended: Option<bool>,
    pub failed: bool,
    pub owner: Option<String>,
    /// The caller, if it asks for its own.
    pub own: Option<OwnerKey>,
    pub name: Option<String>,
    pub id_prefix: Option<String>,
    pub search: SearchWords,
    pub labels: Vec<(String, String)>,
    pub since: Option<Timestamp>,
    pub newest_first: bool,
    pub limit: usize,
    pub after: Option<u64>,
}

/// With the number that the next page comes after, if there is one.
type Page = (Vec<Found>, Option<u64>);

impl Selection {
    fn accepts(&self, node: &NodeState, entry: &Entry) -> bool {
        let (record, end) = (entry.request_record(), entry.end());
        let (owner, request) = (record.owner.as_ref(), &record.request);
        record.news().is_none()
            && (self.name.is_none() || request.name == self.name)
            && (self.own.is_none() || owner.map(|owner| owner.key()) == self.own)
            && (self.owner.is_none() || owner.map(ToString::to_string) == self.owner)
            && self.id_prefix.as_ref().is_none_or(|start| entry.id().as_str().starts_with(start))
            && self.search.fit(entry)
            && self.labels.iter().all(|(key, value)| request.labels.get(key) == Some(value))
            && self.ended.is_none_or(|ended| ended == end.is_some())
            && self.since.zip(end).is_none_or(|(since, end)| end.at >= since)
            && (!self.failed || entry.has_failure())
            && self.phase.is_none_or(|phase| {
                if phase == Phase::Released { end.is_some() } else { entry.phases(node).contains_key(&phase) }
            })
    }

    fn may_have_ended(&self) -> bool {
        self.ended != Some(false) && self.phase.is_none_or(|phase| phase == Phase::Released)
    }

    /// `None` if there is no number left.
    fn numbers(&self) -> Option<RangeInclusive<u64>> {
        Some(match (self.after, self.newest_first) {
            (None, _) => 0..=u64::MAX,
            (Some(after), false) => after.checked_add(1)?..=u64::MAX,
            (Some(after), true) => 0..=after.checked_sub(1)?,
        })
    }

    fn in_order<'a, T: 'a>(&self, rising: impl DoubleEndedIterator<Item = T> + 'a) -> Box<dyn Iterator<Item = T> + 'a> {
        if self.newest_first { Box::new(rising.rev()) } else { Box::new(rising) }
    }

    /// One more than a page, which tells whether another follows.
    fn first_of(&self, node: &NodeState, rising: impl DoubleEndedIterator<Item = Entry>) -> Vec<Entry> {
        self.in_order(rising).filter(|entry| self.accepts(node, entry)).take(self.limit + 1).collect()
    }
}

impl Source<'_> {
    fn list(&self, selection: &Selection) -> Result<Page> {
        let (node, Some(numbers)) = (&self.snapshot.node, selection.numbers()) else { return Ok(Page::default()) };
        let mut entries = Vec::new();
        if selection.may_have_ended() {
            let search = Search {
                numbers: numbers.clone(),
                newest_first: selection.newest_first,
                owner: selection.own.clone(),
                name: selection.name.clone(),
                id_prefix: selection.id_prefix.clone(),
                letters: selection.search.letters(),
                ended_since: selection.since.map_or(i64::MIN, |since| since.as_microsecond()),
            };
            let (accept, most) = (|entry: Entry| selection.accepts(node, &entry).then_some(entry), selection.limit + 1);
            entries.extend(self.archive()?.jobs(&search, |job| accept(Entry::of(Arc::new(job))), most)?);
            entries.extend(self.archive()?.plain_records(
                &search,
                |record| accept(Entry::Plain(Arc::new(record))),
                most,
            )?);
        }
        let plain = node
            .beside_batch_queue(numbers.clone())
            .filter(|record| record.is_public() && node.jobs().of(record).is_none());
        entries.extend(selection.first_of(node, plain.cloned().map(Entry::Plain)));
        entries.extend(selection.first_of(node, node.jobs().numbered(numbers).cloned().map(Entry::of)));
        // One that has ended since the snapshot is in both, and counts as the snapshot has it.
        let by_number: BTreeMap<_, _> =
            entries.into_iter().map(|entry| ((entry.number(), entry.id()), entry)).collect();
        self.page(selection, selection.in_order(by_number.into_values()).collect())
    }

    /// `None` if there is no such array.
    fn members(&self, id: &AllocationId, selection: &Selection) -> Result<Option<Page>> {
        let Some(job) = self.job(id)?.filter(|job| job.is_array()) else { return Ok(None) };
        let Some(numbers) = selection.numbers() else { return Ok(Some(Page::default())) };
        let all = job.all_indexes();
        let before = all.partition_point(|index| job.member_number(*index) < *numbers.start());
        let until = all.partition_point(|index| job.member_number(*index) <= *numbers.end());
        let mut entries = Vec::new();
        for indexes in selection.in_order(all[before..until].chunks(MEMBERS_AT_ONCE)) {
            let mut job = job.clone();
            if job.members.is_empty() && job.end.is_some() {
                let members = self.archive()?.members(&job, indexes[0]..=indexes[indexes.len() - 1])?;
                Arc::make_mut(&mut job).members.extend(members);
            }
            entries.extend(
                selection.first_of(&self.snapshot.node, indexes.iter().map(|index| Entry::Member(job.clone(), *index))),
            );
            if entries.len() > selection.limit {
                break;
            }
        }
        self.page(selection, entries).map(Some)
    }

    fn page(&self, selection: &Selection, mut entries: Vec<Entry>) -> Result<Page> {
        let next = (entries.len() > selection.limit).then(|| entries[selection.limit - 1].number());
        entries.truncate(selection.limit);
        Ok((entries.into_iter().map(|entry| self.complete(entry)).collect::<Result<_>>()?, next))
    }
}

impl Agent {
    pub(crate) async fn jobs(&self, selection: Selection) -> Result<(Arc<Snapshot>, Page), Refusal> {
        self.read_jobs(move |source| source.list(&selection)).await
    }

    pub(crate) async fn members(
        &self,
        id: &AllocationId,
        selection: Selection,
    ) -> Result<(Arc<Snapshot>, Page), Refusal> {
        let array = id.clone();
        let (snapshot, page) = self.read_jobs(move |source| source.members(&array, &selection)).await?;
        Ok((snapshot, page.ok_or_else(|| Code::NotFound.because(format!("there is no array {id}")))?))
    }
}

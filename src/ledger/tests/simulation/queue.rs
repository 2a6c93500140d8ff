//! The queue's counts, lists and positions agree with a count of every job and record.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::Simulation;
use super::checks::promise;
use crate::ledger::*;
use crate::model::*;

impl Simulation {
    pub(super) fn check_queue(&self) -> Result<(), String> {
        let node = self.world.ledger.node();
        let live = || node.records().filter(|record| record.phase() != Phase::Released);
        let mut unopened: Vec<(AllocationId, &Record)> = Vec::new();
        for job in node.jobs().numbered(0..=u64::MAX).filter(|job| job.stopped.is_none() && job.end.is_none()) {
            let indexes = job
                .indexes
                .iter()
                .flat_map(Indexes::as_slice)
                .filter(|it| !job.members.contains_key(*it) || job.to_rerun.contains(*it));
            unopened.extend(indexes.map(|index| (format!("{}-{index}", job.id()).parse().unwrap(), &*job.template)));
        }
        let queued = live().filter(|record| record.phase() == Phase::Queued).map(|it| (it.id.clone(), &**it));
        let mut waiting: BTreeMap<AllocationId, &Record> = queued.chain(unopened.clone()).collect();

        let length = node.queue_length();
        promise!(self, QueueIsCounted, length == waiting.len(), "it has {length}, and not {}", waiting.len());
        // Members that end by the thousand do so in slices, between which none stands in line for the rest.
        let may_lack_next = |job: &Arc<Job>| job.waits_by_member() || !job.failed_before.is_empty();
        if self.world.ledger.next_tick() == Some(Duration::ZERO) && node.jobs().waiting_arrays().any(may_lack_next) {
            return Ok(());
        }
        // An array that is still being stored has its room in the queue, but no place yet.
        let has_place = |record: &Record| node.jobs().of(record).is_none_or(|job| !job.members.is_empty());
        waiting.retain(|_, record| has_place(record));

        let mut by_owner: BTreeMap<_, (usize, usize)> = BTreeMap::new();
        for record in waiting.values() {
            let sums = by_owner.entry(record.owner.as_ref().map(Owner::key)).or_default();
            *sums = (sums.0 + 1, sums.1 + record.request.count());
        }
        let sums = node.queue_by_owner().map(|(it, count, gpus)| (it.owner.as_ref().map(Owner::key), (count, gpus)));
        let sums = BTreeMap::from_iter(sums);
        promise!(self, QueueIsCounted, sums == by_owner, "its owners have {sums:?}, and not {by_owner:?}");

        // The id of a member that is to run again is that of a released allocation.
        unopened.retain(|(id, _)| self.record(id).is_none());
        let all = BTreeSet::from_iter(live().map(|it| it.id.clone()).chain(unopened.into_iter().map(|(id, _)| id)));
        let arrivals = Vec::from_iter(node.arrivals(None, false).map(|record| (record.serial, record.id.clone())));
        let is_whole = arrivals.len() == all.len() && arrivals.iter().all(|(_, id)| all.contains(id));
        promise!(self, QueueIsListed, is_whole && arrivals.is_sorted(), "the arrivals are {arrivals:?}, of {all:?}");
        if waiting.is_empty() {
            return Ok(());
        }

        let forecast = Forecast::new(node, self.world.now);
        let list = forecast.part(node, 0, usize::MAX);
        let ids = BTreeSet::from_iter(list.iter().map(|record| &record.id));
        promise!(
            self,
            QueueIsListed,
            list.len() == ids.len() && ids.into_iter().eq(waiting.keys()),
            "{:?}, and not {:?}",
            Vec::from_iter(list.iter().map(|it| &it.id)),
            waiting.keys()
        );
        let positions = || Vec::from_iter(list.iter().map(|record| forecast.outlook(node, record, true).position));
        let alone = positions();
        forecast.prepare_for_list(node);
        let agree = alone.iter().copied().eq(1..=list.len()) && positions() == alone;
        promise!(self, PositionsAgree, agree, "the positions are {alone:?}, and in a list {:?}", positions());
        Ok(())
    }
}

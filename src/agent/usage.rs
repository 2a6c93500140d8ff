//! GPU time by owner.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;

use super::{Agent, blocking, now, unavailable};
use crate::model::Refusal;
use crate::store::Hold;

impl Agent {
    /// The GPU-seconds of each owner within a period.
    pub(crate) async fn usage(
        &self,
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<BTreeMap<Option<String>, f64>, Refusal> {
        let [since, until] =
            [since.unwrap_or(Timestamp::MIN), until.unwrap_or(Timestamp::MAX)].map(|at| at.as_microsecond());
        // The snapshot comes first: what it has forgotten, the store has by then.
        let (agent, snapshot, now) = (self.clone(), self.snapshot(), now().wall);
        blocking(move || {
            let mut sums: BTreeMap<Option<String>, f64> = BTreeMap::new();
            let mut count = |hold: Hold<'_>| {
                let microseconds = hold.ended.min(until) - hold.began.max(since);
                if microseconds > 0 {
                    *sums.entry(hold.owner).or_default() += hold.gpus * microseconds as f64 / 1e6;
                }
            };
            let live: Vec<Hold<'_>> = snapshot.node.records().filter_map(|record| Hold::of(record, now)).collect();
            let counted: HashSet<(&str, i64)> = live.iter().map(|hold| (hold.id, hold.began)).collect();
            live.into_iter().for_each(&mut count);
            agent.archive.holds(since, until, |hold| {
                if !counted.contains(&(hold.id, hold.began)) {
                    count(hold);
                }
            })?;
            sums.values_mut().for_each(|sum| *sum = (*sum * 1e6).round() / 1e6);
            Ok(sums)
        })
        .await
        .map_err(unavailable)
    }
}

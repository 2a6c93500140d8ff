//! Usage in a period: what the store has, and what running allocations have used since.

use std::collections::{BTreeSet, HashMap, HashSet};

use jiff::Timestamp;

use super::{Agent, now, unavailable};
use crate::model::{Code, Interval, MAX_SPLIT_SUMS, Refusal, UsageBy, UsageKey, UsageSplit, UsageSums};
use crate::process::users;

impl Agent {
    /// The sums for each of `splits`. It reads the store, and may wait for the name service.
    pub(crate) fn usage(
        &self,
        splits: &[UsageSplit],
        since: Option<Timestamp>,
        until: Option<Timestamp>,
    ) -> Result<Vec<UsageSums>, Refusal> {
        let [since, until] =
            [since.unwrap_or(Timestamp::MIN), until.unwrap_or(Timestamp::MAX)].map(|at| at.as_microsecond());
        // The snapshot comes first: what it has forgotten, the store has by then.
        let (snapshot, now) = (self.snapshot(), now().wall);
        let live: Vec<Interval> = snapshot.node.records().filter_map(|record| Interval::of(record, now)).collect();
        let counted: HashSet<(&str, i64)> =
            live.iter().map(|interval| (interval.id.as_str(), interval.began)).collect();
        let mut all = vec![UsageSums::new(); splits.len()];
        let mut count = |interval: &Interval| {
            all.iter_mut().zip(splits).for_each(|(sums, split)| interval.add_to(sums, split, since, until))
        };
        live.iter().for_each(&mut count);
        let count_stored = |interval: Interval| {
            if !counted.contains(&(interval.id.as_str(), interval.began)) {
                count(&interval);
            }
        };
        self.archive.open().and_then(|archive| archive.intervals(since, until, count_stored)).map_err(unavailable)?;
        if all.iter().zip(splits).any(|(sums, split)| split.has_too_many(sums)) {
            let detail =
                format!("that would be more than {MAX_SPLIT_SUMS} sums; ask for a shorter time, or split it less");
            return Err(Code::InvalidRequest.because(detail));
        }
        let named = |(sums, split): (UsageSums, &UsageSplit)| match (&split.by, &split.then_by) {
            (UsageBy::Group, _) => with_group_names(sums, |key| &mut key.key),
            (_, Some(UsageBy::Group)) => with_group_names(sums, |key| &mut key.second_key),
            _ => sums,
        };
        Ok(all.into_iter().zip(splits).map(named).collect())
    }
}

/// A group that has no name, or the same as another, keeps its number.
fn with_group_names(sums: UsageSums, group: fn(&mut UsageKey) -> &mut Option<String>) -> UsageSums {
    let mut sums = Vec::from_iter(sums);
    let gids = BTreeSet::from_iter(sums.iter_mut().filter_map(|(key, _)| group(key).as_ref()?.parse::<u32>().ok()));
    let found = users::group_names(gids.iter().copied().collect());
    let (mut taken, mut names) = (HashSet::<String>::from_iter(gids.iter().map(u32::to_string)), HashMap::new());
    for gid in gids {
        if let Some(name) = found.get(&gid).filter(|name| taken.insert(name.to_string())) {
            names.insert(gid.to_string(), name);
        }
    }
    for gid in sums.iter_mut().filter_map(|(key, _)| group(key).as_mut()) {
        if let Some(name) = names.get(gid) {
            gid.clone_from(name);
        }
    }
    sums.into_iter().collect()
}

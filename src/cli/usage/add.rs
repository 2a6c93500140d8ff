//! Adding up the sums of several hosts. Owners and groups go by their names, since one person's uids may differ.

use std::collections::BTreeMap;

use super::{Columns, Key, Sums};
use crate::model::{UsageBy, UsageKey, UsageSum, UsageSums};
use crate::wire::{OwnerUsage, Usage};

/// One row for each combination of keys. Among `all_hosts`, a key that means something only on its own host names that.
pub(super) fn rows(columns: &Columns, hosts: &[(String, Sums)], all_hosts: bool) -> Vec<OwnerUsage> {
    let mut added = UsageSums::new();
    for (host, sums) in hosts {
        for row in &sums.rows {
            let mut given = [&row.key, &row.second_key].into_iter().cloned();
            let mut value = |column: &Key| match (column, if *column == Key::Host { None } else { given.next()? }) {
                (Key::Host, _) => Some(host.clone()),
                (Key::Of(by), Some(key)) if all_hosts && is_local(by, &key) => Some(format!("{key}@{host}")),
                (Key::Of(_), key) => key,
            };
            let (key, second_key) = (value(&columns.by), columns.then_by.as_ref().and_then(value));
            added.entry(UsageKey { period: row.period.clone(), key, second_key }).or_default().add(&row.sum());
        }
    }
    Usage::of(added).usage
}

/// A GPU is one host's, and so is a uid or gid for which that host knew no name.
fn is_local(by: &UsageBy, key: &str) -> bool {
    let is_number = |text: &str| text.parse::<u32>().is_ok();
    match by {
        UsageBy::Gpu => true,
        UsageBy::Owner => key.strip_prefix("user:").is_some_and(is_number),
        UsageBy::Group => is_number(key),
        UsageBy::Label(_) => false,
    }
}

/// That of each period, and under `None` that of all.
pub(super) fn totals(hosts: &[(String, Sums)]) -> BTreeMap<Option<String>, UsageSum> {
    let mut totals = BTreeMap::from([(None, UsageSum::default())]);
    for row in hosts.iter().flat_map(|(_, sums)| sums.for_total.iter().chain(&sums.for_periods)) {
        totals.entry(row.period.clone()).or_default().add(&row.sum());
    }
    totals
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Waits;

    fn host(name: &str, rows: &[(&str, f64, Waits)]) -> (String, Sums) {
        let row = |&(key, gpu_seconds, waits): &(&str, f64, Waits)| {
            let sum = UsageSum { gpu_seconds, jobs: waits.count, waits, ..UsageSum::default() };
            (UsageKey { key: Some(key.into()), ..UsageKey::default() }, sum)
        };
        (name.into(), Sums { rows: Usage::of(rows.iter().map(row).collect()).usage, ..Sums::default() })
    }

    #[test]
    fn people_add_up_by_name_and_bare_uids_stay_apart() {
        let (one, three) = (Waits::of_one(100.0), Waits { count: 3, seconds: 60.0, longest_seconds: 40.0 });
        let hosts = [
            host("a", &[("user:ada", 10.0, one), ("user:1001", 2.0, one)]),
            host("b", &[("user:ada", 20.0, three), ("user:1001", 1.0, one)]),
        ];
        let listed = |by: Key, then_by: Option<Key>| {
            let rows = rows(&Columns { per: None, by, then_by }, &hosts, true);
            let line = |row: OwnerUsage| {
                let keys = Vec::from_iter(row.key.into_iter().chain(row.second_key)).join(" ");
                format!("{keys} {} {}", row.gpu_seconds, row.mean_wait_seconds.unwrap())
            };
            Vec::from_iter(rows.into_iter().map(line))
        };
        let owner = || Key::Of(UsageBy::Owner);
        assert_eq!(listed(owner(), None), ["user:ada 30 40", "user:1001@a 2 100", "user:1001@b 1 100"]);
        assert_eq!(listed(Key::Host, None), ["b 21 40", "a 12 100"]);
        assert_eq!(listed(owner(), Some(Key::Host))[..2], ["user:ada b 20 20", "user:ada a 10 100"]);
        assert_eq!(listed(Key::Host, Some(owner()))[..2], ["b user:ada 20 20", "b user:1001@b 1 100"]);
    }
}

//! The sums as a table, or as CSV.

use std::collections::BTreeMap;

use anyhow::Result;

use super::{Columns, Key};
use crate::cli::output;
use crate::model::{UsageBy, UsageSum};
use crate::wire::OwnerUsage;

const JOULES_PER_KWH: f64 = 3.6e6;
const TITLES: [&str; 8] = ["GPU-HOURS", "GPU-SECONDS", "PART", "IDLE", "    KWH", "JOBS", "MEAN WAIT", "MAX WAIT"];
const CSV_TITLES: [&str; 7] = [
    "gpu_seconds",
    "idle_gpu_seconds",
    "energy_joules",
    "jobs",
    "started_jobs",
    "mean_wait_seconds",
    "max_wait_seconds",
];

impl Columns {
    /// Those that are in use, of the cells for the period and the two keys.
    fn pick<T>(&self, cells: [T; 3]) -> impl Iterator<Item = T> + use<T> {
        let is_used = [self.per.is_some(), true, self.then_by.is_some()];
        cells.into_iter().zip(is_used).filter_map(|(cell, is_used)| is_used.then_some(cell))
    }
}

impl Key {
    fn title(&self) -> String {
        match self {
            Self::Host => "HOST".into(),
            Self::Of(UsageBy::Owner) => "OWNER".into(),
            Self::Of(UsageBy::Group) => "GROUP".into(),
            Self::Of(UsageBy::Gpu) => "GPU".into(),
            Self::Of(UsageBy::Label(key)) => output::safe(key).to_uppercase(),
        }
    }

    fn cell(&self, key: &Option<String>) -> String {
        let without = match self {
            Self::Of(UsageBy::Owner) => "(adopted)",
            Self::Of(UsageBy::Gpu) => "(unknown)",
            _ => "(none)",
        };
        key.as_deref().unwrap_or(without).to_owned()
    }
}

/// Each period is followed by its total, and a row's part is of that.
pub(super) fn table(
    columns: &Columns,
    rows: &[OwnerUsage],
    totals: &BTreeMap<Option<String>, UsageSum>,
    is_whole: bool,
) -> Result<()> {
    if rows.is_empty() {
        return if is_whole { output::line("nobody held a GPU in this period") } else { Ok(()) };
    }
    let line =
        |keys: [String; 3], sum: &UsageSum, all: &UsageSum| Vec::from_iter(columns.pick(keys).chain(figures(sum, all)));
    let total_line = |period: &str, total: &UsageSum| line([period, "total", ""].map(String::from), total, total);
    let mut lines = Vec::new();
    for rows in rows.chunk_by(|a, b| a.period == b.period) {
        let period = rows[0].period.clone();
        let total = totals.get(&period).copied().unwrap_or_default();
        for row in rows {
            let second = columns.then_by.as_ref().map(|then_by| then_by.cell(&row.second_key)).unwrap_or_default();
            lines.push(line(
                [period.clone().unwrap_or_default(), columns.by.cell(&row.key), second],
                &row.sum(),
                &total,
            ));
        }
        lines.extend(period.map(|period| total_line(&period, &total)));
    }
    lines.push(total_line("all", &totals[&None]));
    let per = columns.per.map(|unit| unit.word().to_uppercase()).unwrap_or_default();
    let titles = [per, columns.by.title(), columns.then_by.as_ref().map(Key::title).unwrap_or_default()];
    output::table(columns.pick(titles.each_ref().map(String::as_str)).chain(TITLES), lines)
}

fn figures(sum: &UsageSum, total: &UsageSum) -> [String; 8] {
    let percent = |part: f64, all: f64| format!("{:>3.0}%", if all > 0.0 { 100.0 * part / all } else { 0.0 });
    let span = |seconds: Option<f64>| seconds.map_or("-".into(), |seconds| output::span(seconds.round() as i64));
    [
        format!("{:>9.2}", sum.gpu_seconds / 3600.0),
        format!("{:>11.0}", sum.gpu_seconds),
        percent(sum.gpu_seconds, total.gpu_seconds),
        sum.amounts.idle_gpu_seconds.map_or("   -".into(), |idle| percent(idle, sum.gpu_seconds)),
        sum.amounts.energy_joules.map_or("      -".into(), |joules| format!("{:>7.2}", joules / JOULES_PER_KWH)),
        format!("{:>4}", sum.jobs),
        format!("{:>9}", span(sum.waits.mean())),
        format!("{:>8}", span(sum.waits.longest())),
    ]
}

pub(super) fn csv(columns: &Columns, rows: &[OwnerUsage]) -> Result<()> {
    let number = |value: Option<f64>| value.map(|value| format!("{value:.3}")).unwrap_or_default();
    let line = |row: &OwnerUsage| {
        let keys = [&row.period, &row.key, &row.second_key];
        Ok(columns.pick(keys.map(|key| output::as_cell_text(key.as_deref().unwrap_or_default()))).chain([
            number(Some(row.gpu_seconds)),
            number(row.idle_gpu_seconds),
            number(row.energy_joules),
            row.jobs.to_string(),
            row.started_jobs.to_string(),
            number(row.mean_wait_seconds),
            number(row.max_wait_seconds),
        ]))
    };
    output::csv(columns.pick(["period", "key", "second_key"]).chain(CSV_TITLES), rows.iter().map(line))
}

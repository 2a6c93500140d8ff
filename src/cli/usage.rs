//! `usage`: GPU time by owner.

use anyhow::Result;
use clap::Args;
use jiff::Timestamp;

use super::connect::{Connection, when_ready};
use super::{output, times};
use crate::wire::Period;

#[derive(Args)]
pub(super) struct Usage {
    /// A date (2026-01-31, in UTC), a time (2026-01-31T09:00:00+01:00), or this long ago (7d)
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    since: Option<Timestamp>,
    /// Likewise. A date means the start of that day, so the day itself is not counted [default: now]
    #[arg(long, value_name = "WHEN", value_parser = times::past)]
    until: Option<Timestamp>,
}

impl Usage {
    pub(super) fn execute(self, connection: &Connection) -> Result<()> {
        let client = connection.client()?;
        let report = when_ready(|| client.usage(&Period { since: self.since, until: self.until }))?;
        let total: f64 = report.usage.iter().map(|one| one.gpu_seconds).sum();
        let row = |owner: &str, seconds: f64| {
            let part = format!("{:>3.0}%", 100.0 * seconds / total);
            [owner.to_owned(), format!("{:>9.2}", seconds / 3600.0), format!("{seconds:>11.0}"), part]
        };
        if connection.json {
            output::json(&report)?;
        } else if report.usage.is_empty() {
            output::line("nobody held a GPU in this period")?;
        } else {
            let rows = report.usage.iter().map(|one| row(one.owner.as_deref().unwrap_or("(adopted)"), one.gpu_seconds));
            output::table(["OWNER", "GPU-HOURS", "GPU-SECONDS", "PART"], rows.chain([row("total", total)]))?;
        }
        let since = self.since.map_or("the first record".into(), times::to_the_second);
        let until = times::to_the_second(self.until.unwrap_or_else(Timestamp::now));
        if connection.json { Ok(()) } else { output::line(format_args!("counted from {since} up to {until}")) }
    }
}

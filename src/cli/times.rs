//! Moments as people write and read them. One without an offset is in UTC.

use std::time::Duration;

use anyhow::{Context, Result};
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::output;
use crate::model::words;

/// A duration means that long ago.
pub(super) fn past(text: &str) -> Result<Timestamp> {
    moment(text, |span| Timestamp::now().checked_sub(span).ok())
}

/// A duration means that long from now.
pub(super) fn future(text: &str) -> Result<Timestamp> {
    moment(text, |span| Timestamp::now().checked_add(span).ok())
}

fn moment(text: &str, from_now: fn(Duration) -> Option<Timestamp>) -> Result<Timestamp> {
    let in_utc = || TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let relative = || from_now(humantime::parse_duration(&text.to_lowercase().replace("now", "0s")).ok()?);
    let found = text.parse().ok().or_else(in_utc).or_else(relative);
    found.context("write a date as in 2026-01-31, a time as in 2026-01-31T09:00:00Z, or a duration as in 7d")
}

/// Rounded up.
pub(super) fn to_the_minute(moment: Timestamp) -> String {
    moment.checked_add(Duration::from_secs(59)).unwrap_or(moment).strftime("%Y-%m-%d %H:%M UTC").to_string()
}

/// With how long ago, or how soon, that is.
pub(super) fn describe(moment: Timestamp, now: Timestamp) -> String {
    let span = output::span(moment.duration_since(now).as_secs().abs());
    format!("{} ({})", words::time(moment), if moment > now { format!("in {span}") } else { format!("{span} ago") })
}

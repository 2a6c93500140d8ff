//! Moments as people write and read them: in the user's time zone, unless one has an offset of its own.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use jiff::civil::{DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use regex_lite::{Captures, Regex};

use super::{output, request};

/// A duration means that long ago, and a time of day the last such.
pub(super) fn past(text: &str) -> Result<Timestamp> {
    moment(text, Timestamp::now(), &TimeZone::system(), false)
}

/// A duration means that long from now, and a time of day the next such.
pub(super) fn future(text: &str) -> Result<Timestamp> {
    moment(text, Timestamp::now(), &TimeZone::system(), true)
}

fn moment(text: &str, now: Timestamp, zone: &TimeZone, is_future: bool) -> Result<Timestamp> {
    let text = text.trim();
    let in_zone = || zone.to_timestamp(text.parse::<DateTime>().ok()?).ok();
    let time_of_day = || {
        let time = Time::strptime("%H:%M", text).or_else(|_| Time::strptime("%H:%M:%S", text)).ok()?;
        let on = |days: i64| {
            zone.to_timestamp(zone.to_datetime(now).date().checked_add(days.days()).ok()?.to_datetime(time)).ok()
        };
        on(0).filter(|today| (*today > now) == is_future).or_else(|| on(if is_future { 1 } else { -1 }))
    };
    let relative = || {
        let text = text.to_lowercase().replace("now+", "").replace("now", "0s");
        // Digits alone could be a year, or a month.
        let has_unit = text.contains(|c: char| c.is_alphabetic()) || text.matches(':').count() == 2;
        let span = Duration::from_secs(request::seconds(&text).ok().filter(|_| has_unit)?);
        if is_future { now.checked_add(span) } else { now.checked_sub(span) }.ok()
    };
    let found = text.parse().ok().or_else(in_zone).or_else(time_of_day).or_else(relative);
    found.context("write a date as in 2026-01-31, a time as in \"2026-01-31 09:00\" or 09:00, or a duration as in 7d")
}

/// As in `2026-03-09 08:00:00 CET`.
pub(super) fn local(moment: Timestamp) -> String {
    moment.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S %Z").to_string()
}

/// The user's zone as an agent takes it: its name, or else its POSIX rule.
pub(super) fn zone_name() -> Result<String> {
    let zone = TimeZone::system();
    // Where it is not known, times are printed in UTC.
    if let Some(name) = zone.iana_name().or(zone.is_unknown().then_some("UTC")) {
        return Ok(name.into());
    }
    let setting = std::env::var("TZ").unwrap_or_else(|_| "/etc/localtime".into());
    // A copy of a zone's file has lost its name, and its last line is its rule.
    let file = std::fs::read(setting.trim_start_matches(':')).map(|file| String::from_utf8_lossy(&file).into_owned());
    let rule = file.unwrap_or(setting).lines().last().map(String::from);
    rule.filter(|rule| TimeZone::posix(rule).is_ok())
        .context("your time zone has no name; set TZ, as in TZ=Europe/Berlin")
}

/// A sentence from the agent, which writes its times in UTC.
pub(super) fn localised(sentence: &str) -> String {
    static TIME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new("([0-9]{4}-[0-9]{2}-[0-9]{2} [0-9:]{8}) UTC").expect("it is a valid pattern"));
    let replace = |found: &Captures<'_>| format!("{}Z", &found[1]).parse().map_or_else(|_| found[0].to_owned(), local);
    if sentence.contains(" UTC") { TIME.replace_all(sentence, replace).into_owned() } else { sentence.to_owned() }
}

/// Rounded up.
pub(super) fn to_the_minute(moment: Timestamp) -> String {
    let rounded = moment.checked_add(Duration::from_secs(59)).unwrap_or(moment);
    rounded.to_zoned_datetime(TimeZone::system()).strftime("%Y-%m-%d %H:%M %Z").to_string()
}

/// With how long ago, or how soon, that is.
pub(super) fn describe(moment: Timestamp, now: Timestamp) -> String {
    let span = output::span(moment.duration_since(now).as_secs().abs());
    format!("{} ({})", local(moment), if moment > now { format!("in {span}") } else { format!("{span} ago") })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_read_in_the_users_zone_with_its_summer_time() {
        let (berlin, now) =
            (TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap(), "2026-03-28T20:00:00Z".parse().unwrap());
        let read = |text: &str, is_future: bool| moment(text, now, &berlin, is_future).map(|at| at.to_string());
        for (text, is_future, expected) in [
            ("2026-07-01 09:00", true, "2026-07-01T07:00:00Z"),
            ("2026-01-31", false, "2026-01-30T23:00:00Z"),
            ("2026-07-01T09:00:00Z", true, "2026-07-01T09:00:00Z"),
            ("22:00", true, "2026-03-28T21:00:00Z"),
            ("9:00", true, "2026-03-29T07:00:00Z"),
            ("22:00", false, "2026-03-27T21:00:00Z"),
            ("now+2h", true, "2026-03-28T22:00:00Z"),
            ("1-00:00:00", false, "2026-03-27T20:00:00Z"),
            ("Now", true, "2026-03-28T20:00:00Z"),
        ] {
            assert_eq!(read(text, is_future).unwrap(), expected, "{text}");
        }
        assert!(read("2026-01", true).is_err() && read("soon", true).is_err());
    }
}

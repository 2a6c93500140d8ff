//! Counts, indexes, sizes, durations and times, as Slurm reads and writes them.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::civil::{Date, Time};
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

use crate::wire::Indexes;

const DAY: u64 = 86_400;
const SIZE_UNITS: [char; 5] = ['K', 'M', 'G', 'T', 'P'];

static ZONE: LazyLock<TimeZone> = LazyLock::new(TimeZone::system);

pub(super) fn number(text: &str) -> Result<u32> {
    text.parse().ok().with_context(|| format!("{text:.40?} is no whole number"))
}

pub(super) fn positive(text: &str) -> Result<u32> {
    Some(number(text)?).filter(|count| *count > 0).context("it must be 1 or more")
}

/// Slurm writes a step only where one long range has them all, and some of its clients can read none.
pub(super) fn indexes(indexes: &Indexes) -> String {
    let (all, shortest) = (indexes.as_slice(), indexes.to_string());
    if all.len() > 5 && all[all.len() - 1] - all[0] > 10 && !shortest.contains(',') {
        return shortest;
    }
    let range = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    Vec::from_iter(all.chunk_by(|one, next| next - one == 1).map(range)).join(",")
}

/// A whole number of MiB, or of the unit after it.
pub(super) fn mebibytes(text: &str) -> Result<u64> {
    let (digits, unit) = text.split_at(text.bytes().take_while(u8::is_ascii_digit).count());
    let kibibytes = match unit.to_ascii_uppercase().as_str() {
        "K" | "KB" => Some(1),
        "" | "M" | "MB" => Some(1 << 10),
        "G" | "GB" => Some(1 << 20),
        "T" | "TB" => Some(1 << 30),
        _ => None,
    };
    let size = kibibytes.and_then(|unit: u64| digits.parse::<u64>().ok()?.checked_mul(unit));
    Ok(size.context("write a size as a whole number with K, M, G or T, as in 16G")?.div_ceil(1024))
}

/// In the largest unit that leaves a whole number, as in `1500M` and `4G`.
pub(super) fn size(mib: u64) -> String {
    let (mut amount, mut unit) = (mib, 1);
    while amount > 0 && amount % 1024 == 0 && unit + 1 < SIZE_UNITS.len() {
        (amount, unit) = (amount / 1024, unit + 1);
    }
    format!("{amount}{}", SIZE_UNITS[unit])
}

/// In seconds, rounded up to whole minutes. `None` is no limit.
pub(super) fn time_limit(text: &str) -> Result<Option<u64>> {
    if ["infinite", "unlimited", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let read = || {
        let (days, rest) = text.split_once('-').map_or((None, text), |(days, rest)| (Some(days), rest));
        let whole = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
        let parts = rest.split(':').map(whole).collect::<Option<Vec<_>>>()?;
        let units: &[u64] = if days.is_none() && parts.len() < 3 { &[60, 1] } else { &[3600, 60, 1] };
        let seconds: u64 = parts.iter().zip(units).map(|(part, unit)| part * unit).sum();
        (parts.len() <= 3).then_some(days.map_or(Some(0), whole)? * DAY + seconds)
    };
    let seconds = read().context("write a time limit as MINUTES, MINUTES:SECONDS, H:MM:SS or DAYS-H[:MM[:SS]]")?;
    Ok(Some(seconds.next_multiple_of(60)).filter(|seconds| *seconds > 0))
}

/// As `squeue` writes it: `5:00`, `1:05:00`, `2-01:05:00`.
pub(super) fn short_duration(seconds: u64) -> String {
    match seconds {
        DAY.. => long_duration(seconds),
        3600.. => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
        _ => format!("{}:{:02}", seconds / 60, seconds % 60),
    }
}

/// As `sacct` and `scontrol` write it: `00:05:00`, `2-01:05:00`.
pub(super) fn long_duration(seconds: u64) -> String {
    let days = if seconds >= DAY { format!("{}-", seconds / DAY) } else { String::new() };
    format!("{days}{:02}:{:02}:{:02}", seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// As `sacct` writes a measured time: below an hour with its milliseconds, as in `05:00.250`.
pub(super) fn cpu_time(seconds: f64) -> String {
    let all_ms = (seconds * 1000.0).round() as u64;
    match (all_ms / 1000, all_ms % 1000) {
        (whole @ ..3600, ms @ 1..) => format!("{:02}:{:02}.{ms:03}", whole / 60, whole % 60),
        (whole, _) => long_duration(whole),
    }
}

/// In the user's zone, and in the format of `SLURM_TIME_FORMAT` if that has one for `strftime`.
pub(super) fn time(moment: Timestamp) -> String {
    static FORMAT: LazyLock<Option<String>> =
        LazyLock::new(|| std::env::var("SLURM_TIME_FORMAT").ok().filter(|format| format.contains('%')));
    let format = FORMAT.as_deref().unwrap_or("%Y-%m-%dT%H:%M:%S");
    moment.to_zoned_datetime(ZONE.clone()).strftime(format).to_string()
}

/// The line with which a long listing starts.
pub(super) fn banner() -> String {
    Timestamp::now().to_zoned_datetime(ZONE.clone()).strftime("%a %b %d %H:%M:%S %Y").to_string()
}

/// A time of day that has passed means tomorrow's.
pub(super) fn future(text: &str) -> Result<Timestamp> {
    moment(text, Timestamp::now(), &ZONE, true)
}

/// A time of day means today's.
pub(super) fn past(text: &str) -> Result<Timestamp> {
    moment(text, Timestamp::now(), &ZONE, false)
}

fn moment(text: &str, now: Timestamp, zone: &TimeZone, is_future: bool) -> Result<Timestamp> {
    let text = text.trim().to_lowercase();
    let advice = "write a time as in 2026-01-31T09:00, 09:00, tomorrow or now+2hours";
    if let Some(offset) = text.strip_prefix("now") {
        return from_now(now, offset).context(advice);
    }
    let today = zone.to_datetime(now).date();
    let (date, time) = date_and_time(&text, today).context(advice)?;
    let on = |date: Date| zone.to_timestamp(date.to_datetime(time)).context(advice);
    match date {
        None if is_future && on(today)? <= now => on(today.checked_add(1.days())?),
        _ => on(date.unwrap_or(today)),
    }
}

/// `offset` is empty, or as in `+90` and `-2days`.
fn from_now(now: Timestamp, offset: &str) -> Option<Timestamp> {
    let Some(amount) = offset.strip_prefix(['+', '-']) else { return offset.is_empty().then_some(now) };
    let (digits, unit) = amount.split_at(amount.bytes().take_while(u8::is_ascii_digit).count());
    let units = [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", DAY), ("weeks", 7 * DAY)];
    let (_, seconds) = units.into_iter().find(|(name, _)| name.starts_with(unit.trim()))?;
    let span = Duration::from_secs(u64::from(digits.parse::<u32>().ok()?) * seconds);
    if offset.starts_with('+') { now.checked_add(span) } else { now.checked_sub(span) }.ok()
}

fn date_and_time(text: &str, today: Date) -> Option<(Option<Date>, Time)> {
    if let Some(date) = date(text, today) {
        return Some((Some(date), Time::new(0, 0, 0, 0).ok()?));
    }
    if let Some(time) = time_of_day(text) {
        return Some((None, time));
    }
    let (day, time) = text.split_once(' ').or_else(|| text.split_once('t')).or_else(|| text.rsplit_once('-'))?;
    Some((Some(date(day, today)?), time_of_day(time)?))
}

fn date(text: &str, today: Date) -> Option<Date> {
    let read = |month: &str, day: &str, year: Option<&str>| {
        let year =
            year.map_or(Some(today.year()), |year| year.parse().ok().map(|it| if it < 100 { it + 2000 } else { it }));
        Date::new(year?, month.parse().ok()?, day.parse().ok()?).ok()
    };
    match (text, &Vec::from_iter(text.split(['-', '/', '.']))[..]) {
        ("today", _) => Some(today),
        ("tomorrow", _) => today.checked_add(1.days()).ok(),
        (_, [year, month, day]) if year.len() == 4 => read(month, day, Some(year)),
        (_, [month, day, year]) if !text.contains('-') => read(month, day, Some(year)),
        (_, [month, day]) if !text.contains('-') => read(month, day, None),
        (_, [_]) if text.is_ascii() && matches!(text.len(), 4 | 6) => {
            read(&text[..2], &text[2..4], Some(&text[4..]).filter(|year| !year.is_empty()))
        }
        _ => None,
    }
}

fn time_of_day(text: &str) -> Option<Time> {
    let text = match text {
        "midnight" => "0:00",
        "elevenses" => "11:00",
        "noon" => "12:00",
        "fika" => "15:00",
        "teatime" => "16:00",
        other => other,
    };
    let digits = text.strip_suffix("am").or(text.strip_suffix("pm")).unwrap_or(text);
    let parts = digits.trim().split(':').map(|part| part.parse::<i8>().ok()).collect::<Option<Vec<_>>>()?;
    let ([hour, minute], second) = match parts[..] {
        [hour, minute] => ([hour, minute], 0),
        [hour, minute, second] => ([hour, minute], second),
        _ => return None,
    };
    let hour = if digits == text { hour } else { hour % 12 + if text.ends_with("pm") { 12 } else { 0 } };
    Time::new(hour, minute, second, 0).ok()
}

/// Refuses anything but one node.
pub(super) fn check_nodes(text: &str) -> Result<()> {
    let (least, most) = text.split_once('-').unwrap_or((text, text));
    positive(most)?;
    ensure!(positive(least)? == 1, "there is only one node here, and a job cannot span hosts");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_limit_is_whole_minutes_in_any_of_six_forms() {
        for (text, seconds) in
            [("10", 600), ("0:05", 60), ("1:02:00", 3720), ("2-3", 183_600), ("0-1:30", 5400), ("1-0:0:1", 86_460)]
        {
            assert_eq!(time_limit(text).unwrap(), Some(seconds), "{text}");
        }
        assert_eq!((time_limit("0").unwrap(), time_limit("UNLIMITED").unwrap()), (None, None));
        for bad in ["", "1h", "1:2:3:4", "1.5", "-5", "1--2"] {
            assert!(time_limit(bad).is_err(), "{bad}");
        }
        assert_eq!([59, 3600, 90_061].map(short_duration), ["0:59", "1:00:00", "1-01:01:01"]);
    }

    #[test]
    fn indexes_have_a_step_only_if_they_are_one_long_range() {
        for (given, listed) in [("1-5:2", "1,3,5"), ("0-30:3", "0-30:3"), ("1-13:2,14,20", "1,3,5,7,9,11,13-14,20")] {
            assert_eq!(indexes(&given.parse().unwrap()), listed);
        }
    }

    #[test]
    fn a_cpu_time_has_milliseconds_only_below_an_hour() {
        assert_eq!([0.0, 0.007, 300.25, 3600.5].map(cpu_time), ["00:00:00", "00:00.007", "05:00.250", "01:00:00"]);
    }

    #[test]
    fn a_size_is_in_mebibytes_unless_it_has_a_unit() {
        assert_eq!(["500", "2g", "1GB", "1K"].map(|text| mebibytes(text).unwrap()), [500, 2048, 1024, 1]);
        assert!(["", "1.5G", "G", "99999999999999999T"].iter().all(|text| mebibytes(text).is_err()));
        assert_eq!([1500, 4096].map(size), ["1500M", "4G"]);
    }

    #[test]
    fn a_time_is_read_in_the_users_zone() {
        let (zone, now) = (TimeZone::posix("CET-1").unwrap(), "2026-03-10T14:00:00Z".parse().unwrap());
        for (text, is_future, expected) in [
            ("now+2hours", true, "2026-03-10T16:00:00Z"),
            ("now+90", true, "2026-03-10T14:01:30Z"),
            ("now-1day", false, "2026-03-09T14:00:00Z"),
            ("noon", true, "2026-03-11T11:00:00Z"),
            ("noon", false, "2026-03-10T11:00:00Z"),
            ("4:30PM", true, "2026-03-10T15:30:00Z"),
            ("tomorrow", true, "2026-03-10T23:00:00Z"),
            ("2026-04-01T09:00", true, "2026-04-01T08:00:00Z"),
            ("02/03/25-10:00", false, "2025-02-03T09:00:00Z"),
            ("0203", false, "2026-02-02T23:00:00Z"),
        ] {
            assert_eq!(moment(text, now, &zone, is_future).unwrap().to_string(), expected, "{text}");
        }
        assert!(
            ["soon", "25:00", "now+", "2026-13-01", "é1"].iter().all(|text| moment(text, now, &zone, true).is_err())
        );
    }
}

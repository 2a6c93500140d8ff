//! The days and months of a time zone.

use std::str::FromStr;

use jiff::Timestamp;
use jiff::civil::Time;
use jiff::tz::TimeZone;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CalendarUnit {
    Day,
    Month,
}

#[derive(Clone, Debug)]
pub(crate) struct Calendar {
    pub unit: CalendarUnit,
    pub zone: TimeZone,
}

impl CalendarUnit {
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Day => "day",
            Self::Month => "month",
        }
    }
}

impl FromStr for CalendarUnit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = [Self::Day, Self::Month].into_iter().find(|unit| text.eq_ignore_ascii_case(unit.word()));
        found.ok_or_else(|| format!("usage cannot be split per \"{text:.60}\"; write day or month"))
    }
}

impl Calendar {
    /// The day or month that a moment is in, as `2026-01-31` or `2026-01`, and its end. Both times are in microseconds.
    pub(crate) fn period_at(&self, moment: i64) -> Option<(String, i64)> {
        let date = self.zone.to_datetime(Timestamp::from_microsecond(moment).ok()?).date();
        let (format, last_day) = match self.unit {
            CalendarUnit::Day => ("%Y-%m-%d", date),
            CalendarUnit::Month => ("%Y-%m", date.last_of_month()),
        };
        // Where clocks go back across midnight, that comes twice.
        let midnight = self.zone.to_ambiguous_timestamp(last_day.tomorrow().ok()?.to_datetime(Time::midnight()));
        let ends = [midnight.compatible(), midnight.later()].into_iter().flatten();
        let end = ends.map(|end| end.as_microsecond()).find(|end| *end > moment)?;
        Some((date.strftime(format).to_string(), end))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_ends_at_midnight_in_its_zone_also_when_the_clocks_change() {
        let (berlin, havana) = ("CET-1CEST,M3.5.0,M10.5.0/3", "CST5CDT,M3.2.0/0,M11.1.0/1");
        let back_across_midnight = "NST3:30NDT,M3.2.0/0:01,M11.1.0/0:01";
        for (zone, unit, moment, name, end) in [
            (berlin, "day", "2026-03-28T23:00:00Z", "2026-03-29", "2026-03-29T22:00:00Z"),
            (berlin, "Month", "2026-03-31T21:59:59Z", "2026-03", "2026-03-31T22:00:00Z"),
            (berlin, "month", "2026-12-31T23:00:00Z", "2027-01", "2027-01-31T23:00:00Z"),
            (havana, "day", "2026-03-07T12:00:00Z", "2026-03-07", "2026-03-08T05:00:00Z"),
            (back_across_midnight, "day", "2026-11-01T02:40:00Z", "2026-10-31", "2026-11-01T03:30:00Z"),
        ] {
            let calendar = Calendar { unit: unit.parse().unwrap(), zone: TimeZone::posix(zone).unwrap() };
            let [moment, end] = [moment, end].map(|at| at.parse::<Timestamp>().unwrap().as_microsecond());
            assert_eq!(calendar.period_at(moment), Some((name.into(), end)), "{zone} {name}");
        }
    }
}

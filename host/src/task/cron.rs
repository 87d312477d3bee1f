//! Recurring tasks: which instants an expression means in a time zone.

use std::str::FromStr;

use croner::parser::{CronParser, Seconds, Year};
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::text::clip;
use super::time::{parse_zone, zoned};
use super::{Invalid, NewTask, check_name};

/// Under [`Missed::Skip`], an occurrence that is later than this counts as missed.
const GRACE_MS: u64 = 60_000;

/// What becomes of the occurrences that fell while no daemon ran.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    /// The latest one runs.
    #[default]
    Latest,
    /// None runs that is over a minute late.
    Skip,
    /// Each one runs.
    All,
}

impl FromStr for Missed {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        serde_json::from_value(text.into()).map_err(|_| Invalid(format!("{text:?} is not latest, skip or all")))
    }
}

/// A recurring task.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Cron {
    pub name: String,
    /// Five fields, or six with seconds first.
    pub expression: String,
    /// An IANA name.
    #[serde(rename = "tz")]
    pub zone: String,
    pub missed: Missed,
    pub executor: String,
    #[cfg_attr(feature = "daemon", schema(value_type = Value))]
    pub param: Box<RawValue>,
}

impl Cron {
    /// Repeats the task's executor and `param`, in UTC unless [`zone`](Self::zone) says otherwise.
    pub fn new(name: impl Into<String>, expression: impl Into<String>, task: NewTask) -> Self {
        let NewTask { executor, param, .. } = task;
        Self {
            name: name.into(),
            expression: expression.into(),
            zone: "UTC".into(),
            missed: Missed::Latest,
            executor,
            param,
        }
    }

    pub fn zone(self, zone: impl Into<String>) -> Self {
        Self { zone: zone.into(), ..self }
    }

    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Checks the whole definition, and gives its times.
    pub fn timetable(&self) -> Result<Timetable, Invalid> {
        check_name("cron", &self.name)?;
        self.task().check()?;
        let invalid = |why: &dyn std::fmt::Display| {
            Invalid(format!("{:?} is not a cron expression of 5 or 6 fields: {why}", clip(&self.expression, 80)))
        };
        super::check_length("cron expression", self.expression.len(), super::MAX_ID_BYTES)?;
        // `0/15`, as Spring and Quartz write steps, is a sloppy range to croner.
        let parser =
            CronParser::builder().seconds(Seconds::Optional).year(Year::Disallowed).sloppy_ranges(true).build();
        let pattern = parser.parse(&self.expression).map_err(|error| invalid(&error))?;
        let every_hour = (0..24).all(|hour| pattern.pattern.hour_match(hour).unwrap_or(false));
        Ok(Timetable { pattern, zone: parse_zone(&self.zone)?, every_hour })
    }

    pub(crate) fn task(&self) -> NewTask {
        NewTask::raw(&self.executor, self.param.clone())
    }
}

/// The instants of a [`Cron`], in milliseconds since the Unix epoch.
#[derive(Debug, Clone)]
pub struct Timetable {
    pattern: croner::Cron,
    pub zone: TimeZone,
    /// Such an expression is an interval, and runs on through a repeated hour.
    every_hour: bool,
}

impl Timetable {
    /// The first occurrence after `ms`.
    pub fn after(&self, ms: u64) -> Option<u64> {
        const SECOND: SignedDuration = SignedDuration::from_secs(1);
        let mut stretch = zoned(ms - ms % 1000, &self.zone).timestamp();
        let mut from = stretch.checked_add(SECOND).ok()?;
        // Within one stretch of constant offset, the clock on the wall and the instant go together.
        loop {
            let offset = self.zone.to_offset(stretch);
            let wall: DateTime = self.pattern.find_next_occurrence(&offset.to_datetime(from), true).ok()?;
            let instant = offset.to_timestamp(wall).ok()?;
            match self.zone.following(stretch).next().filter(|change| change.timestamp() <= instant) {
                // The clocks jump over the time, so it runs as they land.
                Some(change) if wall < change.offset().to_datetime(change.timestamp()) => {
                    return to_ms(change.timestamp());
                }
                Some(change) => (stretch, from) = (change.timestamp(), change.timestamp()),
                None if !self.every_hour && self.is_repeat(wall, offset) => from = instant.checked_add(SECOND).ok()?,
                None => return to_ms(instant),
            }
        }
    }

    /// Every occurrence after `ms`.
    pub fn times_after(&self, ms: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(self.after(ms), |ms| self.after(*ms))
    }

    fn is_repeat(&self, wall: DateTime, offset: jiff::tz::Offset) -> bool {
        matches!(self.zone.to_ambiguous_timestamp(wall).offset(), AmbiguousOffset::Fold { after, .. } if after == offset)
    }

    /// The occurrences to run now, at most `most` of them, given that `next` is the first not yet dealt with.
    pub fn due(&self, missed: Missed, next: u64, now: u64, most: usize) -> Vec<u64> {
        let from =
            |first: Option<u64>| std::iter::successors(first, |ms| self.after(*ms)).take_while(move |ms| *ms <= now);
        // A short stall is not downtime: what fell in the last few seconds runs whatever the policy.
        if missed == Missed::All || now.saturating_sub(next) < STALL_MS {
            return from(Some(next)).take(most).collect();
        }
        // Looking back in widening windows keeps a year's downtime as cheap as a minute's.
        let windows = std::iter::successors(Some(1000_u64), |window| window.checked_mul(2));
        let latest = windows
            .take_while(|window| *window < now - next)
            .find_map(|window| from(self.after(now - window)).last())
            .or_else(|| from(Some(next)).last());
        latest.filter(|ms| missed == Missed::Latest || now - ms <= GRACE_MS).into_iter().collect()
    }
}

const STALL_MS: u64 = 2000;

fn to_ms(timestamp: Timestamp) -> Option<u64> {
    timestamp.as_millisecond().try_into().ok().filter(|ms| *ms < super::time::LAST_MS)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::time::{parse_time, rfc3339};

    fn timetable(expression: &str, zone: &str) -> Timetable {
        Cron::new("c", expression, NewTask::new("e", &()).unwrap()).zone(zone).timetable().unwrap()
    }

    fn next(expression: &str, zone: &str, after: &str, count: usize) -> Vec<String> {
        let timetable = timetable(expression, zone);
        let first = timetable.after(parse_time(after, Some(&timetable.zone)).unwrap());
        let times = std::iter::successors(first, |ms| timetable.after(*ms));
        times.take(count).map(|ms| rfc3339(ms, &timetable.zone)[5..].to_owned()).collect()
    }

    #[test]
    fn a_skipped_time_runs_once_at_the_first_instant_after_the_gap() {
        let times = next("15,30 2 * * *", "America/New_York", "2027-03-13 12:00", 2);
        assert_eq!(times, ["03-14T03:00:00-04:00", "03-15T02:15:00-04:00"]);
        let times = next("30 2 * * *", "America/New_York", "2027-03-14 01:59:59", 1);
        assert_eq!(times, ["03-14T03:00:00-04:00"]);
        let times = next("15 2 * * *", "Australia/Lord_Howe", "2027-10-02 12:00", 1);
        assert_eq!(times, ["10-03T02:30:00+11:00"]);
    }

    #[test]
    fn a_repeated_time_runs_once() {
        let times = next("30 1 * * *", "America/New_York", "2027-11-06 12:00", 2);
        assert_eq!(times, ["11-07T01:30:00-04:00", "11-08T01:30:00-05:00"]);
    }

    #[test]
    fn an_interval_neither_pauses_nor_doubles_when_the_clocks_change() {
        for start in ["2027-03-13T12:00:00Z", "2027-11-06T12:00:00Z"] {
            let timetable = timetable("*/20 * * * *", "America/New_York");
            let mut ms = parse_time(start, None).unwrap();
            for _ in 0..150 {
                assert_eq!(timetable.after(ms), Some(ms + 1_200_000));
                ms += 1_200_000;
            }
        }
    }

    #[test]
    fn downtime_follows_the_policy() {
        const HOUR: u64 = 3_600_000;
        let (hourly, next) = (timetable("0 * * * *", "UTC"), 500_000 * HOUR);
        let now = next + 3 * HOUR + HOUR / 2;
        assert_eq!(hourly.due(Missed::Latest, next, now, 9), [next + 3 * HOUR]);
        assert_eq!(hourly.due(Missed::Skip, next, now, 9), [0; 0]);
        assert_eq!(hourly.due(Missed::Skip, next, next + 30_000, 9), [next]);
        assert_eq!(hourly.due(Missed::All, next, now, 3), [next, next + HOUR, next + 2 * HOUR]);
        let year_later = next + 8760 * HOUR;
        assert_eq!(timetable("* * * * * *", "UTC").due(Missed::Latest, next, year_later + 5, 9), [year_later]);
    }
}

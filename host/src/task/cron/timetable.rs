//! Which instants an expression means in a time zone.

use croner::CronComponent;
use jiff::civil::{DateTime, Time};
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::expression::{Calendar, Schedule};
use crate::task::time::{LAST_MS, zoned};

const SECOND: SignedDuration = SignedDuration::from_secs(1);

/// The instants of a [`Cron`](super::Cron), in milliseconds since the Unix epoch.
#[derive(Debug, Clone)]
pub struct Timetable {
    schedule: Schedule,
    pub zone: TimeZone,
}

impl Timetable {
    pub(super) fn new(schedule: Schedule, zone: TimeZone) -> Self {
        Self { schedule, zone }
    }

    /// What the expression means, in English: for example, "At 09:00, on Monday".
    pub fn meaning(&self) -> String {
        self.schedule.describe()
    }

    /// Whether it is an `@every`, which does not go by any zone's clocks.
    #[doc(hidden)]
    pub fn is_interval(&self) -> bool {
        matches!(self.schedule, Schedule::Every(_))
    }

    /// The first occurrence after `ms`.
    pub fn after(&self, ms: u64) -> Option<u64> {
        let next = match &self.schedule {
            Schedule::Every(interval) => (ms / interval).checked_add(1)?.checked_mul(*interval)?,
            Schedule::Calendar(calendar) => self.next_on(calendar, second_of(ms))?.as_millisecond() as u64,
        };
        (next < LAST_MS).then_some(next)
    }

    /// Every occurrence after `ms`.
    pub fn times_after(&self, ms: u64) -> impl Iterator<Item = u64> {
        std::iter::successors(self.after(ms), |ms| self.after(*ms))
    }

    /// How many occurrences are after `after_ms` and no later than `until_ms`. It takes a step for each day between
    /// the two, not for each occurrence.
    pub fn count(&self, after_ms: u64, until_ms: u64) -> u64 {
        match &self.schedule {
            _ if until_ms <= after_ms => 0,
            Schedule::Every(interval) => until_ms / interval - after_ms / interval,
            Schedule::Calendar(calendar) => {
                self.count_on(calendar, second_of(after_ms) + SECOND, second_of(until_ms) + SECOND)
            }
        }
    }

    fn next_on(&self, calendar: &Calendar, after: Timestamp) -> Option<Timestamp> {
        let (mut stretch, mut from) = (after, after.checked_add(SECOND).ok()?);
        // Within one stretch of constant offset, the clock on the wall and the instant go together.
        loop {
            let offset = self.zone.to_offset(stretch);
            let wall = calendar.first_from(offset.to_datetime(from))?;
            let instant = offset.to_timestamp(wall).ok()?;
            match self.zone.following(stretch).next().filter(|change| change.timestamp() <= instant) {
                // The clocks jump over the time, so it runs as they land.
                Some(change) if wall < change.offset().to_datetime(change.timestamp()) => {
                    return Some(change.timestamp());
                }
                Some(change) => (stretch, from) = (change.timestamp(), change.timestamp()),
                None if self.is_repeat(wall, offset) && !calendar.takes_every_hour() => {
                    from = instant.checked_add(SECOND).ok()?;
                }
                None => return Some(instant),
            }
        }
    }

    fn is_repeat(&self, wall: DateTime, offset: Offset) -> bool {
        let offsets = self.zone.to_ambiguous_timestamp(wall).offset();
        matches!(offsets, AmbiguousOffset::Fold { after, .. } if after == offset)
    }

    /// Counts from `from` up to but not including `end`, by the same rules as [`next_on`](Self::next_on).
    fn count_on(&self, calendar: &Calendar, from: Timestamp, end: Timestamp) -> u64 {
        let changes = self.zone.following(from).map(|change| change.timestamp()).take_while(|at| *at < end);
        let bounds: Vec<Timestamp> = [from].into_iter().chain(changes).chain([end]).collect();
        let in_stretch = |start: Timestamp, end: Timestamp| {
            let offset = self.zone.to_offset(start);
            let (mut first, end) = (offset.to_datetime(start), offset.to_datetime(end));
            // Times that the clocks have jumped over run as one, at `start`.
            let jumped_from = self.zone.to_offset(start - SECOND).to_datetime(start);
            if calendar.count(jumped_from, first) > 0 {
                return 1 + calendar.count(first + SECOND, end);
            }
            // Times that the clocks repeat have run already.
            if self.is_repeat(first, offset)
                && !calendar.takes_every_hour()
                && let Some(change) = self.zone.preceding(start + SECOND).next()
            {
                first = self.zone.to_offset(change.timestamp() - SECOND).to_datetime(change.timestamp());
            }
            calendar.count(first, end)
        };
        bounds.windows(2).map(|stretch| in_stretch(stretch[0], stretch[1])).sum()
    }
}

fn second_of(ms: u64) -> Timestamp {
    zoned(ms - ms % 1000, &TimeZone::UTC).timestamp()
}

impl Calendar {
    fn shift(&self) -> SignedDuration {
        SignedDuration::from_hours(24 * i64::from(self.days_early))
    }

    /// The first of its times that is not before `wall`.
    fn first_from(&self, wall: DateTime) -> Option<DateTime> {
        let found = self.cron.find_next_occurrence(&wall.checked_add(self.shift()).ok()?, true).ok()?;
        found.checked_sub(self.shift()).ok()
    }

    /// Such an expression is an interval, and runs on through a repeated hour.
    fn takes_every_hour(&self) -> bool {
        self.cron.pattern.hours.values().len() == 24
    }

    /// How many of its times are from `from` up to but not including `end`.
    fn count(&self, from: DateTime, end: DateTime) -> u64 {
        if end <= from {
            return 0;
        }
        let pattern = &self.cron.pattern;
        let values = [&pattern.hours, &pattern.minutes, &pattern.seconds].map(CronComponent::values);
        let in_a_day = values.iter().map(|values| values.len() as u64).product();
        let (mut total, mut next) = (0, self.first_from(from));
        while let Some(first) = next.filter(|first| *first < end) {
            let until = if first.date() == end.date() { times_before(&values, end.time()) } else { in_a_day };
            total += until - times_before(&values, first.time());
            next = first.date().tomorrow().ok().and_then(|date| self.first_from(date.into()));
        }
        total
    }
}

/// How many of the times of day that these hours, minutes and seconds make are before `time`.
fn times_before(values: &[Vec<u16>; 3], time: Time) -> u64 {
    let (mut before, mut is_level) = (0, true);
    for (values, part) in values.iter().zip([time.hour(), time.minute(), time.second()]) {
        // Each choice so far that is before `time` goes with any of these values. The one that is level with it, if
        // there is one, goes only with the lower values.
        before *= values.len();
        if is_level {
            before += values.partition_point(|value| *value < part as u16);
        }
        is_level &= values.contains(&(part as u16));
    }
    before as u64
}

#[cfg(test)]
mod tests {
    use crate::task::cron::timetable;
    use crate::task::time::{parse_time, rfc3339};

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
}

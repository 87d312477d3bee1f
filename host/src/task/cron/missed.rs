//! What becomes of a cron's occurrences after downtime, and after Redis's clock has gone back.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Timetable;
use crate::task::Invalid;

/// Downtime that makes no occurrence this late, such as a quick restart, is not worth skipping any for.
const SHORT_GAP_MS: u64 = 2000;
/// Under [`Missed::Skip`], the latest occurrence still runs if downtime has made it no later than this.
const GRACE_MS: u64 = 60_000;
/// Redis's clock has stepped when it is this far from where it should be. Less only makes a cron a little late.
pub const CLOCK_STEP_MS: u64 = 2000;
/// Up to this, a step of the clock is an ordinary correction, or the difference between a primary and its replica.
const SMALL_STEP_MS: u64 = 60_000;

/// What becomes of the occurrences that fell while no daemon ran, or while Redis was away.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum Missed {
    /// The latest one runs.
    #[default]
    Latest,
    /// The latest one runs only if the downtime ended at most a minute after it.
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

/// A period in which a daemon served the queue, with both of its ends. Any time outside all of them is downtime.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Uptime {
    pub since_ms: u64,
    pub until_ms: u64,
}

/// What to do with a cron now.
#[derive(Debug, Default, PartialEq)]
pub struct Firing {
    /// The occurrences to make tasks of.
    pub times: Vec<u64>,
    /// How many others the policy leaves out.
    pub skipped: u64,
    /// The first occurrence after all of those.
    pub next_ms: Option<u64>,
}

#[doc(hidden)]
impl Timetable {
    /// Deals with the occurrences from `next_ms` to `now_ms`, until `most` of them are to run. The policy sees only
    /// those that fell in downtime, and judges them as of its end, so a daemon's own lateness changes nothing.
    pub fn due(&self, missed: Missed, next_ms: u64, now_ms: u64, uptimes: &[Uptime], most: usize) -> Firing {
        let mut firing = Firing { next_ms: Some(next_ms), ..Firing::default() };
        while let Some(at) = firing.next_ms.filter(|at| *at <= now_ms && firing.times.len() < most) {
            // When a daemon was first there for it.
            let served_ms = uptimes.iter().filter(|up| up.until_ms >= at).map(|up| up.since_ms.max(at)).min();
            let served_ms = served_ms.unwrap_or(now_ms).min(now_ms);
            if missed == Missed::All || served_ms - at < SHORT_GAP_MS {
                firing.times.push(at);
                firing.next_ms = self.after(at);
                continue;
            }
            let latest = self.latest_before(at, served_ms);
            firing.skipped += self.count(at, latest);
            if missed == Missed::Latest || served_ms - latest <= GRACE_MS {
                firing.times.push(latest);
            } else {
                firing.skipped += 1;
            }
            firing.next_ms = self.after(latest);
        }
        firing
    }

    /// The last occurrence before `end_ms`, given one at `first_ms`. Halving the period keeps a year of it cheap.
    fn latest_before(&self, first_ms: u64, end_ms: u64) -> u64 {
        let (mut latest, mut none_after) = (first_ms, end_ms - 1);
        while latest < none_after {
            let middle = latest.midpoint(none_after);
            match self.after(middle).filter(|ms| *ms < end_ms) {
                Some(later) => latest = later,
                None => none_after = middle,
            }
        }
        latest
    }

    /// The next time of a cron that was given `next_ms` at `set_ms`, when the clock has since gone back to `now_ms`.
    ///
    /// It goes on from the new time. But after a small step it keeps its place, unless it would then be silent for
    /// several occurrences.
    pub fn rewound(&self, next_ms: Option<u64>, set_ms: u64, now_ms: u64) -> Option<u64> {
        let is_small = set_ms.saturating_sub(now_ms) <= SMALL_STEP_MS && self.count(now_ms, set_ms) <= 1;
        if is_small { next_ms } else { next_ms.into_iter().chain(self.after(now_ms)).min() }
    }

    /// Whether an occurrence runs again when the clock passes it a second time. A cron that runs more often than hourly
    /// is a heartbeat, which must not fall silent. A nightly report must not run twice.
    pub fn runs_through_repeats(&self, at_ms: u64) -> bool {
        self.count(at_ms, at_ms + 24 * 3_600_000) > 24
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::task::cron::timetable;

    const HOUR: u64 = 3_600_000;
    const START: u64 = 500_000 * HOUR;

    fn up(since_ms: u64, until_ms: u64) -> Uptime {
        Uptime { since_ms: START + since_ms, until_ms: START + until_ms }
    }

    /// The hours that run, and how many are skipped.
    fn hourly(missed: Missed, uptimes: &[Uptime]) -> (Vec<u64>, u64) {
        let now = uptimes.last().unwrap().until_ms;
        let firing = timetable("0 * * * *", "UTC").due(missed, START, now, uptimes, 99);
        assert_eq!(firing.next_ms, Some(now / HOUR * HOUR + HOUR));
        (firing.times.iter().map(|ms| (ms - START) / HOUR).collect(), firing.skipped)
    }

    #[test]
    fn downtime_follows_the_policy() {
        let back = [up(3 * HOUR + HOUR / 2, 3 * HOUR + HOUR / 2)];
        assert_eq!(hourly(Missed::Latest, &back), (vec![3], 3));
        assert_eq!(hourly(Missed::Skip, &back), (vec![], 4));
        assert_eq!(hourly(Missed::All, &back), (vec![0, 1, 2, 3], 0));
    }

    #[test]
    fn lateness_before_and_after_downtime_is_not_part_of_it() {
        let uptimes = [up(0, HOUR + 5), up(4 * HOUR + 30_000, 6 * HOUR + HOUR / 2)];
        assert_eq!(hourly(Missed::Skip, &uptimes), (vec![0, 1, 4, 5, 6], 2));
    }

    #[test]
    fn a_gap_of_under_two_seconds_skips_nothing() {
        let firing = timetable("* * * * * *", "UTC").due(Missed::Skip, START, START + 1900, &[up(1900, 1900)], 9);
        assert_eq!((firing.times, firing.skipped), (vec![START, START + 1000], 0));
    }

    #[test]
    fn ten_years_of_downtime_are_counted_to_the_second() {
        let years = 87_600 * HOUR;
        for expression in ["* * * * * *", "@every 1s"] {
            let timetable = timetable(expression, "Europe/Berlin");
            let firing = timetable.due(Missed::Latest, START, START + years + 5, &[up(years + 5, years + 5)], 9);
            assert_eq!((firing.times, firing.skipped), (vec![START + years], years / 1000));
        }
    }

    #[test]
    fn a_small_step_back_repeats_no_rare_occurrence_and_silences_no_frequent_cron() {
        let (hourly, each_second) = (timetable("0 * * * *", "UTC"), timetable("* * * * * *", "UTC"));
        assert_eq!(hourly.rewound(Some(START + HOUR), START, START - 10_000), Some(START + HOUR));
        assert_eq!(each_second.rewound(Some(START + 1000), START, START - 10_000), Some(START - 9000));
        assert_eq!(hourly.rewound(Some(START + HOUR), START, START - HOUR / 2), Some(START));
    }
}

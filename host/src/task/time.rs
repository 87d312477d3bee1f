//! Durations and times as people and producers write them.

use std::time::Duration;

use jiff::tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase};
use jiff::{Span, SpanRelativeTo, Timestamp, ZonedDateTime};

use super::text::clip;
use super::{Invalid, written_time};

/// Epoch numbers from here up are milliseconds: as seconds they would be past the year 5138.
pub const MILLIS_FROM: f64 = 1e11;
/// The last due time. Larger numbers can only be micro- or nanoseconds.
pub const LAST_MS: u64 = 100_000_000_000_000 - 1;
/// A hundred years, which keeps every sum of times within the stored 48 bits.
pub const LONGEST: Duration = Duration::from_secs(36_525 * 86_400);

/// Rounds up, so that nothing is early.
pub fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX)
}

/// By this machine's clock, which never decides what is due.
pub fn local_ms() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}

pub fn check_duration(duration: Duration) -> Result<(), Invalid> {
    if duration > LONGEST {
        return Err(Invalid(format!("{} seconds is over the limit of 100 years", duration.as_secs())));
    }
    Ok(())
}

/// The due time that an epoch number means, such as a sorted set's score.
pub fn epoch_to_ms(number: f64) -> u64 {
    let ms = if number < MILLIS_FROM { number * 1000.0 } else { number };
    // A double holds today's seconds to a quarter of a microsecond; less than one is noise, not a later time.
    (ms - 0.0009).ceil() as u64
}

/// Reads `90s`, `1h30m`, `2 days` or `1.5d`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    let text = text.trim();
    let invalid = |why: &str| Invalid(format!("{:?} is not a duration: {why}", clip(text, 80)));
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(_) => return Err(invalid("it needs a unit, such as ms, s, m, h or d")),
        Err(_) => {}
    }
    // ISO 8601 reads `1,000s` as one second.
    if text.as_bytes().windows(3).any(|part| part[0].is_ascii_digit() && part[1] == b',' && part[2].is_ascii_digit()) {
        return Err(invalid("a comma in a number is ambiguous, so leave it out or use a point"));
    }
    // Lower case would make minutes of `1M`, which as often means a month.
    let has_capital_m = text.split(|c: char| !c.is_alphabetic()).any(|unit| unit == "M");
    if has_capital_m && !text.starts_with('P') {
        return Err(invalid("write m for minutes, or give days for months"));
    }
    // Text that was copied from a page or a spreadsheet may have a no-break space.
    let lower_case = text.to_lowercase().replace(char::is_whitespace, " ");
    let duration = match lower_case.parse() {
        Ok(span) => length_of(span),
        Err(_) if text.contains('.') => sum_with_fractions(&lower_case),
        Err(_) => Err(DURATION_FORMS),
    };
    let duration = duration.map_err(invalid)?;
    check_duration(duration)?;
    Ok(duration)
}

const DURATION_FORMS: &str = "write it like 90s, 1h30m or 2 days";

fn length_of(span: Span) -> Result<Duration, &'static str> {
    let duration = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| "months and years vary in length, so give days or a date")?;
    duration.try_into().map_err(|_| "it is negative")
}

/// Adds up numbers and their units, as in `1.5d 2h`. Jiff takes a fraction only in the last part, and none of a day.
fn sum_with_fractions(text: &str) -> Result<Duration, &'static str> {
    // ISO 8601's `P1.5D`. There an `M` is a month.
    let mut rest = text.strip_prefix('p').filter(|rest| !rest.contains('m')).unwrap_or(text);
    let is_of_number = |c: char| c.is_ascii_digit() || c == '.';
    let mut sum = Duration::ZERO;
    while !rest.is_empty() {
        let (number, after) = rest.split_at(rest.find(|c| !is_of_number(c)).ok_or(DURATION_FORMS)?);
        let (unit, after) = after.split_at(after.find(is_of_number).unwrap_or(after.len()));
        let unit = unit.trim().trim_end_matches(',');
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        // In whole numbers, since a float would make 1.1 days a little more or less than 26.4 hours.
        let digits: u64 = [whole, fraction].concat().parse().map_err(|_| DURATION_FORMS)?;
        let divisor = 10_u128.checked_pow(fraction.len() as u32).ok_or(DURATION_FORMS)?;
        let unit = length_of(format!("1{unit}").parse().map_err(|_| DURATION_FORMS)?)?;
        let nanos = unit.as_nanos().saturating_mul(digits.into()).div_ceil(divisor);
        sum = sum.saturating_add(Duration::from_nanos(nanos.try_into().map_err(|_| "it is over 100 years")?));
        rest = after;
    }
    Ok(sum)
}

/// The system's rules come first, since they are updated when a law changes. The copy in the binary has the old names
/// too, such as `Asia/Calcutta`, which browsers still send and many systems leave out.
pub fn parse_zone(name: &str) -> Result<TimeZone, Invalid> {
    let zone = TimeZone::get(name.trim()).or_else(|_| TimeZoneDatabase::bundled().get(name.trim()));
    // `Etc/Unknown` is what a browser sends when it cannot tell. It would pass for UTC.
    zone.ok().filter(|zone| !zone.is_unknown()).ok_or_else(|| {
        Invalid(format!("{:?} is not a time zone: use an IANA name such as Asia/Shanghai", clip(name, 80)))
    })
}

/// This machine's zone. `TZ` may have an old name that the system has left out.
pub fn local_zone() -> TimeZone {
    let named = || parse_zone(std::env::var("TZ").ok()?.trim_start_matches(':')).ok();
    TimeZone::try_system().ok().or_else(named).unwrap_or(TimeZone::UTC)
}

/// Reads epoch seconds or milliseconds, or a date and time. Unless the text names a zone or an offset, that time is on
/// the clocks of `zone`.
pub fn parse_time(text: &str, zone: Option<&TimeZone>) -> Result<u64, Invalid> {
    let text = text.trim();
    let invalid = |why: &str| Invalid(format!("{:?} is not a usable time: {why}", clip(text, 80)));
    if let Ok(number) = text.parse::<f64>() {
        return match number {
            // Such as 2027, 0930 or 20270301, which as seconds would all run at once.
            ..1e9 => Err(invalid("as epoch seconds it is before 2001; write a date like 2027-03-01 09:00")),
            // Such as 202703010900 or 20270301090000, which as epoch numbers are decades off.
            _ if (MILLIS_FROM..1e12).contains(&number) || (1e13..1e14).contains(&number) => Err(invalid(
                "as epoch milliseconds it is before 2001 or after 2286; write a date like 2027-03-01 09:00",
            )),
            _ if number <= LAST_MS as f64 => Ok(epoch_to_ms(number)),
            _ => Err(invalid("give epoch seconds or milliseconds, not micro- or nanoseconds")),
        };
    }
    let timestamp = match text.parse::<Timestamp>() {
        Ok(timestamp) => timestamp,
        Err(_) => {
            let (local, own_zone) = written_time::read(text).map_err(|why| invalid(&why))?;
            let zone = own_zone.as_ref().or(zone);
            let zone = zone.ok_or_else(|| invalid("it has no offset, so add one such as Z, or give tz"))?;
            let candidates = zone.to_ambiguous_timestamp(local);
            match candidates.offset() {
                AmbiguousOffset::Gap { .. } => return Err(invalid("daylight saving skips it in this zone")),
                AmbiguousOffset::Fold { before, after } => {
                    return Err(invalid(&format!("it happens twice in this zone; add the offset {before} or {after}")));
                }
                AmbiguousOffset::Unambiguous { .. } => {
                    candidates.compatible().map_err(|_| invalid(written_time::FORMS))?
                }
            }
        }
    };
    let ms = Duration::try_from(timestamp.as_duration()).map(millis).map_err(|_| invalid("it is before 1970"))?;
    if ms > LAST_MS { Err(invalid("it is after the year 5138")) } else { Ok(ms) }
}

/// Reads a time, or a duration as that long before `now_ms`.
pub fn parse_past(text: &str, now_ms: u64, zone: Option<&TimeZone>) -> Result<u64, Invalid> {
    match parse_duration(text.trim().trim_end_matches(" ago")) {
        Ok(ago) => Ok(now_ms.saturating_sub(millis(ago))),
        Err(_) => parse_time(text, zone),
    }
}

pub fn zoned(ms: u64, zone: &TimeZone) -> ZonedDateTime {
    Timestamp::from_millisecond(ms.min(LAST_MS) as i64).expect("within jiff's years").to_zoned_datetime(zone.clone())
}

pub fn rfc3339(ms: u64, zone: &TimeZone) -> String {
    zoned(ms, zone).strftime("%Y-%m-%dT%H:%M:%S%.f%:z").to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_type_them() {
        for (text, ms) in [
            ("90s", 90_000),
            ("1h30m", 5_400_000),
            ("1h 30m", 5_400_000),
            ("2 days", 172_800_000),
            (" 2 Days ", 172_800_000),
            ("2\u{a0}days", 172_800_000),
            ("1.5h", 5_400_000),
            ("1 week", 604_800_000),
            ("250ms", 250),
            ("PT5M", 300_000),
            ("0", 0),
        ] {
            assert_eq!(parse_duration(text).map(millis), Ok(ms), "{text}");
        }
        for (text, cause) in [
            ("30", "unit"),
            ("1M", "minutes"),
            ("1,000s", "comma"),
            ("1 month", "vary"),
            ("-5s", "negative"),
            ("soon", "like"),
        ] {
            assert!(parse_duration(text).unwrap_err().0.contains(cause), "{text}");
        }
    }

    #[test]
    fn times_are_read_in_the_given_zone_and_never_guessed() {
        let zone = parse_zone("America/New_York").unwrap();
        for text in [
            "2027-03-01T14:00:00Z",
            "2027-03-01 22:00+08:00",
            "2027-03-01 09:00",
            "2027-03-01 9:00",
            "2027-03-01 22:00 +08:00",
            "1803909600",
            "1803909600000",
        ] {
            assert_eq!(parse_time(text, Some(&zone)), Ok(1_803_909_600_000), "{text}");
        }
        for (text, cause) in [
            ("2027-03-14 02:30", "skips"),
            ("2027-11-07 01:30", "twice"),
            ("20270301", "before 2001"),
            ("202703010900", "before 2001"),
            ("20270301090000", "after 2286"),
            ("1803909600000000", "micro"),
            ("01/02/2027", "write it like"),
            ("NaN", "epoch"),
        ] {
            assert!(parse_time(text, Some(&zone)).unwrap_err().0.contains(cause), "{text}");
        }
    }

    #[test]
    fn a_score_means_its_millisecond_and_a_part_of_one_rounds_up() {
        for ms in 1_803_909_600_000..1_803_909_602_000_u64 {
            let seconds: f64 = format!("{}.{:03}", ms / 1000, ms % 1000).parse().unwrap();
            assert_eq!([epoch_to_ms(seconds), epoch_to_ms(ms as f64), epoch_to_ms(seconds + 0.0002)], [ms, ms, ms + 1]);
        }
        assert_eq!(epoch_to_ms(f64::NEG_INFINITY), 0);
    }
}

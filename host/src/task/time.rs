//! Durations and times as people and producers write them.

use std::time::Duration;

use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{Span, SpanRelativeTo, Timestamp, ZonedDateTime};

use super::Invalid;
use super::text::clip;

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

/// Reads `90s`, `1h30m` or `2 days`. A day is 24 hours.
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
    let span: Span = text.to_lowercase().parse().map_err(|_| invalid("write it like 90s, 1h30m or 2 days"))?;
    let duration = span
        .to_duration(SpanRelativeTo::days_are_24_hours())
        .map_err(|_| invalid("months and years vary in length, so give days or a date"))?;
    let duration = duration.try_into().map_err(|_| invalid("it is negative"))?;
    check_duration(duration)?;
    Ok(duration)
}

pub fn parse_zone(name: &str) -> Result<TimeZone, Invalid> {
    TimeZone::get(name.trim()).map_err(|_| {
        Invalid(format!("{:?} is not a time zone: use an IANA name such as Asia/Shanghai", clip(name, 80)))
    })
}

/// Reads RFC 3339, epoch seconds or milliseconds, or a date and time on the clocks of `zone` if there is one.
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
    // As people and `date` write them: `9:00`, and a space before the offset.
    let padded = match text.split_once(' ') {
        Some((date, time)) if time.find(':') == Some(1) => format!("{date} 0{time}"),
        _ => text.to_owned(),
    };
    let text = padded.replace(" +", "+").replace(" -", "-");
    let timestamp = match text.parse::<Timestamp>() {
        Ok(timestamp) => timestamp,
        Err(_) if text.ends_with(']') => {
            text.parse::<ZonedDateTime>().map_err(|error| invalid(&error.to_string()))?.timestamp()
        }
        Err(_) => {
            let forms =
                "write it like 2027-03-01T09:00:00+08:00 or 2027-03-01 09:00, or as epoch seconds or milliseconds";
            let local: DateTime = text.parse().map_err(|_| invalid(forms))?;
            let zone = zone.ok_or_else(|| invalid("it has no offset, so add one such as Z, or give tz"))?;
            let candidates = zone.to_ambiguous_timestamp(local);
            match candidates.offset() {
                AmbiguousOffset::Gap { .. } => return Err(invalid("daylight saving skips it in this zone")),
                AmbiguousOffset::Fold { before, after } => {
                    return Err(invalid(&format!("it happens twice in this zone; add the offset {before} or {after}")));
                }
                AmbiguousOffset::Unambiguous { .. } => candidates.compatible().map_err(|_| invalid(forms))?,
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

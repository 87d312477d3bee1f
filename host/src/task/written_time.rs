//! A date and a time of day as people and programs print them, with whatever the text says of its zone.

use jiff::civil::{DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::fmt::temporal::{DateTimeParser, Pieces, TimeZoneAnnotationKind};
use jiff::tz::{Offset, TimeZone};

use super::text::clip;
use super::time::parse_zone;

pub(super) const FORMS: &str =
    "write it like 2027-03-01T09:00:00+08:00 or 2027-03-01 09:00, or as epoch seconds or milliseconds";

/// What is read besides ISO 8601, as the parts before and after the time of day. In none of these can a day be taken
/// for a month.
const DATES: [(&str, &str); 9] = [
    ("%a %d %b %Y", ""), // HTTP and mail
    ("%d %b %Y", ""),
    ("%a %b %d %Y", ""), // JavaScript
    ("%b %d %Y", ""),
    ("%d %B %Y", ""),
    ("%B %d %Y", ""),
    ("%a %b %d", " %Y"), // `date`, git and Java
    ("%Y-%m-%d", ""),
    ("%Y/%m/%d", ""),
];
const TIMES_OF_DAY: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];
const NAMES_OF_UTC: [&str; 4] = ["UTC", "GMT", "UT", "Z"];

/// What the clock shows, and in which zone if the text says that. The error is the reason, without the text.
pub(super) fn read(text: &str) -> Result<(DateTime, Option<TimeZone>), String> {
    // Go ends a time with its monotonic clock, and JavaScript and mail end it with the zone's name in parentheses.
    let text =
        text.rsplit_once(" m=").filter(|(_, seconds)| seconds.parse::<f64>().is_ok()).map_or(text, |(time, _)| time);
    let (text, comment) = match text.strip_suffix(')').and_then(|text| text.rsplit_once('(')) {
        Some((time, comment)) => (time, Some(comment)),
        None => (text, None),
    };
    let mut words: Vec<&str> = text.split_whitespace().map(|word| word.trim_end_matches(',')).collect();
    let time_of_day = words.iter().position(|word| word.contains(':')).unwrap_or(0);
    let after_time = (time_of_day + 1).min(words.len());
    let zone_words: Vec<&str> = words.extract_if(after_time.., |word| is_about_zone(word)).collect();

    // ISO 8601 needs two digits in `9:00`.
    let mut clock = words.join(" ");
    if time_of_day == 1 && words[1].find(':') == Some(1) {
        clock.insert(words[0].len() + 1, '0');
    }
    let mut zone = Zone::default();
    let local = match Pieces::parse(&clock) {
        Ok(pieces) => {
            zone.offset = pieces.to_numeric_offset();
            // An offset settles the time, so a zone's name beside it need not be known.
            match pieces.time_zone_annotation().filter(|_| zone.offset.is_none()).map(|brackets| brackets.kind()) {
                Some(TimeZoneAnnotationKind::Named(name)) => {
                    zone.named = Some(parse_zone(name.as_str()).map_err(|error| error.0)?);
                }
                Some(TimeZoneAnnotationKind::Offset(offset)) => zone.offset = Some(*offset),
                _ => {}
            }
            pieces.date().to_datetime(pieces.time().unwrap_or(Time::midnight()))
        }
        Err(_) => read_other_form(&clock)?,
    };
    zone_words.iter().try_for_each(|word| zone.read(word))?;
    if let Some(comment) = comment
        && zone.offset.is_none()
        && zone.named.is_none()
        && zone.read(comment).is_err()
    {
        zone.unclear = Some(comment);
    }
    match (zone.offset.map(TimeZone::fixed).or(zone.named), zone.unclear) {
        (None, Some(name)) => Err(format!(
            "{:?} does not tell the zone for certain; give an offset such as +08:00, or a name such as Asia/Shanghai",
            clip(name, 80)
        )),
        (zone, _) => Ok((local, zone)),
    }
}

fn read_other_form(clock: &str) -> Result<DateTime, String> {
    let mut formats =
        DATES.iter().flat_map(|(before, after)| TIMES_OF_DAY.map(|time| [before, " ", time, after].concat()));
    let fields = formats.find_map(|format| BrokenDownTime::parse(format, clock).ok());
    // A year of two digits may as well be a day or a month.
    let fields = fields.filter(|fields| fields.year() >= Some(1000)).ok_or(FORMS)?;
    fields.to_datetime().map_err(|error| error.to_string())
}

/// For a word that follows the time of day. The others that may stand there are a year, `AM` and `PM`.
fn is_about_zone(word: &str) -> bool {
    let is_half_of_day = ["am", "pm", "a.m.", "p.m."].iter().any(|half| word.eq_ignore_ascii_case(half));
    !is_half_of_day && !word.starts_with(|c: char| c.is_ascii_digit())
}

/// What a text has said of its zone so far. An offset counts before a name.
#[derive(Default)]
struct Zone<'a> {
    offset: Option<Offset>,
    named: Option<TimeZone>,
    /// An abbreviation, which is no use alone: `CST` is the time of Chicago, of China and of Cuba.
    unclear: Option<&'a str>,
}

impl<'a> Zone<'a> {
    fn name(&mut self, zone: TimeZone) -> Result<(), String> {
        let first = self.named.get_or_insert(zone.clone());
        if first.iana_name() == zone.iana_name() { Ok(()) } else { Err("it gives two different zones".into()) }
    }

    fn read(&mut self, word: &'a str) -> Result<(), String> {
        let is_utc = |name: &str| NAMES_OF_UTC.iter().any(|utc| name.eq_ignore_ascii_case(utc));
        let offset = match word.find(['+', '-']).map(|sign| word.split_at(sign)) {
            // `+0800`, or JavaScript's `GMT+0800`.
            Some((name, offset)) if name.is_empty() || is_utc(name) => {
                let zone = DateTimeParser::new().parse_time_zone(offset);
                zone.and_then(|zone| zone.to_fixed_offset()).map_err(|_| "write the offset like +08:00")?
            }
            _ if is_utc(word) => {
                self.name(TimeZone::UTC)?;
                // An offset may still follow, as in `UTC +08:00`.
                if self.offset.is_none() {
                    return Ok(());
                }
                Offset::UTC
            }
            _ if word.contains('/') => return self.name(parse_zone(word).map_err(|error| error.0)?),
            _ if (3..=5).contains(&word.len()) && word.bytes().all(|byte| byte.is_ascii_uppercase()) => {
                self.unclear = Some(word);
                return Ok(());
            }
            _ => return Err(FORMS.into()),
        };
        if *self.offset.get_or_insert(offset) == offset { Ok(()) } else { Err("it gives two different offsets".into()) }
    }
}

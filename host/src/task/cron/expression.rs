//! Reading a cron expression. croner does most of it, and this module rewrites the forms that croner lacks.

use croner::parser::{CronParser, Seconds, Year};

use super::field::{Field, Fields, number};
use crate::task::Invalid;
use crate::task::text::{clip, count};
use crate::task::time::{millis, parse_duration};

/// With a larger `n`, `L-n` would fall outside February.
const MOST_DAYS_BEFORE_LAST: u16 = 27;

#[derive(Debug, Clone)]
pub(super) enum Schedule {
    /// Each multiple of this many milliseconds since the Unix epoch.
    Every(u64),
    Calendar(Box<Calendar>),
}

/// Times on the wall clock.
#[derive(Debug, Clone)]
pub(super) struct Calendar {
    pub cron: croner::Cron,
    /// Each time is this many days before one of `cron`'s. That is how `L-3` is made of croner's `L`.
    pub days_early: u16,
}

/// Splits `CRON_TZ=<zone>` or `TZ=<zone>` from the front of an expression.
pub(super) fn split_zone(expression: &str) -> (Option<&str>, &str) {
    let (first, rest) = expression.trim_start().split_once(char::is_whitespace).unwrap_or_default();
    match first.split_once('=') {
        Some((key, zone)) if ["CRON_TZ", "TZ"].iter().any(|known| key.eq_ignore_ascii_case(known)) => {
            (Some(zone.trim_matches(['"', '\''])), rest.trim_start())
        }
        _ => (None, expression),
    }
}

fn parser(year: Year) -> CronParser {
    // `0/15`, as Spring and Quartz write steps, is a sloppy range to croner.
    CronParser::builder().seconds(Seconds::Optional).year(year).sloppy_ranges(true).build()
}

/// As the daemons of stored format 1 read it.
pub(super) fn parse_as_format_1(expression: &str) -> Option<croner::Cron> {
    parser(Year::Disallowed).parse(expression).ok()
}

impl Schedule {
    pub fn parse(expression: &str) -> Result<Self, Invalid> {
        // What format 1 could store is never rewritten, so it keeps its meaning.
        if let Some(cron) = parse_as_format_1(expression) {
            return Ok(Self::Calendar(Box::new(Calendar { cron, days_early: 0 })));
        }
        let quoted = format!("{:?}", clip(expression, 80));
        let (first, rest) = expression.trim().split_once(char::is_whitespace).unwrap_or((expression.trim(), ""));
        if first.eq_ignore_ascii_case("@every") {
            let ms = parse_interval(rest).map_err(|why| Invalid(format!("{quoted} is not an interval: {why}")))?;
            return Ok(Self::Every(ms));
        }
        let calendar = parse_calendar(expression).map_err(|why| {
            Invalid(format!("{quoted} is not a cron expression of 5 or 6 fields, or 7 with a year: {why}"))
        })?;
        Ok(Self::Calendar(Box::new(calendar)))
    }

    /// What it means, in words.
    pub fn describe(&self) -> String {
        match self {
            Self::Every(ms) => {
                let seconds = ms / 1000;
                let parts = [(seconds / 3600, "hour"), (seconds / 60 % 60, "minute"), (seconds % 60, "second")];
                let parts = parts.into_iter().filter(|(amount, _)| *amount > 0);
                format!("Every {}", parts.map(|(amount, unit)| count(amount, unit)).collect::<Vec<_>>().join(" "))
            }
            Self::Calendar(calendar) => {
                let words = calendar.cron.describe().trim_end_matches('.').replace("At every", "Every");
                match calendar.days_early {
                    0 => words,
                    days => words.replace("on the last", &format!("{} before the last", count(days.into(), "day"))),
                }
            }
        }
    }
}

fn parse_interval(text: &str) -> Result<u64, String> {
    match millis(parse_duration(text).map_err(|error| error.0)?) {
        ms if ms > 0 && ms.is_multiple_of(1000) => Ok(ms),
        _ => Err("give a whole number of seconds, and at least one".into()),
    }
}

fn parse_calendar(expression: &str) -> Result<Calendar, String> {
    if expression.trim_start().starts_with('@') {
        return Err("the short forms are @yearly, @monthly, @weekly, @daily, @hourly and @every <duration>".into());
    }
    let mut fields =
        Fields::split(expression).ok_or_else(|| format!("it has {}", expression.split_whitespace().count()))?;
    let days_early = take_days_before_last(&mut fields)?;
    for (field, text) in fields.each() {
        check_values(field, text)?;
        *text = text.split(',').map(|entry| unwrap_range(field, entry)).collect::<Vec<_>>().join(",");
    }
    let cron = parser(Year::Optional).parse(&fields.to_string()).map_err(|error| error.to_string())?;
    Ok(Calendar { cron, days_early })
}

/// Turns `L-n` into `L`, and returns `n`.
fn take_days_before_last(fields: &mut Fields) -> Result<u16, String> {
    if !fields.day.contains("L-") {
        return Ok(0);
    }
    let days = fields.day.strip_prefix("L-").and_then(number);
    let days = days.filter(|days| *days <= MOST_DAYS_BEFORE_LAST && matches!(&*fields.weekday, "*" | "?"));
    fields.day = "L".into();
    days.ok_or_else(|| {
        format!("L-n must be the whole day field, with n at most {MOST_DAYS_BEFORE_LAST} and * or ? as the weekday")
    })
}

/// Catches the common mistakes, for which croner would name neither the field nor the value.
fn check_values(field: &Field, text: &str) -> Result<(), String> {
    let Field { name, min, max, names, .. } = field;
    if text == "?" && !["day", "weekday"].contains(name) {
        // Amazon EventBridge's six fields start with the minute and end with the year, and always have a `?`.
        return Err(format!("the {name} cannot be ?, which is for the day fields. Of six fields, seconds come first"));
    }
    let mut bounds = field.entries(text).flat_map(|entry| [Some(entry.first), entry.last]).flatten();
    let is_value = |bound: &str| number(bound).is_some() || (!names.is_empty() && bound.len() >= 3);
    match bounds.find(|bound| is_value(bound) && field.value(bound).is_none()) {
        Some(bound) if names.is_empty() => Err(format!("the {name} {bound} is not within {min}-{max}")),
        Some(bound) => {
            Err(format!("the {name} {:?} is neither within {min}-{max} nor a name like {}", clip(bound, 20), names[1]))
        }
        None => Ok(()),
    }
}

/// Writes a range that wraps, such as `22-2`, as a list. Any other entry stays as it is.
fn unwrap_range(field: &Field, text: &str) -> String {
    let list = field.entry(text).filter(|entry| field.wraps(*entry)).and_then(|entry| {
        Some(field.values(entry)?.iter().map(|value| format!("{value}{}", entry.nth)).collect::<Vec<_>>().join(","))
    });
    list.unwrap_or_else(|| text.to_owned())
}

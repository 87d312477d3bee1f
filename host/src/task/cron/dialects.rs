//! Refusing an expression that does not mean what it seems to, or that Vixie cron, Quartz and Spring read in different
//! ways. Each refusal shows how to write each meaning.

use std::collections::BTreeSet;

use super::field::{DAY, Entry, Field, Fields, WEEKDAY, number};
use crate::task::Invalid;
use crate::task::text::clip;

/// The expression must be one that parses.
pub(super) fn check(expression: &str) -> Result<(), Invalid> {
    // `@daily` and `@every 1h` have one meaning.
    let Some(fields) = Fields::split(expression).filter(|_| !expression.contains('@')) else { return Ok(()) };
    let checks = [check_steps, check_weekdays, check_day_fields, check_year];
    let checked = checks.iter().try_for_each(|check| check(&fields));
    checked.map_err(|why| Invalid(format!("the cron expression {:?} is unclear: {why}", clip(expression, 80))))
}

/// A step starts again with each turn of its field, so `*/90` in the minutes would run hourly.
fn check_steps(fields: &Fields) -> Result<(), String> {
    for (field, text) in fields.clone().each() {
        let Field { name, length, unit, .. } = field;
        if let Some(step) = field.entries(text).filter_map(|entry| entry.step).find(|step| step > length) {
            let remedy = match unit {
                Some(unit) => format!("For an interval, write `@every {step}{unit}`"),
                None => "List the years in a seventh field, or give @every an interval in days".into(),
            };
            return Err(format!(
                "the step {step} is longer than the {name} field, which has {length} values, so only the first \
                 would match. {remedy}"
            ));
        }
    }
    Ok(())
}

/// The days that a weekday field stands for: for each of its entries, the days and which of them in the month.
type Weekdays<'a> = Vec<(Vec<u16>, &'a str)>;

fn read_weekdays(text: &str, read: fn(Entry) -> Option<Vec<u16>>) -> Option<Weekdays<'_>> {
    WEEKDAY.entries(text).map(|entry| Some((read(entry)?, entry.nth))).collect()
}

/// Quartz numbers the days from Sunday as 1, and refuses 0.
fn as_quartz(entry: Entry) -> Option<Vec<u16>> {
    fn name(text: &str) -> Option<&str> {
        number(text).map_or(Some(text), |day| WEEKDAY.names.get(usize::from(day.checked_sub(1)?)).copied())
    }
    let last = match entry.last {
        Some(last) => Some(name(last)?),
        None => None,
    };
    WEEKDAY.values(Entry { first: name(entry.first)?, last, ..entry })
}

/// Spring's week runs from Monday as 1 to Sunday as 7, so its steps start and end on other days. It refuses a range
/// that wraps, unless that starts on Sunday.
fn as_spring(entry: Entry) -> Option<Vec<u16>> {
    let value = |text: &str| if text == "SUN" { Some(7) } else { WEEKDAY.value(text) };
    let (first, last) = match entry.last {
        _ if entry.is_wildcard() => (1, 7),
        Some(last) => (value(entry.first)? % 7, value(last)?),
        None if entry.step.is_some() => (value(entry.first)?, 7),
        None => (value(entry.first)?, value(entry.first)?),
    };
    let days = (first..=last).take(7).step_by(entry.step.unwrap_or(1).into());
    (first <= last).then(|| days.map(|day| day % 7).collect())
}

fn as_set<'a>(weekdays: &Weekdays<'a>) -> BTreeSet<(u16, &'a str)> {
    weekdays.iter().flat_map(|(days, nth)| days.iter().map(|day| (*day, *nth))).collect()
}

fn by_name(weekdays: &Weekdays) -> String {
    let name = |day: &u16| WEEKDAY.names[usize::from(*day)];
    let entry = |(days, nth): &(Vec<u16>, &str)| match days.as_slice() {
        [first, _, .., last] if days.windows(2).all(|pair| (pair[0] + 1) % 7 == pair[1]) => {
            format!("{}-{}{nth}", name(first), name(last))
        }
        _ => days.iter().map(|day| format!("{}{nth}", name(day))).collect::<Vec<_>>().join(","),
    };
    weekdays.iter().map(entry).collect::<Vec<_>>().join(",")
}

/// Neither Quartz nor Spring reads five fields. Quartz also needs a `?` in one day field, and Spring takes no year.
fn check_weekdays(fields: &Fields) -> Result<(), String> {
    let read = |applies: bool, dialect| read_weekdays(&fields.weekday, dialect).filter(|_| applies);
    let Some(usual) = read(fields.second.is_some(), |entry| WEEKDAY.values(entry)) else { return Ok(()) };
    let differs = |other: &Weekdays| as_set(other) != as_set(&usual);
    let write = |weekdays: &Weekdays| fields.with(|fields| fields.weekday = by_name(weekdays));

    if let Some(quartz) = read(fields.day == "?" || fields.year.is_some(), as_quartz).filter(differs) {
        return Err(format!(
            "Quartz counts Sunday as 1, and Spring and Vixie cron count it as 0, so write the weekdays by name: \
             `{}` for Quartz's meaning, or `{}` for the other",
            write(&quartz),
            write(&usual)
        ));
    }
    match read(fields.year.is_none(), as_spring).filter(differs) {
        Some(spring) => Err(format!(
            "Spring's week starts on Monday and that of others on Sunday, so list the weekdays by name: \
             `{}` for Spring's meaning, or `{}` for the other",
            write(&spring),
            write(&usual)
        )),
        None => Ok(()),
    }
}

/// When both day fields are set, most schedulers run on a date that matches either. Spring wants both to match, and so
/// does Vixie cron if one of them starts with `*`.
fn check_day_fields(fields: &Fields) -> Result<(), String> {
    let Fields { day, weekday, .. } = fields;
    let is_unset = |text: &str| matches!(text.split(',').next(), Some("*" | "?"));
    let has_wildcard = DAY.entries(day).chain(WEEKDAY.entries(weekday)).any(|entry| entry.is_wildcard());
    let who = match fields.second {
        _ if fields.needs_both_days || is_unset(day) || is_unset(weekday) => return Ok(()),
        Some(_) => "Spring",
        None if has_wildcard => "Vixie cron",
        None => return Ok(()),
    };
    let only_day = fields.with(|fields| fields.weekday = "*".into());
    let only_weekday = fields.with(|fields| fields.day = "*".into());
    let daily = format!("`{}`", only_day.with(|fields| fields.day = "*".into()));
    let (both, either) = match (takes_all(&DAY, day), takes_all(&WEEKDAY, weekday)) {
        (true, true) => return Ok(()),
        (true, false) => (only_weekday, daily),
        (false, true) => (only_day, daily),
        (false, false) => {
            let in_five_fields = fields.with(|fields| {
                (fields.second, fields.day) = (None, without_wildcards(&DAY, day));
                fields.weekday = without_wildcards(&WEEKDAY, weekday);
            });
            let either = match (fields.second.as_deref(), &fields.year) {
                (None | Some("0"), None) => format!("`{in_five_fields}`"),
                _ => format!("two crons, `{only_day}` and `{only_weekday}`,"),
            };
            (fields.with(|fields| fields.needs_both_days = true), either)
        }
    };
    Err(format!(
        "{who} runs it on a date that matches both day fields, and others on one that matches either. \
         Write `{both}` for both, or {either} for either"
    ))
}

fn takes_all(field: &Field, text: &str) -> bool {
    let plain = field.entries(text).filter(|entry| entry.nth.is_empty());
    let values: BTreeSet<u16> = plain.filter_map(|entry| field.values(entry)).flatten().collect();
    values.len() == usize::from(field.length)
}

/// Writes `*/2` as `1-31/2`.
fn without_wildcards(field: &Field, text: &str) -> String {
    let entry = |text: &str| match field.entry(text) {
        Some(entry) if entry.is_wildcard() => {
            format!("{}-{}{}", field.min, field.min + field.length - 1, &text[entry.first.len()..])
        }
        _ => text.to_owned(),
    };
    text.split(',').map(entry).collect::<Vec<_>>().join(",")
}

/// Quartz counts `*/4` from 1970, and croner from the year 0.
fn check_year(fields: &Fields) -> Result<(), String> {
    let mut entries = fields.year.iter().flat_map(|year| year.split(','));
    match entries.find_map(|entry| entry.trim_start_matches('*').strip_prefix('/')) {
        Some(step) => Err(format!("schedulers count years from different ones, so name the first, as in 2028/{step}")),
        None => Ok(()),
    }
}

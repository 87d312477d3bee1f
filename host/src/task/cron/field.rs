//! The fields of a cron expression, and the values that each entry of a field's list stands for.

use std::fmt;

#[derive(PartialEq)]
pub(super) struct Field {
    pub name: &'static str,
    pub min: u16,
    pub max: u16,
    /// How many different values it has.
    pub length: u16,
    /// The names of its values from `min` on, if they have any.
    pub names: &'static [&'static str],
    /// Its unit in a duration, if it has a fixed length.
    pub unit: Option<&'static str>,
}

const MONTHS: &[&str] = &["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"];
const WEEKDAYS: &[&str] = &["SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT"];

const SECOND: Field = Field { name: "second", min: 0, max: 59, length: 60, names: &[], unit: Some("s") };
const MINUTE: Field = Field { name: "minute", min: 0, max: 59, length: 60, names: &[], unit: Some("m") };
const HOUR: Field = Field { name: "hour", min: 0, max: 23, length: 24, names: &[], unit: Some("h") };
pub(super) const DAY: Field = Field { name: "day", min: 1, max: 31, length: 31, names: &[], unit: Some("d") };
const MONTH: Field = Field { name: "month", min: 1, max: 12, length: 12, names: MONTHS, unit: None };
/// Sunday is both 0 and 7.
pub(super) const WEEKDAY: Field =
    Field { name: "weekday", min: 0, max: 7, length: 7, names: WEEKDAYS, unit: Some("d") };

/// An expression that has been split at its spaces, in upper case.
#[derive(Clone)]
pub(super) struct Fields {
    pub second: Option<String>,
    minute: String,
    hour: String,
    pub day: String,
    month: String,
    /// Without the `+` that may be in front.
    pub weekday: String,
    /// That `+`: a date must match both day fields, not either.
    pub needs_both_days: bool,
    pub year: Option<String>,
}

impl Fields {
    /// `None` unless there are five to seven.
    pub fn split(expression: &str) -> Option<Self> {
        let mut texts: Vec<String> = expression.split_whitespace().map(str::to_uppercase).collect();
        let year = (texts.len() == 7).then(|| texts.remove(6));
        let second = (texts.len() == 6).then(|| texts.remove(0));
        let [minute, hour, day, month, weekday] = texts.try_into().ok()?;
        let needs_both_days = weekday.starts_with('+');
        let weekday = weekday[usize::from(needs_both_days)..].to_owned();
        Some(Self { second, minute, hour, day, month, weekday, needs_both_days, year })
    }

    /// Each field's text, without the year's.
    pub fn each(&mut self) -> impl Iterator<Item = (&'static Field, &mut String)> {
        let Self { second, minute, hour, day, month, weekday, .. } = self;
        let others = [(&MINUTE, minute), (&HOUR, hour), (&DAY, day), (&MONTH, month), (&WEEKDAY, weekday)];
        second.iter_mut().map(|text| (&SECOND, text)).chain(others)
    }

    /// A copy with a change.
    pub fn with(&self, change: impl FnOnce(&mut Self)) -> Self {
        let mut fields = self.clone();
        change(&mut fields);
        fields
    }
}

impl fmt::Display for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { second, minute, hour, day, month, weekday, needs_both_days, year } = self;
        second.iter().try_for_each(|second| write!(f, "{second} "))?;
        write!(f, "{minute} {hour} {day} {month} {}{weekday}", if *needs_both_days { "+" } else { "" })?;
        year.iter().try_for_each(|year| write!(f, " {year}"))
    }
}

/// One entry of a field's list, such as `5`, `*/15`, `MON-FRI` or `FRI#3`.
#[derive(Clone, Copy)]
pub(super) struct Entry<'a> {
    pub first: &'a str,
    pub last: Option<&'a str>,
    pub step: Option<u16>,
    /// For a weekday, which of them in the month: `#3`, `L` or nothing.
    pub nth: &'a str,
}

impl Entry<'_> {
    /// Whether it starts at the field's first value without naming it. `/5` is short for `*/5`.
    pub fn is_wildcard(&self) -> bool {
        matches!(self.first, "*" | "?" | "")
    }
}

impl Field {
    /// `None` if its step is not a number above zero.
    pub fn entry<'a>(&self, text: &'a str) -> Option<Entry<'a>> {
        let nth_at = if *self == WEEKDAY { text.find(['#', 'L']) } else { None };
        let (text, nth) = text.split_at(nth_at.unwrap_or(text.len()));
        let (range, step) = match text.split_once('/') {
            Some((range, step)) => (range, Some(number(step).filter(|step| *step > 0)?)),
            None => (text, None),
        };
        let (first, last) = range.split_once('-').map_or((range, None), |(first, last)| (first, Some(last)));
        Some(Entry { first, last, step, nth })
    }

    pub fn entries<'a>(&self, text: &'a str) -> impl Iterator<Item = Entry<'a>> {
        text.split(',').filter_map(|entry| self.entry(entry))
    }

    /// A number within the field, or a name.
    pub fn value(&self, text: &str) -> Option<u16> {
        let named = self.names.iter().position(|name| *name == text).map(|index| self.min + index as u16);
        named.or_else(|| number(text)).filter(|value| (self.min..=self.max).contains(value))
    }

    /// Whether it is a range that goes past the field's end, such as `22-2`.
    pub fn wraps(&self, entry: Entry) -> bool {
        self.value(entry.first).zip(entry.last.and_then(|last| self.value(last))).is_some_and(|(a, b)| a > b)
    }

    /// In order from its first, with Sunday as 0. `None` for an entry such as `L` or `15W`, which has no fixed values.
    pub fn values(&self, entry: Entry) -> Option<Vec<u16>> {
        let first = if entry.is_wildcard() { self.min } else { self.value(entry.first)? };
        let last = match entry.last {
            Some("SUN") if *self == WEEKDAY && entry.first != "SUN" => 7,
            Some(last) => self.value(last)?,
            None if entry.is_wildcard() || entry.step.is_some() => first.max(self.min + self.length - 1),
            None => first,
        };
        let last = if last < first { last + self.length } else { last };
        let values = (first..=last).take(self.length.into()).step_by(entry.step.unwrap_or(1).into());
        Some(values.map(|value| (value - self.min) % self.length + self.min).collect())
    }
}

/// Digits alone. Rust's own parser also takes a sign.
pub(super) fn number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|_| !text.starts_with('+'))
}

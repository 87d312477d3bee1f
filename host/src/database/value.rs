//! Parameters and results, and the limits on a result.

use std::str::FromStr;

use super::Error;

const MOST_ROWS: usize = 100_000;
pub(super) const MOST_BYTES: usize = 16 << 20;

/// The cases and their texts are those of `value` in the WIT.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f64),
    Decimal(String),
    Text(String),
    Bytes(Vec<u8>),
    Json(String),
    Uuid(String),
    Date(String),
    Time(String),
    Datetime(String),
    Instant(String),
}

impl Value {
    /// The text of any case that has one.
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Null | Self::Boolean(_) | Self::Integer(_) | Self::Float(_) | Self::Bytes(_) => None,
            Self::Decimal(text)
            | Self::Text(text)
            | Self::Json(text)
            | Self::Uuid(text)
            | Self::Date(text)
            | Self::Time(text)
            | Self::Datetime(text)
            | Self::Instant(text) => Some(text),
        }
    }

    /// Bytes as they are, or text as UTF-8.
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            other => other.as_str().map(str::as_bytes),
        }
    }

    /// For a column of ondue's own, which MySQL may give as bytes. It is empty for any other kind of value.
    pub(super) fn to_text(&self) -> String {
        String::from_utf8_lossy(self.as_bytes().unwrap_or_default()).into_owned()
    }

    /// A boolean counts as 0 or 1, since that is how MySQL gives it.
    pub fn as_integer(&self) -> Option<i64> {
        match self {
            Self::Integer(number) => Some(*number),
            Self::Boolean(flag) => Some(i64::from(*flag)),
            _ => None,
        }
    }

    /// Refuses text that is not of its case's form. MySQL would read most of that as zero, and only warn.
    pub(super) fn check(&self) -> Result<(), Error> {
        let (is_sound, case) = match self {
            Self::Decimal(text) => (text.parse::<f64>().is_ok(), "decimal"),
            Self::Date(text) => (text.len() == 10 && is::<jiff::civil::Date>(text), "date"),
            Self::Time(text) => (!has_offset(text) && is::<jiff::civil::Time>(text), "time without an offset"),
            Self::Datetime(text) => (
                !text.get(10..).is_some_and(has_offset) && is::<jiff::civil::DateTime>(text),
                "datetime without an offset",
            ),
            Self::Instant(text) => (instant(text).is_some(), "instant with an offset"),
            _ => return Ok(()),
        };
        let text = crate::task::text::clip(self.as_str().unwrap_or_default(), 80);
        if is_sound {
            Ok(())
        } else {
            Err(Error::refusal("22023", format_args!("the parameter {text:?} is not a valid {case}")))
        }
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.as_bytes().map_or(0, <[u8]>::len)
    }
}

fn has_offset(time: &str) -> bool {
    time.contains(['+', '-', 'Z', 'z'])
}

pub(super) fn is<T: FromStr>(text: &str) -> bool {
    text.parse::<T>().is_ok()
}

/// The date and time in UTC. Not a `Timestamp`, which ends a day before the popular "never", 9999-12-31.
pub(super) fn instant(text: &str) -> Option<jiff::civil::DateTime> {
    let pieces = jiff::fmt::temporal::Pieces::parse(text).ok()?;
    pieces
        .date()
        .to_datetime(pieces.time()?)
        .checked_sub(pieces.to_numeric_offset()?.duration_since(jiff::tz::Offset::UTC))
        .ok()
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Rows {
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Value>>,
    /// How many rows the statement matched, inserted or returned.
    pub count: u64,
    pub last_insert_id: Option<u64>,
}

/// Gathers a result within the limits.
pub(super) struct Collector<'a> {
    pub rows: Rows,
    bytes: usize,
    /// Is told how many bytes the result holds, each time that it grows.
    charge: &'a mut (dyn FnMut(usize) + Send),
}

impl<'a> Collector<'a> {
    pub fn new(charge: &'a mut (dyn FnMut(usize) + Send)) -> Self {
        Self { rows: Rows::default(), bytes: 0, charge }
    }

    pub fn push(&mut self, row: Vec<Value>) -> Result<(), Error> {
        self.bytes += row.iter().map(Value::size).sum::<usize>();
        if self.rows.rows.len() == MOST_ROWS || self.bytes > MOST_BYTES {
            return Err(over_the_limit());
        }
        (self.charge)(self.bytes);
        self.rows.rows.push(row);
        Ok(())
    }
}

pub(super) fn over_the_limit() -> Error {
    Error::too_large("the result is over the limit of 100,000 rows or 16 MiB: read it in parts, with LIMIT")
}

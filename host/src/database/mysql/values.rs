//! Values in MySQL's binary protocol.

use jiff::civil::{Date, DateTime, Time};
use jiff::tz::{Offset, TimeZone};
use mysql_async::consts::ColumnType;
use mysql_async::{Column, Value as Wire};

use crate::database::value::instant;
use crate::database::{Error, Value};

/// The character set of a column that holds bytes.
const BINARY: u16 = 63;

/// The session keeps the server's zone, so that `NOW()` means to a guest what it means to the application. The system's
/// zone is given only by an abbreviation, of which just UTC says what the offset is all year.
pub fn zone(session: &str, system: &str) -> Option<TimeZone> {
    match session {
        "SYSTEM" => (system == "UTC").then_some(TimeZone::UTC),
        name => jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(name).ok(),
    }
}

/// The value has passed [`Value::check`].
pub fn write(value: &Value, zone: Option<&TimeZone>) -> Result<Wire, Error> {
    let datetime = |time: DateTime| {
        let [month, day, hour, minute, second] =
            [time.month(), time.day(), time.hour(), time.minute(), time.second()].map(i8::cast_unsigned);
        Wire::Date(
            time.year().cast_unsigned(),
            month,
            day,
            hour,
            minute,
            second,
            time.subsec_nanosecond().cast_unsigned() / 1000,
        )
    };
    let unfit = |what| Error::refusal("22003", format_args!("MySQL has no number for {what}"));
    Ok(match value {
        Value::Null => Wire::NULL,
        Value::Boolean(flag) => Wire::Int(i64::from(*flag)),
        Value::Integer(number) => Wire::Int(*number),
        Value::Float(number) if !number.is_finite() => return Err(unfit(number.to_string())),
        Value::Float(number) => Wire::Double(*number),
        Value::Decimal(text) if text.contains(['n', 'N']) => return Err(unfit(text.clone())),
        Value::Decimal(text) => text.parse().map_or_else(|_| text.into(), Wire::UInt),
        Value::Datetime(text) => text.parse().map_or_else(|_| text.into(), datetime),
        Value::Instant(text) => {
            let remedy = "add ?time_zone=+00:00, or the server's own offset or zone, to the database's URL";
            let unknown = || {
                Error::refusal(
                    "22009",
                    format_args!("an instant cannot be bound, as the server's time zone is unknown: {remedy}"),
                )
            };
            let (zone, utc) = zone.zip(instant(text)).ok_or_else(unknown)?;
            let offset = zone.to_offset(Offset::UTC.to_timestamp(utc).unwrap_or(jiff::Timestamp::MAX));
            datetime(utc.saturating_add(offset.duration_since(Offset::UTC)))
        }
        other => Wire::Bytes(other.as_bytes().unwrap_or_default().into()),
    })
}

pub fn read(value: Wire, column: &Column, zone: Option<&TimeZone>) -> Value {
    let kind = column.column_type();
    match value {
        Wire::NULL => Value::Null,
        Wire::Int(number) => Value::Integer(number),
        Wire::UInt(number) => unsigned(number),
        // By way of its shortest text, so that 0.1 stays 0.1.
        Wire::Float(number) => Value::Float(number.to_string().parse().unwrap_or(number.into())),
        Wire::Double(number) => Value::Float(number),
        Wire::Bytes(bytes) => read_bytes(bytes, column),
        Wire::Date(year, month, day, hour, minute, second, micros) => {
            let date = Date::new(year.cast_signed(), month.cast_signed(), day.cast_signed()).ok();
            let Some(time) =
                date.zip(time_of_day(hour, minute, second, micros)).map(|(date, time)| date.to_datetime(time))
            else {
                return Value::Text(value.as_sql(true).trim_matches('\'').into());
            };
            let moment =
                zone.filter(|_| kind == ColumnType::MYSQL_TYPE_TIMESTAMP).and_then(|zone| zone.to_timestamp(time).ok());
            match moment {
                Some(moment) => Value::Instant(moment.to_string()),
                None if kind == ColumnType::MYSQL_TYPE_DATE => Value::Date(time.date().to_string()),
                None => Value::Datetime(time.to_string()),
            }
        }
        // A TIME may also be a duration, which is negative or longer than a day.
        Wire::Time(is_negative, days, hour, minute, second, micros) => {
            let (sign, hours) = (if is_negative { "-" } else { "" }, days * 24 + u32::from(hour));
            let fraction = format!(".{micros:06}");
            let text = format!(
                "{sign}{hours:02}:{minute:02}:{second:02}{}",
                fraction.trim_end_matches('0').trim_end_matches('.')
            );
            if is_negative || hours > 23 { Value::Text(text) } else { Value::Time(text) }
        }
    }
}

fn time_of_day(hour: u8, minute: u8, second: u8, micros: u32) -> Option<Time> {
    Time::new(hour.cast_signed(), minute.cast_signed(), second.cast_signed(), micros.cast_signed().checked_mul(1000)?)
        .ok()
}

fn unsigned(number: u64) -> Value {
    number.try_into().map_or_else(|_| Value::Decimal(number.to_string()), Value::Integer)
}

fn read_bytes(bytes: Vec<u8>, column: &Column) -> Value {
    let case = match column.column_type() {
        ColumnType::MYSQL_TYPE_BIT => {
            return unsigned(bytes.iter().fold(0, |number, byte| number << 8 | u64::from(*byte)));
        }
        ColumnType::MYSQL_TYPE_DECIMAL | ColumnType::MYSQL_TYPE_NEWDECIMAL => Value::Decimal,
        ColumnType::MYSQL_TYPE_JSON => Value::Json,
        _ if column.character_set() == BINARY => return Value::Bytes(bytes),
        _ => Value::Text,
    };
    String::from_utf8(bytes).map_or_else(|error| Value::Bytes(error.into_bytes()), case)
}

//! Values in PostgreSQL's text format.

use std::fmt::Write;

use bytes::BytesMut;
use fallible_iterator::FallibleIterator;
use postgres_protocol::message::backend::DataRowBody;
use postgres_protocol::{IsNull, Oid};

use crate::database::value::{instant, is};
use crate::database::{Error, Value};

// From the catalogue `pg_type`.
const INFERRED: Oid = 0;
const BOOL: Oid = 16;
const BYTEA: Oid = 17;
const INT8: Oid = 20;
const INT2: Oid = 21;
const INT4: Oid = 23;
const JSON: Oid = 114;
const FLOAT4: Oid = 700;
const FLOAT8: Oid = 701;
const DATE: Oid = 1082;
const TIME: Oid = 1083;
const TIMESTAMP: Oid = 1114;
const TIMESTAMPTZ: Oid = 1184;
const NUMERIC: Oid = 1700;
const UUID: Oid = 2950;
const JSONB: Oid = 3802;

/// The type that the same value would have as a literal.
pub fn type_of(value: &Value) -> Oid {
    match value {
        Value::Null | Value::Text(_) | Value::Json(_) => INFERRED,
        Value::Boolean(_) => BOOL,
        Value::Integer(number) if i32::try_from(*number).is_ok() => INT4,
        Value::Integer(_) => INT8,
        Value::Float(_) => FLOAT8,
        Value::Decimal(_) => NUMERIC,
        Value::Bytes(_) => BYTEA,
        Value::Uuid(_) => UUID,
        Value::Date(_) => DATE,
        Value::Time(_) => TIME,
        Value::Datetime(_) => TIMESTAMP,
        Value::Instant(_) => TIMESTAMPTZ,
    }
}

/// 1 is binary, and 0 is text.
pub fn format_of(value: &Value) -> i16 {
    matches!(value, Value::Bytes(_)).into()
}

pub fn write(value: &Value, out: &mut BytesMut) -> IsNull {
    _ = match value {
        Value::Null => return IsNull::Yes,
        Value::Boolean(flag) => write!(out, "{flag}"),
        Value::Integer(number) => write!(out, "{number}"),
        Value::Float(number) => write!(out, "{number:e}"),
        other => {
            out.extend_from_slice(other.as_bytes().unwrap_or_default());
            Ok(())
        }
    };
    IsNull::No
}

pub fn read_row(row: &DataRowBody, types: &[Oid]) -> Result<Vec<Value>, Error> {
    let mut ranges = row.ranges();
    let read_next = |type_oid: &Oid| match ranges.next()?.flatten() {
        Some(range) => read(*type_oid, &row.buffer()[range]),
        None => Ok(Value::Null),
    };
    types.iter().map(read_next).collect()
}

fn read(type_oid: Oid, bytes: &[u8]) -> Result<Value, Error> {
    let text = str::from_utf8(bytes).map_err(|_| Error::refusal("22021", "the result has text that is not UTF-8"))?;
    let typed = match type_oid {
        BOOL => Some(Value::Boolean(text == "t")),
        INT2 | INT4 | INT8 => text.parse().ok().map(Value::Integer),
        FLOAT4 | FLOAT8 => text.parse().ok().map(Value::Float),
        NUMERIC => Some(Value::Decimal(text.into())),
        JSON | JSONB => Some(Value::Json(text.into())),
        UUID => Some(Value::Uuid(text.into())),
        DATE => is::<jiff::civil::Date>(text).then(|| Value::Date(text.into())),
        TIME => is::<jiff::civil::Time>(text).then(|| Value::Time(text.into())),
        TIMESTAMP => is::<jiff::civil::DateTime>(text).then(|| Value::Datetime(text.replace(' ', "T"))),
        TIMESTAMPTZ => instant(text).map(|utc| Value::Instant(format!("{utc}Z"))),
        BYTEA => {
            let bytes = bytes.strip_prefix(b"\\x").and_then(|hex| data_encoding::HEXLOWER.decode(hex).ok());
            let not_hex = || Error::refusal("0A000", "bytes can be read only with the setting bytea_output = 'hex'");
            Some(Value::Bytes(bytes.ok_or_else(not_hex)?))
        }
        _ => None,
    };
    Ok(typed.unwrap_or_else(|| Value::Text(text.into())))
}

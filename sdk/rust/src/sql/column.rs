//! Reading one value of a row as whatever type asks for it. A conversion that could lose something is an error.

use std::time::UNIX_EPOCH;

use serde::de::value::SeqDeserializer;
use serde::de::{Deserializer, Error as _, IntoDeserializer, Unexpected, Visitor};
use serde_json::de::StrRead;

use super::{Error, Value};

/// How the names start under which serde_json's own types, such as `RawValue`, ask to be read.
pub(super) const SERDE_JSON_TYPE: &str = "$serde_json::";

#[derive(Clone, Copy)]
pub(super) struct Column<'de>(pub &'de Value);

fn from_json<'de, T>(
    json: &'de str,
    read: impl FnOnce(&mut serde_json::Deserializer<StrRead<'de>>) -> serde_json::Result<T>,
) -> Result<T, Error> {
    let mut parser = serde_json::Deserializer::from_str(json);
    read(&mut parser)
        .and_then(|value| parser.end().map(|()| value))
        .map_err(|error| Error::custom(format_args!("read as JSON: {error}")))
}

impl<'de> Column<'de> {
    /// MariaDB's JSON columns come as text.
    fn json(self) -> Option<&'de str> {
        match self.0 {
            Value::Json(json) | Value::Text(json) => Some(json),
            _ => None,
        }
    }

    /// A `SUM` of integers is a decimal, and so is a large unsigned integer.
    fn integer<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let Value::Decimal(decimal) = self.0 else { return self.deserialize_any(visitor) };
        let whole = match decimal.split_once('.') {
            Some((whole, fraction)) if fraction.bytes().all(|digit| digit == b'0') => whole,
            _ => decimal,
        };
        if let Ok(number) = whole.parse() {
            visitor.visit_i64(number)
        } else if let Ok(number) = whole.parse() {
            visitor.visit_u64(number)
        } else if let Ok(number) = whole.parse() {
            visitor.visit_i128(number)
        } else if let Ok(number) = whole.parse() {
            visitor.visit_u128(number)
        } else {
            Err(Error::invalid_value(Unexpected::Other(&format!("the decimal {decimal}")), &visitor))
        }
    }

    fn float<V: Visitor<'de>>(self, exact_bits: u32, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Decimal(_) => Err(Error::custom(
                "a float could lose digits of a decimal: read it as a String or a decimal type, or cast it in SQL",
            )),
            Value::Integer(number) if number.unsigned_abs() > 1 << exact_bits => {
                Err(Error::custom(format_args!("a float could lose digits of the integer {number}")))
            }
            Value::Float(number) if exact_bits == f32::MANTISSA_DIGITS && !fits_f32(*number) => {
                Err(Error::custom(format_args!("an f32 would lose digits of {number}: read it as an f64")))
            }
            _ => self.deserialize_any(visitor),
        }
    }
}

/// Its text counts too, since a `real` that holds 0.1 arrives as the double 0.1.
fn fits_f32(number: f64) -> bool {
    let narrow = number as f32;
    number.is_nan() || f64::from(narrow) == number || narrow.to_string().parse() == Ok(number)
}

macro_rules! integers {
    ($($method:ident)*) => {
        $(fn $method<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
            match self.0 {
                Value::Json(json) => from_json(json, |json| json.$method(visitor)),
                _ => self.integer(visitor),
            }
        })*
    };
}

impl<'de> Deserializer<'de> for Column<'de> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Null => visitor.visit_unit().map_err(|_: Error| Error::custom("it is NULL: read it as an Option")),
            Value::Boolean(flag) => visitor.visit_bool(*flag),
            Value::Integer(number) => visitor.visit_i64(*number),
            Value::Float(number) => visitor.visit_f64(*number),
            Value::Bytes(bytes) => visitor.visit_borrowed_bytes(bytes),
            Value::Json(json) => from_json(json, |json| json.deserialize_any(visitor)),
            Value::Decimal(text)
            | Value::Text(text)
            | Value::Uuid(text)
            | Value::Date(text)
            | Value::Time(text)
            | Value::Datetime(text)
            | Value::Instant(text) => visitor.visit_borrowed_str(text),
        }
    }

    /// MySQL's `BOOLEAN` is an integer, and its `BIT(1)` a byte.
    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Integer(number @ (0 | 1)) => visitor.visit_bool(*number == 1),
            Value::Bytes(bytes) if matches!(bytes[..], [0 | 1]) => visitor.visit_bool(bytes[0] == 1),
            _ => self.deserialize_any(visitor),
        }
    }

    integers!(deserialize_i8 deserialize_i16 deserialize_i32 deserialize_i64 deserialize_i128);
    integers!(deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64 deserialize_u128);

    fn deserialize_f32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.float(f32::MANTISSA_DIGITS, visitor)
    }

    fn deserialize_f64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.float(f64::MANTISSA_DIGITS, visitor)
    }

    /// JSON comes as its text, as it would on MariaDB in any case.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.json() {
            Some(text) => visitor.visit_borrowed_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.0, Value::Null) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        match self.json() {
            _ if !name.starts_with(SERDE_JSON_TYPE) => visitor.visit_newtype_struct(self),
            Some(json) => from_json(json, |json| json.deserialize_newtype_struct(name, visitor)),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            Value::Bytes(bytes) => SeqDeserializer::new(bytes.iter().copied()).deserialize_any(visitor),
            Value::Text(text) if text.starts_with('{') => {
                Err(Error::custom("it is not a JSON list: select a PostgreSQL array as to_json(column)"))
            }
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, _: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_seq(visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.json() {
            Some(json) => from_json(json, |json| json.deserialize_any(visitor)),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(self, name: &str, _: &[&str], visitor: V) -> Result<V::Value, Error> {
        match self.0 {
            // serde reads a `SystemTime` as the seconds and nanoseconds since the epoch.
            Value::Instant(instant) if name == "SystemTime" => {
                let time = humantime::parse_rfc3339(instant).ok();
                let since = time.and_then(|time| time.duration_since(UNIX_EPOCH).ok()).ok_or_else(|| {
                    Error::custom(format_args!("a SystemTime must be from 1970 to 9999, and this is {instant}"))
                })?;
                SeqDeserializer::new([since.as_secs(), since.subsec_nanos().into()].into_iter())
                    .deserialize_any(visitor)
            }
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match (self.0, self.json()) {
            (Value::Text(text), _) if !text.starts_with(['{', '"']) => {
                visitor.visit_enum(text.as_str().into_deserializer())
            }
            (_, Some(json)) => from_json(json, |json| json.deserialize_enum(name, variants, visitor)),
            _ => self.deserialize_any(visitor),
        }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any!(char bytes byte_buf unit unit_struct identifier);
}

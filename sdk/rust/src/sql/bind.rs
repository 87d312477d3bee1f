//! From Rust's types to a statement's parameters.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::value::RawValue;

use super::error::BAD_VALUE;
use super::{Error, Value};

/// From the Unix epoch to the year 10000, which RFC 3339 cannot write.
const ALL_OF_RFC_3339: Duration = Duration::from_secs(253_402_300_800);

/// What can be a statement's parameter. For a type of another crate, bind the [`Value`] of its kind, such as
/// `Value::Decimal(price.to_string())`.
pub trait Bind {
    fn to_value(&self) -> Result<Value, Error>;
}

macro_rules! bind {
    ($($($kind:ty),+ => |$this:ident| $value:expr;)*) => {
        $($(impl Bind for $kind {
            fn to_value(&self) -> Result<Value, Error> {
                let $this = self;
                Ok($value)
            }
        })+)*
    };
}

bind! {
    Value => |value| value.clone();
    bool => |flag| Value::Boolean(*flag);
    i64 => |number| Value::Integer(*number);
    i8, i16, i32, u8, u16, u32 => |number| Value::Integer(i64::from(*number));
    i128, isize, u64, u128, usize =>
        |number| i64::try_from(*number).map_or_else(|_| Value::Decimal(number.to_string()), Value::Integer);
    f64 => |number| Value::Float(*number);
    f32 => |number| Value::Float(f64::from(*number));
    char, str, String, std::borrow::Cow<'_, str> => |text| Value::Text(text.to_string());
    [u8], Vec<u8> => |bytes| Value::Bytes(bytes.to_vec());
    serde_json::Value, RawValue => |json| Value::Json(json.to_string());
}

impl<const N: usize> Bind for [u8; N] {
    fn to_value(&self) -> Result<Value, Error> {
        self.as_slice().to_value()
    }
}

/// To the microsecond, which is as much as either database keeps.
impl Bind for SystemTime {
    fn to_value(&self) -> Result<Value, Error> {
        if !self.duration_since(UNIX_EPOCH).is_ok_and(|since| since < ALL_OF_RFC_3339) {
            return Err(Error::new(BAD_VALUE, "a SystemTime must be from 1970 to 9999: bind others as Value::Instant"));
        }
        Ok(Value::Instant(humantime::format_rfc3339_micros(*self).to_string()))
    }
}

impl<T: Bind> Bind for Option<T> {
    fn to_value(&self) -> Result<Value, Error> {
        self.as_ref().map_or(Ok(Value::Null), T::to_value)
    }
}

impl<T: Bind + ?Sized> Bind for &T {
    fn to_value(&self) -> Result<Value, Error> {
        T::to_value(self)
    }
}

impl<T: Bind + ?Sized> Bind for Box<T> {
    fn to_value(&self) -> Result<Value, Error> {
        T::to_value(self)
    }
}

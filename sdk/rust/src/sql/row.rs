//! Reading a row as a struct, a map, a tuple or the value of its only column.

use serde::de::{DeserializeOwned, DeserializeSeed, Deserializer, Error as _, IntoDeserializer};
use serde::de::{MapAccess, SeqAccess, Visitor};

use super::column::{Column, SERDE_JSON_TYPE};
use super::{Error, Value};

pub(super) fn read<T: DeserializeOwned>(names: &[String], values: &[Value]) -> Result<T, Error> {
    T::deserialize(Row { names, values })
        .map_err(|error| Error::custom(format_args!("a row cannot be read: {}", error.message)))
}

/// The columns that have not been read yet.
#[derive(Clone, Copy)]
struct Row<'de> {
    names: &'de [String],
    values: &'de [Value],
}

impl<'de> Row<'de> {
    fn next<T>(&mut self, read: impl FnOnce(Column<'de>) -> Result<T, Error>) -> Result<T, Error> {
        let (Some(name), Some(value)) = (self.names.split_off_first(), self.values.split_off_first()) else {
            return Err(Error::custom("it has too few columns"));
        };
        read(Column(value)).map_err(|error| Error::custom(format_args!("column {name:?}: {}", error.message)))
    }

    fn with_length(self, length: usize) -> Result<Self, Error> {
        if self.names.len() == length {
            return Ok(self);
        }
        Err(Error::custom(format_args!("it has the columns {:?}, and the type takes {length}", self.names)))
    }
}

macro_rules! from_the_only_column {
    ($($method:ident($($argument:ident: $kind:ty),*))*) => {
        $(fn $method<V: Visitor<'de>>(self, $($argument: $kind,)* visitor: V) -> Result<V::Value, Error> {
            self.with_length(1)?.next(|column| column.$method($($argument,)* visitor))
        })*
    };
}

impl<'de> Deserializer<'de> for Row<'de> {
    type Error = Error;

    /// Decimal types ask in this way, so a single column must come as its value.
    fn deserialize_any<V: Visitor<'de>>(mut self, visitor: V) -> Result<V::Value, Error> {
        match self.values {
            [_] => self.next(|column| column.deserialize_any(visitor)),
            _ => self.deserialize_map(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.names.iter().enumerate().find(|(at, name)| self.names[..*at].contains(name)) {
            Some((_, name)) => Err(Error::custom(format_args!("two columns are named {name:?}: rename one with AS"))),
            None => visitor.visit_map(self),
        }
    }

    fn deserialize_struct<V: Visitor<'de>>(
        mut self,
        name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        if self.names.iter().any(|column| fields.contains(&column.as_str())) {
            return visitor.visit_map(self);
        }
        match self.values {
            [Value::Json(_) | Value::Text(_) | Value::Instant(_)] => {
                self.next(|column| column.deserialize_struct(name, fields, visitor))
            }
            // A struct of `Option`s would otherwise come out empty.
            _ => Err(Error::custom(format_args!("none of its columns {:?} is a field of {name}", self.names))),
        }
    }

    fn deserialize_tuple<V: Visitor<'de>>(self, length: usize, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self.with_length(length)?)
    }

    fn deserialize_tuple_struct<V: Visitor<'de>>(self, _: &str, length: usize, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_tuple(length, visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if matches!(self.values, [Value::Null]) { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        if name.starts_with(SERDE_JSON_TYPE) {
            return self.with_length(1)?.next(|column| column.deserialize_newtype_struct(name, visitor));
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    from_the_only_column! {
        deserialize_bool() deserialize_f32() deserialize_f64()
        deserialize_i8() deserialize_i16() deserialize_i32() deserialize_i64() deserialize_i128()
        deserialize_u8() deserialize_u16() deserialize_u32() deserialize_u64() deserialize_u128()
        deserialize_char() deserialize_str() deserialize_string() deserialize_identifier()
        deserialize_bytes() deserialize_byte_buf() deserialize_seq()
        deserialize_unit() deserialize_unit_struct(name: &'static str)
        deserialize_enum(name: &'static str, variants: &'static [&'static str])
    }
}

impl<'de> MapAccess<'de> for Row<'de> {
    type Error = Error;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Error> {
        self.names.first().map(|name| seed.deserialize(name.as_str().into_deserializer())).transpose()
    }

    fn next_value_seed<V: DeserializeSeed<'de>>(&mut self, seed: V) -> Result<V::Value, Error> {
        self.next(|column| seed.deserialize(column))
    }
}

impl<'de> SeqAccess<'de> for Row<'de> {
    type Error = Error;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Error> {
        (!self.values.is_empty()).then(|| self.next_value_seed(seed)).transpose()
    }
}

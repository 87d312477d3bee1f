//! Any serde type as a JSON parameter or column.

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Error as _};

use super::error::BAD_VALUE;
use super::{Bind, Error, Value};

/// Binds a value as JSON, and reads a column as JSON whether it comes as `json` or as `text`.
///
/// A struct, map or list needs no such wrapper to be read. A type that would also take plain text, such as
/// `serde_json::Value`, needs it on MariaDB, whose JSON columns come as text.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

impl<T: serde::Serialize> Bind for Json<T> {
    fn to_value(&self) -> Result<Value, Error> {
        serde_json::to_string(&self.0)
            .map(Value::Json)
            .map_err(|error| Error::new(BAD_VALUE, format_args!("a parameter cannot be written as JSON: {error}")))
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Json<T> {
    fn deserialize<D: Deserializer<'de>>(column: D) -> Result<Self, D::Error> {
        serde_json::from_str(&String::deserialize(column)?).map(Self).map_err(D::Error::custom)
    }
}

//! The executor's own key-value store. An attempt sees its own writes; others see them once it is done.

use std::time::Duration;

use crate::host::state as host;
use crate::{Refused, millis};

/// If the value has changed by the time that the attempt is done, the task runs again.
pub fn get(key: &str) -> Result<Option<String>, Refused> {
    host::get(key).map_err(Refused)
}

pub fn set(key: &str, value: &str) -> Result<(), Refused> {
    host::set(key, value, None).map_err(Refused)
}

pub fn set_for(key: &str, value: &str, ttl: Duration) -> Result<(), Refused> {
    host::set(key, value, Some(millis(ttl))).map_err(Refused)
}

pub fn delete(key: &str) -> Result<(), Refused> {
    host::delete(key).map_err(Refused)
}

/// Adds to a decimal integer, or to zero. It reads nothing, so it never conflicts.
pub fn increment(key: &str, by: i64) -> Result<(), Refused> {
    host::increment(key, by).map_err(Refused)
}

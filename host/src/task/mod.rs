//! Plain data: tasks, the ways to ask for one, and how an attempt ends.

pub mod attempt;
pub mod cron;
pub mod effects;
pub mod file;
mod key;
pub mod limits;
pub mod member;
mod member_fields;
mod new;
pub mod report;
pub mod request;
mod stored;
pub mod text;
pub mod time;
pub mod traceparent;
mod written_time;

pub use key::Key;
pub use new::{NewTask, When};
pub use stored::{Failure, State, Task};

/// The largest `param` or result.
pub const MAX_JSON_BYTES: usize = 1 << 20;
/// The longest id, group or state key.
pub const MAX_ID_BYTES: usize = 512;
/// Leaves room for an extension within the 255 bytes of a file name.
const MAX_NAME_BYTES: usize = 200;

/// Input that ondue refuses. The message names the value and the rule.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);

/// Checks the name of an executor, a stream or a cron. No such name is a path.
pub fn check_name(what: &str, name: &str) -> Result<(), Invalid> {
    check_length(what, name.len(), MAX_NAME_BYTES)?;
    let allowed = |c: char| c.is_alphanumeric() || "_-.:".contains(c);
    if name.starts_with('.') || !name.chars().all(allowed) {
        return Err(Invalid(format!(
            "the {what} {name:?} is not a valid name: use letters, digits and _ - . : and do not start with a dot"
        )));
    }
    Ok(())
}

/// Checks an id that a stored task may have. [`check_new_id`] is stricter.
pub fn check_id(id: &str) -> Result<(), Invalid> {
    check_length("id", id.len(), MAX_ID_BYTES)?;
    if id.chars().any(char::is_control) {
        return Err(Invalid(format!("the id {id:?} has a control character")));
    }
    Ok(())
}

/// Checks the id of a task that is being added, which people must be able to see and to name in a URL.
pub fn check_new_id(id: &str) -> Result<(), Invalid> {
    check_id(id)?;
    if matches!(id, "." | "..") {
        return Err(Invalid(format!("the id {id:?} cannot be part of a URL, where it means a directory: use another")));
    }
    if id.trim().is_empty() {
        return Err(Invalid(format!("the id {id:?} is blank")));
    }
    Ok(())
}

pub fn check_length(what: &str, bytes: usize, most: usize) -> Result<(), Invalid> {
    match bytes {
        0 => Err(Invalid(format!("the {what} is empty"))),
        _ if bytes > most => Err(Invalid(format!("the {what} is {bytes} bytes, over the limit of {most}"))),
        _ => Ok(()),
    }
}

/// Checks that `text` is one JSON value within the limit, and keeps it as written.
pub fn json(what: &str, text: String) -> Result<Box<serde_json::value::RawValue>, Invalid> {
    check_length(what, text.len(), MAX_JSON_BYTES)?;
    serde_json::value::RawValue::from_string(text).map_err(|error| Invalid(format!("the {what} is not JSON: {error}")))
}

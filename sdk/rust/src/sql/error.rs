//! Why a statement failed.

use std::fmt;

use crate::__private::bindings::ondue::executor::sql as wit;

// The SQLSTATEs of what the SDK itself refuses.
pub(super) const NO_ROW: &str = "02000";
pub(super) const TOO_MANY_ROWS: &str = "21000";
pub(super) const BAD_VALUE: &str = "22000";
pub(super) const UNKNOWN_DATABASE: &str = "3D000";

/// MySQL gives all violated constraints one SQLSTATE, and tells them apart by number.
const MYSQL_DUPLICATE_ENTRY: u32 = 1062;

/// An error of the database, the daemon or the SDK. Through `?` the task retries.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    /// Five characters, such as `23505`. A value that cannot be bound, or read as the type asked for, is `22000`.
    pub sqlstate: String,
    pub message: String,
    /// MySQL's own number for the error.
    pub number: Option<u32>,
    /// On PostgreSQL, the constraint that was violated.
    pub constraint: Option<String>,
}

impl Error {
    pub fn new(sqlstate: &str, message: impl fmt::Display) -> Self {
        Self { sqlstate: sqlstate.into(), message: message.to_string(), number: None, constraint: None }
    }

    /// Whether a primary key or a unique index refused a duplicate, in either dialect.
    pub fn is_unique_violation(&self) -> bool {
        self.sqlstate == "23505" || self.number == Some(MYSQL_DUPLICATE_ENTRY)
    }

    pub(super) fn from_host(wit::Error { sqlstate, message, number, constraint }: wit::Error) -> Self {
        Self { sqlstate, message, number, constraint }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (SQLSTATE {})", self.message, self.sqlstate)
    }
}

impl std::error::Error for Error {}

impl serde::de::Error for Error {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self::new(BAD_VALUE, message)
    }
}

//! What can go wrong with a statement, and what that means for its transaction.

use std::fmt;

#[derive(Debug, Clone, PartialEq)]
pub struct Error {
    pub kind: Kind,
    pub sqlstate: String,
    pub message: String,
    /// MySQL's own number for it.
    pub number: Option<u32>,
    /// The constraint that PostgreSQL names.
    pub constraint: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// The statement failed, and the connection can take another.
    Statement,
    /// The statement or its result broke a limit, which leaves the connection unusable.
    TooLarge,
    /// A deadlock or the like. The same transaction may well succeed if it is run again.
    Contention,
    /// The server cannot be reached, or can no longer be used. Whether the statement ran is unknown.
    Unavailable,
}

impl Error {
    pub fn new(kind: Kind, sqlstate: &str, message: impl fmt::Display) -> Self {
        Self { kind, sqlstate: sqlstate.into(), message: message.to_string(), number: None, constraint: None }
    }

    /// For what ondue itself refuses.
    pub fn refusal(sqlstate: &str, message: impl fmt::Display) -> Self {
        Self::new(Kind::Statement, sqlstate, message)
    }

    pub fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(Kind::Unavailable, "08006", cause)
    }

    /// Otherwise it costs no attempt.
    pub fn is_tasks_own(&self) -> bool {
        matches!(self.kind, Kind::Statement | Kind::TooLarge)
    }

    /// For an error of a statement that ondue itself needs to work.
    pub(super) fn into_outage(self) -> Self {
        Self { kind: Kind::Unavailable, ..self }
    }

    pub(super) fn too_large(message: impl fmt::Display) -> Self {
        Self::new(Kind::TooLarge, "54000", message)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::unavailable(error)
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (SQLSTATE {})", self.message, self.sqlstate)
    }
}

impl std::error::Error for Error {}

/// Gives up on a server that has not answered in time.
pub(super) async fn within<T>(
    limit: std::time::Duration,
    call: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let silent = |_| Err(Error::unavailable(format_args!("the database did not answer within {limit:?}")));
    tokio::time::timeout(limit, call).await.unwrap_or_else(silent)
}

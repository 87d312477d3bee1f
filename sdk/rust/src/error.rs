//! The outcomes other than done.

use std::fmt;
use std::time::Duration;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// How an attempt ends when it is not done. Any other error becomes [`Error::Retry`] through `?`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Error {
    /// Run again if attempts are left, after this wait or else the manifest's backoff.
    Retry { reason: String, after: Option<Duration> },
    /// Run again after this wait, at no cost in attempts.
    Snooze(Duration),
    /// The task is dead.
    Fail(String),
}

impl Error {
    pub fn retry(reason: impl fmt::Display) -> Self {
        Self::Retry { reason: reason.to_string(), after: None }
    }

    pub fn retry_after(after: Duration, reason: impl fmt::Display) -> Self {
        Self::Retry { reason: reason.to_string(), after: Some(after) }
    }

    pub fn snooze(wait: Duration) -> Self {
        Self::Snooze(wait)
    }

    pub fn fail(reason: impl fmt::Display) -> Self {
        Self::Fail(reason.to_string())
    }
}

/// Takes strings and `anyhow` errors too, and keeps the chain of causes.
impl<E: Into<Box<dyn std::error::Error>>> From<E> for Error {
    fn from(error: E) -> Self {
        let error = error.into();
        let causes = std::iter::successors(Some(&*error), |error| error.source());
        Self::retry(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

/// The daemon refused a call. The text names the limit, or the manifest line that would allow it.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refused(pub String);

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Refused {}

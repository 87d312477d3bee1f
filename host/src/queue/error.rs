//! What can go wrong between a caller and its queue. No message holds a password.

use crate::task::Invalid;

/// An error of the client.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The input was refused, and nothing was sent.
    #[error(transparent)]
    Invalid(#[from] Invalid),
    /// Redis did not answer. A change may or may not have been made.
    #[error("cannot reach Redis at {server}: {cause}")]
    Unreachable { server: String, cause: String },
    /// Redis is at its `maxmemory`, and refused the call whole.
    #[error("Redis is full (maxmemory), and takes nothing new")]
    Full,
    /// The primary has the change, but it was not confirmed as the durability setting asks.
    #[error("Redis has the change, but {0} did not confirm it, so it may yet be lost")]
    Unconfirmed(&'static str),
    /// A newer release has written to the queue.
    #[error("the queue is stored in format {0}, which is newer than this ondue: upgrade it")]
    NewerFormat(String),
    /// The change needs this release's stored format, which a daemon of an older release could not read.
    #[error("a daemon of an older release still serves the queue, so only adds and reads work until it has stopped")]
    OlderFormat,
    /// The server or a key is not fit to hold a queue.
    #[error("{0}")]
    Unfit(String),
    /// Any other refusal, such as a wrong password or a missing permission.
    #[error("Redis at {server} refused: {cause}")]
    Refused { server: String, cause: String },
}

/// A result with the client's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Redis 6.2 wraps an error from inside a script in one of its own.
fn has_code(error: &redis::RedisError, code: &str) -> bool {
    error.code() == Some(code) || error.detail().is_some_and(|detail| detail.contains(&format!("-{code} ")))
}

/// The connection is broken, or leads to a server that no longer holds the queue.
pub(super) fn needs_new_connection(error: &redis::RedisError) -> bool {
    let dropped = error.is_io_error() || error.is_timeout() || error.kind() == redis::ErrorKind::Parse;
    // `CLOSED` is a script's own refusal of a connection that another call has given up.
    let codes = ["READONLY", "MOVED", "CLUSTERDOWN", "MASTERDOWN", "UNBLOCKED", "CLOSED"];
    let waits_on_replica = error.detail().is_some_and(|detail| detail.contains("cannot be used with replica"));
    dropped || waits_on_replica || codes.iter().any(|code| has_code(error, code))
}

/// Waiting may cure it. A slot that is migrating answers `ASK` or `TRYAGAIN` until it has arrived.
pub(super) fn is_outage(error: &redis::RedisError) -> bool {
    needs_new_connection(error)
        || ["LOADING", "BUSY", "TRYAGAIN", "ASK", "NOREPLICAS", "NOSCRIPT"].iter().any(|code| has_code(error, code))
}

/// Redis's own words, or the library's.
pub(super) fn cause_of(error: &redis::RedisError) -> String {
    match (error.code(), error.detail(), error.to_string()) {
        (Some(code), Some(detail), _) => format!("{code} {detail}"),
        (.., cause) if cause.contains("CertificateRequired") => {
            format!("it asks for a client certificate: give --redis-cert and --redis-key ({cause})")
        }
        (.., cause) => cause,
    }
}

impl Error {
    pub(super) fn from_redis(error: &redis::RedisError, server: String) -> Self {
        let cause = cause_of(error);
        if is_outage(error) {
            Self::Unreachable { server, cause }
        } else if has_code(error, "OOM") {
            Self::Full
        } else if error.code() == Some("NEWERFORMAT") {
            Self::NewerFormat(error.detail().unwrap_or_default().to_owned())
        } else if error.code() == Some("MIGRATE") {
            Self::OlderFormat
        } else {
            Self::Refused { server, cause }
        }
    }
}

/// For a daemon, whose loops must outlast any refusal that an operator can mend. It logs each cause once, and gives
/// up only on a newer format.
#[cfg(feature = "daemon")]
pub async fn persist<T, F: Future<Output = Result<T>>>(what: &str, mut call: impl FnMut() -> F) -> Result<T> {
    let mut logged = None;
    loop {
        match call().await {
            Err(error) if !matches!(error, Error::NewerFormat(_)) => {
                if logged.as_ref() != Some(&error) {
                    tracing::error!("cannot {what}: {error}; trying again");
                    logged = Some(error);
                }
                tokio::time::sleep(std::time::Duration::from_millis(500)).await;
            }
            result => return result,
        }
    }
}

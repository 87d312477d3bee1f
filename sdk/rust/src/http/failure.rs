//! What becomes of a task whose request was answered with a status other than 2xx.

use std::time::{Duration, SystemTime};

use super::{Response, StatusCode};
use crate::{Error, Result, config};

/// These say that the request itself is wrong or no longer wanted. Any other can come of a deploy, a change of key or
/// an earlier attempt that is still running.
const FINAL_BY_DEFAULT: [u16; 4] = [400, 410, 413, 422];
/// A receiver must not be able to use up a task's attempts in a moment, nor to park it for good.
const SHORTEST_RETRY_AFTER: Duration = Duration::from_secs(1);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);
/// How much of a response's body goes into the task's error.
const QUOTED_BYTES: usize = 300;

/// The statuses that make a task dead at once. The others are retried.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FinalStatuses(Vec<u16>);

impl FinalStatuses {
    /// Those in config `final_statuses`, or else 400, 410, 413 and 422. Call it before the request is sent, so that an
    /// error here repeats no request.
    pub fn from_config() -> Result<Self> {
        let statuses: Vec<u16> = config::parse("final_statuses", "a list of numbers, such as [400, 410]")?
            .unwrap_or_else(|| FINAL_BY_DEFAULT.into());
        match statuses.iter().find(|status| !(300..600).contains(*status)) {
            Some(status) => {
                Err(Error::retry(format!("config final_statuses has {status}, which is not from 300 to 599")))
            }
            None => Ok(Self(statuses)),
        }
    }

    pub fn contains(&self, status: StatusCode) -> bool {
        self.0.contains(&status.as_u16())
    }

    /// The outcome for a response that is not a success: dead if its status is final, and otherwise a retry, after
    /// its `Retry-After` if it has one.
    pub fn failure(&self, response: &Response<Vec<u8>>) -> Error {
        let (status, body) = (response.status(), response.body());
        let quoted = String::from_utf8_lossy(&body[..body.len().min(QUOTED_BYTES)]);
        let reason = format!("HTTP {status} {quoted}").trim().to_owned();
        if self.contains(status) {
            return Error::Fail(reason);
        }
        let header = response.headers().get("retry-after").and_then(|value| value.to_str().ok());
        Error::Retry { reason, after: header.and_then(retry_after) }
    }
}

/// Zero, a time that has passed and a value that cannot be read all leave the wait to the backoff.
fn retry_after(value: &str) -> Option<Duration> {
    // A proxy may have joined two such headers with a comma.
    let first = value.split(',').next()?.trim();
    let wait = if first.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') {
        Duration::try_from_secs_f64(first.parse().ok()?).unwrap_or(Duration::MAX)
    } else {
        httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok()?
    };
    (!wait.is_zero()).then(|| wait.clamp(SHORTEST_RETRY_AFTER, LONGEST_RETRY_AFTER))
}

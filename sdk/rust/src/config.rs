//! The manifest's `[config]` and `[secrets]`.

use std::fmt::Display;
use std::time::Duration;

use crate::http::Uri;
use crate::http::header::HeaderValue;
use crate::{Error, Refused, Result, Task, host};

/// How long a task waits before it looks at a faulty manifest again. It waits for as long as it is overdue, within
/// these bounds, so a quick mend is noticed soon and a backlog does not keep the daemon busy.
const SHORTEST_WAIT: Duration = Duration::from_secs(1);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

/// A value that is not a string in the manifest comes as JSON.
pub fn get(name: &str) -> Option<String> {
    host::config::get(name)
}

/// Like [`get`], with an error that says what to add. Through `?` the task retries, and so waits for the mend.
pub fn require(name: &str) -> Result<String, Refused> {
    get(name).ok_or_else(|| Refused(format!("{name} is not set: add it under [config] in the manifest")))
}

/// A file in a directory of secrets is named `<secret>/<file>`.
pub fn secret(name: &str) -> Option<String> {
    host::config::secret(name)
}

/// Whether the manifest has this secret, be it one value or a directory.
pub fn has_secret(name: &str) -> bool {
    host::config::has_secret(name)
}

/// Reads a list, table, number or boolean. One that is not a `T` is a [`mistake`]: "config `name` must be `expected`".
pub fn parse<T: serde::de::DeserializeOwned>(name: &str, expected: &str) -> Result<Option<T>> {
    let read = |json: String| serde_json::from_str(&json).map_err(|_| must_be(name, expected));
    get(name).map(read).transpose()
}

/// Reads a URL. One that no request could be sent to is a [`mistake`].
pub fn url(name: &str) -> Result<Option<Uri>> {
    let Some(text) = get(name) else { return Ok(None) };
    let is_http = |url: &Uri| matches!(url.scheme_str(), Some("http" | "https"));
    let url = text.parse().ok().filter(is_http).ok_or_else(|| must_be(name, "a whole http:// or https:// URL"))?;
    if url.authority().is_some_and(|authority| authority.as_str().contains('@')) {
        return Err(must_be(name, "a URL without a user or password: put credentials under [secrets]"));
    }
    Ok(Some(url))
}

/// A secret as a header's value, after a prefix such as `"Bearer "`. The value is marked as sensitive. A secret that
/// a header cannot hold is a [`mistake`].
pub fn secret_header(name: &str, prefix: &str) -> Result<Option<HeaderValue>> {
    let Some(secret) = secret(name) else {
        if has_secret(name) {
            return Err(mistake(format!("the secret {name} is a directory, and a header needs one value")));
        }
        return Ok(None);
    };
    let mut value = HeaderValue::from_bytes(format!("{prefix}{secret}").as_bytes()).map_err(|_| {
        mistake(format!(
            "the secret {name} or its prefix has a line break or another character that a header cannot hold"
        ))
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// The outcome for a fault in the manifest: the task waits until that is mended, and never dies of it.
///
/// A snooze stores no reason. So a first attempt that is not also the last ends as a retry, which puts the reason
/// where `ondue show` and the dashboard find it. Any other attempt logs the reason as an error and snoozes.
pub fn mistake(reason: impl Display) -> Error {
    let (task, reason) = (Task { param: () }, format!("waiting for the manifest to be mended: {reason}"));
    if task.attempt() == 1 && task.max_attempts() > 1 {
        return Error::retry(reason);
    }
    log::error!("{reason}");
    Error::snooze(task.first_due().elapsed().unwrap_or_default().clamp(SHORTEST_WAIT, LONGEST_WAIT))
}

/// The message leaves out the value, which may be a credential that was put in the wrong place.
fn must_be(name: &str, expected: &str) -> Error {
    mistake(format!("config {name} must be {expected}"))
}

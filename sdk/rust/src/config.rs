//! The manifest's `[config]` and `[secrets]`.

use crate::http::Uri;
use crate::http::header::HeaderValue;
use crate::{Error, Refused, Result, host};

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

/// Reads a list, table, number or boolean. One that is not a `T` is an error: "config `name` must be `expected`".
pub fn parse<T: serde::de::DeserializeOwned>(name: &str, expected: &str) -> Result<Option<T>> {
    let read = |json: String| serde_json::from_str(&json).map_err(|_| must_be(name, expected));
    get(name).map(read).transpose()
}

/// Reads a URL. One that no request could be sent to is an error.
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
/// a header cannot hold is an error.
pub fn secret_header(name: &str, prefix: &str) -> Result<Option<HeaderValue>> {
    let Some(secret) = secret(name) else {
        if has_secret(name) {
            return Err(Error::retry(format!("the secret {name} is a directory, and a header needs one value")));
        }
        return Ok(None);
    };
    let mut value = HeaderValue::from_bytes(format!("{prefix}{}", secret.trim()).as_bytes()).map_err(|_| {
        Error::retry(format!(
            "the secret {name} or its prefix has a line break or another character that a header cannot hold"
        ))
    })?;
    value.set_sensitive(true);
    Ok(Some(value))
}

/// The message leaves out the value, which may be a credential that was put in the wrong place.
fn must_be(name: &str, expected: &str) -> Error {
    Error::retry(format!("config {name} must be {expected}"))
}

//! The headers of `[config.headers]`. No message here quotes a value, since any of them may be a credential.

use std::collections::BTreeMap;

use ondue_sdk::http::HeaderMap;
use ondue_sdk::http::header::{CONTENT_TYPE, HeaderName, HeaderValue, USER_AGENT};
use ondue_sdk::{Error, Result, config};
use serde::Deserialize;
use serde_json::Value;

/// This plugin sets the first five, and the daemon keeps the rest for its connections.
const RESERVED: [&str; 14] = [
    "content-length",
    "idempotency-key",
    "webhook-id",
    "webhook-signature",
    "webhook-timestamp",
    "connection",
    "host",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "transfer-encoding",
    "upgrade",
];
/// A line that is appended to a manifest lands in its last table. These keys take text, and so would pass for headers.
const NOT_HEADERS: &str =
    "url method body component timeout memory backoff max_backoff delivery rate group_rate keep_done";
/// Together these stay well within the 32 KiB of headers that the daemon allows a request.
const MOST_HEADERS: usize = 64;
const MOST_BYTES: usize = 16 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FromSecret {
    secret: String,
    #[serde(default)]
    prefix: String,
}

/// The manifest's headers, with defaults for `User-Agent` and `Content-Type`.
pub fn from_config(has_body: bool) -> Result<HeaderMap> {
    let table: BTreeMap<String, Value> =
        config::parse("headers", "a table of header names and their values")?.unwrap_or_default();
    if table.len() > MOST_HEADERS {
        return Err(Error::retry(format!("config headers has {} headers, and may have {MOST_HEADERS}", table.len())));
    }
    let mut headers = HeaderMap::new();
    for (written, value) in &table {
        let name = HeaderName::try_from(written).map_err(|_| {
            // Someone may have written a whole `Name: value` line as the name.
            let start = written.split([':', ' ']).next().unwrap_or_default();
            Error::retry(format!("config headers has a name that is not valid in HTTP, which starts with {start:?}"))
        })?;
        if NOT_HEADERS.split(' ').any(|key| key == written) {
            return Err(Error::retry(format!(
                "{written} is under [config.headers], so it would be sent as a header: move it above"
            )));
        }
        if RESERVED.contains(&name.as_str()) {
            return Err(Error::retry(format!("the header {written} is set by ondue: remove it from config headers")));
        }
        if headers.insert(name, value_of(written, value)?).is_some() {
            return Err(Error::retry(format!("config headers has {written} twice, in different cases")));
        }
    }
    let bytes: usize = headers.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
    if bytes > MOST_BYTES {
        return Err(Error::retry(format!("config headers comes to {bytes} bytes, and may have {MOST_BYTES}")));
    }
    headers.entry(USER_AGENT).or_insert(HeaderValue::from_static("ondue"));
    if has_body {
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
    }
    Ok(headers)
}

/// A number is refused because it has lost its spelling by now: `1.10` would be sent as `1.1`.
fn value_of(name: &str, value: &Value) -> Result<HeaderValue> {
    if let Value::String(text) = value {
        return HeaderValue::from_bytes(text.as_bytes())
            .map_err(|_| Error::retry(format!("the header {name} has a line break or another control character")));
    }
    // Serde would also read a list of two strings as the struct.
    let Some(FromSecret { secret, prefix }) = FromSecret::deserialize(value).ok().filter(|_| value.is_object()) else {
        return Err(Error::retry(format!(
            "the header {name} must be text in quotes, or {{ secret = \"NAME\" }} with an optional prefix"
        )));
    };
    config::secret_header(&secret, &prefix)?
        .ok_or_else(|| Error::retry(format!("the header {name} names a secret that is not under [secrets]")))
}

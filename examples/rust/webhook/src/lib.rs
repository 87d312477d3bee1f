//! POSTs a task to a URL, signed as Standard Webhooks says if there is a key.
//!
//! With config `url`, the body is the `param`, or with `body = "message"` the producer's whole message, and the key
//! is the secret `signing_key`. Without `url`, the `param` is `{"url", "key", "body"}`, where `key` names a file in
//! the directory of secrets `signing_key`.

use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use ondue_sdk::http::{self, Request, Response, StatusCode};
use ondue_sdk::{Error, Result, Task, config};
use serde_json::value::RawValue;

/// A receiver must not be able to park a task for good.
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(86_400);

struct Delivery {
    url: http::Uri,
    secret: Option<String>,
    body: String,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Addressed {
    url: String,
    key: Option<String>,
    body: Box<RawValue>,
}

#[ondue_sdk::executor]
fn webhook(task: Task<Box<RawValue>>) -> Result<()> {
    let Delivery { url, secret, body } = delivery(&task)?;
    let id = task.idempotency_key();
    let mut request = Request::post(url).header("content-type", "application/json").header("user-agent", "ondue");
    request = request.header("idempotency-key", &id);
    if let Some(secret) = secret {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        request = request.header("webhook-signature", sign(&secret, &id, timestamp, &body)?);
        request = request.header("webhook-id", &id).header("webhook-timestamp", timestamp);
    }
    match http::send(request.body(body)?) {
        Ok(response) => judge(&response),
        Err(error @ http::Error::Invalid(_)) => Err(Error::fail(error)),
        // A denial retries too, so that mending the manifest saves the task.
        Err(error) => Err(error.into()),
    }
}

/// A fault in the manifest retries, since it can be mended; a fault in the `param` fails.
fn delivery(task: &Task<Box<RawValue>>) -> Result<Delivery> {
    if let Some(url) = config::get("url") {
        let body = match config::get("body").as_deref() {
            None | Some("param") => None,
            Some("message") => task.message(),
            Some(other) => return Err(format!("config body is {other:?}, not \"param\" or \"message\"").into()),
        };
        let url =
            url.parse().ok().filter(|url: &http::Uri| url.scheme().is_some()).ok_or("config url is not a whole URL")?;
        return Ok(Delivery { url, secret: only_key()?, body: body.unwrap_or_else(|| task.param.get().into()) });
    }
    let Addressed { url, key, body } = serde_json::from_str(task.param.get()).map_err(|error| {
        Error::fail(format!("with no url under [config], the param must be {{url, key, body}}: {error}"))
    })?;
    let secret = match key {
        Some(key) => Some(
            config::secret(&format!("signing_key/{key}"))
                .ok_or(format!("the directory signing_key has no file {key:?}"))?,
        ),
        None => only_key()?,
    };
    Ok(Delivery {
        url: url.parse().map_err(|error| Error::fail(format!("bad param at url: {error}")))?,
        secret,
        body: body.get().into(),
    })
}

/// For a task that names no key. Beside a directory of keys, that must not mean unsigned.
fn only_key() -> Result<Option<String>> {
    match config::secret("signing_key") {
        None if config::has_secret("signing_key") => Err(Error::retry(
            "signing_key is a directory, so the param must be {url, key, body}, with a key and no url under [config]",
        )),
        key => Ok(key),
    }
}

/// A secret is base64, with or without the prefix `whsec_`, as the specification's libraries read it.
fn sign(secret: &str, id: &str, timestamp: u64, body: &str) -> Result<String> {
    let encoded = secret.strip_prefix("whsec_").unwrap_or(secret).trim_end_matches('=');
    let key = BASE64_STANDARD_NO_PAD.decode(encoded).map_err(|_| "the signing key is not whsec_ followed by base64")?;
    let mac = Hmac::<sha2::Sha256>::new_from_slice(&key)?.chain_update(format!("{id}.{timestamp}.")).chain_update(body);
    Ok(format!("v1,{}", BASE64_STANDARD.encode(mac.finalize().into_bytes())))
}

fn judge(response: &Response<Vec<u8>>) -> Result<()> {
    let status = response.status();
    if status.is_success() {
        return Ok(());
    }
    let start_of_body = String::from_utf8_lossy(&response.body()[..response.body().len().min(300)]);
    let reason = format!("HTTP {status} {start_of_body}").trim().to_owned();
    if status.is_server_error() || [StatusCode::REQUEST_TIMEOUT, StatusCode::TOO_MANY_REQUESTS].contains(&status) {
        return Err(Error::Retry { reason, after: retry_after(response) });
    }
    Err(Error::Fail(reason))
}

/// A time that has passed leaves the wait to the backoff, or all the attempts would go in a moment.
fn retry_after(response: &Response<Vec<u8>>) -> Option<Duration> {
    let value = response.headers().get("retry-after")?.to_str().ok()?.trim();
    let wait = match value.parse() {
        Ok(seconds) => Duration::from_secs(seconds),
        Err(_) => httpdate::parse_http_date(value).ok()?.duration_since(SystemTime::now()).ok()?,
    };
    Some(wait.min(LONGEST_RETRY_AFTER)).filter(|wait| !wait.is_zero())
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    use super::*;

    #[test]
    fn the_signature_is_the_one_that_openssl_makes() {
        let signature = sign("whsec_b25kdWUtdGVzdC1zaWduaW5nLWtleQ==", "msg_1", 1_800_000_000, r#"{"a": 1}"#);
        assert_eq!(signature.unwrap(), "v1,i17pBKnixjQKjXY3ZVdZRhFumDblZ1u01zicx7nIKEo=");
    }

    #[test]
    fn only_passing_trouble_is_retried() {
        for (status, retried) in [(408, true), (429, true), (503, true), (301, false), (400, false), (410, false)] {
            let outcome = Daemon::default().config("url", "https://example.com").reply(status, "").run(webhook, "1");
            assert_eq!(matches!(outcome.unwrap_err(), Error::Retry { .. }), retried, "{status}");
        }
    }

    #[test]
    fn a_tenant_without_a_key_gets_nothing_unsigned() {
        let mut daemon = Daemon::default().reply(200, "");
        let outcome = daemon.run(webhook, r#"{"url": "https://example.com", "key": "acme", "body": 1}"#);
        assert_eq!(outcome, Err(Error::retry(r#"the directory signing_key has no file "acme""#)));
        daemon = daemon.secret("signing_key/other", "a2V5");
        assert!(matches!(
            daemon.run(webhook, r#"{"url": "https://example.com", "body": 1}"#),
            Err(Error::Retry { .. })
        ));
        assert!(daemon.requests.is_empty());
    }
}

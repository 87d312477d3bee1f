//! Sends a task to a URL, signed as Standard Webhooks says if there is a key.
//!
//! With config `url`, the body is the `param`, or with `body = "message"` the producer's whole message, and the keys
//! are in the secret `signing_key`. Without `url`, the `param` is `{"url", "key", "body"}`, where `key` names a file in
//! the directory of secrets `signing_key`.

mod headers;
mod settings;
mod signing;

use std::time::SystemTime;

use ondue_sdk::http::{self, Request, Uri};
use ondue_sdk::{Error, Result, Task};
use serde_json::value::RawValue;
use settings::{Body, Settings};
use signing::Keys;

struct Delivery {
    url: Uri,
    keys: Option<Keys>,
    body: String,
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Addressed {
    url: String,
    key: Option<String>,
    body: Box<RawValue>,
}

fn check() -> Result<()> {
    Keys::check(Settings::from_config()?.url.is_some())
}

#[ondue_sdk::executor(
    config = ["url", "method", "headers", "body", "final_statuses"],
    secrets = ["signing_key"],
    check = check
)]
fn webhook(task: Task<Box<RawValue>>) -> Result<()> {
    let Settings { url, method, headers, body, final_statuses } = Settings::from_config()?;
    let Delivery { url, keys, body } = match url {
        Some(url) => Delivery { url, keys: Keys::shared()?, body: text_of(body, &task) },
        None => addressed(&task.param)?,
    };
    let id = task.idempotency_key();
    let mut request = Request::builder().method(method).uri(url).header("idempotency-key", &id);
    if let Some(keys) = keys {
        let timestamp = SystemTime::UNIX_EPOCH.elapsed()?.as_secs();
        request = request.header("webhook-signature", keys.sign(&id, timestamp, &body));
        request = request.header("webhook-id", &id).header("webhook-timestamp", timestamp);
    }
    let mut request = request.body(body)?;
    request.headers_mut().extend(headers);
    match http::send_for_status(request) {
        Ok(response) if response.status().is_success() => Ok(()),
        Ok(response) => Err(final_statuses.failure(&response)),
        // The settings have been checked, so the fault is in the `param`'s URL.
        Err(error @ http::Error::Invalid(_)) => Err(Error::fail(error)),
        // A denial retries too, so that mending the manifest saves the task.
        Err(error) => Err(error.into()),
    }
}

fn text_of(body: Body, task: &Task<Box<RawValue>>) -> String {
    match body {
        Body::Param => task.param.get().into(),
        Body::Message => task.message().unwrap_or_else(|| task.param.get().into()),
        Body::Empty => String::new(),
    }
}

/// The delivery that a `param` describes, when the manifest has no `url`.
fn addressed(param: &RawValue) -> Result<Delivery> {
    let Addressed { url, key, body } = serde_json::from_str(param.get()).map_err(|error| {
        Error::fail(format!("with no url under [config], the param must be {{url, key, body}}: {error}"))
    })?;
    Ok(Delivery {
        keys: Keys::for_tenant(key.as_deref())?,
        url: url.parse().map_err(|error| Error::fail(format!("bad param at url: {error}")))?,
        body: body.get().into(),
    })
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    use super::*;

    #[test]
    fn only_a_final_status_is_not_retried() {
        for (status, retried) in [(301, true), (404, true), (409, true), (503, true), (400, false), (410, false)] {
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

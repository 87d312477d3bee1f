//! Cancels an order that is still unpaid.
//!
//! Asking first and cancelling next would race with the payment, so this is one conditional request:
//! `POST <url>/orders/<order>/cancel` with `{"if_status": "unpaid"}`. The service answers 2xx if it cancelled the
//! order, and 412 if the order is no longer unpaid. A 409 is retried, because it is what a service answers while an
//! earlier request with the same `Idempotency-Key` is still running.
//!
//! Config: `url`, and optionally `final_statuses`. Secret, if the service wants one: `token`.
//! Param: `{"order": 123}` or `{"order": "A-123"}`.

use ondue_sdk::http::header::HeaderValue;
use ondue_sdk::http::{self, FinalStatuses, Request, StatusCode};
use ondue_sdk::{Error, Result, Task, config};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
const PAID: StatusCode = StatusCode::PRECONDITION_FAILED;

#[derive(serde::Deserialize)]
struct Param {
    order: OrderId,
}

#[derive(serde::Deserialize)]
#[serde(untagged, expecting = "expected a whole number or a string")]
enum OrderId {
    Number(u64),
    Text(String),
}

#[derive(Debug, PartialEq, serde::Serialize)]
struct Answer {
    cancelled: bool,
}

#[ondue_sdk::executor(config = ["url", "final_statuses"], secrets = ["token"], check = Service::from_config)]
fn cancel_order(task: Task<Param>) -> Result<Answer> {
    let order = match &task.param.order {
        OrderId::Number(number) => number.to_string(),
        // These would change the path, escaped or not.
        OrderId::Text(text) if ["", ".", ".."].contains(&text.as_str()) => {
            return Err(Error::fail(format!("{text:?} is not an order")));
        }
        OrderId::Text(text) => utf8_percent_encode(text, ESCAPED).to_string(),
    };
    let Service { url, authorization, final_statuses } = Service::from_config()?;
    let mut request = Request::post(format!("{url}/orders/{order}/cancel"))
        .header("content-type", "application/json")
        .header("idempotency-key", task.idempotency_key());
    if let Some(authorization) = authorization {
        request = request.header("authorization", authorization);
    }
    let response = http::send_for_status(request.body(r#"{"if_status":"unpaid"}"#)?)?;
    log::info!("order {order}: HTTP {}", response.status());
    match response.status() {
        status if status.is_success() => Ok(Answer { cancelled: true }),
        PAID => Ok(Answer { cancelled: false }),
        _ => Err(final_statuses.failure(&response)),
    }
}

struct Service {
    /// Without a slash at its end.
    url: String,
    authorization: Option<HeaderValue>,
    final_statuses: FinalStatuses,
}

impl Service {
    fn from_config() -> Result<Self> {
        let url = config::url("url")?.ok_or("url is not set: add it under [config]")?;
        if url.query().is_some() {
            return Err(Error::retry("config url must have no query, because the order's path is added to its end"));
        }
        let final_statuses = FinalStatuses::from_config()?;
        if final_statuses.contains(PAID) {
            return Err(Error::retry("config final_statuses has 412, which means that the order was paid"));
        }
        let url = url.to_string().trim_end_matches('/').to_owned();
        Ok(Self { url, authorization: config::secret_header("token", "Bearer ")?, final_statuses })
    }
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    use super::*;

    #[test]
    fn a_paid_order_is_left_alone() {
        let mut daemon = Daemon::default().config("url", "http://orders/").reply(412, "");
        assert_eq!(daemon.run(cancel_order, r#"{"order": 1893456789012345679}"#), Ok(Answer { cancelled: false }));
        assert_eq!(daemon.requests[0].uri(), "http://orders/orders/1893456789012345679/cancel");
    }

    #[test]
    fn an_order_id_stays_one_part_of_the_path() {
        let mut daemon = Daemon::default().config("url", "http://orders").reply(200, "");
        assert_eq!(daemon.run(cancel_order, r#"{"order": "../a?b"}"#), Ok(Answer { cancelled: true }));
        assert_eq!(daemon.requests[0].uri().path(), "/orders/%2E%2E%2Fa%3Fb/cancel");
    }
}

//! Cancels an order that is still unpaid.
//!
//! Asking first and cancelling next would race with the payment, so this is one conditional request:
//! `POST <url>/orders/<order>/cancel` with `{"if_status": "unpaid"}`. The service answers 2xx if it cancelled the
//! order, and 409 or 412 if the order is no longer unpaid.
//!
//! Config: `url`. Secret, if the service wants one: `token`. Param: `{"order": 123}` or `{"order": "A-123"}`.

use ondue_sdk::http::{self, Request};
use ondue_sdk::{Error, Result, Task, config};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');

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

#[ondue_sdk::executor]
fn cancel_order(task: Task<Param>) -> Result<Answer> {
    let order = match &task.param.order {
        OrderId::Number(number) => number.to_string(),
        // These would change the path, escaped or not.
        OrderId::Text(text) if ["", ".", ".."].contains(&text.as_str()) => {
            return Err(Error::fail(format!("{text:?} is not an order")));
        }
        OrderId::Text(text) => utf8_percent_encode(text, ESCAPED).to_string(),
    };
    let url = format!("{}/orders/{order}/cancel", config::require("url")?.trim_end_matches('/'));
    let mut request =
        Request::post(url).header("content-type", "application/json").header("idempotency-key", task.idempotency_key());
    if let Some(token) = config::secret("token") {
        request = request.header("authorization", format!("Bearer {token}"));
    }
    let status = http::send(request.body(r#"{"if_status":"unpaid"}"#)?)?.status();
    log::info!("order {order}: HTTP {status}");
    match status.as_u16() {
        200..300 => Ok(Answer { cancelled: true }),
        409 | 412 => Ok(Answer { cancelled: false }),
        // A refused token can be mended while the task waits.
        401 | 403 | 408 | 429 | 500.. => Err(Error::retry(format!("HTTP {status}"))),
        _ => Err(Error::fail(format!("HTTP {status}"))),
    }
}

#[cfg(test)]
mod tests {
    use ondue_sdk::testing::Daemon;

    use super::*;

    #[test]
    fn a_paid_order_is_left_alone() {
        let mut daemon = Daemon::default().config("url", "http://orders/").reply(409, "");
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

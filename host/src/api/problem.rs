//! Errors as `application/problem+json` (RFC 9457).

use std::collections::BTreeMap;

use axum::Json;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use utoipa::openapi::{Content, Ref, RefOr, ResponseBuilder};

use crate::{Change, Error, Invalid, State};

const MEDIA_TYPE: &str = "application/problem+json";

pub type Answer<T> = Result<T, Problem>;

#[derive(Debug, serde::Serialize, utoipa::ToSchema)]
pub struct Problem {
    status: u16,
    title: &'static str,
    detail: String,
    /// For 404 and 409 on a task: `exists`, `unknown_id`, `already_running`, `already_finished`, `already_scheduled` or
    /// `undecodable`.
    #[serde(skip_serializing_if = "Option::is_none")]
    outcome: Option<&'static str>,
    /// The state of the task that stood in the way.
    #[serde(skip_serializing_if = "Option::is_none")]
    state: Option<State>,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl ToString) -> Self {
        let title = status.canonical_reason().unwrap_or_default();
        Self { status: status.as_u16(), title, detail: detail.to_string(), outcome: None, state: None }
    }

    /// For a bulk change that stopped part of the way.
    pub fn after_changing(self, tasks: u64) -> Self {
        if tasks == 0 { self } else { Self { detail: format!("stopped after {tasks} tasks: {}", self.detail), ..self } }
    }

    pub fn unknown_id() -> Self {
        let detail = format!("no task has this id. {}", Change::WHY_UNKNOWN);
        Self { outcome: Some("unknown_id"), ..Self::new(StatusCode::NOT_FOUND, detail) }
    }

    pub fn conflict(outcome: &'static str, state: State) -> Self {
        let detail = format!("{}: the task with this id is {state}, and nothing changed", outcome.replace('_', " "));
        Self { outcome: Some(outcome), state: Some(state), ..Self::new(StatusCode::CONFLICT, detail) }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let status = StatusCode::from_u16(self.status).expect("it was made from one");
        // A connection that stayed open would take the room that is kept for other calls.
        let back_off = (status == StatusCode::TOO_MANY_REQUESTS)
            .then_some([(header::RETRY_AFTER, "1"), (header::CONNECTION, "close")]);
        (status, [(header::CONTENT_TYPE, MEDIA_TYPE)], back_off, Json(self)).into_response()
    }
}

impl From<Invalid> for Problem {
    fn from(error: Invalid) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) => StatusCode::BAD_REQUEST,
            Error::Full => StatusCode::INSUFFICIENT_STORAGE,
            // Sending it again will not help until an operator has acted.
            Error::Refused { .. } | Error::Unfit(_) => StatusCode::INTERNAL_SERVER_ERROR,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self::new(status, error)
    }
}

impl utoipa::IntoResponses for Problem {
    fn responses() -> BTreeMap<String, RefOr<utoipa::openapi::Response>> {
        let meanings = [
            (400, "The request is not valid, and nothing changed"),
            (401, "The bearer token is missing or wrong"),
            (404, "There is no such queue, task or cron"),
            (408, "The body came too slowly"),
            (409, "A task's state stood in the way, and nothing changed"),
            (413, "The body is too large"),
            (429, "Too many calls are waiting for tasks"),
            (500, "Redis refused, for a reason that an operator must mend"),
            (503, "Redis did not answer or confirm; a change may have been made"),
            (507, "Redis is full"),
        ];
        let response = |meaning| {
            ResponseBuilder::new()
                .description(meaning)
                .content(MEDIA_TYPE, Content::new(Some(Ref::from_schema_name("Problem"))))
        };
        meanings.into_iter().map(|(status, meaning)| (status.to_string(), response(meaning).into())).collect()
    }
}

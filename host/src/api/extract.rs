//! Reading a request's queue, query, path and body, with each failure as a problem.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequestParts, MatchedPath, Request, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::middleware::Next;
use axum::response::Response;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::Body as _;
use serde::de::DeserializeOwned;

use super::Api;
use super::problem::{Answer, Problem};
use crate::{Invalid, Queue};

const BODY_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(serde::Deserialize, utoipa::IntoParams)]
#[into_params(parameter_in = Query)]
pub struct QueueName {
    /// Needed when the daemon serves several.
    queue: Option<String>,
}

/// The queue that `?queue=` names.
pub struct Chosen(pub Queue);

impl FromRequestParts<Arc<Api>> for Chosen {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Answer<Self> {
        let Query(QueueName { queue: name }) = Query::from_request_parts(parts, api).await?;
        match (name, api.queues.as_slice()) {
            (None, [only]) => Ok(Self(only.clone())),
            (None, _) => Err(Invalid("this daemon serves several queues: name one with ?queue=".into()).into()),
            (Some(name), queues) => {
                (queues.iter().find(|queue| queue.name() == name).cloned().map(Self)).ok_or_else(|| {
                    Problem::new(StatusCode::NOT_FOUND, "this daemon does not serve that queue: see /v1/queues")
                })
            }
        }
    }
}

pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Answer<Self> {
        Ok(Self(axum::extract::Query::try_from_uri(&parts.uri).map_err(|error| Invalid(error.body_text()))?.0))
    }
}

/// By method and path, as the OpenAPI document lists them.
pub type QueryParameters = HashMap<(String, String), Vec<String>>;

pub fn query_parameters(document: &utoipa::openapi::OpenApi) -> QueryParameters {
    let paths = serde_json::json!(document.paths.paths);
    let operations = paths.as_object().into_iter().flatten().flat_map(|(path, methods)| {
        methods.as_object().into_iter().flatten().map(move |(method, operation)| {
            let in_query = operation["parameters"].as_array().into_iter().flatten().filter(|it| it["in"] == "query");
            (
                (method.to_uppercase(), path.clone()),
                in_query.filter_map(|it| Some(it["name"].as_str()?.to_owned())).collect(),
            )
        })
    });
    operations.collect()
}

/// Ignoring `?dry_run=true` or a misspelt `?queue=` would do what the caller meant to avoid.
pub async fn refuse_unknown_parameters(
    State(known): State<Arc<QueryParameters>>,
    path: MatchedPath,
    request: Request,
    next: Next,
) -> Answer<Response> {
    if request.uri().query().is_some()
        && let Some(known) = known.get(&(request.method().to_string(), path.as_str().to_owned()))
    {
        let given: Vec<(String, String)> =
            axum::extract::Query::try_from_uri(request.uri()).map_err(|error| Invalid(error.body_text()))?.0;
        for (index, (name, _)) in given.iter().enumerate() {
            // A client may add the queue to every call.
            if (name != "queue" && !known.contains(name)) || given[..index].iter().any(|(earlier, _)| earlier == name) {
                return Err(Invalid(format!(
                    "the query parameter {name:?} is unknown here, or repeated; this call takes {known:?}"
                ))
                .into());
            }
        }
    }
    Ok(next.run(request).await)
}

/// The one variable part of the path.
pub struct Name(pub String);

impl<S: Send + Sync> FromRequestParts<S> for Name {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Answer<Self> {
        Ok(Self(
            axum::extract::Path::from_request_parts(parts, state).await.map_err(|error| Invalid(error.body_text()))?.0,
        ))
    }
}

/// The body as text, whatever its content type says: `curl -d` calls JSON a form.
pub async fn text(body: Body, most: usize) -> Answer<String> {
    let too_large =
        || Problem::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over the limit of {most} bytes"));
    if body.size_hint().lower() > most as u64 {
        return Err(too_large());
    }
    let bytes = match tokio::time::timeout(BODY_TIMEOUT, Limited::new(body, most).collect()).await {
        Err(_) => {
            return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, format!("the body took over {BODY_TIMEOUT:?}")));
        }
        Ok(Err(error)) if error.is::<LengthLimitError>() => return Err(too_large()),
        Ok(read) => read.map_err(|error| Invalid(error.to_string()))?.to_bytes(),
    };
    let text = str::from_utf8(&bytes).map_err(|error| Invalid(format!("the body is not UTF-8: {error}")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// Serde would also take a struct's fields as an array.
pub fn object<'a, T: serde::Deserialize<'a>>(text: &'a str) -> Result<T, Invalid> {
    if !text.trim_start().starts_with('{') {
        return Err(Invalid("the body must be a JSON object".into()));
    }
    serde_json::from_str(text).map_err(|error| Invalid(error.to_string()))
}

//! Queues, executors and daemons as a whole.

use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Shared;
use super::extract::{Chosen, Name, Query, QueueName};
use super::problem::{Answer, Problem};
use crate::task::time::{millis, parse_duration};
use crate::worker::metrics;
use crate::{Daemon, Pause, Queue, Scope, Stats};

const FORECAST_STEPS: u64 = 30;
/// Each costs Redis a count for every step.
const FORECAST_EXECUTORS: usize = 50;

#[derive(Serialize, ToSchema)]
pub struct ServedQueue {
    name: String,
    /// The Redis server that holds it.
    server: String,
}

/// The queues that this daemon serves
#[utoipa::path(get, path = "/v1/queues", responses((status = 200, description = "The queues", body = Vec<ServedQueue>), Problem))]
pub async fn queues(State(api): Shared) -> Json<Vec<ServedQueue>> {
    Json(api.daemon.queues().map(|queue| ServedQueue { name: queue.name().into(), server: queue.server() }).collect())
}

/// Count tasks by state and executor, and say why due ones wait
#[utoipa::path(get, path = "/v1/stats", params(QueueName), responses((status = 200, description = "The counts", body = Stats), Problem))]
pub async fn stats(Chosen(queue): Chosen) -> Answer<Json<Stats>> {
    Ok(Json(queue.stats().await?))
}

/// Each live daemon's plugins, digests and load errors
#[utoipa::path(get, path = "/v1/daemons", params(QueueName), responses((status = 200, description = "The daemons", body = Vec<Daemon>), Problem))]
pub async fn daemons(Chosen(queue): Chosen) -> Answer<Json<Vec<Daemon>>> {
    Ok(Json(queue.daemons().await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Span {
    /// How far ahead. The default is `1h`.
    #[param(example = "1h")]
    span: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Forecast {
    now_ms: u64,
    step_ms: u64,
    /// Tasks that are due already.
    overdue: u64,
    /// Tasks that fall due in each step from now.
    steps: Vec<u64>,
}

/// What falls due next, for the 50 executors with most tasks; a group counts only its next task
#[utoipa::path(get, path = "/v1/forecast", params(QueueName, Span), responses((status = 200, description = "The forecast", body = Forecast), Problem))]
pub async fn forecast(Chosen(queue): Chosen, Query(Span { span }): Query<Span>) -> Answer<Json<Forecast>> {
    let step_ms = millis(parse_duration(span.as_deref().unwrap_or("1h"))?).div_ceil(FORECAST_STEPS);
    let now_ms = queue.now_ms().await?;
    let ends: Vec<u64> = (0..=FORECAST_STEPS).map(|step| now_ms + step * step_ms).collect();
    let mut steps = queue.forecast(&ends, FORECAST_EXECUTORS).await?;
    Ok(Json(Forecast { now_ms, step_ms, overdue: steps.remove(0), steps }))
}

#[derive(Serialize, ToSchema)]
pub struct Lateness {
    /// The upper bound of each bucket.
    seconds: Vec<f64>,
    /// Attempts in each bucket since this daemon started, and then those above the last.
    counts: Vec<u64>,
}

/// How late this daemon has started attempts
#[utoipa::path(get, path = "/v1/lateness", responses((status = 200, description = "A histogram", body = Lateness), Problem))]
pub async fn lateness() -> Json<Lateness> {
    Json(Lateness { seconds: metrics::BUCKETS.into(), counts: metrics::lateness_counts() })
}

#[derive(Serialize, ToSchema)]
pub struct Paused {
    paused: bool,
    /// False if it was so already.
    changed: bool,
    /// The live daemons that did not confirm a pause within 3 s, if any. They may still start what they had claimed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    unanswered: Vec<String>,
}

async fn set_paused(queue: Queue, scope: Scope<'_>, paused: bool) -> Answer<Json<Paused>> {
    let Pause { changed, unanswered } = queue.pause_or_resume(scope, paused).await?;
    Ok(Json(Paused { paused, changed, unanswered }))
}

/// Hold an executor on every daemon, and wait until they have handed back what they had not started
#[utoipa::path(post, path = "/v1/executors/{name}/pause", params(("name" = String, Path), QueueName), responses((status = 200, description = "Paused", body = Paused), Problem))]
pub async fn pause(Chosen(queue): Chosen, Name(executor): Name) -> Answer<Json<Paused>> {
    set_paused(queue, Scope::Executor(&executor), true).await
}

/// Release an executor
#[utoipa::path(post, path = "/v1/executors/{name}/resume", params(("name" = String, Path), QueueName), responses((status = 200, description = "Resumed", body = Paused), Problem))]
pub async fn resume(Chosen(queue): Chosen, Name(executor): Name) -> Answer<Json<Paused>> {
    set_paused(queue, Scope::Executor(&executor), false).await
}

/// Hold the intake from the producers' sorted set
#[utoipa::path(post, path = "/v1/intake/pause", params(QueueName), responses((status = 200, description = "Paused", body = Paused), Problem))]
pub async fn pause_intake(Chosen(queue): Chosen) -> Answer<Json<Paused>> {
    set_paused(queue, Scope::Intake, true).await
}

/// Release the intake
#[utoipa::path(post, path = "/v1/intake/resume", params(QueueName), responses((status = 200, description = "Resumed", body = Paused), Problem))]
pub async fn resume_intake(Chosen(queue): Chosen) -> Answer<Json<Paused>> {
    set_paused(queue, Scope::Intake, false).await
}

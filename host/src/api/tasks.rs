//! Adding, finding and changing tasks.

use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::State as Shared;
use axum::http::{HeaderMap, StatusCode};
use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::extract::{self, Chosen, Name, Query, QueueName};
use super::problem::{Answer, Problem};
use crate::task::request::{Defaults, MAX_REQUEST_BYTES, StringOrNumber, TaskRequest, given, parse_when};
use crate::task::time::{parse_duration, parse_past};
use crate::task::traceparent;
use crate::{Added, Addition, BulkChange, Change, Cursor, Filter, Invalid, Progress, Queue, State, Task};

const BULK_BYTES: usize = 16 << 20;
const BULK_TASKS: usize = 10_000;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const PAGE_TASKS: usize = 1000;
/// A search that finds little still answers soon, with a cursor to go on from.
const PAGE_SCANNED: u64 = 20_000;
const PAGE_BYTES: usize = 4 << 20;

/// A task continues the request's trace, unless it names its own.
fn defaults(headers: &HeaderMap) -> Defaults {
    let traceparent = headers.get("traceparent").and_then(|value| traceparent::usable(value.to_str().ok()?));
    Defaults { traceparent, ..Defaults::default() }
}

/// Add a task
#[utoipa::path(post, path = "/v1/tasks", params(QueueName), request_body = TaskRequest, responses((status = 201, description = "The task is stored", body = Added), Problem))]
pub async fn add(Chosen(queue): Chosen, headers: HeaderMap, body: Body) -> Answer<(StatusCode, Json<Added>)> {
    let task = TaskRequest::parse(&extract::text(body, MAX_REQUEST_BYTES).await?)?.into_task(&defaults(&headers))?;
    match queue.add(task).await? {
        Added { outcome: Addition::Exists(state), .. } => Err(Problem::conflict("exists", state)),
        added => Ok((StatusCode::CREATED, Json(added))),
    }
}

/// Add up to 10,000 tasks; if one is not valid, none is added
#[utoipa::path(post, path = "/v1/bulk/add", params(QueueName), request_body = Vec<TaskRequest>, responses((status = 200, description = "An answer for each task, in order", body = Vec<Added>), Problem))]
pub async fn add_many(
    Shared(api): super::Shared,
    Chosen(queue): Chosen,
    headers: HeaderMap,
    body: Body,
) -> Answer<Json<Vec<Added>>> {
    let room = api.bulk_bodies.clone().acquire_owned().await;
    let text = extract::text(body, BULK_BYTES).await?;
    let requests: Vec<&RawValue> = serde_json::from_str(&text)
        .map_err(|error| Invalid(format!("the body must be a JSON array of tasks: {error}")))?;
    if requests.len() > BULK_TASKS {
        return Err(Problem::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("{} tasks are over the limit of {BULK_TASKS}", requests.len()),
        ));
    }
    let defaults = defaults(&headers);
    let task = |(index, json): (usize, &&RawValue)| {
        let task = TaskRequest::parse(json.get()).and_then(|request| request.into_task(&defaults));
        task.map_err(|error| Invalid(format!("the task at index {index}: {error}; none was added")))
    };
    let tasks = requests.iter().enumerate().map(task).collect::<Result<Vec<_>, _>>()?;
    to_the_end(&api, async move {
        let _room = room;
        let mut answers = Vec::with_capacity(tasks.len());
        match queue.add_each(&tasks, &mut answers).await {
            Ok(()) => Ok(Json(answers)),
            Err(error) => Err(Problem::from(error).after_changing(answers.len() as u64)),
        }
    })
    .await
}

/// A handler is dropped when its client goes away. A change that takes many steps must not stop halfway for that.
async fn to_the_end<T: Send + 'static>(
    api: &super::Api,
    change: impl Future<Output = Answer<T>> + Send + 'static,
) -> Answer<T> {
    let under_way = api.daemon.bulk_changes.clone().read_owned().await;
    tokio::spawn(change.inspect(move |_| drop(under_way)))
        .await
        .map_err(|error| Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Waiting {
    /// Wait up to this long, at most `60s`, for the task to finish.
    #[param(example = "10ms")]
    wait: Option<String>,
}

/// Show a task
#[utoipa::path(get, path = "/v1/tasks/{id}", params(("id" = String, Path), QueueName, Waiting), responses((status = 200, description = "The task", body = Task), Problem))]
pub async fn show(
    Shared(api): super::Shared,
    Chosen(queue): Chosen,
    Name(id): Name,
    Query(Waiting { wait }): Query<Waiting>,
) -> Answer<Json<Task>> {
    if let Some(wait) = wait {
        let wait = parse_duration(&wait)?.min(LONGEST_WAIT);
        let Ok(_room) = api.waits.try_acquire() else {
            let task = queue.show(&id).await?.ok_or_else(Problem::unknown_id)?;
            let no_room = "too many calls are waiting: ask again, or ask without wait";
            let needs_no_wait = wait.is_zero() || task.state.is_finished();
            return if needs_no_wait {
                Ok(Json(task))
            } else {
                Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, no_room))
            };
        };
        if let Ok(finished) = tokio::time::timeout(wait, queue.wait(&id)).await {
            return finished?.map(Json).ok_or_else(Problem::unknown_id);
        }
    }
    queue.show(&id).await?.map(Json).ok_or_else(Problem::unknown_id)
}

/// Unknown fields are refused, since a misspelt one would widen a bulk change.
#[derive(Deserialize, ToSchema, IntoParams, Default, PartialEq)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TaskFilter {
    /// One state, or several with commas.
    #[param(example = "dead")]
    #[schema(example = "dead")]
    state: Option<String>,
    executor: Option<String>,
    /// Text in the id, group, `param` or original message; `*` stands for anything.
    #[serde(rename = "match")]
    pattern: Option<String>,
    /// Finished, or else due, at or after this time, or this long ago.
    since: Option<String>,
    /// Finished, or else due, at or before this time, or this long ago.
    until: Option<String>,
    /// The start of the SHA-256 of the component that made the last attempt.
    digest: Option<String>,
}

impl TaskFilter {
    async fn filter(self, queue: &Queue) -> Answer<Filter> {
        let now_ms = if self.since.is_some() || self.until.is_some() { queue.now_ms().await? } else { 0 };
        let time = |text: Option<String>| text.map(|text| parse_past(&text, now_ms, None)).transpose();
        Ok(Filter {
            states: self.state.iter().flat_map(|states| states.split(',')).map(str::parse).collect::<Result<_, _>>()?,
            executor: self.executor,
            pattern: self.pattern,
            since_ms: time(self.since)?,
            until_ms: time(self.until)?,
            digest: self.digest,
        })
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The default is 100.
    #[param(minimum = 1, maximum = 1000)]
    limit: Option<usize>,
    /// `next` from the page before.
    cursor: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct TaskPage {
    tasks: Vec<Task>,
    /// Null at the end. A page may be short, or empty, and still have a next.
    next: Option<String>,
}

/// List tasks: running, dead, scheduled, incoming, then the history
#[utoipa::path(get, path = "/v1/tasks", params(QueueName, TaskFilter, Paging), responses((status = 200, description = "A page", body = TaskPage), Problem))]
pub async fn list(
    Chosen(queue): Chosen,
    Query(paging): Query<Paging>,
    Query(mut query): Query<serde_json::Map<String, serde_json::Value>>,
) -> Answer<Json<TaskPage>> {
    query.retain(|name, _| !["queue", "limit", "cursor"].contains(&name.as_str()));
    let filter: TaskFilter = serde_json::from_value(query.into()).map_err(|error| Invalid(error.to_string()))?;
    let (filter, limit) = (filter.filter(&queue).await?, paging.limit.unwrap_or(100));
    if !(1..=PAGE_TASKS).contains(&limit) {
        return Err(Invalid(format!("limit must be from 1 to {PAGE_TASKS}")).into());
    }
    let mut cursor = Some(paging.cursor.map_or(Ok(Cursor::default()), |cursor| cursor.parse())?);
    let (mut tasks, mut scanned, mut bytes) = (Vec::new(), 0, 0);
    while let Some(from) = cursor.take_if(|_| tasks.len() < limit && scanned < PAGE_SCANNED && bytes < PAGE_BYTES) {
        let page = queue.scan(&filter, from, limit - tasks.len()).await?;
        bytes += page.tasks.iter().map(Task::size).sum::<usize>();
        (cursor, scanned) = (page.next, scanned + page.scanned);
        tasks.extend(page.tasks);
    }
    Ok(Json(TaskPage { tasks, next: cursor.map(|cursor| cursor.to_string()) }))
}

#[derive(Serialize, ToSchema)]
pub struct Changed {
    id: String,
    /// What was done to the task: `cancelled`, `moved`, `retried` or `deleted`.
    change: &'static str,
    /// Always `done`. It is said of this request, and does not mean that the task has run.
    outcome: &'static str,
    /// The task's state before the change.
    was: State,
    due_ms: u64,
}

fn changed(id: String, change: &'static str, answer: Change) -> Answer<Json<Changed>> {
    Err(match answer {
        Change::Done { was, due_ms } => return Ok(Json(Changed { id, change, outcome: "done", was, due_ms })),
        Change::AlreadyRunning => Problem::conflict("already_running", State::Running),
        Change::AlreadyFinished { state } => Problem::conflict("already_finished", state),
        Change::AlreadyScheduled => Problem::conflict("already_scheduled", State::Scheduled),
        Change::Undecodable => Problem::conflict("undecodable", State::Dead),
        Change::UnknownId => Problem::unknown_id(),
    })
}

/// Cancel a scheduled task, or stop a running one; it stays in the history
#[utoipa::path(delete, path = "/v1/tasks/{id}", params(("id" = String, Path), QueueName), responses((status = 200, description = "Cancelled", body = Changed), Problem))]
pub async fn cancel(Chosen(queue): Chosen, Name(id): Name) -> Answer<Json<Changed>> {
    changed(id.clone(), "cancelled", queue.cancel(&id).await?)
}

/// Give `in` or `at`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({ "in": "15m" }))]
pub struct NewTime {
    #[serde(rename = "in")]
    delay: Option<String>,
    #[schema(value_type = Option<StringOrNumber>)]
    at: Option<Box<RawValue>>,
    tz: Option<String>,
}

/// Give a scheduled task another due time
#[utoipa::path(post, path = "/v1/tasks/{id}/move", params(("id" = String, Path), QueueName), request_body = NewTime, responses((status = 200, description = "Moved", body = Changed), Problem))]
pub async fn move_to(Chosen(queue): Chosen, Name(id): Name, body: Body) -> Answer<Json<Changed>> {
    let NewTime { delay, at, tz } = extract::object(&extract::text(body, 4096).await?)?;
    let when = parse_when(delay.as_deref(), given("at", at.as_deref())?.as_deref(), tz.as_deref(), None)?;
    changed(id.clone(), "moved", queue.move_to(&id, when.ok_or(Invalid("give in or at".into()))?).await?)
}

/// Run a task again, now, with its attempts reset
#[utoipa::path(post, path = "/v1/tasks/{id}/retry", params(("id" = String, Path), QueueName), responses((status = 200, description = "Scheduled", body = Changed), Problem))]
pub async fn retry(Chosen(queue): Chosen, Name(id): Name) -> Answer<Json<Changed>> {
    changed(id.clone(), "retried", queue.retry(&id).await?)
}

/// Remove a task that is not running, which frees its id
#[utoipa::path(post, path = "/v1/tasks/{id}/delete", params(("id" = String, Path), QueueName), responses((status = 200, description = "Removed", body = Changed), Problem))]
pub async fn delete(Chosen(queue): Chosen, Name(id): Name) -> Answer<Json<Changed>> {
    changed(id.clone(), "deleted", queue.delete(&id).await?)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BulkRequest {
    /// It must set something.
    filter: TaskFilter,
    /// Only count what would change.
    #[serde(default)]
    dry_run: bool,
}

async fn change_many(api: &super::Api, queue: Queue, change: BulkChange, body: Body) -> Answer<Json<Progress>> {
    let BulkRequest { filter, dry_run } = extract::object(&extract::text(body, 16 << 10).await?)?;
    if filter == TaskFilter::default() || filter.pattern.as_deref() == Some("") {
        return Err(Invalid("an empty filter would take every task: set a field, such as state".into()).into());
    }
    let filter = filter.filter(&queue).await?;
    if dry_run {
        return Ok(Json(queue.change_matching(change, &filter, true, |_| ()).await?));
    }
    // The log has the outcome too, as the client may not wait for it.
    let (name, verb) = (queue.name().to_owned(), if change == BulkChange::Retry { "retry" } else { "delete" });
    tracing::info!(queue = name, "a bulk {verb} began");
    to_the_end(api, async move {
        let mut changed = 0;
        match queue.change_matching(change, &filter, false, |progress| changed = progress.changed).await {
            Ok(progress) => {
                tracing::info!(queue = name, progress.matched, progress.changed, "a bulk {verb} finished");
                Ok(Json(progress))
            }
            Err(error) => {
                tracing::warn!(queue = name, changed, "a bulk {verb} stopped: {error}");
                Err(Problem::from(error).after_changing(changed))
            }
        }
    })
    .await
}

/// Retry the tasks that match; only dead ones, unless the filter names a state or a digest
#[utoipa::path(post, path = "/v1/bulk/retry", params(QueueName), request_body = BulkRequest, responses((status = 200, description = "How many", body = Progress), Problem))]
pub async fn retry_many(Shared(api): super::Shared, Chosen(queue): Chosen, body: Body) -> Answer<Json<Progress>> {
    change_many(&api, queue, BulkChange::Retry, body).await
}

/// Remove the tasks that match and are not running
#[utoipa::path(post, path = "/v1/bulk/delete", params(QueueName), request_body = BulkRequest, responses((status = 200, description = "How many", body = Progress), Problem))]
pub async fn delete_many(Shared(api): super::Shared, Chosen(queue): Chosen, body: Body) -> Answer<Json<Progress>> {
    change_many(&api, queue, BulkChange::Delete, body).await
}

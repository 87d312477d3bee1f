//! Recurring tasks.

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::value::RawValue;
use utoipa::{IntoParams, ToSchema};

use super::extract::{self, Chosen, Name, Query, QueueName};
use super::problem::{Answer, Problem};
use crate::task::request::MAX_REQUEST_BYTES;
use crate::task::time::{parse_time, rfc3339};
use crate::{Cron, Invalid, Missed, NewTask, StoredCron};

const MOST_TIMES: usize = 1000;

fn unknown() -> Problem {
    Problem::new(StatusCode::NOT_FOUND, "no cron has this name")
}

/// List the recurring tasks
#[utoipa::path(get, path = "/v1/crons", operation_id = "list_crons", params(QueueName), responses((status = 200, description = "By name", body = Vec<StoredCron>), Problem))]
pub async fn list(Chosen(queue): Chosen) -> Answer<Json<Vec<StoredCron>>> {
    Ok(Json(queue.crons().await?))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({ "expression": "30 2 * * *", "executor": "report", "tz": "Europe/Berlin" }))]
pub struct CronRequest {
    /// Five fields, six with seconds first, or seven with a year last; or an interval such as `@every 90m`.
    expression: String,
    executor: String,
    #[serde(default)]
    #[schema(value_type = Value)]
    param: Box<RawValue>,
    /// An IANA name. The default is the expression's `CRON_TZ=`, or else UTC.
    tz: Option<String>,
    #[serde(default)]
    missed: Missed,
}

/// Store a recurring task, in place of any with its name
#[utoipa::path(put, path = "/v1/crons/{name}", operation_id = "set_cron", params(("name" = String, Path), QueueName), request_body = CronRequest, responses((status = 200, description = "Stored", body = StoredCron), Problem))]
pub async fn set(Chosen(queue): Chosen, Name(name): Name, body: Body) -> Answer<Json<StoredCron>> {
    let CronRequest { expression, executor, param, tz, missed } =
        extract::object(&extract::text(body, MAX_REQUEST_BYTES).await?)?;
    let mut cron = Cron::new(&name, expression, NewTask::raw(executor, param)).missed(missed);
    cron.zone = tz.unwrap_or(cron.zone);
    queue.set_cron(&cron).await?;
    queue.cron(&name).await?.map(Json).ok_or_else(unknown)
}

/// Remove a recurring task; the tasks that it has made stay
#[utoipa::path(delete, path = "/v1/crons/{name}", operation_id = "remove_cron", params(("name" = String, Path), QueueName), responses((status = 204, description = "Removed"), Problem))]
pub async fn remove(Chosen(queue): Chosen, Name(name): Name) -> Answer<StatusCode> {
    if queue.remove_cron(&name).await? { Ok(StatusCode::NO_CONTENT) } else { Err(unknown()) }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Upcoming {
    /// In the cron's own zone, unless it has an offset. The default is now.
    after: Option<String>,
    /// The default is 5.
    #[param(maximum = 1000)]
    count: Option<usize>,
}

/// A recurring task's next times
#[utoipa::path(get, path = "/v1/crons/{name}/next", operation_id = "next_times", params(("name" = String, Path), QueueName, Upcoming), responses((status = 200, description = "RFC 3339 times", body = Vec<String>), Problem))]
pub async fn next(
    Chosen(queue): Chosen,
    Name(name): Name,
    Query(Upcoming { after, count }): Query<Upcoming>,
) -> Answer<Json<Vec<String>>> {
    if count > Some(MOST_TIMES) {
        return Err(Invalid(format!("count must be at most {MOST_TIMES}")).into());
    }
    let timetable = queue.cron(&name).await?.ok_or_else(unknown)?.cron.timetable()?;
    let after = match after {
        Some(text) => parse_time(&text, Some(&timetable.zone))?,
        None => queue.now_ms().await?,
    };
    Ok(Json(timetable.times_after(after).take(count.unwrap_or(5)).map(|ms| rfc3339(ms, &timetable.zone)).collect()))
}

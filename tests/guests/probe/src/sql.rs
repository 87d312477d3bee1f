//! The steps `[sql | try_sql, statement, parameters?, database?]`, whose values are JSON tagged with the WIT's cases.

use std::collections::BTreeMap;
use std::time::SystemTime;

use ondue_sdk::sql::{self, Query, Rows, Value};
use ondue_sdk::{Error, Result};
use serde_json::{Value as Json, json};

pub fn query(step: &[Json], task_id: &str) -> Result<Query> {
    let text = |at: usize| step.get(at).and_then(Json::as_str);
    let mut query = sql::query(text(1).unwrap_or_default());
    for tagged in step.get(2).and_then(Json::as_array).into_iter().flatten() {
        query = query.bind(untag(tagged, task_id).ok_or_else(|| Error::fail(format!("{tagged} is no tagged value")))?);
    }
    Ok(if let Some(database) = text(3) { query.on(database) } else { query })
}

pub fn rows(Rows { columns, rows, count, last_insert_id }: Rows) -> Json {
    let rows: Vec<Vec<_>> = rows.into_iter().map(|row| row.into_iter().map(tag).collect()).collect();
    json!({ "columns": columns, "rows": rows, "count": count, "last_insert_id": last_insert_id })
}

pub fn error(error: sql::Error) -> Json {
    json!({ "sqlstate": error.sqlstate, "message": error.message })
}

/// Only in Rust: reads the one row into native types.
pub fn typed(query: Query) -> Result<Json> {
    Ok(json!(query.fetch_one::<(u64, bool, String, BTreeMap<String, u64>, SystemTime, Vec<u8>, Option<i32>)>()?))
}

/// Only in Rust: takes the steps within a savepoint, and gives their results, or else the error that undid them.
pub fn savepoint(steps: &[Json], take: impl Fn(&[Json]) -> Result<Option<Json>>) -> Json {
    let all = || steps.iter().filter_map(Json::as_array).map(|step| take(step)).collect::<Result<Vec<_>>>();
    sql::savepoint(all).map_or_else(|error| json!(format!("{error:?}")), |results| json!(results))
}

fn untag(tagged: &Json, task_id: &str) -> Option<Value> {
    if tagged.is_null() {
        return Some(Value::Null);
    }
    let (case, value) = tagged.as_object()?.iter().next()?;
    let text = value.as_str().map(str::to_owned);
    Some(match case.as_str() {
        "boolean" => Value::Boolean(value.as_bool()?),
        "integer" => Value::Integer(text?.parse().ok()?),
        "float" => Value::Float(value.as_f64().or_else(|| text?.parse().ok())?),
        "bytes" => {
            let hex = text?;
            let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok());
            Value::Bytes(bytes.collect::<Option<_>>()?)
        }
        "decimal" => Value::Decimal(text?),
        "text" => Value::Text(text?.replace("$id", task_id)),
        "json" => Value::Json(text?),
        "uuid" => Value::Uuid(text?),
        "date" => Value::Date(text?),
        "time" => Value::Time(text?),
        "datetime" => Value::Datetime(text?),
        "instant" => Value::Instant(text?),
        _ => return None,
    })
}

fn tag(value: Value) -> Json {
    match value {
        Value::Null => Json::Null,
        Value::Boolean(flag) => json!({ "boolean": flag }),
        Value::Integer(number) => json!({ "integer": number.to_string() }),
        Value::Float(number) if number.is_finite() => json!({ "float": number }),
        // JSON has no number for `NaN`, `inf` and `-inf`.
        Value::Float(number) => json!({ "float": number.to_string() }),
        Value::Bytes(bytes) => json!({ "bytes": bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>() }),
        Value::Decimal(text) => json!({ "decimal": text }),
        Value::Text(text) => json!({ "text": text }),
        Value::Json(text) => json!({ "json": text }),
        Value::Uuid(text) => json!({ "uuid": text }),
        Value::Date(text) => json!({ "date": text }),
        Value::Time(text) => json!({ "time": text }),
        Value::Datetime(text) => json!({ "datetime": text }),
        Value::Instant(text) => json!({ "instant": text }),
    }
}

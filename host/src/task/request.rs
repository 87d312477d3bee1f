//! A task as JSON: a line of a task file, the body of an HTTP request, or a row of the outbox.

use std::collections::BTreeMap;

use jiff::tz::TimeZone;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;

use super::member::{has_point_or_exponent, scalar};
use super::text::clip;
use super::time::{parse_duration, parse_time, parse_zone};
use super::{Invalid, NewTask, When, check_id, check_length, traceparent};

/// The largest `param`, and room for the rest.
pub const MAX_REQUEST_BYTES: usize = super::MAX_JSON_BYTES + (16 << 10);

/// A task to add. It is due at once unless `in` or `at` says otherwise.
// Fields that take a string or a number are kept as written, so that no number is rounded.
#[derive(Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[cfg_attr(feature = "daemon", schema(example = json!({ "executor": "echo", "param": 1, "in": "30m" })))]
#[serde(deny_unknown_fields)]
pub struct TaskRequest<'a> {
    executor: String,
    #[serde(borrow)]
    #[cfg_attr(feature = "daemon", schema(value_type = Option<Value>))]
    param: Option<&'a RawValue>,
    #[serde(rename = "in")]
    /// Due after this long, such as `90s`, `1h30m` or `2 days`.
    #[cfg_attr(feature = "daemon", schema(value_type = Option<String>))]
    delay: Option<&'a RawValue>,
    /// Due at this time: RFC 3339, epoch seconds or milliseconds, or `2027-03-01 09:00` with `tz`.
    #[cfg_attr(feature = "daemon", schema(value_type = Option<StringOrNumber>))]
    at: Option<&'a RawValue>,
    tz: Option<String>,
    /// Your own key for the task. A number has no point or exponent.
    #[cfg_attr(feature = "daemon", schema(value_type = Option<StringOrNumber>))]
    id: Option<&'a RawValue>,
    /// An executor runs a group's tasks in due order.
    #[cfg_attr(feature = "daemon", schema(value_type = Option<StringOrNumber>))]
    group: Option<&'a RawValue>,
    /// The task is dead if it has not started this long after its due time.
    #[cfg_attr(feature = "daemon", schema(value_type = Option<String>))]
    expires: Option<&'a RawValue>,
    replace: Option<bool>,
    traceparent: Option<String>,
}

/// For the OpenAPI document.
#[cfg(feature = "daemon")]
#[derive(Deserialize, utoipa::ToSchema)]
#[serde(untagged)]
pub enum StringOrNumber {
    String(String),
    Number(f64),
}

/// What a request's own fields override.
#[derive(Debug, Clone, Default)]
pub struct Defaults {
    pub zone: Option<TimeZone>,
    pub when: Option<When>,
    pub group: Option<String>,
    pub expires: Option<std::time::Duration>,
    pub replace: bool,
    pub traceparent: Option<String>,
}

impl Defaults {
    pub fn task(&self, executor: String, param: Box<RawValue>, id: Option<String>) -> NewTask {
        let Self { when, group, expires, replace, traceparent, .. } = self.clone();
        let task =
            NewTask { when: when.unwrap_or(When::NOW), id, group, expires, replace, ..NewTask::raw(executor, param) };
        match traceparent {
            Some(text) => task.traceparent(text),
            None => task,
        }
    }
}

impl<'a> TaskRequest<'a> {
    pub fn parse(json: &'a str) -> Result<Self, Invalid> {
        Self::parse_from_line(json, 1)
    }

    /// For text that starts on this line of a file. An error on a later line names that line of the file.
    pub(super) fn parse_from_line(json: &'a str, first_line: u64) -> Result<Self, Invalid> {
        parse_object(json, first_line)
    }

    pub fn into_task(self, defaults: &Defaults) -> Result<NewTask, Invalid> {
        check_whole("id", self.id)?;
        check_whole("group", self.group)?;
        let mut task =
            defaults.task(self.executor, self.param.unwrap_or(RawValue::NULL).to_owned(), given("id", self.id)?);
        let (delay, at) = (given("in", self.delay)?, given("at", self.at)?);
        task.when = parse_when(delay.as_deref(), at.as_deref(), self.tz.as_deref(), defaults.zone.as_ref())?
            .unwrap_or(task.when);
        task.group = scalar("group", self.group)?.or(task.group);
        task.expires = given("expires", self.expires)?
            .map(|text| named("expires", parse_duration(&text)))
            .transpose()?
            .or(task.expires);
        task.replace = self.replace.unwrap_or(task.replace);
        if let Some(text) = &self.traceparent {
            task.traceparent = traceparent::read(text)?.or(task.traceparent);
        }
        task.check()?;
        Ok(task)
    }
}

/// What a row of the outbox asks for.
#[derive(Debug)]
pub enum RowRequest {
    Add(NewTask),
    Cancel(String),
    Move(String, When),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CancelRequest<'a> {
    #[serde(borrow)]
    cancel: &'a RawValue,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MoveRequest<'a> {
    #[serde(borrow)]
    r#move: &'a RawValue,
    r#in: Option<&'a RawValue>,
    at: Option<&'a RawValue>,
    tz: Option<String>,
}

impl RowRequest {
    /// `length` is that of the whole request, of which `bytes` may be only the start if it is too long.
    pub fn parse(bytes: &[u8], length: usize) -> Result<Self, Invalid> {
        check_length("request", length, MAX_REQUEST_BYTES)?;
        let json = str::from_utf8(bytes).map_err(|error| Invalid(format!("the request is not UTF-8: {error}")))?;
        let json = json.trim_start_matches('\u{feff}');
        // Most rows are adds, and trying that first reads them in one pass.
        let not_an_add = match TaskRequest::parse(json) {
            Ok(request) => return request.into_task(&Defaults::default()).map(Self::Add),
            Err(error) => error,
        };
        let fields: BTreeMap<String, IgnoredAny> = parse_object(json, 1)?;
        match ["cancel", "move"].map(|verb| fields.contains_key(verb)) {
            [true, _] => {
                let CancelRequest { cancel } = parse_object(json, 1)?;
                id_to_change("cancel", cancel).map(Self::Cancel)
            }
            [_, true] => {
                let MoveRequest { r#move, r#in, at, tz } = parse_object(json, 1)?;
                let when = parse_when(given("in", r#in)?.as_deref(), given("at", at)?.as_deref(), tz.as_deref(), None)?
                    .ok_or_else(|| Invalid("a move needs in or at".into()))?;
                when.check()?;
                Ok(Self::Move(id_to_change("move", r#move)?, when))
            }
            _ => Err(not_an_add),
        }
    }
}

fn id_to_change(field: &str, value: &RawValue) -> Result<String, Invalid> {
    check_whole("id", Some(value))?;
    let id = given(field, Some(value))?.unwrap_or_default();
    check_id(&id).map(|()| id)
}

/// For text that starts on this line of a file.
fn parse_object<'a, T: Deserialize<'a>>(json: &'a str, first_line: u64) -> Result<T, Invalid> {
    // Serde would also take the fields as an array.
    if !json.trim_start().starts_with('{') {
        return Err(Invalid(r#"a task must be one JSON object, like {"executor": "echo", "param": 1}"#.into()));
    }
    serde_json::from_str(json).map_err(|error| {
        let (message, line, column) = (error.to_string(), error.line() as u64, error.column());
        Invalid(match message.strip_suffix(&format!(" at line {line} column {column}")) {
            Some(cause) if line == 1 => format!("{cause} at column {column}"),
            Some(cause) => format!("{cause} at line {} column {column}", first_line + line - 1),
            None => message,
        })
    })
}

/// An empty time would run a task now, and an empty id would lose its protection against repeats.
pub fn given(name: &str, value: Option<&RawValue>) -> Result<Option<String>, Invalid> {
    value.map(|_| scalar(name, value)?.ok_or_else(|| Invalid(format!("{name} is empty")))).transpose()
}

/// Pandas and spreadsheets write 1001 as `1001.0`, which is another key, and round long numbers to `1.89e18`.
fn check_whole(name: &str, value: Option<&RawValue>) -> Result<(), Invalid> {
    match value.filter(|value| has_point_or_exponent(value)) {
        Some(number) => Err(Invalid(format!(
            "the {name} {} is a number with a point or an exponent: write it as a whole number, or as a string",
            clip(number.get(), 80)
        ))),
        None => Ok(()),
    }
}

fn named<T>(field: &str, result: Result<T, Invalid>) -> Result<T, Invalid> {
    result.map_err(|error| Invalid(format!("{field}: {error}")))
}

/// `tz` names the zone for a time without an offset, in place of `zone`.
pub fn parse_when(
    delay: Option<&str>,
    at: Option<&str>,
    tz: Option<&str>,
    zone: Option<&TimeZone>,
) -> Result<Option<When>, Invalid> {
    let own_zone = named("tz", tz.map(parse_zone).transpose())?;
    match (delay, at) {
        (Some(_), Some(_)) => Err(Invalid("give in or at, not both".into())),
        (Some(delay), None) => named("in", parse_duration(delay)).map(|delay| Some(When::In(delay))),
        (None, Some(at)) => named("at", parse_time(at, own_zone.as_ref().or(zone))).map(|ms| Some(When::AtMs(ms))),
        (None, None) => Ok(None),
    }
}

//! A task that a producer asks for.

use std::time::Duration;

use serde_json::value::RawValue;

use super::time::{LAST_MS, check_duration};
use super::{
    Invalid, Key, MAX_ID_BYTES, MAX_JSON_BYTES, check_id, check_length, check_name, check_new_id, traceparent,
};

/// When a task falls due, by Redis's clock.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum When {
    /// This long after Redis accepts the task.
    In(Duration),
    /// At this many milliseconds since the Unix epoch.
    AtMs(u64),
}

impl When {
    /// As soon as possible.
    pub const NOW: Self = Self::In(Duration::ZERO);

    pub(crate) fn check(self) -> Result<(), Invalid> {
        match self {
            Self::In(delay) => check_duration(delay),
            Self::AtMs(ms) if ms > LAST_MS => Err(Invalid(format!("the time {ms} ms is after the year 5138"))),
            Self::AtMs(_) => Ok(()),
        }
    }
}

impl From<Duration> for When {
    fn from(delay: Duration) -> Self {
        Self::In(delay)
    }
}

impl From<std::time::SystemTime> for When {
    fn from(time: std::time::SystemTime) -> Self {
        Self::AtMs(super::time::millis(time.duration_since(std::time::UNIX_EPOCH).unwrap_or_default()))
    }
}

/// A task to add. It is due at once unless [`due`](Self::due) says otherwise.
///
/// ```
/// use std::time::Duration;
///
/// let task = ondue::NewTask::new("order-cancel", &serde_json::json!({ "order": 123 }))?
///     .id("order:123:cancel")
///     .due(Duration::from_secs(30 * 60));
/// assert_eq!(task.param.get(), r#"{"order":123}"#);
/// # Ok::<(), ondue::Invalid>(())
/// ```
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct NewTask {
    pub executor: String,
    pub param: Box<RawValue>,
    pub when: When,
    pub id: Option<String>,
    pub group: Option<String>,
    pub expires: Option<Duration>,
    pub replace: bool,
    pub traceparent: Option<String>,
    /// Its idempotency key, if it comes from something that may make it again.
    pub(crate) origin: Option<Key>,
}

impl NewTask {
    /// A task whose `param` is this value as JSON.
    pub fn new(executor: impl Into<String>, param: &(impl serde::Serialize + ?Sized)) -> Result<Self, Invalid> {
        let param = serde_json::value::to_raw_value(param)
            .map_err(|error| Invalid(format!("the param cannot be written as JSON: {error}")))?;
        Ok(Self::raw(executor, param))
    }

    /// A task whose `param` reaches the guest byte for byte.
    pub fn raw(executor: impl Into<String>, param: Box<RawValue>) -> Self {
        let executor = executor.into();
        Self {
            executor,
            param,
            when: When::NOW,
            id: None,
            group: None,
            expires: None,
            replace: false,
            traceparent: None,
            origin: None,
        }
    }

    /// Takes a [`Duration`], a [`SystemTime`](std::time::SystemTime) or a [`When`].
    pub fn due(self, when: impl Into<When>) -> Self {
        Self { when: when.into(), ..self }
    }

    /// The caller's own key for the task. Without one, ondue makes an id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// An executor runs the tasks of one group in due order, by default one at a time.
    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// The task is dead if it has not started this long after its due time.
    pub fn expires(self, after: Duration) -> Self {
        Self { expires: Some(after), ..self }
    }

    /// Takes the id from whichever task has it.
    pub fn replace(self) -> Self {
        Self { replace: true, ..self }
    }

    /// A W3C `traceparent`, whose trace each attempt continues. One that names no trace, such as the zeros of a tracer
    /// that is switched off, is left out.
    pub fn traceparent(self, traceparent: impl Into<String>) -> Self {
        let text = traceparent.into();
        // Malformed text is kept for `check` to refuse.
        Self { traceparent: traceparent::read(&text).unwrap_or(Some(text)), ..self }
    }

    /// Says why ondue would refuse the task.
    pub fn check(&self) -> Result<(), Invalid> {
        self.id.as_deref().map_or(Ok(()), check_new_id)?;
        if let Some(text) = &self.traceparent {
            traceparent::read(text)?;
            check_length("traceparent", text.len(), traceparent::MAX_BYTES)?;
        }
        self.check_runnable()
    }

    /// The rules that hold for a member of the sorted set too. Its producer gets no answer, so a member is refused only
    /// if it cannot be stored and run.
    pub(super) fn check_runnable(&self) -> Result<(), Invalid> {
        check_name("executor", &self.executor)?;
        check_length("param", self.param.get().len(), MAX_JSON_BYTES)?;
        self.when.check()?;
        self.id.as_deref().map_or(Ok(()), check_id)?;
        if self.replace && self.id.is_none() {
            return Err(Invalid("a replacement needs an id".into()));
        }
        if let Some(group) = &self.group {
            check_length("group", group.len(), MAX_ID_BYTES)?;
        }
        if self.expires.is_some_and(|after| after.is_zero()) {
            return Err(Invalid("expires must be more than zero".into()));
        }
        self.expires.map_or(Ok(()), check_duration)
    }
}

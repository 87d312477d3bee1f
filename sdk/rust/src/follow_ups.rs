//! Tasks of the executors in the manifest's `allow_schedule`, added or cancelled when the attempt is done.

use std::time::{Duration, SystemTime};

use crate::__private::bindings::ondue::executor::follow_ups as wit;
use crate::{Refused, host, millis};

/// When a follow-up falls due.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Due {
    In(Duration),
    At(SystemTime),
}

/// A task to add. It is due at once unless [`after`](Self::after) or [`at`](Self::at) says otherwise.
#[derive(Debug, Clone, PartialEq, Eq)]
#[must_use = "call `schedule`"]
#[non_exhaustive]
pub struct FollowUp {
    pub executor: String,
    /// JSON.
    pub param: String,
    pub due: Due,
    pub id: Option<String>,
    pub group: Option<String>,
    pub expires: Option<Duration>,
}

impl FollowUp {
    pub fn new(executor: impl Into<String>, param: &(impl serde::Serialize + ?Sized)) -> serde_json::Result<Self> {
        let param = serde_json::to_string(param)?;
        Ok(Self {
            executor: executor.into(),
            param,
            due: Due::In(Duration::ZERO),
            id: None,
            group: None,
            expires: None,
        })
    }

    pub fn after(self, delay: Duration) -> Self {
        Self { due: Due::In(delay), ..self }
    }

    pub fn at(self, time: SystemTime) -> Self {
        Self { due: Due::At(time), ..self }
    }

    /// It replaces any task that has this id.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    pub fn group(self, group: impl Into<String>) -> Self {
        Self { group: Some(group.into()), ..self }
    }

    /// It is dead if it has not started this long after its due time.
    pub fn expires(self, after: Duration) -> Self {
        Self { expires: Some(after), ..self }
    }

    pub fn schedule(self) -> Result<(), Refused> {
        let Self { executor, param, due, id, group, expires } = self;
        let due = match due {
            Due::In(delay) => wit::Due::InMs(millis(delay)),
            Due::At(time) => wit::Due::AtMs(millis(time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default())),
        };
        host::follow_ups::schedule(&wit::FollowUp { executor, param, due, id, group, expires_ms: expires.map(millis) })
            .map_err(Refused)
    }
}

/// Does nothing if no such task is pending.
pub fn cancel(id: &str) -> Result<(), Refused> {
    host::follow_ups::cancel(id).map_err(Refused)
}

//! A task as it stands in a queue.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::Invalid;

/// Where a task is in its life. An accepted task is always in exactly one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Default, Serialize, Deserialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// Still in the producers' sorted set.
    Incoming,
    #[default]
    Scheduled,
    Running,
    Done,
    Dead,
    Cancelled,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Incoming, Self::Scheduled, Self::Running, Self::Done, Self::Dead, Self::Cancelled];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Incoming => "incoming",
            Self::Scheduled => "scheduled",
            Self::Running => "running",
            Self::Done => "done",
            Self::Dead => "dead",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Dead | Self::Cancelled)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for State {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::ALL.into_iter().find(|state| state.as_str() == text).ok_or_else(|| {
            Invalid(format!("{text:?} is not a state: use one of {}", Self::ALL.map(Self::as_str).join(", ")))
        })
    }
}

/// A stored task. Times are milliseconds since the Unix epoch, by Redis's clock.
#[derive(Debug, Clone, Default, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Task {
    /// Empty for an incoming task without a `taskId`.
    pub id: String,
    /// Empty for a member that could not be decoded.
    pub executor: String,
    pub state: State,
    #[cfg_attr(feature = "daemon", schema(value_type = Value))]
    pub param: Box<RawValue>,
    #[cfg_attr(feature = "daemon", schema(value_type = Value))]
    pub result: Option<Box<RawValue>>,
    /// Why the task is dead or cancelled, or why its last attempt failed.
    pub error: Option<String>,
    pub attempts: u32,
    pub lost_leases: u32,
    /// When the next attempt is due, or the last one was.
    pub due_ms: u64,
    /// When the first attempt was due.
    pub first_due_ms: Option<u64>,
    pub started_ms: Option<u64>,
    pub finished_ms: Option<u64>,
    /// When the task is dead if it has not started.
    pub expires_ms: Option<u64>,
    pub group: Option<String>,
    pub idempotency_key: Option<String>,
    /// The SHA-256 of the component that made the last attempt.
    pub digest: Option<String>,
    /// A running task that will be cancelled once its guest has stopped.
    pub cancelling: bool,
    /// Its SQL is committing, or has committed, and the task has yet to be settled from that. It cannot be cancelled.
    pub committing: bool,
    /// A running task whose replacement waits for this attempt to end.
    pub replacement_waits: bool,
    /// The history has dropped this task. Only its state and when it finished are known, and its id is still taken.
    pub details_dropped: bool,
    /// What tells it from any other task with its id.
    #[serde(skip)]
    pub(crate) key: Option<super::Key>,
    /// It has started once or was retried by hand, so it can no longer expire or be refused.
    #[serde(skip)]
    pub(crate) admitted: bool,
    /// What it waits for if it is in a lane.
    #[serde(skip)]
    pub(crate) lane: Option<super::report::Waiting>,
    /// Why a due task has not started. A listing leaves this out.
    pub waiting: Option<super::report::Waiting>,
    /// The latest failed attempts, oldest first.
    pub failures: Vec<Failure>,
    /// How many failed attempts were not recorded, as Redis was full or the queue's budget for them was spent.
    pub failures_dropped: u32,
    /// What a producer put in the sorted set, for a task that came that way.
    #[serde(flatten)]
    #[cfg_attr(feature = "daemon", schema(value_type = super::member::MemberFields))]
    pub member: Option<super::member::Member>,
}

impl Task {
    /// False for a member that could not be decoded, and for a task whose record is damaged or was dropped.
    pub fn is_runnable(&self) -> bool {
        !self.executor.is_empty()
    }

    /// The bytes in its parts that can be large.
    pub fn size(&self) -> usize {
        let json = |json: &RawValue| json.get().len();
        json(&self.param)
            + self.result.as_deref().map_or(0, json)
            + self.member.as_ref().map_or(0, |member| member.bytes.len())
    }
}

/// A failed attempt.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Failure {
    pub at_ms: u64,
    pub attempt: u32,
    pub digest: String,
    pub error: String,
    /// The guest's last lines of output.
    pub logs: Vec<String>,
    /// How many of the task's attempts have failed with this error and these lines.
    pub count: u32,
}

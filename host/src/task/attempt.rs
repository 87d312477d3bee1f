//! One run of a task: what a guest is given, and how it ends.

use std::sync::Arc;
use std::time::Duration;

use super::Key;

/// What a guest can learn about its task.
#[derive(Debug, Clone)]
pub struct Attempt {
    pub id: Arc<str>,
    pub queue: Arc<str>,
    pub executor: Arc<str>,
    pub key: Key,
    pub param: String,
    pub group: Option<String>,
    /// The whole message, for a task from the producers' set.
    pub message: Option<String>,
    pub traceparent: Option<String>,
    /// Counts from 1.
    pub number: u32,
    pub first_due_ms: u64,
    /// When this attempt was due.
    pub due_ms: u64,
}

/// What a guest returned.
#[derive(Debug, Clone, PartialEq)]
pub enum Outcome {
    Done(Option<String>),
    Retry { reason: String, after: Option<Duration> },
    Snooze(Duration),
    Fail(String),
}

/// Why the daemon stopped a guest.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    LeaseLost,
    Cancelled,
    Shutdown,
    MemoryBudget,
    /// Its transaction cannot go on. The attempt then ends as [`End::CutShort`], with the cause.
    Database,
}

/// Every way in which an attempt can end.
#[derive(Debug, Clone, PartialEq)]
pub enum End {
    Returned(Outcome),
    /// The guest trapped, or broke a limit.
    Trapped(String),
    TimedOut(Duration),
    Interrupted(Interruption),
    /// The guest was done, but this state key had changed since it was read. `masked_key` hides any secret in it.
    Conflict {
        key: String,
        masked_key: String,
    },
    /// The daemon could not make an instance, through no fault of the task's.
    NoInstance,
    /// An outage or a deadlock, which this names, kept the attempt from committing.
    CutShort(String),
    /// The guest was done, and for this reason it is not known whether its SQL has committed.
    InDoubt(String),
}

//! One run of a task: what a guest is given, and how it ends.

use std::sync::Arc;
use std::time::Duration;

use super::Key;
use super::member::{Marker, Message};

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
    /// A marker that must still be checked before the task may run.
    pub marker: Option<Marker>,
    pub traceparent: Option<String>,
    /// Counts from 1.
    pub number: u32,
    pub conflicts: u32,
    pub first_due_ms: u64,
    /// When this attempt was due.
    pub due_ms: u64,
}

impl Attempt {
    /// A task's first attempt, with nothing in it yet.
    pub fn first(id: Arc<str>, queue: Arc<str>, executor: Arc<str>, key: Key, due_ms: u64) -> Self {
        Self {
            id,
            queue,
            executor,
            key,
            param: String::new(),
            group: None,
            message: None,
            marker: None,
            traceparent: None,
            number: 1,
            conflicts: 0,
            first_due_ms: due_ms,
            due_ms,
        }
    }

    pub fn of_message(self, Message { text, task, marker, .. }: Message) -> Self {
        let param = Box::<str>::from(task.param).into();
        Self { param, group: task.group, message: Some(text), marker, traceparent: task.traceparent, ..self }
    }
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
}

/// Every way in which an attempt can end.
#[derive(Debug, Clone, PartialEq)]
pub enum End {
    Returned(Outcome),
    /// The guest trapped, or broke a limit.
    Trapped(String),
    TimedOut(Duration),
    Interrupted(Interruption),
    /// The guest was done, but state that it read had changed.
    Conflict(String),
    /// The guest never started, through no fault of its own. The task waits this long, or keeps its place.
    NotRun(Option<Duration>),
    /// The task's marker says that it must not run.
    Withdrawn(String),
}

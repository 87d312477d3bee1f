//! The task that an executor is given.

use std::time::{Duration, SystemTime};

use crate::host::task as host;

/// A task, with its `param` read as `P`. Use `serde_json::Value` for any JSON, and `Box<RawValue>` for its very text.
#[derive(Debug)]
#[non_exhaustive]
pub struct Task<P> {
    pub param: P,
}

impl<P> Task<P> {
    pub fn id(&self) -> String {
        host::id()
    }

    pub fn queue(&self) -> String {
        host::queue()
    }

    pub fn executor(&self) -> String {
        host::executor()
    }

    pub fn group(&self) -> Option<String> {
        host::group()
    }

    /// Counts from 1.
    pub fn attempt(&self) -> u32 {
        host::attempt()
    }

    pub fn max_attempts(&self) -> u32 {
        host::max_attempts()
    }

    /// When the first attempt was due.
    pub fn first_due(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(host::first_due_ms())
    }

    /// When this attempt will be stopped.
    pub fn deadline(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_millis(host::deadline_ms())
    }

    /// New for each task and each replacement, and the same on every attempt. Send it with what cannot be undone.
    pub fn idempotency_key(&self) -> String {
        host::idempotency_key()
    }

    /// For a task that came through the sorted set, the producer's whole JSON message, with such fields as
    /// `triggerTime`, `uniqueKey` and `topic`.
    pub fn message(&self) -> Option<String> {
        host::message()
    }
}

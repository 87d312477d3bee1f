//! What becomes of a claimed task.

use std::sync::Arc;
use std::time::Duration;

use crate::task::effects::Effects;

#[derive(Debug, Clone)]
pub enum Ending {
    /// The guest was entered at this time on Redis's clock. Without `sql`, a task that is marked as committing stays so.
    Ran { started_ms: u64, verdict: Verdict, sql: Option<Sql> },
    /// The task waits again at no cost: this long, or else in its old place.
    HandedBack { delay: Option<Duration> },
    /// It was not started in time, and is dead.
    Expired,
    /// It cannot be run, for this reason, and is dead.
    Unrunnable(String),
    /// Its producer has withdrawn it, and it is cancelled with this reason.
    Withdrawn(String),
}

/// What follows from an attempt that ran.
#[derive(Debug, Clone)]
pub enum Verdict {
    Done {
        result: Option<String>,
        commit: Option<Arc<Commit>>,
    },
    Retry {
        failure: Failure,
        delay: Duration,
    },
    Dead(Failure),
    /// The attempt does not count. The task waits this long, or else in its old place.
    Postponed {
        delay: Option<Duration>,
    },
    /// The attempt does not count, and the task shows the cause while it waits.
    CutShort {
        cause: String,
        delay: Duration,
    },
    /// The attempt does not count. The task waits for its turn on this state key.
    Conflict {
        key: String,
    },
}

/// What is known of a task's SQL.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sql {
    /// It has committed, with a receipt of this generation.
    Committed { generation: u32 },
    /// It has not, and no earlier attempt's can. The next attempt belongs to this generation.
    NotCommitted { generation: u32 },
}

#[derive(Debug, Clone)]
pub struct Failure {
    pub error: String,
    /// The guest's last lines of output.
    pub logs: Vec<String>,
}

/// Effects, and what the manifest says about them.
#[derive(Debug, Clone, Default)]
pub struct Commit {
    pub effects: Effects,
    pub allow_schedule: Vec<String>,
    pub stream_max_len: Option<u64>,
}

impl Commit {
    /// As [`Ending::weight`].
    pub fn weight(&self) -> (usize, usize) {
        (1 + self.effects.operations(), self.effects.bytes)
    }
}

impl Ending {
    /// What the ending adds to a script call: tasks' worth of work, and bytes.
    pub fn weight(&self) -> (usize, usize) {
        match self {
            Self::Ran { verdict: Verdict::Done { result, commit }, .. } => {
                let (tasks, bytes) = commit.as_ref().map_or((1, 0), |commit| commit.weight());
                (tasks, bytes + result.as_ref().map_or(0, String::len))
            }
            // A failure is written back with up to nine others.
            Self::Ran { verdict: Verdict::Retry { failure, .. } | Verdict::Dead(failure), .. } => {
                (1, 10 * failure.logs.iter().chain([&failure.error]).map(String::len).sum::<usize>())
            }
            _ => (1, 0),
        }
    }

    pub(super) fn result(&self) -> Option<&str> {
        match self {
            Self::Ran { verdict: Verdict::Done { result, .. }, .. } => result.as_deref(),
            _ => None,
        }
    }

    pub(super) fn commit(&self) -> Option<&Commit> {
        match self {
            Self::Ran { verdict: Verdict::Done { commit, .. }, .. } => commit.as_deref(),
            _ => None,
        }
    }
}

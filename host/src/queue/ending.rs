//! What becomes of a claimed task.

use std::time::Duration;

use crate::task::effects::Effects;

#[derive(Debug, Clone)]
pub enum Ending {
    /// The guest was entered at this time on Redis's clock.
    Ran { started_ms: u64, verdict: Verdict },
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
        commit: Option<Box<Commit>>,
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
    /// The attempt does not count. The task waits for its turn on this state key.
    Conflict {
        key: String,
    },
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

impl Ending {
    /// What the ending adds to a script call: tasks' worth of work, and bytes.
    pub fn weight(&self) -> (usize, usize) {
        match self {
            Self::Ran { verdict: Verdict::Done { result, commit }, .. } => {
                let effects = commit.as_ref().map(|commit| &commit.effects);
                let bytes = result.as_ref().map_or(0, String::len) + effects.map_or(0, |effects| effects.bytes);
                (1 + effects.map_or(0, Effects::operations), bytes)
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

//! Changing a task by its id.

use serde::{Deserialize, Serialize};

use super::members::MemberChange;
use super::script::{Call, Due, script};
use super::{Queue, Result};
use crate::task::{State, When};

/// The answer to a command on one task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Change {
    /// The change was made to a task that was in the state `was`. A cancelled task that was running is stopped
    /// within a second, and its effects in Redis are dropped.
    Done { was: State, due_ms: u64 },
    /// Nothing changed, as an attempt is under way.
    AlreadyRunning,
    /// Nothing changed, as the task has ended in this state. For a retry, the history has also dropped it.
    AlreadyFinished { state: State },
    /// Nothing changed, as a task that has not yet run cannot be retried.
    AlreadyScheduled,
    /// Nothing changed, as a member that could not be decoded has nothing to run.
    Undecodable,
    /// No task has the id.
    UnknownId,
}

#[cfg(feature = "daemon")]
impl Change {
    pub(crate) const WHY_UNKNOWN: &str =
        "It was never added to this queue, or was deleted, or finished and has since left the history";
}

/// As `lua/modules/by_id.lua` takes it.
#[derive(Serialize, Default)]
pub(super) struct Request<'a> {
    pub ids: Vec<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expected: Vec<Expected>,
    #[serde(flatten)]
    pub due: Option<Due>,
}

/// A task as it was read. One that has changed since is left alone.
#[derive(Serialize)]
pub(super) struct Expected {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<usize>,
    pub state: State,
    pub finished: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Changed,
    Unchanged,
    Unrunnable,
    Unknown,
}

/// For each id: what came of it, the state that it had, and its due time.
type Answers = Vec<(Outcome, State, u64)>;

/// A command that works on stored tasks and on members alike.
impl MemberChange {
    fn on_stored_task(self) -> (Call<'static>, Option<Due>) {
        match self {
            Self::Cancel => (script!(Drain, "cancel"), None),
            Self::Move(when) => (script!(Drain, "move"), Some(when.into())),
            Self::Delete => (script!(Drain, "delete"), None),
        }
    }
}

impl Queue {
    /// Cancels an incoming or scheduled task, or stops a running one.
    pub async fn cancel(&self, id: &str) -> Result<Change> {
        self.change_anywhere(id, MemberChange::Cancel).await
    }

    /// Gives an incoming or scheduled task another due time.
    pub async fn move_to(&self, id: &str, when: impl Into<When>) -> Result<Change> {
        let when = when.into();
        when.check()?;
        self.change_anywhere(id, MemberChange::Move(when)).await
    }

    /// Removes a task that is not running, which frees its id.
    pub async fn delete(&self, id: &str) -> Result<Change> {
        self.change_anywhere(id, MemberChange::Delete).await
    }

    /// Runs a finished task again, or one that waits to retry, now and with its counters reset.
    pub async fn retry(&self, id: &str) -> Result<Change> {
        let request = Request { ids: vec![id], ..Request::default() };
        Ok(match self.change(script!(Drain, "retry"), &request).await?[0] {
            Change::UnknownId if !self.find_members(id).await?.is_empty() => Change::AlreadyScheduled,
            change => change,
        })
    }

    async fn change_anywhere(&self, id: &str, change: MemberChange) -> Result<Change> {
        let change_stored = async |needs_confirming: fn(&Answers) -> bool| {
            let (call, due) = change.on_stored_task();
            let request = Request { ids: vec![id], due, ..Request::default() };
            Result::<_>::Ok(self.change_confirming(call, &request, needs_confirming).await?[0])
        };
        // Failing to confirm an unknown id would say that a member was changed before it had been looked for.
        match change_stored(|answers| !matches!(answers[0].0, Outcome::Unknown)).await? {
            Change::UnknownId => match self.change_members(id, change).await? {
                Some(due_ms) => Ok(Change::Done { was: State::Incoming, due_ms }),
                // The intake may have taken it during the search.
                None => change_stored(|_| true).await,
            },
            answer => Ok(answer),
        }
    }

    pub(super) async fn change(&self, call: Call<'_>, request: &Request<'_>) -> Result<Vec<Change>> {
        self.change_confirming(call, request, |_| true).await
    }

    async fn change_confirming(
        &self,
        call: Call<'_>,
        request: &Request<'_>,
        needs_confirming: fn(&Answers) -> bool,
    ) -> Result<Vec<Change>> {
        let answers = call.with_receipt().durable().send_confirming(self, request, needs_confirming).await?;
        let changes = answers.into_iter().map(|(outcome, state, due_ms)| match (outcome, state) {
            (Outcome::Changed, was) => Change::Done { was, due_ms },
            (Outcome::Unknown, _) => Change::UnknownId,
            (Outcome::Unrunnable, _) => Change::Undecodable,
            (Outcome::Unchanged, State::Running) => Change::AlreadyRunning,
            (Outcome::Unchanged, State::Scheduled) => Change::AlreadyScheduled,
            (Outcome::Unchanged, state) => Change::AlreadyFinished { state },
        });
        Ok(changes.collect())
    }
}

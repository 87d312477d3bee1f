//! Changing tasks by id or by filter, and pausing.

use serde::Serialize;

use super::script::{Call, Due, script};
use super::{Cursor, Filter, Queue, Result};
use crate::task::{Invalid, State, Task, When, check_name};

/// The answer to a command on one task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", rename_all = "snake_case")]
pub enum Change {
    /// The change was made to a task that was in the state `was`. A cancelled task that was running is stopped
    /// within a second, and its effects in Redis are dropped.
    Done { was: State, due_ms: u64 },
    /// Nothing changed, as an attempt is under way.
    AlreadyRunning,
    /// Nothing changed, as the task has ended in this state.
    AlreadyFinished { state: State },
    /// Nothing changed, as a task that has not yet run cannot be retried.
    AlreadyScheduled,
    /// Nothing changed, as a member that could not be decoded has nothing to run.
    Undecodable,
    /// No stored task has the id.
    UnknownId,
}

/// What [`Queue::change_matching`] does to each task.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BulkChange {
    Retry,
    Delete,
}

/// How far a bulk change has come.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Progress {
    /// Tasks looked at.
    pub scanned: u64,
    /// Those that fit the filter.
    pub matched: u64,
    /// Those that were changed, or in a dry run would be.
    pub changed: u64,
}

#[derive(Serialize, Default)]
struct Request<'a> {
    ids: Vec<&'a str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    states: Vec<State>,
    finished: Vec<u64>,
    #[serde(flatten)]
    due: Option<Due>,
}

impl<'a> Request<'a> {
    fn one(id: &'a str) -> Self {
        Self { ids: vec![id], ..Self::default() }
    }
}

impl BulkChange {
    fn call(self) -> Call<'static> {
        match self {
            Self::Retry => script!(Drain, "retry", ["record", "waiting", "life", "by_id"]),
            Self::Delete => script!(Drain, "delete", ["record", "waiting", "life", "by_id"]),
        }
    }

    /// The filter with the states that this change takes when none is named.
    pub(crate) fn narrow(self, filter: &Filter) -> Result<Filter> {
        let mut filter = filter.clone();
        if filter.states.contains(&State::Incoming) {
            return Err(Invalid("incoming tasks belong to their producers: remove one with ZREM".into()).into());
        } else if filter.states.is_empty() {
            filter.states = match self {
                Self::Retry if filter.digest.is_none() => vec![State::Dead],
                Self::Retry => vec![State::Done, State::Dead, State::Scheduled],
                Self::Delete => vec![State::Scheduled, State::Done, State::Dead, State::Cancelled],
            };
        }
        Ok(filter)
    }

    fn applies_to(self, task: &Task) -> bool {
        match self {
            Self::Retry => {
                !task.executor.is_empty()
                    && (task.state.is_finished() || (task.state == State::Scheduled && task.attempts > 0))
            }
            Self::Delete => task.state != State::Running,
        }
    }
}

impl Queue {
    /// Cancels a scheduled task, or stops a running one.
    pub async fn cancel(&self, id: &str) -> Result<Change> {
        let call = script!(Drain, "cancel", ["record", "waiting", "life", "by_id"]);
        Ok(self.change(call, Request::one(id)).await?[0])
    }

    /// Gives a scheduled task another due time.
    pub async fn move_to(&self, id: &str, when: impl Into<When>) -> Result<Change> {
        let when = when.into();
        when.check()?;
        let call = script!(Drain, "move", ["record", "waiting", "life", "by_id"]);
        Ok(self.change(call, Request { due: Some(when.into()), ..Request::one(id) }).await?[0])
    }

    /// Runs a finished task again, or one that waits to retry, now and with its counters reset.
    pub async fn retry(&self, id: &str) -> Result<Change> {
        Ok(match self.change(BulkChange::Retry.call(), Request::one(id)).await?[0] {
            Change::AlreadyFinished { .. } => Change::Undecodable,
            change => change,
        })
    }

    /// Removes a task that is not running, which frees its id.
    pub async fn delete(&self, id: &str) -> Result<Change> {
        Ok(self.change(BulkChange::Delete.call(), Request::one(id)).await?[0])
    }

    /// Retries or deletes the tasks that match, in bounded steps, calling `report` after each.
    ///
    /// Tasks that finish after the call began are left alone, and so are incoming ones. Unless the filter names a
    /// state or a digest, a retry takes only dead tasks.
    pub async fn change_matching(
        &self,
        change: BulkChange,
        filter: &Filter,
        dry_run: bool,
        mut report: impl FnMut(Progress) + Send,
    ) -> Result<Progress> {
        let filter = change.narrow(filter)?;
        let began_ms = self.now_ms().await?;
        let mut progress = Progress::default();
        let mut cursor = Some(Cursor::default());
        while let Some(from) = cursor {
            let page = self.scan(&filter, from, super::BATCH_TASKS).await?;
            // A task that this call retried may have run and come round again.
            let is_old = |task: &&Task| task.finished_ms.max(task.started_ms) <= Some(began_ms);
            let tasks: Vec<&Task> = page.tasks.iter().filter(is_old).filter(|task| change.applies_to(task)).collect();
            progress.scanned += page.scanned;
            progress.matched += page.tasks.len() as u64;
            if dry_run {
                progress.changed += tasks.len() as u64;
            } else if !tasks.is_empty() {
                let request = Request {
                    ids: tasks.iter().map(|task| task.id.as_str()).collect(),
                    states: tasks.iter().map(|task| task.state).collect(),
                    finished: tasks.iter().map(|task| task.finished_ms.unwrap_or(0)).collect(),
                    due: None,
                };
                let changes = self.change(change.call(), request).await?;
                progress.changed +=
                    changes.iter().filter(|change| matches!(change, Change::Done { .. })).count() as u64;
            }
            report(progress);
            cursor = page.next;
        }
        Ok(progress)
    }

    async fn change(&self, call: Call<'_>, request: Request<'_>) -> Result<Vec<Change>> {
        let answers: Vec<(String, bool, u64)> = call.with_receipt().durable().send(self, &request).await?;
        let changes = answers.into_iter().map(|(state, changed, due_ms)| match state.parse() {
            Err(_) => Change::UnknownId,
            Ok(was) if changed => Change::Done { was, due_ms },
            Ok(State::Running) => Change::AlreadyRunning,
            Ok(State::Scheduled) => Change::AlreadyScheduled,
            Ok(state) => Change::AlreadyFinished { state },
        });
        Ok(changes.collect())
    }

    /// Holds or releases an executor on every daemon. Returns whether that changed anything.
    pub async fn set_paused(&self, executor: &str, paused: bool) -> Result<bool> {
        check_name("executor", executor)?;
        self.pause(executor, paused).await
    }

    /// Holds or releases the intake from the producers' sorted set. Returns whether that changed anything.
    pub async fn set_intake_paused(&self, paused: bool) -> Result<bool> {
        self.pause("", paused).await
    }

    async fn pause(&self, name: &str, paused: bool) -> Result<bool> {
        script!(Drain, "set_paused", [])
            .with_receipt()
            .send(self, &serde_json::json!({ "name": name, "paused": paused }))
            .await
    }
}

//! Retrying or deleting all the tasks that match a filter.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use serde::Serialize;

use super::change::{Expected, Request};
use super::list::Index;
use super::script::script;
use super::{BATCH_TASKS, Change, Cursor, Filter, Queue, Result};
use crate::task::{Invalid, State, Task};

/// The lines come before the due sets. Taking a group's front from the due set brings its next task there, perhaps to
/// a place that has been passed; and by then that task has been dealt with.
const ORDER: [Index; 5] = [Index::Running, Index::Lines, Index::Due, Index::Dead, Index::History];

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
    /// Those that fit the filter, each counted once.
    pub matched: u64,
    /// Those that were changed, or in a dry run would be.
    pub changed: u64,
}

impl BulkChange {
    /// The filter with the states that this change takes when none is named.
    pub(crate) fn narrow(self, filter: &Filter) -> Result<Filter> {
        let mut filter = filter.clone();
        if filter.states.contains(&State::Incoming) {
            return Err(Invalid("incoming tasks are changed one at a time, by their id or with ZREM".into()).into());
        } else if filter.states.is_empty() {
            filter.states = match self {
                Self::Retry if filter.digest.is_none() => vec![State::Dead],
                Self::Retry => vec![State::Done, State::Dead, State::Scheduled],
                Self::Delete => vec![State::Scheduled, State::Done, State::Dead, State::Cancelled],
            };
        }
        Ok(filter)
    }

    /// For a call that began at this time.
    fn applies_to(self, task: &Task, began_ms: u64) -> bool {
        let is_new = task.finished_ms.max(task.started_ms) > Some(began_ms);
        match self {
            Self::Delete if task.state == State::Scheduled => true,
            _ if is_new => false,
            Self::Retry => {
                task.is_runnable()
                    && (task.state.is_finished() || (task.state == State::Scheduled && task.attempts > 0))
            }
            Self::Delete => task.state != State::Running,
        }
    }
}

impl Queue {
    /// Retries or deletes the tasks that match, in bounded steps, calling `report` after each.
    ///
    /// Incoming tasks and those that finish after the call began are left alone. Unless the filter names
    /// a state or a digest, a retry takes only dead tasks.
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
        // A task that moves, as a retried one does, may be met again. Two hashes of its id take less room than the id.
        let (mut met, hashers) = (HashSet::new(), [RandomState::new(), RandomState::new()]);
        let mut cursor = Some(Cursor::at(ORDER[0]));
        while let Some(from) = cursor {
            let mut page = self.scan_in(&ORDER, &filter, from, BATCH_TASKS).await?;
            page.tasks.retain(|task| met.insert(hashers.each_ref().map(|hasher| hasher.hash_one(&task.id))));
            progress.scanned += page.scanned;
            progress.matched += page.tasks.len() as u64;
            page.tasks.retain(|task| change.applies_to(task, began_ms));
            progress.changed +=
                if dry_run { page.tasks.len() } else { self.change_all(change, &page.tasks).await? } as u64;
            report(progress);
            cursor = page.next;
        }
        Ok(progress)
    }

    /// Returns how many were changed.
    async fn change_all(&self, change: BulkChange, tasks: &[Task]) -> Result<usize> {
        if tasks.is_empty() {
            return Ok(0);
        }
        let mut call = match change {
            BulkChange::Retry => script!(Drain, "retry"),
            BulkChange::Delete => script!(Drain, "delete"),
        };
        let expected = tasks.iter().map(|task| {
            call.executor(&task.executor);
            let key = task.key.as_ref().map(|key| call.bytes(&key.0));
            Expected { key, state: task.state, finished: task.finished_ms.unwrap_or(0) }
        });
        let ids = tasks.iter().map(|task| task.id.as_str()).collect();
        let request = Request { ids, expected: expected.collect(), due: None };
        let changes = self.change(call, &request).await?;
        Ok(changes.iter().filter(|change| matches!(change, Change::Done { .. })).count())
    }
}

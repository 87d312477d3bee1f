//! Rows of the outbox on their way to `lua/relay_rows.lua`.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

use crate::queue::add::Prepared;
use crate::queue::members::{self, MemberChange};
use crate::queue::script::Call;
use crate::queue::{BATCH_TASKS, record};
use crate::task::request::RowRequest;
use crate::task::text::clip;
use crate::task::time::millis;
use crate::task::{Key, NewTask, When};

/// A reason may quote a field's name, which can be as long as the request.
const LONGEST_REASON: usize = 1000;

pub struct Row {
    pub(super) key: Key,
    action: Action,
}

enum Action {
    /// With its key.
    Add(NewTask, Key),
    /// A cancel has no time.
    Change { id: String, at_ms: Option<u64> },
    /// Like a member that cannot be decoded, it becomes a dead task that keeps its bytes. It does not take the id that
    /// it names, or the corrected row would be skipped as a repeat.
    Bad { id: String, header: Vec<u8>, text: Vec<u8>, error: String, due_ms: u64 },
}

/// What came of a row.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Added,
    /// An add whose id was taken.
    Exists,
    Cancelled,
    Moved,
    TooLate,
    UnknownId,
    Dead,
    /// The row had been applied before.
    Repeated,
}

impl Outcome {
    /// By `outcome as usize`.
    pub const NAMES: [&str; 8] =
        ["added", "exists", "cancelled", "moved", "too_late", "unknown_id", "dead", "repeated"];
}

impl Row {
    /// `origin` becomes the key of its task, and its id unless it has one. `length` is that of the whole request, and
    /// `inserted_ms` is by Redis's clock.
    pub fn new(key: Key, origin: Key, text: Vec<u8>, length: usize, inserted_ms: u64) -> Self {
        let time = |when| match when {
            When::In(delay) => inserted_ms + millis(delay),
            When::AtMs(ms) => ms,
        };
        let action = match RowRequest::parse(&text, length) {
            Ok(RowRequest::Add(task)) => {
                let id = task.id.or_else(|| Some(origin.to_string()));
                Action::Add(NewTask { id, when: When::AtMs(time(task.when)), ..task }, origin)
            }
            Ok(RowRequest::Cancel(id)) => Action::Change { id, at_ms: None },
            Ok(RowRequest::Move(id, when)) => Action::Change { id, at_ms: Some(time(when)) },
            Err(error) => Action::Bad {
                id: origin.to_string(),
                header: record::header(&NewTask::raw("", Box::default()), origin, text.len(), Some(inserted_ms as f64)),
                text,
                error: format!("a row of the outbox was refused: {}", clip(&error.0, LONGEST_REASON)),
                due_ms: inserted_ms,
            },
        };
        Self { key, action }
    }

    /// The id of the task that it adds or changes.
    pub fn task_id(&self) -> Option<&str> {
        match &self.action {
            Action::Add(task, _) => task.id.as_deref(),
            Action::Change { id, .. } => Some(id),
            Action::Bad { .. } => None,
        }
    }

    pub(super) fn new_task(&self) -> Option<Prepared<'_>> {
        if let Action::Add(task, key) = &self.action { Some(Prepared::with_key(task, *key)) } else { None }
    }

    pub(super) fn is_change(&self) -> bool {
        matches!(self.action, Action::Change { .. })
    }

    fn size(&self) -> usize {
        match &self.action {
            Action::Add(task, _) => task.param.get().len(),
            Action::Change { .. } => 0,
            Action::Bad { text, .. } => text.len(),
        }
    }
}

/// Brings each cancel and move forward to just after the last row with its id. In a backlog an add may be overdue, and
/// its task would otherwise start while the rows in between are applied.
pub(super) fn changes_beside_their_tasks(rows: Vec<Row>) -> Vec<Row> {
    if !rows.iter().any(Row::is_change) {
        return rows;
    }
    let mut last_places = HashMap::new();
    let place = |(index, row)| match (Row::task_id(row), row.is_change()) {
        (Some(id), true) => *last_places.entry(id).or_insert(index),
        (Some(id), false) => *last_places.entry(id).insert_entry(index).get(),
        (None, _) => index,
    };
    let places: Vec<usize> = rows.iter().enumerate().map(place).collect();
    let mut placed: Vec<_> = places.into_iter().zip(rows).collect();
    placed.sort_by_key(|(place, _)| *place);
    placed.into_iter().map(|(_, row)| row).collect()
}

/// How many of the rows make one batch. It does not end between a task and the changes that follow it.
pub(super) fn batch_length(rows: &[Row]) -> usize {
    let length = crate::queue::batch_length(rows.iter().map(|row| (1, row.size())));
    let last_id = rows[..length].last().and_then(Row::task_id);
    length
        + rows[length..].iter().take(BATCH_TASKS).take_while(|row| row.is_change() && row.task_id() == last_id).count()
}

/// By id, the members of the producers' set that have it.
pub(super) type Members = HashMap<String, Vec<members::Found>>;

/// A row that is not an add, with the number of adds that come before it.
#[derive(Serialize)]
#[serde(untagged)]
pub(super) enum Other<'a> {
    Change {
        after: usize,
        id: &'a str,
        #[serde(skip_serializing_if = "Option::is_none")]
        at: Option<u64>,
        /// Its task is added by this batch, so no member need be looked for.
        follows_add: bool,
        members: Vec<members::Request<'a>>,
    },
    Bad {
        after: usize,
        id: &'a str,
        error: &'a str,
        due: u64,
        header: usize,
        text: usize,
    },
}

pub(super) fn others<'a>(batch: &'a [Row], members: Option<&'a Members>, call: &mut Call<'a>) -> Vec<Other<'a>> {
    let (mut others, mut after, mut last_added) = (Vec::new(), 0, None);
    for row in batch {
        match &row.action {
            Action::Add(task, _) => (after, last_added) = (after + 1, task.id.as_ref()),
            Action::Change { id, at_ms } => {
                let change = at_ms.map_or(MemberChange::Cancel, |ms| MemberChange::Move(When::AtMs(ms)));
                let found = members.and_then(|members| members.get(id)).into_iter().flatten();
                let members = found.map(|found| found.request(change, call)).collect();
                others.push(Other::Change { after, id, at: *at_ms, follows_add: last_added == Some(id), members });
            }
            Action::Bad { id, header, text, error, due_ms } => {
                call.executor("");
                let (header, text) = (call.bytes(header), call.bytes(text));
                others.push(Other::Bad { after, id, error, due: *due_ms, header, text });
            }
        }
    }
    others
}

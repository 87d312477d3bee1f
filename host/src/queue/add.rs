//! Adding tasks.

use serde::Serialize;

use super::script::{Call, Due, script};
use super::{BATCH_BYTES, BATCH_TASKS, Queue, Result, record};
use crate::task::{Key, NewTask, State};

/// What an add did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(tag = "outcome", content = "state", rename_all = "snake_case")]
pub enum Addition {
    Created,
    /// The task took the place of another with its id.
    Replaced,
    /// The task with its id is running. The new one takes its place when that attempt ends.
    Deferred,
    /// A task in this state has the id, and nothing changed.
    Exists(State),
}

/// The answer to an add.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Added {
    pub id: String,
    #[serde(flatten)]
    pub outcome: Addition,
    /// Of the new task, or for [`Addition::Exists`] of the one that has the id.
    pub due_ms: u64,
}

/// A task with its id and stored form.
pub(super) struct Prepared<'a> {
    pub task: &'a NewTask,
    pub id: String,
    head: Vec<u8>,
}

#[derive(Serialize)]
pub(super) struct Draft {
    head: usize,
    payload: usize,
    #[serde(flatten)]
    due: Due,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    replace: bool,
}

impl<'a> Prepared<'a> {
    pub fn new(task: &'a NewTask) -> Self {
        let key = Key::next();
        let id = task.id.clone().unwrap_or_else(|| key.to_string());
        Self { task, id, head: record::head(task, key, task.param.get().len(), None) }
    }

    pub fn draft<'call>(&'call self, call: &mut Call<'call>) -> Draft {
        call.executor(&self.task.executor);
        Draft {
            head: call.bytes(&self.head),
            payload: call.bytes(self.task.param.get().as_bytes()),
            due: self.task.when.into(),
            replace: self.task.replace,
        }
    }
}

#[derive(Serialize)]
struct Request<'a> {
    ids: Vec<&'a str>,
    tasks: Vec<Draft>,
}

impl Queue {
    /// Schedules a task. If its id is taken, the answer is [`Addition::Exists`] and nothing changes.
    pub async fn add(&self, task: NewTask) -> Result<Added> {
        Ok(self.add_all(&[task]).await?.remove(0))
    }

    /// Schedules tasks in order, and answers for each. If any is invalid, none is added.
    ///
    /// They travel in batches of 256, so after any other error the earlier ones may have been added. Give them
    /// ids to make a repeat safe.
    pub async fn add_all(&self, mut tasks: &[NewTask]) -> Result<Vec<Added>> {
        tasks.iter().try_for_each(NewTask::check)?;
        let mut answers = Vec::with_capacity(tasks.len());
        let receipts = Key::random();
        let mut next_batch = || {
            let batch = tasks.split_off(..batch_length(tasks.iter().map(|task| task.param.get().len())))?;
            Some(batch.iter().map(Prepared::new).collect::<Vec<_>>()).filter(|batch| !batch.is_empty())
        };
        let mut batch = next_batch();
        while let Some(this) = batch {
            // The next batch is made while Redis works on this one.
            let meanwhile = async {
                tokio::task::yield_now().await;
                next_batch()
            };
            let added;
            (added, batch) = tokio::join!(self.add_batch(this, receipts), meanwhile);
            answers.extend(added?);
        }
        Ok(answers)
    }

    async fn add_batch(&self, batch: Vec<Prepared<'_>>, receipts: Key) -> Result<Vec<Added>> {
        let mut call =
            script!(Grow, "add", ["record", "waiting", "life"]).with_receipt_at(receipts, Key::random()).durable();
        let request = Request {
            ids: batch.iter().map(|task| task.id.as_str()).collect(),
            tasks: batch.iter().map(|task| task.draft(&mut call)).collect(),
        };
        let (outcomes, due_times): (Vec<String>, Vec<u64>) = call.send(self, &request).await?;
        let answers = batch.into_iter().zip(outcomes).zip(due_times).map(|((task, outcome), due_ms)| {
            let outcome = match outcome.as_str() {
                "created" => Addition::Created,
                "replaced" => Addition::Replaced,
                "deferred" => Addition::Deferred,
                state => Addition::Exists(state.parse()?),
            };
            Ok(Added { id: task.id, outcome, due_ms })
        });
        answers.collect()
    }
}

/// How many items of these sizes make one batch: always one, if there is one.
pub(super) fn batch_length(sizes: impl Iterator<Item = usize>) -> usize {
    let mut bytes = 0;
    let has_room = |size: &usize| {
        bytes += size;
        bytes - size < BATCH_BYTES
    };
    sizes.take(BATCH_TASKS).take_while(has_room).count()
}

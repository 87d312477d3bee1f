//! Adding tasks.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use serde::Serialize;
use tokio::sync::{mpsc, oneshot};

use super::script::{Call, Due, script};
use super::{BATCH_TASKS, Error, Queue, Result, batch_length, record};
use crate::task::{Key, NewTask, State, When};

/// What an add did.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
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
#[cfg_attr(feature = "daemon", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Added {
    pub id: String,
    #[serde(flatten)]
    pub outcome: Addition,
    /// Of the new task, or for [`Addition::Exists`] of the one that has the id. If the history has dropped that one,
    /// it is when that one finished.
    pub due_ms: u64,
}

type SingleAdd = (NewTask, oneshot::Sender<Result<Added>>);

/// The way to the loop that sends single adds in batches, once there is one.
#[derive(Default)]
pub(super) struct SingleAdds(Mutex<Option<mpsc::UnboundedSender<SingleAdd>>>);

/// A task with its id and stored form.
pub(super) struct Prepared<'a> {
    pub task: &'a NewTask,
    pub id: String,
    /// With the `param`, unless that is large enough to be the blob.
    pub header: Vec<u8>,
    pub blob: &'a [u8],
}

impl<'a> Prepared<'a> {
    pub fn new(task: &'a NewTask) -> Self {
        Self::with_key(task, Key::next())
    }

    /// Tasks of a group that are due together run in the order of their keys.
    pub fn with_key(task: &'a NewTask, key: Key) -> Self {
        let param = task.param.get().as_bytes();
        let id = task.id.clone().unwrap_or_else(|| key.to_string());
        let (inline, blob) = param.split_at(if record::is_blob(param.len()) { 0 } else { param.len() });
        let mut header = record::header(task, key, param.len(), None);
        header.extend(inline);
        Self { task, id, header, blob }
    }
}

/// As `lua/modules/adding.lua` takes it. Indexes count from 1.
#[derive(Serialize)]
pub(super) struct Request<'a> {
    ids: Vec<&'a str>,
    times: Vec<u64>,
    delayed: Vec<usize>,
    chosen: Vec<usize>,
    replace: Vec<usize>,
    headers: usize,
    blobs: BTreeMap<usize, usize>,
}

impl<'a> Request<'a> {
    pub fn new(batch: &'a [Prepared<'a>], call: &mut Call<'a>) -> Self {
        batch.iter().for_each(|new| call.executor(&new.task.executor));
        let indexes = |has: fn(&Prepared) -> bool| (1..).zip(batch).filter(move |(_, new)| has(new));
        let time = |new: &Prepared| match Due::from(new.task.when) {
            Due::At(ms) | Due::Delay(ms) => ms,
        };
        Self {
            ids: batch.iter().map(|new| new.id.as_str()).collect(),
            times: batch.iter().map(time).collect(),
            delayed: indexes(|new| matches!(new.task.when, When::In(_))).map(|(index, _)| index).collect(),
            chosen: indexes(|new| new.task.id.is_some()).map(|(index, _)| index).collect(),
            replace: indexes(|new| new.task.replace).map(|(index, _)| index).collect(),
            headers: call.all_bytes(batch.iter().map(|new| new.header.as_slice())),
            blobs: indexes(|new| !new.blob.is_empty()).map(|(index, new)| (index, call.bytes(new.blob))).collect(),
        }
    }
}

impl Queue {
    /// Schedules a task. If its id is taken, the answer is [`Addition::Exists`] and nothing changes.
    ///
    /// Adds that are made at the same time travel together.
    pub async fn add(&self, task: NewTask) -> Result<Added> {
        task.check()?;
        let (answer, answered) = oneshot::channel();
        let sender = {
            let mut sender = self.single_adds.0.lock().unwrap();
            // The loop ends with its runtime, which this client may outlive.
            sender.take_if(|sender| sender.is_closed());
            sender.get_or_insert_with(|| self.start_batching()).clone()
        };
        _ = sender.send((task, answer));
        answered.await.unwrap_or_else(|_| {
            Err(Error::Unreachable { server: self.server(), cause: "the runtime shut down".into() })
        })
    }

    fn start_batching(&self) -> mpsc::UnboundedSender<SingleAdd> {
        let (sender, mut receiver) = mpsc::unbounded_channel::<SingleAdd>();
        // Without the sender, so that the loop ends when the last client is dropped.
        let (queue, receipts) = (Self { single_adds: Arc::default(), ..self.clone() }, Key::random());
        tokio::spawn(async move {
            let mut waiting = Vec::new();
            while !waiting.is_empty() || receiver.recv_many(&mut waiting, BATCH_TASKS).await > 0 {
                let length = batch_length(waiting.iter().map(|(task, _)| (1, task.param.get().len())));
                let (tasks, answers): (Vec<_>, Vec<_>) = waiting.drain(..length).unzip();
                match queue.add_batch(tasks.iter().map(Prepared::new).collect(), receipts).await {
                    Ok(added) => answers.into_iter().zip(added).for_each(|(answer, added)| _ = answer.send(Ok(added))),
                    Err(error) => {
                        // In an outage, those behind must not each wait it out in turn.
                        if matches!(error, Error::Unreachable { .. }) {
                            waiting.extend(std::iter::from_fn(|| receiver.try_recv().ok()));
                            waiting.drain(..).for_each(|(_, answer)| _ = answer.send(Err(error.clone())));
                        }
                        answers.into_iter().for_each(|answer| _ = answer.send(Err(error.clone())));
                    }
                }
            }
        });
        sender
    }

    /// Schedules tasks in order, and answers for each. If any is invalid, none is added.
    ///
    /// They travel in batches of 256, so after any other error the earlier ones may have been added. Give them
    /// ids to make a repeat safe.
    pub async fn add_all(&self, tasks: &[NewTask]) -> Result<Vec<Added>> {
        let mut answers = Vec::with_capacity(tasks.len());
        self.add_each(tasks, &mut answers).await.map(|()| answers)
    }

    /// After an error, `answers` has those of the batches that were added before it.
    pub(crate) async fn add_each(&self, mut tasks: &[NewTask], answers: &mut Vec<Added>) -> Result<()> {
        tasks.iter().try_for_each(NewTask::check)?;
        let receipts = Key::random();
        let mut next_batch = || {
            let batch = tasks.split_off(..batch_length(tasks.iter().map(|task| (1, task.param.get().len()))))?;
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
        Ok(())
    }

    async fn add_batch(&self, batch: Vec<Prepared<'_>>, receipts: Key) -> Result<Vec<Added>> {
        // A new task is stored alike in every format, so producers can be upgraded before their daemons.
        let only_creates = batch.iter().all(|new| !new.task.replace);
        let mut call =
            script!(Grow, "add").with_receipt_in(receipts, Key::random()).durable().in_any_format(only_creates);
        let request = Request::new(&batch, &mut call);
        let (due_times, others): (Vec<u64>, Vec<(usize, String)>) = call.send(self, &request).await?;
        let created = |(new, due_ms): (Prepared, u64)| Added { id: new.id, outcome: Addition::Created, due_ms };
        let mut answers: Vec<Added> = batch.into_iter().zip(due_times).map(created).collect();
        for (index, outcome) in others {
            answers[index - 1].outcome = match outcome.as_str() {
                "replaced" => Addition::Replaced,
                "deferred" => Addition::Deferred,
                state => Addition::Exists(state.parse()?),
            };
        }
        Ok(answers)
    }
}

//! The loop that asks Redis, in batches, whether attempts may commit their SQL.

use std::sync::Arc;

use tokio::sync::{mpsc, oneshot};

use super::lease::Lease;
use crate::queue::ending::Commit;
use crate::queue::settle::Rejection;
use crate::queue::{self, BATCH_TASKS, Queue, batch_length, persist};

pub(super) struct Request {
    pub lease: Arc<Lease>,
    /// Among the lease's tasks.
    pub index: usize,
    pub commit: Option<Arc<Commit>>,
    /// Gets `None` if the task is now marked as committing.
    pub answer: oneshot::Sender<Option<Rejection>>,
}

pub(super) async fn run(connection: Queue, mut inbox: mpsc::UnboundedReceiver<Request>) -> queue::Result<()> {
    let mut waiting: Vec<Request> = Vec::new();
    while !waiting.is_empty() || inbox.recv_many(&mut waiting, BATCH_TASKS).await > 0 {
        let weights = waiting.iter().map(|request| request.commit.as_ref().map_or((1, 0), |commit| commit.weight()));
        let batch: Vec<Request> = waiting.drain(..batch_length(weights)).collect();
        let tasks = batch.iter().map(|Request { lease, index, commit, .. }| queue::committing::Committing {
            executor: &lease.plugin.executor,
            owner: (&lease.tasks[*index].label.id, &lease.token),
            commit: commit.as_deref(),
        });
        let tasks: Vec<_> = tasks.collect();
        let answers = persist("mark tasks as committing", || connection.mark_commits(&tasks)).await?;
        batch.into_iter().zip(answers).for_each(|(request, answer)| _ = request.answer.send(answer));
    }
    Ok(())
}

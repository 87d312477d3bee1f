//! The loop that asks Redis, in batches, whether attempts may commit their SQL.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::lease::Lease;
use crate::queue::committing::Committing;
use crate::queue::ending::Commit;
use crate::queue::settle::Rejection;
use crate::queue::{self, Queue, batch_length, persist};

/// How long a batch may fill while tasks are queueing for a connection anyway.
const LINGER: Duration = Duration::from_millis(1);

struct Request {
    lease: Arc<Lease>,
    /// Among the lease's tasks.
    index: usize,
    commit: Option<Arc<Commit>>,
    answer: oneshot::Sender<Option<Rejection>>,
}

#[derive(Default)]
pub(super) struct Committer {
    batch: Mutex<Batch>,
    /// Notified at a batch's first request, and when it is ready. A wake-up for each request would cost more than a call.
    changed: Notify,
}

#[derive(Default)]
struct Batch {
    requests: Vec<Request>,
    is_ready: bool,
}

impl Committer {
    /// The answer is `None` if the task is now marked as committing.
    pub fn ask(
        &self,
        lease: &Arc<Lease>,
        index: usize,
        commit: Option<Arc<Commit>>,
    ) -> oneshot::Receiver<Option<Rejection>> {
        // A call costs Redis about as much as a transaction costs the database. So under load one waits for half of the
        // pool's attempts, while the other half keep the database busy.
        let pool = lease.plugin.policy.databases.iter().map(|database| database.size).min();
        let enough = pool.filter(|_| lease.runner.has_followers()).unwrap_or(0) / 2;
        let ((answer, answered), mut batch) = (oneshot::channel(), self.batch.lock().unwrap());
        batch.requests.push(Request { lease: lease.clone(), index, commit, answer });
        batch.is_ready |= batch.requests.len() >= enough;
        if batch.is_ready || batch.requests.len() == 1 {
            self.changed.notify_one();
        }
        answered
    }

    pub async fn run(&self, connection: Queue) -> queue::Result<()> {
        loop {
            self.wait_until(|batch| !batch.requests.is_empty()).await;
            _ = tokio::time::timeout(LINGER, self.wait_until(|batch| batch.is_ready)).await;
            let mut requests = std::mem::take(&mut *self.batch.lock().unwrap()).requests;
            while !requests.is_empty() {
                let weights =
                    requests.iter().map(|request| request.commit.as_ref().map_or((1, 0), |commit| commit.weight()));
                send(&connection, requests.drain(..batch_length(weights)).collect()).await?;
            }
        }
    }

    async fn wait_until(&self, holds: impl Fn(&Batch) -> bool) {
        while !holds(&self.batch.lock().unwrap()) {
            self.changed.notified().await;
        }
    }
}

async fn send(connection: &Queue, requests: Vec<Request>) -> queue::Result<()> {
    let tasks = requests.iter().map(|Request { lease, index, commit, .. }| Committing {
        executor: &lease.plugin.executor,
        owner: (&lease.tasks[*index].label.id, &lease.token),
        commit: commit.as_deref(),
    });
    let tasks: Vec<_> = tasks.collect();
    let answers = persist("mark tasks as committing", || connection.mark_commits(&tasks)).await?;
    requests.into_iter().zip(answers).for_each(|(request, answer)| _ = request.answer.send(answer));
    Ok(())
}

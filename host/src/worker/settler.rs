//! The loop that records how attempts ended, in batches that form under load and add no wait when idle.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use tokio::sync::{Mutex, mpsc};

use super::lease::Lease;
use super::{Worker, policy};
use crate::queue::settle::{Ending, Refusal, Settlement};
use crate::queue::{self, BATCH_TASKS, Queue, batch_length, persist};
use crate::sandbox::REASON_BYTES;
use crate::task::attempt::End;
use crate::task::text::printable;
use crate::task::{Key, State};

/// How long a batch may fill while tasks are queueing for the CPU anyway.
const LINGER: Duration = Duration::from_millis(4);

pub struct Ended {
    pub lease: Arc<Lease>,
    pub index: usize,
    pub history: policy::History,
    pub ending: Ending,
    /// The key under which the task holds a pass for its marker.
    pub pass: Option<Key>,
    /// More of its executor's tasks are waiting for the CPU.
    pub more_coming: bool,
}

impl Ended {
    fn id(&self) -> &str {
        &self.lease.tasks[self.index].id
    }
}

/// Has one call out at a time. All of a lease's tasks go through one, which can therefore tell which are its last.
pub(super) struct Settler {
    /// On the claims' connection the two would be answered together, and Redis would idle for each round trip.
    connection: Queue,
    pub ended: mpsc::UnboundedSender<Ended>,
    receiver: Mutex<mpsc::UnboundedReceiver<Ended>>,
}

impl Settler {
    pub fn new(queue: &Queue) -> Self {
        let (ended, receiver) = mpsc::unbounded_channel();
        Self { connection: queue.on_own_connection(None), ended, receiver: receiver.into() }
    }
}

impl Worker {
    pub async fn settle_forever(&self) -> queue::Result<()> {
        try_join_all(self.settlers.iter().map(|settler| self.run_settler(settler))).await.map(drop)
    }

    async fn run_settler(&self, Settler { connection, receiver, .. }: &Settler) -> queue::Result<()> {
        let mut receiver = receiver.lock().await;
        let mut line = VecDeque::new();
        loop {
            if line.is_empty() {
                line.extend(receiver.recv().await);
                // The attempts that freed these slots may be all that a claim waits for.
                self.runners.room_made.notify_waiters();
            }
            line.extend(std::iter::from_fn(|| receiver.try_recv().ok()));
            let linger_until = Instant::now() + LINGER;
            while line.len() < BATCH_TASKS / 2
                && line.iter().all(|ended| ended.more_coming)
                && Instant::now() < linger_until
            {
                // Until tokio's next millisecond.
                tokio::time::sleep(Duration::from_micros(1)).await;
                line.extend(std::iter::from_fn(|| receiver.try_recv().ok()));
            }

            let length = batch_length(line.iter().map(|ended| ended.ending.weight()));
            let batch = line.drain(..length).collect();
            line.extend(self.settle(connection, batch).await?);
        }
    }

    /// Returns the tasks that must be settled again, with another ending.
    async fn settle(&self, connection: &Queue, batch: Vec<Ended>) -> queue::Result<Vec<Ended>> {
        let request_id = Key::random();
        let settlements = by_claim(&batch);
        let send = || connection.settle(request_id, &settlements, self.settings.keep);
        let rejections = self.timed(persist("record outcomes", send)).await?;
        let rejections: HashMap<_, _> =
            rejections.iter().map(|rejection| ((&*rejection.token, &*rejection.id), rejection)).collect();

        let (mut again, mut passes) = (Vec::new(), Vec::new());
        let mut woken: Option<Arc<str>> = None;
        for mut ended in batch {
            let plugin = &ended.lease.plugin;
            match rejections.get(&(&*ended.lease.token, ended.id())) {
                None => {
                    self.log(&ended);
                    passes.extend(ended.pass.filter(|_| ended.ending.ran));
                }
                Some(rejection) if rejection.kind == Refusal::Lost => {
                    let (queue, executor, task) = (&*self.name, &*plugin.executor, ended.id());
                    tracing::warn!(
                        queue,
                        executor,
                        task,
                        "the lease was lost, so this attempt's outcome and effects are dropped"
                    );
                }
                Some(rejection) => {
                    let reason = plugin.policy.secrets.redact(rejection.reason.as_bytes(), REASON_BYTES);
                    let end =
                        if rejection.kind == Refusal::Conflict { End::Conflict(reason) } else { End::Trapped(reason) };
                    ended.ending = policy::decide(end, ended.history, &plugin.retries, rand::random());
                    again.push(ended);
                    continue;
                }
            }
            // Redis never announces room under a limit, and a group's next task only after a delay.
            let made_way = ended.ending.group.is_some()
                || ended.ending.conflict
                || ended.history.conflicts > 0
                || plugin.limits.concurrency.is_some();
            if made_way && woken.as_ref() != Some(&plugin.executor) {
                self.agenda.make_way(&plugin.executor);
                woken = Some(plugin.executor.clone());
            }
            self.let_go(&ended.lease);
        }
        self.runners.room_made.notify_waiters();
        if !passes.is_empty() {
            let markers = self.markers.clone();
            // A pass that stays behind lets no other task run, so a failure costs only its few bytes.
            tokio::spawn(async move { markers.release(&passes).await });
        }
        Ok(again)
    }

    fn let_go(&self, lease: &Lease) {
        self.held.fetch_sub(1, Relaxed);
        if lease.unsettled.fetch_sub(1, Relaxed) == 1 {
            let mut leases = self.leases.lock().unwrap();
            leases.remove(&lease.token);
            if leases.is_empty() {
                self.nothing_held.notify_one();
            }
        }
    }

    fn log(&self, ended: &Ended) {
        let (queue, executor, task, attempt) =
            (&*self.name, &*ended.lease.plugin.executor, ended.id(), ended.history.attempt);
        match (ended.ending.state, ended.ending.error.as_deref().map(printable)) {
            (State::Dead, Some(error)) => tracing::error!(queue, executor, task, attempt, "task dead: {error}"),
            (State::Cancelled, Some(reason)) => tracing::info!(queue, executor, task, "task cancelled: {reason}"),
            (_, Some(error)) => {
                let retry_in = ended.ending.delay.unwrap_or_default();
                tracing::warn!(queue, executor, task, attempt, ?retry_in, "attempt failed: {error}");
            }
            (state, None) => tracing::debug!(queue, executor, task, attempt, "task {state}"),
        }
    }
}

fn by_claim(batch: &[Ended]) -> Vec<Settlement<'_>> {
    let mut claims: Vec<(&Lease, Vec<(&str, &Ending)>)> = Vec::new();
    for ended in batch {
        let entry = (ended.id(), &ended.ending);
        match claims.iter_mut().rev().find(|(lease, _)| std::ptr::eq(*lease, &*ended.lease)) {
            Some((_, endings)) => endings.push(entry),
            None => claims.push((&ended.lease, vec![entry])),
        }
    }
    let settlements = claims.into_iter().map(|(lease, endings)| Settlement {
        executor: &lease.plugin.executor,
        token: &lease.token,
        last: lease.unsettled.load(Relaxed) == endings.len(),
        endings,
    });
    settlements.collect()
}

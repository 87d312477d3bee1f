//! The loop that records how attempts ended, in batches that form under load and add no wait when idle.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::admission::Ticket;
use super::lease::Lease;
use super::runner::Runners;
use super::scheduler::News;
use super::{Host, Worker, policy};
use crate::queue::claim::Label;
use crate::queue::ending::{Ending, Verdict};
use crate::queue::settle::{Refusal, Rejection, Settlement};
use crate::queue::{self, BATCH_TASKS, Queue, batch_length, persist};
use crate::sandbox::budget::Charge;
use crate::task::Key;
use crate::task::text::printable;

/// How long a batch may fill while tasks are queueing for the CPU anyway.
const LINGER: Duration = Duration::from_millis(4);
/// Endings that wait for a reserved key are sent again after this long, and `PAUSE_PER_DEFERRED` more for each of them.
/// That is ten times what each costs Redis, so they take a tenth of its time at most.
const LEAST_PAUSE: Duration = Duration::from_millis(5);
const PAUSE_PER_DEFERRED: Duration = Duration::from_micros(150);

pub(super) struct Ended {
    pub lease: Arc<Lease>,
    /// Among the lease's tasks.
    pub index: usize,
    /// The attempt's number, if the task got as far as running.
    pub attempt: Option<u32>,
    pub ending: Ending,
    pub ticket: Ticket,
    /// More of its executor's tasks are waiting for the CPU.
    pub has_followers: bool,
    /// One of its executor's slots, from when it first has to wait for a reserved key. So it holds back no other executor.
    pub slot: Option<Charge>,
}

impl Ended {
    pub fn unstarted(lease: Arc<Lease>, index: usize, ending: Ending) -> Self {
        Self { lease, index, attempt: None, ending, ticket: Ticket::default(), has_followers: false, slot: None }
    }

    pub fn send(self) {
        // The settler is gone only when the daemon is ending.
        _ = self.lease.clone().settler.send(self);
    }

    fn label(&self) -> &Label {
        &self.lease.tasks[self.index].label
    }
}

/// Has one call out at a time.
pub(super) struct Settler {
    worker: Arc<Worker>,
    runners: Arc<Runners>,
    /// On the claims' connection the two would be answered together, and Redis would idle for each round trip.
    connection: Queue,
    inbox: mpsc::UnboundedReceiver<Ended>,
    tell_claimer: mpsc::UnboundedSender<News>,
    pending: VecDeque<Ended>,
    /// Endings that wait for a reserved key.
    deferred: Vec<Ended>,
    resend_at: Instant,
}

impl Settler {
    pub fn new(
        worker: &Arc<Worker>,
        host: &Host,
        tell_claimer: mpsc::UnboundedSender<News>,
    ) -> (Self, mpsc::UnboundedSender<Ended>) {
        let (sender, inbox) = mpsc::unbounded_channel();
        let settler = Self {
            worker: worker.clone(),
            runners: host.runners.clone(),
            connection: worker.queue.on_own_connection(None),
            inbox,
            tell_claimer,
            pending: VecDeque::new(),
            deferred: Vec::new(),
            resend_at: Instant::now(),
        };
        (settler, sender)
    }

    pub async fn run(mut self) -> queue::Result<()> {
        loop {
            self.gather().await;
            let length = batch_length(self.pending.iter().map(|ended| ended.ending.weight()));
            let batch: Vec<Ended> = self.pending.drain(..length).collect();
            if !batch.is_empty() {
                self.settle(batch).await?;
            }
        }
    }

    async fn gather(&mut self) {
        if self.pending.is_empty() {
            tokio::select! {
                Some(ended) = self.inbox.recv() => self.pending.push_back(ended),
                () = tokio::time::sleep_until(self.resend_at), if !self.deferred.is_empty() => {}
                else => std::future::pending().await,
            }
            // The attempts that have ended may be all that a claim waits for.
            self.runners.room_made.notify_waiters();
        }
        if !self.deferred.is_empty() && Instant::now() >= self.resend_at {
            self.resend_at = Instant::now() + LEAST_PAUSE + PAUSE_PER_DEFERRED * self.deferred.len() as u32;
            self.pending.extend(self.deferred.drain(..));
        }
        let linger_until = Instant::now() + LINGER;
        loop {
            self.pending.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
            if self.pending.len() >= BATCH_TASKS / 2
                || !self.pending.iter().all(|ended| ended.has_followers)
                || Instant::now() >= linger_until
            {
                return;
            }
            // Until tokio's next millisecond.
            tokio::time::sleep(Duration::from_micros(1)).await;
        }
    }

    async fn settle(&mut self, batch: Vec<Ended>) -> queue::Result<()> {
        let (worker, request_id, settlements) =
            (self.worker.clone(), Key::random(), by_claim(&batch, self.worker.stopping.is_cancelled()));
        let sent = worker.health.note_call();
        let settled = persist("record outcomes", || self.connection.settle(request_id, &settlements)).await?;
        worker.health.note_answer(sent);
        if settled.needs_trimming {
            worker.history_overflows.notify_one();
        }
        let rejections: HashMap<_, _> =
            settled.rejections.iter().map(|rejection| ((&*rejection.token, &*rejection.id), rejection)).collect();

        let (mut tickets, mut told) = (Vec::new(), None);
        for ended in batch {
            match rejections.get(&(&*ended.lease.token, &*ended.label().id)).copied() {
                None => {
                    self.log_retry(&ended);
                    tickets.extend(matches!(ended.ending, Ending::Ran { .. }).then_some(ended.ticket));
                }
                Some(Rejection { kind: Refusal::Lost, .. }) => self.log_loss(&ended),
                Some(rejection) => {
                    self.send_again(ended, rejection);
                    continue;
                }
            }
            let Lease { plugin, unstarted, .. } = &*ended.lease;
            if plugin.limits.concurrency.is_some()
                && told.replace(plugin.executor.clone()).as_ref() != Some(&plugin.executor)
            {
                _ = self.tell_claimer.send(News::RoomMade(plugin.executor.clone()));
            }
            if ended.attempt.is_none() {
                unstarted.fetch_sub(1, SeqCst);
            }
            worker.leases.note_settled(&ended.lease);
        }
        self.runners.room_made.notify_waiters();
        worker.admission.give_back(tickets.into_iter());
        Ok(())
    }

    /// For an attempt whose effects Redis did not take.
    fn send_again(&mut self, mut ended: Ended, rejection: &Rejection) {
        let (Lease { plugin, runner, .. }, &Ending::Ran { started_ms, sql, .. }) = (&*ended.lease, &ended.ending)
        else {
            unreachable!("only an attempt that ran has effects");
        };
        if rejection.kind == Refusal::Reserved {
            ended.slot.get_or_insert_with(|| runner.share.occupy_slot());
            return self.deferred.push(ended);
        }
        let end = policy::rejected(rejection, &plugin.policy.secrets);
        let ran = policy::Ran { started_ms, number: ended.attempt.unwrap_or(1), sql, ..policy::Ran::default() };
        ended.ending = policy::decide(end, ran, &plugin.retries, rand::random());
        self.pending.push_back(ended);
    }

    /// A task that finishes is logged from its finish event.
    fn log_retry(&self, ended: &Ended) {
        let (queue, executor, task) = (&*self.worker.name, &*ended.lease.plugin.executor, &*ended.label().id);
        let attempt = ended.attempt;
        match &ended.ending {
            Ending::Ran { verdict: Verdict::Retry { failure, delay: retry_in }, .. } => {
                tracing::warn!(
                    queue,
                    executor,
                    task,
                    attempt,
                    ?retry_in,
                    "attempt failed: {}",
                    printable(&failure.error)
                );
            }
            Ending::Ran { verdict: Verdict::CutShort { cause, delay: retry_in }, .. } => {
                tracing::warn!(queue, executor, task, ?retry_in, "attempt cut short: {}", printable(cause));
            }
            Ending::Ran { verdict: Verdict::Postponed { .. } | Verdict::Conflict { .. }, .. }
            | Ending::HandedBack { .. } => {
                tracing::debug!(queue, executor, task, attempt, "task scheduled");
            }
            _ => {}
        }
    }

    fn log_loss(&self, ended: &Ended) {
        let (queue, executor, task) = (&*self.worker.name, &*ended.lease.plugin.executor, &*ended.label().id);
        tracing::warn!(queue, executor, task, "the lease was lost, so this attempt's outcome and effects are dropped");
    }
}

fn by_claim(batch: &[Ended], cannot_wait: bool) -> Vec<Settlement<'_>> {
    let mut claims: Vec<(&Lease, Vec<(&Label, &Ending)>)> = Vec::new();
    for ended in batch {
        let entry = (ended.label(), &ended.ending);
        match claims.iter_mut().rev().find(|(lease, _)| std::ptr::eq(*lease, &*ended.lease)) {
            Some((_, endings)) => endings.push(entry),
            None => claims.push((&ended.lease, vec![entry])),
        }
    }
    let settlements = claims.into_iter().map(|(lease, endings)| Settlement {
        executor: &lease.plugin.executor,
        token: &lease.token,
        claimed: lease.tasks.len(),
        cannot_wait,
        endings,
    });
    settlements.collect()
}

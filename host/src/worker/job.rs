//! A claimed task on its way to a guest: whether it may still start, and running it.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::admission::Ticket;
use super::lease::Lease;
use super::settler::Ended;
use super::sql_commit::{Conclusion, Running};
use super::{policy, trace};
use crate::database::Transactions;
use crate::queue::claim::Opened;
use crate::queue::ending::Ending;
use crate::queue::{Queue, persist};
use crate::sandbox::budget::Charge;
use crate::sandbox::{self, Report, Sandbox, StateReader};
use crate::task::attempt::End;

pub(super) struct Job {
    pub lease: Arc<Lease>,
    /// Among the lease's tasks.
    pub index: usize,
    pub opened: Opened,
    pub ticket: Ticket,
    pub charge: Charge,
    /// It gets these as it leaves the run queue.
    pub transactions: Transactions,
}

const NO_DATABASE: &str = "its SQL may have committed, and the manifest no longer has a writable database in which to find \
                           out: restore that, and retry the task";

impl Job {
    pub fn id(&self) -> &str {
        &self.lease.tasks[self.index].label.id
    }

    /// How it ends without starting, if it may no longer start at this moment.
    pub fn refusal(&self, now: Instant) -> Option<Ending> {
        let lease = &self.lease;
        let now_ms = lease.worker.clock.us_at(now) / 1000;
        if self.opened.expires_ms.is_some_and(|last_ms| now_ms > last_ms) {
            return Some(Ending::Expired);
        }
        let is_too_late = lease.start_by.is_some_and(|(start_by_ms, _)| now_ms >= start_by_ms);
        let is_stopped = lease.is_recalled.load(SeqCst) || lease.tasks[self.index].stop.reason().is_some();
        if let Some((start_by_ms, extra_ms)) = lease.start_by {
            lease.runner.pace.note_start_delay((now_ms + extra_ms + 1).saturating_sub(start_by_ms));
        }
        (is_too_late || is_stopped).then_some(Ending::HandedBack { delay: None })
    }

    /// Takes a connection to each of its databases. False if it must wait for one.
    pub fn connect(&mut self) -> bool {
        Transactions::try_take(&self.lease.plugin.policy.databases).map(|taken| self.transactions = taken).is_some()
    }

    pub fn end_unstarted(self, ending: Ending) {
        Ended::unstarted(self.lease, self.index, ending).send();
    }

    /// Enters the guest at its first poll. `waiting_for_cpu` counts the guests of the calling loop.
    pub async fn run(self, sandbox: &Sandbox, began: Instant, waiting_for_cpu: Arc<AtomicUsize>) {
        if self.opened.is_in_doubt {
            return Box::pin(self.resolve()).await;
        }
        let Self { lease, index, opened, ticket, charge, transactions } = self;
        let Opened { mut attempt, reserves_state, generation, cuts, .. } = opened;
        let (worker, plugin, number) = (&lease.worker, &lease.plugin, attempt.number);
        let running = Running { lease: &lease, index, key: attempt.key, generation };
        let started_us = worker.clock.us_at(began);
        let lateness = Duration::from_micros(started_us.saturating_sub(attempt.due_ms * 1000));
        let span = trace::begin(&mut attempt);

        let context = sandbox::Context {
            stop: lease.tasks[index].stop.clone(),
            charge,
            state: Arc::new(StateOfAttempt { lease: lease.clone(), index, reserves: reserves_state }),
            transactions,
            waiting_for_cpu,
            now_ms: started_us / 1000,
        };
        // A guest that finds a bug in the host must harm only its own task.
        let report = AssertUnwindSafe(plugin.run(sandbox, attempt, context)).catch_unwind().await;
        let Report { end, effects, transactions, logs, .. } =
            report.unwrap_or_else(|_| Report::of(End::Trapped("the daemon panicked while it ran the guest".into())));
        let Conclusion { end, commit, sql } = running.conclude(end, effects, transactions).await;
        lease.runner.metrics.attempt(&end, lateness, began.elapsed());
        trace::end(span, &end);

        let ran = policy::Ran { started_ms: started_us / 1000, number, cuts, logs, commit, sql };
        let ending = policy::decide(end, ran, &plugin.retries, rand::random());
        let has_followers = lease.runner.has_followers();
        Ended { lease, index, attempt: Some(number), ending, ticket, has_followers, slot: None }.send();
    }

    /// Finds out whether an earlier attempt has committed, in place of making another.
    async fn resolve(mut self) {
        let Some(mut transaction) = self.transactions.take_writable() else {
            // The runner counts it as started.
            self.lease.unstarted.fetch_add(1, SeqCst);
            return self.end_unstarted(Ending::Unrunnable(NO_DATABASE.into()));
        };
        let Self { lease, index, opened: Opened { attempt, generation, cuts, .. }, ticket, .. } = self;
        let running = Running { lease: &lease, index, key: attempt.key, generation };
        let Conclusion { end, commit, sql } = running.resolve(&mut transaction).await;
        let (started_ms, number) = (lease.worker.clock.now_ms(), attempt.number);
        let ran = policy::Ran { started_ms, number, cuts, logs: Vec::new(), commit, sql };
        let ending = policy::decide(end, ran, &lease.plugin.retries, rand::random());
        Ended { lease, index, attempt: Some(number), ending, ticket, has_followers: false, slot: None }.send();
    }
}

struct StateOfAttempt {
    lease: Arc<Lease>,
    index: usize,
    reserves: bool,
}

impl StateReader for StateOfAttempt {
    /// It waits out any trouble with Redis, which is not the task's fault.
    fn read<'a>(&'a self, executor: &'a str, key: &'a str) -> sandbox::StateRead<'a> {
        let Lease { worker, token, tasks, .. } = &*self.lease;
        let owner = self.reserves.then(|| (&*tasks[self.index].label.id, &**token));
        let read = persist("read state", move || worker.guests_queue.read_state(executor, key, owner));
        read.map(|value| value.map_err(|error| error.to_string())).boxed()
    }
}

/// A queue's state as it is, for a trial run.
impl StateReader for Queue {
    fn read<'a>(&'a self, executor: &'a str, key: &'a str) -> sandbox::StateRead<'a> {
        self.read_state(executor, key, None).map(|value| value.map_err(|error| error.to_string())).boxed()
    }
}

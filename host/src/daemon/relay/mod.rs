//! The outbox's relay for one queue. Of the daemons with `--outbox`, the one that holds the lease moves rows.
//!
//! The lease only saves work. What keeps a row from being applied twice is the check in `relay_rows.lua`.

mod clocks;
mod pump;

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::database::outbox::{Count, Floor, Outbox};
use crate::database::{self, Address};
use crate::queue::outbox::{Backlog, Lease, LeaseChange, Report};
use crate::queue::{self, Queue, persist};
use crate::task::Key;
use crate::task::text::{clip, printable};
use crate::worker::metrics::OutboxMetrics;

/// A takeover is safe at any moment, and costs only a read of the remembered keys, so it need not wait for `--lease`.
const LONGEST_LEASE: Duration = Duration::from_secs(3);
const RENEWALS_IN_A_LEASE: u32 = 3;
const TRIES_IN_A_LEASE: u32 = 6;
/// Longer than the others wait between tries, so that one of them that can reach the database gets the lease.
const AFTER_FAILURE: Duration = Duration::from_secs(1);
/// Counting reads the whole table, so it gets a hundredth of the time, within these bounds.
const COUNT_EVERY: (Duration, Duration) = (Duration::from_secs(2), Duration::from_secs(15));
/// Another queue's rows that are this old are taken to have no relay.
pub const STRANDED_AFTER_MS: u64 = 60_000;
const MOST_STRANDED_QUEUES: usize = 20;

pub(super) struct Relay {
    queue: Queue,
    address: Address,
    daemon: String,
    /// The daemon's queues, in the order in which they were given.
    served: Vec<String>,
    lease: Duration,
    /// A new one for each turn with the lease.
    token: Mutex<Key>,
    metrics: OutboxMetrics,
    /// What the next renewal tells Redis, and what hurries that along.
    report: Mutex<Report>,
    has_news: Notify,
    waiting: Mutex<Waiting>,
}

/// Why rows wait, as it was last logged.
#[derive(Default)]
struct Waiting {
    reason: Option<String>,
    /// Whether Redis has been told in this turn with the lease.
    is_reported: bool,
}

/// Why a daemon no longer relays.
#[derive(Debug, thiserror::Error)]
enum Stop {
    #[error("another daemon has the lease")]
    Lost,
    #[error("the database cannot be used: {0}")]
    Database(#[from] database::Error),
    #[error(transparent)]
    Redis(#[from] queue::Error),
}

impl Relay {
    pub fn new(queue: &Queue, address: &Address, daemon: &str, served: Vec<String>, lease: Duration) -> Self {
        Self {
            // A page of rows must not queue ahead of claims and renewals.
            queue: queue.on_own_connection(None),
            address: address.clone(),
            daemon: daemon.into(),
            served,
            lease: lease.min(LONGEST_LEASE),
            token: Key::random().into(),
            metrics: OutboxMetrics::new(queue.name()),
            report: Mutex::default(),
            has_news: Notify::new(),
            waiting: Mutex::default(),
        }
    }

    pub async fn run(self: Arc<Self>) -> queue::Result<()> {
        loop {
            let token = Key::random();
            *self.token.lock().unwrap() = token;
            let lease = self.wait_for_lease(token).await?;
            *self.report.lock().unwrap() = Report::default();
            self.waiting.lock().unwrap().is_reported = false;
            let floor = Floor::default();
            let Err(stop) = tokio::select! {
                stopped = pump::Pump::run(&self, &lease, floor.clone()) => stopped,
                stopped = self.renew(token) => stopped,
                never = self.count(&floor) => Ok(never),
            };
            let failed = !matches!(stop, Stop::Lost);
            if failed {
                self.note_waiting(Some(stop.to_string()));
            }
            self.give_up().await;
            tokio::time::sleep(if failed { AFTER_FAILURE } else { Duration::ZERO }).await;
        }
    }

    /// Lets another daemon take over at once. Failing to is harmless: the lease runs out.
    pub async fn give_up(&self) {
        let (token, report) = (*self.token.lock().unwrap(), std::mem::take(&mut *self.report.lock().unwrap()));
        _ = self.queue.change_relay_lease(token, LeaseChange::GiveUp, &report).await;
    }

    async fn wait_for_lease(&self, token: Key) -> queue::Result<Lease> {
        let (queue, own) = (self.queue.name(), self.address.to_string());
        let report = Report { daemon: Some(self.daemon.clone()), database: Some(own.clone()), ..Report::default() };
        let mut has_warned = false;
        loop {
            let take = || self.queue.change_relay_lease(token, LeaseChange::Take(self.lease), &report);
            let lease = persist("take the outbox's lease", take).await?;
            if lease.is_held {
                tracing::debug!(queue, database = own, "has the outbox's lease");
                return Ok(lease);
            } else if lease.database != own && !std::mem::replace(&mut has_warned, true) {
                let other = printable(&lease.database);
                tracing::warn!(queue, "another daemon relays {other}, so {own} is not read: a queue has one outbox");
            }
            tokio::time::sleep(self.lease / TRIES_IN_A_LEASE).await;
        }
    }

    async fn renew(&self, token: Key) -> Result<Infallible, Stop> {
        loop {
            _ = tokio::time::timeout(self.lease / RENEWALS_IN_A_LEASE, self.has_news.notified()).await;
            let report = std::mem::take(&mut *self.report.lock().unwrap());
            if !self.queue.change_relay_lease(token, LeaseChange::Renew(self.lease), &report).await?.is_held {
                return Err(Stop::Lost);
            }
        }
    }

    /// On a connection of its own, so that a long count holds up no row. The pump reports a database that fails.
    async fn count(&self, floor: &Floor) -> Infallible {
        let (mut outbox, mut stranded) = (None, Vec::new());
        loop {
            if outbox.is_none() {
                outbox = Outbox::open(&self.address).await.ok();
            }
            let (began, floor_id) = (Instant::now(), floor.id());
            if let Some(mut open) = outbox.take()
                && let Ok(counts) = open.count().await
            {
                outbox = Some(open);
                let mut own = counts.iter().filter(|count| count.queue == self.queue.name());
                floor.note_count(began.elapsed(), own.any(|count| count.first_id < floor_id));
                let backlog = backlog(self.queue.name(), &counts);
                for other in backlog.stranded.keys().filter(|other| !stranded.contains(*other)) {
                    let queue = self.queue.name();
                    tracing::warn!(queue, "rows of the outbox for the queue {other:?} have waited for over a minute");
                }
                stranded = backlog.stranded.keys().cloned().collect();
                self.report.lock().unwrap().backlog = Some(backlog);
                self.has_news.notify_one();
            }
            tokio::time::sleep((began.elapsed() * 100).clamp(COUNT_EVERY.0, COUNT_EVERY.1)).await;
        }
    }

    /// Logs each reason when it begins, and has it shown in `stats`.
    fn note_waiting(&self, reason: Option<String>) {
        let (mut last, queue) = (self.waiting.lock().unwrap(), self.queue.name());
        if last.reason != reason {
            match &reason {
                Some(reason) => tracing::warn!(queue, "the outbox's rows wait: {}", printable(reason)),
                None => tracing::info!(queue, "the outbox's rows flow again"),
            }
        } else if last.is_reported {
            return;
        }
        self.report.lock().unwrap().waiting = Some(reason.clone().unwrap_or_default());
        *last = Waiting { reason, is_reported: true };
        self.has_news.notify_one();
    }

    fn note_default_queue(&self, default_queue: &str) {
        let (queue, database) = (self.queue.name(), self.address.to_string());
        tracing::info!(queue, database, default_queue, "relaying the outbox");
        if queue == self.served[0] && !self.served.iter().any(|served| served == default_queue) {
            tracing::warn!(
                queue,
                "rows that name no queue are left for {default_queue:?}, as the table ondue_outbox_default says"
            );
        }
    }
}

fn backlog(queue: &str, counts: &[Count]) -> Backlog {
    let mut backlog = Backlog::default();
    for count in counts {
        if count.queue == queue {
            (backlog.rows, backlog.lag_ms) = (backlog.rows + count.rows, backlog.lag_ms.max(count.oldest_ms));
        } else if count.oldest_ms > STRANDED_AFTER_MS && backlog.stranded.len() < MOST_STRANDED_QUEUES {
            *backlog.stranded.entry(clip(&count.queue, crate::task::MAX_ID_BYTES).into()).or_default() += count.rows;
        }
    }
    backlog
}

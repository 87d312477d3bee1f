//! Serving one queue. Each loop is a struct that owns its state, in a file named for it:
//!
//! ```text
//! watcher --> intake                          renewer, recaller
//!    \           \                                   |
//!     `-----> claimer --> admission --> runner --> settler
//!                                        |
//!                                    committer
//! ```

pub mod admission;
mod claimer;
mod committer;
mod finish_log;
mod health;
mod intake;
mod job;
mod lease;
pub mod metrics;
mod pace;
pub mod policy;
mod recaller;
mod renewer;
pub mod runner;
mod scheduler;
mod settler;
mod sql_commit;
pub mod trace;
mod watcher;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use crate::clock::{Clock, WakeUp};
use crate::queue::daemons::Presence;
use crate::queue::events::Events;
use crate::queue::holds::{Holds, Scope};
use crate::queue::{self, Queue};
use crate::registry::Plugins;
use crate::task::attempt::Interruption;
use crate::task::report::Waiting;
use admission::Admission;
use health::Health;
use lease::Leases;
use runner::Runners;
use scheduler::News;

#[derive(Clone, Copy)]
pub struct Settings {
    pub lease: Duration,
    pub admission: admission::Settings,
    /// How many the daemon serves. A claim sets aside only its part of the room, in case its server hangs.
    pub queues: usize,
}

/// What the daemon's workers share.
#[derive(Clone)]
pub struct Host {
    pub runners: Arc<Runners>,
    pub plugins: watch::Receiver<Arc<Plugins>>,
    /// From then on nothing is claimed, and what has not started is handed back.
    pub stopping: CancellationToken,
}

/// What one queue's loops, and the guests that run its tasks, have in common.
pub struct Worker {
    pub queue: Queue,
    pub clock: Clock,
    /// When a cron is next due.
    pub crons: WakeUp,
    /// Notified when the history has outgrown its limits.
    pub history_overflows: Notify,
    /// The version of the holds under which nothing is left to hand back.
    pub obeyed_holds: watch::Sender<u64>,
    name: Arc<str>,
    /// For calls from the guests' threads, which must not queue ahead of claims and renewals.
    guests_queue: Queue,
    admission: Admission,
    committer: committer::Committer,
    holds: watch::Sender<Holds>,
    leases: Leases,
    health: Health,
    /// The executors whose due tasks there is no room for.
    shortages: Mutex<BTreeMap<Arc<str>, Waiting>>,
    stopping: CancellationToken,
}

impl Worker {
    /// Adds its loops to the set. None ends, unless with an error.
    pub fn start(
        queue: &Queue,
        now_ms: u64,
        settings: Settings,
        host: &Host,
        loops: &mut JoinSet<queue::Result<()>>,
    ) -> Arc<Self> {
        let (tell_claimer, news) = mpsc::unbounded_channel();
        let (name, tell) = (Arc::<str>::from(queue.name()), tell_claimer.clone());
        let queue = queue.clone().observed(finish_log::interest(), move |Events { finished, due }| {
            finished.iter().for_each(|finished| finish_log::log(&name, finished));
            if !due.is_empty() {
                _ = tell.send(News::Due(due.into_iter().map(|due| (due.executor, due.at_ms)).collect()));
            }
        });
        let guests_queue = queue.on_own_connection(None);
        let worker = Arc::new(Self {
            committer: committer::Committer::default(),
            name: queue.name().into(),
            admission: Admission::new(&guests_queue, settings.admission),
            guests_queue,
            queue,
            clock: Clock::new(now_ms),
            crons: WakeUp::default(),
            history_overflows: Notify::new(),
            obeyed_holds: watch::Sender::default(),
            holds: watch::Sender::default(),
            leases: Leases::default(),
            health: Health::default(),
            shortages: Mutex::default(),
            stopping: host.stopping.clone(),
        });

        let settlers = std::array::from_fn(|_| {
            let (settler, inbox) = settler::Settler::new(&worker, host, tell_claimer.clone());
            loops.spawn(settler.run());
            inbox
        });
        let members_due = Arc::new(WakeUp::default());
        let (deliver, deliveries) = mpsc::channel(1);
        loops.spawn(claimer::Claimer::new(&worker, host, settings, settlers).run(news, deliveries));
        loops.spawn(intake::Intake::new(&worker, members_due.clone(), deliver).run());
        loops.spawn(watcher::Watcher::new(&worker, host, tell_claimer, members_due).run());
        loops.spawn(renewer::Renewer::new(&worker, settings.lease).run());
        let (own, connection) = (worker.clone(), worker.queue.on_own_connection(None));
        loops.spawn(async move { own.committer.run(connection).await });
        loops.spawn(recaller::Recaller::new(&worker).run());
        worker
    }

    /// Stops every guest.
    pub fn interrupt(&self, reason: Interruption) {
        self.leases.all().iter().for_each(|lease| lease.stop_all(reason));
    }

    /// For a daemon that is stopping: waits until every claim has been answered and every task settled.
    pub async fn drained(&self) {
        while self.health.oldest_call().is_some() || !self.leases.is_empty() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    }

    /// How long it has been kept from claiming or settling.
    pub fn stalled_for(&self) -> Duration {
        self.health.stalled_for()
    }

    pub fn presence(&self) -> Presence {
        let shortages = self.shortages.lock().unwrap();
        let shortages = shortages.iter().map(|(executor, lack)| (executor.to_string(), *lack)).collect();
        Presence { holds_version: *self.obeyed_holds.borrow(), shortages }
    }

    fn is_held(&self, scope: Scope) -> bool {
        self.stopping.is_cancelled() || self.holds.borrow().on(scope, self.clock.now_ms()).is_some()
    }
}

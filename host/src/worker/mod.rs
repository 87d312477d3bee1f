//! Serving one queue: take a slot, claim a task, run it, settle it, and keep its lease meanwhile.

mod agenda;
mod claimer;
mod intake;
mod lease;
mod markers;
pub mod metrics;
mod offer;
pub mod policy;
pub mod runner;
mod settler;
pub mod trace;

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tokio::sync::{Notify, watch};

use crate::clock::Clock;
use crate::queue::Queue;
use crate::queue::markers::{self as stored_markers, Markers};
use crate::queue::upkeep::Keep;
use crate::registry::Plugins;
use crate::sandbox::StateReader;
use crate::task::attempt::Interruption;
use agenda::Agenda;
use lease::Lease;
use runner::Runners;
use settler::Settler;

/// Of claims, and of settlements.
const MOST_CALLS_AT_ONCE: usize = 2;
/// From this round trip on, Redis would idle for much of a drain if each call waited for the one before. When it is
/// nearer, a second call only makes other executors' claims wait.
const FAR: Duration = Duration::from_micros(400);

#[derive(Clone, Copy)]
pub struct Settings {
    pub lease: Duration,
    pub keep: Keep,
    pub markers: stored_markers::Mode,
    /// How many the daemon serves. A claim sets aside only its part of the room, in case its server hangs.
    pub queues: usize,
}

pub struct Worker {
    pub queue: Queue,
    pub clock: Clock,
    pub agenda: Agenda,
    name: Arc<str>,
    settings: Settings,
    runners: Arc<Runners>,
    plugins: watch::Receiver<Arc<Plugins>>,
    markers: Markers,
    state: StateReader,
    /// By token.
    leases: Mutex<HashMap<Arc<str>, Arc<Lease>>>,
    /// Tasks that have been claimed and not yet settled.
    held: AtomicUsize,
    nothing_held: Notify,
    settlers: [Settler; MOST_CALLS_AT_ONCE],
    /// Counts the leases, which take turns among the settlers.
    leases_held: AtomicUsize,
    /// When the claims and settlements that Redis has not yet answered were sent.
    unanswered: Mutex<Vec<Instant>>,
}

impl Worker {
    pub fn new(
        queue: Queue,
        now_ms: u64,
        settings: Settings,
        runners: Arc<Runners>,
        plugins: watch::Receiver<Arc<Plugins>>,
    ) -> Arc<Self> {
        // Guests' reads must not queue ahead of renewals.
        let state = state_reader(queue.on_own_connection(None));
        Arc::new(Self {
            name: queue.name().into(),
            markers: Markers::new(&queue, settings.markers),
            settlers: std::array::from_fn(|_| Settler::new(&queue)),
            queue,
            clock: Clock::new(now_ms),
            agenda: Agenda::default(),
            settings,
            runners,
            plugins,
            state,
            leases: Mutex::default(),
            held: AtomicUsize::new(0),
            nothing_held: Notify::new(),
            leases_held: AtomicUsize::new(0),
            unanswered: Mutex::default(),
        })
    }

    /// Stops the guests of cancelled tasks, given as ids and tokens.
    pub fn stop_cancelled(&self, stops: &[(String, String)]) {
        let leases = self.leases.lock().unwrap();
        for (id, token) in stops {
            let tasks = leases.get(token.as_str()).into_iter().flat_map(|lease| &lease.tasks);
            tasks.filter(|task| *task.id == **id).for_each(|task| task.stop.request(Interruption::Cancelled));
        }
    }

    pub fn stop_all(&self, reason: Interruption) {
        self.leases.lock().unwrap().values().for_each(|lease| lease.stop_all(reason));
    }

    /// Waits until every claimed task has been settled.
    pub async fn drained(&self) {
        while !self.leases.lock().unwrap().is_empty() {
            self.nothing_held.notified().await;
        }
    }

    /// How long a claim or a settlement has gone without an answer.
    pub fn stalled_for(&self) -> Duration {
        self.unanswered.lock().unwrap().iter().map(Instant::elapsed).max().unwrap_or_default()
    }

    async fn timed<T>(&self, call: impl Future<Output = T>) -> T {
        let sent = Instant::now();
        self.unanswered.lock().unwrap().push(sent);
        let answer = call.await;
        self.unanswered.lock().unwrap().extract_if(.., |other| *other == sent).next();
        answer
    }

    fn calls_at_once(&self) -> usize {
        if self.clock.quickest_round_trip() < FAR { 1 } else { MOST_CALLS_AT_ONCE }
    }
}

pub fn state_reader(queue: Queue) -> StateReader {
    Arc::new(move |executor, key| {
        let queue = queue.clone();
        Box::pin(async move { queue.read_state(&executor, &key).await.map_err(|error| error.to_string()) })
    })
}

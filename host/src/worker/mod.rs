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

use tokio::sync::{Notify, mpsc, watch};

use crate::clock::Clock;
use crate::queue::markers::{self as stored_markers, Markers};
use crate::queue::upkeep::Keep;
use crate::queue::{self, Queue};
use crate::registry::Plugins;
use crate::sandbox::StateReader;
use crate::task::attempt::Interruption;
use agenda::Agenda;
use lease::Lease;
use runner::Runners;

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
    ended: mpsc::UnboundedSender<settler::Ended>,
    ended_receiver: tokio::sync::Mutex<mpsc::UnboundedReceiver<settler::Ended>>,
    /// When the claim and the settlement that Redis has not yet answered were sent.
    unanswered: Mutex<[Option<Instant>; 2]>,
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
        let (ended, ended_receiver) = mpsc::unbounded_channel();
        Arc::new(Self {
            name: queue.name().into(),
            markers: Markers::new(&queue, settings.markers),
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
            ended,
            ended_receiver: ended_receiver.into(),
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
        self.unanswered.lock().unwrap().iter().flatten().map(Instant::elapsed).max().unwrap_or_default()
    }

    async fn timed<T>(&self, which: Call, call: impl Future<Output = queue::Result<T>>) -> queue::Result<T> {
        self.unanswered.lock().unwrap()[which as usize] = Some(Instant::now());
        let answer = call.await;
        self.unanswered.lock().unwrap()[which as usize] = None;
        answer
    }
}

pub fn state_reader(queue: Queue) -> StateReader {
    Arc::new(move |executor, key| {
        let queue = queue.clone();
        Box::pin(async move { queue.read_state(&executor, &key).await.map_err(|error| error.to_string()) })
    })
}

#[derive(Clone, Copy)]
enum Call {
    Claim,
    Settle,
}

//! The loop that tells a queue that this daemon lives: what it has loaded, what it wants kept, and what it is short of.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use crate::queue::daemons::{Heartbeat, Presence, Retention};
use crate::queue::{self, Queue, persist};
use crate::registry::Plugins;
use crate::task::Key;
use crate::task::report::{Daemon, Waiting};
use crate::worker::Worker;

/// A daemon may miss two beats, and be a second late with the third.
const BEAT_EVERY: Duration = Duration::from_secs(2);
const LIVE_FOR: Duration = Duration::from_secs(7);
/// Shortages come and go with every claim, so they are sampled.
const SAMPLE_EVERY: Duration = Duration::from_millis(250);
const WARN_EVERY: Duration = Duration::from_secs(60);

/// This process, without its plugins.
pub(super) fn identity() -> Daemon {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let pid = std::process::id();
    Daemon {
        // Containers share host names and process ids.
        id: format!("{host}-{pid}-{}", &Key::random().to_string()[..4]),
        host,
        pid,
        version: env!("CARGO_PKG_VERSION").into(),
        started_ms: crate::task::time::local_ms(),
        plugins: Vec::new(),
    }
}

pub(super) struct Heart {
    queue: Queue,
    identity: Daemon,
    retention: Retention,
    plugins: watch::Receiver<Arc<Plugins>>,
    /// Whether Redis has the report on the present plugins.
    is_reported: bool,
    last_beat: Instant,
    /// Since when its beats have had no gap.
    steady_since: Instant,
    /// When each executor's shortage was last logged.
    warned: HashMap<String, Instant>,
}

impl Heart {
    pub fn new(
        queue: &Queue,
        identity: &Daemon,
        retention: &Retention,
        plugins: &watch::Receiver<Arc<Plugins>>,
    ) -> Self {
        Self {
            queue: queue.clone(),
            identity: identity.clone(),
            retention: retention.clone(),
            plugins: plugins.clone(),
            is_reported: false,
            last_beat: Instant::now(),
            steady_since: Instant::now(),
            warned: HashMap::new(),
        }
    }

    pub async fn run(mut self, worker: Arc<Worker>) -> queue::Result<()> {
        let (mut obeyed_holds, mut sent) = (worker.obeyed_holds.subscribe(), Presence::default());
        loop {
            let presence = worker.presence();
            if !self.is_reported || presence != sent || self.last_beat.elapsed() >= BEAT_EVERY {
                self.warn_of_shortages(&presence, &sent);
                self.beat(&presence).await?;
                sent = presence;
            }
            tokio::select! {
                () = tokio::time::sleep(SAMPLE_EVERY) => {}
                Ok(()) = obeyed_holds.changed() => {}
                Ok(()) = self.plugins.changed() => self.is_reported = false,
            }
        }
    }

    pub async fn beat(&mut self, presence: &Presence) -> queue::Result<()> {
        let report = (!self.is_reported).then(|| {
            let plugins = self.plugins.borrow_and_update();
            let serving = plugins.entries.values().filter_map(|entry| entry.serving.as_ref());
            let retention = self.retention.serving(serving.map(|plugin| (&*plugin.executor, plugin.keep_done)));
            (Daemon { plugins: plugins.report(), ..self.identity.clone() }, retention)
        });
        let beat = Heartbeat {
            daemon: &self.identity.id,
            live_for: LIVE_FOR,
            presence,
            report: report.as_ref().map(|(report, retention)| (report, retention)),
            // After an outage every daemon looks quiet. Each gets time to beat again before its settings are dropped.
            may_forget: self.steady_since.elapsed() >= LIVE_FOR,
        };
        self.is_reported = persist("send a heartbeat", || self.queue.heartbeat(&beat)).await?;
        if self.last_beat.elapsed() >= LIVE_FOR / 2 {
            self.steady_since = Instant::now();
        }
        self.last_beat = Instant::now();
        Ok(())
    }

    /// Only of those that have lasted from one beat to the next.
    fn warn_of_shortages(&mut self, now: &Presence, before: &Presence) {
        self.warned.retain(|_, at| at.elapsed() < WARN_EVERY);
        for (executor, lack) in now.shortages.iter().filter(|(executor, _)| before.shortages.contains_key(*executor)) {
            if !self.warned.contains_key(executor) {
                self.warned.insert(executor.clone(), Instant::now());
                let why = match lack {
                    Waiting::Slots => "the executor has used its share of --slots",
                    Waiting::Database => "the executor's database cannot be used",
                    Waiting::Pool => "the executor has used all the connections in its database's pool",
                    _ => "the executor has used its share of --memory-budget",
                };
                tracing::warn!(queue = self.queue.name(), executor, "due tasks wait, as {why}");
            }
        }
    }
}

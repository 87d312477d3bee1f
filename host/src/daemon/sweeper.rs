//! The loop that drops what has expired in a queue, and warns of what would otherwise stay silent.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crate::queue::{self, Queue, persist};

/// Bounds how long a task that nothing claims outlives its `expires`.
const SWEEP_EVERY: Duration = Duration::from_millis(500);
const INSPECT_EVERY: Duration = Duration::from_secs(2);
/// This one may open a connection, and Java producers do not change their serializer often.
const LOOK_FOR_JDK_KEY_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Sweeper {
    queue: Queue,
    /// Redis's `maxmemory` when it was last read.
    max_memory: u64,
    /// The warnings that hold now. Each is logged when it begins, not each time that it is seen.
    warnings: HashSet<&'static str>,
}

impl Sweeper {
    pub fn new(queue: &Queue) -> Self {
        Self { queue: queue.clone(), max_memory: 0, warnings: HashSet::new() }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        let (mut inspect_at, mut look_for_jdk_key_at) = (Instant::now(), Instant::now());
        loop {
            if Instant::now() >= inspect_at {
                inspect_at = Instant::now() + INSPECT_EVERY;
                self.inspect().await;
            }
            while persist("sweep", || self.queue.sweep(self.max_memory)).await? {}
            if Instant::now() >= look_for_jdk_key_at {
                look_for_jdk_key_at = Instant::now() + LOOK_FOR_JDK_KEY_EVERY;
                let advice = "the queue is empty, but its name as the JDK serializes it is in use: serve that with --key-encoding jdk";
                let has_only_jdk_key = self.queue.has_only_jdk_key().await == Ok(true);
                self.note("jdk", has_only_jdk_key.then(|| advice.into()));
            }
            tokio::time::sleep(SWEEP_EVERY).await;
        }
    }

    async fn inspect(&mut self) {
        let unfit = self.queue.check_keys().await.err();
        self.note("key", unfit.map(|error| error.to_string()));
        let implausible = self.queue.count_implausible_scores().await.unwrap_or(0);
        let advice = "a score can only be micro- or nanoseconds, so its task never falls due: give epoch seconds or milliseconds";
        self.note("scores", (implausible > 0).then(|| advice.into()));

        let Ok(server) = self.queue.server_info().await else { return };
        self.max_memory = server.max_memory;
        let evicts = format!("Redis may evict pending tasks (maxmemory-policy {})", server.eviction_policy);
        self.note("eviction", server.may_evict_tasks().then_some(evicts));
        let full = "Redis is over 90% of its maxmemory, so the oldest history is dropped to make room for new tasks";
        self.note("memory", server.is_nearly_full().then(|| full.into()));
    }

    fn note(&mut self, kind: &'static str, warning: Option<String>) {
        match warning {
            Some(warning) if self.warnings.insert(kind) => tracing::warn!(queue = self.queue.name(), "{warning}"),
            Some(_) => {}
            None => _ = self.warnings.remove(kind),
        }
    }
}

//! The loop that sweeps a queue, and warns of what would otherwise stay silent.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Served;
use crate::queue::upkeep::Keep;
use crate::queue::{self, Queue, persist};

const SWEEP_EVERY: Duration = Duration::from_millis(500);
const INSPECT_EVERY: Duration = Duration::from_secs(2);
/// This one may open a connection, and Java producers do not change their serializer often.
const LOOK_FOR_JDK_KEY_EVERY: Duration = Duration::from_secs(60);

pub(super) async fn run(served: Arc<Served>, keep: Keep) -> queue::Result<()> {
    let queue = &served.worker.queue;
    let mut warnings = Warnings::default();
    let (mut inspect_at, mut look_for_jdk_key_at) = (Instant::now(), Instant::now());
    loop {
        while persist("sweep", || queue.sweep(keep)).await? {}
        if Instant::now() >= inspect_at {
            inspect_at = Instant::now() + INSPECT_EVERY;
            inspect(queue, keep, &mut warnings).await?;
        }
        if Instant::now() >= look_for_jdk_key_at {
            look_for_jdk_key_at = Instant::now() + LOOK_FOR_JDK_KEY_EVERY;
            let advice = "the queue is empty, but its name as the JDK serializes it is in use: serve that with --key-encoding jdk";
            warnings.note(queue, "jdk", (queue.has_only_jdk_key().await == Ok(true)).then(|| advice.into()));
        }
        tokio::time::sleep(SWEEP_EVERY).await;
    }
}

async fn inspect(queue: &Queue, keep: Keep, warnings: &mut Warnings) -> queue::Result<()> {
    warnings.note(queue, "key", queue.check_keys().await.err().map(|error| error.to_string()));
    let implausible = queue.count_implausible_scores().await.unwrap_or(0);
    let advice =
        "a score can only be micro- or nanoseconds, so its task never falls due: give epoch seconds or milliseconds";
    warnings.note(queue, "scores", (implausible > 0).then(|| advice.into()));

    let Ok(mut server) = queue.server_info().await else { return Ok(()) };
    let evicts = format!("Redis may evict pending tasks (maxmemory-policy {})", server.eviction_policy);
    warnings.note(queue, "eviction", server.may_evict_tasks().then_some(evicts));
    let full = "Redis is over 90% of its maxmemory, so the oldest history is dropped to make room for new tasks";
    warnings.note(queue, "memory", server.is_nearly_full().then(|| full.into()));
    // Finishing a task frees nothing, so without this a full Redis would refuse adds for good.
    while server.is_nearly_full() && persist("trim the history", || queue.sweep(Keep { tasks: 0, ..keep })).await? {
        server = persist("read Redis's memory", || queue.server_info()).await?;
    }
    Ok(())
}

/// Logs a warning when it begins, not each time that it is seen.
#[derive(Default)]
struct Warnings(std::collections::HashSet<&'static str>);

impl Warnings {
    fn note(&mut self, queue: &Queue, kind: &'static str, warning: Option<String>) {
        match warning {
            Some(warning) if self.0.insert(kind) => tracing::warn!(queue = queue.name(), "{warning}"),
            Some(_) => {}
            None => _ = self.0.remove(kind),
        }
    }
}

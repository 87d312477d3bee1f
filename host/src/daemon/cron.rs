//! The loop that turns recurring tasks' due occurrences into tasks.

use std::collections::HashSet;
use std::sync::Arc;

use super::Served;
use crate::queue::{self, Error, persist};

pub(super) async fn run(served: Arc<Served>) -> queue::Result<()> {
    let (queue, clock) = (&served.worker.queue, &served.worker.clock);
    let mut reported = HashSet::new();
    loop {
        let cued_ms = served.cron.wait(clock).await;
        let now_ms = persist("read Redis's clock", || queue.now_ms()).await?;
        served.cron.set((now_ms < cued_ms).then_some(cued_ms));
        for (name, next_ms) in persist("read the crons", || queue.crons_due(now_ms)).await? {
            // One that this daemon cannot read, say for a zone that it lacks, must not stop the others.
            match queue.fire_cron(&name, next_ms, now_ms).await {
                Err(error @ Error::NewerFormat(_)) => return Err(error),
                Err(error) if reported.insert(name.clone()) => {
                    tracing::error!(queue = queue.name(), cron = name, "cannot fire: {error}")
                }
                Err(_) => {}
                Ok(()) => _ = reported.remove(&name),
            }
        }
    }
}

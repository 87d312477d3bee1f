//! The loop that turns recurring tasks' due occurrences into tasks.

use std::collections::HashSet;
use std::sync::Arc;

use crate::queue::{self, Error, persist};
use crate::worker::Worker;

pub(super) async fn run(worker: Arc<Worker>) -> queue::Result<()> {
    let Worker { queue, clock, crons, .. } = &*worker;
    let mut reported = HashSet::new();
    loop {
        let due_ms = crons.wait(clock, 0).await;
        let now_ms = persist("read Redis's clock", || queue.now_ms()).await?;
        crons.set((now_ms < due_ms).then_some(due_ms));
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

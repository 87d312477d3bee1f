//! The loop that keeps a queue's history within its limits, and gives it up when Redis is nearly full.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::queue::upkeep::Trim;
use crate::queue::{self, persist};
use crate::worker::Worker;

/// For what is too old, or over the limits by less than a step.
const TRIM_EVERY: Duration = Duration::from_millis(500);
const CHECK_MEMORY_EVERY: Duration = Duration::from_secs(2);

pub(super) struct Trimmer {
    worker: Arc<Worker>,
    last_step: Trim,
    check_memory_at: Instant,
}

impl Trimmer {
    pub fn new(worker: &Arc<Worker>) -> Self {
        Self { worker: worker.clone(), last_step: Trim::default(), check_memory_at: Instant::now() }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        loop {
            while self.step(false).await? {}
            if Instant::now() >= self.check_memory_at {
                self.check_memory_at = Instant::now() + CHECK_MEMORY_EVERY;
                // Finishing a task frees nothing, so without this a full Redis would refuse adds for good.
                while self.is_redis_nearly_full().await && self.step(true).await? {}
            }
            _ = tokio::time::timeout(TRIM_EVERY, self.worker.history_overflows.notified()).await;
        }
    }

    /// Returns whether there may be more to trim.
    async fn step(&mut self, is_short_of_memory: bool) -> queue::Result<bool> {
        let trim = || self.worker.queue.trim(&self.last_step, is_short_of_memory);
        self.last_step = persist("trim the history", trim).await?;
        Ok(self.last_step.has_more)
    }

    async fn is_redis_nearly_full(&self) -> bool {
        self.worker.queue.server_info().await.is_ok_and(|server| server.is_nearly_full())
    }
}

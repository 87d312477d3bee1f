//! The loop that renews this daemon's leases, and reaps those of others that have run out.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Worker, metrics};
use crate::queue::{self, persist};
use crate::task::attempt::Interruption;
use crate::task::time::millis;

pub(super) struct Renewer {
    worker: Arc<Worker>,
    lease: Duration,
    /// Four renewals in a row may fail before a lease runs out, and a lost lease is noticed within a second.
    period: Duration,
    /// Redis's time at the last round, and since when the rounds have had no gap.
    last_ms: u64,
    steady_since_ms: u64,
}

impl Renewer {
    pub fn new(worker: &Arc<Worker>, lease: Duration) -> Self {
        let period = (lease / 5).min(Duration::from_secs(1));
        Self { worker: worker.clone(), lease, period, last_ms: 0, steady_since_ms: 0 }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        // An alert on its increase needs the series from the start.
        metrics::lost_leases(&self.worker.name, 0);
        loop {
            self.renew().await?;
            // A gap of a third of a lease means that Redis was away, and that other daemons could not renew either.
            // They get a whole lease to do so.
            let now_ms = persist("read Redis's clock", || self.worker.queue.now_ms()).await?;
            if now_ms.abs_diff(self.last_ms) > millis(self.period + self.lease / 3) {
                self.steady_since_ms = now_ms;
            }
            self.last_ms = now_ms;
            if now_ms >= self.steady_since_ms + millis(self.lease) {
                self.reap(now_ms).await;
            }
            tokio::time::sleep(self.period).await;
        }
    }

    async fn renew(&self) -> queue::Result<()> {
        let Worker { queue, leases, .. } = &*self.worker;
        let tokens: Vec<_> = leases.all().iter().map(|lease| lease.token.clone()).collect();
        for token in persist("renew leases", || queue.renew(&tokens, self.lease)).await? {
            // A claim that was settled meanwhile is gone from Redis too, and has nothing left to stop.
            leases.get(&token).inspect(|lost| lost.stop_all(Interruption::LeaseLost));
        }
        Ok(())
    }

    /// Reaps for half a period at most, so that renewals are not put off.
    async fn reap(&self, before_ms: u64) {
        let (queue, began, mut total) = (&*self.worker.name, Instant::now(), 0);
        while began.elapsed() < self.period / 2 {
            // Not `persist`: a refusal must not keep this loop from renewing.
            match self.worker.queue.reap(before_ms).await {
                Ok((0, _)) => break,
                Ok((_, tasks)) => total += tasks,
                Err(error) => {
                    tracing::error!(queue, "cannot reap leases: {error}");
                    break;
                }
            }
        }
        if total > 0 {
            metrics::lost_leases(queue, total);
            tracing::warn!(queue, tasks = total, "took back tasks whose lease had run out");
        }
    }
}

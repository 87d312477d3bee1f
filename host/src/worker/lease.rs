//! The lease on one claim's tasks, and the loop that renews this daemon's leases and reaps those of others.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use super::settler::Ended;
use super::{Worker, metrics, policy};
use crate::queue::{self, persist};
use crate::registry::Plugin;
use crate::sandbox::stop::Stop;
use crate::task::attempt::{End, Interruption};
use crate::task::time::millis;

pub struct Lease {
    pub worker: Arc<Worker>,
    pub token: Arc<str>,
    /// The version that was serving at the claim. Its tasks finish on it.
    pub plugin: Arc<Plugin>,
    pub tasks: Vec<Held>,
    pub unsettled: AtomicUsize,
    settler: usize,
}

pub struct Held {
    pub id: Arc<str>,
    pub stop: Arc<Stop>,
}

impl Lease {
    pub fn hold(
        worker: &Arc<Worker>,
        token: Arc<str>,
        plugin: Arc<Plugin>,
        ids: impl Iterator<Item = Arc<str>>,
    ) -> Arc<Self> {
        let tasks: Vec<Held> = ids.map(|id| Held { id, stop: Stop::new(plugin.limits.at_most_once).into() }).collect();
        worker.held.fetch_add(tasks.len(), Relaxed);
        let settler = worker.leases_held.fetch_add(1, Relaxed) % worker.calls_at_once();
        let lease =
            Arc::new(Self { worker: worker.clone(), token, plugin, unsettled: tasks.len().into(), tasks, settler });
        worker.leases.lock().unwrap().insert(lease.token.clone(), lease.clone());
        lease
    }

    pub fn stop_all(&self, reason: Interruption) {
        self.tasks.iter().for_each(|task| task.stop.request(reason));
    }

    pub fn end(&self, ended: Ended) {
        _ = self.worker.settlers[self.settler].ended.send(ended);
    }

    /// Settles a task whose guest never started.
    pub fn end_unrun(self: &Arc<Self>, index: usize, end: End) {
        let history = policy::History { attempt: 1, conflicts: 0 };
        let ending = crate::queue::settle::Ending {
            ran: false,
            refund: true,
            ..policy::decide(end, history, &self.plugin.retries, 0.0)
        };
        self.end(Ended { lease: self.clone(), index, history, ending, pass: None, more_coming: false });
    }
}

impl Worker {
    pub async fn keep_leases(&self) -> queue::Result<()> {
        let lease = self.settings.lease;
        let step = (lease / 5).min(Duration::from_secs(1));
        // An alert on its increase needs the series from the start.
        metrics::lost_leases(&self.name, 0);
        let (mut last_ms, mut steady_since_ms) = (0, 0);
        loop {
            let tokens: Vec<_> = self.leases.lock().unwrap().keys().cloned().collect();
            for token in persist("renew leases", || self.queue.renew(&tokens, lease)).await? {
                // A claim that was settled meanwhile is gone from Redis too, and has nothing left to stop.
                self.leases.lock().unwrap().get(token.as_str()).inspect(|lost| lost.stop_all(Interruption::LeaseLost));
            }

            // A gap means that Redis was away, and the other daemons could not renew. They get a whole lease to do so.
            let now_ms = persist("read Redis's clock", || self.queue.now_ms()).await?;
            if now_ms.abs_diff(last_ms) > millis(step + lease / 3) {
                steady_since_ms = now_ms;
            }
            last_ms = now_ms;
            if now_ms >= steady_since_ms + millis(lease) {
                self.reap(now_ms, step).await;
            }
            tokio::time::sleep(step).await;
        }
    }

    /// Reaps for at most about `time`, so that renewals are not put off.
    async fn reap(&self, before_ms: u64, time: Duration) {
        let began = std::time::Instant::now();
        let mut total = 0;
        while began.elapsed() < time / 2 {
            // Not `persist`: a refusal must not keep this loop from renewing.
            match self.queue.reap(before_ms).await {
                Ok((0, _)) => break,
                Ok((_, tasks)) => total += tasks,
                Err(error) => {
                    tracing::error!(queue = &*self.name, "cannot reap leases: {error}");
                    break;
                }
            }
        }
        if total > 0 {
            metrics::lost_leases(&self.name, total);
            tracing::warn!(queue = &*self.name, tasks = total, "took back tasks whose lease had run out");
        }
    }
}

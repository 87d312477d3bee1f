//! The loop that claims due tasks, only for loaded executors and only as many as there is room for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::Worker;
use super::offer::{MOST_OFFERS, Offer};
use crate::queue::claim::Want;
use crate::queue::{self, BATCH_TASKS, persist};

/// How many tasks each executor's last claim got.
type LastCounts = HashMap<Arc<str>, usize>;

/// How much more than that the next asks for.
const GROWTH: usize = 8;

impl Worker {
    /// Ends only when every claim has been answered.
    pub async fn claim_until(self: &Arc<Self>, stop: &CancellationToken) -> queue::Result<()> {
        let (mut last_counts, mut unanswered) = (LastCounts::new(), FuturesUnordered::new());
        while !stop.is_cancelled() {
            let mut room_made = pin!(self.runners.room_made.notified());
            room_made.as_mut().enable();
            let may_ask = unanswered.len() < self.calls_at_once();
            let next_ms = self.agenda.advance(self.clock.now_ms());
            let due = if may_ask { self.agenda.due().take(MOST_OFFERS).count() } else { 0 };
            let offers = if due > 0 { self.offers_for_due(due, &last_counts) } else { Vec::new() };
            if !offers.is_empty() {
                unanswered.push(self.timed(self.claim(offers)));
                continue;
            }
            tokio::select! {
                Some(counts) = unanswered.next() => last_counts.extend(counts?),
                () = self.clock.approach(next_ms), if may_ask => {}
                () = self.agenda.changed.notified(), if may_ask => {}
                () = room_made, if due > 0 => {}
                () = stop.cancelled() => {}
            }
        }
        unanswered.try_collect::<Vec<_>>().await.map(drop)
    }

    /// The room is spread over the `due` executors, so that many with a task each take few calls. One that has
    /// shown a backlog gets more, since each executor in a call costs Redis as much as several tasks.
    fn offers_for_due(&self, due: usize, last_counts: &LastCounts) -> Vec<Offer> {
        let last_count = |executor: &str| last_counts.get(executor).copied().unwrap_or(0);
        let (plugins, share) = (self.plugins.borrow().clone(), self.room_for_a_call().div_ceil(due));
        let loaded = self.agenda.due().filter_map(|executor| {
            let plugin = plugins.serving(&executor);
            if plugin.is_none() {
                self.agenda.clear(&executor);
            }
            Some((plugin?, share.max(GROWTH * last_count(&executor)).min(BATCH_TASKS)))
        });
        let offers = self.offers(loaded);
        // After a whole batch, the next claim need not wait to hear of more.
        let executors = offers.iter().map(|offer| &offer.plugin.executor);
        executors
            .filter(|executor| last_count(executor) < BATCH_TASKS)
            .for_each(|executor| self.agenda.clear(executor));
        offers
    }

    /// Starts what Redis gives, and returns how many tasks that was for each executor that the batch had room for.
    pub(super) async fn claim(self: &Arc<Self>, offers: Vec<Offer>) -> queue::Result<Vec<(Arc<str>, usize)>> {
        let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
        let claims = persist("claim tasks", || self.queue.claim(&wants, self.settings.lease)).await?;
        let (mut counts, mut total) = (Vec::new(), 0);
        for (offer, claim) in offers.into_iter().zip(claims) {
            let executor = offer.plugin.executor.clone();
            // A held-back executor is tried again at this daemon's next settlement for it, or its next glance.
            if let Some(next_ms) = claim.next_ms.filter(|_| !claim.held_back) {
                self.agenda.expect(&executor, next_ms);
            }
            let tasks = claim.tasks.iter().map(|task| (task.id.clone(), task.open(&self.name, &executor)));
            self.start(offer, tasks.collect());
            if !claim.tasks.is_empty() {
                self.agenda.had_turn(&executor);
            }
            if total < BATCH_TASKS {
                counts.push((executor, claim.tasks.len()));
            }
            total += claim.tasks.len();
        }
        // Room that was set aside and not used may be what another queue waits for.
        self.runners.room_made.notify_waiters();
        Ok(counts)
    }
}

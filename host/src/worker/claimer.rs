//! The loop that claims due tasks, only for loaded executors and only as many as there is room for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::Worker;
use super::offer::Offer;
use crate::queue::claim::Want;
use crate::queue::{self, BATCH_TASKS, persist};

/// What the claims so far have shown of an executor.
#[derive(Default)]
struct Record {
    /// The number of the last claim that got any of its tasks.
    last_served: u64,
    /// Its last claim got a whole batch, so the next need not wait to hear of more.
    has_backlog: bool,
}

type Records = HashMap<Arc<str>, Record>;

impl Worker {
    /// Ends only when every claim has been answered.
    pub async fn claim_until(self: &Arc<Self>, stop: &CancellationToken) -> queue::Result<()> {
        let (mut records, mut round, mut unanswered) = (Records::new(), 0, FuturesUnordered::new());
        while !stop.is_cancelled() {
            let mut room_made = pin!(self.runners.room_made.notified());
            room_made.as_mut().enable();
            let may_ask = unanswered.len() < self.calls_at_once();
            let (due, next_ms) = if may_ask { self.agenda.due(self.clock.now_ms()) } else { Default::default() };
            let lacks_room = !due.is_empty();
            let offers = self.offers_for_due(due, &records);
            if !offers.is_empty() {
                unanswered.push(self.timed(self.claim(offers)));
                continue;
            }
            tokio::select! {
                Some(counts) = unanswered.next() => {
                    for (executor, count) in counts? {
                        let record = records.entry(executor).or_default();
                        round += 1;
                        record.last_served = if count > 0 { round } else { record.last_served };
                        record.has_backlog = count == BATCH_TASKS;
                    }
                }
                () = self.clock.approach(next_ms), if may_ask => {}
                () = self.agenda.changed.notified(), if may_ask => {}
                () = room_made, if lacks_room => {}
                () = stop.cancelled() => {}
            }
        }
        unanswered.try_collect::<Vec<_>>().await.map(drop)
    }

    fn offers_for_due(&self, mut due: Vec<Arc<str>>, records: &Records) -> Vec<Offer> {
        due.sort_by_cached_key(|executor| records.get(executor).map_or(0, |record| record.last_served));
        let plugins = self.plugins.borrow().clone();
        let loaded = due.iter().filter_map(|executor| {
            let plugin = plugins.serving(executor);
            if plugin.is_none() {
                self.agenda.clear(executor);
            }
            Some((plugin?, BATCH_TASKS))
        });
        let offers = self.offers(loaded);
        for executor in offers.iter().map(|offer| &offer.plugin.executor) {
            if !records.get(executor).is_some_and(|record| record.has_backlog) {
                self.agenda.clear(executor);
            }
        }
        offers
    }

    /// Starts what Redis gives, and returns how many tasks that was for each executor.
    pub(super) async fn claim(self: &Arc<Self>, offers: Vec<Offer>) -> queue::Result<Vec<(Arc<str>, usize)>> {
        let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
        let claims = persist("claim tasks", || self.queue.claim(&wants, self.settings.lease)).await?;
        let mut counts = Vec::new();
        for (offer, claim) in offers.into_iter().zip(claims) {
            let executor = offer.plugin.executor.clone();
            // A held-back executor is tried again at this daemon's next settlement for it, or its next glance.
            if let Some(next_ms) = claim.next_ms.filter(|_| !claim.held_back) {
                self.agenda.expect(&executor, next_ms);
            }
            let tasks = claim.tasks.iter().map(|task| (task.id.clone(), task.open(&self.name, &executor)));
            self.start(offer, tasks.collect());
            counts.push((executor, claim.tasks.len()));
        }
        // Room that was set aside and not used may be what another queue waits for.
        self.runners.room_made.notify_waiters();
        Ok(counts)
    }
}

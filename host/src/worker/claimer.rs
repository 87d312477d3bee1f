//! The loop that claims due tasks, only for loaded executors and only as many as there is room for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::offer::Offer;
use super::{Call, Worker};
use crate::queue::claim::Want;
use crate::queue::{self, BATCH_TASKS, persist};

impl Worker {
    /// Ends only between claims, so that none is left unanswered.
    pub async fn claim_until(self: &Arc<Self>, stop: &CancellationToken) -> queue::Result<()> {
        let mut last_served = HashMap::new();
        let mut round = 0_u64;
        while !stop.is_cancelled() {
            let mut room_made = pin!(self.runners.room_made.notified());
            room_made.as_mut().enable();
            let (mut due, next_ms) = self.agenda.due(self.clock.now_ms());
            due.sort_by_cached_key(|executor| last_served.get(executor).copied());
            let offers = self.offers_for_due(&due);
            if offers.is_empty() {
                tokio::select! {
                    () = self.clock.approach(next_ms) => {}
                    () = self.agenda.changed.notified() => {}
                    () = room_made, if !due.is_empty() => {}
                    () = stop.cancelled() => {}
                }
                continue;
            }
            for executor in self.timed(Call::Claim, self.claim(offers)).await? {
                round += 1;
                last_served.insert(executor, round);
            }
        }
        Ok(())
    }

    fn offers_for_due(&self, due: &[Arc<str>]) -> Vec<Offer> {
        let plugins = self.plugins.borrow().clone();
        let loaded = due.iter().filter_map(|executor| {
            let plugin = plugins.serving(executor);
            if plugin.is_none() {
                self.agenda.clear(executor);
            }
            Some((plugin?, BATCH_TASKS))
        });
        let offers = self.offers(loaded);
        offers.iter().for_each(|offer| self.agenda.clear(&offer.plugin.executor));
        offers
    }

    /// Starts what Redis gives, and returns the executors that got something.
    pub(super) async fn claim(self: &Arc<Self>, offers: Vec<Offer>) -> queue::Result<Vec<Arc<str>>> {
        let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
        let claims = persist("claim tasks", || self.queue.claim(&wants, self.settings.lease)).await?;
        let mut served = Vec::new();
        for (offer, claim) in offers.into_iter().zip(claims) {
            let executor = offer.plugin.executor.clone();
            // A held-back executor is tried again at this daemon's next settlement for it, or its next glance.
            if let Some(next_ms) = claim.next_ms.filter(|_| !claim.held_back) {
                self.agenda.expect(&executor, next_ms);
            }
            let tasks = claim.tasks.iter().map(|task| (task.id.clone(), task.open(&self.name, &executor)));
            self.start(offer, tasks.collect());
            served.extend(claim.tasks.first().map(|_| executor));
        }
        // Room that was set aside and not used may be what another queue waits for.
        self.runners.room_made.notify_waiters();
        Ok(served)
    }
}

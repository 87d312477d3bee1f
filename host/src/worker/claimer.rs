//! The loop that claims due tasks, only for loaded executors and only as many as there is room for.

use std::pin::pin;
use std::sync::Arc;

use futures_util::stream::FuturesUnordered;
use futures_util::{StreamExt, TryStreamExt};
use tokio_util::sync::CancellationToken;

use super::Worker;
use super::offer::{MOST_OFFERS, Offer};
use crate::queue::claim::Want;
use crate::queue::{self, BATCH_TASKS, persist};

/// Each takes much of a batch, so room for more would mostly go unused.
const MOST_BACKLOGS_IN_A_CALL: usize = 3;

impl Worker {
    /// Ends only when every claim has been answered.
    pub async fn claim_until(self: &Arc<Self>, stop: &CancellationToken) -> queue::Result<()> {
        let mut unanswered = FuturesUnordered::new();
        while !stop.is_cancelled() {
            let mut room_made = pin!(self.runners.room_made.notified());
            room_made.as_mut().enable();
            let may_ask = unanswered.len() < self.calls_at_once();
            let next_ms = self.agenda.advance(self.clock.now_ms());
            let any_due = may_ask && self.agenda.due().next().is_some();
            let offers = if any_due { self.offers_for_due() } else { Vec::new() };
            if !offers.is_empty() {
                unanswered.push(self.timed(self.claim(offers)));
                continue;
            }
            tokio::select! {
                Some(answered) = unanswered.next() => answered?,
                () = self.clock.approach(next_ms), if may_ask => {}
                () = self.agenda.changed.notified(), if may_ask => {}
                () = room_made, if any_due => {}
                () = stop.cancelled() => {}
            }
        }
        unanswered.try_collect().await
    }

    /// The room is spread over the executors that are due, so that many with a task each take few calls. One with a
    /// backlog is offered a whole batch, since each executor in a call costs Redis as much as several tasks.
    fn offers_for_due(&self) -> Vec<Offer> {
        let plugins = self.plugins.borrow().clone();
        let sharers = self.agenda.due().take(MOST_OFFERS).filter(|executor| !self.agenda.has_backlog(executor)).count();
        let share = self.room_for_a_call().div_ceil(sharers.max(1)).min(BATCH_TASKS);
        let loaded = self.agenda.due().filter_map(|executor| {
            let plugin = plugins.serving(&executor);
            if plugin.is_none() {
                self.agenda.clear(&executor);
            }
            Some((plugin?, if self.agenda.has_backlog(&executor) { BATCH_TASKS } else { share }))
        });
        let (mut offers, mut with_backlog) = (Vec::new(), 0);
        for offer in self.offers(loaded) {
            let has_backlog = self.agenda.has_backlog(&offer.plugin.executor);
            // A second call need not wait to hear that there is more.
            if !has_backlog || self.calls_at_once() == 1 {
                self.agenda.clear(&offer.plugin.executor);
            }
            offers.push(offer);
            with_backlog += usize::from(has_backlog);
            if with_backlog == MOST_BACKLOGS_IN_A_CALL {
                break;
            }
        }
        offers
    }

    /// Starts what Redis gives.
    pub(super) async fn claim(self: &Arc<Self>, offers: Vec<Offer>) -> queue::Result<()> {
        let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
        let claims = persist("claim tasks", || self.queue.claim(&wants, self.settings.lease)).await?;
        for (offer, claim) in offers.into_iter().zip(claims) {
            let executor = offer.plugin.executor.clone();
            self.agenda.note_claim(&executor, &claim, self.clock.now_ms());
            let tasks = claim.tasks.into_iter().map(|task| (task.id.clone(), task.open(&self.name, &executor)));
            self.start(offer, tasks.collect());
        }
        // Room that was set aside and not used may be what another queue waits for.
        self.runners.room_made.notify_waiters();
        Ok(())
    }
}

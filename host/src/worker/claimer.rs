//! The loop that claims due tasks, only for loaded executors and only as many as there is room for.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use tokio_util::sync::CancellationToken;

use super::lease::Lease;
use super::runner::{Job, Runner};
use super::{Call, Worker};
use crate::queue::claim::{Claimed, Want};
use crate::queue::{self, BATCH_TASKS, persist};
use crate::registry::Plugin;
use crate::sandbox::budget::Charge;
use crate::task::Key;
use crate::task::attempt::{End, Outcome};

/// Each costs Redis a few commands even when it has nothing due.
const EXECUTORS_PER_CLAIM: usize = 32;

struct Offer {
    plugin: Arc<Plugin>,
    runner: Arc<Runner>,
    room: Charge,
    token: Arc<str>,
}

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
            let offers = self.offers(&due);
            if offers.is_empty() {
                tokio::select! {
                    () = self.clock.approach(next_ms) => {}
                    () = self.agenda.changed.notified() => {}
                    () = room_made, if !due.is_empty() => {}
                    () = stop.cancelled() => {}
                }
                continue;
            }

            let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
            let claims = self
                .timed(Call::Claim, persist("claim tasks", || self.queue.claim(&wants, self.settings.lease)))
                .await?;
            for (offer, claim) in offers.into_iter().zip(claims) {
                let executor = offer.plugin.executor.clone();
                // A held-back executor is tried again at this daemon's next settlement for it, or its next glance.
                if let Some(next_ms) = claim.next_ms.filter(|_| !claim.held_back) {
                    self.agenda.expect(&executor, next_ms);
                }
                if !claim.tasks.is_empty() {
                    round += 1;
                    last_served.insert(executor, round);
                    self.start(offer, claim.tasks);
                }
            }
            // Room that was set aside and not used may be what another queue waits for.
            self.runners.room_made.notify_waiters();
        }
        Ok(())
    }

    fn offers(&self, due: &[Arc<str>]) -> Vec<Offer> {
        let plugins = self.plugins.borrow().clone();
        // Tasks that have run but cannot be settled must not pile up without end.
        let mut left = self
            .runners
            .slots()
            .saturating_sub(self.held.load(Relaxed))
            .min(self.runners.slots().div_ceil(2 * self.settings.queues));
        let mut offers = Vec::new();
        for executor in due {
            let Some(plugin) = plugins.serving(executor) else {
                self.agenda.clear(executor);
                continue;
            };
            if left == 0 || offers.len() == EXECUTORS_PER_CLAIM {
                break;
            }
            let runner = self.runners.of(executor);
            let room = runner.reserve(left.min(BATCH_TASKS), plugin.program.initial_memory, self.settings.queues);
            if room.slots() > 0 {
                left -= room.slots();
                self.agenda.clear(executor);
                offers.push(Offer { plugin: plugin.clone(), runner, room, token: Key::random().to_string().into() });
            }
        }
        offers
    }

    fn start(self: &Arc<Self>, mut offer: Offer, tasks: Vec<Claimed>) {
        let lease = Lease::hold(self, offer.token, offer.plugin, &tasks);
        let mut jobs = Vec::with_capacity(tasks.len());
        for (index, task) in tasks.into_iter().enumerate() {
            match task.open(&self.name, &lease.plugin.executor) {
                Ok(attempt) => jobs.push(Job { lease: lease.clone(), index, attempt, charge: offer.room.take_one() }),
                Err(error) => lease.end_unrun(index, End::Returned(Outcome::Fail(error.0))),
            }
        }
        offer.runner.expect(jobs.len());
        self.check_markers_and_run(jobs, offer.runner);
    }
}

impl Offer {
    fn want(&self) -> Want<'_> {
        let Plugin { executor, program, limits, .. } = &*self.plugin;
        Want { executor, token: &self.token, most: self.room.slots(), digest: &program.digest, limits }
    }
}

//! The loop that takes claimed tasks out of the run queues when they should no longer start here: their executor is
//! held, the daemon is stopping, their time has passed, or the daemon has claimed more than it can start soon.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use tokio::sync::watch;

use super::Worker;
use super::lease::Lease;
use crate::queue::ending::Ending;
use crate::queue::holds::Holds;
use crate::queue::{self, Scope};

/// A runner checks each job as it starts it, so this only bounds how long a job that may not start keeps its slot.
const LOOK_EVERY: Duration = Duration::from_millis(50);
/// While a pause waits for this daemon's answer.
const LOOK_WHILE_AWAITED: Duration = Duration::from_millis(1);
/// A job beyond its executor's work ahead is handed back after this long. That is eight times the work ahead, so it
/// happens when tasks turn slow, and not when the machine hiccups.
const SURPLUS_AFTER: Duration = Duration::from_millis(250);

pub(super) struct Recaller {
    worker: Arc<Worker>,
    holds: watch::Receiver<Holds>,
    /// A version of the holds that is not yet obeyed, and when it came.
    awaited: Option<(u64, Instant)>,
}

impl Recaller {
    pub fn new(worker: &Arc<Worker>) -> Self {
        let mut holds = worker.holds.subscribe();
        holds.mark_changed();
        Self { worker: worker.clone(), holds, awaited: None }
    }

    pub async fn run(mut self) -> queue::Result<()> {
        let worker = self.worker.clone();
        loop {
            let is_idle = self.awaited.is_none() && worker.leases.is_empty();
            let next_look = async {
                if is_idle {
                    worker.leases.no_longer_empty.notified().await;
                }
                tokio::time::sleep(if self.awaited.is_some() { LOOK_WHILE_AWAITED } else { LOOK_EVERY }).await;
            };
            tokio::select! {
                () = next_look => {}
                Ok(()) = self.holds.changed() => self.awaited = Some((self.holds.borrow().version, Instant::now())),
            }

            let mut leases = worker.leases.all();
            leases.retain(|lease| lease.unstarted.load(SeqCst) > 0);
            let any_recalled = self.recall(&mut leases);
            // A claim that was sent before the hold may still bring tasks.
            let is_obeyed = |(_, since): &mut (u64, Instant)| {
                !any_recalled && worker.health.oldest_call().is_none_or(|sent| sent > *since)
            };
            if let Some((version, _)) = self.awaited.take_if(is_obeyed) {
                worker.obeyed_holds.send_replace(version);
            }
        }
    }

    /// Returns whether any of these leases is of an executor that is held.
    fn recall(&self, leases: &mut Vec<Arc<Lease>>) -> bool {
        let held = leases.iter().filter(|lease| self.worker.is_held(Scope::Executor(&lease.plugin.executor)));
        let any_recalled = held.map(|lease| lease.is_recalled.store(true, SeqCst)).count() > 0;

        leases.sort_by_key(|lease| Arc::as_ptr(&lease.runner));
        leases.dedup_by_key(|lease| Arc::as_ptr(&lease.runner));
        for runner in leases.iter().map(|lease| &lease.runner) {
            let (now, ahead) = (Instant::now(), runner.pace.ahead());
            runner.take_back(|position, job| {
                // A task under a rate has spent its slot, and has a time limit of its own.
                let is_surplus = job.lease.start_by.is_none()
                    && now - job.lease.claimed_at > SURPLUS_AFTER
                    && (position >= ahead || job.lease.plugin.database_shortage().is_some());
                job.refusal(now).or(is_surplus.then_some(Ending::HandedBack { delay: None }))
            });
        }
        any_recalled
    }
}

//! Room that a daemon sets aside for an executor's tasks, and starting those that Redis gives it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Worker;
use super::lease::Lease;
use super::runner::{Job, Runner};
use crate::queue::claim::Want;
use crate::registry::Plugin;
use crate::sandbox::budget::Charge;
use crate::task::attempt::{Attempt, End, Outcome};
use crate::task::{Invalid, Key};

/// Each costs Redis a few commands even when it has nothing due.
pub(super) const MOST_OFFERS: usize = 32;

pub struct Offer {
    pub plugin: Arc<Plugin>,
    runner: Arc<Runner>,
    room: Charge,
    token: Arc<str>,
}

/// A claimed task's id, and its attempt or why its record cannot be read.
pub type Opened = (Arc<str>, Result<Attempt, Invalid>);

impl Offer {
    pub fn want(&self) -> Want<'_> {
        let Plugin { executor, program, limits, .. } = &*self.plugin;
        Want { executor, token: &self.token, most: self.room.slots(), digest: &program.digest, limits }
    }
}

impl Worker {
    pub(super) fn room_for_a_call(&self) -> usize {
        // Tasks that have run but cannot be settled must not pile up without end.
        let slots = self.runners.slots();
        slots.saturating_sub(self.held.load(Relaxed)).min(slots.div_ceil(2 * self.settings.queues))
    }

    /// Sets aside room for up to so many tasks of each plugin, for the first ones first.
    pub(super) fn offers<'a>(
        &self,
        mut wanted: impl Iterator<Item = (&'a Arc<Plugin>, usize)>,
    ) -> impl Iterator<Item = Offer> {
        let mut left = self.room_for_a_call();
        let next = move || {
            while left > 0 {
                let (plugin, most) = wanted.next()?;
                let runner = self.runners.of(&plugin.executor);
                let room = runner.reserve(left.min(most), plugin.program.initial_memory, self.settings.queues);
                if room.slots() > 0 {
                    left -= room.slots();
                    return Some(Offer {
                        plugin: plugin.clone(),
                        runner,
                        room,
                        token: Key::random().to_string().into(),
                    });
                }
            }
            None
        };
        std::iter::from_fn(next).take(MOST_OFFERS)
    }

    pub(super) fn start(self: &Arc<Self>, mut offer: Offer, tasks: Vec<Opened>) {
        if tasks.is_empty() {
            return;
        }
        let lease = Lease::hold(self, offer.token, offer.plugin, tasks.iter().map(|(id, _)| id.clone()));
        let mut jobs = Vec::with_capacity(tasks.len());
        for (index, (_, attempt)) in tasks.into_iter().enumerate() {
            match attempt {
                Ok(attempt) => jobs.push(Job { lease: lease.clone(), index, attempt, charge: offer.room.take_one() }),
                Err(error) => lease.end_unrun(index, End::Returned(Outcome::Fail(error.0))),
            }
        }
        offer.runner.expect(jobs.len());
        self.check_markers_and_run(jobs, offer.runner);
    }
}

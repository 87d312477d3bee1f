//! The loop that moves due members of the producers' sorted set into the state machine, first due first. It never
//! waits for room, but where there is some it claims the tasks in the same call.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::Worker;
use super::offer::{Offer, Opened};
use crate::clock::Cue;
use crate::queue::claim::Want;
use crate::queue::intake::{Decoded, DueMember};
use crate::queue::{self, BATCH_BYTES, BATCH_TASKS, persist};
use crate::task::text::printable;

const FIRST_READ: usize = 8;

impl Worker {
    /// Never ends during a call that may claim.
    pub async fn take_in_until(self: &Arc<Self>, cue: &Cue, stop: &CancellationToken) -> queue::Result<()> {
        let mut most = FIRST_READ;
        loop {
            let read = async {
                cue.wait(&self.clock).await;
                persist("read the producers' set", || self.queue.due_members(self.clock.now_ms(), most)).await
            };
            let Some(due) = stop.run_until_cancelled(read).await.transpose()? else { return Ok(()) };
            cue.set(due.next_ms);
            // A member's size is unknown until it is read, so reads grow only while the members are small.
            let largest = due.members.iter().map(|due| due.member.bytes.len()).max().unwrap_or(0);
            most = (due.members.len() * 4).clamp(FIRST_READ, BATCH_TASKS).min(BATCH_BYTES.div_ceil(largest + 1));
            if !due.members.is_empty() {
                cue.set(self.take(due.members.into_iter().map(DueMember::decoded).collect(), stop).await?);
            }
        }
    }

    /// Returns when to read again, if it came too early for a member.
    async fn take(self: &Arc<Self>, members: Vec<Decoded>, stop: &CancellationToken) -> queue::Result<Option<u64>> {
        let (mut offers, lease) = (self.offers_for_members(&members), self.settings.lease);
        let mut answer = None;
        if !offers.is_empty() {
            let wants: Vec<Want> = offers.iter().map(Offer::want).collect();
            answer = self.timed(self.queue.take_members(&members, &wants, lease)).await.ok();
            if answer.is_none() {
                // A refusal may last, and room must not stay set aside meanwhile.
                self.claim(std::mem::take(&mut offers)).await?;
            }
        }
        if answer.is_none() {
            let plain = persist("take due members", || self.queue.take_members(&members, &[], lease));
            answer = stop.run_until_cancelled(plain).await.transpose()?;
        }
        let Some(taken) = answer else { return Ok(None) };
        let next_ms = taken.next_ms(&members);
        if taken.count > 0 {
            self.warn_of_errors(&members);
            let unclaimed = members.iter().enumerate().filter(|(index, _)| !taken.has_claimed(*index));
            let executors: BTreeSet<&str> = unclaimed.filter_map(|(_, member)| member.executor()).collect();
            executors.into_iter().for_each(|executor| self.agenda.expect(executor, 0));
        }

        let mut claimed: Vec<Vec<Opened>> = offers.iter().map(|_| Vec::new()).collect();
        for (_, member) in members.into_iter().enumerate().filter(|(index, _)| taken.has_claimed(*index)) {
            if let Some(place) = offers.iter().position(|offer| Some(&*offer.plugin.executor) == member.executor()) {
                let attempt = member.into_attempt(&self.name, &offers[place].plugin.executor);
                claimed[place].extend(attempt.map(|attempt| (attempt.id.clone(), Ok(attempt))));
            }
        }
        if taken.must_claim {
            // What this call did claim is under the same tokens.
            self.claim(offers).await?;
        } else {
            offers.into_iter().zip(claimed).for_each(|(offer, tasks)| self.start(offer, tasks));
            self.runners.room_made.notify_waiters();
        }
        Ok(next_ms)
    }

    fn offers_for_members(&self, members: &[Decoded]) -> Vec<Offer> {
        let mut counts = BTreeMap::new();
        members.iter().filter_map(Decoded::executor).for_each(|executor| *counts.entry(executor).or_insert(0) += 1);
        let plugins = self.plugins.borrow().clone();
        let loaded = counts.into_iter().filter_map(|(executor, count)| Some((plugins.serving(executor)?, count)));
        self.offers(loaded.filter(|(plugin, _)| !plugin.limits.counts_starts())).collect()
    }

    fn warn_of_errors(&self, members: &[Decoded]) {
        let mut errors = members.iter().filter_map(|member| member.message.as_ref().err());
        if let Some(first) = errors.next() {
            let (queue, count, reason) = (&*self.name, 1 + errors.count(), printable(&first.0));
            tracing::warn!(queue, count, "a member could not be decoded, and is kept as a dead task: {reason}");
        }
    }
}

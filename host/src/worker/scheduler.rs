//! When each executor is next worth a claim, and whose turn it is. A wrong guess costs one empty claim.
//!
//! Turns go by deficit round-robin with a list for newcomers, as in the FQ-CoDel packet scheduler. An executor that has
//! just become due is fresh, and gets one small turn before the others. If it has more, it joins the rotation, where
//! each executor is served until it has had a batch, and then goes to the back.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use crate::queue::BATCH_TASKS;
use crate::queue::claim::Claim;

/// Redis does not announce that another daemon has made room under `concurrency`, and a manifest may raise a rate. So
/// an executor at its limit is asked for again after this long.
const RECHECK_MS: u64 = 500;

/// What other loops tell the claimer.
pub(super) enum News {
    /// Each of these executors has a task that may be claimed from its time on.
    Due(Vec<(String, u64)>),
    /// One of its attempts has ended, or its limits have changed.
    RoomMade(Arc<str>),
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub(super) enum List {
    Fresh,
    Rotation,
}

#[derive(Default)]
pub(super) struct Scheduler {
    executors: HashMap<Arc<str>, Entry>,
    timers: BTreeSet<(u64, Arc<str>)>,
    fresh: VecDeque<Arc<str>>,
    rotation: VecDeque<Arc<str>>,
}

#[derive(Default)]
struct Entry {
    /// Its time in `timers`.
    timer_ms: Option<u64>,
    is_listed: bool,
    /// Its last turn left due tasks behind.
    has_backlog: bool,
    /// How many tasks it has had since it last went to the back of the rotation.
    served: usize,
    /// Until then a limit holds it, and news of due tasks changes nothing.
    rests_until_ms: u64,
    /// Its next claim only checks whether that limit still holds, so it is not fresh.
    is_recheck: bool,
    /// Room was made after its last claim was sent, so that claim may be wrong in saying that a limit holds.
    has_new_room: bool,
}

impl Scheduler {
    fn entry(&mut self, executor: &Arc<str>) -> &mut Entry {
        self.executors.entry(executor.clone()).or_default()
    }

    fn list(&mut self, list: List) -> &mut VecDeque<Arc<str>> {
        if list == List::Fresh { &mut self.fresh } else { &mut self.rotation }
    }

    /// The executor has a task that may be claimed from then on.
    pub fn expect(&mut self, executor: &Arc<str>, at_ms: u64) {
        let entry = self.entry(executor);
        let at_ms = at_ms.max(entry.rests_until_ms);
        if !entry.is_listed && entry.timer_ms.is_none_or(|known| at_ms < known) {
            if let Some(known) = entry.timer_ms.replace(at_ms) {
                self.timers.remove(&(known, executor.clone()));
            }
            self.timers.insert((at_ms, executor.clone()));
        }
    }

    pub fn make_room(&mut self, executor: &Arc<str>) {
        let entry = self.entry(executor);
        (entry.rests_until_ms, entry.is_recheck, entry.has_new_room) = (0, false, true);
        self.expect(executor, 0);
    }

    /// Lists the executors whose time has come. Returns the next time after that.
    pub fn advance(&mut self, now_ms: u64) -> u64 {
        while let Some((_, executor)) = self.timers.first().filter(|(at_ms, _)| *at_ms <= now_ms).cloned() {
            let entry = self.entry(&executor);
            let list = if entry.has_backlog || entry.is_recheck { List::Rotation } else { List::Fresh };
            self.enlist(&executor, list, VecDeque::push_back);
        }
        self.timers.first().map_or(u64::MAX, |(at_ms, _)| *at_ms)
    }

    fn enlist(&mut self, executor: &Arc<str>, list: List, push: fn(&mut VecDeque<Arc<str>>, Arc<str>)) {
        let entry = self.entry(executor);
        let (timer_ms, was_listed) = (entry.timer_ms.take(), std::mem::replace(&mut entry.is_listed, true));
        if let Some(timer_ms) = timer_ms {
            self.timers.remove(&(timer_ms, executor.clone()));
        }
        if !was_listed {
            push(self.list(list), executor.clone());
        }
    }

    /// Returns whether it was listed.
    fn delist(&mut self, executor: &Arc<str>) -> bool {
        let was_listed = std::mem::take(&mut self.entry(executor).is_listed);
        if was_listed {
            self.fresh.retain(|other| other != executor);
            self.rotation.retain(|other| other != executor);
        }
        was_listed
    }

    pub fn len(&self, list: List) -> usize {
        if list == List::Fresh { self.fresh.len() } else { self.rotation.len() }
    }

    /// The executor at a position in a list, and whether it is known to have a backlog.
    pub fn get(&mut self, list: List, position: usize) -> Option<(Arc<str>, bool)> {
        let executor = self.list(list).get(position)?.clone();
        let has_backlog = self.entry(&executor).has_backlog;
        Some((executor, has_backlog))
    }

    /// Takes it off the list, before its claim is sent, so that news that comes meanwhile is kept.
    pub fn take(&mut self, list: List, position: usize) {
        if let Some(executor) = self.list(list).remove(position) {
            let entry = self.entry(&executor);
            (entry.is_listed, entry.has_new_room) = (false, false);
        }
    }

    /// Call it for a call's claims from the last to the first, as some go back to the front of their list.
    /// `offered` is how many tasks the claim asked for. Returns whether it was a turn.
    pub fn note_claim(&mut self, executor: &Arc<str>, list: List, offered: usize, claim: &Claim, now_ms: u64) -> bool {
        // It is listed if news of a due task came while the claim was out, which the claim may not have seen.
        let has_news = self.delist(executor);
        let (entry, has_more) = (self.entry(executor), claim.next_ms == Some(0));
        if has_more && claim.taken == 0 {
            // The executors before it had used up the batch.
            self.enlist(executor, list, VecDeque::push_front);
            return false;
        }

        let recheck_ms = now_ms + RECHECK_MS;
        let is_limited = claim.is_limited && !entry.has_new_room;
        entry.rests_until_ms = if is_limited { claim.next_ms.unwrap_or(recheck_ms).min(recheck_ms) } else { 0 };
        entry.is_recheck = is_limited && claim.next_ms.is_none_or(|next_ms| next_ms > recheck_ms);
        // A claim that gave fewer than it could has met the limit on bytes, which also makes a whole batch.
        let served = entry.served + claim.taken;
        let goes_on = has_more && claim.taken == offered && served < BATCH_TASKS;
        (entry.has_backlog, entry.served) = (has_more, if goes_on { served } else { 0 });
        if has_more {
            self.enlist(executor, List::Rotation, if goes_on { VecDeque::push_front } else { VecDeque::push_back });
        } else if claim.is_limited {
            self.postpone(executor);
        } else if let Some(next_ms) = has_news.then_some(0).or(claim.next_ms) {
            self.expect(executor, next_ms);
        }
        true
    }

    /// Sets its timer to the end of its rest, whether that is earlier or later.
    fn postpone(&mut self, executor: &Arc<str>) {
        if let Some(timer_ms) = self.entry(executor).timer_ms.take() {
            self.timers.remove(&(timer_ms, executor.clone()));
        }
        self.expect(executor, 0);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(taken: usize, next_ms: Option<u64>, is_limited: bool) -> Claim {
        Claim { taken, next_ms, is_limited, ..Claim::default() }
    }

    fn listed(scheduler: &mut Scheduler, now_ms: u64) -> [Vec<&str>; 2] {
        scheduler.advance(now_ms);
        [&scheduler.fresh, &scheduler.rotation].map(|list| list.iter().map(|executor| &**executor).collect())
    }

    #[test]
    fn a_backlog_is_served_until_it_has_had_a_batch_and_a_newcomer_goes_first() {
        let (mut scheduler, [a, b, new]) = (Scheduler::default(), ["a", "b", "new"].map(Arc::from));
        scheduler.note_claim(&a, List::Fresh, BATCH_TASKS, &claim(BATCH_TASKS, Some(0), false), 0);
        scheduler.note_claim(&b, List::Fresh, 8, &claim(8, Some(0), false), 0);
        scheduler.expect(&new, 5);
        assert_eq!(listed(&mut scheduler, 5), [vec!["new"], vec!["b", "a"]]);
        scheduler.take(List::Rotation, 0);
        scheduler.note_claim(&b, List::Rotation, BATCH_TASKS, &claim(BATCH_TASKS, Some(0), false), 5);
        assert_eq!(listed(&mut scheduler, 5)[1], ["a", "b"]);
    }

    #[test]
    fn an_executor_at_its_limit_rests_until_its_recheck_its_rate_or_the_end_of_an_attempt() {
        let (mut scheduler, executor) = (Scheduler::default(), Arc::from("e"));
        let mut next_after = |claim| {
            scheduler.note_claim(&executor, List::Fresh, 1, &claim, 1000);
            scheduler.expect(&executor, 0);
            scheduler.advance(1000)
        };
        assert_eq!(next_after(claim(0, None, true)), 1000 + RECHECK_MS);
        assert_eq!(next_after(claim(1, Some(1010), true)), 1010);
        assert_eq!(next_after(claim(1, Some(9000), true)), 1000 + RECHECK_MS);
        assert_eq!(listed(&mut scheduler, 1000 + RECHECK_MS), [vec![], vec!["e"]]);

        scheduler.take(List::Rotation, 0);
        scheduler.make_room(&executor);
        scheduler.note_claim(&executor, List::Rotation, 1, &claim(0, None, true), 2000);
        assert_eq!(listed(&mut scheduler, 2000)[0], ["e"], "the answer was older than the room");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        /// News may come while a claim is out, and a second claim may be sent before the first is answered.
        #[test]
        fn no_news_of_a_due_task_is_lost(steps in prop::collection::vec((0..4, 0..3_usize, 0..9_u64), 0..80)) {
            let names: Vec<Arc<str>> = (0..3).map(|index| format!("e{index}").into()).collect();
            let (mut scheduler, mut times, mut out) = (Scheduler::default(), [u64::MAX; 3], VecDeque::new());
            for (now, (step, index, ahead)) in (1..).zip(steps) {
                match step {
                    0 => if let Some((executor, _)) = scheduler.get(List::Fresh, 0) {
                        scheduler.take(List::Fresh, 0);
                        let time = &mut times[names.iter().position(|name| *name == executor).unwrap()];
                        // The claim's answer tells of a task that was not due yet.
                        out.push_back((executor, Some(std::mem::replace(time, u64::MAX)).filter(|ms| (now + 1..u64::MAX).contains(ms))));
                    },
                    1 => if let Some((executor, next_ms)) = out.pop_front() {
                        scheduler.note_claim(&executor, List::Fresh, 1, &claim(1, next_ms, false), now);
                    },
                    _ => {
                        scheduler.expect(&names[index], now + ahead);
                        times[index] = times[index].min(now + ahead);
                    }
                }
                let [fresh, _] = listed(&mut scheduler, now);
                for (name, time) in names.iter().zip(times) {
                    prop_assert!(time > now || fresh.contains(&&**name), "{name} is due and not listed");
                }
            }
        }
    }
}

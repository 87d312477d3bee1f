//! When each executor is next worth a claim, and whose turn it is. An entry that is too early costs one empty claim.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

#[derive(Default)]
pub struct Agenda {
    entries: Mutex<Entries>,
    pub(super) changed: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// With the executor's last turn, so that the one that has waited longest is first.
    Due(u64),
    AtMs(u64),
}

#[derive(Default)]
struct Entries {
    places: HashMap<Arc<str>, Place>,
    order: BTreeSet<(Place, Arc<str>)>,
    last_turns: HashMap<Arc<str>, u64>,
    turns: u64,
    /// The executors whose last turn left due tasks behind.
    backlogs: HashSet<Arc<str>>,
}

impl Entries {
    fn remove(&mut self, executor: &str) -> Option<Arc<str>> {
        let (executor, place) = self.places.remove_entry(executor)?;
        self.order.take(&(place, executor)).map(|(_, executor)| executor)
    }

    fn put(&mut self, executor: &str, place: Place) {
        let executor = self.remove(executor).unwrap_or_else(|| executor.into());
        self.places.insert(executor.clone(), place);
        self.order.insert((place, executor));
    }
}

impl Agenda {
    pub fn expect(&self, executor: &str, ms: u64) {
        let mut entries = self.entries.lock().unwrap();
        if entries.places.get(executor).is_none_or(|known| Place::AtMs(ms) < *known) {
            entries.put(executor, Place::AtMs(ms));
            self.changed.notify_one();
        }
    }

    /// Marks the executors whose time has come as due. Returns the next time after that.
    pub(super) fn advance(&self, now_ms: u64) -> u64 {
        let mut entries = self.entries.lock().unwrap();
        loop {
            match entries.order.range((Place::AtMs(0), Arc::default())..).next().cloned() {
                Some((Place::AtMs(ms), executor)) if ms <= now_ms => {
                    let last_turn = entries.last_turns.get(&executor).copied().unwrap_or(0);
                    entries.put(&executor, Place::Due(last_turn));
                }
                Some((Place::AtMs(ms), _)) => return ms,
                _ => return u64::MAX,
            }
        }
    }

    /// In turn. The agenda may be changed on the way.
    pub(super) fn due(&self) -> impl Iterator<Item = Arc<str>> {
        let after = |bound: Bound<&(Place, Arc<str>)>| {
            let entries = self.entries.lock().unwrap();
            let next = entries.order.range((bound, Bound::Unbounded)).next();
            next.filter(|(place, _)| matches!(place, Place::Due(_))).cloned()
        };
        std::iter::successors(after(Bound::Unbounded), move |last| after(Bound::Excluded(last))).map(|entry| entry.1)
    }

    /// Call it before the claim is sent, so that news that comes meanwhile is kept.
    pub(super) fn clear(&self, executor: &str) {
        self.entries.lock().unwrap().remove(executor);
    }

    pub(super) fn has_backlog(&self, executor: &str) -> bool {
        self.entries.lock().unwrap().backlogs.contains(executor)
    }

    /// A claim that got any of an executor's tasks was its turn, so the others come first now.
    pub(super) fn note_claim(&self, executor: &Arc<str>, got_any: bool, more_is_due: bool) {
        let mut entries = self.entries.lock().unwrap();
        if !more_is_due {
            entries.backlogs.remove(executor);
        } else if got_any {
            entries.backlogs.insert(executor.clone());
        }
        if !got_any {
            return;
        }
        entries.turns += 1;
        let turn = entries.turns;
        entries.last_turns.insert(executor.clone(), turn);
        if matches!(entries.places.get(executor), Some(Place::Due(_))) {
            entries.put(executor, Place::Due(turn));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn executors_are_due_from_their_earliest_time_and_the_longest_unserved_is_first(
            steps in prop::collection::vec((0..4, 0..6_usize, 0..20_u64), 0..80),
        ) {
            let names: Vec<Arc<str>> = (0..6).map(|index| format!("e{index}").into()).collect();
            let (agenda, mut times, mut turns) = (Agenda::default(), [u64::MAX; 6], [0; 6]);
            for (now, (step, index, ahead)) in (1..).zip(steps) {
                match step {
                    0 => {
                        agenda.clear(&names[index]);
                        times[index] = u64::MAX;
                    }
                    1 => {
                        agenda.note_claim(&names[index], true, true);
                        turns[index] = now;
                    }
                    _ => {
                        agenda.expect(&names[index], now + ahead);
                        times[index] = times[index].min(now + ahead);
                    }
                }
                let next = times.into_iter().filter(|ms| *ms > now).min().unwrap_or(u64::MAX);
                prop_assert_eq!(agenda.advance(now), next);
                let mut due: Vec<usize> = (0..6).filter(|index| times[*index] <= now).collect();
                due.sort_by_key(|index| turns[*index]);
                prop_assert!(agenda.due().eq(due.into_iter().map(|index| names[index].clone())));
            }
        }
    }
}

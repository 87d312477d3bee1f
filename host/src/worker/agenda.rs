//! When each executor is next worth a claim, and whose turn it is. An entry that is too early costs one empty claim.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::queue::BATCH_TASKS;

/// Executors with a long backlog come after the others, so that those stay on time, but for no more turns than this.
const MOST_TURNS_BEFORE_A_LONG_BACKLOG: u64 = 32;

#[derive(Default)]
pub struct Agenda {
    entries: Mutex<Entries>,
    pub(super) changed: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Due { long_backlog: bool, last_turn: u64 },
    AtMs(u64),
}

#[derive(Default)]
struct Entries {
    places: HashMap<Arc<str>, Place>,
    order: BTreeSet<(Place, Arc<str>)>,
    records: HashMap<Arc<str>, Record>,
    turns: u64,
    last_turn_of_a_long_backlog: u64,
}

#[derive(Clone, Copy, Default)]
struct Record {
    last_turn: u64,
    /// How many of its tasks have been taken since it last had no more due.
    streak: usize,
}

impl Record {
    fn has_long_backlog(self) -> bool {
        self.streak >= BATCH_TASKS
    }

    fn place_when_due(self) -> Place {
        Place::Due { long_backlog: self.has_long_backlog(), last_turn: self.last_turn }
    }
}

impl Entries {
    fn record(&self, executor: &str) -> Record {
        self.records.get(executor).copied().unwrap_or_default()
    }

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
                    let place = entries.record(&executor).place_when_due();
                    entries.put(&executor, place);
                }
                Some((Place::AtMs(ms), _)) => return ms,
                _ => return u64::MAX,
            }
        }
    }

    /// In turn. The agenda may be changed on the way.
    pub(super) fn due(&self) -> impl Iterator<Item = Arc<str>> {
        let entries = self.entries.lock().unwrap();
        let long_first = entries.turns - entries.last_turn_of_a_long_backlog >= MOST_TURNS_BEFORE_A_LONG_BACKLOG;
        [long_first, !long_first].into_iter().flat_map(|long_backlog| self.due_with(long_backlog))
    }

    fn due_with(&self, long_backlog: bool) -> impl Iterator<Item = Arc<str>> {
        let next = move |from: Bound<&(Place, Arc<str>)>| {
            let entries = self.entries.lock().unwrap();
            let entry = entries.order.range((from, Bound::Unbounded)).next()?;
            matches!(entry.0, Place::Due { long_backlog: its, .. } if its == long_backlog).then(|| entry.clone())
        };
        let first = next(Bound::Included(&(Place::Due { long_backlog, last_turn: 0 }, Arc::default())));
        std::iter::successors(first, move |last| next(Bound::Excluded(last))).map(|(_, executor)| executor)
    }

    /// Call it before the claim is sent, so that news that comes meanwhile is kept.
    pub(super) fn clear(&self, executor: &str) {
        self.entries.lock().unwrap().remove(executor);
    }

    /// Whether its last turn left due tasks behind.
    pub(super) fn has_backlog(&self, executor: &str) -> bool {
        self.entries.lock().unwrap().record(executor).streak > 0
    }

    /// A claim that took any of an executor's tasks was its turn, so the others come first now.
    pub(super) fn note_claim(&self, executor: &Arc<str>, taken: usize, more_is_due: bool) {
        let mut entries = self.entries.lock().unwrap();
        let mut record = entries.record(executor);
        if taken > 0 {
            entries.turns += 1;
            record.last_turn = entries.turns;
            if record.has_long_backlog() {
                entries.last_turn_of_a_long_backlog = entries.turns;
            }
        }
        record.streak = if more_is_due { record.streak.saturating_add(taken) } else { 0 };
        entries.records.insert(executor.clone(), record);
        if matches!(entries.places.get(executor), Some(Place::Due { .. })) {
            entries.put(executor, record.place_when_due());
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_long_backlog_comes_last_but_not_for_ever() {
        let (agenda, long, timely) = (Agenda::default(), Arc::from("long"), Arc::from("timely"));
        let first_after = |executor, taken, more_is_due| {
            agenda.note_claim(executor, taken, more_is_due);
            ["long", "timely"].iter().for_each(|executor| agenda.expect(executor, 0));
            agenda.advance(0);
            agenda.due().next().unwrap()
        };
        first_after(&long, BATCH_TASKS, true);
        assert_eq!(first_after(&long, BATCH_TASKS, true), timely);
        (1..MOST_TURNS_BEFORE_A_LONG_BACKLOG).for_each(|_| assert_eq!(first_after(&timely, 1, false), timely));
        assert_eq!(first_after(&timely, 1, false), long);
        assert_eq!(first_after(&long, BATCH_TASKS, true), timely);
    }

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
                        agenda.note_claim(&names[index], 1, true);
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

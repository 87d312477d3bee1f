//! When each executor is next worth a claim, and whose turn it is. An entry that is too early costs one empty claim.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound;
use std::sync::{Arc, Mutex};

use tokio::sync::Notify;

use crate::queue::BATCH_TASKS;
use crate::queue::claim::Claim;

/// A rank waits for those before it, but for no more of their turns than this.
const MOST_TURNS_PASSED_OVER: u64 = 32;
/// Redis does not announce a resume, or room that another daemon made, so a held executor is asked for this often.
const RECHECK_MS: u64 = 100;
/// An executor that waits for its rate is asked for this often, in case the manifest has changed.
const LONGEST_REST_MS: u64 = 1000;

#[derive(Default)]
pub struct Agenda {
    entries: Mutex<Entries>,
    pub(super) changed: Notify,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    KeepsUp,
    LongBacklog,
    /// A pause or its concurrency most likely still holds it.
    Held,
}

const RANKS: [Rank; 3] = [Rank::KeepsUp, Rank::LongBacklog, Rank::Held];

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    Due { rank: Rank, last_turn: u64 },
    AtMs(u64),
}

#[derive(Default)]
struct Entries {
    places: HashMap<Arc<str>, Place>,
    order: BTreeSet<(Place, Arc<str>)>,
    records: HashMap<Arc<str>, Record>,
    turns: u64,
    /// For each rank, how many turns those before it have had since its last.
    passed_over: [u64; RANKS.len()],
}

#[derive(Clone, Copy, Default)]
struct Record {
    last_turn: u64,
    /// How many of its tasks have been taken since it last had no more that could start.
    streak: usize,
    /// Until then, a pause or a limit makes news of due tasks useless.
    rests_until_ms: u64,
    /// Nothing says that the hold ends with the rest.
    is_held: bool,
    /// One of its attempts has ended since the last claim was sent, whose answer may therefore be stale.
    made_way: bool,
}

impl Record {
    fn rank(self) -> Rank {
        match self {
            Self { is_held: true, .. } => Rank::Held,
            Self { streak: BATCH_TASKS.., .. } => Rank::LongBacklog,
            _ => Rank::KeepsUp,
        }
    }

    fn place_when_due(self) -> Place {
        Place::Due { rank: self.rank(), last_turn: self.last_turn }
    }
}

impl Entries {
    fn record(&self, executor: &str) -> Record {
        self.records.get(executor).copied().unwrap_or_default()
    }

    /// Moves its place, if it has one, to where the new record puts it.
    fn set_record(&mut self, executor: &Arc<str>, record: Record, now_ms: u64) {
        self.records.insert(executor.clone(), record);
        match self.places.get(executor) {
            Some(&place) if record.rests_until_ms > now_ms => {
                self.put(executor, place.max(Place::AtMs(record.rests_until_ms)));
            }
            Some(Place::Due { .. }) => self.put(executor, record.place_when_due()),
            _ => {}
        }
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
    /// A task of the executor is due then.
    pub fn expect(&self, executor: &str, ms: u64) {
        let mut entries = self.entries.lock().unwrap();
        let place = Place::AtMs(ms.max(entries.record(executor).rests_until_ms));
        if entries.places.get(executor).is_none_or(|known| place < *known) {
            entries.put(executor, place);
            self.changed.notify_one();
        }
    }

    /// An attempt has ended that others of the executor may have waited for.
    pub(super) fn make_way(&self, executor: &Arc<str>) {
        let mut entries = self.entries.lock().unwrap();
        let record = Record { rests_until_ms: 0, is_held: false, made_way: true, ..entries.record(executor) };
        entries.set_record(executor, record, 0);
        drop(entries);
        self.expect(executor, 0);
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
        let (passed_over, mut ranks) = (self.entries.lock().unwrap().passed_over, RANKS);
        ranks.sort_by_key(|rank| passed_over[*rank as usize] < MOST_TURNS_PASSED_OVER);
        ranks.into_iter().flat_map(|rank| self.due_with(rank))
    }

    fn due_with(&self, rank: Rank) -> impl Iterator<Item = Arc<str>> {
        let next = move |from: Bound<&(Place, Arc<str>)>| {
            let entries = self.entries.lock().unwrap();
            let entry = entries.order.range((from, Bound::Unbounded)).next()?;
            matches!(entry.0, Place::Due { rank: its, .. } if its == rank).then(|| entry.clone())
        };
        let first = next(Bound::Included(&(Place::Due { rank, last_turn: 0 }, Arc::default())));
        std::iter::successors(first, move |last| next(Bound::Excluded(last))).map(|(_, executor)| executor)
    }

    /// Call it before the claim is sent, so that news that comes meanwhile is kept.
    pub(super) fn clear(&self, executor: &str) {
        let mut entries = self.entries.lock().unwrap();
        entries.remove(executor);
        if let Some(record) = entries.records.get_mut(executor) {
            record.made_way = false;
        }
    }

    /// Whether its last turn left due tasks behind.
    pub(super) fn has_backlog(&self, executor: &str) -> bool {
        self.entries.lock().unwrap().record(executor).streak > 0
    }

    /// A claim was the executor's turn, even if it gave nothing, unless those before it had used up the batch.
    pub(super) fn note_claim(&self, executor: &Arc<str>, claim: &Claim, now_ms: u64) {
        let mut entries = self.entries.lock().unwrap();
        let (mut record, more_is_due) = (entries.record(executor), claim.next_ms == Some(0));
        if claim.taken > 0 || !more_is_due {
            entries.turns += 1;
            record.last_turn = entries.turns;
            let (own, later) = entries.passed_over[record.rank() as usize..].split_first_mut().expect("its rank");
            *own = 0;
            later.iter_mut().for_each(|turns| *turns += 1);
        }
        record.streak = if more_is_due { record.streak.saturating_add(claim.taken) } else { 0 };
        (record.rests_until_ms, record.is_held) = match claim.next_ms {
            _ if !claim.held_back || record.made_way => (0, false),
            // A start that a rate allows is lost if it is late, so it keeps its rank.
            Some(next_ms) => (next_ms.min(now_ms + LONGEST_REST_MS), false),
            None => (now_ms + RECHECK_MS, true),
        };
        entries.set_record(executor, record, now_ms);
        drop(entries);
        if let Some(next_ms) = claim.next_ms {
            self.expect(executor, next_ms);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn claim(taken: usize, next_ms: Option<u64>, held_back: bool) -> Claim {
        Claim { tasks: Vec::new(), taken, next_ms, held_back }
    }

    fn due_at(agenda: &Agenda, now_ms: u64) -> Vec<String> {
        agenda.advance(now_ms);
        agenda.due().map(|executor| executor.to_string()).collect()
    }

    #[test]
    fn a_long_backlog_and_a_held_executor_come_last_but_not_for_ever() {
        for last in [claim(BATCH_TASKS, Some(0), false), claim(0, None, true)] {
            let agenda = Agenda::default();
            let first_after = |executor: &str, claim| {
                agenda.note_claim(&executor.into(), claim, 0);
                ["last", "timely"].iter().for_each(|executor| agenda.expect(executor, 0));
                due_at(&agenda, RECHECK_MS).remove(0)
            };
            let one = claim(1, None, false);
            first_after("last", &last);
            assert_eq!(first_after("last", &last), "timely");
            (1..MOST_TURNS_PASSED_OVER).for_each(|_| assert_eq!(first_after("timely", &one), "timely"));
            assert_eq!(first_after("timely", &one), "last");
            assert_eq!(first_after("last", &last), "timely");
        }
    }

    #[test]
    fn a_held_executor_rests_until_its_recheck_its_rate_or_the_end_of_an_attempt() {
        let (agenda, executor) = (Agenda::default(), Arc::from("e"));
        let next_after = |claim, meanwhile: &dyn Fn()| {
            agenda.clear("e");
            meanwhile();
            agenda.note_claim(&executor, &claim, 1000);
            agenda.expect("e", 0);
            agenda.advance(1000)
        };
        let (glance, settle) = (|| agenda.expect("e", 0), || agenda.make_way(&executor));
        assert_eq!(next_after(claim(0, None, true), &glance), 1000 + RECHECK_MS);
        assert_eq!(next_after(claim(1, Some(1010), true), &glance), 1010);
        assert_eq!(next_after(claim(1, Some(9000), true), &glance), 1000 + LONGEST_REST_MS);
        assert!(due_at(&agenda, 1000).is_empty());
        settle();
        assert_eq!(due_at(&agenda, 1000), ["e"]);
        next_after(claim(0, None, true), &settle);
        assert_eq!(due_at(&agenda, 1000), ["e"]);
    }

    #[test]
    fn an_executor_whose_rate_allows_a_start_goes_before_backlogs_and_held_ones() {
        let agenda = Agenda::default();
        agenda.note_claim(&"paused".into(), &claim(0, None, true), 0);
        agenda.note_claim(&"long".into(), &claim(BATCH_TASKS, Some(0), false), 0);
        agenda.note_claim(&"rated".into(), &claim(1, Some(500), true), 0);
        ["paused", "long", "rated"].iter().for_each(|executor| agenda.expect(executor, 0));
        assert_eq!(due_at(&agenda, 499), ["long", "paused"]);
        assert_eq!(due_at(&agenda, 500), ["rated", "long", "paused"]);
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
                        agenda.note_claim(&names[index], &claim(ahead as usize % 2, None, false), now);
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

//! Random steps of producers, operators and daemons through the real scripts, against a simple model of a queue. A time
//! is either long past or far ahead, so the clock plays no part.

mod daemon;
mod producer;
mod steps;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use ondue::queue::daemons::{Heartbeat, Presence, Retention};
use ondue::queue::events::{Events, Interest};
use ondue::{Counts, Cursor, Filter, Queue};
use proptest::prelude::*;

use crate::prelude::*;
use steps::{IDS, Step};

const EXECUTORS: [&str; 4] = ["free", "limited", "rated", "once"];
const FAR: u64 = 4_000_000_000_000;

/// What a producer asks for.
#[derive(Debug, Clone, Default)]
struct Asked {
    executor: usize,
    group: Option<u8>,
    due: u64,
    /// Whether it expires at once, if it has an expiry.
    expires_soon: Option<bool>,
    is_large: bool,
    /// Makes its `param` unique.
    tag: usize,
}

#[derive(Debug, Clone, Default)]
struct Modelled {
    asked: Asked,
    /// The order in which tasks were made.
    serial: usize,
    state: State,
    token: String,
    attempts: u32,
    lost: u32,
    has_own_due: bool,
    admitted: bool,
    holds_group: bool,
    lane: Option<Lane>,
    is_marked: bool,
    cancelling: bool,
    replacement: Option<Box<Modelled>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Lane {
    Suspects,
    Key(u8),
}

impl Modelled {
    fn has_expired(&self) -> bool {
        self.asked.expires_soon == Some(true) && self.asked.due < FAR && !self.admitted && self.lost == 0
    }
}

struct Model<'a> {
    world: &'a World,
    queue: Queue,
    tasks: BTreeMap<u8, Modelled>,
    members: Vec<(u8, Asked)>,
    /// The ids of tasks that the history has dropped.
    dropped: BTreeMap<u8, State>,
    paused: BTreeSet<usize>,
    is_rate_spent: bool,
    /// Every attempt that has not been settled, whose token may be stale.
    attempts: Vec<daemon::Attempt>,
    /// By executor and key: the value, and who has reserved it since when.
    state: BTreeMap<(usize, u8), u64>,
    reservations: BTreeMap<(usize, u8), (u64, u8)>,
    published: usize,
    done: u64,
    serial: usize,
    /// The finish events that Redis has sent, and those that it should have, since the last step.
    heard: Arc<Mutex<Vec<(String, State)>>>,
    finished: Vec<(String, State)>,
}

impl<'a> Model<'a> {
    fn new(world: &'a World) -> Self {
        world.redis().run("FLUSHALL");
        let heard = Arc::<Mutex<Vec<_>>>::default();
        let shared = heard.clone();
        let queue = world.queue.clone().observed(Interest::All, move |events: Events| {
            for batch in events.finished {
                shared.lock().unwrap().extend(batch.ids.into_iter().map(|id| (id, batch.state)));
            }
        });
        // A daemon comes and goes, which leaves its settings.
        let report = json!({ "id": "d", "host": "", "pid": 0, "version": "", "started_ms": 0, "plugins": [] });
        let (report, retention) = (serde_json::from_value(report).unwrap(), Retention::new(1000, HOUR));
        let (presence, report) = (&Presence::default(), Some((&report, &retention)));
        block_on(queue.heartbeat(&Heartbeat { daemon: "d", live_for: HOUR, presence, report, may_forget: false }))
            .unwrap();
        block_on(queue.withdraw("d")).unwrap();

        let (tasks, members, dropped, paused, attempts, state, reservations, finished) = Default::default();
        let (is_rate_spent, published, done, serial) = Default::default();
        Self {
            world,
            queue,
            tasks,
            members,
            dropped,
            paused,
            is_rate_spent,
            attempts,
            state,
            reservations,
            published,
            done,
            serial,
            heard,
            finished,
        }
    }

    fn take(&mut self, step: Step) {
        let attempts = self.attempts.len();
        match step {
            Step::Add { id, asked, replace } => self.add(id, asked, replace),
            Step::Zadd { id, asked } => self.zadd(id, asked),
            Step::Move { id, due } => self.move_to(id, due),
            Step::Cancel(id) => self.cancel(id),
            Step::Retry(id) => self.retry(id),
            Step::Delete(id) => self.delete(id),
            Step::Bulk { change, executor, state } => self.bulk(change, executor, state),
            Step::SetPaused { executor, paused } => self.set_paused(executor, paused),
            Step::Claim { executor, most, with_intake } => self.claim(executor, most, with_intake),
            Step::NextRateSlot => self.next_rate_slot(),
            Step::Sweep => self.sweep(),
            Step::DropHistory => self.drop_history(),
            _ if attempts == 0 => {}
            Step::Mark(attempt) => self.mark(attempt.index(attempts)),
            Step::Read { attempt, key } => self.read(attempt.index(attempts), key),
            Step::Settle { attempt, outcome } => self.settle(attempt.index(attempts), outcome),
            Step::LoseLease(attempt) => self.lose_lease(attempt.index(attempts)),
        }
        let [heard, finished] = [&mut *self.heard.lock().unwrap(), &mut self.finished].map(|events| {
            events.sort();
            std::mem::take(events)
        });
        assert_eq!(heard, finished, "the finish events");
    }

    fn new_task(&mut self, asked: Asked) -> Modelled {
        self.serial += 1;
        Modelled { asked, serial: self.serial, ..Modelled::default() }
    }

    fn finish(&mut self, id: u8, state: State) {
        let task = self.tasks.get_mut(&id).unwrap();
        (task.state, task.holds_group, task.lane) = (state, false, None);
        self.done += u64::from(state == State::Done);
        self.finished.push((id.to_string(), state));
    }

    /// Each task is listed once, in its state, and counted, and every effect has happened once.
    fn compare(&self) {
        let listed = block_on(self.queue.list(&Filter::default(), Cursor::default(), usize::MAX)).unwrap().tasks;
        let seen = listed.iter().map(|task| {
            (task.id.parse().unwrap(), task.state, task.attempts, task.lost_leases, task.param.to_string())
        });
        let stored =
            self.tasks.iter().map(|(id, task)| (*id, task.state, task.attempts, task.lost, task.asked.param()));
        let incoming = self.members.iter().map(|(id, asked)| (*id, State::Incoming, 0, 0, asked.param()));
        let expected = stored
            .chain(incoming)
            .map(|(id, state, attempts, lost, param)| (id, state, attempts, lost, param.to_string()));
        let (mut seen, mut expected): (Vec<_>, Vec<_>) = (seen.collect(), expected.collect());
        seen.sort();
        expected.sort();
        assert_eq!(seen, expected);

        let mut counts = Counts::default();
        expected.iter().for_each(|(_, state, ..)| *counts.of(*state) += 1);
        assert_eq!(self.world.stats().counts, Counts { done: self.done, ..counts });
        for (id, state) in &self.dropped {
            let task = self.world.show(&id.to_string());
            assert_eq!((task.state, task.details_dropped), (*state, true));
        }
        let state: BTreeMap<String, u64> = self.world.redis().call(("HGETALL", self.world.key("state")));
        let field = |(executor, key): &(usize, u8)| format!("{}\0{key}", EXECUTORS[*executor]);
        assert_eq!(state, self.state.iter().map(|(key, value)| (field(key), *value)).collect());
        assert_eq!(self.world.stream("out").len(), self.published);
    }

    /// With every task deleted, Redis keeps nothing for them, with no claim or sweep to tidy up.
    fn empty(&mut self) {
        while !self.attempts.is_empty() {
            self.settle(0, steps::Outcome::Fail);
        }
        // The first delete of an id may leave a member that has it too.
        (0..2 * IDS).for_each(|id| self.take(Step::Delete(id % IDS)));
        let may_stay =
            ["meta", "counts", "receipts", "receipt-times", "state", "stream:out", "rates", "holds", "holds-version"];
        let mut left: Vec<String> = self.world.redis().call(("KEYS", "*"));
        left.retain(|key| may_stay.iter().all(|name| *key != self.world.key(name)));
        assert!(left.is_empty(), "{left:?}");
        let meta: BTreeSet<String> = self.world.redis().call(("HKEYS", self.world.key("meta")));
        let totals = ["history_tasks", "history_bytes", "failure_bytes", "id_count"];
        assert!(totals.iter().all(|total| !meta.contains(*total)), "{meta:?}");
    }
}

#[test]
fn the_scripts_agree_with_the_model() {
    let world = World::standalone(&[]);
    let seed = std::env::var("SEED").map_or_else(|_| rand::random::<u32>().into(), |seed| seed.parse().unwrap());
    // Straight to the stream, as the harness shows what a test prints only if it fails.
    std::io::Write::write_all(&mut std::io::stderr(), format!("the model test has SEED={seed}\n").as_bytes()).unwrap();
    let config = ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(seed), ..seeded(300) };
    proptest!(config, |(steps in steps::steps())| {
        let mut model = Model::new(&world);
        for (count, step) in (1..).zip(steps) {
            model.take(step);
            if count % 10 == 0 {
                model.compare();
            }
        }
        model.compare();
        model.empty();
    });
}

//! Random adds, moves, cancels, claims, settlements and lost leases through the real scripts, against a simple model.
//! A time is either long past or far ahead, so the clock plays no part.

use std::collections::BTreeMap;

use ondue::Queue;
use ondue::queue::claim::Want;
use ondue::queue::settle::{Ending, Settlement};
use ondue::queue::upkeep::Keep;
use ondue::task::Key;
use ondue::task::limits::Limits;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::prelude::*;

const EXECUTORS: [&str; 2] = ["free", "limited"];
const FAR: u64 = 4_000_000_000_000;

#[derive(Debug, Clone)]
enum Step {
    Add {
        id: u8,
        new: Modelled,
        replace: bool,
    },
    Move {
        id: u8,
        due: u64,
    },
    Cancel(u8),
    Retry(u8),
    Delete(u8),
    Claim {
        executor: usize,
        most: usize,
    },
    /// One attempt ever claimed, whose token may be stale. `Scheduled` is a retry, at once or far ahead.
    Settle {
        attempt: Index,
        state: State,
        later: bool,
    },
    LoseLease(Index),
}

#[derive(Debug, Clone, Default)]
struct Modelled {
    executor: usize,
    group: Option<u8>,
    due: u64,
    large: bool,
    /// The order in which tasks were made.
    serial: usize,
    state: State,
    token: String,
    attempts: u32,
    lost: u32,
    holds: bool,
    cancelling: bool,
    replacement: Option<Box<Modelled>>,
}

fn step() -> impl Strategy<Value = Step> {
    let (id, due) = (0..10_u8, prop_oneof![4 => 1000..1006_u64, 1 => Just(FAR)]);
    let new = (0..2_usize, prop::option::weighted(0.7, 0..2_u8), due.clone(), prop::bool::weighted(0.1))
        .prop_map(|(executor, group, due, large)| Modelled { executor, group, due, large, ..Modelled::default() });
    let state = prop::sample::select(&[State::Done, State::Done, State::Dead, State::Scheduled]);
    prop_oneof![
        6 => (id.clone(), new, any::<bool>()).prop_map(|(id, new, replace)| Step::Add { id, new, replace }),
        2 => (id.clone(), due).prop_map(|(id, due)| Step::Move { id, due }),
        2 => id.clone().prop_map(Step::Cancel),
        1 => id.clone().prop_map(Step::Retry),
        1 => id.prop_map(Step::Delete),
        5 => (0..2_usize, 1..6_usize).prop_map(|(executor, most)| Step::Claim { executor, most }),
        6 => (any::<Index>(), state, prop::bool::weighted(0.2)).prop_map(|(attempt, state, later)| Step::Settle { attempt, state, later }),
        1 => any::<Index>().prop_map(Step::LoseLease),
    ]
}

fn limits(executor: usize) -> Limits {
    if executor == 0 {
        Limits::default()
    } else {
        Limits { concurrency: Some(3), group_concurrency: 2, ..Limits::default() }
    }
}

struct Model<'a> {
    world: &'a World,
    queue: Queue,
    tasks: BTreeMap<u8, Modelled>,
    /// The id, executor and token of every attempt that has not been settled.
    attempts: Vec<(u8, usize, String)>,
    done: u64,
    steps: usize,
}

impl Model<'_> {
    fn take(&mut self, step: Step) {
        self.steps += 1;
        let queue = self.queue.clone();
        match step {
            Step::Add { id, new, replace } => self.add(id, Modelled { serial: self.steps, ..new }, replace),
            Step::Move { id, due } => {
                self.change(id, block_on(queue.move_to(&id.to_string(), When::AtMs(due))), |task| {
                    (task.state == State::Scheduled).then(|| (task.due, task.holds) = (due, false))
                })
            }
            Step::Cancel(id) => self.change(id, block_on(queue.cancel(&id.to_string())), |task| match task.state {
                State::Scheduled => Some((task.state, task.holds) = (State::Cancelled, false)),
                State::Running => Some((task.cancelling, task.replacement) = (true, None)),
                _ => None,
            }),
            Step::Retry(id) => {
                let answer = block_on(queue.retry(&id.to_string()));
                let now = if let Ok(Change::Done { due_ms, .. }) = answer { due_ms } else { 0 };
                self.change(id, answer, |task| {
                    let may = task.state.is_finished() || (task.state == State::Scheduled && task.attempts > 0);
                    may.then(|| (task.state, task.due, task.attempts, task.lost) = (State::Scheduled, now, 0, 0))
                });
            }
            Step::Delete(id) => {
                self.change(id, block_on(queue.delete(&id.to_string())), |task| {
                    (task.state != State::Running).then_some(())
                });
                self.tasks.retain(|other, task| *other != id || task.state == State::Running);
            }
            Step::Claim { executor, most } => self.claim(executor, most),
            Step::Settle { attempt, state, later } if !self.attempts.is_empty() => {
                self.settle(attempt.index(self.attempts.len()), state, later)
            }
            Step::LoseLease(attempt) if !self.attempts.is_empty() => {
                self.lose_lease(&attempt.get(&self.attempts).2.clone())
            }
            Step::Settle { .. } | Step::LoseLease(_) => {}
        }
    }

    fn add(&mut self, id: u8, new: Modelled, replace: bool) {
        let mut task = task(EXECUTORS[new.executor], Self::param(&new)).id(id.to_string()).due(When::AtMs(new.due));
        (task.group, task.replace) = (new.group.map(|group| group.to_string()), replace);
        let expected = match self.tasks.get_mut(&id) {
            Some(old) if !replace => Addition::Exists(old.state),
            Some(old) if old.state == State::Running => {
                old.replacement = Some(new.into());
                Addition::Deferred
            }
            _ => self.tasks.insert(id, new).map_or(Addition::Created, |_| Addition::Replaced),
        };
        assert_eq!(block_on(self.queue.add(task)).unwrap().outcome, expected);
    }

    fn param(task: &Modelled) -> Value {
        json!([task.serial, "x".repeat(if task.large { 5000 } else { 0 })])
    }

    fn change(&mut self, id: u8, answer: ondue::Result<Change>, change: impl FnOnce(&mut Modelled) -> Option<()>) {
        let answer = answer.unwrap();
        match self.tasks.get_mut(&id) {
            Some(task) => assert_eq!(change(task).is_some(), matches!(answer, Change::Done { .. }), "{answer:?}"),
            None => assert_eq!(answer, Change::UnknownId),
        }
    }

    fn may_start(&self, executor: usize) -> Vec<u8> {
        let of_executor = || self.tasks.iter().filter(|(_, task)| task.executor == executor);
        let may = |task: &Modelled| {
            let in_group = || of_executor().map(|(_, other)| other).filter(|other| other.group == task.group);
            let is_ahead = |other: &&Modelled| {
                other.holds || (other.state == State::Scheduled && (other.due, other.serial) < (task.due, task.serial))
            };
            task.group.is_none()
                || task.holds
                || in_group().filter(is_ahead).count() < limits(executor).group_concurrency as usize
        };
        of_executor()
            .filter(|(_, task)| task.state == State::Scheduled && task.due < FAR && may(task))
            .map(|(id, _)| *id)
            .collect()
    }

    fn claim(&mut self, executor: usize, most: usize) {
        let (allowed, limits) = (self.may_start(executor), limits(executor));
        let running =
            self.tasks.values().filter(|task| task.executor == executor && task.state == State::Running).count();
        let room = most.min(limits.concurrency.map_or(most, |most| most as usize - running));
        let mut claimed = 0;
        // A claim may stop short, so long as it says to ask again.
        for round in 0.. {
            assert!(round < 50, "the claims make no progress");
            let token = Key::random().to_string();
            let want = Want {
                executor: EXECUTORS[executor],
                token: &token,
                most: most - claimed,
                digest: b"",
                limits: &limits,
            };
            let claim = block_on(self.queue.claim(&[want], HOUR)).unwrap().remove(0);
            claimed += claim.tasks.len();
            for task in claim.tasks {
                let id = task.id.parse().unwrap();
                assert!(allowed.contains(&id), "{id} started, but only {allowed:?} may");
                let modelled = self.tasks.get_mut(&id).unwrap();
                assert_eq!(task.open(&"q".into(), &"e".into()).unwrap().param, Self::param(modelled).to_string());
                (modelled.state, modelled.token, modelled.holds) =
                    (State::Running, token.clone(), modelled.group.is_some());
                modelled.attempts += 1;
                self.attempts.push((id, executor, token.clone()));
            }
            if claimed >= most || claim.held_back || claim.next_ms.is_none_or(|next| next > now_ms() + 60_000) {
                break;
            }
        }
        assert_eq!(claimed, room.min(allowed.len()), "{allowed:?} may start");
    }

    fn settle(&mut self, attempt: usize, state: State, later: bool) {
        let (id, executor, token) = self.attempts.remove(attempt);
        let delay = Some(24 * 365 * 90 * HOUR).filter(|_| later);
        let group = self.tasks.get(&id).and_then(|task| task.group).map(|group| group.to_string());
        let ending = Ending {
            state,
            delay,
            group,
            ran: true,
            error: (state != State::Done).then(|| "no".into()),
            ..Ending::default()
        };
        let (name, last) = (id.to_string(), self.attempts.iter().all(|(_, _, other)| *other != token));
        let settlement =
            Settlement { executor: EXECUTORS[executor], token: &token, last, endings: vec![(&name, &ending)] };
        let rejections = block_on(self.queue.settle(Key::random(), &[settlement], Keep::default())).unwrap();
        let is_held = self.tasks.get(&id).is_some_and(|task| task.token == token);
        assert_eq!(rejections.is_empty(), is_held);
        if is_held {
            self.end_attempt(id, |task| (task.state, task.due) = (state, if later { FAR } else { task.due }));
        }
    }

    fn lose_lease(&mut self, token: &str) {
        self.world.redis().run(("ZADD", format!("{{{}}}:leases", self.queue.name()), "XX", 1, token));
        block_on(self.queue.reap(2)).unwrap();
        assert_eq!(block_on(self.queue.renew(&[token.into()], HOUR)).unwrap(), [token]);
        let held: Vec<u8> = self.tasks.iter().filter(|(_, task)| task.token == token).map(|(id, _)| *id).collect();
        for id in held {
            self.end_attempt(id, |task| {
                task.lost += 1;
                (task.state, task.attempts) =
                    if task.lost < 5 { (State::Scheduled, task.attempts - 1) } else { (State::Dead, task.attempts) };
            });
        }
    }

    fn end_attempt(&mut self, id: u8, conclude: impl FnOnce(&mut Modelled)) {
        let task = self.tasks.get_mut(&id).unwrap();
        if std::mem::take(&mut task.cancelling) {
            task.state = State::Cancelled
        } else {
            conclude(task)
        }
        task.token.clear();
        task.holds &= task.state == State::Scheduled;
        self.done += u64::from(task.state == State::Done);
        if let Some(replacement) = task.replacement.take() {
            *task = *replacement;
        }
    }

    /// Each task is listed once, in its state, and counted.
    fn compare(&self) {
        let mut listed =
            block_on(self.queue.list(&ondue::Filter::default(), ondue::Cursor::default(), 99)).unwrap().tasks;
        listed.sort_by(|a, b| a.id.cmp(&b.id));
        let seen: Vec<_> = listed
            .iter()
            .map(|task| (task.id.parse().unwrap(), task.state, task.attempts, task.lost_leases, task.param.to_string()))
            .collect();
        let expected: Vec<_> = self
            .tasks
            .iter()
            .map(|(id, task)| (*id, task.state, task.attempts, task.lost, Self::param(task).to_string()))
            .collect();
        assert_eq!(seen, expected);
        let mut counts = ondue::Counts::default();
        self.tasks.values().for_each(|task| *counts.of(task.state) += 1);
        assert_eq!(block_on(self.queue.stats()).unwrap().counts, ondue::Counts { done: self.done, ..counts });
    }

    /// With every task gone, only bookkeeping is left.
    fn empty(&mut self) {
        while !self.attempts.is_empty() {
            self.settle(0, State::Done, false);
        }
        (0..10).for_each(|id| self.take(Step::Delete(id)));
        (0..2).for_each(|executor| self.claim(executor, 1));
        let prefix = format!("{{{}}}:", self.queue.name());
        let keys: Vec<String> = self.world.redis().call(("KEYS", format!("{prefix}*")));
        let left: Vec<_> = keys
            .iter()
            .filter(|key| !["meta", "counts", "receipt:"].iter().any(|name| key[prefix.len()..].starts_with(name)))
            .collect();
        assert!(left.is_empty(), "{left:?}");
        assert!(!self.world.redis().call::<bool>(("HEXISTS", prefix + "meta", "history_bytes")));
    }
}

#[test]
fn the_scripts_agree_with_the_model() {
    let world = World::standalone(&[]);
    proptest!(seeded(150), |(steps in prop::collection::vec(step(), 20..120))| {
        world.redis().run("FLUSHALL");
        let mut model = Model { world: &world, queue: world.queue.clone(), tasks: BTreeMap::new(), attempts: Vec::new(), done: 0, steps: 0 };
        for step in steps {
            model.take(step);
            if model.steps.is_multiple_of(10) {
                model.compare();
            }
        }
        model.compare();
        model.empty();
    });
}

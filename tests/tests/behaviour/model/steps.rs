//! The steps that the model takes, and how often.

use ondue::BulkChange;
use proptest::prelude::*;
use proptest::sample::{Index, select};

use super::{Asked, EXECUTORS, FAR};
use crate::prelude::*;

pub const IDS: u8 = 10;
const KEYS: u8 = 2;

#[derive(Debug, Clone)]
pub enum Step {
    Add {
        id: u8,
        asked: Asked,
        replace: bool,
    },
    Zadd {
        id: u8,
        asked: Asked,
    },
    Move {
        id: u8,
        due: u64,
    },
    Cancel(u8),
    Retry(u8),
    Delete(u8),
    Bulk {
        change: BulkChange,
        executor: usize,
        state: State,
    },
    SetPaused {
        executor: usize,
        paused: bool,
    },
    Claim {
        executor: usize,
        most: usize,
        with_intake: bool,
    },
    /// Time passes until the rate allows another start.
    NextRateSlot,
    Sweep,
    DropHistory,
    Mark(Index),
    Read {
        attempt: Index,
        key: u8,
    },
    Settle {
        attempt: Index,
        outcome: Outcome,
    },
    LoseLease(Index),
}

#[derive(Debug, Clone)]
pub enum Outcome {
    Done { increments: Option<u8>, publishes: bool, follow_up: Option<(u8, Option<Asked>)> },
    Retry { later: bool },
    Snooze,
    Fail,
    HandBack,
    Expire,
}

/// A case uses one, two or all of the executors, so that some cases crowd a group. Every other case does little but add,
/// claim, read and commit for one executor, as conflicts need several such steps in a row.
pub fn steps() -> impl Strategy<Value = Vec<Step>> {
    let all: Vec<usize> = (0..EXECUTORS.len()).collect();
    let executors = prop_oneof![prop::sample::subsequence(all.clone(), 1..=2), Just(all)];
    let varied = executors.prop_flat_map(|executors| prop::collection::vec(step(executors), 20..160));
    prop_oneof![varied, prop::collection::vec(contending_step(), 100..200)]
}

fn contending_step() -> impl Strategy<Value = Step> {
    let add = |(id, tag)| Step::Add { id, asked: Asked { due: 1000, tag, ..Asked::default() }, replace: true };
    let done = |key| Outcome::Done { increments: Some(key), publishes: false, follow_up: None };
    prop_oneof![
        2 => (0..IDS, 0..1_000_000_usize).prop_map(add),
        2 => Just(Step::Claim { executor: 0, most: 5, with_intake: false }),
        6 => (any::<Index>(), 0..KEYS).prop_map(|(attempt, key)| Step::Read { attempt, key }),
        3 => (any::<Index>(), (0..KEYS).prop_map(done)).prop_map(|(attempt, outcome)| Step::Settle { attempt, outcome }),
        1 => step(vec![0]),
    ]
}

fn step(executors: Vec<usize>) -> impl Strategy<Value = Step> {
    let (id, key, executor) = (0..IDS, 0..KEYS, select(executors));
    let due = prop_oneof![6 => 1000..1006_u64, 1 => Just(FAR)];
    let (group, expires) = (prop::option::weighted(0.5, 0..2_u8), prop::option::weighted(0.2, any::<bool>()));
    let asked = (executor.clone(), group, due.clone(), expires, prop::bool::weighted(0.1), 0..1_000_000_usize)
        .prop_map(|(executor, group, due, expires_soon, is_large, tag)| Asked {
            executor,
            group,
            due,
            expires_soon,
            is_large,
            tag,
        });
    let follow_up = prop::option::weighted(0.2, (id.clone(), prop::option::weighted(0.7, asked.clone())));
    let outcome = prop_oneof![
        8 => (prop::option::weighted(0.7, key.clone()), any::<bool>(), follow_up)
            .prop_map(|(increments, publishes, follow_up)| Outcome::Done { increments, publishes, follow_up }),
        2 => prop::bool::weighted(0.3).prop_map(|later| Outcome::Retry { later }),
        4 => select(vec![Outcome::Snooze, Outcome::Fail, Outcome::HandBack, Outcome::HandBack, Outcome::Expire]),
    ];
    let change = select(&[BulkChange::Retry, BulkChange::Delete]);
    let state = select(&[State::Scheduled, State::Scheduled, State::Done, State::Dead]);
    prop_oneof![
        12 => (id.clone(), asked.clone(), any::<bool>()).prop_map(|(id, asked, replace)| Step::Add { id, asked, replace }),
        6 => (id.clone(), asked).prop_map(|(id, asked)| Step::Zadd { id, asked }),
        3 => (id.clone(), due).prop_map(|(id, due)| Step::Move { id, due }),
        3 => id.clone().prop_map(Step::Cancel),
        2 => id.clone().prop_map(Step::Retry),
        2 => id.prop_map(Step::Delete),
        1 => (change, executor.clone(), state).prop_map(|(change, executor, state)| Step::Bulk { change, executor, state }),
        1 => (executor.clone(), prop::bool::weighted(0.3)).prop_map(|(executor, paused)| Step::SetPaused { executor, paused }),
        3 => select(vec![Step::NextRateSlot, Step::Sweep, Step::DropHistory]),
        14 => (executor, 1..6_usize, prop::bool::weighted(0.3))
            .prop_map(|(executor, most, with_intake)| Step::Claim { executor, most, with_intake }),
        2 => any::<Index>().prop_map(Step::Mark),
        14 => (any::<Index>(), key).prop_map(|(attempt, key)| Step::Read { attempt, key }),
        12 => (any::<Index>(), outcome).prop_map(|(attempt, outcome)| Step::Settle { attempt, outcome }),
        2 => any::<Index>().prop_map(Step::LoseLease),
    ]
}

//! Retrying and deleting by filter takes every task that matches, and counts each once.

use crate::prelude::*;

#[test]
fn a_bulk_delete_takes_every_task_of_every_group() {
    let world = World::default();
    world.add_all([probe(json!([])).group("g"), probe(json!([])).group("g"), probe(json!([])).due(HOUR)]);
    assert_eq!(world.ondue(&["delete", "--state", "scheduled"]).exits(0).stdout, "deleted 3 tasks\n");

    let due = |n: u64| When::AtMs(now_ms() - 5000 + n * 7919 % 10_000);
    world.add_all((0..10_000).map(|n| probe(json!([])).group((n / 5).to_string()).due(due(n))));
    assert_eq!(world.ondue(&["delete", "--state", "scheduled"]).exits(0).stdout, "deleted 10000 tasks\n");
    assert_eq!((world.stats().counts.scheduled, world.list(State::Scheduled).len()), (0, 0));
}

#[test]
fn a_bulk_retry_counts_a_task_once_although_it_meets_it_again() {
    let (world, _daemon) = World::with_probe("");
    let steps = [json!([]), json!([["fail", "no"]]), json!([["retry", "busy", 3_600_000]])];
    world.add_all((0..900).map(|n| probe(steps[n % 3].clone())));
    until("an attempt of each", || {
        world.list(State::Scheduled).iter().filter(|task| task.attempts == 1).count() == 300
    });
    world.wait_for_counts(|counts| (counts.done, counts.dead) == (300, 300));
    world.ondue(&["pause", "probe"]).exits(0);
    assert_eq!(
        world.ondue(&["retry", "--digest", &digest_of("probe").unwrap()]).exits(0).stdout,
        "retried 900 tasks\n"
    );
}

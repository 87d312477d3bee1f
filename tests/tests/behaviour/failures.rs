//! What is kept of failed attempts, and that it cannot fill Redis.

use crate::prelude::*;

fn memory_of(world: &World, key: &str) -> u64 {
    world.redis().call::<Option<u64>>(("MEMORY", "USAGE", world.key(key), "SAMPLES", 0)).unwrap_or(0)
}

#[test]
fn identical_failures_are_stored_once_with_a_count() {
    let (world, _daemon) = World::with_probe("attempts = 14");
    let reason = "é".repeat(500);
    let steps = json!([["log", "trying"], ["before_attempt", 7, "retry", "at first", 0], ["retry", reason, 0]]);
    let task = world.run(probe(steps).id("t"), State::Dead);
    let failures: Vec<_> = task.failures.iter().map(|failure| (failure.attempt, failure.count)).collect();
    assert_eq!(failures, [(5, 6), (6, 6), (7, 8), (8, 8), (9, 8), (10, 8), (11, 8), (12, 8), (13, 8), (14, 8)]);
    assert_eq!((error(&task), task.failures[1].error.as_str()), (reason.as_str(), "at first"));
    let stored: u64 =
        ["failures", "status"].map(|key| world.redis().call::<u64>(("HSTRLEN", world.key(key), "t"))).iter().sum();
    assert!(stored < 2000, "{stored} bytes");
    let shown = world.ondue(&["show", "t"]).stdout;
    assert_has!(shown, "attempt 14 failed", "8 attempts failed in this way", "attempt 6 failed");
    assert!(!shown.contains("attempt 13 failed"));
}

#[test]
fn failures_keep_within_a_budget_which_leaves_room_for_another_executor() {
    let world = World::with("ondue", &["--maxmemory", "16mb"]);
    ["probe", "other"].iter().for_each(|executor| world.plugin(executor, "probe", "attempts = 11"));
    let _daemon = world.daemon(&["--log-level", "off"]);
    // Each attempt of each task fails in its own way.
    let reason =
        |attempt: u32| json!(["before_attempt", attempt + 1, "retry", format!("{attempt}$id{}", "x".repeat(1000)), 0]);
    let steps = json!((1..=11).map(reason).collect::<Vec<_>>());
    world.add_all((0..500).map(|_| probe(steps.clone())));
    assert_eq!(world.drain().dead, 500);
    assert!(memory_of(&world, "failures") < 3 << 20, "{} bytes", memory_of(&world, "failures"));
    let dead = world.list(State::Dead);
    assert!(dead.iter().all(|task| error(task).starts_with(&format!("11{}", task.id))));
    let without_details = dead.iter().find(|task| task.failures_dropped > 0).unwrap();
    assert_has!(world.ondue(&["show", &without_details.id]).stdout, "no room for the details");
    assert_eq!(world.run(task("other", steps), State::Dead).failures.len(), 10);

    world.ondue(&["delete", "--state", "dead"]).exits(0);
    assert_eq!(memory_of(&world, "failure-bytes"), 0);
}

#[test]
fn at_maxmemory_a_failure_adds_no_details() {
    let world = World::default();
    world.plugin("probe", "probe", "attempts = 3");
    world.add(probe(json!([["log", "a line"], ["retry", "x".repeat(1000), 0]])).id("t"));
    world.redis().run(("CONFIG", "SET", "maxmemory", 100_000));
    let _daemon = world.daemon(&[]);
    let task = world.wait_for("t", State::Dead);
    assert_eq!((task.failures.len(), task.failures_dropped, error(&task)), (0, 3, &*("x".repeat(200) + "…")));
}

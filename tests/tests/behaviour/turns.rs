//! Executors take turns to claim, and a daemon leaves work to others.

use crate::prelude::*;

#[test]
fn forty_executors_with_backlogs_each_get_a_turn_before_any_has_finished() {
    let world = World::default();
    world.plugin("noop", "noop", "");
    let executors = world.aliases("e", 40, "noop", "");
    // Frozen, so that it learns of all the backlogs at once.
    let daemon = world.daemon(&[]);
    daemon.process.signal(Signal::STOP);
    for executor in &executors {
        world.add_all((0..1000).map(|n| task(executor, json!(0)).id(format!("{executor}-{n}")).due(When::AtMs(n + 1))));
    }
    daemon.process.signal(Signal::CONT);
    assert_eq!(world.drain().done, 40_000);
    let starts = |n: u32| executors.iter().map(|it| world.show(&format!("{it}-{n}")).started_ms).collect::<Vec<_>>();
    assert!(starts(0).iter().max() <= starts(999).iter().min());
}

#[test]
fn executors_whose_backlogs_have_expired_leave_turns_for_another() {
    let world = World::default();
    ["a", "b", "c", "timely"].iter().for_each(|executor| world.plugin(executor, "noop", ""));
    let daemon = world.daemon(&["--slots", "64"]);
    world.run(task("timely", json!(0)), State::Done);
    daemon.process.signal(Signal::STOP);
    let expired = |n: u64| task(["a", "b", "c"][n as usize % 3], json!(0)).due(When::AtMs(n + 1)).expires(ms(1));
    let backlog = world.add_all((0..30_000).map(expired));
    let timely = world.add(task("timely", json!(0)));
    daemon.process.signal(Signal::CONT);
    assert_eq!(world.drain().dead, 30_000);
    assert!(world.show(&timely).started_ms < world.show(&backlog[20_000].id).finished_ms);
}

/// Redis is so far away that asking for each held executor takes longer than the time between two polls.
fn beside_held_executors(manifest: &str, is_paused: bool) {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "");
    let held = world.aliases("held", 200, "probe", manifest);
    for executor in &held {
        block_on(world.queue.set_paused(executor, is_paused)).unwrap();
    }
    let port = ondue_tests::proxy::delaying(world.redis().port, ms(50));
    let _daemon = world.daemon(&["--redis", &format!("redis://127.0.0.1:{port}")]);
    world.add_all(held.iter().chain(&held).map(|executor| task(executor, json!([["sleep", 3_600_000]]))));
    until("the limits to be reached", || is_paused || world.stats().counts.running == 200);

    // The first runs are those of an executor that keeps up, and the last those of a long backlog.
    let mut added = 0;
    for count in [1, 1, 1500] {
        added += world.add_all((0..count).map(|_| probe(json!([])))).len() as u64;
        until("the free executor's tasks", || {
            world.zadd(4e9 + now_ms() as f64 % 1e6, "a write that makes the daemon poll");
            world.stats().counts.done == added
        });
    }
}

#[test]
fn paused_executors_leave_turns_for_another() {
    beside_held_executors("", true);
}

#[test]
fn executors_at_their_concurrency_leave_turns_for_another() {
    beside_held_executors("timeout = \"1h\"\nconcurrency = 1", false);
}

#[test]
fn executors_at_their_rate_leave_turns_for_another() {
    beside_held_executors("timeout = \"1h\"\nrate = \"1/h\"", false);
}

#[test]
fn a_daemon_claims_only_a_few_tasks_ahead_once_they_prove_to_compute_for_long() {
    let (world, _daemon) = World::with_probe("timeout = \"1h\"");
    let cores = std::thread::available_parallelism().unwrap().get() as u64;
    world.add_all((0..cores * 2000).map(|_| probe(json!([["work", 100_000_000]]))));
    until("the daemon to hold few", || {
        let counts = world.stats().counts;
        assert!(counts.done < cores * 200, "it still holds {}", counts.running);
        counts.done > 0 && counts.running <= cores * 12
    });
}

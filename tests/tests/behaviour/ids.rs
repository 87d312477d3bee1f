//! A caller's id stays taken after its task ends, whatever happens to the history.

use crate::prelude::*;

fn add_again(world: &World, id: &str) -> Addition {
    block_on(world.queue.add(probe(json!([])).id(id))).unwrap().outcome
}

/// A world whose history keeps one task, after a task with this id has run and been dropped.
fn with_dropped(id: &str, arguments: &[&str]) -> (World, ondue_tests::Daemon) {
    let world = World::default();
    world.plugin("probe", "probe", "allow_schedule = [\"probe\"]");
    let daemon = world.daemon(&[&["--keep-done", "1"], arguments].concat());
    drop_after_running(&world, id);
    (world, daemon)
}

fn drop_after_running(world: &World, id: &str) {
    world.run(probe(json!([])).id(id), State::Done);
    let_pass(world, 2);
    world.run(probe(json!([])), State::Done);
    world.wait_until(id, |task| task.details_dropped);
}

#[test]
fn a_dropped_tasks_id_is_still_taken_and_every_command_says_so() {
    let (world, _daemon) = with_dropped("order:1", &[]);
    assert_has!(world.ondue(&["add", "probe", "[]", "--id", "order:1"]).exits(3).stderr, "that is done");
    assert_has!(world.ondue(&["show", "order:1"]).exits(0).stdout, "done", "details were dropped", "finished");
    let shown = world.ondue(&["show", "order:1", "--json"]).json();
    assert_eq!((&shown["state"], &shown["details_dropped"]), (&json!("done"), &json!(true)));
    assert_has!(world.ondue(&["cancel", "order:1"]).exits(6).stderr, "is done");
    assert_has!(world.ondue(&["retry", "order:1"]).exits(6).stderr, "dropped its details");
    assert_has!(world.ondue(&["try", "--task", "order:1"]).exits(1).stderr, "dropped its details");
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": "order:1", "param": []}"#);
    assert_eq!(world.drain().done, 2, "the member was a duplicate");
}

#[test]
fn a_delete_a_replacement_and_a_follow_up_each_take_a_dropped_id() {
    let (world, _daemon) = with_dropped("deleted", &[]);
    world.ondue(&["delete", "deleted"]).exits(0);
    assert_eq!(add_again(&world, "deleted"), Addition::Created);

    ["replaced", "followed"].iter().for_each(|id| drop_after_running(&world, id));
    let replacement = probe(json!([])).id("replaced").replace().due(HOUR);
    assert_eq!(block_on(world.queue.add(replacement)).unwrap().outcome, Addition::Replaced);
    world.add(probe(json!([["schedule", "probe", [], 3_600_000, "followed"]])));
    world.wait_until("followed", |task| task.state == State::Scheduled);
    for id in ["replaced", "followed"] {
        world.ondue(&["delete", id]).exits(0);
        world.ondue(&["show", id]).exits(4);
    }
}

#[test]
fn an_id_is_free_once_its_time_is_over_and_leaves_nothing() {
    let (world, _daemon) = with_dropped("t", &["--remember-ids", "3s"]);
    let finished_ms = world.show("t").finished_ms.unwrap();
    world.add_all((0..3000).map(|n| probe(json!([])).id(n.to_string())));
    until("the id to be free", || block_on(world.queue.show("t")).unwrap().is_none());
    assert!(now_ms() >= finished_ms + 3000);
    until("every id to go", || !world.redis().call::<bool>(("EXISTS", world.key("finished-ids"))));
}

#[test]
fn every_id_is_remembered_in_under_fifty_bytes() {
    let world = World::default();
    world.plugin("noop", "noop", "");
    let _daemon = world.daemon(&["--keep-done", "1"]);
    let order = |n: u64| task("noop", json!(0)).id(format!("a-rather-long-prefix:order:{n}:cancel"));
    for (first, end) in [(0, 500), (500, 40_000)] {
        world.add_all((first..end).map(order));
        world.drain();
        until("the history to be trimmed", || world.list(State::Done).len() == 1);
        let bytes: u64 = world.redis().call(("MEMORY", "USAGE", world.key("finished-ids"), "SAMPLES", 0));
        assert!(bytes < 50 * end, "{bytes} bytes for {end} ids");
    }
    let again = world.add_all((0..41_000).map(order));
    assert!(again[..40_000].iter().all(|added| added.outcome == Addition::Exists(State::Done)));
    assert!(again[40_000..].iter().all(|added| added.outcome == Addition::Created));
}

#[test]
fn ids_stay_taken_on_a_redis_that_a_cache_keeps_full() {
    let world = World::with("ondue", &["--maxmemory", "12mb", "--maxmemory-policy", "volatile-lru"]);
    world.plugin("probe", "probe", "");
    let daemon = world.daemon(&[]);
    let fill = || {
        (0..400)
            .for_each(|n| world.redis().run(("SET", world.key(&format!("cache:{n}")), "x".repeat(50_000), "EX", 3600)))
    };
    fill();
    world.add(probe(json!([])).id("t"));
    until("the history to be dropped", || {
        fill();
        world.show("t").details_dropped
    });
    daemon.wait_for_log("over 90% of its maxmemory");
    fill();
    assert_eq!((add_again(&world, "t"), world.drain().done), (Addition::Exists(State::Done), 1));
}

#[test]
fn with_no_history_an_id_is_free_once_its_task_has_ended() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&["--keep-done", "0"]);
    for done in 1..=2 {
        assert_eq!(add_again(&world, "t"), Addition::Created);
        world.wait_for_counts(|counts| counts.done == done);
    }
    world.add(probe(json!([])).id("t").due(HOUR));
    world.ondue(&["cancel", "t"]).exits(0);
    assert_eq!((add_again(&world, "t"), world.drain().cancelled), (Addition::Created, 0));
}

//! The history is trimmed by count, size and age, and dead tasks stay.

use ondue::queue::upkeep::Keep;

use crate::prelude::*;

#[test]
fn under_steady_load_the_history_and_redis_memory_stay_level() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&["--keep-done", "500"]);
    world.run(probe(json!([["fail", "no"]])).id("dead"), State::Dead);
    let steps = [json!([]), json!([["value", "x".repeat(5000)]]), json!([["before_attempt", 2, "retry", "busy", 0]])];
    let round = |_| {
        world.add_all((0..3000).map(|n| probe(steps[n % 3].clone())));
        block_on(world.queue.cancel(&world.add(probe(json!([])).due(HOUR)))).unwrap();
        world.drain();
    };
    (0..3).for_each(round);
    world.add_all((0..500).map(|_| probe(json!([]))));
    let counts = world.drain();
    assert_eq!((counts.done, counts.cancelled, counts.dead, world.list(State::Done).len()), (9500, 0, 1, 500));
    let sizes = ["tasks", "status", "blobs", "results", "failures"]
        .map(|key| world.redis().call::<u64>(("HLEN", world.key(key))));
    assert_eq!(sizes, [501, 501, 0, 500, 1]);
}

#[test]
fn the_history_keeps_within_its_size_and_age() {
    let (world, mut daemon) = World::with_probe("");
    let ids: Vec<String> =
        (0..70).map(|_| world.run(probe(json!([["result_bytes", 1_000_000]])), State::Done).id).collect();
    daemon.stop();
    let is_stored = |id: &String| block_on(world.queue.show(id)).unwrap().is_some();
    assert_eq!(
        (is_stored(&ids[0]), is_stored(&ids[69]), world.redis().call(("ZCARD", world.key("history")))),
        (false, true, 67)
    );

    let_pass(&world, 5);
    while block_on(world.queue.sweep(Keep { ms: 1, ..Keep::default() })).unwrap() {}
    assert!(!ids.iter().any(is_stored));
    assert_eq!(world.redis().call::<Option<u64>>(("HGET", world.key("meta"), "history_bytes")), None);
}

#[test]
fn a_large_param_is_kept_and_dropped_with_its_task_whichever_way_it_came() {
    let param = json!("x".repeat(5000));
    for keep in [0, 2] {
        let world = World::default();
        world.plugin("noop", "noop", "");
        let _daemon = world.daemon(&["--keep-done", &keep.to_string()]);
        for n in 0..3 {
            world.add(task("noop", param.clone()));
            world.zadd(0, json!({ "triggerExecutor": "noop", "n": n, "param": param }).to_string());
            world.drain();
        }
        let kept: Vec<_> = world.list(State::Done).iter().map(|task| task.param.to_string()).collect();
        assert_eq!(kept, vec![param.to_string(); keep]);
        assert_eq!(world.redis().call::<usize>(("HLEN", world.key("blobs"))), keep);
    }
}

#[test]
fn with_no_history_an_id_is_free_once_its_task_is_done() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&["--keep-done", "0"]);
    for done in 1..=2 {
        assert_eq!(block_on(world.queue.add(probe(json!([])).id("t"))).unwrap().outcome, Addition::Created);
        world.wait_for_counts(|counts| counts.done == done);
    }
}

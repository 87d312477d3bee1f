//! The history is trimmed by count, size and age, from the executor that holds most, and dead tasks stay.

use crate::prelude::*;

fn kept(world: &World, executor: &str) -> u64 {
    world.redis().call(("ZCARD", world.key(&format!("history:{executor}"))))
}

#[track_caller]
fn wait_until_kept(world: &World, executor: &str, count: u64) {
    until(&format!("{count} tasks in the history of {executor}"), || kept(world, executor) == count);
}

fn run_many(world: &World, executor: &str, count: usize) {
    world.add_all((0..count).map(|_| task(executor, json!([]))));
    world.drain();
}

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
    world.drain();
    wait_until_kept(&world, "probe", 500);
    let counts = world.stats().counts;
    assert_eq!((counts.done, counts.cancelled, counts.dead, world.list(State::Done).len()), (9500, 0, 1, 500));
    let sizes = ["tasks", "status", "blobs", "results", "failures"]
        .map(|key| world.redis().call::<u64>(("HLEN", world.key(key))));
    assert_eq!(sizes, [501, 501, 0, 500, 1]);
}

#[test]
fn the_history_is_trimmed_from_the_executor_that_holds_most() {
    let world = World::default();
    ["probe", "bulky", "busy"].iter().for_each(|executor| world.plugin(executor, "probe", ""));
    let _daemon = world.daemon(&["--keep-done", "1000"]);
    run_many(&world, "probe", 100);
    let large = |_| world.run(task("bulky", json!([["result_bytes", 1_000_000]])), State::Done).id;
    let ids: Vec<String> = (0..70).map(large).collect();
    wait_until_kept(&world, "bulky", 67);
    assert_eq!([&ids[2], &ids[3]].map(|id| block_on(world.queue.show(id)).unwrap().is_some()), [false, true]);

    world.ondue(&["delete", "--executor", "bulky"]).exits(0);
    run_many(&world, "busy", 5000);
    wait_until_kept(&world, "busy", 900);
    assert_eq!(kept(&world, "probe"), 100);
}

#[test]
fn a_manifests_keep_done_sets_how_long_its_history_stays_until_redis_is_nearly_full() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    world.plugin("audit", "probe", "keep_done = \"30d\"");
    world.plugin("brief", "probe", "keep_done = \"200ms\"");
    let mut daemon = world.daemon(&["--keep-done", "10"]);
    ["audit", "brief", "probe"].iter().for_each(|executor| run_many(&world, executor, 600));
    [("probe", 10), ("brief", 0)].iter().for_each(|(executor, count)| wait_until_kept(&world, executor, *count));
    assert_eq!(kept(&world, "audit"), 600);

    // Neither a restart nor a plugin that does not load gives it up.
    daemon.stop();
    world.write("plugins/audit.wasm", "broken");
    let _daemon = world.daemon(&["--keep-done", "5"]);
    wait_until_kept(&world, "probe", 5);
    assert_eq!(kept(&world, "audit"), 600);

    world.redis().run(("CONFIG", "SET", "maxmemory", 100_000));
    wait_until_kept(&world, "audit", 0);
}

#[test]
fn an_executor_goes_back_under_the_shared_limits_when_its_keep_done_is_removed() {
    let world = World::default();
    world.plugin("probe", "probe", "keep_done = \"30d\"");
    let _daemon = world.daemon(&["--keep-done", "0"]);
    run_many(&world, "probe", 50);
    assert_eq!(kept(&world, "probe"), 50);
    world.write("plugins/probe.toml", "# the defaults");
    wait_until_kept(&world, "probe", 0);
}

#[test]
fn the_largest_setting_among_the_live_daemons_applies() {
    let (world, mut generous) = World::with_probe("");
    world.plugin("brief", "probe", "keep_done = \"1ms\"");
    run_many(&world, "probe", 5000);
    let _stingy = world.daemon(&["--keep-done", "10"]);
    // Trimming has run when this has gone.
    let see_a_trim = || {
        run_many(&world, "brief", 1);
        wait_until_kept(&world, "brief", 0);
    };
    see_a_trim();
    assert_eq!(kept(&world, "probe"), 5000);

    // An outage that outlasts every heartbeat is not the end of a daemon.
    let redis = world.redis();
    redis.process.signal(Signal::STOP);
    let end = now_ms() + 8000;
    until("the heartbeats to lapse", || now_ms() > end);
    redis.process.signal(Signal::CONT);
    until("both daemons", || world.stats().daemons == 2);
    see_a_trim();
    assert_eq!(kept(&world, "probe"), 5000);

    generous.stop();
    wait_until_kept(&world, "probe", 10);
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
        wait_until_kept(&world, "noop", keep as u64);
        let kept: Vec<_> = world.list(State::Done).iter().map(|task| task.param.to_string()).collect();
        assert_eq!(kept, vec![param.to_string(); keep]);
        assert_eq!(world.redis().call::<usize>(("HLEN", world.key("blobs"))), keep);
    }
}

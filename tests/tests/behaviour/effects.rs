//! State, follow-up tasks and streams commit with the attempt's completion, or not at all.

use std::collections::HashSet;

use rand::{RngExt, SeedableRng};

use crate::prelude::*;

const GRANTS: &str = "allow_schedule = [\"probe\", \"later\"]\nallow_publish = [\"out\"]\n";

#[test]
fn state_is_each_executors_own_and_an_attempt_sees_its_writes() {
    let (world, _daemon) = World::with_probe("");
    world.plugin("other", "probe", "");
    let steps = json!([
        ["get", "a"],
        ["set", "a", "1"],
        ["increment", "a", 2],
        ["get", "a"],
        ["increment", "n", 5],
        ["increment", "n", -1],
        ["get", "n"],
        ["set", "gone", "x"],
        ["delete", "gone"],
        ["get", "gone"],
        ["set", "empty", ""],
        ["increment", "big", 1_893_456_789_012_345_679_i64],
    ]);
    assert_eq!(world.ask(steps), json!([null, "3", "4", null]));
    let steps = json!([["get", "a"], ["increment", "n", 1], ["get", "n"], ["get", "empty"], ["get", "big"]]);
    assert_eq!(world.ask(steps), json!(["3", "5", "", "1893456789012345679"]));
    assert_eq!(result(&world.run(task("other", json!([["get", "a"]])), State::Done)), json!([null]));
}

#[test]
fn a_value_with_a_ttl_goes_away_and_an_increment_keeps_the_ttl() {
    let (world, _daemon) = World::with_probe("");
    world.ask(json!([["set", "brief", "1", 1500], ["set", "saved", "1", 1500]]));
    world.ask(json!([["increment", "brief", 1], ["set", "saved", "for good"]]));
    until("the value to be swept", || world.redis().call::<u64>(("HLEN", world.key("state"))) == 1);
    assert_eq!(world.ask(json!([["get", "brief"], ["get", "saved"]])), json!([null, "for good"]));
}

#[test]
fn no_effect_commits_unless_the_attempt_is_done_and_all_of_them_can() {
    let (world, _daemon) =
        World::with_probe(&format!("attempts = 1\n{}", GRANTS.replace("\"out\"", "\"out\", \"taken\"")));
    world.ask(json!([["set", "text", "abc"], ["set", "top", i64::MAX.to_string()]]));
    world.redis().run(("SET", world.key("stream:taken"), "x"));
    world.add(task("foreign", json!(1)).id("theirs"));
    for (last_step, reason) in [
        (json!(["fail", "no"]), "no"),
        (json!(["retry", "busy"]), "busy"),
        (json!(["panic", "boom"]), "boom"),
        (json!(["increment", "text", 1]), "not an integer"),
        (json!(["increment", "top", 1]), "overflow"),
        (json!(["publish", "taken", "x"]), "holds a string, not a stream"),
        (json!(["cancel", "theirs"]), "not in allow_schedule"),
        (json!(["schedule", "later", 1, 0, "theirs"]), "not in allow_schedule"),
    ] {
        let steps = json!([["increment", "count", 1], ["publish", "out", "x"], ["schedule", "later", 1], last_step]);
        assert_has!(error(&world.run(probe(steps), State::Dead)), reason);
    }
    assert_eq!((world.ask(json!([["get", "count"]])), world.published("out").len()), (json!([null]), 0));
    assert_eq!((world.stats().counts.scheduled, world.show("theirs").executor.as_str()), (1, "foreign"));
}

#[test]
fn a_follow_up_replaces_cancels_and_may_take_its_own_tasks_id() {
    let (world, _daemon) = World::with_probe(GRANTS);
    world.add_all(["replaced", "cancelled"].map(|id| task("later", json!("old")).id(id)));
    let steps =
        json!([["schedule", "later", "new", 60_000, "replaced", "g"], ["cancel", "cancelled"], ["cancel", "unknown"]]);
    let parent = world.run(probe(steps).id("parent"), State::Done);
    let replaced = world.show("replaced");
    assert_eq!((replaced.param.get(), replaced.group.as_deref()), ("\"new\"", Some("g")));
    assert_eq!(replaced.due_ms, parent.finished_ms.unwrap() + 60_001);
    assert_eq!(error(&world.show("cancelled")), "cancelled by the task parent");

    world.add(probe(json!([["schedule", "probe", [["value", "second"]], 0, "$id"]])).id("chain"));
    assert_eq!(result(&world.wait_for("chain", State::Done)), json!(["second"]));
}

#[test]
fn a_stream_is_trimmed_only_when_the_manifest_asks() {
    let (world, _daemon) = World::with_probe(GRANTS);
    world.plugin("capped", "probe", "allow_publish = [\"capped\"]\nstream_max_len = 100");
    world.add_all(
        (0..1000).flat_map(|_| {
            [probe(json!([["publish", "out", "x"]])), task("capped", json!([["publish", "capped", "x"]]))]
        }),
    );
    world.drain();
    assert_eq!(world.published("out").len(), 1000);
    assert!((100..300).contains(&world.published("capped").len()));
}

#[test]
fn tasks_that_read_and_write_one_key_lose_no_update_and_no_attempt() {
    let (world, _daemon) = World::with_probe("attempts = 1");
    let _other = world.daemon(&[]);
    world.add_all((0..400).map(|_| probe(json!([["read_and_add_one", "count", 2]]))));
    assert_eq!(world.drain().done, 400);
    assert_eq!(world.ask(json!([["get", "count"]])), json!(["400"]));
}

#[test]
fn fifty_thousand_tasks_leave_exactly_their_effects_while_daemons_are_killed_and_frozen() {
    const TASKS: usize = 50_000;
    let world = World::default();
    world.plugin("probe", "probe", GRANTS);
    let start = || world.daemon(&["--lease", "1s", "--log-level", "warn"]);
    let mut daemons = [(); 3].map(|()| start());
    let steps = json!([["increment", "count", 1], ["publish", "out", "$id"], ["schedule", "later", 1], ["sleep", 30]]);
    let mut random = rand::rngs::StdRng::seed_from_u64(4);
    for round in 0..10 {
        world.add_all((0..TASKS / 10).map(|_| probe(steps.clone())));
        let daemon = &mut daemons[random.random_range(0..3)];
        if round % 2 == 0 {
            daemon.process.kill();
            *daemon = start();
        } else {
            daemon.process.signal(Signal::STOP);
            let_pass(&world, random.random_range(200..1800));
            daemon.process.signal(Signal::CONT);
        }
    }
    until("the drain", || world.stats().executors["probe"].counts.done == TASKS as u64);
    let published = world.published("out");
    assert_eq!((published.len(), published.iter().collect::<HashSet<_>>().len()), (TASKS, TASKS));
    assert_eq!(world.stats().executors["later"].counts.scheduled, TASKS as u64);
    assert_eq!(world.ask(json!([["get", "count"]])), json!([TASKS.to_string()]));
    assert!(world.list(State::Done).iter().any(|task| task.lost_leases > 0), "no fault met a running task");
}

#[test]
fn a_replacement_that_came_during_an_attempt_beats_its_follow_up_for_the_same_id() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&(mock.grant() + GRANTS));
    world.add(probe(json!([at_gate(&mock), ["schedule", "probe", [["value", "follow-up"]], 0, "$id"]])).id("t"));
    mock.wait_for_open(1);
    world.add(probe(json!([["value", "replacement"]])).id("t").replace());
    mock.open_gate();
    assert_eq!(result(&world.wait_for("t", State::Done)), json!(["replacement"]));
}

#[test]
fn a_redis_user_who_may_not_publish_commits_nothing_and_blocks_nothing() {
    let (world, _daemon) = World::with_probe(&format!("attempts = 1\n{GRANTS}"));
    world.redis().run(("ACL", "SETUSER", "default", "-xadd"));
    let refused = world.run(probe(json!([["increment", "count", 1], ["publish", "out", "x"]])), State::Dead);
    assert_has!(error(&refused), "may not XADD");
    assert_eq!(world.ask(json!([["get", "count"]])), json!([null]));
}

#[test]
fn a_stream_that_has_run_out_of_ids_fails_its_task_alone_and_commits_nothing() {
    let (world, _daemon) = World::with_probe("attempts = 1\nallow_publish = [\"out\", \"new\", \"full\", \"nearly\"]");
    for (stream, last) in [("full", u64::MAX), ("nearly", u64::MAX - 1)] {
        world.redis().run((
            "XADD",
            world.key(&format!("stream:{stream}")),
            format!("{}-{last}", u64::MAX),
            "text",
            "last",
        ));
    }
    world.redis().run(("XGROUP", "CREATE", world.key("stream:new"), "readers", "$", "MKSTREAM"));
    let publishing = |streams: &[&str]| {
        let messages = streams.iter().map(|stream| json!(["publish", stream, "$id"]));
        probe(json!([json!(["increment", "count", 1])].into_iter().chain(messages).collect::<Vec<_>>()))
    };
    let streams: [&[&str]; 4] = [&["full"], &["out", "full"], &["out", "nearly", "nearly"], &["out", "new"]];
    let added = world.add_all(streams.map(publishing));
    for doomed in &added[..3] {
        assert_has!(error(&world.wait_for(&doomed.id, State::Dead)), "cannot publish to", "exhausted");
    }
    let sound = vec![world.wait_for(&added[3].id, State::Done).id];
    assert_eq!((&world.published("out"), &world.published("new")), (&sound, &sound));
    assert_eq!((world.published("nearly").len(), world.ask(json!([["get", "count"]]))), (1, json!(["1"])));
}

#[test]
fn a_key_or_record_that_another_program_has_spoiled_repeats_no_effect() {
    let (world, daemon) = World::with_probe(&format!("attempts = 2\nbackoff = \"1ms\"\n{GRANTS}"));
    let steps = json!([["increment", "count", 1], ["publish", "out", "$id"], ["schedule", "later", 1]]);
    world.redis().run(("SET", world.key("due:later"), "x"));
    world.redis().run(("HSET", world.key("failures"), "t", "\x01\x02"));
    assert_has!(error(&world.run(probe(steps.clone()).id("t"), State::Dead)), "due:later holds a string");
    world.redis().run(("DEL", world.key("due:later")));

    // This one is the whole queue's, so the settlement waits until it is mended. The error names a file and a line.
    world.redis().run(("SET", world.key("dead"), "x"));
    let id = world.add(probe(steps));
    daemon.wait_for_log("cannot record outcomes");
    let source = std::fs::read_to_string(ondue_tests::root().join("host/src/queue/lua/modules/store.lua")).unwrap();
    let line = source.lines().position(|line| line.contains("return redis.call(name, key, ...)")).unwrap() + 1;
    assert_logs!(daemon, "WRONGTYPE", format!("store.lua:{line}"));
    world.redis().run(("DEL", world.key("dead")));
    world.wait_for(&id, State::Done);
    assert_eq!((world.published("out"), world.ask(json!([["get", "count"]]))), (vec![id], json!(["1"])));
}

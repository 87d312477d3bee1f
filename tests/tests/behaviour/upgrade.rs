//! What the first release stored opens whole. `tests/format-1` has a dump that it wrote, and what it said of that.

use std::collections::BTreeMap;

use ondue::queue::upkeep::Migration;
use ondue_tests::root;

use crate::prelude::*;

fn fixture(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(root().join("tests/format-1").join(name)).unwrap();
    serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect()
}

fn restored() -> World {
    let world = World::default();
    let bytes = |text: &Value| data_encoding::BASE64.decode(text.as_str().unwrap().as_bytes()).unwrap();
    for line in fixture("dump.jsonl") {
        let arguments: Vec<Vec<u8>> = line["arguments"].as_array().unwrap().iter().map(bytes).collect();
        world.redis().run((line["command"].as_str().unwrap(), bytes(&line["key"]), arguments));
    }
    world
}

/// Whether `new` has all that `old` has. A later release may add fields.
fn contains(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(name, old)| new.get(name).is_some_and(|new| contains(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| contains(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn assert_reads_as_released(world: &World) {
    let (listed, released) =
        (world.ondue(&["list", "--json", "--limit", "0"]).exits(0).json_lines(), fixture("tasks.jsonl"));
    assert_eq!(listed.len(), released.len());
    for (new, old) in listed.iter().zip(&released) {
        assert!(contains(new, old), "{new}\n{old}");
    }
    let (stats, mut released) = (world.ondue(&["stats", "--json"]).json(), fixture("stats.json").remove(0));
    released.as_object_mut().unwrap().retain(|name, _| !["server", "now_ms"].contains(&name.as_str()));
    assert!(contains(&stats, &released), "{stats}\n{released}");
    assert!(contains(&json!(world.ondue(&["cron", "list", "--json"]).json_lines()), &json!(fixture("crons.jsonl"))));
}

fn format_of(world: &World) -> u32 {
    world.redis().call(("HGET", world.key("meta"), "format"))
}

#[test]
fn the_dump_reads_the_same_before_the_migration_after_each_of_its_steps_and_after_it() {
    let world = restored();
    assert_reads_as_released(&world);
    assert_eq!(format_of(&world), 1, "reading changes nothing");
    // Whoever migrates may be killed between any two steps, and another then goes on.
    let mut steps = 0;
    while block_on(block_on(ondue::Queue::connect(&world.url, "ondue")).unwrap().migrate_step(true)).unwrap()
        == Migration::More
    {
        assert_reads_as_released(&world);
        steps += 1;
    }
    assert!(steps > 3, "the history was moved in one step");
    assert_reads_as_released(&world);
    assert_eq!(format_of(&world), 2);
    assert_eq!(world.redis().call::<u64>(("EXISTS", world.key("history"), world.key("paused"))), 0);
    assert_eq!(world.redis().call::<Option<f64>>(("ZSCORE", world.key("heads"), "gone")), None);
}

#[test]
fn every_task_of_the_dump_goes_on_from_where_it_was() {
    let world = restored();
    // The dump's history is older than the usual seven days.
    for (executor, manifest) in [
        ("probe", "allow_publish = [\"events\"]"),
        ("held", ""),
        ("once", "delivery = \"at-most-once\""),
        ("other", ""),
    ] {
        world.plugin(executor, "probe", &format!("keep_done = \"30000d\"\n{manifest}"));
    }
    let _daemon = world.daemon(&["--lease", "500ms"]);
    world.wait_for("running-plain", State::Done);
    assert_eq!(
        (world.show("paused").waiting, world.show("incoming-due").state),
        (Some(Waiting::Paused), State::Incoming)
    );
    world.ondue(&["resume", "held"]).exits(0);
    world.ondue(&["resume", "--intake"]).exits(0);

    let stays = ["far", "far-moved", "far-options", "retry-far", "retry-holder", "retry-behind", "incoming-far", ""];
    let others = BTreeMap::from([
        ("expires-past", State::Dead),
        ("running-once", State::Dead),
        ("running-cancelling", State::Cancelled),
    ]);
    for old in fixture("tasks.jsonl") {
        let (id, state): (&str, State) = (old["id"].as_str().unwrap(), old["state"].as_str().unwrap().parse().unwrap());
        if !state.is_finished() && !stays.contains(&id) {
            world.wait_for(id, others.get(id).copied().unwrap_or(State::Done));
        } else if ["probe", "held", "other"].contains(&old["executor"].as_str().unwrap()) && !id.is_empty() {
            let task = world.show(id);
            assert_eq!((task.state, task.details_dropped), (state, false), "{id}");
        }
    }
    assert_eq!(result(&world.show("running-replaced")), json!(["replacement"]));
    assert_eq!(result(&world.show("running-blob")), json!(["0123456789".repeat(210)]));
    assert_eq!(result(&world.show("overdue-reads-state")), json!(["kept", "kept too", "3"]));
    assert_eq!(result(&world.run(task("held", json!([["get", "contended"]])), State::Done)), json!(["12"]));
    let mut events = world.published("events");
    assert_eq!(events.drain(..2).collect::<Vec<_>>(), ["first", "second"]);
    events.sort_by_key(|id| id.starts_with("running"));
    assert_eq!(events, ["line-1", "line-2", "line-3", "line-4", "running-group", "running-group-behind"]);

    // A group that an old task holds lets go, and old failures stay beside new ones.
    world.ondue(&["cancel", "retry-holder"]).exits(0);
    world.wait_for("retry-behind", State::Done);
    let before = world.show("dead-failed").failures;
    world.ondue(&["retry", "dead-failed"]).exits(0);
    let after = world.wait_until("dead-failed", |task| task.failures.len() > before.len()).failures;
    assert_eq!((after[0].at_ms, &after[0].error, &after[0].logs), (before[0].at_ms, &before[0].error, &before[0].logs));
}

#[test]
fn while_an_older_daemon_lives_adds_and_reads_work_and_a_new_daemon_stands_by() {
    let world = restored();
    world.redis().run(("ZADD", world.key("daemons"), now_ms() + 3_600_000, "older"));
    world.plugin("probe", "probe", "");
    let daemon = world.spawn(&mut world.command(&["run"]));
    daemon.wait_for_log("standing by");
    world.ondue(&["add", "probe", "[]", "--id", "new"]).exits(0);
    assert_has!(world.ondue(&["cancel", "new"]).exits(1).stderr, "a daemon of an older release");
    assert_eq!((world.show("new").state, format_of(&world)), (State::Scheduled, 1));

    // An outage lets every heartbeat lapse, and the older daemon is then heard from again.
    world.redis().run(("ZADD", world.key("daemons"), 1, "older"));
    let_pass(&world, 500);
    world.redis().run(("ZADD", world.key("daemons"), now_ms() + 3_600_000, "older"));
    assert_eq!(format_of(&world), 1);

    world.redis().run(("DEL", world.key("daemons")));
    world.wait_for("new", State::Done);
    assert_eq!(format_of(&world), 2);
}

#[test]
fn fields_that_a_later_release_adds_to_a_record_are_carried_along() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    world.add(probe(json!([["before_attempt", 2, "retry", "busy", 0], ["value", 7]])).id("t").due(HOUR));
    // {"later": 1}, as a status, and in the spec between the executor and the param.
    let fields = b"\x81\xa5later\x01";
    let mut spec: Vec<u8> = world.redis().call(("HGET", world.key("tasks"), "t"));
    spec[6] |= 8;
    let param_at = 6 + 1 + 16 + 1 + "probe".len();
    spec.splice(param_at..param_at, [&[0, fields.len() as u8], &fields[..]].concat());
    world.redis().run(("HSET", world.key("tasks"), "t", spec));
    world.redis().run(("HSET", world.key("status"), "t", &fields[..]));

    let _daemon = world.daemon(&[]);
    world.ondue(&["move", "t", "--in", "0s"]).exits(0);
    assert_eq!(result(&world.wait_for("t", State::Done)), json!([7]));
    for key in ["tasks", "status"] {
        let stored: Vec<u8> = world.redis().call(("HGET", world.key(key), "t"));
        assert!(stored.windows(7).any(|bytes| bytes == &fields[1..]), "{key}");
    }
}

#[test]
fn a_plugin_that_imports_the_first_version_of_the_wit_still_runs() {
    let world = World::default();
    let import = r#"(import "ondue:executor/task@1.0.0" (instance (export "attempt" (func (result u32)))))"#;
    world.write("plugins/old.wasm", crate::hostile::handmade(import, crate::hostile::RUN));
    let _daemon = world.daemon(&[]);
    world.run(task("old", json!(1)), State::Done);
}

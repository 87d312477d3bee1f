//! One executor gives the same results in Rust, Python and JavaScript, and the Go and C examples work too.

use std::collections::HashSet;

use crate::prelude::*;

fn conforms(component_name: &str) -> World {
    let (world, mock, denied) = (World::default(), Mock::default(), Mock::default());
    let manifest = "attempts = 3\nbackoff = \"1ms\"\nallow_schedule = [\"later\"]\nallow_publish = [\"out\"]\n\
                    [config]\nname = \"héllo\"\n[secrets]\nkey = { file = \"../key\" }";
    world.write("key", "12345");
    world.plugin("probe", component_name, &(mock.grant() + manifest));
    world.write("plugins/reused.toml", format!("component = \"probe.wasm\"\nreuse = 50\n{}", mock.grant()));
    let daemon = world.daemon(&[]);

    let values = json!([["value", 1_893_456_789_012_345_679_u64], ["value", { "a": [1.5, null, "🎉"] }], ["config", "name"], ["config", "x"], ["secret_length", "key"]]);
    assert_eq!(world.ask(values), json!([1_893_456_789_012_345_679_u64, { "a": [1.5, null, "🎉"] }, "héllo", null, 5]));
    assert_eq!(world.ask(json!([["has_secret", "key"], ["has_secret", "name"]])), json!([true, false]));

    let message = json!({ "triggerExecutor": "probe", "taskId": "z", "group": "g", "param": [["before_attempt", 2, "retry", "busy"], ["info"]] });
    world.zadd(1_767_225_600, message.to_string());
    let task = world.wait_for("z", State::Done);
    let mut info = result(&task)[0].clone();
    assert!(info["deadline_ms"].take().as_u64() > task.started_ms);
    let expected = json!({
        "id": "z", "queue": "ondue", "executor": "probe", "group": "g", "attempt": 2, "max_attempts": 3, "key": task.idempotency_key,
        "first_due_ms": 1_767_225_600_000_u64, "deadline_ms": null, "message": message.to_string(),
    });
    assert_eq!(info, expected);

    let failed = world
        .run(probe(json!([["log", "by the logger"], ["print", "by printing"], ["fail", "no stock"]])), State::Dead);
    assert_eq!((failed.attempts, error(&failed), failed.failures[0].logs.len()), (1, "no stock", 2));
    assert_logs!(daemon, "by the logger", "by printing");
    let thrown = world.run(probe(json!([["throw", "out of cheese"]])), State::Dead);
    assert!(
        thrown.attempts == 3 && error(&thrown).contains("out of cheese") && !error(&thrown).contains("wasm trap"),
        "{thrown:?}"
    );
    for (step, attempts) in [(json!(["retry", "later", 3_600_000]), 1), (json!(["snooze", 3_600_000]), 0)] {
        let waiting = world.wait_until(&world.add(probe(json!([step]))), |task| task.due_ms > now_ms() + 3_000_000);
        assert_eq!((waiting.state, waiting.attempts), (State::Scheduled, attempts));
    }

    world.add(self::task("later", json!(0)).id("unwanted"));
    let effects = json!([
        ["set", "a", "1"], ["increment", "a", 2], ["set", "b", "x", 3_600_000], ["delete", "b"], ["read_and_add_one", "c"], ["publish", "out", "$id"],
        ["schedule", "later", { "id": 1_893_456_789_012_345_679_u64 }, 60_000, "next", "g"], ["cancel", "unwanted"],
    ]);
    world.run(probe(effects).id("effects"), State::Done);
    assert_eq!(world.ask(json!([["get", "a"], ["get", "b"], ["get", "c"]])), json!(["3", null, "1"]));
    assert_eq!((world.published("out"), world.show("unwanted").state), (vec!["effects".to_owned()], State::Cancelled));
    assert_has!(world.show("next").param, "1893456789012345679");
    assert_has!(error(&world.run(probe(json!([["publish", "other", "x"]])), State::Dead)), "allow_publish");

    assert_eq!(
        world.ask(json!([["http", "POST", mock.url("/status/418"), "héllo"], ["sleep", 5]])),
        json!([[418, "ok"]])
    );
    assert_eq!(mock.bodies(), ["héllo"]);
    assert_has!(
        error(&world.run(probe(json!([["http", "GET", denied.url("/")]])), State::Dead)),
        denied.grant().trim()
    );

    let mut random = HashSet::new();
    for _ in 0..5 {
        let (before, seen) = (ondue_tests::now_us(), world.ask(json!([["runs"], ["random"], ["now_us"]])));
        assert!(seen[0] == 1 && random.insert(seen[1].to_string()), "{seen}");
        assert!((before - 2000..=ondue_tests::now_us()).contains(&(seen[2].as_f64().unwrap() as u64)), "{seen}");
    }
    for runs in 1..=3 {
        let task =
            world.run(self::task("reused", json!([["runs"], ["http", "GET", mock.url("/")], ["info"]])), State::Done);
        assert_eq!([&result(&task)[0], &result(&task)[2]["id"]], [&json!(runs), &json!(task.id)]);
    }
    for _ in 0..8 {
        let requests = vec![json!(["http", "GET", mock.url("/")]); 40];
        assert!(world.run(self::task("reused", json!(requests)), State::Done).failures.is_empty());
    }
    world
}

#[test]
fn rust_conforms() {
    conforms("probe");
}

#[test]
fn python_and_javascript_conform_bundle_their_dependencies_and_report_a_stack() {
    for language in ["python", "js"] {
        let world = conforms(&format!("{language}/probe"));
        let _daemon = world.daemon(&[]);
        assert!(![json!(null), json!(false), json!("")].contains(&world.ask(json!([["dependency"]]))[0]));
        assert!(error(&world.run(probe(json!([["throw", "x"]])), State::Dead)).lines().count() > 1);
    }
}

#[test]
fn the_go_and_c_examples_reach_every_outcome() {
    let world = World::default();
    for language in ["go", "c"] {
        world.plugin(language, &format!("{language}/example"), "backoff = \"1ms\"");
    }
    let daemon = world.daemon(&[]);
    for language in ["go", "c"] {
        let param = json!({ "id": 1_893_456_789_012_345_679_u64, "text": "🎉".repeat(20_000) });
        assert_eq!(result(&world.run(task(language, param.clone()).id(language), State::Done)), param);
        assert_logs!(daemon, format!("hello from {language}: {language}"));
        assert_eq!(world.run(task(language, json!("retry")), State::Done).failures[0].error, "asked to retry");
        assert_eq!(error(&world.run(task(language, json!("fail")), State::Dead)), "asked to fail");
        assert_eq!(
            world
                .wait_until(&world.add(task(language, json!("snooze"))), |task| task.due_ms > now_ms() + 3_000_000)
                .attempts,
            0
        );
        assert_eq!(world.redis().call::<u64>(("HGET", world.key("state"), format!("{language}\0runs"))), 2);
    }
}

#[test]
fn a_plugin_that_is_still_compiling_is_shown_as_loading_and_not_as_missing() {
    let world = World::default();
    // With an empty cache, Python takes many times longer to compile than these commands take to run.
    let daemon = world.daemon(&["--cache-dir", "cache"]);
    world.write("plugins/hello.toml", "attempts = 1");
    world.wait_for_plugin(&daemon, "hello", |plugin| plugin.error.is_some());
    world.plugin("hello", "python/noop", "");
    world.wait_for_plugin(&daemon, "hello", |plugin| plugin.is_loading());

    let added = world.ondue(&["add", "hello", "1"]).exits(0);
    assert_eq!(added.stderr, "");
    assert_has!(world.ondue(&["plugins"]).stdout, "hello     loading");
    std::fs::create_dir(world.path("none")).unwrap();
    let findings = world.ondue(&["doctor", "--plugins", "none"]).stdout;
    assert!(findings.contains("1 daemon live") && !findings.contains("no plugin:"), "{findings}");

    world.wait_for(added.stdout.trim(), State::Done);
}

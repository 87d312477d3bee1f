//! The main job: on time, as written, with one of four outcomes.

use std::collections::HashSet;

use crate::prelude::*;

#[test]
fn no_task_starts_early_by_either_way_in() {
    let (world, _daemon) = World::with_probe("");
    let first = now_ms() + 300;
    let member = |id: String| json!({ "triggerExecutor": "probe", "taskId": id, "param": [["now_us"]] }).to_string();
    for step in 0..60 {
        let due = first + step * 7;
        world.add(probe(json!([["now_us"]])).id(format!("add-{due}")).due(When::AtMs(due)));
        world.zadd(due, member(format!("millis-{due}")));
        world.zadd(format!("{}.{:03}", due / 1000, due % 1000), member(format!("seconds-{due}")));
    }
    assert_eq!(world.drain().done, 180);
    for task in world.list(State::Done) {
        assert!(task.id.ends_with(&format!("-{}", task.due_ms)), "{task:?}");
        assert!(result(&task)[0].as_u64().unwrap() >= task.due_ms * 1000, "{task:?}");
    }
}

#[test]
fn a_short_delay_does_not_wait_behind_a_long_one() {
    let (world, _daemon) = World::with_probe("");
    let long = world.add(probe(json!([])).due(6 * HOUR));
    let asked = ondue_tests::now_us();
    let short = world.run(probe(json!([["now_us"]])).due(ms(100)), State::Done);
    assert!(result(&short)[0].as_u64().unwrap() >= asked + 100_000);
    assert_eq!(world.show(&long).state, State::Scheduled);
}

#[test]
fn producers_and_daemons_with_wrong_clocks_change_nothing() {
    for offset in ["+5m", "-5m"] {
        let world = World::default();
        world.plugin("probe", "probe", "");
        let skewed = |arguments: &[&str]| {
            let mut command = world.command(arguments);
            ondue_tests::skew_clock(&mut command, offset);
            command
        };
        let _daemon = world.daemon_from(&mut skewed(&["run"]));
        let before = now_ms();
        let added = Output::of(&mut skewed(&["add", "probe", r#"[["now_us"]]"#, "--in", "400ms", "--json"]), b"")
            .exits(0)
            .json();
        let due = added["due_ms"].as_u64().unwrap();
        assert!((before + 400..=now_ms() + 401).contains(&due));
        let task = world.wait_for(added["id"].as_str().unwrap(), State::Done);
        assert!((due..=now_ms()).contains(&task.started_ms.unwrap()));
        let guests_clock = result(&task)[0].as_u64().unwrap() / 1000;
        assert!(guests_clock.abs_diff(due) > 200_000, "the daemon's clock was not skewed");
    }
}

#[test]
fn param_arrives_as_written() {
    let world = World::default();
    world.plugin("echo", "echo", "");
    let daemon = world.daemon(&[]);
    let large = format!("\"{}\"", "é".repeat((1 << 19) - 1));
    let params = [
        r#"{"z": 1893456789012345679,  "a":1.10, "a": 3e+8, "s":"\u00e9\ud83c\udf89 🎉\/"}"#,
        "[\n1\n]",
        "-0.0",
        &large,
    ];
    for (index, param) in params.iter().enumerate() {
        let message = |id: &str| format!(r#"{{"taskId":"{id}{index}", "param":{param},"triggerExecutor":"echo"}}"#);
        world.zadd(0, message("plain"));
        world.zadd(0, json!(message("quoted")).to_string());
        Output::of(&mut world.command(&["add", "echo", "-", "--id", &format!("cli{index}")]), param.as_bytes())
            .exits(0);
        for way in ["plain", "quoted", "cli"] {
            let task = world.wait_for(&format!("{way}{index}"), State::Done);
            assert!(task.result.unwrap().get() == *param && task.param.get() == *param, "{way}{index}");
        }
    }
    assert_logs!(daemon, params[0], r#"executor="echo" task="plain0""#);
    assert_has!(world.ondue(&["show", "cli0", "--json"]).stdout, params[0]);
    assert_eq!(world.ondue(&["list", "--json"]).json_lines().len(), 12);
}

#[test]
fn a_guest_can_read_about_its_task_and_its_key_stays_the_same() {
    let world = World::default();
    world.plugin("probe", "probe", "attempts = 7\ntimeout = \"20s\"");
    let _daemon = world.daemon(&[]);
    let due = now_ms() - 5000;
    let steps = json!([["before_attempt", 3, "retry", "not yet", 0], ["info"]]);
    let task = world.run(probe(steps.clone()).id("order:1").group("g").due(When::AtMs(due)), State::Done);
    let mut info = result(&task)[0].clone();
    assert!(info["deadline_ms"].take().as_u64().unwrap().abs_diff(task.started_ms.unwrap() + 20_000) < 10_000);
    let expected = json!({
        "id": "order:1", "queue": "ondue", "executor": "probe", "group": "g", "attempt": 3, "max_attempts": 7,
        "key": task.idempotency_key, "first_due_ms": due, "deadline_ms": null, "message": null,
    });
    assert_eq!(info, expected);
    assert_ne!(world.run(probe(steps).id("order:1").replace(), State::Done).idempotency_key, task.idempotency_key);
}

#[test]
fn retries_back_off_and_then_the_task_is_dead_with_its_failures() {
    let (world, _daemon) = World::with_probe("attempts = 4\nbackoff = \"40ms\"");
    let task = world.run(probe(json!([["log", "trying"], ["retry", "still busy"]])).id("t"), State::Dead);
    assert_eq!((task.attempts, error(&task), task.digest.clone()), (4, "still busy", digest_of("probe")));
    assert_eq!(task.failures.iter().map(|failure| failure.attempt).collect::<Vec<_>>(), [1, 2, 3, 4]);
    for (pair, least) in task.failures.windows(2).zip([40, 80, 160]) {
        assert!(pair[1].at_ms - pair[0].at_ms >= least, "{pair:?}");
    }
    assert_has!(
        world.ondue(&["show", "t"]).exits(0).stdout,
        "dead",
        "attempt 4 failed",
        "4 attempts failed in this way",
        "| trying",
        digest_of("probe").unwrap()
    );
}

#[test]
fn only_the_latest_failures_and_log_lines_are_kept() {
    let (world, _daemon) = World::with_probe("attempts = 15");
    let task =
        world.run(probe(json!([["print", "x".repeat(5000), 50], ["retry", "y".repeat(100_000), 0]])), State::Dead);
    assert_eq!((task.failures.len(), task.failures[9].attempt, task.failures[9].logs.len()), (10, 15, 10));
    assert!(serde_json::to_string(&task.failures).unwrap().len() < 80_000);
}

#[test]
fn a_retry_may_name_its_delay_a_snooze_costs_no_attempt_and_a_fail_is_final() {
    let (world, _daemon) = World::with_probe("attempts = 2");
    let delayed = world.add(probe(json!([["retry", "later", 3_600_000]])));
    let delayed = world.wait_until(&delayed, |task| task.error.is_some());
    assert_eq!((delayed.state, delayed.due_ms - delayed.failures[0].at_ms), (State::Scheduled, 3_600_001));

    let until = now_ms() + 300;
    let snoozed = world.run(probe(json!([["before_ms", until, "snooze", 20]])), State::Done);
    assert_eq!((snoozed.attempts, snoozed.failures.len()), (1, 0));
    assert!(snoozed.finished_ms.unwrap() >= until);

    let failed = world.run(probe(json!([["fail", "no such order"]])), State::Dead);
    assert_eq!((failed.attempts, error(&failed)), (1, "no such order"));
}

#[test]
fn a_panic_reports_its_message_and_a_misshapen_param_its_field() {
    let (world, daemon) = World::with_probe("attempts = 1");
    assert_has!(
        error(&world.run(probe(json!([["panic", "the moon is wrong"]])), State::Dead)),
        "panicked",
        "the moon is wrong"
    );
    daemon.wait_for_log("the moon is wrong");

    world.plugin("promotion", "promotion", "");
    let misshapen = world.run(task("promotion", json!({ "promotion": "p", "ends_at_ms": "soon" })), State::Dead);
    assert_eq!(misshapen.attempts, 1);
    assert_has!(error(&misshapen), "bad param at ends_at_ms", "expected u64");
    assert_has!(
        error(&world.run(task("promotion", json!({ "promotion": "p" })), State::Dead)),
        "missing field `ends_at_ms`"
    );
}

#[test]
fn each_attempt_has_a_fresh_instance_unless_the_manifest_asks_for_reuse() {
    let (world, daemon) = World::with_probe("");
    let runs = |executor: &str| result(&world.run(task(executor, json!([["runs"]])), State::Done))[0].as_u64().unwrap();
    assert_eq!([(); 4].map(|()| runs("probe")), [1; 4]);

    world.plugin("reused", "probe", "reuse = 3\nattempts = 1\ntimeout = \"500ms\"");
    assert_eq!([(); 5].map(|()| runs("reused")), [1, 2, 3, 1, 2]);
    for trouble in [json!([["panic", "x"]]), json!([["sleep", 60_000]])] {
        world.run(task("reused", trouble), State::Dead);
        assert_eq!(runs("reused"), 1);
    }
    world.write("plugins/reused.toml", "reuse = 3\nconcurrency = 9");
    world.wait_for_plugin(&daemon, "reused", |plugin| plugin.concurrency.is_some());
    assert_eq!(runs("reused"), 1);
}

#[test]
fn a_reused_instance_sees_only_its_present_task() {
    let (world, daemon) = World::with_probe("reuse = 100\nallow_publish = [\"out\"]");
    world.run(probe(json!([["print", "first"], ["publish", "out", "$id"], ["fail", "no"]])).id("a"), State::Dead);
    let second =
        world.run(probe(json!([["print", "second"], ["publish", "out", "$id"], ["runs"]])).id("b"), State::Done);
    assert_eq!((result(&second), world.published("out")), (json!([2]), vec!["b".to_owned()]));
    assert_logs!(daemon, r#"second queue="ondue" executor="probe" task="b""#);
}

#[test]
fn a_task_for_an_absent_plugin_waits_at_no_cost_and_blocks_nothing() {
    let (world, _daemon) = World::with_probe("");
    let waiting = world.add_all((0..2000).map(|_| task("echo", json!(1))));
    world.run(probe(json!([])), State::Done);
    let task = world.show(&waiting[0].id);
    assert_eq!((task.state, task.attempts, task.waiting), (State::Scheduled, 0, Some(Waiting::NoPlugin)));
    assert_has!(world.ondue(&["stats"]).stdout, "no plugin", "2000");
    world.plugin("echo", "echo", "");
    assert_eq!(world.drain().done, 2001);
}

#[test]
fn several_daemons_and_queues_run_each_task_once() {
    let world = World::default();
    world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
    let _daemons = [(); 3].map(|()| world.daemon(&["--queue", "ondue", "--queue", "{odd}name"]));
    let other = block_on(ondue::Queue::connect(&world.url, "{odd}name")).unwrap();
    let elsewhere = block_on(other.add(probe(json!([["info"]])).id("{id}"))).unwrap();
    let steps = json!([["publish", "ran", "$id"]]);
    world.add_all((0..3000).map(|_| probe(steps.clone())));
    (0..300).for_each(|n| world.zadd(0, json!({ "triggerExecutor": "probe", "n": n, "param": steps }).to_string()));
    assert_eq!(world.drain().done, 3300);
    let ran = world.published("ran");
    assert_eq!((ran.len(), ran.iter().collect::<HashSet<_>>().len()), (3300, 3300));
    assert_eq!(result(&block_on(other.wait(&elsewhere.id)).unwrap().unwrap())[0]["queue"], "{odd}name");
    assert_eq!(world.ondue(&["plugins", "--json"]).json_lines().len(), 3);
    let stats = world.ondue(&["stats", "--json", "--queue", "ondue,{odd}name"]).json_lines();
    assert_eq!([&stats[0]["done"], &stats[0]["executors"]["probe"]["done"], &stats[1]["done"]], [3300, 3300, 1]);
}

#[test]
fn users_text_stays_text_in_logs_and_tables() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let (text, json) = (world.daemon(&[]), ["--log-format", "json"]);
    let nasty = "a\n2027 ERROR forged \u{1b}[2J\u{9b}";
    let steps = json!([["log", nasty], ["fail", nasty]]);
    world.run(probe(steps.clone()).id("t").group(nasty), State::Dead);
    text.wait_for_log("task dead");
    for output in [
        text.log(),
        world.ondue(&["show", "t"]).stdout,
        world.ondue(&["list"]).stdout,
        world.ondue(&["list", "--json"]).stdout,
    ] {
        assert!(!output.contains(['\u{1b}', '\u{9b}']) && !output.contains("\n2027 ERROR"), "{output}");
    }
    drop(text);
    let daemon = world.daemon(&json);
    world.run(probe(steps), State::Dead);
    daemon.wait_for_log("task dead");
    let lines: Vec<Value> = daemon.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["target"] == "guest" && line["executor"] == "probe"));
}

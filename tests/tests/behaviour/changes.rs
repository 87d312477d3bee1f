//! Cancelling, moving, replacing, expiring, retrying and deleting, and being told the truth about it.

use crate::prelude::*;

#[test]
fn cancel_and_move_say_what_happened_in_words_json_and_exit_status() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&mock.grant());
    world.add(probe(json!([])).id("waiting").due(HOUR));
    world.add(probe(json!([at_gate(&mock)])).id("running"));
    world.run(probe(json!([])).id("finished"), State::Done);
    mock.wait_for_open(1);
    for (arguments, code, words, outcome) in [
        (
            &["move", "waiting", "--at", "2099-03-01 09:00", "--tz", "Asia/Shanghai"][..],
            0,
            "2099-03-01T09:00:00+08:00",
            "done",
        ),
        (&["move", "running", "--in", "1h"], 5, "already running", "already_running"),
        (&["move", "finished", "--in", "1h"], 6, "already finished", "already_finished"),
        (&["move", "nothing", "--in", "1h"], 4, "unknown id", "unknown_id"),
        (&["cancel", "finished"], 6, "is done", "already_finished"),
        (&["cancel", "nothing"], 4, "unknown id", "unknown_id"),
        (&["delete", "running"], 5, "already running", "already_running"),
        (&["retry", "running"], 5, "already running", "already_running"),
    ] {
        let output = world.ondue(arguments).exits(code);
        assert_has!(output.stdout + &output.stderr, words);
        assert_eq!(world.ondue(&[arguments, &["--json"]].concat()).exits(code).json()["outcome"], outcome);
    }
    assert_eq!(world.show("waiting").due_ms, 4_076_010_000_000);
    assert_eq!(world.ondue(&["cancel", "waiting"]).exits(0).stdout, "cancelled waiting\n");
    assert_has!(world.ondue(&["cancel", "waiting"]).exits(6).stderr, "is cancelled");
    world.ondue(&["show", "nothing"]).exits(4);
}

#[test]
fn a_task_that_is_moved_closer_runs_then() {
    let (world, _daemon) = World::with_probe("");
    world.add(probe(json!([["info"]])).id("t").due(HOUR));
    let Change::Done { due_ms, .. } = block_on(world.queue.move_to("t", ms(100))).unwrap() else { panic!("not moved") };
    let task = world.wait_for("t", State::Done);
    assert!(task.started_ms.unwrap() >= due_ms);
    assert_eq!(result(&task)[0]["first_due_ms"], due_ms);
}

#[test]
fn cancelling_a_running_task_stops_its_guest_and_drops_its_effects() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&format!("{}timeout = \"10m\"\nallow_publish = [\"out\"]", mock.grant()));
    let _other = world.daemon(&[]);
    for step in [at_gate(&mock), json!(["spin"])] {
        let id = world.add(probe(json!([["publish", "out", "x"], step])));
        world.wait_for(&id, State::Running);
        assert_has!(world.ondue(&["cancel", &id]).exits(0).stdout, "was running");
        assert_eq!(error(&world.wait_for(&id, State::Cancelled)), "cancelled while it ran");
    }
    mock.wait_for_open(0);
    assert!(world.published("out").is_empty());
}

#[test]
fn raced_against_a_claim_one_side_wins_and_both_are_told_the_truth() {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
    let proxy = ondue_tests::proxy::Proxy::to(world.redis().port);
    let _daemon = world.daemon(&["--redis", &proxy.url()]);
    // The change comes while the daemon's claim, or else its settlement, is on its way to Redis.
    for (id, request, cancels, was) in [
        ("cancelled-first", "\"wants\"", true, Some(State::Scheduled)),
        ("moved-first", "\"wants\"", false, Some(State::Scheduled)),
        ("cancelled-second", "\"endings\"", true, Some(State::Running)),
        ("moved-second", "\"endings\"", false, None),
    ] {
        let change = || {
            let answer = block_on(async {
                if cancels { world.queue.cancel(id).await } else { world.queue.move_to(id, HOUR).await }
            });
            match (answer.unwrap(), was) {
                (Change::Done { was, .. }, Some(expected)) => assert_eq!(was, expected),
                (answer, _) => assert_eq!((answer, was), (Change::AlreadyRunning, None)),
            }
        };
        proxy.hold(request, || _ = world.add(probe(json!([["publish", "ran", "$id"]])).id(id)), change);
        world.ask(json!([]));
    }
    assert_eq!(world.published("ran"), ["moved-second"]);
    let counts = world.stats().counts;
    assert_eq!((counts.cancelled, counts.scheduled, counts.running), (2, 1, 0));
}

#[test]
fn an_add_whose_id_is_taken_changes_nothing_and_says_so() {
    let (world, _daemon) = World::with_probe("");
    assert_eq!(world.ondue(&["add", "probe", "[]", "--id", "a", "--in", "1h"]).exits(0).stdout, "a\n");
    let again = world.ondue(&["add", "other", "2", "--id", "a"]).exits(3);
    assert_eq!(again.stdout, "");
    assert_has!(again.stderr, "exists", "scheduled");
    assert_eq!((world.show("a").executor.as_str(), world.show("a").param.get()), ("probe", "[]"));

    world.run(probe(json!([])).id("b"), State::Done);
    let answer = world.ondue(&["add", "probe", "--id", "b", "--json"]).exits(3).json();
    assert_eq!((&answer["outcome"], &answer["state"]), (&json!("exists"), &json!("done")));
    world.ondue(&["delete", "b"]).exits(0);
    world.ondue(&["add", "probe", "[]", "--id", "b"]).exits(0);
}

#[test]
fn replace_takes_the_id_in_any_state_and_from_any_executor() {
    let (world, _daemon) = World::with_probe("");
    world.run(probe(json!([["value", "x".repeat(9000)]])).id("done"), State::Done);
    world.run(probe(json!([["fail", "no"]])).id("dead"), State::Dead);
    world.add(task("absent", json!(1)).id("scheduled").group("g"));
    for id in ["done", "dead", "scheduled"] {
        let answer = world.ondue(&["add", "later", "2", "--id", id, "--replace", "--json"]).exits(0).json();
        let task = world.show(id);
        assert_eq!(
            (&answer["outcome"], task.state, task.param.get(), task.attempts),
            (&json!("replaced"), State::Scheduled, "2", 0)
        );
        assert!(task.result.is_none() && task.failures.is_empty());
    }
    let stats = world.stats();
    assert_eq!((stats.counts.scheduled, stats.counts.dead, stats.executors.contains_key("absent")), (3, 0, false));
}

#[test]
fn replacements_of_a_running_task_wait_for_it_and_the_last_one_runs() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&format!("{}allow_publish = [\"ran\"]", mock.grant()));
    world.plugin("second", "probe", "allow_publish = [\"ran\"]");
    world.add(probe(json!([at_gate(&mock), ["publish", "ran", "first"]])).id("t"));
    mock.wait_for_open(1);
    for name in ["second", "third"] {
        let added =
            block_on(world.queue.add(task("second", json!([["publish", "ran", name]])).id("t").replace())).unwrap();
        assert_eq!(added.outcome, Addition::Deferred);
    }
    assert!(world.show("t").replacement_waits && world.published("ran").is_empty());
    mock.open_gate();
    world.wait_for_counts(|counts| counts.done == 2);
    assert_eq!(world.published("ran"), ["first", "third"]);
}

#[test]
fn a_task_that_has_not_started_in_time_is_dead_but_one_that_has_goes_on() {
    let (world, _daemon) = World::with_probe("");
    world.ondue(&["add", "absent", "--id", "unserved", "--expires", "100ms"]).exits(0);
    let late = world.add(probe(json!([])).due(When::AtMs(now_ms() - 5000)).expires(ms(1000)));
    for id in ["unserved", &late] {
        let task = world.wait_for(id, State::Dead);
        assert_eq!((error(&task), task.attempts), ("expired: it did not start in time", 0));
    }
    world.run(probe(json!([["before_attempt", 2, "retry", "busy", 2500]])).expires(ms(2000)), State::Done);
    world.ondue(&["retry", &late]).exits(0);
    world.wait_for(&late, State::Done);
}

#[test]
fn add_wait_prints_the_result_or_the_failure() {
    let (world, _daemon) = World::with_probe("");
    assert_eq!(world.ondue(&["add", "probe", r#"[["value", 5]]"#, "--wait"]).exits(0).stdout, "[5]\n");
    assert_eq!(world.ondue(&["add", "probe", "[]", "--wait", "--json"]).exits(0).json()["state"], "done");
    assert_has!(
        world.ondue(&["add", "probe", r#"[["fail", "no stock"]]"#, "--wait"]).exits(7).stderr,
        "is dead: no stock"
    );
}

#[test]
fn a_time_is_echoed_with_its_offset_and_a_misspelt_executor_is_accepted_with_a_warning() {
    let (world, _daemon) = World::with_probe("");
    let output =
        Output::of(world.command(&["add", "prboe", "--at", "2099-07-01 09:00"]).env("TZ", "Europe/Berlin"), b"")
            .exits(0);
    assert_has!(
        output.stderr,
        "due 2099-07-01T09:00:00+02:00 (in ",
        "no live daemon serves the executor prboe",
        "the nearest is probe"
    );
    assert_eq!(world.show(output.stdout.trim()).executor, "prboe");
    assert_eq!(world.ondue(&["add", "probe", "[]"]).stderr, "");
}

#[test]
fn retry_resets_every_counter_and_keeps_the_history() {
    let (world, _daemon) = World::with_probe("attempts = 2");
    world.run(probe(json!([["retry", "busy", 0]])).id("t"), State::Dead);
    world.ondue(&["retry", "t"]).exits(0);
    let task = world.wait_until("t", |task| task.failures.len() == 4);
    assert_eq!((task.state, task.attempts, world.stats().counts.dead), (State::Dead, 2, 1));
}

#[test]
fn retry_by_digest_replays_exactly_what_a_bad_plugin_ran() {
    let (world, daemon) = World::with_probe("allow_publish = [\"ran\"]");
    let swap_to = |name| {
        world.plugin("probe", name, "");
        world.wait_for_plugin(&daemon, "probe", |plugin| plugin.digest == digest_of(name));
    };
    let steps = json!([["publish", "ran", "$id"]]);
    world.run(probe(steps.clone()), State::Done);
    swap_to("noop");
    world.add_all((0..700).map(|_| probe(steps.clone())));
    world.drain();
    swap_to("probe");
    let bad = &digest_of("noop").unwrap()[..12];
    assert_eq!(world.ondue(&["retry", "--digest", bad, "--dry-run"]).exits(0).stdout, "would retry 700 tasks\n");
    assert_eq!(world.published("ran").len(), 1);
    assert_eq!(world.ondue(&["retry", "--digest", bad, "--json"]).exits(0).json()["changed"], 700);
    world.drain();
    assert_eq!(world.published("ran").len(), 701);
}

#[test]
fn a_bulk_retry_takes_only_dead_tasks_and_each_only_once() {
    let (world, _daemon) = World::with_probe("");
    world.add_all((0..1500).map(|n| probe(if n % 3 == 0 { json!([]) } else { json!([["fail", "no"]]) })));
    world.drain();
    assert_eq!(world.ondue(&["retry", "--executor", "probe"]).exits(0).stdout, "retried 1000 tasks\n");
    assert_eq!(world.drain().done, 500);
    assert!(world.list(State::Dead).iter().all(|task| task.failures.len() == 2));
    world.ondue(&["retry"]).exits(2);
    world.ondue(&["delete", "--digest", ""]).exits(1);
}

#[test]
fn filters_choose_tasks_for_list_and_delete() {
    let world = World::default();
    let due = |n: u64| When::AtMs(4_000_000_000_000 + n / 100 * 1000);
    let tasks = (0..1200).map(|n| {
        task(["a", "b", "c"][n as usize % 3], json!({ "user": format!("u{n}.") }))
            .id(format!("order:{n}:x"))
            .due(due(n))
    });
    world.add_all(tasks.map(|task| if task.executor == "c" { task.group("g") } else { task }));
    let count = |filter: &[&str]| {
        world.ondue(&[&["list", "--json", "--limit", "0"], filter].concat()).exits(0).json_lines().len()
    };
    assert_eq!(count(&[]), 1200);
    assert_eq!(count(&["--executor", "c", "--state", "scheduled,dead"]), 400);
    assert_eq!(count(&["--match", "order:11*:x"]), 111);
    assert_eq!(count(&["--match", "u77."]), 1);
    assert_eq!(count(&["--since", "4000000002", "--until", "4000000004"]), 300);
    assert_eq!(count(&["--until", "1h"]), 0);

    let page = world.ondue(&["list", "--json", "--limit", "300"]);
    assert!(page.json_lines().iter().map(|task| task["due_ms"].as_u64()).is_sorted());
    assert_has!(page.stderr, "there are more than these 300");
    assert_eq!(world.ondue(&["delete", "--match", "order:1"]).exits(0).stdout, "deleted 311 tasks\n");
    assert_eq!((count(&[]), world.stats().counts.scheduled), (889, 889));
}

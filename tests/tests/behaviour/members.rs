//! Members of the sorted set, as producers in other languages write them.

use crate::prelude::*;

#[test]
fn the_executor_and_the_param_are_read_in_other_spellings() {
    let (world, _daemon) = World::with_probe("");
    let (right, wrong) = (r#"[ ["value", 2.50] ]"#, r#"[["fail", "the wrong field"]]"#);
    let fields = [
        format!(r#""triggerExecutor": "probe", "params": {right}"#),
        format!(r#""TriggerExecutor": "probe", "Param": {right}"#),
        format!(r#""trigger_executor": "probe", "PARAMS": {right}"#),
        format!(r#""triggerExecutor": "", "trigger-executor": "probe", "param": {right}"#),
        format!(r#""TriggerExecutor": [], "triggerExecutor": "probe", "params": {wrong}, "param": {right}"#),
        format!(r#""triggerExecutor": "probe", "params": {wrong}, "Param": {right}, "params": 1"#),
    ];
    for (id, fields) in fields.iter().enumerate() {
        world.zadd(now_ms() + 3_600_000, format!(r#"{{{fields}, "taskId": "m{id}"}}"#));
        let id = format!("m{id}");
        assert_eq!((world.show(&id).executor.as_str(), world.show(&id).param.get()), ("probe", right), "{fields}");
        world.ondue(&["move", &id, "--in", "0"]).exits(0);
        let task = world.wait_for(&id, State::Done);
        assert_eq!((task.param.get(), result(&task)), (right, json!([2.5])), "{fields}");
    }
}

#[test]
fn a_field_of_the_producers_own_never_kills_a_member_or_displaces_its_param() {
    let world = World::default();
    world.plugin("echo", "echo", "");
    let daemon = world.daemon(&[]);
    let members = [
        json!({ "triggerExecutor": "echo", "taskId": "null", "param": null, "params": 1 }),
        json!({ "triggerExecutor": "echo", "taskId": "large", "params": "x".repeat(2 << 20) }),
        json!({ "triggerExecutor": "echo", "taskId": "own", "Group": {}, "Expires": "never", "task_id": [] }),
    ];
    for member in members {
        world.zadd(1, member.to_string());
        assert_eq!(world.wait_for(member["taskId"].as_str().unwrap(), State::Done).param.get(), "null");
    }
    assert_logs!(daemon, "the field `params`, which ondue does not read");
    assert!(!daemon.log().contains("`task_id`"));
}

#[test]
fn a_field_that_is_nearly_one_of_ours_is_not_read_and_is_logged_once_for_each_spelling() {
    let (world, daemon) = World::with_probe("");
    for n in 0..60 {
        let name = ["task_id", "taskID", "Group"][n % 3];
        world.zadd(1, json!({ "triggerExecutor": "probe", "param": [], name: "same", "n": n }).to_string());
    }
    assert_eq!(world.drain().done, 60);
    assert!(world.list(State::Done).iter().all(|task| task.id != "same" && task.group.is_none()));
    for (name, meant) in [("task_id", "taskId"), ("taskID", "taskId"), ("Group", "group")] {
        let sentence = format!("the field `{name}`, which ondue does not read: if it is meant as `{meant}`");
        assert_eq!(daemon.log().matches(&sentence).count(), 1, "{}", daemon.log());
    }
}

#[test]
fn endless_spellings_do_not_fill_the_log() {
    let (world, daemon) = World::with_probe("");
    let members = (1..500).map(|capitals| {
        let case = |(at, c): (usize, char)| if (capitals >> at) & 1 == 1 { c.to_ascii_uppercase() } else { c };
        let name: String = "traceparent".char_indices().map(case).collect();
        (1, json!({ "triggerExecutor": "probe", "param": [], name: 1 }).to_string())
    });
    world.redis().run(("ZADD", "ondue", members.collect::<Vec<_>>()));
    assert_eq!(world.drain().done, 499);
    assert_eq!(daemon.log().matches("which ondue does not read").count(), 100);
}

#[test]
fn a_sample_from_both_ends_of_the_set_names_what_is_not_read() {
    let (world, later) = (World::default(), now_ms() + 3_600_000);
    let warnings = || block_on(world.queue.member_warnings()).unwrap();
    assert_eq!(warnings(), [""; 0]);
    world.zadd(later, r#"{"triggerExecutor": "e", "task_id": 1}"#);
    world.zadd(later, r#"{"triggerExecutor": "e", "task_id": 2}"#);
    world.zadd(later, r#"{"TriggerExecutor": "e", "params": 3}"#);
    assert_eq!(
        warnings(),
        [
            "2 of 3 sampled members have the field `task_id`, which ondue does not read: if it is meant as `taskId`, spell it so"
        ]
    );

    let usual = (1..3000).map(|n| (later + n, json!({ "triggerExecutor": "e", "taskId": n }).to_string()));
    world.redis().run(("ZADD", "ondue", usual.collect::<Vec<_>>()));
    world.zadd(later + 3000, r#"{"triggerExecutor": "e", "Group": "g"}"#);
    assert_eq!(warnings().len(), 2);
    assert_has!(warnings().join("\n"), "have the field `task_id`", "has the field `Group`");
}

#[test]
fn an_id_with_a_point_runs_as_written_and_is_logged() {
    let (world, daemon) = World::with_probe("");
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": 1001.0, "param": []}"#);
    world.wait_for("1001.0", State::Done);
    assert_logs!(daemon, "a `taskId` that is a number with a point");
}

#[test]
fn an_expires_of_zero_counts_as_left_out() {
    let (world, _daemon) = World::with_probe("");
    for (id, zero) in ["0", "0.0", r#""0s""#, r#""PT0S""#, r#""""#, "null"].into_iter().enumerate() {
        world.zadd(1, format!(r#"{{"triggerExecutor": "probe", "taskId": {id}, "expires": {zero}, "param": []}}"#));
        assert_eq!(world.wait_for(&id.to_string(), State::Done).expires_ms, None);
    }
}

#[test]
fn a_member_that_dies_at_intake_keeps_its_id() {
    let (world, _daemon) = World::with_probe("");
    let too_large = json!({ "param": "x".repeat(5 << 20), "taskId": "large" }).to_string();
    let quoted = json!(r#"{"taskId": "quoted"}"#).to_string();
    let bad: [(&str, &[u8], &str); 8] = [
        ("unit", br#"{"triggerExecutor": "probe", "expires": 30, "taskId": "unit"}"#, "needs a unit"),
        ("7", br#"{"taskId": 7}"#, "no triggerExecutor"),
        ("two", br#"{"TriggerExecutor": "a", "trigger_executor": "b", "taskId": "two"}"#, "different executors"),
        ("twice", br#"{"param": 1, "param": 2, "taskId": "twice"}"#, "param twice"),
        ("nan", br#"{"taskId": "nan", "triggerExecutor": "probe", "param": NaN}"#, "not valid JSON"),
        ("latin", b"{\"param\": \"caf\xe9\", \"taskId\": \"latin\"}", "not UTF-8"),
        ("quoted", quoted.as_bytes(), "no triggerExecutor"),
        ("large", too_large.as_bytes(), "over the limit"),
    ];
    for (id, bytes, reason) in bad {
        world.zadd(1, bytes);
        let task = world.wait_for(id, State::Dead);
        assert_has!(error(&task), reason);
        assert_eq!(task.member.unwrap().bytes, bytes);
    }
    world.ondue(&["delete", "unit"]).exits(0);
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": "unit", "param": []}"#);
    world.wait_for("unit", State::Done);
}

#[test]
fn a_member_that_dies_at_intake_takes_no_id_from_another_task() {
    let world = World::default();
    world.add(probe(json!([])).id("taken").due(HOUR));
    for member in
        [r#"{"taskId": "taken"}"#, r#"{"taskId": "a", "n": 1}"#, r#"{"taskId": "a", "n": 2}"#, r#"{"taskId": 12"#]
    {
        world.zadd(1, member);
    }
    let _daemon = world.daemon(&[]);
    assert_eq!(world.wait_for_counts(|counts| counts.incoming == 0).dead, 4);
    assert_eq!([world.show("taken").state, world.show("a").state], [State::Scheduled, State::Dead]);
    assert_has!(world.list(State::Dead).iter().map(error).collect::<String>(), "id taken was taken", "id a was taken");
    // The number may have been cut short.
    world.ondue(&["show", "12"]).exits(4);
}

#[test]
fn a_member_that_cannot_be_decoded_is_shown_and_cancelled_by_its_id_before_it_is_due() {
    let world = World::default();
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "probe", "taskId": "bad", "expires": 30}"#);
    assert_has!(world.ondue(&["show", "bad"]).exits(0).stdout, "incoming", "needs a unit");
    world.ondue(&["cancel", "bad"]).exits(0);
    assert_eq!((world.stats().counts.incoming, world.show("bad").state), (0, State::Cancelled));
    assert_eq!(world.list(State::Cancelled)[0].id, "bad");

    // The history drops it like any other task, although it has no executor.
    let _daemon = world.daemon(&["--keep-done", "0"]);
    world.wait_for_counts(|counts| counts.cancelled == 0);
}

//! An executor runs a group's tasks one at a time, in due order.

use crate::prelude::*;

const PUBLISH: &str = "allow_publish = [\"ran\"]\nallow_schedule = [\"probe\"]\n";

fn step(id: &str, steps: Value) -> NewTask {
    let steps = [steps.as_array().unwrap().as_slice(), &[json!(["publish", "ran", "$id"])]].concat();
    probe(json!(steps)).id(id).group("promo")
}

#[test]
fn several_daemons_keep_each_groups_order_and_leave_nothing_behind() {
    let world = World::default();
    world.plugin("probe", "probe", &format!("{PUBLISH}attempts = 2"));
    let id = |n: u64| format!("{}:{:03}", n % 20, n / 20);
    // Two attempts at once in a group would conflict, and so show as a second run.
    let task = |n: u64| {
        let steps =
            json!([["before_attempt", 1 + n % 2, "retry", "busy", 1], ["read_and_add_one", (n % 20).to_string()]]);
        step(&id(n), steps).group((n % 20).to_string()).due(When::AtMs(1000 + n))
    };
    world.add_all((0..1000).rev().map(task));
    let _daemons = [(); 3].map(|()| world.daemon(&[]));
    assert_eq!(world.drain().done, 1000);
    let ran = world.published("ran");
    for group in 0..20 {
        assert!(ran.iter().filter(|id| id.starts_with(&format!("{group}:"))).is_sorted());
    }
    assert!(
        !world
            .redis()
            .call::<bool>(("EXISTS", ["lines", "groups:probe", "rates"].map(|key| world.key(key)).as_slice()))
    );
}

#[test]
fn a_task_that_waits_to_retry_holds_its_group() {
    let (world, _daemon) = World::with_probe(PUBLISH);
    world.add(step("start", json!([["before_attempt", 2, "retry", "busy", 3_600_000]])));
    world.wait_until("start", |task| task.error.is_some());
    world.add(step("stop", json!([])));
    world.zadd(0, json!({ "triggerExecutor": "probe", "taskId": "zadded", "group": "promo", "param": [] }).to_string());
    world.run(step("elsewhere", json!([])).group("other").due(ms(200)), State::Done);
    assert_eq!(["stop", "zadded"].map(|id| world.wait_for(id, State::Scheduled).waiting), [Some(Waiting::Group); 2]);
    assert_eq!(world.stats().executors["probe"].waiting, Some(Waiting::Group));

    world.ondue(&["cancel", "start"]).exits(0);
    world.wait_for("stop", State::Done);
    world.add_all([step("again", json!([["before_attempt", 2, "retry", "busy", 200]])), step("after", json!([]))]);
    world.drain();
    assert_eq!(world.published("ran"), ["elsewhere", "stop", "again", "after"]);
}

#[test]
fn a_task_that_is_not_due_holds_nothing_and_a_dead_one_lets_go() {
    let (world, _daemon) = World::with_probe(PUBLISH);
    let follow_up = json!([["schedule", "probe", [["info"]], 0, "follow-up", "promo"]]);
    world.add_all([
        step("tomorrow", json!([])).due(24 * HOUR),
        step("dies", json!([["fail", "no"]])),
        step("now", follow_up),
    ]);
    assert_eq!(result(&world.wait_for("follow-up", State::Done))[0]["group"], "promo");
    assert_eq!(world.published("ran"), ["now"]);
    world.ondue(&["cancel", "tomorrow"]).exits(0);
    assert!(!world.redis().call::<bool>(("EXISTS", world.key("lines"), world.key("groups:probe"))));
}

#[test]
fn group_concurrency_lets_that_many_run() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&format!("{}group_concurrency = 3", mock.grant()));
    world.add_all((0..20).map(|n| probe(json!([at_gate(&mock)])).group(["a", "b"][n % 2])));
    mock.wait_for_open(6);
    let_pass(&world, 200);
    assert_eq!(world.stats().counts.running, 6);
    mock.open_gate();
    assert_eq!(world.drain().done, 20);
}

#[test]
fn groups_with_work_take_turns() {
    let world = World::default();
    world.plugin("probe", "probe", &format!("{PUBLISH}concurrency = 1"));
    let tasks = |group: &'static str, count| {
        (0..count).map(move |n| step(&format!("{group}{n}"), json!([["sleep", 2]])).group(group))
    };
    world.add_all(tasks("a", 100).map(|task| task.due(When::AtMs(1000))).chain(tasks("b", 5)).chain(tasks("c", 5)));
    let _daemon = world.daemon(&[]);
    world.drain();
    let ran = world.published("ran");
    assert!(ran[16..].iter().all(|id| id.starts_with('a')), "{ran:?}");
}

#[test]
fn tasks_that_are_due_together_keep_the_order_in_which_they_were_added() {
    let world = World::default();
    world.plugin("probe", "probe", PUBLISH);
    world.add_all(["b", "a"].map(|id| step(id, json!([])).due(When::AtMs(1000))));
    block_on(world.queue.move_to("b", When::AtMs(1000))).unwrap();
    let _daemon = world.daemon(&[]);
    world.drain();
    assert_eq!(world.published("ran"), ["b", "a"]);
}

#[test]
fn follow_ups_that_are_due_together_run_in_the_order_scheduled() {
    let (world, _daemon) = World::with_probe(PUBLISH);
    let numbers: Vec<String> = (0..20).map(|number| number.to_string()).collect();
    let schedule = |number| json!(["schedule", "probe", [["publish", "ran", number]], 0, null, "promo"]);
    world.ask(numbers.iter().map(schedule).collect());
    assert_eq!((world.drain().done, world.published("ran")), (21, numbers));
}

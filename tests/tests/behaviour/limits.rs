//! Pausing, and limits that hold across all daemons.

use crate::prelude::*;

fn starts_ms(world: &World) -> Vec<u64> {
    let mut starts: Vec<u64> = world.list(State::Done).iter().map(|task| task.started_ms.unwrap()).collect();
    starts.sort();
    starts
}

#[test]
fn pause_holds_an_executor_on_every_daemon_and_across_restarts() {
    let world = World::default();
    ["probe", "other"].iter().for_each(|executor| world.plugin(executor, "probe", ""));
    let mut daemons = [(); 2].map(|()| world.daemon(&[]));
    assert_has!(world.ondue(&["pause", "probe"]).exits(0).stdout, "paused probe");
    let id = world.add(probe(json!([])));
    daemons[0].stop();
    daemons[0] = world.daemon(&[]);
    world.run(task("other", json!([])).due(ms(300)), State::Done);
    assert_eq!((world.show(&id).attempts, world.show(&id).waiting), (0, Some(Waiting::Paused)));
    assert_eq!(world.ondue(&["stats", "--json"]).json()["executors"]["probe"]["waiting"], "paused");
    world.ondue(&["resume", "probe"]).exits(0);
    world.wait_for(&id, State::Done);
}

#[test]
fn concurrency_holds_across_daemons_also_when_one_is_killed_holding_slots() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("{}concurrency = 3", mock.grant()));
    let mut first = world.daemon(&["--lease", "2s"]);
    let steps = json!([at_gate(&mock), ["http", "GET", mock.url("/slow/10")]]);
    let added = world.add_all((0..60).map(|n| probe(steps.clone()).due(When::AtMs(1000 + n))));
    mock.wait_for_open(3);
    let _others = [(); 2].map(|()| world.daemon(&["--lease", "2s"]));
    assert_eq!(world.show(&added[3].id).waiting, Some(Waiting::Concurrency));
    assert_eq!(world.stats().executors["probe"].waiting, Some(Waiting::Concurrency));

    let (calls, began) = (world.redis().calls("evalsha"), now_ms());
    let_pass(&world, 1000);
    assert!(world.redis().calls("evalsha") - calls < (now_ms() - began) / 5, "the daemons ask in a busy loop");

    first.process.kill();
    mock.wait_for_open(0);
    mock.open_gate();
    assert_eq!((world.drain().done, mock.seen().most_open), (60, 3));
    let tasks: Vec<Task> = added.iter().map(|added| world.show(&added.id)).collect();
    assert!(tasks.iter().all(|task| task.attempts == 1) && tasks.is_sorted_by_key(|task| task.started_ms));
}

#[test]
fn no_period_holds_more_starts_than_the_rate_on_all_daemons_together() {
    let world = World::default();
    world.plugin("probe", "probe", "rate = \"20/200ms\"");
    world.plugin("hourly", "probe", "rate = \"1/h\"");
    let _daemons = [(); 3].map(|()| world.daemon(&[]));
    world.add_all((0..150).map(|_| probe(json!([]))));
    assert_eq!(world.drain().done, 150);
    assert!(starts_ms(&world).windows(21).all(|starts| starts[20] - starts[0] >= 200));

    world.run(task("hourly", json!([])), State::Done);
    let id = world.add(task("hourly", json!([])));
    let_pass(&world, 300);
    assert_eq!((world.show(&id).attempts, world.show(&id).waiting), (0, Some(Waiting::Rate)));
    assert_has!(world.ondue(&["show", &id]).stdout, "waiting: rate");
}

#[test]
fn a_mended_rate_applies_at_once() {
    let (world, _daemon) = World::with_probe("rate = \"1/day\"");
    world.add_all((0..3).map(|_| probe(json!([]))));
    world.wait_for_counts(|counts| counts.done == 1);
    world.write("plugins/probe.toml", "rate = \"100/s\"");
    assert_eq!(world.drain().done, 3);
}

#[test]
fn a_groups_rate_counts_its_retries_and_leaves_other_groups_alone() {
    let (world, _daemon) = World::with_probe("group_rate = \"1/100ms\"\ngroup_concurrency = 5");
    let steps = json!([["before_attempt", 2, "retry", "busy", 0]]);
    let began = now_ms();
    world.add_all((0..5).map(|_| probe(steps.clone()).group("slow")));
    world.drain();
    assert!(starts_ms(&world)[4] - began >= 900);

    world.plugin("hourly", "probe", "group_rate = \"1/h\"");
    let in_group = |group: &str| task("hourly", json!([])).group(group);
    world.run(in_group("a"), State::Done);
    let second = world.add(in_group("a"));
    world.run(in_group("b"), State::Done);
    assert_eq!(world.show(&second).waiting, Some(Waiting::Group));
}

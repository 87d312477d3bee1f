//! Tasks that compete for a state key wait for that key only, and each gets its turn.

use crate::prelude::*;

#[test]
fn slow_tasks_get_their_turn_beside_a_stream_of_quick_ones() {
    for quick in [json!(["read_and_add_one", "count"]), json!(["increment", "count", 1])] {
        let mock = Mock::default();
        let (world, _daemon) = World::with_probe(&format!("{}attempts = 1", mock.grant()));
        let slow = json!([["get", "count"], ["http", "POST", mock.url("/slow/150"), "$id"], ["increment", "count", 1]]);
        let slow = world.add_all((0..5).map(|_| probe(slow.clone())));
        let mut quick_ones = 0;
        until("the slow tasks", || {
            quick_ones += world.add_all([probe(json!([quick]))]).len();
            slow.iter().all(|added| world.show(&added.id).state.is_finished())
        });
        assert_eq!(world.drain().dead, 0);
        assert_eq!(world.ask(json!([["get", "count"]])), json!([(quick_ones + 5).to_string()]));
        // Each loses once. It may lose again to a task that had been waiting longer than itself.
        assert!(mock.requests().len() <= 15, "{} requests", mock.requests().len());
    }
}

#[test]
fn the_losers_of_different_keys_run_side_by_side() {
    let (first, second) = (Mock::default(), Mock::default());
    let allow = format!("allow_http = [\"{}\", \"{}\"]", first.url(""), second.url(""));
    let (world, _daemon) = World::with_probe(&allow);
    let keys: Vec<String> = (0..20).map(|n| format!("key-{n}")).collect();
    let steps = |key| json!([["get", key], at_gate(&first), at_gate(&second), ["increment", key, 1]]);
    world.add_all(keys.iter().map(|key| probe(steps(key))));
    first.wait_for_open(20);
    world.ask(json!(keys.iter().map(|key| json!(["increment", key, 1])).collect::<Vec<_>>()));
    first.open_gate();
    second.wait_for_open(20);
    first.close_gate();
    second.open_gate();
    first.wait_for_open(20);
    first.open_gate();
    assert_eq!((world.drain().done, first.requests().len()), (21, 40));
}

#[test]
fn tasks_that_each_need_two_keys_in_any_order_all_commit() {
    let (world, _daemon) = World::with_probe("attempts = 1");
    let _other = world.daemon(&[]);
    let transfer = |n: usize| {
        let [from, to] = [n % 4, (n % 4 + 1 + n / 4 % 3) % 4].map(|account| account.to_string());
        probe(json!([["read_and_add_one", from, 1], ["read_and_add_one", to, 1]]))
    };
    world.add_all((0..240).map(transfer));
    assert_eq!(world.drain().done, 240);
    assert_eq!(world.ask(json!([["get", "0"], ["get", "1"], ["get", "2"], ["get", "3"]])), json!(vec!["120"; 4]));
    assert!(!world.redis().call::<bool>(("EXISTS", world.key("reservations"))));
}

#[test]
fn a_loser_that_waits_for_its_key_says_so() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&mock.grant());
    world.add(probe(json!([["get", "k"], at_gate(&mock), ["increment", "k", 1]])).id("second").group("g"));
    mock.wait_for_open(1);
    let_pass(&world, 2);
    world.add(probe(json!([["get", "k"], at_gate(&mock), ["increment", "k", 1]])).id("third"));
    mock.wait_for_open(2);
    world.ask(json!([["set", "k", "1"]]));
    world.ondue(&["pause", "probe"]).exits(0);
    mock.open_gate();
    world.wait_for_counts(|counts| counts.scheduled == 2);
    mock.close_gate();
    world.ondue(&["resume", "probe"]).exits(0);
    mock.wait_for_open(1);
    assert_eq!((world.show("second").state, world.show("third").waiting), (State::Running, Some(Waiting::Conflict)));
    assert_eq!(world.stats().executors["probe"].waiting, Some(Waiting::Conflict));

    // An increment cannot conflict, so it waits to commit, and runs only once.
    let increment = world.add(probe(json!([["http", "POST", mock.url("/slow/1"), "$id"], ["increment", "k", 10]])));
    until("its request", || mock.requests().iter().any(|request| request.text() == increment));
    let_pass(&world, 100);
    assert_eq!(world.show(&increment).state, State::Running);
    mock.open_gate();
    world.drain();
    assert_eq!(mock.requests().iter().filter(|request| request.text() == increment).count(), 1);
    assert_eq!(world.ask(json!([["get", "k"]])), json!(["13"]));
}

/// Returns once a task that has lost a conflict on `k` has read it again, and is held at the mock's gate.
fn hold_a_loser(world: &World, mock: &Mock, write: Value) -> String {
    let loser = world.add(probe(json!([["get", "k"], at_gate(mock), ["increment", "done", 1]])));
    mock.wait_for_open(1);
    world.ask(json!([write]));
    world.ondue(&["pause", "probe"]).exits(0);
    mock.open_gate();
    world.wait_for(&loser, State::Scheduled);
    mock.close_gate();
    world.ondue(&["resume", "probe"]).exits(0);
    mock.wait_for_open(1);
    loser
}

#[test]
fn writes_that_wait_for_a_reserved_key_hold_back_no_other_executor() {
    let (world, mock) = (World::default(), Mock::default());
    ["probe", "other"].iter().for_each(|executor| world.plugin(executor, "probe", &mock.grant()));
    let _daemon = world.daemon(&["--slots", "64"]);
    hold_a_loser(&world, &mock, json!(["set", "k", "0"]));
    let added = world.add_all((0..500).map(|_| probe(json!([["increment", "k", 1]]))));
    world.wait_until(&added[499].id, |task| task.waiting == Some(Waiting::Slots));
    let_pass(&world, 300);
    world.run(task("other", json!([])), State::Done);
    mock.open_gate();
    assert_eq!((world.drain().done, world.ask(json!([["get", "k"]]))), (503, json!(["500"])));
}

#[test]
fn a_loser_commits_although_the_value_that_it_reserved_has_expired() {
    let mock = Mock::default();
    let (world, _daemon) = World::with_probe(&mock.grant());
    let loser = hold_a_loser(&world, &mock, json!(["set", "k", "brief", 3_600_000]));
    world.redis().run(("ZADD", world.key("state-expiries"), 1, "probe\0k"));
    mock.open_gate();
    assert_eq!((result(&world.wait_for(&loser, State::Done))[0].clone(), mock.requests().len()), (json!("brief"), 2));
}

#[test]
fn a_daemon_that_stops_commits_the_writes_that_were_waiting() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &mock.grant());
    let _first = world.daemon(&["--slots", "1"]);
    hold_a_loser(&world, &mock, json!(["set", "k", "0"]));
    let mut second = world.daemon(&[]);
    let increment = world.add(probe(json!([["log", "ran"], ["increment", "k", 1]])));
    second.wait_for_log("ran");
    second.stop();
    assert_eq!(world.show(&increment).state, State::Done);
}

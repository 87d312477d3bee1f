//! Leases, tokens, crashes and shutdown.

use crate::prelude::*;

const SHORT_LEASE: [&str; 2] = ["--lease", "1s"];

fn gated(manifest: &str) -> (World, Mock) {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("{}allow_publish = [\"ran\"]\n{manifest}", mock.grant()));
    (world, mock)
}

#[test]
fn tasks_survive_sigkill_at_no_cost_in_attempts() {
    let (world, mock) = gated("");
    let mut daemon = world.daemon(&SHORT_LEASE);
    world.add_all((0..300).map(|_| probe(json!([at_gate(&mock), ["publish", "ran", "$id"]]))));
    mock.wait_for_open(300);
    assert_eq!(world.list(State::Running).len(), 300);
    daemon.process.kill();
    mock.open_gate();
    let _next = world.daemon(&SHORT_LEASE);
    assert_eq!((world.drain().done, world.published("ran").len()), (300, 300));
    assert!(world.list(State::Done).iter().all(|task| (task.attempts, task.lost_leases) == (1, 1)));
}

#[test]
fn a_task_comes_back_if_a_failover_undoes_its_settlement_but_not_its_claim() {
    let (mut world, first, second) = (World::standalone(&[]), Mock::default(), Mock::default());
    world.plugin("probe", "probe", &format!("allow_http = [{:?}, {:?}]", first.url(""), second.url("")));
    let ids = world.add_all([&first, &second].map(|mock| probe(json!([at_gate(mock)]))));
    let _daemon = world.daemon(&["--lease", "3s"]);
    [&first, &second].iter().for_each(|mock| mock.wait_for_open(1));
    assert_eq!(world.redis().call::<u64>(("HLEN", world.key("claims"))), 1);
    world.redis().run("SAVE");
    first.open_gate();
    world.wait_for(&ids[0].id, State::Done);
    world.redis_mut().restart();
    second.open_gate();
    assert_eq!((world.drain().done, world.show(&ids[0].id).lost_leases), (2, 1));
    assert_eq!(world.redis().call::<u64>(("EXISTS", world.key("claims"), world.key("claims-settled"))), 0);
}

#[test]
fn a_frozen_daemons_outcome_and_effects_are_refused() {
    let (world, mock) = gated("");
    let frozen = world.daemon(&SHORT_LEASE);
    let id = world.add(probe(json!([at_gate(&mock), ["publish", "ran", "$id"], ["now_us"]])));
    mock.wait_for_open(1);
    frozen.process.signal(Signal::STOP);
    mock.open_gate();
    let _other = world.daemon(&SHORT_LEASE);
    let first_result = result(&world.wait_for(&id, State::Done));
    frozen.process.signal(Signal::CONT);
    frozen.wait_for_log("the lease was lost");
    assert_eq!(
        (result(&world.show(&id)), world.published("ran").len(), world.stats().counts.done),
        (first_result, 1, 1)
    );
}

#[test]
fn a_daemon_stops_a_guest_whose_lease_it_has_lost() {
    let (world, mock) = gated("timeout = \"10m\"");
    let frozen = world.daemon(&SHORT_LEASE);
    world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    frozen.process.signal(Signal::STOP);
    let _other = world.daemon(&SHORT_LEASE);
    mock.wait_for_open(2);
    frozen.process.signal(Signal::CONT);
    mock.wait_for_open(1);
    assert_eq!(world.stats().counts.running, 1);
}

#[test]
fn no_lease_lapses_while_every_slot_spins() {
    let world = World::default();
    ["a", "b", "c"].iter().for_each(|executor| world.plugin(executor, "probe", ""));
    let _daemon = world.daemon(&["--lease", "1s", "--slots", "4"]);
    ["a", "a", "b", "c"].iter().for_each(|executor| _ = world.add(task(executor, json!([["spin", 3500]]))));
    assert_eq!(world.drain().done, 4);
    assert!(world.list(State::Done).iter().all(|task| task.lost_leases == 0));
}

#[test]
fn a_task_that_keeps_losing_its_lease_runs_with_few_others_and_then_is_dead() {
    let (world, mock) = gated("");
    world.add_all((0..10).map(|_| probe(json!([at_gate(&mock)]))));
    for running in [10, 10, 10, 4, 4] {
        let mut daemon = world.daemon(&["--lease", "500ms"]);
        mock.wait_for_open(running);
        let_pass(&world, 150);
        assert_eq!(world.stats().counts.running, running as u64);
        daemon.process.kill();
        mock.wait_for_open(0);
    }
    mock.open_gate();
    let _daemon = world.daemon(&["--lease", "500ms"]);
    let counts = world.drain();
    assert_eq!(counts.done + counts.dead, 10);
    assert!((1..=4).contains(&counts.dead), "{counts:?}");
    assert_has!(error(&world.list(State::Dead)[0]), "lost lease", "5 times");
}

#[test]
fn shutdown_lets_attempts_finish_and_claims_no_more() {
    let (world, mock) = gated("");
    let mut daemon = world.daemon(&[]);
    let running = world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    daemon.process.signal(Signal::TERM);
    daemon.wait_for_log("stopping");
    let later = world.add(probe(json!([])));
    mock.open_gate();
    assert!(daemon.process.wait().success());
    assert_eq!([running, later].map(|id| world.show(&id).state), [State::Done, State::Scheduled]);
    assert_eq!(world.stats().daemons, 0);
}

#[test]
fn shutdown_hands_back_what_does_not_finish_at_no_cost() {
    for (timeout, signals) in [("100ms", 1), ("10m", 2)] {
        let (world, mock) = gated("timeout = \"10m\"");
        let mut daemon = world.daemon(&["--shutdown-timeout", timeout]);
        let ids = [json!([at_gate(&mock)]), json!([["spin"]])].map(|steps| world.add(probe(steps)));
        world.wait_for_counts(|counts| counts.running == 2);
        for _ in 0..signals {
            daemon.process.signal(Signal::INT);
            daemon.wait_for_log("stopping");
        }
        assert!(daemon.process.wait().success());
        for task in ids.map(|id| world.show(&id)) {
            assert_eq!((task.state, task.attempts, task.lost_leases), (State::Scheduled, 0, 0));
        }
    }
}

#[test]
fn at_most_once_runs_again_only_when_the_guest_asks() {
    let (world, mock) = gated("delivery = \"at-most-once\"\ntimeout = \"20s\"");
    world.plugin("brief", "probe", "delivery = \"at-most-once\"\ntimeout = \"200ms\"");
    let assert_dead = |id: &str, reason: &str| {
        let task = world.wait_for(id, State::Dead);
        assert_eq!(task.attempts, 1);
        assert_has!(error(&task), reason, "at-most-once");
    };
    let arguments = ["--lease", "1s", "--shutdown-timeout", "50ms"];
    let mut daemon = world.daemon(&arguments);
    assert_eq!(world.run(probe(json!([["before_attempt", 2, "retry", "busy", 0]])), State::Done).attempts, 2);
    assert_dead(&world.add(probe(json!([["panic", "boom"]]))), "boom");
    assert_dead(&world.add(task("brief", json!([["sleep", 60_000]]))), "timed out");

    let interrupted = world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    daemon.stop();
    assert_dead(&interrupted, "shutdown");

    mock.wait_for_open(0);
    let mut daemon = world.daemon(&arguments);
    let orphan = world.add(probe(json!([at_gate(&mock)])));
    mock.wait_for_open(1);
    daemon.process.kill();
    let _daemon = world.daemon(&arguments);
    assert_dead(&orphan, "lost lease");

    mock.wait_for_open(0);
    let conflicted = world.add(probe(json!([["get", "k"], at_gate(&mock)])));
    mock.wait_for_open(1);
    world.ask(json!([["set", "k", "changed"]]));
    mock.open_gate();
    assert_dead(&conflicted, "conflict");
    assert_eq!(mock.requests().len(), 3);
}

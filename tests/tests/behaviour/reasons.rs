//! A task that is due and waits has a visible reason.

use crate::prelude::*;

#[test]
fn a_shortage_of_slots_or_memory_is_the_reason_until_it_ends() {
    let cases = [(["--slots", "8"], Waiting::Slots), (["--memory-budget", "32MiB"], Waiting::Memory)];
    for (arguments, reason) in cases {
        let (world, mock) = (World::default(), Mock::default());
        // The rate is not what holds them.
        world.plugin("probe", "probe", &format!("{}rate = \"100000/s\"", mock.grant()));
        let daemon = world.daemon(&arguments);
        let added = world.add_all((0..100).map(|_| probe(json!([at_gate(&mock)]))));
        world.wait_until(&added[99].id, |task| task.waiting == Some(reason));
        assert_eq!(world.stats().executors["probe"].waiting, Some(reason));
        assert_has!(world.ondue(&["show", &added[99].id]).stdout, format!("waiting: {}", reason.as_str()));
        daemon.wait_for_log(&format!("has used its share of {}", arguments[0]));

        mock.open_gate();
        world.drain();
        let presences = || world.redis().call::<Vec<String>>(("HVALS", world.key("presences"))).concat();
        until("the shortage to be withdrawn", || !presences().contains("probe"));
    }
}

#[test]
fn a_task_behind_busy_cores_waits_for_the_backlog() {
    let (world, _daemon) = World::with_probe("timeout = \"1h\"");
    let added = world.add_all((0..500).map(|_| probe(json!([["spin"]]))));
    world.wait_until(&added[499].id, |task| task.waiting == Some(Waiting::Backlog));
    assert_eq!(world.stats().executors["probe"].waiting, Some(Waiting::Backlog));
}

#[test]
fn a_member_that_a_paused_intake_holds_says_so() {
    let (world, _daemon) = World::with_probe("");
    world.ondue(&["pause", "--intake"]).exits(0);
    world.zadd(1, r#"{"triggerExecutor": "probe", "taskId": "m", "param": []}"#);
    assert_eq!((world.show("m").state, world.show("m").waiting), (State::Incoming, Some(Waiting::Paused)));
    world.ondue(&["resume", "--intake"]).exits(0);
    world.wait_for("m", State::Done);
}

#[test]
fn a_task_that_the_sweep_or_a_reaping_ends_is_logged() {
    let (world, mock) = (World::default(), Mock::default());
    world.plugin("probe", "probe", &format!("{}delivery = \"at-most-once\"", mock.grant()));
    let mut first = world.daemon(&["--lease", "500ms"]);
    world.add(probe(json!([at_gate(&mock)])).id("orphan"));
    mock.wait_for_open(1);
    first.process.kill();
    world.add(task("absent", json!(0)).id("unserved").expires(ms(1)));
    let second = world.daemon(&["--lease", "500ms"]);
    second.wait_for_log(
        r#"task dead: expired: it did not start in time queue="ondue" executor="absent" task="unserved""#,
    );
    second.wait_for_log(r#"delivery is at-most-once queue="ondue" executor="probe" task="orphan""#);
}

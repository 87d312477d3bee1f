//! Recurring tasks.

use crate::prelude::*;

#[test]
fn each_occurrence_is_one_task_however_many_daemons_run_and_a_dead_one_stops_nothing() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    let mut daemons = [(); 3].map(|()| world.daemon(&[]));
    world.ondue(&["cron", "add", "tick", "* * * * * *", "probe", r#"[["fail", "no"]]"#, "--missed", "all"]).exits(0);
    world.wait_for_counts(|counts| counts.dead >= 2);
    daemons[0].process.kill();
    daemons[0] = world.daemon(&[]);
    world.wait_for_counts(|counts| counts.dead >= 4);
    world.ondue(&["cron", "remove", "tick"]).exits(0);
    world.ondue(&["cron", "remove", "tick"]).exits(4);

    let mut tasks = world.list(State::Dead);
    tasks.sort_by_key(|task| task.due_ms);
    assert!(tasks.windows(2).all(|pair| pair[1].due_ms - pair[0].due_ms == 1000), "{tasks:?}");
    assert!(tasks.iter().all(|task| task.id.starts_with("cron:tick:20") && task.started_ms >= Some(task.due_ms)));
}

#[test]
fn after_downtime_the_policy_decides_which_missed_occurrences_run() {
    let world = World::default();
    // Twelve hours from now, so that the latest occurrence is well past and the next far off.
    let today = (now_ms() / 3_600_000 - 12) * 3_600_000;
    let daily = format!("0 {} * * *", today / 3_600_000 % 24);
    for policy in ["latest", "skip", "all"] {
        world.ondue(&["cron", "add", policy, &daily, policy, "--missed", policy]).exits(0);
        world.redis().run(("ZADD", world.key("cron-times"), today - 299 * 86_400_000, policy));
    }
    let _daemon = world.daemon(&[]);
    until("the crons to catch up", || {
        block_on(world.queue.crons()).unwrap().iter().all(|cron| cron.next_ms == Some(today + 86_400_000))
    });
    let tasks = world.list(State::Scheduled);
    let due = |executor: &str| {
        tasks.iter().filter(|task| task.executor == executor).map(|task| task.due_ms).collect::<Vec<_>>()
    };
    assert_eq!((due("latest"), due("skip"), due("all").len()), (vec![today], vec![], 300));
}

#[test]
fn next_follows_the_rules_for_daylight_saving() {
    let world = World::default();
    world.ondue(&["cron", "add", "night", "30 2 * * *", "report", "--tz", "Europe/Berlin"]).exits(0);
    let next = |after| world.ondue(&["cron", "next", "night", "--after", after, "--count", "2"]).exits(0).stdout;
    assert_eq!(next("2027-03-27 12:00"), "2027-03-28T03:00:00+02:00\n2027-03-29T02:30:00+02:00\n");
    assert_eq!(next("2027-10-30 12:00"), "2027-10-31T02:30:00+02:00\n2027-11-01T02:30:00+01:00\n");
    assert_has!(world.ondue(&["cron", "list"]).stdout, "night", "Europe/Berlin", "latest");
}

#[test]
fn adding_the_same_cron_again_keeps_its_place_and_a_bad_one_is_refused() {
    let world = World::default();
    world.ondue(&["cron", "add", "c", "0 0/15 9-17 ? * MON-FRI", "e"]).exits(0);
    world.redis().run(("ZADD", world.key("cron-times"), 5000, "c"));
    assert_eq!(
        world.ondue(&["cron", "add", "c", "0 0/15 9-17 ? * MON-FRI", "e", "--json"]).exits(0).json()["next_ms"],
        5000
    );
    for (expression, cause) in
        [("* * * *", "5 or 6 fields"), ("61 * * * *", "5 or 6 fields"), ("0 0 30 2 *", "never occurs")]
    {
        assert_has!(world.ondue(&["cron", "add", "bad", expression, "e"]).exits(1).stderr, cause);
    }
    assert_eq!(world.ondue(&["cron", "list", "--json"]).json_lines().len(), 1);
}

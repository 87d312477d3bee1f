//! Recurring tasks.

use ondue::{Cron, Missed, StoredCron};
use ondue_tests::api::Api;
use ondue_tests::process::Process;
use ondue_tests::proxy::delaying;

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
    assert_eq!(["latest", "skip", "all"].map(|name| stored(&world, name).skipped), [299, 300, 0]);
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

fn add(world: &World, name: &str, expression: &str, missed: Missed) {
    block_on(world.queue.set_cron(&Cron::new(name, expression, task(name, json!(0))).missed(missed))).unwrap();
}

fn stored(world: &World, name: &str) -> StoredCron {
    block_on(world.queue.cron(name)).unwrap().unwrap()
}

/// Waits until the cron has dealt with every occurrence up to this time.
fn wait_past(world: &World, name: &str, ms: u64) {
    until("the cron to go on", || stored(world, name).next_ms > Some(ms));
}

/// The due times of an executor's tasks, in order. No plugin serves it, so they stay scheduled.
fn occurrences(world: &World, executor: &str) -> Vec<u64> {
    let tasks = world.list(State::Scheduled).into_iter().filter(|task| task.executor == executor);
    let mut times: Vec<u64> = tasks.map(|task| task.due_ms).collect();
    times.sort_unstable();
    times
}

#[track_caller]
fn assert_each_second(times: &[u64]) {
    assert!(times.len() > 1 && times.windows(2).all(|pair| pair[1] - pair[0] == 1000), "{times:?}");
}

/// Checks that the every-second cron `tick` has left out occurrences, and has counted exactly those.
#[track_caller]
fn assert_skips_are_counted(world: &World) {
    let (times, skipped) = (occurrences(world, "tick"), stored(world, "tick").skipped);
    let seconds = (times[times.len() - 1] - times[0]) / 1000 + 1;
    assert!(skipped > 0 && times.len() as u64 + skipped == seconds, "{skipped} skipped beside {times:?}");
}

#[test]
fn what_the_policy_skips_in_a_year_is_counted_in_the_log_the_list_and_the_metrics() {
    let world = World::default();
    add(&world, "tick", "* * * * * *", Missed::Latest);
    let year_ago = now_ms() / 1000 * 1000 - 365 * 86_400_000;
    world.redis().run(("ZADD", world.key("cron-times"), year_ago, "tick"));
    let api = Api::start(&world, &mut world.command(&["run"]));
    wait_past(&world, "tick", now_ms());

    let skipped = (occurrences(&world, "tick")[0] - year_ago) / 1000;
    assert!(skipped >= 365 * 86_400);
    api.daemon.wait_for_log(&format!("skipped={skipped}"));
    assert_eq!(api.get("/v1/crons")[0]["skipped"], skipped);
    assert_has!(world.ondue(&["cron", "list"]).stdout, "SKIPPED", skipped.to_string());
    let metrics = ondue_tests::http_client().get(api.url("/metrics")).send().unwrap().text().unwrap();
    assert_has!(metrics, format!("skipped_occurrences_total{{queue=\"ondue\"}} {skipped}"));
}

#[test]
fn thousands_of_crons_fire_in_batches_and_a_distant_redis_costs_no_occurrence() {
    let world = World::standalone(&[]);
    // One at a time, a round of these would take over a minute.
    let distant = format!("redis://127.0.0.1:{}", delaying(world.redis().port, ms(20)));
    let _daemon = world.daemon(&["--redis", &distant]);
    add(&world, "first", "* * * * * *", Missed::Skip);
    until("the daemon to fire a cron", || !occurrences(&world, "first").is_empty());
    let crons: Vec<_> = (0..2000).map(|n| Cron::new(format!("c{n}"), "*/2 * * * * *", task("e", json!(n)))).collect();
    block_on(futures_util::future::try_join_all(crons.iter().map(|cron| world.queue.set_cron(cron)))).unwrap();

    let from = now_ms().next_multiple_of(2000);
    until("three rounds", || world.redis().call::<u64>(("ZCOUNT", world.key("cron-times"), 0, from + 4000)) == 0);
    let times = occurrences(&world, "e");
    assert_eq!([0, 2000, 4000].map(|later| times.iter().filter(|ms| **ms == from + later).count()), [2000; 3]);
}

#[test]
fn a_daemon_that_was_kept_from_running_skips_nothing() {
    let world = World::default();
    let daemon = world.daemon(&[]);
    add(&world, "tick", "* * * * * *", Missed::Skip);
    wait_past(&world, "tick", now_ms() + 1000);
    daemon.process.signal(Signal::STOP);
    // Longer than both a call's timeout and a heartbeat's life.
    let_pass(&world, 8000);
    daemon.process.signal(Signal::CONT);
    wait_past(&world, "tick", now_ms());
    assert_each_second(&occurrences(&world, "tick"));
    assert_eq!(stored(&world, "tick").skipped, 0);
}

#[test]
fn a_new_daemon_runs_what_fell_while_the_last_one_was_behind_and_skips_only_what_fell_between_them() {
    let world = World::default();
    let mut first = world.daemon(&[]);
    add(&world, "tick", "* * * * * *", Missed::Latest);
    add(&world, "other", "* * * * * *", Missed::Latest);
    wait_past(&world, "tick", now_ms() + 1000);
    // The first daemon falls behind with `tick`, as it cannot read it.
    let definition: String = world.redis().call(("HGET", world.key("crons"), "tick"));
    world.redis().run(("HSET", world.key("crons"), "tick", "damaged"));
    let served_until = now_ms() + 4000;
    wait_past(&world, "other", served_until + 2000);
    first.stop();
    world.redis().run(("HSET", world.key("crons"), "tick", definition));
    let_pass(&world, 4000);

    let _second = world.daemon(&[]);
    wait_past(&world, "tick", now_ms());
    let while_served: Vec<_> = occurrences(&world, "tick").into_iter().filter(|ms| *ms <= served_until).collect();
    assert_each_second(&while_served);
    assert_eq!(while_served.last(), Some(&(served_until / 1000 * 1000)));
    assert_skips_are_counted(&world);
}

#[test]
fn the_time_that_redis_was_away_is_downtime() {
    let world = World::standalone(&[]);
    let daemon = world.daemon(&[]);
    add(&world, "tick", "* * * * * *", Missed::Latest);
    wait_past(&world, "tick", now_ms() + 1000);
    world.redis().process.signal(Signal::STOP);
    let back = now_ms() + 9000;
    until("the outage to last", || now_ms() > back);
    world.redis().process.signal(Signal::CONT);
    wait_past(&world, "tick", now_ms());
    daemon.wait_for_log("fell in downtime");
    assert_skips_are_counted(&world);
}

#[test]
fn damaged_crons_and_a_long_backlog_hold_up_no_other_cron() {
    let world = World::default();
    let (crons, times) = (world.key("crons"), world.key("cron-times"));
    // More than a batch of them, and all due before the sound one.
    for n in 0..300 {
        let name = [format!("bad{n}").as_bytes(), b"\xff"].concat();
        world.redis().run(("HSET", &crons, &name, b"{\xff"));
        world.redis().run(("ZADD", &times, n, &name));
    }
    world.redis().run(("ZADD", &times, "-inf", "has-no-definition"));
    world.redis().run(("SET", world.key("due:blocked"), "text"));
    for name in ["blocked", "tick"] {
        add(&world, name, "* * * * * *", Missed::All);
    }
    add(&world, "backlog", "* * * * * *", Missed::All);
    world.redis().run(("ZADD", &times, 1000, "backlog"));

    let mut daemon = world.daemon(&[]);
    wait_past(&world, "tick", now_ms() + 2000);
    daemon.stop();
    assert!(stored(&world, "backlog").next_ms > Some(1000));
    let ticks: Vec<(String, u64)> = world.redis().call(("ZRANGE", world.key("due:tick"), 0, -1, "WITHSCORES"));
    assert_each_second(&ticks.iter().map(|(_, ms)| *ms).collect::<Vec<_>>());
    assert_has!(daemon.log(), "is damaged in Redis", "other than a sorted set");
    assert_eq!(daemon.log().matches("other than a sorted set").count(), 1);
}

#[test]
fn large_params_arrive_whole_although_they_take_several_calls() {
    let world = World::default();
    let param = json!("x".repeat(700_000));
    let today = now_ms() / 86_400_000 * 86_400_000;
    for name in ["a", "b", "c"] {
        let cron = Cron::new(name, "@daily", task(name, param.clone())).missed(Missed::All);
        block_on(world.queue.set_cron(&cron)).unwrap();
        world.redis().run(("ZADD", world.key("cron-times"), today - 2 * 86_400_000, name));
    }
    let _daemon = world.daemon(&[]);
    for name in ["a", "b", "c"] {
        wait_past(&world, name, today);
        assert_eq!(occurrences(&world, name)[..3], [2, 1, 0].map(|days| today - days * 86_400_000));
    }
    assert_eq!(world.show(&world.list(State::Scheduled)[0].id).param.get(), param.to_string());
}

#[test]
fn a_new_definition_that_crosses_with_an_occurrence_does_not_repeat_it() {
    let world = World::default();
    let hour = now_ms() / 3_600_000 * 3_600_000;
    let _daemon = world.daemon(&[]);
    for expression in ["@hourly", "0 * * * *"] {
        add(&world, "c", expression, Missed::All);
        // As if its next time had been worked out just before the hour.
        world.redis().run(("ZADD", world.key("cron-times"), hour, "c"));
        wait_past(&world, "c", hour);
    }
    assert_eq!(occurrences(&world, "c").iter().filter(|ms| **ms == hour).count(), 1);
}

/// A world whose Redis has its clock off by what the file `offset` says.
fn world_with_a_movable_clock() -> World {
    let mut world = World::standalone(&[]);
    world.write("offset", "+0");
    let mut redis = world.program(std::env::var("TEST_REDIS_SERVER").unwrap_or("redis-server".into()));
    redis.args(["--bind", "127.0.0.1", "--save", "", "--logfile", "redis.log", "--port"]);
    redis.arg(world.redis().port.to_string());
    ondue_tests::skew_clock(&mut redis, "+0");
    let (_, faketime) = redis.get_envs().find(|(name, _)| *name == "LD_PRELOAD").unwrap();
    // jemalloc reads the clock as it starts, which libfaketime cannot answer yet. So libc's allocator takes its place.
    let preload = format!("{} libc.so.6", faketime.unwrap().display());
    redis.env("LD_PRELOAD", preload).env_remove("FAKETIME").env("FAKETIME_NO_CACHE", "1");
    redis.env("FAKETIME_TIMESTAMP_FILE", world.path("offset"));
    world.redis_mut().process.kill();
    world.redis_mut().process = Process::spawn(&mut redis);
    until("Redis to start", || world.redis().try_call::<String>("PING").is_ok());
    world
}

#[test]
fn after_the_clock_steps_an_hour_forward_and_back_crons_go_on_at_once() {
    let world = world_with_a_movable_clock();
    world.plugin("tick", "probe", "");
    let daemon = world.daemon(&[]);
    block_on(world.queue.set_cron(&Cron::new("tick", "* * * * * *", task("tick", json!([]))))).unwrap();
    // Half an hour ahead, so the step passes over it and its policy skips it.
    let later = now_ms() / 60_000 + 30;
    add(&world, "daily", &format!("{} {} * * *", later % 60, later / 60 % 24), Missed::Skip);
    world.wait_for_counts(|counts| counts.done > 0);

    world.write("offset", "+1h");
    wait_past(&world, "tick", now_ms() + 3_601_000);
    wait_past(&world, "daily", later * 60_000);
    assert!(stored(&world, "tick").skipped > 3500, "the hour that was stepped over is downtime");

    world.write("offset", "+0");
    let back = now_ms();
    let ran_since = |task: &&Task| (back..back + 600_000).contains(&task.due_ms);
    until("occurrences to run", || world.list(State::Done).iter().filter(ran_since).count() >= 2);
    assert_eq!(stored(&world, "daily").next_ms, Some(later * 60_000));
    daemon.wait_for_log("clock has gone back");
}

#[test]
fn a_time_that_the_clock_passes_twice_gets_a_task_each_time_even_if_no_daemon_saw_the_step() {
    let world = world_with_a_movable_clock();
    world.write("offset", "+10");
    let mut daemon = world.daemon(&[]);
    add(&world, "tick", "* * * * * *", Missed::All);
    until("two occurrences", || occurrences(&world, "tick").len() >= 2);
    daemon.stop();
    let early = occurrences(&world, "tick");

    world.write("offset", "+0");
    let _daemon = world.daemon(&[]);
    let last = early[early.len() - 1];
    wait_past(&world, "tick", last + 1000);
    let mut times = occurrences(&world, "tick");
    assert_eq!(times.iter().filter(|ms| **ms == last).count(), 2, "{times:?}");
    times.dedup();
    assert_each_second(&times);
    let instant = jiff::Timestamp::from_millisecond(last as i64).unwrap();
    assert_eq!(world.show(&format!("cron:tick:{instant}:2")).due_ms, last);
}

#[test]
fn a_nightly_cron_that_ran_while_the_clock_was_an_hour_ahead_does_not_run_again() {
    let world = world_with_a_movable_clock();
    let _daemon = world.daemon(&[]);
    let at = now_ms() / 1000 + 1800;
    add(&world, "nightly", &format!("{} {} {} * * *", at % 60, at / 60 % 60, at / 3600 % 24), Missed::Latest);
    world.write("offset", "+1h");
    wait_past(&world, "nightly", at * 1000);
    world.write("offset", "+0");
    until("the cron to go back", || stored(&world, "nightly").next_ms == Some(at * 1000));
    world.write("offset", "+1801");
    wait_past(&world, "nightly", at * 1000);
    assert_eq!(occurrences(&world, "nightly"), [at * 1000]);
}

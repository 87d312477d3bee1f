//! Redis restarts, fills up, forgets its scripts, or is hard to reach.

use ondue_tests::proxy::Proxy;

use crate::prelude::*;

const APPEND_ONLY: [&str; 4] = ["--appendonly", "yes", "--appendfsync", "always"];

#[test]
fn a_redis_outage_longer_than_the_lease_costs_no_attempt() {
    let (mut world, mock) = (World::with("ondue", &APPEND_ONLY), Mock::default());
    world.plugin("probe", "probe", &mock.grant());
    let daemons = [(); 2].map(|()| world.daemon(&["--lease", "1s"]));
    let_pass(&world, 1200);
    world.add_all((0..50).map(|_| probe(json!([at_gate(&mock)]))));
    mock.wait_for_open(50);
    let outlast_the_lease = || {
        let end = now_ms() + 2000;
        until("the lease to pass", || now_ms() > end);
    };

    let redis = world.redis_mut();
    redis.process.signal(Signal::STOP);
    outlast_the_lease();
    redis.process.signal(Signal::CONT);
    let_pass(&world, 1500);

    let redis = world.redis_mut();
    redis.process.kill();
    daemons[0].wait_for_log("cannot reach Redis");
    outlast_the_lease();
    redis.restart();
    let_pass(&world, 1500);

    mock.open_gate();
    world.zadd(0, r#"{"triggerExecutor": "probe", "param": []}"#);
    assert_eq!((world.drain().done, mock.requests().len()), (51, 50));
    assert!(world.list(State::Done).iter().all(|task| (task.attempts, task.lost_leases) == (1, 0)));
    assert_logs!(daemons[0], "is back");
}

#[test]
fn a_redis_stall_during_a_state_read_does_not_count_against_the_timeout() {
    for delivery in ["at-least-once", "at-most-once"] {
        let world = World::standalone(&[]);
        world.plugin(
            "probe",
            "probe",
            &format!("timeout = \"2s\"\nattempts = 1\nmemory = \"4MiB\"\ndelivery = \"{delivery}\""),
        );
        let proxy = Proxy::to(world.redis().port);
        let _daemon = world.daemon(&["--redis", &proxy.url()]);
        let add = || _ = world.add_all((0..50).map(|_| probe(json!([["get", "stalling"], ["info"]]))));
        proxy.hold("\"key\":\"stalling\"", add, || let_pass(&world, 2500));
        assert_eq!(world.drain().done, 50);
        let done = world.list(State::Done);
        assert!(done.iter().all(|task| task.attempts == 1 && task.failures.is_empty()));
        let had = |task: &Task| result(task)[1]["deadline_ms"].as_u64().unwrap() - task.started_ms.unwrap();
        assert!(done.iter().any(|task| had(task) > 4000), "no guest was told of its later deadline");
    }
}

#[test]
fn flushing_the_scripts_under_load_fails_no_task() {
    let (world, _daemon) = World::with_probe("");
    world.add_all((0..20_000).map(|_| probe(json!([]))));
    until("the drain", || {
        world.redis().run(("SCRIPT", "FLUSH"));
        world.stats().counts.done == 20_000
    });
    assert!(world.list(State::Done).iter().all(|task| task.attempts == 1 && task.failures.is_empty()));
}

#[test]
fn at_maxmemory_adds_fail_whole_the_backlog_drains_and_adds_work_again() {
    let world = World::default();
    world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
    let padded = || probe(json!([["before_attempt", 0, "x".repeat(1000)]]));
    world.add_all((0..8000).map(|_| padded()));
    world.add(padded().id("old").due(HOUR));
    world.zadd(0, r#"{"triggerExecutor": "probe", "param": [["publish", "ran", "x"]]}"#);
    world.redis().run(("CONFIG", "SET", "maxmemory", world.redis().info::<u64>("used_memory").unwrap() * 8 / 10));

    assert_eq!(block_on(world.queue.add(padded().id("old").replace())), Err(ondue::Error::Full));
    assert_has!(world.ondue(&["add", "probe", "[]"]).exits(1).stderr, "Redis is full");
    assert_eq!(world.stats().counts.scheduled, 8001);
    assert!(matches!(block_on(world.queue.cancel("old")), Ok(Change::Done { .. })));

    let _daemon = world.daemon(&[]);
    assert_eq!((world.drain().done, world.published("ran").len()), (8001, 1));
    until("room for an add", || block_on(world.queue.add(padded())).is_ok());
}

/// The daemon and a second client reach Redis through a proxy.
fn behind_proxy() -> (World, Proxy, ondue::Queue) {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
    let proxy = Proxy::to(world.redis().port);
    let queue = block_on(ondue::Queue::connect(&proxy.url(), "ondue")).unwrap();
    (world, proxy, queue)
}

#[test]
fn a_command_whose_reply_is_lost_gets_its_first_answer() {
    let (world, proxy, queue) = behind_proxy();
    // The first calls load the scripts and find the executor's keys.
    block_on(queue.add(probe(json!([])).id("warm"))).and(block_on(queue.cancel("warm"))).unwrap();
    proxy.lose_reply_to("order:1");
    assert_eq!(block_on(queue.add(probe(json!([])).id("order:1").due(HOUR))).unwrap().outcome, Addition::Created);
    proxy.lose_reply_to("due:probe");
    assert!(matches!(block_on(queue.cancel("order:1")).unwrap(), Change::Done { was: State::Scheduled, .. }));
    assert_eq!((proxy.replies_lost(), world.stats().counts.cancelled), (2, 2));
}

#[test]
fn an_add_whose_first_copy_arrives_after_its_resend_and_another_add_runs_nothing_again() {
    let (world, proxy, _) = behind_proxy();
    let _daemon = world.daemon(&[]);
    let mut options = ondue::Options::default();
    options.timeout = ms(1000);
    let queue = block_on(ondue::Queue::connect_with(&proxy.url(), "ondue", options)).unwrap();
    let add = |text: &str| block_on(queue.add(probe(json!([["publish", "ran", text]])))).unwrap().id;
    world.wait_for(&add("warm"), State::Done);
    std::thread::scope(|scope| {
        let resend_and_another = || {
            until("the resend to run", || world.published("ran").len() == 2);
            world.wait_for(&add("another"), State::Done);
        };
        proxy.hold("held-up", || _ = scope.spawn(|| add("held-up")), resend_and_another);
    });
    until("the first copy to be refused", || world.redis().info::<String>("errorstat_CLOSED").is_some());
    assert_eq!(world.drain().done, 3);
    assert_eq!(world.published("ran"), ["warm", "held-up", "another"]);
}

#[test]
fn a_lost_reply_orphans_no_claim_and_doubles_no_settlement() {
    let (world, proxy, _) = behind_proxy();
    let daemon = world.daemon(&["--redis", &proxy.url(), "--lease", "10m"]);
    let steps = json!([["publish", "ran", "$id"], ["value", "a blob ".repeat(1000)]]);
    let member = |n: usize| json!({ "triggerExecutor": "probe", "n": n, "param": steps }).to_string();
    world.zadd(0, member(9));
    world.drain();
    for (round, request) in ["\"members\"", "\"wants\"", "\"endings\""].into_iter().enumerate() {
        proxy.lose_reply_to(request);
        if round == 1 {
            world.add(probe(steps.clone()));
        } else {
            world.zadd(0, member(round));
        }
        assert_eq!(world.drain().done as usize, round + 2);
        until("the reply to be lost", || proxy.replies_lost() as usize == round + 1);
    }
    world.ask(json!([]));
    assert_eq!(world.published("ran").len(), 4);
    assert!(!daemon.log().contains("lease was lost"));
}

#[test]
fn a_claim_that_is_lost_before_its_large_param_is_read_does_not_run_the_task_that_replaced_it() {
    let (world, proxy, _) = behind_proxy();
    let daemon = world.daemon(&["--redis", &proxy.url(), "--lease", "10m"]);
    let large = |word: &str| probe(json!([["log", word], ["value", "x".repeat(5000)]])).id("t");
    let replace = || {
        // The lease is ended by hand, since the daemon would send its read again before that.
        let token: Vec<String> = world.redis().call(("ZRANGE", world.key("leases"), 0, -1));
        world.redis().run(("ZADD", world.key("leases"), 0, token));
        assert_eq!(block_on(world.queue.reap(now_ms())).unwrap(), (1, 1));
        world.add(large("early").replace().due(HOUR));
    };
    proxy.hold("HMGET\r\n$13\r\n{ondue}:blobs", || _ = world.add(large("first")), replace);
    world.run(probe(json!([["log", "afterwards"]])), State::Done);
    until("the log", || daemon.log().contains("afterwards"));
    assert!(!daemon.log().contains("early"));
    assert_eq!(world.stats().counts.scheduled, 1);
}

#[test]
fn a_daemon_leaves_connections_that_have_gone_silent() {
    let (world, proxy, _) = behind_proxy();
    let _daemon = world.daemon(&["--redis", &proxy.url(), "--lease", "4s"]);
    world.ask(json!([["get", "k"]]));
    proxy.black_hole_connections();
    assert_eq!(world.run(probe(json!([["get", "k"]])), State::Done).lost_leases, 0);
}

#[test]
fn far_from_redis_calls_overlap_and_still_each_task_runs_once_in_its_groups_order() {
    let (world, proxy, _) = behind_proxy();
    let far = format!("redis://127.0.0.1:{}", ondue_tests::proxy::delaying(proxy.port, ms(2)));
    let daemon = world.daemon(&["--redis", &far, "--lease", "10m"]);
    let ids: Vec<String> = (0..10_000).map(|n| format!("{n:05}")).collect();
    let is_grouped = |id: &&String| id.ends_with("00");
    proxy.lose_reply_to("\"endings\"");
    world.add_all(ids.iter().map(|id| {
        let task = probe(json!([["publish", "ran", "$id"]])).id(id);
        if is_grouped(&id) { task.group("g") } else { task }
    }));
    until("a reply to be lost", || proxy.replies_lost() == 1);
    proxy.lose_reply_to("\"wants\"");
    assert_eq!(world.drain().done, 10_000);

    let mut ran = world.published("ran");
    assert!(ran.iter().filter(is_grouped).is_sorted());
    ran.sort();
    assert_eq!(ran, ids);
    let left: u64 = world.redis().call(("EXISTS", world.key("claims"), world.key("leases"), world.key("groups:probe")));
    assert_eq!(left, 0);
    assert!(!daemon.log().contains("lease was lost"));
}

#[test]
fn an_intake_that_redis_refuses_keeps_no_slot_from_other_tasks() {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "");
    let allow = |rule| world.redis().run(("ACL", "SETUSER", "narrow", "on", ">secret", "~*", "+@all", rule));
    allow("-zmscore");
    let daemon = world.daemon(&["--redis", &world.url.replace("//", "//narrow:secret@"), "--slots", "1"]);
    world.zadd(0, r#"{"triggerExecutor": "probe", "taskId": "z", "param": []}"#);
    daemon.wait_for_log("cannot take due members");
    world.run(probe(json!([])), State::Done);
    allow("+zmscore");
    world.wait_for("z", State::Done);
}

#[test]
fn when_one_connection_fails_the_idle_ones_find_the_primary_again_too() {
    let world = World::standalone(&[]);
    let named = |name: &str| {
        let clients: String = world.redis().call(("CLIENT", "LIST"));
        let client = clients.lines().rfind(|client| client.contains(&format!(" cmd={name} "))).expect(name);
        client.split([' ', '=']).nth(1).unwrap().to_owned()
    };
    let (busy, idle) = (world.queue.on_own_connection(None), world.queue.on_own_connection(None));
    block_on(busy.now_ms()).and(block_on(idle.server_info())).unwrap();
    let before = named("info");
    world.redis().run(("CLIENT", "KILL", "ID", named("time")));
    block_on(busy.now_ms()).and(block_on(idle.server_info())).unwrap();
    until("the idle connection to be replaced", || named("info") != before);
}

#[test]
fn tasks_still_start_with_every_wake_up_lost() {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "");
    world.redis().run(("ACL", "SETUSER", "deaf", "on", ">secret", "~*", "+@all", "-client", "-config"));
    let daemon = world.daemon(&["--redis", &world.url.replace("//", "//deaf:secret@")]);
    daemon.wait_for_log("refused CLIENT TRACKING");
    world.zadd(0, r#"{"triggerExecutor": "probe", "taskId": "z", "param": []}"#);
    world.wait_for("z", State::Done);
    world.run(probe(json!([])), State::Done);
}

#[test]
fn a_queue_key_that_turns_into_another_type_stops_only_the_intake() {
    let (world, daemon) = World::with_probe("");
    world.redis().run(("SET", "ondue", "oops"));
    daemon.wait_for_log("holds a string");
    world.run(probe(json!([])), State::Done);
    world.redis().run(("DEL", "ondue"));
    world.zadd(0, r#"{"triggerExecutor": "probe", "taskId": "z", "param": []}"#);
    world.wait_for("z", State::Done);
}

#[test]
fn a_damaged_record_fails_alone() {
    let world = World::default();
    world.plugin("probe", "probe", "");
    world.add_all(["a", "short", "odd", "status", "z"].map(|id| probe(json!([])).id(id)));
    world.redis().run(("HSET", world.key("tasks"), "short", "xx", "odd", "123456\x01"));
    world.redis().run(("HSET", world.key("status"), "status", "\x01\x02"));
    let _daemon = world.daemon(&[]);
    let counts = world.drain();
    assert_eq!((counts.done, counts.dead), (3, 2));
    assert_has!(error(&world.show("odd")), "damaged");
    assert_has!(world.ondue(&["delete", "--state", "dead"]).exits(0).stdout, "deleted 2 tasks");
}

//! `--durability`: a change is confirmed, and every answer about it is true.

use ondue::{Durability, Options, Queue};
use ondue_tests::api::{Api, TOKEN};
use ondue_tests::servers::Redis;

use crate::prelude::*;

fn replica_of(world: &World) -> Redis {
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &world.redis().port.to_string()]);
    until("a confirmed write", || world.ondue(&["doctor", "--durability", "replica"]).code == 0);
    replica
}

fn durably(world: &World, line: &str) -> Output {
    world.ondue(&line.split(' ').chain(["--durability", "replica"]).collect::<Vec<_>>())
}

#[test]
fn an_add_can_wait_for_a_replica() {
    let world = World::standalone(&[]);
    let mut options = Options::default();
    (options.durability, options.timeout) = (Durability::Replica, ms(2000));
    let queue = block_on(Queue::connect_with(&world.url, "ondue", options)).unwrap();
    let add = || block_on(queue.add(probe(json!([])).id("t")));
    assert_eq!(add(), Err(ondue::Error::Unconfirmed("a replica")));

    let replica = Redis::start(&["--replicaof", "127.0.0.1", &world.redis().port.to_string()]);
    until("the replica to sync", || replica.is_synced_replica());
    until("a confirmed repeat", || add().is_ok_and(|added| added.outcome == Addition::Exists(State::Scheduled)));
    block_on(queue.add(probe(json!([])).id("new"))).unwrap();
    assert!(replica.call::<bool>(("HEXISTS", world.key("tasks"), "new")));
    replica.process.signal(Signal::STOP);
    assert_has!(world.ondue(&["add", "probe", "--durability", "replica"]).exits(1).stderr, "a replica did not confirm");
}

#[test]
fn an_add_can_wait_for_the_append_only_file_where_redis_is_able() {
    let world = World::standalone(&["--appendonly", "yes"]);
    let is_able = world.redis().try_call::<redis::Value>(("WAITAOF", 0, 0, 1)).is_ok();
    let output = world.ondue(&["add", "probe", "--durability", "aof"]).exits(i32::from(!is_able));
    assert_eq!(world.stats().counts.scheduled, u64::from(is_able));
    assert_eq!(output.stderr.contains("Redis 7.2"), !is_able);
}

#[test]
fn at_maxmemory_each_answer_says_what_is_stored() {
    let world = World::standalone(&[]);
    let _replica = replica_of(&world);
    ["add e --id a --in 1h", "add e --id b --in 1h", "cron add c @daily e"]
        .into_iter()
        .for_each(|line| _ = durably(&world, line).exits(0));

    // The first batch is let in, and takes Redis past its limit.
    let used: u64 = world.redis().info("used_memory").unwrap();
    world.redis().run(("CONFIG", "SET", "maxmemory", used + 1_500_000));
    let line = json!({ "executor": "e", "param": "x".repeat(5000), "in": "1h" }).to_string() + "\n";
    world.write("tasks.jsonl", line.repeat(2000));
    let output = durably(&world, "add --file tasks.jsonl").exits(1);
    let stored = world.stats().counts.scheduled - 2;
    assert!(stored > 0 && output.stdout.lines().count() as u64 == stored, "{stored} {}", output.stderr);
    assert_has!(
        output.stderr,
        "Redis is full",
        format!("added {stored} tasks"),
        format!("line {} and all", stored + 1)
    );

    world.redis().run(("CONFIG", "SET", "maxmemory", 1));
    ["cancel a", "delete b", "cron remove c"].into_iter().for_each(|line| _ = durably(&world, line).exits(0));
    assert_eq!((world.show("a").state, block_on(world.queue.crons()).unwrap().len()), (State::Cancelled, 0));
}

#[test]
fn a_bulk_add_that_fills_redis_says_how_many_it_added() {
    let world = World::standalone(&[]);
    let api = Api::start(&world, &mut world.command(&["run", "--log-level", "error"]));
    let used: u64 = world.redis().info("used_memory").unwrap();
    world.redis().run(("CONFIG", "SET", "maxmemory", used + 3_000_000));
    let tasks = json!(vec![json!({ "executor": "e", "param": "x".repeat(2000) }); 5000]);
    let problem = api.call("POST", "/v1/bulk/add", &tasks.to_string(), 507);
    assert_has!(problem["detail"], format!("stopped after {} tasks", world.stats().counts.scheduled));
}

#[test]
fn where_redis_refuses_to_wait_nothing_is_changed_and_reads_still_work() {
    let world = World::standalone(&[]);
    world.add(probe(json!([])).id("t").due(HOUR));
    world.redis().run(("ACL", "SETUSER", "default", "-wait"));
    for line in ["add e", "cancel t", "cron add c @daily e"] {
        assert_has!(durably(&world, line).exits(1).stderr, "no change is made", "'wait'");
    }
    assert_eq!((world.stats().counts.scheduled, block_on(world.queue.crons()).unwrap().len()), (1, 0));
    durably(&world, "show t").exits(0);
}

#[test]
fn a_member_is_cancelled_before_a_missing_confirmation_is_reported() {
    let world = World::standalone(&[]);
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "e", "taskId": "m"}"#);
    assert_has!(durably(&world, "cancel m").exits(1).stderr, "Redis has the change");
    assert_eq!(world.stats().counts.incoming, 0);
}

/// Cancels 32 tasks at once through a daemon with a short lease, and returns how many waits that took.
fn cancel_together(world: &World, durability: &str, wait_command: &str, meanwhile: impl FnOnce(&Api)) -> u64 {
    let api = Api::start(world, &mut world.command(&["run", "--durability", durability, "--lease", "2s"]));
    let ids = world.add_all((0..32).map(|n| task("e", json!(n)).due(HOUR)));
    let before = world.redis().calls(wait_command);
    std::thread::scope(|scope| {
        let cancel = |id| api.client.delete(api.url(&format!("/v1/tasks/{id}"))).bearer_auth(TOKEN);
        let requests = ids.iter().map(|added| cancel(&added.id));
        let cancels: Vec<_> = requests.map(|request| scope.spawn(|| request.send().unwrap().status())).collect();
        meanwhile(&api);
        cancels.into_iter().for_each(|cancel| assert_eq!(cancel.join().unwrap(), 200));
    });
    assert_eq!(world.stats().counts.cancelled, 32);
    world.redis().calls(wait_command) - before
}

#[test]
fn concurrent_changes_share_a_slow_replicas_confirmations_and_hold_up_no_read() {
    let world = World::standalone(&[]);
    let replica = replica_of(&world);
    replica.process.signal(Signal::STOP);
    let waits = cancel_together(&world, "replica", "wait", |api| {
        until("a change", || world.stats().counts.cancelled > 0);
        api.get("/v1/stats");
        let_pass(&world, 700);
        replica.process.signal(Signal::CONT);
    });
    assert!(waits < 16, "{waits}");
}

#[test]
fn concurrent_changes_share_each_seconds_sync_where_redis_is_able() {
    let world = World::standalone(&["--appendonly", "yes", "--appendfsync", "everysec"]);
    if world.redis().try_call::<redis::Value>(("WAITAOF", 0, 0, 1)).is_ok() {
        assert!(cancel_together(&world, "aof", "waitaof", |_| ()) < 16);
    } else {
        assert_has!(world.ondue(&["run", "--durability", "aof"]).exits(1).stderr, "Redis 7.2");
    }
}

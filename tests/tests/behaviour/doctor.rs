//! `ondue doctor`.

use ondue_tests::servers::Redis;

use crate::prelude::*;
use crate::topologies::documented_acl;

#[test]
fn a_sound_set_up_has_no_findings() {
    let world = World::with("ondue", &["--appendonly", "yes"]);
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&[]);
    let findings = world.ondue(&["doctor", "--json"]).exits(0).json_lines();
    assert!(findings.len() > 5 && findings.iter().all(|finding| finding["level"] == "ok"), "{findings:?}");
}

#[test]
fn each_fault_is_found_with_its_remedy() {
    let world = World::with("ondue", &["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lfu"]);
    world.plugin("probe", "probe", "");
    world.write("plugins/broken.wasm", "x");
    world.add(task("prboe", json!(1)));
    world.zadd(now_ms() + 3_600_000, "order:42");
    world.zadd(now_ms() * 1000, r#"{"triggerExecutor": "probe"}"#);
    world.zadd(now_ms() * 10, r#"{"triggerExecutor": "probe", "param": 1}"#);
    let _daemon = world.daemon(&["--allow-eviction"]);
    let mut doctor = world.command(&["doctor"]);
    ondue_tests::skew_clock(&mut doctor, "+5m");
    assert_has!(
        Output::of(&mut doctor, b"").exits(1).stdout,
        "set it to noeviction",
        "set appendonly yes",
        "check NTP",
        "1 member cannot be decoded",
        "1 member scored in micro- or nanoseconds",
        "1 member dated over ten years",
        "prboe has 1 task and no plugin: add prboe.wasm (the nearest is probe)",
        "a plugin does not load on",
        "would not load: plugins/broken.wasm: it is not WebAssembly",
    );
}

#[test]
fn a_redis_that_takes_no_writes_is_a_problem_and_the_trial_leaves_nothing() {
    let (world, other) = (World::standalone(&[]), Redis::start(&[]));
    let (redis, doctor) = (world.redis(), || world.ondue(&["doctor"]));
    doctor().exits(0);
    assert_has!(world.ondue(&["doctor", "--durability", "replica"]).exits(1).stdout, "a replica did not confirm");
    assert_has!(world.ondue(&["doctor", "--durability", "aof"]).exits(1).stdout, "appendonly yes");
    assert_eq!(redis.call::<u64>("DBSIZE"), 0);

    redis.run(("CONFIG", "SET", "min-replicas-to-write", 1));
    assert_has!(doctor().exits(1).stdout, "NOREPLICAS", "min-replicas-to-write");
    redis.run(("CONFIG", "SET", "min-replicas-to-write", 0));

    redis.run(("REPLICAOF", "127.0.0.1", other.port));
    until("the sync", || redis.is_synced_replica());
    assert_has!(doctor().exits(1).stdout, "READONLY", "name the primary");
    redis.run(("REPLICAOF", "NO", "ONE"));

    // A snapshot cannot take the place of a directory.
    _ = std::fs::remove_file(redis.dir().join("dump.rdb"));
    std::fs::create_dir(redis.dir().join("dump.rdb")).unwrap();
    redis.run(("CONFIG", "SET", "save", "3600 1"));
    redis.run("BGSAVE");
    until("the save to fail", || redis.info::<String>("rdb_last_bgsave_status").as_deref() == Some("err"));
    assert_has!(doctor().exits(1).stdout, "MISCONF", "cannot save");
}

#[test]
fn each_permission_that_is_taken_from_the_documented_acl_is_named() {
    let (world, acl) = (World::standalone(&[]), documented_acl());
    let url = world.url.replace("//", "//ondue:PASSWORD@");
    let without = |rule: &str| {
        world.redis().run(("ACL", "DELUSER", "ondue"));
        world.redis().run(acl.iter().filter(|word| *word != rule).collect::<Vec<_>>());
        world.ondue(&["doctor", "--redis", &url, "--durability", if rule == "+wait" { "replica" } else { "primary" }])
    };
    without("").exits(0);
    // The first two are only for a database other than 0 and for a Cluster.
    let unused = ["+select", "+cluster|slots", "~{rocketmq_trigger}*"];
    for rule in acl.iter().filter(|word| word.starts_with(['+', '~']) && !unused.contains(&word.as_str())) {
        let is_optional = ["+xdel", "+client|tracking"].contains(&rule.as_str());
        let named = match rule.as_str() {
            "+@hash" => "+hset",
            "+@set" => "+sadd",
            "+@sortedset" => "+zadd",
            "+info" => "'info'",
            "+wait" => "'wait'",
            rule => rule,
        };
        assert_has!(without(rule).exits(i32::from(!is_optional)).stdout, named);
    }
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "e", "uniqueKey": "k", "topic": "t"}"#);
    assert_has!(without("~{rocketmq_trigger}*").stdout, "markers will wait");
    assert_eq!(world.redis().call::<u64>("DBSIZE"), 1);
}

#[test]
fn a_members_field_that_may_not_be_as_meant_is_named() {
    let world = World::default();
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "e", "task_id": "a"}"#);
    world.zadd(now_ms() + 3_600_000, r#"{"triggerExecutor": "e", "taskId": 0}"#);
    assert_has!(world.ondue(&["doctor"]).exits(0).stdout, "`task_id`", "a `taskId` of 0");
}

//! A set-up that cannot work gets one clear line, with no password in it.

use ondue_tests::process::free_port;

use crate::prelude::*;

#[track_caller]
fn assert_refused(output: Output, cause: &str) {
    assert_eq!((output.code, output.stderr.lines().count(), output.stdout.as_str()), (1, 1, ""), "{output:?}");
    assert_has!(output.stderr, cause);
    assert!(!output.stderr.contains("hunter"), "{output:?}");
}

#[test]
fn an_unusable_redis_url_is_named_without_its_password() {
    let world = World::standalone(&[]);
    world.redis().run(("ACL", "SETUSER", "app", "on", ">right", "+@all", "~*"));
    let closed = free_port();
    for (url, cause) in [
        (format!("redis://app:hunter2@127.0.0.1:{closed}"), format!("cannot reach Redis at 127.0.0.1:{closed}")),
        (world.url.replace("//", "//app:hunter2@"), "refused".into()),
        ("redis://app:hunter/2@127.0.0.1".into(), "percent-encode".into()),
        ("redis://hunter:123#x@127.0.0.1".into(), "percent-encode".into()),
        ("app:hunter2@127.0.0.1".into(), "not valid".into()),
        (format!("redis+sentinel://app:hunter2@127.0.0.1:{closed}/main"), "Sentinel for main".into()),
    ] {
        for command in [&["run"][..], &["add", "echo"], &["stats"]] {
            assert_refused(world.ondue(&[command, &["--redis", &url]].concat()), &cause);
        }
    }
    let help = Output::of(world.command(&["run", "--help"]).env("ONDUE_REDIS", "redis://:hunter2@host"), b"").exits(0);
    assert!(!help.stdout.contains("hunter"));
    world.write("ondue.toml", "redis = \"redis://:hunter2@host\" oops");
    assert_refused(world.ondue(&["stats"]), "ondue.toml:1");
}

#[test]
fn a_queue_key_of_the_wrong_type_is_refused() {
    let world = World::default();
    world.redis().run(("RPUSH", "ondue", "x"));
    for command in [&["run"][..], &["add", "echo"], &["stats"], &["list"]] {
        assert_refused(world.ondue(command), "holds a list, not a sorted set");
    }
}

#[test]
fn a_redis_that_may_evict_tasks_is_refused_unless_allowed() {
    let world = World::with("ondue", &["--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru"]);
    assert_refused(world.ondue(&["run"]), "may evict pending tasks (maxmemory-policy allkeys-lru)");
    world.daemon(&["--allow-eviction"]).stop();
    world.redis().run(("CONFIG", "SET", "maxmemory-policy", "volatile-lru"));
    world.daemon(&[]).stop();
}

#[test]
fn a_newer_stored_format_is_refused_and_left_untouched() {
    let (world, mut daemon) = World::with_probe("");
    world.redis().run(("HSET", world.key("meta"), "format", 3));
    assert!(!daemon.process.wait().success());
    assert_logs!(daemon, "format 3");
    for command in [&["run"][..], &["add", "echo"], &["cancel", "x"]] {
        assert_refused(world.ondue(command), "format 3, which is newer");
    }
    assert!(!world.redis().call::<bool>(("EXISTS", world.key("tasks"))));
}

#[test]
fn a_missing_plugin_directory_and_bad_tasks_are_refused() {
    let world = World::default();
    let long = "x".repeat(513);
    for (arguments, cause) in [
        (&["run", "--plugins", "nowhere"][..], "cannot read the plugin directory nowhere"),
        (&["run", "--log-level", "warning"], "not a log level"),
        (&["add", "../echo"], "not a valid name"),
        (&["add", "echo", "hello"], "a string needs its own quotes"),
        (&["add", "echo", "--id", &long], "the id is 513 bytes"),
        (&["add", "echo", "--id", ""], "the id is empty"),
        (&["add", "echo", "--group", &long], "the group is 513 bytes"),
        (&["add", "echo", "--replace"], "needs an id"),
        (&["add", "echo", "--in", "30"], "--in: \"30\" is not a duration"),
        (&["add", "echo", "--at", "2027-11-07 01:30", "--tz", "America/New_York"], "happens twice"),
        (&["add", "echo", "--at", "2027-03-01 09:00", "--tz", "CST8"], "not a time zone"),
    ] {
        assert_refused(world.ondue(arguments), cause);
    }
    assert_refused(Output::of(&mut world.command(&["add", "echo", "-"]), &vec![b'1'; 50 << 20]), "over the limit");
    assert_eq!(world.stats().counts, ondue::Counts::default());
}

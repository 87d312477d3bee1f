//! A row applies once, and is never lost, whatever happens to the relay, to Redis and to the database.

use ondue_tests::proxy::Proxy;
use ondue_tests::servers::Redis;

use super::*;

on_each_server!(
    a_relay_that_dies_before_it_deletes_repeats_nothing,
    a_script_that_arrives_after_a_takeover_is_refused,
    a_late_deletion_spares_a_new_row_with_the_same_id,
    rows_that_a_restore_brings_back_are_not_applied_again,
    a_row_that_redis_has_forgotten_does_not_repeat_its_sql,
    the_daemon_serves_on_while_the_database_is_down_or_hangs,
    producers_never_deadlock_with_relays_that_come_and_go,
    a_relay_warns_when_another_redis_takes_its_rows,
);

/// Without a history, nothing but the relay's own memory keeps a finished task from being added again.
const NO_HISTORY: [&str; 2] = ["--keep-done", "0"];
/// In each call that applies rows.
const APPLYING: &str = "\"row_keys\"";

fn deleting(kind: Kind) -> &'static str {
    if kind == Kind::Postgres { "DELETE FROM ondue_outbox WHERE queue" } else { "DELETE ondue_outbox" }
}

fn restoring(kind: Kind) -> &'static str {
    match kind {
        Kind::Postgres => "INSERT INTO ondue_outbox OVERRIDING SYSTEM VALUE SELECT * FROM backup",
        Kind::Mysql => "INSERT INTO ondue_outbox SELECT * FROM backup",
    }
}

/// A daemon that relays and runs nothing, so that stopping it holds up no task.
fn bare_relay(shop: &Shop, redis: &str, database: &str) -> Daemon {
    shop.world.write("none/.keep", "");
    let arguments = ["run", "--plugins", "none", "--redis", redis, "--outbox", database, "--keep-done", "0"];
    let daemon = shop.world.spawn(&mut shop.world.command(&arguments));
    assert_logs!(daemon, "relaying the outbox");
    daemon
}

fn a_relay_that_dies_before_it_deletes_repeats_nothing(kind: Kind) {
    let shop = Shop::new(kind);
    let proxy = Proxy::to(shop.db.port);
    let mut first = bare_relay(&shop, &shop.world.url, &shop.db.url_at(proxy.port));
    let _worker = shop.world.daemon(&NO_HISTORY);
    let kill = || {
        shop.world.wait_for_counts(|counts| counts.done == 700);
        first.process.kill();
        assert_eq!(shop.rows(), 700);
        shop.insert((700..800).map(numbered));
        let _second = shop.relay(&NO_HISTORY);
        shop.assert_ran_once(0..800);
    };
    proxy.hold(deleting(kind), || shop.insert((0..700).map(numbered)), kill);
}

fn a_script_that_arrives_after_a_takeover_is_refused(kind: Kind) {
    let shop = Shop::of(World::standalone(&[]), Database::start(kind));
    let proxy = Proxy::to(shop.world.redis().port);
    let first = bare_relay(&shop, &proxy.url(), &shop.db.url());
    // Loads the script, so that the call that is held would run.
    shop.send([numbered(0)]);
    let mut second = shop.relay(&NO_HISTORY);
    let stall = || {
        first.process.signal(Signal::STOP);
        shop.assert_ran_once(0..100);
    };
    proxy.hold(APPLYING, || shop.insert((1..100).map(numbered)), stall);
    first.process.signal(Signal::CONT);

    // The first takes over again, with a reply lost on the way.
    second.stop();
    let _worker = shop.world.daemon(&NO_HISTORY);
    shop.send([numbered(100)]);
    proxy.lose_reply_to(APPLYING);
    shop.insert((101..200).map(numbered));
    shop.assert_ran_once(0..200);
    assert_eq!(proxy.replies_lost(), 1);
}

fn a_late_deletion_spares_a_new_row_with_the_same_id(kind: Kind) {
    let shop = Shop::new(kind);
    shop.zero_the_keys();
    let proxy = Proxy::to(shop.db.port);
    let _relay = bare_relay(&shop, &shop.world.url, &shop.db.url_at(proxy.port));
    let _worker = shop.world.daemon(&NO_HISTORY);
    let restore = || {
        shop.db.run(if kind == Kind::Postgres {
            "TRUNCATE ondue_outbox RESTART IDENTITY"
        } else {
            "TRUNCATE ondue_outbox"
        });
        shop.insert([numbered(1)]);
        assert_eq!(shop.db.value("SELECT id FROM ondue_outbox"), "1");
    };
    proxy.hold(deleting(kind), || shop.insert([numbered(0)]), restore);
    shop.assert_ran_once(0..2);
}

fn rows_that_a_restore_brings_back_are_not_applied_again(kind: Kind) {
    let shop = Shop::new(kind);
    shop.insert((0..3000).map(numbered));
    shop.db.run("CREATE TABLE backup AS SELECT * FROM ondue_outbox");
    let mut first = shop.relay(&NO_HISTORY);
    shop.assert_ran_once(0..3000);
    let_pass(&shop.world, 700);
    shop.db.run(restoring(kind));
    shop.assert_ran_once(0..3000);

    first.stop();
    shop.db.run(restoring(kind));
    let _second = shop.relay(&NO_HISTORY);
    shop.assert_ran_once(0..3000);
}

fn a_row_that_redis_has_forgotten_does_not_repeat_its_sql(kind: Kind) {
    let shop = Shop::of(World::standalone(&[]), Database::start(kind));
    shop.world.plugin("probe", "probe", &shop.db.grant(&shop.world));
    shop.db.run("CREATE TABLE stock (n int); INSERT INTO stock VALUES (0)");
    shop.insert([json!({ "executor": "probe", "id": "t", "param": [["sql", "UPDATE stock SET n = n + 1"]] })]);
    shop.db.run("CREATE TABLE backup AS SELECT * FROM ondue_outbox");
    let _daemon = shop.relay(&[]);
    shop.world.wait_for("t", State::Done);
    shop.wait_for_rows(0);

    shop.world.redis().run("FLUSHALL");
    shop.db.run(restoring(kind));
    shop.world.wait_for("t", State::Done);
    assert_eq!(shop.db.value("SELECT n FROM stock"), "1");
}

#[test]
fn redis_remembers_a_bounded_number_of_rows_and_an_older_one_keeps_its_key() {
    let shop = Shop::new(Kind::Postgres);
    shop.insert([json!({ "executor": "later" }), json!("bad")]);
    shop.db.run("CREATE TABLE backup AS SELECT * FROM ondue_outbox");
    let _daemon = shop.relay(&[]);
    shop.db.run(r#"INSERT INTO ondue_outbox (request) SELECT '{"cancel": "none"}' FROM generate_series(1, 260000)"#);
    shop.wait_for_rows(0);
    let key = shop.world.key("outbox-rows");
    let bytes: u64 = shop.world.redis().call(("MEMORY", "USAGE", &key, "SAMPLES", 0));
    assert!(bytes < 5_000_000, "{bytes}");
    assert_eq!(shop.world.redis().call::<u64>(("HLEN", &key)), 4200);
    assert_eq!(shop.world.redis().call::<i64>(("TTL", &key)), -1);

    let task = shop.world.show(&shop.world.list(State::Scheduled)[0].id);
    assert_eq!(task.idempotency_key.as_ref(), Some(&task.id));
    shop.db.run(restoring(Kind::Postgres));
    shop.wait_for_rows(0);
    let counts = shop.world.stats().counts;
    assert_eq!((counts.scheduled, counts.dead), (1, 1));
}

#[test]
fn deleted_rows_that_cannot_be_vacuumed_are_not_read_at_each_poll() {
    let shop = Shop::new(Kind::Postgres);
    let mut backup = shop.db.session();
    backup.run("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1");
    let _daemon = shop.relay(&[]);
    shop.db.run(r#"INSERT INTO ondue_outbox (request) SELECT '{"cancel": "none"}' FROM generate_series(1, 20000)"#);
    shop.wait_for_rows(0);
    let counters = || {
        let row = shop.db.rows(
            "SELECT idx_scan, idx_tup_read + (SELECT seq_scan * 20000 FROM pg_stat_user_tables \
             WHERE relname = 'ondue_outbox') \
             FROM pg_stat_user_indexes WHERE relname = 'ondue_outbox'",
        );
        [0, 1].map(|column| row[0][column].parse::<u64>().unwrap())
    };
    // The count of the whole table still reads them, every few seconds.
    until("polls that read few entries", || {
        let before = counters();
        let after = eventually("more polls", || Some(counters()).filter(|after| after[0] > before[0] + 200));
        (after[1] - before[1]) / (after[0] - before[0]) < 2000
    });

    // Ids start again, below where the relay reads from.
    backup.run("COMMIT; TRUNCATE ondue_outbox RESTART IDENTITY");
    shop.insert([numbered(0)]);
    shop.assert_ran_once(0..1);
}

#[test]
fn rows_keep_their_order_after_the_sequence_is_set_back() {
    let shop = Shop::new(Kind::Postgres);
    let _daemon = shop.relay(&[]);
    let filler = r#"INSERT INTO ondue_outbox (request) SELECT '{"cancel": "none"}' FROM generate_series(1, 3000)"#;
    let raise_the_floor = || {
        shop.db.run(filler);
        shop.wait_for_rows(0);
        let_pass(&shop.world, 1500);
    };
    for id in ["a", "b", "c"] {
        raise_the_floor();
        let [add, cancel] = [in_an_hour(id), json!({ "cancel": id })].map(|request| shop.insertion([request]));
        // The add is far below the floor, and only its cancel is above it.
        shop.db.run(&format!(
            "SELECT setval('ondue_outbox_id_seq', 1); {add}; SELECT setval('ondue_outbox_id_seq', 100000); {cancel}"
        ));
        shop.wait_for_rows(0);
        assert_eq!(shop.world.show(id).state, State::Cancelled);
    }

    // With no row above the floor, it is the count that finds them.
    raise_the_floor();
    shop.db.run("SELECT setval('ondue_outbox_id_seq', 1)");
    (0..3).for_each(|number| shop.send([numbered(number)]));
    shop.assert_ran_once(0..3);
}

fn a_relay_warns_when_another_redis_takes_its_rows(kind: Kind) {
    let (shop, staging) = (Shop::of(World::standalone(&[]), Database::start(kind)), World::standalone(&[]));
    let other = staging.daemon(&["--outbox", &shop.db.url()]);
    let proxy = Proxy::to(shop.world.redis().port);
    let relay = bare_relay(&shop, &proxy.url(), &shop.db.url());
    other.process.signal(Signal::STOP);
    for id in ["a", "b"] {
        assert!(!relay.log().contains("another Redis"));
        let take_it_too = || {
            other.process.signal(Signal::CONT);
            shop.wait_for_rows(0);
            other.process.signal(Signal::STOP);
        };
        proxy.hold(APPLYING, || shop.insert([in_an_hour(id)]), take_it_too);
        shop.world.wait_for(id, State::Scheduled);
    }
    assert_logs!(relay, "something else deletes this queue's rows", "another Redis");
    shop.send([in_an_hour("c")]);
    assert_eq!(shop.world.stats().counts.scheduled, 3);
    assert!(!relay.log().contains("stay when they are deleted"));
}

fn the_daemon_serves_on_while_the_database_is_down_or_hangs(kind: Kind) {
    let mut shop = Shop::new(kind);
    shop.insert([numbered(0)]);
    shop.db.kill();
    let proxy = Proxy::to(shop.db.port);
    let daemon = shop.world.daemon(&["--outbox", &shop.db.url_at(proxy.port)]);
    let lag_ms = shop.wait_for_reason("the database cannot be used").lag_ms;
    shop.wait_for_stats(|outbox| outbox.lag_ms > lag_ms + 1500);
    shop.world.ask(json!([]));
    assert_has!(shop.world.ondue(&["doctor"]).exits(1).stdout, "is not being relayed");
    shop.db.restart();
    shop.assert_ran_once(0..1);
    shop.wait_for_stats(|outbox| outbox.waiting.is_none());

    proxy.black_hole_connections();
    shop.insert([numbered(1)]);
    shop.world.ask(json!([]));
    shop.assert_ran_once(0..2);
    assert_logs!(daemon, "did not answer", "flow again");
}

#[test]
fn a_daemon_that_cannot_reach_the_database_leaves_the_relay_to_one_that_can() {
    let shop = Shop::new(Kind::Postgres);
    let locked_out = shop.world.daemon(&["--outbox", &shop.db.url_as("shop", "not-the-password")]);
    shop.wait_for_reason("password authentication failed");
    let _daemon = shop.relay(&[]);
    shop.insert([numbered(0)]);
    shop.assert_ran_once(0..1);
    shop.wait_for_stats(|outbox| outbox.waiting.is_none());
    assert!(!locked_out.log().contains("not-the-password"));
}

fn producers_never_deadlock_with_relays_that_come_and_go(kind: Kind) {
    let shop = Shop::new(kind);
    let _worker = shop.world.daemon(&NO_HISTORY);
    shop.world.write("none/.keep", "");
    let arguments = ["run", "--plugins", "none", "--lease", "300ms", "--keep-done", "0", "--outbox", &shop.db.url()];
    let start = || shop.world.spawn(&mut shop.world.command(&arguments));
    let mut relays = [start(), start()];
    std::thread::scope(|scope| {
        let produce = |first: u32| {
            let (mut session, shop) = (shop.db.session(), &shop);
            scope.spawn(move || {
                for number in (first..first + 1000).step_by(2) {
                    let [one, other] = [number, number + 1].map(|number| shop.insertion([numbered(number)]));
                    ["BEGIN", &one, &other, "COMMIT"].into_iter().for_each(|statement| session.run(statement));
                    std::thread::sleep(ms(4));
                }
            })
        };
        let producers = [0, 1000, 2000, 3000].map(produce);
        for turn in (0..).take_while(|_| !producers.iter().all(|producer| producer.is_finished())) {
            let_pass(&shop.world, 400);
            relays[turn % 2].process.kill();
            relays[turn % 2] = start();
        }
    });
    shop.assert_ran_once(0..4000);
}

#[test]
fn rows_wait_in_the_table_while_redis_is_full_or_the_intake_is_paused() {
    let shop = Shop::of(World::standalone(&[]), Database::start(Kind::Postgres));
    let _daemon = shop.relay(&[]);
    shop.send([in_an_hour("t")]);
    shop.world.redis().run(("CONFIG", "SET", "maxmemory", 1));
    // A cancel makes room, so it passes.
    shop.send([json!({ "cancel": "t" })]);
    shop.insert((0..10).map(numbered));
    shop.wait_for_reason("Redis is full");
    shop.wait_for_stats(|outbox| outbox.rows == 10);

    shop.world.ondue(&["pause", "--intake"]).exits(0);
    shop.world.redis().run(("CONFIG", "SET", "maxmemory", 0));
    shop.wait_for_reason("the intake is paused");
    assert_eq!((shop.rows(), shop.world.published("ran").len()), (10, 0));
    shop.world.ondue(&["resume", "--intake"]).exits(0);
    shop.assert_ran_once(0..10);
}

#[test]
fn a_row_stays_until_a_replica_has_it_and_is_applied_again_if_redis_loses_it() {
    let shop = Shop::of(World::standalone(&[]), Database::start(Kind::Postgres));
    let _daemon = shop.relay(&["--durability", "replica"]);
    shop.insert([in_an_hour("t")]);
    shop.wait_for_reason("a replica did not confirm");
    let key = shop.world.show("t").idempotency_key;
    assert_eq!(shop.rows(), 1);

    // As after a failover to a server that had none of it.
    shop.world.redis().run("FLUSHALL");
    let replica = Redis::start(&["--replicaof", "127.0.0.1", &shop.world.redis().port.to_string()]);
    shop.wait_for_rows(0);
    until("the replica to load", || replica.try_call(("HEXISTS", shop.world.key("tasks"), "t")).unwrap_or(false));
    assert_eq!(shop.world.show("t").idempotency_key, key);
}

#[test]
fn rows_that_cannot_be_deleted_are_reported_and_not_repeated() {
    let shop = Shop::new(Kind::Postgres);
    shop.db.run(
        "CREATE FUNCTION keep() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'; \
         CREATE TRIGGER keep BEFORE DELETE ON ondue_outbox FOR EACH ROW EXECUTE FUNCTION keep()",
    );
    let daemon = shop.relay(&NO_HISTORY);
    shop.insert([numbered(0)]);
    assert_logs!(daemon, "stay when they are deleted");
    shop.wait_for_reason("stay when they are deleted");
    shop.db.run("DROP TRIGGER keep ON ondue_outbox");
    shop.assert_ran_once(0..1);
}

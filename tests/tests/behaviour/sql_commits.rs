//! A task's SQL commits once, together with its effects, whatever fails around the commit.

use ondue_tests::databases::{Database, Kind, grant_url};
use ondue_tests::proxy::Proxy;

use crate::prelude::*;
use crate::sql::{ledger, note, serving, shop};

const SHORT_LEASE: [&str; 2] = ["--lease", "1s"];
const GRANTS: &str = "allow_publish = [\"out\"]\nallow_schedule = [\"probe\"]\n";
/// Is in the request that writes a receipt.
const RECEIPT: &str = "\"effects\"";

/// Is in the request that commits.
fn commit(kind: Kind) -> &'static str {
    if kind == Kind::Postgres { RECEIPT } else { "\x03COMMIT" }
}

fn behind_proxy(kind: Kind, manifest: &str) -> (Database, Proxy, World) {
    let (database, world) = (shop(kind), World::default());
    let proxy = Proxy::to(database.port);
    world.plugin("probe", "probe", &format!("{GRANTS}{manifest}{}", grant_url(&world, &database.url_at(proxy.port))));
    (database, proxy, world)
}

/// SQL, state, a message and a result, which differs from run to run.
fn work(database: &Database) -> NewTask {
    probe(json!([["now_us"], note(database), ["read_and_add_one", "count"], ["publish", "out", "$id"]])).id("a")
}

#[track_caller]
fn assert_done_once(world: &World, database: &Database) -> Task {
    let task = world.wait_for("a", State::Done);
    assert_eq!((ledger(database), world.published("out")), (vec!["a".to_owned()], vec!["a".to_owned()]));
    assert_eq!((task.attempts, task.committing, world.ask(json!([["get", "count"]]))), (1, false, json!(["1"])));
    task
}

/// Has Redis forget all since its last `SAVE`, as a failover to a replica that is behind does.
fn fail_over(world: &mut World) {
    world.redis_mut().restart();
}

#[test]
fn a_lost_reply_to_the_commit_is_settled_from_the_receipt() {
    for (kind, manifest) in [(Kind::Postgres, ""), (Kind::Mysql, ""), (Kind::Postgres, "delivery = \"at-most-once\"")] {
        let (database, proxy, world) = behind_proxy(kind, manifest);
        let daemon = world.daemon(&[]);
        proxy.lose_reply_to(commit(kind));
        world.add(work(&database));
        let task = assert_done_once(&world, &database);
        assert_eq!(proxy.replies_lost(), 1);
        assert_has!(database.value("SELECT outcome FROM ondue_receipts"), result(&task)[0].to_string());
        assert_logs!(daemon, "its commit is in doubt");
    }
}

#[test]
fn a_task_whose_daemon_dies_in_its_commit_cannot_be_cancelled_and_its_replacement_waits() {
    for kind in Kind::ALL {
        let (database, proxy, world) = behind_proxy(kind, "");
        let mut daemon = world.daemon(&SHORT_LEASE);
        let is_untouchable = || {
            let queue = &world.queue;
            let changes =
                block_on(async { [queue.cancel("a").await, queue.delete("a").await, queue.move_to("a", HOUR).await] });
            changes == [const { Ok(Change::AlreadyRunning) }; 3]
        };
        proxy.hold(
            commit(kind),
            || _ = world.add(work(&database)),
            || {
                assert!(world.show("a").committing && is_untouchable());
                daemon.process.kill();
            },
        );

        // A daemon without the plugin reaps the lease, and cannot tell how the task has ended.
        std::fs::create_dir(world.path("none")).unwrap();
        let _other = world.spawn(&mut world.command(&["run", "--lease", "1s", "--plugins", "none"]));
        assert!(world.wait_for("a", State::Scheduled).committing && is_untouchable());
        let next = probe(json!([["get", "count"]])).id("a").replace();
        assert_eq!(block_on(world.queue.add(next)).unwrap().outcome, Addition::Deferred);

        let _next = world.daemon(&SHORT_LEASE);
        world.wait_for_counts(|counts| counts.done == 2);
        assert_eq!(
            (result(&world.show("a")), ledger(&database), world.published("out").len()),
            (json!(["1"]), vec!["a".into()], 1)
        );
    }
}

#[test]
fn a_commit_that_arrives_after_its_task_has_moved_on_is_refused() {
    for kind in Kind::ALL {
        let (database, proxy, world) = behind_proxy(kind, "");
        let frozen = world.daemon(&SHORT_LEASE);
        let (mut other, fails_from) = (None, std::cell::Cell::new(0));
        // The second run fails, so only the fence can keep the first from committing.
        let add = || {
            fails_from.set(now_ms() + 900);
            world.add(
                probe(json!([note(&database), ["set", "k", "1"], ["after_ms", fails_from.get(), "fail", "no"]]))
                    .id("a"),
            );
        };
        world.ask(json!([["sql", "SELECT 1"]]));
        proxy.hold(RECEIPT, add, || {
            frozen.process.signal(Signal::STOP);
            other = Some(world.daemon(&SHORT_LEASE));
            world.wait_for("a", State::Dead);
        });
        frozen.process.signal(Signal::CONT);
        frozen.wait_for_log("the lease was lost");
        assert_eq!((ledger(&database).len(), world.ask(json!([["get", "k"]]))), (0, json!([null])));
    }
}

#[test]
fn an_at_most_once_task_whose_commit_never_arrived_is_dead() {
    let (database, proxy, world) = behind_proxy(Kind::Postgres, "delivery = \"at-most-once\"");
    let mut daemon = world.daemon(&SHORT_LEASE);
    proxy.hold(
        RECEIPT,
        || _ = world.add(work(&database)),
        || {
            daemon.process.kill();
            daemon = world.daemon(&SHORT_LEASE);
            assert_has!(
                error(&world.wait_for("a", State::Dead)),
                "kept its transaction from committing",
                "at-most-once"
            );
        },
    );
    block_on(world.queue.retry("a")).unwrap();
    assert_done_once(&world, &database);
}

#[test]
fn state_that_a_committing_task_has_read_waits_for_it_even_at_a_concurrency_of_one() {
    let (database, proxy, world) = behind_proxy(Kind::Postgres, "concurrency = 2\n");
    let mut daemon = world.daemon(&SHORT_LEASE);
    proxy.hold(
        RECEIPT,
        || _ = world.add(work(&database)),
        || {
            world.add(probe(json!([["increment", "count", 10]])).id("b"));
            world.wait_for("b", State::Running);
            let_pass(&world, 200);
            assert_eq!(world.show("b").state, State::Running);
            daemon.process.kill();
        },
    );
    let manifest = std::fs::read_to_string(world.path("plugins/probe.toml")).unwrap();
    world.write("plugins/probe.toml", manifest.replace("concurrency = 2", "concurrency = 1"));
    let _next = world.daemon(&SHORT_LEASE);
    assert_eq!((world.drain().done, world.ask(json!([["get", "count"]]))), (2, json!(["11"])));
}

#[test]
fn tasks_that_compete_for_state_and_rows_lose_no_update() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, _daemon) = serving(&database, "attempts = 1", "pool = 4");
        let _second = world.daemon(&[]);
        let restock = json!(["sql", "UPDATE stock SET units = units + 1 WHERE id = 1"]);
        let kinds = [
            json!([["read_and_add_one", "count"], restock]),
            json!([restock, ["increment", "count", 1], ["get", "flag"]]),
            json!([["increment", "count", 1], ["set", "flag", "$id"]]),
        ];
        world.add_all(kinds.iter().cycle().take(150).map(|steps| probe(steps.clone())));
        assert_eq!((world.drain().done, world.ask(json!([["get", "count"]]))), (150, json!(["150"])));
        assert_eq!(database.value("SELECT units FROM stock WHERE id = 1"), "100");
        assert!(!world.redis().call::<bool>(("EXISTS", world.key("reservations"))));
    }
}

#[test]
fn a_cancel_or_a_refused_effect_before_the_commit_rolls_back() {
    let (database, mock) = (shop(Kind::Postgres), Mock::default());
    let (world, _daemon) = serving(&database, &format!("attempts = 1\n{GRANTS}{}", mock.grant()), "");
    let id = world.add(probe(json!([note(&database), at_gate(&mock)])));
    mock.wait_for_open(1);
    assert!(matches!(block_on(world.queue.cancel(&id)), Ok(Change::Done { .. })));
    mock.open_gate();
    world.wait_for(&id, State::Cancelled);

    world.redis().run(("SET", world.key("stream:out"), "not a stream"));
    assert_has!(error(&world.run(work(&database), State::Dead)), "not a stream");
    assert_eq!(ledger(&database), [""; 0]);
}

#[test]
fn effects_that_are_refused_after_the_commit_are_applied_by_a_retry_without_the_sql() {
    let (database, proxy, world) = behind_proxy(Kind::Postgres, "attempts = 1\n");
    let _daemon = world.daemon(&[]);
    let stream = world.key("stream:out");
    proxy.hold(RECEIPT, || _ = world.add(work(&database)), || world.redis().run(("SET", &stream, "not a stream")));
    assert_has!(error(&world.wait_for("a", State::Dead)), "its SQL has committed", "not a stream");
    world.redis().run(("DEL", &stream));
    block_on(world.queue.retry("a")).unwrap();
    assert_done_once(&world, &database);
}

#[test]
fn what_a_failover_makes_run_again_is_recognized_but_a_retry_by_hand_runs() {
    for kind in Kind::ALL {
        let (database, mut world) = (shop(kind), World::standalone(&[]));
        world.plugin("probe", "probe", &format!("attempts = 1\n{GRANTS}{}", database.grant(&world)));
        world.add(work(&database));
        // Its second run fails, as the row is there.
        world.add(probe(json!([["sql", "INSERT INTO stock VALUES (3, 0)"]])).id("unique"));
        world.add(probe(json!([["schedule", "probe", [["sql", "UPDATE stock SET units = units + 1 WHERE id = 1"]]]])));
        let every_second = ondue::Cron::new("tick", "* * * * * *", probe(json!([note(&database)])));
        world.redis().run("SAVE");

        let mut daemon = world.daemon(&[]);
        assert_eq!(world.drain().done, 4);
        let first = result(&world.show("a"));
        daemon.process.kill();
        fail_over(&mut world);
        let mut daemon = world.daemon(&[]);
        assert_eq!(world.drain().done, 4);
        assert_eq!(result(&assert_done_once(&world, &database)), first);
        assert_eq!(database.value("SELECT units FROM stock WHERE id = 1"), "1");

        block_on(world.queue.retry("a")).unwrap();
        world.drain();
        assert_eq!((ledger(&database).len(), world.published("out").len()), (2, 2));

        database.run("DELETE FROM ledger");
        block_on(world.queue.set_cron(&every_second.missed(ondue::Missed::All))).unwrap();
        world.redis().run("SAVE");
        until("two occurrences", || ledger(&database).len() >= 2);
        daemon.process.kill();
        fail_over(&mut world);
        let before = ledger(&database);
        let _daemon = world.daemon(&[]);
        before.iter().for_each(|id| _ = world.wait_for(id, State::Done));
        assert!(ledger(&database).windows(2).all(|pair| pair[0] != pair[1]), "{:?}", ledger(&database));
    }
}

#[test]
fn a_member_that_is_added_twice_runs_twice() {
    let database = shop(Kind::Postgres);
    let (world, _daemon) = serving(&database, "", "");
    for count in 1..=2 {
        world.zadd(1, json!({ "triggerExecutor": "probe", "param": [note(&database)] }).to_string());
        world.wait_for_counts(|counts| counts.done == count);
    }
    assert_eq!(ledger(&database).len(), 2);
}

#[test]
fn a_forged_receipt_gets_no_effect_that_the_manifest_does_not_grant() {
    let database = shop(Kind::Postgres);
    let (world, _daemon) = serving(&database, "attempts = 1", "");
    let id = world.add(probe(json!([note(&database)])).due(HOUR));
    let key = world.show(&id).idempotency_key.unwrap();
    let outcome = json!({ "effects": [{ "schedule": { "executor": "payout", "param": "1", "due": { "in_ms": 0 } } }] });
    database.run(&format!("INSERT INTO ondue_receipts VALUES ('{key}', 0, 'ondue', '{id}', '{outcome}')"));
    block_on(world.queue.move_to(&id, When::NOW)).unwrap();
    assert_has!(error(&world.wait_for(&id, State::Dead)), "\"payout\" is not granted");
    assert_eq!(world.stats().counts.scheduled, 0);
}

#[test]
fn a_receipt_is_swept_a_day_after_its_task_was_seen_settled() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, mut daemon) = serving(&database, "", "");
        world.add_all((0..600).map(|_| probe(json!([note(&database)]))));
        world.drain();
        let pending = world.show(&world.add(probe(json!([])).id("pending").due(HOUR))).idempotency_key.unwrap();
        database.run(&format!("INSERT INTO ondue_receipts VALUES ('{pending}', 0, 'ondue', 'pending', '{{}}', NULL), ('x', 0, 'other', 'x', '{{}}', NULL)"));
        let mut sweep_until = |all: &str, settled: &str| {
            daemon.stop();
            daemon = world.daemon(&[]);
            until("a sweep", || {
                database.rows("SELECT count(*), count(settled_at) FROM ondue_receipts") == [[all, settled]]
            });
        };
        sweep_until("602", "600");
        database.run("UPDATE ondue_receipts SET settled_at = settled_at - INTERVAL '23' HOUR");
        database.run("INSERT INTO ondue_receipts VALUES ('y', 0, 'ondue', 'y', '{}', NULL)");
        sweep_until("603", "601");
        database.run("UPDATE ondue_receipts SET settled_at = '2020-01-01'");
        sweep_until("2", "1");
        assert_eq!(database.value("SELECT task_id FROM ondue_receipts WHERE settled_at IS NULL"), "pending");
    }
}

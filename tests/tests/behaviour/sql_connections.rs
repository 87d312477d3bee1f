//! Reaching a database, and what its trouble costs a task.

use ondue_tests::databases::{Database, Kind, PgBouncer, Session, grant_url};
use ondue_tests::proxy::Proxy;
use ondue_tests::tls::Authority;

use crate::prelude::*;
use crate::sql::{ledger, note, serving, shop};

fn waits_for(world: &World, id: &str, reason: Waiting) {
    world.wait_until(id, |task| task.waiting == Some(reason));
}

#[test]
fn a_timeout_or_a_cancel_stops_the_statement_on_the_server() {
    let (postgres, mysql) = (shop(Kind::Postgres), shop(Kind::Mysql));
    let bouncer = PgBouncer::to(&postgres);
    let on_postgres = ("SELECT pg_sleep(600)", "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'");
    let on_mysql =
        ("SELECT SLEEP(600)", "SELECT count(*) FROM information_schema.processlist WHERE state = 'User sleep'");
    for (database, url, (sleep, sleepers)) in [
        (&postgres, postgres.url(), on_postgres),
        (&postgres, bouncer.url(), on_postgres),
        (&mysql, mysql.url(), on_mysql),
    ] {
        let world = World::default();
        world.plugin("probe", "probe", &format!("timeout = \"10m\"{}", grant_url(&world, &url)));
        world.aliases("short", 1, "probe", &format!("timeout = \"1s\"\nattempts = 1{}", grant_url(&world, &url)));
        let _daemon = world.daemon(&[]);
        let steps = json!([["sql", "UPDATE stock SET units = 5"], ["sql", sleep]]);
        assert_has!(error(&world.run(task("short0", steps.clone()), State::Dead)), "timed out");
        until("the statement to stop", || database.value(sleepers) == "0");

        let id = world.add(probe(steps));
        until("the statement to start", || database.value(sleepers) == "1");
        block_on(world.queue.cancel(&id)).unwrap();
        world.wait_for(&id, State::Cancelled);
        until("the statement to stop", || database.value(sleepers) == "0");
        assert_eq!(database.rows("SELECT units FROM stock FOR UPDATE"), [["0"], ["0"]]);
    }
}

#[test]
fn the_loser_of_a_deadlock_runs_again_at_no_cost_even_if_its_guest_would_go_on() {
    for kind in Kind::ALL {
        let (database, mock) = (shop(kind), Mock::default());
        let (world, daemon) = serving(&database, &format!("attempts = 1\n{}", mock.grant()), "");
        let restock = |id: u32| json!(["try_sql", format!("UPDATE stock SET units = units + 1 WHERE id = {id}")]);
        world.add_all(
            [(1, 2), (2, 1)].map(|(a, b)| probe(json!([restock(a), at_gate(&mock), restock(b), note(&database)]))),
        );
        mock.wait_for_open(2);
        mock.open_gate();
        assert_eq!((world.drain().done, ledger(&database).len()), (2, 2));
        assert_eq!(database.rows("SELECT units FROM stock"), [["2"], ["2"]]);
        assert_logs!(daemon, "eadlock");
    }
}

#[test]
fn a_serialization_failure_runs_again_at_no_cost() {
    let database = shop(Kind::Postgres);
    let (world, _daemon) = serving(&database, "attempts = 1", "");
    let steps = json!([
        ["sql", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"],
        ["sql", "INSERT INTO ledger SELECT count(*) FROM ledger"],
        ["sleep", 5],
    ]);
    world.add_all((0..20).map(|_| probe(steps.clone())));
    assert_eq!((world.drain().done, database.value("SELECT count(DISTINCT task) FROM ledger")), (20, "20".into()));
}

#[test]
fn a_database_that_is_down_costs_no_attempt_and_is_the_reason_for_waiting() {
    for kind in Kind::ALL {
        let (mut database, mock) = (shop(kind), Mock::default());
        let (world, daemon) = serving(&database, &format!("attempts = 1\n{}", mock.grant()), "");
        world.aliases("once", 1, "probe", &format!("delivery = \"at-most-once\"{}", database.grant(&world)));
        world.plugin("echo", "echo", "");
        // So that its pool has an idle connection, which the crash leaves dead.
        world.run(task("once0", json!([["sql", "SELECT 1"]])), State::Done);
        world.add(probe(json!([note(&database), at_gate(&mock), ["sql", "SELECT 1"]])).id("cut"));
        mock.wait_for_open(1);
        database.kill();
        mock.open_gate();
        world.add(task("once0", json!([note(&database)])).id("once"));
        ["cut", "once"].iter().for_each(|id| waits_for(&world, id, Waiting::Database));
        assert_eq!(world.stats().executors["probe"].waiting, Some(Waiting::Database));
        world.run(task("echo", json!(1)), State::Done);

        database.restart();
        assert_eq!((world.drain().dead, ledger(&database)), (0, vec!["cut".into(), "once".into()]));
        assert_logs!(daemon, "cannot connect, so tasks wait", "can be used again");
        assert!(!daemon.log().contains("shop-password"));
    }
}

#[test]
fn a_timeout_on_a_connection_that_has_gone_silent_costs_no_attempt() {
    let (database, world) = (shop(Kind::Postgres), World::default());
    let proxy = Proxy::to(database.port);
    let grant = grant_url(&world, &database.url_at(proxy.port));
    world.plugin("probe", "probe", &format!("attempts = 1\ntimeout = \"1s\"{grant}pool = 1"));
    let _daemon = world.daemon(&[]);
    world.ask(json!([["sql", "SELECT 1"]]));
    proxy.black_hole_connections();
    world.run(probe(json!([note(&database)])), State::Done);
    assert_eq!(ledger(&database).len(), 1);
}

#[test]
fn tasks_wait_until_the_table_of_receipts_is_there() {
    for kind in Kind::ALL {
        let database = Database::start(kind);
        let (world, daemon) = serving(&database, "attempts = 1", "");
        let id = world.add(probe(json!([["sql", "SELECT 1"]])));
        waits_for(&world, &id, Waiting::Database);
        assert_logs!(daemon, "ondue_receipts is missing", format!("ondue db schema {}", kind.name()));
        database.create_tables();
        world.wait_for(&id, State::Done);
    }
}

#[test]
fn a_server_that_stops_taking_writes_or_receipts_costs_no_attempt() {
    let database = shop(Kind::Postgres);
    database.run("CREATE ROLE app LOGIN PASSWORD 'app'; GRANT ALL ON ledger, ondue_receipts TO app");
    let world = World::default();
    world.plugin("probe", "probe", &format!("attempts = 1{}", grant_url(&world, &database.url_as("app", "app"))));
    let _daemon = world.daemon(&[]);
    let mut admin = database.session();
    admin.run("SET default_transaction_read_only = off");
    for (fault, remedy) in [
        ("ALTER SYSTEM SET default_transaction_read_only = on", "ALTER SYSTEM RESET default_transaction_read_only"),
        ("REVOKE INSERT ON ondue_receipts FROM app", "GRANT INSERT ON ondue_receipts TO app"),
        ("ALTER TABLE ondue_receipts RENAME TO gone", "ALTER TABLE gone RENAME TO ondue_receipts"),
    ] {
        world.ask(json!([note(&database)]));
        [fault, "SELECT pg_reload_conf()"].iter().for_each(|statement| admin.run(statement));
        until("the setting", || (database.value("SHOW transaction_read_only") == "on") == fault.contains("SYSTEM"));
        let id = world.add(probe(json!([note(&database)])));
        world.wait_until(&id, |task| task.error.is_some() && task.waiting == Some(Waiting::Database));
        [remedy, "SELECT pg_reload_conf()"].iter().for_each(|statement| admin.run(statement));
        world.wait_for(&id, State::Done);
    }
    admin.run("REVOKE DELETE ON ondue_receipts FROM app");
    assert_has!(world.ondue(&["doctor"]).exits(1).stdout, "permission denied for table ondue_receipts");
}

#[test]
fn a_timeout_costs_its_attempt_on_a_server_that_has_no_connection_to_spare() {
    for kind in Kind::ALL {
        let (database, world) = (shop(kind), World::default());
        let (user, sleep) = match kind {
            Kind::Postgres => (
                "CREATE ROLE app LOGIN PASSWORD 'app' CONNECTION LIMIT 1; GRANT ALL ON ondue_receipts TO app",
                "pg_sleep",
            ),
            Kind::Mysql => {
                ("CREATE USER app IDENTIFIED BY 'app' WITH MAX_USER_CONNECTIONS 1; GRANT ALL ON shop.* TO app", "SLEEP")
            }
        };
        database.run(user);
        let grant = grant_url(&world, &database.url_as("app", "app"));
        world.plugin("probe", "probe", &format!("attempts = 1\ntimeout = \"1s\"{grant}pool = 1"));
        let _daemon = world.daemon(&[]);
        assert_has!(
            error(&world.run(probe(json!([["sql", format!("SELECT {sleep}(600)")]])), State::Dead)),
            "timed out"
        );
        // Its one connection is free again only once the statement has ended.
        world.ask(json!([["sql", "SELECT 1"]]));
    }
}

#[test]
fn a_task_that_keeps_being_cut_short_shows_why_and_waits_longer_each_time() {
    let database = shop(Kind::Postgres);
    let (world, _daemon) = serving(&database, "attempts = 1", "");
    let id = world.add(probe(json!([["sql", "SELECT pg_terminate_backend(pg_backend_pid())"]])));
    let is_put_off = |task: &Task| task.started_ms.is_some_and(|started| task.due_ms > started + 400);
    let task = world.wait_until(&id, |task| task.state == State::Scheduled && is_put_off(task));
    assert_has!(error(&task), "57P01");
    assert_eq!(task.attempts, 0);
}

#[test]
fn a_wait_in_pgbouncers_queue_does_not_count_against_the_timeout() {
    let (database, world) = (shop(Kind::Postgres), World::default());
    let bouncer = PgBouncer::with(&database, "default_pool_size = 1");
    world.plugin("probe", "probe", &format!("attempts = 1\ntimeout = \"1s\"{}", grant_url(&world, &bouncer.url())));
    let _daemon = world.daemon(&[]);
    world.ask(json!([["sql", "SELECT 1"]]));
    let mut hog = Session::connect(Kind::Postgres, &bouncer.url()).unwrap();
    hog.run("BEGIN");
    let id = world.add(probe(json!([note(&database)])));
    world.wait_for(&id, State::Running);
    let_pass(&world, 1500);
    hog.run("COMMIT");
    assert_eq!(world.wait_for(&id, State::Done).attempts, 1);
}

#[test]
fn a_full_pool_costs_no_attempt_and_is_the_reason_for_waiting() {
    let (database, mock) = (shop(Kind::Postgres), Mock::default());
    let (world, _daemon) = serving(&database, &format!("attempts = 1\n{}", mock.grant()), "pool = 3");
    let ids = world.add_all((0..40).map(|_| probe(json!([note(&database), at_gate(&mock)]))));
    mock.wait_for_open(3);
    world.wait_for_counts(|counts| counts.running == 3);
    waits_for(&world, &ids[39].id, Waiting::Pool);
    assert_eq!(database.value("SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'"), "3");
    mock.open_gate();
    assert_eq!((world.drain().done, ledger(&database).len(), mock.requests().len()), (40, 40, 40));
}

#[test]
fn it_works_behind_pgbouncer_with_fewer_servers_than_connections() {
    let (database, world) = (shop(Kind::Postgres), World::default());
    let bouncer = PgBouncer::with(&database, "default_pool_size = 3");
    world.plugin("probe", "probe", &format!("attempts = 1{}", grant_url(&world, &bouncer.url())));
    let daemon = world.daemon(&[]);
    world.add_all((0..500).map(|_| probe(json!([note(&database), ["sql", "SELECT count(*) FROM stock"]]))));
    assert_eq!((world.drain().done, database.value("SELECT count(DISTINCT task) FROM ledger")), (500, "500".into()));
    assert!(!daemon.log().contains("cut short"), "{}", daemon.log());
}

#[test]
fn a_new_url_in_its_file_is_taken_without_a_restart() {
    let (database, world) = (shop(Kind::Postgres), World::default());
    world.write("url", database.url_as("shop", "stale"));
    world.plugin("probe", "probe", "[databases.shop]\nurl = { file = \"../url\" }");
    let daemon = world.daemon(&[]);
    let id = world.add(probe(json!([note(&database)])));
    assert_logs!(daemon, "password authentication failed");
    world.write("url", format!("\u{feff}{}\r\n", database.url()));
    assert_eq!(world.wait_for(&id, State::Done).attempts, 1);
}

#[test]
fn tls_checks_as_much_as_sslmode_says() {
    let (authority, stranger) = (Authority::default(), Authority::default());
    for kind in Kind::ALL {
        let (secure, plain, world) =
            (Database::start_with_tls(kind, &authority, "name"), Database::start(kind), World::default());
        let cipher = match kind {
            Kind::Postgres => "SELECT cipher FROM pg_stat_ssl WHERE pid = pg_backend_pid()",
            Kind::Mysql => "SHOW SESSION STATUS LIKE 'Ssl_cipher'",
        };
        let attempt = |url: String| {
            world.plugin("probe", "probe", &grant_url(&world, &url));
            let trial = world.ondue(&["try", "probe", &json!([["sql", cipher]]).to_string()]);
            trial.stdout + &trial.stderr
        };
        let (by_address, by_name) = (secure.url(), secure.url().replace("127.0.0.1", "localhost"));
        let (ca, other) = (authority.path("ca.pem"), stranger.path("ca.pem"));
        assert_has!(attempt(format!("{by_name}?sslrootcert={ca}")), "TLS_");
        assert_has!(attempt(format!("{by_address}?sslrootcert={ca}")), "not valid for name");
        let any_name = if kind == Kind::Postgres { "TLS_" } else { "not valid for name" };
        assert_has!(attempt(format!("{by_address}?sslmode=verify-ca&sslrootcert={ca}")), any_name);
        assert_has!(attempt(format!("{by_name}?sslmode=require&sslrootcert={other}")), "invalid peer certificate");
        assert_has!(attempt(format!("{by_name}?sslmode=verify-full")), "invalid peer certificate", "sslrootcert");
        assert_has!(attempt(format!("{by_address}?sslmode=require")), "TLS_");
        // MySQL makes itself a certificate.
        if !plain.rows(if kind == Kind::Mysql { "SELECT @@ssl_cert" } else { "SHOW ssl" })[0][0].ends_with(".pem") {
            assert_has!(attempt(format!("{}?sslmode=require", plain.url())), "does not offer TLS");
        }
        assert_has!(attempt(format!("{}?sslmode=prefer", plain.url())), "done");
    }
}

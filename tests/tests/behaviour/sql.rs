//! What a guest's statements can do, and what they cannot.

use ondue_tests::Daemon;
use ondue_tests::databases::{Database, Kind, PgBouncer, grant_url};
use proptest::prelude::*;

use crate::prelude::*;

/// A database with a table `ledger`, to which [`note`] adds the task's id, and a table `stock` with rows 1 and 2.
pub fn shop(kind: Kind) -> Database {
    with_tables(Database::start(kind))
}

pub fn with_tables(database: Database) -> Database {
    database.create_tables();
    database.run(
        "CREATE TABLE ledger (task varchar(200)); CREATE TABLE stock (id int PRIMARY KEY, units int); \
         INSERT INTO stock VALUES (1, 0), (2, 0)",
    );
    database
}

/// A step. The statement has `?` for each parameter.
pub fn sql(database: &Database, statement: &str, parameters: Value) -> Value {
    let parts = statement.split('?').enumerate().map(|(index, part)| match (index, database.kind) {
        (0, _) => part.to_owned(),
        (_, Kind::Postgres) => format!("${index}{part}"),
        (_, Kind::Mysql) => format!("?{part}"),
    });
    json!(["sql", parts.collect::<String>(), parameters])
}

pub fn note(database: &Database) -> Value {
    sql(database, "INSERT INTO ledger VALUES (?)", json!([{ "text": "$id" }]))
}

pub fn ledger(database: &Database) -> Vec<String> {
    database.rows("SELECT task FROM ledger ORDER BY task").concat()
}

/// `more` goes at the end, in the database's table.
pub fn serving(database: &Database, manifest: &str, more: &str) -> (World, Daemon) {
    let world = World::default();
    world.plugin("probe", "probe", &format!("{manifest}{}{more}", database.grant(&world)));
    let daemon = world.daemon(&[]);
    (world, daemon)
}

fn sqlstates(world: &World, statements: &[&str]) -> Vec<String> {
    let state = |statement| world.ask(json!([["try_sql", statement]]))[0]["sqlstate"].as_str().unwrap_or("ok").into();
    statements.iter().map(state).collect()
}

#[test]
fn values_come_back_exactly() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let on = |postgres, mysql| if kind == Kind::Postgres { postgres } else { mysql };
        let text = "'; DROP TABLE ledger; -- \\ $1 ? :a 🎉";
        let columns = [
            ("bigint", json!({ "integer": "-9223372036854775808" })),
            ("bigint", json!({ "integer": "9007199254740993" })),
            (on("numeric", "bigint unsigned"), json!({ "decimal": "18446744073709551615" })),
            ("decimal(40,10)", json!({ "decimal": "-123456789012345678901234567890.0123456780" })),
            ("double precision", json!({ "float": 0.1 + 0.2 })),
            (on("real", "float"), json!({ "float": 0.1 })),
            (on("text", "text CHARACTER SET utf8mb4"), json!({ "text": text })),
            (on("bytea", "blob"), json!({ "bytes": "00ff5c27" })),
            ("date", json!({ "date": "0999-02-28" })),
            ("time(6)", json!({ "time": "23:59:59.000001" })),
            (on("timestamp", "datetime(6)"), json!({ "datetime": "9999-12-31T23:59:59.999999" })),
            (on("timestamptz", "timestamp(6) NULL"), json!({ "instant": "2027-03-28T01:30:00.25Z" })),
            (on("boolean", "int"), if kind == Kind::Postgres { json!({ "boolean": true }) } else { json!(null) }),
            ("int", json!(null)),
        ];
        let definitions: Vec<_> = columns.iter().enumerate().map(|(at, (kind, _))| format!("c{at} {kind}")).collect();
        database.run(&format!("CREATE TABLE t ({})", definitions.join(", ")));
        let values: Vec<Value> = columns.into_iter().map(|(_, value)| value).collect();
        let zone = on(
            "options=-c%20TimeZone=Asia/Kolkata%20-c%20extra_float_digits=0%20-c%20bytea_output=escape",
            "time_zone=+05:30",
        );
        let world = World::default();
        world.plugin("probe", "probe", &grant_url(&world, &format!("{}?{zone}", database.url())));
        let _daemon = world.daemon(&[]);

        let insert = format!("INSERT INTO t VALUES ({})", vec!["?"; values.len()].join(", "));
        assert_eq!(world.ask(json!([sql(&database, &insert, json!(values))]))[0]["count"], 1);
        assert_eq!(world.ask(json!([["sql", "SELECT * FROM t"]]))[0]["rows"], json!([values]), "{kind:?}");
        let epoch = on(
            "SELECT extract(epoch FROM c11)::numeric(12,2) FROM t",
            "SELECT CAST(UNIX_TIMESTAMP(c11) AS decimal(12,2)) FROM t",
        );
        assert_eq!(database.value(epoch), "1806197400.25");
        // As doubles, the two would be equal.
        let next = sql(&database, "SELECT 1 FROM t WHERE c1 = ?", json!([{ "integer": "9007199254740992" }]));
        let near = json!([{ "decimal": "-123456789012345678901234567890.0123456781" }]);
        let found = world.ask(json!([next, sql(&database, "SELECT 1 FROM t WHERE c3 = ?", near)]));
        assert_eq!([&found[0]["count"], &found[1]["count"]], [0, 0], "{kind:?}");
        world.ask(json!([sql(&database, "UPDATE t SET c3 = c3 + ?", json!([{ "decimal": "1E-10" }]))]));
        assert_eq!(database.value("SELECT c3 FROM t"), "-123456789012345678901234567890.0123456779");
        assert_eq!(world.ask(json!([["sql", "UPDATE stock SET units = 0"]]))[0]["count"], 2);
        let bad = world.ask(json!([["try_sql", "SELECT 1", [{ "datetime": "2027-03-01T09:00:00+02:00" }]]]));
        assert_has!(bad[0]["message"], "not a valid datetime without an offset");
    }
}

#[test]
fn postgres_gives_its_other_types_as_text_and_reads_text_as_the_type_that_it_needs() {
    let database = shop(Kind::Postgres);
    database.run("CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE t (a mood, b int[], c interval, d date, e json, f uuid, g timestamptz)");
    let (world, _daemon) = serving(&database, "", "");
    let values = json!([
        { "text": "glad" }, { "text": "{1,NULL}" }, { "text": "1 day" }, { "text": "infinity" },
        { "json": "{\"a\":  9007199254740993}" }, { "uuid": "67e55044-10b1-426f-9247-bb680e5fe0c8" }, { "instant": "9999-12-31T23:59:59Z" },
    ]);
    let insert = sql(&database, "INSERT INTO t VALUES (?, ?, ?, ?, ?, ?, ?) RETURNING *", values.clone());
    assert_eq!(world.ask(json!([insert]))[0]["rows"], json!([values]));
}

#[test]
fn mysql_gives_what_is_no_date_or_time_as_text() {
    let database = shop(Kind::Mysql);
    database.run(
        "SET sql_mode = ''; CREATE TABLE t (a time(2), b date, c bit(9), d year, e enum('x'), f int AUTO_INCREMENT KEY); \
         INSERT INTO t VALUES ('-30:00:00.5', '0000-00-00', 257, 2027, 'x', 6)",
    );
    let (world, _daemon) = serving(&database, "", "");
    let read = world.ask(json!([["sql", "SELECT a, b, c, d, e FROM t"], ["sql", "INSERT INTO t () VALUES ()"]]));
    let row = json!([{ "text": "-30:00:00.5" }, { "text": "0000-00-00" }, { "integer": "257" }, { "integer": "2027" }, { "text": "x" }]);
    assert_eq!((&read[0]["rows"][0], &read[1]["last_insert_id"]), (&row, &json!(7)));
}

#[test]
fn an_instant_on_mysql_stays_right_when_the_servers_zone_changes() {
    let database = shop(Kind::Mysql);
    database.run("SET GLOBAL time_zone = '+01:00'; CREATE TABLE t (a timestamp NULL)");
    let (world, _daemon) = serving(&database, "", "pool = 1");
    let insert = sql(&database, "INSERT INTO t VALUES (?)", json!([{ "instant": "2027-01-01T00:00:00Z" }]));
    for _ in 0..3 {
        world.ask(json!([insert]));
        database.run("SET GLOBAL time_zone = '+08:00'");
    }
    assert_eq!(database.rows("SELECT DISTINCT UNIX_TIMESTAMP(a) FROM t"), [["1798761600"]]);
}

#[test]
fn any_text_bytes_or_number_is_bound_as_a_value() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, _daemon) = serving(&database, "", "");
        let types = if kind == Kind::Postgres { ["text", "bytea"] } else { ["text CHARACTER SET utf8mb4", "blob"] };
        database.run(&format!("CREATE TABLE t (a {}, b {}, c bigint, d double precision)", types[0], types[1]));
        let cases = ("[^\0$]{0,20}", any::<Vec<u8>>(), any::<i64>(), any::<i32>(), -12..12);
        proptest!(seeded(40), |((text, bytes, integer, digits, exponent) in cases)| {
            let float: f64 = format!("{digits}e{exponent}").parse().unwrap();
            let hex = data_encoding::HEXLOWER.encode(&bytes);
            let values = json!([{ "text": text }, { "bytes": hex }, { "integer": integer.to_string() }, { "float": float }]);
            let insert = sql(&database, "INSERT INTO t VALUES (?, ?, ?, ?)", values.clone());
            let read = world.ask(json!([["sql", "DELETE FROM t"], insert, ["sql", "SELECT * FROM t"]]));
            prop_assert_eq!(&read[2]["rows"], &json!([values]));
        });
    }
}

#[test]
fn only_an_attempt_that_is_done_commits() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, _daemon) = serving(&database, "attempts = 2\nbackoff = \"1ms\"\ntimeout = \"2s\"", "");
        for end in [json!(["fail", "no"]), json!(["retry", "no"]), json!(["panic", "no"]), json!(["spin"])] {
            world.run(probe(json!([note(&database), end])), State::Dead);
        }
        let snoozed = world.add(probe(json!([note(&database), ["snooze", 3_600_000]])));
        world.wait_until(&snoozed, |task| task.due_ms > now_ms() + 3_000_000);
        world.run(probe(json!([note(&database), ["before_attempt", 2, "retry", "busy"]])).id("second"), State::Done);
        assert_eq!(ledger(&database), ["second"]);
        assert_eq!(database.rows("SELECT task_id FROM ondue_receipts"), [["second"]]);
    }
}

#[test]
fn an_error_has_its_sqlstate_and_a_guest_that_ignores_it_on_postgres_is_not_done() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, _daemon) = serving(&database, "attempts = 1", "");
        let twice = json!(["try_sql", "INSERT INTO stock VALUES (1, 0)"]);
        let steps = json!([note(&database), ["sql", "SAVEPOINT a"], twice, ["sql", "ROLLBACK TO SAVEPOINT a"]]);
        let saved = result(&world.run(probe(steps).id("saved"), State::Done));
        assert_eq!(saved[2]["sqlstate"], if kind == Kind::Postgres { "23505" } else { "23000" });

        let careless = probe(json!([note(&database), twice])).id("careless");
        if kind == Kind::Postgres {
            assert_has!(error(&world.run(careless, State::Dead)), "its transaction had failed", "23505", "savepoint");
            assert_eq!(ledger(&database), ["saved"]);
        } else {
            world.run(careless, State::Done);
            assert_eq!(ledger(&database), ["careless", "saved"]);
        }
    }
}

#[test]
fn a_constraint_that_fails_at_the_commit_fails_the_attempt_with_its_effects() {
    let database = shop(Kind::Postgres);
    database.run("CREATE TABLE t (a int REFERENCES stock DEFERRABLE INITIALLY DEFERRED)");
    let (world, _daemon) = serving(&database, "attempts = 1\nallow_publish = [\"out\"]", "");
    let steps = json!([["read_and_add_one", "k"], ["publish", "out", "x"], ["sql", "INSERT INTO t VALUES (9)"]]);
    let task = world.run(probe(steps), State::Dead);
    assert_has!(error(&task), "the commit failed", "23503");
    assert!(!task.committing && world.published("out").is_empty());
    assert_eq!(world.ask(json!([["get", "k"], ["set", "k", "1"]])), json!([null]));
}

#[test]
fn what_would_commit_early_is_refused() {
    for kind in Kind::ALL {
        let database = shop(kind);
        let (world, _daemon) = serving(&database, "attempts = 1", "");
        let control = ["COMMIT", "/* hi */ commit", "BEGIN", "START TRANSACTION", "ROLLBACK", "END"];
        assert_eq!(sqlstates(&world, &control), ["25000"; 6]);
        let sly: &[&str] = match kind {
            Kind::Postgres => &["SELECT 1; COMMIT", ";COMMIT", "DO $$ BEGIN COMMIT; END $$", "PREPARE TRANSACTION 'a'"],
            Kind::Mysql => &[
                "SELECT 1; COMMIT",
                "SAVEPOINT a; COMMIT",
                "CREATE TABLE t (a int)",
                "TRUNCATE stock",
                "/*! COMMIT */",
                "LOCK TABLES stock READ",
                "SET autocommit = 0",
                "CALL commits()",
                "SET STATEMENT max_statement_time = 9 FOR COMMIT",
            ],
        };
        if kind == Kind::Mysql {
            database.run("CREATE PROCEDURE commits() COMMIT");
        }
        for statement in sly {
            assert_has!(
                error(&world.run(probe(json!([note(&database), ["sql", statement]])), State::Dead)),
                "SQLSTATE"
            );
        }
        assert_eq!(ledger(&database), [""; 0]);
        assert_eq!(world.ask(json!([["try_sql", "SELECT 1", [], "other"]]))[0]["sqlstate"], "3D000");
    }
}

#[test]
fn a_read_only_database_is_never_changed_and_a_second_writable_one_is_refused() {
    for kind in Kind::ALL {
        let database = Database::start(kind);
        database.run("CREATE TABLE ledger (task varchar(200))");
        let (world, _daemon) = serving(&database, "attempts = 1", "read_only = true");
        assert_eq!(sqlstates(&world, &["SELECT * FROM ledger", "INSERT INTO ledger VALUES ('a')"]), ["ok", "25006"]);
        world.ask(json!([["try_sql", "SET TRANSACTION READ WRITE"], ["try_sql", "INSERT INTO ledger VALUES ('a')"]]));
        assert_eq!(ledger(&database), [""; 0]);
        assert_has!(world.ondue(&["check", "probe"]).exits(0).stdout, format!("read database shop ({})", kind.name()));

        let grant = database.grant(&world);
        world.plugin("two", "probe", &(grant.replace("databases.shop", "databases.books") + &grant));
        assert_has!(world.ondue(&["check", "two"]).exits(1).stderr, "books and shop are writable", "read_only");
        world.plugin("inline", "probe", &format!("[databases.shop]\nurl = {:?}", database.url()));
        let refusal = world.ondue(&["check", "inline"]).exits(1).stderr;
        assert!(refusal.contains("never the value itself") && !refusal.contains("shop-password"), "{refusal}");
    }
}

#[test]
fn a_result_over_the_limit_fails_only_its_own_task() {
    for kind in Kind::ALL {
        let database = shop(kind);
        database.run(&format!(
            "INSERT INTO stock VALUES {}",
            (3..=400).map(|id| format!("({id}, 0)")).collect::<Vec<_>>().join(",")
        ));
        let (world, _daemon) = serving(&database, "attempts = 1", "pool = 1");
        for statement in [
            "SELECT 1 FROM stock a, stock b, stock c, stock d",
            "SELECT repeat('x', 1000000) FROM stock",
            "SELECT repeat('x', 12000000), repeat('y', 12000000), repeat('z', 12000000)",
        ] {
            let task = world.run(probe(json!([note(&database), ["try_sql", statement]])), State::Dead);
            assert_has!(error(&task), "100,000 rows or 16 MiB", "54000");
        }
        world.run(probe(json!([note(&database)])).id("next"), State::Done);
        assert_eq!(ledger(&database), ["next"]);
    }
}

#[test]
fn nothing_of_a_session_reaches_the_next_task() {
    let (postgres, mysql) = (shop(Kind::Postgres), shop(Kind::Mysql));
    postgres.run("CREATE ROLE visitor; CREATE SEQUENCE numbers");
    let bouncer = PgBouncer::with(&postgres, "default_pool_size = 1");
    let on_postgres = (
        &[
            "SET work_mem = '77MB'",
            "SELECT set_config('shop.tenant', 'a', false), pg_advisory_lock(7), nextval('numbers')",
            "CREATE TEMP TABLE ledger (a int)",
            "DECLARE kept CURSOR WITH HOLD FOR SELECT 1",
            "SET search_path = pg_catalog",
            "SET ROLE visitor",
        ][..],
        "SELECT current_setting('work_mem'), coalesce(current_setting('shop.tenant', true), ''), current_user::text, \
         current_setting('search_path'), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'), \
         (SELECT count(*) FROM pg_cursors WHERE is_holdable), to_regclass('pg_temp.ledger')",
    );
    let on_mysql = (
        &["SET @tenant = 'a', lock_wait_timeout = 7, sql_mode = ''", "SELECT GET_LOCK('a', 0), LAST_INSERT_ID(7)"][..],
        "SELECT @tenant IS NULL, @@lock_wait_timeout, @@sql_mode, IS_FREE_LOCK('a'), LAST_INSERT_ID(), @@character_set_client",
    );
    for (url, (changes, reading)) in
        [(postgres.url(), on_postgres), (bouncer.url(), on_postgres), (mysql.url(), on_mysql)]
    {
        let world = World::default();
        world.plugin("probe", "probe", &format!("reuse = 9\n{}pool = 1", grant_url(&world, &url)));
        let _daemon = world.daemon(&[]);
        let fresh = world.ask(json!([["sql", reading]]));
        for (last, state) in [(json!(["value", 0]), State::Done), (json!(["fail", "no"]), State::Dead)] {
            let steps: Vec<Value> = changes.iter().map(|change| json!(["sql", change])).chain([last]).collect();
            assert_eq!(world.run(probe(json!(steps)), state).attempts, 1);
            assert_eq!(world.ask(json!([["sql", reading]])), fresh, "{url}");
        }
    }
}

#[test]
fn a_migration_under_prepared_statements_costs_no_attempt() {
    let database = shop(Kind::Postgres);
    let (world, _daemon) = serving(&database, "attempts = 1", "pool = 1");
    let columns = || world.ask(json!([["sql", "SELECT * FROM stock"]]))[0]["columns"].clone();
    assert_eq!(columns(), json!(["id", "units"]));
    database.run("ALTER TABLE stock ADD COLUMN name text");
    assert_eq!(columns(), json!(["id", "units", "name"]));
    let many: Vec<Value> = (0..300).map(|number| json!(["sql", format!("SELECT {number}")])).collect();
    assert_eq!(world.ask(json!(many))[299]["rows"], json!([[{ "integer": "299" }]]));
}

#[test]
fn try_runs_the_sql_and_rolls_it_back() {
    for kind in Kind::ALL {
        let (database, world) = (Database::start(kind), World::default());
        database.run("CREATE TABLE ledger (task varchar(200))");
        world.plugin("probe", "probe", &database.grant(&world));
        let steps = json!([note(&database), ["sql", "SELECT task FROM ledger"]]).to_string();
        let trial = world.ondue(&["try", "probe", &steps, "--json"]).exits(0).json();
        assert_eq!(trial["result"][1]["rows"], json!([[{ "text": "try" }]]));
        assert_has!(trial["effects"], "commit to the database shop (rolled back)");
        assert_eq!(ledger(&database), [""; 0]);
    }
}

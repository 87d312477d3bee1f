//! `ondue.sql` and SQLAlchemy in real Python components. Each scenario in tests/guests/python/shop.py checks what the
//! guest sees, and these tests check what the database keeps.

use ondue_tests::databases::{Database, Kind};

use crate::prelude::*;

const POSTGRES_TABLES: &str = "
    CREATE TYPE status AS ENUM ('unpaid', 'cancelled');
    CREATE TABLE orders (id serial PRIMARY KEY, status status NOT NULL, total numeric(10, 2) NOT NULL);
    CREATE TABLE order_lines (id serial PRIMARY KEY, order_id int NOT NULL REFERENCES orders, item text NOT NULL);
    CREATE TABLE marks (name varchar(40) PRIMARY KEY);
    CREATE TABLE samples (id bigint PRIMARY KEY, amount numeric(30, 10), ratio float8, flag boolean, label text,
        raw bytea, day date, clock time, wall timestamp, moment timestamptz, token uuid, doc jsonb)";

/// `{uuid}` is the column type in which SQLAlchemy expects a UUID, which only MariaDB has a type for.
const MYSQL_TABLES: &str = "
    CREATE TABLE orders (id int AUTO_INCREMENT PRIMARY KEY, status enum('unpaid', 'cancelled') NOT NULL,
        total decimal(10, 2) NOT NULL);
    CREATE TABLE order_lines (id int AUTO_INCREMENT PRIMARY KEY, order_id int NOT NULL, item text NOT NULL);
    CREATE TABLE marks (name varchar(40) PRIMARY KEY);
    CREATE TABLE samples (id bigint PRIMARY KEY, amount decimal(30, 10), ratio double, flag boolean, label text,
        raw blob, day date, clock time(6), wall datetime(6), moment timestamp(6) NULL, token {uuid}, doc json)
        CHARACTER SET utf8mb4";

/// Runs `check` for each kind of database, with a daemon that serves the component as `executor`.
fn on_each_database(executor: &str, check: impl Fn(&World, &Database)) {
    for kind in Kind::ALL {
        let (world, db) = (World::default(), Database::start(kind));
        db.create_tables();
        match kind {
            Kind::Postgres => db.run(POSTGRES_TABLES),
            Kind::Mysql => {
                let is_mariadb = db.value("SELECT VERSION()").contains("MariaDB");
                db.run(&MYSQL_TABLES.replace("{uuid}", if is_mariadb { "uuid" } else { "char(36)" }));
            }
        }
        let settings = format!("attempts = 1\n{}", db.grant(&world));
        world.plugin(executor, &format!("python/{executor}"), &settings);
        world.write("plugins/reused.toml", format!("component = \"{executor}.wasm\"\nreuse = 10\n{settings}"));
        let _daemon = world.daemon(&[]);
        check(&world, &db);
    }
}

/// What the last scenarios left in `marks`, which is then emptied.
fn take_marks(db: &Database) -> Vec<String> {
    let marks = db.rows("SELECT name FROM marks ORDER BY name").concat();
    db.run("DELETE FROM marks");
    marks
}

#[test]
fn the_probe_gets_back_each_value_that_it_sent() {
    on_each_database("probe", |world, db| {
        let mut sent = json!([
            { "integer": "-9223372036854775808" }, { "decimal": "12345678901234567890.1234567890" }, { "float": 0.1 },
            { "text": "100% 🎉" }, { "bytes": "00ff" }, { "date": "2027-03-01" }, { "time": "09:00:00.25" },
            { "datetime": "2027-03-01T09:00:00.000001" }, { "instant": "2027-03-01T09:00:00.25+02:00" }, null,
        ]);
        let marks = if db.kind == Kind::Postgres {
            "$1, $2, $3, $4, $5, $6, $7, $8, $9, $10"
        } else {
            "?, ?, ?, ?, ?, ?, ?, ?, ?, ?"
        };
        let columns = "id, amount, ratio, label, raw, day, clock, wall, moment, flag";
        let insert = format!("INSERT INTO samples ({columns}) VALUES ({marks})");
        let seen =
            world.ask(json!([["sql", insert, sent], ["sql", format!("SELECT {columns} FROM samples"), [], "shop"]]));
        sent[8] = json!({ "instant": "2027-03-01T07:00:00.25Z" });
        assert_eq!(
            (&seen[0]["count"], &seen[1]["rows"], &seen[1]["columns"][0]),
            (&json!(1), &json!([sent]), &json!("id"))
        );

        let seen = world.ask(json!([
            ["sql", "SAVEPOINT a"],
            ["try_sql", insert, sent],
            ["sql", "ROLLBACK TO SAVEPOINT a"],
            ["try_sql", "SELECT 1", [], "other"],
        ]));
        assert!(seen[1]["sqlstate"].as_str().unwrap().starts_with("23") && seen[3]["sqlstate"] == "3D000", "{seen}");
        assert_has!(
            error(&world.run(probe(json!([["sql", insert, sent]])), State::Dead)),
            "IntegrityError",
            "SQLSTATE 23"
        );
    });
}

#[test]
fn pep_249_and_sqlalchemy_keep_exact_values_and_only_the_work_that_was_not_rolled_back() {
    on_each_database("shop", |world, db| {
        let run = |scenario: &str, state| world.run(task("shop", json!(scenario)), state);

        run("values", State::Done);
        assert_eq!(
            db.rows("SELECT id, amount FROM samples WHERE id > 0").concat(),
            ["9223372036854775807", "-12345678901234567890.1234567890"]
        );
        assert_has!(db.value("SELECT doc FROM samples WHERE id > 0"), "9223372036854775807", "19.99");
        run("errors", State::Done);
        assert_eq!(take_marks(db), ["after the errors", "before the errors"]);
        run("transactions", State::Done);
        assert_eq!(take_marks(db), ["committed", "left open"]);
        assert_eq!(error(&run("committed_then_failed", State::Dead)), "after the commit");
        assert_has!(error(&run("impossible_rollback", State::Dead)), "what another connection has done");
        assert_eq!(take_marks(db), [""; 0]);

        run("core", State::Done);
        assert_eq!(take_marks(db), ["upsert"]);
        // The last of these runs in an instance that still holds the engine and the abandoned session of the one before.
        for executor in ["shop", "reused", "reused"] {
            let done = world.run(task(executor, json!("orm")), State::Done);
            assert_eq!(done.result.unwrap().get(), r#"[12.50,["tea","pot"]]"#);
            assert_eq!(
                db.rows("SELECT status, total FROM orders ORDER BY id"),
                [["cancelled", "12.50"], ["unpaid", "1.00"]]
            );
            assert_eq!(take_marks(db), [""; 0]);
            db.run("DELETE FROM order_lines; DELETE FROM orders");
        }
    });
}

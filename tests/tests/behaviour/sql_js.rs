//! SQL from JavaScript: the `sql` tag and Kysely in tests/guests/js/shop.ts, and the probe's steps.

use ondue_tests::databases::{Database, Kind};

use crate::prelude::*;

struct Shop {
    _daemon: ondue_tests::Daemon,
    world: World,
    db: Database,
}

impl Shop {
    /// Serves the JavaScript component as the executor of the same name.
    fn open(kind: Kind, component: &str) -> Self {
        let (world, db) = (World::default(), Database::start(kind));
        db.create_tables();
        db.run("CREATE TABLE items (id SERIAL, name VARCHAR(20) UNIQUE, stock INT)");
        world.plugin(component, &format!("js/{component}"), &format!("attempts = 1\n{}", db.grant(&world)));
        Self { _daemon: world.daemon(&[]), world, db }
    }

    /// Runs a scenario on an empty table of items.
    #[track_caller]
    fn run(&self, scenario: &str, state: State) -> ondue::Task {
        self.db.run(self.by_kind("TRUNCATE items RESTART IDENTITY", "TRUNCATE items"));
        self.world.run(task("shop", json!(scenario)), state)
    }

    fn names(&self) -> Vec<String> {
        self.db.rows("SELECT name FROM items ORDER BY id").concat()
    }

    fn by_kind<T>(&self, postgres: T, mysql: T) -> T {
        match self.db.kind {
            Kind::Postgres => postgres,
            Kind::Mysql => mysql,
        }
    }

    fn duplicate_error(&self) -> Value {
        self.by_kind(json!(["23505", "items_name_key"]), json!(["23000", 1062]))
    }
}

fn a_row_that_is_read_and_written_back_is_the_same(shop: &Shop) {
    shop.db.run(shop.by_kind(
        r#"CREATE TABLE samples (big int8, price numeric(30, 10), at timestamptz, local_at timestamp, day date, doc jsonb,
             raw bytea, uid uuid, ratio float8, absent int, flag bool);
           INSERT INTO samples VALUES (-9223372036854775807, 12345678901234567890.0123456789, '1969-07-20 22:17:40.000001+02',
             '2027-03-28 02:30:00.123456', '2027-03-01', '{"id":1893456789012345679}', '\x00ff', '67e55044-10b1-426f-9247-bb680e5fe0c8',
             0.30000000000000004, NULL, true)"#,
        r#"CREATE TABLE samples (big BIGINT, price DECIMAL(30, 10), at TIMESTAMP(6), local_at DATETIME(6), day DATE, doc JSON,
             raw BLOB, uid CHAR(36), ratio DOUBLE, absent INT, flag BOOLEAN);
           SET time_zone = '+02:00';
           INSERT INTO samples VALUES (-9223372036854775807, 12345678901234567890.0123456789, '1999-07-20 22:17:40.000001',
             '2027-03-28 02:30:00.123456', '2027-03-01', '{"id":1893456789012345679}', x'00ff', '67e55044-10b1-426f-9247-bb680e5fe0c8',
             0.30000000000000004, NULL, true)"#,
    ));
    let is_mariadb = shop.db.value("SELECT version()").contains("MariaDB");
    let doc = json!({ "id": 1_893_456_789_012_345_679_u64 });
    let expected = json!({
        "big": -i64::MAX, "price": "12345678901234567890.0123456789",
        "at": shop.by_kind("1969-07-20T20:17:40.000001Z", "1999-07-20T20:17:40.000001Z"), "isDate": true,
        "local_at": "2027-03-28T02:30:00.123456", "day": "2027-03-01", "doc": if is_mariadb { json!(doc.to_string()) } else { doc },
        "raw": [0, 255], "uid": "67e55044-10b1-426f-9247-bb680e5fe0c8", "ratio": 0.1 + 0.2, "absent": null,
        "flag": shop.by_kind(json!(true), json!(1)), "same": 3,
    });
    assert_eq!(result(&shop.run("copy", State::Done)), expected);
    let counts = ["samples", "(SELECT DISTINCT * FROM samples) AS different"];
    assert_eq!(counts.map(|rows| shop.db.value(&format!("SELECT count(*) FROM {rows}"))), ["3", "1"]);
}

fn the_tag_composes_statements_and_undoes_savepoints(shop: &Shop) {
    let kept = ["a", "b", "it's ? $1", "kept"];
    let expected = json!({
        "counts": [3, 2], "lastInsertId": shop.by_kind(None, Some(1)), "duplicate": shop.duplicate_error(),
        "listed": ["it's ? $1"], "inNone": [], "notInNone": kept,
    });
    assert_eq!(result(&shop.run("template", State::Done)), expected);
    assert_eq!(shop.names(), kept);
    assert_eq!(result(&shop.run("manyErrors", State::Done)), 1499);
}

fn kysely_counts_rows_and_has_transactions(shop: &Shop) {
    let expected = json!({
        "insertId": shop.by_kind(None, Some(1)), "counts": [1, 1, 1], "duplicate": shop.duplicate_error(),
        "rows": [{ "name": "k1", "stock": 1 }, { "name": "k3", "stock": 1 }], "hasItems": true,
    });
    assert_eq!(result(&shop.run("kysely", State::Done)), expected);
    assert_eq!(shop.names(), ["k1", "k3"]);
}

fn a_mistake_fails_the_attempt_and_commits_nothing(shop: &Shop) {
    let mistakes: [(&str, &[&str]); 5] = [
        ("uncaught", &["SqlError: ", "(SQLSTATE 23", "at uncaught (shop.ts:"]),
        ("forgotten", &["never awaited", "at forgotten (shop.ts:"]),
        ("forgottenInKysely", &["without awaiting", "insert into"]),
        ("forgottenFailure", &["without awaiting a statement that failed", "(SQLSTATE 23"]),
        ("leftOpen", &["Kysely transaction was open"]),
    ];
    for (scenario, parts) in mistakes {
        let task = shop.run(scenario, State::Dead);
        parts.iter().for_each(|part| assert_has!(error(&task), *part));
        assert!(shop.names().is_empty(), "{scenario}");
    }
}

fn postgres_takes_arrays(shop: &Shop) {
    let mut seen = result(&shop.run("arrays", State::Done));
    assert_has!(seen["asJson"].take(), "wrap it in sql.json");
    let texts = json!(["a\"b", "c\\d", "NULL", null, "", "{e,f}"]);
    assert_eq!(seen, json!({ "texts": texts, "found": true, "empty": false, "bytes": true, "asJson": null }));
}

/// One test, since two that began together would each compile the component.
#[test]
fn the_tag_and_kysely_work_on_each_database() {
    for kind in Kind::ALL {
        let shop = Shop::open(kind, "shop");
        a_row_that_is_read_and_written_back_is_the_same(&shop);
        the_tag_composes_statements_and_undoes_savepoints(&shop);
        kysely_counts_rows_and_has_transactions(&shop);
        a_mistake_fails_the_attempt_and_commits_nothing(&shop);
        if matches!(kind, Kind::Postgres) {
            postgres_takes_arrays(&shop);
        }
    }
}

#[test]
fn values_at_their_limits_come_back_and_errors_have_their_sqlstate() {
    let integers = [i64::MIN, -(1 << 53) - 1, -(1 << 32), -1, 0, 1 << 31, (1 << 53) + 1, i64::MAX];
    let mut values = integers.map(|integer| json!({ "integer": integer.to_string() })).to_vec();
    values.extend([json!({ "text": "é🎉" }), json!({ "text": "" }), json!(null)]);
    values.extend([json!({ "bytes": "00ff80" }), json!({ "bytes": "" })]);
    for kind in Kind::ALL {
        let shop = Shop::open(kind, "probe");
        let select = shop.by_kind("SELECT $1 AS v", "SELECT ? AS v");
        for value in &values {
            // MySQL is not told whether a parameter is text or bytes.
            let select = value.get("bytes").map_or(select, |_| shop.by_kind(select, "SELECT CAST(? AS BINARY) AS v"));
            let expected = json!([{ "columns": ["v"], "rows": [[value]], "count": 1, "last_insert_id": null }]);
            assert_eq!(shop.world.ask(json!([["sql", select, [value]]])), expected);
        }
        let sum = format!("{} + 0.01", select.trim_end_matches(" AS v"));
        let exact = shop.world.ask(json!([["sql", sum, [{ "decimal": "12345678901234567890.10" }]]]));
        assert_eq!(exact[0]["rows"], json!([[{ "text": "12345678901234567890.11" }]]));
        let sum = format!("{} + 123456789012345.67", select.trim_end_matches(" AS v"));
        let as_float = shop.by_kind("SELECT $1::float8", "SELECT CAST(? AS DOUBLE)");
        let fractions = json!([["sql", sum, [{ "float": 0.01 }]], ["sql", as_float, [{ "float": 0.1 + 0.2 }]]]);
        let read = shop.world.ask(fractions);
        assert_eq!(read[0]["rows"], json!([[{ "text": "123456789012345.68" }]]));
        assert_eq!(read[1]["rows"], json!([[{ "float": 0.1 + 0.2 }]]));

        let errors = shop.world.ask(json!([["try_sql", "SELECT 1", [], "other"], ["try_sql", "COMMIT"]]));
        assert_eq!([&errors[0]["sqlstate"], &errors[1]["sqlstate"]], ["3D000", "25000"]);
        assert_has!(errors[0]["message"], "[databases.other]", "shop");
    }
}

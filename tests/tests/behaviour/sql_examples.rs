//! The ready-made plugin `sql`, the worked example of the unpaid order and the Rust SDK, on each kind of database.

use ondue_tests::databases::{Database, Kind};

use crate::prelude::*;

fn on_each_database(test: impl Fn(&World, &Database)) {
    for kind in Kind::ALL {
        println!("on {kind:?}");
        let database = Database::start(kind);
        database.create_tables();
        test(&World::default(), &database);
    }
}

fn with_statement(statement: &str) -> String {
    format!("[config]\nstatement = {}\n", json!(statement))
}

fn deploy_sql(world: &World, database: &Database, executor: &str, statement: &str) {
    world.plugin(executor, "sql", &(with_statement(statement) + &database.grant(world)));
}

/// A task whose `param` is this very text, which a `Value` could not hold.
fn written(executor: &str, param: &str) -> NewTask {
    NewTask::new(executor, &serde_json::from_str::<&serde_json::value::RawValue>(param).unwrap()).unwrap()
}

/// The code blocks of one language in a page of the docs.
fn blocks(page: &str, language: &str) -> Vec<String> {
    let page = std::fs::read_to_string(ondue_tests::root().join("docs").join(page)).unwrap();
    page.split(&format!("```{language}\n")).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect()
}

#[test]
fn the_documented_sql_manifest_changes_the_row_and_returns_the_count() {
    on_each_database(|world, database| {
        // As doubles, these ids are all the same number.
        database.run(
            "CREATE TABLE orders (id BIGINT PRIMARY KEY, status VARCHAR(20));
             INSERT INTO orders VALUES
               (1893456789012345678, 'unpaid'), (1893456789012345679, 'unpaid'), (1893456789012345680, 'unpaid')",
        );
        let manifest = blocks("examples.md", "toml").into_iter().find(|block| block.contains("sql.wasm")).unwrap();
        world.plugin("sql", "sql", "");
        world.write("plugins/cancel-order.toml", manifest);
        let _daemon = world.daemon_from(world.command(&["run"]).env("SHOP_DATABASE_URL", database.url()));

        let cancel = |order: Value| result(&world.run(task("cancel-order", json!({ "order": order })), State::Done));
        let statuses = || database.rows("SELECT status FROM orders ORDER BY id").concat();
        assert_eq!([cancel(json!(1893456789012345679_i64)), cancel(json!(1893456789012345679_i64))], [1, 0]);
        assert_eq!(statuses(), ["unpaid", "cancelled", "unpaid"]);
        assert_eq!(cancel(json!("1893456789012345678")), 1, "JavaScript producers send such ids as strings");
        assert_eq!(statuses(), ["cancelled", "cancelled", "unpaid"]);
    });
}

#[test]
fn each_field_of_the_param_arrives_exactly() {
    on_each_database(|world, database| {
        database.run(
            "CREATE TABLE t (id BIGINT, big DECIMAL(20), price DECIMAL(40, 20), tiny DECIMAL(40, 20), gift BOOLEAN,
                             note TEXT, due DATE, extra JSON, absent INT)",
        );
        let insert = "INSERT INTO t VALUES (:id, :big, :price + 0, :tiny, :gift, :note, :due, :extra, :absent)";
        deploy_sql(world, database, "insert", insert);
        let _daemon = world.daemon(&[]);
        let param = r#"{"id": -9223372036854775808, "big": 18446744073709551615, "tiny": 1.5E-19, "gift": true,
            "price": 12345678901234567890.12345678901234567891, "note": "'); -- :id \\ é", "due": "2027-03-01",
            "extra": {"n": 9007199254740993}, "absent": null}"#;
        assert_eq!(result(&world.run(written("insert", param), State::Done)), 1);
        assert_eq!(
            database.rows("SELECT id, big, price, tiny, note, due, extra, absent FROM t WHERE gift"),
            [[
                "-9223372036854775808",
                "18446744073709551615",
                "12345678901234567890.12345678901234567891",
                "0.00000000000000000015",
                r"'); -- :id \ é",
                "2027-03-01",
                r#"{"n": 9007199254740993}"#,
                "NULL"
            ]]
        );
    });
}

#[test]
fn the_plugin_and_the_server_agree_on_what_is_a_parameter() {
    on_each_database(|world, database| {
        let cases: &[(&str, &str)] = match database.kind {
            Kind::Postgres => &[
                (r"'\' || :a || ':b'", r"\x:b"),
                ("E'\\' :b' -- :b\n '\\' :b' || :a", "' :b' :bx"),
                ("$$ :b $1 $$ || $q$ $$ ':b $q$ || :a", " :b $1  $$ ':b x"),
                ("/* /* :b */ ' :b */ :a || :a", "xx"),
                (r#"(SELECT ":b" || a$1 FROM (SELECT :a::text AS ":b", 'y' AS a$1) s)"#, "xy"),
                ("(SELECT v[n:n]::text || v[: n]::text || v[:n] FROM (SELECT ARRAY[:n, 5] v, 1 n) s)", "{2}{2}5"),
                ("make_interval(days:=:n)::text", "2 days"),
                (r#"(jsonb '{"x": 1}' ? :a)::text"#, "true"),
            ],
            Kind::Mysql => &[
                (r#"CONCAT('\' :b ?', :a, "\" :b", :a)"#, r#"' :b ?x" :bx"#),
                ("# :b ' ?\n -- :b ' ?\n /* /* :b ' ? */ :a", "x"),
                (r"(SELECT `:b``\` FROM (SELECT :a AS `:b``\`) s)", "x"),
                ("1--:n", "3"),
                ("(@v:=:n) + :n", "4"),
            ],
        };
        database.run("CREATE TABLE t (k INT, v TEXT)");
        for (at, (expression, _)) in cases.iter().enumerate() {
            deploy_sql(world, database, &format!("e{at}"), &format!("INSERT INTO t VALUES ({at}, {expression});"));
        }
        let _daemon = world.daemon(&[]);
        for (at, (expression, expected)) in cases.iter().enumerate() {
            world.run(task(&format!("e{at}"), json!({ "a": "x", "n": 2 })), State::Done);
            assert_eq!(database.value(&format!("SELECT v FROM t WHERE k = {at}")), *expected, "{expression}");
        }
    });
}

#[test]
fn a_missing_field_is_final_and_an_error_of_the_database_is_retried() {
    on_each_database(|world, database| {
        deploy_sql(world, database, "insert", "INSERT INTO later VALUES (:order)");
        let _daemon = world.daemon(&[]);
        let missing = world.run(task("insert", json!({ "id": 7 })), State::Dead);
        assert_has!(error(&missing), r#"it has no field "order""#);
        assert_eq!(missing.attempts, 1);

        let id = world.add(task("insert", json!({ "order": 7 })));
        assert_has!(error(&world.wait_until(&id, |task| task.error.is_some())), "later", "SQLSTATE 42");
        database.run("CREATE TABLE later (id INT)");
        world.wait_for(&id, State::Done);
        assert_eq!(database.rows("SELECT id FROM later"), [["7"]]);
    });
}

#[test]
fn a_manifest_that_could_never_work_is_refused_at_load() {
    on_each_database(|world, database| {
        let grant = database.grant(world);
        let second = grant.replace("databases.shop", "databases.other") + "read_only = true\n";
        let positional = if database.kind == Kind::Postgres { "SELECT $1" } else { "SELECT ?" };
        for (component, manifest, reason) in [
            ("sql", grant.clone(), "statement is not set"),
            ("sql", with_statement("SELECT 1"), "add [databases.NAME]"),
            ("sql", with_statement("SELECT 1") + &grant + &second, "needs one database, not 2"),
            ("sql", with_statement("SELECT 1") + "query = 1" + &grant, "\"query\" under [config]"),
            ("sql", with_statement(positional) + &grant, "write :name"),
            ("sql", with_statement("SELECT 'a") + &grant, "never closed"),
            ("sql", with_statement("SELECT 1; SELECT 2") + &grant, "only one statement"),
            ("sql", format!("[config]\nstatement = [\"SELECT 1\"]{grant}"), "must be one string"),
            ("unpaid-order", "attempts = 1".into(), "add [databases.NAME]"),
        ] {
            world.plugin("plugin", component, &manifest);
            assert_has!(world.ondue(&["check", "plugin"]).exits(1).stderr, "plugin.toml", reason);
        }
        deploy_sql(world, database, "plugin", "SELECT :a");
        world.ondue(&["check", "plugin"]).exits(0);
    });
}

#[test]
fn the_sql_plugins_load_without_manifests_as_they_are_shipped() {
    let world = World::default();
    ["sql", "unpaid-order"].into_iter().for_each(|name| world.plugin(name, name, ""));
    let _ready = ondue_tests::api::Api::start(&world, &mut world.command(&["run"]));
    world.ondue(&["doctor"]).exits(0);
}

#[test]
fn only_a_plugin_that_uses_sql_imports_it() {
    let imports_sql = |name| String::from_utf8_lossy(&std::fs::read(component(name)).unwrap()).contains("executor/sql");
    assert_eq!(["sql", "echo", "webhook", "promotion"].map(imports_sql), [true, false, false, false]);
}

#[test]
fn the_rust_sdk_reads_the_same_types_from_either_database() {
    on_each_database(|world, database| {
        let (instant, bytes) = match database.kind {
            Kind::Postgres => ("TIMESTAMPTZ", "BYTEA"),
            Kind::Mysql => ("TIMESTAMP(6)", "BLOB"),
        };
        database.run(&format!(
            "CREATE TABLE t (id BIGINT, gift BOOLEAN, total DECIMAL(30, 2), extra JSON, placed {instant}, raw {bytes})"
        ));
        world.plugin("probe", "probe", &database.grant(world));
        let _daemon = world.daemon(&[]);
        let placeholder = if database.kind == Kind::Postgres { "$1" } else { "?" };
        let insert = format!(
            r#"INSERT INTO t VALUES (9007199254740993, true, 1234567890123456.10, '{{"n": 5}}', {placeholder}, 'ab')"#
        );
        let results = world.ask(json!([
            ["sql", insert, [{ "instant": "2027-03-01T10:00:00.25+01:00" }]],
            ["sql_typed", "SELECT (SELECT SUM(id) FROM t), gift, total, extra, placed, raw, NULL FROM t"],
        ]));
        let placed = json!({ "secs_since_epoch": 1_803_891_600, "nanos_since_epoch": 250_000_000 });
        assert_eq!(
            results[1],
            json!([9007199254740993_u64, true, "1234567890123456.10", { "n": 5 }, placed, b"ab", null])
        );
    });
}

#[test]
fn the_rust_sdks_savepoints_nest_and_let_the_transaction_go_on() {
    on_each_database(|world, database| {
        database.run("CREATE TABLE t (id INT PRIMARY KEY)");
        world.plugin("probe", "probe", &database.grant(world));
        let _daemon = world.daemon(&[]);
        let insert = |id: u32| json!(["sql", format!("INSERT INTO t VALUES ({id})")]);
        let results = world.ask(json!([
            ["savepoint", insert(1), ["savepoint", insert(2), insert(1)], insert(3)],
            ["savepoint", insert(4), ["savepoint", insert(5)], insert(1)],
            insert(6),
        ]));
        assert_eq!(database.rows("SELECT id FROM t ORDER BY id").concat(), ["1", "3", "6"], "{results}");
        assert_has!(results[1], "SQLSTATE 23");
    });
}

/// The SQL of docs/unpaid-order.md.
struct Guide {
    tables: String,
    checkouts: String,
    payment: String,
}

impl Guide {
    fn read() -> Self {
        let [tables, checkouts, payment, _] = blocks("unpaid-order.md", "sql").try_into().unwrap();
        Self { tables, checkouts, payment }
    }
}

/// Each order's status, and then each product's stock.
fn shop(database: &Database) -> Vec<String> {
    let rows = ["SELECT status FROM orders ORDER BY id", "SELECT stock FROM products ORDER BY sku"];
    rows.map(|select| database.rows(select).concat()).concat()
}

#[test]
fn the_guide_to_the_unpaid_order_works_from_checkout_to_restock() {
    let example = |file: &str| {
        std::fs::read_to_string(ondue_tests::root().join("examples/rust/unpaid-order").join(file)).unwrap()
    };
    assert_has!(example("src/lib.rs"), blocks("unpaid-order.md", "rust")[0]);
    assert_eq!(blocks("unpaid-order.md", "toml"), [example("unpaid-order.toml")]);
    on_each_database(|world, database| {
        let (guide, url) = (Guide::read(), database.url());
        world.plugin("unpaid-order", "unpaid-order", &example("unpaid-order.toml"));
        let _daemon =
            world.daemon_from(world.command(&["run"]).env("ONDUE_OUTBOX", &url).env("SHOP_DATABASE_URL", &url));
        database.run(&guide.tables);

        let before_ms = now_ms();
        database.run(&guide.checkouts);
        world.wait_for_counts(|counts| counts.scheduled == 2);
        assert!(world.show("order:7").due_ms >= before_ms + 30 * 60_000);
        database.run(&guide.payment);
        world.wait_for("order:8", State::Cancelled);

        let mut trial = world.command(&["try", "unpaid-order", r#"{"order": 7}"#]);
        assert_has!(Output::of(trial.env("SHOP_DATABASE_URL", &url), b"").exits(0).stdout, r#""restocked":3"#);
        assert_eq!(shop(database), ["unpaid", "paid", "9", "5"]);

        world.ondue(&["move", "order:7", "--in", "0s"]).exits(0);
        assert_eq!(result(&world.wait_for("order:7", State::Done)), json!({ "cancelled": true, "restocked": 3 }));
        assert_eq!(shop(database), ["cancelled", "paid", "10", "7"]);
    });
}

#[test]
fn an_order_is_restocked_whole_and_once_and_never_after_its_payment() {
    on_each_database(|world, database| {
        let guide = Guide::read();
        database.run(&(guide.tables + &guide.checkouts));
        world.plugin("unpaid-order", "unpaid-order", &database.grant(world));
        let _daemon = world.daemon(&[]);
        let cancel = |order: u64| world.add(task("unpaid-order", json!({ "order": order })));
        let restocked = |id: &String| result(&world.wait_for(id, State::Done))["restocked"].as_u64().unwrap();

        // The payment holds the order's row when the task gets there.
        let mut payment = database.session();
        payment.run(guide.payment.trim_end().strip_suffix("COMMIT;").unwrap());
        let late = cancel(8);
        let waiting = match database.kind {
            Kind::Postgres => "SELECT count(*) FROM pg_stat_activity WHERE wait_event_type = 'Lock'",
            Kind::Mysql => "SELECT count(*) FROM information_schema.processlist WHERE info LIKE 'UPDATE orders%'",
        };
        until("the task to wait for the order's row", || database.value(waiting) == "1");
        payment.run("COMMIT");
        assert_eq!(restocked(&late), 0);

        // The cups go back, and then the teas cannot.
        database.run("ALTER TABLE products ADD CONSTRAINT small_shelf CHECK (sku <> 'tea' OR stock <= 5)");
        let first = cancel(7);
        assert_has!(error(&world.wait_until(&first, |task| task.error.is_some())), "small_shelf");
        assert_eq!(shop(database), ["unpaid", "paid", "9", "5"]);

        database.run("ALTER TABLE products DROP CONSTRAINT small_shelf");
        assert_eq!([first, cancel(7), cancel(7), cancel(7)].iter().map(restocked).sum::<u64>(), 3);
        assert_eq!(shop(database), ["cancelled", "paid", "10", "7"]);
    });
}

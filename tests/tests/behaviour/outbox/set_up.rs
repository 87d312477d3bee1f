//! Setting the outbox up and watching it: the schema, the setting, roles, `doctor`, `stats` and the metrics.

use ondue_tests::api::Api;
use ondue_tests::databases::{PASSWORD, Session, grant_url};

use super::*;

on_each_server!(
    the_documented_roles_work_and_doctor_checks_them,
    the_unpaid_orders_grants_are_enough,
    missing_tables_are_named_with_the_remedy
);

/// The findings about the outbox and the plugins' databases, each as its level and its text.
fn doctor(shop: &Shop, outbox: &str) -> String {
    let findings = shop.world.ondue(&["doctor", "--json", "--outbox", outbox]).json_lines();
    let text = |finding: &Value, field: &str| finding[field].as_str().unwrap().to_owned();
    let wanted =
        findings.iter().filter(|it| text(it, "about") == "outbox" || text(it, "about").starts_with("database"));
    wanted.map(|it| format!("{} {}\n", text(it, "level"), text(it, "finding"))).collect()
}

fn the_documented_roles_work_and_doctor_checks_them(kind: Kind) {
    let shop = Shop::new(kind);
    // A migration tool may well run it twice.
    shop.db.create_tables();
    let [app, relay, plugin] = shop.documented_roles();
    shop.world.plugin("probe", "probe", &grant_url(&shop.world, &plugin));

    let _daemon = shop.world.daemon(&["--outbox", &relay]);
    let steps = json!([["sql", "UPDATE orders SET status = 'cancelled' WHERE id = 7"], ["value", "x".repeat(5000)]]);
    let request = json!({ "executor": "probe", "param": steps, "id": "t" });
    let is_mariadb = shop.db.value("SELECT version()").contains("MariaDB");
    if is_mariadb {
        shop.db.run("GRANT INSERT (id), SELECT (queue, request) ON ondue_outbox TO shop_app");
    }
    // As an ORM does, where the server has it.
    let (mut app, has_returning) = (Session::connect(kind, &app).unwrap(), kind == Kind::Postgres || is_mariadb);
    app.run(&(shop.insertion([request]) + if has_returning { " RETURNING id" } else { "" }));
    assert_has!(app.try_run("INSERT INTO ondue_outbox (request, row_time) VALUES ('', now())").unwrap_err(), "denied");
    shop.world.wait_for("t", State::Done);
    shop.wait_for_rows(0);
    assert_eq!(shop.db.value("SELECT status FROM orders"), "cancelled");
    let findings = doctor(&shop, &relay);
    assert_has!(findings, "lets the relay read", "takes receipts", "cannot write the outbox");
    assert!(findings.lines().all(|line| line.starts_with("ok ") && !line.contains("secret")), "{findings}");

    shop.db.run("GRANT INSERT (request) ON ondue_outbox TO shop_plugin");
    assert_has!(doctor(&shop, &relay), "warning its role can write", "ondue_outbox (INSERT)", "allow_schedule");
    shop.db.run("REVOKE DELETE ON ondue_outbox FROM ondue_relay");
    assert_has!(doctor(&shop, &relay), "cannot be relayed", "the relay needs SELECT and DELETE");
}

fn the_unpaid_orders_grants_are_enough(kind: Kind) {
    let shop = Shop::new(kind);
    let [_, relay, plugin] = shop.documented_roles();
    shop.db.run(
        "CREATE TABLE products (sku varchar(9), stock int); INSERT INTO products VALUES ('tea', 1); \
         CREATE TABLE order_items (order_id int, sku varchar(9), quantity int); \
         INSERT INTO order_items VALUES (7, 'tea', 2)",
    );
    shop.grant_as_in("unpaid-order.md");
    shop.world.plugin("unpaid-order", "unpaid-order", &grant_url(&shop.world, &plugin));
    let _daemon = shop.world.daemon(&["--outbox", &relay]);
    shop.send([json!({ "executor": "unpaid-order", "param": { "order": 7 }, "id": "t" })]);
    shop.world.wait_for("t", State::Done);
    assert_eq!(shop.db.value("SELECT stock FROM products"), "3");
}

#[test]
fn doctor_finds_a_grant_on_any_column_and_one_that_can_truncate_on_mysql() {
    let shop = Shop::new(Kind::Mysql);
    let [_, relay, plugin] = shop.documented_roles();
    shop.world.plugin("probe", "probe", &grant_url(&shop.world, &plugin));
    shop.db.run("GRANT SELECT ON ondue_outbox TO shop_plugin; GRANT DROP ON orders TO shop_plugin");
    shop.db.run("GRANT ALL ON other.* TO shop_plugin; SET GLOBAL sql_safe_updates = 1");
    for (grant, found) in [
        ("UPDATE (queue) ON ondue_outbox", "ondue_outbox (UPDATE)"),
        ("UPDATE (row_time) ON ondue_outbox", "ondue_outbox (UPDATE)"),
        ("INSERT (queue) ON ondue_outbox", "ondue_outbox (INSERT)"),
        ("DELETE ON ondue_outbox", "ondue_outbox (DELETE)"),
        ("DROP ON ondue_outbox_default", "ondue_outbox_default (DROP)"),
        ("DROP ON `sh%`.*", "ondue_outbox (DROP)"),
        ("DROP ON *.*", "ondue_outbox (DROP)"),
    ] {
        assert_has!(doctor(&shop, &relay), "cannot write the outbox");
        shop.db.run(&format!("GRANT {grant} TO shop_plugin"));
        assert_has!(doctor(&shop, &relay), found);
        shop.db.run(&format!("REVOKE {grant} FROM shop_plugin"));
    }
    let to = if shop.db.value("SELECT version()").contains("MariaDB") { "FOR" } else { "TO" };
    shop.db.run("CREATE ROLE cleaner; GRANT DROP ON ondue_outbox TO cleaner; GRANT cleaner TO shop_plugin");
    shop.db.run(&format!("SET DEFAULT ROLE cleaner {to} shop_plugin"));
    assert_has!(doctor(&shop, &relay), "ondue_outbox (DROP)");
}

#[test]
fn doctor_names_the_database_that_the_queue_is_relayed_from_if_it_is_another() {
    let (shop, other) = (Shop::new(Kind::Postgres), Database::start(Kind::Postgres));
    other.create_tables();
    let [_, relay, _] = shop.documented_roles();
    let _daemon = shop.relay(&[]);
    shop.send([in_an_hour("t")]);
    assert!(!doctor(&shop, &relay).contains("is relayed from"));
    let findings = doctor(&shop, &other.url());
    let [used, unused] = [shop.db.port, other.port].map(|port| format!("postgres://shop@127.0.0.1:{port}/shop"));
    assert_has!(findings, format!(r#"problem the queue "ondue" is relayed from {used}, and not from {unused}"#));
    assert!(!findings.contains("start one"), "{findings}");
    other.run("INSERT INTO ondue_outbox_default (queue) VALUES ('ondue')");
    assert_has!(doctor(&shop, &other.url()), "warning the queue", "unless they are one database");
}

#[test]
fn doctor_finds_a_role_that_can_become_one_that_writes_the_outbox() {
    let shop = Shop::new(Kind::Postgres);
    shop.db.run(
        "CREATE ROLE app; GRANT DELETE ON ondue_outbox TO app; CREATE USER reader PASSWORD 'p' NOINHERIT IN ROLE app",
    );
    shop.world.plugin("probe", "probe", &(grant_url(&shop.world, &shop.db.url_as("reader", "p")) + "read_only = true"));
    assert_has!(doctor(&shop, &shop.db.url()), "connects, for reading", "can write ondue_outbox (DELETE)");
}

#[test]
fn doctor_finds_tables_that_cannot_roll_back() {
    let shop = Shop::new(Kind::Mysql);
    shop.world.plugin("probe", "probe", &shop.db.grant(&shop.world));
    shop.db.run("CREATE TABLE sound (n int); CREATE VIEW seen AS SELECT * FROM sound");
    assert!(!doctor(&shop, &shop.db.url()).contains("problem"));
    shop.db.run("CREATE TABLE stock (n int) ENGINE = MyISAM; CREATE TABLE carts (n int) ENGINE = MEMORY");
    assert_has!(doctor(&shop, &shop.db.url()), "problem carts (MEMORY), stock (MyISAM) cannot roll back");
    shop.db.run("ALTER TABLE ondue_outbox DROP KEY ondue_outbox_queue, ENGINE = MyISAM");
    assert_has!(doctor(&shop, &shop.db.url()), "problem ondue_outbox is MyISAM");
}

fn missing_tables_are_named_with_the_remedy(kind: Kind) {
    let mut shop = Shop { world: World::default(), db: Database::start(kind) };
    shop.world.plugin("probe", "probe", &shop.db.grant(&shop.world));
    let remedy = format!("ondue db schema {}", kind.name());
    let findings = doctor(&shop, &shop.db.url());
    assert_eq!(
        findings.lines().filter(|line| line.starts_with("problem") && line.contains(&remedy)).count(),
        2,
        "{findings}"
    );

    let _daemon = shop.relay(&[]);
    shop.wait_for_reason(&remedy);
    shop.db.create_tables();
    shop.send([in_an_hour("t")]);
    shop.db.kill();
    assert_has!(doctor(&shop, &shop.db.url()), "cannot be relayed", "cannot be used");
}

#[test]
fn the_url_comes_from_a_flag_a_variable_or_the_file_and_its_password_is_never_shown() {
    let shop = Shop::new(Kind::Postgres);
    let (url, mut shown) = (shop.db.url(), String::new());
    let mut from_variable = shop.world.daemon_from(shop.world.command(&["run"]).env("ONDUE_OUTBOX", &url));
    shop.send([in_an_hour("a")]);
    from_variable.stop();
    shop.world.write("ondue.toml", format!("outbox = {url:?}\nlog_level = \"debug\""));
    let from_file = shop.world.daemon(&[]);
    shop.send([in_an_hour("b")]);
    assert_logs!(from_file, r#"task="b" outcome="added""#);

    let mut show = |arguments: &[&str], variable: &str, code| {
        let output = Output::of(shop.world.command(arguments).env("ONDUE_OUTBOX", variable), b"").exits(code);
        shown += &(output.stdout + &output.stderr);
    };
    [&["run", "--help"][..], &["doctor", "--help"], &["doctor"], &["stats"]]
        .iter()
        .for_each(|line| show(line, &url, 0));
    let bad = url.replace("postgres", "oracle");
    show(&["run"], &bad, 1);
    show(&["run", "--outbox", &bad], &url, 1);
    shop.world.write("ondue.toml", format!("outbox = {bad:?}"));
    show(&["run"], &url, 1);
    assert_eq!(shown.matches("unknown scheme").count(), 3, "{shown}");
    assert_has!(shown, "ondue.toml:1: outbox", "ONDUE_OUTBOX");
    assert!(![shown, from_variable.log(), from_file.log()].concat().contains(PASSWORD));
}

#[test]
fn lag_and_outcomes_show_in_stats_the_api_and_the_metrics() {
    let shop = Shop::new(Kind::Postgres);
    assert_eq!(shop.world.ondue(&["stats", "--json"]).exits(0).json().get("outbox"), None);
    shop.world.ondue(&["pause", "--intake"]).exits(0);
    let changes = [json!({ "move": "t", "in": "2h" }), json!({ "cancel": "t" }), json!({ "cancel": "t" })];
    shop.insert([in_an_hour("t"), in_an_hour("t"), json!({ "cancel": "none" }), json!([])].into_iter().chain(changes));
    shop.backdate(10);
    let mut api = Api::start(&shop.world, &mut shop.world.command(&["run", "--outbox", &shop.db.url()]));
    let metrics = || api.client.get(api.url("/metrics")).send().unwrap().text().unwrap();
    shop.wait_for_stats(|outbox| outbox.rows == 7 && outbox.waiting.is_some());
    let outbox = &api.get("/v1/stats")["outbox"];
    assert_eq!((&outbox["rows"], outbox["lag_ms"].as_u64().unwrap() / 60_000), (&json!(7), 10));
    assert_has!(shop.world.ondue(&["stats"]).exits(0).stdout, "7 rows, lag 6", "waiting: the intake is paused");
    assert_has!(metrics(), r#"ondue_outbox_rows{queue="ondue"} 7"#, r#"ondue_outbox_up{queue="ondue"} 0"#);
    assert_has!(metrics(), r#"ondue_outbox_lag_seconds{queue="ondue"} 6"#);

    shop.world.ondue(&["resume", "--intake"]).exits(0);
    shop.wait_for_stats(|outbox| (outbox.rows, outbox.lag_ms, &outbox.waiting) == (0, 0, &None));
    until("fresh metrics", || metrics().contains(r#"ondue_outbox_up{queue="ondue"} 1"#));
    for outcome in ["added", "exists", "cancelled", "moved", "too_late", "unknown_id", "dead"] {
        assert_has!(metrics(), format!("ondue_outbox_relayed_total{{queue=\"ondue\",outcome=\"{outcome}\"}} 1\n"));
    }
    let alerts = page("../deploy/alerts.yml");
    let in_alerts: Vec<_> = alerts.split(['(', ')']).filter(|word| word.starts_with("ondue_outbox_")).collect();
    assert_eq!(in_alerts.len(), 3);
    in_alerts.into_iter().for_each(|name| assert_has!(metrics(), format!("# TYPE {name} ")));
    api.daemon.stop();
    assert_eq!(shop.wait_for_reason("no daemon relays it").relay, None);
}

#[test]
fn the_documented_redis_acl_is_enough() {
    let shop = Shop::of(World::standalone(&[]), Database::start(Kind::Postgres));
    let page = page("redis.md");
    let acl = page.split("```").find(|block| block.trim_start().starts_with("ACL SETUSER")).unwrap();
    shop.world.redis().run(acl.split_whitespace().collect::<Vec<_>>());
    let url = shop.world.url.replace("//", "//ondue:PASSWORD@");
    let mut first = shop.relay(&["--redis", &url]);
    shop.send([in_an_hour("t"), json!({ "cancel": "t" }), json!("bad")]);
    first.stop();
    let _second = shop.relay(&["--redis", &url]);
    shop.insert([numbered(0)]);
    shop.assert_ran_once(0..1);
    assert_has!(shop.world.ondue(&["stats", "--redis", &url]).exits(0).stdout, "relayed by");
}

#[test]
fn the_lilishop_guides_row_reaches_the_shop_as_its_filter_expects() {
    let (shop, mock) = (Shop::new(Kind::Mysql), Mock::default());
    let manifest =
        page("../deploy/lilishop/promotionTimeTriggerExecutor.toml").replace("http://127.0.0.1:8886", &mock.url(""));
    shop.world.plugin("webhook", "webhook", "");
    shop.world.write("plugins/promotionTimeTriggerExecutor.toml", manifest);
    let insertion =
        |name| page(name).split("```").find_map(|block| block.strip_prefix("sql").map(str::to_owned)).unwrap();
    assert_eq!(insertion("lilishop.md"), insertion("lilishop.zh.md"));
    shop.db.run(&insertion("lilishop.md"));
    shop.insert([json!({ "move": "pintuan:7", "in": "0s" })]);

    let mut command = shop.world.command(&["run", "--outbox", &shop.db.url()]);
    let _daemon = shop.world.daemon_from(command.env("TRIGGER_SIGNING_KEY", format!("whsec_{}", "a".repeat(32))));
    shop.world.wait_for("pintuan:7", State::Done);
    assert_eq!(
        mock.bodies(),
        [r#"{"triggerExecutor": "promotionTimeTriggerExecutor", "param": {"pintuanId": "7", "orderSn": "O42"}}"#]
    );
}

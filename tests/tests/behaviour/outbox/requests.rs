//! What rows ask for: adds, cancels and moves, their order and their times, and rows that are not valid.

use ondue::task::request::RowRequest;
use ondue_tests::databases::PgBouncer;
use proptest::prelude::*;

use super::*;

on_each_server!(
    a_row_applies_if_its_transaction_commits,
    an_open_transaction_holds_up_no_row_and_loses_none,
    adds_cancels_and_moves_keep_their_order,
    a_group_runs_in_the_order_of_its_rows,
    a_delay_counts_from_the_insert,
    an_overdue_task_does_not_start_before_the_cancel_that_waits_behind_it,
    a_param_arrives_as_written_at_any_size,
    a_bad_row_becomes_a_dead_task_and_blocks_nothing,
    a_member_of_the_sorted_set_can_be_cancelled_and_moved,
    each_row_goes_to_its_own_queue,
    rows_with_the_same_row_key_all_apply,
    a_row_with_an_odd_time_is_refused,
);

const HOUR_MS: u64 = 3_600_000;

fn a_row_applies_if_its_transaction_commits(kind: Kind) {
    let shop = Shop::new(kind);
    let _daemon = shop.relay(&[]);
    shop.db.run(&format!("BEGIN; {}; ROLLBACK", shop.insertion([numbered(9)])));
    shop.db.run(&format!("BEGIN; {}; COMMIT", shop.insertion([numbered(0), numbered(1)])));
    shop.assert_ran_once(0..2);
}

fn an_open_transaction_holds_up_no_row_and_loses_none(kind: Kind) {
    let shop = Shop::new(kind);
    let _daemon = shop.relay(&[]);
    let mut slow = shop.db.session();
    slow.run(&format!("BEGIN; {}", shop.insertion([in_an_hour("slow")])));
    // Enough rows, and time, for the relay to start its reads above those that it has deleted if it wrongly would.
    for round in 0..4 {
        shop.send((round * 1500..(round + 1) * 1500).map(numbered));
        let_pass(&shop.world, 300);
    }
    shop.assert_ran_once(0..6000);
    slow.run(&format!("{}; COMMIT", shop.insertion([json!({ "cancel": "slow" })])));
    shop.wait_for_rows(0);
    assert_eq!(shop.world.show("slow").state, State::Cancelled);
}

fn adds_cancels_and_moves_keep_their_order(kind: Kind) {
    let shop = Shop::new(kind);
    let (ids, at) = ((0..2500).map(|n| format!("t{n}")).collect::<Vec<_>>(), now_ms() + 5 * HOUR_MS);
    let replacement = |id| json!({ "executor": "other", "in": "2h", "id": id, "replace": true });
    // Over several pages, and with the queue both named and left out.
    shop.insert(ids.iter().map(|id| in_an_hour(id)));
    shop.db.run("UPDATE ondue_outbox SET queue = 'ondue' WHERE id % 3 = 0");
    shop.insert(ids.iter().map(|id| json!({ "move": id, "at": at })));
    shop.insert(ids.iter().step_by(2).map(|id| json!({ "cancel": id })));
    shop.insert([json!({ "cancel": "late" }), in_an_hour("late"), json!({ "cancel": 7 }), in_an_hour("t0")]);
    shop.insert([in_an_hour("again"), json!({ "cancel": "again" }), replacement("again"), replacement("t1")]);
    let _daemons = [shop.relay(&[]), shop.relay(&[])];
    shop.wait_for_rows(0);

    let counts = shop.world.stats().counts;
    assert_eq!((counts.scheduled, counts.cancelled, counts.dead), (1252, 1250, 0));
    let scheduled = shop.world.list(State::Scheduled);
    assert_eq!(scheduled.iter().filter(|task| task.due_ms == at).count(), 1249);
    assert_eq!(["t0", "late"].map(|id| shop.world.show(id).state), [State::Cancelled, State::Scheduled]);
    assert_eq!(["again", "t1"].map(|id| shop.world.show(id).executor), ["other", "other"]);
}

fn a_group_runs_in_the_order_of_its_rows(kind: Kind) {
    let shop = Shop::new(kind);
    let _daemon = shop.relay(&[]);
    let grouped = |number| json!({ "executor": "probe", "param": numbered(number)["param"], "group": "g" });
    let mut producer = shop.db.session();
    producer.run(&shop.insertion((0..600).map(grouped)));
    (600..900).for_each(|number| producer.run(&shop.insertion([grouped(number)])));
    shop.assert_ran_once(0..900);
    assert!(shop.world.published("ran").iter().map(|text| text.parse::<u32>().unwrap()).is_sorted());
}

fn a_delay_counts_from_the_insert(kind: Kind) {
    let zone = if kind == Kind::Postgres { "--timezone=Asia/Shanghai" } else { "--default-time-zone=+08:00" };
    let shop = Shop::of(World::default(), Database::start_with(kind, &[zone]));
    shop.insert([in_an_hour("old"), json!({ "executor": "probe", "param": [], "id": "stale", "expires": "10m" })]);
    shop.backdate(20);
    let mut producer = shop.db.session();
    producer.run(if kind == Kind::Postgres { "SET timezone = 'America/Lima'" } else { "SET time_zone = '-05:00'" });
    producer.run("BEGIN; SELECT count(*) FROM ondue_outbox");
    let_pass(&shop.world, 200);
    let before = now_ms();
    producer.run(&shop.insertion([in_an_hour("new"), in_an_hour("moved"), json!({ "move": "moved", "in": "2h" })]));
    let after = now_ms();
    let_pass(&shop.world, 1500);
    producer.run("COMMIT");

    let mut command = shop.world.command(&["run", "--outbox", &shop.db.url()]);
    ondue_tests::skew_clock(&mut command, "-5m");
    let _daemon = shop.world.daemon_from(&mut command);
    shop.wait_for_rows(0);
    for (id, hours) in [("new", 1), ("moved", 2)] {
        let inserted = shop.world.show(id).due_ms - hours * HOUR_MS;
        assert!((before..after + 1000).contains(&inserted), "{id}: {inserted} is not in {before}..{after}");
    }
    assert_eq!((shop.world.show("old").due_ms + 30_000 - before) / 60_000, 40);
    assert_has!(error(&shop.world.wait_for("stale", State::Dead)), "expired");
}

#[test]
fn a_redis_whose_clock_is_ahead_of_the_databases_makes_nothing_early() {
    let shop = Shop::new(Kind::Postgres);
    // This function comes before the catalogue's in the search path, and so sets the database's clock an hour back.
    shop.db.run(
        "CREATE FUNCTION public.clock_timestamp() RETURNS timestamptz \
         RETURN pg_catalog.clock_timestamp() - interval '1h'; \
         ALTER TABLE ondue_outbox ALTER row_time SET DEFAULT public.clock_timestamp(); \
         ALTER DATABASE shop SET search_path = public, pg_catalog",
    );
    let _daemon = shop.relay(&[]);
    let before = now_ms();
    shop.send([in_an_hour("t")]);
    assert!((before..now_ms() + 1000).contains(&(shop.world.show("t").due_ms - HOUR_MS)));
}

fn an_overdue_task_does_not_start_before_the_cancel_that_waits_behind_it(kind: Kind) {
    let shop = Shop::new(kind);
    let _worker = shop.world.daemon(&[]);
    shop.insert((0..1500).map(|n| in_an_hour(&n.to_string())));
    shop.insert((0..1500).map(|n| json!({ "cancel": n })));
    shop.backdate(90);
    let _daemon = shop.relay(&[]);
    shop.wait_for_rows(0);
    assert_eq!(shop.world.drain().cancelled, 1500);
    assert!(shop.world.list(State::Cancelled).iter().all(|task| task.attempts == 0));
}

fn a_param_arrives_as_written_at_any_size(kind: Kind) {
    let shop = Shop::new(kind);
    let odd = r#"{"b":  1.10, "a": 12345678901234567890123, "a": "it's \u0000 \\ \ud83d\ude00 😀 延时",
        "e": 1E400}"#;
    let sizes = [1900, 2100, 70_000].into_iter().chain([(1 << 20) - 2; 9]);
    let params: Vec<String> = sizes.map(|size| format!("\"{}\"", "é".repeat(size / 2))).chain([odd.into()]).collect();
    for (id, param) in params.iter().enumerate() {
        shop.insert([format!(r#"{{"executor": "later", "id": {id}, "param": {param}}}"#)]);
    }
    let _daemon = shop.relay(&[]);
    shop.wait_for_rows(0);
    for (id, param) in params.iter().enumerate() {
        assert!(shop.world.show(&id.to_string()).param.get() == param, "{id}");
    }
}

fn a_bad_row_becomes_a_dead_task_and_blocks_nothing(kind: Kind) {
    let shop = Shop::new(kind);
    let bad = [
        ("", "is empty"),
        ("nonsense", "one JSON object"),
        (r#"{"executor": "probe", "#, "EOF"),
        (r#"{"executor": "probe", "id": "a", "delay": "5m"}"#, "unknown field `delay`"),
        (r#"{"executor": "probe", "in": "soon"}"#, "in: "),
        (r#"{"executor": "../probe"}"#, "not a valid name"),
        (r#"{"triggerExecutor": "probe"}"#, "unknown field `triggerExecutor`"),
        (r#"{"cancel": null}"#, "cancel is empty"),
        (r#"{"cancel": 7.0}"#, "whole number"),
        (r#"{"cancel": "a", "in": "5m"}"#, "unknown field `in`"),
        (r#"{"cancel": "a", "move": "a"}"#, "unknown field `move`"),
        (r#"{"move": "a"}"#, "needs in or at"),
    ];
    let huge = json!({ "executor": "probe", "param": "x".repeat(3 << 20) }).to_string();
    shop.insert(bad.iter().map(|(text, _)| *text).chain([huge.as_str()]));
    shop.insert([in_an_hour("a"), numbered(0)]);
    let daemon = shop.relay(&[]);
    shop.wait_for_rows(0);
    shop.world.wait_for_counts(|counts| counts.done == 1);
    assert_eq!(shop.world.show("a").state, State::Scheduled);

    let dead: Vec<Task> = shop.world.list(State::Dead).iter().map(|task| shop.world.show(&task.id)).collect();
    assert_eq!(dead.len(), bad.len() + 1);
    let start_of_huge = &huge[..ondue::task::request::MAX_REQUEST_BYTES];
    for (text, reason) in bad.into_iter().chain([(start_of_huge, "over the limit")]) {
        let task = dead.iter().find(|task| task.member.as_ref().unwrap().bytes == text.as_bytes()).expect(reason);
        assert_has!(error(task), "outbox", reason);
    }
    let listed = shop.world.ondue(&["list", "--match", "nonsense", "--json"]).exits(0).json();
    assert_has!(shop.world.ondue(&["show", listed["id"].as_str().unwrap()]).exits(0).stdout, "nonsense", "JSON object");
    assert_logs!(daemon, "a row of the outbox was refused");
}

fn rows_with_the_same_row_key_all_apply(kind: Kind) {
    let shop = Shop::new(kind);
    shop.zero_the_keys();
    let _daemon = shop.relay(&[]);
    shop.send((0..100).map(numbered));
    shop.send([numbered(100)]);
    shop.assert_ran_once(0..101);
}

fn a_row_with_an_odd_time_is_refused(kind: Kind) {
    let (shop, is_postgres) = (Shop::new(kind), kind == Kind::Postgres);
    let mut producer = shop.db.session();
    producer.run(if is_postgres { "SELECT 1" } else { "SET sql_mode = 'ALLOW_INVALID_DATES'" });
    let odd = if is_postgres {
        ["-infinity", "infinity", "294276-01-01"]
    } else {
        ["0000-00-00", "2030-00-00", "2030-01-00"]
    };
    for time in odd.into_iter().chain(["0001-01-01", "1970-01-01"]) {
        let insertion = format!("INSERT INTO ondue_outbox (request, row_time) VALUES ('', '{time}')");
        assert_has!(producer.try_run(&insertion).expect_err(time), "ondue_outbox_row_time_check");
    }
    // The last time that the table takes counts as now, and an impossible day is refused or relayed.
    producer.run(&format!("INSERT INTO ondue_outbox (request, row_time) VALUES ('{}', '9998-12-31')", numbered(0)));
    _ = producer.try_run(r#"INSERT INTO ondue_outbox (request, row_time) VALUES ('{"cancel": 1}', '2030-02-31')"#);
    let _daemon = shop.relay(&[]);
    shop.assert_ran_once(0..1);
}

#[test]
fn a_row_that_is_not_utf_8_becomes_a_dead_task() {
    let world = World::default();
    let (postgres, mysql) = (Database::start(Kind::Postgres), Database::start(Kind::Mysql));
    postgres.run("CREATE DATABASE ascii ENCODING SQL_ASCII LOCALE 'C' TEMPLATE template0");
    let url = format!("{}ascii", postgres.url().strip_suffix("shop").unwrap());
    let mut ascii = ondue_tests::databases::Session::connect(Kind::Postgres, &url).unwrap();
    ascii.run(&world.ondue(&["db", "schema", "postgres"]).exits(0).stdout);
    ascii.run(r"INSERT INTO ondue_outbox (queue, request) VALUES ('ondue', convert_from('\x7bff', 'SQL_ASCII'))");
    mysql.create_tables();
    mysql.run("ALTER TABLE ondue_outbox MODIFY request LONGBLOB; INSERT INTO ondue_outbox (request) VALUES (x'7bff')");

    for (dead, url) in [(1, url), (2, mysql.url())] {
        let mut daemon = world.daemon(&["--outbox", &url]);
        world.wait_for_counts(|counts| counts.dead == dead);
        daemon.stop();
    }
    for task in world.list(State::Dead) {
        assert_has!(error(&task), "not UTF-8");
        assert_eq!(world.show(&task.id).member.unwrap().bytes, b"{\xff");
    }
}

fn a_member_of_the_sorted_set_can_be_cancelled_and_moved(kind: Kind) {
    let shop = Shop::new(kind);
    let at = now_ms() + 5 * HOUR_MS;
    for id in ["a", "b", "c"] {
        shop.world.zadd(now_ms() + HOUR_MS, json!({ "triggerExecutor": "probe", "taskId": id }).to_string());
    }
    shop.insert([
        json!({ "move": "a", "at": at }),
        json!({ "cancel": "b" }),
        json!({ "cancel": "none" }),
        in_an_hour("b"),
    ]);
    let _daemon = shop.relay(&[]);
    shop.wait_for_rows(0);
    let [a, b, c] = ["a", "b", "c"].map(|id| shop.world.show(id));
    assert_eq!((a.state, a.due_ms, b.state, c.state), (State::Incoming, at, State::Cancelled, State::Incoming));
    assert_eq!(shop.world.stats().counts.scheduled, 0);
}

fn each_row_goes_to_its_own_queue(kind: Kind) {
    let shop = Shop::new(kind);
    let _first = shop.relay(&["--queue", "ondue,mail"]);
    shop.send([in_an_hour("first")]);
    let other = shop.relay(&["--queue", "audit,ondue"]);
    let alone = shop.world.spawn(&mut shop.world.command(&["run", "--queue", "alone", "--outbox", &shop.db.url()]));
    assert_logs!(alone, r#"rows that name no queue are left for "ondue""#);
    for queue in ["Mail", "mail", "audit", "alone", "ondue", ""] {
        shop.db.run(&format!(
            "INSERT INTO ondue_outbox (queue, request) VALUES ('{queue}', '{}')",
            in_an_hour(&format!("in-{queue}"))
        ));
    }
    shop.wait_for_rows(1);
    let ids = |queue| {
        let tasks = shop.world.ondue(&["list", "--json", "--queue", queue]).exits(0).json_lines();
        tasks.iter().map(|task| task["id"].as_str().unwrap().to_owned()).collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!(ids("ondue"), ["first", "in-", "in-ondue"].map(String::from).into());
    ["mail", "audit", "alone"].into_iter().for_each(|queue| assert_eq!(ids(queue), [format!("in-{queue}")].into()));

    shop.backdate(2);
    let outbox = shop.wait_for_stats(|outbox| !outbox.stranded.is_empty());
    assert_eq!((outbox.rows, outbox.stranded), (0, [("Mail".to_owned(), 1)].into()));
    assert_logs!(other, r#"for the queue "Mail" have waited"#);
    assert_has!(shop.world.ondue(&["stats"]).exits(0).stderr, r#"1 row for the queue "Mail""#);
    assert_has!(
        shop.world.ondue(&["doctor", "--outbox", &shop.db.url()]).exits(1).stdout,
        r#"1 row for the queue "Mail""#
    );
}

#[test]
fn rows_pass_through_pgbouncer_and_leave_no_setting_behind() {
    let shop = Shop::new(Kind::Postgres);
    let bouncer = PgBouncer::with(&shop.db, "default_pool_size = 1");
    let _daemon = shop.world.daemon(&["--outbox", &bouncer.url()]);
    shop.send((0..3000).map(numbered));
    shop.send((3000..3010).map(numbered));
    shop.assert_ran_once(0..3010);
    let mut next = ondue_tests::databases::Session::connect(Kind::Postgres, &bouncer.url()).unwrap();
    assert_eq!(
        next.value("SELECT count(*) FROM pg_settings WHERE source = 'session' AND name ~ 'enable|jit|idle'"),
        "0"
    );
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn a_request_is_read_as_what_its_verb_says(
        id in "[^\\p{Cc}]{1,20}",
        minutes in 1..100_000_u64,
        param in any::<String>(),
    ) {
        let parse = |json: Value| RowRequest::parse(json.to_string().as_bytes(), 1);
        let delay = When::In(ms(minutes * 60_000));
        let is_cancel = matches!(parse(json!({ "cancel": id })), Ok(RowRequest::Cancel(read)) if read == id);
        let moved = parse(json!({ "in": format!("{minutes}m"), "move": id }));
        let added = parse(json!({ "executor": "e", "param": { "cancel": param } }));
        let param = json!({ "cancel": param }).to_string();
        prop_assert!(is_cancel);
        prop_assert!(matches!(moved, Ok(RowRequest::Move(read, when)) if read == id && when == delay));
        prop_assert!(matches!(added, Ok(RowRequest::Add(task)) if task.param.get() == param));
    }
}

//! Whatever the server's own settings, the relay works or says why it does not.

use ondue_tests::databases::PgBouncer;

use super::*;

#[test]
fn row_level_security_stops_the_relay_with_a_reason() {
    for is_pooled in [false, true] {
        let shop = Shop::new(Kind::Postgres);
        let [_, relay, _] = shop.documented_roles();
        let mut owner = shop.db.session();
        // PgBouncer knows only the owner, so new sessions take the relay's role.
        owner.run("ALTER DATABASE shop SET role = ondue_relay");
        let bouncer = is_pooled.then(|| PgBouncer::to(&shop.db));
        let url = bouncer.as_ref().map_or(relay, PgBouncer::url);
        let _daemon = shop.world.daemon(&["--outbox", &url]);
        owner.run(&shop.insertion([numbered(0)]));
        shop.assert_ran_once(0..1);

        owner.run("ALTER TABLE ondue_outbox ENABLE ROW LEVEL SECURITY");
        owner.run(&shop.insertion([numbered(1)]));
        shop.wait_for_reason("row-level security policy");
        assert_has!(shop.world.ondue(&["doctor", "--outbox", &url]).exits(1).stdout, "cannot be relayed", "BYPASSRLS");
        owner.run("ALTER ROLE ondue_relay BYPASSRLS");
        shop.assert_ran_once(0..2);
    }
}

#[test]
fn the_relay_takes_no_predicate_lock_where_the_default_is_serializable() {
    for is_pooled in [false, true] {
        let shop = Shop::new(Kind::Postgres);
        let mut producer = shop.db.session();
        producer.run("ALTER DATABASE shop SET default_transaction_isolation = serializable");
        producer.run("ALTER DATABASE shop SET bytea_output = escape");
        // Predicate locks are kept until each serializable transaction that overlapped theirs has ended.
        let mut overlapping = shop.db.session();
        overlapping.run("BEGIN; SELECT 1");
        let bouncer = is_pooled.then(|| PgBouncer::to(&shop.db));
        let _daemon = shop.world.daemon(&["--outbox", &bouncer.as_ref().map_or(shop.db.url(), PgBouncer::url)]);
        for round in 0..2 {
            producer.run(&shop.insertion((round * 1500..(round + 1) * 1500).map(numbered)));
            shop.world.wait_for_counts(|counts| counts.done == u64::from(round + 1) * 1500);
            let_pass(&shop.world, 1200);
        }
        let locks = "SELECT count(*) FROM pg_locks WHERE mode = 'SIReadLock' AND relation::regclass::text ~ 'ondue'";
        assert_eq!(producer.value(locks), "0", "pooled: {is_pooled}");
        // That would have shown a serializable read.
        shop.wait_for_rows(0);
        assert_ne!(producer.value(locks), "0");
    }
}

#[test]
fn mysqls_global_modes_and_limits_do_not_reach_the_relay() {
    let shop = Shop::new(Kind::Mysql);
    let mut producer = shop.db.session();
    let mode = if producer.value("SELECT version()").contains("MariaDB") { "EMPTY_STRING_IS_NULL" } else { "ANSI" };
    producer.run(&format!("SET GLOBAL sql_safe_updates = 1, GLOBAL sql_select_limit = 1, GLOBAL sql_mode = '{mode}'"));
    let padded = |request: Value| format!("{request}{}", " ".repeat(3000));
    let small = json!({ "cancel": "b" }).to_string();
    producer.run(&shop.insertion([padded(in_an_hour("a")), padded(in_an_hour("b")), small]));
    let _daemon = shop.relay(&[]);
    shop.wait_for_rows(0);
    assert_eq!(["a", "b"].map(|id| shop.world.show(id).state), [State::Scheduled, State::Cancelled]);
}

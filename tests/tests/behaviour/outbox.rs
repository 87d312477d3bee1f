//! The outbox: a row that commits applies once and in order, on PostgreSQL and on MySQL.

mod faults;
mod requests;
mod server_settings;
mod set_up;

use ondue::OutboxStats;
use ondue_tests::databases::{Database, Kind};
use ondue_tests::{Daemon, eventually};

use crate::prelude::*;

/// Makes a test on each kind of server of each function that takes a `Kind`.
macro_rules! on_each_server {
    ($($test:ident),+ $(,)?) => {
        mod postgres { $(#[test] fn $test() { super::$test(super::Kind::Postgres) })+ }
        mod mysql { $(#[test] fn $test() { super::$test(super::Kind::Mysql) })+ }
    };
}
use on_each_server;

/// A queue with the probe, and a database with ondue's tables.
struct Shop {
    world: World,
    db: Database,
}

impl Shop {
    fn new(kind: Kind) -> Self {
        Self::of(World::default(), Database::start(kind))
    }

    fn of(world: World, db: Database) -> Self {
        db.create_tables();
        world.plugin("probe", "probe", "allow_publish = [\"ran\"]");
        Self { world, db }
    }

    fn relay(&self, arguments: &[&str]) -> Daemon {
        self.world.daemon(&[&["--outbox", &self.db.url()], arguments].concat())
    }

    /// One statement that inserts these requests in order.
    fn insertion<T: ToString>(&self, requests: impl IntoIterator<Item = T>) -> String {
        let literal = |request: T| {
            let text = request.to_string().replace('\'', "''");
            format!("('{}')", if self.db.kind == Kind::Mysql { text.replace('\\', "\\\\") } else { text })
        };
        format!(
            "INSERT INTO ondue_outbox (request) VALUES {}",
            requests.into_iter().map(literal).collect::<Vec<_>>().join(",")
        )
    }

    #[track_caller]
    fn insert<T: ToString>(&self, requests: impl IntoIterator<Item = T>) {
        self.db.run(&self.insertion(requests));
    }

    fn rows(&self) -> u64 {
        self.db.value("SELECT count(*) FROM ondue_outbox").parse().unwrap()
    }

    #[track_caller]
    fn wait_for_rows(&self, rows: u64) {
        until(&format!("{rows} rows in the outbox"), || self.rows() == rows);
    }

    /// Returns once they have been relayed.
    #[track_caller]
    fn send<T: ToString>(&self, requests: impl IntoIterator<Item = T>) {
        self.insert(requests);
        self.wait_for_rows(0);
    }

    /// Creates the roles of docs/outbox.md with its grants, and returns the URLs of the app, the relay and the plugin.
    fn documented_roles(&self) -> [String; 3] {
        self.db.run("CREATE TABLE orders (id int PRIMARY KEY, status text); INSERT INTO orders VALUES (7, 'unpaid')");
        let with_password = if self.db.kind == Kind::Postgres { "PASSWORD" } else { "IDENTIFIED BY" };
        let urls = ["shop_app", "ondue_relay", "shop_plugin"].map(|role| {
            self.db.run(&format!("CREATE USER {role} {with_password} 'secret'"));
            self.db.url_as(role, "secret")
        });
        self.grant_as_in("outbox.md");
        urls
    }

    fn grant_as_in(&self, name: &str) {
        page(name).split(['\n', '`']).filter(|text| text.starts_with("GRANT")).for_each(|grant| self.db.run(grant));
    }

    /// Gives each new row the key that an ORM sends for a field that is not set.
    fn zero_the_keys(&self) {
        let zero = "0".repeat(32);
        let prefix = if self.db.kind == Kind::Postgres { "" } else { "x" };
        self.db.run(&format!("ALTER TABLE ondue_outbox ALTER row_key SET DEFAULT {prefix}'{zero}'"));
    }

    /// Makes every row older.
    fn backdate(&self, minutes: u32) {
        self.db.run(&format!("UPDATE ondue_outbox SET row_time = row_time - INTERVAL '{minutes}' MINUTE"));
    }

    #[track_caller]
    fn wait_for_stats(&self, check: impl Fn(&OutboxStats) -> bool) -> OutboxStats {
        eventually("a change in the outbox's stats", || self.world.stats().outbox.filter(&check))
    }

    #[track_caller]
    fn wait_for_reason(&self, text: &str) -> OutboxStats {
        self.wait_for_stats(|outbox| outbox.waiting.as_ref().is_some_and(|reason| reason.contains(text)))
    }

    /// Checks that each of these, and nothing else, has run once.
    #[track_caller]
    fn assert_ran_once(&self, numbers: std::ops::Range<u32>) {
        self.wait_for_rows(0);
        self.world.drain();
        let mut ran: Vec<u32> = self.world.published("ran").iter().map(|text| text.parse().unwrap()).collect();
        ran.sort_unstable();
        assert_eq!(ran, numbers.collect::<Vec<_>>());
    }
}

fn page(name: &str) -> String {
    std::fs::read_to_string(ondue_tests::root().join("docs").join(name)).unwrap()
}

/// A task without an id, which publishes its number.
fn numbered(number: u32) -> Value {
    json!({ "executor": "probe", "param": [["publish", "ran", number.to_string()]] })
}

fn in_an_hour(id: &str) -> Value {
    json!({ "executor": "probe", "param": [], "in": "1h", "id": id })
}

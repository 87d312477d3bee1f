//! The outbox: a row that commits applies once and in order, on PostgreSQL and on MySQL.

mod faults;
mod requests;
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

    /// Makes every row older.
    fn backdate(&self, minutes: u32) {
        self.db.run(&format!("UPDATE ondue_outbox SET created_at = created_at - INTERVAL '{minutes}' MINUTE"));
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

/// A task without an id, which publishes its number.
fn numbered(number: u32) -> Value {
    json!({ "executor": "probe", "param": [["publish", "ran", number.to_string()]] })
}

fn in_an_hour(id: &str) -> Value {
    json!({ "executor": "probe", "param": [], "in": "1h", "id": id })
}

//! A campaign's database, and what is done to it.

use std::time::Duration;

use ondue_tests::databases::{Database, Kind, grant_url};
use ondue_tests::proxy::Proxy;
use ondue_tests::{World, ms, within};

/// How many rows of `totals` the tasks share.
pub const TOTALS: usize = 64;

pub struct Shop {
    pub db: Database,
    /// The guests' connections, apart from the relays', so that a lost reply is known to be a task's.
    to_guests: Proxy,
    to_relays: Proxy,
}

impl Shop {
    pub fn start(kind: Kind) -> Self {
        let settings: &[&str] = if kind == Kind::Postgres { &["--deadlock-timeout=50ms"] } else { &[] };
        let db = Database::start_with(kind, settings);
        db.create_tables();
        let totals: Vec<String> = (0..TOTALS).map(|id| format!("({id}, 0)")).collect();
        // `changes` has no unique key, so that nothing but ondue keeps a task from writing to it twice.
        db.run(&format!(
            "CREATE TABLE orders (name VARCHAR(40) PRIMARY KEY);
             CREATE TABLE cancels (name VARCHAR(40) PRIMARY KEY);
             CREATE TABLE changes (name VARCHAR(40) NOT NULL, weight INT NOT NULL);
             CREATE TABLE totals (id INT PRIMARY KEY, total INT NOT NULL);
             INSERT INTO totals VALUES {}",
            totals.join(", ")
        ));
        Self { to_guests: Proxy::to(db.port), to_relays: Proxy::to(db.port), db }
    }

    pub fn grant(&self, world: &World) -> String {
        format!("{}pool = 8\n", grant_url(world, &self.db.url_at(self.to_guests.port)))
    }

    pub fn outbox_url(&self) -> String {
        self.db.url_at(self.to_relays.port)
    }

    /// How many tasks have committed.
    pub fn changes(&self) -> usize {
        self.db.value("SELECT COUNT(*) FROM changes").parse().unwrap()
    }

    /// Bytes that only the write with a task's `COMMIT` has.
    fn commit(&self) -> &'static str {
        match self.db.kind {
            // There it is a prepared statement, which goes out with the receipt.
            Kind::Postgres => "\"effects\"",
            Kind::Mysql => "\x03COMMIT",
        }
    }

    pub fn lose_commit_replies(&self, count: usize) {
        for _ in 0..count {
            let before = self.commit_replies_lost();
            self.to_guests.lose_reply_to(self.commit());
            within(ms(60_000), "a COMMIT to lose its reply", || (self.commit_replies_lost() > before).then_some(()));
        }
    }

    pub fn commit_replies_lost(&self) -> u64 {
        self.to_guests.replies_lost()
    }

    /// Keeps the next `COMMIT` in the network during `meanwhile`, and then lets it arrive.
    pub fn hold_commit(&self, meanwhile: impl FnOnce()) {
        self.to_guests.hold(self.commit(), || (), meanwhile);
    }

    pub fn drop_connections(&self) {
        self.to_guests.drop_connections();
        self.to_relays.drop_connections();
    }

    pub fn crash(&mut self, outage: Duration) {
        self.db.kill();
        std::thread::sleep(outage);
        self.db.restart();
    }

    /// Makes PostgreSQL drop each receipt as it is written.
    pub fn break_receipts(&self) {
        self.db.run(
            "CREATE FUNCTION forget() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
               DELETE FROM ondue_receipts WHERE task_key = NEW.task_key; RETURN NULL;
             END $$;
             CREATE TRIGGER forget AFTER INSERT ON ondue_receipts FOR EACH ROW EXECUTE FUNCTION forget()",
        );
    }
}

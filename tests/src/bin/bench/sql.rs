//! One `UPDATE` by primary key for each task, on database servers with their default settings.

use std::process::Command;

use ondue::NewTask;
use ondue_tests::databases::{Database, Kind, PgBouncer, grant_url, postgres_program};
use ondue_tests::world::{Output, task};
use ondue_tests::{World, root};
use serde_json::json;

use crate::drain::time_completion;
use crate::peers::fastest;
use crate::rounds::{measure, ratio};
use crate::{insert_rows, load, shrunk};

const CONNECTIONS: usize = 16;
const UPDATE: &str = "UPDATE orders SET changes = changes + 1 WHERE id =";
const UNITS: [&str; 4] = ["tasks/s", "µs daemon CPU", "µs Redis CPU", "µs database CPU"];

/// graphile-worker's concurrency and the size of its local queue, among which it is fastest.
const GRAPHILE_SETTINGS: [(usize, usize); 3] = [(16, 500), (32, 1000), (64, 2000)];

/// Gives `work` a new table of `count` rows, and checks that it changes each of them once.
fn on_new_orders<T>(db: &Database, count: usize, work: impl FnOnce() -> T) -> T {
    db.run("DROP TABLE IF EXISTS orders; CREATE TABLE orders (id BIGINT PRIMARY KEY, changes INT NOT NULL)");
    insert_rows(db, "orders", count, |id| format!("({id}, 0)"));
    db.run("TRUNCATE ondue_receipts");
    if db.kind == Kind::Postgres {
        db.run("VACUUM ANALYZE orders");
        db.run("CHECKPOINT");
    }
    let figures = work();
    assert_eq!(db.rows("SELECT changes, COUNT(*) FROM orders GROUP BY changes"), [["1".into(), count.to_string()]]);
    figures
}

#[derive(Clone, Copy)]
struct Ondue<'a> {
    db: &'a Database,
    url: &'a str,
    /// The ready-made `sql`, or a probe.
    component: &'a str,
    reuse: usize,
}

impl Ondue<'_> {
    fn rate(self, label: &str, count: usize) -> f64 {
        measure(label, UNITS, || on_new_orders(self.db, count, || self.drain(count)))[0]
    }

    fn task(self, order: usize) -> NewTask {
        match self.component {
            "sql" => task("cancel", json!({ "order": order })),
            _ => task("cancel", json!([["sql", format!("{UPDATE} $1"), [{ "integer": order.to_string() }]]])),
        }
    }

    fn drain(self, count: usize) -> [f64; 4] {
        let (world, executors) = (World::standalone(&[]), ["cancel".to_owned()]);
        let (reuse, grant) = (self.reuse, grant_url(&world, self.url));
        let manifest =
            format!("reuse = {reuse}\n[config]\nstatement = \"{UPDATE} :order\"\n{grant}pool = {CONNECTIONS}");
        world.plugin("cancel", self.component, &manifest);
        world.pause_all(&executors);
        let daemon = world.daemon(&["--log-level", "error"]);
        load(&world, count, |order| self.task(order));

        let cpu = || [daemon.process.cpu(), world.redis().process.cpu(), self.db.cpu()];
        let (before, seconds, after) = (cpu(), time_completion(&world, &executors, count), cpu());
        let micros = |index: usize| (after[index] - before[index]).as_secs_f64() * 1e6 / count as f64;
        [count as f64 / seconds, micros(0), micros(1), micros(2)]
    }
}

fn graphile_worker(db: &Database, count: usize) -> f64 {
    fastest(GRAPHILE_SETTINGS.map(|(concurrency, local_queue)| {
        let mut node = Command::new("node");
        node.arg(root().join("tests/bench/graphile/peer.mjs")).arg(db.url());
        node.args([count, CONNECTIONS, concurrency, local_queue].map(|number| number.to_string()));
        let label = format!("graphile-worker, concurrency {concurrency}, local queue {local_queue}");
        let run = || [Output::of(&mut node, b"").exits(0).stdout.trim().parse().unwrap()];
        measure(&label, ["tasks/s"], || on_new_orders(db, count, run))[0]
    }))
}

fn floor(db: &Database, count: usize) -> f64 {
    let mut pgbench = Command::new(postgres_program("pgbench"));
    pgbench.args(["--no-vacuum", "--protocol=prepared", "--jobs=2", "--define=turn=0", "--file"]);
    pgbench.arg(root().join("tests/bench/floor.sql"));
    pgbench.args([format!("--client={CONNECTIONS}"), format!("--define=clients={CONNECTIONS}")]);
    pgbench.args([format!("--transactions={}", count / CONNECTIONS), db.url()]);
    let run = || {
        db.run("CREATE TABLE floor_receipts (task_key uuid PRIMARY KEY)");
        let report = Output::of(&mut pgbench, b"").exits(0).stdout;
        db.run("DROP TABLE floor_receipts");
        let rate = report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse().ok());
        [rate.unwrap_or_else(|| panic!("no rate in: {report}"))]
    };
    measure("the floor: pgbench with a receipt, in two round trips", ["tasks/s"], || on_new_orders(db, count, run))[0]
}

pub fn run() {
    // Each of pgbench's clients takes as many.
    let count = shrunk(100_000).next_multiple_of(CONNECTIONS);
    let db = Database::start_with_defaults(Kind::Postgres);
    db.create_tables();
    let plain = Ondue { db: &db, url: &db.url(), component: "sql", reuse: 1 };
    let fresh = plain.rate("ondue's sql, a fresh instance each", count);
    let theirs = graphile_worker(&db, count);
    let reused = Ondue { reuse: 1000, ..plain }.rate("ondue's sql, reuse = 1000", count);
    let floor = floor(&db, count);
    for (label, ours) in [("a fresh instance each", fresh), ("reuse", reused)] {
        ratio(&format!("{label}, over graphile-worker"), ours, theirs);
        ratio(&format!("{label}, over the floor"), ours, floor);
    }

    let bouncer = PgBouncer::to(&db);
    Ondue { url: &bouncer.url(), ..plain }.rate("ondue's sql through PgBouncer", count / 2);
    drop(bouncer);
    for (component, fresh_count) in [("js/probe", count / 5), ("python/probe", count / 20)] {
        let probe = Ondue { component, ..plain };
        probe.rate(&format!("{component}, a fresh instance each"), fresh_count);
        Ondue { reuse: 1000, ..probe }.rate(&format!("{component}, reuse = 1000"), count / 2);
    }
    drop(db);

    let db = Database::start_with_defaults(Kind::Mysql);
    db.create_tables();
    Ondue { db: &db, url: &db.url(), component: "sql", reuse: 1 }.rate("ondue's sql on MariaDB", count / 2);
}

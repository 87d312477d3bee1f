//! The outbox: how fast a backlog is relayed, how soon a commit reaches its guest, and what waiting for one costs.

use std::time::{Duration, Instant};

use ondue::State;
use ondue_tests::databases::{Database, Kind};
use ondue_tests::world::result;
use ondue_tests::{World, ms, now_us, until};
use serde_json::json;

use crate::rounds::{measure, quantile};
use crate::{PARAM, insert_rows, scatter, shrunk};

pub fn run() {
    for (name, kind) in [("PostgreSQL", Kind::Postgres), ("MariaDB", Kind::Mysql)] {
        let db = Database::start_with_defaults(kind);
        db.create_tables();
        // First, while the server has no cleaning up to do.
        for (label, is_relayed) in [("idle without the outbox", false), ("idle", true)] {
            let units = ["% of a core in all", "% daemon", "% database", "% Redis"];
            measure(&format!("{name}, {label}"), units, || idle(&db, is_relayed));
        }
        for (pause_ms, count) in [(5, 2000), (200, 100)] {
            let label = format!("{name}, from commit to guest, about {pause_ms} ms apart");
            measure(&label, ["ms p50", "ms p99", "ms most"], || latency(&db, pause_ms, shrunk(count)));
        }
        for (label, has_ids) in [("without ids", false), ("with ids", true)] {
            let units = ["rows/s", "µs daemon CPU", "µs Redis CPU", "µs database CPU"];
            measure(&format!("{name}, a backlog {label}"), units, || backlog(&db, shrunk(300_000), has_ids));
        }
    }
}

/// The clock runs from the first row's arrival in Redis until the last has been deleted. No task is due meanwhile.
fn backlog(db: &Database, count: usize, has_ids: bool) -> [f64; 4] {
    let world = World::standalone(&[]);
    db.run("TRUNCATE ondue_outbox");
    insert_rows(db, "ondue_outbox (request)", count, |index| {
        let id = if has_ids { format!(r#", "id": "order:{}""#, scatter(index)) } else { String::new() };
        format!(r#"('{{"executor": "noop", "param": {PARAM}, "in": "30m"{id}}}')"#)
    });
    let (mut session, mut redis) = (db.session(), world.redis().connection().unwrap());
    let mut relayed = || redis::cmd("ZCARD").arg(world.key("due:noop")).query::<usize>(&mut redis).unwrap();

    let daemon = world.spawn(&mut world.command(&["run", "--log-level", "error", "--outbox", &db.url()]));
    let cpu = || [daemon.process.cpu(), world.redis().process.cpu(), db.cpu()];
    let (spawned, before) = (Instant::now(), cpu());
    let mut began = spawned;
    while let so_far = relayed()
        && so_far < count
    {
        began = if so_far == 0 { Instant::now() } else { began };
        assert!(spawned.elapsed().as_secs() < 300, "only {so_far} were relayed");
        std::thread::sleep(ms(if so_far == 0 { 1 } else { 5 }));
    }
    until("the outbox to be empty", || session.rows("SELECT 1 FROM ondue_outbox LIMIT 1").is_empty());
    let (seconds, after) = (began.elapsed().as_secs_f64(), cpu());
    let counts = world.stats().counts;
    assert_eq!((counts.scheduled, counts.dead), (count as u64, 0));
    let micros = |index: usize| (after[index] - before[index]).as_secs_f64() * 1e6 / count as f64;
    [count as f64 / seconds, micros(0), micros(1), micros(2)]
}

/// From just before `COMMIT` is sent, so with the commit's own time. The probe reads the clock as its first step.
fn latency(db: &Database, pause_ms: u64, count: usize) -> [f64; 3] {
    let world = World::standalone(&[]);
    world.plugin("probe", "probe", "");
    let _daemon = world.daemon(&["--outbox", &db.url()]);
    let mut session = db.session();
    let mut commit = |id: &str| {
        let request = json!({ "executor": "probe", "param": [["now_us"]], "id": id });
        session.run(&format!("BEGIN; INSERT INTO ondue_outbox (request) VALUES ('{request}')"));
        let sent_us = now_us();
        session.run("COMMIT");
        sent_us
    };
    let started_us = |id: &str| result(&world.wait_for(id, State::Done))[0].as_f64().unwrap();
    commit("warm-up");
    started_us("warm-up");

    let timed = |index: usize| {
        // Uneven pauses, so that the commits do not keep step with the relay's polls.
        std::thread::sleep(Duration::from_micros(pause_ms * 500 + scatter(index) % (pause_ms * 1000)));
        commit(&index.to_string())
    };
    let sent: Vec<u64> = (0..count).map(timed).collect();
    let took = |(index, sent_us): (usize, u64)| (started_us(&index.to_string()) - sent_us as f64) / 1000.0;
    let mut times: Vec<f64> = sent.into_iter().enumerate().map(took).collect();
    [0.5, 0.99, 1.0].map(|part| quantile(&mut times, part))
}

fn idle(db: &Database, is_relayed: bool) -> [f64; 4] {
    let (world, url) = (World::standalone(&[]), db.url());
    world.plugin("noop", "noop", "");
    let arguments: &[&str] = if is_relayed { &["--outbox", &url] } else { &[] };
    let daemon = world.daemon(arguments);
    if is_relayed {
        db.run(r#"INSERT INTO ondue_outbox (request) VALUES ('{"executor": "noop", "id": "warm-up"}')"#);
        world.wait_for("warm-up", State::Done);
    }
    std::thread::sleep(ms(1000));
    let cpu = || [daemon.process.cpu(), db.cpu(), world.redis().process.cpu()];
    let (began, before) = (Instant::now(), cpu());
    std::thread::sleep(ms(shrunk(10_000) as u64));
    let (after, took) = (cpu(), began.elapsed());
    let [daemon, database, redis] =
        [0, 1, 2].map(|index| 100.0 * after[index].saturating_sub(before[index]).div_duration_f64(took));
    [daemon + database + redis, daemon, database, redis]
}

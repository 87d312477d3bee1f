//! How late the occurrences of many crons start, when all fall due at once.

use ondue::{Cron, State};
use ondue_tests::servers::Redis;
use ondue_tests::world::{probe, result};
use ondue_tests::{World, block_on, ms, now_ms, proxy};
use serde_json::json;

use crate::peers::Work;
use crate::rounds::{measure, quantile};

const UNITS: [&str; 3] = ["ms p50", "ms most", "% ran"];
const EVERY_TWO_SECONDS: &str = "*/2 * * * * *";
/// Of each cron.
const OCCURRENCES: usize = 5;

fn figures(crons: usize, mut late: Vec<f64>) -> [f64; 3] {
    [quantile(&mut late, 0.5), quantile(&mut late, 1.0), late.len() as f64 * 100.0 / (crons * OCCURRENCES) as f64]
}

pub fn run() {
    for crons in [20, 2000] {
        measure(&format!("ondue, {crons} crons every 2 s, 1 ms to Redis"), UNITS, || {
            let world = World::standalone(&[]);
            world.plugin("probe", "probe", "");
            let port = proxy::delaying(world.redis().port, ms(1));
            let _daemon = world.daemon(&["--redis", &format!("redis://127.0.0.1:{port}")]);
            for n in 0..crons {
                let cron = Cron::new(format!("c{n}"), EVERY_TWO_SECONDS, probe(json!([["now_us"]])));
                block_on(world.queue.set_cron(&cron)).unwrap();
            }
            let first_ms = now_ms().next_multiple_of(2000) + 2000;
            let timed = first_ms..first_ms + 2000 * OCCURRENCES as u64;
            std::thread::sleep(ms(timed.end + 2000 - now_ms()));
            let ran = world.list(State::Done).into_iter().filter(|task| timed.contains(&task.due_ms));
            figures(crons, ran.map(|task| result(&task)[0].as_f64().unwrap() / 1000.0 - task.due_ms as f64).collect())
        });
        measure(&format!("BullMQ for Node, {crons} job schedulers, 1 ms to Redis"), UNITS, || {
            let redis = Redis::start(&["--hz", "500"]);
            figures(crons, Work::of(crons).node_at(proxy::delaying(redis.port, ms(1)), "recurring", OCCURRENCES))
        });
    }
}

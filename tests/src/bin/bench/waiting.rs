//! From adding a task that is due at once to hearing of its end.

use std::time::Instant;

use ondue_tests::api::Api;
use ondue_tests::servers::Redis;
use ondue_tests::{World, block_on, ms};

use crate::peers::Work;
use crate::rounds::{measure, quantile};
use crate::{PARAM, noop};

const UNITS: [&str; 2] = ["ms p50", "ms p99"];
const TASKS: usize = 300;

fn figures(mut times: Vec<f64>) -> [f64; 2] {
    [0.5, 0.99].map(|part| quantile(&mut times, part))
}

fn time(label: &str, pause_ms: usize, add_and_wait: impl Fn()) {
    let once = |_| {
        std::thread::sleep(ms(pause_ms as u64));
        let began = Instant::now();
        add_and_wait();
        began.elapsed().as_secs_f64() * 1000.0
    };
    measure(&format!("{label}, {pause_ms} ms apart"), UNITS, || figures((0..TASKS).map(once).collect()));
}

pub fn run() {
    [0, 10].into_iter().for_each(one_after_another);
}

fn one_after_another(pause_ms: usize) {
    let world = World::standalone(&[]);
    world.plugin("noop", "noop", "");
    let api = Api::start(&world, &mut world.command(&["run"]));
    time("the Rust client", pause_ms, || assert!(block_on(world.queue.wait(&world.add(noop()))).unwrap().is_some()));
    time("HTTP", pause_ms, || {
        let added = api.call("POST", "/v1/tasks", &format!(r#"{{"executor": "noop", "param": {PARAM}}}"#), 201);
        assert_eq!(api.get(&format!("/v1/tasks/{}?wait=10s", added["id"].as_str().unwrap()))["state"], "done");
    });
    time("add --wait, with the process's start", pause_ms, || {
        _ = world.ondue(&["add", "noop", PARAM, "--wait"]).exits(0)
    });
    measure(&format!("BullMQ for Node, waitUntilFinished, {pause_ms} ms apart"), UNITS, || {
        figures(Work::of(TASKS).node(&Redis::start(&[]), "wait", pause_ms))
    });
}

//! Running the peers, each on a Redis of its own.

use std::process::Command;

use ondue_tests::servers::Redis;
use ondue_tests::world::Output;
use ondue_tests::{built, root};

use crate::PARAM;
use crate::rounds::measure;

fn numbers(command: &mut Command, redis: &Redis, mode: &str, count: usize, setting: usize, rest: &[&str]) -> Vec<f64> {
    command.args([&redis.port.to_string(), PARAM, mode, &count.to_string(), &setting.to_string()]).args(rest);
    Output::of(command, b"").exits(0).stdout.lines().map(|line| line.parse().unwrap()).collect()
}

pub fn node(redis: &Redis, mode: &str, count: usize, setting: usize, rest: &[&str]) -> Vec<f64> {
    numbers(Command::new("node").arg(root().join("tests/bench/bullmq/peer.mjs")), redis, mode, count, setting, rest)
}

pub fn rust(redis: &Redis, mode: &str, count: usize, setting: usize) -> f64 {
    numbers(&mut Command::new(built("target/release/peers")), redis, mode, count, setting, &[])[0]
}

/// The best rate among the settings.
pub fn best(label: &str, settings: &[usize], rate: impl Fn(&Redis, usize) -> f64) -> f64 {
    let each = settings
        .iter()
        .map(|setting| measure(&format!("{label} {setting}"), ["tasks/s"], || [rate(&Redis::start(&[]), *setting)])[0]);
    each.fold(f64::NAN, f64::max)
}

pub fn node_drain() -> f64 {
    best("BullMQ for Node, concurrency", &[100, 200, 500], |redis, n| node(redis, "drain", 100_000, n, &[])[0])
}

/// The faster of the two BullMQs.
pub fn bullmq_drain() -> f64 {
    let in_rust = best("BullMQ for Rust, concurrency", &[50, 200], |redis, n| rust(redis, "bullmq-drain", 100_000, n));
    in_rust.max(node_drain())
}

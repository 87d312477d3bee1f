//! Running the peers, each on a Redis of its own.

use std::process::Command;

use ondue_tests::servers::Redis;
use ondue_tests::world::Output;
use ondue_tests::{built, root};

use crate::PARAM;
use crate::rounds::measure;

/// What a peer is given to do.
#[derive(Clone, Copy)]
pub struct Work<'a> {
    pub count: usize,
    pub param: &'a str,
    /// Where each task is POSTed, or empty.
    pub url: &'a str,
}

impl Work<'_> {
    pub fn of(count: usize) -> Self {
        Self { count, param: PARAM, url: "" }
    }

    fn numbers(self, command: &mut Command, port: u16, mode: &str, setting: usize) -> Vec<f64> {
        command.args([&port.to_string(), mode, &self.count.to_string(), &setting.to_string()]);
        Output::of(command, self.param.as_bytes()).exits(0).stdout.lines().map(|line| line.parse().unwrap()).collect()
    }

    pub fn node(self, redis: &Redis, mode: &str, setting: usize) -> Vec<f64> {
        self.node_at(redis.port, mode, setting)
    }

    pub fn node_at(self, port: u16, mode: &str, setting: usize) -> Vec<f64> {
        let mut node = Command::new("node");
        self.numbers(node.arg(root().join("tests/bench/bullmq/peer.mjs")).env("URL", self.url), port, mode, setting)
    }

    pub fn rust(self, redis: &Redis, mode: &str, setting: usize) -> f64 {
        self.numbers(&mut Command::new(built("target/release/peers")), redis.port, mode, setting)[0]
    }

    pub fn node_drain(self, settings: &[usize]) -> f64 {
        let label = format!("BullMQ for Node, {} bytes, concurrency", self.param.len());
        best(&label, settings, |redis, n| self.node(redis, "drain", n)[0])
    }

    /// The faster of the two BullMQs.
    pub fn bullmq_drain(self, settings: &[usize]) -> f64 {
        let label = format!("BullMQ for Rust, {} bytes, concurrency", self.param.len());
        fastest([best(&label, settings, |redis, n| self.rust(redis, "bullmq-drain", n)), self.node_drain(settings)])
    }
}

/// The concurrencies among which each BullMQ is fastest with small tasks.
pub const CONCURRENCIES: [usize; 4] = [50, 100, 200, 500];

/// The best rate among the settings.
pub fn best(label: &str, settings: &[usize], rate: impl Fn(&Redis, usize) -> f64) -> f64 {
    let each = settings
        .iter()
        .map(|setting| measure(&format!("{label} {setting}"), ["tasks/s"], || [rate(&Redis::start(&[]), *setting)])[0]);
    fastest(each)
}

/// Unknown if any was skipped.
pub fn fastest(rates: impl IntoIterator<Item = f64>) -> f64 {
    // In this order, NaN comes after every number.
    rates.into_iter().max_by(f64::total_cmp).expect("a rate")
}

//! Adding tasks through each interface, and what a pending task costs in Redis.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use ondue_tests::process::free_port;
use ondue_tests::servers::Redis;
use ondue_tests::world::task;
use ondue_tests::{World, block_on, ms};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::peers::{Work, fastest};
use crate::rounds::{measure, ratio};
use crate::{PARAM, load, noop};

const UNITS: [&str; 2] = ["tasks/s", "bytes each in Redis"];
const COUNT: usize = 100_000;
const CONNECTIONS: usize = 64;
const TOKEN: &str = "benchmark-token-0123";

fn with_memory(redis: &Redis, rate: impl FnOnce() -> f64) -> [f64; 2] {
    let used = || redis.info::<f64>("used_memory").unwrap();
    let (before, rate) = (used(), rate());
    [rate, (used() - before) / COUNT as f64]
}

fn ours(label: &str, prepare: impl Fn(&World) -> Option<ondue_tests::Daemon>, add: impl Fn(&World)) -> [f64; 2] {
    measure(label, UNITS, || {
        let world = World::standalone(&[]);
        let _daemon = prepare(&world);
        let figures = with_memory(world.redis(), || {
            let began = Instant::now();
            add(&world);
            COUNT as f64 / began.elapsed().as_secs_f64()
        });
        assert_eq!(world.stats().counts.scheduled, COUNT as u64);
        figures
    })
}

fn theirs(label: &str, rate: impl Fn(&Redis) -> f64) -> [f64; 2] {
    measure(label, UNITS, || {
        let redis = Redis::start(&[]);
        with_memory(&redis, || rate(&redis))
    })
}

/// Runs `producer` 64 times at once. Each asks its argument whether to add another.
fn together<F: Future<Output = ()>>(producer: impl Fn(&'static (dyn Fn() -> bool + Sync)) -> F) {
    static TAKEN: AtomicUsize = AtomicUsize::new(0);
    TAKEN.store(0, Relaxed);
    let producers = (0..CONNECTIONS).map(|_| producer(&|| TAKEN.fetch_add(1, Relaxed) < COUNT));
    block_on(futures_util::future::join_all(producers));
}

/// A bare client, so that little of the two cores goes to it.
async fn post_singly(port: u16, body: &str, another: impl Fn() -> bool) {
    let request = format!(
        "POST /v1/tasks HTTP/1.1\r\nhost: ondue\r\nauthorization: Bearer {TOKEN}\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    let mut socket = tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let mut response = Vec::with_capacity(1024);
    while another() {
        socket.write_all(request.as_bytes()).await.unwrap();
        response.clear();
        while !response.ends_with(b"}") {
            assert!(socket.read_buf(&mut response).await.unwrap() > 0);
        }
        assert!(response.starts_with(b"HTTP/1.1 201"));
    }
}

/// Tasks/s in bulk, beside the faster of the Rust peers.
pub fn large() {
    for (bytes, count) in [(1000, 50_000), (30_000, 10_000), (1 << 20, 300)] {
        let param = json!("x".repeat(bytes - 2));
        let [ours] = measure(&format!("ondue, the Rust client, {bytes} bytes"), ["tasks/s"], || {
            let (world, began) = (World::standalone(&[]), Instant::now());
            for first in (0..count).step_by(100) {
                world.add_all((first..first + 100).map(|_| task("noop", param.clone())));
            }
            let rate = count as f64 / began.elapsed().as_secs_f64();
            assert_eq!(world.stats().counts.scheduled, count as u64);
            [rate]
        });
        let text = param.to_string();
        let theirs = ["apalis-add", "bullmq-add"].map(|mode| {
            let work = Work { param: &text, ..Work::of(count) };
            measure(&format!("{mode}, {bytes} bytes"), ["tasks/s"], || [work.rust(&Redis::start(&[]), mode, 0)])[0]
        });
        ratio(&format!("{bytes} bytes, over the faster peer"), ours, fastest(theirs));
    }
}

pub fn run() {
    let later = || noop().due(ms(3_600_000));
    let line = format!(r#"{{"executor":"noop","in":"1h","param":{PARAM}}}"#);
    let client = ours("ondue, the Rust client in bulk", |_| None, |world| load(world, COUNT, |_| later()));
    let write_file = |world: &World| {
        world.write("tasks.jsonl", format!("{line}\n").repeat(COUNT));
        None
    };
    let file =
        ours("ondue add --file", write_file, |world| _ = world.ondue(&["add", "--file", "tasks.jsonl"]).exits(0));
    let apalis = theirs("apalis in bulk", |redis| Work::of(COUNT).rust(redis, "apalis-add", 0));
    let node = theirs("BullMQ for Node in bulk", |redis| Work::of(COUNT).node(redis, "add", 0)[0]);
    let rust = theirs("BullMQ for Rust in bulk", |redis| Work::of(COUNT).rust(redis, "bullmq-add", 0));
    ratio("the Rust client, over apalis", client[0], apalis[0]);
    ratio("add --file, over apalis", file[0], apalis[0]);
    ratio("memory, over the smaller BullMQ's", client[1], node[1].min(rust[1]));

    ours(
        "ondue, the Rust client singly, 64 at once",
        |_| None,
        |world| {
            together(async |another| {
                while another() {
                    world.queue.add(later()).await.unwrap();
                }
            });
        },
    );
    let port = free_port();
    let listen =
        |world: &World| {
            Some(world.daemon_from(
                world.command(&["run", "--listen", &format!("127.0.0.1:{port}")]).env("ONDUE_TOKEN", TOKEN),
            ))
        };
    let http = ours("ondue over HTTP singly, 64 connections", listen, |_| {
        together(|another| post_singly(port, &line, another))
    });
    let singly =
        theirs("BullMQ for Node singly, 64 at once", |redis| Work::of(COUNT).node(redis, "add-singly", CONNECTIONS)[0]);
    ratio("HTTP, over BullMQ's in-process add", http[0], singly[0]);
}

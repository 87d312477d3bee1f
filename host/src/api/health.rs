//! `/readyz` and `/metrics`. They need no token, so they must be cheap however often they are asked.

use std::time::{Duration, Instant};

use axum::extract::State;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use super::problem::{Answer, Problem};
use super::{Api, Shared};
use crate::Stats;
use crate::worker::metrics::{self, Labels, label};

const FRESH_FOR: Duration = Duration::from_millis(250);
const REDIS_TIMEOUT: Duration = Duration::from_secs(2);
/// Producers choose executors' names, so only those that this daemon has files for get a label of their own.
const OTHER: &str = "(other)";

#[derive(Default)]
pub struct LastScrape(tokio::sync::Mutex<Option<(Instant, Vec<Option<Stats>>)>>);

pub async fn ready(State(api): Shared) -> Answer<&'static str> {
    api.daemon.unready().map_or(Ok("ready\n"), |reason| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, reason)))
}

pub async fn metrics(State(api): Shared) -> impl IntoResponse {
    let mut last = api.scrape.0.lock().await;
    last.take_if(|(at, _)| at.elapsed() > FRESH_FOR);
    let (_, stats) = match &mut *last {
        Some(last) => last,
        None => {
            let each = api
                .queues
                .iter()
                .map(async |queue| tokio::time::timeout(REDIS_TIMEOUT, queue.stats()).await.ok()?.ok());
            let stats = futures_util::future::join_all(each).await;
            last.insert((Instant::now(), stats))
        }
    };
    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry(&api, stats)).expect("a string takes any text");
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}

fn registry(api: &Api, stats: &[Option<Stats>]) -> Registry {
    let mut registry = Registry::with_prefix("ondue");
    metrics::register(&mut registry);
    let mut gauges = |name, help| {
        let family = Family::<Labels, Gauge>::default();
        registry.register(name, help, family.clone());
        family
    };
    let up = gauges("queue_up", "Whether the queue's Redis answered this scrape");
    let tasks = gauges("tasks", "Stored tasks in the whole queue, the same on every daemon");
    let oldest = gauges("oldest_due_seconds", "How long the oldest due task has waited");
    let broken = gauges("plugin_broken", "Whether the plugin's present files failed to load");
    let outbox_rows = gauges("outbox_rows", "Rows of the outbox that wait for the queue");
    let outbox_lag = gauges("outbox_lag_seconds", "The age of the oldest, which grows while no relay can look");
    let outbox_up = gauges("outbox_up", "Whether a daemon relays the outbox, with nothing in its way");
    let stranded = gauges("outbox_stranded_rows", "Rows of other queues that have waited for over a minute");

    let plugins = api.daemon.plugins();
    for (queue, stats) in api.queues.iter().zip(stats) {
        let queue = label("queue", queue.name());
        up.get_or_create(&vec![queue.clone()]).set(stats.is_some().into());
        let Some(stats) = stats else { continue };
        if let Some(outbox) = &stats.outbox {
            for (family, value) in [
                (&outbox_rows, outbox.rows),
                (&outbox_lag, outbox.lag_ms / 1000),
                (&outbox_up, outbox.waiting.is_none().into()),
                (&stranded, outbox.stranded.values().sum()),
            ] {
                family.get_or_create(&vec![queue.clone()]).set(value as i64);
            }
        }
        let count = |executor: &str, state: &str, count: u64| {
            tasks
                .get_or_create(&vec![queue.clone(), label("executor", executor), label("state", state)])
                .inc_by(count as i64);
        };
        let note_due = |executor: &str, due_ms: Option<u64>| {
            let gauge = oldest.get_or_create(&vec![queue.clone(), label("executor", executor)]);
            gauge.set(gauge.get().max(due_ms.map_or(0, |due| stats.now_ms.saturating_sub(due) / 1000) as i64));
        };
        count(OTHER, "incoming", stats.counts.incoming);
        count(
            OTHER,
            "dead",
            stats.counts.dead - stats.executors.values().map(|executor| executor.counts.dead).sum::<u64>(),
        );
        note_due(OTHER, stats.next_incoming_ms);
        for (name, executor) in &stats.executors {
            let name = if plugins.entries.contains_key(name.as_str()) { name } else { OTHER };
            let counts = executor.counts;
            [("scheduled", counts.scheduled), ("running", counts.running), ("dead", counts.dead)]
                .iter()
                .for_each(|(state, n)| count(name, state, *n));
            note_due(name, executor.next_due_ms);
        }
    }

    let reloads = Family::<Labels, Counter>::default();
    for (name, entry) in &plugins.entries {
        broken.get_or_create(&vec![label("executor", name)]).set(entry.error.is_some().into());
        for (result, times) in [("loaded", entry.loads), ("failed", entry.failed_loads)] {
            reloads.get_or_create(&vec![label("executor", name), label("result", result)]).inc_by(times);
        }
    }
    registry.register("reloads", "Times that a plugin's files were loaded or refused", reloads);
    registry
}

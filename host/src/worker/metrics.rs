//! What this daemon counts about its attempts. Labels are only loaded executors and served queues, so they are bounded.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::{Registry, Unit};

use crate::queue::outbox;
use crate::task::attempt::{End, Outcome};

/// Upper bounds in seconds.
pub const BUCKETS: [f64; 16] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0, 600.0, 3600.0];
const OUTCOMES: [&str; 8] = ["done", "retry", "snooze", "fail", "trap", "timeout", "stopped", "not_run"];

pub type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

struct Metrics {
    attempts: Family<Labels, Counter>,
    lateness: Histograms,
    duration: Histograms,
    lost_leases: Family<Labels, Counter>,
    skipped_occurrences: Family<Labels, Counter>,
    outbox_rows: Family<Labels, Counter>,
    dropped_log_lines: Counter,
}

static METRICS: LazyLock<Metrics> = LazyLock::new(|| {
    let histograms = || Histograms::new_with_constructor(|| Histogram::new(BUCKETS));
    Metrics {
        attempts: Family::default(),
        lateness: histograms(),
        duration: histograms(),
        lost_leases: Family::default(),
        skipped_occurrences: Family::default(),
        outbox_rows: Family::default(),
        dropped_log_lines: Counter::default(),
    }
});

/// For the dashboard, over all executors: a histogram's buckets cannot be read back.
static LATENESS: [AtomicU64; BUCKETS.len() + 1] = [const { AtomicU64::new(0) }; _];

pub fn register(registry: &mut Registry) {
    registry.register("attempts", "Attempts that ended on this daemon", METRICS.attempts.clone());
    registry.register_with_unit(
        "lateness",
        "From an attempt's due time to its start",
        Unit::Seconds,
        METRICS.lateness.clone(),
    );
    registry.register_with_unit(
        "duration",
        "From an attempt's start to its end",
        Unit::Seconds,
        METRICS.duration.clone(),
    );
    registry.register(
        "lost_leases",
        "Tasks that this daemon took back after their lease ran out",
        METRICS.lost_leases.clone(),
    );
    registry.register(
        "skipped_occurrences",
        "Occurrences of crons that this daemon left out after downtime, as their policy asks",
        METRICS.skipped_occurrences.clone(),
    );
    registry.register("outbox_relayed", "Rows of the outbox that this daemon relayed", METRICS.outbox_rows.clone());
    registry.register(
        "dropped_log_lines",
        "Lines that were dropped as standard error was not read fast enough",
        METRICS.dropped_log_lines.clone(),
    );
}

pub fn label(name: &'static str, value: &str) -> (&'static str, String) {
    (name, value.to_owned())
}

/// How many attempts fell in each of `BUCKETS`, and then above.
pub fn lateness_counts() -> Vec<u64> {
    LATENESS.iter().map(|count| count.load(Relaxed)).collect()
}

pub(super) fn lost_leases(queue: &str, tasks: usize) {
    METRICS.lost_leases.get_or_create(&vec![label("queue", queue)]).inc_by(tasks as u64);
}

pub fn skipped_occurrences(queue: &str, count: u64) {
    METRICS.skipped_occurrences.get_or_create(&vec![label("queue", queue)]).inc_by(count);
}

pub fn dropped_log_line() {
    METRICS.dropped_log_lines.inc();
}

fn outcome_index(end: &End) -> usize {
    match end {
        End::Returned(Outcome::Done(_)) => 0,
        End::Returned(Outcome::Retry { .. }) | End::Conflict { .. } => 1,
        End::Returned(Outcome::Snooze(_)) => 2,
        End::Returned(Outcome::Fail(_)) => 3,
        End::Trapped(_) => 4,
        End::TimedOut(_) => 5,
        End::Interrupted(_) | End::CutShort(_) | End::InDoubt(_) => 6,
        End::NoInstance => 7,
    }
}

pub fn outcome_name(end: &End) -> &'static str {
    OUTCOMES[outcome_index(end)]
}

pub struct OutboxMetrics([Counter; outbox::Outcome::NAMES.len()]);

impl OutboxMetrics {
    pub fn new(queue: &str) -> Self {
        let rows = |name| METRICS.outbox_rows.get_or_create_owned(&vec![label("queue", queue), label("outcome", name)]);
        Self(outbox::Outcome::NAMES.map(rows))
    }

    pub fn count(&self, outcome: outbox::Outcome) {
        self.0[outcome as usize].inc();
    }
}

pub(super) struct ExecutorMetrics {
    attempts: [Counter; OUTCOMES.len()],
    lateness: Histogram,
    duration: Histogram,
}

impl ExecutorMetrics {
    pub fn new(executor: &str) -> Self {
        let executor = label("executor", executor);
        let attempts =
            |outcome| METRICS.attempts.get_or_create_owned(&vec![executor.clone(), label("outcome", outcome)]);
        Self {
            attempts: OUTCOMES.map(attempts),
            lateness: METRICS.lateness.get_or_create_owned(&vec![executor.clone()]),
            duration: METRICS.duration.get_or_create_owned(&vec![executor.clone()]),
        }
    }

    pub fn attempt(&self, end: &End, lateness: Duration, duration: Duration) {
        self.attempts[outcome_index(end)].inc();
        self.lateness.observe(lateness.as_secs_f64());
        self.duration.observe(duration.as_secs_f64());
        LATENESS[BUCKETS.partition_point(|bound| *bound < lateness.as_secs_f64())].fetch_add(1, Relaxed);
    }
}

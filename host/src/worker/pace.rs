//! How fast an executor's tasks go on this daemon, and so how many to claim ahead of the CPU.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::queue::BATCH_TASKS;

/// Enough to bridge a few calls to a busy Redis, and so little that other daemons are not left idle.
const WORK_AHEAD: Duration = Duration::from_millis(30);
/// For each thread, so that it has its next tasks at hand however slow the last ones were.
const LEAST_AHEAD: usize = 4;
/// Two batches on their way and two at hand, which keeps a daemon busy with Redis a millisecond away.
const MOST_AHEAD: usize = 4 * BATCH_TASKS;
/// What each turn that starts a task keeps of the earlier ones, so that the last four or so decide.
const FADE: f64 = 0.75;
/// The most that `lua/modules/rates.lua` allows for.
const LONGEST_EXTRA_MS: u64 = 1000;

pub(super) struct Pace {
    threads: usize,
    /// How many tasks have lately been started, and how long tasks have kept a thread.
    recent: Mutex<(f64, Duration)>,
    extra_ms: AtomicU64,
}

impl Pace {
    /// Until it knows better, it takes a task to need a millisecond.
    pub fn new(threads: usize) -> Self {
        Self { threads, recent: Mutex::new((1.0, Duration::from_millis(1))), extra_ms: AtomicU64::new(0) }
    }

    pub fn note_turn(&self, started: u32, took: Duration) {
        let mut recent = self.recent.lock().unwrap();
        let kept = if started > 0 { FADE } else { 1.0 };
        *recent = (recent.0 * kept + f64::from(started), recent.1.mul_f64(kept) + took);
    }

    /// How many claimed tasks should wait for the CPU.
    pub fn ahead(&self) -> usize {
        let (started, took) = *self.recent.lock().unwrap();
        let per_thread = (started * WORK_AHEAD.div_duration_f64(took)) as usize;
        (per_thread.clamp(LEAST_AHEAD, MOST_AHEAD) * self.threads).min(MOST_AHEAD)
    }

    /// Notes how far past its rate's usual window a task came to start. The next claim asks for twice that, so that a
    /// daemon whose cores are busy still gets such tasks started.
    pub fn note_start_delay(&self, overshoot_ms: u64) {
        self.extra_ms.store((2 * overshoot_ms).min(LONGEST_EXTRA_MS), Relaxed);
    }

    pub fn extra_ms(&self) -> u64 {
        self.extra_ms.load(Relaxed)
    }
}

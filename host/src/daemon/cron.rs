//! The loop that turns recurring tasks' due occurrences into tasks, and keeps track of when it was there to do so.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::timeout;

use crate::queue::{self, persist};
use crate::task::cron::{CLOCK_STEP_MS, Uptime};
use crate::worker::{Worker, metrics};

/// How often it looks although no cron is due. That is how soon it notices that Redis's clock has gone back.
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// Redis is away, and not only slow, once it has not answered for as long as one try of a call may take.
const AWAY_AFTER: Duration = Duration::from_secs(5);
const WAIT_STEP: Duration = Duration::from_millis(100);

pub(super) async fn run(worker: Arc<Worker>) -> queue::Result<()> {
    let Worker { queue, clock, crons, .. } = &*worker;
    let mut attendance = Attendance::new(clock.now_ms());
    // The crons whose failure has been logged.
    let mut reported = HashSet::new();
    // One pass gives each due cron a turn. This many have had theirs and are still due.
    let mut offset = 0;
    loop {
        let (uptime, asked) = (attendance.so_far(), Instant::now());
        let due = attendance.wait_for(persist("read the crons", || queue.due_crons(uptime, offset))).await?;
        let uptime = attendance.observe(due.now_ms, asked);
        let fired = attendance.wait_for(persist("fire the crons", || queue.fire_crons(&due, uptime))).await?;

        let queue = queue.name();
        for (cron, skipped) in fired.moved {
            reported.remove(&cron);
            if skipped > 0 {
                metrics::skipped_occurrences(queue, skipped);
                tracing::warn!(queue, cron, skipped, "left out occurrences that fell in downtime, as its policy asks");
            }
        }
        for (cron, why) in fired.failed {
            if reported.insert(cron.clone()) {
                tracing::error!(queue, cron, "cannot fire: {why}");
            }
        }
        if fired.rewound > 0 {
            tracing::warn!(queue, crons = fired.rewound, "Redis's clock has gone back: crons go on from its new time");
        }

        crons.set(due.next_ms);
        crons.set(fired.next_ms);
        if due.has_more {
            offset += fired.still_due;
        } else {
            offset = 0;
            _ = timeout(LOOK_EVERY, crons.wait(clock, 0)).await;
        }
    }
}

/// This daemon's present uptime, on Redis's clock. It ends when Redis is away or its clock steps. It does not end
/// because the daemon is slow, or was kept from running.
struct Attendance {
    /// Up to the last reading of Redis's clock.
    uptime: Uptime,
    /// That reading was made between these two moments.
    asked: Instant,
    answered: Instant,
    /// When the call was sent that found Redis away, if one has since that reading.
    cut_off: Option<Instant>,
}

impl Attendance {
    fn new(now_ms: u64) -> Self {
        let uptime = Uptime { since_ms: now_ms, until_ms: now_ms };
        Self { uptime, asked: Instant::now(), answered: Instant::now(), cut_off: None }
    }

    /// The uptime that it can vouch for without reading Redis's clock.
    fn so_far(&self) -> Uptime {
        let end = self.cut_off.unwrap_or_else(Instant::now);
        Uptime { until_ms: self.uptime.until_ms + ms_between(self.answered, end), ..self.uptime }
    }

    /// Waits for a call, and notes if Redis was away. The wait is counted in steps rather than timed, so that a pause
    /// of this process, however long, is only one step.
    async fn wait_for<T>(&mut self, call: impl Future<Output = T>) -> T {
        let (mut call, sent, mut waited) = (std::pin::pin!(call), Instant::now(), Duration::ZERO);
        loop {
            if let Ok(answer) = timeout(WAIT_STEP, &mut call).await {
                return answer;
            }
            waited += WAIT_STEP;
            if waited >= AWAY_AFTER {
                self.cut_off.get_or_insert(sent);
            }
        }
    }

    /// Takes a reading of Redis's clock that has just come, and returns the uptime up to it.
    fn observe(&mut self, now_ms: u64, asked: Instant) -> Uptime {
        let answered = Instant::now();
        // What a clock that had not stepped could have read.
        let earliest_ms = self.uptime.until_ms + ms_between(self.answered, asked);
        let latest_ms = self.uptime.until_ms + ms_between(self.asked, answered);
        let since_ms = if self.cut_off.is_some() || now_ms >= latest_ms + CLOCK_STEP_MS {
            now_ms
        } else if now_ms + CLOCK_STEP_MS <= earliest_ms {
            // The step back came at some moment after the last reading.
            now_ms.saturating_sub(ms_between(self.answered, answered))
        } else {
            self.uptime.since_ms.min(now_ms)
        };
        *self = Self { uptime: Uptime { since_ms, until_ms: now_ms }, asked, answered, cut_off: None };
        self.uptime
    }
}

fn ms_between(earlier: Instant, later: Instant) -> u64 {
    (later - earlier).as_millis() as u64
}
